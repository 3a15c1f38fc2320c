"""Sweeps with `-m`: job isolation, ranking and launchers."""

import subprocess
import sys
from pathlib import Path

import pytest
from cases import T
from pytest import approx
from sklearn.datasets import load_iris

from torchlogreg import load
from torchlogreg.cli.sweep import count_job_threads
from torchlogreg.pipeline import source

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "train.py"
ONE_THREAD = """
import torch

class Loss(torch.nn.BCEWithLogitsLoss):
    def __init__(self):
        super().__init__(reduction="none")
        assert torch.get_num_threads() == 1
"""


def test_a_learning_rate_sweep_reports_each_status_and_plots_the_losses(shell, monkeypatch):
    drawn_axes = []
    monkeypatch.setattr("torchlogreg.report.plots.run.write_plots", lambda *_: None)
    monkeypatch.setattr("matplotlib.axes.Axes.legend", lambda axes, **_: drawn_axes.append(axes))
    arguments = "experiment=boundary_gd", "optimizer.lr=1,1e-5,1e9", "trainer.epochs=30"
    sweep = shell.run("train", "-m", *arguments, "regularization.C=1", "report.html=false")
    for suffix in "=1  finished as planned", "=1e-05  not converged", "0  diverged":
        assert suffix in sweep.stdout
    assert sweep.status == 1 and "diverged: Lower optimizer.lr" in sweep.stderr
    assert sweep.read_rows("leaderboard.csv")[-1]["status"] == "diverged"
    (axes,) = drawn_axes
    losses = [float(row["loss"]) for row in sweep.get_job(0).read_rows("history.csv")]
    assert list(axes.lines[0].get_ydata()) == approx(losses) and axes.get_xlabel() == "epoch"
    assert (sweep.directory / "plots" / "loss.png").is_file()


def test_a_failed_job_does_not_stop_the_others(shell):
    arguments = (
        *shell.write_table(T),
        "regularization.strength=0.0125,-1,0.1,-2",
        "report.plots=false",
    )
    sweep = shell.run("train", "-m", *arguments)
    assert sweep.status == 1
    assert sweep.get_job(0).read_coefficients()["x"] == approx(1.753610, abs=1e-6)
    assert sweep.get_job(2).metrics["fit"]["status"] == "converged"
    statuses = {row["job"]: row["status"] for row in sweep.read_rows("leaderboard.csv")}
    assert statuses == {"0": "converged", "1": "failed", "2": "converged", "3": "failed"}
    for line, (number, value) in zip(sweep.stderr.splitlines(), [(1, -1), (3, -2)], strict=True):
        job, _, reason = line.partition("  failed: ")
        assert job == f"Error: #{number} regularization.strength={value}"
        assert (
            "strength" in reason
            and reason in (sweep.get_job(number).directory / "train.log").read_text()
        )


@pytest.mark.parametrize(
    "arguments",
    [
        "data=iris,digits,make_classification data.n_samples=60",
        "model=auto,sigmoid,ovr,softmax",
        "loss=cross_entropy,logistic,hinge,focal loss.gamma=1",
        "regularization=l2,l1,elastic_net,none regularization.C=0.5 regularization.l1_ratio=0.3",
        "batch=full,mini,single batch.size=16",
        "optimizer=auto,newton,lbfgs,sgd,adam optimizer.lr=0.1 optimizer.momentum=0.5",
    ],
)
def test_a_sweep_over_any_group_runs(shell, arguments):
    sweep = shell.train("-m", "data=iris", "trainer.epochs=5", *arguments.split())
    jobs = arguments.split()[0].count(",") + 1
    assert f"{jobs} of {jobs} jobs finished" in sweep.stdout
    assert ("has no effect with" in sweep.stderr) == (" " in arguments)


def test_a_key_of_one_job_does_not_affect_the_others_on_resume(shell):
    sweep = shell.train(
        "-m", *shell.write_table(T), "optimizer=auto,sgd", "optimizer.lr=2", "trainer.epochs=1"
    )
    assert sweep.get_job(1).read_coefficients()["x"] == approx(0.25)
    shell.train(f"trainer.resume={sweep.get_job(0).directory}", "trainer.epochs=50")
    assert sweep.get_job(0).read_coefficients()["x"] == approx(1.753610, abs=1e-6)


def test_jobs_share_the_table(shell, monkeypatch):
    reads = []
    read = source.read_table
    monkeypatch.setattr(
        source, "read_table", lambda *arguments: reads.append(arguments) or read(*arguments)
    )
    shell.train("-m", *shell.write_table(T), "regularization.C=1,2,3")
    assert len(reads) == 1


def test_a_sweep_directory_is_not_reused(shell):
    arguments = "-m", *shell.write_table(T), "regularization.C=1,2", "hydra.sweep.dir=mine"
    shell.train(*arguments)
    assert "already holds results" in shell.expect_error("train", *arguments)


