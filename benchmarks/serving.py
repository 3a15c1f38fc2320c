"""A process that loads a saved model and scores one row, against a joblib pipeline."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import torchlogreg
from benchmarks import process
from benchmarks.markdown import format_megabytes, format_seconds, format_table
from torchlogreg.predictor.export import export_model

NUMBERS = [f"amount_{index}" for index in range(10)]
CATEGORIES = [f"segment_{index}" for index in range(5)]
SCRIPTS = {
    "joblib pipeline": "import joblib, pandas\n"
    "joblib.load({directory!r} + '/model.joblib').predict_proba(pandas.DataFrame([{row}]))",
    "`torchlogreg.load`": "import torchlogreg\n"
    "torchlogreg.load({directory!r}).predict_proba({row})",
    "Exported Python file": "import sys\nsys.path.insert(0, {directory!r})\n"
    "import model\nmodel.predict_proba({row})",
}


def _save_models(directory: Path, row_count: int) -> dict:
    """Save each model of one random table in `directory`, and return a row to score."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(NUMBERS))), columns=NUMBERS)
    for name in CATEGORIES:
        frame[name] = rng.choice([f"level {index}" for index in range(20)], row_count)
    target = (frame[NUMBERS].sum(axis=1) + rng.logistic(size=row_count) > 0).astype(int)
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        (OneHotEncoder(handle_unknown="ignore"), CATEGORIES),
    )
    pipeline = make_pipeline(encoder, LogisticRegression()).fit(frame, target)
    joblib.dump(pipeline, directory / "model.joblib")
    torchlogreg.train(frame.assign(y=target), target="y").predictor.save(directory)
    export_model(directory, directory / "model.py")
    return frame[:1].to_dict("records")[0]


def run_benchmark(repeat_count: int, size: float) -> str:
    with TemporaryDirectory() as directory:
        row = _save_models(Path(directory), max(200, round(20_000 * size)))
        commands = [
            [sys.executable, "-c", script.format(directory=directory, row=row)]
            for script in SCRIPTS.values()
        ]
        rounds = process.repeat_after_warm_up(
            lambda: list(map(process.measure_command, commands)), repeat_count
        )
    costs = list(map(min, zip(*rounds, strict=True)))
    rows = [
        (
            name,
            format_seconds(cost.seconds),
            f"{costs[0].seconds / cost.seconds:.1f}×",
            format_megabytes(cost.peak_bytes),
        )
        for name, cost in zip(SCRIPTS, costs, strict=True)
    ]
    return format_table(("Load and score one row", "Time", "Speed-up", "Peak memory"), rows)
