"""The loss and the objective of conditional logistic regression, which sum over groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.standardized import Block
from torchlogreg.model.losses import Loss
from torchlogreg.model.matched_sets import MatchedSets
from torchlogreg.model.objective import Objective

# The Hessian is summed over dense copies of about this many matrix values.
_CHUNK_CELLS = 1 << 16
_MAX_CACHED_CELLS = 1 << 23


class ConditionalCrossEntropy(Loss):
    """The negative log-likelihood given each group's number of events. It takes all rows."""

    name = "conditional cross-entropy"

    def __init__(self, sets: MatchedSets) -> None:
        super().__init__()
        self.sets = sets

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.compute_value_and_gradient(logits, target)[0]

    def compute_value_and_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        assert len(logits) == self.sets.row_count
        losses, gradients = self.sets.compute_losses(logits.numpy()[:, 0])
        return torch.from_numpy(losses), torch.from_numpy(gradients[:, None])

    def compute_curvature(self, logits: Tensor, target: Tensor) -> Tensor:
        probabilities = self.compute_value_and_gradient(logits, target)[1] + target
        return (probabilities * (1 - probabilities)).clamp_min_(0)


@dataclass(frozen=True)
class ConditionalObjective(Objective):
    """`rows` is one block, which is never sampled or split. Weights are constant within groups."""

    loss: ConditionalCrossEntropy

    @property
    def block_size(self) -> int:
        return len(self.rows)

    def draw_sample(self, count: int, random: np.random.Generator) -> Objective:
        return self

    def compute_block_sums(self, block: Block, theta: Tensor) -> tuple[Any, ...]:
        """A row is correct if its outcome is the more probable one, given its group."""
        logits = self.compute_logits(block, theta).numpy()[:, 0]
        losses, gradients = self.loss.sets.compute_losses(logits)
        weight = np.ones(len(block)) if block.weight is None else block.weight.numpy()
        gradient = block.matrix.rmatmul(torch.from_numpy((weight * gradients)[:, None]))
        return (weight * losses).sum(), (weight * (abs(gradients) < 0.5)).sum(), gradient

    def compute_hessian_blocks(self, block: Block, theta: Tensor) -> Tensor:
        logits = self.compute_logits(block, theta).numpy()[:, 0]
        half = theta.new_zeros(self.width, self.width)
        for groups, X, chunk in self._cached_chunks or self._iterate_chunks():
            factor = self.loss.sets.compute_moments(logits, groups, X.numpy()).hessian_factor
            half.addmm_(X.T, chunk.apply_weights(torch.from_numpy(factor)))
        return (half + half.T)[None]

    def _iterate_chunks(self) -> Iterator[tuple[slice, Tensor, Block]]:
        """Yield ranges of whole groups, each with a dense copy of its rows and their block."""
        sets, identity = self.loss.sets, torch.eye(self.width, dtype=torch.float64)
        limits = np.arange(0, len(sets.order), max(_CHUNK_CELLS // self.width, self.width))
        boundaries = np.unique([*sets.group_indexes[limits], len(sets.sizes)]).tolist()
        for first, last in pairwise(boundaries):
            chunk = self.rows.sample_rows.take(sets.order[sets.starts[first] : sets.starts[last]])
            yield slice(first, last), chunk.matrix.matmul(identity).contiguous(), chunk

    @cached_property
    def _cached_chunks(self) -> list[tuple[slice, Tensor, Block]]:
        is_small = len(self.rows) * self.width <= _MAX_CACHED_CELLS
        return list(self._iterate_chunks()) if is_small else []
