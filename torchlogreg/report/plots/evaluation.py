"""Plots of an `Evaluation`: ROC, precision-recall and calibration curves, and confusions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from rich.cells import cell_len

from torchlogreg.metrics.evaluation import Confusion, Evaluation
from torchlogreg.report.formatting import format_text
from torchlogreg.report.plots.canvas import COLOURS, MUTED_COLOUR, TEXT_COLOUR, draw_figure

MAX_CURVES = 6
BINARY_CELL_NAMES = ["true negative", "false positive", "false negative", "true positive"]
THRESHOLD_MARKER: dict[str, Any] = {"marker": "o", "c": TEXT_COLOUR, "label": "at the threshold"}
LEGEND_BELOW: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (-0.02, -0.17)}
LEGEND_BELOW |= {"alignment": "left", "borderaxespad": 0}
REFERENCE_LINE: dict[str, Any] = {"c": MUTED_COLOUR, "ls": (0, (3, 3)), "lw": 1}


@dataclass(frozen=True)
class CurvePlotter:
    """Plots the event of a binary target, or else the classes with the lowest ROC AUC."""

    evaluation: Evaluation
    labels: Sequence[Any]
    multilabel: bool
    split: str

    @property
    def is_binary(self) -> bool:
        return len(self.labels) == 2 and not self.multilabel

    @property
    def class_indexes(self) -> list[int]:
        aucs = np.array([ranking.roc_auc for ranking in self.evaluation.rankings])
        defined = np.flatnonzero(~np.isnan(aucs))
        if self.is_binary:
            return defined[1:].tolist()
        return sorted(defined[aucs[defined].argsort(kind="stable")[:MAX_CURVES]].tolist())

    def plot_roc(self, path: Path) -> None:
        names = "ROC curve", "false positive rate", "true positive rate (recall)"
        with self._draw_unit_square(path, *names) as axes:
            for k, colour in zip(self.class_indexes, COLOURS, strict=False):
                ranking = self.evaluation.rankings[k]
                x, y = np.r_[0, ranking.false_positive_rate, 1], np.r_[0, ranking.recall, 1]
                label = f"{self._names[k]}: AUC {ranking.roc_auc:.3f}"
                axes.plot(x, y, c=colour, lw=1.8, label=label)
            axes.plot([0, 1], [0, 1], **REFERENCE_LINE, label="chance")
            if self.is_binary:
                other, event = self.evaluation.metrics["per_class"]
                axes.plot(1 - other["recall"], event["recall"], ls="", **THRESHOLD_MARKER)

    def plot_precision_recall(self, path: Path) -> None:
        with self._draw_unit_square(path, "Precision and recall", "recall", "precision") as axes:
            for k, colour in zip(self.class_indexes, COLOURS, strict=False):
                ranking = self.evaluation.rankings[k]
                label = f"{self._names[k]}: AP {ranking.average_precision:.3f}"
                axes.plot(ranking.recall, ranking.precision, c=colour, lw=1.8, label=label)
            if self.is_binary:
                chance = self.evaluation.metrics["baseline"]["average_precision"]
                axes.plot([0, 1], [chance, chance], **REFERENCE_LINE, label="chance")
                if (event := self.evaluation.metrics["per_class"][1])["precision"] is not None:
                    axes.plot(event["recall"], event["precision"], ls="", **THRESHOLD_MARKER)

    def plot_calibration(self, path: Path) -> None:
        is_pooled = not (self.is_binary or self.multilabel)
        names = "Calibration", "predicted probability (larger dot: more rows)", "observed rate"
        with self._draw_unit_square(path, *names, is_pooled) as axes:
            for k, colour in zip([0] if is_pooled else self.class_indexes, COLOURS, strict=False):
                curve = self.evaluation.calibrations[k if self.multilabel else 0]
                label = "predicted class," if is_pooled else f"{self._names[k]}:"
                label += f" error {curve.error:.3f}"
                x, y = curve.predicted, curve.observed
                if smooth := self.evaluation.curves.get("calibration_curve"):
                    x, y, low, high = smooth.values()
                    axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
                axes.plot(x, y, c=colour, lw=1.4, label=label)
                size = 28 + 110 * curve.weight / curve.weight.max(initial=0)
                axes.scatter(curve.predicted, curve.observed, size, colour, ec="white", zorder=3)
            axes.plot([0, 1], [0, 1], **REFERENCE_LINE, label="perfect")

    @property
    def _names(self) -> dict[int, str]:
        return {k: format_text(self.labels[k], 18) for k in self.class_indexes}

    @contextmanager
    def _draw_unit_square(
        self, path: Path, title: str, x: str, y: str, is_pooled: bool = False
    ) -> Iterator[Axes]:
        """Yield axes over the unit square, then add a legend of all their lines."""
        with draw_figure(path, (3.9, 3.4), self._names.values()) as axes:
            axes.set(title=f"{title}, {self.split} rows", xlabel=x, ylabel=y)
            axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
            axes.grid()
            yield axes
            # Labels are passed explicitly, since matplotlib omits those that start with "_".
            count, legend = len(self.class_indexes), [str(line.get_label()) for line in axes.lines]
            subset = f"The {count} of {len(self.labels):,} with the lowest ROC AUC"
            subset *= count < len(self.labels) and not (self.is_binary or is_pooled)
            columns = 2 if max(map(len, legend)) <= 24 else 1
            axes.legend(axes.lines, legend, title=subset, ncols=columns, fontsize=9, **LEGEND_BELOW)


def plot_curve(directory: Path, name: str, *plotter_arguments: Any) -> None:
    """Write `name`.png by the `CurvePlotter` method of that name, if any class has a curve."""
    if (plotter := CurvePlotter(*plotter_arguments)).class_indexes:
        getattr(plotter, f"plot_{name}")(directory / f"{name}.png")


def plot_confusion(path: Path, confusion: Confusion, labels: Sequence[Any], split: str) -> None:
    """Plot the count of each cell, shaded by its proportion of the true class."""
    indexes, counts, is_weighted = confusion
    title = f"Confusion matrix, {'weighted ' * is_weighted}{split} rows"
    if len(indexes) < len(labels):
        title += f": the {len(indexes)} of {len(labels):,} with the most errors"
    totals = counts.sum(-1, keepdims=True)
    proportions = counts / np.where(totals > 0, totals, 1)
    rows = [format_text(labels[k], 20) for k in indexes]
    columns, xlabel, ylabel = [*rows, "any other"][: counts.shape[1]], "predicted", "true"
    if counts.ndim == 3:  # Multilabel: one 2 × 2 matrix per label.
        counts, proportions = counts.reshape(-1, 4), proportions.reshape(-1, 4)
        columns, xlabel, ylabel = BINARY_CELL_NAMES, "", "label"
    is_small = max(counts.shape) <= 5
    texts = {index: _format_count(n) for index, n in np.ndenumerate(counts) if n or is_small}
    cell_width = max(3.6 / len(columns), 0.14 + 0.075 * max(map(len, texts.values()), default=1))
    size = cell_width * len(columns), max(3.3, 0.3 * len(rows))
    with draw_figure(path, size, [*columns, *rows]) as axes:
        colormap = LinearSegmentedColormap.from_list("", ["#f5f7fa", COLOURS[0]])
        # The square root keeps small error rates visible beside a dominant diagonal.
        intensity = np.sqrt(proportions)
        axes.pcolormesh(intensity, cmap=colormap, vmin=0, vmax=1, edgecolors="white", linewidth=1)
        style: Any = {"ha": "center", "va": "center", "size": 10 if is_small else 8}
        for (row, column), text in texts.items():
            text += f"\n{proportions[row, column]:.1%}" * is_small
            colour = "white" if intensity[row, column] > 0.7 else TEXT_COLOUR
            axes.text(column + 0.5, row + 0.5, text, c=colour, **style)
        labels_overlap = 0.1 * max(map(cell_len, columns)) > cell_width
        style = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if labels_overlap else {}
        axes.set_xticks(np.arange(len(columns)) + 0.5, columns, **style)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
        axes.tick_params(length=0, labelcolor=TEXT_COLOUR)
        axes.spines[:].set_visible(False)
        axes.set(title=title, xlabel=xlabel, ylabel=ylabel, ylim=(len(rows), 0))


def _format_count(value: Any) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"
