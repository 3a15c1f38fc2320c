"""Newton's method on an explicit Hessian, which BFGS updates while that is cheaper."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cpu.coordinate_descent import run_coordinate_descent, solve_box_quadratic
from torchlogreg.matrix.cuda.device import upload
from torchlogreg.model.curvature import estimate_hessian
from torchlogreg.model.objective import Objective, Point
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.costs import CPU, ProblemProfile
from torchlogreg.solvers.exact.cholesky import Cholesky
from torchlogreg.solvers.exact.line_search import LineSearchSolver

# A fit with a larger tolerance only provides a starting point for another.
_MAX_FINAL_TOL = 1e-5
# From this many parameters, a new factorization costs more than applying each BFGS correction.
_MIN_SIZE_FOR_CORRECTIONS = 128
_MAX_ACTIVE_SET_ROUNDS = 30


class NewtonSolver(LineSearchSolver):
    """The Hessian is estimated from `sample_size` rows, and from more if progress is slow.

    With `polish`, steps continue below `tol` for as long as they reduce the gap.
    """

    kept = {
        "hessian": "hessian",
        "hessian_age": "hessian_age",
        "hessian_sample_size": "sample_size",
        "stall_count": "stall_count",
        "gap": "gap",
        "pivot": "pivot",
        "step_end": "step_end",
        "cholesky": "cholesky",
        "corrections": "corrections",
    }

    def __init__(
        self,
        objective: Objective,
        tol: float,
        rng: np.random.Generator,
        sample_size: int,
        polish: bool = False,
    ) -> None:
        super().__init__(objective, tol, rng)
        self.sample_size, self.polish, self.stall_count = sample_size, polish, 0
        self.name = "Newton" if objective.penalty.is_smooth else "proximal Newton"
        if self._is_sampled:
            self.name += " with a sampled Hessian"

    @property
    def _is_sampled(self) -> bool:
        return self.sample_size < len(self.objective.rows)

    def _rebuild_curvature(self) -> None:
        objective, theta, rng = self.objective, self.point.theta, self.rng
        self.corrections: list[list[Tensor]] | None = None
        row_count = len(objective.rows) // 6
        # The first steps from zero are too long to need every row's curvature. A small L2 term
        # replaces the curvature of a rare column that the sample misses.
        is_large = not self._is_sampled and row_count >= max(30 * theta.numel(), 10_000)
        if is_large and not hasattr(self, "hessian") and not theta[:, :-1].any():
            sample = objective.draw_sample(row_count, rng)
            self.hessian = estimate_hessian(sample, theta, row_count, rng)
            self.hessian.diagonal(dim1=1, dim2=2).add_(1 / row_count)
            self.hessian_age = 1
        else:
            self.hessian = estimate_hessian(objective, theta, self.sample_size, rng)
            self.hessian_age = 0

    def update_penalty(self, penalty: Penalty) -> bool:
        change = penalty.l2 - self.objective.penalty.l2
        diagonal = self.hessian.diagonal(dim1=1, dim2=2)
        diagonal.add_(change.repeat(self.hessian.shape[1] // len(change)))
        self.objective, self.corrections = replace(self.objective, penalty=penalty), None
        self.point, self.stalled = self.point.with_penalty(penalty), False
        self.hessian_age += 1
        self._propose_step(None, 1.0)
        return True

    def _refine_curvature(self) -> bool:
        if self.hessian_age > 0:
            return True
        was_sampled = self._is_sampled
        self.sample_size *= 8
        return was_sampled

    def _propose_step(self, previous: Point | None, length: float) -> None:
        previous_gap = self.gap if previous else math.inf
        needs_hessian = previous is not None and self._is_hessian_cheap
        if previous and not needs_hessian:
            self._apply_bfgs_update(previous)
            self._solve_step()
            is_converged = self._has_converged(previous_gap)
            needs_hessian = not is_converged and self._is_hessian_stale(previous_gap, length)
        if needs_hessian:
            self._rebuild_curvature()
        if needs_hessian or not previous:
            self._solve_step()
        self.stall_count = self.stall_count + 1 if self.tol >= self.gap > previous_gap / 2 else 0
        self.converged = self._has_converged(previous_gap) or self._is_separated
        # An outlier on the boundary between two classes can make the Hessian singular in float64.
        if self.converged and self.objective.has_outliers and self.objective.family.couples_outputs:
            self.stalled = self.pivot < 1e-12 and not self._is_separated
            self.converged = not self.stalled

    @cached_property
    def _is_hessian_cheap(self) -> bool:
        """Whether a new Hessian costs less than the calls of a BFGS update."""
        seconds = ProblemProfile(self.objective, CPU).estimate_hessian_seconds()
        return not self._is_sampled and seconds < 1.25 * CPU.call

    def _has_converged(self, previous_gap: float) -> bool:
        if not self.gap <= self.tol:
            return False
        if self.polish:
            # With an outlier, the gap is underestimated for a few steps.
            return self.gap <= 1e-21 or self.stall_count >= (2 if self.gap <= 1e-16 else 10)
        # The estimate of the gap is reliable only while it decreases quickly.
        return self.gap <= previous_gap / 6 < math.inf or self.gap <= self.tol / 1000

    def _is_hessian_stale(self, previous_gap: float, length: float) -> bool:
        """Return whether a new Hessian would cost less than the passes that it saves."""
        rate = self.gap / previous_gap if previous_gap else math.inf
        if self.hessian_age == 1 and (length < 0.3 or (rate > 0.25 and self.gap < 1e-3)):
            self.sample_size *= 4  # The Hessian was new, so its sample was too small.
        if length < 1 or rate > 0.5 or self.gap <= self.tol:
            return True
        steps_left = math.log(self.tol / self.gap) / math.log(rate) if self.tol else math.inf
        profile = ProblemProfile(self.objective)
        step_seconds = profile.pass_seconds + profile.estimate_hessian_seconds(0)
        return steps_left > 2.5 + profile.estimate_hessian_seconds(self.sample_size) / step_seconds

    def _apply_bfgs_update(self, previous: Point) -> None:
        """Make the Hessian satisfy the secant equation of the step from `previous`."""
        block_count = len(self.hessian)
        step = (self.point.theta - previous.theta).view(block_count, 1, -1)
        change = (self.point.gradient - previous.gradient).view(block_count, 1, -1)
        vectors = torch.cat([change, step @ self.hessian], 1)
        curvatures = vectors @ step.mT
        is_usable = (curvatures[:, :1] > 1e-6 * curvatures[:, 1:]) & (curvatures[:, 1:] > 0)
        factors = curvatures.reciprocal().masked_fill_(~is_usable, 0)
        factors[:, 1].neg_()
        self.hessian.baddbmm_(vectors.mT, vectors * factors)
        self.hessian_age += 1
        if self.corrections is not None and step.shape[2] >= _MIN_SIZE_FOR_CORRECTIONS:
            self.corrections.append([step, change, factors[:, :1].clone()])
        else:
            self.corrections = None

    def _solve_step(self) -> None:
        """Set `direction`, `gap` and `pivot` from the current Hessian."""
        is_smooth = self.objective.penalty.is_smooth
        self.pivot = self._solve_smooth() if is_smooth else self._solve_lasso()
        if self._raise_precision(self.pivot):
            self._rebuild_curvature()
            self._solve_step()

    def _set_step_end(self, theta: Tensor) -> None:
        self.step_end = theta.reshape(self.point.theta.shape)
        self.direction = self.step_end - self.point.theta
        self._full_step = self._compute_step(1.0)
        self.gap = max(self._full_step[1], 0) / 2 / self._objective_scale

    def _compute_step_end(self, length: float) -> Tensor:
        # A full step must end exactly on a bound, which `theta + direction` may miss by rounding.
        return self.step_end if length == 1 else super()._compute_step_end(length)

    def _solve_smooth(self) -> float:
        """Run the two-loop recursion over the `corrections` since the last factorization."""
        if self.corrections is None:
            self.cholesky, self.corrections = Cholesky(self.hessian), []
        point, alphas = self.point, []
        residual = point.gradient.view(len(self.hessian), 1, -1)
        for step, change, rho in reversed(self.corrections):
            alphas.append(rho * (step @ residual.mT))
            residual = residual - alphas[-1] * change
        solution = self.cholesky.solve(residual)
        for step, change, rho in self.corrections:
            solution = solution + (alphas.pop() - rho * (change @ solution.mT)) * step
        self._set_step_end(point.theta - solution.reshape(point.theta.shape))
        return self.cholesky.smallest_pivot

    def _solve_lasso(self) -> float:
        theta, penalty = self.point.theta, self.objective.penalty.host_copy
        gradient, start = torch.stack([self.point.gradient, theta]).cpu()
        block_indexes = torch.arange(theta.numel()).view(len(self.hessian), -1)
        tol = 1e-3 if self.tol > _MAX_FINAL_TOL else 1e-4
        lassos = [
            _LassoSubproblem(block, gradient.take(i), start.take(i), penalty.take(i), tol)
            for block, i in zip(self.hessian.cpu(), block_indexes, strict=True)
        ]
        self._set_step_end(upload(np.concatenate([lasso.x for lasso in lassos]), theta.device))
        if self.gap <= self.tol <= _MAX_FINAL_TOL:
            for lasso in lassos:
                lasso.polish_solution()
            self._set_step_end(upload(np.concatenate([lasso.x for lasso in lassos]), theta.device))
        return min(lasso.smallest_pivot for lasso in lassos)


class _LassoSubproblem:
    """Finds the `x` within bounds that minimizes `g·s + sᵀHs / 2 + l1·|x|`, where `s = x - θ`.

    Coordinate descent finds the weights at zero or a bound, but is so slow on correlated columns
    that it can appear converged. An active-set solve then computes the other weights exactly.
    """

    def __init__(
        self, hessian: Tensor, gradient: Tensor, theta: Tensor, penalty: Penalty, tol: float
    ) -> None:
        self.hessian, self.l1, self.bounds = hessian, penalty.l1.numpy(), penalty.get_bounds_array()
        self.gradient, self.x = (vector.numpy().copy() for vector in (gradient, theta))
        self.smallest_pivot, self.is_exact = 1.0, False
        # About as many sweeps as a linear solve costs, including its call overhead.
        self.max_sweeps = 10 + len(theta) // 6 + min(1_500_000 // len(theta) ** 2, 200)
        self._solve_to(tol)

    def polish_solution(self) -> None:
        """Solve to 1e-8, which slow convergence cannot reach within `max_sweeps`."""
        if not self.is_exact:
            self._solve_to(1e-8)

    def _solve_to(self, tol: float) -> None:
        if self._run_sweeps(self.max_sweeps, tol) != self.max_sweeps:
            return
        for _ in range(_MAX_ACTIVE_SET_ROUNDS):
            self._solve_free_weights()
            is_fixed = ~self._compute_free_mask()
            fixed_weights = self.x[is_fixed]
            self._run_sweeps(1, 0.0)
            if (self.x[is_fixed] == fixed_weights).all():
                break
            self._run_sweeps(3, 0.0)
        self.is_exact = True

    def _run_sweeps(self, max_sweeps: int, tol: float) -> int:
        arrays = self.hessian.numpy(), self.gradient, self.l1, self.bounds, self.x
        return run_coordinate_descent(*arrays, max_sweeps, tol)

    def _compute_free_mask(self) -> np.ndarray:
        is_interior = (self.bounds[0] < self.x) & (self.x < self.bounds[1])
        return is_interior & ((self.x != 0) | (self.l1 == 0))

    def _solve_free_weights(self) -> None:
        support = np.flatnonzero(self._compute_free_mask())
        if not len(support):
            return
        index = torch.from_numpy(support)
        rows = self.hessian.index_select(0, index)
        cholesky = Cholesky(rows.index_select(1, index)[None], 1e-13)
        self.smallest_pivot = cholesky.smallest_pivot
        start, box = self.x[support], self.bounds.take(support, 1)
        l1_gradient = np.sign(start) * self.l1[support]
        np.maximum(box[0], 0, out=box[0], where=l1_gradient > 0)
        np.minimum(box[1], 0, out=box[1], where=l1_gradient < 0)
        # Undo the factor's scaling, so that a weight can equal its bound exactly.
        upper = (cholesky.lower[0].mT / cholesky.scale).contiguous().numpy()
        end, right_side = start.copy(), -(self.gradient[support] + l1_gradient)
        solve_box_quadratic(upper, right_side, end, box, np.empty_like(end))
        self.x[support] = end
        self.gradient += (torch.from_numpy(end - start) @ rows).numpy()
