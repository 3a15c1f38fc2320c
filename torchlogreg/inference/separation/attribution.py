"""The choice of columns to report as the cause of a separation."""

from functools import partial
from typing import Any

import numpy as np

from torchlogreg.inference.likelihood import ZERO_TOLERANCE, Likelihood, to_host
from torchlogreg.inference.separation import linear_programs
from torchlogreg.inference.separation.comparisons import (
    find_affected_comparisons,
    get_comparison_mask,
)
from torchlogreg.inference.separation.linear_programs import LowerBound, MarginChanges
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.objective import Objective

# The limit on comparisons × directions for a linear program under complete separation.
_MAX_ELEMENTS = 3_000_000
# The largest subset of columns that is tested for being sufficient.
_MAX_SUBSET_SIZE = 8


def find_separating_columns(likelihood: Likelihood) -> list[int]:
    """Return columns that suffice to separate every row, for a completely separated fit."""
    objective, free_count = likelihood.objective, int(likelihood.free.sum())
    elements = len(likelihood.rows) * (objective.head.class_count - 1) * free_count
    if elements > _MAX_ELEMENTS or free_count > linear_programs.MAX_VARIABLES:
        return _sort_columns(likelihood, to_host(likelihood.theta))
    directions = np.eye(len(likelihood.free))[:, likelihood.free]
    mask = likelihood.rows.partitions.map(partial(get_comparison_mask, objective))
    _, margins = find_affected_comparisons(likelihood, mask, directions)
    return find_sufficient_columns(
        likelihood, directions, margins, lambda part: np.ones(part.shape[0], bool)
    )


def find_sufficient_columns(
    likelihood: Likelihood, directions: np.ndarray, margins: MarginChanges, separated: LowerBound
) -> list[int]:
    """Return a small set of columns that separates the comparisons selected by `separated`."""
    # All intercepts count as the matrix's last column.
    intercept = likelihood.rows.matrix.width - 1
    column_indexes = np.minimum(np.arange(len(directions)) % likelihood.objective.width, intercept)
    slopes = directions[(column_indexes < intercept) & directions.any(1)]
    combination = linear_programs.find_sparsest_combination(margins, separated, slopes)
    if combination is None:
        return _sort_columns(likelihood, np.abs(directions).sum(1))

    def are_sufficient(allowed: np.ndarray) -> bool:
        restricted = margins.map(lambda part: part[:, allowed])
        separator = linear_programs.find_maximal_separator(restricted, combination[allowed])
        return separator is not None and margins.map_reduce(
            lambda part: not (separated(part) & ~separator.find_separated(part[:, allowed])).any(),
            min,
        )

    columns = _sort_columns(likelihood, directions @ combination)
    # The L1 objective favours wide margins, and may add columns to one that suffices.
    for count in range(1, min(len(columns), _MAX_SUBSET_SIZE)):
        others = ~np.isin(column_indexes, [*columns[:count], intercept])
        allowed = np.flatnonzero(~directions[others].any(0))
        if len(allowed) and are_sufficient(allowed):
            return columns[:count]
    return columns


def _sort_columns(likelihood: Likelihood, direction: np.ndarray) -> list[int]:
    """Return the columns with nonzero entries in `direction`, by decreasing magnitude."""
    column_count = len(likelihood.standardization.inverse_scale)
    magnitudes = np.abs(direction).reshape(likelihood.theta.shape).max(0)[:column_count]
    ratios = magnitudes / (magnitudes.max(initial=0) or 1)
    # Rounding makes the order of tied columns independent of the order of summation.
    order = np.argsort(-ratios.round(6), kind="stable")
    return order[ratios[order] > ZERO_TOLERANCE].tolist()


def find_one_sided_columns(objective: Objective) -> list[int]:
    """Return the sparse columns, such as levels and words, that never occur with some class.

    Each of them causes separation by itself, which can be detected without a Hessian.
    """
    if objective.rows.matrix.design.sparse is None:
        return []

    def sum_by_class(block: Block) -> tuple[Any, int]:
        stored, row_indexes = block.matrix.design.sparse, block.matrix.row_indexes
        assert stored
        values = (stored if row_indexes is None else stored.take(row_indexes)).to_scipy()
        classes = to_host(block.target) == np.arange(objective.head.class_count)
        return values.T @ classes.astype(float), int(values.data.min(initial=0) < 0)

    by_class, has_negative = objective.rows.partitions.sum(sum_by_class)
    if objective.family.is_ordered:
        # A column separates only if it is confined to the lowest or the highest class.
        is_lowest, is_highest = ~by_class[:, 1:].any(1), ~by_class[:, :-1].any(1)
        by_class[~(is_lowest | is_highest)] = 1
    one_sided = (by_class > 0).any(1) & ~(by_class > 0).all(1) & (not has_negative)
    return (objective.rows.matrix.dense_width - 1 + np.flatnonzero(one_sided)).tolist()
