"""One table column, parsed once and accessed through any subset of its rows.

Text is dictionary-encoded: distinct `values` and one of `codes` per row. Parse results are per
value and shared by all subsets. Inference uses `Column.counts`, which covers the subset alone.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.numeric_text import contains_period, find_blank_cells, parse_plain_numbers
from torchlogreg.data.table import DeclaredLevels, Table
from torchlogreg.errors import CountedWarning, InputError, Option, is_warning_suppressed, warn_once
from torchlogreg.features.parsing.keys import compute_keys
from torchlogreg.formatting import quote_value

_EMPTY = arrow.make_large_strings("")
_DECIMAL_NUMBER = r"[+-]?[0-9]+(\.[0-9]+)?([eE][+-][0-9]{1,2})?"


class ColumnCells:
    """A column's Arrow array (durations in milliseconds) and its cached parse results."""

    def __init__(self, name: str, array: pa.ChunkedArray) -> None:
        dtype = array.type
        # Readers dictionary-encode only text, so encoded numbers come from a pandas category.
        self.is_numeric_category = pa.types.is_dictionary(dtype) and _is_numeric_type(
            dtype.value_type
        )
        self.is_duration = pa.types.is_duration(dtype)
        if self.is_numeric_category:
            array = array.cast(dtype.value_type)
        elif pa.types.is_decimal(dtype) or pa.types.is_null(dtype) or pa.types.is_float16(dtype):
            array = array.cast(pa.float64())
        elif self.is_duration:
            array = array.cast(pa.duration("ms"), safe=False).cast(pa.int64())
        elif pa.types.is_string_view(dtype):
            array = array.cast(pa.large_string())
        self.name = name
        self.array = array
        self.parse_cache: dict[Callable[..., Any], Any] = {}
        self._mask_cache: dict[tuple[str, ...], ColumnCells | None] = {}

    @cached_property
    def distinct(self) -> tuple[np.ndarray, pa.Array]:
        """Each row's code, and the distinct trimmed texts. The last text, "", represents null."""
        try:
            if pa.types.is_dictionary(self.array.type):
                chunks = self.array.unify_dictionaries().chunks
            else:
                chunks = pc.dictionary_encode(self.array).chunks
            values = chunks[-1].dictionary.cast(pa.large_string()) if chunks else _EMPTY
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            raise InputError(
                f"Column {quote_value(self.name)} holds {self.array.type} values, which cannot be "
                f"used. Split it into scalar columns, or leave it out with {Option('data.drop')}."
            ) from None
        if values.null_count:
            values = pc.coalesce(values, _EMPTY[0])
        indices = pa.chunked_array([chunk.indices for chunk in chunks], None if chunks else "int8")
        codes = arrow.copy_to_numpy(indices, np.min_scalar_type(len(values)).type, len(values))
        return codes, pa.concat_arrays([pc.utf8_trim_whitespace(values), _EMPTY])

    @cached_property
    def plain_numbers(self) -> np.ndarray | None:
        return parse_plain_numbers(self.array)

    @cached_property
    def has_period(self) -> bool:
        return contains_period(self.array)

    def mask_values(self, spellings: tuple[str, ...]) -> "ColumnCells":
        """Return the cells with null for each of `spellings`, and for numbers equal to one."""
        if spellings not in self._mask_cache:
            masked = None
            if (mask := self._find_values(spellings)).any():
                indexes = arrow.from_numpy(np.where(mask, np.nan, np.arange(len(mask))))
                masked = ColumnCells(self.name, self.array.take(indexes.cast(pa.int64())))
                masked.is_numeric_category = self.is_numeric_category
                masked.is_duration = self.is_duration
            self._mask_cache[spellings] = masked
        return self._mask_cache[spellings] or self

    def _find_values(self, spellings: tuple[str, ...]) -> np.ndarray:
        numbers = parse_missing_numbers(spellings)
        if pa.types.is_floating(self.array.type) or pa.types.is_integer(self.array.type):
            dtype = np.float32 if self.array.type == pa.float32() else np.float64
            return np.isin(arrow.copy_to_numpy(self.array, dtype, np.nan), np.array(numbers, dtype))
        codes, values = self.distinct
        is_listed = arrow.to_mask(pc.is_in(values, arrow.make_large_strings(*spellings)))
        # Zeros after either decimal mark do not change a code: -99,0 and -99.00 are -99.
        trimmed = arrow.replace_regex(values, r"^([+-]?\d+)[.,]00?$", r"\1")
        as_floats = arrow.cast_to_floats(
            trimmed, arrow.match_regex(trimmed, f"^{_DECIMAL_NUMBER}$")
        )
        return (is_listed | np.isin(as_floats, numbers)).take(codes)


