"""Likelihood-ratio and Wald tests of whole terms and variables.

A test's statistic is that of all its constraints minus that of its excluded columns alone. For
Wald statistics too, this difference equals the type II test of R's `car::Anova`.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchlogreg.inference.hypotheses import Hypothesis
from torchlogreg.inference.likelihood import Likelihood, NullBasis, compute_null_basis, to_host
from torchlogreg.inference.profile import MAX_ITERATIONS, SubspaceBfgs
from torchlogreg.inference.results import TermTest, compute_test_p_value
from torchlogreg.inference.separation.detection import Submodel
from torchlogreg.inference.tests import compute_wald_statistic, fit_null_model

# A refit stops when its estimated error is below this fraction of the statistic.
_TOLERANCE = 1e-8
_RANK_TOLERANCE = 1e-7


class _Constraint(NamedTuple):
    """`matrix @ θ[indexes] = 0`, where `matrix` has orthonormal rows."""

    indexes: np.ndarray
    matrix: np.ndarray


class TermTester:
    """Computes Wald tests from `covariance`, or without one likelihood-ratio tests."""

    def __init__(self, submodel: Submodel, covariance: np.ndarray | None = None) -> None:
        self.submodel, self.likelihood, self.covariance = submodel, submodel.likelihood, covariance
        # The statistic and its degrees of freedom, by the columns that are set to zero.
        self._results: dict[tuple[int, ...], tuple[float, int]] = {(): (0.0, 0)}

    def run_tests(
        self, hypotheses: Sequence[Hypothesis], design_df: int | None, output: int | None
    ) -> list[TermTest]:
        chi2, df = np.array([self._compute_statistic(item) for item in hypotheses]).reshape(-1, 2).T
        chi2 = np.where(df > 0, np.maximum(chi2, 0), np.nan)
        p_values = compute_test_p_value(chi2, df, design_df)
        results = zip(hypotheses, df.tolist(), chi2.tolist(), p_values.tolist(), strict=True)
        return [
            TermTest(item.name, int(count), statistic, p_value, item.kind, item.variable, output)
            for item, count, statistic, p_value in results
        ]

    def _compute_statistic(self, hypothesis: Hypothesis) -> tuple[float, int]:
        if hypothesis.matrix is not None:
            return self._test_constraint(hypothesis.columns, hypothesis.matrix)
        keys = tuple(sorted(hypothesis.columns + hypothesis.excluded_columns))
        for key in keys, hypothesis.excluded_columns:
            if key not in self._results:
                self._results[key] = self._test_constraint(key, None)
        (chi2, df), base = self._results[keys], self._results[hypothesis.excluded_columns]
        return chi2 - base[0], df - base[1]

    def _test_constraint(
        self, columns: tuple[int, ...], matrix: np.ndarray | None
    ) -> tuple[float, int]:
        constraint = self._build_constraint(np.array(columns, np.intp), matrix)
        estimable = _drop_inestimable(constraint, self._start[1])
        indexes, matrix = estimable
        if not len(matrix):
            return 0.0, 0
        if self.covariance is None:
            return self._compute_likelihood_ratio(estimable), len(matrix)
        if len(_drop_inestimable(estimable, self.submodel.null_basis).matrix) < len(matrix):
            return math.nan, len(matrix)  # An infinite coefficient has no Wald statistic.
        covariance = matrix @ self.covariance[indexes[:, None], indexes] @ matrix.T
        return compute_wald_statistic(matrix @ self._theta[indexes], covariance), len(matrix)

    def _build_constraint(self, columns: np.ndarray, matrix: np.ndarray | None) -> _Constraint:
        """Return the constraint on the parameters, for the raw weights of every output."""
        scale = self.likelihood.standardization.inverse_scale[columns]
        if matrix is None:
            columns = columns[scale != 0]
            matrix = np.eye(len(columns))
        else:
            matrix = _find_row_space(matrix * scale)
        output_count, width = self.likelihood.theta.shape
        if output_count == 1:
            return _Constraint(columns, matrix)
        # A softmax weight has no effect if it is equal in all classes.
        differences = _find_row_space(np.eye(output_count) - 1 / output_count)
        indexes = (width * np.arange(output_count)[:, None] + columns).ravel()
        return _Constraint(indexes, np.kron(differences, matrix))

    @cached_property
    def _theta(self) -> np.ndarray:
        return to_host(self.likelihood.theta).ravel()

    @cached_property
    def _start(self) -> tuple[Likelihood, NullBasis | None]:
        """The point that refits start near, and the directions that change no logit."""
        likelihood = self.likelihood
        if not self.submodel.separated_row_count:
            return likelihood, self.submodel.null_basis
        # A separated fit has no curvature along its infinite coefficients; the null model has.
        objective = likelihood.objective
        mask = np.ones((len(likelihood.theta), objective.width - objective.intercept_count), bool)
        theta = fit_null_model(likelihood, objective).theta
        start = Likelihood.from_mask(mask, objective, likelihood.standardization, theta)
        null_basis = compute_null_basis(start.information, start.free)
        start.free[null_basis.pivots] = False
        return start, null_basis

    def _compute_likelihood_ratio(self, constraint: _Constraint) -> float:
        """Refit from the minimum of the quadratic approximation, with its inverse Hessian."""
        start, optimum = self._start[0], self.likelihood.point.value
        theta, scale = to_host(start.theta).ravel(), 2 * start.rows.total_weight
        matrix = np.zeros((len(constraint.matrix), len(theta)))
        matrix[:, constraint.indexes] = constraint.matrix
        images, residual = start.inverse @ matrix.T, matrix @ theta
        increase = residual @ np.linalg.solve(matrix @ images, residual) / 2
        gap = _TOLERANCE * max(min(increase, abs(optimum)), 1 / scale)
        tol = max(gap / (abs(optimum) + 1e-3), 1e-16)

        def solve_from(theta: np.ndarray, inverse: np.ndarray | None) -> float:
            feasible = theta - images @ np.linalg.solve(matrix @ images, matrix @ theta)
            solver = SubspaceBfgs(start.objective, start.free, tol, matrix, inverse)
            point = solver.solve_from(start.to_tensor(feasible), MAX_ITERATIONS)
            return scale * (point.value - optimum) if solver.converged else math.nan

        if math.isnan(chi2 := solve_from(theta, start.inverse)):
            # Far from the optimum, the approximation may disorder an ordinal model's cutpoints.
            return solve_from(to_host(fit_null_model(start, start.objective).theta).ravel(), None)
        return chi2


def _drop_inestimable(constraint: _Constraint, null_basis: NullBasis | None) -> _Constraint:
    """Return the combinations of the constraint's rows that no null direction changes."""
    if null_basis is None or not null_basis.pivots.size or not len(constraint.matrix):
        return constraint
    directions = null_basis.directions / np.abs(null_basis.directions).max(0)
    left, values, _ = np.linalg.svd(constraint.matrix @ directions[constraint.indexes])
    rank = np.count_nonzero(values > _RANK_TOLERANCE)
    return constraint._replace(matrix=left[:, rank:].T @ constraint.matrix)


def _find_row_space(matrix: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span those of `matrix`."""
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    _, values, right = np.linalg.svd(matrix / np.where(norms, norms, 1), full_matrices=False)
    return right[values > 1e-13]
