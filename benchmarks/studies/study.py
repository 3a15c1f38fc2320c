"""One analysis in torchlogreg and in R, and how each side is timed."""

import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# For one call in R. A slower call is reported as a lower bound.
R_TIMEOUT_SECONDS = 40
# Either side repeats a call until it has taken this long in all, and reports the fastest call.
_MIN_TOTAL_SECONDS = 0.5
# A side whose calls have taken this long is not repeated further.
_MAX_TOTAL_SECONDS = 4
_WARM_UP_ROWS = 500


@dataclass(frozen=True)
class Study:
    name: str
    # Takes the row count and a seeded generator.
    make_rows: Callable[[int, np.random.Generator], pd.DataFrame]
    # Returns the estimates that are compared with R's.
    analyze: Callable[[pd.DataFrame], Any]
    r_packages: tuple[str, ...]
    # The body of an R function of the data frame `rows`, in which text columns are factors. It
    # returns the same estimates as `analyze`, in the same order.
    r_code: str


class Timing(NamedTuple):
    seconds: float
    # None after a timeout.
    estimates: Any


def time_torchlogreg(study: Study, rows: pd.DataFrame, repeat_count: int) -> Timing:
    study.analyze(rows[:_WARM_UP_ROWS])
    times: list[float] = []
    while sum(times) < (_MAX_TOTAL_SECONDS if len(times) < repeat_count else _MIN_TOTAL_SECONDS):
        start = time.perf_counter()
        estimates = study.analyze(rows)
        times.append(time.perf_counter() - start)
    return Timing(min(times), np.asarray(estimates, float).ravel())


def time_in_r(study: Study, rows: pd.DataFrame, repeat_count: int, directory: Path) -> Timing:
    """Time `study.r_code` inside R, without start-up, imports and the read of `rows`."""
    if (program := shutil.which("Rscript")) is None:
        raise SystemExit("This benchmark needs Rscript on PATH; see docs/performance.md.")
    rows.to_csv(directory / "rows.csv", index=False)
    imports = "".join(f"suppressMessages(library({name}))\n" for name in study.r_packages)
    code = f"{imports}analyze <- function(rows) {{\n{study.r_code}\n}}\n"
    (directory / "analysis.R").write_text(code, "utf-8")
    settings = repeat_count, _WARM_UP_ROWS, _MIN_TOTAL_SECONDS, _MAX_TOTAL_SECONDS
    command = [program, str(Path(__file__).with_name("time_analysis.R")), *map(str, settings)]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        process.stdout.readline()  # The script prints a line after its warm-up.
        try:
            process.wait(R_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            if not (directory / "result.txt").exists():
                return Timing(R_TIMEOUT_SECONDS, None)
    if not (directory / "result.txt").exists():
        raise SystemExit(f"R failed on {study.name}.")
    seconds, *estimates = np.loadtxt(directory / "result.txt")
    return Timing(seconds, np.array(estimates))
