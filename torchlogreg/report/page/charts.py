"""Line charts as inline SVG, which need no plotting library and take under a millisecond."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.metrics.evaluation import Evaluation

# The edges of the plot area, in the 440 × 330 view box of the `draw_chart` macro.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 424, 10, 284


class Line(NamedTuple):
    label: str
    x: np.ndarray
    y: np.ndarray
    # A CSS class.
    style: str = "main"


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    # Whether the values are log-odds, which the ticks show as odds ratios.
    is_log: bool = False

    @property
    def ticks(self) -> list[tuple[float, str]]:
        span = self.high - self.low
        if self.is_log and span > math.log(5):
            stride = math.ceil(span / math.log(10) / 6)
            powers = range(-6 * stride, 7 * stride, stride)
            factors = (1, 2, 5) if span < math.log(300) else (1,)
            values = [factor * 10.0**power for power in powers for factor in factors]
        else:
            low, high = np.exp([self.low, self.high]) if self.is_log else (self.low, self.high)
            power = 10 ** math.floor(math.log10((high - low) / 6))
            step = next(k * power for k in (1, 2, 5, 10) if k * power >= (high - low) / 6)
            values = [k * step for k in range(math.ceil(low / step), int(high // step) + 2)]
        positions = map(math.log, values) if self.is_log else values
        ticks = zip(positions, (f"{value:.7g}" for value in values), strict=True)
        return [tick for tick in ticks if -1e-9 <= (tick[0] - self.low) / span <= 1 + 1e-9]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_axis: Axis
    y_axis: Axis
    lines: Sequence[Line]
    # The x values, and the lower and upper limits at each.
    band: Sequence[np.ndarray] = ()

    def scale_x(self, x: np.ndarray | float) -> Any:
        return np.interp(x, (self.x_axis.low, self.x_axis.high), (_LEFT, _RIGHT)).round(1)

    def scale_y(self, y: np.ndarray | float) -> np.ndarray:
        # Values outside the axis keep their direction, and the macro clips them.
        fraction = (y - self.y_axis.low) / (self.y_axis.high - self.y_axis.low)
        return np.round(_BOTTOM + (_TOP - _BOTTOM) * np.clip(fraction, -9, 10), 1)

    def format_points(self, x: np.ndarray, y: np.ndarray) -> str:
        is_finite = np.isfinite(y)
        pairs = zip(self.scale_x(x[is_finite]), self.scale_y(y[is_finite]), strict=True)
        return " ".join(f"{left:g},{top:g}" for left, top in pairs)

    @property
    def band_points(self) -> str:
        x, low, high = self.band
        return self.format_points(np.r_[x, x[::-1]], np.r_[low, high[::-1]])


def build_validation_charts(evaluation: Evaluation, level: str) -> dict[str, Chart]:
    """Return the `roc`, `calibration` and `net_benefit` charts of two classes, where defined."""
    charts, diagonal = {}, np.array([0.0, 1.0])
    if len(evaluation.rankings) == 2 and len((ranking := evaluation.rankings[1]).recall):
        x, y = np.r_[0, ranking.false_positive_rate, 1], np.r_[0, ranking.recall, 1]
        charts["roc"] = Chart(
            "ROC curve",
            "How well rows are ranked, at every threshold. The top left corner is perfect.",
            Axis("false positive rate", 0, 1),
            Axis("true positive rate", 0, 1),
            [Line("model", x, y), Line("chance", diagonal, diagonal, "reference")],
        )
    if curve := evaluation.curves.get("calibration_curve"):
        x, y, low, high = curve.values()
        has_band, end = np.isfinite(high).all(), min(1, 1.2 * np.nanmax([x, y, high]))
        charts["calibration"] = Chart(
            "Calibration",
            "The observed rate as a spline of the predicted log-odds"
            + f", with its {level} band" * bool(has_band)
            + ", over the central 98% of the rows.",
            Axis("predicted probability", 0, end),
            Axis("observed rate", 0, end),
            [Line("model", x, y), Line("perfect", end * diagonal, end * diagonal, "reference")],
            (x, low, high) if has_band else (),
        )
    if (curve := evaluation.curves.get("net_benefit")) and curve["model"].max() > 0:
        x, y, treat_all = curve.values()
        top = 1.1 * max(y.max(), treat_all.max())
        end = min(1, x[y > 0.01 * top].max(initial=0) + 0.1)
        x, y, treat_all = (values[x <= end] for values in (x, y, treat_all))
        others = (
            Line("treat all", x, treat_all, "second"),
            Line("treat none", x, 0 * x, "reference"),
        )
        charts["net_benefit"] = Chart(
            "Net benefit",
            "True positives per row, less false positives weighted by the odds of the threshold. "
            "The model is useful at the thresholds where its line is the highest.",
            Axis("threshold probability", 0, end),
            Axis("net benefit", -0.15 * top, top),
            [Line("model", x, y), *others],
        )
    return charts
