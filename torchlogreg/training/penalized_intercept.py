"""liblinear's objective, in which the intercept is the penalized weight of a constant column."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.design import CoefficientConstraints, Design, Scaling
from torchlogreg.model.heads import Head
from torchlogreg.training.config import FitConfig
from torchlogreg.training.problem import Problem, build_problem


@dataclass(frozen=True)
class PenalizedInterceptProblem(Problem):
    """The solver has no intercept, and its first column is 1. Raw units omit that column."""

    original_head: Head

    @property
    def head(self) -> Head:
        return self.original_head

    def theta_from_head(self, head: Head) -> Tensor:
        expanded = self.objective.head
        expanded.weight.detach().copy_(torch.column_stack([head.bias, head.weight]))
        return super().theta_from_head(expanded)

    def to_raw_units(self, theta: Tensor) -> tuple[np.ndarray, np.ndarray]:
        weight, _ = super().to_raw_units(theta)
        return weight[..., 1:], weight[..., 0]


def build_penalized_intercept_problem(
    config: FitConfig, data: Dataset, scaling: Scaling
) -> PenalizedInterceptProblem:
    """Return the problem whose penalty also applies to `intercept / config.intercept_scaling`."""
    assert isinstance(data, ArrayDataset) and config.intercept_scaling

    def prepend_column(values: np.ndarray, value: float) -> np.ndarray:
        if isinstance(values, Tensor):
            return torch.column_stack([values.new_ones(len(values)), values])
        return np.insert(values, 0, value, axis=-1)

    if constraints := scaling.constraints:
        constraints = CoefficientConstraints(
            prepend_column(constraints.penalty_factors, 1),
            prepend_column(constraints.lower, -np.inf),
            prepend_column(constraints.upper, np.inf),
        )
    scale = prepend_column(scaling.scale, 1 / config.intercept_scaling)
    problem = build_problem(
        replace(config, fit_intercept=False, intercept_scaling=None),
        replace(data, inputs=Design(prepend_column(data.inputs.dense, 1), data.inputs.sparse)),
        Scaling(np.zeros(len(scale)), scale, constraints),
    )
    return PenalizedInterceptProblem(
        **vars(replace(problem, column_means=problem.column_means[1:])),
        original_head=config.build_head(data.width, data.class_count, data.is_multilabel),
    )
