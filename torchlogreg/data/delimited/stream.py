"""Decompression and decoding of a text file into UTF-8 blocks of whole lines."""

import codecs
import io
import lzma
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchlogreg.data.formats.base import File
from torchlogreg.errors import InputError, InputWarning

# The encoding is detected from this many bytes at the start of a file.
HEAD_BYTES = 2**22
# By the magic bytes that start a compressed file.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": partial(pa.input_stream, compression="gzip"),
    **{b"BZh%d" % level: partial(pa.input_stream, compression="bz2") for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
    b"\xfd7zXZ": lzma.open,
}
_SPLITTABLE_ENCODING = re.compile(
    r"ascii|utf-8(-sig)?|cp(125\d|932|949)|iso8859-\d+|gb(k|18030|2312)"
)
_NON_ASCII_WORD = re.compile(r"[^\0-\x7f][^\s,;]{0,20}")
_SCAN_BYTES = 2**20


class ByteRange(NamedTuple):
    """The byte offsets of whole lines of a file. A `stop` of None is the end of the file."""

    start: int = 0
    stop: int | None = None
    first_line_number: int = 1


@contextmanager
def open_text(file: File, encoding: str | None) -> Iterator[IO[str]]:
    """Yield the lines of `file`, with their line ends. Without `encoding`, decode ASCII only."""
    encoding, errors = (encoding, "strict") if encoding else ("ascii", "replace")
    with _open_bytes(file) as (stream, _), _report_decoding_errors(file, encoding):
        yield io.TextIOWrapper(stream, encoding, errors, newline="")


def read_blocks(file: File, encoding: str, byte_range: ByteRange, size: int) -> Iterator[bytes]:
    """Yield the whole lines of `byte_range` in UTF-8, about `size` bytes at a time."""
    with _open_bytes(file) as (stream, _), _report_decoding_errors(file, encoding):
        chunks = read_chunks(stream, byte_range.start, byte_range.stop, size)
        if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
            yield from align_to_lines(map(str.encode, codecs.iterdecode(chunks, encoding)))
            return
        for block in align_to_lines(chunks):
            if not block.isascii():
                block.decode()  # Validate here, because Arrow's UTF-8 check is disabled.
            yield block


def read_chunks(stream: IO[bytes], start: int, stop: int | None, size: int) -> Iterator[bytes]:
    if stream.seekable():  # A compressed stream is read once, from its start.
        stream.seek(start)
    while chunk := stream.read(size if stop is None else min(size, stop - start)):
        start += len(chunk)
        yield chunk


def align_to_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `chunks` in blocks that end at line ends."""
    pending: list[bytes] = []
    for chunk in chunks:
        # A final carriage return may be the first half of CRLF.
        if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1:
            yield b"".join([*pending, memoryview(chunk)[:end]])
            pending = []
        pending.append(chunk[end:])
    if last := b"".join(pending):
        yield last


def skip_lines(blocks: Iterator[bytes], count: int) -> Iterator[bytes]:
    """Yield `blocks` without their first `count` lines and without a byte order mark."""
    for block in blocks:
        if count > 0:
            lines = block.splitlines(keepends=True)
            block, count = block[sum(map(len, lines[:count])) :], count - len(lines)
        if block := block.removeprefix(codecs.BOM_UTF8):
            yield block
            break
    yield from blocks


def count_lines(block: bytes) -> int:
    """Count the line ends in `block`: LF, CRLF or CR."""
    characters = np.frombuffer(block, np.uint8)
    return int(np.count_nonzero(characters == ord("\n"))) + count_bare_returns(block)


def count_bare_returns(block: bytes) -> int:
    """Count the carriage returns that no line feed follows."""
    if b"\r" not in block:
        return 0
    characters = np.frombuffer(block, np.uint8)
    is_bare = (characters[:-1] == ord("\r")) & (characters[1:] != ord("\n"))
    return int(np.count_nonzero(is_bare)) + block.endswith(b"\r")


def estimate_line_count(file: File) -> float:
    """Extrapolate the line count of `file` from its first megabytes."""
    with _open_bytes(file) as (stream, raw):
        line_count = 0
        for chunk_count, chunk in enumerate(read_chunks(stream, 0, None, _SCAN_BYTES), 1):
            line_count += max(chunk.count(b"\n"), chunk.count(b"\r"))
            # A decompressor reads ahead, which must be negligible against the bytes consumed.
            if (line_count >= 16 and raw.tell() >= _SCAN_BYTES) or chunk_count >= 32:
                break
        return max(line_count, 1) * file.size / max(raw.tell(), 1)


def is_compressed(path: Path) -> bool:
    with path.open("rb") as raw:
        return raw.read(8).startswith(tuple(_DECOMPRESSORS))


def is_splittable(encoding: str) -> bool:
    """Return whether the bytes of line ends and quotes never occur inside another character."""
    return _SPLITTABLE_ENCODING.fullmatch(codecs.lookup(encoding).name) is not None


def detect_encoding(file: File) -> str:
    """Return `data.encoding` if it is set, and otherwise the encoding of the first bytes."""
    if file.options.encoding:
        return file.options.encoding
    with _open_bytes(file) as (stream, _):
        head = stream.read(HEAD_BYTES)
    if head.isascii() and b"\0" not in head:
        return "utf-8"
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    detected = chardet.detect(head, encoding_era=era, max_bytes=HEAD_BYTES, prefer_superset=True)
    encoding = detected["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        matches = _NON_ASCII_WORD.finditer(head.decode(encoding, "ignore"))
        examples = [match[0] for match in islice(matches, 3)]
        message = f"{file.name} is not UTF-8 and is read as {encoding}, which gives {examples}."
        warnings.warn(f"{message} If that is wrong, set data.encoding.", InputWarning, stacklevel=2)
    return encoding


@contextmanager
def _open_bytes(file: File) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the decompressed stream of `file` and the raw stream beneath it."""
    with file.path.open("rb") as raw:
        start = raw.peek(8)
        magic = next(filter(start.startswith, _DECOMPRESSORS), None)
        try:
            with _DECOMPRESSORS[magic](raw) if magic else raw as stream:
                yield stream, raw
        except (EOFError, lzma.LZMAError, OSError) as error:
            message = f"{file.name} is damaged or truncated ({error}). Copy it again."
            raise InputError(message) from None


@contextmanager
def _report_decoding_errors(file: File, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{file.name} is not {encoding} text. If it is a table, name its encoding, such as "
            "data.encoding=cp1252, or save it as UTF-8."
        ) from None
