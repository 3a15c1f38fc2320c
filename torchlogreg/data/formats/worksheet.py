"""The cells of one worksheet: merged ranges, exact numbers, dates and durations."""

import re
import zipfile
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.arrow import ArrowColumn, from_numpy, match_regex, to_mask
from torchlogreg.data.formats.base import File
from torchlogreg.data.layout.body import extract_data_rows
from torchlogreg.data.layout.header import SAMPLE_ROWS, find_header
from torchlogreg.data.layout.subtotals import SubtotalDetector, match_total_labels
from torchlogreg.data.table import Table

_MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):([A-Z]+)(\d+)""")
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?$"
_TIMESTAMP = r"^\d{4}-\d\d-\d\d \d\d:"
# calamine formats durations and times of day as timestamps near the epoch.
_EARLY_TIMESTAMP = r"^1(89\d|90[0-4])-\d\d-\d\d \d\d:"


def load_sheet(book: Any, name: str, **options: Any) -> pa.Table:
    options = {"skip_rows": 0, "schema_sample_rows": None} | options
    return pa.Table.from_batches([book.load_sheet(name, header_row=None, eager=True, **options)])


def parse_column_letters(letters: bytes) -> int:
    """Return the number of a spreadsheet column: 1 for A, 27 for AA."""
    return sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1]))


class Worksheet:
    """The sheet `name` of a fastexcel `book`, whose `cells` have been loaded as text."""

    def __init__(self, file: File, book: Any, name: str, cells: pa.Table) -> None:
        self.file, self.book, self.name, self.cells = file, book, name, cells
        self.epoch, skiprows = _read_epoch(file.path), file.options.skiprows or 0
        self.header = find_header(arrow.to_rows(cells[skiprows:][:SAMPLE_ROWS]), file)
        self.data_start = skiprows + self.header.data_start
        # For each column with merged cells: the row that stores each cell's value.
        self.source_rows: dict[int, np.ndarray] = {}

    def read_tables(self) -> list[Table]:
        start, header = self.data_start, self.header
        if ranges := [r for r in _read_merged_ranges(self.file.path, self.name) if r[0] >= start]:
            self._fill_merged_ranges(ranges)
            first_rows = arrow.to_rows(self.cells[start:][:SAMPLE_ROWS])
            header = replace(header, subtotals=SubtotalDetector(first_rows, header.width))
        row_numbers = np.arange(start, len(self.cells)) + 1
        body = Table(self.cells[start:], source=self.file.name, row_numbers=row_numbers)
        return list(map(self._restore_types, extract_data_rows([body], header, ends_file=True)))

    def _fill_merged_ranges(self, ranges: list[tuple[int, int, int, int]]) -> None:
        """Copy the value of each merged range from its first cell to its other cells.

        Otherwise blank rows and the labels of totals are not filled, so that both are detectable.
        """
        # calamine omits the empty columns at the left.
        first_row = self.book.load_sheet(self.name, header_row=None, n_rows=1, dtypes="string")
        margin = int(first_row.available_columns()[0].absolute_index)
        (row_count, width), columns = self.cells.shape, self.cells.columns
        is_valid = [arrow.to_numpy(pc.is_valid(column)) for column in columns]
        cell_counts, is_total, source_columns = np.sum(is_valid, 0), {}, {}
        for top, bottom, left, right in ranges:
            left, right = left - margin, min(right - margin, width)
            if top >= row_count or not 0 <= left < width or not is_valid[left][top]:
                continue
            if right > left + 1:
                if left not in is_total:
                    is_total[left] = match_total_labels(columns[left])
                if cell_counts[top] == 1 or is_total[left][top]:
                    right = left + 1
            rows = top + np.flatnonzero(cell_counts[top:bottom])
            for index in range(left, right):
                if index not in source_columns:
                    self.source_rows[index] = np.arange(row_count)
                    source_columns[index] = np.full(row_count, index)
                self.source_rows[index][rows], source_columns[index][rows] = top, left
        for index, rows in self.source_rows.items():
            sources, codes = np.unique(source_columns[index], return_inverse=True)
            chunks = [chunk for i in sources.tolist() for chunk in self.cells.column(i).chunks]
            columns[index] = arrow.take_rows(pa.chunked_array(chunks), codes * row_count + rows)
        self.cells = pa.table(columns, self.cells.column_names)

    def _reload_columns(self, table: Table, indexes: list[int], **options: Any) -> dict[int, Any]:
        """Load the columns `indexes` of `table` from the sheet again, with fastexcel `options`."""
        if not indexes:
            return {}
        rows = table.get_row_numbers() - 1
        start = int(min([rows[0], *(sources[rows].min() for sources in self.source_rows.values())]))
        by_sheet_index = {self.header.column_indexes[index]: index for index in indexes}
        options |= {"skip_rows": start, "n_rows": int(rows[-1]) + 1 - start}
        options["use_columns"] = lambda column: column.index in by_sheet_index
        columns, result = load_sheet(self.book, self.name, **options).columns, {}
        for (sheet_index, index), column in zip(by_sheet_index.items(), columns, strict=True):
            sources = (
                self.source_rows[sheet_index][rows] if sheet_index in self.source_rows else rows
            )
            result[index] = arrow.take_rows(column, sources - start)
        return result

    def _restore_types(self, table: Table) -> Table:
        """Reload numbers, which calamine's text rounds to nine decimals, and normalize times."""
        texts = table.columns.columns
        is_number = [pc.match_substring_regex(text, _PLAIN_NUMBER) for text in texts]
        with_numbers = [index for index, mask in enumerate(is_number) if pc.any(mask).as_py()]
        numeric = [index for index in with_numbers if pc.all(is_number[index]).as_py()]
        numbers = {
            index: column
            for index, column in self._reload_columns(table, numeric).items()
            if pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
            # A cell that is merged with its left neighbour exists only as text.
            if column.null_count <= texts[index].null_count
        }
        mixed = [index for index in with_numbers if index not in numbers]
        for index, exact in self._reload_columns(table, mixed, dtypes="float").items():
            rounded = pc.if_else(is_number[index], texts[index], pa.nulls(len(table), pa.string()))
            differs = from_numpy(to_mask(pc.not_equal(rounded.cast(pa.float64()), exact)))
            texts[index] = pc.if_else(differs, exact.cast(pa.string()), texts[index])
        others = [index for index in range(len(texts)) if index not in numbers]
        if self.file.options.rules_version > 1:
            early = [index for index in others if match_regex(texts[index], _EARLY_TIMESTAMP).any()]
            durations = self._reload_columns(table, early, dtypes="duration")
            for i, inferred in self._reload_columns(table, early).items():
                texts[i] = _restore_durations(texts[i], durations[i], inferred.type, self.epoch)
        for index in others:
            texts[index] = _strip_midnight(_restore_serial_dates(texts[index], self.epoch))
        for index, column in numbers.items():
            texts[index] = column
            with suppress(pa.ArrowInvalid):
                texts[index] = column.cast(pa.int64())
        return replace(table, columns=pa.table(texts, table.columns.column_names))


