"""Exact ROC and precision-recall curves, and their areas, from sorted scores."""

from typing import NamedTuple

import numpy as np

# The maximum number of thresholds in a curve, which is more than a plot can resolve.
CURVE_STEPS = 500


class Ranking(NamedTuple):
    """The areas are NaN without positives or negatives. The arrays are by decreasing threshold."""

    roc_auc: float = np.nan
    average_precision: float = np.nan
    recall: np.ndarray = np.empty(0)
    false_positive_rate: np.ndarray = np.empty(0)
    precision: np.ndarray = np.empty(0)
    # DeLong's, which takes each unit of weight as an independent row.
    roc_auc_std_error: float = np.nan


class SortedScores(NamedTuple):
    """The scores of either the positive or the negative rows, in ascending order."""

    scores: np.ndarray
    weight: np.ndarray | None

    def negate(self) -> "SortedScores":
        return SortedScores(-self.scores[::-1], None if self.weight is None else self.weight[::-1])

    def compute_suffix_weights(self) -> np.ndarray:
        if self.weight is None:
            return np.arange(len(self.scores), -1, -1)
        return compute_suffix_sums(self.weight)


def compute_suffix_sums(values: np.ndarray) -> np.ndarray:
    """Return `values[i:].sum()` for each `i` from 0 to `len(values)` inclusive."""
    return np.append(values[::-1].cumsum()[::-1], 0.0)


def sort_by_class(
    scores: np.ndarray, is_positive: np.ndarray, weight: np.ndarray | None
) -> tuple[SortedScores, SortedScores]:
    """Return the sorted scores of the negative rows and of the positive rows."""
    scores = np.ascontiguousarray(scores)

    def sort_rows(mask: np.ndarray) -> SortedScores:
        selected = scores.compress(mask)
        if weight is None:
            selected.sort()  # Several times faster than argsort.
            return SortedScores(selected, None)
        order = selected.argsort()
        return SortedScores(selected[order], weight.compress(mask)[order])

    return sort_rows(~is_positive), sort_rows(is_positive)


def rank_scores(scores: np.ndarray, is_positive: np.ndarray, weight: np.ndarray | None) -> Ranking:
    """Return the positive class's ranking, with ties as in scikit-learn. `weight` must be > 0."""
    return rank_sorted(*sort_by_class(scores, is_positive, weight))


def rank_both_classes(negative: SortedScores, positive: SortedScores) -> list[Ranking]:
    """Return the rankings of the negative and of the positive class, from one sort."""
    return [rank_sorted(positive.negate(), negative.negate()), rank_sorted(negative, positive)]


def rank_sorted(
    negatives: SortedScores, positives: SortedScores, with_curves: bool = True
) -> Ranking:
    if not len(positives.scores) or not len(negatives.scores):
        return Ranking()
    starts = np.append(True, positives.scores[1:] != positives.scores[:-1]).nonzero()[0]
    thresholds, suffix_weights = positives.scores[starts], negatives.compute_suffix_weights()
    true_positives = positives.compute_suffix_weights()[starts]
    false_positives = suffix_weights[negatives.scores.searchsorted(thresholds, "left")]
    above = suffix_weights[negatives.scores.searchsorted(thresholds, "right")]
    precision = true_positives / (true_positives + false_positives)
    return build_ranking(
        true_positives, false_positives, above, precision, suffix_weights[0], with_curves
    )


def build_ranking(
    true_positives: np.ndarray,
    false_positives: np.ndarray,
    negatives_above: np.ndarray,
    precision: np.ndarray,
    negative_weight: float,
    with_curves: bool = True,
) -> Ranking:
    """Return the curves and areas from weights at each distinct positive score, ascending.

    The first two count the rows at or above that score, and `negatives_above` excludes ties.
    """
    increments, count = -np.diff(true_positives, append=0), len(true_positives)
    recall_steps = increments / true_positives[0]
    # The fraction of the negatives that outrank each positive, with half of the ties.
    outranked = (false_positives + negatives_above) / (2 * negative_weight)
    roc_auc, average_precision = (
        1 - (recall_steps * outranked).sum(),
        (recall_steps * precision).sum(),
    )
    if not with_curves:
        return Ranking(roc_auc, average_precision)
    variance = np.nan
    if min(true_positives[0], negative_weight) > 1:
        # Each negative ties with a threshold, lies below one, or is above them all.
        recall = true_positives / true_positives[0]
        below = np.append(negative_weight, negatives_above[:-1]) - false_positives
        squares = below @ (recall - roc_auc) ** 2 + negatives_above[-1] * roc_auc**2
        squares += (false_positives - negatives_above) @ (recall - recall_steps / 2 - roc_auc) ** 2
        variance = max(squares, 0) / negative_weight / (negative_weight - 1)
        variance += recall_steps @ (1 - outranked - roc_auc) ** 2 / (true_positives[0] - 1)
    # Each threshold gives two vertices of a curve: just above the score, and at it.
    sample = np.linspace(count - 1, 0, min(count, CURVE_STEPS)).round().astype(np.intp)
    y = np.column_stack([true_positives[sample] - increments[sample], true_positives[sample]])
    x = np.column_stack([negatives_above[sample], false_positives[sample]])
    return Ranking(
        roc_auc,
        average_precision,
        recall=y.ravel() / true_positives[0],
        false_positive_rate=x.ravel() / negative_weight,
        precision=precision[sample].repeat(2),
        roc_auc_std_error=np.sqrt(variance),
    )
