"""Comparisons of each row's observed class with every other class, and their margins."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogreg.inference.likelihood import ZERO_TOLERANCE, Likelihood, to_host
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.objective import Objective
from torchlogreg.runtime.partitions import Partitions

# A subset of the comparisons: per partition, a mask of rows × logits.
type ComparisonMask = Partitions[Tensor]


def compute_margins(objective: Objective, block: Block, theta: Tensor) -> Tensor:
    """Return the logit of each row's observed class minus that of each alternative class.

    An ordinal row has one binary comparison per cutpoint, whose event is a class above it.
    """
    logits = objective.compute_logits(block, theta)
    if objective.family.couples_outputs:
        return logits.gather(1, block.target.long()) - logits
    if objective.family.is_ordered:
        cutpoint_indexes = torch.arange(logits.shape[1], device=logits.device)
        return torch.where(block.target > cutpoint_indexes, logits, -logits)
    return logits * (2 * objective.encode_target(block) - 1)


def get_comparison_mask(objective: Objective, block: Block) -> Tensor:
    """Return the mask of all comparisons in `block`, rows × logits."""
    if objective.family.couples_outputs:
        return block.target != torch.arange(objective.output_count, device=block.target.device)
    return block.target.new_ones(len(block), objective.intercept_count, dtype=torch.bool)


class AffectedComparisons(NamedTuple):
    """The comparisons of one partition whose margin changes along some direction."""

    row_count: int
    # Flat indexes into the partition's rows × logits.
    indexes: np.ndarray
    # The partition's `MarginChanges`.
    changes: Any


def find_affected_comparisons(
    likelihood: Likelihood, mask: ComparisonMask, directions: np.ndarray
) -> tuple[Partitions[AffectedComparisons], Partitions[Any]]:
    """Return those in `mask` that a column of `directions` affects, and their `MarginChanges`."""
    pairs = likelihood.rows.partitions.zip(mask)
    affected = pairs.map_and_store(
        lambda pair: _find_in_partition(likelihood, *pair, directions), lambda part: part.row_count
    )
    return affected, affected.map_and_store(lambda part: part.changes, lambda part: part.shape[0])


def _find_in_partition(
    likelihood: Likelihood, part: Block, mask: Tensor, directions: np.ndarray
) -> AffectedComparisons:
    from scipy import sparse

    rows, indexes = np.flatnonzero(to_host(mask.any(1))), np.flatnonzero(to_host(mask))
    if not len(rows):
        return AffectedComparisons(len(part), indexes, sparse.csr_array((0, directions.shape[1])))
    block, mask = replace(part.take(rows), offset=None), mask[rows]
    # The same seed for every partition, so that the result is independent of the partitioning.
    random, columns = np.random.default_rng(0), []

    def compute_changes(direction: np.ndarray) -> np.ndarray:
        margins = compute_margins(likelihood.objective, block, likelihood.to_tensor(direction))
        return to_host(margins[mask])

    for direction in directions.T:
        column = compute_changes(direction)
        # Randomly scaled entries do not cancel, which gives the magnitude of the sum's terms.
        magnitude = np.abs(compute_changes(direction * random.normal(size=len(direction))))
        column[np.abs(column) <= ZERO_TOLERANCE * (magnitude + 0.01)] = 0
        columns.append(sparse.csc_array(column[:, None]))
    changes = sparse.hstack(columns, format="csr")
    max_change = abs(changes).max(1).toarray().ravel()
    affected = np.flatnonzero(max_change)
    changes = changes[affected]
    changes.data /= np.repeat(max_change[affected], np.diff(changes.indptr))
    return AffectedComparisons(len(part), indexes[affected], changes)
