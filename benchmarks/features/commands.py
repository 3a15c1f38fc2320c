"""Benchmarks from a file to a saved model: formats, reports, sweeps and whole processes."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarks import pandas_pipeline, process
from benchmarks.features import command_line, inputs, scripts
from benchmarks.features.command_line import NO_REPORT
from benchmarks.features.definition import (
    Evaluation,
    FeatureBenchmark,
    Implementation,
    TimedResult,
    TimingLimits,
)
from benchmarks.features.inputs import Generator, generate_orders, save_frame
from benchmarks.objective import compute_objective
from benchmarks.workloads import Problem

SCRIPT = "pandas, scikit-learn"
WHOLE_PROCESS = TimingLimits(timeout=15, warm_up_count=0, max_call_count=1)


def _evaluate_metrics(path: Path, fit: dict) -> Evaluation:
    return Evaluation(fit["objective"], fit["status"])


def _build_command(*arguments: str) -> Implementation:
    def call(path: Path, tol: None) -> dict:
        return command_line.read_fit_metrics(command_line.train(path, *arguments))

    return Implementation("torchlogreg", call, _evaluate_metrics)


def _run_sweep(path: Path, tol: None) -> None:
    command_line.train(path, "-m", f"regularization.C={','.join(map(str, scripts.CS))}", *NO_REPORT)


def _measure_our_process(path: Path, tol: None) -> TimedResult:
    cost, metrics = process.measure_training(f"data.path={path}")
    return TimedResult(metrics["fit"], *cost)


def _measure_peer_process(path: Path, tol: None) -> TimedResult:
    arguments = str(path), scripts.SOLVER, "1e-4", str(Path(scripts.MODEL).absolute())
    return TimedResult(
        None, *process.measure_command([sys.executable, "-m", pandas_pipeline.__name__, *arguments])
    )


def _build_script(
    call: Callable, split: Callable = pandas_pipeline.read_and_split
) -> Implementation:
    """Wrap `call`, a script that saves its scikit-learn pipeline to `scripts.MODEL`."""

    def evaluate(path: Path, result: Any) -> Evaluation:
        model, (train, _, y, _) = joblib.load(scripts.MODEL), split(path)
        problem = Problem(model[:-1].transform(train), np.asarray(y, int))
        return Evaluation(compute_objective(problem, model[-1].coef_, model[-1].intercept_))

    return Implementation(SCRIPT, call, evaluate, tolerance=1e-4)


def build_file_generator(
    suffix: str, generate_inputs: Callable = generate_orders
) -> Callable[[Generator, int], Path]:
    return lambda rng, rows: save_frame(generate_inputs(rng, rows), suffix)


def _generate_complete_orders(rng: Generator, rows: int) -> Any:
    return generate_orders(rng, rows, shops=10).fillna(0)


def _define_run(
    name: str, generate_inputs: Callable, usual_count: int, peer: Implementation, **options: Any
) -> FeatureBenchmark:
    shape, ours = (
        options.pop("shape", "× 13"),
        options.pop("implementation", _build_command(*NO_REPORT)),
    )
    return FeatureBenchmark(
        name,
        options.pop("interface", "command"),
        generate_inputs,
        usual_count,
        shape,
        ours,
        peer,
        **options,
    )


_CSV, _PIPELINE = build_file_generator(".csv"), _build_script(scripts.train_from_table)
_ARRAYS = _build_script(scripts.train_from_arrays, scripts.split_arrays)

ROWS = [
    _define_run("file CSV", _CSV, 50_000, _PIPELINE),
    _define_run("file CSV, gzip", build_file_generator(".csv.gz"), 15_000, _PIPELINE),
    _define_run("file Excel", build_file_generator(".xlsx"), 2000, _PIPELINE),
    _define_run("file Parquet", build_file_generator(".parquet"), 50_000, _PIPELINE),
    _define_run(
        "file LIBSVM",
        lambda rng, rows: inputs.save_libsvm(inputs.generate_clicks(rng, rows)),
        10_000,
        _ARRAYS,
        shape="× 20,000",
    ),
    _define_run(
        "file npz",
        lambda rng, rows: inputs.save_npz(inputs.generate_numeric(rng, rows)),
        50_000,
        _ARRAYS,
        shape="× 40",
    ),
    _define_run(
        "100,000-level category",
        build_file_generator(".parquet", inputs.generate_many_levels),
        30_000,
        _build_script(partial(scripts.train_from_table, solver="newton-cg")),
        shape="× 13, 10,000 levels",
        implementation=_build_command("data.categorical=shop", *NO_REPORT),
    ),
    _define_run(
        "report",
        _CSV,
        20_000,
        replace(_build_script(scripts.train_with_plots), name=f"{SCRIPT}, matplotlib"),
        implementation=_build_command(),
    ),
    _define_run(
        "sweep, 6 jobs",
        _CSV,
        10_000,
        Implementation("GridSearchCV", scripts.run_grid_search),
        implementation=Implementation("torchlogreg", _run_sweep),
    ),
    _define_run(
        "strength=auto",
        _CSV,
        4000,
        Implementation("LogisticRegressionCV", scripts.run_cross_validation),
        implementation=_build_command("regularization.strength=auto", *NO_REPORT),
    ),
    _define_run(
        "experiment=inference",
        build_file_generator(".csv", _generate_complete_orders),
        20_000,
        Implementation(
            "pandas, statsmodels", scripts.write_odds_ratios, lambda path, loss: Evaluation(loss)
        ),
        implementation=_build_command("experiment=inference", *NO_REPORT),
        min_count=2000,
    ),
    _define_run(
        "train, whole process",
        _CSV,
        50_000,
        replace(_build_script(_measure_peer_process), tolerance=None),
        implementation=Implementation("torchlogreg", _measure_our_process, _evaluate_metrics),
        interface="process",
        limits=WHOLE_PROCESS,
    ),
]
