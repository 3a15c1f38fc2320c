"""The quadratic model of the cross-entropy, and its Newton step by conjugate gradients.

A missing-value code in several columns of the same rows gives the Hessian a condition number
beyond float64. Products with the rows still resolve every direction, so the explicit Hessian is
only a preconditioner.

A sigmoid output is treated as a softmax over the logits `(z, 0)`, so per-row tensors have the shape
classes × rows × groups: 2 × rows × outputs for sigmoid heads, outputs × rows × 1 for softmax.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchlogreg.matrix.standardized import Block
from torchlogreg.model.families import Family
from torchlogreg.model.objective import Objective
from torchlogreg.runtime.partitions import Partitions
from torchlogreg.solvers.costs import MAX_HESSIAN_CELLS, ProblemProfile
from torchlogreg.solvers.exact.cholesky import Cholesky
from torchlogreg.solvers.solver import compute_dot

# A class is saturating in a row if the linearised step removes over this share of its probability.
_SATURATING_SHARE = 0.5
# A class this many logits below a row's best adds no usable curvature.
_SATURATED_MARGIN = 30.0
_MAX_ITERATIONS = 500
_MAX_ACTIVE_SET_ROUNDS = 10
# An explicit Hessian is used if it costs at most this many passes.
_HESSIAN_PASSES = 200
# Relative to the bulk's curvature. It bounds the step along exactly collinear columns.
_DAMPING = 1e-12
# The rounding error of a gradient entry, relative to the root of its curvature.
_GRADIENT_NOISE = 1e-14


@dataclass(frozen=True)
class _BlockModel:
    """Sums over classes omit the most probable one, whose rounding error would dominate."""

    objective: Objective
    block: Block
    logits: Tensor
    # The weighted loss and the number of classes that `drop_saturating_classes` has removed.
    removed_loss: float = 0.0
    removed_count: int = 0

    @cached_property
    def top_class(self) -> Tensor:
        return self.logits.max(0, keepdim=True).indices

    @cached_property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(0)

    def compute_gradient(self) -> Tensor:
        target = self.objective.encode_target(self.block)
        if self.objective.family.couples_outputs:
            classes = torch.arange(len(self.logits), device=target.device)
            observed = (classes[:, None] == target).double()[:, :, None]
        else:
            observed = torch.stack([target, 1 - target])
        return self._sum_rows(self.probabilities - observed)

    def multiply_hessian(self, step: Tensor) -> Tensor:
        return self._sum_rows(self.probabilities * self._compute_relative_change(step))

    def compute_diagonal(self) -> Tensor:
        return self.block.matrix.compute_power_sums(self._compute_curvatures())[1]

    def compute_hessian(self) -> Tensor:
        curvatures = self._compute_curvatures()
        if not self.objective.family.couples_outputs:
            return self.block.matrix.compute_gram(curvatures)
        probabilities = self.probabilities[:, :, 0].T

        def compute_cross_curvatures(output: int) -> Tensor:
            cross = self.block.apply_weights(probabilities * -probabilities[:, output, None])
            cross[:, output] = curvatures[:, output]
            return cross

        outputs = len(self.logits)
        factors = map(compute_cross_curvatures, range(outputs))
        return self.objective.compute_joint_gram(self.block.matrix, factors)[None]

    def drop_saturating_classes(self, step: Tensor) -> "_BlockModel":
        saturating = self._compute_relative_change(step) < -_SATURATING_SHARE
        saturating &= self.probabilities > 0
        removed = -torch.log1p(-(self.probabilities * saturating).sum(0).clamp_max(1))
        loss = self.removed_loss + float(self.block.apply_weights(removed).sum())
        logits = self.logits.masked_fill(saturating, -math.inf)
        count = self.removed_count + int(saturating.sum())
        return _BlockModel(self.objective, self.block, logits, loss, count)

    def compute_max_length(self, step: Tensor) -> float:
        margin = self.logits.gather(0, self.top_class) - self.logits
        approach = self._compute_logit_change(step)
        # A large margin is only known to a relative precision, so it is closed in several steps.
        distance = margin - (1e-8 * margin).clamp_min(_SATURATED_MARGIN / 2)
        blocking = (margin > _SATURATED_MARGIN) & (approach > margin)
        return float(torch.where(blocking, distance / approach, 1.0).min())

    def _compute_logit_change(self, step: Tensor) -> Tensor:
        change = _arrange_by_class(self.block.matrix.matmul(step), self.objective.family)
        return change - change.gather(0, self.top_class)

    def _compute_relative_change(self, step: Tensor) -> Tensor:
        """Return the first-order change of each log-probability."""
        change = self._compute_logit_change(step)
        return change - (self.probabilities * change).sum(0)

    def _compute_curvatures(self) -> Tensor:
        others = self.probabilities.scatter(0, self.top_class, 0.0)
        complement = (1 - others).scatter_(0, self.top_class, others.sum(0, keepdim=True))
        return self._weigh_by_output(self.probabilities * complement)

    def _sum_rows(self, factors: Tensor) -> Tensor:
        """Return `Fᵀ·X` for `factors` that sum to zero over the classes."""
        factors.scatter_(0, self.top_class, 0.0)
        factors.scatter_(0, self.top_class, -factors.sum(0, keepdim=True))
        return self.block.matrix.rmatmul(self._weigh_by_output(factors))

    def _weigh_by_output(self, by_class: Tensor) -> Tensor:
        is_coupled = self.objective.family.couples_outputs
        return self.block.apply_weights(by_class[:, :, 0].T if is_coupled else by_class[0])


def _arrange_by_class(logits: Tensor, family: Family) -> Tensor:
    if family.couples_outputs:
        return logits.T[:, :, None]
    return torch.stack([logits, torch.zeros_like(logits)])


@dataclass(frozen=True)
class QuadraticModel:
    """The model of the mean loss, without the penalty. Every rank must call each method."""

    objective: Objective
    blocks: Partitions[_BlockModel]

    @classmethod
    def from_theta(cls, objective: Objective, theta: Tensor) -> "QuadraticModel":
        objective.work_counter.cell_count += objective.cells_per_pass

        def build_block_model(block: Block) -> _BlockModel:
            logits = _arrange_by_class(block.compute_logits(theta), objective.family)
            return _BlockModel(objective, block, logits)

        return cls(objective, objective.rows.partitions.map(build_block_model))

    @cached_property
    def gradient(self) -> Tensor:
        return self._compute_mean(_BlockModel.compute_gradient)

    @cached_property
    def diagonal(self) -> Tensor:
        """The Hessian's diagonal, shaped like the parameters."""
        return self._compute_mean(_BlockModel.compute_diagonal).clamp_min_(0)

    @cached_property
    def hessian(self) -> Tensor:
        """One matrix for each sigmoid output, or a single one for softmax."""
        return self._compute_mean(_BlockModel.compute_hessian)

    @cached_property
    def removed_loss(self) -> float:
        (total,) = self.blocks.sum(lambda block: (block.removed_loss,))
        return float(total) / self.objective.rows.total_weight

    @cached_property
    def removed_count(self) -> int:
        return int(self.blocks.sum(lambda block: (block.removed_count,))[0])

    def multiply_hessian(self, step: Tensor) -> Tensor:
        """Return `H·step`, which is accurate even in directions that `hessian` rounds away."""
        return self._compute_mean(lambda block: block.multiply_hessian(step))

    def drop_saturating_classes(self, step: Tensor) -> "QuadraticModel":
        """Return the model of a lower bound on the loss, which is `removed_loss` below it here.

        Each row's softmax loses the classes whose probability `step` drives towards zero, since
        their curvature vanishes along the step.
        """
        self.objective.work_counter.cell_count += self.objective.cells_per_pass
        blocks = self.blocks.map(lambda block: block.drop_saturating_classes(step))
        return QuadraticModel(self.objective, blocks)

    def compute_max_length(self, step: Tensor) -> float:
        """Return the length, at most 1, at which `step` first unsaturates a class."""
        self.objective.work_counter.cell_count += self.objective.cells_per_pass
        return self.blocks.map_reduce(lambda block: block.compute_max_length(step), min)

    def _compute_mean(self, compute_sum: Callable[[_BlockModel], Tensor]) -> Tensor:
        self.objective.work_counter.cell_count += self.objective.cells_per_pass
        (total,) = self.blocks.sum(lambda block: (compute_sum(block),))
        return total / self.objective.rows.total_weight


