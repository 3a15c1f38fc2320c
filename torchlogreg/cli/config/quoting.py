"""Converts paths, column names and labels between the shell's form and Hydra's override grammar.

Hydra's grammar rejects most of Unicode, and parses `007` as a number and `true` as a boolean. Here
such a value is literal text. Only `[a,b]`, `{a:b}`, `null` and, in a sweep, commas are syntax.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchlogreg.errors import InputError

_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_QUOTED_ITEM = re.compile(r"""\s*('(?:\\'|[^'])*'|"[^"]*")(?=\s*(?:[,:\]}]|$))""")
# A quoted string without escapes, or an identifier other than a keyword.
_SIMPLE_STRING = re.compile(
    r"'([^'\\]*)'|(?<![\w.])(?!(?i:true|false|null|inf|nan)\b)([A-Za-z_][\w.]*)", re.ASCII
)


def parse_value(key: str, text: str) -> Any:
    """Return the value of the override `key=text`, with interpolations unresolved."""
    # With its strings double-quoted, most values are JSON, which needs no import of Hydra.
    if not re.search(r'["{\\\s]', _SIMPLE_STRING.sub("", text)):
        with suppress(ValueError):
            return json.loads(_SIMPLE_STRING.sub(lambda m: json.dumps(m[1] or m[2] or ""), text))
    from torchlogreg.cli.config import hydra_runtime

    return hydra_runtime.parse_value(key, text)


def resolve_interpolations(tree: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return the entries `keys` of `tree`, with each `${...}` resolved."""
    entries = {key: tree[key] for key in keys}
    if not re.search(r"\$\{|\?\?\?", repr(entries)):
        return entries
    from torchlogreg.cli.config import hydra_runtime

    return hydra_runtime.resolve_entries(tree, entries)


def unquote(text: str) -> Any:
    """Return the string, list or None that a `quote_` function encoded as `text`."""
    return resolve_interpolations({"value": parse_value("value", text)}, ["value"])["value"]


def make_path(text: object) -> Path:
    """Expand a leading `~/`, which the shell leaves after `key=`. `~old.csv` is a file name."""
    path = Path(str(text))
    return path.expanduser() if path.parts[:1] == ("~",) else path


def split_items(text: str, separator: str = ",") -> list[str]:
    """Split `text` at each `separator` that is outside quotes and brackets."""
    items: list[str] = []
    start = index = 0
    expected_brackets: list[str] = []
    while index < len(text):
        # Quotes count only around a whole item, so that `owner's age` is an ordinary name.
        is_item_start = index == 0 or text[index - 1] in ",:[{"
        if is_item_start and (match := _QUOTED_ITEM.match(text, index)):
            index = match.end()
            continue
        character = text[index]
        if character in _CLOSING_BRACKETS and _CLOSING_BRACKETS[character] in text[index:]:
            expected_brackets.append(_CLOSING_BRACKETS[character])
        elif expected_brackets and character == expected_brackets[-1]:
            expected_brackets.pop()
        elif character == separator and not expected_brackets:
            items.append(text[start:index])
            start = index + 1
        index += 1
    return [*items, text[start:]]


def strip_quotes(value: str) -> str:
    """Remove the inner quotes that Hydra users add inside the shell's quotes."""
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted and value[0] not in value[1:-1] else value


def quote_literal(text: str) -> str:
    """Return the Hydra string that evaluates to exactly `text`, even if it contains `${`."""
    # OmegaConf halves the backslashes before `${`, and takes an odd one as the escape.
    return _add_quotes(re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text))


def quote_template(value: str) -> str:
    """Quote a path in which interpolations such as `${now:...}` stay active."""
    return _add_quotes(strip_quotes(value))


def quote_text(value: str) -> str:
    return value if value == "null" else quote_literal(strip_quotes(value))


def quote_names(value: str) -> str:
    """Quote one name, or each name of `[a,b]`."""
    if not (value.startswith("[") and value.endswith("]")):
        return quote_text(value)
    return _quote_list(_split_bracketed(value))


def quote_mapping(value: str, is_numeric: bool = False) -> str:
    """Quote `{a:b,c:d}` as `[[a,b],[c,d]]`, because Hydra's dictionaries cannot quote a key.

    With `is_numeric`, an entry is split at its last colon, so that a name may contain colons.
    """
    if not (value.startswith("{") and value.endswith("}")):
        return quote_text(value)
    pairs, boundary = [], -1 if is_numeric else 1
    for item in _split_bracketed(value):
        if len(parts := split_items(item, ":")) == 1:
            raise InputError(f"{item!r} in {value} has no value. Write {{name:value,name:value}}.")
        sides = parts[:boundary], parts[boundary:]
        pairs.append(_quote_list(":".join(side).strip() for side in sides))
    return f"[{','.join(pairs)}]"


def format_quoted(text: str) -> str:
    """Return the command-line value that a `quote_` function encodes as `text`."""
    value = unquote(text)
    if value is None:
        return "null"
    if not isinstance(value, list):
        return _quote_if_matches(str(value), r"""null|['"\[{].*['"\]}]""")
    if not (value and isinstance(value[0], list)):
        return format_value(value)
    entries = (
        # A range of `regularization.bounds` needs no quotes.
        (name, entry if re.fullmatch(r"\[[-+.\w ,]*\]", entry) else _format_item(entry))
        for name, entry in value
    )
    return "{" + ",".join(f"{_format_item(name)}:{entry}" for name, entry in entries) + "}"


def format_value(value: Any, is_item: bool = False) -> str:
    """Return a Python value as it is written on the command line."""
    if isinstance(value, Mapping):
        entries = (f"{_format_item(str(key))}:{format_value(value[key], True)}" for key in value)
        return "{" + ",".join(entries) + "}"
    if isinstance(value, Iterable) and not isinstance(value, str):
        return f"[{','.join(format_value(item, True) for item in value)}]"
    if value is None:
        return "null"
    return _format_item(str(value)) if is_item else _quote_if_matches(str(value), "null")


def _format_item(text: str) -> str:
    """Quote an item of a list or mapping if it is empty, padded or contains a delimiter."""
    return _quote_if_matches(text, r"""|.*[,:'"(){}\[\]].*|\s.*|.*\s""")


def _quote_if_matches(text: str, pattern: str) -> str:
    marks = [mark for mark in "\"'" if mark not in text]
    return marks[0] + text + marks[0] if marks and re.fullmatch(pattern, text, re.DOTALL) else text


def _add_quotes(text: str) -> str:
    # In Hydra's grammar, a backslash is an escape only before a quote.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), text) + "'"


def _split_bracketed(text: str) -> list[str]:
    return [item.strip() for item in split_items(text[1:-1]) if item.strip()]


def _quote_list(items: Iterable[str]) -> str:
    return f"[{','.join(quote_literal(strip_quotes(item)) for item in items)}]"
