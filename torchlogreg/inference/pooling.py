"""Rubin's rules: one `Inference` from those of several imputations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.inference.hypotheses import Hypothesis
from torchlogreg.inference.results import (
    Contrast,
    Estimates,
    Inference,
    MarginalEffects,
    PoolingDetails,
    compute_critical_value,
    compute_test_p_value,
)
from torchlogreg.inference.tests import compute_wald_statistic
from torchlogreg.model.heads import Head
from torchlogreg.model.uncertainty import CoefficientCovariance

# The statistics of a fit that are equal in all imputations, or describe the first.
_DESIGN_STATISTICS = (
    *("method", "level", "intervals", "p_values", "covariance", "observations", "clusters"),
    *("strata", "weight_type", "design_df", "parameters", "term_tests", "events_per_parameter"),
    *("exposure", "notes"),
)


class _PooledValues(NamedTuple):
    estimates: Estimates
    df: np.ndarray
    missing_information: np.ndarray


@dataclass(frozen=True)
class RubinsRules:
    # Of the imputations, each with Wald tests and intervals.
    tables: Sequence[Inference]
    heads: Sequence[Head]

    @property
    def _inflation(self) -> float:
        """The factor on the between-imputation variance, for a finite number of imputations."""
        return 1 + 1 / len(self.tables)

    def pool_tables(self, hypotheses: Sequence[Hypothesis]) -> Inference:
        first, estimates = self.tables[0], np.array([table.estimate for table in self.tables])
        for table in self.tables:
            if not table.has_tests:
                empty = Estimates.from_errors(estimates.mean(0), table.std_error)
                return replace(table, **vars(empty))
        pooled = self._pool_values(estimates, [table.std_error for table in self.tables])
        statistics = {
            key: first.statistics[key] for key in _DESIGN_STATISTICS if key in first.statistics
        }
        statistics["imputations"] = len(self.tables)
        if first.statistics.get("proportional_odds"):
            statistics["proportional_odds"] = self._pool_brant_tests()
        table = replace(
            first,
            **vars(pooled.estimates),
            marginal_effects=self._pool_effects(),
            contrasts=tuple(self._pool_contrasts()),
            pooling=PoolingDetails(pooled.df, pooled.missing_information),
            statistics=statistics,
            term_tests=(),
        )
        if first.covariance is None:
            return table
        within = np.mean([np.asarray(table.covariance) for table in self.tables], 0)
        between = self._compute_between(estimates.reshape(len(estimates), -1))
        by_name, tests = {hypothesis.name: hypothesis for hypothesis in hypotheses}, []
        for test in first.term_tests:
            moments = table.estimate, within, between
            chi2, p_value = self._test_hypothesis(by_name[test.term], test.output, *moments)
            tests.append(test._replace(chi2=chi2, p_value=p_value))
        centered = self._pool_centered_covariances(float(np.nanmin(pooled.df, initial=math.inf)))
        return replace(
            table,
            covariance=within + between,
            centered_covariance=centered,
            term_tests=tuple(tests),
        )

    def _compute_between(self, estimates: np.ndarray) -> np.ndarray:
        """Return the inflated covariance of `estimates`, which is imputations × values."""
        deviations = estimates - estimates.mean(0)
        return deviations.T @ deviations * (self._inflation / (len(estimates) - 1))

    def _compute_df(self, fraction: Any, dimension: int = 1) -> Any:
        """Return Barnard and Rubin's degrees of freedom, given the variance `fraction` between."""
        statistics = self.tables[0].statistics
        count = statistics.get("outputs", [statistics])[0].get("parameters", 0)
        complete_df = statistics["design_df"] or max(1, statistics["observations"] - count)
        observed_df = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - fraction)
        return 1 / (fraction**2 / (dimension * (len(self.tables) - 1)) + 1 / observed_df)

    def _pool_values(self, estimates: Any, errors: Any) -> _PooledValues:
        between = self._inflation * np.var(estimates, 0, ddof=1)
        total = np.square(errors).mean(0) + between
        df = self._compute_df(fraction := between / total)
        level = self.tables[0].statistics["level"]
        pooled = Estimates.from_errors(np.mean(estimates, 0), np.sqrt(total), df, level)
        return _PooledValues(pooled, df, fraction + (1 - fraction) * 2 / (df + 3))

    def _pool_effects(self) -> MarginalEffects | None:
        effects = [table.marginal_effects for table in self.tables if table.marginal_effects]
        if len(effects) < len(self.tables):
            return None
        pooled = self._pool_values([e.estimate for e in effects], [e.std_error for e in effects])
        return replace(effects[0], **vars(pooled.estimates))

    def _pool_contrasts(self) -> Iterator[Contrast]:
        """Ratios are pooled as logarithms."""
        for rows in zip(*(table.contrasts for table in self.tables), strict=True):
            first, values = rows[0], np.array([[row.estimate] for row in rows])
            is_ratio, errors = first.quantity.endswith("ratio"), [[row.std_error] for row in rows]
            with np.errstate(divide="ignore", invalid="ignore"):
                table = self._pool_values(np.log(values) if is_ratio else values, errors).estimates
            limits = np.concatenate([table.estimate, table.ci_low, table.ci_high])
            is_risk = first.quantity == "risk"
            estimate, low, high = (
                np.exp(limits) if is_ratio else limits.clip(0, 1) if is_risk else limits
            )
            yield first._replace(
                estimate=float(estimate),
                std_error=table.std_error.item(),
                ci_low=float(low),
                ci_high=float(high),
                p_value=math.nan if is_risk else table.p_value.item(),
            )

    def _test_hypothesis(
        self,
        hypothesis: Hypothesis,
        output: int | None,
        estimate: np.ndarray,
        within: np.ndarray,
        between: np.ndarray,
    ) -> tuple[float, float]:
        """Return the type II Wald statistic D1 times its degrees of freedom, and the p-value."""
        output_count, width = estimate.shape
        outputs = np.eye(output_count)[[output or 0]]
        if self.heads[0].family.is_shift_invariant:
            outputs = np.diff(np.eye(output_count), axis=0)
        identity = np.eye(width)[width - self.heads[0].in_features :]
        # The coefficients of constant columns are fixed at 0.
        identity[:, (within.diagonal() == 0).reshape(estimate.shape).all(0)] = 0

        def build_matrix(columns: Sequence[int], matrix: np.ndarray | None) -> np.ndarray:
            rows = identity[list(columns)] if matrix is None else matrix @ identity[list(columns)]
            return np.kron(outputs, rows[rows.any(1)])

        tested = build_matrix(hypothesis.columns, hypothesis.matrix)
        excluded = build_matrix(hypothesis.excluded_columns, None)
        used = np.flatnonzero(tested.any(0) | excluded.any(0))
        tested, excluded, count = tested[:, used], excluded[:, used], len(tested)
        within, between = within[np.ix_(used, used)], between[np.ix_(used, used)]
        if not count or np.isnan(within).any():
            return math.nan, math.nan
        images = excluded @ (within + between)
        tested = tested - np.linalg.lstsq(images @ excluded.T, images @ tested.T)[0].T @ excluded
        within, between = tested @ within @ tested.T, tested @ between @ tested.T
        if math.isnan(chi2 := compute_wald_statistic(tested @ estimate.ravel()[used], within)):
            return math.nan, math.nan
        ratio = np.trace(np.linalg.solve(within, between)) / count
        chi2, df = float(chi2 / (1 + ratio)), self._compute_df(ratio / (1 + ratio), count)
        return chi2, float(compute_test_p_value(chi2, count, df))

    def _pool_centered_covariances(self, df: float) -> CoefficientCovariance:
        """Pool about the first imputation's centre. Intervals of predictions get the t of `df`."""
        covariances: list[Any] = [table.centered_covariance for table in self.tables]
        first, matrices, directions, parameters = covariances[0], [], [], []
        for covariance, head in zip(covariances, self.heads, strict=True):
            weight, bias = head.weight.numpy(force=True), head.bias.numpy(force=True)
            intercepts = bias.reshape(len(weight), -1) + (weight @ first.center)[:, None]
            parameters.append(np.hstack([weight, intercepts]).reshape(len(first.matrix), -1))
            shift: np.ndarray = np.eye(weight.shape[1] + intercepts.shape[1])
            shift[weight.shape[1] :, : weight.shape[1]] = first.center - covariance.center
            shift = np.kron(np.eye(len(weight) // len(first.matrix)), shift)
            matrices.append(shift @ covariance.matrix @ shift.T)
            directions.append(shift @ covariance.null_directions)
        between = [self._compute_between(block) for block in np.stack(parameters, 1)]
        return replace(
            first,
            matrix=np.mean(matrices, 0) + between,
            null_directions=np.concatenate(directions, 2),
            critical_value=compute_critical_value(first.confidence_level, df),
        )

    def _pool_brant_tests(self) -> dict[str, Any] | None:
        """Pool the overall statistics by the rule D2 of Li, Meng, Raghunathan and Rubin."""
        tests = [table.statistics.get("proportional_odds") or {} for table in self.tables]
        if any(test.get("chi2") is None or test["df"] != tests[0]["df"] for test in tests):
            return None
        chi2, df, count = np.array([test["chi2"] for test in tests]), tests[0]["df"], len(tests)
        ratio = max(self._inflation * np.sqrt(chi2).var(ddof=1), 1e-9)
        pooled = max(0.0, float(chi2.mean() - df * ratio * (count + 1) / (count - 1)) / (1 + ratio))
        denominator_df = df ** (-3 / count) * (count - 1) * (1 + 1 / ratio) ** 2
        denominator_df = min(denominator_df, self._compute_df(0.0))
        p_value = float(compute_test_p_value(pooled, df, denominator_df))
        return {"chi2": float(pooled), "df": df, "p_value": p_value, "terms": []}
