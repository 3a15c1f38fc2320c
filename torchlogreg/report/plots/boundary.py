"""The decision boundary and class probabilities of a model with two input columns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D

from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.array_head import get_threshold
from torchlogreg.report.content import ReportContent
from torchlogreg.report.formatting import format_text
from torchlogreg.report.plots.canvas import COLOURS, MUTED_COLOUR, TEXT_COLOUR, draw_figure
from torchlogreg.report.tables import get_weight_and_bias

GRID_SIDE = 200
GRID_CELLS = 2_000_000  # Limits the resolution if there are many classes or terms.
MARKERS = {"train": "o", "test": "^"}
BANDS = np.linspace(0, 1, 11)
CONSTANT_TINT = 0.85  # The probability that sets the tint of a model without probabilities.


def plot_boundary(path: Path, content: ReportContent, samples: dict[str, ArrayDataset]) -> None:
    """Plot `samples` over the predictions of a single-target model, in raw units."""
    prepared, head, probabilistic = content.prepared, content.fit.head, content.probabilistic
    encoder, labels = prepared.encoder, prepared.target.labels
    indexes = [encoder.terms.sources.index(name) for name in encoder.input_columns]
    groups = {MARKERS[name]: _get_points(rows, indexes) for name, rows in samples.items()}
    points = np.concatenate([points for points, _ in groups.values()])
    side = min(GRID_SIDE, max(20, int((GRID_CELLS / max(len(labels), head.in_features)) ** 0.5)))
    x, y = np.meshgrid(*(_make_axis_grid(values, side) for values in points.T))
    # Missing-value indicators and offsets are zero on the grid.
    grid = np.zeros((x.size, head.in_features))
    grid[:, indexes] = np.column_stack([x.ravel(), y.ravel()])
    if encoder.polynomial:
        encoder.polynomial.fill_products(grid)
    logits = head.family.compute_logits(Design(grid), *get_weight_and_bias(head))
    logits = logits.reshape(side, side, -1)
    confidence = head.family.compute_probabilities(logits).max(-1) if probabilistic else None
    if logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], -1)
    elif logits.shape[-1] != len(labels):  # Cumulative logits do not rank the classes.
        logits = head.compute_log_probabilities(torch.from_numpy(logits)).numpy()

    names = [format_text(name, 40) for name in encoder.input_columns]
    has_few_classes = len(labels) <= len(COLOURS)
    legend = [format_text(label, 20) for label in labels] if has_few_classes else []
    with draw_figure(path, (5.0, 4.2), names + legend) as axes:
        if has_few_classes:
            _draw_boundaries(axes, x, y, logits, get_threshold(head))
            _draw_regions(axes, x, y, logits, confidence)
        else:  # One image for all regions is faster than a contour per class.
            tint = CONSTANT_TINT if confidence is None else confidence[..., None]
            image = _lighten_colour(_get_colours(logits.argmax(-1)), tint)
            extent = x.min(), x.max(), y.min(), y.max()
            axes.imshow(image, extent=extent, origin="lower", aspect="auto")
        size = float(np.clip(9000 / len(points), 7, 30))
        for marker, (xy, classes) in groups.items():
            style: Any = {"ec": "white" if marker == "o" else TEXT_COLOUR, "lw": size / 50}
            colours = _get_colours(classes)
            axes.scatter(xy[:, 0], xy[:, 1], size, colours, marker=marker, zorder=3, **style)
        handles = [_make_legend_handle(name, "o", COLOURS[k]) for k, name in enumerate(legend)]
        if not has_few_classes:
            handles.append(_make_legend_handle(f"{len(labels):,} classes,\ncolours repeat", "o"))
        if prepared.test:
            handles.append(_make_legend_handle("test row", "^"))
        if has_few_classes:
            handles.append(Line2D([], [], c=TEXT_COLOUR, lw=1.4, label="boundary"))
        axes.legend(handles, [str(handle.get_label()) for handle in handles], loc=(1.02, 0.0))
        total = sum(len(getattr(prepared, name)) for name in samples)
        title = "Decision boundary" + (" and class probability" if probabilistic else "")
        if len(points) < total:
            title += f" ({len(points):,} of {total:,} rows)"
        axes.set(title=title, xlabel=names[0], ylabel=names[1])
        axes.set(xlim=(x.min(), x.max()), ylim=(y.min(), y.max()))


def _draw_regions(
    axes: Axes, x: np.ndarray, y: np.ndarray, logits: np.ndarray, confidence: np.ndarray | None
) -> None:
    """Fill each class's decision region, darker where `confidence`, its probability, is higher."""
    for k, margin in _iterate_margins(logits):
        colour = np.array(to_rgb(COLOURS[k % len(COLOURS)]))
        if confidence is None:
            axes.contourf(
                x, y, margin, [0, np.inf], colors=[_lighten_colour(colour, CONSTANT_TINT)]
            )
        else:
            # The probability of class k, clipped to its decision region.
            probability = confidence * np.exp(np.minimum(margin, 0))
            shades = _lighten_colour(colour, BANDS[1:, None])
            bands = axes.contourf(x, y, probability, BANDS, colors=shades)
            region = axes.contourf(x, y, margin, [0, np.inf], colors="none")
            bands.set_clip_path(region.get_paths()[0], axes.transData)
    if confidence is not None:
        levels = [level for level in (0.7, 0.9) if confidence.min() < level < confidence.max()]
        if levels:
            lines = axes.contour(x, y, confidence, levels, colors=MUTED_COLOUR, linewidths=0.5)
            axes.clabel(lines, fmt="%.1f", fontsize=8)


def _draw_boundaries(
    axes: Axes, x: np.ndarray, y: np.ndarray, logits: np.ndarray, threshold: float | None
) -> None:
    if threshold is not None:
        logits = logits - [0, float(torch.tensor(threshold).double().logit(1e-15))]
    for _, margin in _iterate_margins(logits):
        if margin.min() < 0 < margin.max():
            axes.contour(x, y, margin, [0], colors=TEXT_COLOUR, linewidths=1.4, zorder=2.5)


def _iterate_margins(logits: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each predicted class and its margin over the best other class.

    The margin is smooth and zero at the boundary, so its contour has no aliasing.
    """
    winners = logits.argmax(-1)
    best, second = np.moveaxis(np.partition(logits, -2)[..., :-3:-1], -1, 0)
    for k in np.unique(winners):
        yield k, logits[..., k] - np.where(winners == k, second, best)


def _lighten_colour(colour: np.ndarray, probability: np.ndarray | float) -> np.ndarray:
    return 1 - (0.03 + 0.27 * probability**3) * (1 - colour)


def _get_points(rows: ArrayDataset, indexes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns `indexes` of `rows`, and the class indexes."""
    selector = 1.0 * np.equal.outer(indexes, range(rows.width))
    return rows.inputs.compute_logits(selector, np.zeros(2)), rows.target.astype(np.intp)


def _make_axis_grid(values: np.ndarray, count: int) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    margin = 0.07 * (high - low) or 0.07 * abs(low) or 1.0
    return np.linspace(low - margin, high + margin, count)


def _get_colours(classes: np.ndarray) -> np.ndarray:
    return np.array([to_rgb(colour) for colour in COLOURS])[classes % len(COLOURS)]


def _make_legend_handle(label: str, marker: str, colour: str = MUTED_COLOUR) -> Line2D:
    return Line2D([], [], ls="", marker=marker, c=colour, label=label)
