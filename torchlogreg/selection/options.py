"""The `cv` settings, validated on construction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any

from torchlogreg.errors import InputError, Option
from torchlogreg.metrics.scores import METRICS

DEFAULT_STRENGTH_COUNT = 30
MAX_STRENGTH_COUNT = 1000
_CHOICES = {"scheme": ("stratified", "time"), "rule": ("best", "one_se"), "metric": tuple(METRICS)}


@dataclass(frozen=True)
class CrossValidation:
    folds: int = 5
    # Neither scheme splits a group between training and validation rows.
    scheme: str = "stratified"
    rule: str = "best"
    metric: str = "log_loss"
    # The size of an automatic grid, or explicit values, which are stored in descending order.
    strengths: int | Sequence[float] = DEFAULT_STRENGTH_COUNT
    # None uses `regularization.l1_ratio`.
    l1_ratios: Sequence[float] | None = None
    seed: int = 0
    # The column that orders the rows in time. None uses the file's order.
    time: str | None = None

    def __post_init__(self) -> None:
        _check_integer("cv.folds", self.folds, 2, inf)
        _check_integer("cv.seed", self.seed, 0, inf)
        for key, choices in _CHOICES.items():
            if (value := getattr(self, key)) not in choices:
                option = Option(f"cv.{key}")
                raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
        if isinstance(self.strengths, Integral):
            _check_integer("cv.strengths", self.strengths, 2, MAX_STRENGTH_COUNT)
        else:
            expected = "a count, or a list of numbers above 0"
            values = parse_list("cv.strengths", self.strengths, lambda s: 0 < s < inf, expected)
            object.__setattr__(self, "strengths", tuple(sorted(set(values), reverse=True)))
        if self.l1_ratios is not None:
            values = parse_l1_ratios("cv.l1_ratios", self.l1_ratios)
            object.__setattr__(self, "l1_ratios", tuple(dict.fromkeys(values)))
        if self.time is not None:
            object.__setattr__(self, "time", str(self.time))
            object.__setattr__(self, "scheme", "time")


def parse_list(key: str, value: Any, is_valid: Callable[[Any], bool], expected: str) -> list[float]:
    """Return the number or numbers in `value`. `expected` describes `is_valid` in the error."""
    values = list(value) if isinstance(value, Iterable) else [value]
    if not values or not all(isinstance(item, Real) and is_valid(item) for item in values):
        raise InputError(f"{key} must be {expected}, not {value!r}.")
    if len(values) > MAX_STRENGTH_COUNT:
        raise InputError(f"{key} has {len(values):,} values; the limit is {MAX_STRENGTH_COUNT:,}.")
    return list(map(float, values))


def parse_l1_ratios(key: str, value: Any) -> list[float]:
    return parse_list(key, value, lambda r: 0 <= r <= 1, "a list of numbers from 0 (L2) to 1 (L1)")


def _check_integer(key: str, value: Any, minimum: int, maximum: float) -> None:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        bounds = f"{minimum} or more" if maximum == inf else f"from {minimum} to {maximum:,}"
        raise InputError(f"{Option(key)} must be a whole number, {bounds}, not {value!r}.")
