"""Scaling that ignores gross outliers, such as a typo or the sentinel 999999.

No cell is modified. Outliers are only excluded from the mean and standard deviation that scale and
impute a column, because an inflated scale makes the penalty shrink the column's coefficient to
zero.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from torchlogreg.errors import InputWarning
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.scaling import compute_ranges, fit_scaling
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.summary_view import sample_indexes
from torchlogreg.formatting import format_list
from torchlogreg.matrix.dataset import ArrayDataset, Dataset, build_dataset
from torchlogreg.matrix.design import Design, Scaling
from torchlogreg.matrix.moments import Moments
from torchlogreg.runtime.partitions import Partitions

_SAMPLE_ROWS = 256
# Distances from the bulk are counted by binary exponent, which is at least -1073 for a float64.
_EXPONENT_OFFSET, _BIN_COUNT = 1074, 2100
# Outliers lie beyond this many empty bins, so at least 8 times as far out as any other value,
_GAP_BINS = 3
# or this many bins beyond the bin that completes 90% of the values.
_TAIL_BINS = 10
_MIN_BULK_ROWS = 10
# Outliers are gross if they multiply the standard deviation by more than this.
_MIN_INFLATION = 2.0


class Inliers(NamedTuple):
    """The mean and standard deviation of a column's values between `low` and `high`, exclusive."""

    low: float
    high: float
    mean: float
    deviation: float


