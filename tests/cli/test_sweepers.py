"""Sweeps that Hydra's own keys configure: `hydra.mode`, `hydra.sweeper.params` and Optuna."""

from pathlib import Path

import pytest
import yaml
from cases import T
from pytest import approx

MULTIRUN_RECIPE = """# @package _global_
hydra:
  mode: MULTIRUN
"""
PARAMS = """  sweeper:
    params:
      regularization.C: 1,1e9
      +model.threshold: 0.4
"""
SLOPES = [1.753610, 2.197225]
OPTUNA = "-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0"


def write_recipe(text):
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/search.yaml").write_text(text)
    return "--config-dir", "configs", "experiment=search"


def assert_sweep_over_c(sweep):
    rows = sorted(sweep.read_rows("leaderboard.csv"), key=lambda row: row["job"])
    assert [float(row["regularization.C"]) for row in rows] == [1, 1e9]
    assert [sweep.get_job(number).read_coefficients()["x"] for number in (0, 1)] == approx(
        SLOPES, abs=1e-5
    )
    assert not list(sweep.directory.glob(".results-*"))


def test_a_recipe_holds_a_whole_sweep_and_its_jobs_resume(shell):
    sweep = shell.train(*write_recipe(MULTIRUN_RECIPE + PARAMS), *shell.write_table(T))
    assert_sweep_over_c(sweep)
    assert sweep.get_job(1).metrics["threshold"] == 0.4
    resumed = shell.train(f"trainer.resume={sweep.get_job(1).directory}")
    assert "converged" in resumed.stdout and "jobs" not in resumed.stdout
    assert sweep.get_job(1).read_coefficients()["x"] == approx(SLOPES[1], abs=1e-5)


def test_a_multirun_recipe_takes_several_values_without_the_flag(shell):
    recipe = write_recipe(MULTIRUN_RECIPE)
    assert_sweep_over_c(shell.train(*recipe, *shell.write_table(T), "regularization.C=1,1e9"))


def test_the_command_line_takes_precedence_over_sweeper_params(shell):
    arguments = *write_recipe(MULTIRUN_RECIPE + PARAMS), *shell.write_table(T)
    sweep = shell.train(*arguments, "regularization.C=1")
    assert len(sweep.read_rows("leaderboard.csv")) == 1
    assert sweep.get_job(0).read_coefficients()["x"] == approx(SLOPES[0], abs=1e-5)
    assert not (shell.train(*arguments, "hydra.mode=RUN").directory / "leaderboard.csv").exists()


@pytest.mark.parametrize(
    "override",
    [
        "+hydra.sweeper.params={regularization.C:'1,1e9'}",
        "+hydra.sweeper.params.regularization.C='1,1e9'",
    ],
)
def test_sweeper_params_on_the_command_line(shell, override):
    assert_sweep_over_c(shell.train("-m", *shell.write_table(T), override))


def test_a_mistyped_key_in_sweeper_params_is_named(shell):
    recipe = write_recipe(MULTIRUN_RECIPE + PARAMS.replace("regularization.C", "regularisation.C"))
    assert "Did you mean regularization.C" in shell.expect_error("train", *recipe)


@pytest.mark.parametrize("direction, sign", [("minimize", 1), ("maximize", -1)])
def test_optuna_finds_the_job_that_leads_the_leaderboard(shell, direction, sign):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    arguments = "hydra.sweeper.n_trials=3", f"hydra.sweeper.direction={direction}"
    search = "regularization.C=tag(log,interval(0.001,10.0))"
    sweep = shell.train(*OPTUNA, *arguments, *shell.write_table(T), search)
    rows = sweep.read_rows("leaderboard.csv")
    study = yaml.safe_load((sweep.directory / "optimization_results.yaml").read_text())
    assert len({row["regularization.C"] for row in rows}) == 3
    assert list(study["best_params"].values()) == approx([float(rows[0]["regularization.C"])])
    assert study["best_value"] == approx(sign * float(rows[0]["validation_log_loss"]))
    assert f" {float(rows[0]['regularization.C']):.6g} " in sweep.stdout
    arguments = (
        f"run={sweep.directory}",
        "input=table.csv",
        f"output={sweep.directory}/leaderboard.csv",
    )
    assert "a file of the sweep" in shell.expect_error("predict", *arguments)


def test_optuna_continues_after_a_failed_trial(shell):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    arguments = *OPTUNA, "hydra.sweeper.n_trials=4", "report.plots=false", "report.html=false"
    sweep = shell.run("train", *arguments, *shell.write_table(T), "regularization.C=-1,1")
    statuses = {
        row["regularization.C"]: row["status"] for row in sweep.read_rows("leaderboard.csv")
    }
    assert sweep.status == 1 and statuses == {"1": "converged", "-1": "failed"}


def test_a_value_may_occur_twice_in_a_sweep(shell):
    assert "2 of 2 jobs" in shell.train("-m", *shell.write_table(T), "regularization.C=1,1").stdout
