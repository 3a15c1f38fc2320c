"""The estimators, their saved models and `train` agree with each other and with references."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.linear_model import LogisticRegression as ReferenceRegression
from sklearn.model_selection import cross_validate

from torchlogreg import LogisticRegression, LogisticRegressionCV, load, train
from torchlogreg.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(3, 1, (150, 2))
OFFSET = RANDOM.normal(size=150)
Y = RANDOM.binomial(1, expit(X[:, 0] - 4 + OFFSET))
FRAME = pd.DataFrame(X, columns=["a", "b"])
LABELS = np.where(Y, "bad", "good")


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        LogisticRegression(class_weight="balanced"),
        LogisticRegressionCV(Cs=2, cv=2, refit=False),
    ],
)
def test_a_column_that_was_complete_is_imputed_by_its_training_mean(model, tmp_path):
    model.fit(FRAME, Y).save(tmp_path)
    rows = pd.DataFrame({"a": [np.nan, 1], "b": [2, None]})
    expected = expit(rows.fillna(FRAME.mean()) @ model.coef_[0] + model.intercept_[0])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert_allclose(model.predict_proba(rows)[:, 1], expected)
    for source in rows, rows.to_numpy(), tmp_path / "rows.csv":
        assert_allclose(load(tmp_path).predict_proba(source)[:, 1], expected)
    with pytest.raises(InputError, match="infinity"):
        load(tmp_path).predict(np.array([[np.nan, np.inf]]))


def test_missing_error_is_saved(tmp_path):
    LogisticRegression(missing="error").fit(FRAME, Y).save(tmp_path)
    with pytest.raises(InputError, match="NaN"):
        load(tmp_path).predict({"a": [None, 1], "b": [1, 2]})


@pytest.mark.parametrize("kind", ["array", "sparse", "frame", "categories"])
def test_a_fit_with_an_offset_is_saved(kind, tmp_path):
    with_offset = np.column_stack([X, OFFSET])
    features, rows = {
        "array": (X, with_offset),
        "sparse": (csr_array(X), csr_array(with_offset)),
        "frame": (FRAME, FRAME.assign(shift=OFFSET)[["shift", "b", "a"]]),
        "categories": (coded := FRAME.assign(c=["p", "q"] * 75), coded.assign(shift=OFFSET)),
    }[kind]
    model = LogisticRegression(C=np.inf).fit(features, Y, offset=OFFSET)
    model.save(tmp_path, offset_column="shift")
    design = np.column_stack([np.ones(150), X, *[[0, 1] * 75] * (kind == "categories")])
    expected = sm.GLM(Y, design, sm.families.Binomial(), offset=OFFSET).fit().fittedvalues
    assert_allclose(load(tmp_path).predict_proba(rows)[:, 1], expected, atol=1e-5)
    if kind != "sparse":
        with pytest.raises(InputError):
            load(tmp_path).predict(features)


def test_the_offset_column_cannot_be_a_feature(tmp_path):
    with pytest.raises(InputError, match="offset_column"):
        LogisticRegression().fit(FRAME, Y, offset=OFFSET).save(tmp_path, offset_column="a")


def test_a_summary_names_parameters_instead_of_command_line_keys():
    model = LogisticRegression(C=np.inf).fit(FRAME, Y, sample_weight=np.arange(500, 650))
    assert "set weight_type to" in str(model.summary())


def test_the_cv_estimator_has_a_summary():
    model = pickle.loads(pickle.dumps(LogisticRegressionCV(Cs=3, cv=2).fit(FRAME, Y)))
    expected = ReferenceRegression(alpha=model.alpha_, tol=1e-10).fit(X, Y)
    coefficients = model.summary().table["coefficient"].to_pylist()
    assert_allclose(coefficients, [*expected.intercept_, *expected.coef_[0]], atol=1e-3)
    assert "No p-values" in str(model.summary())


@pytest.mark.parametrize(
    "model",
    [LogisticRegression(positive="bad"), LogisticRegressionCV(Cs=[1], cv=2, positive="bad")],
)
def test_positive_does_not_change_scikit_learn_scores(model):
    scoring = ["roc_auc", "neg_log_loss", "accuracy"]
    actual, expected = (
        cross_validate(estimator, X, LABELS, scoring=scoring, cv=2)
        for estimator in (model, ReferenceRegression(tol=1e-10))
    )
    for name in scoring:
        assert_allclose(actual[f"test_{name}"], expected[f"test_{name}"], atol=1e-4)


def test_threshold_bounds_and_offset_are_for_the_positive_class(tmp_path):
    settings = {"threshold": "f1", "bounds": {"b": (0.5, None)}, "class_weight": "balanced"}
    expected = LogisticRegression(**settings).fit(FRAME, Y, offset=OFFSET)
    model = LogisticRegression(**settings, positive="bad", warm_start=True)
    cold_iterations = model.fit(FRAME, LABELS, offset=OFFSET).n_iter_[0]
    assert model.fit(FRAME, LABELS, offset=OFFSET).n_iter_[0] < cold_iterations
    assert_allclose([model.threshold_, -model.coef_[0, 1]], [expected.threshold_, 0.5])
    assert_allclose(model.intercept_correction_, -expected.intercept_correction_)
    probabilities = expected.predict_proba(FRAME, OFFSET)
    assert_allclose(model.predict_proba(FRAME, OFFSET), probabilities[:, ::-1], atol=1e-4)
    assert_array_equal(model.predict(FRAME, OFFSET) == "bad", expected.predict(FRAME, OFFSET))
    model.save(tmp_path)
    saved, rows = load(tmp_path), FRAME.assign(offset=OFFSET)
    assert saved.classes_.tolist() == ["good", "bad"]
    assert_array_equal(saved.predict(rows), model.predict(FRAME, OFFSET))


@pytest.mark.parametrize(
    ("weights", "weight_type"),
    [(None, "frequency"), ([1, 2, 3], "frequency"), ([0.5, 1.5, 2], "sampling")],
)
def test_trials_have_the_weight_type_of_the_command_line(weights, weight_type):
    random = np.random.default_rng(1)
    trials = random.integers(2, 9, 150)
    events = random.binomial(trials, expit(X[:, 0] - 3))
    weight = weights and np.tile(weights, 50)
    model = LogisticRegression(C=np.inf).fit(FRAME, events, weight, trials=trials)
    config = {"experiment": "inference", "data.trials": "n", "data.features": ["a", "b"]}
    config["data.weight"] = weights and "w"
    result = train(FRAME.assign(k=events, n=trials, w=weight if weights else 1), "k", config=config)
    actual, expected = model.summary(), result.summary()
    assert actual.statistics["weight_type"] == expected.statistics["weight_type"] == weight_type
    for name in "std_error", "p_value":
        assert_allclose(actual.table[name], expected.table[name], rtol=1e-3)
