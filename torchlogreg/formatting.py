"""Formatting of values, lists and counts in messages."""

from collections.abc import Sequence
from itertools import islice
from typing import Any


def quote_value(value: Any) -> str:
    """Return `repr(value)`, with a string truncated to 60 characters."""
    return repr(value[:57] + "..." if isinstance(value, str) and len(value) > 60 else value)


def format_list(values: Sequence[Any], max_count: int = 5) -> str:
    text = ", ".join(map(quote_value, islice(values, max_count)))
    return text + (f" and {len(values) - max_count:,} more" if len(values) > max_count else "")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
