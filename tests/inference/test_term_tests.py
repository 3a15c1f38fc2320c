"""Tests of whole terms and variables, and diagnostics, against separate fits by statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from study_rows import build_design, fit_glm, index_rows, simulate_study, train_study

from torchlogreg import LogisticRegression
from torchlogreg.inference import options

ROWS = simulate_study()
FORMULA = "y ~ age + I(age^2) + dose + smoke * site"
TERMS = ["age", "I(age^2)", "dose", "smoke", "site", "smoke:site"]
# The terms that each test drops, and those that both of its models lack.
HYPOTHESES = {
    **{term: ([term], []) for term in ("age", "I(age^2)", "dose")},
    **{term: ([term], ["smoke:site"]) for term in ("smoke", "site")},
    "smoke:site": (["smoke:site"], []),
    "age (all terms)": (["age", "I(age^2)"], []),
    "age (nonlinear)": (["I(age^2)"], []),
    "smoke (all terms)": (["smoke", "smoke:site"], []),
    "site (all terms)": (["site", "smoke:site"], []),
}


def compute_log_likelihood(model, terms):
    if model == "sigmoid":
        return fit_glm(ROWS, terms).llf
    X = stats.zscore(build_design(ROWS, terms)[:, 1:])
    if model == "softmax":
        return sm.MNLogit(ROWS.grade.to_numpy(), sm.add_constant(X)).fit(disp=False).llf
    return OrderedModel(ROWS.grade.to_numpy(), X, distr="logit").fit(method="bfgs", disp=False).llf


@pytest.mark.parametrize("model", ["sigmoid", "softmax", "ordinal"])
def test_likelihood_ratio_tests_match_separate_fits(model):
    formula = FORMULA if model == "sigmoid" else FORMULA.replace("y", "grade", 1)
    tests = index_rows(train_study(ROWS, formula, model=model).term_tests, "term")
    assert list(tests) == list(HYPOTHESES)
    for name in HYPOTHESES if model == "sigmoid" else ("smoke", "site (all terms)"):
        dropped, excluded = HYPOTHESES[name]
        larger = [term for term in TERMS if term not in excluded]
        smaller = [term for term in larger if term not in dropped]
        chi2 = 2 * (compute_log_likelihood(model, larger) - compute_log_likelihood(model, smaller))
        df = (build_design(ROWS, dropped).shape[1] - 1) * (2 if model == "softmax" else 1)
        expected = {"df": df, "chi2": chi2, "p_value": stats.chi2.sf(chi2, df)}
        assert {key: tests[name][key] for key in expected} == approx(expected, rel=1e-5)


def test_spline_nonlinearity_is_tested_against_a_line():
    tests = index_rows(train_study(ROWS, "y ~ poly(age, 2) + dose").term_tests, "term")
    full, line = (fit_glm(ROWS, ["age", "dose", *extra]).llf for extra in (["I(age^2)"], []))
    assert tests["age (nonlinear)"]["chi2"] == approx(2 * (full - line))
    spline = train_study(ROWS, "y ~ ns(age, 4) + dose")
    test = index_rows(spline.term_tests, "term")["age (nonlinear)"]
    assert test["df"] == 3
    assert test["chi2"] == approx(2 * (spline.summary().statistics["log_likelihood"] - line))


def test_sandwich_covariance_gives_wald_tests():
    rows = ROWS.assign(clinic=np.arange(len(ROWS)) // 8)
    summary = train_study(rows, FORMULA, data__group="clinic").summary()
    fit = fit_glm(
        rows, TERMS, cov_type="cluster", cov_kwds={"groups": rows.clinic, "use_correction": False}
    )
    covariance, tests = fit.cov_params() * 50 / 49, index_rows(summary.term_tests, "term")

    def compute_wald(indexes):
        estimate = fit.params[indexes]
        return estimate @ np.linalg.solve(covariance[np.ix_(indexes, indexes)], estimate)

    assert summary.statistics["term_tests"] == "wald"
    assert tests["smoke (all terms)"]["chi2"] == approx(compute_wald([4, 7, 8]))
    assert tests["smoke"]["chi2"] == approx(compute_wald([4, 7, 8]) - compute_wald([7, 8]))
    table = summary.covariance.to_pandas().set_index("term")
    assert list(table.index) == list(table.columns) == summary.table["term"].to_pylist()
    assert table.to_numpy() == approx(covariance, rel=1e-5)


def test_large_fit_gets_wald_tests_unless_refits_are_requested(monkeypatch):
    monkeypatch.setattr(options, "_MAX_REFIT_COST", 100)
    summary, fit = train_study(ROWS, "y ~ age + dose").summary(), fit_glm(ROWS, ["age", "dose"])
    assert summary.term_tests["chi2"].to_pylist() == approx(fit.tvalues[1:] ** 2)
    assert "report.term_tests=likelihood_ratio" in str(summary)
    tests = train_study(ROWS, "y ~ age + dose", report__term_tests="likelihood_ratio").term_tests
    assert tests["chi2"][0].as_py() == approx(2 * (fit.llf - fit_glm(ROWS, ["dose"]).llf))


@pytest.mark.filterwarnings("ignore")
def test_separating_category_has_a_finite_likelihood_ratio():
    counts = np.array([[12, 8], [5, 15], [9, 0]])
    cells = [
        (site, y)
        for site, row in zip("abc", counts, strict=True)
        for y in (0, 1)
        for _ in range(row[y])
    ]
    frame = pd.DataFrame(cells, columns=["site", "y"])
    (test,) = train_study(frame, "y ~ site").term_tests.to_pylist()
    g_test = stats.chi2_contingency(counts, lambda_="log-likelihood")
    assert (test["df"], test["chi2"]) == (2, approx(g_test.statistic, rel=1e-5))
    (wald,) = train_study(frame, "y ~ site", report__term_tests="wald").term_tests.to_pylist()
    assert np.isnan(np.array(wald["chi2"], float))


def test_collinear_terms_have_no_test_and_leave_the_others():
    summary = train_study(ROWS.assign(months=12 * ROWS.age), "y ~ age + months + dose").summary()
    tests = index_rows(summary.term_tests, "term")
    assert [test["df"] for test in tests.values()] == [0, 0, 1]
    chi2 = 2 * (fit_glm(ROWS, ["age", "dose"]).llf - fit_glm(ROWS, ["age"]).llf)
    assert tests["dose"]["chi2"] == approx(chi2)


@settings(max_examples=5)
@given(st.floats(1e-4, 1e4), st.floats(-1e3, 1e3), st.sampled_from("abc"))
def test_tests_do_not_depend_on_units_or_reference(scale, shift, reference):
    X = ROWS[["age", "site"]].assign(age=(ROWS.age + shift) * scale)
    model = LogisticRegression(
        C=np.inf, reference={"site": reference}, term_tests="likelihood_ratio"
    )
    full, *reduced = (fit_glm(ROWS, terms).llf for terms in (["age", "site"], ["site"], ["age"]))
    chi2 = model.fit(X, ROWS.y).summary().term_tests["chi2"].to_pylist()
    assert chi2 == approx(2 * (full - np.array(reduced)), rel=1e-5)


def test_one_vs_rest_tests_each_class():
    tests = index_rows(
        train_study(ROWS, "grade ~ dose + site", model="ovr").term_tests, "class", "term"
    )
    rows = ROWS.assign(y=(ROWS.grade == 2) * 1)
    chi2 = 2 * (fit_glm(rows, ["dose", "site"]).llf - fit_glm(rows, ["dose"]).llf)
    assert len(tests) == 6 and tests["2", "site"]["chi2"] == approx(chi2)


def test_variance_inflation_and_events_per_parameter():
    summary, fit = train_study(ROWS, FORMULA).summary(), fit_glm(ROWS, TERMS)
    factors = index_rows(summary.variance_inflation, "term")
    correlation = sm.stats.moment_helpers.cov2corr(fit.cov_params()[1:, 1:])
    for term, indexes in ("age", [0]), ("site", [4, 5]):
        others = np.setdiff1d(np.arange(8), indexes)
        first, second = (np.linalg.det(correlation[np.ix_(j, j)]) for j in (indexes, others))
        gvif = first * second / np.linalg.det(correlation)
        expected = {"df": len(indexes), "gvif": gvif, "scaled_gvif": gvif ** (0.5 / len(indexes))}
        assert {key: factors[term][key] for key in expected} == approx(expected, rel=1e-5)
    assert summary.statistics["events_per_parameter"] == min(ROWS.y.value_counts()) / 8


def test_influential_rows_are_numbered_in_the_file(tmp_path):
    rows = ROWS.assign(dose=ROWS.dose.mask(ROWS.index % 7 == 0))
    rows.to_csv(tmp_path / "study.csv", index=False)
    complete = rows.dropna()
    influence = fit_glm(complete, ["age", "dose", "site"]).get_influence()
    order = np.argsort(-influence.cooks_distance[0])[:10]
    for stream in False, True:
        with pytest.warns(UserWarning, match="dose"):
            result = train_study(
                tmp_path / "study.csv", "y ~ age + dose + site", data__stream=stream
            )
        table = result.summary().influential_rows.to_pydict()
        assert table["row"] == list(complete.index[order] + 2)  # The header is row 1.
        assert table["cooks_distance"] == approx(influence.cooks_distance[0][order], rel=1e-5)
        assert table["leverage"] == approx(influence.hat_matrix_diag[order], rel=1e-5)


def test_row_of_trials_is_one_influential_row():
    random = np.random.default_rng(0)
    x, trials = random.normal(size=30), random.integers(1, 9, 30)
    events = random.binomial(trials, 1 / (1 + np.exp(-x)))
    model = LogisticRegression(C=np.inf, influence=True).fit(x[:, None], events, trials=trials)
    X = sm.add_constant(x)
    fit = sm.GLM(np.column_stack([events, trials - events]), X, sm.families.Binomial()).fit()
    variance = trials * fit.mu * (1 - fit.mu)
    leverage = variance * (X @ fit.cov_params() * X).sum(1)
    distance = (events - trials * fit.mu) ** 2 / variance * leverage / (1 - leverage) ** 2 / 2
    table, order = model.summary().influential_rows.to_pydict(), np.argsort(-distance)[:10]
    assert table["row"] == list(order + 1)
    assert table["cooks_distance"] == approx(distance[order], rel=1e-4)
