"""The definitions of the metrics, as weighted sums that add across chunks, partitions and ranks.

Cross-validation scores a path of models at once, on the logits' device; evaluation scores one.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchlogreg.metrics.backends import NumpyBackend, TorchBackend
from torchlogreg.metrics.logits import LogitChunk
from torchlogreg.metrics.sketch import ScoreColumns
from torchlogreg.model.array_head import ArrayHead

if TYPE_CHECKING:
    from torchlogreg.model.heads import Head
    from torchlogreg.model.losses import Loss

# A tensor for a `Head`, and a NumPy array for an `ArrayHead`.
type Array = Any

CALIBRATION_BIN_COUNT = 10


class ChunkScorer:
    """Sums over one chunk's rows, with an entry per model. The chunk's weights are above 0."""

    def __init__(self, head: Head | ArrayHead, chunk: LogitChunk) -> None:
        self.head, self.chunk = head, chunk
        self.backend = backend = NumpyBackend() if isinstance(head, ArrayHead) else TorchBackend()
        logits = split_by_model(backend.convert(chunk.logits), head.out_features)
        self.logits = backend.to_float64(logits)
        weight = np.ones(len(chunk.target)) if chunk.weight is None else chunk.weight
        self.target = backend.convert(chunk.target, like=self.logits)
        self.weight = backend.convert(weight, like=self.logits)
        # Otherwise each output is a binary problem of its own.
        self.is_multiclass = self.target.ndim == 1 and head.out_features > 1

    @cached_property
    def decisions(self) -> Array:
        """The predicted class indexes: models × rows × target columns."""
        return self.head.predict_from_logits(self.logits).reshape(*self.logits.shape[:2], -1)

    @cached_property
    def _is_correct(self) -> Array:
        return self.decisions == self._target_columns

    @cached_property
    def _target_columns(self) -> Array:
        return self.target.reshape(len(self.target), -1)

    @cached_property
    def _log_probabilities(self) -> Array:
        # A single model stays two-dimensional, for which the heads have a faster layout.
        logits = self.logits[0] if len(self.logits) == 1 else self.logits
        values = self.head.compute_log_probabilities(logits)
        return values.reshape(*self.logits.shape[:2], -1)

    @cached_property
    def _log_likelihoods(self) -> Array:
        return self.backend.gather(self._log_probabilities, self._target_columns)

    def sum_log_loss(self) -> Array:
        return self.compute_log_losses() @ self.weight

    def sum_squared_error(self) -> Array:
        return self.compute_squared_errors() @ self.weight

    def sum_correct(self) -> Array:
        return self.compute_correct() @ self.weight

    def sum_correct_in_top(self, class_count: int) -> Array:
        """Sum the rows whose class is among the `class_count` most probable, ties by index."""
        scores, own_scores = self._log_probabilities, self._log_likelihoods
        indexes = self.backend.convert(np.arange(scores.shape[2]), like=self.logits)
        wins_tie = (scores == own_scores) & (indexes < self._target_columns)
        ranks = ((scores > own_scores) | wins_tie).sum(2)
        return self.backend.to_float64(ranks < class_count) @ self.weight

    def sum_moments(self, values: Array) -> np.ndarray:
        """Return the weighted sums of the first model's `values` and of their squares."""
        return np.array([(x @ self.weight).item() for x in (values[0], values[0] ** 2)])

    def compute_log_losses(self) -> Array:
        if self.is_multiclass:
            return -self._average_outputs(self._log_likelihoods)
        signs = 1 - 2 * self.backend.to_float64(self._target_columns)
        return self._average_outputs(self.backend.softplus(self.logits * signs))

    def compute_squared_errors(self) -> Array:
        backend = self.backend
        if not self.is_multiclass:
            errors = backend.sigmoid(self.logits)
            errors -= backend.to_float64(self._target_columns)
            errors *= errors
            return self._average_outputs(errors)
        # The expansion of |p - one_hot(target)|², which needs no one-hot array.
        squared_norms = backend.exp(2 * self._log_probabilities).sum(2)[..., None]
        return self._average_outputs(
            (squared_norms - 2 * backend.exp(self._log_likelihoods) + 1).clip(0)
        )

    def sum_training_loss(self, loss: Loss) -> Array:
        import torch

        target = self.target
        if not self.head.family.has_index_target:
            target = torch.tensor(self._encode_indicators().T, device=target.device).double()
        losses = (loss(logits, target).reshape(len(logits), -1).sum(1) for logits in self.logits)
        return torch.stack([row_losses @ self.weight for row_losses in losses])

    def compute_correct(self) -> Array:
        """Return 1 for each row in which every target column is predicted correctly, else 0."""
        is_correct = self._is_correct.all(2) if self.target.ndim == 2 else self._is_correct[..., 0]
        return self.backend.to_float64(is_correct)

    def count_support(self) -> np.ndarray:
        support = self._sum_by_class(self._target_columns[None], self.weight[:, None])
        return support.astype(np.int64) if self.chunk.weight is None else support

    def count_predicted(self) -> np.ndarray:
        return self._sum_by_class(self.decisions, self.weight[:, None])

    def count_true_positives(self) -> np.ndarray:
        weight = self.backend.to_float64(self._is_correct)
        weight *= self.weight[:, None]
        return self._sum_by_class(self.decisions, weight)

    def sum_calibration(self) -> np.ndarray:
        """Return the first model's bins: per output, or for the predicted class if multiclass."""
        backend = self.backend
        if self.is_multiclass:
            predicted = backend.exp(backend.gather(self._log_probabilities, self.decisions))
            observed = self._is_correct[0]
        else:
            predicted, observed = backend.sigmoid(self.logits), self._target_columns
        pairs = zip(backend.to_numpy(predicted[0]).T, backend.to_numpy(observed).T, strict=True)
        return np.array([sum_calibration_bins(*pair, self.chunk.weight) for pair in pairs])

    def get_score_columns(self, probabilistic: bool) -> ScoreColumns:
        """Return the ranking scores of each model's classes or outputs, from logits on the host."""
        # Logits keep their order where a binary probability has rounded to 0 or 1.
        scores = self._log_probabilities if self.is_multiclass and probabilistic else self.logits
        is_positive = np.tile(self._encode_indicators(), (len(scores), 1))
        scores = scores.swapaxes(1, 2).reshape(-1, scores.shape[1])
        return ScoreColumns(self.backend.to_numpy(scores), is_positive, self.chunk.weight)

    def _encode_indicators(self) -> np.ndarray:
        """Return the targets as booleans: classes × rows if multiclass, else outputs × rows."""
        target = self.chunk.target
        if not self.is_multiclass:
            return target.reshape(len(target), -1).T == 1
        indicators = np.zeros((self.head.class_count, len(target)), bool)
        indicators[target, np.arange(len(target))] = True
        return indicators

    def _average_outputs(self, values: Array) -> Array:
        """Reduce models × rows × outputs to models × rows."""
        return values[..., 0] if values.shape[2] == 1 else values.mean(2)

    def _sum_by_class(self, class_indexes: Array, weight: Array) -> np.ndarray:
        """Sum `weight` by `class_indexes` over the rows, into models × target columns × classes."""
        class_count = self.head.class_count if self.is_multiclass else 2
        return self.backend.sum_by_index(class_indexes, weight, class_count)


