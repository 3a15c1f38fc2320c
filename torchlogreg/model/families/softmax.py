"""Multinomial logistic regression."""

import numpy as np

from torchlogreg.model.families.family import Family


class SoftmaxFamily(Family):
    """One logit for each of several mutually exclusive classes."""

    link = "softmax"
    has_index_target = True
    couples_outputs = True
    is_shift_invariant = True

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        shifted = _subtract_maximum(logits)
        shifted -= np.log(_sum_classes(np.exp(shifted)))
        return shifted

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        shifted = _subtract_maximum(logits)
        np.exp(shifted, out=shifted)
        shifted /= _sum_classes(shifted)
        return shifted

    def compute_null_bias(self, class_fractions: np.ndarray) -> np.ndarray:
        return np.log(class_fractions) - np.log(class_fractions).mean()

    def compute_bias_correction(
        self, class_factors: np.ndarray, class_totals: np.ndarray, reference_class: int | None
    ) -> np.ndarray:
        log_factors = np.log(class_factors)
        origin = log_factors.mean() if reference_class is None else log_factors[reference_class]
        return origin - log_factors

    def describe_model(self, logit_count: int) -> str:
        return "multinomial logistic regression"


def _subtract_maximum(logits: np.ndarray) -> np.ndarray:
    # NumPy reduces a short last axis slowly, and argmax has the least overhead per row.
    return logits - np.take_along_axis(logits, logits.argmax(-1, keepdims=True), -1)


def _sum_classes(values: np.ndarray) -> np.ndarray:
    return np.einsum("...k->...", values)[..., None]


SOFTMAX = SoftmaxFamily()
