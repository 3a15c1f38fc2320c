"""Row weights and class weights, combined into one weight per row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.model.heads import Head


@dataclass(frozen=True)
class Weighting:
    # The multiplier of each class's row weights, or None without class weights.
    class_factors: np.ndarray | None
    # The total row weight of each class or label, before `class_factors` are applied.
    class_totals: np.ndarray
    total_weight: float
    # Whether every row's combined weight is above zero.
    all_positive: bool

    @classmethod
    def from_dataset(
        cls,
        data: Dataset,
        class_weight: str | Mapping[int, float] | None,
        needs_two_classes: bool = True,
    ) -> Self:
        totals, total, has_zero, has_invalid = data.partitions.sum(_sum_weights)
        if has_invalid:
            raise InputError("Row weights must be finite numbers, 0 or more.")
        if class_weight is not None and data.is_multilabel:
            raise InputError(
                "class_weight needs one class per row, so it cannot take several target "
                "columns. Weight the rows instead."
            )
        factors = None
        if isinstance(class_weight, Mapping):
            factors = np.array([class_weight.get(k, 1.0) for k in range(len(totals))], float)
        elif class_weight is not None:
            factors = totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, 1))
        total = float(total if factors is None else totals @ factors)
        weighting = cls(factors, totals, total, not has_zero and (factors is None or all(factors)))
        if data.is_weighted or factors is not None:
            if not total:
                raise InputError("All row weights are zero, so there is nothing to fit.")
            needs_two_classes &= not data.is_multilabel
            if needs_two_classes and np.count_nonzero(weighting.class_shares) < 2:
                raise InputError(
                    "Only one class has rows with a weight above zero; a fit needs two."
                )
        return weighting

    def compute_row_weights(self, rows: ArrayDataset) -> np.ndarray | None:
        if self.class_factors is None:
            return rows.weight
        return self.class_factors[rows.target] * (1 if rows.weight is None else rows.weight)

    def find_positive_rows(self, rows: ArrayDataset) -> np.ndarray:
        """Return the indexes of the `rows` whose combined weight is above zero."""
        weight = self.compute_row_weights(rows)
        return np.arange(len(rows)) if weight is None else np.flatnonzero(weight)

    @property
    def class_shares(self) -> np.ndarray:
        """The fraction of `total_weight` in each class or label."""
        factors = 1 if self.class_factors is None else self.class_factors
        return self.class_totals * factors / self.total_weight

    def compute_bias_correction(self, head: Head, reference: int | None) -> np.ndarray | None:
        """Return the addend to `head.bias` that undoes the class weights, if all are positive."""
        if self.class_factors is None or not self.class_factors.all():
            return None
        return head.family.compute_bias_correction(self.class_factors, self.class_totals, reference)


def _sum_weights(rows: ArrayDataset) -> tuple[np.ndarray, float, int, int]:
    """Return the class totals, the total, and 0/1 flags for a zero and for an invalid weight."""
    target, weight, class_count = rows.target, rows.weight, rows.class_count
    if weight is not None:
        if not (np.isfinite(weight).all() and weight.min() >= 0):
            return np.zeros(class_count), 0.0, 0, 1
        totals = weight @ target if rows.is_multilabel else np.bincount(target, weight, class_count)
        return totals, float(weight.sum()), int(not weight.all()), 0
    if rows.is_multilabel:
        totals = target.sum(0)
    elif class_count == 2:  # Many times faster than `bincount`.
        event_count = np.count_nonzero(target)
        totals = np.array([len(target) - event_count, event_count])
    else:
        totals = np.bincount(target, None, class_count)
    return totals.astype(np.float64), float(len(target)), 0, 0
