"""Seeded tables for cross-validation, and their rows prepared for `select_penalty`."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from torchlogreg.data.table import Table
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data


def make_classification_data(rows=150, width=4, classes=2, seed=0):
    """Return columns of different scales, and labels that depend on the first two."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, width))
    if classes == 2:
        y = random.random(rows) < expit(1.5 * X[:, 0] - X[:, 1] - 0.7)
    else:
        effects = 1.5 * random.standard_normal((2, classes))
        y = (X[:, :2] @ effects + random.gumbel(size=(rows, classes))).argmax(1)
    return X * (1 + np.arange(width) % 4) + 1, y.astype(int)


def name_columns(X):
    return {f"c{j}": column for j, column in enumerate(X.T)}


def prepare_table(columns, test_size=0.0, **options):
    options = ColumnOptions(**({"target": "y"} | options))
    table = Table(pa.table(columns), named=True)
    return prepare_data(table, options, SplitOptions(test_size=test_size), keep_rows=True)
