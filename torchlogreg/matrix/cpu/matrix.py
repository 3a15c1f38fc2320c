"""A matrix in host memory, multiplied by the numba kernels."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cpu import passes
from torchlogreg.matrix.cpu.buffers import (
    MatrixBuffers,
    TargetBuffers,
    Workspace,
    allocate_aligned,
    allocate_workspace,
    round_up,
)
from torchlogreg.matrix.cpu.losses import CompiledLoss
from torchlogreg.matrix.cpu.simd import ROW_STEP
from torchlogreg.matrix.design import Csr
from torchlogreg.matrix.matrix import Matrix, standardize_power_sums
from torchlogreg.runtime.threads import run_in_parallel

ALL_ROWS = np.empty(0, np.int64)


def view_read_only(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return a view that protects the user's data, so that kernels compile for one array type."""
    view = array.view(dtype or array.dtype)
    view.flags.writeable = False
    return view


def _view_unsigned(indices: np.ndarray) -> np.ndarray:
    return view_read_only(np.ascontiguousarray(indices), f"u{indices.itemsize}")


def _copy_to_aligned_row(values: np.ndarray, dtype: Any) -> np.ndarray:
    row = allocate_aligned((1, len(values)), dtype)
    row[0] = values
    return row


def _get_output_major(factors: Tensor) -> np.ndarray:
    return factors.T.contiguous().numpy()


