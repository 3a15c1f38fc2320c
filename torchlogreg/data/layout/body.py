"""Extraction of the data rows from the rows below the header of a text file or worksheet."""

import logging
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data.arrow import from_numpy, from_strings, match_regex, to_mask, to_rows
from torchlogreg.data.layout.cells import Row, format_row, get_nonempty, is_number_like, is_word
from torchlogreg.data.layout.header import Header
from torchlogreg.data.layout.subtotals import match_total_labels
from torchlogreg.data.table import Table
from torchlogreg.errors import CountedWarning, InputError, InputWarning, merge_warnings

log = logging.getLogger(__name__)

FOOTER_ROWS = 20
_FOOTER_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|totale|totaal|sum|summe|gesamt|итого|合计|总计|合計|합계):?", re.I
)


def extract_data_rows(batches: Iterable[Table], header: Header, ends_file: bool) -> Iterator[Table]:
    """Yield `batches` with named columns, without blank rows, repeated headers and subtotals.

    With `ends_file`, a footer is dropped too. Among rows to predict, interior blank rows stay.
    """
    messages: list[CountedWarning] = []
    blank_rows: deque[np.ndarray] = deque()
    batches = (_drop_blank_and_header_rows(batch, header, blank_rows) for batch in batches)
    for batch in _drop_footer(batches, header, ends_file):
        is_certain, is_possible = _find_subtotals(batch, header)
        for mask, verb, reason in (
            (is_certain, "Left out", "taken for subtotals"),
            (is_possible, "Kept", "that may be subtotals, and if so should be deleted"),
        ):
            if mask.any():
                row = int(mask.argmax())
                cells = format_row(to_rows(batch.columns[row : row + 1])[0])
                suffix = f"of {batch.source} {reason}: first {batch.describe_row(row)}, {cells}."
                warning = CountedWarning(verb, int(mask.sum()), "row", suffix)
                messages = merge_warnings([*messages, warning])
        if len(batch := _drop_rows(batch, is_certain)):
            yield _name_columns(_restore_blank_rows(batch, blank_rows), header)
    for warning in messages:
        warnings.warn(warning, stacklevel=2)


