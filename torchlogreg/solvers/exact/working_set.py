"""For an L1 penalty on many columns: solve on a subset, then check the gradient of the rest."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchlogreg.model.objective import Objective, Point
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.exact.compiled import POLISHED_TOL, CompiledProblem
from torchlogreg.solvers.solver import Solver, SolverFactory, compute_dot

_INITIAL_COLUMN_COUNT = 400
_MAX_INNER_STEPS = 300


class WorkingSetSolver(Solver):
    """`rng` is the generator that the solvers from `build_inner` use."""

    name = "a working set of columns"
    kept = {
        "point": "point",
        "inactive_violation": "inactive_violation",
        "previous_objective": "previous_value",
    }

    def __init__(
        self, objective: Objective, tol: float, build_inner: SolverFactory, rng: np.random.Generator
    ) -> None:
        self.objective, self.tol, self.build_inner, self.rng = objective, tol, build_inner, rng
        # The solver on `columns`, if its tolerance was `tol`.
        self.inner: Solver | None = None
        self.previous_value = math.inf

    def start(self, theta: Tensor) -> None:
        self.columns = self._compute_support(theta).nonzero()[:, 0]
        self.subproblem = self.objective.select_columns(self.columns)
        point = self.subproblem(theta[:, self.columns])
        self._set_point(self.objective.expand_point(self.subproblem, self.columns, point))
        self.stalled = not math.isfinite(self.point.value)

    def update_penalty(self, penalty: Penalty) -> bool:
        self.objective = replace(self.objective, penalty=penalty)
        self._set_point(self.point.with_penalty(penalty))
        self.converged = self.stalled = False
        # The same columns, and their Hessian, may serve several strengths.
        inner, self.inner = self.inner, None
        if inner and self.inactive_violation == 0:
            self.subproblem = replace(self.subproblem, penalty=penalty.select_columns(self.columns))
            if inner.update_penalty(self.subproblem.penalty):
                self._run_inner(inner, self.tol)
        return True

    def step(self) -> None:
        if self.stalled:
            return
        # A loose tolerance is enough while the working set is still changing.
        is_loose = self.inactive_violation > 1e-2 and self.point.value < 0.999 * self.previous_value
        tol = max(1e-3, self.tol) if is_loose else self.tol
        self.previous_value, self.columns = self.point.value, self._choose_columns()
        self._solve_subproblem(tol)

    def _solve_subproblem(self, tol: float) -> None:
        self.subproblem = self.objective.select_columns(self.columns)
        inner = self.build_inner(self.subproblem, tol)
        inner.start(self.point.theta[:, self.columns])
        self._run_inner(inner, tol)

    def _run_inner(self, inner: Solver, tol: float) -> None:
        inner.run_steps(_MAX_INNER_STEPS)
        self._set_point(self.objective.expand_point(self.subproblem, self.columns, inner.point))
        self.inner = inner if tol <= self.tol else None
        is_final = tol <= self.tol and self.inactive_violation <= self.tol
        self.converged, self.stalled = is_final and inner.converged, is_final and inner.stalled

    def _choose_columns(self) -> Tensor:
        """Return the support, and the other columns whose gradient is largest relative to `l1`."""
        point, penalty = self.point, self.objective.penalty
        support = self._compute_support(point.theta)
        gradient = penalty.project_gradient(point.theta, point.gradient)
        scores = gradient.abs().amax(0).sub_(penalty.l1)
        # A column that is excluded from the fit has neither gradient nor penalty.
        scores.masked_fill_(scores == 0, -math.inf)
        size, violator_count = int(support.sum()), int((scores[~support] > 0).sum())
        size += min(violator_count + max(size // 3, 30), max(size, _INITIAL_COLUMN_COUNT))
        best = scores.masked_fill_(support, math.inf).topk(min(size, len(scores)), sorted=False)
        return best.indices.sort().values

    def _set_point(self, point: Point) -> None:
        """Also estimate the fraction of the objective that the inactive columns could remove."""
        self.point, subgradient = point, point.subgradient.index_fill(1, self.columns, 0)
        # A standardized column's curvature is of the order of the loss.
        scale = max(point.loss * point.value, 1e-300)
        self.inactive_violation = compute_dot(subgradient, subgradient) / scale

    def _compute_support(self, theta: Tensor) -> Tensor:
        """Return the mask of the intercepts and the columns with a nonzero weight."""
        support = (theta != 0).any(0)
        support[-self.objective.intercept_count :] = True
        return support


class CompiledWorkingSetSolver(WorkingSetSolver):
    """Gives the compiled solver its columns straight from the matrix, and reuses its residuals."""

    def _solve_subproblem(self, tol: float) -> None:
        objective, penalty = self.objective, self.objective.penalty
        problem = CompiledProblem(objective, self.columns[:-1].numpy())
        arguments = self.point.theta.numpy(), max(tol, POLISHED_TOL), np.ones(1)
        iterates = problem.solve_path(*arguments, with_residuals=True)
        if not iterates.records:
            super()._solve_subproblem(tol)
            return
        theta = torch.from_numpy(problem.expand_theta(iterates.thetas[0]))
        gradient = problem.compute_loss_gradients(iterates)[0].addcmul_(penalty.l2, theta)
        value, loss, accuracy, *_ = iterates.records[0]
        l1_term = penalty.compute_l1_term(theta)
        self._set_point(Point(theta, value, loss, accuracy, l1_term, gradient, penalty))
        self.inner, self.converged = None, max(tol, self.inactive_violation) <= self.tol
