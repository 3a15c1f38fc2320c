"""The hinge loss under an L2 penalty, against LIBSVM, whose intercept has no penalty either."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.svm import SVC

from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.model.losses import Hinge
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Newton, Sgd
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit


def make_count_data(seed, row_count, width, class_count=2):
    """Return three dense columns with mean 5, then sparse counts, as an array and a dataset."""
    rng = np.random.default_rng(seed)
    X = rng.poisson(8 / width, (row_count, width)).astype(float)
    X[:, :3] = rng.normal(5, 1, (row_count, 3))
    logits = (X - X.mean(0)) @ rng.normal(size=(width, class_count))
    y = (logits + rng.gumbel(size=logits.shape) + np.arange(class_count)).argmax(1)
    return X, ArrayDataset(
        Design(X[:, :3].copy(), Csr.from_scipy(sparse.csr_array(X[:, 3:]))), y, class_count
    )


@given(
    st.integers(0, 1000),
    st.sampled_from([(20, 0.01), (30, 0.3), (2000, 0.1), (2000, 10)]),
    st.booleans(),
)
@settings(derandomize=True, deadline=None, max_examples=12)
def test_dual_ascent_reaches_the_libsvm_objective(seed, shape, weighted):
    (width, C), rng = shape, np.random.default_rng(seed)
    X, data = make_count_data(seed, 200, width)
    weight = rng.integers(4, size=200).astype(float) if weighted else np.ones(200)
    result = fit(
        FitConfig(loss=Hinge(), regularization=Regularization(C)), replace(data, weight=weight)
    )
    y, has_weight = data.target, weight > 0
    reference = SVC(C=C, kernel="linear", tol=1e-9).fit(
        X[has_weight], y[has_weight], weight[has_weight]
    )

    def compute_objective(w, b):
        losses = np.maximum(1 - (2 * y - 1) * (X @ w[0] + b), 0)
        return (weight @ losses + (w**2).sum() / (2 * C)) / weight.sum()

    actual = compute_objective(result.head.weight.detach().numpy(), result.head.bias.item())
    assert "dual" in result.solver and result.status == "converged"
    assert actual == pytest.approx(result.objective, rel=1e-9)
    assert actual <= compute_objective(reference.coef_, reference.intercept_) * (1 + 1e-6)


@pytest.mark.parametrize(
    ("class_count", "intercept", "offset"), [(3, True, False), (2, False, True)]
)
def test_dual_ascent_agrees_with_the_smoothed_loss(class_count, intercept, offset):
    data = make_count_data(0, 200, 20, class_count)[1]
    data = replace(data, offset=np.sin(np.arange(200)) if offset else None)
    config = FitConfig(loss=Hinge(), regularization=Regularization(0.05), fit_intercept=intercept)
    dual, smoothed = (
        fit(config, data),
        fit(replace(config, optimizer=Newton()), data),
    )
    assert "dual" in dual.solver and "smoothed" in smoothed.solver
    assert dual.objective == pytest.approx(smoothed.objective, rel=2e-6)


def test_sgd_with_a_tiny_lr_does_not_converge():
    data, penalty = make_count_data(0, 60, 20)[1], Regularization(0.05)
    config = FitConfig(loss=Hinge(), regularization=penalty, optimizer=Sgd(lr=1e-9), epochs=3)
    assert fit(config, data).status == "max_iterations"


def test_a_column_in_large_units_does_not_stall_a_wide_fit():
    X, data = make_count_data(0, 60, 2000)
    dense = data.inputs.dense * [1, 1, 2e4]
    result = fit(FitConfig(loss=Hinge()), replace(data, inputs=replace(data.inputs, dense=dense)))
    assert result.status == "converged"
