"""Signals, kills, full disks and read-only directories lose and corrupt no data."""

import errno
import os
import resource
import shlex
import shutil
import signal
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
from cases import T
from saved_runs import FIXTURES, write_fixture_table

from benchmarks import kills
from torchlogreg.cli import train
from torchlogreg.pipeline import pipeline, search
from torchlogreg.runtime.threads import use_torch_threads

NO_REPORTS = "report.plots=false", "report.html=false"
ADAM = "batch=mini", "batch.size=16", "optimizer=adam", "optimizer.lr=0.05", "optimizer.tol=0"


def read_fit_outputs(directory):
    return [Path(directory, name).read_bytes() for name in ("model.safetensors", "history.csv")]


def parse_printed_command(result):
    return shlex.split(result.stderr.rpartition("with: torchlogreg ")[2])


def raise_signal_before(patch, owner, name, signal_number):
    original = getattr(owner, name)

    def wrapper(*arguments, **options):
        signal.raise_signal(signal_number)
        return original(*arguments, **options)

    patch.setattr(owner, name, wrapper)


def call_at_epoch(patch, epoch, action):
    def callback(record, limit):
        if record["epoch"] == epoch:
            action()

    patch.setattr(pipeline, "show_progress_bar", lambda: nullcontext(callback))


@contextmanager
def limit_file_size(size):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.parametrize("saved", sorted(FIXTURES.glob("checkpoint_*")), ids=lambda path: path.name)
def test_runs_of_every_checkpoint_format_resume(shell, saved):
    write_fixture_table("table.csv")
    shutil.copytree(saved, "run")
    resumed = shell.train("trainer.resume=run", "trainer.epochs=20")
    history = resumed.read_rows("run/history.csv")
    # The values stored in the checkpoints.
    first_losses = {"exact": 0.39623506521818386, "gradient": 0.5959145228679604}
    assert float(history[0]["loss"]) == first_losses[saved.name.rpartition("_")[2]]
    assert [int(row["epoch"]) for row in history] == list(range(1, len(history) + 1))
    arguments = "data=file", "data.path=table.csv", "data.weight=weight", "trainer.epochs=20"
    uninterrupted = shell.train(*arguments, *(ADAM if "gradient" in saved.name else ()))
    for actual, expected in zip(
        resumed.read_rows("run/coefficients.csv"),
        uninterrupted.read_rows("coefficients.csv"),
        strict=True,
    ):
        assert float(actual["coefficient"]) == pytest.approx(
            float(expected["coefficient"]), abs=1e-7
        )


def test_a_format_1_checkpoint_detects_changed_data(shell):
    write_fixture_table("table.csv")
    Path("table.csv").write_text(Path("table.csv").read_text().replace("1.75,", "1.5,"))
    shutil.copytree(FIXTURES / "checkpoint_1_exact", "run")
    assert "data changed" in shell.expect_error("train", "trainer.resume=run")


def test_a_run_resumes_streamed_and_then_in_memory(shell):
    arguments = kills.write_table(Path("table.csv"), 300)
    run = shell.train(*arguments, "trainer.epochs=1")
    shell.train(f"trainer.resume={run.directory}", "trainer.epochs=2", "data.stream=true")
    shell.train(f"trainer.resume={run.directory}", "trainer.epochs=50", "data.stream=false")
    assert run.metrics["fit"]["status"] == "converged"
    assert run.metrics["fit"]["objective"] == pytest.approx(
        shell.train(*arguments).metrics["fit"]["objective"], rel=1e-9
    )


