"""The analyses of published studies against R, on the same rows. `Rscript` must be on PATH."""

import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.markdown import format_seconds, format_table
from benchmarks.studies.study import Study, time_in_r, time_torchlogreg

# Modules of this package that define a list `STUDIES`.
MODULES = ("term_tests", "designs", "validation")
ROW_COUNTS = (1_000, 100_000)
HEADINGS = ("Analysis", "Rows", "R", "torchlogreg", "Speed-up", "Estimates differ by")


def list_studies() -> list[Study]:
    return [study for name in MODULES for study in import_module(f"{__name__}.{name}").STUDIES]


def measure_study(study: Study, row_count: int, repeat_count: int) -> list[str]:
    """Return one row of the table."""
    rows = study.make_rows(row_count, np.random.default_rng(0))
    ours = time_torchlogreg(study, rows, repeat_count)
    with tempfile.TemporaryDirectory() as directory:
        peer = time_in_r(study, rows, repeat_count, Path(directory))
    bound, difference = "over ", ""
    if peer.estimates is not None:
        bound, difference = "", f"{np.abs(ours.estimates - peer.estimates).max():.0e}"
    seconds = bound + format_seconds(peer.seconds), format_seconds(ours.seconds)
    speed_up = f"{bound}{peer.seconds / ours.seconds:.1f}x"
    return [study.name, f"{len(rows):,}", *seconds, speed_up, difference]


def run_benchmark(repeat_count: int, size: float) -> str:
    row_counts = [max(200, round(count * size)) for count in ROW_COUNTS]
    lines = [measure_study(s, count, repeat_count) for s in list_studies() for count in row_counts]
    return format_table(HEADINGS, lines)
