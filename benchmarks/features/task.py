"""A fit to benchmark, and its reference objective, independent of every solver under test."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from benchmarks.objective import BLOCK_ROWS, compute_log_losses, compute_penalties
from benchmarks.workloads import Problem

FOCAL_GAMMA = 2


def compute_sigmoid_losses(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each row's one-vs-rest loss, or its multilabel loss if `y` is a matrix."""
    events = y if y.ndim == 2 else y[:, None] == np.arange(logits.shape[1])
    return np.logaddexp(0, np.where(events, -logits, logits)).sum(1)


def compute_hinge_losses(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.maximum(0, 1 - (2 * y - 1) * logits[:, 0])


def compute_focal_losses(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    loss = compute_log_losses(logits, y)
    return (-np.expm1(-loss)) ** FOCAL_GAMMA * loss


@dataclass(frozen=True)
class Task(Problem):
    loss: Callable[[np.ndarray, np.ndarray], np.ndarray] = compute_log_losses
    sample_weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    factors: np.ndarray | None = None
    groups: np.ndarray | None = None


def compute_task_objective(task: Task, weight: np.ndarray, bias: np.ndarray) -> float:
    weight, losses = weight.astype(np.float64), []
    for start in range(0, len(task.y), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        logits = task.X[rows] @ weight.T + bias
        if task.offset is not None:
            logits += task.offset[rows, None]
        losses.append(task.loss(logits, task.y[rows]))
    counts = np.ones(len(task.y)) if task.sample_weight is None else task.sample_weight
    penalty = compute_penalties(task, weight) * (1 if task.factors is None else task.factors)
    value = (counts @ np.concatenate(losses) + penalty.sum()) / counts.sum()
    return float(value) if np.isfinite(value) else np.inf


def compute_firth_objective(task: Task, weight: np.ndarray, bias: np.ndarray) -> float:
    """Return Firth's objective, with standardised columns so that the value stays positive."""
    p = expit(task.X @ weight[0] + bias)
    X = np.column_stack([(task.X - task.X.mean(0)) / task.X.std(0), np.ones(len(p))])
    information = (X.T * (p * (1 - p))) @ X / len(p)
    return compute_task_objective(task, weight, bias) - np.linalg.slogdet(information)[1] / (
        2 * len(p)
    )
