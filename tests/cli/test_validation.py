"""Cross-validated scores, the optimism bootstrap, and the report of `predict`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import SHARED_DATA, needs_shared_data
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchlogreg
from torchlogreg.selection.bootstrap import Resampler

INFERENCE = {"experiment": "inference"}


def make_rows(row_count=120, width=4, slope=1.0):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(row_count, width))).add_prefix("x")
    return rows.assign(y=(slope * rows.x0 + random.logistic(size=row_count) > 0) * 1)


def run_bootstrap(rows, count, **config):
    config = {key.replace("__", "."): value for key, value in config.items()}
    config |= {"report.bootstrap_resamples": count, "data.test_size": 0}
    return torchlogreg.train(rows, "y", config=config).metrics["bootstrap"]


@pytest.mark.slow
@needs_shared_data
def test_low_birth_weight_matches_proc_and_rms():
    expected = json.loads((SHARED_DATA / "studies/reference.json").read_text())["validation"]
    config = {"data.features": expected["formula"][6:].split(" + ")}
    config |= INFERENCE | {"report.bootstrap_resamples": 150}
    metrics = torchlogreg.train(SHARED_DATA / "published/lbw.csv", "low", config=config).metrics
    limits = metrics["train"]["roc_auc_low"], metrics["train"]["roc_auc_high"]
    assert limits == pytest.approx(expected["delong"], abs=1e-9)
    corrected = metrics["bootstrap"]
    assert corrected["roc_auc"] == pytest.approx(expected["corrected_auc"], abs=0.01)
    assert corrected["brier"] == pytest.approx(expected["corrected_brier"], abs=0.004)
    assert corrected["calibration_slope"] == pytest.approx(expected["corrected_slope"], abs=0.05)


@pytest.mark.parametrize("penalty", ["l2", "none"])
def test_bootstrap_matches_scikit_learn_on_repeated_rows(penalty):
    """The penalty depends on the scales, so they must be learned from each resample."""
    rows, optimism = make_rows(), []
    x, y = rows.drop(columns="y").to_numpy(), rows.y.to_numpy()
    for weight in Resampler(np.ones(120), np.arange(120)).draw_weights(4, seed=0):
        drawn = np.arange(120).repeat(weight.astype(int))
        regression = LogisticRegression(alpha=float(penalty == "l2"), tol=1e-10)
        model = make_pipeline(StandardScaler(), regression).fit(x[drawn], y[drawn])
        p = model.predict_proba(x)[:, 1]
        optimism += [[f(y[drawn], p[drawn]) - f(y, p) for f in (roc_auc_score, brier_score_loss)]]
    actual = run_bootstrap(rows, 4, regularization=penalty, features__scale="standard")["optimism"]
    assert [actual["roc_auc"], actual["brier"]] == pytest.approx(np.mean(optimism, 0), abs=1e-6)


def test_bootstrap_draws_whole_groups_and_each_unit_of_a_frequency_weight():
    rows = make_rows(60, 8, slope=0)
    expected = run_bootstrap(rows, 8, **INFERENCE)
    copies = rows.assign(person=rows.index).loc[rows.index.repeat(10)]
    grouped = run_bootstrap(copies, 8, data__group="person", **INFERENCE)
    assert grouped["optimism"] == pytest.approx(expected["optimism"], abs=1e-6)
    weighted = run_bootstrap(rows.assign(n=100), 8, data__weight="n", **INFERENCE)
    assert abs(weighted["optimism"]["roc_auc"]) < 0.2 * expected["optimism"]["roc_auc"]


def test_resamples_keep_each_stratum_and_the_design_variance():
    units = np.arange(12).repeat(2)
    resampler = Resampler(np.ones(24), units, units // 2)
    weights = np.array(list(resampler.draw_weights(2000, seed=0)))
    assert (weights.reshape(-1, 6, 4).sum(2) == 4).all()
    assert (weights[:, ::2] == weights[:, 1::2]).all()
    values = np.arange(24.0) ** 2
    expected = (np.diff(np.bincount(units, values).reshape(6, 2)) ** 2).sum()
    assert (weights @ values).var() == pytest.approx(expected, rel=0.1)


def test_resamples_without_events_are_counted():
    rows = make_rows(30, 1).assign(y=[1, 1] + [0] * 28)
    with pytest.warns(UserWarning, match="of the 20 bootstrap resamples could not be fitted"):
        assert 10 < run_bootstrap(rows, 20)["resamples"] < 20


@pytest.mark.parametrize(
    "config",
    [
        {"regularization.strength": "auto", "cv.strengths": [0.1, 0.001], "cv.folds": 2},
        {"model": "ordinal", "regularization": "none"},
    ],
)
@pytest.mark.slow
def test_streamed_rows_give_the_same_validation(config):
    rows = make_rows().assign(y=lambda rows: rows.y + (rows.x1 > 0))
    config = config | {"report.bootstrap_resamples": 2, "cv.evaluate": True}
    memory, streamed = (
        torchlogreg.train(rows, "y", config=config | {"data.stream": stream}).metrics
        for stream in (False, True)
    )
    for section in "bootstrap", "cross_validation":
        assert streamed[section]["log_loss"] == pytest.approx(memory[section]["log_loss"], abs=1e-5)
    assert memory["bootstrap"]["log_loss"] > memory["train"]["log_loss"] - 0.1


def test_folds_without_tuning_match_scikit_learn(shell):
    rows = make_rows()
    rows.to_csv("rows.csv", index=False)
    arguments = "data=file", "data.path=rows.csv", "data.test_size=0", "features.scale=standard"
    run = shell.train(
        *arguments,
        "cv.folds=3",
        "cv.scheme=time",
    )
    model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10))
    x, scores = rows.drop(columns="y"), run.metrics["cross_validation"]
    expected = -cross_val_score(model, x, rows.y, cv=TimeSeriesSplit(3), scoring="neg_log_loss")
    assert scores["fold_scores"]["log_loss"] == pytest.approx(expected, abs=1e-5)
    assert scores["log_loss"] == pytest.approx(expected.mean(), abs=1e-5)
    assert "cross-validated" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["report.bootstrap_resamples=-1"], "report.bootstrap_resamples"),
        (["report.bootstrap_resamples=5", "trainer.patience=2"], "not support trainer.patience"),
        (["cv.folds=3", "cv.evaluate=false"], "cv.folds has no effect"),
    ],
)
def test_invalid_settings_are_refused(shell, arguments, expected):
    assert expected in shell.expect_error("train", "data=iris", *arguments)


def test_predict_reports_on_labelled_rows_and_keeps_other_files(shell):
    rows = make_rows()
    rows.to_csv("rows.csv", index=False)
    run = shell.train("data=file", "data.path=rows.csv", "data.test_size=0")
    command = "predict", f"run={run.directory}", "input=rows.csv"
    Path("scored.report.html").write_text("mine")
    for _ in range(2):
        assert "scored-2.report.html" in shell.run(*command, "output=scored.csv").stdout
    assert Path("scored.report.html").read_text() == "mine"
    assert "Net benefit" in Path("scored-2.report.html").read_text(encoding="utf-8")
    external = json.loads(Path("scored-2.metrics.json").read_text())
    for name in "roc_auc_low", "calibration_slope", "brier_high":
        assert external[name] == pytest.approx(run.metrics["train"][name])
    expected = [float(row["model"]) for row in run.read_rows("net_benefit.csv")]
    assert external["curves"]["net_benefit"]["model"] == pytest.approx(expected)

    shell.run(*command, "output=quiet.csv", "report=false")
    rows.drop(columns="y").to_csv("rows.csv", index=False)
    shell.run(*command, "output=unlabelled.csv")
    assert len(list(Path().glob("*.html"))) == 2


def test_held_out_and_predicted_rows_keep_their_groups(shell):
    rows = make_rows(200, 1)
    rows.assign(person=rows.index).loc[rows.index.repeat(6)].to_csv("rows.csv", index=False)
    run = shell.train("data=file", "data.path=rows.csv", "data.target=y", "data.group=person")
    shell.run("predict", f"run={run.directory}", "input=rows.csv", "output=scored.csv")
    external = json.loads(Path("scored.metrics.json").read_text())
    for metrics in run.metrics["test"], external:
        accuracy, group_count = metrics["accuracy"], metrics["rows"] / 6
        expected = 2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / group_count)
        assert metrics["accuracy_high"] - metrics["accuracy_low"] == pytest.approx(
            expected, rel=0.2
        )
