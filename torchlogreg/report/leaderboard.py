"""The ranking of a sweep's jobs, and its output. Only validation metrics affect the ranking."""

import math
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from rich.text import Text

from torchlogreg.data.arrow import from_numpy, from_strings
from torchlogreg.data.writers import write_csv
from torchlogreg.metrics.evaluation import Metrics
from torchlogreg.predictor.storage import write_best_runs
from torchlogreg.report.formatting import METRIC_NAMES, format_metric, format_status, format_text
from torchlogreg.report.terminal import create_console, create_table, print_files, print_line

# Jobs that differ in one of these keys solve different tasks, and are ranked separately.
_DATA_KEYS = ("data", "data.path", "data.sheet")
_SEED_KEYS = ("trainer.seed", "cv.seed", "data.split_seed", "data.random_state")
_TIE_BREAKERS = ("accuracy", "roc_auc")
MAX_PRINTED = 30


@dataclass(frozen=True)
class JobResult:
    """The result of one job of a sweep. `choices` holds the value of each swept key."""

    number: int
    choices: dict[str, Any]
    run_directory: Path
    metrics: Metrics = field(default_factory=dict)
    # The error message, if there is no model. A diverged job also has `fit` metrics.
    failure: str | None = None
    # The training loss after each step.
    losses: Sequence[float] = ()
    # If not empty, this entry stands for these jobs, which differ only by seed, and has their
    # mean scores. Its other fields are the first job's.
    replicates: Sequence["JobResult"] = ()

    @classmethod
    def from_replicates(cls, jobs: Sequence["JobResult"]) -> "JobResult":
        if len(jobs) == 1:
            return jobs[0]
        seeds = {
            key: ",".join(dict.fromkeys(str(job.choices[key]) for job in jobs))
            for key in jobs[0].choices.keys() & _SEED_KEYS
        }
        return replace(jobs[0], choices=jobs[0].choices | seeds, replicates=jobs)

    @property
    def name(self) -> str:
        choices = (f"{key}={value}" for key, value in self.choices.items())
        return " ".join([f"#{self.number}", *choices])

    @property
    def status(self) -> str:
        return self.metrics["fit"]["status"] if self.metrics else "failed"

    @property
    def outcome(self) -> str:
        """The status as a run's summary displays it."""
        if self.replicates:
            return ", ".join(dict.fromkeys(job.outcome for job in self.replicates))
        return format_status(self.metrics["fit"]) if self.metrics else "failed"

    @property
    def validation_loss(self) -> float:
        """The log-loss, or the error rate without probabilities, or infinity without a score."""
        if (log_loss := self.get_score("validation", "log_loss")) is not None:
            return log_loss
        accuracy = self.get_score("validation", "accuracy")
        return math.inf if accuracy is None else 1 - accuracy

    def get_score(self, split: str, metric: str) -> float | None:
        if self.replicates:
            return fmean(scores) if (scores := self._list_scores(split, metric)) else None
        return None if self.failure else self.metrics.get(split, {}).get(metric)

    def compute_deviation(self, split: str, metric: str) -> float | None:
        """Return the sample standard deviation over `replicates`."""
        return stdev(scores) if len(scores := self._list_scores(split, metric)) > 1 else None

    def format_score(self, split: str, metric: str) -> str:
        score, deviation = self.get_score(split, metric), self.compute_deviation(split, metric)
        return format_metric(score, "") + ("" if deviation is None else f" ± {deviation:.4f}")

    def _list_scores(self, split: str, metric: str) -> list[float]:
        scores = (job.get_score(split, metric) for job in self.replicates)
        return [score for score in scores if score is not None]


