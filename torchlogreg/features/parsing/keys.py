"""Normalised keys, which are equal for different spellings of one value."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.numeric_text import MISSING_TOKENS

BOOLEAN_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "positive", "pos"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "negative", "neg"], False),
    **dict.fromkeys(["是", "有", "ja", "wahr", "oui", "vrai", "si", "sí", "sim", "да"], True),
    **dict.fromkeys(["否", "无", "nein", "falsch", "non", "faux", "não", "нет"], False),
}
_TEST_RESULTS = {"positive", "pos", "negative", "neg"}
_MISSING_TOKEN_ARRAY = arrow.make_large_strings(*MISSING_TOKENS)
_NUMBER = re.compile(r"[+-]?(\d+([.]\d*|,00?)?|[.]\d+)(e[+-]\d{1,3})?", re.ASCII)


def compute_key(value: Any) -> str:
    """Return one key for `Yes`, `yes` and `YES `, or for `1`, `+1` and `1.000`; "" if missing."""
    text = str(value)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    elif text.isdigit():
        return text.lstrip("0") or "0"
    text = " ".join(text.casefold().split())
    if text in MISSING_TOKENS:
        return ""
    if not is_number(text):
        return text
    # Decimal, because a float would merge long codes that differ in their last digits.
    digits = format(Decimal(text.replace(",", ".")), "f")
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


def compute_keys(values: pa.Array) -> list[str]:
    """Return `compute_key(value)` for each of `values`."""
    # For most words and whole numbers the key is the lower-case text, which Arrow computes.
    lowered = pc.ascii_lower(values)
    keys: list[str] = lowered.to_pylist()
    is_word = arrow.match_regex(lowered, "^([a-z][!-~]*( [!-~]+)*|[1-9][0-9]*)$")
    indexes = np.flatnonzero(~is_word | arrow.to_mask(pc.is_in(lowered, _MISSING_TOKEN_ARRAY)))
    texts = arrow.take_rows(values, indexes).to_pylist()
    for index, text in zip(indexes.tolist(), texts, strict=True):
        keys[index] = compute_key(text)
    return keys


def find_boolean_synonyms(keys: Collection[str]) -> dict[str, str]:
    """Map each boolean word in `keys` to its longest synonym there, such as `y` to `yes`.

    Single letters alone are not merged, nor is a test result (`negative`) with an answer (`no`).
    """
    words = {key for key in BOOLEAN_WORDS if key in keys}
    ordered = sorted(words, key=lambda key: (len(key.encode()), key))
    is_boolean = len(words) + ("" in keys) == len(keys) and words & _TEST_RESULTS in (set(), words)
    if is_boolean and ordered and len(ordered[-1].encode()) > 1:
        longest = {BOOLEAN_WORDS[key]: key for key in ordered}
        return {key: longest[BOOLEAN_WORDS[key]] for key in words - set(longest.values())}
    if {"yes", "no"} <= words:
        return {word[0]: word for word in ("yes", "no") if word[0] in words}
    return {}


def is_number(key: str) -> bool:
    return _NUMBER.fullmatch(key) is not None


def sort_keys(keys: Iterable[str]) -> list[str]:
    """Sort `keys` numerically if all are numbers and otherwise as text, with "" (missing) last."""
    ordered = sorted(sorted(keys), key=str.casefold)
    missing = [ordered.pop(0)] if ordered and not ordered[0] else []
    digits = "".join(ordered)
    if digits.isascii() and digits.isdigit():  # Such as the identifiers of many groups.
        ordered.sort(key=float)
    elif all(map(is_number, ordered)):
        ordered.sort(key=lambda key: float(key.replace(",", ".")))
    return ordered + missing
