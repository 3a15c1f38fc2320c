"""The built-in losses for a tile of logits, so that a pass reads each row once.

Each replaces `work.logits` by weighted derivatives, and returns the weighted sums of the loss
and of the correct predictions.
"""

from enum import IntEnum
from typing import Any

from torchlogreg.matrix.cpu.buffers import Array, TargetBuffers, Workspace
from torchlogreg.matrix.cpu.compiler import compile_inline
from torchlogreg.matrix.cpu.simd import count_lanes, exp, fill, load, log1p, store, sum_lanes, where

SIGMOID, SOFTMAX, HINGE = range(3)


class CompiledLoss(IntEnum):
    sigmoid = SIGMOID
    softmax = SOFTMAX
    hinge = HINGE


@compile_inline
def load_targets(
    targets: TargetBuffers, order: Array, start: int, count: int, work: Workspace
) -> None:
    """Copy the tile's targets and weights to `work`, and add its offsets to the logits."""
    target, weight, logits = work.target, work.weight, work.logits
    for i in range(count):
        row = order[start + i] if len(order) else start + i
        weight[0, i] = targets.weight[row] if len(targets.weight) else 1.0
        for k in range(targets.target.shape[1]):
            target[k, i] = targets.target[row, k]
        if len(targets.offset):
            for k in range(len(logits)):
                logits[k, i] += targets.offset[row]
    for i in range(count, min(count + count_lanes(weight), weight.shape[1])):
        weight[0, i] = 0


@compile_inline
def _find_argmax(logits: Array, i: int) -> tuple[Any, Any]:
    """Return the largest logit of each row, and the first output that has it."""
    maximum, argmax = load(logits, 0, i), fill(logits, 0)
    for k in range(1, len(logits)):
        z = load(logits, k, i)
        argmax = where(z > maximum, k, argmax)
        maximum = where(z > maximum, z, maximum)
    return maximum, argmax


@compile_inline
def differentiate_softmax(work: Workspace, count: int) -> tuple[float, float]:
    logits = work.logits
    loss = correct = fill(logits, 0)
    for i in range(0, count, count_lanes(logits)):
        label, weight = load(work.target, 0, i), load(work.weight, 0, i)
        maximum, argmax = _find_argmax(logits, i)
        # The largest class's term of 1 is excluded from the sum, where it would swamp a small loss.
        other_odds = label_logit = fill(logits, 0)
        for k in range(len(logits)):
            z = load(logits, k, i) - maximum
            odds = exp(z)
            store(logits, k, i, odds)
            other_odds += where(argmax == k, 0, odds)
            label_logit = where(label == k, z, label_logit)
        loss += weight * (log1p(other_odds) - label_logit)
        correct += weight * (argmax == label)
        scale = weight / (1 + other_odds)
        for k in range(len(logits)):
            gradient = load(logits, k, i) * scale
            label_gradient = where(argmax == k, 0 - other_odds * scale, gradient - weight)
            store(logits, k, i, where(label == k, label_gradient, gradient))
    return sum_lanes(loss), sum_lanes(correct)


@compile_inline
def differentiate_binary(
    loss_code: int, has_labels: bool, work: Workspace, count: int
) -> tuple[float, float]:
    """Treat each output as a binary problem. With `has_labels`, targets are class indexes."""
    logits = work.logits
    loss = correct = fill(logits, 0)
    for i in range(0, count, count_lanes(logits)):
        label, weight = load(work.target, 0, i), load(work.weight, 0, i)
        is_correct = (_find_argmax(logits, i)[1] == label) if has_labels else fill(logits, 1)
        for k in range(len(logits)):
            z = load(logits, k, i)
            y = (label == k) if has_labels else load(work.target, k, i)
            # Work with |z| and the predicted class, so that no small number is subtracted from 1.
            sign = where(z > 0, 1, -1)
            error = where(z > 0, 1 - y, y)
            magnitude = z * sign
            if loss_code == HINGE:
                violation = 1 - magnitude * (1 - 2 * error)
                loss += weight * where(violation > 0, violation, 0)
                gradient = where(violation > 0, 2 * error - 1, 0)
            else:
                odds = exp(0 - magnitude)
                loss += weight * (magnitude * error + log1p(odds))
                gradient = error - odds / (1 + odds)
            store(logits, k, i, weight * sign * gradient)
            if not has_labels:
                is_correct *= 1 - error
        correct += weight * is_correct
    return sum_lanes(loss), sum_lanes(correct)


@compile_inline
def differentiate_loss(
    loss_code: int, targets: TargetBuffers, work: Workspace, count: int
) -> tuple[float, float]:
    if loss_code == SOFTMAX:
        return differentiate_softmax(work, count)
    return differentiate_binary(loss_code, targets.target.shape[1] < len(work.logits), work, count)
