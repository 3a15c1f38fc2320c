"""Parsing of LIBSVM text, `label index:value ...`, into a sparse block. Labels stay text."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
from pyarrow import csv

from torchlogreg.data.arrow import copy_to_pool, to_numpy
from torchlogreg.data.delimited.stream import count_lines
from torchlogreg.data.options import MAX_LIBSVM_INDEX, Layout, ReadOptions
from torchlogreg.data.table import Table
from torchlogreg.data.threads import map_in_threads
from torchlogreg.errors import CountedWarning, InputError
from torchlogreg.matrix.design import Csr

BLOCK_BYTES = 2**21
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_PAIR = rf"\d{{1,18}}:{_NUMBER}"
_LINE = re.compile(rf"\s*(([^\s:,;]+|[\d,]+)\s+)?(qid:\S+\s+)?{_PAIR}(\s+\d+:\S*)*\s*(#.*)?", re.S)


class LibsvmBatch(Table):
    """Rows with the file's own indices. Only the whole file shows if they start at 0 or 1."""

    block: Csr


def is_libsvm(head: list[str], layout: Layout | None) -> bool:
    lines = [line for line in head if line.strip() and not line.lstrip().startswith("#")]
    # A row of zeros consists of its label.
    rows = [line for line in lines if not re.fullmatch(rf"\s*{_NUMBER}\s*", line)]
    if not rows:
        return layout is not None and layout.index_base is not None
    prefixes = (" ".join(line.split(maxsplit=4)[:4]) for line in rows)
    return 2 * sum(_LINE.fullmatch(prefix) is not None for prefix in prefixes) > len(rows)


def parse_blocks(blocks: Iterable[bytes], line_number: int, source: str) -> Iterator[Table]:
    """Yield a `LibsvmBatch` for each of `blocks`, the first of which starts at `line_number`."""

    def number_blocks(line_number: int) -> Iterator[tuple[bytes, int]]:
        for block in blocks:
            yield block, line_number
            line_number += count_lines(block)

    return map_in_threads(lambda pair: _parse_block(*pair, source), number_blocks(line_number))


def _normalize_block(block: bytes) -> bytes:
    """Return the lines without comments and query ids, each ending in a line feed."""
    if not block.isascii():
        block = re.sub(r"[^\S\r\n]", " ", block.decode()).encode()
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"#" in block:
        block = re.sub(rb"#.*", b"", block)
    if b"q" in block:
        block = re.sub(rb"qid:\S*", b"", block)
    return block if block.endswith(b"\n") else block + b"\n"


def _parse_block(block: bytes, first_line_number: int, source: str) -> Table:
    """Extract the labels and put each pair on its own line, so that Arrow reads two columns."""
    block = _normalize_block(block)
    characters = np.frombuffer(block, np.uint8).copy()
    spaces = np.flatnonzero(characters <= ord(" "))
    # The end offset and length of each token, and the index of each line's first token.
    lengths, line_ends = np.diff(spaces, prepend=-1) - 1, spaces[characters[spaces] == ord("\n")]
    token_ends, lengths = spaces[lengths > 0], lengths[lengths > 0]
    first_tokens = np.concatenate([[0], np.searchsorted(token_ends, line_ends, "right")])
    nonempty_lines = np.flatnonzero(np.diff(first_tokens))
    first_tokens, line_numbers = first_tokens[nonempty_lines], first_line_number + nonempty_lines

    lengths = lengths[first_tokens]
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    positions = np.repeat(token_ends[first_tokens] - offsets[1:], lengths) + np.arange(offsets[-1])
    label_bytes = characters[positions]

    def match_first_tokens(character: str) -> np.ndarray:
        return np.diff(np.concatenate([[0], np.cumsum(label_bytes == ord(character))])[offsets]) > 0

    has_label = ~match_first_tokens(":")
    if (is_multilabel := match_first_tokens(",") & has_label).any():
        raise InputError(
            f"Line {line_numbers[is_multilabel.argmax()]} of {source} has several labels. Save "
            "multilabel data as .npz with a matrix y, or as a table with a column for each label."
        )
    buffers = np.packbits(has_label, bitorder="little"), offsets, label_bytes
    labels = pa.Array.from_buffers(pa.string(), len(first_tokens), list(map(pa.py_buffer, buffers)))
    characters[spaces] = characters[positions[np.repeat(has_label, lengths)]] = ord("\n")
    indptr = np.append(first_tokens, len(token_ends)) - np.concatenate([[0], np.cumsum(has_label)])

    def reject_pair(index: int, problem: str) -> NoReturn:
        line_number = line_numbers[np.searchsorted(indptr, index, "right") - 1]
        pair = characters.tobytes().split()[index].decode()[:40]
        raise InputError(f"Line {line_number} of {source} has {pair!r}, {problem}")

    pairs = _parse_pairs(characters) if indptr[-1] else (np.zeros(0, np.int64), np.zeros(0))
    # Arrow would accept 0x20 as an integer.
    if (b"x" in block or b"X" in block) and (characters | 32 == ord("x")).any():
        pairs = None
    if pairs is None or pairs[0].min(initial=0) < 0 or not np.isfinite(pairs[1]).all():
        for index, pair in enumerate(characters.tobytes().split()):
            if not re.fullmatch(_PAIR.encode(), pair):
                reject_pair(index, "where LIBSVM has index:number. Correct the line.")
        assert pairs is not None
        reject_pair(int(np.isinf(pairs[1]).argmax()), "which is too large. Correct the line.")
    indices, values = pairs
    if (width := int(indices.max(initial=0)) + 1) > MAX_LIBSVM_INDEX + 1:
        limit = f"but the limit for an index is {MAX_LIBSVM_INDEX:,}. Number the columns from 1."
        reject_pair(int((indices > MAX_LIBSVM_INDEX).argmax()), limit)
    is_ascending = np.ones(len(indices) + 1, bool)
    is_ascending[1:-1] = indices[1:] > indices[:-1]
    is_ascending[indptr] = True
    if not is_ascending.all():
        keys = np.repeat(np.arange(len(first_tokens)), np.diff(indptr)) * width + indices
        order = np.argsort(keys, kind="stable")
        if len(duplicates := order[1:][np.diff(keys[order]) == 0]):
            reject_pair(duplicates.min(), "an index that it already has. Keep one of the two.")
        indices, values = indices[order], values[order]
    indices, values = copy_to_pool(indices, np.int32), copy_to_pool(values, np.float64)
    matrix, columns = Csr(indptr.astype(np.int32), indices, values, width), pa.table({"y": labels})
    return LibsvmBatch(columns, matrix, named=False, source=source, row_numbers=line_numbers)


