"""Independent binary logistic regressions: two classes, one-vs-rest, or multilabel."""

import numpy as np

from torchlogreg.model.families.family import Family, compute_log_sigmoid, compute_sigmoid
from torchlogreg.model.families.softmax import SOFTMAX


class SigmoidFamily(Family):
    """One logit for two classes, else one per class against the rest."""

    link = "sigmoid"

    def count_logits(self, class_count: int) -> int:
        return 1 if class_count == 2 else class_count

    def count_classes(self, logit_count: int) -> int:
        return max(logit_count, 2)

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        if logits.shape[-1] == 1:
            return compute_log_sigmoid(np.concatenate([-logits, logits], -1))
        return SOFTMAX.compute_log_probabilities(compute_log_sigmoid(logits))

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        if logits.shape[-1] == 1:
            return compute_sigmoid(np.concatenate([-logits, logits], -1))
        return SOFTMAX.compute_probabilities(compute_log_sigmoid(logits))

    def compute_null_bias(self, class_fractions: np.ndarray) -> np.ndarray:
        log_odds = np.log(class_fractions / (1 - class_fractions))
        return log_odds[-self.count_logits(len(class_fractions)) :]

    def compute_bias_correction(
        self, class_factors: np.ndarray, class_totals: np.ndarray, reference_class: int | None
    ) -> np.ndarray:
        rest_totals = class_totals @ class_factors - class_totals * class_factors
        rest_factors = rest_totals / (class_totals.sum() - class_totals)
        return np.log(rest_factors / class_factors)[-self.count_logits(len(class_totals)) :]

    def describe_model(self, logit_count: int) -> str:
        return "logistic regression" if logit_count == 1 else "one-vs-rest logistic regression"


class MultilabelFamily(SigmoidFamily):
    """One logit per label. A row may have any number of labels."""

    def count_logits(self, class_count: int) -> int:
        return class_count

    def count_classes(self, logit_count: int) -> int:
        return logit_count

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return compute_log_sigmoid(logits)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return compute_sigmoid(logits)

    def describe_model(self, logit_count: int) -> str:
        return "multilabel logistic regression"


SIGMOID, MULTILABEL = SigmoidFamily(), MultilabelFamily()
