"""Errors and warnings about a user's input, and the settings that their messages name."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_option_names: ContextVar[Mapping[str, str]] = ContextVar("option_names")
_warned_topics: ContextVar[set[object] | None] = ContextVar("warned_topics", default=None)


@dataclass(frozen=True)
class Option:
    """A setting in a message, as `key` or `key=value`: `f"Set {Option('data.missing=drop')}."`.

    It is formatted with the names of the calling front end, so format it when the message is
    raised, not in a module constant. The command line and `train()` use the keys as they are.
    """

    setting: str

    def __str__(self) -> str:
        names = _option_names.get({})
        if self.setting in names:
            return names[self.setting]
        key, _, value = self.setting.partition("=")
        return f'{names[key]}="{value}"' if key in names else self.setting


@contextmanager
def use_option_names(names: Mapping[str, str]) -> Iterator[None]:
    """Format each `Option` in the block with `names`, which maps a `key` or a `key=value`."""
    token = _option_names.set(names)
    try:
        yield
    finally:
        _option_names.reset(token)


class InputError(ValueError):
    """Invalid input. The message names the cause and the remedy in one or two lines."""


def validate_choice(key: str, value: Any, choices: Sequence[Any], description: str = "") -> None:
    """Raise `InputError` unless `value` is in `choices`. `description` replaces their list."""
    if value not in choices:
        raise InputError(
            f"{key} must be {description or 'one of ' + ', '.join(choices)}, not {value!r}."
        )


class InputWarning(UserWarning):
    """The input is usable, but was changed or interpreted in a way that affects the result."""


class CountedWarning(InputWarning):
    """The message `{before} {count} {noun}s {after}`. The partitions of a file sum their counts."""

    def __init__(self, before: str, count: int, noun: str, after: str) -> None:
        super().__init__(before, count, noun, after)
        self.before, self.count, self.noun, self.after = before, count, noun, after

    def __str__(self) -> str:
        return f"{self.before} {self.count:,} {self.noun}{'s' * (self.count != 1)} {self.after}"

    @property
    def topic(self) -> tuple[str, str, str]:
        # The text after a colon cites cells, which differ between partitions.
        return self.before, self.noun, self.after.partition(":")[0]

    def __add__(self, other: "CountedWarning") -> "CountedWarning":
        after = re.sub(
            r"(?<=\) and )[\d,]+(?= more)",
            lambda match: f"{int(match[0].replace(',', '')) + other.count:,}",
            self.after,
        )
        return CountedWarning(self.before, self.count + other.count, self.noun, after)


@contextmanager
def suppress_repeated_warnings(warned_topics: set[object]) -> Iterator[None]:
    """Make `warn_once` skip the topics in `warned_topics`, and add new topics to that set.

    Python stores every distinct message that it shows, so a service that cited each new cell value
    would grow without bound. Unlike `warnings.catch_warnings`, this is thread-safe.
    """
    token = _warned_topics.set(warned_topics)
    try:
        yield
    finally:
        _warned_topics.reset(token)


def is_warning_suppressed(topic: object) -> bool:
    return topic in (_warned_topics.get() or ())


def warn_once(topic: object, warning: InputWarning) -> None:
    """Issue `warning`, unless `suppress_repeated_warnings` is active and has seen `topic`."""
    if is_warning_suppressed(topic):
        return
    warnings.warn(warning, stacklevel=3)
    # Not reached under the "error" filter, which therefore rejects every call.
    if (warned_topics := _warned_topics.get()) is not None:
        warned_topics.add(topic)


def merge_warnings(messages: Iterable[Any]) -> list[Any]:
    """Return `messages` without duplicates, summing the counts of those with one `topic`."""
    merged: dict[object, Any] = {}
    for warning in messages:
        if isinstance(warning, CountedWarning) and warning.topic in merged:
            merged[warning.topic] += warning
        else:
            merged.setdefault(getattr(warning, "topic", str(warning)), warning)
    return list(merged.values())
