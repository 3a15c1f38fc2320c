"""Category codes that resemble numbers (the postal code 02134) or missing values (NA)."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.arrow import from_strings, is_text
from torchlogreg.errors import InputError, Option
from torchlogreg.features.column import Column
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.keys import BOOLEAN_WORDS, is_number
from torchlogreg.features.type_inference.column_names import is_quantity_name

_MIN_WIDTH = 5
_PADDED = rf"^\s*0\d{{{_MIN_WIDTH - 1},}}\s*$"
_DIGIT_ONE = from_strings(["1"])
_PROBE_ROWS = 64
_MIN_FIXED_WIDTH_FRACTION = 0.95
_UPPER_CASE_CODE = re.compile(r"[A-Z][A-Z0-9_&/-]*")
_ELEMENT_SYMBOL = re.compile(r"[A-Z][a-z]?")
# Without empty cells in the column, upper-case values count as words (MALE, FEMALE), not codes,
# unless their median length is at most this.
_MAX_CODE_LENGTH = 4
_MIN_CODE_FRACTION = 0.9


def has_padded_digits(column: Column) -> bool:
    """Return whether any cell, selected or not, is a digit string such as 02134."""
    if not is_text(column.type):
        return False
    chunks = [getattr(chunk, "dictionary", chunk) for chunk in column.cells.array.chunks]
    # Skip the full scan if the first rows are amounts ($5, 1,5) or fractions.
    probe = chunks[0][:_PROBE_ROWS] if chunks else _DIGIT_ONE
    if np.count_nonzero(arrow.match_regex(probe, r"^\s*\$|\d,\d")) > _PROBE_ROWS // 2:
        return False
    numbers = column.cells.plain_numbers
    if numbers is not None and np.count_nonzero(np.modf(numbers[:_PROBE_ROWS])[0] > 0) > 3:
        return False
    return any(map(_contains_padded_digits, chunks))


def _contains_padded_digits(texts: pa.Array) -> bool:
    # The regex is slow to compile and to match, so apply it only to cells that sort before 1.
    candidates = texts.filter(pc.less(texts, _DIGIT_ONE[0]))
    is_long = (pc.max(pc.binary_length(candidates)).as_py() or 0) >= _MIN_WIDTH
    return is_long and bool(arrow.match_regex(candidates, _PADDED).any())


def is_code_column(column: Column) -> bool:
    """Return whether nearly all cells have one width of 5 or more digits, some zero-padded.

    Fixed-width exports pad amounts too, so a name such as `income` rules a code out.
    """
    if not has_padded_digits(column) or is_quantity_name(column.name):
        return False
    values, counts = column.values, np.where(column.is_blank, 0, column.counts)
    lengths = arrow.copy_to_numpy(pc.binary_length(values), np.int64, 0)
    widths = np.where(arrow.to_mask(pc.ascii_is_decimal(values)), lengths, 0)
    has_modal_width = widths == np.bincount(widths, counts).argmax()
    return bool(
        counts[has_modal_width].sum() >= _MIN_FIXED_WIDTH_FRACTION * counts.sum()
        and counts[has_modal_width & arrow.match_regex(values, _PADDED)].any()
    )


class LiteralTokens(NamedTuple):
    """Missing-value tokens that are levels. `is_ambiguous` means that NA could be either."""

    spellings: frozenset[str] = frozenset()
    is_ambiguous: bool = False


def find_literal_tokens(column: Column, options: ColumnOptions) -> LiteralTokens:
    """Return the default spellings of a missing value that are levels in this column."""
    if options.rules_version == 1 or column.is_numeric:
        return LiteralTokens()
    keys, used = column.keys, np.flatnonzero(column.counts)
    has_key = np.fromiter(map(bool, keys), bool, len(keys))[used]
    spellings = set(arrow.take_rows(column.values, used[~has_key]).to_pylist())
    # A floating-point NaN becomes the text nan.
    tokens = frozenset(spellings - {"", "nan"})
    if options.missing_values is not None or column.declared_levels is not None:
        return LiteralTokens(tokens)
    tokens &= {"NA", "NAT", "Na"}
    used = used[has_key]
    if not tokens or all(keys[code] in BOOLEAN_WORDS or is_number(keys[code]) for code in used):
        return LiteralTokens()
    levels, counts = arrow.take_rows(column.values, used).to_pylist(), column.counts[used]

    def is_prevalent(pattern: re.Pattern[str]) -> bool:
        matching = [pattern.fullmatch(level) is not None for level in levels]
        return bool(counts[matching].sum() >= _MIN_CODE_FRACTION * counts.sum())

    lengths = list(map(len, levels))
    if "NA" in tokens and column.name in column.table.quoted_na_columns:
        return LiteralTokens(frozenset({"NA"}))
    if max(lengths) > 1 and is_prevalent(_UPPER_CASE_CODE):
        if "" in spellings:
            return LiteralTokens(tokens - {"Na"})
        # Scales such as I, II, III and S, M, L, XL have a one-letter level; region codes do not.
        if min(lengths) > 1 and np.median(lengths) <= _MAX_CODE_LENGTH:
            return LiteralTokens(tokens - {"Na"}, is_ambiguous="NA" in tokens)
    if tokens == {"Na"} and is_prevalent(_ELEMENT_SYMBOL):
        return LiteralTokens(tokens)
    return LiteralTokens()


def require_unambiguous_tokens(column: Column, options: ColumnOptions) -> None:
    """Raise InputError if NA could be a level or missing. Call it where that would drop rows."""
    if find_literal_tokens(column, options).is_ambiguous:
        is_token = arrow.match_regex(column.values, "^NA$").take(column.codes)
        raise InputError(
            f"{column} has {column.describe_cells(is_token)} among upper-case codes, so NA may be "
            f"a code or a missing value. Set {Option('data.missing_values=[NA]')} if it is "
            f"missing, or {Option('data.missing_values=[]')} if it is a code."
        )
