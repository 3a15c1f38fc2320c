"""Solves a small problem, or a whole path of them, in one call of a CPU kernel."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cpu import newton
from torchlogreg.matrix.cpu.buffers import allocate_aligned, round_up
from torchlogreg.matrix.cpu.columns import LANES, Columns, transpose_csr, transpose_dense
from torchlogreg.matrix.cpu.matrix import view_read_only
from torchlogreg.matrix.matrix import Matrix
from torchlogreg.model.objective import Objective, Point
from torchlogreg.solvers.solver import Solver

MAX_STEPS = 40
MAX_FACTOR_SIZE = 320
# The relative gap at which the coefficients are exact to about float64 precision.
POLISHED_TOL = 1e-20
# The first step has a Cholesky factor if that costs at most this many Hessian products.
_INITIAL_FACTOR_PRODUCTS = 12.0
_UNIT_STRENGTH, _NO_RESIDUALS = np.ones(1), np.empty((0, 0, 0))
_NO_INDICES, _NO_VALUES = np.empty(0, np.uint32), np.empty(0)


def copy_columns(matrix: Matrix, columns: np.ndarray) -> tuple[Columns, np.ndarray]:
    """Return the sorted `columns` of a matrix in the kernels' layout, and in the copy's order."""
    design, standardization = matrix.copy_to_host(), matrix.standardization
    first = design.dense.shape[1]
    count = int(columns.searchsorted(first)) if design.sparse else len(columns)
    cells, indexes = design.dense, columns[:count]
    center, scale = standardization.center[indexes], standardization.inverse_scale[indexes]
    if not (cells.dtype == np.float64 and cells.flags.c_contiguous and cells.flags.aligned):
        cells, indexes = cells[:, indexes].astype(np.float64, "C"), np.arange(count)
    dense = allocate_aligned((count, round_up(len(design), 16)), np.float64, np.empty)
    transpose_dense(view_read_only(cells), indexes, center, scale, dense)
    indptr = np.zeros(len(columns) + 1, np.uint32)
    if not (csr := design.sparse):
        return Columns(dense, indptr, _NO_INDICES, _NO_VALUES), columns
    indices, positions = csr.indices.astype(np.intp), np.full(csr.width, -1)
    sizes = np.bincount(indices, None, csr.width)[columns[count:] - first]
    # Among columns of equal size, the processor predicts where each column's loop ends.
    order = np.minimum(sizes, 255).astype(np.uint8).argsort(kind="stable")
    columns = np.concatenate([columns[:count], columns[count:][order]])
    positions[columns[count:] - first] = np.arange(count, len(columns))
    indptr[count + 2 :] = sizes[order][:-1].cumsum()
    out = Columns(dense, indptr, np.empty(sizes.sum(), np.uint32), np.empty(sizes.sum()))
    values = np.ones(len(indices)) if csr.values is None else csr.values.astype(np.float64)
    scale = standardization.inverse_scale[columns]
    transpose_csr(csr.indptr.astype(np.intp), indices, values, positions, scale, out)
    return out, columns


class Iterates(NamedTuple):
    """The kernel's output, with an entry per step or per strength."""

    thetas: np.ndarray
    # The objective, loss, accuracy, optimality and step count.
    records: list[list[float]]
    # The derivatives of the mean loss by the logits, if they were requested.
    residuals: np.ndarray


