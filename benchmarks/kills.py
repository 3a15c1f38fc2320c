"""SIGKILL at seeded random moments: every resumed run must equal an uninterrupted one, bitwise."""

import io
import multiprocessing
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.markdown import format_table
from torchlogreg.cli.main import run_command
from torchlogreg.data.writers import write_csv
from torchlogreg.runtime.threads import use_torch_threads

KILL_COUNT = 50
ROWS = 20_000
_NO_REPORT = "report.plots=false", "report.html=false"
_CHECKPOINT_EVERY_STEP = "trainer.checkpoint_every=1"
RUNS = {
    "Exact": (*_NO_REPORT, _CHECKPOINT_EVERY_STEP, "features.degree=2"),
    "Exact, with plots and page": (),
    "L1": (*_NO_REPORT, _CHECKPOINT_EVERY_STEP, "features.degree=2", "regularization=l1"),
    "Mini-batch Adam": (
        *_NO_REPORT,
        "trainer.checkpoint_every=2",
        "batch=mini",
        "optimizer=adam",
        "optimizer.tol=0",
        "trainer.epochs=100",
    ),
    "Cross-validated": (
        *_NO_REPORT,
        _CHECKPOINT_EVERY_STEP,
        "regularization.strength=auto",
        "cv.strengths=8",
    ),
    "Streamed": (*_NO_REPORT, _CHECKPOINT_EVERY_STEP, "features.degree=2", "data.stream=true"),
}
PHASES = "In start-up", "Before a checkpoint", "During the fit", "After the model"
_COMPARED_FILES = "model.safetensors", "history.csv", "coefficients.csv"
_TIMEOUT_SECONDS = 120


@dataclass
class KillOutcome:
    # How many kills fell in each phase.
    kills: Counter[str] = field(default_factory=Counter)
    runs: int = 0
    identical: int = 0


def run_benchmark(repeat_count: int, size: float) -> str:
    """Run `size` times `KILL_COUNT` kills. Nothing is timed, so `repeat_count` is unused."""
    kills = max(len(RUNS), round(KILL_COUNT * size))
    random, lines = np.random.default_rng(0), []
    with TemporaryDirectory() as temporary_path:
        data = write_table(Path(temporary_path, "table.csv"), ROWS)
        for index, (name, arguments) in enumerate(RUNS.items()):
            run_kill_count = len(range(index, kills, len(RUNS)))
            outcome = kill_and_resume(
                [*data, *arguments], run_kill_count, Path(temporary_path, "run"), random
            )
            counts = (str(outcome.kills[phase]) for phase in PHASES)
            lines.append(
                (name, str(run_kill_count), *counts, f"{outcome.identical} of {outcome.runs}")
            )
    return format_table(("Run", "Kills", *PHASES, "Runs identical"), lines)


def write_table(path: Path, rows: int) -> tuple[str, str]:
    """Write numbers with missing values, a category and three classes; return the overrides."""
    random = np.random.default_rng(0)
    X, site = random.normal(size=(rows, 16)).round(3), random.integers(6, size=rows)
    logits = X @ random.normal(size=(16, 3)) + np.eye(6, 3)[site] + random.gumbel(size=(rows, 3))
    X[::17, 0] = np.nan
    columns = {f"x{index}": column.copy() for index, column in enumerate(X.T)}
    write_csv(path, columns | {"site": np.array([*"abcdef"])[site], "y": logits.argmax(1)})
    return "data=file", f"data.path={path}"


def kill_and_resume(
    arguments: Sequence[str], kills: int, directory: Path, random: np.random.Generator
) -> KillOutcome:
    """Kill each run up to three times, at random moments within an uninterrupted run's time."""
    initial_arguments = [*arguments, f"hydra.run.dir={directory}"]
    # Children inherit the imports and kernels. OpenMP would hang in them, had it used threads here.
    with use_torch_threads(1):
        _train_quietly(initial_arguments)
    shutil.rmtree(directory)
    start = time.perf_counter()
    _run_to_completion(initial_arguments)
    seconds, expected, outcome = (
        time.perf_counter() - start,
        _read_outputs(directory),
        KillOutcome(),
    )
    while remaining_count := kills - outcome.kills.total():
        shutil.rmtree(directory)
        killed = 0
        for _ in range(min(remaining_count, random.integers(1, 4))):
            if (
                _run_in_child(
                    _get_next_command(initial_arguments, directory), random.random() * seconds
                )
                != -signal.SIGKILL
            ):
                break
            outcome.kills[_get_phase(directory)] += 1
            killed += 1
        if killed:
            _run_to_completion(_get_next_command(initial_arguments, directory))
            outcome.runs += 1
            outcome.identical += _read_outputs(directory) == expected
    shutil.rmtree(directory)
    return outcome


def _get_next_command(initial_arguments: list[str], directory: Path) -> list[str]:
    return (
        initial_arguments if _get_phase(directory) == PHASES[0] else [f"trainer.resume={directory}"]
    )


def _get_phase(directory: Path) -> str:
    marker_patterns = ".hydra/overrides.yaml", "checkpoints/epoch-*", "model.safetensors"
    return PHASES[sum(any(directory.glob(pattern)) for pattern in marker_patterns)]


def _read_outputs(directory: Path) -> tuple[list[bytes], list[Path]]:
    """Return the compared files' bytes and all paths but checkpoints, to expose leftover files."""
    names = sorted(path for path in directory.rglob("*") if not path.name.startswith("epoch-"))
    return [(directory / name).read_bytes() for name in _COMPARED_FILES], names


def _run_to_completion(arguments: Sequence[str]) -> None:
    if status := _run_in_child(arguments, _TIMEOUT_SECONDS):
        raise RuntimeError(f"train {' '.join(arguments)} ended with status {status}")


def _run_in_child(arguments: Sequence[str], kill_after: float) -> int | None:
    child = multiprocessing.get_context("fork").Process(target=_train_quietly, args=[arguments])
    child.start()
    child.join(kill_after)
    child.kill()
    child.join()
    return child.exitcode


def _train_quietly(arguments: Sequence[str]) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as error_output:
        status = run_command(["train", *arguments])
    if status:
        sys.exit(error_output.getvalue())
