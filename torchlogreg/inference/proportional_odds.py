"""Brant's test: do the binary models at the cutpoints of an ordinal model share their slopes?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.features.terms import Terms
from torchlogreg.formatting import format_list
from torchlogreg.inference.hypotheses import TermGroup
from torchlogreg.inference.likelihood import Likelihood, to_host
from torchlogreg.inference.profile import MAX_ITERATIONS
from torchlogreg.inference.results import compute_test_p_value
from torchlogreg.inference.sampling import SamplingDesign
from torchlogreg.inference.tests import compute_wald_statistic
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.curvature import compute_loss_hessian_blocks
from torchlogreg.model.heads import SigmoidHead
from torchlogreg.model.losses import CrossEntropy
from torchlogreg.model.objective import Objective
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.optimizers import Batching, Newton

# The limits on the binary models' coefficients in all, and on rows × their square.
_MAX_PARAMETERS, _MAX_COST = 500, 2e10
# A slope is infinite if its variance is this many times that in the ordinal model.
_MAX_VARIANCE_RATIO = 1e5


class _CutpointLikelihood(Likelihood):
    """One binary output per cutpoint. The outputs share no parameter."""

    @cached_property
    def information(self) -> np.ndarray:
        return to_host(torch.block_diag(*compute_loss_hessian_blocks(self.objective, self.theta)))


def compute_brant_test(
    ordinal: Likelihood,
    design: SamplingDesign,
    terms: Terms,
    groups: Sequence[TermGroup],
    notes: list[str],
) -> dict[str, Any] | None:
    """Return the overall test, with one per variable under "terms". Collective.

    The reason for any omission is appended to `notes`.
    """
    cutpoint_count, width = ordinal.objective.intercept_count, len(terms) + 1
    count = cutpoint_count * width
    if count > _MAX_PARAMETERS or len(ordinal.rows) * count**2 > _MAX_COST:
        notes.append("No test of proportional odds: too many rows, classes and terms at once.")
        return None
    binary = _fit_cutpoint_models(ordinal)
    is_sandwich = design.kind != "model"
    covariance = design.covariance(binary) if is_sandwich else _compute_model_covariance(binary)
    variances = binary.inverse.diagonal().reshape(cutpoint_count, width).max(0)[:-1]
    is_finite = variances <= _MAX_VARIANCE_RATIO * ordinal.inverse.diagonal()[: len(terms)]
    if names := format_list([terms.names[j] for j in np.flatnonzero(~is_finite)]):
        notes.append(f"The test of proportional odds omits {names}: separation at a cutpoint.")

    is_tested = is_finite & ordinal.free[: len(terms)]

    def compare_slopes(columns: Sequence[int]) -> dict[str, Any]:
        selection = np.eye(width)[[j for j in columns if is_tested[j]]]
        contrasts = np.kron(np.diff(np.eye(cutpoint_count), axis=0), selection)
        differences, df = contrasts @ to_host(binary.theta).ravel(), len(contrasts)
        chi2 = compute_wald_statistic(differences, contrasts @ covariance @ contrasts.T)
        if math.isnan(chi2):
            return {"chi2": None, "df": df, "p_value": None}
        p_value = float(compute_test_p_value(chi2, df, design.design_df))
        return {"chi2": chi2, "df": df, "p_value": p_value}

    tests = [{"term": group.name} | compare_slopes(group.columns) for group in groups]
    return compare_slopes(range(len(terms))) | {"terms": tests}


def _fit_cutpoint_models(ordinal: Likelihood) -> Likelihood:
    """Fit the events "above cutpoint k", starting from the ordinal model."""
    count, matrix = ordinal.objective.intercept_count, ordinal.rows.matrix
    slopes, intercepts = ordinal.theta[0, :-count], ordinal.theta[0, -count:]
    start = torch.cat([slopes.expand(count, -1), intercepts[:, None]], 1)

    def binarize_target(block: Block) -> Block:
        return replace(block, target=(block.target > torch.arange(count)).double())

    head, zeros = SigmoidHead(matrix.width - 1, count, multilabel=True), torch.zeros_like(start[0])
    rows = ordinal.rows.map(binarize_target)
    objective = Objective(rows, head, CrossEntropy(), Penalty(zeros, zeros))
    objective = replace(objective, has_outliers=ordinal.objective.has_outliers)
    solver = Newton(tol=1e-14).build(objective, Batching(), MAX_ITERATIONS, 0)
    theta = solver.solve_from(start, MAX_ITERATIONS).theta
    free = np.tile(np.append(ordinal.free[:-count], True), count)
    return _CutpointLikelihood(objective, ordinal.standardization, theta, free)


def _compute_model_covariance(binary: Likelihood) -> np.ndarray:
    """The events above the cutpoints k ≤ l have the covariance p_l (1 - p_k)."""

    def sum_meat(block: Block) -> tuple[Tensor]:
        probabilities = block.compute_logits(binary.theta).sigmoid()

        def iterate_factors() -> Iterator[Tensor]:
            for column in probabilities.T:  # Only the entries from the diagonal on are read.
                yield block.apply_weights(probabilities * (1 - column[:, None]))

        return (binary.objective.compute_joint_gram(block.matrix, iterate_factors()),)

    bread = binary.inverse / binary.rows.total_weight
    return bread @ to_host(binary.rows.partitions.sum(sum_meat)[0]) @ bread