def find_inliers(
    data: Dataset, scaling: Scaling, is_continuous: np.ndarray, indicators: Mapping[int, int]
) -> dict[int, Inliers]:
    """Return the inliers of each `is_continuous` dense column with gross outliers. Collective.

    `scaling` has the moments over all rows. `indicators` maps a column's index to the index of its
    missing indicator.
    """
    if not (anchors := _find_anchors(data, scaling, is_continuous)):
        return {}

    def read_column(rows: ArrayDataset, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets from the column's anchor, and weights that are 0 for imputed cells."""
        dense = rows.inputs.dense
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight
        if column in indicators:
            weight = weight * (dense[:, indicators[column]] == 0)
        return dense[:, column].astype(np.float64) - anchors[column], weight

    histograms = data.partitions.sum(
        lambda rows: tuple(
            _count_rows_by_exponent(*read_column(rows, column)) for column in anchors
        )
    )
    radii = {
        column: radius
        for column, histogram in zip(anchors, histograms, strict=True)
        if (radius := _choose_radius(histogram, anchors[column]))
    }
    if not radii:
        return {}

    def sum_powers(rows: ArrayDataset, column: int) -> np.ndarray:
        offsets, weight = read_column(rows, column)
        is_inlier = np.abs(offsets) < radii[column]
        return np.array([weight[is_inlier] @ offsets[is_inlier] ** power for power in range(3)])

    sums = data.partitions.sum(lambda rows: tuple(sum_powers(rows, column) for column in radii))
    inliers = {}
    for (column, radius), power_sums in zip(radii.items(), sums, strict=True):
        _, mean, variance = Moments.from_shifted_sums(anchor := anchors[column], *power_sums)
        if scaling.scale[column] > _MIN_INFLATION * (deviation := np.sqrt(variance)) > 0:
            inliers[column] = Inliers(anchor - radius, anchor + radius, mean, deviation)
    return inliers


def _find_anchors(data: Dataset, scaling: Scaling, is_continuous: np.ndarray) -> dict[int, float]:
    """Return a central value (anchor) for each column that may have gross outliers."""
    dense = data.partitions.map(lambda rows: replace(rows, inputs=Design(rows.inputs.dense)))
    rows = sample_indexes(len(data), _SAMPLE_ROWS)
    sample = np.array(build_dataset(dense).gather_rows(rows).inputs.dense.T, np.float64, order="C")
    sample.sort(axis=1)
    middle = len(rows) // 2
    median_deviation = np.sort(np.abs(sample - sample[:, middle, None]), axis=1)[:, middle]
    is_inflated = is_continuous & (scaling.scale[: len(sample)] > _MIN_INFLATION * median_deviation)
    if not is_inflated.any():
        return {}
    minimum, maximum = compute_ranges(dense)
    anchors = {}
    for column in np.flatnonzero(is_inflated).tolist():
        # Use distinct values, so that a frequent sentinel counts only once.
        values = np.unique(sample[column])
        anchor = float(min(values[(len(values) - 1) // 2], values[len(values) // 2], key=abs))
        median_distance = np.sort(np.abs(values - anchor))[(len(values) - 1) // 2]
        if max(maximum[column] - anchor, anchor - minimum[column]) > 2**_GAP_BINS * median_distance:
            anchors[column] = anchor
    return anchors


def _count_rows_by_exponent(offsets: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the number of rows for each binary exponent of the non-zero `offsets`."""
    counts = np.ceil(weight) * (offsets != 0)
    return np.bincount(np.frexp(offsets)[1] + _EXPONENT_OFFSET, counts, _BIN_COUNT)


def _choose_radius(histogram: np.ndarray, anchor: float) -> float | None:
    """Return the distance from `anchor` at which outliers begin, if there are any."""
    bins = np.flatnonzero(histogram)
    if len(bins) < 2:
        return None
    inner_counts = histogram[bins].cumsum()
    outer_counts = inner_counts[-1] - inner_counts
    radii = np.ldexp(1.0, bins - _EXPONENT_OFFSET)
    # Outliers may be the majority only if they are one sentinel, which is not close to zero.
    is_sentinel = (np.arange(len(bins)) == len(bins) - 2) & (2 * abs(anchor) < radii[-1] / 2)
    before_gap = (np.diff(bins) > _GAP_BINS) & ((outer_counts <= inner_counts) | is_sentinel)[:-1]
    before_tail = bins[1:] > bins[inner_counts.searchsorted(0.9 * inner_counts[-1])] + _TAIL_BINS
    cuts = np.flatnonzero((before_gap | before_tail) & (inner_counts[:-1] >= _MIN_BULK_ROWS))
    return float(radii[cuts[0]]) if len(cuts) else None


def fit_robust_scaling(
    encoder: Encoder, encode: Callable[[Encoder], Dataset], views: Partitions[TableView] | None
) -> tuple[Encoder, Dataset, Scaling]:
    """Return `encoder` imputing the inliers' means, the encoded data, and their `auto` scaling.

    If `views`, the source rows, are given, warn about the outliers.
    """
    data, value_columns = encode(encoder), encoder.terms.value_columns
    scalars = {
        value_columns[e.name]: e
        for e in encoder.column_encoders
        if isinstance(e, ScalarEncoder) and e.name in value_columns
    }
    is_continuous = encoder.find_continuous_columns(data)
    indicators = {column: column + 1 for column, scalar in scalars.items() if scalar.missing_count}
    scaling = fit_scaling(data, "auto", is_continuous)
    if not (inliers := find_inliers(data, scaling, is_continuous, indicators)):
        return encoder, data, scaling
    updated = {e.name: replace(e, mean=inliers[j].mean) for j, e in scalars.items() if j in inliers}
    column_encoders = [updated.get(e.name, e) for e in encoder.column_encoders]
    encoder = replace(encoder, column_encoders=column_encoders)
    if inliers.keys() & indicators.keys():
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            data = encode(encoder)
        scaling = fit_scaling(data, "auto", is_continuous)
        inliers = find_inliers(data, scaling, is_continuous, indicators) | inliers
    for column, summary in inliers.items():
        scaling.center[column], scaling.scale[column] = summary.mean, summary.deviation
    if views is None:
        return encoder, data, scaling
    if pairs := [(scalar, inliers[j]) for j, scalar in scalars.items() if j in inliers]:
        views.map_reduce(partial(_warn_about_outliers, pairs), lambda *_: None)
    matrix = encoder.matrix_encoder
    matrix_width = matrix.width if matrix and not matrix.sparse else 0
    if names := [encoder.terms.names[j] for j in sorted(inliers) if j < matrix_width]:
        warnings.warn(
            f"Some values of {format_list(names)} are far from the others. They are fitted but "
            "not used for scaling. Check them.",
            InputWarning,
            stacklevel=2,
        )
    return encoder, data, scaling


def _warn_about_outliers(pairs: list[tuple[ScalarEncoder, Inliers]], view: TableView) -> None:
    message = (
        "far from the others, fitted but not used for scaling: {}. "
        "Check them; data.missing_values declares a code for a missing value."
    )
    for encoder, inliers in pairs:
        values = encoder.read_values(column := view[encoder.name])
        is_outlier = (values <= inliers.low) | (values >= inliers.high)
        column.warn_about_rows(is_outlier, "has", "value", message)
