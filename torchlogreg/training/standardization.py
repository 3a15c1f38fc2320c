"""The units in which a solver works. They affect the speed of convergence, never the optimum.

They depend on each column's bulk: its values without the gross outliers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchlogreg.errors import InputError
from torchlogreg.matrix.cpu.bulk import (
    SMALL_MAGNITUDE,
    compute_gaps,
    describe_bulk,
    estimate_magnitude,
)
from torchlogreg.matrix.design import Design, Scaling
from torchlogreg.matrix.matrix import Matrix, Standardization
from torchlogreg.matrix.moments import Moments
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.solvers.exact.certified import CertifiedSolver
from torchlogreg.training.config import FitConfig

_SAMPLE_CELLS = 32_768
_SAMPLE_ROWS = 16, 256
# Up to this many dense cells, NumPy sums the moments faster than a kernel can be set up.
_MAX_NUMPY_CELLS = 50_000
# A raw value above this may be a missing-value code, in a column whose bulk the sample missed.
_MIN_CODE_MAGNITUDE = 1e4


@dataclass(frozen=True)
class BulkStatistics:
    """One entry per column, in raw units."""

    # The mean, or a value of the bulk where outliers have moved the mean away from it.
    center: np.ndarray
    # The mean square about `center`, over all rows.
    mean_square: np.ndarray
    # The variance of the bulk: 0 if it is unknown, and infinite if it is that of the column.
    variance: np.ndarray
    # The size of the values that dominate `mean_square`. Infinite where the sample shows the bulk.
    magnitude: np.ndarray
    # The widest empty interval beside a cluster of sampled values, or 0. If a weight makes it span
    # many logits, the values beyond it are outliers, however many and however spread out they are.
    separation: np.ndarray
    # Whether the sample shows a bulk that outliers exceed by orders of magnitude.
    is_dominated: np.ndarray
    may_have_outliers: bool

    def attach_to(self, standardization: Standardization) -> Standardization:
        """Set `bulk_statistics` in standardized units, unless no column can have outliers."""
        if not self.may_have_outliers:
            return standardization
        is_unused = standardization.inverse_scale == 0
        if (is_unused | (np.isinf(self.variance) & (self.separation == 0))).all():
            return standardization
        scale = np.where(is_unused, 1, standardization.inverse_scale)
        variance = np.where(is_unused, np.inf, self.variance * scale**2)
        statistics = np.stack([variance, self.magnitude * scale, self.separation * scale])
        return replace(standardization, bulk_statistics=statistics)


def _estimate_bulk(
    rows: StandardizedDataset, mean: np.ndarray, variance: np.ndarray
) -> BulkStatistics:
    """Compare a row sample with `mean` and `variance` over all rows. Every rank must call this."""
    dense_width = rows.matrix.dense_width - 1
    columns, sparse_columns = np.arange(dense_width), np.empty(0, np.intp)
    if dense_width < len(mean):
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            magnitude = estimate_magnitude.py_func(mean, variance, len(rows))
        sparse_columns = np.flatnonzero(magnitude[dense_width:] > SMALL_MAGNITUDE)
        columns = np.append(columns, dense_width + sparse_columns)
    cells = _sample_columns(rows, sparse_columns) if len(columns) else np.empty((0, 1))
    gaps, out = compute_gaps(cells), np.empty((6, len(mean)))
    moments = np.array([mean, variance])
    may_have_outliers = describe_bulk(
        cells, gaps, np.sort(gaps), columns, moments[0], moments[1], len(rows), out
    )
    return BulkStatistics(out[0], out[1], out[2], out[3], out[4], out[5] > 0, may_have_outliers)


def _sample_columns(rows: StandardizedDataset, sparse_columns: np.ndarray) -> np.ndarray:
    """Return columns × sorted sample values, for every dense column and then `sparse_columns`."""
    width = rows.matrix.dense_width - 1 + len(sparse_columns)
    row_count = min(max(_SAMPLE_CELLS // width, _SAMPLE_ROWS[0]), _SAMPLE_ROWS[1])
    if rows.is_unpartitioned and row_count >= len(rows):
        sample = rows.matrix.copy_to_host()
    else:
        indexes = rows.draw_row_indexes(row_count, np.random.default_rng(0))
        sample = rows.gather_rows(indexes).matrix.copy_to_host()
    cells = sample.dense
    if sample.sparse and len(sparse_columns):
        cells = np.hstack([cells, sample.sparse.to_scipy()[:, sparse_columns].toarray()])
    cells = np.array(cells.T, np.float64, order="C")
    cells.sort(axis=1)
    return cells


def compute_column_moments(rows: StandardizedDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each raw column's weighted mean and variance. Reject cells that are not finite."""
    matrix = rows.matrix
    first = matrix.design.dense[0 if matrix.row_indexes is None else matrix.row_indexes[0]]
    first = first.cpu().double().numpy() if isinstance(first, Tensor) else first
    is_small = rows.is_unpartitioned and len(rows) * matrix.width <= _MAX_NUMPY_CELLS
    if is_small and matrix.device.type == "cpu" and not matrix.design.sparse:
        weight, origin = rows.sample_rows.weight, first.astype(np.float64)
        weights = np.ones(len(rows)) if weight is None else weight.numpy()
        with np.errstate(invalid="ignore", over="ignore"):
            shifted = np.subtract(matrix.copy_to_host().dense, origin, order="C")
            sums, squares = weights @ shifted, weights @ np.square(shifted, shifted)
            _, mean, variance = Moments.from_shifted_sums(origin, rows.total_weight, sums, squares)
    else:
        (mean,), (variance,) = _compute_group_moments(
            rows, first, lambda block: block.target.new_ones(1, 1).expand(len(block), 1)
        )
    if not np.isfinite(variance).all():
        raise InputError(
            "Input X contains NaN, infinity or a number too large to square (first in column "
            f"{np.argmin(np.isfinite(variance))}). Remove or fill those cells."
        )
    return mean, variance


