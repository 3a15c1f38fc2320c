"""Coordinate ascent on the dual of the hinge loss under an L2 penalty: one multiplier per row."""

from typing import Any, NamedTuple

import numpy as np

from torchlogreg.matrix.cpu.buffers import Array, MatrixBuffers
from torchlogreg.matrix.cpu.compiler import compile_inline, compile_kernel
from torchlogreg.matrix.cpu.simd import prefetch
from torchlogreg.matrix.cpu.tiles import get_row_index, get_value, load_tile, prefetch_sparse_row

_LCG_MULTIPLIER, _LCG_INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


class DualBuffers(NamedTuple):
    """The state of one output. Five arrays have an entry per row, the last two per parameter."""

    multipliers: Array
    signs: Array
    # The margin at which a row's loss reaches 0, and the upper bound of its multiplier.
    margins: Array
    upper_bounds: Array
    # The derivative of a row's margin by its multiplier; 0 until it is first needed.
    curvatures: Array
    # Sparse columns are used as stored, neither centered nor scaled.
    weights: Array
    inverse_l2: Array


@compile_inline
def _dot_sparse_row(
    indptr: Any, indices: Any, values: Any, row: int, vector: Array, squared: bool
) -> float:
    result = 0.0
    if indptr is not None:
        for entry in range(indptr[row], indptr[row + 1]):
            value = get_value(values, entry)
            result += vector[indices[entry]] * (value * value if squared else value)
    return result


@compile_inline
def _add_sparse_row(
    indptr: Any, indices: Any, values: Any, row: int, step: float, inverse_l2: Array, weights: Array
) -> None:
    if indptr is not None:
        for entry in range(indptr[row], indptr[row + 1]):
            weights[indices[entry]] += step * get_value(values, entry) * inverse_l2[indices[entry]]


@compile_inline
def _dot_row(X: MatrixBuffers, row: int, tile: Array, vector: Array, squared: bool) -> float:
    dense_count, result = X.dense.shape[1], vector[-1]
    for j in range(dense_count):
        result += vector[j] * (tile[0, j] * tile[0, j] if squared else tile[0, j])
    return result + _dot_sparse_row(
        X.indptr, X.indices, X.values, row, vector[dense_count:], squared
    )


@compile_inline
def _prefetch_rows(X: MatrixBuffers, dual: DualBuffers, far_row: int, near_row: int) -> None:
    """Prefetch for shuffled rows, each of which would otherwise be a cache miss."""
    for by_row in dual.multipliers, dual.signs, dual.margins, dual.upper_bounds, dual.curvatures:
        prefetch(by_row, far_row)
    row, width = get_row_index(X.rows, near_row), X.dense.shape[1]
    for j in range(0, width, 8):
        prefetch(X.dense, row * width + j)
    prefetch_sparse_row(X.indptr, X.indices, X.values, get_row_index(X.rows, far_row), row)


@compile_kernel
def run_dual_ascent(
    X: MatrixBuffers, dual: DualBuffers, order: Array, tile: Array, anchor: float, max_visits: int
) -> float:
    """Sweep the rows in `order`, then repeatedly those that changed, up to `max_visits` rows.

    The unpenalized intercept gets a proximal term centered on `anchor`. Return the new `anchor`.
    """
    dense_count, count = X.dense.shape[1], len(order)
    weights, inverse_l2 = dual.weights, dual.inverse_l2
    random_state, first_increase = np.uint64(order[0] + 1), -1.0
    while count and max_visits > 0:
        active_count, increase = 0, 0.0
        for position in range(count):
            i = order[position]
            last = count - 1
            _prefetch_rows(X, dual, order[min(position + 8, last)], order[min(position + 3, last)])
            row, sign, old = get_row_index(X.rows, i), dual.signs[i], dual.multipliers[i]
            load_tile(X, i, 1, tile)
            if dual.curvatures[i] == 0:
                dual.curvatures[i] = _dot_row(X, row, tile, inverse_l2, True) + 1e-300
            violation = dual.margins[i] - sign * _dot_row(X, row, tile, weights, False)
            new = min(max(old + violation / dual.curvatures[i], 0.0), dual.upper_bounds[i])
            if new != old:
                increase += (new - old) * violation
                dual.multipliers[i], step = new, (new - old) * sign
                for j in range(dense_count):
                    weights[j] += step * tile[0, j] * inverse_l2[j]
                sparse = inverse_l2[dense_count:], weights[dense_count:]
                _add_sparse_row(X.indptr, X.indices, X.values, row, step, sparse[0], sparse[1])
                weights[-1] += step * inverse_l2[-1]
                # Shuffle the active rows, since a fixed order can converge very slowly.
                random_state = random_state * _LCG_MULTIPLIER + _LCG_INCREMENT
                scaled = (random_state >> np.uint64(32)) * np.uint64(active_count + 1)
                other = np.int64(scaled >> np.uint64(32))
                order[active_count], order[other] = order[other], i
                active_count += 1
        weights[-1], anchor = 2 * weights[-1] - anchor, weights[-1]
        first_increase = increase if first_increase < 0 else first_increase
        max_visits -= count
        count = active_count if increase > 1e-4 * first_increase else 0
    return anchor
