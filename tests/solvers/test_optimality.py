"""Fits of ill-conditioned random problems, checked against an independent implementation."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optimum import assert_optimal, build_reference

from torchlogreg import LogisticRegression
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.training import problem

SHAPES = [(20, 3), (30, 60), (300, 12), (100, 500), (2500, 70), (45_000, 6)]


@st.composite
def draw_problem(draw, shapes=SHAPES):
    def draw_choice(*choices):
        return draw(st.sampled_from(choices))

    rng = np.random.default_rng(draw(st.integers(0, 2**31)))
    row_count, width = draw_choice(*shapes)
    class_count = draw_choice(2, 2, 3, 5)
    X = rng.normal(size=(row_count, width)) + draw_choice(0, 3) * rng.normal(size=(row_count, 1))
    X *= rng.random(X.shape) < draw_choice(1, 0.3, 0.05)
    if draw_choice(False, True):  # A column that a sample of the rows would miss.
        X[:, 0] = np.isin(np.arange(row_count), rng.integers(row_count, size=3))
    signal = X @ rng.normal(size=(width, class_count))
    signal *= draw_choice(0.3, 2, 8) / (signal.std() + 1e-9)
    y = (
        signal + draw_choice(0, 3) * rng.normal(size=class_count) + rng.gumbel(size=signal.shape)
    ).argmax(1)
    y[:class_count] = np.arange(class_count)
    if draw_choice(False, True) and row_count > width:
        X *= 10.0 ** rng.uniform(-6, 9, width)
    if draw_choice(False, True):
        X, y = X[np.argsort(y)], np.sort(y)
    weight = draw_choice(None, np.exp(rng.normal(size=row_count)))
    model = LogisticRegression(
        C=draw_choice(1.0, 1e-7, 1e-2, 100.0, 1e6 if row_count > width else 10.0),
        l1_ratio=draw_choice(0, 0.5, 1),
        multi_class=draw_choice("auto", "ovr"),
        fit_intercept=draw_choice(True, True, False),
    )
    return model, X.astype(draw_choice(np.float64, np.float32)), y, weight


@settings(max_examples=45, derandomize=True, deadline=None)
@given(draw_problem(), st.sampled_from([np.asarray, sp.csr_matrix]))
def test_a_converged_fit_is_optimal(case, to_storage):
    model, X, y, weight = case
    assert_optimal(model.fit(to_storage(X), y, weight), X, y, weight)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(draw_problem([(20, 3), (30, 60), (300, 12), (60, 450), (45_000, 2)]))
def test_fits_are_deterministic_and_agree_across_storages_and_backends(case):
    model, X, y, weight = case
    first = model.fit(X, y, weight).coef_
    assert np.array_equal(first, model.fit(X, y, weight).coef_)
    reference = build_reference(model, X, y, weight)
    expected = reference.compute_value(model.coef_, model.intercept_)

    def assert_same_objective(data):
        model.fit(data, y, weight)
        assert reference.compute_value(model.coef_, model.intercept_) == pytest.approx(
            expected, rel=1e-6
        )

    assert_same_objective(sp.csr_matrix(X))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(problem.BACKENDS, "cpu", TorchMatrix)
        assert_same_objective(X)
        assert_same_objective(sp.csr_matrix(X))


def make_data(row_count, width, class_count, density=1.0):
    rng = np.random.default_rng(0)
    if density < 1:
        X = sp.random_array((row_count, width), density=density, random_state=rng, format="csr")
    else:
        X = rng.normal(size=(row_count, width)).astype(np.float32) + rng.normal(size=(row_count, 1))
    signal = X @ rng.normal(size=(width, class_count))
    return X, (2 * signal / signal.std() + rng.gumbel(size=signal.shape)).argmax(1)


METHODS = [
    ((150_000, 40, 2), {}, "Newton with a sampled Hessian"),
    ((150_000, 40, 2), {"l1_ratio": 0.5, "C": 1e-3}, "proximal Newton with a sampled Hessian"),
    ((4000, 200, 12), {}, "L-BFGS with a shared Gram"),
    ((1500, 50, 10), {}, "L-BFGS with a per-class Gram"),
    ((3000, 5000, 2, 0.004), {"C": 10}, "L-BFGS with a diagonal"),
    ((3000, 5000, 4, 0.004), {"C": 10}, "L-BFGS with a diagonal"),
    ((3000, 5000, 4, 0.004), {"multi_class": "ovr"}, "L-BFGS with a diagonal"),
    ((3000, 5000, 2, 0.004), {"l1_ratio": 1}, "orthant-wise"),
    ((3000, 5000, 3, 0.004), {"l1_ratio": 1}, "orthant-wise"),
    ((200, 3000, 2), {"l1_ratio": 1, "C": 0.2}, "working set"),
    ((200, 3000, 3), {"l1_ratio": 1, "C": 0.2}, "working set"),
]


@pytest.mark.parametrize("shape, settings, method", METHODS)
def test_auto_picks_a_method_by_shape(shape, settings, method, general_solvers):
    X, y = make_data(*shape)
    model = LogisticRegression(**settings).fit(X, y)
    assert method in model.solver_
    assert_optimal(model, X, y)


@pytest.mark.cuda
@pytest.mark.parametrize("shape, settings, method", METHODS)
def test_every_method_on_cuda(shape, settings, method):
    X, y = make_data(*shape)
    inputs = X if sp.issparse(X) else torch.tensor(X, device="cuda")
    assert_optimal(LogisticRegression(device="cuda", **settings).fit(inputs, y), X, y)


@pytest.mark.parametrize("density", [1.0, 0.01])
def test_multilabel_is_one_fit_per_label(density):
    X, y = make_data(600, 400 if density < 1 else 20, 4, density)
    Y = np.column_stack([y == 0, y < 2, y % 2]).astype(int)
    model = LogisticRegression(l1_ratio=0.5).fit(X, Y)
    assert_optimal(model, X, Y)
    single_label = LogisticRegression(l1_ratio=0.5).fit(X, Y[:, 1])
    np.testing.assert_allclose(
        model.predict_proba(X)[:, 1], single_label.predict_proba(X)[:, 1], atol=1e-3
    )


def test_rare_events_in_sorted_rows():
    X, y = make_data(200_000, 20, 2)
    y = np.arange(len(y)) >= len(y) - 40
    X[y] += 1
    assert_optimal(LogisticRegression().fit(X, y), X, y)


def test_nearly_equal_float32_columns_fall_back_to_float64():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 60)).astype(np.float32)
    hidden = rng.normal(size=len(X))
    X[:, 1] = X[:, 0] + 1e-4 * hidden
    y = hidden + rng.logistic(size=len(X)) > 0
    for l1_ratio in 0, 1:
        model = LogisticRegression(C=1e8, l1_ratio=l1_ratio).fit(X, y)
        assert model.coef_[0, 1] == pytest.approx(1e4, rel=0.05)
        assert_optimal(model, X, y)


@pytest.mark.parametrize("strength_fraction", [0.9, 0.1, 0.005])
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_wide_lassos_with_many_weak_or_nearly_equal_columns(strength_fraction, has_duplicates):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1500)) + 0.5 * rng.normal(size=(600, 1))
    if has_duplicates:
        X[:, 1::2] = X[:, ::2] + 1e-3 * X[:, 1::2]
    y = X[:, :50] @ rng.normal(size=50) / 3 + rng.logistic(size=600) > 0
    max_strength = abs((y - y.mean()) @ X).max()
    model = LogisticRegression(C=1 / (strength_fraction * max_strength), l1_ratio=1, max_iter=20)
    assert_optimal(model.fit(X, y), X, y)


@pytest.mark.parametrize("seed", [0, 4, 5])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_rare_column_under_a_negligible_penalty(seed, l1_ratio):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(45_000, 6))
    X[:, 0] = np.isin(np.arange(len(X)), rng.integers(len(X), size=3))
    y = (0.15 * X @ rng.normal(size=(6, 5)) + rng.gumbel(size=(len(X), 5))).argmax(1)
    assert_optimal(LogisticRegression(C=1e6, l1_ratio=l1_ratio).fit(X, y), X, y)
