"""Benchmarks of scoring new rows with a fitted model."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks import pandas_scoring, process
from benchmarks.features import command_line, scripts
from benchmarks.features.commands import SCRIPT, WHOLE_PROCESS
from benchmarks.features.definition import (
    FeatureBenchmark,
    Implementation,
    TimedResult,
    TimingLimits,
)
from benchmarks.features.inputs import Generator, generate_numeric, generate_orders, save_frame
from benchmarks.features.task import Task
from benchmarks.pandas_pipeline import TARGET

TRAINING_ROWS = 3001  # unlike any size, since files are named by their rows


class ScoringInputs(NamedTuple):
    training_file: Path
    frame: pd.DataFrame


def _generate_scoring_inputs(rng: Generator, rows: int) -> ScoringInputs:
    frame = generate_orders(rng, TRAINING_ROWS + rows)
    new_rows = frame[TRAINING_ROWS:].drop(columns=TARGET).reset_index(drop=True)
    return ScoringInputs(save_frame(frame[:TRAINING_ROWS], ".csv"), new_rows)


def _train_our_model(scoring: ScoringInputs) -> Path:
    return command_line.train(scoring.training_file, *command_line.NO_REPORT)


def _train_peer_model(scoring: ScoringInputs) -> Path:
    scripts.train_from_table(scoring.training_file, 1e-4)
    return Path(scripts.MODEL).absolute()


def _load_model(directory: Path) -> Any:
    from torchlogreg import load

    return load(directory)


def _build_load_benchmark(
    name: str, usual_count: int, convert_rows: Callable, our_call: Callable, peer_call: Callable
) -> FeatureBenchmark:
    """`our_call` and `peer_call` take a loaded model and the result of `convert_rows`."""
    our_implementation = Implementation(
        "torchlogreg",
        lambda inputs, tol: our_call(*inputs),
        prepare=lambda scoring: (
            _load_model(_train_our_model(scoring)),
            convert_rows(scoring.frame),
        ),
    )
    peer = Implementation(
        "scikit-learn pipeline",
        lambda inputs, tol: peer_call(*inputs),
        prepare=lambda scoring: (
            joblib.load(_train_peer_model(scoring)),
            convert_rows(scoring.frame),
        ),
    )
    return FeatureBenchmark(
        name,
        "`load`",
        _generate_scoring_inputs,
        usual_count,
        "× 13",
        our_implementation,
        peer,
        min_count=1,
    )


def _predict_batch(model: Any, rows: Any) -> Any:
    return model.predict_proba(rows)


def _predict_each(model: Any, rows: Any) -> list:
    return [model.predict_proba(row) for row in rows]


def _predict_each_as_frame(model: Any, rows: list[dict]) -> list:
    return _predict_each(model, (pd.DataFrame([row]) for row in rows))


def _split_into_rows(frame: pd.DataFrame) -> list[pd.DataFrame]:
    return [frame.iloc[[row]] for row in range(len(frame))]


def _build_array_benchmark(
    name: str, usual_count: int, convert_rows: Callable, score: Callable
) -> FeatureBenchmark:
    def generate_inputs(rng: Generator, rows: int) -> Task:
        return generate_numeric(rng, TRAINING_ROWS + rows, outputs=5)

    def wrap_estimator(name: str, new_model: Callable) -> Implementation:
        def prepare(task: Task) -> tuple[Any, Any]:
            model = new_model().fit(task.X[:TRAINING_ROWS], task.y[:TRAINING_ROWS])
            return model, convert_rows(task.X[TRAINING_ROWS:])

        return Implementation(name, lambda inputs, tol: score(*inputs), prepare=prepare)

    def build_estimator() -> Any:
        import torchlogreg

        return torchlogreg.LogisticRegression()

    implementations = (
        wrap_estimator("torchlogreg", build_estimator),
        wrap_estimator("scikit-learn", LogisticRegression),
    )
    return FeatureBenchmark(
        name,
        "estimator",
        generate_inputs,
        usual_count,
        "× 40, 5 classes",
        *implementations,
        min_count=1,
    )


def _build_file_scorer(
    name: str, call: Callable, model: Callable[[ScoringInputs], Path]
) -> Implementation:
    """Wrap `call`, which takes the paths of the model, the input and the output."""
    return Implementation(
        name,
        lambda paths, tol: call(
            *map(str, paths), str(command_line.create_directory() / "scored.csv")
        ),
        prepare=lambda scoring: (model(scoring), save_frame(scoring.frame, ".csv")),
    )


def _format_overrides(*paths: str) -> list[str]:
    return [f"{key}={path}" for key, path in zip(("run", "input", "output"), paths, strict=True)]


def _build_predict_command(*options: str) -> Implementation:
    return _build_file_scorer(
        "torchlogreg",
        lambda *paths: command_line.run_in_process("predict", *_format_overrides(*paths), *options),
        _train_our_model,
    )


def _measure_our_process(*paths: str) -> TimedResult:
    return TimedResult(
        None,
        *process.measure_command(
            [sys.executable, "scripts/predict.py", *_format_overrides(*paths)]
        ),
    )


def _measure_peer_process(*paths: str) -> TimedResult:
    return TimedResult(
        None, *process.measure_command([sys.executable, "-m", pandas_scoring.__name__, *paths])
    )


def _build_file_benchmark(
    name: str, interface: str, usual_count: int, ours: Implementation, peer: Implementation | None
) -> FeatureBenchmark:
    limits = WHOLE_PROCESS if interface == "process" else TimingLimits()
    return FeatureBenchmark(
        name, interface, _generate_scoring_inputs, usual_count, "× 13", ours, peer, limits=limits
    )


ROWS = [
    _build_array_benchmark("predict an array", 100_000, lambda X: X, _predict_batch),
    _build_array_benchmark(
        "predict one array row a call", 500, lambda X: list(X[:, None]), _predict_each
    ),
    _build_load_benchmark(
        "predict a frame", 50_000, lambda frame: frame, _predict_batch, _predict_batch
    ),
    _build_load_benchmark(
        "predict one dict a call",
        50,
        lambda frame: frame.to_dict("records"),
        _predict_each,
        _predict_each_as_frame,
    ),
    _build_load_benchmark(
        "predict one frame row a call", 50, _split_into_rows, _predict_each, _predict_each
    ),
    _build_file_benchmark(
        "predict a file",
        "command",
        30_000,
        _build_predict_command(),
        _build_file_scorer(SCRIPT, pandas_scoring.main, _train_peer_model),
    ),
    _build_file_benchmark(
        "predict with explain=3", "command", 30_000, _build_predict_command("explain=3"), None
    ),
    _build_file_benchmark(
        "predict, whole process",
        "process",
        50_000,
        _build_file_scorer("torchlogreg", _measure_our_process, _train_our_model),
        _build_file_scorer(SCRIPT, _measure_peer_process, _train_peer_model),
    ),
]
