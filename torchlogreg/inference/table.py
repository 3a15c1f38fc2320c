"""The coefficient table of an unpenalised or Firth fit, with its covariance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchlogreg.errors import InputError, Option
from torchlogreg.features.groups import Strata
from torchlogreg.features.terms import Terms
from torchlogreg.formatting import format_list
from torchlogreg.inference import tests
from torchlogreg.inference.diagnosis import Diagnosis, find_weights_at_bounds, supports_firth
from torchlogreg.inference.likelihood import MAX_PARAMETERS, count_parameters
from torchlogreg.inference.options import (
    InferenceMethod,
    InferenceOptions,
    explain_missing_inference,
)
from torchlogreg.inference.profile_batch import compute_profiles
from torchlogreg.inference.results import (
    Estimates,
    Inference,
    compute_chi2_p_value,
    compute_critical_value,
)
from torchlogreg.inference.sampling import SamplingDesign
from torchlogreg.inference.separation.detection import Submodel
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.inference.variables import EstimatedSubmodel, VariableAnalysis
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.uncertainty import CoefficientCovariance
from torchlogreg.runtime.threads import reserve_kernel_threads
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import FitResult

# A fit with this log-likelihood gap is a tenth of a standard error from the optimum.
_MAX_SUBOPTIMALITY = 0.005


def compute_inference(
    fit_config: FitConfig,
    data: Dataset,
    scaling: Scaling | None,
    fit: FitResult,
    diagnosis: Diagnosis,
    terms: Terms,
    options: InferenceOptions | None = None,
    groups: np.ndarray | None = None,
    reference_class: int | None = None,
    *,
    strata: Strata | None = None,
    notes: Sequence[str] = (),
    source: SourceRows | None = None,
    is_crude: bool = False,
) -> Inference | None:
    """Return the table of `fit`, or None if `explain_missing_inference` gives a reason.

    Any other invalid value is NaN, with a note. Collective: `groups` has an entry per row of all
    ranks. `diagnosis` can be used only once. `notes` are printed under the table.
    `is_crude` omits the term tests, marginal effects, contrasts and diagnostics.
    """
    if explain_missing_inference(fit_config):
        return None
    options = options or InferenceOptions()
    if options.covariance == "cluster" and groups is None:
        raise InputError(
            f"{Option('report.covariance=cluster')} needs a cluster for each row. Name the column "
            f"that identifies the clusters with {Option('data.group')}."
        )
    weight, bias = fit.head.weight.detach().numpy(), fit.head.bias.detach().numpy()
    estimate = fit.head.family.stack_coefficients(weight, bias)
    cached = diagnosis.cache.pop() if diagnosis.cache else None
    if bounded := np.flatnonzero(find_weights_at_bounds(scaling, fit).any(0)).tolist():
        reason = f"the coefficient of {format_list([terms.names[j] for j in bounded])} is at its "
        reason += f"bound. For them, unset {Option('regularization.bounds')}."
        return Inference.without_tests(estimate, reason)
    if cached is None or fit.status not in ("converged", "separated"):
        return Inference.without_tests(estimate, _describe_unconverged_fit())
    problem, submodels = cached
    design = SamplingDesign.from_data(problem, data, options, groups, strata)
    if reason := _find_omission_reason(fit, submodels, design):
        return Inference.without_tests(estimate, reason)
    objective = problem.objective
    method = InferenceMethod.from_options(fit_config, options.intervals, objective, design.kind)
    builder = _TableBuilder(method, design, options.confidence_level, reference_class, estimate)
    builder.notes += [*notes, *design.notes, *method.notes]
    variables = VariableAnalysis(data, problem, terms, source or SourceRows(), options, design)
    with torch.no_grad(), reserve_kernel_threads():
        table = builder.build(submodels)
        return table if is_crude else variables.extend_table(table, method, builder.submodels)


def _find_omission_reason(fit: FitResult, submodels: list[Submodel], design: SamplingDesign) -> str:
    """Return why no coefficient gets a standard error, or an empty string."""
    objective = submodels[0].likelihood.objective
    if (count := count_parameters(objective)) > MAX_PARAMETERS:
        return (
            f"the model has {count:,} coefficients, and the limit is {MAX_PARAMETERS:,}. "
            "For them, choose fewer columns with data.features."
        )
    if not any(submodel.is_estimable for submodel in submodels):
        remedy = Option("regularization=firth") if supports_firth(fit.head) else "fewer columns"
        return f"every row is separated, so no coefficient is finite. For them, use {remedy}."
    limit = _MAX_SUBOPTIMALITY * objective.rows.total_weight / design.observations
    if any(submodel.suboptimality > limit for submodel in submodels):
        return _describe_unconverged_fit()
    return design.omission_reason


def _describe_unconverged_fit() -> str:
    return (
        "the fit stopped short of the optimum. For them, use optimizer=auto batch=full, with no "
        f"limit on {Option('trainer.epochs')} and the default {Option('optimizer.tol')}."
    )


@dataclass
class _TableBuilder:
    """Accumulates the coefficients' statistics, one submodel at a time."""

    method: InferenceMethod
    design: SamplingDesign
    confidence_level: float
    reference_class: int | None
    estimate: np.ndarray

    def __post_init__(self) -> None:
        self.error, self.low, self.high, self.chi2 = np.full((4, *self.estimate.shape), np.nan)
        self.submodels: list[EstimatedSubmodel] = []
        self.notes: list[str] = []

    def _add_submodel(self, submodel: Submodel) -> dict[str, Any]:
        """Fill the rows of `submodel`'s outputs, and return its fit statistics."""
        if not submodel.is_estimable:
            return {}
        likelihood, outputs = submodel.likelihood, submodel.outputs
        shape = likelihood.theta.shape
        contrast, reference = np.eye(shape[0]), self.reference_class
        if shape[0] > 1:  # Softmax coefficients are relative to a reference class, or the mean.
            contrast = contrast - (1 / shape[0] if reference is None else contrast[reference])
        functionals = np.kron(contrast, likelihood.raw_coefficient_map)
        covariance = self.design.covariance(likelihood)
        raw_covariance = functionals @ covariance @ functionals.T
        variance, inestimable = raw_covariance.diagonal(), submodel.find_inestimable(functionals)
        has_error = (variance > 0) & ~inestimable
        if submodel.separated_row_count and shape[0] > 1 and not has_error.any():
            self.notes.append(
                "The reference class is separated, so no coefficient has a standard error. "
                f"Choose another reference class with {Option('data.reference')}."
            )
        self.error[outputs] = np.sqrt(np.where(has_error, variance, np.nan)).reshape(shape)
        if self.method.uses_profile:
            profiles = compute_profiles(likelihood, functionals[has_error], self.confidence_level)
            for array, values in zip((self.low, self.high, self.chi2), profiles, strict=True):
                array[outputs][has_error.reshape(shape)] = values
        raw_covariance[inestimable] = raw_covariance[:, inestimable] = np.nan
        is_valid = has_error.reshape(shape).any(0) & ~inestimable.reshape(shape).any(0)
        is_valid = is_valid[likelihood.objective.intercept_count :]
        self.submodels.append(
            EstimatedSubmodel(submodel, covariance, raw_covariance, contrast, is_valid)
        )
        return tests.compute_fit_statistics(submodel, self.design, covariance)

    def build(self, submodels: list[Submodel]) -> Inference:
        fit_statistics = [self._add_submodel(submodel) for submodel in submodels]
        method, design_df, level = self.method, self.design.design_df, self.confidence_level
        statistics = method.statistics | {"level": level} | self.design.statistics
        statistics |= fit_statistics[0] if len(fit_statistics) == 1 else {"outputs": fit_statistics}
        estimates = Estimates.from_errors(self.estimate, self.error, design_df, level)
        table = Inference(**vars(estimates), **self._join_covariances(len(submodels)))
        if method.uses_profile:
            lr_p_value = compute_chi2_p_value(self.chi2, 1)
            p_value = lr_p_value if method.is_firth else table.p_value
            table = replace(table, ci_low=self.low, ci_high=self.high, p_value=p_value)
            table = replace(table, lr_chi2=self.chi2, lr_p_value=lr_p_value)
            if (np.isnan(self.low + self.high + self.chi2) & np.isfinite(self.error)).any():
                self.notes.append("Some profiles did not converge; their cells are empty.")
        return replace(table, statistics=statistics, notes=tuple(self.notes))

    def _join_covariances(self, submodel_count: int) -> dict[str, Any]:
        """Return the fields `covariance` and `centered_covariance` of an `Inference`."""
        size = self.estimate.size
        if submodel_count > 1 and size > MAX_PARAMETERS:
            return {}
        width, raw = size // submodel_count, np.full((size, size), np.nan)
        matrices = np.zeros((submodel_count, width, width))
        null_bases = [item.submodel.null_basis for item in self.submodels]
        null_count = max(len(basis.pivots) if basis else 0 for basis in null_bases)
        has_gaps = len(self.submodels) < submodel_count
        directions = np.zeros((submodel_count, width, max(null_count, has_gaps)))
        directions[:, -1] = 1  # For a submodel with no finite fit, no logit is estimable.
        center = self.submodels[0].submodel.likelihood.standardization.center
        for item, basis in zip(self.submodels, null_bases, strict=True):
            index, likelihood = item.submodel.outputs.start or 0, item.submodel.likelihood
            block = slice(index * width, (index + 1) * width)
            raw[block, block] = item.raw_covariance
            # The map from the solver's parameters to those of the raw columns minus `center`.
            own = likelihood.standardization
            shifted = replace(own, center=own.center - center)
            weight, bias = shifted.to_raw_units(np.eye(likelihood.objective.width))
            single = np.column_stack([weight, bias.reshape(len(weight), -1)]).T
            transform = np.kron(np.eye(len(likelihood.theta)), single)
            matrices[index] = transform @ item.covariance @ transform.T
            directions[index] = 0
            if basis:
                directions[index, :, : len(basis.pivots)] = transform @ basis.directions
        # A column of zeros, such as an empty cell of an interaction, has no estimate either.
        likelihood = self.submodels[0].submodel.likelihood
        is_zero = (likelihood.standardization.inverse_scale == 0) & (center == 0)
        if is_zero.any():
            units = np.kron(
                np.eye(len(likelihood.theta)),
                np.eye(likelihood.objective.width, len(center))[:, is_zero],
            )
            directions = np.concatenate([directions, np.tile(units, (submodel_count, 1, 1))], 2)
        critical_value = compute_critical_value(self.confidence_level, self.design.design_df)
        centered = CoefficientCovariance(
            center, matrices, directions, self.confidence_level, critical_value
        )
        return {"covariance": raw, "centered_covariance": centered}
