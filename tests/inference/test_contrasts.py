"""Contrasts, effects through derived terms and prediction intervals, against the delta method."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import SHARED_DATA, needs_shared_data
from pytest import approx
from scipy import stats
from scipy.special import expit, logit, softmax
from statsmodels.tools.numdiff import approx_fprime
from study_rows import build_design, fit_glm, index_rows, simulate_study, train_study

import torchlogreg
from torchlogreg import LogisticRegression
from torchlogreg.errors import InputError

ROWS = simulate_study()
TERMS = ["age", "I(age^2)", "log(dose)", "smoke", "site", "smoke:site"]
RIGHT_SIDE = "age + I(age^2) + log(dose) + smoke * site"
KEYS = "quantity", "level", "modifier"


def apply_delta_method(function, estimate, covariance):
    """Return the values of `function` and their standard errors."""
    scale = np.sqrt(covariance.diagonal())
    steps = np.zeros(len(estimate))
    jacobian = approx_fprime(
        steps, lambda x: np.ravel(function(estimate + x * scale)), 1e-5, centered=True
    )
    jacobian = np.atleast_2d(jacobian) / scale
    return np.ravel(function(estimate)), np.sqrt((jacobian @ covariance * jacobian).sum(1))


def build_reference_model(model, summary):
    """Return the probabilities as a function of rows and coefficients, then those of `summary`."""
    covariance = summary.covariance.to_pandas().set_index("term").to_numpy()
    estimate = summary.table["coefficient"].to_numpy()[-len(covariance) :]

    def predict(rows, b):
        X = build_design(rows, TERMS)
        if model == "ordinal":
            return np.diff(expit(b[:2] - (X[:, 1:] @ b[2:])[:, None]), prepend=0, append=1)
        logits = X @ b.reshape(-1, X.shape[1]).T
        return softmax(np.pad(logits, ((0, 0), (1, 0))), 1)

    return predict, estimate, covariance


@pytest.mark.parametrize("model", ["sigmoid", "softmax", "ordinal"])
def test_risks_effects_and_intervals(model, tmp_path):
    formula, first = ("y", 1) if model == "sigmoid" else ("grade", 0)
    result = train_study(
        ROWS,
        f"{formula} ~ {RIGHT_SIDE}",
        model=model,
        report__exposure="smoke",
        report__confidence_level=0.9,
    )
    summary, z = result.summary(), stats.norm.isf(0.05)
    predict, *parameters = build_reference_model(model, summary)

    def average(b, **values):
        return predict(ROWS.assign(**values), b).mean(0)[first:]

    table = summary.contrasts.to_pandas()
    for quantity, level, function in (
        ("risk", "0", lambda b: average(b, smoke=0)),
        ("risk_difference", "1", lambda b: average(b, smoke=1) - average(b, smoke=0)),
        ("risk_ratio", "1", lambda b: np.log(average(b, smoke=1) / average(b, smoke=0))),
    ):
        rows = table[(table.quantity == quantity) & (table.level == level)]
        value, error = apply_delta_method(function, *parameters)
        transform = np.exp if quantity == "risk_ratio" else np.asarray
        assert list(rows.estimate) == approx(transform(value))
        assert list(rows.std_error) == approx(error, rel=1e-5)
        assert list(rows.ci_high) == approx(transform(value + z * error), rel=1e-5)

    effects = summary.marginal_effects.to_pandas()
    assert list(effects.term.unique()) == ["age", "dose", "smoke", "site[b]", "site[c]"]
    for term, function in (
        ("age", lambda b: (average(b, age=ROWS.age + 0.01) - average(b, age=ROWS.age - 0.01)) * 50),
        ("site[c]", lambda b: average(b, site="c") - average(b, site="a")),
    ):
        value, error = apply_delta_method(function, *parameters)
        assert list(effects.effect[effects.term == term]) == approx(value, rel=1e-4)
        assert list(effects.std_error[effects.term == term]) == approx(error, rel=1e-4)

    result.predictor.save(tmp_path)
    low, high = torchlogreg.load(tmp_path).predict_intervals(ROWS[:4])
    value, error = apply_delta_method(lambda b: logit(predict(ROWS[:4], b)), *parameters)
    assert low.ravel() == approx(expit(value - z * error), rel=1e-5)
    assert high.ravel() == approx(expit(value + z * error), rel=1e-5)


def test_odds_ratios_within_levels_and_quartiles():
    summary = train_study(ROWS, f"y ~ {RIGHT_SIDE}", report__exposure="smoke").summary()
    rows, fit = index_rows(summary.contrasts, *KEYS), fit_glm(ROWS, TERMS)
    assert [key[2] for key in rows if key[0] == "odds_ratio"] == [*"abc"]
    test = fit.t_test(np.eye(9)[4] + np.eye(9)[8])
    assert rows["odds_ratio", "1", "c"]["estimate"] == approx(np.exp(test.effect[0]))
    assert rows["odds_ratio", "1", "c"]["std_error"] == approx(test.sd.item())
    assert "odds ratio, 1 at site=c" in str(summary)

    table = train_study(ROWS, "y ~ age * smoke", report__exposure="smoke").contrasts.to_pandas()
    ratios, b = (
        table[table.quantity == "odds_ratio"],
        fit_glm(ROWS, ["age", "smoke", "age:smoke"]).params,
    )
    quartiles = ROWS.age.quantile([0.25, 0.5, 0.75]).to_numpy()
    assert list(ratios.modifier.astype(float)) == approx(quartiles)
    assert list(ratios.estimate) == approx(np.exp(b[2] + b[3] * quartiles))


def test_two_by_two_table_has_closed_form_contrasts():
    frame = pd.DataFrame({"arm": ["drug", "drug", "placebo", "placebo"]})
    model = LogisticRegression(C=np.inf, exposure="arm", reference={"arm": "placebo"})
    summary = model.fit(frame, [1, 0, 1, 0], sample_weight=[10, 30, 20, 20]).summary()
    rows = index_rows(summary.contrasts, "quantity", "level")
    expected = {
        ("risk", "placebo"): (0.5, 0.25 / 40),
        ("risk", "drug"): (0.25, 0.1875 / 40),
        ("risk_difference", "drug"): (-0.25, 0.4375 / 40),
        ("risk_ratio", "drug"): (0.5, 1 / 10 + 1 / 20 - 2 / 40),
        ("odds_ratio", "drug"): (1 / 3, 1 / 10 + 1 / 30 + 2 / 20),
    }
    assert list(rows) == list(expected)
    for key, row in rows.items():
        assert (row["estimate"], row["std_error"] ** 2) == approx(expected[key])


def test_weights_and_streaming_give_the_contrasts_of_repeated_rows(tmp_path):
    rows = ROWS.assign(count=ROWS.index % 3 + 1)
    rows.to_csv(tmp_path / "study.csv", index=False)
    formula, repeated = "y ~ age * dose + site", rows.loc[rows.index.repeat(rows["count"])]
    expected = train_study(
        repeated.reset_index(drop=True), formula, report__exposure="dose"
    ).summary()
    options = {"data__weight": "count", "data__stream": True, "report__exposure": "dose"}
    actual = train_study(tmp_path / "study.csv", formula, **options).summary()
    for name in "contrasts", "marginal_effects", "term_tests":
        tables = (getattr(summary, name).to_pandas() for summary in (actual, expected))
        pd.testing.assert_frame_equal(*tables, rtol=1e-5)


def test_step_function_has_no_slope():
    summary = train_study(ROWS.assign(age=ROWS.age.round()), "y ~ I(age > 50) + dose").summary()
    assert np.isnan(summary.marginal_effects["effect"].to_numpy()).tolist() == [True, False]
    assert "No marginal effects for 'age'" in str(summary)


def test_confidence_level_reaches_wald_and_profile_intervals():
    X, fit = ROWS[["dose"]], fit_glm(ROWS, ["dose"])
    table = LogisticRegression(C=np.inf, confidence_level=0.99).fit(X, ROWS.y).summary()
    assert table.table["ci_low"].to_pylist() == approx(fit.conf_int(0.01)[:, 0])
    assert "99% low" in str(table)
    model = LogisticRegression(C=np.inf, confidence_level=0.8, intervals="profile").fit(X, ROWS.y)
    limit = model.summary().table["ci_high"][1].as_py()
    fixed = sm.GLM(ROWS.y, np.ones(len(X)), sm.families.Binomial(), offset=limit * ROWS.dose).fit()
    assert 2 * (fit.llf - fixed.llf) == approx(stats.chi2.ppf(0.8, 1), rel=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_separated_level_has_no_prediction_interval():
    rows = ROWS.assign(y=ROWS.y.mask(ROWS.site == "c", 0))
    low, _ = train_study(rows, "y ~ dose + site").predictor.predict_intervals(rows)
    assert (np.isnan(low[:, 1]) == (rows.site == "c")).all()


def test_empty_interaction_cell_has_no_contrast_or_interval():
    rows = ROWS.assign(smoke=ROWS.smoke.mask(ROWS.site == "c", 0))
    result = train_study(rows, "y ~ smoke * site", report__exposure="smoke")
    table = result.contrasts.to_pandas().dropna(subset="estimate")
    assert list(table.quantity + table.level + table.modifier) == [
        "risk0",
        "odds_ratio1a",
        "odds_ratio1b",
    ]
    low, _ = result.predictor.predict_intervals(ROWS)
    assert (np.isnan(low[:, 1]) == ((ROWS.site == "c") & (ROWS.smoke == 1))).all()


def test_risks_include_the_estimators_offset():
    model = LogisticRegression(C=np.inf, exposure="smoke")
    contrasts = model.fit(ROWS[["smoke"]], ROWS.y, offset=ROWS.dose).summary().contrasts
    assert contrasts["estimate"][0].as_py() == approx(expit(model.intercept_[0] + ROWS.dose).mean())


def test_saved_estimator_has_intervals_in_its_class_order(tmp_path):
    names = np.array(["low", "mid", "high"])
    y, X = pd.Series(pd.Categorical(names[ROWS.grade], names, ordered=True)), ROWS[["age", "dose"]]
    limits = []
    for target in y, y.astype(str):
        LogisticRegression(C=np.inf).fit(X, target).save(tmp_path)
        limits.append(torchlogreg.load(tmp_path).predict_intervals(X[:5])[0])
    assert limits[0] == approx(limits[1], rel=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"report__exposure": "grade"}, "report.exposure names 'grade'"),
        ({"report__exposure": "dose", "regularization": "l2"}, "report.exposure needs standard"),
        ({"report__confidence_level": 95}, "report.confidence_level must be between 0 and 1"),
        ({"report__term_tests": "score"}, "report.term_tests must be likelihood_ratio or wald"),
    ],
)
def test_invalid_settings_are_named(config, message):
    with pytest.raises(InputError, match=message):
        train_study(ROWS, "y ~ dose", **config)


@needs_shared_data
@pytest.mark.parametrize("name", ["formula", "transforms"])
def test_published_studies_match_r(name):
    study = json.loads((SHARED_DATA / "studies" / "reference.json").read_text())[name]
    path = SHARED_DATA / "studies" / study["file"]
    result = train_study(path, study["formula"], report__exposure=study["exposure"])
    summary = result.summary()
    for test, expected in zip(summary.term_tests.to_pylist(), study["term_tests"], strict=False):
        assert {key: test[key] for key in expected} == approx(expected)
    *rows, ratio = summary.contrasts.to_pylist()[:4]
    rows.append(ratio | {"estimate": np.log(ratio["estimate"])})
    effect = index_rows(summary.marginal_effects, "term")[study["number"]]
    rows.append(effect | {"estimate": effect["effect"]})
    keys = "risk_difference", "log_risk_ratio", "marginal_effect"
    for row, expected in zip(rows, [*study["risks"], *map(study.get, keys)], strict=True):
        assert {key: row[key] for key in expected} == approx(expected, rel=1e-5)
    for side, limits in zip(("low", "high"), result.predictor.predict_intervals(path), strict=True):
        assert limits[:5, 1] == approx([row[side] for row in study["first_rows"]])
