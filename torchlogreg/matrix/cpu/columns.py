"""A column-major float64 copy of a small matrix, and its products over subsets of the columns.

Vectors are rows of 2-D arrays, zero-padded to whole SIMD vectors. The last entry of a parameter
vector is the intercept. `members` is a sorted array of column indexes.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlogreg.matrix.cpu.buffers import Array
from torchlogreg.matrix.cpu.compiler import compile_compact_kernel, compile_function
from torchlogreg.matrix.cpu.simd import VECTOR_BYTES, fill, load, store, sum_lanes

LANES = VECTOR_BYTES // 8
# A Cholesky pivot below this fraction of its diagonal entry is raised to it.
MIN_PIVOT = 1e-9


class Columns(NamedTuple):
    """Standardized dense columns, then scaled but uncentered sparse ones in CSC format."""

    dense: Array
    # `indptr` has an entry for each dense column too.
    indptr: Array
    indices: Array
    values: Array


@compile_compact_kernel
def transpose_dense(cells: Array, columns: Array, center: Array, scale: Array, out: Array) -> None:
    """Write the standardized `columns` of `cells` to the rows of `out`, padded with zeros."""
    # Each block of rows fills a cache line of `out`.
    for first in range(0, out.shape[1], 8):
        for position in range(len(out)):
            j, origin, factor = np.uint32(columns[position]), center[position], scale[position]
            for i in range(np.uint32(first), np.uint32(first + 8)):
                out[position, i] = (cells[i, j] - origin) * factor if i < len(cells) else 0.0


@compile_compact_kernel
def transpose_csr(
    indptr: Array, indices: Array, values: Array, positions: Array, scale: Array, out: Columns
) -> None:
    """Copy column j to column `positions[j]` of `out`, unless that is negative.

    On entry, `out.indptr[position + 1]` is the start of each column.
    """
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            position = positions[indices[entry]]
            if position >= 0:
                destination = out.indptr[position + 1]
                out.indptr[position + 1] += np.uint32(1)
                out.indices[destination] = row
                out.values[destination] = values[entry] * scale[position]


@compile_function
def combine(out: Array, a: float, x: Array, b: float, y: Array) -> None:
    """Compute `out = a * x + b * y`."""
    for k in range(len(out)):
        for i in range(0, out.shape[1], LANES):
            store(out, k, i, a * load(x, k, i) + b * load(y, k, i))


@compile_function
def dot(x: Array, y: Array) -> float:
    total = fill(x, 0)
    for k in range(len(x)):
        for i in range(0, x.shape[1], LANES):
            total += load(x, k, i) * load(y, k, i)
    return sum_lanes(total)


@compile_function
def multiply(X: Columns, members: Array, theta: Array, k: int, out: Array) -> None:
    """Write the logits of the intercept and the `members` of `theta[k]` to `out[k]`."""
    dense, last = X.dense, len(members) - 1
    for i in range(0, out.shape[1], LANES):
        store(out, k, i, fill(out, theta[k, -1]))
    while last >= 0 and members[last] >= len(dense):
        j = np.uint32(members[last])
        weight = theta[k, j]
        for entry in range(X.indptr[j], X.indptr[j + 1]):
            out[np.uint32(k), X.indices[entry]] += weight * X.values[entry]
        last -= 1
    for first in range(0, last + 1, 4):
        a, b = members[first], members[min(first + 1, last)]
        c, d = members[min(first + 2, last)], members[min(first + 3, last)]
        wa, wb = theta[k, a], theta[k, b] * (b > a)
        wc, wd = theta[k, c] * (c > b), theta[k, d] * (d > c)
        for i in range(0, out.shape[1], LANES):
            total = load(out, k, i) + wa * load(dense, a, i) + wb * load(dense, b, i)
            store(out, k, i, total + wc * load(dense, c, i) + wd * load(dense, d, i))


@compile_function
def multiply_transposed(X: Columns, members: Array, factors: Array, k: int, out: Array) -> None:
    """Write the products of `factors[k]` with the `members` and the intercept to `out[k]`."""
    dense, last, total = X.dense, len(members) - 1, fill(out, 0)
    for i in range(0, factors.shape[1], LANES):
        total += load(factors, k, i)
    out[k, -1] = sum_lanes(total)
    while last >= 0 and members[last] >= len(dense):
        j, product = np.uint32(members[last]), 0.0
        for entry in range(X.indptr[j], X.indptr[j + 1]):
            product += factors[np.uint32(k), X.indices[entry]] * X.values[entry]
        out[k, j] = product
        last -= 1
    for first in range(0, last + 1, 4):
        a, b = members[first], members[min(first + 1, last)]
        c, d = members[min(first + 2, last)], members[min(first + 3, last)]
        sa = sb = sc = sd = fill(out, 0)
        for i in range(0, factors.shape[1], LANES):
            factor = load(factors, k, i)
            sa, sb = sa + factor * load(dense, a, i), sb + factor * load(dense, b, i)
            sc, sd = sc + factor * load(dense, c, i), sd + factor * load(dense, d, i)
        out[k, a], out[k, b] = sum_lanes(sa), sum_lanes(sb)
        out[k, c], out[k, d] = sum_lanes(sc), sum_lanes(sd)


@compile_function
def sum_powers(X: Columns, j: int, factors: Array, k: int) -> tuple[float, float]:
    """Return the products of `factors[k]` with column `j` and with its squares."""
    if j >= len(X.dense):
        total = square_total = 0.0
        for entry in range(X.indptr[j], X.indptr[j + 1]):
            product = factors[k, X.indices[entry]] * X.values[entry]
            total, square_total = total + product, square_total + product * X.values[entry]
        return total, square_total
    dense = X.dense
    even = odd = even_squares = odd_squares = fill(dense, 0)
    # Two sets of accumulators hide the latency of addition.
    for i in range(0, dense.shape[1], 2 * LANES):
        x, y = load(dense, j, i), load(dense, j, i + LANES)
        fx, fy = x * load(factors, k, i), y * load(factors, k, i + LANES)
        even, even_squares = even + fx, even_squares + fx * x
        odd, odd_squares = odd + fy, odd_squares + fy * y
    return sum_lanes(even + odd), sum_lanes(even_squares + odd_squares)


@compile_function
def factor_cholesky(matrix: Array, size: int) -> float:
    """Replace the upper triangle of `matrix[:size, :size]` by U, where UᵀU is the matrix.

    The entries below the diagonal are overwritten. Return the smallest relative pivot.
    """
    smallest_pivot = 1.0
    for a in range(size):
        diagonal, start = matrix[a, a], a // LANES * LANES
        for b in range(a):
            weight = matrix[b, a]
            for i in range(start, size, LANES):
                store(matrix, a, i, load(matrix, a, i) - weight * load(matrix, b, i))
        pivot = matrix[a, a] / diagonal
        smallest_pivot = pivot if not pivot >= smallest_pivot else smallest_pivot
        matrix[a, a] = diagonal * max(pivot, MIN_PIVOT)
        scale = 1 / math.sqrt(matrix[a, a])
        for i in range(start, size, LANES):
            store(matrix, a, i, scale * load(matrix, a, i))
    return smallest_pivot
