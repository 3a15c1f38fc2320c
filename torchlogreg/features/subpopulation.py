"""Selects the rows of a survey's subpopulation."""

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.column import Column
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.keys import BOOLEAN_WORDS
from torchlogreg.features.table_view import TableView
from torchlogreg.formatting import quote_value
from torchlogreg.runtime.partitions import Partitions


def select_subpopulation(
    views: Partitions[TableView], options: ColumnOptions
) -> Partitions[TableView]:
    """Return the rows in which `data.subpopulation` is 1, or all if it is unset. Collective."""
    if (name := options.subpopulation) is None:
        return views
    selected = views.analyze_and_map(
        lambda view: _read_membership(view[name].mask_values(options.missing_values)),
        TableView.filter_rows,
        np.count_nonzero,
    )
    if not selected.row_count:
        raise InputError(
            f"Column {quote_value(name)} is data.subpopulation, but no row has a 1 in it."
        )
    return selected


def _read_membership(column: Column) -> np.ndarray:
    flags = np.array([BOOLEAN_WORDS.get(key, np.nan) for key in column.keys], float)[column.codes]
    is_blank = column.is_blank[column.codes]
    if (is_invalid := np.isnan(flags) & ~is_blank).any():
        raise InputError(
            f"{column} is data.subpopulation, so each row needs 0 or 1, but it has "
            f"{column.describe_cells(is_invalid)}."
        )
    column.warn_about_rows(is_blank, "is missing in", "row", "which data.subpopulation excludes.")
    return flags == 1
