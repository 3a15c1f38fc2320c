"""Seeded inputs that no solver was tuned on. They share nothing with the race's workloads."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from scipy import sparse
from scipy.special import expit

from benchmarks.features.task import Task
from benchmarks.pandas_pipeline import TARGET

Generator = np.random.Generator
GROUP_WIDTH = 5


def _generate_latent(rng: Generator, rows: int, width: int) -> np.ndarray:
    """Return unit-variance columns with uniform noise, in groups correlated by 0.1 to 0.9."""
    X = rng.uniform(-(3**0.5), 3**0.5, (rows, width // GROUP_WIDTH, GROUP_WIDTH))
    correlation = np.linspace(0.1, 0.9, width // GROUP_WIDTH)[:, None]
    X *= np.sqrt(1 - correlation)
    X += rng.standard_normal((rows, width // GROUP_WIDTH, 1)) * np.sqrt(correlation)
    return X.reshape(rows, width)


def _sample_labels(
    rng: Generator, signal: np.ndarray, logit_std: float, center: float
) -> np.ndarray:
    """Sample from a sigmoid (one signal) or a softmax, with at least two rows per class."""
    logits = (signal - signal.mean(0)) * (logit_std / signal.std())
    if signal.shape[1] == 1:
        y = (logits[:, 0] + center > rng.logistic(size=len(logits))).astype(np.int64)
    else:
        y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    classes = max(2, signal.shape[1])
    for label in np.flatnonzero(np.bincount(y, minlength=classes) < 2):
        y[2 * label : 2 * label + 2] = label
    return np.unique(y, return_inverse=True)[1]


def generate_numeric(
    rng: Generator,
    rows: int,
    width: int = 40,
    outputs: int = 1,
    logit_std: float = 2.0,
    center: float = -0.7,
    nonzero_share: float = 1.0,
    scale_decades: float = 1.0,
) -> Task:
    """Return uncentred columns whose scales lie within `scale_decades` powers of ten of 1."""
    # Drawn first, so that every size has the same model.
    effects = (
        rng.laplace(size=(width, outputs))
        * (rng.permutation(width) < nonzero_share * width)[:, None]
    )
    scales, means = (
        10 ** rng.uniform(-scale_decades, scale_decades, width),
        rng.normal(0, scale_decades, width),
    )
    X = _generate_latent(rng, rows, width)
    y = _sample_labels(rng, X @ effects, logit_std, center)
    X += means
    X *= scales
    return Task(X, y)


def generate_multilabel(rng: Generator, rows: int, label_count: int = 8) -> Task:
    task = generate_numeric(rng, rows)
    signal = task.X @ (rng.laplace(size=(task.X.shape[1], label_count)) / task.X.std(0)[:, None])
    columns = [_sample_labels(rng, signal[:, [k]], 2.0, -k / 3) for k in range(label_count)]
    return replace(task, y=np.column_stack(columns))


def generate_clicks(rng: Generator, rows: int, width: int = 20_000, outputs: int = 1) -> Task:
    """Return 30 hashed counts per row, with long-tailed and pairwise correlated columns."""
    effects = rng.laplace(size=(width, outputs)) * (rng.random((width, 1)) < 0.3)
    columns = (width * rng.random((rows, 30)) ** 3).astype(np.int32)
    columns[:, 20:] = (columns[:, :10] * 7 + 1) % width
    counts = rng.geometric(0.7, columns.size) / 3
    X = sparse.csr_matrix((counts, columns.ravel(), np.arange(rows + 1) * 30), (rows, width))
    X.sum_duplicates()
    return Task(X, _sample_labels(rng, X @ effects, 2.5, -0.5))


def generate_orders(rng: Generator, rows: int, shops: int = 60) -> pd.DataFrame:
    """Return ten numbers (one with missing values), three categories and a binary target."""
    slopes, scales = rng.laplace(size=10), 10 ** rng.uniform(0, 3, 10)
    levels = {"kind": 4, "carrier": 15, "shop": shops}
    effects = {name: rng.normal(size=count) for name, count in levels.items()}
    latent = _generate_latent(rng, rows, 10)
    frame = pd.DataFrame(((latent + 2) * scales).round(2)).add_prefix("amount_")
    frame.loc[rng.random(rows) < 0.03, "amount_0"] = np.nan
    signal = latent @ slopes
    for index, (name, count) in enumerate(levels.items()):
        quantile = expit(latent[:, index] + rng.logistic(size=rows)) ** 2
        codes = (count * quantile).astype(int).clip(max=count - 1)
        frame[name] = pa.array([f"{name} {k}" for k in range(count)]).take(codes).to_pandas()
        signal += effects[name][codes]
    frame[TARGET] = np.array(["no", "yes"])[_sample_labels(rng, signal[:, None], 2.0, -0.7)]
    return frame


def generate_many_levels(rng: Generator, rows: int) -> pd.DataFrame:
    """Return orders with one shop per three rows, up to 100,000 shops."""
    return generate_orders(rng, rows, min(100_000, rows // 3))


def save_frame(frame: pd.DataFrame, suffix: str) -> Path:
    path = Path(f"{len(frame)}-rows{suffix}").absolute()
    if suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif suffix == ".parquet":
        frame.to_parquet(path)
    else:
        with pa.output_stream(path) as file:  # compressed according to the suffix
            options = csv.WriteOptions(quoting_style="none")
            csv.write_csv(pa.Table.from_pandas(frame), file, options)
    return path


def save_npz(task: Task) -> Path:
    path = Path(f"{len(task.y)}-rows.npz").absolute()
    if sparse.issparse(X := task.X):
        stored = {"data": X.data, "indices": X.indices, "indptr": X.indptr}
        np.savez(path, format="csr", shape=X.shape, y=task.y, **stored)
    else:
        np.savez(path, X=X, y=task.y)
    return path


def save_libsvm(task: Task) -> Path:
    from sklearn.datasets import dump_svmlight_file

    path = Path(f"{len(task.y)}-rows.svm").absolute()
    dump_svmlight_file(task.X.ceil().astype(np.int64), task.y, str(path), zero_based=False)
    return path
