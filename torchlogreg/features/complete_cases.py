"""Complete cases: the rows with a value in every column that an encoder uses."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from torchlogreg.errors import InputError, InputWarning, Option
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import CategoryEncoder, ColumnEncoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.codes import require_unambiguous_tokens
from torchlogreg.features.table_view import TableView
from torchlogreg.formatting import format_count, quote_value
from torchlogreg.runtime.partitions import Partitions, add_tuples

_MAX_LISTED_COLUMNS = 12


@dataclass(frozen=True)
class CompleteCases:
    """The missing values that a complete-case fit drops from `row_count` training rows."""

    # The columns with a missing value.
    columns: list[ColumnEncoder]
    # Rows with a missing value, by column, in descending order.
    missing_counts: dict[str, int]
    incomplete_row_count: int
    row_count: int

    def get_mask(self, view: TableView) -> np.ndarray:
        """Return a mask of the complete rows of `view`."""
        # Counting the missing values has already reported the unreadable cells.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            return ~_count_missing(view, self.columns)[0]

    def format_counts(self) -> str:
        counts = [f"{quote_value(name)} {count:,}" for name, count in self.missing_counts.items()]
        hidden_count = len(counts) - _MAX_LISTED_COLUMNS
        suffix = f" and {format_count(hidden_count, 'more column')}" if hidden_count > 0 else ""
        return ", ".join(counts[:_MAX_LISTED_COLUMNS]) + suffix

    def describe(self) -> str:
        return (
            f"Complete cases: dropped {self.incomplete_row_count:,} of "
            f"{format_count(self.row_count, 'training row')} with a missing value "
            f"({self.format_counts()})."
        )


def count_incomplete_rows(views: Partitions[TableView], encoder: Encoder) -> CompleteCases | None:
    """Return None if all rows of `views`, to which `encoder` was fitted, are complete."""
    columns = [column for column in encoder.column_encoders if _has_missing_values(column)]
    if not columns:
        return None

    def count_rows(view: TableView) -> tuple[int, np.ndarray]:
        incomplete, counts = _count_missing(view, columns)
        return int(incomplete.sum()), counts

    incomplete_row_count, counts = views.map_reduce(count_rows, add_tuples)
    if not incomplete_row_count:
        return None
    order = np.argsort(-counts, kind="stable")
    missing_counts = {columns[index].name: int(counts[index]) for index in order}
    return CompleteCases(columns, missing_counts, incomplete_row_count, views.row_count)


def find_complete_cases(views: Partitions[TableView], encoder: Encoder) -> CompleteCases | None:
    """Return `count_incomplete_rows`, or raise InputError if those rows are the majority."""
    cases = count_incomplete_rows(views, encoder)
    if cases and 2 * cases.incomplete_row_count > cases.row_count:
        emptiest = next(iter(cases.missing_counts))
        raise InputError(
            f"A fit without a penalty uses complete cases, but {cases.incomplete_row_count:,} of "
            f"{cases.row_count:,} training rows have a missing value ({cases.format_counts()}). "
            f"Leave out {quote_value(emptiest)} with {Option('data.drop')}, "
            f"or set {Option('data.missing=drop')} or {Option('data.missing=impute')}."
        )
    return cases


def expect_missing(encoder: Encoder, names: Collection[str]) -> Encoder:
    """Return `encoder` without warnings for missing values in the columns `names`."""
    columns = encoder.column_encoders
    columns = [replace(c, expects_missing=True) if c.name in names else c for c in columns]
    return replace(encoder, column_encoders=columns) if names else encoder


def select_literal_na_columns(encoder: Encoder) -> Encoder:
    """Return `encoder` reduced to the categories in which NA is a level, for use as a template.

    Empty cells are the evidence for that decision, and complete cases no longer have them.
    """
    categories = (c for c in encoder.column_encoders if isinstance(c, CategoryEncoder))
    columns: list[ColumnEncoder] = [c for c in categories if "NA" in c.matcher.exact_spellings]
    return replace(encoder, column_encoders=columns)


def require_unambiguous_na(
    encoder: Encoder, options: ColumnOptions, get_view: Callable[[], TableView]
) -> None:
    """If missing values get no level, reject a level NA that might be a missing value."""
    if options.missing in ("drop", "multiple") or (
        options.missing == "auto" and options.drop_reference
    ):
        for column in select_literal_na_columns(encoder).column_encoders:
            require_unambiguous_tokens(get_view()[column.name], options)


def _has_missing_values(column: ColumnEncoder) -> bool:
    if isinstance(column, CategoryEncoder):
        # A column with one level and empty cells is a checkbox, in which empty means "no".
        return "" in column.levels and len(column.levels) > 2
    return isinstance(column, ScalarEncoder) and column.missing_count > 0


def _count_missing(view: TableView, columns: list[ColumnEncoder]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of incomplete rows, and the missing count of each of `columns`."""
    incomplete, counts = np.zeros(len(view), bool), np.zeros(len(columns), np.int64)
    for index, column in enumerate(columns):
        missing = column.find_missing_rows(view[column.name])
        incomplete |= missing
        counts[index] = np.count_nonzero(missing)
    return incomplete, counts
