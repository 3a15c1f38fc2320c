"""The groups of a conditional model, and the distribution of their outcomes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.matrix.design import Csr, Design

# The limit on a group's events × non-events, which the recursion stores as float64.
MAX_GROUP_CELLS = 25_000_000


class ConditionalMoments(NamedTuple):
    """Per-row results in the order of `MatchedSets.order`; see `compute_moments`."""

    path_logits: np.ndarray
    residuals: np.ndarray
    hessian_factor: np.ndarray


@dataclass(frozen=True)
class MatchedSets:
    """The informative groups, which have both outcomes. The others have a likelihood of 1."""

    # Their rows' indexes, sorted by group, with the events of each group first.
    order: np.ndarray
    # The position in `order` of each group's first row, then the end of the last group.
    starts: np.ndarray
    event_counts: np.ndarray
    # Including the uninformative groups.
    row_count: int
    group_count: int

    @classmethod
    def from_groups(cls, groups: np.ndarray, target: np.ndarray) -> Self:
        sizes = np.bincount(groups)
        event_counts = np.bincount(groups, target).astype(np.int64)
        is_informative = (event_counts > 0) & (event_counts < sizes)
        rows = np.flatnonzero(is_informative[groups])
        order = rows[np.argsort(2 * groups[rows] - target[rows], kind="stable")]
        starts, group_count = np.append(0, sizes[is_informative].cumsum()), np.count_nonzero(sizes)
        sets = cls(order, starts, event_counts[is_informative], len(groups), int(group_count))
        if sets.cell_counts.max(initial=0) > MAX_GROUP_CELLS:
            index = sets.cell_counts.argmax()
            raise InputError(
                f"data.group has a group of {sets.sizes[index]:,} rows with "
                f"{sets.event_counts[index]:,} events, but model=conditional limits events × "
                f"non-events to {MAX_GROUP_CELLS:,}. Groups this large need no conditioning: "
                "unset model and data.group, and list the column in data.categorical."
            )
        return sets

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def cell_counts(self) -> np.ndarray:
        return self.event_counts * (self.sizes - self.event_counts + 1)

    @cached_property
    def group_indexes(self) -> np.ndarray:
        """The informative group of each entry of `order`."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def is_event(self) -> np.ndarray:
        """The outcome of each entry of `order`."""
        ends = (self.starts[:-1] + self.event_counts)[self.group_indexes]
        return np.arange(len(self.order)) < ends

    @cached_property
    def first_rows(self) -> np.ndarray:
        """For every row, the first row of its group; in an uninformative group, the row itself."""
        rows = np.arange(self.row_count)
        rows[self.order] = self.order[self.starts[self.group_indexes]]
        return rows

    def compute_moments(
        self, logits: np.ndarray, groups: slice = slice(None), X: np.ndarray | None = None
    ) -> ConditionalMoments:
        """Return the moments of `groups`, given all rows' `logits` and the groups' columns `X`."""
        from torchlogreg.model.conditional_kernels import compute_moments

        first, last, _ = groups.indices(len(self.sizes))
        starts = self.starts[first : last + 1]
        rows, size = slice(starts[0], starts[-1]), starts[-1] - starts[0]
        X = np.empty((size, 0)) if X is None else np.ascontiguousarray(X)
        state_count = self.event_counts.max(initial=0) + 1
        table = np.empty(self.cell_counts.max(initial=0))
        work = np.empty(state_count), table, np.empty((state_count, X.shape[1]))
        moments = ConditionalMoments(np.empty(size), np.empty(size), np.zeros(X.shape))
        inputs = logits[self.order[rows]], self.is_event[rows], starts - starts[0], X
        compute_moments(*inputs, *work, *moments)
        return moments

    def compute_losses(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return losses that add up to each group's, and their derivatives by `logits`."""
        moments, (losses, gradients) = self.compute_moments(logits), np.zeros((2, self.row_count))
        margins = np.where(self.is_event, moments.path_logits, -moments.path_logits)
        losses[self.order] = np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)
        gradients[self.order] = moments.residuals
        return losses, gradients

    def compute_concordance(self, logits: np.ndarray, weight: np.ndarray | None) -> float:
        """Return the fraction of within-group pairs in which the event has the higher logit."""
        if not np.ptp(logits):
            return 0.5
        values, groups = logits[self.order], self.group_indexes
        order = np.lexsort((values, groups))
        is_new = (np.diff(values[order], prepend=np.nan) != 0) | (np.diff(groups, prepend=-1) != 0)
        ties = np.append(np.flatnonzero(is_new), len(order))
        ranks = np.repeat((ties[:-1] + ties[1:] - 1) / 2, np.diff(ties)) - self.starts[groups]
        events = self.event_counts
        wins = np.bincount(groups, ranks * self.is_event[order]) - events * (events - 1) / 2
        factors = np.ones(len(events)) if weight is None else weight[self.order[self.starts[:-1]]]
        return float(factors @ wins / (factors @ (events * (self.sizes - events))))

    def list_pairs(self, max_partners: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of within-group pairs of an event and a non-event.

        Each row with the group's more frequent outcome is in at most `max_partners` pairs.
        """
        events, others = self.event_counts, self.sizes - self.event_counts
        larger, smaller = np.maximum(events, others), np.minimum(events, others)
        counts = larger * np.minimum(smaller, max_partners)
        groups = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(groups)) - (counts.cumsum() - counts)[groups]
        shift, index = np.divmod(positions, larger[groups])
        partner, has_more_events = (index + shift) % smaller[groups], (events > others)[groups]
        event, other = np.where(has_more_events, [index, partner], [partner, index])
        starts = self.starts[groups]
        return self.order[starts + event], self.order[starts + events[groups] + other]


def subtract_rows(design: Design, rows: np.ndarray | slice, others: np.ndarray) -> Design:
    """Return the `rows` of `design` minus its rows `others`. Sparse columns stay sparse."""
    dense, sparse = np.subtract(design.dense[rows], design.dense[others], dtype=float), None
    if design.sparse:
        matrix = design.sparse.to_scipy()
        sparse = Csr.from_scipy(matrix[rows] - matrix[others])
    return Design(dense, sparse)
