"""Average marginal effects: each term's effect on the probabilities, over the training rows.

A numeric term gets the mean derivative. An indicator or level gets the mean difference from the
reference level. Standard errors are by the delta method.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchlogreg.features.scaling import find_binary_columns
from torchlogreg.features.terms import Terms
from torchlogreg.inference.likelihood import Likelihood, to_host
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.heads import SigmoidHead
from torchlogreg.model.losses import CrossEntropy
from torchlogreg.model.objective import Objective

# The limit on rows × outputs × logits × passes over the data.
MAX_COST = 1e9

type ArrayPair = tuple[np.ndarray, np.ndarray]


def compute_marginal_effects(
    likelihood: Likelihood, terms: Terms, covariance: np.ndarray, columns: np.ndarray
) -> ArrayPair | None:
    """Return the effects and their errors, probabilities × terms, or None above `MAX_COST`.

    Only the design `columns` get them, each with all other columns fixed.
    """
    objective, level_groups = likelihood.objective, _group_indicators(likelihood, terms, columns)
    numeric_columns = sorted(set(columns.tolist()).difference(*level_groups))
    passes = len(columns) - (0 if objective.family.couples_outputs else len(numeric_columns))
    pass_cost = len(likelihood.rows) * objective.output_count * objective.head.out_features
    if passes * pass_cost > MAX_COST:
        return None
    compute = _compute_ordinal_effects if objective.family.is_ordered else _compute_effects
    effects, gradients = compute(likelihood, numeric_columns, level_groups)
    jacobian = gradients.reshape(effects.size, -1)
    variances = np.maximum((jacobian @ covariance * jacobian).sum(1), 0)
    return effects, np.sqrt(variances).reshape(effects.shape)


def _compute_ordinal_effects(
    likelihood: Likelihood, numeric_columns: list[int], level_groups: list[list[int]]
) -> ArrayPair:
    """Return class effects as differences of the effects on adjacent binary models of P(Y > k)."""
    objective, term_count = likelihood.objective, len(likelihood.standardization.inverse_scale)
    binary = Objective(objective.rows, SigmoidHead(term_count), CrossEntropy(), objective.penalty)
    # The first and last entries stay 0: P(Y > -1) and P(Y > K - 1) are constant.
    effects = np.zeros((objective.intercept_count + 2, term_count))
    gradients = np.zeros((*effects.shape, objective.width))
    for k in range(objective.intercept_count):
        indexes = [*range(term_count), term_count + k]
        cumulative = replace(likelihood, objective=binary, theta=likelihood.theta[:, indexes])
        effect, gradient = _compute_effects(cumulative, numeric_columns, level_groups)
        effects[k + 1], gradients[k + 1][:, indexes] = effect[0], gradient[0, :, 0]
    return effects[:-1] - effects[1:], gradients[:-1] - gradients[1:]


def _compute_effects(
    likelihood: Likelihood, numeric: list[int], level_groups: list[list[int]]
) -> ArrayPair:
    """Return the effects, outputs × columns, and the gradient of each with respect to `theta`."""
    output_count, width = likelihood.theta.shape
    effects = np.zeros((output_count, width - 1))
    gradients = np.zeros((*effects.shape, output_count, width))
    if numeric:
        is_coupled = likelihood.objective.family.couples_outputs
        compute_slopes = _compute_softmax_slopes if is_coupled else _compute_binary_slopes
        effects[:, numeric], gradients[:, numeric] = compute_slopes(likelihood, numeric)
    for levels in level_groups:
        effects[:, levels], gradients[:, levels] = _compute_level_effects(likelihood, levels)
    return effects, gradients


def _compute_response(
    likelihood: Likelihood, block: Block, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the probabilities, and their Jacobian in the logits: rows × outputs × outputs."""
    objective, target = likelihood.objective, likelihood.objective.encode_target(block)
    if objective.family.couples_outputs:
        rows = list(objective.loss.compute_hessian_rows(logits, target))
        return objective.head.compute_probabilities(logits), torch.stack(rows, 1)
    return logits.sigmoid(), objective.loss.compute_curvature(logits, target)[:, :, None]


def _sum_rows(block: Block, values: Tensor) -> Tensor:
    return block.apply_weights(values.flatten(1)).sum(0).view(values.shape[1:])


def _sum_outer_products(block: Block, values: Tensor) -> Tensor:
    """Return the weighted sum over rows of the outer product of `values` and the design row."""
    return block.matrix.rmatmul(block.apply_weights(values.flatten(1))).view(*values.shape[1:], -1)


