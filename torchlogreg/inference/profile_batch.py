"""Profile intervals and likelihood-ratio tests of many coefficients at once.

A limit, or the fit with a coefficient at zero, is a point where the gradient is a multiple of the
coefficient's functional. Each quasi-Newton step chooses that multiple so that the quadratic model
meets the target (the method of Venzon and Moolgavkar), so no root search surrounds the fits.
"""

import numpy as np

from torchlogreg.inference.compiled_likelihood import CompiledLikelihood
from torchlogreg.inference.firth import FirthObjective
from torchlogreg.inference.likelihood import Likelihood, to_host
from torchlogreg.inference.profile import ProfileLikelihood, update_inverse_hessian
from torchlogreg.inference.results import compute_critical_value
from torchlogreg.model.objective import Objective

_MAX_ITERATIONS = 30
# The squared length, in standard errors, of a step after which the model's result is accepted.
_TOLERANCE = 1e-7
# The limit on the cells of the inverse Hessians of one batch.
_MAX_BATCH_CELLS = 1_000_000


def compute_profiles(likelihood: Likelihood, functionals: np.ndarray, level: float) -> np.ndarray:
    """Return the rows lower limit, upper limit and chi2 at zero, with a column per functional."""
    results = np.full((3, len(functionals)), np.nan)
    if compiled := _compile_likelihood(likelihood):
        size = max(1, _MAX_BATCH_CELLS // (3 * compiled.size**2))
        for start in range(0, len(functionals), size):
            batch = slice(start, start + size)
            results[:, batch] = _solve_batch(likelihood, compiled, functionals[batch], level)
    # The batch has no line search, so a profile far from quadratic may need the bracketed search.
    for index in np.flatnonzero(np.isnan(results).any(0)):
        profile = ProfileLikelihood(likelihood, functionals[index])
        if np.isnan(results[:2, index]).any():
            results[:2, index] = profile.compute_interval(level)
        if np.isnan(results[2, index]):
            results[2, index] = profile.compute_chi2_at_zero()
    return results


def _compile_likelihood(likelihood: Likelihood) -> CompiledLikelihood | None:
    if isinstance(objective := likelihood.objective, FirthObjective):
        return objective.compiled
    is_supported = type(objective) is Objective and CompiledLikelihood.supports(objective)
    return CompiledLikelihood(objective, is_firth=False) if is_supported else None


def _solve_batch(
    likelihood: Likelihood, compiled: CompiledLikelihood, functionals: np.ndarray, level: float
) -> np.ndarray:
    """Do `compute_profiles`, with NaN for each search that does not converge."""
    columns, total_weight, point = compiled.columns, likelihood.rows.total_weight, likelihood.point
    results, indexes = np.full(3 * len(functionals), np.nan), np.arange(3 * len(functionals))
    # The side of each limit, and 0 for each test.
    signs, directions = (
        np.repeat([-1, 1, 0], len(functionals)),
        np.tile(functionals[:, columns], (3, 1)),
    )
    thetas, gradients = (
        np.tile(to_host(vector)[:, columns], (len(signs), 1))
        for vector in (point.theta, point.gradient)
    )
    inverses = np.tile(likelihood.inverse[np.ix_(columns, columns)], (len(signs), 1, 1))
    increases, target = (
        np.zeros(len(signs)),
        compute_critical_value(level) ** 2 / (2 * total_weight),
    )
    with np.errstate(all="ignore"):
        for _ in range(_MAX_ITERATIONS):
            images, newton_steps = np.matvec(inverses, directions), np.matvec(inverses, gradients)
            variances = np.vecdot(directions, images)
            minima = increases - np.vecdot(gradients, newton_steps) / 2
            centers = np.vecdot(directions, thetas - newton_steps)
            squares = 2 * np.maximum(target - minima, 0) / variances
            multipliers = np.where(signs, signs * np.sqrt(squares), -centers / variances)
            steps = multipliers[:, None] * images - newton_steps
            lengths = total_weight * np.vecdot(multipliers[:, None] * directions - gradients, steps)
            chi2 = np.maximum(total_weight * (2 * minima + multipliers**2 * variances), 0)
            values = np.where(signs, centers + multipliers * variances, chi2)
            is_converged = (lengths <= _TOLERANCE) & ((squares > 0) | (signs == 0))
            # The first step is from the optimum, where a small chi2 needs relative precision.
            is_converged &= increases != 0
            results[indexes[is_converged]] = values[is_converged]
            if not (is_active := ~is_converged & np.isfinite(lengths)).all():
                state = indexes, signs, directions, thetas, gradients, inverses, steps
                indexes, signs, directions, thetas, gradients, inverses, steps = (
                    array[is_active] for array in state
                )
            if not len(indexes):
                break
            thetas, previous_gradients = thetas + steps, gradients
            summaries, gradients = compiled.evaluate(thetas)
            increases = summaries[:, 0] - point.value
            inverses = update_inverse_hessian(inverses, steps, gradients - previous_gradients)
    return results.reshape(3, -1)
