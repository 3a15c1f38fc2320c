"""The objective's Hessian, in full or in the cheaper forms that precondition a solver."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.matrix import Matrix
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.losses import compute_softmax
from torchlogreg.model.objective import Objective, Point

# Rows are sampled by curvature from a uniform sample that is this many times larger.
_POOL_FACTOR = 4
# For softmax, that factor is at least this value divided by the mean loss.
_POOL_LOSS_PRODUCT = 1.5
# Tensor cores do this many multiply-adds while the host draws a sample, and a row's logits and
# probabilities cost as much as this many more columns.
_MULTIPLY_ADDS_PER_DRAW, _ROW_OVERHEAD_COLUMNS = 1.5e11, 1000


def _is_sampling_slower(matrix: Matrix, row_count: int, gram_count: int = 1) -> bool:
    operation_count = gram_count * row_count * matrix.width * (matrix.width + _ROW_OVERHEAD_COLUMNS)
    return matrix.uses_tensor_cores and operation_count < _MULTIPLY_ADDS_PER_DRAW


def _sample_pool(
    objective: Objective, count: int, gram_count: int, random: np.random.Generator
) -> Objective:
    rows = objective.rows
    if rows.is_resident and _is_sampling_slower(rows.matrix, len(rows), gram_count):
        return objective
    return objective.draw_sample(count, random)


def _average_over_rows(
    objective: Objective, sum_block: Callable[[Block], tuple[Tensor, ...]]
) -> list[Tensor]:
    objective.work_counter.cell_count += objective.cells_per_pass
    totals = objective.rows.sum(sum_block, objective.block_size)
    return [total.div_(objective.rows.total_weight) for total in totals]


def _sample_gram(block: Block, factors: Tensor, fraction: float, starts: np.ndarray) -> Tensor:
    """Estimate `XᵀDX` from a `fraction` of the rows, sampled in proportion to `factors`.

    In a good fit most rows are far from the boundary and contribute almost nothing. `starts` has a
    uniform random number per column, drawn beforehand since ranks differ in their block counts.
    """
    matrix = block.matrix
    # Sampling rows for one output takes about as long as 4e6 multiply-adds.
    is_small = len(block) * (matrix.dense_width + 16 + 8 * matrix.nonzeros_per_row) ** 2 < 4e6
    if fraction >= 1 or is_small or _is_sampling_slower(matrix, len(block)):
        return block.matrix.compute_gram(factors)
    grams = []
    for column, start in zip(factors.T, starts.tolist(), strict=True):
        # Systematic sampling: take the rows at which the cumulative probability crosses an integer.
        probability = (column * (fraction / column.mean().clamp_min_(1e-300))).clamp_max_(1)
        crossings = probability.cumsum(0).add_(start).floor_()
        rows = crossings.diff(prepend=crossings.new_zeros(1)).nonzero()[:, 0]
        rows = rows if len(rows) else rows.new_zeros(1)
        weights = column.index_select(0, rows) / probability.index_select(0, rows).clamp_min_(
            1e-300
        )
        grams.append(matrix.take(rows.numpy(force=True)).compute_gram(weights[:, None]))
    return torch.cat(grams) if len(grams) > 1 else grams[0]


def add_ridge(objective: Objective, grams: Tensor) -> Tensor:
    grams.diagonal(dim1=1, dim2=2).add_(objective.penalty.l2)
    return grams


def compute_loss_hessian_blocks(objective: Objective, theta: Tensor) -> Tensor:
    """Return each output's diagonal block of the Hessian of the mean loss, from all rows."""
    return _average_over_rows(objective, lambda b: (objective.compute_hessian_blocks(b, theta),))[0]


def estimate_hessian_blocks(
    objective: Objective, theta: Tensor, row_count: int, random: np.random.Generator
) -> Tensor:
    """Estimate each output's diagonal Hessian block from about `row_count` rows."""
    if row_count >= len(objective.rows):
        return add_ridge(objective, compute_loss_hessian_blocks(objective, theta))
    pool = _sample_pool(objective, _POOL_FACTOR * row_count, len(theta), random)
    # Sampling by curvature needs independent rows, and one logit per output.
    if objective.intercept_count > 1 or objective.family.is_conditional:
        return add_ridge(objective, compute_loss_hessian_blocks(pool, theta))
    fraction, starts = row_count / len(pool.rows), random.random(len(theta))

    def sum_grams(block: Block) -> tuple[Tensor]:
        return (_sample_gram(block, pool.compute_row_curvatures(block, theta), fraction, starts),)

    return add_ridge(objective, *_average_over_rows(pool, sum_grams))


