"""Run directories: their contents, their lock, and resuming."""

import html
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from math import log
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import M, S, T, Z
from filelock import FileLock
from pytest import approx

from torchlogreg.pipeline import pipeline

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
SHUFFLED_SGD = (
    *("batch=mini", "batch.size=16", "trainer.dtype=float32"),
    *("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9", "optimizer.tol=0"),
)


def test_the_main_command(shell):
    run = shell.run("train", "model=softmax", "data=digits")
    assert (run.status, run.stderr, run.metrics["fit"]["status"]) == (0, "", "converged")
    assert run.metrics["test"]["rows"] == 360 and run.metrics["test"]["accuracy"] > 0.95
    files = "model.safetensors coefficients.csv history.csv plots/loss.png plots/confusion.png"
    assert all((run.directory / name).is_file() for name in [*files.split(), ".hydra/config.yaml"])
    assert run.directory.name in run.stdout


def test_the_command_on_the_page_repeats_the_run(shell):
    arguments = *shell.write_table(Z, "it's <b> 表.csv", "x,a b,y"), "regularization.factors.a b=3"
    first = shell.train("-m", *arguments, "regularization.C=1,2", "report.html=true").get_job(1)
    page = (first.directory / "report.html").read_text(encoding="utf-8")
    command = html.unescape(re.search(r">torchlogreg (train[^<]*)", page)[1])
    assert shell.run(*shlex.split(command)).read_coefficients() == first.read_coefficients()


def test_a_fit_that_runs_out_of_epochs_succeeds(shell):
    run = shell.train(*shell.write_table(T), "optimizer=sgd", "trainer.epochs=2")
    assert run.metrics["fit"]["status"] == "max_iterations"
    assert (run.directory / "model.safetensors").is_file()


def test_from_a_file_to_predictions(shell):
    run = shell.train(*shell.write_table(M), "regularization=none")
    Path("new.csv").write_text("id,x\n007,0\n008,1\n")
    scored = shell.run("predict", f"run={run.directory}", "input=new.csv", "keep=id")
    rows = scored.read_rows("predictions.csv")
    assert [(row["id"], row["prediction"]) for row in rows] == [("007", "10"), ("008", "50")]
    assert [float(rows[1][f"p_{label}"]) for label in (10, 20, 50)] == approx([1 / 8, 1 / 4, 5 / 8])
    assert "accuracy" not in scored.stdout

    scored = shell.run("predict", f"run={run.directory}", "input=table.csv", "output=again.csv")
    assert "0.5625" in scored.stdout and "0.9700" in scored.stdout


def test_a_test_file(shell):
    shell.write_table((Z[0][:, ::-1], Z[1]), "test.csv", "z,x,y")
    arguments = *shell.write_table(Z, header="x,z,y"), "data.test_path=test.csv"
    metrics = shell.train(*arguments).metrics
    assert metrics["test"]["log_loss"] == approx(metrics["train"]["log_loss"])
    assert "Remove one" in shell.expect_error("train", *arguments, "data.test_size=0.3")


def test_warnings_are_single_lines_and_are_logged(shell):
    run = shell.train(*shell.write_table(T), "regularization.C=2", "regularization.strength=1")
    (line,) = run.stderr.splitlines()
    assert line.startswith("Warning: regularization.strength=1 takes precedence")
    assert line.removeprefix("Warning: ") in (run.directory / "train.log").read_text()


@pytest.mark.slow
def test_concurrent_runs_get_a_directory_each_and_do_not_import_hydra(shell):
    command = [sys.executable, "-X", "importtime", SCRIPTS / "train.py", *shell.write_table(T)]
    processes = [
        subprocess.Popen(
            [*command, "report.plots=false", f"regularization={name}"],
            stderr=subprocess.PIPE,
            text=True,
        )
        for name in ("l2", "none")
    ]
    with ThreadPoolExecutor() as pool:
        imports = " ".join(pool.map(lambda process: process.communicate()[1], processes)).split()
    assert [process.returncode for process in processes] == [0, 0]
    assert "torch" in imports and not {"hydra", "omegaconf"} & set(imports)
    tables = map(pd.read_csv, Path("outputs").glob("*/coefficients.csv"))
    slopes = sorted(table["coefficient"][1] for table in tables)
    assert slopes == approx([1.753610, log(9)], abs=1e-6)


