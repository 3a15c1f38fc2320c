"""The location and spread of each column's bulk: its values without the gross outliers.

A row sample shows the bulk's spread, but may miss the outliers, so it is compared with the moments
over all rows.
"""

from typing import Any

import numpy as np

from torchlogreg.matrix.cpu.buffers import Array
from torchlogreg.matrix.cpu.compiler import compile_inline, compile_kernel

# Raw values up to this magnitude do not move the mean far enough to cancel digits of the bulk.
SMALL_MAGNITUDE = 100
# A column with fewer distinct values in the sample may have its bulk in the other rows.
_MIN_DISTINCT_VALUES = 5
# Ratios of a column's variance to that of its bulk. Up to the first, the bulk supplies enough of
# the curvature for a Newton decrement to be reliable. From the second, the mean is far outside it.
_RELIABLE_RATIO = 100
_DOMINATED_RATIO = 1e5
# A few frequent values up to this raw magnitude are levels, not codes.
_ORDINAL_MAGNITUDE = 10
# Values form a cluster if they are this close, relative to the empty interval beside them.
_CLUSTER_WIDTH = 1e-3


@compile_inline
def estimate_magnitude(mean: Any, variance: Any, row_count: int) -> Any:
    """Return `Σx² / |Σx|`, at most `√Σx²`. It is exact if all non-zero values are equal."""
    mean_square = variance + mean * mean
    return np.fmin(mean_square / abs(mean), np.sqrt(row_count * mean_square))


def compute_gaps(cells: Array) -> Array:
    """Return the distance from each sorted value to the next, or infinity if they are equal."""
    gaps = np.full(cells.shape, np.inf)
    differences = cells[:, 1:] - cells[:, :-1]
    # Values that differ only by rounding are not distinct.
    np.copyto(gaps[:, :-1], differences, where=differences > 1e-14 * np.abs(cells[:, :-1]))
    return gaps


@compile_kernel
def describe_bulk(
    cells: Array, gaps: Array, sorted_gaps: Array, columns: Array,
    means: Array, variances: Array, row_count: int, out: Array,
) -> bool:  # fmt: skip
    """Write the fields of `BulkStatistics` to the rows of `out`, and return whether any column may
    have outliers. `cells` holds a sorted sample of each of the sorted `columns`.
    """
    position, size, may_have_outliers = 0, cells.shape[1], False
    for j in range(len(means)):
        mean, variance = means[j], variances[j]
        location, bulk_variance, distinct_count, separation, nearest = 0.0, np.inf, 0, 0.0, np.inf
        if position < len(columns) and columns[position] == j:
            gap_count = 0
            for i in range(size):
                gap_count += gaps[position, i] < np.inf
            # Gaps between distinct values are unaffected by a missing-value code, however frequent.
            # Repeated values may all lie at the center, so only distinct ones add to the spread.
            quartile, count = sorted_gaps[position, gap_count // 4], max(gap_count, 1)
            bulk_variance = (quartile * count) * (quartile * count) * (count / size)
            distinct_count, is_dominated = (
                gap_count + 1,
                variance > _DOMINATED_RATIO * bulk_variance,
            )
            needs_location = is_dominated | (distinct_count < _MIN_DISTINCT_VALUES)
            is_wide = cells[position, -1] - cells[position, 0] > SMALL_MAGNITUDE
            location = np.inf if needs_location else 0.0
            for i in range(size * (needs_location | is_wide)):
                value = cells[position, i]
                nearest = min(nearest, abs(value))
                # The candidate nearest to zero cancels the fewest digits when it is subtracted.
                is_candidate = (gaps[position, i] <= 4 * quartile) | (not is_dominated)
                location = value if is_candidate & (abs(value) < abs(location)) else location
                gap = value - cells[position, max(i - 1, 0)]
                if gap > SMALL_MAGNITUDE:
                    before = cells[position, i - 1] - cells[position, i - 2] if i > 1 else np.inf
                    after = cells[position, i + 1] - value if i + 1 < size else np.inf
                    if min(before, after) <= _CLUSTER_WIDTH * gap:
                        separation = max(separation, gap)
            position += 1
        magnitude = estimate_magnitude(mean - location, variance, row_count)
        is_dominated = variance > _DOMINATED_RATIO * bulk_variance
        has_many_values = distinct_count >= _MIN_DISTINCT_VALUES
        if is_dominated | has_many_values:
            is_reliable, magnitude = variance <= _RELIABLE_RATIO * bulk_variance, np.inf
            is_recentered = is_dominated | (max(nearest, 1.0) < _CLUSTER_WIDTH * separation)
        else:
            is_ordinal = (distinct_count > 1) & (magnitude <= _ORDINAL_MAGNITUDE)
            is_reliable = is_ordinal | (abs(magnitude - 1) < 1e-6) | (variance == 0)
            is_recentered = (magnitude > SMALL_MAGNITUDE) & (not is_reliable)
        center = out[0, j] = location if is_recentered else mean
        out[1, j] = variance + (mean - center) * (mean - center)
        out[2, j] = np.inf if is_reliable else bulk_variance if has_many_values else 0.0
        out[3, j], out[4, j], out[5, j] = magnitude, separation, is_dominated
        may_have_outliers |= (not is_reliable) | (separation > 0)
    return may_have_outliers