def _find_subtotals(batch: Table, header: Header) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of certain and possible subtotals, except rows with a trained level."""
    is_certain, is_possible = header.subtotals.classify_rows(batch.columns)
    for index in header.levels or () if (is_certain | is_possible).any() else ():
        column = batch.columns.column(index)
        labels = column.filter(from_numpy((is_certain | is_possible) & match_total_labels(column)))
        levels = [x for x in labels.unique().to_pylist() if header.is_trained_level(index, x)]
        is_data = to_mask(pc.is_in(column, from_strings(levels)))
        is_certain, is_possible = is_certain & ~is_data, is_possible & ~is_data
    return is_certain, is_possible


def _drop_blank_and_header_rows(batch: Table, header: Header, blanks: deque[np.ndarray]) -> Table:
    """Among rows to predict, also append the numbers of the blank rows to `blanks`."""
    if header.width == 1:  # A blank row is then a missing value.
        return batch
    is_dropped = _find_equal_rows(batch.columns, [""] * header.width)
    if header.levels is not None and is_dropped.any():
        blanks.append(batch.get_row_numbers()[is_dropped])
    if header.cells is not None:
        is_dropped |= _find_equal_rows(batch.columns, header.cells)
    return _drop_rows(batch, is_dropped)


def _restore_blank_rows(batch: Table, blank_rows: deque[np.ndarray]) -> Table:
    """Insert the `blank_rows` that precede the last row of `batch`, and dequeue them."""
    row_numbers, restored = batch.get_row_numbers(), []
    while blank_rows and blank_rows[0][0] < row_numbers[-1]:
        pending = blank_rows.popleft()
        count = np.searchsorted(pending, row_numbers[-1])
        restored.append(pending[:count])
        if count < len(pending):
            blank_rows.appendleft(pending[count:])
    if not restored:
        return batch
    row_numbers = np.concatenate([row_numbers, *restored])
    order = np.argsort(row_numbers)
    indexes = from_numpy(np.where(order < len(batch), order, np.nan)).cast(pa.int64())
    return replace(batch, columns=batch.columns.take(indexes), row_numbers=row_numbers[order])


def _drop_rows(batch: Table, mask: np.ndarray) -> Table:
    if not mask.any():
        return batch
    columns = batch.columns.filter(from_numpy(~mask))
    return replace(batch, columns=columns, row_numbers=batch.get_row_numbers()[~mask])


def _find_equal_rows(columns: pa.Table, cells: Row) -> np.ndarray:
    """Return a mask of the rows that equal `cells`, ignoring surrounding whitespace."""
    is_equal = np.ones(len(columns), bool)
    for index, cell in enumerate(map(str.strip, cells)):
        if not is_equal.any():  # The first column nearly always decides.
            break
        column = columns.column(index)
        if cell:
            is_equal &= to_mask(pc.equal(pc.utf8_trim_whitespace(column), from_strings([cell])[0]))
        else:
            has_length = pc.binary_length(column).cast(pa.bool_())
            is_equal &= ~to_mask(pc.and_not(has_length, pc.utf8_is_space(column)))
    return is_equal


def _drop_footer(batches: Iterable[Table], header: Header, ends_file: bool) -> Iterator[Table]:
    pending = None
    for batch in batches:
        # Any row may be among the last, so it is buffered until `FOOTER_ROWS` rows follow it.
        if pending is not None and len(batch) < FOOTER_ROWS:
            columns = pa.concat_tables([pending.columns, batch.columns])
            numbers = np.concatenate([pending.get_row_numbers(), batch.get_row_numbers()])
            both = replace(batch, columns=columns, row_numbers=numbers)
            split = max(len(both) - FOOTER_ROWS, 0)
            pending, batch = both.slice_rows(0, split), both.slice_rows(split, len(both))
        if pending:
            yield pending
        pending = batch
    if pending and (stop := _find_footer_start(pending, header) if ends_file else len(pending)):
        yield pending.slice_rows(0, stop)


def _find_footer_start(table: Table, header: Header) -> int:
    """Return the index of the first row of the totals and notes that end `table`; report them."""
    start = max(len(table) - FOOTER_ROWS, 0)
    rows, numbers = to_rows(table.columns[start:]), table.get_row_numbers()[start:]
    follows_gap = np.diff(numbers, prepend=numbers[:1]) > 1
    stop = len(rows)
    while stop and _is_footer_row(rows[:stop], header, bool(follows_gap[:stop][-3:].any())):
        stop -= 1
    if notes := [row for row in rows[stop:] if get_nonempty(row)]:
        message = (
            f"{table.source}: {len(notes)} row(s) below the data, such as {format_row(notes[0])}, "
            "are taken for totals or notes and left out."
        )
        is_certain, is_possible = header.subtotals.classify_rows(table.columns[start + stop :])
        if (is_certain | is_possible | [len(get_nonempty(row)) < 2 for row in rows[stop:]]).all():
            log.info("%s", message)
        else:
            warnings.warn(message, InputWarning, stacklevel=2)
    return start + stop


def _is_footer_row(rows: list[list[str]], header: Header, follows_gap: bool) -> bool:
    """Return whether the last of `rows` is blank, a note or a total."""
    *rows_above, row = rows
    cells = get_nonempty(row)
    if not cells or cells == ["```"]:
        return True
    index = next(index for index, cell in enumerate(row) if cell.strip())
    if header.width == 1 or index >= len(header.profiles) or not is_word(cells[0]):
        return False
    if header.profiles[index].counts[cells[0]] > 1 or header.is_trained_level(index, cells[0]):
        return False
    if len(cells) == 1:
        return header.profiles[index].is_numeric or follows_gap
    # In a sorted file, a level called Total may first occur after the profiled rows.
    full_rows = (other for other in rows_above if len(get_nonempty(other)) == header.width)
    is_level = sum(other[index] == row[index] for other in full_rows) >= 2
    is_total = _FOOTER_TOTAL.fullmatch(cells[0]) is not None and all(map(is_number_like, cells[1:]))
    return is_total and not is_level


def _name_columns(table: Table, header: Header) -> Table:
    """Apply the names of `header`, and drop the margin columns, which must be empty."""
    for index in (index for index in range(header.width) if index not in header.column_indexes):
        if (has_content := match_regex(table.columns.column(index), r"\S")).any():
            raise InputError(
                f"Row {table.get_row_numbers()[has_content.argmax()]} of {table.source} has a cell "
                f"in column {index + 1}, which is empty in the first rows. Remove it, or give the "
                "file a header."
            )
    columns = table.columns.select(header.column_indexes).rename_columns(header.names)
    return replace(table, columns=columns, named=header.cells is not None)
