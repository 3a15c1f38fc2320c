"""Refits of one small unpenalised problem under new row weights, without preparing it again."""

from dataclasses import dataclass

import numpy as np
import torch

from torchlogreg.matrix.dataset import Dataset
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.heads import Head
from torchlogreg.runtime.threads import reserve_kernel_threads
from torchlogreg.solvers.exact.compiled import CompiledNewtonSolver, CompiledProblem
from torchlogreg.solvers.optimizers import MAX_EXACT_STEPS
from torchlogreg.training.config import FitConfig
from torchlogreg.training.problem import Problem, build_problem


@dataclass(frozen=True)
class ReweightedProblem:
    problem: Problem
    compiled: CompiledProblem
    tol: float
    # The optimum under the original weights. A unique optimum does not depend on this start.
    theta: np.ndarray

    @classmethod
    def from_fit(
        cls, config: FitConfig, data: Dataset, scaling: Scaling, head: Head
    ) -> "ReweightedProblem | None":
        """Return None unless the compiled solver fits `data`, with only its row weights."""
        if not config.regularization.is_zero or config.class_weight or config.epochs is not None:
            return None
        with torch.no_grad(), reserve_kernel_threads():
            problem = build_problem(config, data, scaling)
            solver = config.optimizer.build(problem.objective, config.batching, MAX_EXACT_STEPS, 0)
        if type(solver) is not CompiledNewtonSolver or not problem.weighting.all_positive:
            return None
        theta = problem.theta_from_head(head).numpy()
        return cls(problem, CompiledProblem(problem.objective), solver.tol, theta)

    def fit_weights(self, weight: np.ndarray) -> Head | None:
        """Return the fit, which the next call overwrites, or None without a unique optimum."""
        self.compiled.rows.weight[0, : len(weight)] = weight / weight.sum()
        iterates = self.compiled.solve_path(self.theta, self.tol)
        if not iterates.records:
            return None
        head, theta = (
            self.problem.head,
            torch.from_numpy(self.compiled.expand_theta(iterates.thetas[-1])),
        )
        head.weight.data, head.bias.data = map(torch.from_numpy, self.problem.to_raw_units(theta))
        return head