@dataclass(frozen=True)
class Leaderboard:
    """Each of `groups` holds the jobs of one data set and target, best first."""

    groups: list[list[JobResult]]
    unranked: list[JobResult]
    metric: str

    @classmethod
    def from_jobs(cls, jobs: Sequence[JobResult]) -> "Leaderboard":
        jobs = sorted(jobs, key=lambda job: job.number)
        scored = [job for job in jobs if job.get_score("validation", "accuracy") is not None]
        probabilistic = all(job.get_score("validation", "log_loss") is not None for job in scored)
        metric = "log_loss" if probabilistic else "accuracy"

        def get_sort_key(job: JobResult) -> list[float]:
            # Rounded, so that jobs with the same optimum tie and the earlier job ranks first.
            loss = job.get_score("validation", "log_loss") if probabilistic else 0
            tie_breakers = (job.get_score("validation", name) or 0 for name in _TIE_BREAKERS)
            return [round(loss or 0, 8), *(-round(value, 8) for value in tie_breakers)]

        groups: dict[Hashable, list[JobResult]] = {}
        for job in scored:
            groups.setdefault(_get_task_key(job), []).append(job)
        numbers = {job.number for job in scored}
        others = [job for job in jobs if job.number not in numbers]
        return cls(
            [sorted(_merge_replicates(group), key=get_sort_key) for group in groups.values()],
            sorted(others, key=lambda job: job.failure is not None),
            metric,
        )

    @property
    def ranked_jobs(self) -> list[tuple[int | None, JobResult]]:
        ranked = [entry for group in self.groups for entry in enumerate(group, 1)]
        return [*ranked, *((None, job) for job in self.unranked)]

    @property
    def winners(self) -> list[JobResult]:
        return [group[0] for group in self.groups]

    @property
    def best(self) -> JobResult | None:
        return self.winners[0] if len(self.groups) == 1 else None

    @property
    def has_replicates(self) -> bool:
        return any(job.replicates for group in self.groups for job in group)

    @property
    def swept_keys(self) -> list[str]:
        return list(dict.fromkeys(key for _, job in self.ranked_jobs for key in job.choices))

    @property
    def short_keys(self) -> dict[str, str]:
        """Each swept key without its section, unless that makes two keys equal."""
        suffixes = {key: key.rpartition(".")[2] for key in self.swept_keys}
        is_unique = len(set(suffixes.values())) == len(suffixes)
        return suffixes if is_unique else {key: key for key in suffixes}

    @property
    def metrics(self) -> list[str]:
        """The metrics that determine the order, by priority."""
        return list(dict.fromkeys([self.metric, *_TIE_BREAKERS]))

    def select_columns(self, **metrics: Iterable[str]) -> list[tuple[str, str]]:
        """Return the (split, metric) pairs that some job has, given the `metrics` of each split."""
        jobs = [job for _, job in self.ranked_jobs]
        pairs = ((split, name) for split, names in metrics.items() for name in names)
        return [pair for pair in pairs if any(job.get_score(*pair) is not None for job in jobs)]

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.metric == "accuracy":
            notes.append("Some jobs give no probabilities, so the ranking is by accuracy.")
        if self.has_replicates:
            notes.append(
                "Jobs that differ only by seed are ranked together, as mean ± standard deviation. "
                "The job shown is the first of them, whatever its score."
            )
        if len(self.groups) > 1:
            notes.append(
                "The jobs differ in data or target, so each data set and target is ranked "
                "separately, and predict needs one job's directory."
            )
        if any(
            len({job.get_score("validation", key) for job in group}) > 1
            for group in self.groups
            for key in ("rows", "checksum")
        ):
            notes.append(
                "The jobs were scored on different validation rows, so their order partly "
                "reflects which rows each one got."
            )
        if any(job.failure is None for job in self.unranked):
            notes.append(
                "Jobs without validation rows are not ranked, as test rows must not choose a "
                "model. Set data.validation_size=0.2."
            )
        if self.best and (advice := self.best.metrics["fit"].get("advice")):
            notes.append(f"The best job: {self.best.outcome}. {advice}")
        return notes


def _merge_replicates(jobs: Sequence[JobResult]) -> list[JobResult]:
    replicates: dict[Hashable, list[JobResult]] = {}
    for job in jobs:
        settings = {key: value for key, value in job.choices.items() if key not in _SEED_KEYS}
        has_seed = len(settings) < len(job.choices)
        replicates.setdefault(repr(settings) if has_seed else job.number, []).append(job)
    return list(map(JobResult.from_replicates, replicates.values()))


def _get_task_key(job: JobResult) -> Hashable:
    target = job.metrics.get("target", {})
    labels = frozenset(map(str, target.get("labels", ())))
    return *(str(job.choices.get(key)) for key in _DATA_KEYS), *target.get("columns", ()), labels


