"""Preconditioned L-BFGS, its orthant-wise form for L1 or bounds, and its CUDA graph form."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from torchlogreg.matrix.cuda.device import fetch_scalars
from torchlogreg.model.objective import Objective, Point
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.exact.line_search import LineSearchSolver
from torchlogreg.solvers.exact.preconditioners import DiagonalPreconditioner, Preconditioner
from torchlogreg.solvers.solver import Stateful, compute_dot

_MEMORY_SIZE = 8
# The preconditioner is fitted again once the objective has fallen to this fraction.
_REFIT_RATIO = 0.7


class _LbfgsMemory(Stateful):
    """The last `_MEMORY_SIZE` vectors of several series, oldest first, as contiguous matrices."""

    # The indexes are stored too, since memory alignment can change the last bit of a product.
    kept = {"start_index": "start", "end_index": "end", "entries": "entries"}

    def __init__(self, series_count: int, theta: Tensor) -> None:
        self.buffer = theta.new_empty(series_count, 2 * _MEMORY_SIZE, theta.numel())
        self.start = self.end = 0

    def __len__(self) -> int:
        return self.end - self.start

    def clear(self) -> None:
        self.start = self.end = 0

    def append(self, *vectors: Tensor) -> None:
        if self.end == self.buffer.shape[1]:
            self.buffer[:, : len(self)] = self.buffer[:, self.start :]
            self.start, self.end = 0, len(self)
        for series, vector in zip(self.buffer, vectors, strict=True):
            series[self.end] = vector
        self.end += 1
        self.start = max(self.start, self.end - _MEMORY_SIZE)

    @property
    def entries(self) -> Tensor:
        return self.buffer[:, self.start : self.end]

    @entries.setter
    def entries(self, entries: Tensor) -> None:
        self.entries.copy_(entries)


class LbfgsSolver(LineSearchSolver):
    """With `polish`, steps continue below `tol` for a limited number of iterations.

    With `is_asynchronous`, each direction's scalars are read from the device in one transfer.
    """

    method = "L-BFGS"
    kept = {
        "preconditioner": "preconditioner",
        "memory": "memory",
        "preconditioned_gradient": "scaled_gradient",
        "decrements": "decrements",
        "iterations_within_tol": "steps_within_tol",
        "next_refit": "next_refit",
        "objective_at_refit": "value_at_refit",
    }

    def __init__(
        self,
        objective: Objective,
        tol: float,
        rng: np.random.Generator,
        preconditioner: Preconditioner,
        polish: bool = False,
        is_asynchronous: bool = False,
    ) -> None:
        super().__init__(objective, tol, rng)
        self.polish, self.is_asynchronous, self.steps_within_tol = polish, is_asynchronous, 0
        self.preconditioner, self.next_refit = preconditioner, preconditioner.first_refit
        self.name = f"{self.method} with a {preconditioner.name} preconditioner"
        self.decrements: list[float] = []
        self.memory = self._build_memory()

    def _build_memory(self) -> _LbfgsMemory:
        """Return a memory for steps, gradient changes and preconditioned gradient changes."""
        return _LbfgsMemory(3, self.objective.create_zero_theta())

    def _rebuild_curvature(self) -> None:
        self.preconditioner.fit(self.objective, self.point, self.rng)
        cholesky = self.preconditioner.cholesky
        if cholesky and self._raise_precision(cholesky.smallest_pivot):
            self.preconditioner.fit(self.objective, self.point, self.rng)
        self.memory.clear()
        self.value_at_refit = self.point.value

    def update_penalty(self, penalty: Penalty) -> bool:
        objective = replace(self.objective, penalty=penalty)
        point = self.point.with_penalty(penalty)
        is_current = point.value >= _REFIT_RATIO * self.value_at_refit
        if not (is_current and self.preconditioner.update_ridge(objective)):
            return False
        self.objective, self.point, self.stalled = objective, point, False
        self.decrements, self.steps_within_tol = [], 0
        self.next_refit = self.preconditioner.first_refit
        self.memory.clear()
        self._propose_step(None, 1.0)
        return True

    def _refine_curvature(self) -> bool:
        return len(self.memory) > 0

    def _propose_step(self, previous: Point | None, length: float) -> None:
        if len(self.decrements) >= self.next_refit:
            has_outliers = self.objective.has_outliers
            self.next_refit += 20 if has_outliers else 2 * self.next_refit
            # Without outliers, the curvature changes only as much as the loss does.
            if has_outliers or self.point.value < _REFIT_RATIO * self.value_at_refit:
                self._rebuild_curvature()
                previous = None
        self.decrements.append(-self._set_direction(previous) / 2)
        gap = self._estimate_gap() / self._objective_scale
        self.steps_within_tol += gap <= self.tol
        is_polished = gap <= 1e-19 or self.steps_within_tol > 20 + len(self.decrements) * 0.6
        is_solved = gap <= self.tol and (is_polished or not self.polish)
        self.converged = is_solved or self._is_separated

    def _set_direction(self, previous: Point | None) -> float:
        """Set `direction`, and return the directional derivative of the objective along it."""
        point, pair = self.point, None
        if previous:
            step, change = point.theta - previous.theta, point.gradient - previous.gradient
            pair = (step.view(-1), change.view(-1)) if compute_dot(step, change) > 0 else None
        self.direction = self._compute_direction(pair).view_as(point.theta)
        derivative: Tensor | float = point.subgradient.reshape(-1) @ self.direction.reshape(-1)
        if self.is_asynchronous:
            end = self._compute_step_end(1.0)
            derivative, decrease = fetch_scalars(derivative, self._compute_linear_decrease(end))
            self._full_step = end, decrease
        return float(derivative)

    def _compute_direction(self, pair: tuple[Tensor, Tensor] | None) -> Tensor:
        """Store `pair`, the last step and gradient change, and return the next direction."""
        scaled_gradient = self.preconditioner(self.point.gradient).reshape(-1)
        if pair:
            self.memory.append(*pair, scaled_gradient - self.scaled_gradient)
        if pair and len(self.memory) >= 2:
            # Make the last step conjugate to the one before, as an exact line search would.
            pairs = self.memory.entries[:, -2:]
            if factor := _compute_conjugation_factor(*(pairs[0] @ pairs[1].T).view(-1).tolist()):
                pairs[:, 1].sub_(pairs[:, 0], alpha=factor)
        self.scaled_gradient: Tensor = scaled_gradient
        return _run_two_loops(self.point.gradient.view(-1), scaled_gradient, *self.memory.entries)

    def _estimate_gap(self) -> float:
        """Extrapolate the last decrements as a geometric series, since one alone is too small."""
        decrements, window = self.decrements, 2 + len(self.decrements) // 8
        if abs(decrements[-1]) <= 1e-24 * self._objective_scale:
            return 0.0
        if len(decrements) < 2 * window:
            return math.inf
        latest, earlier = sum(decrements[-window:]), sum(decrements[-2 * window : -window])
        ratio = min(abs(latest / earlier), 0.99)
        return max(abs(latest) * ratio / (1 - ratio), 2 * decrements[-1])


class OrthantWiseSolver(LbfgsSolver):
    """No step crosses zero or a bound, and the recursion runs on the weights that can move."""

    method = "orthant-wise L-BFGS"
    kept = {"free_indexes": "free_indexes", "lower_bounds": "lower", "upper_bounds": "upper"}
    preconditioner: DiagonalPreconditioner

    def _build_memory(self) -> _LbfgsMemory:
        return _LbfgsMemory(2, self.objective.create_zero_theta())

    def _compute_direction(self, pair: tuple[Tensor, Tensor] | None) -> Tensor:
        if pair:
            self.memory.append(*pair)
        theta, subgradient = self.point.theta, self.point.subgradient
        penalty, interior = self.objective.penalty, theta
        if penalty.bounds is not None:
            interior = theta.masked_fill(penalty.is_at_bound(theta), 0)
        self.free_indexes = free = torch.logical_or(interior, subgradient).view(-1).nonzero()[:, 0]
        entries = self.memory.entries
        steps, changes = entries.gather(2, free.expand(*entries.shape[:2], -1))
        usable = (torch.linalg.vecdot(steps, changes) > 0).nonzero()[:, 0]
        if len(usable) < len(steps):
            steps, changes = steps[usable], changes[usable]
        inverse = self.preconditioner.inverse.take(free)
        gradient, start = subgradient.take(free), theta.take(free)
        step = _run_two_loops(gradient, gradient * inverse, steps, changes, changes * inverse)
        _, self.lower, self.upper = penalty.take(free).compute_orthant(start, gradient)
        step.masked_fill_(torch.where(step < 0, start <= self.lower, start >= self.upper), 0)
        return theta.new_zeros(theta.numel()).index_copy_(0, free, step)

    def _compute_step_end(self, length: float) -> Tensor:
        theta, free = super()._compute_step_end(length).contiguous(), self.free_indexes
        theta.view(-1).index_copy_(0, free, theta.take(free).clamp_(self.lower, self.upper))
        return theta


class _PaddedMemory(_LbfgsMemory):
    """Always `_MEMORY_SIZE` entries, padded with leading zeros, since a graph has fixed shapes."""

    def __init__(self, series_count: int, theta: Tensor) -> None:
        self.buffer = theta.new_zeros(series_count, _MEMORY_SIZE, theta.numel())
        self.start = self.end = _MEMORY_SIZE

    def clear(self) -> None:
        self.buffer, self.start = torch.zeros_like(self.buffer), _MEMORY_SIZE

    def append(self, *vectors: Tensor) -> None:
        self.replace_buffer(_push_entry(self.buffer, torch.stack(vectors)))

    def replace_buffer(self, buffer: Tensor) -> None:
        """Store a `buffer` that has one more entry than the current one."""
        self.buffer, self.start = buffer, max(self.start - 1, 0)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        self.start = _MEMORY_SIZE - state["entries"].shape[1]
        self.entries = state["entries"]


def _push_entry(buffer: Tensor, vectors: Tensor) -> Tensor:
    return torch.cat([buffer[:, 1:], vectors[:, None]], 1)


class _NextIteration(NamedTuple):
    """The iteration that follows `point`, if the line search accepts that point."""

    point: Point
    buffer: Tensor
    # The preconditioned gradient, the direction and the end of the full step.
    vectors: Tensor
    derivative: float


class GraphLbfgsSolver(LbfgsSolver):
    """Queues the next direction after each trial point, so an iteration waits for the GPU once.

    Nearly every trial point is accepted. The direction after a rejected one is discarded.
    """

    memory: _PaddedMemory
    _next: _NextIteration | None = None

    def _build_memory(self) -> _LbfgsMemory:
        return _PaddedMemory(3, self.objective.create_zero_theta())

    def _evaluate_trial(self, theta: Tensor) -> Point:
        objective, preconditioner = self.objective, self.preconditioner
        summary, gradient = objective.queue_evaluation(theta)
        start = self.point.theta, self.point.gradient, self.scaled_gradient
        inputs = self.memory.buffer, summary, *start, theta, gradient
        compute = partial(_compute_next_iteration, preconditioner.apply)
        constants = preconditioner.get_tensors()
        if preconditioner.one_hot_groups is None:
            graph = objective.get_graph(("direction", preconditioner.name))
            buffer, vectors, summary = graph.run(compute, *inputs, constants=constants)
        else:
            buffer, vectors, summary = compute(*inputs, *constants)
        *values, curvature, derivative = summary.tolist()
        point = objective.build_point(theta, gradient, values)
        self._next = _NextIteration(point, buffer, vectors, derivative) if curvature > 0 else None
        return point

    def _set_direction(self, previous: Point | None) -> float:
        queued, self._next = self._next, None
        if previous is None or queued is None or queued.point is not self.point:
            return super()._set_direction(previous)
        self.memory.replace_buffer(queued.buffer)
        scaled_gradient, self.direction, end = queued.vectors
        self.scaled_gradient, self._full_step = scaled_gradient.view(-1), (end, -queued.derivative)
        return queued.derivative


def _compute_next_iteration(
    precondition: Callable[..., Tensor],
    buffer: Tensor,
    summary: Tensor,
    start_theta: Tensor,
    start_gradient: Tensor,
    start_scaled: Tensor,
    theta: Tensor,
    gradient: Tensor,
    *preconditioner_tensors: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `buffer` and `vectors` of a `_NextIteration` at `theta`, and a longer `summary`.

    The curvature along the last step and the derivative along the next one are appended to it.
    """
    scaled = precondition(gradient, *preconditioner_tensors)
    newest = theta - start_theta, gradient - start_gradient, scaled - start_scaled.view_as(scaled)
    buffer = _push_entry(buffer, torch.stack(newest).flatten(1))
    pairs, gradient = buffer[:, -2:], gradient.reshape(-1)
    products = pairs[0] @ pairs[1].T
    pairs[:, 1].sub_(pairs[:, 0] * _compute_conjugation_factor(*products.view(-1)))
    steps, changes, scaled_changes = buffer
    direction = _run_two_loops(gradient, scaled.reshape(-1), steps, changes, scaled_changes, True)
    summary = torch.cat([summary, products[1, 1:], (gradient @ direction)[None]])
    direction = direction.view_as(theta)
    return buffer, torch.stack([scaled, direction, theta + direction]), summary


