"""Time the path from a large CSV to a saved model, against pandas and scikit-learn."""

import math
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from scipy.special import expit

from benchmarks import pandas_pipeline, process
from benchmarks.cache import CACHE_DIRECTORY, hash_sources
from benchmarks.markdown import format_megabytes, format_seconds, format_table
from benchmarks.objective import GAP, compute_objective
from benchmarks.tolerance_search import get_tolerance, search_tolerance
from benchmarks.trials import Trial
from benchmarks.workloads import Problem, compute_zipf_probabilities

ROWS = 1_000_000
BLOCK_ROWS = 250_000
LEVELS = {"plan": 3, "channel": 5, "payment": 6, "device": 12, "job": 25, "region": 50, "city": 200}


def run_benchmark(repeat_count: int, size: float) -> str:
    rows = round(ROWS * size)
    path = write_customers(rows)
    solver, tol, optimum = _find_fastest_solver(path)
    with TemporaryDirectory() as temporary_path:
        script = sys.executable, "-m", pandas_pipeline.__name__
        command = *script, str(path), solver, repr(tol), f"{temporary_path}/model.joblib"
        peer_result = min(
            process.repeat_after_warm_up(lambda: process.measure_command(command), repeat_count)
        )
    ours, objective = min(
        process.repeat_after_warm_up(lambda: _measure_training(path), repeat_count)
    )
    no_plots, _ = min(_measure_training(path, "report.plots=false") for _ in range(repeat_count))
    tenfold_path = write_customers(10 * rows)
    tenfold, _ = min(_measure_training(tenfold_path) for _ in range(min(repeat_count, 2)))

    def format_row(name: str, rows: int, cost: process.ProcessCost, note: str) -> tuple[str, ...]:
        return (
            name,
            f"{rows:,}",
            format_seconds(cost.seconds),
            format_megabytes(cost.peak_bytes),
            note,
        )

    def compare_with_peer(cost: process.ProcessCost) -> str:
        memory = cost.peak_bytes / peer_result.peak_bytes
        return (
            f"**{peer_result.seconds / cost.seconds:.1f}x** the speed, {memory:.2f} of the memory"
        )

    lines = [
        format_row(f"pandas, scikit-learn ({solver}, {tol:.0e})", rows, peer_result, ""),
        format_row("torchlogreg", rows, ours, compare_with_peer(ours)),
        format_row(
            "torchlogreg, `report.plots=false`", rows, no_plots, compare_with_peer(no_plots)
        ),
        format_row(
            "torchlogreg", 10 * rows, tenfold, f"{tenfold.seconds / ours.seconds:.1f}x the time"
        ),
    ]
    difference = (objective - optimum) / optimum
    mismatch_note = "" if abs(difference) <= GAP else " **These are not the same fit.**"
    return (
        format_table(("Whole process", "Rows", "Time", "Peak memory", "Comparison"), lines)
        + f"\n\nThe file has {format_megabytes(path.stat().st_size)}. Our objective differs "
        f"from the optimum of the pipeline's by {difference:.0e}, relative.{mismatch_note}"
    )


def write_customers(rows: int) -> Path:
    """Write a CSV of seven numbers, a flag, seven categories and the target, unless cached."""
    path = CACHE_DIRECTORY / f"customers-{rows}-{hash_sources(__file__)}.csv"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        with temporary_path.open("wb") as file:
            for start in range(0, rows, BLOCK_ROWS):
                block = _generate_block(np.random.default_rng(start), min(BLOCK_ROWS, rows - start))
                options = csv.WriteOptions(include_header=start == 0, quoting_style="none")
                csv.write_csv(pa.Table.from_pandas(block), file, options)
        temporary_path.replace(path)
    return path


def _generate_block(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    latent = rng.standard_normal((8, rows)) * 0.87 + rng.standard_normal(rows) * 0.5
    columns = {
        "age": (45 + 12 * latent[0]).clip(18, 95).astype(int),
        "income": np.where(rng.random(rows) < 0.05, np.nan, np.exp(10.6 + 0.6 * latent[1]).round()),
        "balance": (1500 + 2400 * latent[2]).round(2),
        "score": np.where(rng.random(rows) < 0.02, np.nan, (680 + 60 * latent[3]).round()),
        "months": np.exp(3 + 0.7 * latent[4]).astype(int),
        "charge": np.exp(4 + 0.4 * latent[5]).round(2),
        "calls": rng.poisson(np.exp(0.5 * latent[6])),
        "paperless": latent[7] > 0.3,
    }
    effects = np.random.default_rng(1)  # the same in every block
    log_odds = effects.normal(0, 0.5, 8) @ latent - 1.2
    for name, count in LEVELS.items():
        codes = rng.choice(count, rows, p=compute_zipf_probabilities(count, 1.0))
        columns[name] = np.array([f"{name} {level}" for level in range(count)], object)[codes]
        log_odds += effects.normal(0, 0.4, count)[codes]
    columns[pandas_pipeline.TARGET] = np.where(rng.random(rows) < expit(log_odds), "yes", "no")
    return pd.DataFrame(columns)


def _measure_training(path: Path, *overrides: str) -> tuple[process.ProcessCost, float]:
    cost, metrics = process.measure_training(
        "data=file",
        f"data.path={path}",
        f"data.target={pandas_pipeline.TARGET}",
        f"data.split_seed={pandas_pipeline.SPLIT_SEED}",
        *overrides,
    )
    return cost, metrics["fit"]["objective"]


def _find_fastest_solver(path: Path) -> tuple[str, float, float]:
    """Return scikit-learn's fastest solver and tolerance that reach `GAP`, and the optimum."""
    train, _, y, _ = pandas_pipeline.read_and_split(path)
    problem = Problem(pandas_pipeline.build_encoder(train).fit_transform(train), y.to_numpy(int))

    def run_trial(solver: str, tol: float) -> Trial:
        start = time.perf_counter()
        model = pandas_pipeline.build_classifier(solver, tol).fit(problem.X, problem.y)
        elapsed = time.perf_counter() - start
        return Trial(elapsed, compute_objective(problem, model.coef_, model.intercept_))

    optimum = run_trial("newton-cholesky", 1e-10).objective
    fastest = math.inf, "", 0.0
    for solver in ("newton-cholesky", "newton-cg", "lbfgs"):
        search_result = search_tolerance(
            lambda tol, name=solver: run_trial(name, tol), lambda: optimum, fastest[0]
        )
        if search_result.outcome == "reached":
            fastest = min(
                fastest, (search_result.trial.seconds, solver, get_tolerance(search_result.level))
            )
    return *fastest[1:], optimum
