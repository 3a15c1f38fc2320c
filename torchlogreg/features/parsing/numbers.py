"""Formatted numbers: 1,234.5, 1.234,5, 1 000, (40), units (12%, $3) and censoring (<5, 10+)."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.arrow import cast_to_floats, match_regex
from torchlogreg.data.numeric_text import AMBIGUOUS_THOUSANDS_PATTERN, MAX_TYPO_FRACTION
from torchlogreg.errors import InputError, Option
from torchlogreg.features.column import Column
from torchlogreg.features.parsing.notation import MIN_PATTERN_ROWS, Notation, Readings
from torchlogreg.formatting import format_list

_EXPONENT = r"([eE][+-]?\d+)?"
_PLAIN_NUMBER = rf"^[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf|infinity))$"
# Groups of two digits are the Indian convention: 12,34,567.
_POINT_NUMBER = rf"^[+-]?((\d+|[1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}$"
_COMMA_NUMBER = rf"^[+-]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d+)?|,\d+){_EXPONENT}$"
_CURRENCY = r"(?:(?:US|R|A|C|HK|NZ)?\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|kr\.?|zł|元|円)"
_SPACE = r"[\s\p{Zs}]"
_REWRITES = (
    ("[−–]", "-"),
    (rf"^([+(-]?){_SPACE}*{_CURRENCY}{_SPACE}*|{_SPACE}*(?:{_CURRENCY}|[%％])(\)?)$", r"\1\2"),
    (r"^\((.*)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    (rf"(?:{_SPACE}|['’])(\d{{3}})\b", r"\1"),
)
_NUMBER_CHARACTERS = "0123456789０１２３４５６７８９.,．，'’+-−–()<>=≤≥＜＞ \t\u00a0\u2009\u202f"
_UNIT = re.compile(r"(US|R|A|C|HK|NZ)\$|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|kr|zł|元|円|%")
# A necessary condition for a formatted number: only a currency may start with a letter.
_NUMBER_START = rf"^(?:[A-Z]{{0,2}}[^a-zA-Z]|{_UNIT.pattern})"
# Each set holds the spellings of one currency. A sign such as ¥ denotes several currencies.
_CURRENCY_SYNONYMS = (
    {"$", "US$", "USD"},
    *({"$", sign} for sign in ("A$", "C$", "HK$", "NZ$")),
    {"€", "EUR"},
    {"£", "GBP"},
    {"₹", "INR"},
    {"¥", "JPY", "円"},
    {"¥", "CNY", "RMB", "元"},
)
# The maximum number of censoring bounds, such as <5, that get an indicator in one column.
_MAX_BOUNDS = 32
OPERATORS = ("<", "<=", ">", ">=")
_OPERATOR_SYNONYMS = {"＜": "<", "＞": ">", "≤": "<=", "≥": ">=", "+": ">="}
_CENSORED = re.compile(r"([<>]=?|[≤≥＜＞])\s*(.*)|(.*?)\s?(\+)", re.DOTALL)


def parse_numbers(values: pa.Array) -> Readings:
    """Parse `values` with a decimal point (first reading) and with a decimal comma (second)."""
    is_plain = match_regex(values, _PLAIN_NUMBER)
    point = cast_to_floats(values, is_plain)
    comma = point.copy()
    if len(indexes := np.flatnonzero(is_plain & arrow.to_mask(pc.match_substring(values, ".")))):
        is_grouped = match_regex(arrow.take_rows(values, indexes), AMBIGUOUS_THOUSANDS_PATTERN)
        comma[indexes] = np.where(is_grouped, np.rint(point[indexes] * 1000), np.nan)
    # The last value represents null.
    if len(indexes := np.flatnonzero(~is_plain[:-1])):
        point[indexes], comma[indexes] = _parse_formatted(arrow.take_rows(values, indexes))
    return Readings(point, comma)


def find_percentages(values: pa.Array) -> np.ndarray:
    if arrow.has_only_characters(values, b"0123456789.,$-"):
        return np.zeros(len(values), bool)
    return match_regex(values, r"[%％]\)?$")


def _parse_formatted(values: pa.Array) -> Readings:
    is_percent = implies_point = np.zeros(len(values), bool)
    if not arrow.has_only_characters(values, b"0123456789.,-") or match_regex(values, ".-").any():
        values = arrow.normalize_full_width(values)
        # Arrow compiles a pattern on every call, which dominates the time for a column of words.
        if not match_regex(values, _NUMBER_START).any():
            return Readings(np.full(len(values), np.nan), np.full(len(values), np.nan))
        is_percent = find_percentages(values)
        # Locales that use these currency prefixes use a decimal point.
        implies_point = match_regex(values, r"^[+(-]?(US)?[$£¥₹]")
        values = _strip_decoration(values)
    divisor = np.where(is_percent, 100, 1)
    ungrouped = pc.replace_substring(values, ",", "")
    point = cast_to_floats(ungrouped, match_regex(values, _POINT_NUMBER))
    swapped = pc.replace_substring(pc.replace_substring(values, ".", ""), ",", ".")
    comma = cast_to_floats(swapped, match_regex(values, _COMMA_NUMBER))
    comma[implies_point & (point != comma) & ~np.isnan(point)] = np.nan
    return Readings(point / divisor, comma / divisor)


def _strip_decoration(values: pa.Array) -> pa.Array:
    """Remove units and spaces between digit groups, and write each minus sign as a leading `-`."""
    # Most amounts differ from a plain number by a leading $ alone, which needs no regex.
    if arrow.has_only_characters(values, b"0123456789.,$"):
        stripped = pc.ascii_ltrim(values, "$")
        is_stripped = arrow.has_only_characters(stripped, b"0123456789.,")
        if is_stripped and not match_regex(values, r"^\$\$").any():
            return stripped
    for pattern, replacement in _REWRITES:
        values = arrow.replace_regex(values, pattern, replacement)
    return values


def _infer_decimal_mark(
    ambiguous: list[str], row_count: int, unambiguous: np.ndarray
) -> str | None:
    """Return the decimal mark that the pattern of the `ambiguous` texts implies, or None.

    Many values such as 4,250 have thousands separators, and 1.234 is a fraction. If three decimals
    are padded or always present beside integers (12.500 beside 950), the point separates thousands
    provided that several integers have three digits.
    """
    has_many_rows = row_count >= MIN_PATTERN_ROWS
    if comma_count := sum("," in value for value in ambiguous):
        return "." if has_many_rows and 2 * comma_count > len(ambiguous) else None
    has_fixed_decimals = len(ambiguous) >= 30 or any(value.endswith("0") for value in ambiguous)
    if not (has_fixed_decimals and unambiguous.any()):
        return "."
    return "," if has_many_rows and np.count_nonzero(abs(unambiguous) >= 100) >= 5 else None


NUMBERS = Notation(
    parse_numbers,
    conventions=(".", ","),
    ambiguity_message="where the mark may be a decimal one or separate thousands. "
    "Name the decimal mark when training, with data.decimal=point or data.decimal=comma.",
    infer_fallback=_infer_decimal_mark,
)


def parse_units(values: pa.Array) -> tuple[np.ndarray, list[str]]:
    """Return each value's index into a list of units, and that list. "" means no unit."""
    if arrow.has_only_characters(values, b"0123456789.,- "):
        return np.zeros(len(values), np.intp), [""]
    encoded = pc.utf8_trim(values, _NUMBER_CHARACTERS).dictionary_encode()
    texts = (unicodedata.normalize("NFKC", text) for text in encoded.dictionary.to_pylist())
    units = [text if _is_unit(text) else "" for text in texts]
    return arrow.copy_to_numpy(encoded.indices, np.intp, 0), units