def _compute_group_moments(
    rows: StandardizedDataset, dense_origin: np.ndarray, get_groups: Callable[[Block], Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and variances of each group, a 0/1 column of `get_groups(block)`."""
    origin = np.zeros(rows.matrix.width - 1)
    origin[: len(dense_origin)] = dense_origin
    centering = Standardization(origin, np.ones(len(origin)))

    def sum_powers(block: Block) -> tuple[Tensor, Tensor]:
        matrix = block.matrix.with_standardization(centering, torch.float64)
        return matrix.compute_power_sums(block.apply_weights(get_groups(block)))

    with np.errstate(invalid="ignore", over="ignore"):
        sums, squares = (total.cpu().numpy() for total in rows.sum(sum_powers, len(rows)))
        return Moments.from_shifted_sums(origin, sums[:, -1:], sums[:, :-1], squares[:, :-1])[1:]


def shift_sparse_columns(
    rows: StandardizedDataset, has_intercept: bool
) -> tuple[StandardizedDataset, np.ndarray, Moments]:
    """Move sparse columns with a large mean to zero. Return the rows, shift and new moments.

    Sparse columns are centered after their sums are taken, which would cancel every digit of a
    timestamp. Such a column is stored in every row, so shifting it keeps the matrix sparse.
    """
    mean, variance = compute_column_moments(rows)
    matrix, shift = rows.matrix, np.zeros(len(mean))
    sparse, start = matrix.design.sparse, matrix.dense_width - 1
    if not has_intercept or sparse is None:
        return rows, shift, Moments(rows.total_weight, mean, variance)
    is_shifted = (mean**2 > 1e4 * variance)[start:]

    def count_stored_cells(block: Block) -> tuple[np.ndarray]:
        csr, indexes = block.matrix.design.sparse, block.matrix.row_indexes
        assert csr
        csr = csr if indexes is None else csr.take(indexes)
        return (np.bincount(csr.indices, None, csr.width),)

    def shift_matrix(old: Matrix) -> Matrix:
        csr = old.design.sparse
        assert csr
        values = (1 if csr.values is None else csr.values) - shift[start:][csr.indices]
        new = old.with_design(Design(old.design.dense, csr._replace(values=values)))
        return new if old.row_indexes is None else new.take(old.row_indexes)

    if is_shifted.any():
        is_shifted &= rows.partitions.sum(count_stored_cells)[0] == len(rows)
        # Subtracting one of the column's own values makes a constant column exactly zero.
        first = sparse.take(np.array([0 if matrix.row_indexes is None else matrix.row_indexes[0]]))
        shift[start:][is_shifted] = first.to_scipy().toarray()[0, is_shifted]
        if shift.any():
            rows = rows.map_matrix(shift_matrix)
            mean, variance = compute_column_moments(rows)
    return rows, shift, Moments(rows.total_weight, mean, variance)


def choose_standardization(
    config: FitConfig,
    rows: StandardizedDataset,
    moments: Moments,
    scaling: Scaling,
    l2: np.ndarray | float,
) -> tuple[Standardization, bool]:
    """Return the solver's standardization and `Objective.has_outliers`, given L2 strengths `l2`."""
    _, mean, variance = moments
    bulk, is_exact = (
        _estimate_bulk(rows, mean, variance),
        config.optimizer.is_exact(config.batching),
    )
    has_outliers, intercept = False, float(config.fit_intercept)
    if not scaling.legacy_basis:
        if is_exact and not CertifiedSolver.supports_loss(config.loss):
            # Without a certificate, the solver has to work in the units of the bulk.
            magnitude = np.where(bulk.variance == 0, bulk.magnitude, bulk.separation)
            has_code = (magnitude > _MIN_CODE_MAGNITUDE) & (bulk.center != mean)
            has_outliers = bool((bulk.is_dominated | has_code).any())
            uses_bulk = bulk.is_dominated & (bulk.variance > 0)
            mean, variance = bulk.center, np.where(uses_bulk, bulk.variance, bulk.mean_square)
        else:
            mean, variance = bulk.center, bulk.mean_square
    elif is_exact:
        mean, variance, has_outliers = _estimate_moments_v1(rows, mean, variance)

    if config.optimizer.standardizes_columns:
        # Only an intercept can absorb a change of origin.
        center = mean if intercept else np.zeros(len(mean))
        square = variance + (mean - center) ** 2
        # This scale makes the objective's curvature about equal along all columns.
        with np.errstate(divide="ignore"):
            scale = np.where(square > 0, (square + 4 * (l2 * scaling.scale**2)) ** -0.5, 0)
        # Any center near the mean will do, and float32 data is centered faster by a float32.
        if rows.matrix.design.dense.dtype == np.float32:
            center = center.astype(np.float32).astype(np.float64)
        result = Standardization(center, scale, intercept, square * scale**2)
    else:
        result = Standardization(scaling.center, 1 / scaling.scale, intercept)
    return bulk.attach_to(result), has_outliers


def _estimate_moments_v1(
    rows: StandardizedDataset, mean: np.ndarray, variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the moments that standardize the weights of a checkpoint with `rules_version=1`."""
    if len(rows) < 9:
        return mean, variance, False
    indexes = rows.draw_row_indexes(min(len(rows) // 3 * 3, 300), np.random.default_rng(0))
    sample, columns = rows.gather_rows(indexes), np.arange(len(mean))
    if 2 * np.count_nonzero(variance) + 1000 < len(mean):  # Most hashed columns are empty.
        columns = np.flatnonzero(variance)
        matrix = sample.matrix.with_design(sample.matrix.copy_to_host())
        sample = replace(sample, matrix=matrix.select_columns(columns))
    # One outlier affects only one of three groups, so their median is robust.
    origin = _compute_median(sample.matrix.take(np.arange(3)).copy_to_host().dense)
    groups = sample.target.new_tensor(np.tile(np.eye(3), (len(sample) // 3, 1)))
    moments = _compute_group_moments(
        StandardizedDataset.from_block(sample), origin, lambda _: groups
    )
    center, spread = map(_compute_median, moments)
    mask = (variance[columns] > 1e5 * spread) & (spread > 0)
    mean, variance = mean.copy(), variance.copy()
    mean[columns[mask]], variance[columns[mask]] = center[mask], spread[mask]
    return mean, variance, bool(mask.any())


def _compute_median(three: np.ndarray) -> np.ndarray:
    return np.clip(three[0], np.minimum(three[1], three[2]), np.maximum(three[1], three[2]))
