"""Find the loosest tolerance at which a solver reaches `GAP`, in few fits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.objective import GAP, compute_gap
from benchmarks.trials import Trial

# Level k is the tolerance 10^(-k / RUNGS_PER_DECADE).
LEVELS_PER_DECADE = 4
LOOSEST_LEVEL, INITIAL_LEVEL, TIGHTEST_LEVEL = -12, 12, 48
MAX_LEVEL_STEP = 6
LARGE_GAP = 1e-3  # Half-way to the gap, in digits.
MIN_TIME_RATIO = 1.05  # The search ends when adjacent times differ by less.


def get_tolerance(level: int) -> float:
    return 10.0 ** (-level / LEVELS_PER_DECADE)


def compute_timeout(fastest_peer_seconds: float) -> float:
    """Return twice the fastest peer's time, or 1.25 times that time if it is long."""
    return fastest_peer_seconds + min(fastest_peer_seconds, max(2.0, fastest_peer_seconds / 4))


def get_initial_level(column_size: float) -> int:
    """Return a level scaled by `column_size`, since most tolerances bound the gradient."""
    return max(
        LOOSEST_LEVEL, INITIAL_LEVEL - round(LEVELS_PER_DECADE * math.log10(max(1.0, column_size)))
    )


@dataclass(frozen=True)
class SearchResult:
    """`outcome` is "reached", "slow" (timed out), "stalled" (above `GAP`) or "failed"."""

    outcome: str
    level: int
    trial: Trial


def search_tolerance(
    run_trial: Callable[[float], Trial],
    best_objective: Callable[[], float],
    fastest_peer_seconds: float,
    start: int = INITIAL_LEVEL,
    is_cached_level: bool = False,
) -> SearchResult:
    """Search from level `start`. With `is_cached_level`, stop if its outcome is confirmed."""
    trials: dict[int, Trial] = {}
    level, cached_level = start, start if is_cached_level else None
    while True:
        trial = trials[level] = run_trial(get_tolerance(level))
        if trial.error:
            return SearchResult("failed", level, trial)
        gaps = {
            key: compute_gap(finished.objective, best_objective())
            for key, finished in trials.items()
            if finished.objective is not None
        }
        timed_out = trials.keys() - gaps.keys()
        passing_level = min((key for key in gaps if gaps[key] <= GAP), default=None)
        high = (
            passing_level
            if passing_level is not None
            else min(timed_out, default=TIGHTEST_LEVEL + 1)
        )
        low = max((key for key in gaps if key < high), default=LOOSEST_LEVEL - 1)
        high = min([high, *(key for key in timed_out if key > low)])

        # Above `GAP` and already slower than the fastest peer, it cannot be the fastest.
        is_slower = low in trials and trials[low].seconds > fastest_peer_seconds
        if passing_level is not None:
            has_similar_time = (
                low in trials
                and trials[passing_level].seconds < MIN_TIME_RATIO * trials[low].seconds
            )
            if (
                passing_level == cached_level
                or high - low == 1
                or has_similar_time
                or len(timed_out) > 2
            ):
                return SearchResult("reached", passing_level, trials[passing_level])
        elif timed_out:
            is_far = gaps.get(low, 0) > LARGE_GAP and trials[low].seconds > fastest_peer_seconds / 2
            if (
                is_slower
                or is_far
                or len(timed_out) == 2
                or high - low == 1
                or cached_level in timed_out
            ):
                return SearchResult("slow", high, trials[high])
        elif low in trials and trials[low].seconds > compute_timeout(fastest_peer_seconds):
            return SearchResult("slow", low, trials[low])
        elif low == TIGHTEST_LEVEL or _has_stalled(gaps, low):
            return SearchResult("stalled", low, trials[low])
        level = _choose_next_level(
            level, gaps.get(level), low, high, low in trials and high in trials
        )


def _has_stalled(gaps: dict[int, float], low: int) -> bool:
    """Return whether a tolerance 100 times looser than level `low` gave the same gap."""
    return any(
        gaps[key] == gaps[low]
        for key in gaps
        if INITIAL_LEVEL <= key <= low - 2 * LEVELS_PER_DECADE
    )


def _choose_next_level(
    level: int, last_gap: float | None, low: int, high: int, bracketed: bool
) -> int:
    if bracketed:
        return (low + high) // 2
    if last_gap is None:
        step = -MAX_LEVEL_STEP
    else:
        # The gap falls about as the square of the tolerance.
        decades = math.log10(min(max(last_gap, 1e-12), 1.0) / GAP) / 2
        step = math.ceil(abs(decades) * LEVELS_PER_DECADE) + 1
        step = int(math.copysign(min(step, MAX_LEVEL_STEP), decades))
    return min(max(level + step, low + 1), high - 1)
