"""The plot of the loss against the training step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from torchlogreg.report.plots.canvas import COLOURS, MUTED_COLOUR, draw_figure

CURVES = {
    "loss": ("training loss", COLOURS[0], "-"),
    "objective": ("training loss + penalty", MUTED_COLOUR, "--"),
    "validation_loss": ("validation loss", COLOURS[1], "-"),
}


def plot_loss(path: Path, history: list[dict[str, Any]], unit: str) -> None:
    steps, marker = [record["epoch"] for record in history], choose_marker(len(history))
    curves = {key: np.array([record.get(key) for record in history], float) for key in CURVES}
    if np.allclose(curves["objective"], curves["loss"], rtol=1e-9, atol=0):
        del curves["objective"]
    with draw_loss_figure(path, "Loss during training", unit) as axes:
        for key, values in curves.items():
            label, colour, ls = CURVES[key]
            if np.isfinite(values).any():
                axes.plot(steps, values, ls, c=colour, label=label, lw=1.8, marker=marker, ms=3.5)


def choose_marker(step_count: int) -> str | None:
    return "o" if step_count <= 40 else None


@contextmanager
def draw_loss_figure(
    path: Path, title: str, unit: str, names: Iterable[str] = ()
) -> Iterator[Axes]:
    """Yield axes for loss curves, then add a legend, and a log scale if the range exceeds 10×."""
    with draw_figure(path, (4.2, 3.4), names) as axes:
        axes.set(title=title, xlabel=unit, ylabel="mean loss")
        axes.grid(axis="y")
        locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axes.xaxis.set_major_locator(locator)
        yield axes
        if not axes.lines:
            return
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.17), borderaxespad=0)
        losses = np.concatenate([line.get_ydata() for line in axes.lines if line.get_clip_on()])
        losses = losses[np.isfinite(losses)]
        if len(losses) and 0 < 10 * losses.min() < losses.max():
            axes.set_yscale("log")
            is_narrow = losses.max() < 1000 * losses.min()
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
            axes.yaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_major_formatter("{x:g}")
