"""Reads cells that may be of any type, as those of a SQL table or a Python dict are.

It adds these operations to those of `expressions`:

- Of a cell: `to_text` ("" if it is null), `to_level_text` (likewise, but "3" for the float 3.0),
  `is_native` (not text) and `native_number`.
- Of text: `is_decimal` and `to_number` for plain numbers, and `to_days` for ISO 8601.
- Of text: `trim` and `rtrim` (of the characters `data`), `replace`, `last_character`, `glob`
  (whether it matches the pattern `data`) and `in` (whether it is among `data`).
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from decimal import Decimal

from torchlogreg.data.numeric_text import MISSING_TOKENS
from torchlogreg.features.column import parse_missing_numbers
from torchlogreg.features.encoders import DateEncoder, NumberEncoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.parsing.keys import is_number
from torchlogreg.predictor.export.expressions import Expression, Node, call, look_up
from torchlogreg.predictor.export.levels import LevelRules

DECIMAL_PATTERN = " *[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)? *"
_DIGIT = "[0-9]"


class DynamicCellReader(ABC):
    """A `CellReader`. Text with digits that it cannot read is invalid, and never imputed."""

    @abstractmethod
    def normalize_text(self, text: Expression, rules: LevelRules) -> Expression:
        """Return `text` in NFKC, with single spaces between words and none around them."""

    @abstractmethod
    def fold_case(self, text: Expression, rules: LevelRules) -> Expression: ...

    def read_number(self, encoder: NumberEncoder) -> Expression:
        cell = call("input", data=encoder.name)
        text = plain = call("to_text", cell)
        if encoder.unit:
            plain = call("replace", plain, encoder.unit, "")
        conditions: list[Expression] = []
        if encoder.convention == "," or encoder.typo_limit or encoder.unit:
            mark, separator = ",." if encoder.convention == "," else ".,"
            plain = call("trim", plain, data=" ")
            conditions.append(call("not", _has_invalid_grouping(plain, mark, separator)))
            plain = call("replace", plain, separator, "")
            plain = call("replace", plain, ",", ".") if mark == "," else plain
        value = call("to_number", plain)
        if encoder.unit == "%":
            value = call("/", value, call("case", call("glob", text, data="*%*"), 100.0, 1.0))
        return call(
            "case",
            *(call("is_native", cell), call("native_number", cell)),
            *(_is_missing(text, encoder), None),
            *(call("and", call("is_decimal", plain), *conditions), value),
            call("invalid", data=f"Column {encoder.name!r} must hold a plain number."),
        )

    def read_date(self, encoder: DateEncoder) -> Expression:
        text = call("trim", call("to_text", call("input", data=encoder.name)), data=" ")
        is_iso = call("glob", text, data=f"{_DIGIT * 4}-[01]{_DIGIT}-[0-3]{_DIGIT}*")
        error = call("invalid", data=f"Column {encoder.name!r} must hold an ISO 8601 date.")
        return call("case", _is_missing(text, encoder), None, is_iso, call("to_days", text), error)

    def read_level(self, rules: LevelRules) -> Expression:
        cell = call("input", data=rules.name)
        original = text = self.normalize_text(call("to_level_text", cell), rules)
        key = self.fold_case(text, rules)
        if rules.matcher.ignore_punctuation:
            text, key = _strip_punctuation(text, key, rules)
        # A float identifies a number of up to 15 digits. Longer ones are matched as text.
        numbers = {
            float(level): index
            for level, index in rules.folded_keys.items()
            if is_number(level) and len(Decimal(level).as_tuple().digits) <= 15
        }
        index = look_up(_parse_level_number(key), numbers, rules.unseen_index)
        index = look_up(text, rules.exact_keys, look_up(key, rules.folded_keys, index))
        missing_index = rules.indexes[""]
        missing_numbers = dict.fromkeys(parse_missing_numbers(rules.missing_values), missing_index)
        index = look_up(_parse_level_number(key), missing_numbers, index)
        return look_up(original, dict.fromkeys(rules.missing_values, missing_index), index)


def _match_any(text: Expression, patterns: Iterable[str]) -> Node:
    return call("or", *(call("glob", text, data=pattern) for pattern in patterns))


def _is_missing(text: Expression, encoder: ScalarEncoder) -> Node:
    """Return whether `text` is a missing number: no word without a digit is ever a value."""
    has_no_digit = call("not", call("glob", text, data="*[0-9０-９]*"))
    if not encoder.missing_values:
        return has_no_digit
    listed = call("in", call("trim", text, data=" "), data=list(encoder.missing_values))
    return call("or", has_no_digit, listed)


def _has_invalid_grouping(text: Expression, mark: str, separator: str) -> Node:
    """Return whether some `separator` in `text` does not precede exactly three integer digits."""
    short_groups = [f"*{separator}{'?' * length}[^0-9]*" for length in range(3)]
    long_groups = [f"*{separator}???{_DIGIT}*", f"*{_DIGIT * 4}{separator}*"]
    misplaced = [f"*{mark}*{separator}*", f"[0{separator}]*", f"[+-][0{separator}]*"]
    has_separator = call("glob", text, data=f"*{separator}*")
    padded = call("concat", text, " ")
    return call("and", has_separator, _match_any(padded, short_groups + long_groups + misplaced))


def _parse_level_number(key: Expression) -> Node:
    """Return the number that `keys.is_number` sees in `key`, or null."""
    plain = call("replace", key, ",", ".")
    has_no_fraction = _match_any(key, [f"*{_DIGIT},0", f"*{_DIGIT},00"])
    is_valid = call("or", call("not", _match_any(key, ["*,*", f"*e{_DIGIT}*"])), has_no_fraction)
    is_readable = call("and", is_valid, call("is_decimal", plain))
    return call("case", is_readable, call("to_number", plain), None)


def _strip_punctuation(
    text: Expression, key: Expression, rules: LevelRules
) -> tuple[Expression, Expression]:
    """Return `text` and `key` without the trailing punctuation that `LevelMatcher` ignores."""
    # Stripping after any other letter would give no level either.
    letters = sorted({level[-1].casefold()[-1] for level in rules.indexes if level[-1:].isalpha()})
    if not letters:
        return text, key
    stem, tokens = call("rtrim", key, data=".,;"), sorted(MISSING_TOKENS)
    ends_in_letter = call("in", call("last_character", stem), data=letters)
    is_word = call("and", ends_in_letter, call("not", call("in", stem, data=tokens)))
    is_key_stripped = call("and", is_word, call("not", call("in", key, data=tokens)))
    stripped_text = call("case", is_word, call("rtrim", text, data=".,;"), text)
    return stripped_text, call("case", is_key_stripped, stem, key)


def translate_glob(pattern: str) -> str:
    """Return the glob `pattern` as a regular expression for a search, without backslashes."""
    special = {"*": ".*", "?": ".", ".": "[.]"}
    tokens = re.findall(r"\[.*?\]|.", pattern)
    regex = "^" + "".join(special.get(token, token) for token in tokens) + "$"
    return regex.removeprefix("^.*").removesuffix(".*$")
