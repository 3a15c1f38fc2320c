"""All metrics of one model, beside those of a baseline that predicts the class frequencies.

The definitions are scikit-learn's, and tests compare with it. Its functions are not called because
importing them and running them on a million rows takes longer than reading and fitting those rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchlogreg.metrics.calibration import Columns, Estimate, EventLogits
from torchlogreg.metrics.intervals import (
    MIN_CLUSTER_COUNT,
    SCORE_RANGES,
    Interval,
    Sampling,
    bootstrap_std_errors,
    build_normal_interval,
    compute_count_intervals,
    compute_wilson_interval,
)
from torchlogreg.metrics.logits import LogitChunk, LogitStream, Sums
from torchlogreg.metrics.ranking import Ranking, SortedScores
from torchlogreg.metrics.sketch import RankingAccumulator, ScoreColumns
from torchlogreg.metrics.sums import (
    CalibrationCurve,
    ChunkScorer,
    average_defined,
    compute_balanced_accuracy,
    divide_or_nan,
)

if TYPE_CHECKING:
    from torchlogreg.model.array_head import ArrayHead
    from torchlogreg.model.heads import Head

_MAX_CONFUSION_CLASSES = 15
_TOP_CLASS_COUNT = 5
_PROBABILITY_METRICS = ("log_loss", "brier", "calibration_error")

Metrics = dict[str, Any]


class ClassCounts(NamedTuple):
    """The margins and diagonal of a weighted confusion matrix, which take linear memory."""

    support: np.ndarray
    predicted: np.ndarray
    true_positives: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return divide_or_nan(2 * self.true_positives, self.support + self.predicted)

    def select_entries(self, index: Any) -> ClassCounts:
        return ClassCounts._make(counts[index] for counts in self)


@dataclass(frozen=True)
class Evaluation:
    """The JSON-safe metrics, None where undefined, and the intermediate results that plots use."""

    metrics: Metrics
    # Per class or label. None if every row has weight 0.
    class_counts: ClassCounts | None = None
    rankings: list[Ranking] = field(default_factory=list)
    # One per label of multilabel data, else one in total; empty without probabilities.
    calibrations: list[CalibrationCurve] = field(default_factory=list)
    # For the probabilities of two classes.
    events: EventLogits | None = None
    # The multiple of a standard error that gives an interval; NaN if the rows have no intervals.
    critical_value: float = np.nan

    @cached_property
    def curves(self) -> dict[str, Columns]:
        """The smooth `calibration_curve` and the `net_benefit`, where they are defined."""
        if self.events is None:
            return {}
        curve = self.events.fit_curve(self.critical_value)
        net_benefit = {"net_benefit": self.events.compute_net_benefit()}
        return {"calibration_curve": curve} | net_benefit if curve else net_benefit


def evaluate_logits(
    head: Head | ArrayHead,
    logits: LogitStream,
    probabilistic: bool,
    labels: Sequence[Any] | None,
    sampling: Sampling | None = None,
) -> Evaluation:
    """Return the metrics of all ranks' rows, with `labels` as class names. Collective.

    With `sampling`, each score in `SCORE_RANGES` also gets `_low` and `_high`.
    """
    multilabel = getattr(head, "multilabel", False)
    is_binary = logits.column_count == 1 and not multilabel
    accumulator = RankingAccumulator(logits, 1 if is_binary else head.class_count, is_binary)
    has_top_classes = head.class_count > _TOP_CLASS_COUNT and not multilabel

    def compute_sums(chunk: LogitChunk) -> Sums:
        scorer = ChunkScorer(head, chunk)
        accumulator.add_chunk(scorer.get_score_columns(probabilistic))
        counts = scorer.count_support(), scorer.count_predicted(), scorer.count_true_positives()
        sums = (
            *(array[0] for array in counts),
            scorer.sum_correct().item(),
            int(chunk.weight is not None),
        )
        top_weight = scorer.sum_correct_in_top(_TOP_CLASS_COUNT).item() if has_top_classes else 0
        if not probabilistic:
            return *sums, top_weight
        losses = scorer.compute_log_losses(), scorer.compute_squared_errors()
        return *sums, *map(scorer.sum_moments, losses), scorer.sum_calibration(), top_weight

    metrics: Metrics = {"rows": logits.partitions.row_count}
    if not (sums := logits.sum_chunks(compute_sums)):
        empty = {"baseline": {}, "per_class": [], "notes": ["No rows to score."]}
        return Evaluation(metrics | empty)
    scorers = (ChunkScorer(head, chunk) for chunk in logits.iterate_weighted())
    rankings = accumulator.compute_rankings(s.get_score_columns(probabilistic) for s in scorers)

    # `counts` is target columns × classes. A label is reported by its class 1.
    counts, total_weight = ClassCounts(*sums[:3]), sums[0][0].sum()
    class_counts = counts.select_entries(np.s_[:, 1] if multilabel else 0)
    # The entries that macro averages cover: for two classes, only the positive one.
    averaged = np.s_[:, 1] if multilabel or is_binary else 0
    areas = np.array([ranking[:2] for ranking in rankings[is_binary:]])
    metrics |= _score_decisions(counts, sums[3], averaged, multilabel)
    metrics |= zip(Ranking._fields[:2], average_defined(areas.T), strict=True)
    baseline = _score_baseline(logits, counts.support, averaged, multilabel)
    if has_top_classes:
        metrics["top5_accuracy"] = sums[-1] / total_weight
        top_support = np.sort(counts.support[0])[-_TOP_CLASS_COUNT:]
        baseline["top5_accuracy"] = top_support.sum() / total_weight
    calibrations, notes, events, estimates = [], [], None, {}
    if probabilistic:
        calibrations = list(map(CalibrationCurve.from_sums, sums[7]))
        estimates["log_loss"] = _estimate_mean(sums[5], total_weight)
        estimates["brier"] = _estimate_mean(sums[6], total_weight)
        metrics |= {name: estimate.value for name, estimate in estimates.items()}
        metrics["calibration_error"] = np.mean([curve.error for curve in calibrations])
        if head.class_count == 2 and not multilabel:
            events = EventLogits.from_sorted(*accumulator.sorted_classes or _sort_margins(logits))
    else:
        metrics |= dict.fromkeys(_PROBABILITY_METRICS)
        baseline |= dict.fromkeys(_PROBABILITY_METRICS)
        notes.append(
            "This loss gives no probabilities, so there is no log-loss, Brier score or "
            "calibration error."
        )
    estimates |= _fit_calibration(events)
    metrics |= {name: estimate.value for name, estimate in estimates.items()}
    critical_value = np.nan
    if sampling:
        intervals: dict[str, Interval] = {}
        if sampling.has_independent_rows(logits, bool(sums[4])):
            critical_value = sampling.critical_value
            intervals = _compute_exact_intervals(counts, sums[3], rankings, critical_value)
            errors = {name: estimate.std_error for name, estimate in estimates.items()}
            if len(rankings) == 2 and not multilabel:
                errors["roc_auc"] = rankings[1].roc_auc_std_error
        else:
            errors, clustered = _estimate_clustered_errors(head, logits, probabilistic, sampling)
            events = clustered or events
            critical_value = sampling.critical_value if errors else np.nan
        if logits.column_count == 2 and not multilabel:
            # A softmax's F1 and average precision are means over both classes.
            for name in "f1", "average_precision":
                intervals.pop(name, None)
                errors.pop(name, None)
        for name in SCORE_RANGES:
            if name in errors:
                margin = critical_value * errors[name]
                intervals[name] = build_normal_interval(name, metrics[name], margin)
            metrics[f"{name}_low"], metrics[f"{name}_high"] = intervals.get(name, (None, None))
    if undefined_count := sum(np.isnan(ranking.roc_auc) for ranking in rankings):
        notes.append(_describe_undefined_areas(undefined_count, len(rankings)))
    per_class = _score_classes(class_counts, rankings, labels)
    metrics |= {"baseline": baseline, "per_class": per_class, "notes": notes}
    return Evaluation(
        make_json_safe(metrics), class_counts, rankings, calibrations, events, critical_value
    )


def _estimate_mean(moments: np.ndarray, total_weight: float) -> Estimate:
    mean, mean_square = map(float, moments / total_weight)
    variance = max(mean_square - mean * mean, 0) / (total_weight - 1) if total_weight > 1 else 0
    return Estimate(mean, math.sqrt(variance))


def _fit_calibration(events: EventLogits | None) -> dict[str, Estimate]:
    return {
        "calibration_slope": events.fit_slope() if events else Estimate(),
        "calibration_intercept": events.fit_intercept() if events else Estimate(),
    }


def get_event_logits(chunk: LogitChunk) -> np.ndarray:
    """Return the log-odds of class 1 of two, from a sigmoid's logit or a softmax's two."""
    logits = np.asarray(chunk.logits, np.float64)
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def _sort_margins(logits: LogitStream) -> tuple[SortedScores, ...]:
    """Return the sorted log-odds of each class's rows, for a softmax of two classes. Collective."""

    def get_columns(chunk: LogitChunk) -> ScoreColumns:
        return ScoreColumns(get_event_logits(chunk)[None], chunk.target[None] == 1, chunk.weight)

    accumulator = RankingAccumulator(logits, 1, both_classes=True)
    for chunk in logits.iterate_weighted():
        accumulator.add_chunk(get_columns(chunk))
    accumulator.compute_rankings(map(get_columns, logits.iterate_weighted()))
    return accumulator.sorted_classes


