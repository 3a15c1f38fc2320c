"""A sweep over C on digits against one run, each as a whole process with its default outputs."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import process
from benchmarks.markdown import format_megabytes, format_seconds, format_table

JOB_COUNT = 20


def _measure_sweep(job_count: int) -> process.ProcessCost:
    values = ",".join(f"{C:.3g}" for C in np.geomspace(0.001, 100, job_count))
    with TemporaryDirectory() as temporary_path:
        arguments = "-m", "data=digits", f"regularization.C={values}"
        directory = f"hydra.sweep.dir={Path(temporary_path, 'sweep')}"
        return process.measure_command([sys.executable, "scripts/train.py", *arguments, directory])


def run_benchmark(repeat_count: int, size: float) -> str:
    job_count = max(2, round(JOB_COUNT * size))
    single_run = min(
        process.repeat_after_warm_up(
            lambda: process.measure_training("data=digits")[0], repeat_count
        )
    )
    costs = {
        "One run": single_run,
        f"A sweep of {job_count} jobs": min(_measure_sweep(job_count) for _ in range(repeat_count)),
    }
    rows = [
        (
            name,
            format_seconds(elapsed),
            f"{elapsed / single_run.seconds:.1f}x",
            format_megabytes(peak),
        )
        for name, (elapsed, peak) in costs.items()
    ]
    return format_table(("Digits", "Whole process", "Against one run", "Peak memory"), rows)
