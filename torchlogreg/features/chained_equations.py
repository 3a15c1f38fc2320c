"""Multiple imputation by chained equations. Each missing cell gets a donor: an observed row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

CYCLE_COUNT = 10
_DONOR_COUNT = 5
# Keeps a linear model's Gram matrix invertible, relative to the row count.
_LINEAR_RIDGE = 1e-7
# A normal prior on the logistic models' slopes keeps them finite under separation.
_PRIOR_PRECISION = 1 / 2.5**2
# A multinomial model with more coefficients is replaced by discriminant analysis.
_MAX_LOGISTIC_PARAMETERS = 300
_MAX_NEWTON_STEPS = 50


@dataclass(frozen=True)
class IncompleteVariable:
    # Its columns among the predictors.
    columns: slice
    is_missing: np.ndarray
    # Each observed row's level index, from 0 without gaps. None for a number.
    levels: np.ndarray | None
    # The predictors that interact with it in the analysis model.
    modifier_columns: Sequence[int] = ()

    @cached_property
    def observed_rows(self) -> np.ndarray:
        return np.flatnonzero(~self.is_missing)

    @cached_property
    def missing_rows(self) -> np.ndarray:
        return np.flatnonzero(self.is_missing)

    @cached_property
    def level_rows(self) -> np.ndarray:
        """An observed row with each level."""
        assert self.levels is not None
        return self.observed_rows[np.unique(self.levels, return_index=True)[1]]


@dataclass(frozen=True)
class ChainedEquations:
    """Regresses each of `variables` in turn on all other `predictors`."""

    # Rows × columns of about unit scale: a column of ones, then the outcome's indicators.
    predictors: np.ndarray
    outcome_columns: slice
    variables: Sequence[IncompleteVariable]

    def draw_donors(self, random: np.random.Generator) -> list[np.ndarray]:
        """Run one chain, and return for each variable the donors of its `missing_rows`."""
        X, variables = self.predictors.copy(), self.variables
        donors = [random.choice(v.observed_rows, len(v.missing_rows)) for v in variables]
        for variable, rows in zip(variables, donors, strict=True):
            X[variable.missing_rows, variable.columns] = X[rows, variable.columns]
        models = [_LevelModel() for _ in variables]
        # The predictors of a single variable never change.
        for remaining_cycles in reversed(range(CYCLE_COUNT if len(variables) > 1 else 1)):
            for index, variable in enumerate(variables):
                observed = self._select_predictors(X, variable, variable.observed_rows)
                missing = self._select_predictors(X, variable, variable.missing_rows)
                if variable.levels is None:
                    values = X[variable.observed_rows, variable.columns.start]
                    rows = variable.observed_rows[_match_means(observed, values, missing, random)]
                else:
                    arguments = observed, variable.levels, missing, random, not remaining_cycles
                    rows = variable.level_rows[models[index].draw_levels(*arguments)]
                X[variable.missing_rows, variable.columns] = X[rows, variable.columns]
                donors[index] = rows
        return donors

    def _select_predictors(
        self, X: np.ndarray, variable: IncompleteVariable, rows: np.ndarray
    ) -> np.ndarray:
        """If x interacts with z in the analysis, z and the outcome interact in predicting x."""
        X = X.take(rows, 0)
        X[:, variable.columns] = 0
        if not variable.modifier_columns:
            return X
        products = X[:, self.outcome_columns, None] * X[:, None, variable.modifier_columns]
        return np.hstack([X, products.reshape(len(X), -1)])


def _match_means(
    observed: np.ndarray, values: np.ndarray, missing: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Return a row of `observed` for each row of `missing`, by predictive mean matching.

    Donors have least-squares predictions, and recipients those of a posterior draw.
    """
    gram = observed.T @ observed
    df = max(1, len(values) - int(np.count_nonzero(gram.diagonal())))
    factor = _factor_inverse(gram, _LINEAR_RIDGE * len(values))
    weight = factor @ (values @ observed @ factor)
    means = observed @ weight
    deviation = np.sqrt(np.square(values - means).sum() / random.chisquare(df))
    targets = missing @ (weight + deviation * factor @ random.standard_normal(len(weight)))
    order = means.argsort()
    # Rounding makes the predictions of equal rows equal.
    means, count = means[order].round(9), min(_DONOR_COUNT, len(means))
    # The nearest donors are adjacent in `order`.
    firsts = np.searchsorted((means[:-count] + means[count:]) / 2, targets)
    positions = firsts + random.integers(count, size=len(targets))
    if (is_new := np.diff(means, prepend=np.nan) != 0).all():
        return order[positions]
    # Donors with equal predictions are drawn by the Bayesian bootstrap.
    runs, run_starts = is_new.cumsum()[positions], np.append(np.flatnonzero(is_new), len(means))
    totals = np.append(0, random.standard_exponential(len(means)).cumsum())
    draws = random.uniform(totals[run_starts[runs - 1]], totals[run_starts[runs]])
    return order[np.searchsorted(totals[1:-1], draws, "right")]


