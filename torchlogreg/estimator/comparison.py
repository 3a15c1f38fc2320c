"""The scores of an estimator before and after a warm-started fit, on the rows of that fit."""

import warnings

import numpy as np
from torch import Tensor

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.estimator.base import LinearClassifier
from torchlogreg.estimator.formula import add_offset
from torchlogreg.estimator.targets import is_event_first
from torchlogreg.estimator.training_data import EstimatorData
from torchlogreg.model.array_head import ArrayHead


def score_training_rows(model: LinearClassifier, data: EstimatorData) -> dict[str, float] | None:
    """Return the weighted log-loss and accuracy, or None if `model` cannot score the rows."""
    targets = data.targets
    target = 1 - targets.target if is_event_first(targets.classes) else targets.target
    if not np.array_equal(getattr(model, "classes_", []), np.sort(targets.classes)):
        return None
    try:
        logits = _compute_logits(model, data).numpy(force=True)
    except InputError:
        return None
    head = ArrayHead.from_module(model._get_head(logits.shape[1]))
    if head.multilabel != (target.ndim == 2):
        return None
    is_correct = head.predict_from_logits(logits) == target
    if head.multilabel:
        losses, is_correct = np.logaddexp(0, (1 - 2.0 * target) * logits).mean(1), is_correct.all(1)
    else:
        losses = -head.compute_log_probabilities(logits)[np.arange(len(target)), target]
    return {
        "log_loss": float(np.average(losses, weights=targets.weight)),
        "accuracy": float(np.average(is_correct, weights=targets.weight)),
    }


def _compute_logits(model: LinearClassifier, data: EstimatorData) -> Tensor:
    offset = data.targets.offset if data.has_offset_argument else None
    if data.columns.encoder is None:
        return model._compute_logits(data.X, offset)
    # The model adds a formula's offset itself.
    if offset is not None:
        offset = offset - add_offset(data.columns.encoder, data.view, np.zeros(len(offset)))
    # New levels are the expected reason for retraining, so they need no warning.
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        return model._compute_logits(data.X, offset)
