"""Whether a fit has a finite and unique optimum, and if not, which columns are the cause."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch

from torchlogreg.errors import Option
from torchlogreg.features.terms import Terms, Transform
from torchlogreg.formatting import format_count, format_list
from torchlogreg.inference.firth import Firth, FirthObjective
from torchlogreg.inference.likelihood import (
    MAX_PARAMETERS,
    Likelihood,
    find_linear_dependencies,
    is_positive_definite,
    split_submodels,
)
from torchlogreg.inference.options import explain_missing_inference, has_likelihood
from torchlogreg.inference.separation.conditional import diagnose_conditional
from torchlogreg.inference.separation.detection import Submodel, diagnose_submodel
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.heads import Head
from torchlogreg.model.losses import CrossEntropy, Focal
from torchlogreg.runtime.threads import reserve_kernel_threads
from torchlogreg.solvers.optimizers import Auto, Batching
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import FitResult
from torchlogreg.training.problem import Problem, build_problem


@dataclass(frozen=True)
class Diagnosis:
    """The names of the separated and the collinear terms, and warnings about them."""

    separated: list[str] = field(default_factory=list)
    collinear: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The float64 problem and its submodels. `compute_inference` pops them to release the rows.
    cache: list[tuple[Problem, list[Submodel]]] = field(
        default_factory=list, repr=False, compare=False
    )


def diagnose_fit(
    fit_config: FitConfig, data: Dataset, scaling: Scaling | None, fit: FitResult, terms: Terms
) -> tuple[FitResult, Diagnosis]:
    """Return `fit`, with the status "separated" if it has no finite optimum. Collective."""
    is_penalised = not fit_config.regularization.is_zero
    constraints = scaling.constraints if scaling else None
    if is_penalised and not constraints:
        return fit, Diagnosis()
    factors = constraints.penalty_factors if constraints else 1
    # The weights that neither a bound nor a penalty keeps finite.
    mask = ~(find_weights_at_bounds(scaling, fit) | ((factors > 0) & is_penalised))
    # Of the built-in losses, only the hinge attains its minimum at finite weights.
    can_separate = has_likelihood(fit_config) or type(fit_config.loss) is Focal
    if fit.status in ("diverged", "early_stopped") or not can_separate or not mask.any():
        return fit, Diagnosis()
    is_converged = fit.status == "converged" and fit_config.optimizer.is_exact(fit_config.batching)
    exact = replace(fit_config, loss=CrossEntropy(), optimizer=Auto(), batching=Batching())
    with torch.no_grad(), reserve_kernel_threads():
        problem = build_problem(replace(exact, dtype="float64"), data, scaling)
        theta, columns, submodels = problem.theta_from_head(fit.head), problem.standardization, []
        for outputs, objective in split_submodels(problem.objective):
            initial = Likelihood.from_mask(mask[outputs], objective, columns, theta[outputs])
            if isinstance(fit_config.optimizer, Firth):
                submodel = _diagnose_firth(initial)
            elif objective.family.is_conditional:
                submodel = diagnose_conditional(initial, mask[outputs], is_converged)
            else:
                submodel = diagnose_submodel(initial, mask[outputs], is_converged)
            submodels.append(replace(submodel, outputs=outputs))
    constant = np.flatnonzero((columns.inverse_scale == 0) & mask.all(0)).tolist()
    fit, diagnosis = _build_diagnosis(fit, submodels, constant, terms)
    if not explain_missing_inference(fit_config):
        diagnosis.cache.append((problem, submodels))
    return fit, diagnosis


def supports_firth(head: Head) -> bool:
    return head.out_features == 1 and not head.family.is_conditional


def find_weights_at_bounds(scaling: Scaling | None, fit: FitResult) -> np.ndarray:
    """Return a mask of the weights that equal one of their bounds, outputs × columns."""
    weight = fit.head.weight.detach().numpy()
    if not (bounds := scaling and scaling.constraints):
        return np.zeros(weight.shape, bool)
    return np.isclose(weight, bounds.lower, 1e-9, 0) | np.isclose(weight, bounds.upper, 1e-9, 0)


def _diagnose_firth(initial: Likelihood) -> Submodel:
    """Test for collinearity only, since Firth's estimate is always finite."""
    penalised = FirthObjective.from_objective(initial.objective)
    likelihood = replace(initial, objective=penalised, free=penalised.columns)
    if is_positive_definite(initial.information, initial.free, 1e-10):
        return Submodel(likelihood)
    null_basis = find_linear_dependencies(initial.rows, initial.free)
    collinear = np.flatnonzero(null_basis.directions[:-1].any(1)).tolist()
    return Submodel(likelihood, null_basis, collinear_columns=collinear)


