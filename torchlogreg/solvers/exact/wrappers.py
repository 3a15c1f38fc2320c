"""Solvers that run another solver on a sample, on fewer columns or on a smoothed loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from torchlogreg.model.objective import Objective, Point
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.solver import Solver, SolverFactory

_MAX_SAMPLE_STEPS = 20
_MAX_STAGE_STEPS = 200


class SolverWrapper(Solver):
    """Delegates to `inner`, and copies its point and status after each call."""

    def __init__(self, inner: Solver) -> None:
        self.inner, self.name, self.rng = inner, inner.name, inner.rng

    def start(self, theta: Tensor) -> None:
        self.inner.start(theta)
        self._update_status()

    def step(self) -> None:
        self.inner.step()
        self._update_status()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)
        self._update_status()

    def _update_status(self) -> None:
        inner = self.inner
        self.point, self.converged, self.stalled = inner.point, inner.converged, inner.stalled


class SubsampleWarmStart(SolverWrapper):
    """Starts `inner` at the solution of `sample_solver`, which saves passes over tall data."""

    def __init__(self, sample_solver: Solver, inner: Solver) -> None:
        super().__init__(inner)
        self.sample_solver = sample_solver

    def start(self, theta: Tensor) -> None:
        # Nonzero weights are a warm start already. A sample can be separable, and not converge.
        if not theta[:, :-1].any():
            point = self.sample_solver.solve_from(theta, _MAX_SAMPLE_STEPS)
            theta = point.theta if self.sample_solver.converged else theta
        super().start(theta)


class ConstantColumnFilter(SolverWrapper):
    """Runs `inner` on the columns that vary. With hashed features, most columns are empty."""

    def __init__(self, objective: Objective, build_inner: Callable[[Objective], Solver]) -> None:
        self.objective, self.penalty = objective, objective.penalty
        scale = objective.rows.matrix.standardization.inverse_scale
        scales = np.append(scale, np.ones(objective.intercept_count))
        self.columns = objective.penalty.l2.new_tensor(np.flatnonzero(scales)).long()
        super().__init__(build_inner(objective.select_columns(self.columns)))

    def start(self, theta: Tensor) -> None:
        super().start(theta[:, self.columns])

    def update_penalty(self, penalty: Penalty) -> bool:
        self.penalty = penalty
        if is_updated := self.inner.update_penalty(penalty.select_columns(self.columns)):
            self._update_status()
        return is_updated

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "theta": self.point.theta, "inner": self.inner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights_only = {"name": "", "theta": state["theta"][:, self.columns]}
        super().load_state_dict(state.get("inner", weights_only))

    def expand_columns(self, selected: Tensor) -> Tensor:
        return self.objective.create_zero_theta().index_copy_(1, self.columns, selected)

    def _update_status(self) -> None:
        super()._update_status()
        self.point = _ExpandedPoint(self.inner.point, self)


class _ExpandedPoint(Point):
    """A point over all columns. Its tensors are lazy, since most steps do not read them."""

    _inner: Point
    _solver: ConstantColumnFilter

    def __init__(self, inner: Point, solver: ConstantColumnFilter) -> None:
        scalar_names = ("value", "loss", "accuracy", "l1_term", "optimality")
        vars(self).update({name: getattr(inner, name) for name in scalar_names})
        vars(self).update(penalty=solver.penalty, _inner=inner, _solver=solver)

    @cached_property
    def theta(self) -> Tensor:  # type: ignore[override]
        return self._solver.expand_columns(self._inner.theta)

    @cached_property
    def gradient(self) -> Tensor:  # type: ignore[override]
        return self._solver.expand_columns(self._inner.gradient)


class ContinuationSolver(Solver):
    """Minimizes a non-smooth loss. Each step solves a smoothed loss of smaller `width`."""

    kept = {"point": "point", "smoothing_width": "width"}

    def __init__(self, objective: Objective, tol: float, build_inner: SolverFactory) -> None:
        self.objective, self.tol, self.build_inner, self.width = objective, tol, build_inner, 0.5
        stage = self._build_stage()
        self.name, self.rng = f"{stage.name} on an ever sharper smoothed loss", stage.rng

    def _build_stage(self) -> Solver:
        smoothed = replace(self.objective, loss=self.objective.loss.get_smoothed(self.width))
        return self.build_inner(smoothed, self.width**2 / 100)

    def start(self, theta: Tensor) -> None:
        self.point = self.objective(theta)

    def step(self) -> None:
        stage = self._build_stage()
        smoothed = stage.solve_from(self.point.theta, _MAX_STAGE_STEPS)
        # The gradient of the smoothed loss approximates the best subgradient of the exact loss.
        self.point = replace(self.objective(smoothed.theta), gradient=smoothed.gradient)
        gap = smoothed.value - self.point.value + _bound_gap(smoothed)
        self.converged = gap <= self.tol * self.point.value or self.point.value == 0
        self.stalled = self.width < 1e-9
        if stage.converged or stage.stalled:
            self.width /= 5


def _bound_gap(point: Point) -> float:
    """Bound the gap by the gradient, since a Newton decrement underestimates it near a kink."""
    gradient = point.subgradient.abs()
    ridge_bound = gradient.square() / (2 * point.penalty.l2 + 1e-300)
    return float(ridge_bound.minimum(gradient * point.theta.abs().clamp_min(1)).sum())
