"""Delimited text and LIBSVM, which are distinguished by their first lines."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from torchlogreg.data.delimited import boundaries, stream
from torchlogreg.data.delimited.dialect import Dialect, detect_dialect
from torchlogreg.data.delimited.reader import DelimitedReader
from torchlogreg.data.formats import libsvm
from torchlogreg.data.formats.base import File, Format, estimate_row_bytes
from torchlogreg.data.layout.header import SAMPLE_ROWS
from torchlogreg.data.options import Layout
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError

_SAMPLE_CHARACTERS = 2**20


class TextFormat(Format):
    name = "text"

    def recognises(self, path: Path, start: bytes) -> bool:
        return True

    def batches(self, file: File) -> Iterator[Table]:
        return _read_range(file, stream.detect_encoding(file), stream.ByteRange())

    def survey(self, file: File, span: range) -> boundaries.SpanScan | None:
        if stream.is_compressed(file.path):
            return None
        dialect = Dialect(",")
        # The encoding is not known yet, but delimiters are ASCII. `share` will report any error.
        with suppress(InputError, csv.Error), stream.open_text(file, None) as lines:
            dialect = detect_dialect(_read_head(file, lines), file.options.delimiter, ())
        return boundaries.scan_span(file.path, span, dialect)

    def share(self, file: File, span: range, surveys: Sequence[Any]) -> Iterable[Table]:
        encoding = None if stream.is_compressed(file.path) else stream.detect_encoding(file)
        if encoding is None or not stream.is_splittable(encoding):
            return super().share(file, span, surveys)
        byte_range = boundaries.find_byte_range(file.path, span, surveys)
        return _read_range(file, encoding, byte_range) if byte_range else ()

    def read_layout(self, file: File) -> Layout | None:
        if reader := _create_reader(file, stream.detect_encoding(file)):
            return Layout(reader.header.names, reader.header.cells is not None)
        # Any index base marks a file of only labels as LIBSVM. `unify_schemas` sets the real one.
        return Layout(named=False, index_base=1)

    def estimated_bytes(self, file: File) -> int:
        return int(stream.estimate_line_count(file) * estimate_row_bytes(self.batches(file)))


FORMAT = TextFormat()


def _read_range(file: File, encoding: str, byte_range: stream.ByteRange) -> Iterator[Table]:
    reader = _create_reader(file, encoding)
    line_number = reader.line_number if reader else (file.options.skiprows or 0) + 1
    block_bytes = reader.block_bytes if reader else libsvm.BLOCK_BYTES
    blocks = stream.read_blocks(file, encoding, byte_range, block_bytes)
    blocks = stream.skip_lines(blocks, line_number - byte_range.first_line_number)
    line_number = max(line_number, byte_range.first_line_number)
    if reader:
        reader.line_number = line_number
        yield from reader.read_tables(blocks, ends_file=byte_range.stop is None)
    else:
        yield from libsvm.parse_blocks(blocks, line_number, file.name)


def _create_reader(file: File, encoding: str) -> DelimitedReader | None:
    """Return a reader for delimited text, or None for LIBSVM."""
    with stream.open_text(file, encoding) as lines:
        head = _read_head(file, lines)
        is_libsvm = file.options.delimiter is None and libsvm.is_libsvm(head, file.layout)
        return None if is_libsvm else DelimitedReader(file, head, lines)


def _read_head(file: File, lines: IO[str]) -> list[str]:
    """Return the first `lines` after `data.skiprows`. Raise if they cannot be a table."""
    head: list[str] = []
    size, start = 0, file.options.skiprows or 0
    for line in islice(lines, start, start + SAMPLE_ROWS):
        head.append(line if head else line.removeprefix("\ufeff"))
        size += len(line)
        if size > _SAMPLE_CHARACTERS and len(head) >= 8:
            break
    text = "".join(head[:8]).lstrip()
    if not any(line.strip(",;| \t\r\n") for line in head):
        raise file.make_empty_error()
    if text.lower().startswith(('{"', "[{", "{\n", "[\n", "<?xml", "<!doctype", "<html", "%pdf")):
        raise InputError(
            f"{file.name} starts with {text[:15]!r}, so it is not a table. Save it as CSV, Excel, "
            "Parquet, Feather, LIBSVM or .npz."
        )
    return head
