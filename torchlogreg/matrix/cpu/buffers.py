"""The input arrays and the scratch arrays of the kernels."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.matrix.cpu.simd import VECTOR_BYTES

Array = np.ndarray
_CACHE_LINE_BYTES = 64


class MatrixBuffers(NamedTuple):
    """The arrays of a matrix. Parameters are in the order dense, sparse, intercept."""

    # The indexes of the design rows that form the matrix. Empty means all rows.
    rows: np.ndarray
    dense: np.ndarray
    # 1 × dense columns. They are applied as a tile is loaded, before any rounding to float32.
    center: np.ndarray
    inverse_scale: np.ndarray
    # None without sparse columns. Unsigned, so that numba omits its check for negative indexes.
    indptr: np.ndarray | None
    indices: np.ndarray | None
    values: np.ndarray | None
    # Applied to the weights instead of the values, so that zeros are never read.
    sparse_center: np.ndarray
    sparse_scale: np.ndarray
    intercept: float


class TargetBuffers(NamedTuple):
    """Float64 arrays by row. An empty `weight` means ones, and an empty `offset` zeros."""

    # Rows × outputs, or one column of class indexes.
    target: np.ndarray
    weight: np.ndarray
    offset: np.ndarray


class Workspace(NamedTuple):
    """One thread's scratch arrays. `logits` is outputs × rows, so that rows fill SIMD lanes."""

    # Centered dense columns, then a column of ones, then zero padding to a whole SIMD vector.
    tile: np.ndarray
    logits: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    dense_weight: np.ndarray
    dense_sum: np.ndarray
    # Sparse columns × outputs, so that one stored value touches one cache line.
    sparse_weight: np.ndarray
    sparse_sum: np.ndarray
    # One row's value for each output.
    row_outputs: np.ndarray


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def allocate_aligned(shape: tuple[int, ...], dtype: Any, allocate: Any = np.zeros) -> np.ndarray:
    """Return an array aligned to a cache line: a load that straddles two is half as fast."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate(size + _CACHE_LINE_BYTES, np.uint8)
    # `raw.ctypes.data` takes several times as long.
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % _CACHE_LINE_BYTES
    return np.ndarray(shape, dtype, raw, start)


def allocate_workspace(
    matrix: MatrixBuffers, output_count: int, dtype: np.dtype, tile_rows: int
) -> Workspace:
    lanes = VECTOR_BYTES // dtype.itemsize
    dense_width, sparse_width = matrix.dense.shape[1], len(matrix.sparse_scale)
    width, logit_rows = round_up(dense_width + 1, lanes), round_up(tile_rows, lanes)
    output_width = 1 if output_count == 1 else round_up(output_count, VECTOR_BYTES // 8)
    tile = allocate_aligned((tile_rows, width), dtype)
    tile[:, dense_width] = 1
    return Workspace(
        tile,
        logits=allocate_aligned((output_count, logit_rows), dtype),
        target=allocate_aligned((output_count, logit_rows), dtype),
        weight=allocate_aligned((1, logit_rows), dtype),
        dense_weight=allocate_aligned((output_count, width), dtype),
        dense_sum=allocate_aligned((output_count, width), np.float64),
        sparse_weight=allocate_aligned((sparse_width, output_width), np.float64),
        sparse_sum=allocate_aligned((sparse_width, output_width), np.float64),
        row_outputs=allocate_aligned((1, output_width), np.float64),
    )