def infer_unit(column: Column, is_parsed: np.ndarray) -> str | None:
    """Return the most frequent unit of the `is_parsed` values. Raise InputError for mixed units."""
    indexes, units = column.parse_values(parse_units)
    if not any(units):
        return None
    counts = np.bincount(indexes, column.counts * is_parsed, len(units))
    ranked = [unit for count, unit in sorted(zip(-counts, units, strict=True)) if unit and count]
    if not ranked:
        return None
    unit = ranked[0]
    is_other = find_other_units(column, unit) & is_parsed
    if column.counts[is_other].sum() > MAX_TYPO_FRACTION * counts.sum():
        raise InputError(
            f"{column} mixes the units {format_list(ranked, 10)}, as in "
            f"{column.describe_cells(is_other[column.codes])}. Convert the amounts to one unit, "
            f"or list the column in {Option('data.categorical')} or data.drop."
        )
    return unit


def find_other_units(column: Column, expected: str) -> np.ndarray:
    """Return the mask of `column.values` that have a unit other than `expected`."""
    indexes, units = column.parse_values(parse_units)
    accepted = {"", expected}.union(*(group for group in _CURRENCY_SYNONYMS if expected in group))
    return np.array([unit not in accepted for unit in units]).take(indexes)


def _is_unit(text: str) -> bool:
    return bool(_UNIT.fullmatch(text)) or (len(text) == 1 and unicodedata.category(text) == "Sc")


