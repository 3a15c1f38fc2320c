"""Fits at a sequence of penalty strengths, each warm-started from the one before."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.objective import Objective, Point
from torchlogreg.runtime.threads import reserve_kernel_threads
from torchlogreg.solvers.optimizers import MAX_EXACT_STEPS, Auto, Batching
from torchlogreg.solvers.solver import Solver
from torchlogreg.training.config import FitConfig
from torchlogreg.training.problem import build_problem

# The problem is built once, at a strength too small to affect its standardization.
_BASE_STRENGTH = 2.0**-60
# No L2 penalty zeroes a weight, so an L2 path starts where one with this `l1_ratio` would.
_MIN_L1_RATIO = 0.01


class PathPoint(NamedTuple):
    """The fit at one strength, in raw units."""

    strength: float
    weight: np.ndarray
    bias: np.ndarray
    status: str
    objective: float
    iterations: int


class RegularizationPath:
    """Uses an exact solver whatever `config.optimizer` is, since all have the same optimum."""

    def __init__(self, config: FitConfig, data: Dataset, scaling: Scaling | None = None) -> None:
        optimizer = config.optimizer if config.optimizer.is_exact(config.batching) else Auto()
        self.config = replace(
            config,
            regularization=replace(config.regularization, strength=_BASE_STRENGTH),
            optimizer=replace(optimizer, fit_count=12),
            batching=Batching(),
        )
        with torch.no_grad(), reserve_kernel_threads():
            self.problem = build_problem(self.config, data, scaling)
        scaling = self.problem.scaling
        factors = scaling.constraints.penalty_factors if scaling.constraints else 1
        self._max_steps = MAX_EXACT_STEPS if config.epochs is None else config.epochs
        scale = self.problem.standardization.inverse_scale * scaling.scale
        # Each column's L1 strength in the solver's units, for a strength of 1.
        self._unit_l1 = scale * factors

    def _build_solver(self, objective: Objective) -> Solver:
        optimizer, seed = self.config.optimizer, self.config.seed
        return optimizer.build_solver(objective, Batching(), MAX_EXACT_STEPS, seed)

    def _fit_unpenalized_columns(self) -> Point:
        """Return the optimum at an infinite strength."""
        objective, theta = self.problem.objective, self.problem.compute_null_theta()
        is_free = (self._unit_l1 == 0) & (self.problem.standardization.inverse_scale != 0)
        is_free = np.append(is_free, np.ones(objective.intercept_count, bool))
        is_fixed = ~theta.new_tensor(is_free, dtype=torch.bool)
        columns = (~is_fixed | theta.any(0)).nonzero()[:, 0]
        subproblem, start = objective.select_columns(columns), theta[:, columns]
        if is_fixed[columns].any():  # Their bounds exclude zero, so they stay at the nearer bound.
            assert subproblem.penalty.bounds is not None
            bounds = torch.where(is_fixed[columns], start, subproblem.penalty.bounds)
            subproblem = replace(subproblem, penalty=replace(subproblem.penalty, bounds=bounds))
        point = self._build_solver(subproblem).solve_from(start, MAX_EXACT_STEPS)
        return objective.expand_point(subproblem, columns, point)

    def compute_max_strength(self) -> float:
        """Return the smallest strength at which every penalized weight is zero.

        No such strength exists for L2, so `l1_ratio` counts as at least `_MIN_L1_RATIO`.
        """
        with torch.no_grad(), reserve_kernel_threads():
            point = self._fit_unpenalized_columns()
        gradient = point.penalty.project_gradient(point.theta, point.gradient).abs().amax(0)
        if not len(columns := np.flatnonzero(self._unit_l1 > 0)):
            raise InputError(
                "No column that varies is penalised, so there is no strength to choose. "
                "Give one a penalty factor above 0, or fit without a penalty."
            )
        l1 = max(float((gradient.cpu().numpy()[columns] / self._unit_l1[columns]).max()), 1e-12)
        # The margin keeps rounding errors from making a weight nonzero.
        return l1 / max(self.config.regularization.l1_ratio, _MIN_L1_RATIO) * (1 + 1e-6)

    def fit_strengths(self, strengths: Iterable[float]) -> Iterator[PathPoint]:
        """Yield the fit at each of `strengths`. Descending order is the fastest."""
        problem, remaining, solver = self.problem, deque(strengths), None
        base, theta = replace(problem.objective, is_final=False), problem.compute_null_theta()
        factors = np.array(remaining) / _BASE_STRENGTH
        segments = iter(self.config.optimizer.solve_path(base, theta, factors, self._max_steps))
        while True:
            with reserve_kernel_threads():
                if (segment := next(segments, None)) is None:
                    break
            theta = torch.from_numpy(segment.thetas[-1])
            weights, biases = problem.to_raw_units(torch.from_numpy(segment.thetas))
            for weight, bias, (value, *_, steps) in zip(
                weights, biases, segment.records, strict=True
            ):
                yield PathPoint(remaining.popleft(), weight, bias, "converged", value, int(steps))
        for strength in remaining:
            with torch.no_grad(), reserve_kernel_threads():
                penalty = base.penalty.scale_by(strength / _BASE_STRENGTH)
                if not (solver and strength > 0 and solver.update_penalty(penalty)):
                    theta = solver.point.theta if solver else theta
                    solver = self._build_solver(replace(base, penalty=penalty))
                    solver.start(theta)
                step_count = solver.run_steps(self._max_steps)
            status = "converged" if solver.converged else "max_iterations"
            weight, bias = problem.to_raw_units(solver.point.theta)
            yield PathPoint(strength, weight, bias, status, solver.point.value, step_count)