def _compute_exact_intervals(
    counts: ClassCounts, correct_weight: float, rankings: list[Ranking], critical_value: float
) -> dict[str, Interval]:
    """Return the intervals of the scores that are proportions of independent rows."""
    support, true_positives = counts.support[0], counts.true_positives[0]
    intervals = {"accuracy": compute_wilson_interval(correct_weight, support.sum(), critical_value)}
    if len(counts.support) == 1:
        intervals |= compute_count_intervals(support, true_positives, critical_value)
        if len(rankings) == 2 and support.all():
            # A mean over the events' rows.
            precision_sum = rankings[1].average_precision * support[1]
            limits = compute_wilson_interval(precision_sum, support[1], critical_value)
            intervals["average_precision"] = limits
    return intervals


def _estimate_clustered_errors(
    head: Head | ArrayHead, logits: LogitStream, probabilistic: bool, sampling: Sampling
) -> tuple[dict[str, float], EventLogits | None]:
    """Return the scores' standard errors, and the rows with their clusters. Collective."""
    if (clusters := sampling.find_clusters(logits)) is None:
        return {}, None
    rows = logits.gather_rows()
    clusters = clusters if rows.weight is None else clusters[rows.weight > 0]
    rows, clusters = rows.apply_weights(None), np.unique(clusters, return_inverse=True)[1]
    if clusters.max() + 1 < MIN_CLUSTER_COUNT:
        return {}, None
    is_binary = head.class_count == 2 and rows.target.ndim == 1
    margins = get_event_logits(rows) if is_binary else None
    errors = bootstrap_std_errors(ChunkScorer(head, rows), clusters, margins, probabilistic)
    if margins is None or not probabilistic:
        return errors, None
    weight = np.ones(len(margins)) if rows.weight is None else rows.weight
    events = EventLogits(margins, rows.target == 1, weight, clusters)
    return errors | {name: x.std_error for name, x in _fit_calibration(events).items()}, events


