"""The proportional-odds model: logit P(Y <= k) = cutpoint_k - x·weight."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from torchlogreg.matrix.design import Design
from torchlogreg.model.families.family import Family, compute_log_sigmoid, compute_sigmoid


class OrdinalFamily(Family):
    """K ordered classes share one weight vector and have K - 1 logits.

    Logit k is the log-odds of a class above k, so `bias` is the negated cutpoints and decreases.
    """

    link = "ordinal"
    has_index_target = True
    is_ordered = True
    equation = "logit P(class <= k) = cutpoint k - sum of coefficient * term"

    def count_logits(self, class_count: int) -> int:
        return class_count - 1

    def count_classes(self, logit_count: int) -> int:
        return logit_count + 1

    def count_outputs(self, logit_count: int) -> int:
        return 1

    def compute_logits(self, design: Design, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return design.compute_logits(weight, np.zeros(1)) + bias

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        lower, upper = _pad_logits(logits)
        tails = compute_log_sigmoid(lower) + compute_log_sigmoid(-upper)
        with np.errstate(divide="ignore"):
            return tails + np.log(-np.expm1(upper - lower))

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        # sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), without cancellation.
        lower, upper = _pad_logits(logits)
        return compute_sigmoid(lower) * compute_sigmoid(-upper) * -np.expm1(upper - lower)

    def compute_null_bias(self, class_fractions: np.ndarray) -> np.ndarray:
        survival = class_fractions[::-1].cumsum()[-2::-1]
        return np.log(survival / class_fractions.cumsum()[:-1])

    def compute_bias_correction(
        self, class_factors: np.ndarray, class_totals: np.ndarray, reference_class: int | None
    ) -> np.ndarray:
        """Return NaN for unequal factors: they change the slopes too, so no addend undoes them."""
        is_uniform = np.allclose(class_factors, class_factors[0], rtol=1e-12, atol=0)
        return np.full(len(class_factors) - 1, 0.0 if is_uniform else np.nan)

    def describe_model(self, logit_count: int) -> str:
        return "proportional-odds logistic regression"

    def stack_coefficients(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return np.column_stack([0.0 - bias.reshape(len(weight), -1), weight])

    def name_intercepts(self, labels: Sequence[Any]) -> list[str]:
        return [f"(cutpoint)[{lower}|{upper}]" for lower, upper in pairwise(labels)]

    def name_outputs(self, labels: Sequence[Any]) -> Sequence[Any]:
        return ["a higher class"]


def _pad_logits(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each class, the log-odds of at least that class and of a class above it."""
    infinity = np.full((*logits.shape[:-1], 1), np.inf)
    return np.concatenate([infinity, logits], -1), np.concatenate([logits, -infinity], -1)


ORDINAL = OrdinalFamily()