class CensoringBound(NamedTuple):
    """A bound such as `<5`. `label`, its most frequent spelling, names its indicator term."""

    label: str
    operator: str
    value: float


class Censoring(NamedTuple):
    """For each value, an index into `OPERATORS` (-1: not censored) and its bound."""

    operators: np.ndarray
    bounds: Readings


def parse_censoring(values: pa.Array) -> Censoring:
    indexes = np.flatnonzero(match_regex(values, r"^[<>≤≥＜＞]|\+$"))
    operators, readings = np.full(len(values), -1, np.int8), np.full((2, len(values)), np.nan)
    if len(indexes):
        texts = arrow.take_rows(values, indexes).to_pylist()
        matches = [match for match in map(_CENSORED.fullmatch, texts) if match]
        signs = [match[1] or match[4] for match in matches]
        bound_texts = (match[2] or match[3] or "" for match in matches)
        numbers = parse_numbers(arrow.make_large_strings(*bound_texts, ""))
        readings[:, indexes] = np.stack(numbers)[:, :-1]
        operators[indexes] = [OPERATORS.index(_OPERATOR_SYNONYMS.get(sign, sign)) for sign in signs]
    bounds = Readings(*np.where(np.isfinite(readings), readings, np.nan))
    return Censoring(np.where(bounds.is_parsed, operators, -1), bounds)


def find_bounds(column: Column, numbers: np.ndarray) -> tuple[CensoringBound, ...]:
    """Return the most frequent bounds, sorted. `numbers` has one for each of `column.values`."""
    operators = column.parse_values(parse_censoring).operators
    indexes = np.flatnonzero((operators >= 0) & (column.counts > 0) & ~np.isnan(numbers))
    texts = arrow.take_rows(column.values, indexes).to_pylist()
    labels: dict[tuple[float, str], str] = {}
    counts: Counter[tuple[float, str]] = Counter()
    for _, text, index in sorted(zip(-column.counts[indexes], texts, indexes, strict=True)):
        key = float(numbers[index]), OPERATORS[operators[index]]
        labels.setdefault(key, text)
        counts[key] += column.counts[index]
    keys = sorted(key for key, _ in counts.most_common(_MAX_BOUNDS))
    return tuple(
        CensoringBound(labels[value, operator], operator, value) for value, operator in keys
    )


def encode_bounds(
    column: Column, bounds: tuple[CensoringBound, ...], row_values: np.ndarray
) -> list[np.ndarray | float]:
    """Return an indicator column for each of `bounds`. `row_values` has each row's number."""
    if column.numbers is not None:
        return [0.0] * len(bounds)
    operators = column.parse_values(parse_censoring).operators.take(column.codes)
    return [
        (operators == OPERATORS.index(bound.operator)) & (row_values == bound.value)
        for bound in bounds
    ]
