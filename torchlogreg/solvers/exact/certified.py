"""A convergence test that is valid despite outliers, and the steps that satisfy it.

A row with an extreme value can supply nearly all of a column's curvature while its loss is
negligible. Every step along that column is then tiny, and so is the Newton decrement, however far
the optimum is. The decrement bounds the gap only if the Newton step keeps every row's linearised
probabilities positive: they are then a feasible point of the dual problem. The bulk of a
column is its values without the outliers.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.standardized import Block
from torchlogreg.model.losses import CrossEntropy, Logistic
from torchlogreg.model.objective import Objective, Point
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.exact.newton_system import NewtonStep, QuadraticModel, solve_newton_system
from torchlogreg.solvers.exact.wrappers import SolverWrapper
from torchlogreg.solvers.solver import Solver, Stateful

# Values whose product with C (L1) or √C (L2) is below this cannot hide a gap from the decrement.
_SAFE_MAGNITUDE = 300
_MODERATE_MAGNITUDE = 1e5
# A bulk that the sample does not show is assumed to be at least one cell of this raw magnitude.
_SMALLEST_CELL = 1e-3
_SATURATING_LOGIT = 3.0
_MIN_ROW_CURVATURE = 0.02
_SMALLEST_TOL = 1e-10
_MAX_RELAXATIONS = 8
# The limit for `inner` where a column's bulk has less than `_MIN_BULK_FRACTION` of its variance.
_MAX_INNER_STEPS = 100
_MIN_BULK_FRACTION = 1e-5
# An outlier's logit grows by 1 in each step, up to about the logarithm of its magnitude.
_MAX_STALLED_STEPS = 120


def has_extreme_outliers(objective: Objective) -> bool:
    """Return whether outliers exceed the sampled bulk of some column by orders of magnitude."""
    standardization = objective.rows.matrix.standardization
    if standardization.bulk_statistics is None:
        return False
    variance, magnitude, _ = standardization.bulk_statistics
    squares = 1.0 if standardization.mean_squares is None else standardization.mean_squares
    return bool(((variance < _MIN_BULK_FRACTION * squares) & np.isinf(magnitude)).any())


def may_have_codes(objective: Objective) -> bool:
    """Return whether a column has extreme outliers, or large values apart from its others."""
    standardization = objective.rows.matrix.standardization
    if standardization.bulk_statistics is None:
        return False
    variance, magnitude, separation = standardization.bulk_statistics
    is_large = (variance == 0) & (magnitude > _SAFE_MAGNITUDE * standardization.inverse_scale)
    return bool(is_large.any() or separation.any()) or has_extreme_outliers(objective)


class CertifiedSolver(SolverWrapper):
    """Runs `inner`, then Newton steps on all rows until the gap is proven to be below `tol`.

    The proof is skipped where the gradient is small even for the curvature of each column's bulk.
    """

    kept = {"stalled_steps": "stalled_steps"}

    @staticmethod
    def supports_loss(loss: torch.nn.Module) -> bool:
        return type(loss) in (CrossEntropy, Logistic)

    def __init__(self, inner: Solver, objective: Objective, tol: float) -> None:
        self.inner, self.objective, self.tol = inner, objective, max(tol, _SMALLEST_TOL)
        assert objective.rows.matrix.standardization.bulk_statistics is not None
        self.name, self.bulk = inner.name, objective.rows.matrix.standardization.bulk_statistics
        self.refining, self.inner_steps, self.stalled_steps = False, 0, 0

    def step(self) -> None:
        if self.converged or self.stalled:
            return
        if self.refining:
            self._take_newton_step()
        else:
            self.inner_steps += 1
            super().step()

    def update_penalty(self, penalty: Penalty) -> bool:
        if self.point is not self.inner.point or not self.inner.update_penalty(penalty):
            return False
        self.objective, self.inner_steps = replace(self.objective, penalty=penalty), 0
        self._update_status()
        return True

    def state_dict(self) -> dict[str, Any]:
        if self.refining:
            return Solver.state_dict(self) | {"refining": True}
        return self.inner.state_dict() | {"inner_steps": self.inner_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("refining"):
            self._start_refining(state["theta"])
            Stateful.load_state_dict(self, state)
        else:
            self.inner_steps = state.get("inner_steps", 0)
            super().load_state_dict(state)

    def _update_status(self) -> None:
        self.point, self.converged, self.stalled = self.inner.point, False, False
        self.name, self.refining = self.inner.name, False
        if not (self.inner.converged or self.inner.stalled or self._is_inner_stalled()):
            return
        if self.inner.converged and self._is_gradient_small():
            self.converged = True
        elif not math.isfinite(self.point.value):
            self.stalled = True
        else:
            self._start_refining(self.point.theta)

    def _is_inner_stalled(self) -> bool:
        """Return whether to stop `inner`, whose curvature estimate cannot track outliers."""
        if self.inner_steps < _MAX_INNER_STEPS:
            return False
        return has_extreme_outliers(self.objective) or self.inner_steps >= 20 * _MAX_INNER_STEPS

    def _start_refining(self, theta: Tensor) -> None:
        self.objective = self.objective.to_float64()
        self.point = self.objective(theta)
        self.refining, self.stalled_steps = True, 0

    @property
    def _tolerance(self) -> float:
        """The absolute gap. Without a penalty, the objective may tend to zero."""
        return self.tol * (self.point.value + (1e-3 if self.objective.penalty.is_zero else 0))

    def _compute_bulk_curvature(self) -> tuple[Tensor, Tensor]:
        """Return each column's curvature without outliers, and which have only moderate outliers.

        The curvature is infinite for a column that has no outliers.
        """
        penalty, row_count = self.objective.penalty, len(self.objective.rows)
        columns = np.vstack([self.bulk, self.objective.rows.matrix.standardization.inverse_scale])
        with_intercept = np.column_stack([columns, [np.inf, 0, 0, 1]])
        variance, magnitude, separation, inverse_scale = penalty.l2.new_tensor(with_intercept)
        saturated = separation * self.point.theta.abs().amax(0) >= _SATURATING_LOGIT
        magnitude = torch.where(saturated, separation, magnitude)
        unknown = saturated | (variance == 0)
        variance = torch.where(unknown, (_SMALLEST_CELL * inverse_scale) ** 2 / row_count, variance)
        magnitude /= torch.maximum(row_count * penalty.l1, (row_count * penalty.l2).sqrt())
        # The mean curvature of a row is of the order of its loss.
        floor = variance * max(self.point.loss / 4, 1e-30)
        floor.masked_fill_(magnitude <= _SAFE_MAGNITUDE, math.inf)
        return floor, ~unknown | (magnitude <= _MODERATE_MAGNITUDE)

    def _is_gradient_small(self) -> bool:
        """Return whether the gradient bounds the gap along each column that has outliers."""
        (floor, moderate), l2 = self._compute_bulk_curvature(), self.objective.penalty.l2
        subgradient, limit = self.point.subgradient, 3 * self._tolerance
        is_uncertain = subgradient.square() / 2 / (floor + l2) > limit
        if not is_uncertain.any():
            return True
        # Larger outliers can hide a gap along a combination of columns.
        if has_extreme_outliers(self.objective) or (is_uncertain & ~moderate).any():
            return False
        # A step with a smaller decrease cannot saturate a row whose curvature is above the limit.
        limit = min(limit, _MIN_ROW_CURVATURE / (8 * len(self.objective.rows)))
        center, curvature = self._compute_unsaturated_moments()
        centered = subgradient.abs() + (center * subgradient[:, -1:]).abs()
        return not (is_uncertain & (centered.square() / 2 > limit * (curvature + l2))).any()

    def _compute_unsaturated_moments(self) -> tuple[Tensor, Tensor]:
        """Return each column's curvature-weighted mean, and the curvature about that mean.

        Only rows with at least `_MIN_ROW_CURVATURE` count.
        """
        objective, rows = self.objective, self.objective.rows
        threshold = _MIN_ROW_CURVATURE * rows.total_weight / len(rows)

        def sum_powers(block: Block) -> tuple[Tensor, ...]:
            curvatures = objective.compute_row_curvatures(block, self.point.theta)
            curvatures.masked_fill_(curvatures < threshold, 0)
            return block.matrix.compute_power_sums(curvatures)

        objective.work_counter.cell_count += 2 * objective.cells_per_pass
        sums, squares = (s / rows.total_weight for s in rows.sum(sum_powers, objective.block_size))
        center = torch.where(sums[:, -1:] > 0, sums / sums[:, -1:], 0)
        # What is left of the difference may be the rounding error of float32 sums.
        return center, ((1 - 1e-6) * squares - center * sums).clamp_min_(0)

    def _take_newton_step(self) -> None:
        start, tolerance = self.point, self._tolerance
        floor, _ = self._compute_bulk_curvature()
        model = QuadraticModel.from_theta(self.objective, start.theta)
        step = solve_newton_system(model, start.theta, floor, tolerance)
        certified, relaxed_step = self._certify_gap(model, step, floor)
        accepted = None
        if not certified and relaxed_step is not step:
            trial = self._take_step(relaxed_step, 1.0)
            accepted = trial if trial.value < start.value - max(step.decrease, tolerance) else None
        accepted = accepted or self._search_line(model, step)
        self.point = accepted or start
        improved = self.point.value < start.value - tolerance
        self.stalled_steps = 0 if improved else self.stalled_steps + 1
        self.converged = certified
        is_stalled = accepted is None or self.stalled_steps > _MAX_STALLED_STEPS
        self.stalled = is_stalled and not certified

    def _certify_gap(
        self, model: QuadraticModel, step: NewtonStep, floor: Tensor
    ) -> tuple[bool, NewtonStep]:
        """Return whether the gap is within tolerance, and the last relaxed model's step."""
        tolerance = self._tolerance
        for _ in range(_MAX_RELAXATIONS):
            if model.removed_loss + step.decrease > tolerance:
                break
            relaxed = model.drop_saturating_classes(step.logit_direction)
            if relaxed.removed_count == model.removed_count:
                return step.exact, step
            model = relaxed
            step = solve_newton_system(model, self.point.theta, floor, tolerance)
        return False, step

    def _take_step(self, step: NewtonStep, length: float) -> Point:
        theta = self.point.theta.add(step.direction, alpha=length)
        return self.objective(theta.clamp_(step.low, step.high))

    def _search_line(self, model: QuadraticModel, step: NewtonStep) -> Point | None:
        start, tolerance = self.point, self._tolerance
        limit = torch.where(step.direction < 0, step.low, step.high)
        lengths = (limit - start.theta) / step.direction
        # Up to this length no parameter is clamped. The factor puts one on its limit exactly.
        unclamped = float(lengths.masked_fill_(~(lengths > 0), math.inf).min()) * (1 + 1e-15)
        length = 1.0
        for attempt in range(50):
            trial = self._take_step(step, length)
            expected = 2 * length * step.decrease
            # Cancellation in an outlier's logit can make the objective noisy up to this level.
            slack = tolerance / 10 if expected <= tolerance else 0
            if trial.value <= start.value - 1e-4 * expected + slack:
                return trial
            if attempt == 0:
                unsaturated = model.compute_max_length(step.logit_direction)
            shorter = unsaturated if unsaturated < length else length / (4 if attempt < 8 else 100)
            length = unclamped if shorter < unclamped < length else shorter
        return None
