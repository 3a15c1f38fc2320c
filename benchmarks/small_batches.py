"""The digits_softmax recipe, 179 steps an epoch, against the same loop in plain NumPy."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.preprocessing import minmax_scale

from benchmarks import process
from benchmarks.markdown import format_seconds, format_table

EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE = 2001, 10, 0.02


def time_numpy_loop(epochs: int) -> tuple[float, int]:
    """Return the seconds and the count of correct rows. Unlike the trainer, keep no history."""
    X, y = load_digits(return_X_y=True)
    X, one_hot = minmax_scale(X), np.eye(10)[y]
    starts = range(0, len(y) - BATCH_SIZE + 1, BATCH_SIZE)
    batches = [
        (X[offset : offset + BATCH_SIZE], one_hot[offset : offset + BATCH_SIZE])
        for offset in starts
    ]
    weight, bias = np.zeros((64, 10)), np.zeros(10)
    start = time.perf_counter()
    for _ in range(epochs):
        for rows, targets in batches:
            logits = rows @ weight + bias
            odds = np.exp(logits - logits.max(1, keepdims=True))
            step = (odds / odds.sum(1, keepdims=True) - targets) * (LEARNING_RATE / BATCH_SIZE)
            weight -= rows.T @ step
            bias -= step.sum(0)
    return time.perf_counter() - start, int(((X @ weight + bias).argmax(1) == y).sum())


def run_benchmark(repeat_count: int, size: float) -> str:
    epochs = max(1, round(EPOCH_COUNT * size))

    def time_torchlogreg() -> tuple[float, int]:
        _, metrics = process.measure_training(
            "experiment=digits_softmax", f"trainer.epochs={epochs}"
        )
        scores = metrics["train"]
        return metrics["fit"]["seconds"], round(scores["accuracy"] * scores["rows"])

    results = {
        "torchlogreg": min(process.repeat_after_warm_up(time_torchlogreg, repeat_count)),
        "plain NumPy": min(time_numpy_loop(epochs) for _ in range(repeat_count)),
    }
    rows = [
        (
            name,
            format_seconds(elapsed),
            f"{correct_count:,}",
            f"{results['plain NumPy'][0] / elapsed:.1f}x",
        )
        for name, (elapsed, correct_count) in results.items()
    ]
    return format_table((f"{epochs:,} epochs", "Training", "Right of 1,797", "Speed-up"), rows)
