"""The default rows, weight type and clusters of a fit with p-values."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from cases import SHARED_DATA, T, needs_shared_data
from scipy import stats
from scipy.special import expit

import torchlogreg

STUDIES = SHARED_DATA / "studies"
INFERENCE = "experiment=inference"


def save_frame(frame, path="study.csv"):
    frame.to_csv(path, index=False)
    return "data=file", f"data.path={path}", "data.target=y"


def read_reference(study, column):
    return list(json.loads((STUDIES / "reference.json").read_text())[study][column].values())


def read_column(run, column):
    return list(run.read_coefficients(column).values())


def make_confounded_frame(row_count=600):
    """`exposure` has no effect. `severity` drives it and the outcome, and is 30% blank."""
    random = np.random.default_rng(0)
    severity = random.normal(size=row_count).round(3)
    frame = pd.DataFrame(
        {
            "exposure": (random.random(row_count) < expit(2 * severity)).astype(int),
            "severity": severity,
            "site": random.choice(["east", "north", "west"], row_count),
            "y": (random.random(row_count) < expit(2 * severity)).astype(int),
        }
    )
    frame.loc[random.permutation(row_count)[: row_count * 3 // 10], "severity"] = np.nan
    frame.loc[:19, "site"] = None
    return frame


def make_visit_frame(patient_count=100):
    """Four visits for each patient, whose outcome never changes."""
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "patient_id": np.repeat(random.permutation(9000)[:patient_count], 4),
            "marker": random.normal(size=4 * patient_count).round(3),
            "y": np.repeat(random.integers(2, size=patient_count), 4),
        }
    )


def make_count_frame(factor):
    """Table T, with each count multiplied by `factor`."""
    counts = factor * np.array([10, 30, 30, 10])
    return pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 0, 1, 0], "n": counts})


@pytest.mark.parametrize("stream", ["false", "true"])
def test_an_unpenalised_fit_uses_complete_cases(shell, stream):
    frame = make_confounded_frame()
    run = shell.train(*save_frame(frame), INFERENCE, f"data.stream={stream}")
    expected = smf.logit("y ~ exposure + severity + site", frame).fit(disp=0, tol=1e-12)
    order = [0, 3, 4, 1, 2]
    assert read_column(run, "coefficient") == pytest.approx(expected.params.iloc[order], abs=1e-5)
    assert read_column(run, "std_error") == pytest.approx(expected.bse.iloc[order], abs=1e-5)
    assert f"dropped {600 - expected.nobs} of 600" in run.stdout
    assert "'severity' 180, 'site' 20" in run.stdout

    complete = frame.dropna()
    blank = pd.DataFrame({"exposure": [1], "severity": [np.nan], "site": [None]})
    with pytest.warns(UserWarning):
        probability = torchlogreg.load(run.directory).predict_proba(blank)[0, 1]
    logits = expected.predict(complete.assign(exposure=1), which="linear")
    assert probability == pytest.approx(expit(logits.mean()), abs=1e-5)


def test_complete_cases_count_only_the_columns_used(shell):
    frame = make_confounded_frame().assign(smoker=["x", None, None] * 200)
    run = shell.train(*save_frame(frame), INFERENCE, "data.drop=severity")
    assert run.metrics["inference"]["observations"] == 580


def test_dropping_most_rows_is_rejected_unless_requested(shell):
    frame = make_confounded_frame()
    frame.loc[:299, "severity"] = np.nan
    arguments = *save_frame(frame), INFERENCE
    assert "Leave out 'severity' with data.drop" in shell.expect_error("train", *arguments)
    run = shell.train(*arguments, "data.missing=drop")
    assert run.metrics["train"]["rows"] == len(frame.dropna())


def test_dropping_a_class_is_rejected(shell):
    frame = make_confounded_frame()
    frame.loc[:9, "y"] = 2
    assert "the label 2 has a missing" in shell.expect_error("train", *save_frame(frame), INFERENCE)


def test_a_sweep_scores_imputed_and_complete_case_jobs_on_the_same_rows(shell):
    sweep = shell.train("-m", *save_frame(make_confounded_frame()), "regularization=l2,none")
    penalised, unpenalised = (sweep.get_job(number).metrics for number in range(2))
    assert unpenalised["train"]["rows"] < penalised["train"]["rows"] == 480
    for part in ("validation", "test"):
        assert penalised[part]["baseline"]["brier"] == unpenalised[part]["baseline"]["brier"]
        assert penalised[part]["rows"] == unpenalised[part]["rows"]
    assert all(row["rank"] for row in sweep.read_rows("leaderboard.csv"))


@pytest.mark.parametrize("regularization", ["none", "firth"])
def test_the_table_states_that_rows_were_held_out(shell, regularization):
    arguments = *shell.write_table(T)[:2], f"regularization={regularization}"
    output = " ".join(shell.train(*arguments).stdout.split())
    assert "without the 16 held-out rows. To use all rows, add data.test_size=0" in output
    assert "held-out" not in shell.train(*arguments, "data.test_size=0").stdout


def test_the_odds_ratio_has_its_own_interval_beside_it(shell):
    run = shell.train(*shell.write_table(T), "regularization=none")
    names = ["odds_ratio", "odds_ratio_low", "odds_ratio_high"]
    assert ",".join(names) in ",".join(run.read_rows("coefficients.csv")[0])
    expected = 9 * np.exp(1.959964 * 0.516398 * np.array([0, -1, 1]))
    assert [run.read_coefficients(name)["x"] for name in names] == pytest.approx(expected, rel=1e-5)


@needs_shared_data
def test_a_group_gives_the_clustered_errors_of_r(shell):
    arguments = (
        "data=file",
        f"data.path={STUDIES / 'bacteria.csv'}",
        "data.target=y",
        "data.group=ID",
    )
    arguments += "data.features=[trt,week]", "data.test_size=0"
    run = shell.train(*arguments, "regularization=none")
    expected = np.array(read_reference("clustered", "std_error"))[[0, 3, 1, 2]]
    assert read_column(run, "std_error") == pytest.approx(expected, rel=1e-5)

    def get_method(*overrides):
        statistics = shell.train(*arguments, *overrides).metrics["inference"]
        return statistics["covariance"], statistics["intervals"]

    assert get_method("regularization=firth") == ("cluster", "wald")
    assert get_method("regularization=firth", "report.covariance=model") == ("model", "profile")


def test_a_repeated_id_clusters_the_errors(shell):
    frame = make_visit_frame()
    run = shell.train(*save_frame(frame), INFERENCE)
    clusters = {"groups": frame.patient_id, "use_correction": False}
    model = smf.logit("y ~ marker", frame)
    expected = model.fit(disp=0, cov_type="cluster", cov_kwds=clusters).bse * np.sqrt(100 / 99)
    assert read_column(run, "std_error") == pytest.approx(expected.tolist(), rel=1e-5)


def test_a_repeated_id_is_not_split(shell):
    arguments = save_frame(make_visit_frame())
    inferred, declared = shell.train(*arguments), shell.train(*arguments, "data.group=patient_id")
    assert inferred.read_coefficients() == declared.read_coefficients()
    assert inferred.metrics["test"]["roc_auc"] < 0.65
    leaky = shell.train(*arguments, "data.categorical=patient_id")
    assert leaky.metrics["test"]["roc_auc"] > 0.95


@needs_shared_data
@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_stratified_survey_matches_svyglm(shell, stream):
    run = shell.train(
        *("data=file", f"data.path={STUDIES / 'nhanes.csv'}", "data.target=HI_CHOL", INFERENCE),
        *("data.weight=WTMEC2YR", "data.strata=SDMVSTRA", "data.group=SDMVPSU"),
        *("data.categorical=race", f"data.stream={stream}"),
    )
    order = [0, 7, 1, 2, 3, 4, 5, 6]
    estimate = np.array(read_reference("survey", "coefficient"))[order]
    error = np.array(read_reference("survey", "std_error"))[order]
    assert read_column(run, "std_error") == pytest.approx(error, rel=1e-5)
    p_values = 2 * stats.t.sf(abs(estimate / error), 16)
    assert read_column(run, "p_value") == pytest.approx(p_values, rel=1e-3)
    limits = estimate + stats.t.ppf(0.975, 16) * error
    assert read_column(run, "ci_high") == pytest.approx(limits, abs=1e-4)
    statistics = run.metrics["inference"]
    assert statistics["design_df"] == 16 and "aic" not in statistics
    expected = stats.f.sf(statistics["wald_chi2"] / 7, 7, 16)
    assert statistics["wald_p_value"] == pytest.approx(expected, rel=1e-6, abs=0)


@needs_shared_data
def test_survey_weights_never_count_as_rows(shell):
    frame = pd.read_csv(STUDIES / "nhanes.csv").rename(columns={"HI_CHOL": "y"}).dropna()
    design, weight = sm.add_constant(frame.RIAGENDR).to_numpy(), frame.WTMEC2YR.to_numpy()
    fit = sm.GLM(frame.y.to_numpy(), design, sm.families.Binomial(), var_weights=weight).fit()
    scores = design * (weight * fit.resid_response)[:, None] @ fit.cov_params()
    expected = np.sqrt((scores**2).sum(0) * len(frame) / (len(frame) - 1))

    options = INFERENCE, "data.weight=WTMEC2YR", "data.features=RIAGENDR"
    exact = *save_frame(frame), *options
    rounded = *save_frame(frame.round(), "rounded.csv"), *options
    for arguments in (
        exact,
        (*exact, "report.covariance=robust"),
        (*rounded, "data.weight_type=sampling"),
    ):
        run = shell.train(*arguments)
        assert read_column(run, "std_error") == pytest.approx(expected, rel=1e-4)
        assert "Weights are sampling weights" in run.stdout
    for arguments in (
        rounded,
        (*rounded, "report.covariance=robust"),
        (*exact, "report.covariance=model"),
    ):
        run = shell.train(*arguments)
        assert read_column(run, "coefficient") == pytest.approx(fit.params, rel=1e-4)
        assert {row["p_value"] for row in run.read_rows("coefficients.csv")} == {""}
        assert "data.weight_type" in run.stdout


@pytest.mark.parametrize("factor", [1, 100])
def test_counts_in_a_table_of_patterns_are_frequencies(shell, factor):
    run = shell.train(*save_frame(make_count_frame(factor)), INFERENCE, "data.weight=n")
    assert run.read_coefficients("std_error")["x"] == pytest.approx(
        0.516398 / factor**0.5, rel=1e-5
    )
    assert "Weights are frequency weights" in run.stdout


def test_a_table_of_patterns_may_have_unused_variables(shell):
    frame = pd.concat([make_count_frame(50).assign(year=year) for year in (2020, 2021)])
    run = shell.train(*save_frame(frame), INFERENCE, "data.weight=n", "data.features=x")
    assert run.read_coefficients("std_error")["x"] == pytest.approx(0.0516398, rel=1e-5)


@pytest.mark.parametrize("weight", [0.0125, 30000.5])
def test_firths_penalty_ignores_the_scale_of_sampling_weights(shell, weight):
    arguments = save_frame(pd.DataFrame({"x": T[0][:, 0], "y": T[1], "w": weight}))
    run = shell.train(*arguments, "regularization=firth", "data.test_size=0", "data.weight=w")
    assert run.read_coefficients()["x"] == pytest.approx(2 * np.log(30.5 / 10.5), abs=1e-5)


def test_trials_are_neither_clusters_nor_sampling_weights(shell):
    frame = pd.DataFrame({"x": [0, 1], "y": [0.251, 0.749], "n": 40})
    for key in ("trials", "weight"):
        run = shell.train(*save_frame(frame), INFERENCE, f"data.{key}=n")
        expected = (2 / (40 * 0.251 * 0.749)) ** 0.5
        assert run.read_coefficients("std_error")["x"] == pytest.approx(expected, rel=1e-5)