class CompiledProblem:
    """A copy of `columns` of a cross-entropy `objective`; by default, of all that vary."""

    def __init__(self, objective: Objective, columns: np.ndarray | None = None) -> None:
        block = objective.rows.sample_rows
        matrix, targets = block.matrix, block.target_buffers
        basis, row_count, output_count = matrix.standardization, len(block), objective.output_count
        self.objective, self.has_intercept = objective, bool(basis.intercept)
        columns = (basis.inverse_scale != 0).nonzero()[0] if columns is None else columns
        self.X, self.columns = copy_columns(matrix, columns)
        # The kernel's sparse columns are not centered, so its intercept absorbs their centers.
        self.shift = None
        if matrix.design.sparse:
            self.shift = (basis.center * basis.inverse_scale * matrix.sparse_column_mask)[
                self.columns
            ]
        vectors = allocate_aligned((10, output_count, self.X.dense.shape[1]), np.float64)
        target, weight = vectors[0, : targets.target.shape[1]], vectors[1, :1]
        self.rows = newton.RowVectors(target, weight, *vectors[2:])
        target[:, :row_count] = targets.target.T
        row_weight = targets.weight if len(targets.weight) else 1.0
        weight[0, :row_count] = row_weight / objective.rows.total_weight
        if len(targets.offset):
            self.rows.offset[:, :row_count] = targets.offset

    def solve_path(
        self,
        theta: np.ndarray,
        tol: float,
        strengths: np.ndarray | None = None,
        max_steps: int = MAX_STEPS,
        with_residuals: bool = False,
    ) -> Iterates:
        """Return the optimum at each multiple `strengths` of the penalty, or else every step.

        The result ends before the first fit that does not provably converge.
        """
        objective, columns, count = self.objective, self.columns, len(self.columns)
        penalty, shape = objective.penalty, (len(theta), round_up(count + 1, LANES))
        v = newton.ParameterVectors(*np.zeros((len(newton.ParameterVectors._fields), *shape)))
        v.theta[:, :count], v.theta[:, -1] = theta.take(columns, 1), theta[:, -1]
        if self.shift is not None:
            v.theta[:, -1] -= (v.theta[:, :count] * self.shift).sum(1)
        v.lower.fill(-np.inf)
        v.upper.fill(np.inf)
        if penalty.bounds is not None:
            v.lower[:, :count], v.upper[:, :count] = penalty.bounds.numpy()[:, :, columns]
        l1_l2 = np.zeros((2, shape[1]))
        l1_l2[0, :count], l1_l2[1, :count] = (
            penalty.l1.numpy()[columns],
            penalty.l2.numpy()[columns],
        )
        solve = self._allocate_solve(len(theta))
        entry_count = max_steps + 1 if strengths is None else len(strengths)
        thetas, records = np.empty((entry_count, *shape)), np.empty((entry_count, 5))
        residuals = _NO_RESIDUALS
        if with_residuals:
            residuals = np.empty((entry_count, *self.rows.logits.shape))
        entry_count = newton.solve_path(
            self.X, self.rows, v, solve, l1_l2, _UNIT_STRENGTH if strengths is None else strengths,
            tol, max_steps, thetas, records, residuals,
        )  # fmt: skip
        objective.work_counter.cell_count += solve.counters[newton.CELL_COUNT] / len(theta)
        self.gradient = v.gradient
        return Iterates(
            thetas[:entry_count], records[:entry_count].tolist(), residuals[:entry_count]
        )

    def _allocate_solve(self, output_count: int) -> newton.Solve:
        penalty, count = self.objective.penalty, len(self.columns)
        is_softmax = self.objective.family.couples_outputs
        members = np.empty((output_count + 1, count + 1), np.intp)
        members[-1] = np.arange(count + 1)
        size = round_up(min(count, MAX_FACTOR_SIZE), LANES)
        counters = np.zeros(4)
        # Without a penalty, the factor's pivots must rule out collinear columns.
        counters[newton.EXCESS_PRODUCTS] = 1e9 if penalty.is_zero else _INITIAL_FACTOR_PRODUCTS
        return newton.Solve(
            is_softmax, self.has_intercept, penalty.is_smooth, members,
            np.zeros((output_count, size + 1), np.intp), np.empty((output_count, size, size)),
            np.empty(size), counters,
        )  # fmt: skip

    def expand_theta(self, thetas: np.ndarray) -> np.ndarray:
        """Convert the kernel's parameters, with any leading axes, to those of the objective."""
        expanded, weights = self._scatter(thetas), thetas[..., : len(self.columns)]
        if self.shift is not None:
            expanded[..., -1] += (weights * self.shift).sum(-1)
        return expanded

    def expand_gradient(self) -> np.ndarray:
        """Return the gradient at the last point, for the objective's parameters."""
        expanded = self._scatter(self.gradient)
        if self.shift is not None:
            expanded[:, self.columns] -= expanded[:, -1:] * self.shift
        return expanded

    def compute_loss_gradients(self, iterates: Iterates) -> Tensor:
        """Return the gradient over all the objective's columns, for each of `iterates`."""
        matrix, shape = self.objective.rows.matrix, iterates.residuals.shape
        self.objective.work_counter.cell_count += self.objective.cells_per_pass
        factors = torch.from_numpy(iterates.residuals.reshape(-1, shape[2])[:, : len(matrix)].T)
        return matrix.rmatmul(factors).view(*shape[:2], -1)

    def _scatter(self, values: np.ndarray) -> np.ndarray:
        expanded = np.zeros((*values.shape[:-1], self.objective.width))
        expanded[..., self.columns] = values[..., : len(self.columns)]
        if self.has_intercept:
            expanded[..., -1] = values[..., -1]
        return expanded


