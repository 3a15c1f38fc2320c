"""Matches cells to levels with regular expressions, since ONNX cannot rewrite a string.

It adds the operation `regex`: whether all of a text matches the pattern `data`. The patterns mean
the same in RE2, which the ONNX standard specifies, and in Python's `re`.
"""

import re
import warnings
from collections import defaultdict
from itertools import batched

from torchlogreg.data.numeric_text import MISSING_TOKENS
from torchlogreg.errors import InputWarning
from torchlogreg.features.column import parse_missing_numbers
from torchlogreg.features.parsing.keys import compute_key, is_number
from torchlogreg.formatting import quote_value
from torchlogreg.predictor.export.expressions import Expression, call, look_up
from torchlogreg.predictor.export.levels import WHITESPACE, LevelRules

MAX_PATTERN_LEVELS = 5000
# RE2 limits the size of a compiled pattern. A block of 2^n - 1 levels needs n patterns.
_BLOCK_SIZE = 127
_SPACE = f"[{WHITESPACE}]"


def build_level_index(cell: Expression, rules: LevelRules) -> Expression:
    """Return the index that `rules` gives the string `cell`."""
    missing = dict.fromkeys(rules.missing_values, rules.indexes[""])
    if len(rules.indexes) > MAX_PATTERN_LEVELS:
        return look_up(cell, _list_spellings(rules) | missing, rules.unseen_index)
    folded, exact = _PatternBuilder(rules, ignore_case=True), _PatternBuilder(rules, False)
    patterns = [(folded.build(key), index) for key, index in rules.folded_keys.items()]
    index = _search_patterns(cell, patterns, rules.unseen_index)
    patterns = [(exact.build(key), index) for key, index in rules.exact_keys.items()]
    index = _search_patterns(cell, patterns, index)
    numbers = map(compute_key, parse_missing_numbers(rules.missing_values))
    listed = [*map(exact.build_text, rules.missing_values), *map(folded.build, numbers)]
    return _search_patterns(cell, [(pattern, rules.indexes[""]) for pattern in listed], index)


def _list_spellings(rules: LevelRules) -> dict[str, int]:
    warnings.warn(
        f"Column {quote_value(rules.name)} has more than {MAX_PATTERN_LEVELS:,} levels, so the "
        "ONNX model matches each only as trained, in lower case, in upper case or in title case.",
        InputWarning,
        stacklevel=2,
    )
    texts = [*rules.spellings, *rules.exact_keys, *rules.folded_keys, "NaN", "NaT"]
    spellings = (
        form for text in texts for form in (text, text.lower(), text.upper(), text.title())
    )
    indexes = {text: rules.indexes.get(rules.matcher.get_key(text)) for text in spellings}
    return {text: index for text, index in indexes.items() if index is not None}


def _search_patterns(
    cell: Expression, patterns: list[tuple[str, int]], default: Expression
) -> Expression:
    """Return the index that is paired with the pattern that `cell` matches, or else `default`."""
    alternatives = defaultdict(list)
    for pattern, index in patterns:
        alternatives[index].append(pattern)
    for block in batched(alternatives, _BLOCK_SIZE):
        # Each regex tests one bit of the matching index's position in `block`, counted from 1.
        indexes, addends = dict(enumerate(block, 1)), []
        for bit in (2**exponent for exponent in range(len(block).bit_length())):
            selected = (p for n, index in indexes.items() if n & bit for p in alternatives[index])
            regex = f"{_SPACE}*(?:{'|'.join(selected)}){_SPACE}*"
            addends.append(call("case", call("regex", cell, data=regex), bit, 0))
        default = look_up(call("+", *addends), indexes, default)
    return default


class _PatternBuilder:
    """Builds the pattern of all spellings of a key."""

    def __init__(self, rules: LevelRules, ignore_case: bool) -> None:
        self.ignore_case, self.ignore_punctuation = ignore_case, rules.matcher.ignore_punctuation
        substitutions = rules.width_substitutions | rules.compositions
        if ignore_case:
            substitutions = {old: new.casefold() for old, new in substitutions.items()}
            substitutions |= rules.case_substitutions
        # The other spellings of a character, or of a sequence such as "ss".
        self.variants: dict[str, list[str]] = defaultdict(list)
        for old, new in substitutions.items():
            self.variants[new].append(old)
        sequences = sorted((text for text in self.variants if len(text) > 1), key=len, reverse=True)
        self.token_regex = re.compile("|".join([*map(re.escape, sequences), "."]), re.DOTALL)

    def build(self, key: str) -> str:
        if self.ignore_case and is_number(key):
            return self._build_number(key)
        is_word = key[-1:].isalpha() and key.casefold() not in MISSING_TOKENS
        if not (self.ignore_punctuation and is_word):
            return self.build_text(key)
        marks = "".join(mark + "".join(self.variants.get(mark, ())) for mark in ".,;")
        return f"{self.build_text(key)}[{marks}]*"

    def build_text(self, text: str) -> str:
        return "".join(map(self._build_token, self.token_regex.findall(text)))

    def _build_token(self, token: str) -> str:
        if token == " ":
            return f"{_SPACE}+"
        spellings = [_escape(variant) for variant in self.variants.get(token, ())]
        if len(token) > 1:
            return f"(?:{'|'.join([''.join(map(self._build_token, token)), *spellings])})"
        if all(len(spelling) == 1 for spelling in spellings):
            return f"[{_escape(token)}{''.join(spellings)}]"
        return f"(?:{'|'.join([_escape(token), *spellings])})"

    def _build_number(self, key: str) -> str:
        """Return the pattern of `key` with any zeros around it, or as Python prints a float."""
        integer, _, fraction = key.removeprefix("-").partition(".")
        sign = "[+-]?" if key == "0" else "-" if key[0] == "-" else "[+]?"
        zero = self._build_token("0")
        digits = f"{zero}*{self.build_text(integer.lstrip('0' if fraction else ''))}"
        suffix = f"[.]{self.build_text(fraction)}{zero}*" if fraction else "(?:[.]0*|,00?)?"
        is_scientific = "e" in (text := repr(float(key))) and compute_key(text) == key
        return sign + digits + suffix + f"|{self.build_text(text)}" * is_scientific


def _escape(text: str) -> str:
    """Escape each ASCII character that is not alphanumeric, in a class or outside one."""
    return re.sub(r"[^0-9A-Za-z\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)
