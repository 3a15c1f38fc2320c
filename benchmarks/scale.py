"""A file streamed against one in memory, and two processes against one."""

import sys
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet

from benchmarks import process
from benchmarks.features.inputs import generate_numeric, generate_orders, save_frame
from benchmarks.markdown import format_megabytes, format_seconds, format_table

FILE_BYTES, ROW_BYTES, COPIES = 5e9, 90, 50
ROWS, COLUMNS, CLASSES = 500_000, 300, 100
ONE_THREAD = "env", "OMP_NUM_THREADS=1", sys.executable
TWO_RANKS = (
    *ONE_THREAD,
    *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
    "--nproc-per-node=2",
)
HEADINGS = "Whole command", "Fit alone", "Peak memory", "Objective"


class RunCost(NamedTuple):
    seconds: float
    peak_bytes: int
    fit_seconds: float
    objective: float
    status: str

    @property
    def cells(self) -> tuple[str, ...]:
        status_suffix = "" if self.status == "converged" else f" ({self.status})"
        times = format_seconds(self.seconds), format_seconds(self.fit_seconds)
        return *times, format_megabytes(self.peak_bytes), f"{self.objective:.9f}{status_suffix}"

    def describe_difference(self, other: "RunCost") -> str:
        return f"the objectives differ by {abs(self.objective / other.objective - 1):.0e}, relative"


def run_benchmark(repeat_count: int, size: float) -> str:
    """Time each command once; `repeat_count` is unused."""
    with TemporaryDirectory() as temporary_path, chdir(temporary_path):
        return f"{_compare_streaming(size)}\n\n{_compare_ranks(size)}"


def _measure_training(
    path: Path, *arguments: str, python: Sequence[str] = (sys.executable,)
) -> RunCost:
    cost, metrics = process.measure_training(f"data.path={path}", *arguments, python=python)
    run = RunCost(*cost, *(metrics["fit"][key] for key in ("seconds", "objective", "status")))
    print(
        f"{format_megabytes(path.stat().st_size):>9}", *arguments, *run.cells, sep="  ", flush=True
    )
    return run


def _write_copies(block: Path, copies: int) -> Path:
    header, rows = block.read_bytes().split(b"\n", 1)
    path = block.with_stem(f"{copies}-copies")
    with path.open("wb") as file:
        file.writelines([header, b"\n", *[rows] * copies])
    return path


def _compare_streaming(size: float) -> str:
    rows = max(500, round(FILE_BYTES * size / COPIES / ROW_BYTES))
    block = save_frame(generate_orders(np.random.default_rng(0), rows), ".csv")
    baseline = _measure_training(
        block, "data.stream=true"
    )  # Fills the caches of kernels and fonts.
    lines, sentences, peaks, required_bytes = [], [], [], 0
    for copies in (COPIES // 10, COPIES):
        path = _write_copies(block, copies)
        file = format_megabytes(path.stat().st_size)
        streamed = _measure_training(path, "data.stream=true")
        peaks.append(streamed.peak_bytes)
        lines.append(("Streamed", file, f"{copies * rows:,}", *streamed.cells))
        if required_bytes < 0.7 * psutil.virtual_memory().available:
            in_memory = _measure_training(path, "data.stream=false")
            required_bytes = baseline.peak_bytes + 10 * (in_memory.peak_bytes - baseline.peak_bytes)
            lines.append(("In memory", file, f"{copies * rows:,}", *in_memory.cells))
            sentences.append(
                f"At {file}, streaming takes {streamed.seconds / in_memory.seconds:.2f} times "
                f"as long ({streamed.fit_seconds / in_memory.fit_seconds:.2f} for the fit "
                f"alone), and {streamed.describe_difference(in_memory)}."
            )
        else:
            sentences.append(
                f"At {file} there is too little memory to try a run that holds it all."
            )
        path.unlink()
    sentences.append(
        f"Ten times the rows take {peaks[1] / peaks[0]:.2f} times the memory, streamed."
    )
    return "\n".join(
        [format_table(("CSV, 13 columns", "File", "Rows", *HEADINGS), lines), "", *sentences]
    )


def _write_embeddings(rows: int) -> Path:
    task = generate_numeric(
        np.random.default_rng(0), rows, COLUMNS, CLASSES, logit_std=4, scale_decades=0.3
    )
    columns = np.ascontiguousarray(task.X.T, np.float32)
    frame = pa.table({f"x{k}": column for k, column in enumerate(columns)} | {"y": task.y})
    path = Path(f"{rows}-embeddings.parquet").absolute()
    parquet.write_table(frame, path, row_group_size=max(1, rows // 20), use_dictionary=False)
    return path


def _compare_ranks(size: float) -> str:
    rows, arguments = max(2000, round(ROWS * size)), ("model=softmax", "report.plots=false")
    _measure_training(_write_embeddings(2000), *arguments)  # Fills the cache of kernels.
    path = _write_embeddings(rows)
    one_rank, two_ranks = (
        _measure_training(path, *arguments, python=python) for python in (ONE_THREAD, TWO_RANKS)
    )
    lines = [
        ("One process, one thread", *one_rank.cells),
        ("Two ranks, one thread each", *two_ranks.cells),
    ]
    return (
        format_table((f"Parquet, {rows:,} × {COLUMNS}, {CLASSES} classes", *HEADINGS), lines)
        + f"\n\nTwo ranks fit **{one_rank.fit_seconds / two_ranks.fit_seconds:.2f}x** as fast, "
        f"and finish the command {one_rank.seconds / two_ranks.seconds:.2f}x as fast; "
        f"{two_ranks.describe_difference(one_rank)}.\n"
        "Their peak memory is that of the larger rank."
    )
