"""Infers whether weights are frequency or sampling weights when `data.weight_type` is unset."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.summary_view import gather_rows
from torchlogreg.runtime.partitions import Partitions, add_tuples

# Whole numbers with a higher median may be rounded sampling weights.
MAX_FREQUENCY_MEDIAN = 100
_MAX_TABLE_ROWS = 100_000
_WHOLE_NUMBER_TOLERANCE = 1e-6


def detect_weight_type(
    weights: Partitions[np.ndarray], get_cells: Callable[[], tuple[np.ndarray, np.ndarray]] | None
) -> str | None:
    """Return "frequency", "sampling", or None if the weights could be either. Collective.

    `get_cells` returns the arguments of `is_frequency_table`, for all rows. It is None for rows of
    trials, which can be tested only after they are expanded.
    """

    def count_weights(weight: np.ndarray) -> tuple[int, int, int]:
        nearest = np.maximum(np.rint(weight), weight > 0)
        masks = abs(weight - nearest) > _WHOLE_NUMBER_TOLERANCE, weight > MAX_FREQUENCY_MEDIAN
        return int(masks[0].sum()), int(masks[1].sum()), int(np.count_nonzero(weight))

    fractional_count, large_count, row_count = weights.map_reduce(count_weights, add_tuples)
    if fractional_count:
        return "sampling"
    if 2 * large_count <= row_count:
        return "frequency"
    if get_cells is None or weights.row_count > _MAX_TABLE_ROWS:
        return None
    return "frequency" if is_frequency_table(*get_cells()) else None


def read_table_cells(
    views: Partitions[TableView], options: ColumnOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of the covariates and of the targets. Collective.

    Unused columns are included: a model may use only some of a frequency table's variables.
    """
    view = TableView(gather_rows(views, np.arange(views.row_count)))
    names = view.names.keys() - {options.weight, *options.target}
    covariates = [view[name].codes for name in names if not pa.types.is_nested(view[name].type)]
    outcomes = [view[name].codes for name in options.target]
    return np.column_stack([np.zeros(len(view)), *covariates]), np.column_stack(outcomes)


def is_frequency_table(covariates: np.ndarray, outcomes: np.ndarray) -> bool:
    """Return whether each covariate pattern has one row per outcome, and many have several rows.

    Individual records that repeat a pattern with another outcome also repeat it with the same one.
    """
    patterns, pattern_indexes = np.unique(covariates, axis=0, return_inverse=True)
    cell_count = len(np.unique(np.column_stack([pattern_indexes, outcomes]), axis=0))
    return cell_count == len(outcomes) and 4 * len(patterns) <= 3 * cell_count
