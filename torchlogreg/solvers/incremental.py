"""Fits a stream of batches. A quadratic approximates the summed loss of the earlier ones.

This is the online Laplace approximation: each batch minimizes its own loss, the quadratic and the
penalty, and then adds its gradient and Hessian at the new optimum to the quadratic.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor
from torch.linalg import solve_triangular

from torchlogreg.model.curvature import (
    compute_hessian_diagonal,
    compute_loss_hessian_blocks,
    estimate_hessian,
)
from torchlogreg.model.objective import Objective
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.optimizers import Batching, Optimizer
from torchlogreg.solvers.solver import Solver

# The largest full Hessian. Above it, dense columns keep a block per output up to the second size.
# Otherwise only the diagonal is stored.
_MAX_FULL_CELLS, _MAX_BLOCK_CELLS = 1 << 20, 1 << 23
# An unpenalized parameter is held near its last value with the curvature of this many rows.
# Otherwise a batch with one class would send the intercept to infinity.
_DAMPING_ROWS = 4
_LBFGS_OPTIONS = {"maxiter": 2000, "maxcor": 20, "ftol": 1e-14, "gtol": 1e-5}

# Returns a value and its gradient.
Function = Callable[[np.ndarray], tuple[float, np.ndarray]]


@dataclass
class LossHistory:
    """The derivatives of the earlier batches' summed loss, at the current coefficients."""

    gradient: np.ndarray | None = None
    # Groups of coupled parameters × size × size, or the diagonal in the shape of `gradient`.
    hessian: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class Incremental(Optimizer):
    """Its solver updates `history`, so every batch needs the same `Scaling`."""

    is_incremental = True

    history: LossHistory
    # If `history` is empty, the weight of the rows behind the initial coefficients, relative to the
    # batch. Their Hessian is then estimated from the batch.
    prior_ratio: float = 0.0

    @property
    def standardizes_columns(self) -> bool:
        return False

    def build(self, objective: Objective, batching: Batching, epochs: int, seed: int) -> Solver:
        return IncrementalSolver(objective, self.history, self.prior_ratio)


