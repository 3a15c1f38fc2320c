"""The reader of delimited text, which parses blocks of lines into tables of strings."""

import io
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from torchlogreg.data.arrow import from_numpy, from_rows, from_strings, to_numpy
from torchlogreg.data.delimited.blocks import (
    ArrowParser,
    ParsedBlock,
    QuotedNaTracker,
    align_to_rows,
    find_quoted_columns,
)
from torchlogreg.data.delimited.dialect import detect_dialect
from torchlogreg.data.formats.base import File
from torchlogreg.data.layout.body import extract_data_rows
from torchlogreg.data.layout.cells import Row, format_row, get_nonempty, is_number_like, is_word
from torchlogreg.data.layout.header import find_header
from torchlogreg.data.layout.subtotals import match_total_labels
from torchlogreg.data.options import check_column_count
from torchlogreg.data.table import Table
from torchlogreg.data.threads import map_in_threads
from torchlogreg.errors import InputError, InputWarning

BLOCK_BYTES = 2**21
_MAX_NOTES = 100
_DOS_END_OF_FILE = "\x1a"


class DelimitedReader:
    """Parses one file once: well-formed blocks with Arrow, and the others with the csv module."""

    def __init__(self, file: File, head: list[str], rest: Iterator[str]) -> None:
        """Detect the dialect and header. `head` has the first lines, and `rest` the others."""
        options, layout, self.source = file.options, file.layout, file.name
        check_column_count(max(head[0].count(delimiter) + 1 for delimiter in ",;\t"), file.name)
        self.dialect = detect_dialect(head, options.delimiter, layout.columns if layout else ())
        records = list(self.dialect.parse_records(head, rest))
        # Between unquoted commas, an extra cell is more likely half of 1,5 than a row name of R.
        allow_row_names = self.dialect.delimiter != "," or head[0].startswith('"')
        self.header = header = find_header([cells for _, cells in records], file, allow_row_names)
        self.width = header.width
        if self.width == 1 and layout is None:
            raise InputError(
                f"{file.name} has a single column, starting {format_row(records[0][1])}. Set "
                "data.delimiter to the character between its cells, or save it again as CSV."
            )
        body = records[header.data_start :]
        start = body[0][0].start if body else len(head)
        rows = [
            ("".join(head[i] for i in span), row) for span, row in body if len(row) == self.width
        ]
        is_quoted = header.cells is not None and head[max(start - 1, 0)].startswith('"')
        self._quoted_columns = find_quoted_columns(rows, header.column_indexes, is_quoted)
        # The number of the next line to parse.
        self.line_number = (options.skiprows or 0) + start + 1
        # A wide file needs enough rows per block to amortize the work per column.
        self.block_bytes = max(BLOCK_BYTES, min(BLOCK_BYTES // 2**9 * self.width, 2**26))
        # A run that is resumed under version 1 must get the rows that it started with.
        self._rejects_malformed_rows = options.rules_version > 1 or header.levels is not None
        # Among rows to predict, a line of only delimiters is a row and an empty line is not.
        self._skips_empty_lines = header.levels is not None and self.width > 1
        self._parser = ArrowParser(self.dialect, self.width)
        self._short_line_count = self._first_short_line = 0
        self._seen_widths: set[int] = set()
        self._notes: list[tuple[int, Row]] = []

    def read_tables(self, blocks: Iterable[bytes], ends_file: bool) -> Iterator[Table]:
        """Yield the data rows of `blocks`, the first of which starts at `line_number`."""
        tracker = QuotedNaTracker(self._quoted_columns)
        tables = self._parse_blocks(map(tracker.mark_block, blocks))
        yield from map(tracker.resolve_markers, extract_data_rows(tables, self.header, ends_file))
        if self._short_line_count:
            self._warn(
                f"{self._short_line_count:,} line(s) end early, first line "
                f"{self._first_short_line}. Their last cells are read as missing."
            )
        if self._notes:
            line_number, cells = self._notes[0]
            example = f"first line {line_number}: {format_row(cells)}"
            self._warn(f"{len(self._notes)} line(s) are taken for notes and left out, {example}.")

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.source}: {message}", InputWarning, stacklevel=2)

    def _make_line_error(self, index: int, message: str) -> InputError:
        return InputError(f"Line {self.line_number + index} of {self.source} {message}")

    def _parse_blocks(self, blocks: Iterable[bytes]) -> Iterator[Table]:
        parse_block = self._parser.parse_block
        attempts = map_in_threads(lambda block: (block, parse_block(block)), align_to_rows(blocks))
        # The remaining lines of a block into which the previous block's last record extends.
        remainder: deque[str] = deque()

        def iterate_next_lines() -> Iterator[str]:
            for block, _ in attempts:
                remainder.extend(io.StringIO(block.decode(), newline=""))
                while remainder:
                    yield remainder.popleft()

        for block, parsed in attempts:
            while block:
                if parsed is None:
                    parsed = self._parse_irregular_block(block.decode(), iterate_next_lines())
                else:
                    parsed = self._validate_block(parsed, block)
                row_numbers = parsed.row_starts + self.line_number
                yield Table(parsed.columns, source=self.source, row_numbers=row_numbers)
                self.line_number += parsed.line_count
                block = "".join(remainder).encode()
                remainder.clear()
                parsed = parse_block(block) if block else None

    def _validate_block(self, parsed: ParsedBlock, block: bytes) -> ParsedBlock:
        """Check Arrow's result for unintended quotes, and drop empty lines in rows to predict."""
        columns, starts, line_count = parsed
        if len(starts) < line_count:
            lines, stops = block.split(b"\n"), np.append(starts[1:], line_count)
            delimiter = self.dialect.delimiter.encode()
            for start, stop in np.column_stack([starts, stops])[stops > starts + 1].tolist():
                if lines[start].count(delimiter) == self.width - 1:
                    self._check_multiline_record(
                        [line.decode() for line in lines[start:stop]], start
                    )
        if self._skips_empty_lines and all(column.null_count for column in columns.columns):
            lines, has_cells = block.split(b"\n"), np.ones(len(starts), bool)
            for row in np.flatnonzero(to_numpy(columns.column(0).is_null())).tolist():
                has_cells[row] = self._has_cells(lines[starts[row]].decode())
            return ParsedBlock(columns.filter(from_numpy(has_cells)), starts[has_cells], line_count)
        return parsed

    def _has_cells(self, line: str) -> bool:
        return bool(line.strip()) or (self.dialect.delimiter == "\t" and "\t" in line)

    def _check_multiline_record(self, lines: list[str], index: int) -> None:
        """Raise if each of the `lines` of one record, from line `index`, is also a valid row."""
        delimiter, width = self.dialect.delimiter, self.width
        if not self._rejects_malformed_rows or width == 1:
            return
        if any(line.count(delimiter) != width - 1 for line in lines):
            return
        rows = [line.split(delimiter) for line in lines]
        opening = next((i for i, cell in enumerate(rows[0]) if cell.count('"') % 2), None)
        if opening in [self.header.column_indexes[i] for i in self._quoted_columns]:
            return
        for row in rows:
            pairs = zip(row, self.header.profiles, strict=False)
            matches = [profile.match_cell(cell.strip().strip('"')) for cell, profile in pairs]
            if matches.count(False) >= max(matches.count(True), 1):
                return
        raise self._make_line_error(
            index,
            f"opens a quote that closes in line {self.line_number + index + len(lines) - 1}, but "
            f"each of these lines has the {width} cells of a row: {format_row(rows[0])}. Remove "
            "the quotes. If they do enclose one cell, save the file with every text cell quoted.",
        )

    def _parse_irregular_block(self, block: str, rest: Iterator[str]) -> ParsedBlock:
        lines = self._split_lines(block, rest)
        rows, starts = [], []
        for span, cells in list(self.dialect.parse_records(lines, rest)):
            if len(span) > 1:
                self._check_multiline_record(lines[span.start : span.stop], span.start)
            elif self._skips_empty_lines and not self._has_cells(lines[span.start]):
                continue
            if len(cells) != self.width:
                cells = self._repair_row(cells, "".join(lines[span.start : span.stop]), span.start)
            if cells:
                rows.append(cells)
                starts.append(span.start)
        columns = self._parser.strip_padding(from_rows(rows, self.width))
        return ParsedBlock(columns, np.array(starts, np.int64), len(lines))

    def _split_lines(self, block: str, rest: Iterator[str]) -> list[str]:
        """Return the lines of `block`. A bare CR ends a line unless it is inside a row."""
        lines = list(io.StringIO(block, newline=""))
        if block.count("\r") == block.count("\r\n"):
            return lines
        joined: list[str] = []
        for line in chain(lines, islice(rest, int(block.endswith("\r")))):
            if joined and self._is_split_row(joined[-1], line):
                joined[-1] = joined[-1][:-1] + " " + line
            else:
                joined.append(line)
        return joined

    def _is_split_row(self, first: str, second: str) -> bool:
        """Return whether two lines are one row with a carriage return inside a cell."""
        if not (first.endswith("\r") and first.strip() and second.strip()) or first.count('"') % 2:
            return False
        cells = self.dialect.parse_line(first[:-1] + " " + second)
        return len(cells) == self.width > 1 and not second.startswith("```")

    def _repair_row(self, cells: list[str], line: str, index: int) -> list[str]:
        """Return `cells` resized to the table's width, or [] for a note. Raise if misaligned."""
        width, count = self.width, len(cells)
        # If an earlier line had as many cells, this line is not truncated.
        is_known_width = count in self._seen_widths
        self._seen_widths.add(count)
        if line == _DOS_END_OF_FILE and self._rejects_malformed_rows:
            return []
        if not get_nonempty(cells[width:]) and (count > width or not get_nonempty(cells)):
            return (cells + [""] * width)[:width]
        if len(unpadded := replace(self.dialect, is_padded=True).parse_line(line)) == width:
            return unpadded
        pairs = list(zip(cells, self.header.profiles, strict=False))
        has_extra_word = any(profile.is_numeric and is_word(cell) for cell, profile in pairs)
        has_extra_number = any(p.is_categorical and is_number_like(cell) for cell, p in pairs)
        is_free_text = not any(map(is_number_like, cells)) and (
            has_extra_word or count == 1 < width - 1
        )
        is_comment = line.startswith(("```", "# "))
        is_complete = line.endswith(("\n", "\r")) or is_comment or is_known_width
        is_complete = is_complete or (is_free_text and (has_extra_word or " " in line.strip()))
        is_complete = is_complete or bool(match_total_labels(from_strings(cells[:1])).any())
        problem = f"has {count} cell(s) where the table has {width}"
        if count < width and self._rejects_malformed_rows and not is_complete:
            raise self._make_line_error(
                index,
                f"{problem}, and no line end: {format_row(cells)}. The file seems truncated; copy "
                "it again. If the line is complete, end it with a line break.",
            )
        if (is_free_text or is_comment) and len(self._notes) < _MAX_NOTES:
            self._notes.append((self.line_number + index, cells))
            return []
        # With spaces as the delimiter, nothing shows which cell is missing.
        may_be_shifted = has_extra_word or has_extra_number or self.dialect.delimiter == " "
        if count < width and not may_be_shifted and not is_free_text:
            self._short_line_count += 1
            self._first_short_line = self._first_short_line or self.line_number + index
            return cells + [""] * (width - count)
        raise self._make_line_error(
            index,
            f"{problem}: {format_row(cells)}. Correct the line (a cell that contains the delimiter "
            "needs quotes), or set data.delimiter or data.skiprows.",
        )
