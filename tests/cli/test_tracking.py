"""`report.tracker` on a local MLflow store, and sweeps over seeds."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import torchlogreg

CUSTOM_TRACKER = """
import json, pathlib

class JsonTracker:
    def __init__(self, path):
        self.path = pathlib.Path(path)

    def log_run(self, run):
        self.path.write_text(json.dumps([run.config, run.scores, run.artifacts]))
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")
def test_mlflow_receives_runs_and_nested_sweeps(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    # Creating a database store runs seconds of schema migrations.
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "irises")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    mlflow = pytest.importorskip("mlflow")
    arguments = "data=iris", "report.tracker=mlflow"
    result, client = shell.train(*arguments, "regularization.C=3"), mlflow.MlflowClient()
    experiments = [client.get_experiment_by_name("irises").experiment_id]
    (run,) = client.search_runs(experiments)
    assert (run.info.status, run.data.params["regularization.C"]) == ("FINISHED", "3")
    assert run.data.metrics["test.log_loss"] == result.metrics["test"]["log_loss"]
    curve = client.get_metric_history(run.info.run_id, "history.loss")
    expected = {int(row["epoch"]): float(row["loss"]) for row in result.read_rows("history.csv")}
    assert {point.step: point.value for point in curve} == expected
    model_path = client.download_artifacts(run.info.run_id, "model.safetensors", str(tmp_path))
    assert len(torchlogreg.load(model_path).classes_) == 3

    sweep = shell.run("train", "-m", *arguments, "regularization.C=-1,2", "report.plots=false")
    runs = {run.info.run_name: run for run in client.search_runs(experiments)}
    parent = runs[sweep.directory.name]
    failed, finished = runs["#0 regularization.C=-1"], runs["#1 regularization.C=2"]
    assert (failed.info.status, finished.info.status) == ("FAILED", "FINISHED")
    assert {run.data.tags["mlflow.parentRunId"] for run in (failed, finished)} == {
        parent.info.run_id
    }
    assert parent.data.metrics["best_job"] == 1
    assert "validation.log_loss" in finished.data.metrics


def test_a_custom_tracker_receives_the_run_and_its_failure_loses_nothing(shell):
    Path("json_tracker.py").write_text(CUSTOM_TRACKER)
    arguments = "data=iris", "report.tracker._target_=json_tracker.JsonTracker"
    result = shell.train(*arguments, "report.tracker.path=run.json")
    config, scores, artifacts = json.loads(Path("run.json").read_text())
    assert config["data.test_size"] == 0.2 and "report.tracker" not in config
    assert scores["test.accuracy"] == result.metrics["test"]["accuracy"]
    assert "model.safetensors" in artifacts
    result = shell.run("train", *arguments, "report.tracker.path=absent/a", "report.plots=false")
    assert result.status and "report.tracker failed: FileNotFoundError" in result.stderr
    assert len(torchlogreg.load(result.directory).classes_) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report.tracker=mlflow", "torchlogreg[mlflow]"),
        ("report.tracker=wandb", "must be mlflow"),
        ("report.tracker._target_=collections.Counter", "has no log_run method"),
        ("-m report.tracker=mlflow,null", "one tracker"),
    ],
)
def test_an_unusable_tracker_is_rejected(shell, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert message in shell.expect_error("train", "data=iris", *arguments.split())


def test_jobs_that_differ_by_seed_are_ranked_by_their_mean(shell):
    sweep = shell.train("-m", "data=iris", "data.split_seed=0,1,2", "regularization.C=1,1.1")
    losses = [sweep.get_job(number).metrics["validation"]["log_loss"] for number in range(6)]
    losses = np.reshape(losses, (3, 2))
    means, deviations = losses.mean(0), losses.std(0, ddof=1)
    assert means[1] < means[0] and losses[:, 0].min() < losses[:, 1].max()
    rows = sweep.read_rows("leaderboard.csv")
    assert [row["rank"] + row["job"] for row in rows] == ["11", "13", "15", "20", "22", "24"]
    assert float(rows[0]["validation_log_loss_mean"]) == pytest.approx(means[1])
    assert float(rows[5]["validation_log_loss_std"]) == pytest.approx(deviations[0])
    assert f"{means[1]:.4f} ± {deviations[1]:.4f}" in sweep.stdout
    assert "Best    #1 " in sweep.stdout and "different validation rows" not in sweep.stdout
