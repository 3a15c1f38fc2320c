"""The optimism bootstrap: resamples as row weights, and the scores that it corrects."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchlogreg.metrics.calibration import EventLogits
from torchlogreg.metrics.ranking import SortedScores, rank_sorted
from torchlogreg.model.families.family import compute_log_sigmoid

CORRECTED_SCORES = ("roc_auc", "log_loss", "brier", "calibration_slope", "calibration_intercept")


@dataclass(frozen=True)
class Resampler:
    """Draws the row weights of resamples. A row that is not drawn has the weight 0."""

    weight: np.ndarray
    # Each row's sampling unit, as consecutive indexes from 0. None draws each unit of `weight`.
    units: np.ndarray | None
    # The stratum of each row.
    strata: np.ndarray | None = None

    def draw_weights(self, count: int, seed: int) -> Iterator[np.ndarray]:
        random, weight, units = np.random.default_rng(seed), self.weight, self.units
        if units is None:
            total, fractions = round(weight.sum()), weight / weight.sum()
            yield from (random.multinomial(total, fractions) * 1.0 for _ in range(count))
            return
        unit_strata = np.zeros(units.max() + 1, np.intp)
        if self.strata is not None:
            unit_strata[units] = np.unique(self.strata, return_inverse=True)[1]
        sizes, order = np.bincount(unit_strata), unit_strata.argsort(kind="stable")
        # Drawing all n units of a stratum gives (n - 1) / n of its variance, which is half of it
        # in a survey with two units per stratum. So n - 1 are drawn, and their weights rescaled.
        draw_counts = sizes if self.strata is None else np.maximum(sizes - 1, 1)
        weight = weight * (sizes / draw_counts)[unit_strata][units]
        starts, limits = ((sizes.cumsum() - sizes).repeat(draw_counts), sizes.repeat(draw_counts))
        for _ in range(count):
            drawn = order[starts + (random.random(len(limits)) * limits).astype(np.intp)]
            yield weight * np.bincount(drawn, minlength=len(order))[units]


def score_event_logits(
    logits: np.ndarray, target: np.ndarray, weights: list[np.ndarray]
) -> list[list[float]]:
    """Return `CORRECTED_SCORES` of two classes under each of `weights`, from one sort."""
    order = logits.argsort()
    classes = order[target[order] == 0], order[target[order] == 1]
    losses = -compute_log_sigmoid(np.where(target == 1, logits, -logits))
    row_scores, results = np.stack([losses, np.expm1(-losses) ** 2]), []
    for weight in weights:
        drawn = (rows[weight[rows] > 0] for rows in classes)
        negatives, positives = (SortedScores(logits[rows], weight[rows]) for rows in drawn)
        events = EventLogits.from_sorted(negatives, positives)
        roc_auc = rank_sorted(negatives, positives, with_curves=False).roc_auc
        calibration = events.fit_slope().value, events.fit_intercept().value
        results.append([roc_auc, *(row_scores @ weight / weight.sum()), *calibration])
    return results