def write_sweep(
    directory: Path, jobs: Sequence[JobResult], *, plots: bool, html: bool, command: str = ""
) -> JobResult | None:
    """Write leaderboard.csv, best.json, the plots and the page, and return the best job."""
    board = Leaderboard.from_jobs(jobs)
    directory.mkdir(parents=True, exist_ok=True)
    write_csv(directory / "leaderboard.csv", _build_table(directory, board))
    write_best_runs(directory, [job.run_directory for job in board.winners])
    if plots:
        from torchlogreg.report.plots.sweep import plot_sweep

        plot_sweep(directory / "plots", board)
    if html:
        from torchlogreg.report.page.sweep import write_sweep_page

        write_sweep_page(directory, board, command)
    return board.best


def print_leaderboard(directory: Path, jobs: Sequence[JobResult]) -> None:
    board, console, table = Leaderboard.from_jobs(jobs), create_console(), create_table()
    # Scores with a standard deviation are wider, so fewer fit.
    metrics = board.metrics[: 1 if board.has_replicates else 2]
    scores = board.select_columns(validation=metrics, test=["accuracy"])
    table.padding = 0, 1, 0, 0
    for heading in ("rank", "job"):
        table.add_column(heading, justify="right")
    for name in board.short_keys.values():
        table.add_column(format_text(name), overflow="fold")
    for split, metric in scores:
        table.add_column(f"{split}\n{METRIC_NAMES[metric]}", justify="right", no_wrap=True)
    table.add_column("fit", no_wrap=True)
    ranked, keys = board.ranked_jobs, board.swept_keys
    printed = ranked[:MAX_PRINTED] + [entry for entry in ranked[MAX_PRINTED:] if entry[0] == 1]
    for rank, job in printed:
        choices = (format_text(shorten_number(job.choices.get(key, "")), 60) for key in keys)
        values = (job.format_score(*column) for column in scores)
        style = "red" if job.failure else "bold" if rank == 1 else ""
        table.add_row(str(rank or ""), str(job.number), *choices, *values, job.outcome, style=style)
    console.print()
    console.print(table)
    if others := len(ranked) - len(printed):
        console.print(f"and {others:,} more in leaderboard.csv")
    console.print()
    for note in board.notes:
        print_line(console, "Note", format_text(note))
    for job in board.winners:
        score = job.format_score("validation", board.metric)
        text = f"{format_text(job.name)}, validation {METRIC_NAMES[board.metric]} {score}"
        print_line(console, "Best", Text(text, "green"))
        print_line(console, "", format_text(directory / _get_relative_path(directory, job)))
    print_files(console, directory)


def shorten_number(value: Any) -> str:
    """Round a sampled value, which has up to 17 digits, to 6. leaderboard.csv keeps them all."""
    text = str(value)
    return f"{float(text):.6g}" if re.fullmatch(r"-?\d+\.\d{10,}(e[-+]?\d+)?", text) else text


def _get_relative_path(directory: Path, job: JobResult) -> str:
    return Path(os.path.relpath(job.run_directory, directory)).as_posix()


def _build_table(directory: Path, board: Leaderboard) -> dict[str, Any]:
    """Return a row per job. Replicates share their rank, mean and standard deviation."""
    rows = [(rank, e, job) for rank, e in board.ranked_jobs for job in e.replicates or [e]]
    entries, jobs = [entry for _, entry, _ in rows], [job for _, _, job in rows]
    columns: dict[str, Any] = {
        "rank": from_strings([str(rank or "") for rank, _, _ in rows]),
        "job": from_numpy(np.array([job.number for job in jobs], np.int64)),
    }
    for key in board.swept_keys:
        columns[key] = from_strings([str(job.choices.get(key, "")) for job in jobs])
    columns["status"] = from_strings([job.status for job in jobs])
    metrics = dict.fromkeys(["validation", "test", "train"], METRIC_NAMES)
    for split, name in board.select_columns(**metrics, fit=["strength", "iterations", "seconds"]):
        values = np.array([job.get_score(split, name) for job in jobs], np.float64)
        columns[name if split == "fit" else f"{split}_{name}"] = values
    if board.has_replicates:
        columns["seed_count"] = from_numpy(np.array([len(e.replicates) or 1 for e in entries]))
        for split, name in board.select_columns(validation=METRIC_NAMES, test=METRIC_NAMES):
            for suffix, compute in (
                ("mean", JobResult.get_score),
                ("std", JobResult.compute_deviation),
            ):
                values = np.array([compute(entry, split, name) for entry in entries], np.float64)
                columns[f"{split}_{name}_{suffix}"] = values
    columns["folder"] = from_strings([_get_relative_path(directory, job) for job in jobs])
    return columns | {"failure": from_strings([job.failure or "" for job in jobs])}
