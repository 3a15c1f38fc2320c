"""Passes over the rows `start` to `stop` of a matrix. Each thread runs one on its own shard."""

from typing import Any

import numpy as np

from torchlogreg.matrix.cpu import tiles
from torchlogreg.matrix.cpu.buffers import Array, MatrixBuffers, TargetBuffers, Workspace
from torchlogreg.matrix.cpu.compiler import compile_inline, compile_kernel
from torchlogreg.matrix.cpu.losses import differentiate_loss, load_targets
from torchlogreg.matrix.cpu.simd import add_rows, count_lanes, load, load_like, prefetch, store
from torchlogreg.matrix.cpu.tiles import get_row_index, get_value, load_tile, prefetch_entries

_BAND_WIDTH = 16
_MIRROR_BLOCK = 16


@compile_kernel
def compute_loss_sums(
    X: MatrixBuffers, targets: TargetBuffers, order: Array, loss_code: int, theta: Array,
    out: Array, work: Workspace, start: int, stop: int,
) -> tuple[float, float]:  # fmt: skip
    """Return the weighted sums of loss and correct predictions, and write the gradient to `out`.

    `order` indexes the rows of `targets`, as `X.rows` does those of the design.
    """
    tiles.set_weights(X, theta, work)
    loss = correct = 0.0
    for first in range(start, stop, len(work.tile)):
        count = min(len(work.tile), stop - first)
        load_tile(X, first, count, work.tile)
        tiles.compute_logits(X, first, count, work)
        load_targets(targets, order, first, count, work)
        tile_loss, tile_correct = differentiate_loss(loss_code, targets, work, count)
        loss += tile_loss
        correct += tile_correct
        tiles.accumulate_sums(X, first, count, work)
    tiles.flush_sums(X, work, out)
    return loss, correct


@compile_kernel
def matmul(
    X: MatrixBuffers, theta: Array, out: Array, work: Workspace, start: int, stop: int
) -> None:
    """Write the logits to `out`, which is outputs × rows."""
    tiles.set_weights(X, theta, work)
    for first in range(start, stop, len(work.tile)):
        count = min(len(work.tile), stop - first)
        load_tile(X, first, count, work.tile)
        tiles.compute_logits(X, first, count, work)
        for k in range(len(out)):
            destination = out[k, first:]
            for i in range(count):
                destination[i] = work.logits[k, i]


@compile_kernel
def rmatmul(
    X: MatrixBuffers, factors: Array, out: Array, work: Workspace, start: int, stop: int
) -> None:
    """Write `factors @ X` to `out`, for `factors` of outputs × rows."""
    for first in range(start, stop, len(work.tile)):
        count = min(len(work.tile), stop - first)
        load_tile(X, first, count, work.tile)
        for k in range(len(factors)):
            tile_factors = factors[k, first:]
            for i in range(count):
                work.logits[k, i] = tile_factors[i]
        tiles.accumulate_sums(X, first, count, work)
    tiles.flush_sums(X, work, out)


@compile_inline
def _add_sparse_powers(
    indptr: Any, indices: Any, values: Any, row: int, factor: float, sums: Array
) -> None:
    if indptr is None:
        return
    prefetch_entries(indices, values, indptr[row], indptr[row + 1])
    for entry in range(indptr[row], indptr[row + 1]):
        j, value = indices[entry], get_value(values, entry)
        sums[2 * j] += factor * value
        sums[2 * j + 1] += factor * value * value


@compile_inline
def _add_dense_powers(
    X: MatrixBuffers, factors: Array, first: int, stop: int, sums: Array, squares: Array
) -> None:
    """Add four rows at once, without a tile. Rows from `stop` on get a factor of 0."""
    a, b, c, d = first, min(first + 1, stop - 1), min(first + 2, stop - 1), min(first + 3, stop - 1)
    fa, fb, fc, fd = factors[a], factors[b] * (b > a), factors[c] * (c > b), factors[d] * (d > c)
    a, b = get_row_index(X.rows, a), get_row_index(X.rows, b)
    c, d = get_row_index(X.rows, c), get_row_index(X.rows, d)
    dense, center = X.dense, X.center[0]
    for j in range(len(sums)):
        origin = np.float64(center[j])
        xa, xb = dense[a, j] - origin, dense[b, j] - origin
        xc, xd = dense[c, j] - origin, dense[d, j] - origin
        sums[j] += fa * xa + fb * xb + fc * xc + fd * xd
        if len(squares):
            squares[j] += fa * xa * xa + fb * xb * xb + fc * xc * xc + fd * xd * xd


