"""The calibration slope, intercept and smooth curve, and the net benefit, of one event's logits.

Each takes weighted rows. A long class is compressed first, so the cost does not grow with the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchlogreg.metrics.ranking import SortedScores, compute_suffix_sums
from torchlogreg.model.families.family import compute_sigmoid

# A longer class is replaced by this many weighted means, which moves the slope by about 1e-7.
MAX_CLASS_ROWS = 8192
_MAX_ITERATIONS, _MAX_HALVINGS = 40, 60
# Newton's error after a step of this size is of the order of its square.
_STEP_TOLERANCE = 1e-5
_CURVE_POINT_COUNT = 101
# The quantiles of the spline's knots, after the least weight of the rarer class that they need.
_KNOT_QUANTILES = ((100, (0.05, 0.35, 0.65, 0.95)), (10, (0.1, 0.5, 0.9)), (0, ()))

Columns = dict[str, np.ndarray]


class Estimate(NamedTuple):
    value: float = np.nan
    std_error: float = np.nan


@dataclass(frozen=True)
class EventLogits:
    """Rows with weights above 0, which count as repeated rows unless there are `clusters`."""

    logits: np.ndarray
    is_event: np.ndarray
    weight: np.ndarray
    # Consecutive indexes from 0.
    clusters: np.ndarray | None = None

    @classmethod
    def from_sorted(cls, negatives: SortedScores, positives: SortedScores) -> EventLogits:
        first, second = _compress_scores(negatives), _compress_scores(positives)
        logits, weight = np.concatenate([first, second], 1)
        return cls(logits, np.arange(len(logits)) >= first.shape[1], weight)

    @classmethod
    def concatenate(cls, parts: Sequence[EventLogits]) -> EventLogits:
        fields = zip(*((part.logits, part.is_event, part.weight) for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))

    def fit_slope(self) -> Estimate:
        """Return the slope of a logistic regression on the logits. NaN if it is not finite."""
        if not self._has_overlap:
            return Estimate()
        center, scale, values = self._standardize_logits()
        basis = np.array([np.ones(len(values)), values])
        # Moderate logits are usually close to calibrated. At extreme ones the Hessian vanishes.
        start = np.array([center, scale]) * (abs(center) + scale < 5)
        coefficients, covariance = self._fit_regression(basis, start=start)
        return Estimate(coefficients[1] / scale, np.sqrt(covariance[1, 1]) / scale)

    def fit_intercept(self) -> Estimate:
        """Return the addend to the logits that makes the mean probability the observed rate."""
        if not self._has_both_classes:
            return Estimate()
        (value,), covariance = self._fit_regression(np.ones((1, len(self.logits))), self.logits)
        return Estimate(value, np.sqrt(covariance[0, 0]))

    def fit_curve(self, critical_value: float) -> Columns | None:
        """Return the observed rate as a restricted cubic spline of the logit, with its band."""
        if not self._has_overlap:
            return None
        center, scale, values = self._standardize_logits()

        def compute_quantiles(fractions: Sequence[float]) -> np.ndarray:
            return np.quantile(values, fractions, weights=self.weight, method="inverted_cdf")

        ends = compute_quantiles([0.01, 0.99])
        grid = np.linspace(ends[0], ends[1], _CURVE_POINT_COUNT)
        weight = self.weight if self.clusters is None else None
        rare_weight = np.bincount(self.is_event, weight).min()
        for min_weight, fractions in _KNOT_QUANTILES:
            if rare_weight < min_weight:
                continue
            knots = np.unique(compute_quantiles(fractions)) if fractions else np.empty(0)
            coefficients, covariance = self._fit_regression(_build_spline_basis(values, knots))
            if np.isfinite(coefficients).all():
                basis = _build_spline_basis(grid, knots)
                fitted = coefficients @ basis
                margin = critical_value * np.sqrt((covariance @ basis * basis).sum(0).clip(0))
                logits = center + scale * grid, fitted, fitted - margin, fitted + margin
                names = "predicted", "observed", "ci_low", "ci_high"
                return dict(zip(names, map(compute_sigmoid, logits), strict=True))
        return None

    def compute_net_benefit(self) -> Columns:
        """Return the net benefit per row of treating the rows at or above each threshold."""
        thresholds = np.arange(1, 100) / 100
        odds = thresholds / (1 - thresholds)
        bins = np.log(odds).searchsorted(self.logits, "right")
        fractions = self.weight / self.weight.sum()
        false_positives, true_positives = (
            compute_suffix_sums(np.bincount(bins, fractions * mask, len(odds) + 1))[:-1]
            for mask in (~self.is_event, self.is_event)
        )
        return {
            "threshold": thresholds,
            "model": true_positives[1:] - odds * false_positives[1:],
            "treat_all": true_positives[0] - odds * false_positives[0],
        }

    @cached_property
    def _has_both_classes(self) -> bool:
        return bool(0 < self.is_event.sum() < len(self.logits) and np.isfinite(self.logits).all())

    @property
    def _has_overlap(self) -> bool:
        """Whether no threshold separates the classes, so that the slope is finite."""
        if not self._has_both_classes:
            return False
        events, others = self.logits[self.is_event], self.logits[~self.is_event]
        return bool(events.min() < others.max() and others.min() < events.max())

    def _standardize_logits(self) -> tuple[float, float, np.ndarray]:
        center = self.logits.sum() / len(self.logits)
        deviations = self.logits - center
        scale = np.sqrt(deviations @ deviations / len(deviations))
        return center, scale, deviations / scale

    def _fit_regression(
        self, basis: np.ndarray, offset: np.ndarray | float = 0.0, start: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients of `basis` (terms × rows) and their covariance, or NaN.

        The trainer's solvers need torch, which scoring a saved model must not import.
        """
        signs, weight = 2.0 * self.is_event - 1, self.weight
        signed_basis, signed_offset = basis * signs, offset * signs

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the loss, and each row's probability of the class that it does not have."""
            margins = point @ signed_basis + signed_offset
            tails = np.exp(-np.abs(margins))
            loss = weight @ (np.log1p(tails) - np.minimum(margins, 0))
            return loss, np.where(margins > 0, tails, 1.0) / (1 + tails)

        coefficients = np.zeros(len(basis)) if start is None else start
        loss, errors = evaluate(coefficients)
        for _ in range(_MAX_ITERATIONS):
            residuals = weight * errors
            try:
                covariance = np.linalg.inv(basis * (residuals * (1 - errors)) @ basis.T)
            except np.linalg.LinAlgError:
                break
            step = covariance @ (signed_basis @ residuals)
            if not np.isfinite(step).all():
                break
            if np.abs(step).max() < _STEP_TOLERANCE:
                if self.clusters is not None:
                    scores = [np.bincount(self.clusters, row * residuals) for row in signed_basis]
                    influence, count = covariance @ scores, len(scores[0])
                    covariance = influence @ influence.T * count / (count - 1)
                return coefficients + step, covariance
            for _ in range(_MAX_HALVINGS):
                new_loss, errors = evaluate(coefficients + step)
                if new_loss <= loss * (1 + 1e-12):
                    break
                step /= 2
            coefficients, loss = coefficients + step, new_loss
        return np.full(len(basis), np.nan), np.full((len(basis), len(basis)), np.nan)


def _compress_scores(rows: SortedScores) -> np.ndarray:
    """Return at most `MAX_CLASS_ROWS` scores, above a row of their weights."""
    scores, weight = rows
    if len(scores) <= MAX_CLASS_ROWS:
        return np.array([scores, np.ones(len(scores)) if weight is None else weight])
    # The runs are shortest in the tails, where the scores are furthest apart.
    fractions = (1 - np.cos(np.linspace(0, np.pi, MAX_CLASS_ROWS, endpoint=False))) / 2
    starts = np.unique((fractions * len(scores)).astype(np.intp))
    if weight is None:
        sums, totals = np.add.reduceat(scores, starts), np.diff(starts, append=len(scores))
    else:
        sums, totals = np.add.reduceat(scores * weight, starts), np.add.reduceat(weight, starts)
    return np.stack([sums / totals, totals])


def _build_spline_basis(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return terms × rows: a constant, `values`, and a natural cubic term per inner knot."""
    cubes = (values - knots[:, None]).clip(0) ** 3
    slopes = (cubes[:-1] - cubes[-1:]) / (knots[-1:] - knots[:-1])[:, None]
    return np.vstack([np.ones(len(values)), values, slopes[:-1] - slopes[-1:]])
