"""The solvers' view of a dataset: standardized rows on a device, with float64 targets."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cpu.buffers import TargetBuffers
from torchlogreg.matrix.cuda.device import upload
from torchlogreg.matrix.cuda.graphs import CudaGraph
from torchlogreg.matrix.dataset import ArrayDataset, concatenate_datasets
from torchlogreg.matrix.matrix import Matrix
from torchlogreg.runtime.partitions import Partitions, add_tuples

# The limit on the partitioned rows that are copied into one block.
MAX_BLOCK_BYTES = 96 * 2**20


@dataclass(frozen=True)
class Block:
    """Rows that are multiplied together. `target` is rows × outputs, or one column of classes."""

    matrix: Matrix
    target: Tensor
    weight: Tensor | None = None
    offset: Tensor | None = None

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: np.ndarray) -> "Block":
        index = upload(rows, self.target.device)
        vectors = self.weight, self.offset
        weight, offset = (None if v is None else v.index_select(0, index) for v in vectors)
        return Block(self.matrix.take(rows), self.target.index_select(0, index), weight, offset)

    def split_rows(self, size: int, order: np.ndarray | None = None) -> Iterator["Block"]:
        """Yield blocks of at most `size` rows, in `order` if one is given."""
        if order is None and size >= len(self):
            yield self
            return
        order = np.arange(len(self)) if order is None else order
        for start in range(0, len(order), size):
            yield self.take(order[start : start + size])

    def compute_logits(self, theta: Tensor) -> Tensor:
        logits = self.matrix.matmul(theta)
        return logits if self.offset is None else logits + self.offset[:, None]

    def apply_weights(self, values: Tensor) -> Tensor:
        """Multiply each row of `values` by its sample weight."""
        return values if self.weight is None else values * self.weight[:, None]

    @cached_property
    def total_weight(self) -> float:
        return float(len(self) if self.weight is None else self.weight.sum())

    @cached_property
    def target_buffers(self) -> TargetBuffers:
        vectors = (np.empty(0) if v is None else v.numpy() for v in (self.weight, self.offset))
        return TargetBuffers(self.target.numpy(), *vectors)


def _copy_to_host(block: Block, rows: np.ndarray) -> ArrayDataset:
    """Return the raw `rows` of `block` in host memory, where they can be sent to another rank."""
    block = block.take(rows)
    weight, offset = (None if v is None else v.cpu().numpy() for v in (block.weight, block.offset))
    return ArrayDataset(block.matrix.copy_to_host(), block.target.cpu().numpy(), 0, weight, offset)


@dataclass(frozen=True)
class StandardizedDataset:
    """All rows of a fit. As with `Partitions`, every rank must make the same calls."""

    partitions: Partitions[Block]
    # Rows that are identical on all ranks, for shapes and types but not statistics.
    sample_rows: Block

    @classmethod
    def from_block(cls, block: Block) -> "StandardizedDataset":
        return cls(Partitions.from_value(block, len(block)), block)

    def __len__(self) -> int:
        return self.partitions.row_count

    @property
    def matrix(self) -> Matrix:
        """The matrix of `sample_rows`: use it for metadata, such as width and device, not sums."""
        return self.sample_rows.matrix

    @property
    def is_unpartitioned(self) -> bool:
        return self.partitions.is_unpartitioned

    @property
    def is_resident(self) -> bool:
        """Whether all rows are prepared in the memory of the device that multiplies them."""
        return self.is_unpartitioned and self.matrix.is_resident

    @property
    def has_offset(self) -> bool:
        return self.sample_rows.offset is not None

    @cached_property
    def total_weight(self) -> float:
        if self.sample_rows.weight is None:
            return float(len(self))
        return self.partitions.sum(lambda block: (block.total_weight,))[0]

    @cached_property
    def graphs(self) -> dict[Hashable, CudaGraph]:
        """CUDA graphs that read these rows, and therefore must not outlive them."""
        return {}

    @property
    def max_block_rows(self) -> int:
        if self.is_unpartitioned:
            return len(self)
        row_bytes = 8 * self.matrix.dense_width + 12 * self.matrix.nonzeros_per_row + 32
        return max(1, int(MAX_BLOCK_BYTES / row_bytes))

    def sum(self, function: Callable[[Block], tuple[Any, ...]], size: int) -> tuple[Any, ...]:
        """Return the elementwise sum of `function(block)` over blocks of at most `size` rows."""
        return self.partitions.sum(
            lambda partition: reduce(add_tuples, map(function, partition.split_rows(size)))
        )

    def gather_rows(self, rows: np.ndarray) -> Block:
        """Return the rows at the sorted indexes `rows`, as one block on every rank."""
        if self.is_unpartitioned:
            return self.sample_rows.take(rows)
        copies = self.partitions.take_rows(rows, _copy_to_host)
        return self._build_block(copies.gather(lambda copy: copy))

    @cached_property
    def all_rows(self) -> Block:
        """One block of all rows. Partitioned rows are copied into the memory of every rank."""
        return self.sample_rows if self.is_unpartitioned else self.gather_rows(np.arange(len(self)))

    def draw_row_indexes(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw one row from each of `count` equal strata, which covers sorted and periodic data."""
        if count >= len(self):
            return np.arange(len(self))
        positions = (np.arange(count) + random.random(count)) * (len(self) / count)
        return np.minimum(positions.astype(np.int64), len(self) - 1)

    def draw_sample(self, count: int, random: np.random.Generator) -> "StandardizedDataset":
        return self if count >= len(self) else self.take(self.draw_row_indexes(count, random))

    def take(self, rows: np.ndarray) -> "StandardizedDataset":
        """Return the rows at the sorted indexes `rows`."""
        if self.is_unpartitioned:
            return self.from_block(self.sample_rows.take(rows))
        if len(rows) > self.max_block_rows:
            return replace(self, partitions=self.partitions.take_rows(rows, Block.take))
        # A small subset is copied into one block, so that a pass need not read every partition.
        copies: Partitions[Any] = self.partitions.take_rows(rows, _copy_to_host)
        blocks = copies.concatenate_local(self._build_block)
        if blocks.is_unpartitioned:
            return self.from_block(blocks.values[0])
        return replace(self, partitions=blocks)

    def map(self, transform: Callable[[Block], Block]) -> "StandardizedDataset":
        """Apply a cheap `transform` that keeps every row to each block."""
        if self.is_unpartitioned:
            return self.from_block(transform(self.sample_rows))
        return StandardizedDataset(self.partitions.map(transform), transform(self.sample_rows))

    def map_matrix(self, transform: Callable[[Matrix], Matrix]) -> "StandardizedDataset":
        return self.map(lambda block: replace(block, matrix=transform(block.matrix)))

    def _build_block(self, copies: list[ArrayDataset]) -> Block:
        data, device = concatenate_datasets(copies), self.matrix.device
        vectors = data.target, data.weight, data.offset
        tensors: Any = (None if v is None else torch.from_numpy(v).to(device) for v in vectors)
        return Block(self.matrix.with_design(data.inputs), *tensors)
