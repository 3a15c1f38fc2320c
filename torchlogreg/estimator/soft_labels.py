"""Soft labels: each row becomes one example per class, weighted by that class's probability."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from torchlogreg.errors import InputError
from torchlogreg.estimator.inputs import to_host
from torchlogreg.runtime.memory import get_available_bytes

# Admits the rounding of a softmax in bfloat16.
_SUM_TOLERANCE = 0.01


def find_soft_labels(y: Any) -> np.ndarray | None:
    """Return `y` if its rows are class probabilities, not all 0 or 1, and otherwise None."""
    is_nested = isinstance(y, list) and y and np.ndim(y[0]) == 1
    if issparse(y) or not (is_nested or len(getattr(y, "shape", ())) == 2):
        return None
    values = np.asarray(to_host(y))
    if values.dtype.kind != "f" or values.shape[1] < 2 or np.isin(values, (0, 1)).all():
        return None
    sums = values.sum(1, np.float64, keepdims=True)
    return values / sums if values.min() >= 0 and abs(sums - 1).max() <= _SUM_TOLERANCE else None


def harden_labels(y: Any) -> Any:
    """Return the most probable class of each row of soft labels, and other labels unchanged."""
    probabilities = find_soft_labels(y)
    return y if probabilities is None else probabilities.argmax(1)


def require_memory_for_examples(X: Any, row_count: int, example_count: int) -> None:
    """Raise if the rows of `X`, repeated to `example_count`, would not fit in memory."""
    values = X.data if issparse(X) else X
    size = getattr(values, "nbytes", None) or 8 * np.prod(getattr(X, "shape", row_count))
    if (required := size * example_count / row_count) > get_available_bytes() / 2:
        raise InputError(
            f"Soft labels repeat each row of X for every class with a probability above 0, which "
            f"would take {required / 1e9:,.1f} GB. Keep only each row's largest probabilities."
        )
