"""The axis of the forest plot, which CSS draws, and the text for its effects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

from torchlogreg.report.formatting import format_number
from torchlogreg.report.page.effects import Effect

_TICK_RATIOS = (1.02, 1.05, 1.1, 1.2, 1.5, 2, 3, 5, 10, 20, 30)
# The distance between adjacent ticks, in per cent of the axis.
_TICK_SPACING = 22
# An interval whose limits differ by a larger factor is uninformative.
_WIDE_INTERVAL = math.log(20)


@dataclass(frozen=True)
class ForestAxis:
    """A five-tick axis centred on no effect: of odds ratios if `odds`, else of margins."""

    step: float
    odds: bool

    @classmethod
    def from_effects(cls, effects: Sequence[Effect], odds: bool) -> "ForestAxis":
        effects = _drop_imprecise(effects)
        max_effect = max((abs(effect.value) for effect in effects), default=1.0)
        limits = (abs(limit) for effect in effects for limit in (effect.low, effect.high))
        # A very wide interval is clipped, so that it does not compress the others.
        extent = min(max([max_effect, *filter(math.isfinite, limits)]), 2 * max_effect)
        min_step = extent * _TICK_SPACING / 49
        if odds:
            power = math.log(10) * math.ceil(min_step / math.log(10))
            return cls(next((s for s in map(math.log, _TICK_RATIOS) if s >= min_step), power), odds)
        power = 10 ** math.floor(math.log10(min_step))
        return cls(next(k * power for k in (1, 2, 5, 10) if k * power >= min_step), odds)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(50 + _TICK_SPACING * k, self._format_tick(k * self.step)) for k in range(-2, 3)]

    def get_position(self, value: float) -> float:
        return round(min(max(50 + _TICK_SPACING * value / self.step, 0), 100), 2)

    def contains(self, value: float) -> bool:
        return 0 < self.get_position(value) < 100

    def format_value(self, value: float) -> str:
        return format_odds_ratio(value) if self.odds else format_number(value)

    def format_interval(self, effect: Effect) -> str:
        if math.isnan(effect.low) or math.isnan(effect.high):
            return ""
        return f"{self.format_value(effect.low)} to {self.format_value(effect.high)}"

    def describe_effect(self, effect: Effect, outcome: str) -> str:
        """Return a clause that states `effect` as an association, not as a cause."""
        if not self.odds:
            direction = "higher" if effect.value > 0 else "lower"
            return f"the score for {outcome} is {format_number(abs(effect.value))} {direction}"
        if effect.value > math.log(2):
            size = f"{format_odds_ratio(effect.value)} times as high"
        elif effect.value < -math.log(10):
            size = f"lower by a factor of {format_odds_ratio(-effect.value)}"
        else:
            per_cent = format_number(100 * abs(math.expm1(effect.value)), 2)
            size = f"{per_cent}% {'higher' if effect.value > 0 else 'lower'}"
        if effect.low < 0 < effect.high:
            size += ", though its interval includes no difference"
        return f"the odds of {outcome} are {size}"

    def _format_tick(self, value: float) -> str:
        if not self.odds:
            return f"{value:g}"
        if abs(value) > math.log(2000):
            return f"1e{value / math.log(10):.0f}"
        return f"{math.exp(value):.{4 if value > 1 else 3 if value > 0 else 2}g}"


def _drop_imprecise(effects: Sequence[Effect]) -> Sequence[Effect]:
    """Drop effects with very wide intervals, such as rare levels, which must not set the scale."""
    widths = [effect.high - effect.low for effect in effects]
    known = [width for width in widths if not math.isnan(width)]
    max_width = max(_WIDE_INTERVAL, 2 * median_low(known)) if known else math.inf
    return [effect for effect, width in zip(effects, widths, strict=True) if not width > max_width]


def format_odds_ratio(log_odds: float) -> str:
    if math.isinf(log_odds):
        return "∞" if log_odds > 0 else "0"
    if abs(log_odds) > 700:
        return ">1e300" if log_odds > 0 else "<1e-300"
    # Near 1, the significant digits are those after the leading zeros or nines.
    zeros = min(-math.floor(math.log10(abs(log_odds))), 6) if 0 < abs(log_odds) < 0.01 else 2
    return format_number(math.exp(log_odds), 1 + zeros)
