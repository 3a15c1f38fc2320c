"""Goodness-of-fit statistics and hypothesis tests against the intercept-only model."""

import math
from typing import Any

import numpy as np

from torchlogreg.inference.firth import FirthObjective
from torchlogreg.inference.likelihood import (
    Likelihood,
    find_linear_dependencies,
    get_estimable_columns,
    to_host,
)
from torchlogreg.inference.profile import MAX_ITERATIONS, SubspaceBfgs
from torchlogreg.inference.results import compute_test_p_value
from torchlogreg.inference.sampling import SamplingDesign
from torchlogreg.inference.separation.detection import Submodel
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.objective import Objective, Point


def compute_fit_statistics(
    submodel: Submodel, design: SamplingDesign, covariance: np.ndarray
) -> dict[str, Any]:
    """Return the goodness of fit and the test of all slopes, as far as `design` allows them."""
    likelihood, count = submodel.likelihood, int(submodel.likelihood.free.sum())
    if submodel.separated_row_count:  # Infinite coefficients count as parameters.
        columns = get_estimable_columns(likelihood.standardization)
        rank = int(columns.sum()) - len(find_linear_dependencies(likelihood.rows, columns).pivots)
        count = rank * max(1, len(likelihood.theta) - 1) + likelihood.objective.intercept_count - 1
    statistics: dict[str, Any] = {"parameters": count}
    if design.counts_observations:
        statistics |= _compute_likelihood_statistics(likelihood, count)
    if design.kind == "model":
        statistics |= _compute_likelihood_ratio_test(likelihood, statistics)
    elif not submodel.separated_row_count:
        statistics |= _compute_wald_test(likelihood, covariance, design.design_df)
    return statistics


def _get_intercept_mask(likelihood: Likelihood) -> np.ndarray:
    objective, mask = likelihood.objective, np.zeros(likelihood.theta.shape, bool)
    first_output = int(objective.family.is_shift_invariant)
    mask[first_output:, -objective.intercept_count :] = likelihood.standardization.intercept != 0
    return mask.ravel()


def fit_null_model(likelihood: Likelihood, objective: Objective) -> Point:
    mask, start, inverse = _get_intercept_mask(likelihood), objective.create_zero_theta(), None
    if isinstance(objective, FirthObjective) and mask.any() and not likelihood.rows.has_offset:
        p = objective.estimate_null_probability()
        start[0, -1], inverse = math.log(p / (1 - p)), np.diag(mask / (p * (1 - p)))
    solver = SubspaceBfgs(objective, mask, inverse=inverse)
    if (count := objective.intercept_count) > 1:  # Equal cutpoints have an infinite loss.
        start[:, -count:] = likelihood.theta[:, -count:]
    return solver.solve_from(start, MAX_ITERATIONS)


def _compute_null_loss(likelihood: Likelihood) -> float:
    objective, rows = likelihood.objective, likelihood.rows
    if rows.has_offset or not likelihood.standardization.intercept:
        if isinstance(objective, FirthObjective):
            objective = Objective(rows, objective.head, objective.loss, objective.penalty)
        return fit_null_model(likelihood, objective).loss

    def sum_class_weights(block: Block) -> tuple[np.ndarray]:
        weight = None if block.weight is None else to_host(block.weight)
        classes = to_host(block.target[:, 0].long())
        return (np.bincount(classes, weight, objective.head.class_count),)

    proportions = rows.partitions.sum(sum_class_weights)[0] / rows.total_weight
    return float(-proportions @ np.log(np.where(proportions > 0, proportions, 1)))


def _compute_likelihood_statistics(likelihood: Likelihood, parameter_count: int) -> dict[str, Any]:
    total_weight = likelihood.rows.total_weight
    fitted = -total_weight * likelihood.point.loss
    null = -total_weight * _compute_null_loss(likelihood)
    statistics = {
        "log_likelihood": fitted,
        "null_log_likelihood": null,
        "deviance": -2 * fitted,
        "null_deviance": -2 * null,
        "aic": 2 * parameter_count - 2 * fitted,
        "bic": math.log(total_weight) * parameter_count - 2 * fitted,
        "mcfadden_r2": 1 - fitted / null if null else None,
    }
    if isinstance(objective := likelihood.objective, FirthObjective):
        statistics["penalized_log_likelihood"] = objective.compute_log_likelihood(likelihood.point)
    return statistics


def _compute_likelihood_ratio_test(likelihood: Likelihood, statistics: dict) -> dict[str, Any]:
    """Test that every slope is zero. Firth's null model keeps the full model's penalty."""
    objective, total_weight = likelihood.objective, likelihood.rows.total_weight
    df = statistics["parameters"] - int(_get_intercept_mask(likelihood).sum())
    if not isinstance(objective, FirthObjective):
        return _format_test("lr", statistics["null_deviance"] - statistics["deviance"], df)
    points = fit_null_model(likelihood, objective), objective(objective.create_zero_theta())
    null, zero = (2 * total_weight * (point.value - likelihood.point.value) for point in points)
    return _format_test("lr", null, df) | {"lr_chi2_with_intercept": zero}


def _compute_wald_test(
    likelihood: Likelihood, covariance: np.ndarray, design_df: int | None
) -> dict[str, Any]:
    """Test that every slope is zero, using `covariance`. With `design_df`, use an F test."""
    slopes = likelihood.free & ~_get_intercept_mask(likelihood)
    estimate = to_host(likelihood.theta).ravel()[slopes]
    chi2 = compute_wald_statistic(estimate, covariance[np.ix_(slopes, slopes)])
    return {} if math.isnan(chi2) else _format_test("wald", chi2, len(estimate), design_df)


def compute_wald_statistic(estimate: np.ndarray, covariance: np.ndarray) -> float:
    """Return NaN for a singular `covariance`, as when there are fewer clusters than estimates."""
    variances = covariance.diagonal()
    if not (len(estimate) and (variances > 0).all()):
        return math.nan
    if len(estimate) == 1:
        return float(estimate[0] ** 2 / variances[0])
    errors = np.sqrt(variances)
    values, vectors = np.linalg.eigh(covariance / errors / errors[:, None])
    return (
        float(((estimate / errors) @ vectors) ** 2 @ (1 / values))
        if values[0] > 1e-10
        else math.nan
    )


def _format_test(name: str, chi2: float, df: int, design_df: int | None = None) -> dict[str, Any]:
    if df < 1:
        return {}
    p_value = float(compute_test_p_value(chi2, df, design_df))
    return {f"{name}_chi2": max(chi2, 0.0), f"{name}_df": df, f"{name}_p_value": p_value}
