"""Small tables whose fits are known in closed form or to many digits."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from cases import M, Q, S, T, U, Z
from numpy.testing import assert_allclose

from torchlogreg import LogisticRegression
from torchlogreg.errors import InputError
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.losses import CrossEntropy, Hinge
from torchlogreg.solvers.optimizers import Adam, Auto, Batching
from torchlogreg.training import problem
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

NO_PENALTY = np.inf
LN9, LN3 = np.log(9), np.log(3)


def get_coefficients(model):
    return [*model.coef_.ravel(), *model.intercept_]


@pytest.mark.parametrize("solver", ["auto", "newton", "lbfgs"])
@pytest.mark.parametrize("to_storage", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize(
    "table, settings, expected",
    [
        (T, {"C": NO_PENALTY}, [LN9, -LN3]),
        (T, {}, [1.753610, -0.876805]),
        (T, {"multi_class": "multinomial"}, [1.753610, -0.876805]),
        (Q, {}, [1.329818, 0.545030]),
        (S, {}, [2.355011, -1.177505]),
        (U, {"C": NO_PENALTY}, [1.558145, -2.944439]),
        (U, {"C": NO_PENALTY, "class_weight": "balanced"}, [1.558145, -0.998529]),
        (Z, {"C": NO_PENALTY}, [LN9, np.log(1.5), -LN3]),
        (Z, {"C": 1 / (0.05 * 132), "l1_ratio": 1}, [1.187538, 0, -0.489548]),
        (T, {"C": 1 / (0.05 * 80), "l1_ratio": 1}, [1.238078, -0.619039]),
        (T, {"C": 1 / (0.125 * 80), "l1_ratio": 1}, [0, 0]),
        (M, {}, [-1.021975, 0.104908, 0.917067, 0.394405, -0.235855, -0.158549]),
        (M, {"C": NO_PENALTY}, [-1.229626, 0.156668, 1.072959, 0.462098, -0.231049, -0.231049]),
        ((np.hstack([T[0], T[0]]), T[1]), {}, [0.972812, 0.972812, -0.972812]),
    ],
)
def test_coefficients(table, settings, expected, to_storage, solver):
    model = LogisticRegression(solver=solver, **settings).fit(to_storage(table[0]), table[1])
    assert_allclose(get_coefficients(model), expected, atol=1e-6)
    assert (model.coef_.ravel() == 0).tolist() == [w == 0 for w in expected[: model.coef_.size]]


@pytest.mark.parametrize("to_storage", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize(
    "shift, scale, slope, intercept",
    [
        (1e4, 1, LN9, -21973.344386),
        (1.7e9, 1, LN9, -3735281782.570185),
        (0, 1e-6, 2197224.577, -LN3),
    ],
)
def test_offset_or_tiny_column(shift, scale, slope, intercept, to_storage):
    X = to_storage(T[0] * scale + shift)
    model = LogisticRegression(C=NO_PENALTY).fit(X, T[1])
    assert_allclose(get_coefficients(model), [slope, intercept], rtol=1e-9)
    assert_allclose(model.predict_proba(X)[[0, -1], 1], [0.25, 0.75], atol=1e-6)


def test_softmax_probabilities_and_labels():
    model = LogisticRegression(C=NO_PENALTY).fit(*M)
    assert_allclose(model.predict_proba([[0], [1]]), [[0.5, 0.25, 0.25], [0.125, 0.25, 0.625]])
    assert model.predict([[0], [1]]).tolist() == [10, 50]
    assert_allclose(model.objective_, 0.969988, atol=1e-6)


def test_labels_of_minus_and_plus_one():
    model = LogisticRegression().fit(T[0], 2 * T[1] - 1)
    assert model.predict([[0], [1]]).tolist() == [-1, 1]


def test_weights_are_repeated_rows():
    X, y, counts = [[0], [0], [1], [1]], [1, 0, 1, 0], np.array([10, 30, 30, 10])
    assert_allclose(LogisticRegression().fit(X, y, counts).coef_, 1.753610, atol=1e-6)
    assert_allclose(LogisticRegression().fit(X, y, counts / 80).coef_, 0.117649, atol=1e-6)


def test_a_row_with_zero_weight_has_no_effect():
    X, y = np.vstack([[1e6], T[0]]), np.append(0, T[1])
    model = LogisticRegression().fit(X, y, np.append(0, np.ones(80)))
    assert_allclose(
        get_coefficients(model), get_coefficients(LogisticRegression().fit(*T)), rtol=1e-14
    )


@pytest.mark.parametrize("weight", [np.zeros(80), np.append(-1, np.ones(79)), np.full(80, np.nan)])
def test_invalid_weights_are_rejected(weight):
    with pytest.raises(InputError, match="weights"):
        LogisticRegression().fit(*T, weight)


def test_collinear_columns_share_their_weight():
    model = LogisticRegression(C=NO_PENALTY).fit(np.hstack([T[0], T[0]]), T[1])
    assert_allclose(model.coef_.sum(), LN9)
    assert abs(model.coef_).max() < 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_inputs(dtype):
    model = LogisticRegression(C=NO_PENALTY).fit(
        torch.tensor(T[0], dtype=dtype), torch.tensor(T[1])
    )
    assert_allclose(model.coef_, LN9)


@pytest.mark.parametrize("rows", [80, 400_000])
@pytest.mark.parametrize("to_storage", [np.asarray, sp.csr_matrix])
def test_the_slope_is_exact_despite_a_sentinel_value(rows, to_storage):
    """While the outlier dominates the curvature, steps are tiny and resemble convergence."""
    X, y = np.tile(T[0], (rows // 80, 1)), np.tile(T[1], rows // 80)
    model = LogisticRegression(C=1e9).fit(to_storage(np.vstack([X, [1e12]])), np.append(y, 1))
    assert_allclose(get_coefficients(model), [LN9, -LN3], rtol=1e-3)


@pytest.mark.parametrize("loss", [CrossEntropy(), Hinge()], ids=["cross-entropy", "hinge"])
@pytest.mark.parametrize("optimizer", [Adam(lr=0.02, tol=0), Auto(tol=0)], ids=["adam", "svrg"])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_single_row_kernel_matches_the_torch_backend(monkeypatch, loss, optimizer, intercept):
    rng = np.random.default_rng(0)
    X, y = rng.normal(1, 2, (30, 3)), rng.integers(2, size=30)
    rows = ArrayDataset(Design(X), y, 2, rng.random(30), rng.normal(size=30))
    config = FitConfig(
        loss=loss, optimizer=optimizer, batching=Batching(1), epochs=2, fit_intercept=intercept
    )
    compiled = fit(config, rows).head
    monkeypatch.setitem(problem.BACKENDS, "cpu", TorchMatrix)
    for actual, expected in zip(
        compiled.parameters(), fit(config, rows).head.parameters(), strict=True
    ):
        np.testing.assert_allclose(actual.detach(), expected.detach(), rtol=1e-9, atol=1e-12)
