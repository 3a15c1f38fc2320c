"""The binary log-likelihood, with or without Firth's penalty, at a batch of parameter vectors."""

import math
from typing import NamedTuple

import numpy as np

from torchlogreg.matrix.cpu.buffers import Array
from torchlogreg.matrix.cpu.columns import LANES, MIN_PIVOT, factor_cholesky
from torchlogreg.matrix.cpu.compiler import compile_compact_kernel, compile_function
from torchlogreg.matrix.cpu.losses import SIGMOID, differentiate_binary
from torchlogreg.matrix.cpu.simd import ROW_STEP, add_rows, dot_rows, fill, load, store, where

TILE_ROWS = 128
# The rows of `vectors`.
TARGET, WEIGHT, OFFSET = range(3)


class TileWorkspace(NamedTuple):
    """One thread's scratch arrays. The first three are 1 × `TILE_ROWS`, for the loss kernel."""

    target: Array
    weight: Array
    logits: Array
    # `ROW_STEP` × `TILE_ROWS`, and `ROW_STEP` × parameters.
    band: Array
    products: Array
    # The derivative of each row's loss, and its curvature, by tile.
    residuals: Array
    curvatures: Array
    # Parameters × parameters. `information` is also an output, in its lower triangle.
    information: Array
    factor: Array
    whitening: Array


@compile_function
def _add_products(factors: Array, tile: Array, count: int, products: Array, out: Array) -> None:
    """Compute `out[:, :count] += factors @ tile[:count].T`."""
    dot_rows(factors, tile, products, count)
    for k in range(len(factors)):
        for j in range(count):
            out[k, j] += products[k, j]


@compile_function
def _add_combinations(factors: Array, tile: Array, count: int, out: Array) -> None:
    add_rows(factors, tile, out, count, TILE_ROWS)


@compile_function
def _invert_information(work: TileWorkspace, size: int) -> float:
    """Set `whitening` to the inverse of the lower Cholesky factor. Return half the log-determinant.

    It is NaN if the information is nearly singular.
    """
    upper, whitening, half_log_determinant = work.factor, work.whitening, 0.0
    for a in range(size):
        for b in range(size):
            upper[a, b], whitening[a, b] = work.information[max(a, b), min(a, b)], a == b
    if not factor_cholesky(upper, size) > MIN_PIVOT:
        return np.nan
    for a in range(size):
        half_log_determinant += math.log(upper[a, a])
        for j in range(0, a + 1, LANES):
            row = load(whitening, a, j)
            for b in range(j, a):
                row -= upper[b, a] * load(whitening, b, j)
            store(whitening, a, j, row / upper[a, a])
    return half_log_determinant


@compile_compact_kernel
def evaluate_likelihoods(
    tiles: Array, vectors: Array, size: int, firth_weight: float, thetas: Array,
    work: TileWorkspace, summaries: Array, gradients: Array,
) -> None:  # fmt: skip
    """For each of `thetas`, write the objective, loss and accuracy, and add the gradient.

    `tiles` is tiles × parameters × `TILE_ROWS`, with `size` parameters before its zero padding.
    The objective is the mean loss minus `firth_weight` times log det(information) / 2.
    """
    band, logits = work.band, work.logits
    for index in range(len(thetas)):
        theta, gradient, loss, accuracy = (
            thetas[index : index + 1],
            gradients[index : index + 1],
            0.0,
            0.0,
        )
        for a in range(len(work.information) * (firth_weight > 0)):
            for b in range(0, work.information.shape[1], LANES):
                store(work.information, a, b, fill(band, 0))
        for t in range(len(tiles)):
            tile, vector = tiles[t], vectors[t]
            for i in range(0, TILE_ROWS, LANES):
                store(work.target, 0, i, load(vector, TARGET, i))
                store(work.weight, 0, i, load(vector, WEIGHT, i))
                store(logits, 0, i, load(vector, OFFSET, i))
            _add_combinations(theta, tile, size, logits)
            tile_loss, tile_accuracy = differentiate_binary(SIGMOID, False, work, TILE_ROWS)
            loss, accuracy = loss + tile_loss, accuracy + tile_accuracy
            if firth_weight == 0:
                _add_products(logits, tile, size, work.products, gradient)
                continue
            for i in range(0, TILE_ROWS, LANES):
                residual, weight = load(logits, 0, i), load(vector, WEIGHT, i)
                error = where(weight > 0, residual / weight, 0)
                store(work.residuals, t, i, residual)
                store(work.curvatures, t, i, residual * where(error > 0, 1 - error, -1 - error))
            for a in range(0, size, ROW_STEP):
                for k in range(ROW_STEP):
                    for i in range(0, TILE_ROWS, LANES):
                        store(band, k, i, load(work.curvatures, t, i) * load(tile, a + k, i))
                _add_products(band, tile, a + ROW_STEP, work.products, work.information[a:])
        penalty = firth_weight * _invert_information(work, size) if firth_weight else 0.0
        summaries[index, 0], summaries[index, 1], summaries[index, 2] = (
            loss - penalty,
            loss,
            accuracy,
        )
        for t in range(len(tiles) * (firth_weight > 0)):
            tile, vector = tiles[t], vectors[t]
            for i in range(0, TILE_ROWS, LANES):
                store(logits, 0, i, fill(band, 0))
            for a in range(0, size, ROW_STEP):
                for k in range(ROW_STEP):
                    for i in range(0, TILE_ROWS, LANES):
                        store(band, k, i, fill(band, 0))
                _add_combinations(work.whitening[a : a + ROW_STEP], tile, a + ROW_STEP, band)
                for i in range(0, TILE_ROWS, LANES):
                    leverage = load(logits, 0, i)
                    for k in range(ROW_STEP):
                        leverage += load(band, k, i) * load(band, k, i)
                    store(logits, 0, i, leverage)
            for i in range(0, TILE_ROWS, LANES):
                residual, weight = load(work.residuals, t, i), load(vector, WEIGHT, i)
                centered = where(weight > 0, residual / weight, 0) + load(vector, TARGET, i) - 0.5
                leverage = load(logits, 0, i) * load(work.curvatures, t, i)
                store(logits, 0, i, residual + firth_weight * leverage * centered)
            _add_products(logits, tile, size, work.products, gradient)
