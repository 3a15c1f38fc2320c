"""Help, and the first run after an install, when no kernel is compiled and no font is listed."""

import sys
from contextlib import chdir
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import process
from benchmarks.features.inputs import generate_orders, save_frame
from benchmarks.markdown import format_seconds, format_table


def _time_first_two_runs(*arguments: str) -> list[str]:
    with TemporaryDirectory() as empty_cache:
        python = (
            "env",
            f"NUMBA_CACHE_DIR={empty_cache}",
            f"MPLCONFIGDIR={empty_cache}",
            sys.executable,
        )
        return [
            format_seconds(process.measure_training(*arguments, python=python)[0].seconds)
            for _ in range(2)
        ]


def run_benchmark(repeat_count: int, size: float) -> str:
    command = sys.executable, "scripts/train.py", "--help"
    help_cost = min(
        process.repeat_after_warm_up(lambda: process.measure_command(command), repeat_count)
    )
    rows = max(200, round(20_000 * size))
    with TemporaryDirectory() as temporary_path, chdir(temporary_path):
        path = save_frame(generate_orders(np.random.default_rng(0), rows), ".csv")
        runs = {
            "`model=softmax data=digits`": ("model=softmax", "data=digits"),
            f"A CSV of {rows:,} rows, with categories": (f"data.path={path}",),
            "`data=digits batch=mini`": ("data=digits", "batch=mini"),
        }
        lines = [(name, *_time_first_two_runs(*arguments)) for name, arguments in runs.items()]
    headings = "Whole process", "First run", "Later runs"
    return format_table(headings, [("`--help`", "", format_seconds(help_cost.seconds)), *lines])
