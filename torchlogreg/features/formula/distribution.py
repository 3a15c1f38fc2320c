"""Exact order statistics of values that may be spread over partitions and ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from torchlogreg.features.table_view import TableView

# A bin holds at most this fraction of the values, which bounds what `select_ranks` gathers.
_BIN_FRACTION = 1 / 1024


@dataclass(frozen=True)
class Distribution:
    """The finite results of `read_values` on each partition of `view`. Methods are collective."""

    view: TableView
    read_values: Callable[[TableView], np.ndarray]

    def reduce_values(self, compute: Callable[[np.ndarray], Any], merge: Any = np.add) -> Any:
        """Merge the results of `compute` on each partition's sorted values."""
        return self.view.reduce_partitions(
            lambda rows: compute(
                self._all_values if rows is self.view else self._sort_values(rows)
            ),
            merge,
        )

    def _sort_values(self, rows: TableView) -> np.ndarray:
        values = self.read_values(rows)
        return np.sort(values[np.isfinite(values)])

    @cached_property
    def _all_values(self) -> np.ndarray:
        return self._sort_values(self.view)

    def list_smallest(self, count: int) -> np.ndarray:
        """Return up to `count` of the smallest distinct values."""
        return self.reduce_values(
            lambda values: values[np.diff(values, prepend=-np.inf) > 0][:count],
            lambda first, second: np.union1d(first, second)[:count],
        )

    def find_ranks(self, limits: ArrayLike) -> np.ndarray:
        """Return two rows: the number of values below each of `limits`, and at or below it."""
        return self.reduce_values(
            lambda values: np.array([values.searchsorted(limits, s) for s in ("left", "right")])
        )

    @cached_property
    def _histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """Bin edges that include the extremes, and their `find_ranks`."""

        def choose_edges(values: np.ndarray) -> np.ndarray:
            step = max(1, int(len(values) * _BIN_FRACTION))
            return np.union1d(values[::step], values[-1:])

        edges = self.reduce_values(choose_edges, np.union1d)
        return edges, self.find_ranks(edges)

    def __len__(self) -> int:
        return int(self._histogram[1].max(initial=0))

    def select_ranks(self, ranks: ArrayLike) -> np.ndarray:
        """Return the values at the 0-based `ranks` in ascending order."""
        edges, (below, through) = self._histogram
        ranks = np.asarray(ranks, np.int64)
        bins = through.searchsorted(ranks, "right")
        selected, inside = edges[bins], np.flatnonzero(ranks < below[bins])
        if not len(inside):
            return selected

        def gather_bins(values: np.ndarray) -> np.ndarray:
            indexes = np.unique(bins[inside])
            starts = values.searchsorted(edges[indexes - 1], "right")
            spans = map(slice, starts, values.searchsorted(edges[indexes]))
            return np.concatenate([values[span] for span in spans])

        values = np.sort(self.reduce_values(gather_bins, np.append))
        # Count back from each bin's upper edge.
        offsets = ranks[inside] - below[bins[inside]]
        selected[inside] = values[values.searchsorted(selected[inside]) + offsets]
        return selected

    def compute_quantiles(self, probabilities: ArrayLike, ranks: range) -> np.ndarray:
        """Return R's default quantiles (type 7) of the values at `ranks`."""
        positions = 1 + (len(ranks) - 1) * np.asarray(probabilities)
        neighbors = np.append(np.floor(positions), np.ceil(positions)) - 1 + ranks.start
        low, high = self.select_ranks(neighbors).reshape(2, -1)
        fractions = positions % 1
        return np.where(low == high, low, (1 - fractions) * low + fractions * high)
