"""Plots of a penalty search: the coefficient path and the validation curve."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from torchlogreg.report.formatting import METRIC_NAMES, format_text
from torchlogreg.report.plots.canvas import COLOURS, MUTED_COLOUR, TEXT_COLOUR, draw_figure
from torchlogreg.selection.result import Selection

_MAX_LEGEND_ENTRIES = 10
_NAME_LENGTH = 26


def plot_search(directory: Path, selection: Selection, labels: Sequence[Any]) -> None:
    _plot_path(directory / "path.png", selection, labels)
    _plot_validation_curve(directory / "validation_curve.png", selection)


def _plot_path(path: Path, selection: Selection, labels: Sequence[Any]) -> None:
    trace, grid = selection.trace, selection.curve.grid
    names = [format_text(term, _NAME_LENGTH) for term in trace.terms[:_MAX_LEGEND_ENTRIES]]
    if trace.output_count > 1:
        pairs = zip(trace.outputs, names, strict=False)
        names = [f"{format_text(labels[output], 12)}: {name}" for output, name in pairs]
    with draw_figure(path, (5.6, 3.6), names) as axes:
        count = len(trace.terms)
        subset = f" ({count} of {trace.weight_count:,})" * (count < trace.weight_count)
        ratio = f", l1_ratio {grid.l1_ratio:g}" * (len(selection.curves) > 1)
        axes.set(title=f"Coefficient path{ratio}{subset}", ylabel="scaled coefficient")
        marker = "o" if len(grid.strengths) == 1 else None
        if len(trace.terms) > len(names):
            others = trace.values[:, len(names) :]
            axes.plot(grid.strengths, others, c="#c5ccd3", lw=0.8, marker=marker)
        lines = [
            axes.plot(grid.strengths, values, c=colour, lw=1.8, marker=marker)[0]
            for values, colour in zip(trace.values.T[: len(names)], COLOURS, strict=False)
        ]
        lines.append(_draw_strength_axis(axes, selection))
        # Labels are passed explicitly, since matplotlib omits a line whose label starts with "_".
        axes.legend(lines, [*names, "chosen strength"], loc="upper left", bbox_to_anchor=(1, 1))


def _plot_validation_curve(path: Path, selection: Selection) -> None:
    metric = METRIC_NAMES.get(selection.metric, selection.metric.replace("_", " "))
    with draw_figure(path, (5.6, 3.6)) as axes:
        axes.set(title=f"Validation curve, {selection.folds} folds", ylabel=f"held-out {metric}")
        for index, curve in enumerate(selection.curves):
            colour, strengths = COLOURS[index % len(COLOURS)], curve.grid.strengths
            label = f"l1_ratio {curve.grid.l1_ratio:g}" if len(selection.curves) > 1 else "mean"
            axes.plot(strengths, curve.mean, c=colour, lw=1.8, marker="o", ms=2.5, label=label)
            if curve is selection.curve:
                band = curve.mean - curve.std_error, curve.mean + curve.std_error
                label = "± one standard error"
                axes.fill_between(strengths, *band, color=colour, alpha=0.16, lw=0, label=label)
        curve = selection.curve
        _draw_strength_axis(axes, selection).set_label("chosen strength")
        chosen = curve.grid.strengths[selection.strength_index]
        axes.plot(chosen, selection.score, "o", c=TEXT_COLOUR, ms=6)
        other, label = (curve.one_se_index, "one-standard-error rule")
        if selection.rule == "one_se":
            other, label = curve.best_index, "best score"
        if other != selection.strength_index:
            axes.axvline(curve.grid.strengths[other], c=MUTED_COLOUR, lw=1, ls=":", label=label)
        if curve.lower_is_better:
            _crop_overfitting(axes, selection)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _crop_overfitting(axes: Axes, selection: Selection) -> None:
    """Limit the y axis, so that large losses at weak penalties do not flatten the minimum."""
    curve = selection.curve
    low, null_loss = (curve.mean - curve.std_error).min(), (curve.mean + curve.std_error)[0]
    y_max = max(null_loss + (null_loss - low), 1.1 * null_loss)
    if np.isfinite(y_max) and low < y_max < axes.get_ylim()[1]:
        axes.set_ylim(low - 0.05 * (y_max - low), y_max)


def _draw_strength_axis(axes: Axes, selection: Selection) -> Any:
    """Set up a decreasing log axis, and return the line that marks the chosen strength."""
    axes.set(xscale="log", xlabel="strength of the penalty (weaker to the right)")
    chosen = selection.curve.grid.strengths[selection.strength_index]
    line = axes.axvline(chosen, c=TEXT_COLOUR, lw=1, ls="--")
    low, high = axes.get_xlim()
    axes.set_xlim(high, low)
    if high < 30 * low:
        axes.set_xticks([float(f"{tick:.2g}") for tick in np.geomspace(low, high, 6)[1:-1]])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="y")
    return line
