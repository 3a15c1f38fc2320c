import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from cases import M, S, T, U, Z
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from torchlogreg import LogisticRegression, SoftmaxHead

IRIS = load_iris(return_X_y=True)
DIGITS = load_digits(return_X_y=True)


def build_reference_model(C=1.0, **settings):
    settings["alpha"] = 1 / C
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **settings)


def test_check_estimator(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Otherwise one check skips itself.
    results = check_estimator(LogisticRegression())
    assert {result["status"] for result in results} == {"passed"}


@pytest.mark.parametrize("data", [IRIS, load_breast_cancer(return_X_y=True)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"C": 0.01},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {1: 3}},
    ],
)
def test_matches_scikit_learn(data, settings):
    X, y = data
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    actual, expected = (
        LogisticRegression(**settings).fit(X, y, weight),
        build_reference_model(**settings).fit(X, y, weight),
    )
    assert_allclose(actual.coef_, expected.coef_, atol=1e-6)
    for method in "decision_function", "predict_proba", "predict":
        assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-5)


def test_one_vs_rest_matches_scikit_learn():
    X, y = IRIS
    expected = OneVsRestClassifier(build_reference_model()).fit(X, y).predict_proba(X)
    assert_allclose(
        LogisticRegression(multi_class="ovr").fit(X, y).predict_proba(X), expected, atol=1e-7
    )


def make_duplicate_entries(X):
    csr = sp.csr_matrix(X)
    return sp.csr_matrix(
        (np.repeat(csr.data / 2, 2), np.repeat(csr.indices, 2), csr.indptr * 2), X.shape
    )


def make_unsorted_entries(X):
    csr = sp.csr_matrix(X[:, ::-1])
    return sp.csr_matrix((csr.data, X.shape[1] - 1 - csr.indices, csr.indptr), X.shape)


CONVERTERS = {
    "list": np.ndarray.tolist,
    "column order": np.asfortranarray,
    "reversed strides": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "uint8": lambda X: X.astype(np.uint8),
    "float16": lambda X: X.astype(np.float16),
    "big-endian": lambda X: X.astype(">f8"),
    "object": lambda X: X.astype(object),
    "csc": sp.csc_array,
    "coo": sp.coo_matrix,
    "repeated cells": make_duplicate_entries,
    "unsorted cells": make_unsorted_entries,
    "tensor": lambda X: torch.tensor(X, requires_grad=True),
    "sparse tensor": lambda X: torch.tensor(X).to_sparse(),
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
}


