"""scikit-learn's arguments and conventions that its own tests do not compare with its results."""

import inspect
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn import linear_model
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import make_scorer
from sklearn.model_selection import GroupKFold
from sklearn.multiclass import OneVsRestClassifier

from torchlogreg import LogisticRegression, LogisticRegressionCV, load
from torchlogreg.errors import InputError, InputWarning

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")

X, Y = make_classification(120, 5, n_redundant=0, weights=[0.75], shift=1.0, random_state=0)
MULTICLASS_Y = Y + (X[:, 0] > 1.5)


@pytest.mark.parametrize("estimator", [LogisticRegression, LogisticRegressionCV])
def test_the_defaults_of_scikit_learn_are_accepted(estimator):
    expected = getattr(linear_model, estimator.__name__)(tol=1e-9, solver="newton-cholesky")
    assert set(expected.get_params()) <= set(inspect.signature(estimator).parameters)
    actual = estimator(**expected.get_params()).fit(X, Y)
    assert_allclose(actual.coef_, expected.fit(X, Y).coef_, atol=1e-6)
    assert actual.n_iter_.shape == expected.n_iter_.shape


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    solver=st.sampled_from(["liblinear", "liblinear", "lbfgs", "saga", "newton-cd"]),
    penalty=st.sampled_from(["deprecated", "l1", "l2", "elasticnet", None]),
    alpha=st.sampled_from([0.1, 1.0, 8.0]),
    scaling=st.sampled_from([0.3, 1.0, 50.0]),
    convert=st.sampled_from([np.asarray, csr_array]),
)
def test_each_pairing_satisfies_its_optimality_conditions(solver, penalty, alpha, scaling, convert):
    model = LogisticRegression(
        penalty, alpha=alpha, l1_ratio=0.4, solver=solver, intercept_scaling=scaling, dual=True
    ).fit(convert(X), Y)
    ratio = {"l1": 1, "l2": 0}.get(penalty, 0.4)
    design = np.column_stack([X, np.full(len(X), scaling)])
    theta = np.append(model.coef_, model.intercept_ / scaling)
    strengths = alpha * (penalty is not None) * np.append(np.ones(5), solver == "liblinear")
    gradient = (expit(design @ theta) - Y) @ design + (1 - ratio) * strengths * theta
    l1 = ratio * strengths
    residual = np.where(theta, gradient + l1 * np.sign(theta), gradient - gradient.clip(-l1, l1))
    assert_allclose(residual, 0, atol=1e-4)


def test_liblinear_equals_scikit_learn_for_several_classes_and_in_folds():
    arguments = {"solver": "liblinear", "tol": 1e-9, "intercept_scaling": 0.5}
    expected = OneVsRestClassifier(linear_model.LogisticRegression(**arguments))
    actual = LogisticRegression(**arguments).fit(X, MULTICLASS_Y).predict_proba(X)
    assert_allclose(actual, expected.fit(X, MULTICLASS_Y).predict_proba(X), atol=1e-6)
    arguments |= {"Cs": [0.05, 2], "cv": 3, "scoring": "neg_log_loss", "refit": False}
    arguments |= {"l1_ratios": [0], "use_legacy_attributes": False}
    expected = linear_model.LogisticRegressionCV(**arguments).fit(X, Y)
    actual = LogisticRegressionCV(**arguments).fit(X, Y)
    for name in "scores_", "coefs_paths_", "intercept_":
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5)


def test_liblinear_with_an_encoded_frame_bounds_and_an_automatic_grid():
    frame = pd.DataFrame({"x": X[:, 0], "level": np.where(X[:, 1] > 1, "a", "b")})
    arguments = {"solver": "liblinear", "bounds": {"x": (None, -0.5)}, "penalty": "l1"}
    model = LogisticRegressionCV(Cs="auto", cv=2, **arguments).fit(frame, Y)
    expected = LogisticRegression(C=model.C_, **arguments).fit(frame, Y)
    assert model.coef_[0, 0] <= -0.5
    assert_allclose(model.predict_proba(frame), expected.predict_proba(frame), atol=1e-6)


