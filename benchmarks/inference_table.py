"""The fit and its full table on 1,000,000 rows of 50 columns, against statsmodels."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks import process
from benchmarks.markdown import format_seconds, format_table

ROWS, COLUMNS = 1_000_000, 50


def run_torchlogreg(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    from torchlogreg import LogisticRegression

    summary = LogisticRegression(C=np.inf).fit(X, y).summary()
    str(summary)
    return summary.table["std_error"].to_numpy()


def run_statsmodels(with_ones: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the standard errors. Unlike ours, this has no rank check or marginal effects."""
    from statsmodels.discrete.discrete_model import Logit

    result = Logit(y, with_ones, check_rank=False).fit(disp=0)
    str(result.summary())
    return result.bse


def run_benchmark(repeat_count: int, size: float) -> str:
    rows, generator = max(2000, round(ROWS * size)), np.random.default_rng(0)
    X = generator.normal(size=(rows, COLUMNS))
    X[:, 1:] += 0.5 * X[:, :-1]
    y = (X @ generator.normal(0, 0.2, COLUMNS) + generator.logistic(size=rows) > 1).astype(np.int64)

    def time_analysis(analysis: Callable, columns: np.ndarray) -> tuple[float, np.ndarray]:
        def time_once() -> tuple[float, np.ndarray]:
            start = time.perf_counter()
            errors = analysis(columns, y)
            return time.perf_counter() - start, errors

        return min(
            process.repeat_after_warm_up(time_once, repeat_count), key=lambda result: result[0]
        )

    results = {
        "torchlogreg": time_analysis(run_torchlogreg, X),
        "statsmodels": time_analysis(run_statsmodels, np.column_stack([np.ones(rows), X])),
    }
    peer_seconds, expected_errors = results["statsmodels"]
    lines = [
        (
            name,
            format_seconds(elapsed),
            f"{np.abs(errors / expected_errors - 1).max():.0e}",
            f"{peer_seconds / elapsed:.1f}x",
        )
        for name, (elapsed, errors) in results.items()
    ]
    headings = f"{rows:,} × {COLUMNS}", "Fit and table", "Errors differ by", "Speed-up"
    return format_table(headings, lines)
