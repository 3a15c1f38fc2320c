"""Row boundaries at which ranks split a text file, each having scanned only its own bytes.

Whether a line end is inside a quoted cell depends on all preceding bytes. So each rank scans its
span for both initial states, and the scans of all ranks, in order, determine each actual state.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from torchlogreg.data.delimited.dialect import Dialect
from torchlogreg.data.delimited.stream import ByteRange, align_to_lines, count_lines, read_chunks
from torchlogreg.data.layout.body import FOOTER_ROWS

BLOCK_BYTES = 2**21
_NONEMPTY_LINE = re.compile(rb'[^\s,;|"][^\r\n]*')


class SpanScan(NamedTuple):
    """The lines that start within `span`. The tuples are for a start outside and inside quotes."""

    span: range
    line_count: int
    # The byte offset of the first row, and the number of this span's lines before it.
    first_rows: tuple[tuple[int, int] | None, ...]
    ends_in_quotes: tuple[bool, ...]


def scan_span(path: Path, span: range, dialect: Dialect) -> SpanScan:
    with path.open("rb") as stream:
        offset, stop = _find_line_start(stream, span.start), _find_line_start(stream, span.stop)
        first_rows: list[tuple[int, int] | None] = [(offset, 0) if offset < stop else None, None]
        in_quotes, line_count = [False, True], 0
        for block in align_to_lines(read_chunks(stream, offset, stop, BLOCK_BYTES)):
            if b'"' in block:
                quotes, states = _compute_quote_states(block, dialect)
                if first_rows[1] is None and (end := _find_first_row_end(block, quotes, states[1])):
                    first_rows[1] = offset + end, line_count + count_lines(block[:end])
                in_quotes = [bool(states[initial][-1]) for initial in in_quotes]
            offset, line_count = offset + len(block), line_count + count_lines(block)
    return SpanScan(span, line_count, tuple(first_rows), tuple(in_quotes))


def find_byte_range(path: Path, span: range, scans: Sequence[SpanScan]) -> ByteRange | None:
    """Return the bytes from the row boundary in `span` to the next rank's, or None without one."""
    boundaries = (
        (owner, offset, line_number)
        for owner, offset, line_number in _resolve_boundaries(scans)
        if owner.start >= span.start and (not offset or _has_enough_rows(path, offset))
    )
    owner, start, line_number = next(boundaries, (None, 0, 0))
    if owner != span:
        return None
    return ByteRange(start, next((offset for _, offset, _ in boundaries), None), line_number)


def _resolve_boundaries(scans: Sequence[SpanScan]) -> Iterator[tuple[range, int, int]]:
    """Yield each span in which a row starts, and that row's byte offset and line number."""
    in_quotes, line_number = False, 1
    for scan in scans:
        if first_row := scan.first_rows[in_quotes]:
            yield scan.span, first_row[0], line_number + first_row[1]
        in_quotes, line_number = scan.ends_in_quotes[in_quotes], line_number + scan.line_count


def _has_enough_rows(path: Path, start: int) -> bool:
    """Return whether enough rows follow offset `start` to detect a footer from the rows above."""
    required = FOOTER_ROWS + 4
    with path.open("rb") as stream:
        blocks = align_to_lines(read_chunks(stream, start, None, 2**12))
        lines = (line for block in blocks for line in _NONEMPTY_LINE.finditer(block))
        return sum(1 for _ in islice(lines, required)) == required


def _find_line_start(stream: IO[bytes], offset: int) -> int:
    """Return the first line start from `offset` on. A bare CR, as in a cell, starts no line."""
    if offset:
        stream.seek(offset - 1)
        while (line := stream.readline(BLOCK_BYTES)) and not line.endswith(b"\n"):
            pass
    return stream.tell() if offset else 0


def _compute_quote_states(block: bytes, dialect: Dialect) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the offsets of unescaped quotes and, per initial state, which segments are quoted.

    The parity of the quote count would be wrong after one literal quote, as in `5" disk`. A quote
    can open a cell only after a delimiter, and close a cell only before one.
    """
    body = block.removeprefix(BOM_UTF8)
    characters = np.frombuffer(b"\n" * (1 + len(block) - len(body)) + body + b"\n", np.uint8)
    is_quote = characters == ord('"')
    changes = np.flatnonzero(is_quote[1:] != is_quote[:-1])
    # A doubled quote is an escaped character, so only sequences of odd length count.
    is_odd = (changes[1::2] - changes[::2]) % 2 == 1
    before, last = changes[::2][is_odd], changes[1::2][is_odd]
    separators = b"\r\n" + (b" \t" if dialect.delimiter == " " else dialect.delimiter.encode())
    can_open = np.isin(characters[before], list(separators + b" " * dialect.is_padded))
    toggles = can_open & np.isin(characters[last + 1], list(separators))
    toggle_counts = np.concatenate([[0], np.cumsum(toggles)])
    # Any other quote resets the state to `can_open`.
    resets = np.concatenate([[False], ~toggles])
    last_reset = np.maximum.accumulate(np.where(resets, np.arange(len(resets)), 0))
    is_toggled = (toggle_counts - toggle_counts[last_reset]) % 2 == 1
    states = (np.concatenate([[initial], can_open]) for initial in (False, True))
    return before, [state[last_reset] ^ is_toggled for state in states]


def _find_first_row_end(block: bytes, quotes: np.ndarray, is_quoted: np.ndarray) -> int | None:
    line_ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    row_ends = line_ends[~is_quoted[np.searchsorted(quotes, line_ends)]]
    return int(row_ends[0]) + 1 if len(row_ends) else None
