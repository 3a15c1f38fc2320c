"""A whole epoch of mini-batch steps in one call, since Python's overhead exceeds a step's cost."""

import math
from typing import NamedTuple

from torchlogreg.matrix.cpu.buffers import Array, MatrixBuffers, TargetBuffers, Workspace
from torchlogreg.matrix.cpu.compiler import compile_inline, compile_kernel
from torchlogreg.matrix.cpu.losses import HINGE
from torchlogreg.matrix.cpu.passes import compute_loss_sums
from torchlogreg.matrix.cpu.simd import prefetch
from torchlogreg.matrix.cpu.tiles import get_row_index, load_tile, prefetch_sparse_row

# Shuffled rows would each be a cache miss, so the first rows of the next batch are prefetched.
_PREFETCH_ROWS = 64
_CACHED_ROWS = 10_000


class UpdateSettings(NamedTuple):
    """The settings of SGD with momentum or, if `beta2 >= 0`, of Adam."""

    rate: float
    momentum: float
    beta2: float = -1.0
    eps: float = 0.0


class EpochState(NamedTuple):
    """Flattened arrays with an entry per parameter. Unused arrays are empty."""

    l2: Array
    # Added to every batch's gradient: the L1 term's gradient plus the anchor's full gradient.
    drift: Array
    lower: Array
    upper: Array
    first_moment: Array
    second_moment: Array


@compile_inline
def _apply_update(
    theta: Array, gradient: Array, state: EpochState, update: UpdateSettings, step: int
) -> None:
    rate, momentum, beta2, eps = update
    first, second = state.first_moment, state.second_moment
    if beta2 >= 0:
        rate /= 1 - momentum ** float(step)
        bias_correction = 1 / (1 - beta2 ** float(step))
        for j in range(len(theta)):
            first[j] = momentum * first[j] + (1 - momentum) * gradient[j]
            second[j] = beta2 * second[j] + (1 - beta2) * gradient[j] * gradient[j]
            theta[j] -= rate * first[j] / (math.sqrt(second[j] * bias_correction) + eps)
    else:
        for j in range(len(theta)):
            first[j] = momentum * first[j] + gradient[j]
            theta[j] -= rate * first[j]
    for j in range(len(state.lower)):
        theta[j] = min(max(theta[j], state.lower[j]), state.upper[j])


@compile_inline
def _differentiate_row(
    X: MatrixBuffers, targets: TargetBuffers, row: int, loss_code: int, theta: Array, tile: Array
) -> float:
    """Return the weighted loss derivative by the single logit of the dense row in `tile`."""
    logit = theta[-1] * X.intercept + (targets.offset[row] if len(targets.offset) else 0.0)
    for j in range(len(theta) - 1):
        logit += theta[j] * tile[0, j]
    sign = 2 * targets.target[row, 0] - 1
    error = 1.0 * (sign * logit < 1) if loss_code == HINGE else 1 / (1 + math.exp(sign * logit))
    return -sign * error * (targets.weight[row] if len(targets.weight) else 1.0)


@compile_kernel
def run_single_row_epoch(
    X: MatrixBuffers, targets: TargetBuffers, order: Array, loss_code: int, theta: Array,
    anchor: Array, gradients: Array, work: Workspace, size: int, mean_weight: float,
    state: EpochState, update: UpdateSettings, steps: int,
) -> None:  # fmt: skip
    """Do `run_epoch` for one output and one dense row per step, where SIMD lanes would be idle."""
    weights, anchor_weights = theta.reshape(-1), anchor.reshape(-1)
    gradient, tile = gradients[0, 0], work.tile
    for position in range(len(order)):
        prefetch(targets.target, order[min(position + 8, len(order) - 1)])
        load_tile(X, position, 1, tile)
        row = order[position]
        factor = _differentiate_row(X, targets, row, loss_code, weights, tile)
        if len(anchor_weights):
            factor -= _differentiate_row(X, targets, row, loss_code, anchor_weights, tile)
        tile[0, len(weights) - 1], factor = X.intercept, factor / mean_weight
        for j in range(len(weights)):
            gradient[j] = factor * tile[0, j] + state.l2[j] * weights[j] + state.drift[j]
        _apply_update(weights, gradient, state, update, steps + position + 1)
    tile[0, len(weights) - 1] = 1


@compile_kernel
def run_epoch(
    X: MatrixBuffers, targets: TargetBuffers, order: Array, loss_code: int, theta: Array,
    anchor: Array, gradients: Array, work: Workspace, size: int, mean_weight: float,
    state: EpochState, update: UpdateSettings, steps: int,
) -> None:  # fmt: skip
    """Update `theta` over `order` in batches of `size`, after `steps` earlier steps.

    If `anchor` is not empty, each batch's gradient there is subtracted to reduce variance (SVRG).
    """
    weights = theta.reshape(-1)
    gradient, anchor_gradient = gradients[0].reshape(-1), gradients[1].reshape(-1)
    prefetch_count = min(size, _PREFETCH_ROWS) if len(order) > _CACHED_ROWS else 0
    for start in range(0, len(order), size):
        stop = min(start + size, len(order))
        for position in range(stop, min(stop + prefetch_count, len(order))):
            far_row = get_row_index(X.rows, min(position + size, len(order) - 1))
            prefetch(targets.target, order[position] * targets.target.shape[1])
            near_row = get_row_index(X.rows, position)
            prefetch_sparse_row(X.indptr, X.indices, X.values, far_row, near_row)
        compute_loss_sums(X, targets, order, loss_code, theta, gradients[0], work, start, stop)
        if len(anchor):
            compute_loss_sums(X, targets, order, loss_code, anchor, gradients[1], work, start, stop)
        scale = 1 / ((stop - start) * mean_weight)
        for j in range(len(weights)):
            difference = gradient[j] - anchor_gradient[j]
            gradient[j] = difference * scale + state.l2[j] * weights[j] + state.drift[j]
        steps += 1
        _apply_update(weights, gradient, state, update, steps)