def test_a_directory_with_results_is_not_modified(shell):
    arguments = *shell.write_table(T), "hydra.run.dir=my run (1)"
    assert shell.run("train", *arguments, "data.target=absent").status == 2
    shell.train(*arguments)
    files = [path for path in Path("my run (1)").rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]
    assert "already holds results" in shell.expect_error("train", *arguments, "regularization=none")
    assert [path.read_bytes() for path in files] == before


def test_a_directory_in_use_is_rejected(shell):
    with FileLock("busy/.hydra/lock"):
        assert "Another run" in shell.expect_error("train", "hydra.run.dir=busy")


def test_resuming_from_anywhere_is_bitwise_identical(shell, monkeypatch):
    arguments = *shell.write_table(T, "it's ${a} 表.csv"), *SHUFFLED_SGD
    uninterrupted = shell.train(*arguments, "trainer.epochs=4")
    resumed = shell.train(*arguments, "trainer.epochs=2")
    shell.train(*arguments, f"trainer.resume={resumed.directory}", "trainer.epochs=3")
    monkeypatch.chdir("outputs")
    shell.train(f"trainer.resume={resumed.directory.name}", "trainer.epochs=4")
    assert resumed.read_coefficients() == uninterrupted.read_coefficients()
    assert resumed.read_rows("history.csv") == uninterrupted.read_rows("history.csv")


def test_resuming_with_other_settings_or_data_changes_nothing(shell):
    run = shell.train(*shell.write_table(T), *SHUFFLED_SGD, "trainer.epochs=2")
    resume = f"trainer.resume={run.directory}"
    assert "optimizer.lr=0.1" in shell.expect_error("train", resume, "optimizer.lr=0.5")
    assert "data" in shell.expect_error(
        "train", resume, *shell.write_table((T[0], 1 - T[1]), "other.csv")
    )
    shell.train(resume, "trainer.epochs=3")
    assert len(run.read_rows("history.csv")) == 3


def test_epochs_on_resuming_are_the_total(shell):
    run = shell.train(*shell.write_table(T), *SHUFFLED_SGD, "trainer.epochs=5")
    resume = f"trainer.resume={run.directory}"
    message = shell.expect_error("train", resume, "trainer.epochs=2")
    assert "is the total" in message and "trainer.epochs=7" in message
    assert "after 5 epochs" in shell.train(resume).stdout


def test_ctrl_c_prints_the_command_that_continues(shell, monkeypatch):
    def raise_keyboard_interrupt(record, limit):
        if record["epoch"] == 3:
            raise KeyboardInterrupt

    arguments = (
        *shell.write_table(T),
        *SHUFFLED_SGD,
        "trainer.epochs=5",
        "trainer.checkpoint_every=1",
    )
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "show_progress_bar", lambda: nullcontext(raise_keyboard_interrupt))
        interrupted = shell.run("train", *arguments, "report.plots=false")
    assert interrupted.status == 130
    assert (
        shell.run(*shlex.split(interrupted.stderr.partition("with: torchlogreg ")[2])).status == 0
    )
    assert interrupted.read_coefficients() == shell.train(*arguments).read_coefficients()


def test_separation_is_diagnosed_by_default_and_firth_gives_a_finite_fit(shell):
    run = shell.train(*shell.write_table(S), "regularization=none")
    assert run.metrics["fit"]["status"] == "separated" and "regularization=firth" in run.stdout
    assert (run.directory / "model.safetensors").is_file()
    firth = shell.train(*shell.write_table(S), "regularization=firth")
    shell.train(f"trainer.resume={firth.directory}", "report.intervals=wald")
    assert firth.read_coefficients() == approx({"(intercept)": -log(21), "x": 2 * log(21)})


def test_clustered_errors_are_unchanged_by_duplicated_rows(shell):
    original = shell.train(
        *shell.write_table(T), "experiment=inference", "report.covariance=robust"
    )
    copies = np.tile(np.column_stack([T[0], np.arange(80)]), (3, 1)), np.tile(T[1], 3)
    arguments = "experiment=inference", "report.covariance=cluster", "data.group=person"
    tripled = shell.train(*shell.write_table(copies, header="x,person,y"), *arguments)
    assert tripled.read_coefficients("std_error") == approx(original.read_coefficients("std_error"))
