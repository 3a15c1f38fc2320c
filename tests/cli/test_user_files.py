"""Neither a run nor a prediction replaces or deletes a file of the user's."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from cases import T, Z

from torchlogreg import run_outputs

AUTO_STRENGTH = "regularization.strength=auto", "cv.strengths=2", "cv.folds=2"
PREDICT = "predict", "run=run", "input=new.csv"


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_file(path, text="mine: 1\n"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def trained_run(shell):
    shell.write_table(T, "test.csv")
    arguments = *shell.write_table(T, "train.csv"), "data.test_path=test.csv", "regularization=none"
    shell.train(*arguments, "hydra.run.dir=run")
    write_file("new.csv", "x\n0\n1\n")


def test_a_run_does_not_overwrite_its_training_file(shell):
    arguments = *shell.write_table(T, "mine/path.csv"), "hydra.run.dir=mine", *AUTO_STRENGTH
    before = read_tree()
    assert "holds path.csv" in shell.expect_error("train", *arguments)
    assert read_tree() == before and not Path("mine/.hydra").exists()


@pytest.mark.parametrize(
    "name", ["report.html", "odds_ratios.csv", "train.log", "plots/roc.png", ".hydra/config.yaml"]
)
def test_a_run_rejects_a_directory_with_a_file_that_it_would_replace(shell, name):
    write_file(f"mine/{name}")
    before = read_tree()
    assert f"holds {name}" in shell.expect_error("train", "hydra.run.dir=mine")
    assert read_tree() == before


@pytest.mark.parametrize("name", ["leaderboard.csv", "multirun.yaml", "report.html"])
def test_a_sweep_rejects_a_directory_with_a_file_that_it_would_replace(shell, name):
    write_file(f"mine/{name}")
    assert name in shell.expect_error("train", "-m", "regularization.C=1,2", "hydra.sweep.dir=mine")
    assert read_tree() == {Path("mine", name): b"mine: 1\n"}


def test_a_job_of_a_sweep_leaves_a_file_in_its_directory_unchanged(shell):
    write_file("mine/0/train.log")
    arguments = (
        "-m",
        *shell.write_table(T),
        "regularization.C=1,2",
        "report.plots=false",
        "report.html=false",
    )
    sweep = shell.run("train", *arguments, "hydra.sweep.dir=mine")
    assert sweep.status == 1 and "holds train.log" in sweep.stderr
    assert read_tree("mine/0") == {Path("mine/0/train.log"): b"mine: 1\n"}


def test_other_files_survive_a_run_and_its_resumption(shell):
    arguments = *shell.write_table(T, "mine/data.csv"), "report.tensorboard=true"
    for name in "plots/mine.png", "checkpoints/mine.pt", "tensorboard/events.out.tfevents.1.host":
        write_file(f"mine/{name}")
    before = read_tree()
    shell.train(*arguments, "hydra.run.dir=mine")
    shell.train("trainer.resume=mine")
    assert before.items() < read_tree().items()


def test_a_resumed_run_rejects_a_file_that_was_added_under_an_output_name(shell):
    shell.train(*shell.write_table(T), "hydra.run.dir=run")
    write_file("run/odds_ratios.csv")
    for _ in range(2):
        assert "holds odds_ratios.csv" in shell.expect_error("train", "trainer.resume=run")
    assert Path("run/odds_ratios.csv").read_text() == "mine: 1\n"


def test_a_killed_run_is_not_resumed_over_its_data(shell):
    shell.train(*shell.write_table(T), "hydra.run.dir=run")
    Path("run/.hydra/outputs.json").unlink()
    shutil.move("table.csv", "run/path.csv")
    assert "path.csv" in shell.expect_error("train", "trainer.resume=run", "data.path=run/path.csv")


@pytest.mark.slow
def test_every_file_of_a_run_is_declared(shell):
    arguments = (
        *shell.write_table(Z, header="x,z,y"),
        "report.plots=true",
        "report.tensorboard=true",
    )
    runs = [shell.train(*arguments, *AUTO_STRENGTH, "report.html=true")]
    runs += [shell.train(*arguments, "report.plots=false", "experiment=inference")]
    runs += [shell.train("data=iris", "experiment=inference", "data.features=sepal width (cm)")]
    for run in runs:
        patterns = run_outputs.OUTPUT_FILES + run_outputs.RECORD_FILES
        declared = {
            run.directory / name for name in run_outputs.find_files(run.directory, patterns)
        }
        assert set(read_tree(run.directory)) == declared


def test_predictions_replace_no_data_and_no_file_of_a_run(shell, trained_run):
    shutil.copytree("run", "other_run")
    os.link("run/history.csv", "hard_link.csv")
    Path("symbolic_link.csv").symlink_to("train.csv")
    before = read_tree()
    for output, description in {
        "train.csv": "the training file",
        "symbolic_link.csv": "the training file",
        "test.csv": "the test file",
        "run/coefficients.csv": "a file of the run",
        "run/train.log": "a file of the run",
        "run/.hydra/config.yaml": "a file of the run",
        "hard_link.csv": "a file of the run",
        "other_run/history.csv": "a file of the run",
    }.items():
        assert f"would overwrite {description}" in shell.expect_error(*PREDICT, f"output={output}")
    assert read_tree() == before


def test_a_moved_training_file_is_recognised_by_its_columns(shell, trained_run):
    shutil.move("train.csv", "moved.csv")
    assert "columns of the training data" in shell.expect_error(*PREDICT, "output=moved.csv")


def test_predictions_may_be_written_twice_into_the_run_directory_and_keep_the_mode(
    shell, trained_run
):
    assert shell.run(*PREDICT, "output=run/scored.csv").status == 0
    Path("run/scored.csv").chmod(0o640)
    scored = shell.run(*PREDICT, "output=run/scored.csv", "keep=x")
    assert [row["x"] for row in scored.read_rows("run/scored.csv")] == ["0", "1"]
    assert stat.S_IMODE(Path("run/scored.csv").stat().st_mode) == 0o640


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_predictions_are_written_through_a_link(shell, trained_run, create_link):
    write_file("target.csv")
    create_link("target.csv", "link.csv")
    scored = shell.run(*PREDICT, "output=link.csv")
    assert [float(row["p_1"]) for row in scored.read_rows("target.csv")] == pytest.approx(
        [0.25, 0.75]
    )
    assert Path("link.csv").samefile("target.csv")


def test_predictions_are_written_through_a_pipe(shell, trained_run):
    os.mkfifo("pipe")
    descriptor = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    try:
        assert shell.run(*PREDICT, "output=pipe").status == 0
        lines = os.read(descriptor, 4096).decode().splitlines()
    finally:
        os.close(descriptor)
    assert lines[0] == "prediction,p_0,p_1" and len(lines) == 3 and Path("pipe").is_fifo()


def test_terminal_escapes_in_column_names_are_escaped(shell):
    name = "x\x1b[2J\x1b]0;title\x07\x9b"
    run = shell.train(*shell.write_table(T, header=f"{name},y"))
    log = (run.directory / "train.log").read_text()
    message = shell.expect_error("predict", f"run={run.directory}", "input=table.csv", "keep=nope")
    unknown = shell.expect_error("train", "data.path=table.csv", "data.target=nope")
    for text in run.stdout, log, message, unknown:
        assert "x\\x1b[2J" in text and not set(text) & set("\x1b\x07\x9b")