def _parse_pairs(characters: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    types = {"index": pa.int64(), "value": pa.float64()}
    try:
        pairs = csv.read_csv(
            pa.BufferReader(pa.py_buffer(characters)),
            csv.ReadOptions(column_names=[*types], use_threads=False, block_size=len(characters)),
            csv.ParseOptions(delimiter=":", quote_char=False),
            csv.ConvertOptions(column_types=types, null_values=[]),
        )
    except pa.ArrowInvalid:
        return None
    return to_numpy(pairs["index"]), to_numpy(pairs["value"])


class IndexRange(NamedTuple):
    max_index: int
    # The line and file of the first index 0, for messages. None if no row has one.
    zero_location: str | None


def find_index_range(batch: LibsvmBatch) -> IndexRange:
    indptr, indices, _, width = batch.block
    if indices.min(initial=1):
        return IndexRange(width - 1, None)
    line_number = batch.get_row_numbers()[np.searchsorted(indptr, indices.argmin(), "right") - 1]
    return IndexRange(width - 1, f"Line {line_number} of {batch.source}")


@dataclass(frozen=True)
class IndexConverter:
    """Makes the column indices zero-based, and pads or truncates each row to `width`."""

    index_base: int
    width: int | None

    @classmethod
    def from_options(cls, options: ReadOptions, layout: Layout | None) -> "IndexConverter":
        layout = layout or Layout()
        base = next(base for base in (options.index_base, layout.index_base, 1) if base is not None)
        return cls(base, layout.width)

    def resolve_width(self, ranges: Sequence[IndexRange]) -> int:
        """Return `width`, or else the width of `ranges`. Raise for an index below the base."""
        for _, location in ranges:
            if self.index_base and location:
                raise InputError(
                    f"{location} uses index 0, but the columns are counted from 1. "
                    "If this file counts from 0, set data.index_base=0."
                )
        max_index = max(index_range.max_index for index_range in ranges)
        return max_index + 1 - self.index_base if self.width is None else self.width

    def convert_batch(self, batch: Table) -> Table:
        (converted,) = self.convert_batches([batch])
        return converted

    def convert_batches(self, batches: Iterable[Table]) -> Iterator[Table]:
        """Yield the converted `batches`, then warn once about all values beyond `width`."""
        dropped_count, source = 0, ""
        for batch in batches:
            assert isinstance(batch, LibsvmBatch) and batch.block.values is not None
            width, values = self.resolve_width([find_index_range(batch)]), batch.block.values
            indptr, indices = batch.block.indptr, copy_to_pool(batch.block.indices, np.int32)
            indices -= self.index_base
            if indices.max(initial=-1) >= width:
                is_known, source = indices < width, source or batch.source
                dropped_count += int((~is_known).sum())
                indptr = np.concatenate([[0], np.cumsum(is_known)])[indptr]
                indices, values = indices[is_known], values[is_known]
            block, numbers = Csr(indptr, indices, values, width), batch.row_numbers
            yield Table(batch.columns, block, named=False, source=batch.source, row_numbers=numbers)
        if dropped_count:
            suffix = f"past the {self.width:,} columns seen in training, and those are left out."
            warning = CountedWarning(f"{source} has", dropped_count, "value", suffix)
            warnings.warn(warning, stacklevel=2)


def unify_index_ranges(
    ranges: Sequence[IndexRange], options: ReadOptions, layout: Layout | None
) -> tuple[IndexConverter, Layout]:
    """Return the converter for all batches, and the layout. An index 0 in training sets base 0."""
    has_zero = any(index_range.zero_location for index_range in ranges)
    converter = IndexConverter.from_options(options, layout or Layout(index_base=int(not has_zero)))
    converter = replace(converter, width=converter.resolve_width(ranges))
    layout = layout or Layout(("y",), False, index_base=converter.index_base, width=converter.width)
    return converter, layout
