"""Tests between two models of the same rows: nested, non-nested, or held out."""

import math
from typing import NamedTuple

import numpy as np

from torchlogreg.inference.results import Estimates, Inference, compute_test_p_value
from torchlogreg.inference.tests import compute_wald_statistic
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.model.array_head import ArrayHead

_CHUNK_CELLS = 1 << 21
# A column with a smaller share of its variance unexplained is in the span of the others.
_SPAN_TOLERANCE = 1e-9


class NestedTest(NamedTuple):
    # "likelihood ratio" or "wald".
    method: str
    df: int
    chi2: float
    p_value: float


def find_nesting_map(small: Dataset, large: Dataset, has_intercept: bool) -> np.ndarray | None:
    """Return T such that `small`'s design is `large`'s @ T, or None if there is none.

    With `has_intercept`, constants are ignored. The last column of T gives the difference of the
    offsets. Nesting is found from the values, so `age` is nested in `ns(age, 3)`.
    """
    width = large.width + small.width + 1
    gram, sums, origin = np.zeros((width, width)), np.zeros(width), None
    for rows in np.array_split(np.arange(len(large)), -(-len(large) * width // _CHUNK_CELLS)):
        first, second = large.gather_rows(rows), small.gather_rows(rows)
        offsets = [np.zeros(len(rows)) if p.offset is None else p.offset for p in (first, second)]
        X = np.column_stack([_densify(first), _densify(second), offsets[1] - offsets[0]])
        # A shift by the first row prevents cancellation, and leaves a constant column exactly 0.
        origin = X[0] * has_intercept if origin is None else origin
        X -= origin
        gram, sums = gram + X.T @ X, sums + X.sum(0)
    gram -= np.outer(sums, sums) / len(large) * has_intercept
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    gram, count = gram / scale / scale[:, None], large.width
    mapping = np.linalg.pinv(gram[:count, :count], 1e-13, hermitian=True) @ gram[:count, count:]
    residuals = gram.diagonal()[count:] - (gram[:count, count:] * mapping).sum(0)
    if residuals.max() > _SPAN_TOLERANCE:
        return None
    return mapping * scale[count:] / scale[:count, None]


def _densify(rows: ArrayDataset) -> np.ndarray:
    sparse = rows.inputs.sparse
    return np.hstack([rows.inputs.dense, *([sparse.to_scipy().toarray()] if sparse else [])])


def run_nested_test(small: Inference, large: Inference, mapping: np.ndarray) -> NestedTest:
    """Test `small` against `large`, given their `find_nesting_map`."""
    statistics = large.statistics
    df = statistics["parameters"] - small.statistics["parameters"]
    covariances = {statistics["covariance"], small.statistics["covariance"]}
    methods = {statistics["method"], small.statistics["method"]}
    if covariances == {"model"} and methods == {"maximum likelihood"}:
        method, chi2 = "likelihood ratio", small.statistics["deviance"] - statistics["deviance"]
    else:
        method, chi2 = "wald", _compute_nested_wald(large, mapping, df)
    chi2 = float(np.maximum(chi2, 0)) if df > 0 else math.nan
    p_value = compute_test_p_value(np.array(chi2), df, statistics["design_df"])
    return NestedTest(method, df, chi2, float(p_value))


def _compute_nested_wald(large: Inference, mapping: np.ndarray, df: int) -> float:
    """Test that the slopes of `large`, minus the last column of `mapping`, are in its span."""
    assert large.covariance is not None
    shape, width = large.estimate.shape, len(mapping)
    variances = large.covariance.diagonal().reshape(shape)[:, -width:]
    # Dividing by the errors makes the rank independent of the columns' units.
    columns = np.flatnonzero(variances.any(0))
    scale = np.sqrt(variances.max(0)[columns])
    if not (len(columns) and np.isfinite(scale).all()):
        return math.nan
    span = mapping[columns, :-1] / scale[:, None]
    norms = np.linalg.norm(span, axis=0)
    left, values, _ = np.linalg.svd(span / np.where(norms, norms, 1))
    constraints: np.ndarray = np.zeros((len(columns) - np.count_nonzero(values > 1e-6), shape[1]))
    constraints[:, shape[1] - width + columns] = (
        left[:, len(columns) - len(constraints) :].T / scale
    )
    shift = constraints[:, -width:] @ mapping[:, -1]
    if shape[0] > 1:  # A softmax's classes are compared with the first.
        constraints, shift = np.kron(np.eye(shape[0])[1:] - np.eye(1, shape[0]), constraints), 0
    if len(constraints) != df:
        return math.nan
    covariance = constraints @ large.covariance @ constraints.T
    return compute_wald_statistic(constraints @ large.estimate.ravel() - shift, covariance)


def compute_row_losses(head: ArrayHead, data: Dataset) -> np.ndarray:
    """Return each row's negative log-likelihood, without its weight."""
    bias = np.zeros(len(head.weight)) if head.bias is None else head.bias

    def compute_losses(part: ArrayDataset) -> np.ndarray:
        logits = head.family.compute_logits(part.inputs, head.weight, bias)
        logits += 0 if part.offset is None else part.offset.reshape(len(logits), -1)
        return -head.family.compute_log_probabilities(logits)[np.arange(len(part)), part.target]

    return data.partitions.gather_vector(compute_losses)


def estimate_mean(
    values: np.ndarray, weight: np.ndarray, units: np.ndarray | None, level: float
) -> Estimates:
    """Return the weighted mean of `values`, with its Wald test, as arrays of one element.

    `units` has each row's independent sampling unit; None means that `weight` counts units.
    """
    total = weight.sum()
    residuals = values - (mean := weight @ values / total)
    count, squares = total, weight @ residuals**2
    if units is not None:
        scores = np.bincount(np.unique(units, return_inverse=True)[1], weight * residuals)
        count, squares = len(scores), scores @ scores
    error = math.sqrt(squares * count / (count - 1)) / total if count > 1 else math.nan
    return Estimates.from_errors(np.array([mean]), np.array([error]), None, level)
