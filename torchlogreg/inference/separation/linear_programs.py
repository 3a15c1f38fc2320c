"""The linear programs that test for separation, solved by constraint generation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchlogreg.runtime.partitions import Partitions

# Sparse matrices of comparisons × directions: the change in each margin along each direction. Each
# row's largest magnitude is 1.
MarginChanges = Partitions[Any]
# Maps rows of `MarginChanges` to the minimum increase required of each margin.
LowerBound = Callable[[Any], np.ndarray]

_CONSTRAINTS_PER_ROUND = 500
_MARGIN_TOLERANCE = 1e-8
_FEASIBILITY_TOLERANCE = 1e-10
_SOLVER_OPTIONS = {"primal_feasibility_tolerance": _FEASIBILITY_TOLERANCE}
# Attribution to columns is optional, so larger programs are skipped.
MAX_VARIABLES = 300


@dataclass(frozen=True)
class Separator:
    """A `combination` of null directions that decreases no margin, and the steps that built it."""

    combination: np.ndarray
    # Directions × steps. Entries are at most 1, so `_MARGIN_TOLERANCE` applies.
    steps: np.ndarray

    def find_separated(self, margins: Any) -> np.ndarray:
        return (margins @ self.steps > _MARGIN_TOLERANCE).any(1)

    def add_step(self, step: np.ndarray, margins: MarginChanges) -> "Separator":
        """Add `step` to a multiple of `combination` large enough that no margin decreases."""

        def compute_max_decrease(part: Any) -> float:
            separated = self.find_separated(part)
            return (-(part @ step)[separated] / (part @ self.combination)[separated]).max(initial=0)

        factor = 1 + 2 * margins.map_reduce(compute_max_decrease, max)
        return Separator(step + self.combination * factor, np.column_stack([self.steps, step]))

    def drop_separated(self, margins: MarginChanges) -> MarginChanges:
        return margins.map_and_store(
            lambda part: part[~self.find_separated(part)], lambda part: part.shape[0]
        )


def find_maximal_separator(margins: MarginChanges, guess: np.ndarray) -> Separator | None:
    """Return a separator that increases every margin that can increase, or None if none can.

    If the combination `guess` increases all margins, no program is solved.
    """
    if not margins.row_count:
        return None
    guessed = Separator(guess, guess[:, None] / (np.abs(guess).max() or 1))
    if margins.map_reduce(lambda part: guessed.find_separated(part).all(), min):
        return guessed
    separator, remaining = None, margins
    empty = Separator(np.zeros(len(guess)), np.zeros((len(guess), 0)))
    while remaining.row_count:
        (totals,) = remaining.sum(lambda part: (part.sum(0),))
        step = _solve_program(-totals, remaining, lambda part: np.zeros(part.shape[0]), (-1, 1))
        if step is None:
            break
        extended = (separator or empty).add_step(step, margins)
        if (unseparated := extended.drop_separated(remaining)).row_count == remaining.row_count:
            break
        separator, remaining = extended, unseparated
    return separator


def find_sparsest_combination(
    margins: MarginChanges, minimum: LowerBound, slopes: np.ndarray
) -> np.ndarray | None:
    """Return the z that minimises `|slopes · z|₁` subject to `margins · z ≥ minimum`."""
    from scipy import sparse

    slope_count, count = slopes.shape
    if not slope_count or max(count, slope_count) > MAX_VARIABLES:
        return None
    identity, sparse_slopes = sparse.eye_array(slope_count), sparse.csr_array(slopes)
    extra = sparse.block_array(
        [[sparse_slopes, identity], [-sparse_slopes, identity]], format="csr"
    )
    cost = np.append(np.zeros(count), np.ones(slope_count))
    solution = _solve_program(cost, margins, minimum, (None, None), extra)
    return None if solution is None else solution[:count]


def _solve_program(
    cost: np.ndarray, margins: MarginChanges, minimum: LowerBound, bounds: Any, extra: Any = None
) -> np.ndarray | None:
    """Minimise `cost · z` subject to `extra · z ≥ 0` and `margins · z ≥ minimum`.

    `margins` applies to the leading entries of z. Few constraints are active, so the program starts
    from a sample of them and adds those that the solution violates.
    """
    from scipy import sparse
    from scipy.optimize import linprog

    extra = sparse.csr_array((0, len(cost))) if extra is None else extra
    active = np.arange(0, margins.row_count, max(1, margins.row_count // _CONSTRAINTS_PER_ROUND))
    while True:
        blocks = margins.take_rows(active, lambda part, indexes: part[indexes])
        rows = sparse.vstack(blocks.gather(lambda part: part), format="csr")
        limits = np.append(np.zeros(extra.shape[0]), minimum(rows))
        rows.resize(len(active), len(cost))
        matrix = sparse.vstack([extra, rows])
        result = linprog(cost, -matrix, -limits, bounds=bounds, options=_SOLVER_OPTIONS)
        if not result.success:
            return None
        violated = _find_most_violated(margins, minimum, result.x, active)
        if not len(violated):
            return result.x
        active = np.union1d(active, violated)


def _find_most_violated(
    margins: MarginChanges, minimum: LowerBound, z: np.ndarray, active: np.ndarray
) -> np.ndarray:
    """Return the indexes of the constraints that `z` violates most; ties go to the lower index."""

    def select_worst(indexes: np.ndarray, slack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(slack, kind="stable")[:_CONSTRAINTS_PER_ROUND]
        return indexes[order], slack[order]

    def find_violated(pair: tuple[Any, slice]) -> tuple[np.ndarray, np.ndarray]:
        part, span = pair
        slack = part @ z[: part.shape[1]] - minimum(part)
        slack[active[(active >= span.start) & (active < span.stop)] - span.start] = 0
        indexes = np.flatnonzero(slack < -_FEASIBILITY_TOLERANCE)
        return select_worst(indexes + span.start, slack[indexes])

    return margins.zip(margins.row_slices).map_reduce(
        find_violated, lambda first, second: select_worst(*map(np.append, first, second))
    )[0]
