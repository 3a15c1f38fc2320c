"""Detection of subtotal rows, as distinct from a customer or a level that is called Total.

Each row is compared only with the file's first rows, so batch boundaries do not affect the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.arrow import ArrowColumn, from_numpy, match_regex, to_numpy
from torchlogreg.data.layout.cells import Row, get_nonempty, is_word
from torchlogreg.data.numeric_text import parse_plain_numbers
from torchlogreg.data.options import Layout
from torchlogreg.data.table import Table

_TOTAL_WORD = (
    r"(?:grand |sub[- ]?|sous-)?total[se]?|totaal|(?-i:Sum|SUM)|(?:zwischen)?summe|gesamt|ergebnis"
    r"|итого?|合计|总计|小计|汇总|合計|小計|集計|합계|소계"
)
# Removing the match from a label leaves the name of its group.
_LABEL = (
    rf"(?i)^\s*(?:{_TOTAL_WORD})(?:[\s:]+(?:for |of |- )?|$)|[\s:(-]+(?:{_TOTAL_WORD})[):]?\s*$"
)
_FRACTION = r"^\D*0[.,]\d+\D*$|[.,](\d{1,2}|\d{4,})\D*$"
_WORD = r"\pL{2}|^\PN*\pL"
_MAX_LABEL_COLUMNS, _MIN_DATA_ROWS, _HEAD_ROWS = 3, 3, 256


class _Candidates(NamedTuple):
    """The indexes of the `rows` with a label like `East Total` and only numbers after it."""

    rows: np.ndarray
    # Shape: rows × the columns that data rows always fill.
    is_empty: np.ndarray
    # Whether a number is over twice the maximum of its column.
    is_large: np.ndarray
    # Whether the label contains `subtotal`, or a level of its column.
    names_group: np.ndarray

    @property
    def is_certain(self) -> np.ndarray:
        empty_counts = self.is_empty.sum(1)
        evidence_counts = np.sum([empty_counts > 1, self.is_large, self.names_group], 0)
        return np.asarray((empty_counts > 0) & (evidence_counts > 1))


class SubtotalDetector:
    def __init__(self, first_rows: Sequence[Row], width: int) -> None:
        self._rows, self._width = [row for row in first_rows if len(get_nonempty(row)) > 1], width
        columns = list(zip(*(row[:20] for row in self._rows[:20]), strict=False))[:width]
        nonempty = [index for index, cells in enumerate(columns) if get_nonempty(cells)]
        textual = [index for index in nonempty if any(map(is_word, columns[index]))]
        self._label_columns = list(dict.fromkeys(nonempty[:1] + textual))[:_MAX_LABEL_COLUMNS]

    def classify_rows(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Return disjoint masks of the rows that are certainly, and possibly, subtotals."""
        is_certain, is_possible = np.zeros((2, len(table)), bool)
        for index in self._label_columns:
            column = table.column(index)
            has_labels = _contains_total_word(column) and match_total_labels(column.unique()).any()
            if has_labels and len(self._data_rows) >= _MIN_DATA_ROWS:
                found, known = (self._find_candidates(t, index) for t in (table, self._head))
                # The first rows lack some groups, but show which cells a subtotal leaves empty.
                for is_empty in np.unique(known.is_empty[known.is_certain], axis=0):
                    found.names_group[(found.is_empty == is_empty).all(1)] = True
                is_certain[found.rows] |= found.is_certain
                is_possible[found.rows] |= found.is_large
        return is_certain, is_possible & ~is_certain

    def _find_candidates(self, table: pa.Table, label_index: int) -> _Candidates:
        is_level = to_numpy(pc.is_in(table.column(label_index), self._find_levels(label_index)))
        rows = np.flatnonzero(match_total_labels(table.column(label_index)) & ~is_level)
        columns = table.take(from_numpy(rows)).columns
        has_word, is_large = np.zeros((2, len(rows)), bool)
        for index, column in enumerate(columns[label_index + 1 :], label_index + 1):
            has_word |= match_regex(column, _WORD)
            if index in self._maxima:
                is_large |= _estimate_magnitudes(column) > 2 * self._maxima[index]
        is_empty = np.zeros((len(rows), len(self._complete_columns)), bool)
        for position, index in enumerate(self._complete_columns):
            is_empty[:, position] = ~match_regex(columns[index], r"\S")
        groups = pc.replace_substring_regex(columns[label_index], _LABEL, "")
        levels = self._data_rows.column(label_index).drop_null().unique()
        names_group = match_regex(columns[label_index], "(?i)sub[- ]?total")
        names_group |= to_numpy(pc.is_in(groups, levels))
        return _Candidates(*(array[~has_word] for array in (rows, is_empty, is_large, names_group)))

    def _find_levels(self, column_index: int) -> pa.Array:
        """Return the values of a column that occur in several complete rows among the first."""
        is_complete = np.ones(len(self._head), bool)
        for index in self._complete_columns:
            is_complete &= match_regex(self._head.column(index), r"\S")
        counts = self._head.column(column_index).filter(from_numpy(is_complete)).value_counts()
        return counts.field(0).filter(from_numpy(to_numpy(counts.field(1)) > 1))

    @cached_property
    def _head(self) -> pa.Table:
        width = self._width
        return arrow.from_rows([[*row, *[""] * width][:width] for row in self._rows], width)

    @cached_property
    def _data_rows(self) -> pa.Table:
        masks = [match_total_labels(self._head.column(index)) for index in self._label_columns]
        return self._head.filter(from_numpy(~np.any(masks, 0)))

    @cached_property
    def _complete_columns(self) -> list[int]:
        fractions = (match_regex(column, r"\S").mean() for column in self._data_rows.columns)
        return [index for index, fraction in enumerate(fractions) if fraction > 0.95]

    @cached_property
    def _maxima(self) -> dict[int, float]:
        """The maximum of each numeric column, except ascending ones such as an id."""
        columns = enumerate(self._data_rows.columns)
        sizes = {
            i: _estimate_magnitudes(c) for i, c in columns if match_regex(c, _WORD).mean() < 0.5
        }
        return {
            i: max(values.max(), 1) for i, values in sizes.items() if (np.diff(values) < 0).any()
        }