def _read_merged_ranges(path: Path, sheet: str) -> list[tuple[int, int, int, int]]:
    """Return the zero-based, half-open (top, bottom, left, right) of each .xlsx merged range."""
    errors = zipfile.BadZipFile, zlib.error, KeyError, ElementTree.ParseError
    with suppress(*errors), zipfile.ZipFile(path) as archive:
        relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {relation.attrib["Id"]: relation.attrib["Target"] for relation in relations}
        members = {
            entry.attrib["name"]: targets[value]
            for entry in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(
                ".//{*}sheet"
            )
            for key, value in entry.items()
            if key.endswith("}id")
        }
        xml = archive.read("xl/" + members[sheet].removeprefix("/").removeprefix("xl/"))
        matches = _MERGED_RANGE.findall(xml, max(xml.rfind(b"sheetData>"), 0))
        return [
            (int(top) - 1, int(bottom), parse_column_letters(left) - 1, parse_column_letters(right))
            for left, top, right, bottom in matches
        ]
    return []


def _read_epoch(path: Path) -> np.datetime64 | None:
    """Return the origin of an .xlsx file's serial dates, or None for other workbooks."""
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        uses_1904 = re.search(rb'date1904="(1|true)"', archive.read("xl/workbook.xml"))
        return np.datetime64("1904-01-01" if uses_1904 else "1899-12-30", "s")
    return None


def _restore_durations(
    text: ArrowColumn, durations: ArrowColumn, inferred: pa.DataType, epoch: np.datetime64 | None
) -> ArrowColumn:
    """Return `text` with each duration or time of day as `H:MM:SS`.

    `durations` has the same cells loaded as durations. `inferred` is the type that their number
    formats give the column, which is text if any cell is.
    """
    selected, is_timestamp = match_regex(text, _EARLY_TIMESTAMP), match_regex(text, _TIMESTAMP)
    if pa.types.is_duration(inferred):
        selected = is_timestamp
    elif not (arrow.is_text(inferred) and (selected == is_timestamp).all()):
        day_zero = "1904-01-01" if epoch == np.datetime64("1904-01-01") else "1899-12-31"
        selected = match_regex(text, f"^{day_zero} ")
    mask = from_numpy(selected & arrow.to_numpy(pc.is_valid(durations)))
    milliseconds = durations.filter(mask).cast(pa.duration("ms"), safe=False).cast(pa.int64())
    formatted = arrow.from_strings(list(map(_format_duration, milliseconds.to_pylist())))
    return pc.replace_with_mask(text, mask, formatted.cast(text.type))


def _format_duration(milliseconds: int) -> str:
    seconds, fraction = divmod(abs(milliseconds), 1000)
    time = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return "-" * (milliseconds < 0) + time + (f".{fraction:03}" if fraction else "")


def _restore_serial_dates(text: ArrowColumn, epoch: np.datetime64 | None) -> ArrowColumn:
    """In a column of mostly dates, convert numbers like 45323: dates that lost their format."""
    is_serial = match_regex(text, r"^[1-6]\d{4}(\.\d+)?$")
    if epoch is None or not 0 < is_serial.sum() < match_regex(text, _TIMESTAMP).sum():
        return text
    days = arrow.to_numpy(text.filter(from_numpy(is_serial)).cast(pa.float64()))
    seconds = from_numpy(np.rint(days * 86_400).astype(np.int64) + epoch.astype(np.int64))
    timestamps = seconds.cast(pa.timestamp("s")).cast(pa.string())
    return pc.replace_with_mask(text, from_numpy(is_serial), timestamps)


def _strip_midnight(text: ArrowColumn) -> ArrowColumn:
    """Remove ` 00:00:00` from the timestamps in `text`, if all of them are at midnight."""
    midnight = r"^(\d{4}-\d\d-\d\d) 00:00:00$"
    are_dates = 0 < match_regex(text, midnight).sum() == match_regex(text, _TIMESTAMP).sum()
    return pc.replace_substring_regex(text, midnight, r"\1") if are_dates else text
