"""The sampling error of predicted probabilities, by the delta method. It needs NumPy only."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchlogreg.matrix.design import Design
from torchlogreg.model.families.family import Family, compute_log_sigmoid

_CHUNK_CELLS = 1 << 20


def compute_probability_jacobian(family: Family, logits: np.ndarray) -> np.ndarray:
    """Return rows × classes × logits, for a binary, softmax or ordinal model."""
    count = logits.shape[1]
    if family.is_shift_invariant:
        p = family.compute_probabilities(logits)
        jacobian = -p[:, :, None] * p[:, None, :]
        # The sum of the other probabilities, unlike 1 - p, keeps its digits near p = 1.
        jacobian[:, range(count), range(count)] = p * (p @ (1 - np.eye(count)))
        return jacobian
    # Logit k moves probability from class k to class k + 1.
    odds = np.exp(-np.abs(logits))
    slopes = odds / (1 + odds) ** 2
    return slopes[:, None, :] * (np.eye(count + 1, count, -1) - np.eye(count + 1, count))


@dataclass(frozen=True)
class CoefficientCovariance:
    """The covariance of the coefficients of the columns minus `center`.

    Centring keeps a logit's variance accurate for a column with a large mean, such as a year. Each
    independent submodel has a block, whose parameters are outputs × (columns + intercepts).
    """

    center: np.ndarray
    # Blocks × parameters × parameters.
    matrix: np.ndarray
    # Blocks × parameters × count. A logit that changes along one is not estimable.
    null_directions: np.ndarray
    confidence_level: float
    # The normal or t quantile for `confidence_level`.
    critical_value: float

    def reorder_classes(self, order: Sequence[int]) -> "CoefficientCovariance":
        """Return the covariance of a softmax whose class k is the present class `order[k]`."""
        indexes = np.arange(self.matrix.shape[1]).reshape(len(order), -1)[list(order)].ravel()
        matrix = self.matrix[:, indexes[:, None], indexes]
        return replace(self, matrix=matrix, null_directions=self.null_directions[:, indexes])

    def compute_intervals(self, family: Family, design: Design, logits: np.ndarray) -> np.ndarray:
        """Return the lower and upper limits of each probability, as 2 × rows × classes.

        They are the Wald interval of the probability's logit, or NaN if that is not estimable.
        """
        size = max(1, _CHUNK_CELLS // (self.matrix.shape[1] + logits.shape[1] ** 2))
        identity, limits = np.eye(len(self.center)), []
        for start in range(0, max(len(design), 1), size):
            rows = slice(start, start + size)
            chunk = design if size >= len(design) else design.take(rows)
            X = chunk.compute_logits(identity, -self.center)
            log_odds, errors = self._compute_log_odds(family, X, logits[rows])
            margins = np.multiply.outer([-self.critical_value, self.critical_value], errors)
            with np.errstate(invalid="ignore"):
                limits.append(np.exp(compute_log_sigmoid(log_odds + margins)))
        return np.concatenate(limits, 1)

    def _compute_log_odds(
        self, family: Family, X: np.ndarray, logits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the logit of each class's probability and its standard error."""
        count, inputs = logits.shape[1], np.column_stack([X, np.ones(len(X))])
        if count == len(self.matrix):
            errors = np.column_stack([self._compute_errors(inputs, k) for k in range(count)])
            if family.count_classes(count) == count:
                return logits, errors
            return np.hstack([-logits, logits]), np.hstack([errors, errors])
        p = family.compute_probabilities(logits)
        rest, class_errors = p @ (1 - np.eye(p.shape[1])), []
        with np.errstate(divide="ignore", invalid="ignore"):
            jacobian = compute_probability_jacobian(family, logits) / (p * rest)[:, :, None]
            for factors in jacobian.transpose(1, 0, 2):
                if family.is_ordered:
                    gradients = np.hstack([X * factors.sum(1, keepdims=True), factors])
                else:
                    gradients = np.hstack([inputs * column[:, None] for column in factors.T])
                class_errors.append(self._compute_errors(gradients, 0))
            return np.log(p / rest), np.column_stack(class_errors)

    def _compute_errors(self, gradients: np.ndarray, block: int) -> np.ndarray:
        variance = np.maximum((gradients @ self.matrix[block] * gradients).sum(1), 0)
        is_inestimable = find_nonorthogonal_rows(gradients, self.null_directions[block])
        return np.where(is_inestimable, np.nan, np.sqrt(variance))


def find_nonorthogonal_rows(functionals: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `functionals` that change along a column of `directions`."""
    magnitudes = np.abs(functionals) @ np.abs(directions)
    return (np.abs(functionals @ directions) > 1e-6 * magnitudes).any(1)
