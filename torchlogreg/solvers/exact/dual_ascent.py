"""Coordinate ascent on the dual of the L2-penalized hinge loss, stopped by the duality gap."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cpu.dual import DualBuffers, run_dual_ascent
from torchlogreg.matrix.cpu.matrix import CpuMatrix
from torchlogreg.model.objective import Objective
from torchlogreg.solvers.solver import Solver

# The work of one step, in passes. All but the first visit only the rows that still change.
_SWEEP_COUNT = 4
_MIN_ROW_VISITS = 20_000


def compute_column_leverages(objective: Objective, mean_squares: np.ndarray) -> np.ndarray:
    """Return each column's share of the mean change of a row's margin per unit of its multiplier.

    The number of sweeps to convergence grows with their sum, divided by the row count.
    """
    return mean_squares / np.maximum(objective.penalty.l2[:-1].numpy(), 1e-300)


class DualAscentSolver(Solver):
    """Runs on the CPU kernels. `choice.should_solve_dual` states the requirements."""

    name = "coordinate ascent on the dual"
    kept = {
        "point": "point",
        "multipliers": "multipliers",
        "weights": "weights",
        "intercepts": "intercepts",
    }
    rng: np.random.Generator

    def __init__(self, objective: Objective, tol: float, rng: np.random.Generator) -> None:
        self.objective, self.tol, self.rng = objective.to_float64(), tol, rng
        block = self.objective.rows.all_rows
        self.matrix, targets = cast(CpuMatrix, block.matrix), block.target_buffers
        standardization = self.matrix.standardization
        scale, self.has_intercept = standardization.inverse_scale, standardization.intercept
        assert standardization.mean_squares is not None
        self.signs = np.ascontiguousarray(2 * objective.encode_target(block).numpy().T - 1)
        self.margins = 1 - self.signs * (targets.offset if len(targets.offset) else 0)
        row_weights = targets.weight if len(targets.weight) else np.ones(len(block))
        self.upper_bounds, self.leverages = row_weights / block.total_weight, np.zeros(len(block))
        # The kernel reads sparse columns in raw units, and dense ones standardized.
        is_raw, l2 = self.matrix.sparse_column_mask, objective.penalty.l2[:-1].numpy()
        self.scale = np.where(is_raw, scale, 1)
        self.center = np.where(is_raw, standardization.center, 0)
        inverse_l2 = np.divide(self.scale**2, l2, np.zeros(len(l2)), where=scale != 0)
        leverage = compute_column_leverages(objective, standardization.mean_squares).sum()
        leverage = float(leverage) / len(block)
        self.inverse_l2 = np.append(inverse_l2, self.has_intercept * leverage * len(block) / 10)

    def start(self, theta: Tensor) -> None:
        """Start at zero multipliers. They determine the weights, so `theta` only sets `point`."""
        self.point = self.objective(theta)
        self.multipliers, self.weights = np.zeros(self.signs.shape), np.zeros(theta.shape)
        self.intercepts = np.zeros(len(theta))

    def step(self) -> None:
        row_count, tile = len(self.matrix), self.matrix.get_workspace(1).tile
        visit_count = max(_SWEEP_COUNT * row_count, _MIN_ROW_VISITS)
        for k, weights in enumerate(self.weights):
            by_row = self.multipliers[k], self.signs[k], self.margins[k], self.upper_bounds
            dual = DualBuffers(*by_row, self.leverages, weights, self.inverse_l2)
            order = self.rng.permutation(row_count)
            self.intercepts[k] = run_dual_ascent(
                self.matrix.buffers, dual, order, tile, self.intercepts[k], visit_count
            )
        self.objective.work_counter.cell_count += self.objective.cells_per_pass * len(self.weights)
        slopes, theta = self.weights[:, :-1], np.zeros(self.weights.shape)
        np.divide(slopes, self.scale, theta[:, :-1], where=self.scale != 0)
        theta[:, -1] = self.intercepts + slopes @ self.center
        point = self.objective(torch.from_numpy(theta))
        # At the optimum the multipliers of the two classes cancel. The excess is the negated
        # gradient by the intercept.
        excess = np.einsum("ki,ki->k", self.multipliers, self.signs) * self.has_intercept
        dual_value = np.einsum("ki,ki", self.multipliers, self.margins) - (point.value - point.loss)
        gap = point.value - dual_value + self.intercepts @ excess + np.abs(excess).sum() * 0.1
        subgradient = torch.from_numpy(-np.outer(excess, np.append(-self.center * self.scale, 1)))
        self.point = replace(point, gradient=subgradient)
        self.converged = gap <= self.tol * point.value
