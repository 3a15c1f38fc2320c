"""Detection of separation and collinearity in one submodel, from cheap checks to costly ones.

At an exact solver's final point, separated comparisons have margins above `_EXTREME_MARGIN`. A
separating direction is therefore in the null space of all other comparisons, which reduces the
linear program to a few directions and the extreme comparisons.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchlogreg.inference.likelihood import (
    MAX_PARAMETERS,
    Likelihood,
    NullBasis,
    compute_null_basis,
    count_parameters,
    find_linear_dependencies,
    get_estimable_columns,
    is_positive_definite,
    to_host,
)
from torchlogreg.inference.profile import MAX_ITERATIONS
from torchlogreg.inference.separation import attribution
from torchlogreg.inference.separation.comparisons import (
    AffectedComparisons,
    ComparisonMask,
    compute_margins,
    find_affected_comparisons,
    get_comparison_mask,
)
from torchlogreg.inference.separation.linear_programs import find_maximal_separator
from torchlogreg.matrix.moments import Moments
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.model.objective import Objective, Point
from torchlogreg.solvers.optimizers import Batching, Newton
from torchlogreg.training.standardization import compute_column_moments

# In log-odds.
_EXTREME_MARGIN = 12.0
# A fit with a smaller Newton decrement is at the optimum to working precision.
CONVERGED_DECREMENT = 1e-16


@dataclass(frozen=True)
class Submodel:
    """The diagnosis of one independent submodel at its optimum."""

    # One parameter is fixed per null direction, so that the others have a unique optimum.
    likelihood: Likelihood
    null_basis: NullBasis | None = None
    separated_row_count: int = 0
    # Design columns that suffice to separate those rows.
    separating_columns: Sequence[int] = ()
    # For a binary submodel with only some rows separated: the number of events among them.
    separated_event_count: int = 0
    collinear_columns: Sequence[int] = ()
    # The log-likelihood of the optimum minus that of the diagnosed fit.
    suboptimality: float = 0.0
    # False if every row is separated, or if the model has more than `MAX_PARAMETERS`.
    is_estimable: bool = True
    # Its outputs in the whole model.
    outputs: slice = slice(None)

    def find_inestimable(self, functionals: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `functionals` that change along a null direction."""
        if self.null_basis is None:
            return np.zeros(len(functionals), bool)
        return self.null_basis.find_inestimable(functionals)


def diagnose_submodel(initial: Likelihood, mask: np.ndarray, is_converged: bool) -> Submodel:
    """Diagnose the weights in `mask`, after refining the fit `initial` unless `is_converged`."""
    objective, likelihood, is_unconstrained = initial.objective, initial, bool(mask.all())
    is_small = count_parameters(objective) <= MAX_PARAMETERS
    is_complete = is_unconstrained and _separates_all_rows(objective, initial.point)
    if is_small and not (is_complete or is_converged and initial.decrement < CONVERGED_DECREMENT):
        optimum = find_optimum(objective, initial.theta, is_unconstrained)
        likelihood = Likelihood.from_mask(mask, objective, initial.standardization, optimum)
        is_complete = is_unconstrained and _separates_all_rows(objective, likelihood.point)
    if is_complete:
        columns = attribution.find_separating_columns(likelihood)
        return Submodel(likelihood, None, len(objective.rows), columns, is_estimable=False)
    if not is_small:
        columns = [j for j in attribution.find_one_sided_columns(objective) if mask[:, j].all()]
        return Submodel(likelihood, separating_columns=columns, is_estimable=False)
    suboptimality = (initial.point.value - likelihood.point.value) * objective.rows.total_weight
    if has_regular_optimum(likelihood):
        return Submodel(likelihood, suboptimality=suboptimality)
    submodel = _find_separation(likelihood)
    free = np.append(mask.all(0), True) & get_estimable_columns(initial.standardization)
    collinear = _find_collinear_columns(submodel, free)
    return replace(submodel, collinear_columns=collinear, suboptimality=suboptimality)


def _separates_all_rows(objective: Objective, point: Point) -> bool:
    """Return whether every margin is positive at `point`, ignoring offsets, which do not scale."""

    def count_unseparated(block: Block) -> tuple[int]:
        margins = compute_margins(objective, replace(block, offset=None), point.theta)
        return (int((get_comparison_mask(objective, block) & ~(margins > 1e-6)).sum()),)

    return point.accuracy > 1 - 1e-9 and not objective.rows.partitions.sum(count_unseparated)[0]


def find_optimum(objective: Objective, theta: Tensor, is_unconstrained: bool) -> Tensor:
    """Return the last iterate of Newton's method, or the first that separates every row."""
    solver = Newton(tol=1e-14).build(objective, Batching(), MAX_ITERATIONS, 0)
    # Far from the optimum the curvature vanishes, and the origin is the better start.
    origin = objective.create_zero_theta()
    is_far = is_unconstrained and objective(origin).value < objective(theta).value
    solver.start(origin if is_far else theta)
    for _ in range(MAX_ITERATIONS):
        is_separated = is_unconstrained and _separates_all_rows(objective, solver.point)
        if is_separated or solver.converged or solver.stalled:
            break
        solver.step()
    return solver.point.theta