def _score_decisions(
    counts: ClassCounts, correct_weight: float, averaged: Any, multilabel: bool
) -> Metrics:
    selected = counts.select_entries(averaged)
    metrics = {"accuracy": correct_weight / counts.support[0].sum()}
    if multilabel:
        metrics["label_accuracy"] = counts.true_positives.sum() / counts.support.sum()
    metrics["balanced_accuracy"] = compute_balanced_accuracy(counts.true_positives, counts.support)
    metrics["f1"] = average_defined(selected.f1)
    if multilabel:
        metrics["f1_micro"] = ClassCounts._make(map(np.sum, selected)).f1
    return metrics


def _score_baseline(
    logits: LogitStream, support: np.ndarray, averaged: Any, multilabel: bool
) -> Metrics:
    """Score a model that predicts the class frequencies, and decides for the majority class."""
    totals, majority = support.sum(1, keepdims=True), support.argmax(1)
    is_majority = np.arange(support.shape[1]) == majority[:, None]
    counts = ClassCounts(support, is_majority * totals, is_majority * support)

    def sum_correct(partition: Any) -> Sums:
        is_correct = (partition.target == majority).all(1)
        return (is_correct.sum() if partition.weight is None else partition.weight @ is_correct,)

    correct_weight = logits.partitions.sum(sum_correct)[0] if multilabel else support.max()
    frequencies = support / totals
    rates = frequencies[averaged]
    rankable_rates = rates[(rates > 0) & (rates < 1 - 1e-12)]
    entropy = -frequencies * np.log(np.where(frequencies > 0, frequencies, 1))
    return _score_decisions(counts, correct_weight, averaged, multilabel) | {
        "roc_auc": 0.5 if len(rankable_rates) else None,
        "average_precision": average_defined(rankable_rates),
        "log_loss": entropy.sum() / len(support),
        "brier": (rates * (1 - rates)).sum() / len(support),
        "calibration_error": 0.0,
    }