def test_the_best_job_is_the_single_run_and_predict_uses_it(shell):
    arguments = "data=iris", "regularization.C=0.001,10,0.1"
    sweep = shell.run("train", "-m", *arguments)
    leaderboard = sweep.read_rows("leaderboard.csv")
    assert [row["job"] for row in leaderboard] == ["1", "2", "0"]
    assert "#1 regularization.C=10, validation" in sweep.stdout
    assert [(sweep.get_job(n).directory / "plots").exists() for n in range(3)] == [
        False,
        True,
        False,
    ]
    assert all(
        (run.directory / "report.html").is_file() for run in (sweep, *map(sweep.get_job, range(3)))
    )
    single_run = shell.train("data=iris", "regularization.C=10")
    assert sweep.get_job(1).read_rows("coefficients.csv") == single_run.read_rows(
        "coefficients.csv"
    )
    with_validation = shell.train("data=iris", "regularization.C=10", "data.validation_size=0.2")
    assert float(leaderboard[0]["validation_log_loss"]) == approx(
        with_validation.metrics["validation"]["log_loss"]
    )

    rows = load_iris().data[::50]
    assert load(sweep.directory).predict_proba(rows) == approx(
        load(single_run.directory).predict_proba(rows)
    )


def test_the_ranking_ignores_the_test_rows(shell):
    shell.write_table((T[0], 1 - T[1]), "opposite.csv")
    arguments = *shell.write_table(T), "data.test_path=opposite.csv", "regularization.C=0.001,1"
    sweep = shell.train("-m", *arguments)
    best, second = sweep.read_rows("leaderboard.csv")
    assert best["job"] == "1" and float(best["test_log_loss"]) > float(second["test_log_loss"])
    scored = shell.run("predict", f"run={sweep.directory}", "input=table.csv")
    assert float(scored.read_rows("predictions.csv")[0]["p_1"]) == approx(0.293840, abs=1e-6)


def test_a_table_too_small_to_rank_on_is_still_fitted(shell):
    sweep = shell.train("-m", *shell.write_table(([[0], [1]], [0, 1])), "regularization.C=1,2")
    assert [row["rank"] for row in sweep.read_rows("leaderboard.csv")] == ["", ""]
    assert sweep.get_job(1).metrics["fit"]["status"] == "converged"


def test_different_validation_rows_are_reported(shell):
    arguments = "-m", *shell.write_table(T)
    other_rows = shell.train(*arguments, "data.validation_size=0.2,0.3")
    assert "different validation rows" in other_rows.stdout
    same_rows = shell.train(*arguments, "regularization=l2,none", "trainer.patience=null,3")
    assert "different validation rows" not in same_rows.stdout


def test_an_error_that_all_jobs_share_is_printed_once(shell):
    sweep = shell.run("train", "-m", "model=glob(s*)", "trainer.epochs=0", "report.html=false")
    (line,) = sweep.stderr.splitlines()
    assert sweep.status == 1 and line.startswith("Error: #0 #1  failed: trainer.epochs")


def test_choices_are_listed_unescaped(shell):
    sweep = shell.train("-m", *shell.write_table(T), "model.threshold=0.4,cost:5")
    assert {row["model.threshold"] for row in sweep.read_rows("leaderboard.csv")} == {
        "0.4",
        "cost:5",
    }


def test_one_entry_of_a_mapping_can_be_swept(shell):
    sweep = shell.train("-m", *shell.write_table(T), "regularization.factors.x=0,1")
    assert [sweep.get_job(n).read_coefficients()["x"] for n in (0, 1)] == approx(
        [2.197225, 1.753610], abs=1e-6
    )


def test_cross_validation_keys_are_left_to_the_jobs_that_use_them(shell):
    arguments = (
        *shell.write_table(T),
        "regularization.strength=auto,0.0125",
        "cv.strengths=[0.1,0.01]",
    )
    sweep = shell.train("-m", *arguments)
    assert [(sweep.get_job(n).directory / "path.csv").exists() for n in (0, 1)] == [True, False]
    shell.train(f"trainer.resume={sweep.get_job(1).directory}")
    assert sweep.get_job(1).read_coefficients()["x"] == approx(1.753610, abs=1e-6)


@pytest.mark.parametrize(
    ("launcher", "jobs", "threads"),
    [
        ({"_target_": "a.BasicLauncher"}, 9, None),
        ({"_target_": "a.JoblibLauncher", "n_jobs": 4}, 9, 2),
        ({"_target_": "a.JoblibLauncher", "n_jobs": 4}, 2, 4),
        ({"_target_": "a.JoblibLauncher", "n_jobs": 16}, 20, 1),
        ({"_target_": "a.LocalLauncher", "cpus_per_task": None}, 3, 2),
        ({"_target_": "a.SlurmLauncher", "cpus_per_task": 32}, 9, 32),
    ],
)
def test_jobs_that_run_at_once_divide_the_cores(launcher, jobs, threads):
    assert count_job_threads(launcher, jobs, core_count=8) == threads


@pytest.mark.slow
def test_joblib_workers_use_their_thread_limit(shell, monkeypatch):
    Path("one_thread.py").write_text(ONE_THREAD)
    # joblib would pass this on to each of its workers.
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    arguments = *shell.write_table(T), "regularization.C=1,2", "loss._target_=one_thread.Loss"
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=both"
    command = sys.executable, SCRIPT, "-m", *arguments, *launcher, "report.plots=false"
    subprocess.run(command, check=True)
    slope = shell.run("--help").read_rows("both/0/coefficients.csv")[1]["coefficient"]
    assert float(slope) == approx(1.753610, abs=1e-4)
