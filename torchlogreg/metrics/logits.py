"""Logits and targets in chunks of rows, so that no rows × outputs array has to fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchlogreg.runtime.partitions import Partitions, add_tuples

if TYPE_CHECKING:
    from torchlogreg.matrix.dataset import ArrayDataset, Dataset

CHUNK_CELLS = 2**21
# The largest number of logits of partitioned rows that every rank may hold in memory.
MAX_CACHED_CELLS = 2**22
# A single partition already takes memory per row, so it may cache this many logits per row.
_MAX_CACHED_COLUMNS = 16

Sums = tuple[Any, ...]


class LogitChunk(NamedTuple):
    """Consecutive rows. `logits` is rows × columns: an array, or a tensor for CUDA input."""

    logits: Any
    target: np.ndarray
    weight: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> LogitChunk:
        weight = None if self.weight is None else self.weight[rows]
        return LogitChunk(self.logits[rows], self.target[rows], weight)

    def to_host(self) -> LogitChunk:
        if isinstance(self.logits, np.ndarray):
            return self
        return self._replace(logits=self.logits.numpy(force=True))

    def copy_to_host(self) -> LogitChunk:
        """Return a copy. A view would keep its partition mapped, and its cache file on disk."""
        arrays = self.to_host()
        return LogitChunk._make(None if array is None else array.copy("K") for array in arrays)

    def apply_weights(self, class_weights: np.ndarray | None) -> LogitChunk:
        """Multiply `weight` by each row's `class_weights` entry, and drop the rows of weight 0."""
        target = self.target.astype(np.intp, copy=False)
        weight = None if self.weight is None else self.weight.astype(np.float64, copy=False)
        if class_weights is not None:
            weight = class_weights[target] * (1 if weight is None else weight)
        chunk = LogitChunk(self.logits, target, weight)
        return chunk if weight is None or weight.all() else chunk.take(np.flatnonzero(weight))


@dataclass(frozen=True)
class LogitStream:
    """An iterable of this rank's chunks. `make_chunk` takes a partition and a slice of its rows."""

    partitions: Partitions[Any]
    column_count: int
    make_chunk: Callable[[Any, slice], LogitChunk]

    @classmethod
    def from_chunks(cls, chunks: Partitions[LogitChunk], column_count: int) -> LogitStream:
        return cls(chunks, column_count, LogitChunk.take)

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        column_count: int,
        compute_logits: Callable[[ArrayDataset], np.ndarray],
    ) -> LogitStream:
        def make_chunk(partition: ArrayDataset, rows: slice) -> LogitChunk:
            if rows.stop - rows.start < len(partition):
                partition = partition.take(rows)  # type: ignore[arg-type]
            return LogitChunk(compute_logits(partition), partition.target, partition.weight)

        return cls(dataset.partitions, column_count, make_chunk)

    @property
    def is_cached(self) -> bool:
        """Whether the logits are few enough to be computed once and kept in memory."""
        cell_count = self.partitions.row_count * self.column_count
        if self.partitions.is_unpartitioned:
            return cell_count <= 4 * MAX_CACHED_CELLS or self.column_count <= _MAX_CACHED_COLUMNS
        return cell_count <= MAX_CACHED_CELLS

    def __iter__(self) -> Iterator[LogitChunk]:
        return iter(self._cached_chunks) if self.is_cached else self._generate_chunks()

    def iterate_weighted(self, class_weights: np.ndarray | None = None) -> Iterator[LogitChunk]:
        """Yield the chunks that still have rows after `LogitChunk.apply_weights`."""
        chunks = (chunk.apply_weights(class_weights) for chunk in self)
        return (chunk for chunk in chunks if len(chunk.target))

    def sum_chunks(
        self, compute_sums: Callable[[LogitChunk], Sums], class_weights: np.ndarray | None = None
    ) -> Sums:
        """Add `compute_sums` over all ranks' weighted chunks. Return () if there are none."""

        def sum_local_chunks() -> Sums:
            return reduce(_add_sums, map(compute_sums, self.iterate_weighted(class_weights)), ())

        return reduce(_add_sums, self.partitions.process_group.run_and_gather(sum_local_chunks))

    def gather_rows(self) -> LogitChunk:
        """Return all ranks' rows as one chunk on the host. Its memory grows with the row count."""
        group = self.partitions.process_group
        by_rank = group.run_and_gather(lambda: list(map(LogitChunk.to_host, self)))
        return LogitChunk._make(map(concatenate_chunks, zip(*chain(*by_rank), strict=True)))

    @cached_property
    def _cached_chunks(self) -> list[LogitChunk]:
        chunks, is_in_memory = self._generate_chunks(), self.partitions.store.is_in_memory
        return list(chunks if is_in_memory else map(LogitChunk.copy_to_host, chunks))

    def _generate_chunks(self) -> Iterator[LogitChunk]:
        chunk_size = max(1, CHUNK_CELLS // self.column_count)
        for partition, span in zip(self.partitions, self.partitions.row_slices, strict=True):
            for start in range(0, span.stop - span.start, chunk_size):
                yield self.make_chunk(partition, slice(start, start + chunk_size))


def concatenate_chunks(arrays: Any) -> Any:
    """Concatenate a sequence of arrays without copying a single one. Nones give None."""
    return arrays[0] if len(arrays) == 1 or arrays[0] is None else np.concatenate(arrays)


def _add_sums(first: Sums, second: Sums) -> Sums:
    return add_tuples(first, second) if first and second else first or second