def split_by_model(logits: Array, output_count: int) -> Array:
    """Reshape rows × (models · outputs) to models × rows × outputs, without a copy."""
    model_count = logits.shape[1] // output_count
    return logits.reshape(len(logits), model_count, output_count).swapaxes(0, 1)


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def average_defined(values: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis without its NaNs, or NaN if all are. It never warns."""
    return divide_or_nan(np.nansum(values, -1), (~np.isnan(values)).sum(-1))


def compute_balanced_accuracy(true_positives: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Return the mean recall of the classes that occur, from (... × target columns × classes)."""
    return average_defined(divide_or_nan(true_positives, support)).mean(-1)


class CalibrationCurve(NamedTuple):
    """Per nonempty probability bin: its weight, mean predicted probability and observed rate."""

    weight: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray

    @classmethod
    def from_sums(cls, sums: np.ndarray) -> CalibrationCurve:
        weight, predicted, observed = sums[:, sums[0] > 0]
        return cls(weight, predicted / weight, observed / weight)

    @property
    def error(self) -> float:
        errors = np.abs(self.predicted - self.observed)
        return np.average(errors, weights=self.weight) if len(errors) else np.nan


def sum_calibration_bins(
    predicted: np.ndarray, observed: np.ndarray, weight: np.ndarray | None
) -> np.ndarray:
    """Return the weighted sums of 1, `predicted` and `observed` in equal bins of `predicted`."""
    bin_count = CALIBRATION_BIN_COUNT
    if np.isnan(predicted).any():
        return np.full((3, bin_count), np.nan)
    bins = (np.ceil(predicted * bin_count).astype(np.intp) - 1).clip(0, bin_count - 1)
    weighted = (values if weight is None else values * weight for values in (predicted, observed))
    return np.array([np.bincount(bins, values, bin_count) for values in (weight, *weighted)])
