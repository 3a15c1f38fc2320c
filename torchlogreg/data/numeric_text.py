"""The fast path for text columns that contain only plain numbers and missing-value tokens."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow

# "none" and "-" are absent, because they are often real levels.
MISSING_TOKENS = frozenset(
    ["", "?", ".", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n"]
)
# In a column of quantities, these also denote a missing value.
_BLANK_TOKENS = arrow.from_strings(
    [
        *sorted(MISSING_TOKENS),
        *["none", "nil", "missing", "-", "--", "---", "–", "—", "..", "...", "*"],
        *["#div/0!", "#value!", "#num!", "#ref!", "#null!"],
    ]
)
# Matches 1.234, which is 1234 if the decimal separator is a comma.
AMBIGUOUS_THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_PERIOD_PATTERN = re.compile(r"[+-]?\d+\.")
# Unambiguous cells count as typos up to this fraction of the ambiguous cells.
MAX_TYPO_FRACTION = 0.01
_PROBE_ROWS = 64


def find_blank_cells(strings: pa.Array, tokens: pa.Array = _BLANK_TOKENS) -> np.ndarray:
    """Return a mask of the `strings` that are empty or, in lower case, among `tokens`."""
    is_empty = arrow.to_filled_numpy(pc.binary_length(strings), np.int64, 1) == 0
    return is_empty | arrow.to_numpy(pc.is_in(pc.ascii_lower(strings), tokens, skip_nulls=True))


def cast_text(strings: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Cast `strings`, a few first: Arrow formats an error per invalid cell before it raises."""
    if len(strings) > _PROBE_ROWS:
        strings[:_PROBE_ROWS].cast(data_type)
    return strings.cast(data_type)


def parse_plain_numbers(
    column: pa.ChunkedArray, tokens: pa.Array = _BLANK_TOKENS
) -> np.ndarray | None:
    """Return `column` as float64 with NaN for `tokens`, or None unless that is unambiguous."""
    if not arrow.is_text(column.type):
        return None
    is_encoded = pa.types.is_dictionary(column.type)
    result = np.empty(len(column))
    start, ambiguous_count, decimal_count, is_decimal, previous = 0, 0, 0, False, None
    for chunk in column.chunks:
        strings = chunk.dictionary if is_encoded else chunk
        if previous is None or not (is_encoded and strings.equals(previous)):
            if (numbers := _parse_floats(strings, tokens)) is None:
                return None
            previous, number_by_code = strings, np.append(numbers, np.nan)
            if not is_decimal and len(is_ambiguous := _sample_ambiguity(strings, numbers)):
                ambiguous_count += int(is_ambiguous.sum())
                decimal_count += int((~is_ambiguous).sum())
                is_decimal = decimal_count > max(1, MAX_TYPO_FRACTION * ambiguous_count)
        output = result[start : start + len(chunk)]
        start += len(chunk)
        if is_encoded:
            codes = arrow.to_filled_numpy(chunk.indices, np.intp, len(strings))
            number_by_code.take(codes, out=output, mode="clip")
        else:
            output[:] = numbers
    return None if ambiguous_count and not is_decimal else result


def contains_period(column: pa.ChunkedArray) -> bool:
    """Return whether any cell, or dictionary entry, of a text column contains a period."""
    chunks = arrow.get_value_chunks(column)
    return any((arrow.get_utf8_bytes(chunk) == ord(".")).any() for chunk in chunks)


def _sample_ambiguity(strings: pa.Array, numbers: np.ndarray) -> np.ndarray:
    """Return, for the first numbers with a period, whether it could be a thousands separator."""
    # In a decimal column, two of the first cells are nearly always unambiguous. One may be a typo.
    head = {cell for cell in strings[:8].to_pylist() if cell and _PERIOD_PATTERN.match(cell)}
    if sum(not re.match(AMBIGUOUS_THOUSANDS_PATTERN, cell.strip()) for cell in head) >= 2:
        return np.zeros(2, bool)
    if not (arrow.get_utf8_bytes(strings) == ord(".")).any():
        return np.zeros(0, bool)
    has_period = arrow.to_filled_numpy(pc.match_substring(strings, "."), bool, False)
    sample = arrow.take_rows(strings, np.flatnonzero(has_period & ~np.isnan(numbers))[:1024])
    return arrow.match_regex(pc.utf8_trim_whitespace(sample), AMBIGUOUS_THOUSANDS_PATTERN)


def _parse_floats(strings: pa.Array, tokens: pa.Array) -> np.ndarray | None:
    try:
        return arrow.to_filled_numpy(cast_text(strings, pa.float64()), np.float64, np.nan)
    except pa.ArrowInvalid:
        # The first cells suffice to reject most non-numeric columns.
        if len(strings) > _PROBE_ROWS and _parse_floats(strings[:_PROBE_ROWS], tokens) is None:
            return None
    strings = pc.utf8_trim_whitespace(strings)
    is_blank = arrow.from_numpy(find_blank_cells(strings, tokens))
    strings = pc.if_else(is_blank, pa.nulls(len(strings), strings.type), strings)
    try:
        return arrow.to_filled_numpy(cast_text(strings, pa.float64()), np.float64, np.nan)
    except pa.ArrowInvalid:
        return None
