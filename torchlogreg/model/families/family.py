"""The interface of a model family, with defaults for one weight vector and one bias per logit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from torchlogreg.matrix.design import Design


class Family(ABC):
    """Parameter layout, target coding, link, starting point and identifiability of a model.

    `weight` is outputs × terms, and `bias` has one entry per logit. Instances are stateless.
    """

    # The name in a model file.
    link: ClassVar[str]
    # Whether a loss takes class indexes, as opposed to a 0/1 matrix with the shape of the logits.
    has_index_target: ClassVar[bool] = False
    # Whether the Hessian has nonzero blocks between different outputs.
    couples_outputs: ClassVar[bool] = False
    # Whether adding a constant to all logits of a row leaves its probabilities unchanged. Only the
    # differences between outputs are then identifiable.
    is_shift_invariant: ClassVar[bool] = False
    # Whether the classes have an order, and logit k is the log-odds of a class above k.
    is_ordered: ClassVar[bool] = False
    # Whether the likelihood conditions on each group's number of events. The bias is then fixed at
    # 0, and the probabilities are not risks.
    is_conditional: ClassVar[bool] = False
    # Printed with the coefficients, if their sign convention needs stating.
    equation: ClassVar[str] = ""

    def count_logits(self, class_count: int) -> int:
        return class_count

    def count_classes(self, logit_count: int) -> int:
        return logit_count

    def count_outputs(self, logit_count: int) -> int:
        """Return the number of rows of `weight`."""
        return logit_count

    def compute_logits(self, design: Design, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Return a float64 array of rows × logits."""
        return design.compute_logits(weight, bias)

    @abstractmethod
    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return the logarithm of `compute_probabilities`, also where that underflows."""

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Apply the inverse link along the last axis, which then has one entry per class."""
        return np.exp(self.compute_log_probabilities(logits))

    @abstractmethod
    def compute_null_bias(self, class_fractions: np.ndarray) -> np.ndarray:
        """Return the maximum-likelihood `bias` for zero weights, where exact solvers start."""

    @abstractmethod
    def compute_bias_correction(
        self, class_factors: np.ndarray, class_totals: np.ndarray, reference_class: int | None
    ) -> np.ndarray:
        """Return the addend to `bias` that undoes the effect of positive class weights.

        `class_totals` holds the total row weight per class, before `class_factors` are applied.
        """

    @abstractmethod
    def describe_model(self, logit_count: int) -> str:
        """Return the name of the model for reports."""

    def stack_coefficients(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Return the reported coefficients, outputs × (intercepts + terms)."""
        return np.column_stack([bias, weight])

    def name_intercepts(self, labels: Sequence[Any]) -> list[str]:
        """Return the term names of the leading columns of `stack_coefficients`."""
        return ["(intercept)"]

    def name_outputs(self, labels: Sequence[Any]) -> Sequence[Any]:
        """Return the outcome whose log-odds each row of `weight` increases."""
        return labels[-self.count_logits(len(labels)) :]


def compute_log_sigmoid(logits: np.ndarray) -> np.ndarray:
    # Several times faster than np.logaddexp.
    return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))
