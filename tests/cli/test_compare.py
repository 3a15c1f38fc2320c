"""`compare`, and the files and prediction intervals of an inference run."""

import re

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from study_rows import build_design, fit_glm, simulate_study

import torchlogreg

ROWS = simulate_study()


def train_run(shell, formula, *arguments, experiment="inference"):
    data = "data=file", "data.path=study.csv", f"data.formula={formula}"
    return shell.train(f"experiment={experiment}", *data, *arguments)


def compare_runs(shell, *runs):
    result = shell.run("compare", *(str(run.directory) for run in runs))
    assert result.status == 0, result.stderr
    return result.stdout


def read_number(text, prefix):
    return float(re.search(rf"{re.escape(prefix)} (-?[\d.]+\d)", text)[1])


def compute_log_likelihoods(fit):
    return stats.bernoulli.logpmf(fit.model.endog, fit.mu)


def test_nested_runs_are_refitted_on_their_shared_rows(shell):
    rows = ROWS.assign(dose=ROWS.dose.mask(ROWS.index % 5 == 0))
    rows.to_csv("study.csv", index=False)
    small, large = train_run(shell, "y ~ age"), train_run(shell, "y ~ poly(age, 2) + dose")
    text = compare_runs(shell, large, small)
    fits = [fit_glm(rows.dropna(), terms) for terms in (["age", "I(age^2)", "dose"], ["age"])]
    assert "320 training rows" in text and "B is nested in A. Likelihood-ratio" in text
    assert read_number(text, "chi2(2)") == approx(2 * (fits[0].llf - fits[1].llf), abs=1e-4)
    assert re.search(rf"AIC +{fits[0].aic:.2f} +{fits[1].aic:.2f}", text)
    assert "same model" in compare_runs(shell, small, small)

    rows.assign(age=rows.age[::-1].to_numpy()).to_csv("study.csv", index=False)
    error = shell.expect_error("compare", str(small.directory), str(large.directory))
    assert "has changed since" in error


def test_non_nested_runs_get_vuongs_test(shell):
    ROWS.to_csv("study.csv", index=False)
    runs = train_run(shell, "y ~ dose + site"), train_run(shell, "y ~ log(dose) + smoke")
    first, second = fit_glm(ROWS, ["dose", "site"]), fit_glm(ROWS, ["log(dose)", "smoke"])
    expected = stats.ttest_rel(compute_log_likelihoods(second), compute_log_likelihoods(first))
    assert read_number(compare_runs(shell, *runs), ": z") == approx(expected.statistic, abs=1e-4)
    other = train_run(shell, "grade ~ dose")
    assert "different targets" in shell.expect_error(
        "compare", str(other.directory), str(runs[0].directory)
    )


def test_clustered_runs_get_a_wald_test(shell):
    rows = ROWS.assign(clinic=ROWS.index // 8)
    rows.to_csv("study.csv", index=False)
    runs = (
        train_run(shell, f, "data.group=clinic") for f in ("y ~ age", "y ~ poly(age, 2) + site")
    )
    options = {"groups": rows.clinic, "use_correction": False}
    fit = fit_glm(rows, ["age", "I(age^2)", "site"], cov_type="cluster", cov_kwds=options)
    expected = fit.wald_test(np.eye(5)[2:], scalar=True).statistic * 49 / 50
    assert read_number(compare_runs(shell, *runs), "Wald test: chi2(3)") == approx(
        expected, abs=1e-3
    )


def test_penalised_runs_are_compared_on_test_rows(shell):
    ROWS[:300].to_csv("study.csv", index=False)
    (test_rows := ROWS[300:]).to_csv("test.csv", index=False)
    formulas, losses = ("y ~ age", "y ~ dose + smoke"), []
    runs = [train_run(shell, f, "data.test_path=test.csv", experiment="none") for f in formulas]
    for run in runs:
        p = torchlogreg.load(run.directory).predict_proba(test_rows)[:, 1]
        losses.append(-stats.bernoulli.logpmf(test_rows.y, p))
    text = compare_runs(shell, *runs)
    assert "100 test rows" in text and "training rows" not in text
    assert read_number(text, ": z") == approx(stats.ttest_rel(*losses).statistic, abs=1e-4)
    unsplit = train_run(shell, "y ~ age")
    assert "share no test rows" in shell.expect_error(
        "compare", str(unsplit.directory), str(runs[0].directory)
    )
    arguments = f"run={runs[0].directory}", "input=test.csv", "intervals=true"
    assert "experiment=inference" in shell.expect_error("predict", *arguments)


@pytest.mark.parametrize("arguments", [(), ("missing", "absent")])
def test_compare_needs_two_runs(shell, arguments):
    assert "run" in shell.expect_error("compare", *arguments)


def test_run_files_and_prediction_intervals(shell):
    ROWS.to_csv("study.csv", index=False)
    run = train_run(shell, "y ~ dose + smoke * site", "report.exposure=smoke")
    headers = {
        "term_tests": "term,df,chi2,p_value",
        "contrasts": "quantity,level,modifier,estimate,std_error,ci_low,ci_high",
        "variance_inflation": "term,df,gvif,scaled_gvif",
        "influential_rows": "row,cooks_distance,leverage,residual",
    }
    for name, header in headers.items():
        assert ",".join(run.read_rows(f"{name}.csv")[0]) == header
    assert "Type II likelihood-ratio tests" in run.stdout and "risk ratio, 1" in run.stdout

    scored = shell.run("predict", f"run={run.directory}", "input=study.csv", "intervals=true")
    terms, rows = ["dose", "smoke", "site", "smoke:site"], scored.read_rows("predictions.csv")
    expected = fit_glm(ROWS, terms).get_prediction(build_design(ROWS, terms)).conf_int()
    assert [[float(row[f"p_1_{side}"]) for side in ("low", "high")] for row in rows] == approx(
        expected
    )
    assert [float(row["p_0_low"]) for row in rows] == approx(1 - expected[:, 1])