def _sum_shards(shards: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(np.ndarray.__iadd__, shards)


def convert_to_csr(matrix: Any) -> Csr:
    """Do `Csr.from_scipy`, but without copying a matrix whose indices are merely unsorted."""
    csr = matrix.tocsr()
    indptr, indices = _view_unsigned(csr.indptr), _view_unsigned(csr.indices)

    def check_shard(shard: int, start: int, stop: int) -> bool:
        return passes.has_unique_columns(indptr, indices, np.full(csr.shape[1], -1), start, stop)

    if csr.nnz > 100_000 and all(run_in_parallel(check_shard, csr.shape[0], 20 * csr.nnz)):
        return Csr(csr.indptr, csr.indices, csr.data, csr.shape[1])
    return Csr.from_scipy(csr)


class CpuMatrix(Matrix):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.numpy_dtype = np.dtype(np.float32 if self.dtype == torch.float32 else np.float64)
        self._workspaces: dict[tuple[int, int], Workspace] = {}

    @cached_property
    def buffers(self) -> MatrixBuffers:
        dense, sparse, count = self.design.dense, self.design.sparse, self._dense_count
        center, scale = self.standardization.center, self.standardization.inverse_scale
        # Subtracting in float32 is twice as fast, but exact only if the centers are float32.
        is_float32 = dense.dtype == self.numpy_dtype == np.float32
        is_exact = is_float32 and (np.float32(center[:count]) == center[:count]).all()
        return MatrixBuffers(
            ALL_ROWS if self.row_indexes is None else self.row_indexes,
            view_read_only(dense),
            _copy_to_aligned_row(center[:count], np.float32 if is_exact else np.float64),
            _copy_to_aligned_row(scale[:count], np.float32 if is_exact else np.float64),
            _view_unsigned(sparse.indptr) if sparse else None,
            _view_unsigned(sparse.indices) if sparse else None,
            view_read_only(sparse.values) if sparse and sparse.values is not None else None,
            center[count:],
            scale[count:],
            self.standardization.intercept,
        )

    def take(self, rows: np.ndarray) -> Self:
        subset = copy(self)  # Shares the workspaces, so that a batch allocates none.
        subset.row_indexes = self._to_design_rows(rows)
        subset.buffers = self.buffers._replace(rows=subset.row_indexes)
        return subset

    def _gather_columns(self, dense_columns: np.ndarray) -> np.ndarray:
        dense = self.buffers.dense
        out = np.empty((len(dense), len(dense_columns)), dense.dtype)

        def gather_shard(shard: int, start: int, stop: int) -> None:
            passes.gather_columns(dense, dense_columns, out, start, stop)

        run_in_parallel(gather_shard, len(dense), 100 * out.size)
        return out

    def get_workspace(self, output_count: int, shard: int = 0) -> Workspace:
        if (output_count, shard) not in self._workspaces:
            # One output is memory-bound, so its tile fits the L1 cache. Several outputs are
            # compute-bound, and a taller tile amortizes the cost of storing their sums.
            row_bytes = self.dense_width * self.numpy_dtype.itemsize + 12 * self.nonzeros_per_row
            rows = int((16_384 if output_count == 1 else 262_144) / row_bytes)
            rows = min(rows // 16 * 16, 128) or (16 if self.dense_width < 4096 else ROW_STEP)
            work = allocate_workspace(self.buffers, output_count, self.numpy_dtype, rows)
            self._workspaces[output_count, shard] = work
        return self._workspaces[output_count, shard]

    def _run_shards(self, output_count: int, task: Callable[[int, int, int], Any]) -> list[Any]:
        row_cost = (self.dense_width + 16) * (output_count + 6) * 2 + 40 * self.nonzeros_per_row
        return run_in_parallel(task, len(self), len(self) * row_cost)

    def _run_pass(self, output_count: int, task: Callable[[Workspace, int, int], Any]) -> list[Any]:
        return self._run_shards(
            output_count, lambda shard, *rows: task(self.get_workspace(output_count, shard), *rows)
        )

    def compute_loss_sums(
        self, theta: Tensor, targets: TargetBuffers, loss: CompiledLoss
    ) -> tuple[float, float, Tensor]:
        """Return the weighted sums of the loss, correct predictions and gradient, in one pass."""
        arguments = self.buffers, targets, ALL_ROWS, int(loss), theta.numpy()

        def sum_shard(*shard: Any) -> tuple[Any, ...]:
            gradient = np.empty(arguments[-1].shape)
            return *passes.compute_loss_sums(*arguments, gradient, *shard), gradient

        losses, correct, gradients = zip(*self._run_pass(len(theta), sum_shard), strict=True)
        return sum(losses), sum(correct), torch.from_numpy(_sum_shards(gradients))

    def matmul(self, theta: Tensor) -> Tensor:
        weights, out = theta.contiguous().numpy(), np.empty((len(theta), len(self)))
        self._run_pass(len(out), lambda *shard: passes.matmul(self.buffers, weights, out, *shard))
        return torch.from_numpy(out).T

    def rmatmul(self, factors: Tensor) -> Tensor:
        if factors.shape[1] == 1:  # Each value is read once, so a tile would not help.
            return self._sum_powers(factors, squared=False)[0]
        by_output = _get_output_major(factors)

        def sum_shard(*shard: Any) -> np.ndarray:
            out = np.empty((len(by_output), self.width))
            passes.rmatmul(self.buffers, by_output, out, *shard)
            return out

        return torch.from_numpy(_sum_shards(self._run_pass(len(by_output), sum_shard)))

    def compute_power_sums(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        sums, squares = self._sum_powers(factors, squared=True)
        return sums, squares

    def _sum_powers(self, factors: Tensor, squared: bool) -> list[Tensor]:
        by_output, X, count = _get_output_major(factors), self.buffers, self._dense_count

        def sum_shard(shard: int, start: int, stop: int) -> list[np.ndarray]:
            dense = [allocate_aligned((len(by_output), n), float) for n in (count, count * squared)]
            sparse = np.zeros((len(by_output), 2 * len(X.sparse_scale)))
            passes.add_power_sums(X, by_output, *dense, sparse, start, stop)
            return [*dense, sparse]

        shards = self._run_shards(len(by_output), sum_shard)
        *dense, sparse = map(_sum_shards, zip(*shards, strict=True))
        scale, totals = self.standardization.inverse_scale[:count], by_output.sum(1, keepdims=True)
        sparse_sums = standardize_power_sums(
            sparse[:, ::2], sparse[:, 1::2], totals, X.sparse_center, X.sparse_scale
        )
        blocks = (
            [dense[k] * scale ** (k + 1), sparse_sums[k], totals * X.intercept]
            for k in range(1 + squared)
        )
        return [torch.from_numpy(np.concatenate(block, 1)) for block in blocks]

    def compute_gram(self, factors: Tensor) -> Tensor:
        by_output = _get_output_major(factors)
        tile_width = round_up(self.dense_width, 64 // self.numpy_dtype.itemsize)
        size = tile_width + len(self.buffers.sparse_scale)
        tile_rows = 256 if self._dense_count > 128 else 64

        def sum_shard(shard: int, start: int, stop: int) -> np.ndarray:
            tile = allocate_aligned((tile_rows, tile_width), self.numpy_dtype)
            tile[:, self._dense_count] = 1
            band = allocate_aligned((tile_rows, 16), self.numpy_dtype)
            sums = allocate_aligned((len(by_output), size, round_up(size, 8)), np.float64)
            passes.add_gram(self.buffers, by_output, sums, tile, band, start, stop)
            return sums

        row_cost = self.dense_width**2 / 2 + 16 * self.nonzeros_per_row**2
        # Each thread's own matrix of sums must be cleared and added, which costs operations too.
        operation_count = len(by_output) * (len(self) * row_cost - 100 * size**2)
        sums = _sum_shards(run_in_parallel(sum_shard, len(self), operation_count))
        out = np.empty((len(by_output), self.width, self.width))
        passes.finish_gram(self.buffers, sums, tile_width, out)
        return torch.from_numpy(out)