def _factor_inverse(matrix: np.ndarray, ridge: np.ndarray | float) -> np.ndarray:
    """Return an F for which `F @ F.T` inverts `matrix` plus the diagonal `ridge`."""
    return np.linalg.inv(np.linalg.cholesky(matrix + ridge * np.eye(len(matrix)))).T


class _LevelModel:
    """Multinomial logistic regression, which starts from its fit in the previous cycle."""

    # The levels after the first × predictors, and `_factor_inverse` of the Hessian.
    weight: np.ndarray | None = None
    factor: np.ndarray | None = None

    def draw_levels(
        self,
        observed: np.ndarray,
        levels: np.ndarray,
        missing: np.ndarray,
        random: np.random.Generator,
        is_final: bool,
    ) -> np.ndarray:
        """Return a level for each row of `missing`. Unless `is_final`, a Hessian may be reused."""
        if levels.max() > 1 and levels.max() * observed.shape[1] > _MAX_LOGISTIC_PARAMETERS:
            logits = _draw_discriminants(observed, levels, missing, random)
        else:
            weight, factor = self._fit(observed, levels, None if is_final else self.factor)
            self.weight, self.factor = weight, factor
            weight = weight + (factor @ random.standard_normal(weight.size)).reshape(weight.shape)
            logits = np.vstack([np.zeros(len(missing)), weight @ missing.T])
        totals = np.exp(logits - logits.max(0)).cumsum(0)
        return (totals < random.random(len(missing)) * totals[-1]).sum(0)

    def _fit(
        self, X: np.ndarray, levels: np.ndarray, factor: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run Newton's method to a fraction of a standard error from the posterior mode."""
        count, width = levels.max(), X.shape[1]
        indicators = levels == np.arange(1, count + 1)[:, None]
        precision = np.tile(np.append(1e-4, np.full(width - 1, _PRIOR_PRECISION)), (count, 1))

        def evaluate(weight: np.ndarray) -> tuple[float, np.ndarray]:
            logits = weight @ X.T
            largest = logits.max(0, initial=0)
            odds = np.exp(logits - largest)
            totals = odds.sum(0) + np.exp(-largest)
            loss = (np.log(totals) + largest).sum() - np.vdot(logits, indicators)
            return loss + np.vdot(precision * weight, weight) / 2, odds / totals

        weight = np.zeros((count, width)) if self.weight is None else self.weight
        (loss, probabilities), decrement = evaluate(weight), np.inf
        for _ in range(_MAX_NEWTON_STEPS):
            gradient = ((probabilities - indicators) @ X + precision * weight).ravel()
            # A new Hessian is needed far from the mode, and if the old one gives slow progress.
            limit = min(decrement / 4, 10 * weight.size)
            if factor is None or np.square(gradient @ factor).sum() > limit:
                factor = _factor_inverse(_compute_hessian(X, probabilities), precision.ravel())
            decrement = np.square(gradient @ factor).sum()
            step = (factor @ (gradient @ factor)).reshape(weight.shape)
            if decrement < 1:
                return weight - step, factor
            while (trial := evaluate(weight - step))[0] > loss:
                step /= 2
            weight, (loss, probabilities) = weight - step, trial
        assert factor is not None
        return weight, factor


def _compute_hessian(X: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    count, width = len(probabilities), X.shape[1]
    hessian = np.empty((count, width, count, width))
    for first, second in zip(*np.triu_indices(count), strict=True):
        factors = probabilities[first] * ((first == second) - probabilities[second])
        hessian[first, :, second] = hessian[second, :, first] = X.T @ (X * factors[:, None])
    return hessian.reshape(count * width, -1)


def _draw_discriminants(
    observed: np.ndarray, levels: np.ndarray, missing: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Return levels × `missing` logits of linear discriminant analysis on a Bayesian bootstrap."""
    weights = random.standard_exponential(len(levels))
    totals = np.bincount(levels, weights)
    sums = [np.bincount(levels, weights * column) for column in observed.T]
    means = np.transpose(sums) / totals[:, None]
    residuals = (observed - means[levels]) * np.sqrt(weights / weights.sum())[:, None]
    factor = _factor_inverse(residuals.T @ residuals, _LINEAR_RIDGE)
    means = means @ factor
    intercepts = np.log(totals) - np.square(means).sum(1) / 2
    return means @ (missing @ factor).T + intercepts[:, None]
