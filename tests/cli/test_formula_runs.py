"""Formulas from the command line, `train` and the estimators, against R and statsmodels."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from cases import SHARED_DATA, needs_shared_data

import torchlogreg
from torchlogreg import LogisticRegression, LogisticRegressionCV
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.formula import fitting
from torchlogreg.predictor import predict_file

STUDIES = SHARED_DATA / "studies"
TERMS = "bs(x, df=4) + g * z"


@pytest.fixture
def rows():
    random = np.random.default_rng(0)
    x, z, hours = random.uniform(1, 9, (3, 300))
    frame = pd.DataFrame({"x": x, "z": z, "hours": hours, "g": random.choice([*"abc"], 300)})
    logits = np.sin(x) + (frame.g == "b") * (z - 5) / 2 + random.logistic(size=300)
    return frame.assign(y=(logits > 0).astype(int), grade=np.digitize(logits, [-1, 1]))


def train_formula(data, formula, **config):
    config = {key.replace("__", "."): value for key, value in config.items()}
    return torchlogreg.train(data, config={"data.formula": formula, **config})


def fit_statsmodels(formula, rows, **arguments):
    return smf.glm(formula, rows, family=sm.families.Binomial(), **arguments).fit(tol=1e-12)


@needs_shared_data
@pytest.mark.parametrize(("name", "reference"), [("formula", {}), ("transforms", {"size": "<=20"})])
def test_coefficients_and_errors_equal_those_of_r(name, reference):
    study = json.loads((STUDIES / "reference.json").read_text())[name]
    config = {"experiment": "inference", "data.reference": reference}
    table = train_formula(STUDIES / study["file"], study["formula"], **config).coefficients
    terms = [t.replace("[", "").replace("]", "") for t in table["term"].to_pylist()]
    terms = [t.replace("(i", "(I").replace("grade", "factor(grade)") for t in terms]
    for column in "coefficient", "std_error":
        actual = dict(zip(terms, table[column].to_pylist(), strict=True))
        assert actual == pytest.approx(study[column], rel=1e-5)


@pytest.mark.parametrize("stream", [False, True])
def test_a_saved_model_predicts_and_explains_as_statsmodels_does(rows, tmp_path, stream):
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    formula = f"y ~ {TERMS} + offset(log(hours))"
    train_formula(path, formula, experiment="inference", data__stream=stream).predictor.save(
        tmp_path
    )
    predict_file(tmp_path / "model.safetensors", path, tmp_path / "out.csv", explain=9)
    scored = pd.read_csv(tmp_path / "out.csv")
    expected = fit_statsmodels(f"y ~ {TERMS}", rows, offset=np.log(rows.hours))
    np.testing.assert_allclose(scored.p_1, expected.fittedvalues, 1e-6)
    total = scored.base_log_odds + scored.filter(like="contribution").sum(axis=1)
    np.testing.assert_allclose(total, np.log(scored.p_1 / scored.p_0), atol=1e-8)
    assert {*scored.filter(like="reason").iloc[0]} == {"x", "z", "g", "g*z", "offset(log(hours))"}


@pytest.mark.parametrize(
    "config", [{"model": "ordinal", "regularization": "none"}, {"regularization": "l1"}]
)
def test_other_models_fit_as_on_precomputed_columns(rows, config):
    rows = rows.assign(square=rows.x**2, cell=rows.g + (rows.z > 5).map(str), high=(rows.z > 5) * 1)
    terms, features = "x + I(x^2) + g", ["x", "square", "g"]
    if "model" not in config:
        terms, features = f"{terms} + g:factor(high)", [*features, "cell"]
    actual = train_formula(rows, f"grade ~ {terms}", **config).predictor
    expected = torchlogreg.train(rows, "grade", config={"data.features": features, **config})
    np.testing.assert_allclose(
        actual.predict_proba(rows), expected.predictor.predict_proba(rows), 1e-4
    )


def test_a_penalised_interaction_does_not_depend_on_the_units(rows):
    frames = rows, rows.assign(z=rows.z * 1000)
    first, second = (train_formula(f, "y ~ g * z").predictor.predict_proba(f) for f in frames)
    np.testing.assert_allclose(first, second, 1e-5)


@pytest.mark.filterwarnings("ignore:The weakest strength")
def test_knots_come_from_the_training_rows_of_each_fold(rows, monkeypatch):
    row_counts, fit_basis = [], fitting.fit_basis

    def record_rows(call, values):
        row_counts.append(len(values))
        return fit_basis(call, values)

    monkeypatch.setattr(fitting, "fit_basis", record_rows)
    config = {"regularization.strength": "auto", "cv.folds": 3, "cv.strengths": [0.1, 1]}
    train_formula(rows, "y ~ ns(x, 3) * g", **config)
    assert set(row_counts) == {240, 160}


def test_complete_cases_keep_the_knots_of_all_rows_as_r_does(rows):
    rows.loc[rows.x < 3, "z"] = np.nan
    with pytest.warns(InputWarning, match="Complete cases"):
        model = train_formula(rows, "y ~ ns(x, 2) + z", experiment="inference").predictor
    assert model.encoder.formula.list_expressions()[0].breaks[1] == pytest.approx(rows.x.median())


def test_a_row_of_trials_counts_once_towards_the_knots(rows):
    rows = rows.assign(n=2, events=rows.grade)
    expected = fit_statsmodels(f"events + I(n - events) ~ {TERMS}", rows).fittedvalues
    formula = f"cbind(events, n - events) ~ {TERMS}"
    estimator = LogisticRegression(C=np.inf, formula=formula).fit(rows)
    for model in estimator, train_formula(rows, formula, experiment="inference").predictor:
        np.testing.assert_allclose(model.predict_proba(rows)[:, 1], expected, 1e-5)


def test_commas_do_not_split_a_formula_in_a_sweep(rows, shell):
    rows.to_csv("rows.csv", index=False)
    formula = "data.formula=y ~ ns(x, knots = c(3, 6)) + g - 1"
    quiet = "report.plots=false", "report.html=false"
    run = shell.train("-m", "data.path=rows.csv", formula, "regularization.C=1,2", *quiet)
    assert len(run.read_rows("leaderboard.csv")) == 2
    coefficients = run.get_job(1).read_coefficients()
    assert coefficients["(intercept)"] == 0 != coefficients["ns(x, knots = c(3, 6))[3]"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"data.target": "grade"}, "gives the target 'y', but data.target is 'grade'"),
        ({"data.features": "z"}, "Remove data.features"),
        ({"features.degree": 2}, "not features.degree"),
        ({"data.drop": "x"}, "'x' in a term, but that column is in data.drop"),
    ],
)
def test_conflicting_keys_are_rejected(rows, setting, message):
    with pytest.raises(InputError, match=message):
        train_formula(rows, "y ~ x", **setting)


@pytest.mark.parametrize("passes_y", [False, True])
def test_the_estimator_takes_its_target_intercept_and_offset_from_a_formula(
    rows, tmp_path, passes_y
):
    rows = rows.drop(columns="grade")
    model = LogisticRegression(C=np.inf, formula="y ~ . - hours + g:z + offset(log(hours)) - 1")
    model.fit(rows, rows.y if passes_y else None).save(tmp_path)
    expected = fit_statsmodels("y ~ x + g * z", rows, offset=np.log(rows.hours)).fittedvalues
    assert model.intercept_ == 0
    for fitted in model, torchlogreg.load(tmp_path):
        np.testing.assert_allclose(fitted.predict_proba(rows)[:, 1], expected, 1e-5)


def test_the_cross_validated_estimator_takes_a_formula_on_an_array(rows):
    X = rows[["x", "z"]].to_numpy()
    model = LogisticRegressionCV(Cs=[0.5], cv=2, formula="~ x0 * log(x1)").fit(X, rows.y)
    columns = np.c_[rows.x, np.log(rows.z), rows.x * np.log(rows.z)]
    expected = LogisticRegression(C=0.5).fit(columns, rows.y).predict_proba(columns)
    np.testing.assert_allclose(model.predict_proba(X), expected, 1e-5)