def _compute_conjugation_factor(s0_y0: Any, s0_y1: Any, s1_y0: Any, s1_y1: Any) -> Any:
    """Return the multiple of step s0 to subtract from s1, given products with gradient changes.

    The arguments are floats, or tensors that stay on the device.
    """
    # The two cross terms are equal where the objective is quadratic.
    bound = s0_y0 * s1_y1
    is_usable = ((s0_y1 - s1_y0) ** 2 < 0.01 * bound) & (s0_y1 * s1_y0 < 0.9 * bound)
    return is_usable * (s0_y1 + s1_y0) / (2 * s0_y0 + (s0_y0 == 0))


def _run_two_loops(
    gradient: Tensor,
    scaled_gradient: Tensor,
    steps: Tensor,
    changes: Tensor,
    scaled_changes: Tensor,
    is_padded: bool = False,
) -> Tensor:
    """Return the L-BFGS direction, with each loop of the recursion as one triangular solve.

    The `scaled_` arguments are preconditioned. With `is_padded`, zero steps are ignored.
    """
    if not len(steps):
        return -scaled_gradient
    products = steps @ changes.T
    if is_padded:
        products.diagonal().add_(products.diagonal() == 0)
    alphas = solve_triangular(products, (steps @ gradient)[:, None], upper=True)[:, 0]
    residual = torch.addmv(scaled_gradient, scaled_changes.T, alphas, alpha=-1)
    residual *= products[-1, -1] / (scaled_changes[-1] @ changes[-1])
    right_side = products.diagonal() * alphas - changes @ residual
    coefficients = solve_triangular(products.T, right_side[:, None], upper=False)[:, 0]
    return residual.addmv_(steps.T, coefficients, beta=-1, alpha=-1)
