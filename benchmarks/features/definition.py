"""The types that define one feature's benchmark and its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

SIZES = "small", "usual", "tenfold"


class Evaluation(NamedTuple):
    objective: float | None = None
    status: str | None = None


class TimedResult(NamedTuple):
    """A result that carries its own cost, when that differs from the cost of the whole call."""

    result: Any
    seconds: float
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Implementation:
    """torchlogreg or a peer. Only `call(prepared_inputs, tolerance)` is timed."""

    name: str
    call: Callable[[Any, Any], Any]
    evaluate: Callable[[Any, Any], Evaluation] = lambda inputs, result: Evaluation()
    prepare: Callable[[Any], Any] = lambda inputs: inputs
    # The initial tolerance. It is tightened until the objective is as low as ours.
    tolerance: float | None = None
    # Called with the small inputs before forking, so that children inherit compiled code.
    preload: Callable[[Any], object] = lambda inputs: None


@dataclass(frozen=True)
class TimingLimits:
    """The timeout of one call, and the numbers of warm-up and timed calls."""

    timeout: float = 4.0
    warm_up_count: int = 1
    max_call_count: int = 20


@dataclass(frozen=True)
class FeatureBenchmark:
    """`generate_inputs(rng, count)` may write files in the working directory."""

    name: str
    interface: str
    generate_inputs: Callable[[np.random.Generator, int], Any]
    usual_count: int
    shape: str  # the rest of the shape, after `usual_count`
    ours: Implementation
    peer: Implementation | None
    min_count: int = 500
    limits: TimingLimits = TimingLimits()

    def get_count(self, size: str, factor: float) -> int:
        multiplier = {"small": 0.01, "usual": 1, "tenfold": 10}[size]
        return max(self.min_count, round(self.usual_count * multiplier * factor))


@dataclass(frozen=True)
class FeatureResult:
    """If `seconds` is None, `failure` gives the reason."""

    seconds: float | None = None
    peak_bytes: int | None = None
    objective: float | None = None
    status: str | None = None
    tolerance: float | None = None
    threads: int | None = None
    failure: str | None = None