def estimate_softmax_factors(
    objective: Objective, point: Point, row_count: int, random: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Estimate the factors that the softmax Hessian's blocks share, from about `row_count` rows.

    Return the mean of the classes' blocks without the L2 term, each class's curvature-weighted mean
    row minus the common one, and the classes × classes Hessian of the intercepts.
    """
    # The fraction of rows with any curvature decreases with the mean loss.
    pool_factor = max(_POOL_FACTOR / 2, _POOL_LOSS_PRODUCT / max(point.loss, 1e-9))
    pool = _sample_pool(objective, int(pool_factor * row_count), 1, random)
    fraction, starts = row_count / len(pool.rows), random.random(1)

    def sum_block(block: Block) -> tuple[Tensor, ...]:
        p = compute_softmax(block.compute_logits(point.theta))
        weighted = block.apply_weights(p)
        factors = weighted.addcmul(weighted, p, value=-1)
        gram = _sample_gram(block, factors.mean(1, keepdim=True), fraction, starts)
        # On a GPU, a float32 product would follow the user's TF32 setting.
        dtype = torch.float64 if p.is_cuda else block.matrix.dtype
        bias_hessian = (weighted.T.to(dtype) @ p.to(dtype)).double().neg_()
        bias_hessian.diagonal().sub_(bias_hessian.sum(1))
        return gram, block.matrix.rmatmul(factors), bias_hessian

    gram, row_sums, bias_hessian = _average_over_rows(pool, sum_block)
    # Without an intercept the last column is zero, and no class can be centered.
    totals, common = row_sums[:, -1:], gram[0, -1:]
    means = torch.where(totals > 1e-200, row_sums / totals - common / common[:, -1:], 0).nan_to_num(
        0
    )
    means[:, -1] = 0
    return gram, means, bias_hessian


def compute_hessian_diagonal(objective: Objective, theta: Tensor) -> Tensor:
    """Return the Hessian's diagonal, in the shape of `theta`."""
    (diagonal,) = _average_over_rows(
        objective, lambda b: (objective.compute_hessian_diagonal(b, theta),)
    )
    return diagonal.clamp_min_(0).add_(objective.penalty.l2)


def estimate_hessian_diagonal(
    objective: Objective, theta: Tensor, random: np.random.Generator
) -> Tensor:
    """Estimate the Hessian's diagonal without a full pass, from the rows' mean curvature."""
    columns = objective.rows.matrix.standardization
    if columns.mean_squares is None or objective.has_outliers or objective.intercept_count > 1:
        return compute_hessian_diagonal(objective, theta)
    sample = objective.draw_sample(2000, random)
    (mean,) = _average_over_rows(
        sample, lambda block: (sample.compute_row_curvatures(block, theta).sum(0),)
    )
    squares = theta.new_tensor(np.append(columns.mean_squares, columns.intercept))
    return torch.outer(mean, squares).add_(objective.penalty.l2)


def estimate_hessian(
    objective: Objective, theta: Tensor, row_count: int, random: np.random.Generator
) -> Tensor:
    """Estimate one Hessian per group of coupled parameters, from about `row_count` rows.

    Each sigmoid output is its own group. All softmax outputs form one. The result includes the L2
    penalty and, for softmax, added curvature along the shift of all classes, which the loss lacks.
    """
    if not objective.family.couples_outputs:
        return estimate_hessian_blocks(objective, theta, row_count, random)
    sample = objective.draw_sample(row_count, random)
    output_count, width = theta.shape

    def sum_hessian(block: Block) -> tuple[Tensor]:
        logits, target = block.compute_logits(theta), objective.encode_target(block)
        rows = objective.loss.compute_hessian_rows(logits, target)
        return (objective.compute_joint_gram(block.matrix, map(block.apply_weights, rows)),)

    (hessian,) = _average_over_rows(sample, sum_hessian)
    # Adding a constant to a column's weight in every class changes no probability. Without a
    # penalty the Hessian is singular in that direction, so curvature is added to prevent steps
    # along it.
    same_column = hessian.view(output_count, width, output_count, width).diagonal(dim1=1, dim2=3)
    median = same_column.diagonal().median(1).values
    same_column.add_(median * objective.penalty.free_mask / output_count)
    hessian.diagonal().add_(objective.penalty.l2.repeat(output_count))
    return hessian[None]
