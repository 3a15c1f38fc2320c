"""Weights, offsets, bounds and thresholds on the command line, also under cross-validation."""

from math import log
from pathlib import Path

import numpy as np
import pytest
from cases import T, U, Z
from pytest import approx
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import TimeSeriesSplit

AUTO = "regularization.strength=auto", "cv.strengths=[0.1,0.01]", "cv.folds=3"


def make_noisy_table(rows=120, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 2)).round(3)
    return X, (X @ [1.5, -1] - 1 + random.logistic(size=rows) > 0).astype(int)


@pytest.mark.parametrize("name", ["z", "a:b", "p [USD]", "是 否=1", "it's ${x}", "last, first"])
def test_factors_and_bounds_take_any_name(shell, name):
    arguments = *shell.write_table(Z, header=f'x,"{name}",y'), "regularization.factors={x:0}"
    run = shell.train(*arguments, f"regularization.bounds.{name}=[null,0]")
    # With z held at zero and x unpenalised, the fit is that of the table collapsed over z.
    assert run.read_coefficients() == approx({"(intercept)": log(0.4), "x": log(60 / 7), name: 0})


def test_a_term_has_its_own_bounds(shell):
    arguments = (
        *shell.write_table(T),
        "data.categorical=x",
        "data.reference.x=0",
        "regularization=none",
    )
    run = shell.train(*arguments, "regularization.bounds={x[1]:[-1,1]}")
    assert run.read_coefficients() == approx({"(intercept)": -0.5, "x[1]": 1})
    assert "regularization.bounds" in shell.expect_error(
        "train", *arguments, "regularization.bounds.w=[0,1]"
    )


@pytest.mark.parametrize("role", ["data.trials=n", "data.weight=n"])
def test_proportions_equal_the_rows_that_they_count(shell, role):
    Path("shares.csv").write_text("x,n,y\n0,40,0.25\n1,40,0.75\n")
    run = shell.train("data.path=shares.csv", role, "experiment=inference")
    assert run.read_coefficients() == approx({"(intercept)": -log(3), "x": log(9)})
    assert run.read_coefficients("std_error")["x"] == approx(0.516398, abs=1e-6)


@pytest.mark.parametrize(
    "control",
    [
        "data.weight=n",
        "data.offset=n",
        "data.group=n",
        "data.trials=n",
        "model.class_weight=balanced",
        "regularization.factors.x=0 regularization=l1",
        "regularization.bounds.z=[-0.2,0]",
    ],
)
def test_cross_validation_refits_under_each_control(shell, control):
    X, y = make_noisy_table()
    table = np.column_stack([X, 1 + np.arange(len(y)) % 4]), y
    arguments = *shell.write_table(table, header="x,z,n,y"), *control.split()
    tuned = shell.train(*arguments, *AUTO)
    (best,) = (row for row in tuned.read_rows("path.csv") if row["chosen"] == "1")
    direct = shell.train(*arguments, f"regularization.strength={best['strength']}")
    assert tuned.read_coefficients() == approx(direct.read_coefficients(), abs=1e-5)
    plain = shell.train(*shell.write_table(table, header="x,z,n,y"), *AUTO)
    assert [row["log_loss"] for row in tuned.read_rows("path.csv")] != [
        row["log_loss"] for row in plain.read_rows("path.csv")
    ]


@pytest.mark.parametrize(("key", "step"), [("cv.scheme=time", 1), ("cv.time=day", -1)])
def test_forward_in_time_tests_on_the_last_rows_and_scores_as_scikit_learn(shell, key, step):
    X, y = make_noisy_table()
    table = np.column_stack([X, np.arange(120)])[::step], y[::step]
    arguments = (
        *shell.write_table(table, header="x,z,day,y"),
        "data.drop=day",
        "data.test_size=0.25",
    )
    run = shell.train(*arguments, *AUTO, key)

    def compute_validation_loss(train, validation, strength):
        model = LogisticRegression(alpha=strength * len(train), tol=1e-10).fit(X[train], y[train])
        return log_loss(y[validation], model.predict_proba(X[validation]))

    folds = list(TimeSeriesSplit(3).split(X[:90]))
    expected = [np.mean([compute_validation_loss(*fold, s) for fold in folds]) for s in (0.1, 0.01)]
    assert [float(row["log_loss"]) for row in run.read_rows("path.csv")] == approx(
        expected, abs=1e-4
    )
    test_loss = compute_validation_loss(
        np.arange(90), np.arange(90, 120), run.metrics["fit"]["strength"]
    )
    assert run.metrics["test"]["log_loss"] == approx(test_loss, abs=1e-4)


def test_several_l1_ratios_are_one_run(shell):
    arguments = (
        *shell.write_table(make_noisy_table(), header="x,z,y"),
        "regularization.strength=auto",
    )
    keys = "cv.l1_ratios=[0.2,1]", "cv.strengths=4", "cv.rule=one_se", "cv.metric=brier"
    path = shell.train(*arguments, *keys).read_rows("path.csv")
    assert {float(row["l1_ratio"]) for row in path} == {0.2, 1} and "brier" in path[0]


@pytest.mark.parametrize("threshold", ["0.1", "f1", "balanced_accuracy", "cost:7"])
def test_predict_uses_the_threshold(shell, threshold):
    # The rates are 0.05 and 0.2, so at one half no row would be an event.
    table = np.tile(U[0], (10, 1)), np.tile(U[1], 10)
    run = shell.train(*shell.write_table(table), f"model.threshold={threshold}")
    Path("new.csv").write_text("x\n0\n1\n")
    scored = shell.run("predict", f"run={run.directory}", "input=new.csv")
    assert [row["prediction"] for row in scored.read_rows("predictions.csv")] == ["0", "1"]


def test_a_threshold_needs_two_classes(shell):
    assert "3 classes" in shell.expect_error("train", "data=iris", "model.threshold=0.3")


def test_a_tuned_run_resumes_to_the_same_model(shell):
    descent = "batch=mini", "optimizer=sgd", "optimizer.lr=0.1", "optimizer.tol=0"
    arguments = (
        *shell.write_table(make_noisy_table(), header="x,z,y"),
        *AUTO,
        *descent,
        "model.threshold=f1",
    )
    uninterrupted, resumed = (
        shell.train(*arguments, f"trainer.epochs={epochs}") for epochs in (4, 2)
    )
    shell.train(f"trainer.resume={resumed.directory}", "trainer.epochs=4")
    assert resumed.read_coefficients() == uninterrupted.read_coefficients()
    assert resumed.metrics["train"] == uninterrupted.metrics["train"]


def test_explanations_name_the_columns_by_size(shell):
    run = shell.train(*shell.write_table(Z, header="x,z,y"), "regularization=none")
    Path("new.csv").write_text("z,x\n1,1\n")
    scored = shell.run("predict", f"run={run.directory}", "input=new.csv", "explain=2")
    (row,) = scored.read_rows("predictions.csv")
    assert [cell for cell in row.values() if cell in ("x", "z")] == ["x", "z"]


def test_tensorboard_holds_the_history(shell):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = shell.train(*shell.write_table(T), "report.tensorboard=true")
    logged = events.EventAccumulator(str(run.directory / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == approx(
        [float(row["loss"]) for row in run.read_rows("history.csv")]
    )