def _score_classes(
    counts: ClassCounts, rankings: list[Ranking], labels: Sequence[Any] | None
) -> list[Metrics]:
    columns = {
        "class": range(len(rankings)) if labels is None else labels,
        "support": counts.support,
        "precision": divide_or_nan(counts.true_positives, counts.predicted),
        "recall": divide_or_nan(counts.true_positives, counts.support),
        "f1": counts.f1,
        "roc_auc": [ranking.roc_auc for ranking in rankings],
        "average_precision": [ranking.average_precision for ranking in rankings],
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _describe_undefined_areas(undefined_count: int, class_count: int) -> str:
    if undefined_count == class_count:
        return "ROC AUC and average precision are undefined: these rows all have the same outcome."
    return (
        f"ROC AUC and average precision leave out {undefined_count} of the {class_count} classes, "
        "which none or all of these rows have."
    )


class Confusion(NamedTuple):
    """The confusion matrix of the classes or labels with the most errors.

    `counts` has a row per true class in `class_indexes`, and a last column for all other classes
    if there are any. For multilabel data it has a 2 × 2 matrix per label.
    """

    class_indexes: np.ndarray
    counts: np.ndarray
    is_weighted: bool


def compute_confusion(
    head: Head, logits: LogitStream, counts: ClassCounts, multilabel: bool
) -> Confusion:
    """Return a truncated confusion matrix, since the full one is quadratic in size. Collective."""
    false_positives = counts.predicted - counts.true_positives
    errors = counts.support - counts.true_positives + multilabel * false_positives
    selected = np.sort(np.argsort(-errors, kind="stable")[:_MAX_CONFUSION_CLASSES])
    matrix_indexes = np.full(len(errors), len(selected))
    matrix_indexes[selected] = np.arange(len(selected))
    size = 2 if multilabel else matrix_indexes.max() + 1

    def count_cells(chunk: LogitChunk) -> Sums:
        target, decisions = chunk.target, ChunkScorer(head, chunk).decisions[0].numpy()
        if multilabel:
            cells = target[:, selected] * size + decisions[:, selected]
        else:
            cells = matrix_indexes[target[:, None]] * size + matrix_indexes[decisions]
        matrices = [np.bincount(column, chunk.weight, size**2) for column in cells.T]
        return np.reshape(matrices, (-1, size, size)), int(chunk.weight is not None)

    matrices, is_weighted = logits.sum_chunks(count_cells)
    matrices = matrices if multilabel else matrices[0, : len(selected)]
    return Confusion(selected, matrices, bool(is_weighted))


def make_json_safe(value: Any) -> Any:
    """Convert `value` recursively to built-in types, with None for NaN and infinity."""
    if isinstance(value, dict):
        return {key: make_json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [make_json_safe(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return make_json_safe(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
