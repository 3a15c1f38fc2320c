"""Saving memory in text columns: dictionary codes for repeated values, float64 for numbers."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.arrow import ArrowColumn
from torchlogreg.data.column_names import fold_name
from torchlogreg.data.numeric_text import MISSING_TOKENS, contains_period, parse_plain_numbers
from torchlogreg.data.table import Table
from torchlogreg.data.threads import map_in_threads

_SAMPLE_ROWS, _HEAD_ROWS, _PROBE_ROWS = 20_000, 256, 64
# With more distinct values in a sample, dictionary-encoding numbers costs more than it saves.
_MAX_ENCODED_NUMBERS = 2**10
# Digit strings of at least this width may be codes, such as postal codes.
_MIN_CODE_WIDTH = 5
_MISSING_TOKENS = arrow.from_strings(sorted(MISSING_TOKENS))


def compact_batches(
    batches: Iterable[Table], text_columns: Collection[str] | None, decimal_comma: bool = False
) -> Iterator[Table]:
    """Yield `batches` with string columns dictionary-encoded or converted to float64.

    `text_columns` are never converted; None means all columns. Nor are cells with periods that may
    not be decimal points: under `decimal_comma`, or if the column's first cells are not numbers.
    """
    folded_names = None if text_columns is None else set(map(fold_name, text_columns))
    # By column name: the distinct and total counts of a sample, and the first cells.
    counts: dict[str, tuple[int, int]] = {}
    heads: dict[str, pa.ChunkedArray] = {}

    @cache
    def has_decimal_points(name: str) -> bool:
        return not decimal_comma and parse_plain_numbers(heads[name]) is not None

    def compact_column(name: str, column: pa.ChunkedArray) -> ArrowColumn:
        if column.type != pa.string():
            return column
        distinct_count, row_count = counts[name]
        has_repeats = 2 * distinct_count <= row_count
        stays_text = folded_names is None or (folded_names and fold_name(name) in folded_names)
        stays_text = stays_text or (has_repeats and distinct_count <= _MAX_ENCODED_NUMBERS)
        numbers = None if stays_text or _has_fixed_width(column) else convert_to_numbers(column)
        if numbers is not None and (has_decimal_points(name) or not contains_period(column)):
            # Missing tokens alone do not show that the column is numeric: `NA` may be a level.
            return numbers if numbers.null_count < len(numbers) else column
        return unify_dictionaries(column.dictionary_encode()) if has_repeats else column

    def record_samples(batch: Table) -> Table:
        for name, column in batch.iterate_columns():
            # A sample at least twice as large replaces that of a small first batch.
            size = min(len(column), _SAMPLE_ROWS)
            if column.type == pa.string() and 2 * counts.get(name, (0, 0))[1] <= size:
                counts[name] = len(column[:size].unique()), size
            if column.type == pa.string() and name not in heads:
                # A copy, because a slice would keep the batch's text in memory.
                heads[name] = pa.chunked_array([pa.concat_arrays(column[:_HEAD_ROWS].chunks)])
        return batch

    def compact_batch(batch: Table) -> Table:
        columns = [compact_column(name, column) for name, column in batch.iterate_columns()]
        return replace(batch, columns=pa.table(columns, batch.columns.column_names))

    return map_in_threads(compact_batch, map(record_samples, batches))


def convert_to_numbers(column: pa.ChunkedArray) -> pa.Array | None:
    """Return a text column as float64, or None if that would change any level or class label."""
    numbers = parse_plain_numbers(column, _MISSING_TOKENS)
    # Longer integers would lose their last digits.
    if numbers is None or not np.fmax.reduce(abs(numbers), initial=0) < 2**53:
        return None
    chunks = arrow.get_value_chunks(column)
    has_codes = any(map(_has_exponent_codes, chunks)) or any(map(_has_zero_padded_codes, chunks))
    return None if has_codes else arrow.from_numpy(numbers)


def unify_dictionaries(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` with one dictionary for all chunks, and the narrowest index type."""
    chunks = column.unify_dictionaries().chunks
    levels = chunks[0].dictionary
    dtype = pa.int8() if len(levels) < 2**7 else pa.int16() if len(levels) < 2**15 else pa.int32()
    return pa.chunked_array(
        [pa.DictionaryArray.from_arrays(c.indices.cast(dtype), levels, safe=False) for c in chunks]
    )


def _has_exponent_codes(strings: pa.Array) -> bool:
    """Return whether any cell is like 12E3, which as a level differs from 12000."""
    characters = arrow.get_utf8_bytes(strings)
    if characters.max(initial=0) <= ord("9"):
        return False
    return bool((characters[1:][characters[:-1] | 32 == ord("e")] >= ord("0")).any())


def _has_zero_padded_codes(strings: pa.Array) -> bool:
    """Return whether any cell is like 02134, which as a level differs from 2134."""
    if not _has_digit_strings(strings):
        return False
    widths = _get_digit_widths(strings.filter(pc.starts_with(strings, "0")))
    return bool((widths >= _MIN_CODE_WIDTH).any())


def _has_fixed_width(column: pa.ChunkedArray) -> bool:
    """Return whether the cells may be codes whose leading zeros occur only in another batch."""
    if not _has_digit_strings(column):
        return False
    widths = _get_digit_widths(column.combine_chunks())
    return bool(widths.min() == widths.max() >= _MIN_CODE_WIDTH)


def _has_digit_strings(strings: ArrowColumn) -> bool:
    """Return whether any of the first cells has only digits, without a pass over the column."""
    probe = (strings.drop_null() if strings[:_PROBE_ROWS].null_count else strings)[:_PROBE_ROWS]
    return bool(pc.any(pc.ascii_is_decimal(probe)).as_py())


def _get_digit_widths(strings: pa.Array) -> np.ndarray:
    """Return the length of each cell that has only digits."""
    is_digits = arrow.to_filled_numpy(pc.ascii_is_decimal(strings), bool, False)
    return arrow.to_filled_numpy(pc.binary_length(strings), np.int32, 0)[is_digits]
