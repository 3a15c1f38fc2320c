"""The operations of a pass on one tile of rows: load, multiply and accumulate.

numba removes the branches of an argument that is None, so dense data skips the sparse code, and
one-hot data the loads of values.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from torchlogreg.matrix.cpu.buffers import Array, MatrixBuffers, Workspace
from torchlogreg.matrix.cpu.compiler import INLINE_OPTIONS, compile_inline
from torchlogreg.matrix.cpu.simd import (
    add_rows,
    count_lanes,
    dot_rows,
    fill,
    load,
    load_like,
    prefetch,
    store,
)

_PREFETCH_BYTES = 8192
_PREFETCH_ENTRIES = 512


@compile_inline
def get_row_index(rows: Array, position: int) -> int:
    return rows[position] if len(rows) else position


@compile_inline
def get_value(values: Array | None, position: Any) -> Any:
    if values is None:
        return 1.0
    return np.float64(values[position])


@compile_inline
def prefetch_entries(indices: Array, values: Array | None, first: int, last: int) -> None:
    """Prefetch sparse entries, since scattered weight reads defeat the hardware prefetcher."""
    for entry in range(np.int64(first) + _PREFETCH_ENTRIES, np.int64(last) + _PREFETCH_ENTRIES, 8):
        prefetch(indices, entry)
        if values is not None:
            prefetch(values, entry)


@compile_inline
def prefetch_sparse_row(
    indptr: Any, indices: Any, values: Any, far_row: int, near_row: int
) -> None:
    """For shuffled rows, prefetch the offset of `far_row` and the entries of `near_row`."""
    if indptr is not None:
        prefetch(indptr, far_row)
        for entry in range(np.int64(indptr[near_row]), np.int64(indptr[near_row + 1]), 8):
            prefetch(indices, entry)
            if values is not None:
                prefetch(values, entry)


def _load_scalars(dense, rows, center, scale, start, count, tile):  # type: ignore[no-untyped-def]
    for j in range(dense.shape[1]):
        for i in range(count):
            tile[i, j] = (dense[get_row_index(rows, start + i), j] - center[0, j]) * scale[0, j]


def _load_vectors(dense, rows, center, scale, start, count, tile):  # type: ignore[no-untyped-def]
    width, lanes = dense.shape[1], count_lanes(center)
    if width < lanes:
        for i in range(count):
            row = get_row_index(rows, start + i)
            for j in range(width):
                tile[i, j] = (dense[row, j] - center[0, j]) * scale[0, j]
        return
    distance = 1 + _PREFETCH_BYTES // (width * dense.itemsize)
    for i in range(count):
        row = get_row_index(rows, start + i)
        ahead = start + i + distance
        prefetch_row = rows[min(ahead, len(rows) - 1)] if len(rows) else ahead
        for step in range(0, width, lanes):
            # The last vector overlaps the one before, so it never reads past the row.
            j = min(step, width - lanes)
            prefetch(dense, prefetch_row * width + j)
            values = load_like(center, dense, row, j)
            store(tile, i, j, (values - load(center, 0, j)) * load(scale, 0, j))


def _load_dense(*arguments: Any) -> None:
    """Stand in for the loop that `_select_loader` picks by array type in compiled code."""


@overload(_load_dense, jit_options=INLINE_OPTIONS)
def _select_loader(dense, rows, center, scale, start, count, tile):  # type: ignore[no-untyped-def]
    is_contiguous = dense.layout == "C" and isinstance(dense.dtype, types.Float)
    return _load_vectors if is_contiguous else _load_scalars


@compile_inline
def load_tile(X: MatrixBuffers, start: int, count: int, tile: Array) -> None:
    _load_dense(X.dense, X.rows, X.center, X.inverse_scale, start, count, tile)


@compile_inline
def set_weights(X: MatrixBuffers, theta: Array, work: Workspace) -> None:
    """Copy `theta` into `work`, folding the sparse columns' centers into the bias."""
    dense_count, dense, sparse = (X.dense.shape[1], work.dense_weight, work.sparse_weight)
    for k in range(len(theta)):
        for j in range(dense_count):
            dense[k, j] = theta[k, j]
        bias, sparse_part = theta[k, -1] * X.intercept, theta[k, dense_count:]
        for j in range(len(sparse)):
            weight = sparse_part[j] * X.sparse_scale[j]
            sparse[j, k] = weight
            bias -= weight * X.sparse_center[j]
        dense[k, dense_count] = bias


