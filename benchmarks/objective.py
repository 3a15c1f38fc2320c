"""The reference objective in float64, independent of every solver under test."""

import numpy as np
from scipy.special import logsumexp

from benchmarks.workloads import Problem

GAP = 1e-6
BLOCK_ROWS = 20_000


def compute_objective(problem: Problem, weight: np.ndarray, bias: np.ndarray) -> float:
    """Return mean log-loss plus penalty. `weight` is outputs × columns (1 output if binary)."""
    weight, bias = weight.astype(np.float64), bias.astype(np.float64)
    loss = 0.0
    for start in range(0, len(problem.y), BLOCK_ROWS):
        X, y = problem.X[start : start + BLOCK_ROWS], problem.y[start : start + BLOCK_ROWS]
        logits = X.astype(np.float64, copy=False) @ weight.T + bias
        loss += compute_log_losses(logits, y).sum()
    value = (loss + compute_penalties(problem, weight).sum()) / len(problem.y)
    return float(value) if np.isfinite(value) else np.inf


def compute_log_losses(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each row's loss: sigmoid for one output, softmax for several."""
    if logits.shape[1] == 1:
        return np.logaddexp(0, logits[:, 0] * (1 - 2 * y))
    return logsumexp(logits, 1) - logits[np.arange(len(y)), y]


def compute_penalties(problem: Problem, weight: np.ndarray) -> np.ndarray:
    """Return each coefficient's penalty, on the scale of the summed loss."""
    ratio = problem.l1_ratio
    return (ratio * np.abs(weight) + (1 - ratio) / 2 * np.square(weight)) / problem.C


def compute_gap(value: float, best: float) -> float:
    return max(0.0, (value - best) / best)
