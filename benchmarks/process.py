"""Time and peak memory of a command, from its start to its exit."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class ProcessCost(NamedTuple):
    seconds: float
    peak_bytes: int


def measure_command(command: Sequence[str]) -> ProcessCost:
    # Linux counts a parent's memory in its child's peak, so a small process starts the command.
    timer = [sys.executable, "-m", __spec__.name, *command]
    return ProcessCost(*json.loads(subprocess.check_output(timer, cwd=ROOT)))


def measure_training(
    *overrides: str, python: Sequence[str] = (sys.executable,)
) -> tuple[ProcessCost, dict]:
    """Run scripts/train.py with the interpreter command `python`; return its cost and metrics."""
    with TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path, "run")
        cost = measure_command(
            [*python, "scripts/train.py", *overrides, f"hydra.run.dir={directory}"]
        )
        return cost, json.loads((directory / "metrics.json").read_text("utf-8"))


def repeat_after_warm_up(measure: Callable, repeat_count: int) -> list:
    """Return the results of `repeat_count` calls, after one call that fills the caches."""
    return [measure() for _ in range(repeat_count + 1)][1:]


if __name__ == "__main__":
    start = time.perf_counter()
    completed = subprocess.run(sys.argv[1:], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if completed.returncode:
        sys.exit(completed.stdout + completed.stderr)
    print(json.dumps([seconds, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