class NewtonStep(NamedTuple):
    direction: Tensor
    # `direction`, less any shift common to all softmax classes.
    logit_direction: Tensor
    # The decrease of the objective that the model predicts.
    decrease: float
    # The box in which the L1 term is linear and the bounds hold.
    low: Tensor
    high: Tensor
    # Whether the system was solved to the tolerance, so that no step decreases the model more.
    exact: bool


def solve_newton_system(
    model: QuadraticModel, theta: Tensor, curvature_floor: Tensor, tolerance: float
) -> NewtonStep:
    """Return the Newton step from `theta`, accurate to the absolute gap `tolerance`.

    A parameter at zero (under L1) or at a bound moves only in a feasible direction. The limits of
    all other parameters are ignored, which can only overestimate `decrease`.
    """
    penalty = model.objective.penalty
    gradient = model.gradient + penalty.l2 * theta
    is_at_kink = penalty.is_at_bound(theta) | ((theta == 0) & (penalty.l1 > 0))
    subgradient = penalty.compute_subgradient(theta, gradient)
    free = ~is_at_kink | (subgradient != 0)
    for round_index in range(_MAX_ACTIVE_SET_ROUNDS):
        l1_gradient, low, high = penalty.compute_orthant(theta, subgradient)
        system = _ReducedSystem(model, free, curvature_floor)
        right_side = -system.reduce_gradient(model.gradient, penalty.l2 * theta + l1_gradient)
        solution, exact = system.solve(right_side, tolerance)
        logit_direction, direction = system.expand_solution(solution)
        decrease = compute_dot(right_side, solution) / 2
        step = NewtonStep(direction, logit_direction, decrease, low, high, exact)
        blocked = torch.where(direction < 0, theta <= low, theta >= high) & (direction != 0)
        if blocked.any():
            free &= ~blocked
            continue
        if free.all():
            return step
        # The gradient after the step decides which of the fixed parameters should move too.
        predicted = gradient + model.multiply_hessian(logit_direction)
        remaining = penalty.compute_subgradient(theta, predicted).masked_fill_(free, 0)
        if system.bound_decrease(remaining) <= tolerance / 10:
            return step
        if step.decrease > tolerance and round_index >= 2:
            break
        subgradient = torch.where(free, subgradient, remaining)
        free |= remaining != 0
    return step._replace(exact=False)


