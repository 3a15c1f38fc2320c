"""The README's first command as a whole process, plots included."""

from benchmarks import process
from benchmarks.markdown import format_megabytes, format_seconds, format_table

OVERRIDES = "model=softmax", "data=digits"


def run_benchmark(repeat_count: int, size: float) -> str:
    runs = process.repeat_after_warm_up(lambda: process.measure_training(*OVERRIDES), repeat_count)
    cost, metrics = min(runs, key=lambda run: run[0])
    row = (
        f"`python scripts/train.py {' '.join(OVERRIDES)}`",
        format_seconds(cost.seconds),
        format_seconds(metrics["fit"]["seconds"]),
        format_megabytes(cost.peak_bytes),
    )
    return format_table(("Command", "Whole process", "Of which fitting", "Peak memory"), [row])