@dataclass(frozen=True)
class Column:
    """The `rows` (None: all) of `cells`. It caches per-row arrays, so do not retain it."""

    cells: ColumnCells
    table: Table
    rows: np.ndarray | None

    def __len__(self) -> int:
        return len(self.cells.array if self.rows is None else self.rows)

    @property
    def row_count(self) -> int:
        """The number of source rows represented, which exceeds `len` in a `SummaryView`."""
        return len(self)

    @property
    def name(self) -> str:
        return self.cells.name

    @property
    def type(self) -> pa.DataType:
        return self.cells.array.type

    @property
    def declared_levels(self) -> DeclaredLevels | None:
        """The levels that the source declares for a categorical column, or None."""
        return self.table.declared_levels.get(self.name)

    def mask_values(self, spellings: Sequence[str] | None) -> "Column":
        """Return the column with nulls in place of `spellings` (`data.missing_values`)."""
        cells = self.cells.mask_values(tuple(spellings)) if spellings else self.cells
        return self if cells is self.cells else replace(self, cells=cells)

    @property
    def is_numeric(self) -> bool:
        return _is_numeric_type(self.type)

    @property
    def is_temporal(self) -> bool:
        return pa.types.is_date(self.type) or pa.types.is_timestamp(self.type)

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """A float64 per row (NaN if missing), or None unless all cells are plain numbers."""
        if self.is_numeric:
            return self.select_rows(arrow.copy_to_numpy(self.cells.array, np.float64, np.nan))
        plain = self.cells.plain_numbers
        return None if plain is None else self.select_rows(plain)

    @cached_property
    def codes(self) -> np.ndarray:
        return self.select_rows(self.cells.distinct[0])

    @property
    def values(self) -> pa.Array:
        return self.cells.distinct[1]

    def parse_values[Result](self, parse: Callable[[pa.Array], Result]) -> Result:
        """Return `parse(self.values)`, which is cached for all row subsets."""
        if parse not in (cache := self.cells.parse_cache):
            cache[parse] = parse(self.values)
        return cache[parse]

    @property
    def is_blank(self) -> np.ndarray:
        """The mask of `values` that are empty or a default missing-value token."""
        return self.parse_values(find_blank_cells)

    @property
    def keys(self) -> list[str]:
        """The normalised key (see `compute_key`) of each of `values`."""
        return self.parse_values(compute_keys)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of selected rows that contain each of `values`."""
        return np.bincount(self.codes, minlength=len(self.values))

    def sum_weights(self, weight: np.ndarray | None) -> np.ndarray:
        """Return the total `weight` (None: 1 per row) of the rows with each of `values`."""
        return self.counts if weight is None else np.bincount(self.codes, weight, len(self.values))

    def get_spellings(self, keys: Sequence[str]) -> dict[str, str]:
        """Map each of `keys` that occurs to its most frequent text, regardless of row order."""
        used = np.flatnonzero(self.counts)
        values = arrow.take_rows(self.values, used)
        order = arrow.copy_to_numpy(pc.array_sort_indices(values), np.int64, 0)
        order = order[np.argsort(-self.counts[used][order], kind="stable")][::-1]
        pairs = zip(used[order].tolist(), arrow.take_rows(values, order).to_pylist(), strict=True)
        return {keys[code]: normalize("NFC", text) for code, text in pairs}

    def sample_rows(self, sample_size: int) -> "Column":
        """Return a random sample as a separate column, which parses only its own cells."""
        indexes = np.sort(np.random.default_rng(0).choice(len(self), sample_size, replace=False))
        rows = indexes if self.rows is None else self.rows[indexes]
        table = replace(self.table, row_numbers=get_row_numbers(self.table, rows))
        return Column(ColumnCells(self.name, arrow.take_rows(self.cells.array, rows)), table, None)

    def select_rows(self, row_values: np.ndarray) -> np.ndarray:
        return row_values if self.rows is None else row_values.take(self.rows)

    def describe_cells(self, mask: np.ndarray, max_count: int = 3) -> str:
        """Format the first cells that `mask` selects: `'abc' (row 7), 'x' (row 9) and 2 more`."""
        indexes = np.flatnonzero(mask)
        rows = indexes if self.rows is None else np.sort(self.rows[indexes])
        descriptions = []
        for row in rows[:max_count].tolist():
            cell = self.cells.array[row].as_py()
            text = "an empty cell" if cell is None else quote_value(str(cell).strip())
            descriptions.append(f"{text} ({self.table.describe_row(row)})")
        omitted_count = len(rows) - len(descriptions)
        return ", ".join(descriptions) + (f" and {omitted_count:,} more" if omitted_count else "")

    def warn_about_rows(
        self, mask: np.ndarray, before: str, noun: str, after: str, max_count: int = 3
    ) -> None:
        """Warn `{self} {before} {count} {noun}s {after}` if `mask` selects any rows.

        A `{}` in `after` is replaced by the first `max_count` of their cells.
        """
        topic = self.name, before, noun
        if not is_warning_suppressed(topic) and (count := int(np.count_nonzero(mask))):
            after = after.format(self.describe_cells(mask, max_count))
            warn_once(topic, CountedWarning(f"{self} {before}", count, noun, after))

    def __str__(self) -> str:
        return f"Column {quote_value(self.name)} of {self.table.source}"


def parse_missing_numbers(spellings: Sequence[str]) -> list[float]:
    """Return the numbers among the entries of `data.missing_values`."""
    return [float(text) for text in spellings if re.fullmatch(_DECIMAL_NUMBER, text)]


def get_row_numbers(table: Table, rows: np.ndarray | None) -> np.ndarray:
    """Return the 1-based source row number of each of `rows` (None: all)."""
    if table.row_numbers is None:
        return (np.arange(len(table)) if rows is None else rows) + 1
    return table.row_numbers if rows is None else table.row_numbers[rows]


def _is_numeric_type(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype)