class _ReducedSystem:
    """`H·u = b` over the `free` parameters.

    The softmax loss is constant along a shift of one column's weights in all classes. Where all of
    them are free, the entry of the class with the most curvature represents that shift, and the
    other entries are relative to it, so that the loss's rounding errors cannot reach the shift.
    """

    def __init__(self, model: QuadraticModel, free: Tensor, curvature_floor: Tensor) -> None:
        self.model, self.free, self.l2 = model, free, model.objective.penalty.l2
        self.is_shift = torch.zeros_like(free)
        if model.objective.family.is_shift_invariant:
            max_class = model.diagonal.max(0, keepdim=True).indices
            self.is_shift.scatter_(0, max_class, free.all(0, keepdim=True))
        self.in_loss = free & ~self.is_shift
        ridge = torch.where(self.is_shift, len(free) * self.l2, self.l2)
        min_floor = 1e-18 * curvature_floor.clamp_max(1)
        floor = model.diagonal.minimum(curvature_floor).maximum(min_floor)
        self.floor = floor + self.l2
        self.damping = _DAMPING * floor
        # A column whose bulk lies far from its centre moves together with the intercept.
        self.damping[:, -1] *= _DAMPING
        self.added_diagonal = ridge + self.damping
        self.noise = _GRADIENT_NOISE * model.diagonal.sqrt()

    def reduce_gradient(self, loss_part: Tensor, penalty_part: Tensor) -> Tensor:
        """Return the gradient by `u`, given the loss's and the penalty's by the parameters."""
        total = torch.where(self.is_shift, penalty_part.sum(0), loss_part + penalty_part)
        return total.masked_fill_(~self.free, 0)

    def expand_solution(self, solution: Tensor) -> tuple[Tensor, Tensor]:
        """Return the change of the parameters without the shifts, and with them."""
        relative = solution * self.in_loss
        return relative, relative + (solution * self.is_shift).sum(0)

    def bound_decrease(self, residual: Tensor) -> float:
        """Bound the decrease that `residual` allows, taking `floor` as the diagonal Hessian."""
        return float(((residual.abs() - self.noise).clamp_min_(0).square() / self.floor).sum()) / 2

    def solve(self, right_side: Tensor, tolerance: float) -> tuple[Tensor, bool]:
        precondition = self._build_preconditioner()
        solution, residual = torch.zeros_like(right_side), right_side
        search = precondition(residual)
        residual_norm, decrease = compute_dot(residual, search), 0.0
        for _ in range(_MAX_ITERATIONS):
            relative, direction = self.expand_solution(search)
            loss_product = self.model.multiply_hessian(relative)
            product = self.reduce_gradient(loss_product, self.l2 * direction)
            product.addcmul_(self.damping, search)
            curvature = compute_dot(search, product)
            if not curvature > 0:
                break
            length = residual_norm / curvature
            solution, residual = solution + length * search, residual - length * product
            decrease += length * residual_norm / 2
            if self.bound_decrease(residual) <= tolerance / 100:
                break
            preconditioned = precondition(residual)
            previous_norm, residual_norm = residual_norm, compute_dot(residual, preconditioned)
            # Far from the optimum, an approximate step makes as much progress as the exact one.
            if decrease > 100 * tolerance and residual_norm <= 1e-4 * decrease:
                break
            search = preconditioned + residual_norm / previous_norm * search
        return solution, self.bound_decrease(residual) <= tolerance / 100

    def _build_preconditioner(self) -> Callable[[Tensor], Tensor]:
        profile = ProblemProfile(self.model.objective)
        is_within_budget = (
            profile.estimate_hessian_seconds() <= _HESSIAN_PASSES * profile.pass_seconds
        )
        if not is_within_budget or profile.hessian_cell_count > MAX_HESSIAN_CELLS:
            diagonal = self.model.diagonal * self.in_loss + self.added_diagonal
            return lambda residual: residual / diagonal
        groups = len(self.model.hessian)
        in_loss = self.in_loss.view(groups, 1, -1)
        hessian = self.model.hessian * (in_loss & in_loss.mT)
        hessian.diagonal(dim1=1, dim2=2).add_(self.added_diagonal.view(groups, -1))
        factors = Cholesky(hessian)
        return lambda residual: factors.solve(residual.view(groups, 1, -1)).reshape(residual.shape)
