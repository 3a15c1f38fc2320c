"""The loss and the objective of the proportional-odds model.

`theta` is one row: a slope per column, then the K - 1 intercepts. Every logit shares one product
with the design matrix, so a pass reads the data once whatever the number of classes.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from torchlogreg.matrix.matrix import Matrix
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.losses import Loss
from torchlogreg.model.objective import Objective


class CumulativeCrossEntropy(Loss):
    """The negative log-likelihood of class indexes under cumulative logits.

    With the logits `lower` and `upper` at the two boundaries of a row's class, it is
    `-log sigmoid(lower) - log sigmoid(-upper) - log(1 - exp(upper - lower))`. It is NaN where
    `upper > lower`, which makes a line search backtrack.
    """

    name = "cumulative cross-entropy"

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return _compute_losses(*_gather_boundaries(logits, target))

    def compute_value_and_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = _gather_boundaries(logits, target)
        barrier = torch.expm1(lower - upper).reciprocal_()
        gradients = -(-lower).sigmoid_() - barrier, upper.sigmoid() + barrier
        return _compute_losses(lower, upper), _scatter_boundaries(logits, target, *gradients)


def _gather_boundaries(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits of P(Y >= target) and P(Y > target), which are infinite at the ends."""
    last = logits.shape[1] - 1
    lower = logits.gather(1, (target - 1).clamp_min_(0)[:, None])[:, 0]
    upper = logits.gather(1, target.clamp_max(last)[:, None])[:, 0]
    return lower.masked_fill(target == 0, math.inf), upper.masked_fill(target > last, -math.inf)


def _scatter_boundaries(logits: Tensor, target: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Invert `_gather_boundaries`. The entries of all other logits are 0."""
    padded, index = logits.new_zeros(len(logits), logits.shape[1] + 2), target[:, None]
    return padded.scatter_(1, index, lower[:, None]).scatter_(1, index + 1, upper[:, None])[:, 1:-1]


def _compute_losses(lower: Tensor, upper: Tensor) -> Tensor:
    return -logsigmoid(lower) - logsigmoid(-upper) - torch.log(-torch.expm1(upper - lower))


@dataclass(frozen=True)
class OrdinalObjective(Objective):
    """`head` is an `OrdinalHead`, and `loss` a `CumulativeCrossEntropy`."""

    def compute_logits(self, block: Block, theta: Tensor) -> Tensor:
        slopes, intercepts = theta.split([block.matrix.width - 1, self.intercept_count], 1)
        return block.compute_logits(pad(slopes, (0, 1))) + intercepts

    def backpropagate(self, matrix: Matrix, logit_gradients: Tensor) -> Tensor:
        slope_gradient = matrix.rmatmul(logit_gradients.sum(1, keepdim=True))[:, :-1]
        return torch.cat([slope_gradient, logit_gradients.sum(0, keepdim=True)], 1)

    def compute_block_sums(self, block: Block, theta: Tensor) -> tuple[Any, ...]:
        logits, target = self.compute_logits(block, theta), self.encode_target(block)
        losses, logit_gradients = self.loss.compute_value_and_gradient(logits, target)
        is_correct = self.head.predict_from_logits(logits) == target
        loss, correct = block.apply_weights(torch.stack([losses, is_correct.double()], 1)).sum(0)
        return loss, correct, self.backpropagate(block.matrix, block.apply_weights(logit_gradients))

    def compute_row_gradients(self, X: Tensor, logit_gradients: Tensor) -> Tensor:
        return torch.cat([X[:, :-1] * logit_gradients.sum(1, keepdim=True), logit_gradients], 1)

    def compute_joint_gram(self, matrix: Matrix, factors: Iterable[Tensor]) -> Tensor:
        sums = [(factor.sum(1), factor.sum(0)) for factor in factors]
        row_sums, intercept_block = zip(*sums, strict=True)
        return _assemble_gram(matrix, torch.stack(row_sums, 1), torch.stack(intercept_block))

    def compute_grams(self, matrix: Matrix, factors: Tensor) -> Tensor:
        return _assemble_gram(matrix, factors, factors.sum(0).diag())[None]

    def compute_hessian_blocks(self, block: Block, theta: Tensor) -> Tensor:
        curvatures, barrier_hessian = self._compute_curvatures(block, theta)
        intercept_block = curvatures.sum(0).diag() + barrier_hessian
        return _assemble_gram(block.matrix, curvatures, intercept_block)[None]

    def compute_hessian_diagonal(self, block: Block, theta: Tensor) -> Tensor:
        curvatures, barrier_hessian = self._compute_curvatures(block, theta)
        slope_part = block.matrix.compute_power_sums(curvatures.sum(1, keepdim=True))[1][0, :-1]
        return torch.cat([slope_part, curvatures.sum(0) + barrier_hessian.diagonal()])[None]

    def _compute_curvatures(self, block: Block, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted curvature of the sigmoid terms by logit, and the barrier's Hessian.

        The barrier `-log(1 - exp(-gap))` depends only on the gaps between adjacent intercepts.
        """
        logits, target = self.compute_logits(block, theta), self.encode_target(block)
        tails = ((-logit.abs()).sigmoid_() for logit in _gather_boundaries(logits, target))
        curvatures = _scatter_boundaries(logits, target, *(tail * (1 - tail) for tail in tails))
        differences = torch.diff(torch.eye(self.intercept_count).to(theta), dim=0)
        gaps = differences @ theta[0, -self.intercept_count :]
        class_totals = torch.bincount(target, block.weight, self.head.class_count)[1:-1]
        gap_curvatures = class_totals / (2 * torch.sinh(gaps / 2)).square()
        return block.apply_weights(curvatures), differences.T * gap_curvatures @ differences


def _assemble_gram(matrix: Matrix, row_sums: Tensor, intercept_block: Tensor) -> Tensor:
    """Return the sum of `Jᵢᵀ Fᵢ Jᵢ`, where Jᵢ is the Jacobian of row i's logits by `theta`.

    `row_sums` holds `Fᵢ·1` for each symmetric Fᵢ, and `intercept_block` is the sum of all Fᵢ.
    """
    slope_block = matrix.compute_gram(row_sums.sum(1, keepdim=True))[0, :-1, :-1]
    cross_block = matrix.rmatmul(row_sums)[:, :-1]
    slope_rows = torch.cat([slope_block, cross_block.T], 1)
    return torch.cat([slope_rows, torch.cat([cross_block, intercept_block], 1)])
