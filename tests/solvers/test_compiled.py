"""The compiled solver reaches the optimum of small fits and paths, or hands over."""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from optimum import assert_optimal, build_reference
from scipy import sparse

from torchlogreg import LogisticRegression, LogisticRegressionCV
from torchlogreg.runtime.threads import prefetch_in_threads, use_torch_threads


def make_data(row_count, width, class_count=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, width)) + rng.normal(size=(row_count, 1))
    logits = X[:, :5] @ rng.normal(size=(min(width, 5), class_count))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    y[: 2 * class_count] = np.arange(2 * class_count) // 2
    return X, y


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    shape=st.tuples(st.integers(20, 150), st.integers(1, 40), st.integers(2, 4)),
    l1_ratio=st.sampled_from([0, 0.5, 1]),
    C=st.sampled_from([0.05, 1, 30]),
    multi_class=st.sampled_from(["auto", "ovr"]),
    fit_intercept=st.booleans(),
    is_sparse=st.booleans(),
)
def test_a_small_fit_is_compiled_and_optimal(seed, shape, is_sparse, **parameters):
    X, y = make_data(*shape, seed)
    X = sparse.csr_array(X * (X > 0.5)) if is_sparse else X * np.geomspace(0.1, 10, shape[1]) + 1
    weight = np.random.default_rng(seed).integers(1, 4, len(y)) / 2
    model = LogisticRegression(**parameters).fit(X, y, weight)
    assert model.solver_.startswith("compiled")
    assert_optimal(model, X, y, weight, gap=1e-9)


@pytest.mark.parametrize("class_count, l1_ratio", [(2, 1), (3, 0.5)])
def test_a_wide_fit_is_optimal_on_all_columns(class_count, l1_ratio):
    X, y = make_data(120, 3000, class_count)
    model = LogisticRegression(C=0.3, l1_ratio=l1_ratio).fit(X, y)
    assert "working set" in model.solver_
    assert_optimal(model, X, y)


def test_many_classes_on_skewed_columns_converge():
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 1.5, (3000, 7))
    y = (np.log(X) @ rng.normal(size=(7, 60)) + rng.gumbel(size=(3000, 60))).argmax(1)
    model = LogisticRegression(C=10, max_iter=30).fit(X, y)
    assert model.status_ == "converged"
    assert build_reference(model, X, y).compute_optimality(model.coef_, model.intercept_) < 1e-4


def test_a_category_with_all_its_levels_is_optimal_under_l1():
    X, y = make_data(200, 3)
    X = np.hstack([X, X[:, :1], np.eye(4)[np.digitize(X[:, 1], [-1, 0, 1])]])
    model = LogisticRegression(l1_ratio=1, C=100).fit(X, y)
    assert model.solver_.startswith("compiled")
    assert_optimal(model, X, y, gap=1e-9)


@pytest.mark.filterwarnings("ignore")
def test_separation_and_collinearity_go_to_the_general_solver():
    X, y = make_data(100, 3)
    collinear = LogisticRegression(C=np.inf).fit(np.hstack([X, X[:, :1] - X[:, 1:2]]), y)
    assert (collinear.solver_, collinear.status_) == ("Newton", "converged")
    assert_allclose(collinear.objective_, LogisticRegression(C=np.inf).fit(X, y).objective_, 1e-12)
    indicator = (y == 1) & (np.arange(len(y)) < 20)
    separated = LogisticRegression(C=np.inf).fit(np.column_stack([X, indicator]), y)
    assert (separated.solver_, separated.status_) == ("Newton", "separated")


@pytest.mark.parametrize(
    "shape, l1_ratio",
    [((90, 12, 2), 1), ((90, 12, 3), 0), ((90, 2000, 2), 1), ((60, 1200, 3), 0.5)],
)
def test_every_point_of_a_path_is_optimal(shape, l1_ratio):
    X, y = make_data(*shape)
    train, Cs = np.arange(shape[0] - 15), np.geomspace(0.02, 5, 14)
    split = train, np.arange(len(train), len(y))
    search = LogisticRegressionCV(Cs=Cs, l1_ratios=[l1_ratio], cv=[split]).fit(X, y)
    for C, theta in zip(Cs, search.coefs_paths_[0, 0], strict=True):
        single = LogisticRegression(C=C, l1_ratio=l1_ratio, tol=1e-12).fit(X[train], y[train])
        reference = build_reference(single, X[train], y[train])
        assert reference.compute_optimality(theta[:, :-1], theta[:, -1]) < 1e-3
        assert_allclose(
            reference.compute_value(theta[:, :-1], theta[:, -1]), single.objective_, 3e-7
        )


def test_folds_in_threads_give_the_results_of_one_thread():
    X, y = make_data(600, 30)
    scores = []
    for thread_count in 1, 3:
        with use_torch_threads(thread_count):
            scores.append(LogisticRegressionCV(Cs=15, l1_ratios=[0, 1]).fit(X, y).scores_)
            assert torch.get_num_threads() == thread_count
    assert_array_equal(*scores)


def test_an_error_in_a_prefetching_thread_reaches_the_caller():
    streams = ((key, map(operator.floordiv, [1, 1, 1], [key] * 3)) for key in (1, 0, 1))
    prefetched = prefetch_in_threads(streams, 2)
    assert next(prefetched) == (1, [1, 1, 1])
    with pytest.raises(ZeroDivisionError):
        next(prefetched)
