"""The centre and scale of each design column. The design's values are not modified."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from torchlogreg.errors import InputError, Option
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.design import Csr, Scaling
from torchlogreg.matrix.moments import Moments
from torchlogreg.runtime.partitions import Partitions

_CHUNK_CELLS = 2**16


def fit_scaling(data: Dataset, method: str, is_continuous: ArrayLike) -> Scaling:
    """Fit `method` to all columns, or for `auto` standardise the `is_continuous` dense ones."""
    scaling = Scaling.identity(data.width)
    if method == "none" or (method == "auto" and not np.any(is_continuous)):
        return scaling
    with np.errstate(over="ignore", invalid="ignore"):
        if method == "minmax":
            center, maximum = compute_ranges(data.partitions.map(_drop_zero_weights))
            scale = maximum - center
        else:
            compute = partial(_compute_moments, includes_sparse=method != "auto")
            _, center, variance = data.partitions.map_reduce(compute, Moments.merge)
            scale = np.sqrt(variance)
    if method == "auto":
        center, scale = np.where(is_continuous, center, 0), np.where(is_continuous, scale, 1)
    scaling.center[: len(center)], scaling.scale[: len(scale)] = center, scale
    if not np.isfinite(scaling.scale).all():
        raise InputError(
            "A column's values are too large to scale (beyond 1e150). Give it in larger units, "
            f"or leave it out with {Option('data.drop')}."
        )
    scaling.scale[scaling.scale == 0] = 1
    return scaling


def scale_sparse_products(scaling: Scaling, data: Dataset, spans: list[range]) -> None:
    """Scale each of `spans`, the sparse products of a number and levels, by the number's deviation.

    The penalty then does not depend on the number's units, and does not favour rare levels.
    """

    def sum_powers(rows: ArrayDataset) -> tuple[np.ndarray, ...]:
        sparse = rows.inputs.sparse
        assert sparse is not None and sparse.values is not None
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight
        weight = weight.repeat(np.diff(sparse.indptr))
        powers = (weight * sparse.values**power for power in range(3))
        return tuple(np.bincount(sparse.indices, values, sparse.width) for values in powers)

    if not spans:
        return
    sums = np.array(data.partitions.sum(sum_powers))
    sums = np.pad(sums, ((0, 0), (data.width - sums.shape[1], 0)))
    for span in spans:
        total_weight, first, second = sums[:, span].sum(1)
        if 0 < second < np.inf:
            variance = (second - first**2 / total_weight) / total_weight
            # Zeros are not stored, so a number with one other value has no variance here.
            is_constant = variance < 1e-12 * second / total_weight
            scaling.scale[span] = np.sqrt(second / total_weight if is_constant else variance)


def compute_ranges(partitions: Partitions[ArrayDataset]) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each column over all `partitions`. Collective."""

    def compute_range(partition: ArrayDataset) -> tuple[np.ndarray, np.ndarray]:
        dense, sparse = partition.inputs.dense, partition.inputs.sparse
        blocks = [(dense.min(axis=0), dense.max(axis=0))]
        blocks += [_compute_sparse_range(sparse)] if sparse else []
        return tuple(np.concatenate(blocks, 1, dtype=np.float64))

    return partitions.map_reduce(
        compute_range, lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1]))
    )


def _drop_zero_weights(data: ArrayDataset) -> ArrayDataset:
    weight = data.weight
    return data if weight is None or weight.all() else data.take(np.flatnonzero(weight))


def _compute_moments(data: ArrayDataset, includes_sparse: bool) -> Moments:
    data = _drop_zero_weights(data)
    design, weight = data.inputs, data.weight
    total_weight = len(data) if weight is None else weight.sum()
    fractions = np.full(len(data), 1 / len(data)) if weight is None else weight / total_weight
    origin = design.dense[0 if weight is None else weight.argmax()].astype(np.float64)
    sums, squares = np.zeros((2, len(origin)))
    for rows in _iterate_chunks(design.dense):
        offsets = design.dense[rows] - origin
        sums += fractions[rows] @ offsets
        squares += fractions[rows] @ np.square(offsets, out=offsets)
    blocks = [Moments.from_shifted_sums(origin, 1.0, sums, squares)[1:]]
    if design.sparse and includes_sparse:
        blocks.append(_compute_sparse_moments(design.sparse, fractions))
    return Moments(total_weight, *np.concatenate(blocks, 1))


def find_binary_columns(dense: np.ndarray) -> np.ndarray:
    """Return the mask of the columns of `dense` that contain only 0 and 1."""
    candidates = np.arange(dense.shape[1])
    for rows in _iterate_chunks(dense):
        cells = dense[rows, candidates]
        candidates = candidates[((cells == 0) | (cells == 1)).all(axis=0)]
        if not len(candidates):
            break
    return np.isin(np.arange(dense.shape[1]), candidates)


def _iterate_chunks(dense: np.ndarray) -> Iterator[slice]:
    chunk_rows = max(1, _CHUNK_CELLS // max(1, dense.shape[1]))
    return (slice(start, start + chunk_rows) for start in range(0, len(dense), chunk_rows))


def _compute_sparse_moments(sparse: Csr, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and variance. `fractions` are row weights that sum to 1."""
    columns, weights = sparse.indices, np.repeat(fractions, np.diff(sparse.indptr))
    values = 1.0 if sparse.values is None else sparse.values
    mean = np.bincount(columns, weights * values, sparse.width)
    zero_weight = np.maximum(1 - np.bincount(columns, weights, sparse.width), 0)
    squares = np.bincount(columns, weights * (values - mean[columns]) ** 2, sparse.width)
    # Rounding must not give a constant column a tiny variance.
    minimum, maximum = _compute_sparse_range(sparse)
    varies = minimum < maximum
    return np.where(varies, mean, minimum), (squares + zero_weight * mean**2) * varies


def _compute_sparse_range(sparse: Csr) -> tuple[np.ndarray, np.ndarray]:
    matrix = sparse.to_scipy().tocsc()
    return matrix.min(axis=0).toarray().ravel(), matrix.max(axis=0).toarray().ravel()
