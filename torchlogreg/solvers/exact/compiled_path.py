"""A regularization path by the compiled solver, which under L1 sees only the likely columns."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from torchlogreg.model.objective import Objective
from torchlogreg.solvers.exact.compiled import CompiledProblem

# The limit on the parameters that one call returns.
_MAX_BATCH_CELLS = 1_000_000
# The strengths that are solved on one set of columns, whose gradients then share a pass.
_SCREENED_BATCH_SIZE = 8
# A column is selected if its gradient is this fraction of the L1 strength at the end of the batch.
_SELECTION_FRACTION = 0.9
_MIN_NEW_COLUMNS = 400


class PathSegment(NamedTuple):
    """The optima at consecutive strengths."""

    # Strengths × outputs × parameters.
    thetas: np.ndarray
    # As in `Iterates`.
    records: list[list[float]]


def solve_whole_path(
    objective: Objective, theta: np.ndarray, strengths: np.ndarray, tol: float, max_steps: int
) -> Iterator[PathSegment]:
    """Solve at `strengths` times the penalty, up to the first fit that does not converge."""
    problem, batch_size = CompiledProblem(objective), max(1, _MAX_BATCH_CELLS // theta.size)
    for start in range(0, len(strengths), batch_size):
        batch = strengths[start : start + batch_size]
        iterates = problem.solve_path(theta, tol, batch, max_steps)
        if len(thetas := problem.expand_theta(iterates.thetas)):
            yield PathSegment(thetas, iterates.records)
        if len(thetas) < len(batch):
            return
        theta = thetas[-1]


def solve_screened_path(
    objective: Objective, theta: np.ndarray, strengths: np.ndarray, tol: float, max_steps: int
) -> Iterator[PathSegment]:
    """Do `solve_whole_path` on subsets of the columns, and check the others' optimality."""
    start = torch.from_numpy(theta)
    gradient = objective(start).gradient - objective.penalty.l2 * start
    (scores,) = _compute_entry_strengths(objective, gradient[None])
    is_varying = objective.rows.matrix.standardization.inverse_scale != 0
    is_required = np.zeros(len(scores), bool)
    while len(strengths):
        batch = strengths[:_SCREENED_BATCH_SIZE]
        is_required |= theta[:, :-1].any(0) | np.isinf(scores)
        others = np.where(is_required, 0, scores)
        # The batch is shortened, and then its columns are limited, to at most triple the support.
        count = min(max(2 * int(is_required.sum()), _MIN_NEW_COLUMNS), len(others) - 1)
        floor = np.partition(others, -count - 1)[-count - 1]
        batch = batch[: max(1, np.count_nonzero(batch >= 0.8 * floor))]
        threshold = max(_SELECTION_FRACTION * batch.min(), floor)
        is_selected = (is_required | (others > threshold)) & is_varying
        if not (is_selected & ~is_required).any():  # Ties at `floor` would exclude every column.
            is_selected |= (others >= threshold) & is_varying
        problem = CompiledProblem(objective, np.flatnonzero(is_selected))
        iterates = problem.solve_path(theta, tol, batch, max_steps, with_residuals=True)
        if not iterates.records:
            return
        all_scores = _compute_entry_strengths(objective, problem.compute_loss_gradients(iterates))
        is_violated = (all_scores > batch[: len(all_scores), None]) & ~is_selected
        solved_count = int(np.argmax(np.append(is_violated.any(1), True)))
        thetas = problem.expand_theta(iterates.thetas[: solved_count + 1])
        if solved_count:
            yield PathSegment(thetas[:solved_count], iterates.records[:solved_count])
        theta, strengths = thetas[-1], strengths[solved_count:]
        scores = all_scores[len(thetas) - 1 :].max(0)
        # Without progress the selection only grows, so the loop ends.
        is_required = is_selected & (solved_count == 0)


def _compute_entry_strengths(objective: Objective, gradients: torch.Tensor) -> np.ndarray:
    """Return the strength below which a weight of each column leaves zero, for each gradient."""
    projected = objective.penalty.project_gradient(objective.create_zero_theta(), gradients)
    sizes, l1 = np.abs(projected.numpy()[:, :, :-1]).max(1), objective.penalty.l1.numpy()[:-1]
    is_free = (l1 == 0) & (objective.rows.matrix.standardization.inverse_scale != 0)
    return np.where(is_free, np.inf, sizes / np.where(l1 > 0, l1, 1))
