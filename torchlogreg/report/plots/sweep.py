"""The plots of a sweep: the jobs' validation metric and their training losses."""

from pathlib import Path
from typing import Any

import numpy as np

from torchlogreg.report.formatting import METRIC_NAMES, format_text
from torchlogreg.report.leaderboard import JobResult, Leaderboard, shorten_number
from torchlogreg.report.plots.canvas import COLOURS, TEXT_COLOUR, draw_figure
from torchlogreg.report.plots.loss import choose_marker, draw_loss_figure

MAX_JOBS = 25


def plot_sweep(directory: Path, board: Leaderboard) -> None:
    if board.groups:
        _plot_ranking(directory / "leaderboard.png", board)
    jobs = [job for _, job in board.ranked_jobs if len(job.losses)]
    units = {job.metrics["fit"]["unit"] for job in jobs}
    # Exact solvers converge in a few iterations, so their curves are not worth comparing.
    if "epoch" in units and not all(job.failure for job in jobs):
        unit = "epoch" if len(units) == 1 else "epoch, or an exact solver's iteration"
        _plot_losses(directory / "loss.png", board, jobs, unit)


def _format_label(board: Leaderboard, job: JobResult, width: int) -> str:
    values = (
        f"{board.short_keys[key]}={shorten_number(value)}" if "." in key else str(value)
        for key, value in job.choices.items()
        # A list of seeds would fill the label.
        if not job.replicates or value == job.replicates[0].choices[key]
    )
    return format_text(f"#{job.number} {', '.join(values)}", width)


def _plot_ranking(path: Path, board: Leaderboard) -> None:
    entries = [
        (_format_label(board, job, 34), score, rank == 1, job)
        for rank, job in board.ranked_jobs
        if (score := job.get_score("validation", board.metric)) is not None
    ]
    direction = "lower" if board.metric == "log_loss" else "higher"
    title = f"Validation {METRIC_NAMES[board.metric]} ({direction} is better)"
    if len(entries) > MAX_JOBS:
        title += f", first {MAX_JOBS} of {len(entries):,}"
    names, scores, is_best, jobs = zip(*entries[:MAX_JOBS], strict=True)
    with draw_figure(path, (4.2, 0.3 + 0.28 * len(names)), names) as axes:
        rows = range(len(names))
        axes.scatter(scores, rows, 45, [COLOURS[best] for best in is_best], zorder=3)
        axes.set_yticks(rows, names)
        for row in rows:
            if deviation := jobs[row].compute_deviation("validation", board.metric):
                axes.errorbar(scores[row], row, xerr=deviation, color=COLOURS[is_best[row]])
            text = jobs[row].format_score("validation", board.metric) + "  best" * is_best[row]
            axes.text(1.03, row, text, va="center", transform=axes.get_yaxis_transform())
        axes.locator_params("x", nbins=4)
        axes.tick_params("y", length=0, labelcolor=TEXT_COLOUR)
        axes.grid(axis="y")
        axes.spines["left"].set_visible(False)
        axes.set(title=title, ylim=(len(names) - 0.4, -0.6))


def _plot_losses(path: Path, board: Leaderboard, jobs: list[JobResult], unit: str) -> None:
    """Plot the training loss of the first of `jobs`. A cross marks the step of a divergence."""
    plotted = sorted(jobs[: len(COLOURS)], key=lambda job: job.number)
    names = [_format_label(board, job, 30) for job in plotted]
    title = "Training loss" + f", best {len(plotted)} of {len(jobs):,}" * (len(jobs) > len(plotted))
    with draw_loss_figure(path, title, unit, names) as axes:
        for job, name, colour in zip(plotted, names, COLOURS, strict=False):
            losses, steps = np.array(job.losses, float), np.arange(1, len(job.losses) + 1)
            # Lower curves are drawn on top, so that an oscillating curve does not hide them.
            style: Any = {"c": colour, "zorder": 2 + 1 / (1 + np.nan_to_num(abs(losses[-1])))}
            if job.status == "diverged":
                axes.plot(steps[:-1], losses[:-1], lw=1.5, **style)
                style |= {"transform": axes.get_xaxis_transform(), "clip_on": False}
                axes.plot(steps[-1], 1, "X", ms=8, label=f"{name} (diverged)", **style)
            else:
                marker = choose_marker(len(steps))
                axes.plot(steps, losses, label=name, lw=1.5, marker=marker, ms=3, **style)