@compile_kernel
def add_power_sums(
    X: MatrixBuffers, factors: Array, sums: Array, squares: Array, sparse: Array,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Add the weighted sums of the centered dense values and their squares, and of sparse values.

    `squares` may have no columns. `sparse` interleaves the sum and the sum of squares by column.
    """
    for first in range(start, stop, 4):
        for k in range(len(factors)):
            _add_dense_powers(X, factors[k], first, stop, sums[k], squares[k])
            for i in range(first, min(first + 4, stop)):
                row = get_row_index(X.rows, i)
                _add_sparse_powers(X.indptr, X.indices, X.values, row, factors[k, i], sparse[k])


@compile_kernel
def gather_columns(dense: Array, columns: Array, out: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        for j in range(len(columns)):
            prefetch(dense, (i + 1) * dense.shape[1] + columns[j])
            out[i, j] = dense[i, columns[j]]


@compile_kernel
def has_unique_columns(
    indptr: Array, indices: Array, last_row: Array, start: int, stop: int
) -> bool:
    """Return whether no row repeats a column. `last_row` starts as -1 for each column."""
    is_unique = True
    for row in range(start, stop):
        first, last = indptr[row], indptr[row + 1]
        is_sorted = True
        for entry in range(first + np.uint32(1), last):
            is_sorted &= indices[entry - np.uint32(1)] < indices[entry]
        for entry in range(last if is_sorted else first, last):
            is_unique &= last_row[indices[entry]] != row
            last_row[indices[entry]] = row
    return is_unique


@compile_inline
def _add_sparse_row(
    indptr: Any, indices: Any, values: Any, row: int, factor: float,
    tile: Array, i: int, sums: Array,
) -> None:  # fmt: skip
    if indptr is None:
        return
    width, first = tile.shape[1], indptr[row]
    prefetch_entries(indices, values, first, indptr[row + 1])
    for entry in range(first, indptr[row + 1]):
        j, scaled = width + indices[entry], factor * get_value(values, entry)
        for column in range(0, width, count_lanes(sums)):
            dense_values = load_like(sums, tile, i, column)
            store(sums, j, column, load(sums, j, column) + scaled * dense_values)
        # The indices may be unsorted, so `finish_gram` adds up both triangles.
        destination = sums[j, width:]
        for other in range(first, entry + np.uint32(1)):
            destination[indices[other]] += scaled * get_value(values, other)


@compile_kernel
def add_gram(
    X: MatrixBuffers, factors: Array, sums: Array, tile: Array, band: Array, start: int, stop: int
) -> None:
    """Add a triangle of `XᵀDX`, with D from `factors[g]`, to `sums[g]`, sparse columns last."""
    column_count, lanes = X.dense.shape[1] + 1, count_lanes(tile)
    for first in range(start, stop, len(tile)):
        count = min(len(tile), stop - first)
        load_tile(X, first, count, tile)
        for g in range(len(factors)):
            tile_factors = factors[g, first:]
            for j in range(0, column_count, _BAND_WIDTH):
                size = min(_BAND_WIDTH, column_count - j)
                for i in range(count):
                    for column in range(0, size, lanes):
                        store(band, i, column, tile_factors[i] * load(tile, i, j + column))
                add_rows(band[:, :size].T, tile, sums[g, j:], count, j + size)
            for i in range(count):
                row, factor = get_row_index(X.rows, first + i), tile_factors[i]
                _add_sparse_row(X.indptr, X.indices, X.values, row, factor, tile, i, sums[g])


@compile_inline
def _mirror_lower(gram: Array) -> None:
    """Copy the lower triangle to the upper one, in blocks that fit in the cache."""
    for top in range(0, len(gram), _MIRROR_BLOCK):
        for left in range(0, top + 1, _MIRROR_BLOCK):
            for b in range(left, min(left + _MIRROR_BLOCK, len(gram))):
                for a in range(max(top, b + 1), min(top + _MIRROR_BLOCK, len(gram))):
                    gram[b, a] = gram[a, b]


@compile_kernel
def finish_gram(X: MatrixBuffers, sums: Array, tile_width: int, out: Array) -> None:
    """Convert the sums of `add_gram` to full standardized matrices in parameter order."""
    dense_count, center, scale = X.dense.shape[1], X.sparse_center, X.sparse_scale
    for g in range(len(out)):
        stored, gram = sums[g], out[g]
        totals, weight, last = stored[dense_count], stored[dense_count, dense_count], gram[-1]
        for a in range(dense_count):
            for b in range(a + 1):
                gram[a, b] = stored[a, b]
            last[a] = totals[a] * X.intercept
        pairs, centered = stored[tile_width:, tile_width:], last[dense_count:]
        for a in range(len(scale)):
            row, destination = stored[tile_width + a], gram[dense_count + a]
            centered[a] = row[dense_count] - center[a] * weight
            for b in range(dense_count):
                destination[b] = (row[b] - center[a] * totals[b]) * scale[a]
            for b in range(a + 1):
                product = pairs[a, b] + (pairs[b, a] if b < a else 0.0)
                product -= center[b] * row[dense_count] + center[a] * centered[b]
                destination[dense_count + b] = product * scale[a] * scale[b]
        for a in range(len(scale)):
            centered[a] *= scale[a] * X.intercept
        last[-1] = weight * X.intercept
        _mirror_lower(gram)