@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-9])
def test_tol_gives_at_least_the_accuracy_of_scikit_learn(tol):
    X, y = make_classification(3000, 150, n_informative=40, random_state=0)

    def compute_error(model):
        return abs(model.fit(X, y).coef_ - optimum).max()

    optimum = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-14).fit(X, y).coef_
    expected = compute_error(linear_model.LogisticRegression(tol=tol, max_iter=1000))
    assert compute_error(LogisticRegression(tol=tol)) <= expected


def test_ties_go_to_the_first_alpha():
    model = LogisticRegressionCV(alphas=[1e5, 1e6, 1e4], scoring="accuracy").fit(X, Y)
    assert np.ptp(model.scores_.mean(0)) == 0
    assert (model.alpha_, model.C_) == (1e5, 1e-5)


@pytest.mark.parametrize("convert", [np.array, csr_array, torch.tensor, pd.DataFrame, pl.DataFrame])
def test_float32_input_gives_float32_output(convert):
    single, double = convert(X.astype(np.float32)), convert(X)
    model = LogisticRegression().fit(single, Y)
    assert model.coef_.dtype == model.intercept_.dtype == np.float32
    assert model.predict_proba(single).dtype == model.decision_function(single).dtype == np.float32
    expected = LogisticRegression().fit(double, Y).predict_proba(single)
    assert expected.dtype == model.predict_proba(double).dtype == np.float64
    assert_allclose(model.predict_proba(single), expected, atol=1e-6)


@pytest.mark.parametrize("y", [Y, MULTICLASS_Y])
def test_coefficients_set_by_hand_predict_save_and_warm_start(y, tmp_path):
    expected = linear_model.LogisticRegression().fit(X, y)
    model = LogisticRegression(warm_start=True, max_iter=0)
    model.coef_, model.intercept_ = expected.coef_, expected.intercept_
    model.classes_ = expected.classes_
    assert (model.predict(X) == expected.predict(X)).all()
    model.sparsify().save(tmp_path)
    assert_allclose(load(tmp_path).predict_proba(X), expected.predict_proba(X), atol=1e-12)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-12)


def test_metadata_reaches_the_splitter_and_the_scorer():
    def sum_costs(y, predicted, cost):
        return cost.sum()

    groups, cost = np.arange(120) % 3, np.arange(120.0)
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(sum_costs).set_score_request(cost=True)
        model = LogisticRegressionCV(Cs=[1], cv=GroupKFold(3), scoring=scorer)
        model.fit(X, Y, groups=groups, cost=cost)
        assert model.score(X, Y, cost=cost) == cost.sum()
    assert sorted(model.scores_.ravel()) == np.bincount(groups, cost).tolist()


def test_a_fold_with_one_training_class_warns():
    with pytest.warns(InputWarning, match="fewer than two classes"):
        LogisticRegressionCV(Cs=[1], cv=[(np.flatnonzero(Y), np.flatnonzero(1 - Y))]).fit(X, Y)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(alpha=0),
        LogisticRegression(formula="~ .^2"),
        LogisticRegressionCV(Cs=2, cv=2, threshold="f1"),
    ],
)
@pytest.mark.parametrize("data", [X, pd.DataFrame({"x": X[:, 0], "level": ["a", "b", "c"] * 40})])
def test_pickle_and_skops_keep_predictions_and_summary(model, data):
    skops = pytest.importorskip("skops.io")
    content = skops.dumps(model.fit(data, Y))
    trusted = skops.get_untrusted_types(data=content)
    assert all(name.startswith(("torchlogreg.", "builtins.range")) for name in trusted), trusted
    for restored in skops.loads(content, trusted), pickle.loads(pickle.dumps(model)):
        assert_allclose(restored.predict_proba(data), model.predict_proba(data))
        assert (restored.predict(data) == model.predict(data)).all()
        assert str(restored.summary()) == str(model.summary())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alpha": 2, "C": 2}, "either alpha or C"),
        ({"alpha": -1}, "^alpha must"),
        ({"penalty": "l3"}, "^penalty must"),
        ({"penalty": "elasticnet", "l1_ratio": None}, "^l1_ratio must"),
        ({"intercept_scaling": 0}, "^intercept_scaling must"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        LogisticRegression(**arguments).fit(X, Y)