@compile_inline
def flush_sums(X: MatrixBuffers, work: Workspace, out: Array) -> None:
    """Move the sums of `accumulate_sums` to `out`, in the layout of the parameters."""
    dense_count, dense, sparse = X.dense.shape[1], work.dense_sum, work.sparse_sum
    for k in range(len(out)):
        factor_sum, sparse_part = dense[k, dense_count], out[k, dense_count:]
        for j in range(dense_count):
            out[k, j] = dense[k, j]
        for j in range(dense.shape[1]):
            dense[k, j] = 0
        for j in range(len(sparse)):
            sparse_part[j] = (sparse[j, k] - factor_sum * X.sparse_center[j]) * X.sparse_scale[j]
            sparse[j, k] = 0
        out[k, -1] = factor_sum * X.intercept


@compile_inline
def _multiply_sparse(
    indptr: Any, indices: Any, values: Any, rows: Array, start: int, count: int, work: Workspace
) -> None:
    if indptr is None:
        return
    weight, logits, row_outputs = work.sparse_weight, work.logits, work.row_outputs
    flat = weight.reshape(-1)
    for i in range(count):
        row = get_row_index(rows, start + i)
        first, last = indptr[row], indptr[row + 1]
        prefetch_entries(indices, values, first, last)
        if len(logits) == 1:
            logit = 0.0
            for entry in range(first, last):
                logit += get_value(values, entry) * flat[indices[entry]]
            logits[0, i] += logit
            continue
        for k in range(0, weight.shape[1], count_lanes(weight)):
            sums = fill(weight, 0)
            for entry in range(first, last):
                sums += get_value(values, entry) * load(weight, indices[entry], k)
            store(row_outputs, 0, k, sums)
        for k in range(len(logits)):
            logits[k, i] += row_outputs[0, k]


@compile_inline
def _accumulate_sparse(
    indptr: Any, indices: Any, values: Any, rows: Array, start: int, count: int, work: Workspace
) -> None:
    if indptr is None:
        return
    sums, factors, row_outputs = work.sparse_sum, work.logits, work.row_outputs
    flat = sums.reshape(-1)
    for i in range(count):
        row = get_row_index(rows, start + i)
        first, last = indptr[row], indptr[row + 1]
        if len(factors) == 1:
            factor = factors[0, i]
            for entry in range(first, last):
                flat[indices[entry]] += get_value(values, entry) * factor
            continue
        for k in range(len(factors)):
            row_outputs[0, k] = factors[k, i]
        for k in range(0, sums.shape[1], count_lanes(sums)):
            row_factors = load(row_outputs, 0, k)
            for entry in range(first, last):
                j = indices[entry]
                store(sums, j, k, load(sums, j, k) + get_value(values, entry) * row_factors)


@compile_inline
def compute_logits(X: MatrixBuffers, start: int, count: int, work: Workspace) -> None:
    """Fill `work.logits` for the loaded tile."""
    dot_rows(work.dense_weight, work.tile, work.logits, count)
    _multiply_sparse(X.indptr, X.indices, X.values, X.rows, start, count, work)


@compile_inline
def accumulate_sums(X: MatrixBuffers, start: int, count: int, work: Workspace) -> None:
    """Add the loaded tile's rows to the sums, weighted by the factors in `work.logits`."""
    add_rows(work.logits, work.tile, work.dense_sum, count, work.tile.shape[1])
    _accumulate_sparse(X.indptr, X.indices, X.values, X.rows, start, count, work)
