"""Evaluation of a finished fit, and the files of its run directory other than the model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogreg.atomic import replace_atomically
from torchlogreg.data.writers import write_csv
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.metrics.conditional import evaluate_within_groups
from torchlogreg.metrics.evaluation import (
    Confusion,
    Evaluation,
    Metrics,
    compute_confusion,
    evaluate_logits,
    make_json_safe,
)
from torchlogreg.metrics.logits import LogitStream
from torchlogreg.model.array_head import get_threshold
from torchlogreg.model.heads import Head
from torchlogreg.report.content import SPLITS, ReportContent, describe_sampling
from torchlogreg.report.penalty_advice import advise_on_penalty
from torchlogreg.report.spread import TermSpread, compute_term_spread
from torchlogreg.report.tables import (
    INFERENCE_TABLES,
    InferenceTables,
    build_coefficient_table,
    get_weight_and_bias,
)
from torchlogreg.run_outputs import MANUSCRIPT_FILES
from torchlogreg.runtime.distributed import get_process_group

if TYPE_CHECKING:
    from torchlogreg.report.manuscript.document import Manuscript
    from torchlogreg.report.variables import Curve

MAX_POINTS = 2000
FIT_FIELDS = (
    *("status", "iterations", "unit", "objective", "optimality", "strength", "seconds"),
    *("solver", "advice", "intercept_correction"),
)
_TRIAL_NOTE = "Scores of a trial fit without these rows; the final model was trained on them too."
_PLOTS = ("loss", "confusion", "boundary", "roc", "precision_recall", "calibration")
_TABLES = ("coefficients", "calibration_curve", "net_benefit", *INFERENCE_TABLES)


@dataclass
class ReportData:
    """The quantities that a report computes from the rows. Empty for a diverged fit."""

    # By split name. The plots show the last split.
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    confusion: Confusion | None = None
    # Training and test rows for the boundary plot of a model with two numeric columns.
    points: dict[str, ArrayDataset] = field(default_factory=dict)
    spread: TermSpread | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    manuscript: Manuscript | None = None

    @property
    def primary(self) -> Evaluation:
        """The evaluation of the last split, which the plots and curves show."""
        return next(reversed(self.evaluations.values()), Evaluation({}))

    @classmethod
    def collect(cls, content: ReportContent, plots: bool, html: bool) -> ReportData:
        """Collective."""
        prepared, head = content.prepared, content.fit.head
        data, target, encoder = cls(), prepared.target, prepared.encoder
        splits = {name: rows for name in SPLITS if (rows := getattr(prepared, name)) is not None}
        for name, rows in splits.items():
            logits = stream_logits(head, rows)
            if head.family.is_conditional:
                data.evaluations[name] = last = evaluate_within_groups(rows, logits)
                continue
            sampling = describe_sampling(prepared, name, content.level)
            last = evaluate_logits(head, logits, content.probabilistic, target.labels, sampling)
            data.evaluations[name] = last
        is_tunable = content.has_default_penalty and content.fit.status == "converged"
        if is_tunable and (advice := advise_on_penalty(data.evaluations)):
            last.metrics["notes"].append(advice)
        if plots and last.class_counts is not None:
            data.confusion = compute_confusion(head, logits, last.class_counts, target.multilabel)
        if plots and encoder.has_only_numeric_inputs and len(encoder.input_columns) == 2:
            plotted = () if target.multilabel or head.family.is_conditional else ("train", "test")
            data.points = {name: _sample_points(splits[name]) for name in plotted if name in splits}
        if html:
            data.spread = compute_term_spread(prepared.train, encoder)
        return data


def evaluate_dataset(
    head: Head, rows: Dataset, probabilistic: bool, labels: Sequence[Any]
) -> Evaluation:
    """Return the metrics and curves of `head` on `rows`. Collective."""
    if head.family.is_conditional:
        return evaluate_within_groups(rows, stream_logits(head, rows))
    return evaluate_logits(head, stream_logits(head, rows), probabilistic, labels)


def stream_logits(head: Head, rows: Dataset) -> LogitStream:
    weight, bias = get_weight_and_bias(head)

    def compute_partition_logits(part: ArrayDataset) -> np.ndarray:
        logits = head.family.compute_logits(part.inputs, weight, bias)
        if part.offset is not None:
            logits += part.offset.reshape(len(logits), -1)
        return logits

    return LogitStream.from_dataset(rows, head.out_features, compute_partition_logits)


def _sample_points(data: Dataset) -> ArrayDataset:
    # Always shuffled, so that the last class of a sorted file does not cover the other points.
    rows = np.random.default_rng(0).choice(len(data), min(len(data), MAX_POINTS), replace=False)
    return data.gather_rows(np.sort(rows)).take(rows.argsort().argsort())


def write_report(
    directory: Path | None,
    content: ReportContent,
    *,
    plots: bool,
    html: bool = True,
    command: str = "",
    warnings: Sequence[str] = (),
    validation: Metrics | None = None,
) -> Metrics:
    """Return the contents of metrics.json, and write the report files if `directory` is given.

    `command` and `warnings` go on the page. `validation` holds the metrics of a trial fit, for a
    run without validation rows. Collective; only rank 0 writes.
    """
    data, metrics = ReportData(), {}
    if content.fit.status != "diverged":
        data = ReportData.collect(content, plots, html)
        for name in SPLITS:
            if name in data.evaluations:
                metrics[name] = data.evaluations[name].metrics
            elif name == "validation" and validation:
                metrics[name] = validation | {"notes": [*validation["notes"], _TRIAL_NOTE]}
    metrics |= content.resampling | make_json_safe(_describe_run(content))
    if directory is None:
        return metrics
    content = replace(content, metrics=metrics)
    if content.prepared.encoder.formula and data.evaluations:
        from torchlogreg.report.variables import find_curves

        data.curves = find_curves(content.prepared)
    if content.inference and content.inference.has_tests:
        from torchlogreg.report.manuscript.assembly import build_manuscript

        data.manuscript = build_manuscript(content, data.curves)

    def write_files() -> Metrics:
        _write_tables(directory, content)
        for name, columns in data.primary.curves.items():
            write_csv(directory / f"{name}.csv", columns)
        if data.manuscript:
            data.manuscript.write_files(directory)
        if plots:
            from torchlogreg.report.plots.run import write_plots

            write_plots(directory / "plots", content, data, html)
        if html:
            from torchlogreg.report.page.run import write_run_page

            write_run_page(directory, content, data, command, warnings)
        return metrics

    # Ranks that each hold a full copy of the rows also share one directory.
    group = content.prepared.train.partitions.process_group
    return (group if group.size > 1 else get_process_group()).run_on_rank_zero(write_files)


def _write_tables(directory: Path, content: ReportContent) -> None:
    prepared, fit, inference = content.prepared, content.fit, content.inference
    names = prepared.encoder.terms.names, prepared.target.labels
    directory.mkdir(parents=True, exist_ok=True)
    # A resumed run must not keep files that describe its earlier model.
    tables, plots = (f"{name}.csv" for name in _TABLES), (f"plots/{name}.png" for name in _PLOTS)
    for name in "report.html", *MANUSCRIPT_FILES, *tables, *plots:
        (directory / name).unlink(missing_ok=True)
    _write_history(directory / "history.csv", fit.history)
    if fit.status != "diverged":
        arguments = fit.head, *names, prepared.scaling, content.probabilistic, inference
        write_csv(directory / "coefficients.csv", build_coefficient_table(*arguments))
    if inference:
        InferenceTables(inference, fit.head.family, *names).write_tables(directory)
    if content.selection:
        write_csv(directory / "path.csv", content.selection.table)
    with replace_atomically(directory / "metrics.json") as temporary_path:
        text = json.dumps(content.metrics, indent=2, ensure_ascii=False, allow_nan=False)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def _describe_run(content: ReportContent) -> Metrics:
    """Return the sections of metrics.json other than the splits' metrics."""
    target = content.prepared.target
    event = target.labels[1] if len(target.labels) == 2 and not target.multilabel else None
    sections: Metrics = {
        "fit": {name: getattr(content.fit, name) for name in FIT_FIELDS},
        "target": {"columns": target.columns, "labels": target.labels, "event": event},
        "threshold": get_threshold(content.fit.head),
    }
    if content.fit.loss_parameters:
        sections["loss_parameters"] = content.fit.loss_parameters
    if content.selection:
        sections["selection"] = content.selection.to_dict()
    if content.previous:
        sections["previous"] = content.previous
    if content.diagnosis:
        keys = "separated", "collinear", "warnings"
        sections["diagnosis"] = {key: getattr(content.diagnosis, key) for key in keys}
    if content.inference:
        sections["inference"] = content.inference.statistics
    return sections


def _write_history(path: Path, history: list[dict[str, Any]]) -> None:
    keys = dict.fromkeys(["epoch", "loss", "accuracy", *(key for row in history for key in row)])
    columns = {key: np.array([row.get(key) for row in history], np.float64) for key in keys}
    write_csv(path, columns | {"epoch": columns["epoch"].astype(np.int64)})
