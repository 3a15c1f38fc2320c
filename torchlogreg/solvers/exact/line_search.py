"""The base of Newton and L-BFGS: propose a direction, search along it, update the curvature."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.model.objective import Objective, Point
from torchlogreg.solvers.solver import Solver, collect_state_fields, compute_dot

# The relative rounding error of the objective.
_RELATIVE_NOISE = {torch.float32: 2e-7, torch.float64: 1e-14}
# Below this pivot, a Hessian summed in float32 is mostly rounding error in some direction.
_MIN_FLOAT32_PIVOT = 1e-5


class LineSearchSolver(Solver):
    """Stops when the estimated gap to the optimum, relative to the objective, is below `tol`.

    The estimate is a Newton decrement, which is invariant to the units of the columns. Sampling
    and float32 are turned off when a line search fails, so they affect only the speed.
    """

    kept = {"direction": "direction"}
    rng: np.random.Generator
    direction: Tensor
    # The end of the full step and its linear decrease, if `_propose_step` has computed them.
    _full_step: tuple[Tensor, float] | None = None

    def __init__(self, objective: Objective, tol: float, rng: np.random.Generator) -> None:
        self.objective, self.tol, self.rng = objective, tol, rng
        # Without a penalty, the objective may tend to zero.
        self._min_scale = 1e-3 if objective.penalty.is_zero else 1e-300

    @abstractmethod
    def _rebuild_curvature(self) -> None:
        """Estimate the curvature at `point`, discarding the previous estimate."""

    @abstractmethod
    def _propose_step(self, previous: Point | None, length: float) -> None:
        """Set `direction` and `converged`, after a step of `length` from `previous` to `point`."""

    @abstractmethod
    def _refine_curvature(self) -> bool:
        """Make the next curvature estimate more accurate. Return False if that is impossible."""

    def start(self, theta: Tensor) -> None:
        self.point = self.objective(theta)
        self.stalled = not math.isfinite(self.point.value)
        if not self.stalled:
            self._restart()

    def step(self) -> None:
        if self.converged or self.stalled:
            return
        while (accepted := self._search_line()) is None:
            if not (self._refine_curvature() or self._switch_to_float64()):
                self.converged = self._compute_step(1.0)[1] <= 10 * self._noise
                self.stalled = not self.converged
                return
            self._restart()
            if self.converged:
                return
        previous, (self.point, length) = self.point, accepted
        self._propose_step(previous, length)
        if self.converged:
            self._confirm_convergence()

    def _confirm_convergence(self) -> None:
        """Repeat the convergence test without tensor cores, if they reduced its precision."""
        objective = self.objective
        is_reduced = objective.output_count > 1 and objective.rows.matrix.uses_tensor_cores
        if not (is_reduced and objective.is_final):
            return
        exact = objective.without_tensor_cores()
        self.point = exact(self.point.theta)
        self._propose_step(None, 1.0)
        self.converged |= self._compute_step(1.0)[1] <= 2 * self.tol * self._objective_scale
        if not self.converged and self.objective is objective:
            self.objective = exact

    def _get_state_fields(self) -> dict[str, str]:
        # A finished solver does not need its curvature estimate.
        is_finished = self.converged or self.stalled
        return collect_state_fields(Solver if is_finished else type(self))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"float64": self.objective.rows.matrix.dtype == torch.float64}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        initial_objective = self.objective
        super().load_state_dict(state)
        self._full_step = None
        # `start` may have switched to another precision than the saved run had reached.
        if state.get("name") == self.name:
            self.objective = initial_objective
            if not (state["float64"] and self._switch_to_float64()):
                self.point = initial_objective(state["theta"])

    def _restart(self) -> None:
        self._rebuild_curvature()
        self._propose_step(None, 1.0)

    def _switch_to_float64(self) -> bool:
        """Return False if the objective is in float64 already."""
        if self.objective.rows.matrix.dtype == torch.float64:
            return False
        self.objective = self.objective.to_float64()
        self.point = self.objective(self.point.theta)
        return True

    def _raise_precision(self, smallest_pivot: float) -> bool:
        """Switch to float64 if `smallest_pivot` is too small for float32. Return True if so."""
        scale = 10 if self.objective.rows.matrix.uses_tensor_cores else 1
        return smallest_pivot < scale * _MIN_FLOAT32_PIVOT and self._switch_to_float64()

    @property
    def _objective_scale(self) -> float:
        """The denominator of relative gaps."""
        return abs(self.point.value) + self._min_scale

    @property
    def _noise(self) -> float:
        return _RELATIVE_NOISE[self.objective.rows.matrix.dtype] * self._objective_scale

    @property
    def _is_separated(self) -> bool:
        """Whether every row is classified correctly without a penalty, so no optimum exists."""
        point, rows = self.point, self.objective.rows
        is_perfect = point.accuracy >= 1 - 1e-12 and point.loss < 1e-7
        return is_perfect and not rows.has_offset and bool(self.objective.penalty.free_mask.all())

    def _compute_step_end(self, length: float) -> Tensor:
        return self.point.theta.add(self.direction, alpha=length)

    def _compute_step(self, length: float) -> tuple[Tensor, float]:
        """Return the parameters at `length` along `direction`, and their linear decrease."""
        theta = self._compute_step_end(length)
        return theta, float(self._compute_linear_decrease(theta))

    def _compute_linear_decrease(self, theta: Tensor) -> Tensor:
        """Return the objective's decrease from `point` to `theta`, with a linear smooth part."""
        point, penalty = self.point, self.objective.penalty
        decrease = point.gradient.reshape(-1) @ (point.theta - theta).reshape(-1)
        # Subtracting the two L1 terms after summing them would cancel most digits.
        if penalty.has_l1:
            decrease += ((point.theta.abs() - theta.abs()) @ penalty.l1).sum()
        return decrease

    def _evaluate_trial(self, theta: Tensor) -> Point:
        return self.objective(theta)

    def _search_line(self) -> tuple[Point, float] | None:
        """Backtrack to the Armijo condition. Return the point and step length, or None."""
        length, start = 1.0, self.point
        for _ in range(40):
            theta, predicted = self._full_step or self._compute_step(length)
            self._full_step = None
            if not predicted > 0:
                length /= 4
                continue
            trial = self._evaluate_trial(theta)
            decrease = start.value - trial.value
            if abs(decrease) <= self._noise and predicted <= 100 * self._noise:
                # The values no longer resolve the change, but the gradients still do.
                curvature = compute_dot(trial.gradient - start.gradient, theta - start.theta)
                decrease = predicted - curvature / 2
                if length < 1e-3:
                    return None
            if decrease >= 1e-4 * predicted:
                return trial, length
            # The minimum of the interpolating parabola.
            factor = predicted / (2 * (predicted - decrease)) if math.isfinite(decrease) else 0
            # Where the curvature has vanished, a step can be too long by any order of magnitude.
            max_length = float((1 + start.theta.abs().max()) / self.direction.abs().max())
            length = min(length * min(max(factor, 0.1), 0.5), max_length)
        return None