def test_the_command_printed_in_each_phase_finishes_the_run(shell, monkeypatch):
    arguments = (
        *shell.write_table(T),
        *NO_REPORTS,
        "regularization.strength=auto",
        "cv.strengths=2",
        "cv.folds=2",
    )
    phases = [
        (train, "_start_single_job", signal.SIGTERM),
        (pipeline.Pipeline, "prepare_data", signal.SIGINT),
        (search.PathSearch, "select_penalty", signal.SIGTERM),
        (pipeline.Pipeline, "write_report", signal.SIGINT),
    ]
    command, directory_counts = ["train", *arguments], []
    for owner, name, signal_number in phases:
        with monkeypatch.context() as patch:
            raise_signal_before(patch, owner, name, signal_number)
            interrupted = shell.run(*command)
        assert interrupted.status == 128 + signal_number
        command = parse_printed_command(interrupted)
        directory_counts.append(len(list(Path("outputs").iterdir())))
    assert directory_counts == [0, 1, 1, 1] and shell.run(*command).status == 0
    (directory,) = Path("outputs").iterdir()
    assert read_fit_outputs(directory) == read_fit_outputs(shell.train(*arguments).directory)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_sigterm_saves_its_epoch_and_tensorboard_gets_each_once(shell, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    arguments = (
        *shell.write_table(T),
        *NO_REPORTS,
        *ADAM,
        "trainer.epochs=6",
        "report.tensorboard=true",
    )
    with monkeypatch.context() as patch:
        # Twice, as `timeout` sends it.
        call_at_epoch(patch, 3, lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
        interrupted = shell.run("train", *arguments)
    assert interrupted.status == 143
    assert [path.stem for path in interrupted.directory.glob("checkpoints/*")] == [
        "epoch-000000003"
    ]
    assert shell.run(*parse_printed_command(interrupted)).status == 0
    events = (
        reader.EventAccumulator(str(interrupted.directory / "tensorboard")).Reload().Scalars("loss")
    )
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]


def test_a_library_that_turns_a_signal_into_its_own_error(shell, monkeypatch):
    def raise_runtime_error(request):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise RuntimeError("Query interrupted") from None

    monkeypatch.setattr(pipeline.Pipeline, "prepare_data", raise_runtime_error)
    interrupted = shell.run("train", *shell.write_table(T))
    assert interrupted.status == 143 and "trainer.resume" in interrupted.stderr


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(shell, tmp_path):
    data = kills.write_table(tmp_path / "table.csv", 300)
    arguments = *data, *kills.RUNS["Mini-batch Adam"]
    with use_torch_threads(1):
        outcome = kills.kill_and_resume(arguments, 3, tmp_path / "run", np.random.default_rng(0))
    assert outcome.kills.total() == 3 and outcome.identical == outcome.runs > 0


@pytest.mark.parametrize("existing_path", ["", ".hydra", ".hydra/config.yaml"])
def test_a_run_killed_before_its_settings_were_saved(shell, existing_path):
    Path("run", existing_path.removesuffix("config.yaml")).mkdir(parents=True)
    Path("run", existing_path).touch()
    assert "Repeat the command that started it" in shell.expect_error("train", "trainer.resume=run")


def test_a_full_disk_names_the_file_and_the_run_resumes(shell):
    arguments = (
        *shell.write_table(T),
        *NO_REPORTS,
        *ADAM,
        "trainer.epochs=60",
        "trainer.checkpoint_every=5",
    )
    with limit_file_size(6000):
        interrupted = shell.run("train", *arguments)
    error, remedy = interrupted.stderr.splitlines()
    assert interrupted.status == 2 and remedy.startswith("Free some disk space")
    assert "checkpoints/epoch-0000000" in error and os.strerror(errno.EFBIG) in error
    assert len(list(interrupted.directory.glob("checkpoints/*"))) == 2

    (interrupted.directory / "train.log").write_text("." * 100_000)
    (interrupted.directory / "checkpoints" / ".0a1b.torchlogreg-partial").touch()
    with limit_file_size(100_000):
        resumed = shell.run(*parse_printed_command(interrupted))
    (warning,) = resumed.stderr.splitlines()
    assert resumed.status == 0 and "train.log is incomplete" in warning
    assert not list(interrupted.directory.rglob("*partial"))
    assert read_fit_outputs(interrupted.directory) == read_fit_outputs(
        shell.train(*arguments).directory
    )


@pytest.mark.parametrize("path", ["run", "run/checkpoints"])
def test_a_read_only_directory_is_rejected_before_training(shell, monkeypatch, path):
    def raise_read_only(dir, original=tempfile.TemporaryFile, **options):
        if dir == Path(path).absolute():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return original(dir=dir, **options)

    shutil.copytree(FIXTURES / "checkpoint_1_exact", "run")
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only)
    message = shell.expect_error("train", "trainer.resume=run")
    assert f"Cannot write to {path}: Read-only" in message and "resume the copy" in message
