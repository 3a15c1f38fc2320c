"""Operations on a block of lines as bytes: the Arrow parser, and the marking of quoted `NA`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from torchlogreg.data.arrow import from_strings
from torchlogreg.data.delimited.dialect import Dialect
from torchlogreg.data.delimited.stream import count_bare_returns, count_lines
from torchlogreg.data.table import Table

_MAX_LINES_PER_ROW = 1000
_TO_SPACES = bytes.maketrans(b"\t\r", b"  ")
_LINE_FEED, _SPACE, _QUOTE = b'\n "'
# A Unicode noncharacter, which is reserved for use within a program.
_MARKER = "\ufdd0"
_NA, _MARKED_NA, _NULL = from_strings(["NA", f"NA{_MARKER}", ""])


class ParsedBlock(NamedTuple):
    columns: pa.Table
    # The index of each row's first line within the block.
    row_starts: np.ndarray
    line_count: int


class ArrowParser:
    """Parses blocks of well-formed rows into string columns. It is thread-safe."""

    def __init__(self, dialect: Dialect, width: int) -> None:
        self.dialect, self.names = dialect, list(map(str, range(width)))
        self._parse_options = csv.ParseOptions(
            delimiter=dialect.delimiter, ignore_empty_lines=False, newlines_in_values=True
        )
        types = dict.fromkeys(self.names, pa.string())
        self._convert_options = csv.ConvertOptions(
            column_types=types, null_values=[""], strings_can_be_null=True, check_utf8=False
        )

    def parse_block(self, block: bytes) -> ParsedBlock | None:
        """Return the rows of `block`, or None if any line needs the slower csv module."""
        has_quotes, splits_on_spaces = b'"' in block, self.dialect.delimiter == " "
        if count_bare_returns(block):
            return None
        if has_quotes and (splits_on_spaces or (self.dialect.is_padded and b' "' in block)):
            return None
        block = block if block.endswith(b"\n") else block + b"\n"
        # The appended empty line yields no row if a quote is still open at the end.
        text = _collapse_spaces(block) if splits_on_spaces else block + b"\n" * has_quotes
        options = csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(text))
        try:
            reader = pa.BufferReader(text)
            columns = csv.read_csv(reader, options, self._parse_options, self._convert_options)
        except pa.ArrowInvalid:
            return None
        row_count = len(columns) - has_quotes
        line_count = count_lines(block) if has_quotes else row_count
        starts = np.arange(row_count) if line_count == row_count else self._find_row_starts(block)
        if starts is None or len(starts) != row_count:
            return None
        columns = columns[:row_count]
        columns = columns if splits_on_spaces else self.strip_padding(columns)
        return ParsedBlock(columns, starts, line_count)

    def strip_padding(self, columns: pa.Table) -> pa.Table:
        if not self.dialect.is_padded:
            return columns
        return pa.table([pc.utf8_ltrim(column, " ") for column in columns], self.names)

    def _find_row_starts(self, block: bytes) -> np.ndarray | None:
        """Return each row's first line index, or None unless every quote delimits a cell."""
        characters = np.frombuffer(block, np.uint8)
        quotes = np.flatnonzero(characters == _QUOTE)
        # Index -1 is the block's final line feed, which serves as the one before its start.
        neighbors = characters[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
        allowed = list(b'"\r\n' + self.dialect.delimiter.encode())
        # Tab files often have no quoting, so two literal quotes could look like a pair.
        if (
            len(quotes) % 2
            or self.dialect.delimiter == "\t"
            or not np.isin(neighbors, allowed).all()
        ):
            return None
        ends_row = np.searchsorted(quotes, np.flatnonzero(characters == _LINE_FEED)) % 2 == 0
        return np.flatnonzero(np.roll(ends_row, 1))


def align_to_rows(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `blocks`, moving a last row that ends inside quotes to the next block."""
    remainder = b""
    for block in blocks:
        block, remainder = remainder + block, b""
        if b'"' in block and np.count_nonzero(np.frombuffer(block, np.uint8) == _QUOTE) % 2:
            end = len(block)
            for _ in range(_MAX_LINES_PER_ROW):
                if not (start := block.rfind(b"\n", 0, end - 1) + 1):
                    break
                if block.count(b'"', start, end) % 2:
                    block, remainder = block[:start], block[start:]
                    break
                end = start
        yield block
    if remainder:
        yield remainder


def _collapse_spaces(block: bytes) -> bytes:
    """Return `block` with one space between cells, and none at the start or end of a line."""
    characters = np.frombuffer(block.translate(_TO_SPACES), np.uint8)
    for shift in (1, -1):
        neighbors = np.roll(characters, shift)
        is_extra = (characters == _SPACE) & ((neighbors == _SPACE) | (neighbors == _LINE_FEED))
        characters = characters[~is_extra] if is_extra.any() else characters
    return characters.tobytes()


class QuotedNaTracker:
    """Distinguishes `"NA"` from `NA`, which R writes for a missing string, within one file.

    Neither parser reports which cells were quoted, so `mark_block` appends a marker character to
    each quoted `NA` before parsing, and `resolve_markers` removes it afterwards.
    """

    def __init__(self, quoted_columns: Sequence[int]) -> None:
        self._quoted_columns = quoted_columns
        self._has_marker = self._has_na = False

    def mark_block(self, block: bytes) -> bytes:
        if self._quoted_columns and not self._has_na:
            self._has_na = b"NA" in block
        if b'"' in block and b'"NA' in block and b'"NA"' in block:
            self._has_marker = True
            return block.replace(b'"NA"', f'"NA{_MARKER}"'.encode())
        return block

    def resolve_markers(self, table: Table) -> Table:
        """Return `table` with null for each unquoted `NA` among quoted strings, and no markers."""
        if not (self._has_na or self._has_marker):
            return table
        names, columns = table.columns.column_names, table.columns.columns
        for index in self._quoted_columns:
            if pc.any(is_na := pc.equal(columns[index], _NA)).as_py():
                columns[index] = pc.if_else(is_na, _NULL, columns[index])
        marked = frozenset[str]()
        for index, column in enumerate(columns if self._has_marker else ()):
            if pc.any(pc.match_substring(column, _MARKER)).as_py():
                if pc.any(pc.equal(column, _MARKED_NA)).as_py():
                    marked |= {names[index]}
                columns[index] = pc.replace_substring(column, f"NA{_MARKER}", "NA")
        return replace(table, columns=pa.table(columns, names), quoted_na_columns=marked)


def find_quoted_columns(
    records: Sequence[tuple[str, Sequence[str]]], column_indexes: range, has_quoted_header: bool
) -> tuple[int, ...]:
    """Return the positions in `column_indexes` of the columns that quote every string.

    `records` has the source text and the cells of the first rows. A column that has only `NA` and
    empty cells there follows the header.
    """
    if not has_quoted_header and not any('"' in text for text, _ in records):
        return ()
    quoted, unquoted = set[int](), set[int]()
    for text, cells in records:
        offset = 0
        for index, cell in enumerate(cells):
            # Skip the padding that the parser has removed.
            while text.startswith(" ", offset) and not cell.startswith(" "):
                offset += 1
            is_quoted = text.startswith('"', offset)
            if is_quoted or cell not in ("", "NA"):
                (quoted if is_quoted else unquoted).add(index)
            offset += len(cell) + (2 + cell.count('"')) * is_quoted + 1
    selected = set(column_indexes if has_quoted_header else quoted) - unquoted
    return tuple(position for position, index in enumerate(column_indexes) if index in selected)