def _build_diagnosis(
    fit: FitResult, submodels: list[Submodel], constant_columns: list[int], terms: Terms
) -> tuple[FitResult, Diagnosis]:
    def get_names(column_lists: Iterable[Sequence[int]]) -> list[str]:
        return [terms.names[j] for j in dict.fromkeys(chain(*column_lists))]

    separated = get_names(submodel.separating_columns for submodel in submodels)
    collinear = get_names(submodel.collinear_columns for submodel in submodels)
    constant, warnings = get_names([constant_columns]), []
    if separated or any(submodel.separated_row_count for submodel in submodels):
        warnings.append(_describe_separation(submodels, separated, fit.head.out_features == 1))
        warnings += _describe_separated_references(submodels, terms)
        firth = f"{Option('regularization=firth')}, or " * supports_firth(fit.head)
        advice = f"Use {firth}a penalty ({Option('regularization=l2')}); or drop the separating "
        fit = replace(fit, status="separated", advice=advice + "columns, or merge their levels.")
    elif not all(submodel.is_estimable for submodel in submodels):
        warnings.append(
            f"With more than {MAX_PARAMETERS:,} coefficients and no penalty, separation and "
            "collinearity cannot be ruled out. Distrust large coefficients, or use a penalty."
        )
    if collinear:
        warnings.append(
            f"Collinear terms: {format_list(collinear, 12)}. Each is a linear combination of "
            "others, so their coefficients are not identifiable. Drop one term of each set."
        )
    if constant:
        rows = "within each group" if fit.head.family.is_conditional else "in the training rows"
        warnings.append(f"Constant {rows}, and so not estimated: {format_list(constant, 12)}.")
    return fit, Diagnosis(separated, collinear + constant, warnings)


def _describe_separation(submodels: list[Submodel], names: list[str], is_binary: bool) -> str:
    submodel = max(submodels, key=lambda submodel: submodel.separated_row_count)
    count, events = submodel.separated_row_count, submodel.separated_event_count
    rows = format_count(count, "row") if count else "some rows"
    if not is_binary:
        finding = f"the absence of a class or label in {rows}"
    elif count == len(submodel.likelihood.rows):
        finding = "the outcome of every row"
    elif count > 1 and events in (0, count):
        finding = (
            f"the outcome in {rows}: {'each' if events else 'none'} of these {rows} is an event"
        )
    else:
        finding = f"the outcome in {rows}"
    return (
        f"Separation by {format_list(names, 12) or 'the intercept'}, so no finite fit exists. The "
        f"model perfectly predicts {finding}. The affected coefficients are infinite; their "
        "values show only where the solver stopped, and get no intervals."
    )


def _describe_separated_references(submodels: list[Submodel], terms: Terms) -> list[str]:
    """Warn of each separated reference level, which makes the intercept and all levels infinite."""

    def has_infinite_intercept(submodel: Submodel) -> bool:
        likelihood = submodel.likelihood
        intercepts = np.kron(np.eye(len(likelihood.theta)), likelihood.raw_coefficient_map[:1])
        return bool(submodel.find_inestimable(intercepts).any())

    if not any(has_infinite_intercept(submodel) for submodel in submodels if submodel.is_estimable):
        return []
    indexes = dict.fromkeys(j for submodel in submodels for j in submodel.separating_columns)
    counts = Counter(terms[j].source for j in indexes if terms[j].transform is Transform.LEVEL)
    return [
        f"The reference level of {column!r} separates, which makes all its other levels infinite. "
        f"To compare those with each other, choose one of them with {Option('data.reference')}."
        f"{column}=LEVEL."
        for column, count in counts.items()
        if count == len(terms.names[terms.level_columns[column]]) > 1
    ]
