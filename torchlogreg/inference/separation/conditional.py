"""Separation and collinearity within the groups of a conditional model.

A direction separates if it lowers no event's logit relative to a non-event of its group. So does a
direction that separates a binary model without an intercept of those pairs' differences.
"""

from dataclasses import replace

import numpy as np

from torchlogreg.inference.likelihood import MAX_PARAMETERS, Likelihood, count_parameters
from torchlogreg.inference.separation import detection
from torchlogreg.inference.separation.detection import Submodel
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.model.conditional_objective import ConditionalObjective
from torchlogreg.model.heads import SigmoidHead
from torchlogreg.model.losses import CrossEntropy
from torchlogreg.model.matched_sets import subtract_rows
from torchlogreg.model.objective import Objective

# In a group with more events and more non-events than this, only some pairs are compared.
_MAX_PARTNERS = 32
_SEPARATED_RESIDUAL = 1e-6


def diagnose_conditional(initial: Likelihood, mask: np.ndarray, is_converged: bool) -> Submodel:
    """Return the diagnosis of the weights in `mask`, as `diagnose_submodel` does."""
    objective, likelihood, columns = initial.objective, initial, initial.standardization
    assert isinstance(objective, ConditionalObjective)
    if count_parameters(objective) > MAX_PARAMETERS:
        return Submodel(initial, is_estimable=False)
    if not (is_converged and initial.decrement < detection.CONVERGED_DECREMENT):
        optimum = detection.find_optimum(objective, initial.theta, is_unconstrained=False)
        likelihood = replace(initial, theta=optimum)
    suboptimality = (initial.point.value - likelihood.point.value) * objective.rows.total_weight
    if detection.has_regular_optimum(likelihood):
        return Submodel(likelihood, suboptimality=suboptimality)

    block, sets = objective.rows.sample_rows, objective.loss.sets
    design = subtract_rows(block.matrix.copy_to_host(), *sets.list_pairs(_MAX_PARTNERS))
    pairs = Block(block.matrix.with_design(design), block.target.new_ones(len(design), 1))
    rows, head = StandardizedDataset.from_block(pairs), SigmoidHead(design.width)
    binary = Objective(rows, head, CrossEntropy(), objective.penalty, objective.has_outliers)
    start = Likelihood.from_mask(mask, binary, columns, likelihood.theta)
    submodel = detection.diagnose_submodel(start, mask, is_converged=False)
    if (null_basis := submodel.null_basis) is not None:
        # The diagnosis may have rescaled the columns.
        scales = np.append(columns.inverse_scale, 0)
        ratios = np.append(submodel.likelihood.standardization.inverse_scale, 0)
        np.divide(ratios, scales, ratios, where=scales != 0)
        null_basis = null_basis._replace(directions=null_basis.directions * ratios[:, None])
    likelihood = replace(likelihood, free=submodel.likelihood.free)
    submodel = replace(
        submodel, likelihood=likelihood, null_basis=null_basis, suboptimality=suboptimality
    )
    if not submodel.separated_row_count:
        return submodel
    # Count rows instead of pairs.
    residuals = sets.compute_losses(block.compute_logits(likelihood.theta).numpy()[:, 0])[1]
    is_predicted = np.abs(residuals[sets.order]) < _SEPARATED_RESIDUAL
    return replace(
        submodel,
        separated_row_count=max(1, int(is_predicted.sum())),
        separated_event_count=int(sets.is_event[is_predicted].sum()),
    )
