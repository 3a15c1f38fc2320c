"""The standard deviation of each term over the training rows, estimated from a sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchlogreg.features.encoder import Encoder
from torchlogreg.features.outliers import find_inliers
from torchlogreg.features.scaling import find_binary_columns, fit_scaling
from torchlogreg.inference.related_terms import TermSample
from torchlogreg.matrix.dataset import ArrayDataset, Dataset, build_dataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.runtime.partitions import Partitions

_SAMPLE_ELEMENTS = 1_000_000
_MIN_SAMPLE_ROWS = 100


class TermSpread(NamedTuple):
    deviation: np.ndarray
    # A mask of the terms whose values are all 0 or 1.
    binary: np.ndarray
    # As `TermSample.find_copies` and `TermSample.find_products` return them.
    copies: Sequence[dict[int, float]] = ()
    products: Sequence[int] = ()


def compute_term_spread(data: Dataset, encoder: Encoder) -> TermSpread:
    """Return the spread of each term in `data`, independently of its partitioning. Collective."""
    spreads = [_compute_dense_spread(data)]
    if sparse := data.sample_rows.inputs.sparse:
        spreads.append(_compute_sparse_spread(data.partitions, sparse.width))
    deviation = np.concatenate([spread.deviation for spread in spreads])
    binary = np.concatenate([spread.binary for spread in spreads])
    sample = TermSample.collect(data, encoder.terms)
    # The page explains `features.degree` itself. A sparse matrix does not say which indicators
    # are levels of one category, so its nested categories would look like products.
    skip_products = encoder.polynomial or (encoder.matrix_encoder and encoder.matrix_encoder.sparse)
    products = [] if skip_products else sample.find_products()
    if encoder.formula:
        products = sorted({*products, *encoder.formula.list_coupled_columns()})
    return TermSpread(deviation, binary, sample.find_copies(), products)


def _sample_indexes(count: int, limit: int) -> np.ndarray:
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).integers(count, size=limit))


def _compute_dense_spread(data: Dataset) -> TermSpread:
    def drop_sparse_columns(part: ArrayDataset) -> ArrayDataset:
        return ArrayDataset(Design(part.inputs.dense), part.target, part.class_count, part.weight)

    width = data.sample_rows.inputs.dense.shape[1]
    rows = _sample_indexes(len(data), max(_MIN_SAMPLE_ROWS, _SAMPLE_ELEMENTS // max(width, 20)))
    sample = build_dataset(data.partitions.map(drop_sparse_columns)).gather_rows(rows)
    values, scaling = sample.inputs.dense, fit_scaling(sample, "standard", ())
    scale = scaling.scale.copy()
    for column, inliers in find_inliers(sample, scaling, np.ones(width, bool), {}).items():
        scale[column] = inliers.deviation
    return TermSpread(np.where((values != values[0]).any(0), scale, 0), find_binary_columns(values))


def _compute_sparse_spread(parts: Partitions[ArrayDataset], width: int) -> TermSpread:
    """Sample the stored values and not the rows, since a few rows can hold most values."""

    def get_sparse(part: ArrayDataset) -> Csr:
        assert part.inputs.sparse
        return part.inputs.sparse

    def get_sizes(part: ArrayDataset) -> tuple[int, int, float]:
        total_weight = len(part) if part.weight is None else part.weight.sum()
        return len(part), len(get_sparse(part).indices), total_weight

    rows, stored, total_weights = map(np.array, zip(*parts.gather(get_sizes), strict=True))
    value_offsets = dict(zip(rows.cumsum() - rows, stored.cumsum() - stored, strict=True))
    sample = _sample_indexes(stored.sum(), _SAMPLE_ELEMENTS // 4)
    sample_weight = stored.sum() / max(len(sample), 1) / total_weights.sum()

    def compute_sums(pair: tuple[ArrayDataset, slice]) -> tuple[np.ndarray, ...]:
        sparse, weight, first = get_sparse(pair[0]), pair[0].weight, value_offsets[pair[1].start]
        indexes = sample[slice(*sample.searchsorted([first, first + len(sparse.indices)]))] - first
        row_weights = np.full(len(indexes), sample_weight)
        if weight is not None:
            row_weights *= weight[sparse.indptr.searchsorted(indexes, "right") - 1]
        terms = sparse.indices[indexes].astype(np.intp)
        values = 1.0 if sparse.values is None else sparse.values[indexes].astype(np.float64)
        values = np.broadcast_to(values, len(indexes))
        summed = row_weights * values, row_weights * values**2, (values != 0) & (values != 1)
        # bincount returns integers for empty input.
        return tuple(np.bincount(terms, x, width).astype(np.float64, copy=False) for x in summed)

    mean, square, nonbinary_counts = parts.zip(parts.row_slices).sum(compute_sums)
    return TermSpread(np.sqrt(np.maximum(square - mean**2, 0)), nonbinary_counts == 0)
