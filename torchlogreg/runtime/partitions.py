"""Partitioned rows: in memory or on disk, in one process or distributed over several.

A method that reduces over all rows, or changes their number, is collective: every rank must call
it, and every rank gets the same result.
"""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from torchlogreg.errors import merge_warnings
from torchlogreg.runtime.disk_cache import MemoryStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS, ProcessGroup

MEMORY_STORE = MemoryStore()
# Returns the number of rows that a value covers.
RowCounter = Callable[[Any], Any]


@dataclass(frozen=True)
class Partitions[T]:
    """This rank's values, each for a non-empty range of consecutive rows. A rank may have none."""

    values: Sequence[T]
    # The global index of each partition's first row, then the end of the last partition.
    boundaries: Sequence[int]
    # The total over all ranks.
    row_count: int
    store: MemoryStore = MEMORY_STORE
    process_group: ProcessGroup = SINGLE_PROCESS
    has_empty_rank: bool = False

    @classmethod
    def from_value(cls, value: T, row_count: int) -> "Partitions[T]":
        return cls((value,), (0, row_count), row_count)

    @classmethod
    def from_iterable(
        cls, values: Iterable[T], store: MemoryStore, group: ProcessGroup, size: RowCounter = len
    ) -> "Partitions[T]":
        """Write this rank's `values` to `store`, skipping those without rows."""
        sizes: list[int] = []
        stored: Sequence[T] = ()

        def iterate_non_empty() -> Iterator[T]:
            for value in values:
                if row_count := size(value):
                    sizes.append(row_count)
                    yield value

        def store_values() -> int:
            nonlocal stored
            stored = store.store_values(iterate_non_empty())
            return sum(sizes)

        rank_sizes = _run_on_all_ranks(group, store_values)
        return _build_partitions(stored, sizes, rank_sizes, store, group)

    def __iter__(self) -> Iterator[T]:
        return iter(self.values)

    @property
    def is_unpartitioned(self) -> bool:
        """Whether all rows are one in-memory value of a single process."""
        return self.store.is_in_memory and self.process_group.size == 1 and len(self.values) == 1

    @property
    def row_slices(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.boundaries)]

    def map[U](self, function: Callable[[T], U]) -> "Partitions[U]":
        """Apply a cheap `function` that keeps every row. On disk, it runs again on each access."""
        return self._derive_partitions(lambda index: function(self.values[index]))

    def zip[U](self, other: "Partitions[U] | Sequence[U]") -> "Partitions[tuple[T, U]]":
        """Pair each of this rank's partitions with the corresponding value of `other`."""
        others = other.values if isinstance(other, Partitions) else other
        return self._derive_partitions(lambda index: (self.values[index], others[index]))

    def zip_vector(self, vector: np.ndarray) -> "Partitions[tuple[T, np.ndarray]]":
        """Pair each partition with its slice of `vector`, which has an entry per global row."""
        return self.zip([vector[rows] for rows in self.row_slices])

    def _derive_partitions(self, compute: Callable[[int], Any]) -> "Partitions[Any]":
        values = self.store.derive_values(compute, len(self.values))
        layout = self.boundaries, self.row_count, self.store, self.process_group
        return Partitions(values, *layout, self.has_empty_rank)

    def map_and_store[U](
        self, function: Callable[[T], U], size: RowCounter = len
    ) -> "Partitions[U]":
        """Apply an expensive `function` once and store its results. It may add or drop rows."""
        if self.is_unpartitioned:
            value = function(self.values[0])
            return Partitions.from_value(value, size(value))
        return Partitions.from_iterable(map(function, self), self.store, self.process_group, size)

    def analyze_and_map[U, V](
        self, analyze: Callable[[T], U], apply: Callable[[T, U], V], size: RowCounter = len
    ) -> "Partitions[V]":
        """Store the small result of `analyze(value)`, and map to `apply(value, result)`.

        `size(result)` is the number of rows that `apply` returns.
        """
        if self.is_unpartitioned:
            result = analyze(self.values[0])
            return Partitions.from_value(apply(self.values[0], result), int(size(result)))
        results = Partitions.from_iterable(
            enumerate(map(analyze, self)), self.store, self.process_group, lambda p: int(size(p[1]))
        )
        return results.map(lambda pair: apply(self.values[pair[0]], pair[1]))

    def take_rows[U](self, rows: np.ndarray, take: Callable[[T, np.ndarray], U]) -> "Partitions[U]":
        """Select `rows`, which are sorted global indexes, with `take(value, local_indexes)`."""
        if self.is_unpartitioned:
            return Partitions.from_value(take(self.values[0], rows), len(rows))
        splits = np.searchsorted(rows, self.boundaries)
        non_empty = np.flatnonzero(np.diff(splits))

        def take_partition(position: int) -> U:
            i = non_empty[position]
            return take(self.values[i], rows[splits[i] : splits[i + 1]] - self.boundaries[i])

        sizes, group = np.diff(splits)[non_empty].tolist(), self.process_group
        values = self.store.derive_values(take_partition, len(sizes))
        return _build_partitions(values, sizes, group.all_gather(sum(sizes)), self.store, group)

    def concatenate_local(self, concatenate: Callable[[list[T]], T]) -> "Partitions[T]":
        """Merge each rank's partitions into one, in memory."""
        values = [concatenate(list(self))] if len(self.values) else []
        boundaries = [self.boundaries[0], *(self.boundaries[-1:] if values else ())]
        return replace(self, values=values, boundaries=boundaries, store=MEMORY_STORE)

    def sum(self, function: Callable[[T], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Return the elementwise sum of the tuples of numbers, arrays or tensors of `function`."""
        if self.has_empty_rank:  # A rank without rows does not know the shapes for all_reduce.
            return self.map_reduce(function, add_tuples)
        return self.process_group.all_reduce(reduce(add_tuples, map(function, self)))

    def map_reduce[U](self, function: Callable[[T], U], merge: Callable[[U, U], U]) -> U:
        """Reduce the results of `function` with `merge`, in row order and two at a time."""
        if self.is_unpartitioned:
            return function(self.values[0])
        by_rank = _run_on_all_ranks(
            self.process_group,
            lambda: [reduce(merge, map(function, self))] if len(self.values) else [],
        )
        return reduce(merge, (result for results in by_rank for result in results))

    def gather[U](self, function: Callable[[T], U]) -> list[U]:
        """Return the result of `function` for every partition of every rank, in row order."""
        results: list[U] = self.map_reduce(
            lambda value: [self.store.detach_value(function(value))], operator.iadd
        )
        return results

    def gather_vector(self, function: Callable[[T], np.ndarray]) -> np.ndarray:
        """Concatenate the per-row arrays of `function`, which takes memory for all rows."""
        if self.is_unpartitioned:
            return function(self.values[0])
        return np.concatenate(self.gather(function))


def add_tuples(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def _build_partitions[T](
    values: Sequence[T],
    sizes: list[int],
    rank_sizes: list[int],
    store: MemoryStore,
    group: ProcessGroup,
) -> Partitions[T]:
    boundaries = list(accumulate(sizes, initial=sum(rank_sizes[: group.rank])))
    return Partitions(values, boundaries, sum(rank_sizes), store, group, not all(rank_sizes))


def _run_on_all_ranks[T](group: ProcessGroup, function: Callable[[], T]) -> list[T]:
    """Return every rank's result, and merge the warnings that several partitions repeat."""

    def record_warnings() -> tuple[T, list[Any]]:
        with warnings.catch_warnings(record=True) as records:
            result = function()
        return result, merge_warnings(record.message for record in records)

    results = group.run_and_gather(record_warnings)
    for warning in merge_warnings(warning for _, recorded in results for warning in recorded):
        warnings.warn(warning, stacklevel=3)
    return [result for result, _ in results]