def _compute_means(
    likelihood: Likelihood, compute_sums: Callable[[Block], tuple[Tensor, ...]]
) -> list[np.ndarray]:
    objective = likelihood.objective
    size = max(1, objective.block_size // objective.output_count)
    totals = likelihood.rows.sum(compute_sums, size)
    return [to_host(total) / likelihood.rows.total_weight for total in totals]


def _compute_binary_slopes(likelihood: Likelihood, columns: list[int]) -> ArrayPair:
    """Return all slopes in one pass: each is its coefficient times the mean of p (1 - p)."""

    def compute_sums(block: Block) -> tuple[Tensor, Tensor]:
        p, jacobian = _compute_response(likelihood, block, block.compute_logits(likelihood.theta))
        return _sum_rows(block, jacobian), _sum_outer_products(block, jacobian[:, 0] * (1 - 2 * p))

    jacobian, hessian = _compute_means(likelihood, compute_sums)
    scale = likelihood.standardization.inverse_scale[columns]
    weight = to_host(likelihood.theta)[0, columns] * scale
    gradients = np.outer(weight, hessian)
    gradients[np.arange(len(columns)), columns] += jacobian.item() * scale
    return weight * jacobian.item(), gradients[:, None]


def _compute_softmax_slopes(likelihood: Likelihood, columns: list[int]) -> ArrayPair:
    scale = likelihood.standardization.inverse_scale[columns]
    weights = likelihood.theta[:, columns] * likelihood.theta.new_tensor(scale)

    def compute_sums(block: Block) -> tuple[Tensor, Tensor]:
        p, jacobian = _compute_response(likelihood, block, block.compute_logits(likelihood.theta))
        hessians = []
        for weight in weights.T:
            centered = weight - (p @ weight)[:, None]
            hessian = jacobian * centered[:, :, None] - p[:, :, None] * (p * centered)[:, None, :]
            hessians.append(_sum_outer_products(block, hessian))
        return _sum_rows(block, jacobian), torch.stack(hessians, 1)

    jacobian, gradients = _compute_means(likelihood, compute_sums)
    for index, j in enumerate(columns):
        gradients[:, index, :, j] += jacobian * scale[index]
    return jacobian @ to_host(weights), gradients


def _compute_level_effects(likelihood: Likelihood, columns: list[int]) -> ArrayPair:
    """Return the effect and its gradient for each level in `columns` against the reference."""
    theta, scale = likelihood.theta, likelihood.standardization.inverse_scale[columns]
    # The standardised values of these columns at the reference level.
    reference = -likelihood.standardization.center[columns] * scale
    others, base = theta.clone(), theta[:, columns] @ theta.new_tensor(reference)
    others[:, columns] = 0
    shifts = [base, *(base + (theta[:, columns] * theta.new_tensor(scale)).T)]

    def compute_sums(block: Block) -> tuple[Tensor, ...]:
        logits, level_sums = block.compute_logits(others), []
        for shift in shifts:
            p, jacobian = _compute_response(likelihood, block, logits + shift)
            sums = _sum_rows(block, p), _sum_rows(block, jacobian)
            level_sums.append((*sums, _sum_outer_products(block, jacobian)))
        return tuple(torch.stack(parts, 1) for parts in zip(*level_sums, strict=True))

    p, jacobian, gradients = _compute_means(likelihood, compute_sums)
    standardized = reference + np.vstack([np.zeros(len(scale)), np.diag(scale)])
    gradients[..., columns] = jacobian[..., None] * standardized[:, None, :]
    return p[:, 1:] - p[:, :1], gradients[:, 1:] - gradients[:, :1]


def _group_indicators(likelihood: Likelihood, terms: Terms, columns: np.ndarray) -> list[list[int]]:
    """Return those `columns` that are 0/1, with the levels of each category in one list."""
    rows, scaling = likelihood.rows, likelihood.standardization
    binary = rows.partitions.map_reduce(_find_binary_columns, operator.and_)
    # A sparse column may be stored minus its first value, so that 2020 and 2021 appear as 0 and 1.
    is_unshifted = np.isclose(scaling.center, rows.matrix.standardization.center)
    is_indicator = binary & is_unshifted & (scaling.inverse_scale != 0)
    groups = defaultdict(list)
    for index in columns[is_indicator[columns]].tolist():
        term = terms[index]
        groups[index if term.level is None else term.source].append(index)
    return list(groups.values())


def _find_binary_columns(block: Block) -> np.ndarray:
    design = block.matrix.copy_to_host()
    binary, sparse = find_binary_columns(design.dense), design.sparse
    if sparse is None:
        return binary
    levels = np.ones(sparse.width, bool)
    if sparse.values is not None:
        levels[sparse.indices[(sparse.values != 0) & (sparse.values != 1)]] = False
    return np.append(binary, levels)