class IncrementalSolver(Solver):
    """One step fits the batch. Values and derivatives are sums over rows, not means."""

    name = "online Laplace"

    def __init__(self, objective: Objective, history: LossHistory, prior_ratio: float) -> None:
        self.objective, self.history, self.prior_ratio = objective, history, prior_ratio
        self.weight = objective.rows.total_weight
        self.l1 = self.weight * objective.penalty.l1.numpy()
        self.l2 = self.weight * objective.penalty.l2.numpy()
        coupled_count = objective.output_count if objective.family.couples_outputs else 1
        block_cells = objective.output_count * objective.width**2
        self.is_full = coupled_count * block_cells <= _MAX_FULL_CELLS
        is_dense = 2 * objective.rows.matrix.dense_width > objective.width
        self.is_diagonal = block_cells > (_MAX_BLOCK_CELLS if is_dense else _MAX_FULL_CELLS)

    def start(self, theta: Tensor) -> None:
        self.point = self.objective(theta)

    def step(self) -> None:
        history, start = self.history, self.point.theta.numpy()
        gradient, hessian = history.gradient, history.hessian
        if gradient is not None and hessian is not None and gradient.shape == start.shape:
            # A stream keeps its form of Hessian, although it may mix dense and sparse batches.
            self.is_diagonal = hessian.ndim == 2
        else:
            # At an optimum, the gradient of the loss cancels that of the penalty.
            gradient = -bool(self.prior_ratio) * (self.l2 * start + self.l1 * np.sign(start))
            hessian = self.prior_ratio * self._compute_hessian(self.point.theta)
        theta, self.converged = self._minimize(start, gradient, hessian)
        self.point, self.stalled = self.objective(torch.from_numpy(theta)), not self.converged
        batch_gradient = self.weight * self.point.gradient.numpy() - self.l2 * theta
        history.gradient = gradient + _multiply(hessian, theta - start) + batch_gradient
        history.hessian = hessian + self._compute_hessian(self.point.theta)

    def _compute_diagonal(self, theta: Tensor) -> np.ndarray:
        diagonal = compute_hessian_diagonal(self.objective, theta) - self.objective.penalty.l2
        return self.weight * diagonal.numpy()

    def _compute_hessian(self, theta: Tensor) -> np.ndarray:
        if self.is_diagonal:
            return self._compute_diagonal(theta)
        objective = self.objective
        if not self.is_full:
            return self.weight * compute_loss_hessian_blocks(objective, theta).numpy()
        hessian = estimate_hessian(objective, theta, len(objective.rows), np.random.default_rng(0))
        l2 = objective.penalty.l2
        hessian.diagonal(dim1=1, dim2=2).sub_(l2.repeat(hessian.shape[1] // len(l2)))
        return self.weight * hessian.numpy()

    def _minimize(
        self, theta: np.ndarray, gradient: np.ndarray, hessian: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Return the minimizer of the objective plus the quadratic, and whether it converged."""
        objective, result = self.objective, theta.copy()
        curvature = self._compute_diagonal(objective.create_zero_theta())
        columns = np.arange(objective.width)
        if self.is_diagonal:
            # Without cross terms, a column that is zero throughout the batch keeps its weights.
            columns = np.append(np.flatnonzero(curvature[:, :-1].any(0)), objective.width - 1)
            objective = objective.select_columns(torch.from_numpy(columns))
            hessian = hessian[:, columns]
        start, gradient, curvature = (a[:, columns] for a in (theta, gradient, curvature))
        is_free = (self.l1 + self.l2 == 0)[columns]
        damping = is_free * curvature * (_DAMPING_ROWS / len(objective.rows))
        diagonal = hessian if self.is_diagonal else hessian.diagonal(0, 1, 2).reshape(start.shape)
        diagonal = diagonal + curvature + self.l2[columns]
        diagonal[diagonal <= 0] = 1

        def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
            point, step = objective(torch.from_numpy(theta)), theta - start
            product = _multiply(hessian, step) + damping * step
            value = self.weight * (point.value - point.l1_term) + np.vdot(
                step, gradient + product / 2
            )
            return value, self.weight * point.gradient.numpy() + gradient + product

        penalty = objective.penalty
        if penalty.is_smooth and not self.is_diagonal:
            total = torch.from_numpy(hessian + self._compute_hessian(self.point.theta))
            ridge = (self.l2 + damping + 1e-10 * diagonal).reshape(len(total), -1)
            total.diagonal(dim1=1, dim2=2).add_(torch.from_numpy(ridge))
            return _minimize_whitened(evaluate, start, torch.linalg.cholesky(total))
        fitted, converged = _minimize_scaled(
            evaluate, start, diagonal**-0.5, penalty.scale_by(self.weight)
        )
        result[:, columns] = penalty.clamp_to_bounds(torch.from_numpy(fitted)).numpy()
        return result, converged


def _minimize_whitened(
    evaluate: Function, start: np.ndarray, factor: Tensor
) -> tuple[np.ndarray, bool]:
    """Minimize in the coordinates in which the Hessian `factor @ factor.mT` is the identity."""

    def solve(vector: np.ndarray, upper: bool) -> np.ndarray:
        columns = torch.from_numpy(vector).reshape(len(factor), -1, 1)
        solution = solve_triangular(factor.mT if upper else factor, columns, upper=upper)
        return solution.numpy().reshape(start.shape)

    def evaluate_whitened(variables: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluate(start + solve(variables, upper=True))
        return value, solve(gradient, upper=False).ravel()

    variables, converged = _run_lbfgs(evaluate_whitened, np.zeros(start.size), None)
    return start + solve(variables, upper=True), converged


def _minimize_scaled(
    evaluate: Function, start: np.ndarray, scale: np.ndarray, penalty: Penalty
) -> tuple[np.ndarray, bool]:
    """Minimize `evaluate` plus the L1 term of `penalty`, within its bounds, in units of `scale`."""
    # An L1 term is linear in the positive and the negative part of each parameter.
    signs = np.array([1.0, -1.0] if penalty.has_l1 else [1.0])[:, None, None]
    l1, initial = penalty.l1.numpy() * scale, signs * start / scale
    limits = np.multiply.outer([-np.inf, np.inf], np.ones(start.shape))
    limits = (limits if penalty.bounds is None else penalty.bounds.numpy() / scale)[:, None]
    if penalty.has_l1:
        initial, limits = initial.clip(0), np.hstack([limits, -limits[::-1]]).clip(0)

    def evaluate_scaled(variables: np.ndarray) -> tuple[float, np.ndarray]:
        parts = variables.reshape(initial.shape)
        value, gradient = evaluate(scale * (signs * parts).sum(0))
        return value + (l1 * parts).sum(), (signs * scale * gradient + l1).ravel()

    bounds = None if penalty.is_smooth else Bounds(*limits.reshape(2, -1))
    variables, converged = _run_lbfgs(evaluate_scaled, initial.ravel(), bounds)
    return scale * (signs * variables.reshape(initial.shape)).sum(0), converged


def _run_lbfgs(
    evaluate: Function, initial: np.ndarray, bounds: Bounds | None
) -> tuple[np.ndarray, bool]:
    result = minimize(
        evaluate, initial, jac=True, method="L-BFGS-B", bounds=bounds, options=_LBFGS_OPTIONS
    )
    # Status 2 is a line search that has reached the rounding error of the objective.
    return result.x, result.status != 1


def _multiply(hessian: np.ndarray, step: np.ndarray) -> np.ndarray:
    if hessian.ndim == 2:
        return hessian * step
    return (hessian @ step.reshape(len(hessian), -1, 1)).reshape(step.shape)