class _RecordedPoint(Point):
    """An iterate of the kernel. Its tensors are lazy, since most steps do not read them."""

    _problem: CompiledProblem
    _theta: np.ndarray
    _is_last: bool

    def __init__(self, problem: CompiledProblem, iterates: Iterates, index: int) -> None:
        value, loss, accuracy, optimality, _ = iterates.records[index]
        vars(self).update(
            value=value, loss=loss, accuracy=accuracy, optimality=optimality,
            penalty=problem.objective.penalty, _problem=problem, _theta=iterates.thetas[index],
            _is_last=index + 1 == len(iterates.records),
        )  # fmt: skip

    @cached_property
    def theta(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._problem.expand_theta(self._theta))

    @cached_property
    def l1_term(self) -> float:  # type: ignore[override]
        return self.penalty.compute_l1_term(self.theta)

    @cached_property
    def gradient(self) -> Tensor:  # type: ignore[override]
        if self._is_last:
            return torch.from_numpy(self._problem.expand_gradient())
        return self._problem.objective(self.theta).gradient


class CompiledNewtonSolver(Solver):
    """`start` runs the whole fit in the kernel, and each `step` reports one of its iterates.

    If the kernel cannot prove convergence, as with separation or collinear columns, the solver
    from `build_fallback` takes over at the initial parameters.
    """

    def __init__(
        self, objective: Objective, tol: float, build_fallback: Callable[[], Solver]
    ) -> None:
        self.objective, self.tol, self.build_fallback = objective, tol, build_fallback
        self.name = "compiled Newton" if objective.penalty.is_smooth else "compiled proximal Newton"
        self.fallback: Solver | None = None

    def start(self, theta: Tensor) -> None:
        self.initial_theta, self.problem = theta, CompiledProblem(self.objective)
        self.iterates, self.index = self.problem.solve_path(theta.numpy(), self.tol), 0
        self.fallback = None if self.iterates.records else self.build_fallback()
        if self.fallback:
            self.fallback.start(theta)
        self._update_status()

    def step(self) -> None:
        if self.fallback:
            self.fallback.step()
        elif not self.converged:
            self.index += 1
        self._update_status()

    def state_dict(self) -> dict[str, Any]:
        if self.fallback:
            return self.fallback.state_dict()
        return super().state_dict() | {"initial_theta": self.initial_theta, "index": self.index}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The kernel is deterministic, so a second run restores its state.
        if "initial_theta" in state:
            self.start(state["initial_theta"])
            self.index = min(state["index"], len(self.iterates.records) - 1)
            if not self.fallback and torch.equal(self._get_point().theta, state["theta"]):
                self._update_status()
                return
        self.fallback = self.build_fallback()
        self.fallback.load_state_dict(state)
        self._update_status()

    def _get_point(self) -> Point:
        return _RecordedPoint(self.problem, self.iterates, self.index)

    def _update_status(self) -> None:
        if solver := self.fallback:
            self.name, self.point = solver.name, solver.point
            self.converged, self.stalled = solver.converged, solver.stalled
        else:
            self.point = self._get_point()
            self.converged = self.index + 1 == len(self.iterates.records)