def has_regular_optimum(likelihood: Likelihood) -> bool:
    """Return whether the information's eigenvalues rule out separation and collinearity."""
    rows = likelihood.rows
    min_weight = rows.partitions.map_reduce(
        lambda block: 1.0 if block.weight is None else float(block.weight.min()), min
    )
    # The Newton decrement bounds the curvature along any separating direction.
    max_curvature = likelihood.decrement * rows.total_weight / min_weight * likelihood.theta.numel()
    return is_positive_definite(likelihood.information, likelihood.free, max(1e-10, max_curvature))


def _find_separation(initial: Likelihood) -> Submodel:
    objective, blocks = initial.objective, initial.rows.partitions
    extreme = blocks.map(
        lambda block: compute_margins(objective, block, initial.theta) > _EXTREME_MARGIN
    )
    (extreme_count,) = extreme.sum(lambda mask: (int(mask.sum()),))
    likelihood = _standardize_without(initial, extreme) if extreme_count else initial
    directions, pivots = null_basis = _compute_null_basis_without(likelihood, extreme)
    if not (pivots.size and extreme_count):
        return _fix_pivots(likelihood, null_basis)
    affected, margins = find_affected_comparisons(likelihood, extreme, directions)
    separator = find_maximal_separator(margins, to_host(likelihood.theta).ravel()[pivots])
    if separator is None:
        null_basis = _compute_null_basis_without(likelihood, extreme.map(torch.zeros_like))
        return _fix_pivots(likelihood, null_basis)
    find_separated = separator.find_separated
    columns = attribution.find_sufficient_columns(likelihood, directions, margins, find_separated)

    def build_mask(part: AffectedComparisons) -> Tensor:
        mask = np.zeros((part.row_count, objective.head.out_features), bool)
        mask.flat[part.indexes[find_separated(part.changes)]] = True
        return torch.from_numpy(mask).to(objective.rows.matrix.device)

    def count_separated(pair: tuple[Block, Tensor]) -> tuple[int, int, int]:
        block, mask = pair
        return int(mask.sum()), int(mask.any(1).sum()), int((mask & (block.target > 0)).sum())

    separated = affected.map(build_mask)
    count, row_count, event_count = blocks.zip(separated).sum(count_separated)
    if count < extreme_count:
        null_basis = _compute_null_basis_without(likelihood, separated)
    # Move far enough that no profile of a finite coefficient undoes the separation.
    direction = directions @ separator.combination
    length = 10 * float(likelihood.theta.abs().max()) / np.abs(direction).max()
    theta = likelihood.theta + likelihood.to_tensor(length * direction)
    likelihood = _fix_pivots(replace(likelihood, theta=theta), null_basis).likelihood
    return Submodel(likelihood, null_basis, row_count, columns, event_count)


def _fix_pivots(likelihood: Likelihood, null_basis: NullBasis) -> Submodel:
    free = likelihood.free.copy()
    free[null_basis.pivots] = False
    return Submodel(replace(likelihood, free=free), null_basis)


def _find_collinear_columns(submodel: Submodel, free: np.ndarray) -> list[int]:
    """Return the columns in the null space that are linearly dependent, not just separating."""
    likelihood, null_basis = submodel.likelihood, submodel.null_basis
    if null_basis is None or not null_basis.pivots.size:
        return []
    involved = null_basis.directions.reshape(*likelihood.theta.shape, -1).any((0, 2))[: len(free)]
    if submodel.separated_row_count:
        involved &= find_linear_dependencies(likelihood.rows, free).directions.any(1)
    return np.flatnonzero(involved[:-1]).tolist()


def _standardize_without(likelihood: Likelihood, extreme: ComparisonMask) -> Likelihood:
    """Standardise the columns on the rows that have a comparison outside `extreme`.

    Extreme rows may hold sentinel values, which would make the other rows' variance negligible.
    """

    def compute_moments(pair: tuple[Block, Tensor]) -> Moments:
        block, excluded = pair
        included = get_comparison_mask(likelihood.objective, block) & ~excluded
        if not len(indexes := np.flatnonzero(to_host(included.any(1)))):
            return Moments()
        subset = StandardizedDataset.from_block(replace(block.take(indexes), weight=None))
        return Moments(len(indexes), *compute_column_moments(subset))

    rows, old = likelihood.rows, likelihood.rows.matrix.standardization
    count, mean, variance = rows.partitions.zip(extreme).map_reduce(compute_moments, Moments.merge)
    if not 0 < count < len(rows):
        return likelihood
    center, inverse_scale = mean if old.intercept else old.center, old.inverse_scale.copy()
    mean_square = variance + (mean - center) ** 2
    np.divide(old.inverse_scale != 0, np.sqrt(mean_square), inverse_scale, where=mean_square > 0)
    return likelihood.restandardize(center, inverse_scale)


def _compute_null_basis_without(likelihood: Likelihood, comparisons: ComparisonMask) -> NullBasis:
    """Return the directions that change no margin except those of `comparisons`."""
    objective = likelihood.objective

    def sum_gram(pair: tuple[Block, Tensor]) -> tuple[Tensor, int]:
        block, excluded = pair
        weights = (~excluded).double()
        if objective.family.couples_outputs:
            target = objective.encode_target(block)
            factors = objective.loss.compute_hessian_rows(weights.log(), target)
            gram = objective.compute_joint_gram(block.matrix, factors)
        else:
            (gram,) = objective.compute_grams(block.matrix, weights)
        return gram, int((get_comparison_mask(objective, block) & ~excluded).any(1).sum())

    gram, count = likelihood.rows.partitions.zip(comparisons).sum(sum_gram)
    return compute_null_basis(to_host(gram) / max(1, count), likelihood.free)
