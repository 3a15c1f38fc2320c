"""The choice of an exact solver, from the problem's `ProblemProfile`, loss and penalty."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from torchlogreg.matrix.cpu.losses import CompiledLoss
from torchlogreg.model.losses import CrossEntropy
from torchlogreg.model.objective import Objective
from torchlogreg.solvers.costs import CPU, MAX_HESSIAN_CELLS, ProblemProfile
from torchlogreg.solvers.exact.certified import may_have_codes
from torchlogreg.solvers.exact.compiled import MAX_FACTOR_SIZE, POLISHED_TOL, CompiledNewtonSolver
from torchlogreg.solvers.exact.compiled_path import (
    PathSegment,
    solve_screened_path,
    solve_whole_path,
)
from torchlogreg.solvers.exact.dual_ascent import compute_column_leverages
from torchlogreg.solvers.exact.lbfgs import GraphLbfgsSolver, LbfgsSolver, OrthantWiseSolver
from torchlogreg.solvers.exact.newton import NewtonSolver
from torchlogreg.solvers.exact.preconditioners import (
    SAMPLE_ROWS_PER_COLUMN,
    BlockGramPreconditioner,
    DiagonalPreconditioner,
    Preconditioner,
    SharedGramPreconditioner,
)
from torchlogreg.solvers.exact.working_set import CompiledWorkingSetSolver, WorkingSetSolver
from torchlogreg.solvers.exact.wrappers import SubsampleWarmStart
from torchlogreg.solvers.solver import Solver, SolverFactory

# Newton's method is chosen for any Hessian below this time, whatever a pass costs.
_CHEAP_HESSIAN_SECONDS = 2e-3
# Fits with a Hessian below this time are polished, which takes about ten more Hessians and passes.
_POLISH_HESSIAN_SECONDS = 4e-4
# The compiled solver runs on one thread, on a transposed copy that has to fit in the CPU cache.
# The limits are on cells × outputs: for one fit, and for the columns that an L1 penalty retains.
_MAX_COMPILED_CELLS, _MAX_WORKING_SET_CELLS = 1_000_000, 4_000_000
# A softmax under L1, or on few columns, takes the general solvers many passes or large Hessians.
_MAX_HARD_SOFTMAX_CELLS, _NARROW_WIDTH = 6_000_000, 16
# A sparse cell, and a row's loss, cost as much as this many dense cells.
_SPARSE_CELL_COST, _ROW_COST = 4, 16


def should_polish(objective: Objective, fit_count: int) -> bool:
    """Return whether to solve to float64 precision, which makes the coefficients exact too."""
    # The CPU's costs apply on every device, so that the precision does not depend on the device.
    seconds = ProblemProfile(objective, CPU).estimate_hessian_seconds() - CPU.call
    is_cheap = fit_count * seconds < _POLISH_HESSIAN_SECONDS
    return is_cheap or objective.has_outliers or objective.penalty.is_zero


def can_compile(objective: Objective, tol: float) -> bool:
    """Return whether the compiled solver supports `objective`, whatever its size."""
    return (
        type(objective) is Objective
        and objective.compiled_loss in (CompiledLoss.sigmoid, CompiledLoss.softmax)
        and objective.rows.is_unpartitioned
        and tol > 0
        and not (objective.has_outliers or may_have_codes(objective))
        and (objective.width <= MAX_FACTOR_SIZE or not objective.penalty.is_zero)
    )


def should_compile(objective: Objective, tol: float, max_cells: int | None = None) -> bool:
    matrix = objective.rows.matrix
    if max_cells is None:
        is_hard = objective.width <= _NARROW_WIDTH or not objective.penalty.is_smooth
        is_hard_softmax = is_hard and objective.family.couples_outputs
        max_cells = _MAX_HARD_SOFTMAX_CELLS if is_hard_softmax else _MAX_COMPILED_CELLS
    row_cost = matrix.dense_width + _SPARSE_CELL_COST * matrix.nonzeros_per_row + _ROW_COST
    cell_count = (len(objective.rows) * row_cost + objective.width) * objective.output_count
    return cell_count <= max_cells and can_compile(objective, tol)


def should_screen_columns(objective: Objective) -> bool:
    """Return whether an L1 penalty will keep most columns at zero, and copying the rest pays."""
    profile = ProblemProfile(objective)
    is_wide = profile.sparse_cells == 0 and profile.width > max(400, profile.row_count / 20)
    # From disk, a few columns cost as much to read as all of them.
    return is_wide and objective.penalty.has_l1 and profile.is_in_memory


def _can_compile_support(objective: Objective, tol: float) -> bool:
    """Return whether the columns that an L1 penalty retains, about one per row at most, fit."""
    row_count = len(objective.rows)
    cell_count = row_count * min(row_count, objective.width) * objective.output_count
    return cell_count <= _MAX_WORKING_SET_CELLS and can_compile(objective, tol)


def choose_path_solver(
    objective: Objective, tol: float
) -> Callable[..., Iterator[PathSegment]] | None:
    if should_screen_columns(objective) and not should_compile(objective, tol, 100_000):
        return solve_screened_path if _can_compile_support(objective, tol) else None
    return solve_whole_path if should_compile(objective, tol) else None


def should_drop_constant_columns(objective: Objective) -> bool:
    """Return whether a copy of the other columns pays. From disk, each pass would repeat it."""
    count = int(np.count_nonzero(objective.rows.matrix.standardization.inverse_scale == 0))
    if count <= 1000:
        return False
    profile = ProblemProfile(objective)
    is_majority = 2 * count > profile.width
    return is_majority and 30 * count > objective.cells_per_pass and profile.is_in_memory


def should_solve_dual(objective: Objective) -> bool:
    """Return whether dual ascent applies, and is faster than Newton on a smoothed hinge loss."""
    if objective.compiled_loss is not CompiledLoss.hinge:
        return False
    profile, penalty, matrix = ProblemProfile(objective), objective.penalty, objective.rows.matrix
    center, scale = matrix.standardization.center, matrix.standardization.inverse_scale
    # `mean_squares` is None if a given learning rate leaves the columns unstandardized.
    if not profile.is_unpartitioned or (squares := matrix.standardization.mean_squares) is None:
        return False
    # Only an intercept can absorb the centering of sparse columns.
    can_center = matrix.standardization.intercept or not center.any()
    l2 = penalty.l2[:-1].numpy()[scale != 0]
    if not (penalty.is_smooth and can_center and len(l2) and l2.all()):
        return False
    # A column in far larger units than the rest, such as an income, shortens every row's step.
    raw_squares = squares + (center * scale) ** 2 * matrix.sparse_column_mask
    leverages = compute_column_leverages(objective, raw_squares) / profile.row_count
    if not leverages.max() < max(10, leverages.sum() / 5):
        return False
    is_newton_slow = profile.estimate_hessian_seconds() > 30 * profile.pass_seconds
    leverage = compute_column_leverages(objective, squares).sum() / profile.row_count
    return is_newton_slow or leverage < 10


@dataclass(frozen=True)
class SolverChoice:
    """Builds solvers for smooth losses. Every `build_` method is a `SolverFactory`."""

    seed: int
    polish: bool
    # A warm start is near its optimum, so a first fit on a sample would not help.
    is_warm_start: bool

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def build_auto(self, objective: Objective, tol: float) -> Solver:
        if should_screen_columns(objective) and not should_compile(objective, tol, 300_000):
            is_compiled = not self.polish and _can_compile_support(objective, tol)
            solver_class = CompiledWorkingSetSolver if is_compiled else WorkingSetSolver
            return solver_class(objective, tol, self._build_for_working_set, self.rng)
        return self.build_compiled(objective, tol, self._build_newton_or_lbfgs)

    def build_compiled(
        self,
        objective: Objective,
        tol: float,
        build_general: SolverFactory,
        max_cells: int | None = None,
    ) -> Solver:
        """Return the compiled solver if it applies, and otherwise that of `build_general`."""
        if not should_compile(objective, tol, max_cells):
            return build_general(objective, tol)
        kernel_tol = POLISHED_TOL if self.polish else max(tol, POLISHED_TOL)
        return CompiledNewtonSolver(objective, kernel_tol, partial(build_general, objective, tol))

    def _build_for_working_set(self, objective: Objective, tol: float) -> Solver:
        return self.build_compiled(
            objective, tol, self._build_newton_or_lbfgs, _MAX_WORKING_SET_CELLS
        )

    def _build_newton_or_lbfgs(self, objective: Objective, tol: float) -> Solver:
        # The number of passes that one Hessian may cost. L-BFGS is slowest under L1 or no penalty.
        max_passes = 12 if objective.family.couples_outputs else 30
        if self.polish or not objective.penalty.is_smooth:
            max_passes = 300
        profile = ProblemProfile(objective)
        seconds = profile.estimate_hessian_seconds(_choose_sample_size(objective, profile))
        is_within_budget = seconds < max(max_passes * profile.pass_seconds, _CHEAP_HESSIAN_SECONDS)
        if is_within_budget and profile.hessian_cell_count <= MAX_HESSIAN_CELLS:
            return self.build_newton(objective, tol)
        return self.build_lbfgs(objective, tol)

    def build_newton(self, objective: Objective, tol: float) -> Solver:
        profile = ProblemProfile(objective)
        costs, sample_size = profile.costs, _choose_sample_size(objective, profile)
        solver = NewtonSolver(objective, tol, self.rng, sample_size, self.polish)
        if self.is_warm_start or profile.row_count < 4 * sample_size:
            return solver
        if profile.is_resident and profile.pass_seconds < costs.min_subsampled_pass_seconds:
            return solver
        max_rows = min(objective.rows.max_block_rows, costs.max_sample_rows)
        row_count = max(sample_size, min(profile.row_count // 16, max_rows))
        sample = objective.draw_sample(row_count, self.rng)
        # A rare column may be absent from the sample, or separate it. L2 keeps its weight finite.
        l2 = sample.penalty.l2.clamp_min(1 / len(sample.rows))
        l2[-1] = 0
        sample = replace(sample, penalty=replace(sample.penalty, l2=l2), is_final=False)
        return SubsampleWarmStart(NewtonSolver(sample, 1e-3, self.rng, sample_size // 4), solver)

    def build_lbfgs(self, objective: Objective, tol: float) -> Solver:
        tol, profile = min(tol, 1e-12) if objective.has_outliers else tol, ProblemProfile(objective)
        if not objective.penalty.is_smooth:
            solver_class: type[LbfgsSolver] = OrthantWiseSolver
            preconditioner: Preconditioner = DiagonalPreconditioner()
        else:
            size = objective.output_count * profile.width
            uses_graph = size <= profile.costs.max_graph_parameters
            solver_class = GraphLbfgsSolver if uses_graph else LbfgsSolver
            preconditioner = _choose_preconditioner(objective)
        is_asynchronous = profile.costs.is_asynchronous
        return solver_class(objective, tol, self.rng, preconditioner, self.polish, is_asynchronous)


def _choose_preconditioner(objective: Objective) -> Preconditioner:
    width, output_count = objective.width, objective.output_count
    # Applying a Gram matrix must not cost more than the pass that it speeds up.
    if width**2 > min(objective.cells_per_pass / 2, MAX_HESSIAN_CELLS):
        return DiagonalPreconditioner()
    if not objective.family.couples_outputs:
        is_small = output_count * width**2 <= MAX_HESSIAN_CELLS
        return BlockGramPreconditioner() if is_small else DiagonalPreconditioner()
    profile = ProblemProfile(objective)
    seconds = output_count * profile.estimate_gram_seconds(2 * SAMPLE_ROWS_PER_COLUMN * width)
    # With many classes, a sample has too few rows near the decision boundary of each.
    is_per_class = output_count <= 30 and seconds < 8 * profile.pass_seconds
    return BlockGramPreconditioner() if is_per_class else SharedGramPreconditioner()


def _choose_sample_size(objective: Objective, profile: ProblemProfile) -> int:
    """Return the row count for an accurate Hessian. A sample would miss rare sparse columns."""
    if profile.sparse_cells or not isinstance(objective.loss, CrossEntropy):
        return profile.row_count
    coupled_output_count = objective.output_count if objective.family.couples_outputs else 1
    return max(60 * profile.width * coupled_output_count, 10_000)
