"""Confidence intervals of scores: closed forms for independent rows, else a cluster bootstrap."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from torchlogreg.metrics.logits import LogitStream
from torchlogreg.metrics.ranking import SortedScores, rank_sorted
from torchlogreg.metrics.sums import ChunkScorer

# The range of each score that can have an interval.
SCORE_RANGES = {
    "accuracy": (0, 1),
    "balanced_accuracy": (0, 1),
    "f1": (0, 1),
    "roc_auc": (0, 1),
    "average_precision": (0, 1),
    "log_loss": (0, np.inf),
    "brier": (0, 2),
    "calibration_slope": (-np.inf, np.inf),
    "calibration_intercept": (-np.inf, np.inf),
}
# The bootstrap takes time per row in every run, and underestimates the variance of few clusters.
MAX_BOOTSTRAP_ROWS, MIN_CLUSTER_COUNT = 20_000, 10
_RESAMPLE_COUNT = 200

Interval = tuple[float, float]


@dataclass(frozen=True)
class Sampling:
    """How the scored rows were sampled, and the confidence level of their intervals."""

    level: float = 0.95
    # Whether rows are dependent within groups. If `groups` is None, there are then no intervals.
    is_grouped: bool = False
    # A group index for each row of all partitions.
    groups: np.ndarray | None = None
    # None infers it from the weights.
    weight_type: str | None = None

    @property
    def critical_value(self) -> float:
        return NormalDist().inv_cdf((1 + self.level) / 2)

    def has_independent_rows(self, logits: LogitStream, is_weighted: bool) -> bool:
        """Return whether each unit of weight is an independent observation. Collective."""
        if self.is_grouped or not is_weighted:
            return not self.is_grouped
        from torchlogreg.features.weight_type import detect_weight_type

        weights = logits.partitions.map(lambda partition: partition.weight)
        return (self.weight_type or detect_weight_type(weights, None)) == "frequency"

    def find_clusters(self, logits: LogitStream) -> np.ndarray | None:
        """Return the cluster of each row, or None if the cluster bootstrap does not apply."""
        row_count = logits.partitions.row_count
        if row_count > MAX_BOOTSTRAP_ROWS or row_count * logits.column_count > 2**20:
            return None
        return self.groups if self.is_grouped else np.arange(row_count)


def compute_wilson_interval(count: Any, total: Any, critical_value: float) -> tuple[Any, Any]:
    squared = critical_value**2
    margin = critical_value * np.sqrt(np.maximum(count * (1 - count / total), 0) + squared / 4)
    low, high = ((count + squared / 2 + shift) / (total + squared) for shift in (-margin, margin))
    return np.clip(low, 0, count / total), np.clip(high, count / total, 1)


def compute_count_intervals(
    support: np.ndarray, true_positives: np.ndarray, critical_value: float
) -> dict[str, Interval]:
    """Return the intervals of balanced accuracy and, for two classes, of F1, from class counts."""
    totals, counts = support[support > 0], true_positives[support > 0]
    # The distances to each recall's Wilson limits add in quadrature.
    recalls, limits = counts / totals, compute_wilson_interval(counts, totals, critical_value)
    below, above = (np.linalg.norm(limit - recalls) / len(recalls) for limit in limits)
    intervals = {"balanced_accuracy": (recalls.mean() - below, recalls.mean() + above)}
    if len(support) == 2 and (total := support.sum() - true_positives[0]) > 0:
        # F1 is a monotonic function of the proportion TP / (TP + FP + FN).
        low, high = compute_wilson_interval(true_positives[1], total, critical_value)
        intervals["f1"] = 2 * low / (1 + low), 2 * high / (1 + high)
    return intervals


def bootstrap_std_errors(
    scorer: ChunkScorer, clusters: np.ndarray, event_logits: np.ndarray | None, probabilistic: bool
) -> dict[str, float]:
    """Return each score's standard deviation over resamples of whole `clusters`.

    `scorer` holds all rows. `event_logits` is None unless there are two classes.
    """
    count, target = int(clusters.max()) + 1, scorer.chunk.target
    weight = np.ones(len(target)) if scorer.chunk.weight is None else scorer.chunk.weight
    rows = {"accuracy": scorer.compute_correct()}
    if probabilistic:
        rows |= {"log_loss": scorer.compute_log_losses(), "brier": scorer.compute_squared_errors()}
    values = [scorer.backend.to_numpy(row)[0] for row in rows.values()]
    classes = []
    if event_logits is not None:
        order = event_logits.argsort()
        for indexes in order[target[order] == 0], order[target[order] == 1]:
            classes.append((event_logits[indexes], weight[indexes], clusters[indexes]))
    sums = np.array(
        [np.bincount(clusters, weight * x) for x in (1, *values)]
        + [np.bincount(clusters, weight * x) for x in (target, target * values[0]) if classes]
    )
    random, totals = np.random.default_rng(0), np.empty((_RESAMPLE_COUNT, len(sums)))
    areas = np.full((_RESAMPLE_COUNT, 2), np.nan)
    for resample in range(_RESAMPLE_COUNT):
        draws = np.bincount(random.integers(count, size=count), minlength=count).astype(np.float64)
        totals[resample], drawn = sums @ draws, []
        for scores, weights, indexes in classes:
            kept = np.flatnonzero(weights := weights * draws[indexes])
            drawn.append(SortedScores(scores[kept], weights[kept]))
        if drawn:
            areas[resample] = rank_sorted(drawn[0], drawn[1], with_curves=False)[:2]
    total, correct = totals.T[:2]
    results = dict(zip(rows, totals.T[1:] / total, strict=False))
    if classes:
        events, hits = totals.T[-2:]
        with np.errstate(divide="ignore", invalid="ignore"):
            results["balanced_accuracy"] = (hits / events + (correct - hits) / (total - events)) / 2
            results["f1"] = 2 * hits / (2 * hits + total - correct)
        results["roc_auc"], results["average_precision"] = areas.T
    defined = {name: result[np.isfinite(result)] for name, result in results.items()}
    factor = np.sqrt(count / (count - 1))
    return {name: factor * x.std(ddof=1) for name, x in defined.items() if len(x) > 1}


def build_normal_interval(name: str, value: float, margin: float) -> Interval:
    """Return `value` ± `margin` within the score's range. A margin of 0 gives no interval."""
    if not margin > 1e-12:
        return np.nan, np.nan
    minimum, maximum = SCORE_RANGES[name]
    return max(value - margin, minimum), min(value + margin, maximum)