@pytest.mark.parametrize("input_type", CONVERTERS)
def test_every_input_type_gives_the_same_fit_and_is_not_modified(input_type):
    X, y = np.round(IRIS[0] * 2 - 2).clip(0), IRIS[1]
    converted = CONVERTERS[input_type](X)

    def serialize_input():
        arrays = (converted.data, converted.indices) if hasattr(converted, "indptr") else converted
        return str(converted) if torch.is_tensor(converted) else pickle.dumps(arrays)

    before = serialize_input()
    model, expected = LogisticRegression().fit(converted, y), LogisticRegression().fit(X, y)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    assert_allclose(model.predict_proba(converted), expected.predict_proba(X), atol=1e-9)
    assert serialize_input() == before


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("rows", [50, 300_000])
def test_nan_and_infinity_are_rejected_in_fit_and_predict(invalid_value, convert, rows):
    X, y = np.random.default_rng(0).normal(size=(rows, 4)), np.arange(rows) % 2
    model = LogisticRegression(l1_ratio=1, C=1e-6).fit(convert(X), y)
    X[rows // 3, 2] = invalid_value
    with pytest.raises(ValueError, match="NaN or infinity"):
        model.predict(convert(X))
    with pytest.raises(ValueError, match="NaN, infinity.*column 2"):
        model.fit(convert(X), y)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_of_numbers_keep_their_columns_and_match_by_name(frame):
    model = LogisticRegression(C=np.inf).fit(
        frame({"x": Z[0][:, 0], "k": [1.0] * 132, "z": Z[0][:, 1]}), Z[1]
    )
    assert model.feature_names_in_.tolist() == model.terms_ == ["x", "k", "z"]
    assert_allclose(model.coef_, [[np.log(9), 0, np.log(1.5)]])
    assert_allclose(
        model.predict_proba(frame({"z": [0], "k": [1], "x": [1], "id": ["a"]}))[0, 1], 0.75
    )
    at_mean = model.decision_function([[1, 1, Z[0][:, 1].mean()]])
    assert_allclose(model.decision_function(frame({"z": [np.nan], "k": [1], "x": [1]})), at_mean)
    with pytest.raises(ValueError, match="missing.*'z'"):
        model.predict(frame({"x": [1], "k": [1]}))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_with_strings_are_typed_as_files_are(frame):
    model = LogisticRegression().fit(frame({"x": np.where(T[0][:, 0], "b", "a")}), T[1])
    assert model.terms_ == ["x[a]", "x[b]"]
    with pytest.warns(UserWarning, match="'c'"):
        p = pickle.loads(pickle.dumps(model)).predict_proba(frame({"x": ["a", "B ", "c"]}))
    assert_allclose(p[:, 1], [0.274320, 0.725680, 0.5], atol=1e-6)


def test_the_module_works_inside_a_float32_network():
    X, y = IRIS
    model = LogisticRegression().fit(X, y)
    network = torch.nn.Sequential(torch.nn.Identity(), model.module_)
    logits = network(torch.tensor(X, dtype=torch.float32))
    assert isinstance(network[1], SoftmaxHead)
    assert_allclose(logits.detach(), model.decision_function(X), atol=1e-4)
    logits.sum().backward()
    torch.optim.SGD(network.parameters(), 1.0).step()
    assert_allclose(model.coef_, LogisticRegression().fit(X, y).coef_)


def test_an_unconverged_fit_warns_and_a_warm_start_converges():
    cold_fit = LogisticRegression().fit(*DIGITS)
    model = LogisticRegression(max_iter=20, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.fit(*DIGITS)
    model.set_params(max_iter=1000).fit(*DIGITS)
    assert model.n_iter_ < cold_fit.n_iter_
    assert model.objective_ == pytest.approx(cold_fit.objective_, rel=1e-6)


def test_grid_search_in_two_processes():
    def run_grid_search(model, job_count):
        grid = {"logisticregression__alpha": [0.01, 1]}
        pipeline = make_pipeline(StandardScaler(), model)
        return GridSearchCV(pipeline, grid, scoring="neg_log_loss", n_jobs=job_count).fit(*IRIS)

    actual, expected = (
        run_grid_search(LogisticRegression(), 2),
        run_grid_search(build_reference_model(), 1),
    )
    assert_allclose(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_concurrent_fits_are_identical_and_restore_the_thread_count():
    def fit_coefficients(C):
        return LogisticRegression(C=C).fit(*DIGITS).coef_

    threads, strengths = torch.get_num_threads(), [0.01, 0.1, 1, 10]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(fit_coefficients, strengths))
    assert all(
        np.array_equal(a, fit_coefficients(C)) for a, C in zip(threaded, strengths, strict=True)
    )
    with ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == threads


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"C": -1}, "C must"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"solver": "simplex"}, "solver must"),
        ({"max_iter": -1}, "max_iter"),
        ({"tol": -1}, "tol"),
        ({"device": "tpu"}, "device"),
        ({"class_weight": {"cat": 2}}, "cat"),
    ],
)
def test_errors_name_the_invalid_parameter(settings, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**settings).fit(*T)


def test_a_pandas_category_of_integers_is_a_category():
    model = LogisticRegression().fit(
        pd.DataFrame({"x": pd.Categorical(T[0][:, 0].astype(int) + 3)}), T[1]
    )
    assert model.terms_ == ["x[3]", "x[4]"]


def test_the_summary_of_a_softmax_is_against_the_first_class():
    model = LogisticRegression(C=np.inf).fit(*M)
    table = pickle.loads(pickle.dumps(model)).summary().table.to_pandas().dropna()
    slopes = table[table["term"] == "x0"]
    assert_allclose(slopes["coefficient"], [np.log(4), np.log(10)])
    assert_allclose(slopes["std_error"], [0.670820, 0.624500], atol=1e-6)
    assert_allclose(model.coef_.sum(), 0, atol=1e-12)


def test_a_penalised_summary_explains_the_missing_p_values():
    assert "C=np.inf" in str(LogisticRegression().fit(*T).summary())


def test_separation_warns_and_firth_gives_a_finite_fit():
    with pytest.warns(ConvergenceWarning, match="separated.*firth=True"):
        LogisticRegression(C=np.inf).fit(*S)
    assert_allclose(LogisticRegression(firth=True).fit(*S).coef_, 2 * np.log(21))


@pytest.mark.parametrize(
    "threshold, predicted", [(0.1, [0, 1]), (0.5, [0, 0]), ("cost:50", [1, 1])]
)
def test_predict_uses_the_threshold(threshold, predicted):
    model = LogisticRegression(C=100, threshold=threshold).fit(*U)
    assert model.predict([[0], [1]]).tolist() == predicted