@dataclass(frozen=True)
class TrainingHints:
    """The properties of the training rows that determine how a test file is read."""

    # The columns that are not plain numbers, whose test cells must stay text.
    text_columns: frozenset[str]
    # The column name and value of each level that looks like the label of a total.
    total_levels: frozenset[tuple[str, str]]

    @classmethod
    def from_table(cls, table: Table) -> "TrainingHints":
        names, levels = set(table.declared_levels), set[tuple[str, str]]()
        for name, column in table.iterate_columns():
            if arrow.is_text(column.type) and parse_plain_numbers(column[:_HEAD_ROWS]) is None:
                names.add(name)
                if _contains_total_word(values := pa.chunked_array(arrow.get_value_chunks(column))):
                    distinct = values.unique()
                    labels = distinct.filter(from_numpy(match_total_labels(distinct)))
                    levels.update((name, label) for label in labels.to_pylist())
        return cls(frozenset(names), frozenset(levels))

    def merge_hints(self, other: "TrainingHints") -> "TrainingHints":
        text_columns = self.text_columns | other.text_columns
        return TrainingHints(text_columns, self.total_levels | other.total_levels)

    def extend_layout(self, layout: Layout | None) -> Layout | None:
        """Return a layout that labels `text_columns`, and under which `total_levels` are data."""
        layout = layout and replace(layout, known_labels=dict.fromkeys(self.text_columns, ()))
        if layout is None or layout.rules_version == 1 or not self.total_levels:
            return layout
        levels: dict[str, list[str]] = {}
        for name, label in self.total_levels:
            levels.setdefault(name, []).append(label)
        return replace(layout, levels=levels)


def match_total_labels(column: ArrowColumn) -> np.ndarray:
    """Return a mask of the cells like `Total`, `East Total` or `Subtotal for East`."""
    return match_regex(column, _LABEL)


def _contains_total_word(column: pa.ChunkedArray) -> bool:
    """Search each chunk's data buffer as one string, which is much faster than cell by cell."""
    for data in filter(None, (chunk.buffers()[2] for chunk in column.chunks)):
        if np.frombuffer(data, np.uint8).max(initial=0) >= ord("A"):
            offsets = pa.py_buffer(np.array([0, data.size], np.int64))
            text = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, data])
            if match_regex(text, f"(?i){_TOTAL_WORD}")[0]:
                return True
    return False


def _estimate_magnitudes(column: ArrowColumn) -> np.ndarray:
    """Return the approximate integer part of each cell, with any punctuation; 0 without digits."""
    digits = pc.replace_substring_regex(
        pc.replace_substring_regex(column, _FRACTION, ""), r"\D", ""
    )
    has_digits = match_regex(digits, r"\d")
    return np.where(has_digits, arrow.cast_to_floats(digits, has_digits), 0)
