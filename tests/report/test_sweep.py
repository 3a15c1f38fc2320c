"""The ranking of a sweep's jobs, its files, and the lookup of its best run."""

import csv

import pytest

from torchlogreg.errors import InputError
from torchlogreg.predictor.storage import MODEL_FILE, find_model_file
from torchlogreg.report.leaderboard import JobResult, print_leaderboard, write_sweep


def make_job(directory, number, log_loss, accuracy=0.5, test=0.5, rows=10, **choices):
    (directory / str(number)).mkdir()
    (directory / str(number) / MODEL_FILE).touch()
    metrics = {
        "validation": {"rows": rows, "log_loss": log_loss, "accuracy": accuracy},
        "test": {"log_loss": 1 - test, "accuracy": test},
        "fit": {"status": "converged", "seconds": 0.1},
        "target": {"columns": ["y"], "labels": [0, 1]},
    }
    return JobResult(number, {"C": str(number)} | choices, directory / str(number), metrics)


def write_leaderboard(directory, jobs):
    best = write_sweep(directory, jobs, plots=False, html=True, command="")
    print_leaderboard(directory, jobs)
    with (directory / "leaderboard.csv").open(newline="", encoding="utf-8") as file:
        return best, list(csv.DictReader(file))


def test_jobs_rank_by_validation_loss_and_failures_are_listed(tmp_path, capsys):
    sweep = tmp_path / "sweep"
    sweep.mkdir()
    failed = JobResult(0, {"C": "-1"}, sweep / "0", failure="=C must be positive")
    jobs = [failed, make_job(sweep, 1, 0.6, 0.9, test=0.99), make_job(sweep, 2, 0.4, test=0.1)]
    best, rows = write_leaderboard(sweep, jobs)
    assert best is jobs[2]
    assert [(row["rank"], row["job"], row["C"], row["status"]) for row in rows] == [
        ("1", "2", "2", "converged"),
        ("2", "1", "1", "converged"),
        ("", "0", "-1", "failed"),
    ]
    assert (rows[0]["validation_log_loss"], rows[2]["failure"]) == ("0.4", "'=C must be positive")
    assert "#2 C=2, validation log-loss 0.4000" in capsys.readouterr().out
    assert (
        find_model_file(sweep.rename(tmp_path / "moved")) == tmp_path / "moved" / "2" / MODEL_FILE
    )


def test_jobs_rank_by_accuracy_if_one_has_no_probabilities(tmp_path, capsys):
    jobs = [make_job(tmp_path, 0, 0.1, 0.7), make_job(tmp_path, 1, None, 0.8, rows=9)]
    assert write_leaderboard(tmp_path, jobs)[0] is jobs[1]
    text = capsys.readouterr().out
    assert "ranking is by accuracy" in text
    assert "different validation rows" in text


def test_jobs_on_different_data_are_ranked_separately(tmp_path):
    losses = [("a", 0.5), ("b", 0.2), ("a", 0.4), ("b", 0.3)]
    jobs = [make_job(tmp_path, n, loss, data=data) for n, (data, loss) in enumerate(losses)]
    best, rows = write_leaderboard(tmp_path, jobs)
    assert best is None
    assert [row["rank"] + row["job"] for row in rows] == ["12", "20", "11", "23"]
    with pytest.raises(InputError, match=r"different data.*2, .*1\."):
        find_model_file(tmp_path)


def test_jobs_without_validation_rows_are_not_ranked(tmp_path):
    jobs = [make_job(tmp_path, 0, 0.1), JobResult(1, {}, tmp_path / "1", failure="No.")]
    del jobs[0].metrics["validation"]
    best, rows = write_leaderboard(tmp_path, jobs)
    assert (best, [row["rank"] for row in rows]) == (None, ["", ""])
    with pytest.raises(InputError, match="validation rows"):
        find_model_file(tmp_path)
    assert write_leaderboard(tmp_path, jobs[1:])[0] is None
