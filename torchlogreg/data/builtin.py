"""The built-in data sets."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from torchlogreg.atomic import replace_atomically
from torchlogreg.data.arrow import from_numpy, from_strings
from torchlogreg.data.frames import from_matrix
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError

TEST_SET_URL = (
    "https://raw.githubusercontent.com/pbharrin/machinelearninginaction/"
    "6d71774805b945016a57df97c2f59d8cf2b4b1fd/Ch05/testSet.txt"
)
TEST_SET_SHA256 = "b5ea1d28596a36a05d1a63b54fcd5b843e22a5c68ff04ce1f35e2c4495bef466"


def load_iris() -> Table:
    rows = np.loadtxt(_find_sklearn_file("iris.csv"), delimiter=",", skiprows=1)
    species = from_strings(["setosa", "versicolor", "virginica"]).take(
        from_numpy(_get_labels(rows))
    )
    parts = ("sepal length", "sepal width", "petal length", "petal width")
    return _make_named_table(rows, species, tuple(f"{part} (cm)" for part in parts), "iris")


def load_digits() -> Table:
    rows = np.loadtxt(_find_sklearn_file("digits.csv.gz"), delimiter=",")
    pixels = tuple(f"pixel_{row}_{column}" for row in range(8) for column in range(8))
    return _make_named_table(rows, _get_labels(rows), pixels, "digits")


def make_classification(**arguments: Any) -> Table:
    """Return the output of `sklearn.datasets.make_classification(**arguments)`."""
    from sklearn import datasets

    try:
        x, y = datasets.make_classification(**arguments)
    except (ValueError, TypeError, MemoryError) as error:
        raise InputError(f"data=make_classification: {error}") from None
    return from_matrix(x, y, "make_classification")


def load_test_set() -> Table:
    """Load or download the 100 points of Machine Learning in Action, which we may not ship."""
    directories = [
        Path(name).expanduser() for name in (os.getenv("TORCHLOGREG_DATA"), "data") if name
    ]
    paths = [directory / "testSet.txt" for directory in directories]
    path = next((path for path in paths if path.is_file()), None)
    content = path.read_bytes() if path else _download_test_set(paths[0])
    # Git on Windows changes the line ends.
    if hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest() != TEST_SET_SHA256:
        raise InputError(
            f"{path.absolute() if path else 'The download'} is not the published testSet.txt (its "
            f"SHA-256 differs). Save {TEST_SET_URL} as {(path or paths[0]).absolute()}, or read "
            "your own file with data=file."
        )
    if path is None:
        # A read-only directory costs only another download.
        with suppress(OSError):
            paths[0].parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(paths[0]) as temporary_path:
                temporary_path.write_bytes(content)
    rows = np.loadtxt(content.decode().splitlines())
    return from_matrix(np.ascontiguousarray(rows[:, :-1]), _get_labels(rows), "testSet")


def _download_test_set(cache_path: Path) -> bytes:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(TEST_SET_URL, timeout=10) as response:
            return response.read(2**20)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"testSet.txt could not be downloaded ({error}). Save {TEST_SET_URL} as "
            f"{cache_path.absolute()}, or set TORCHLOGREG_DATA to a directory that contains it."
        ) from None


def _find_sklearn_file(name: str) -> Path:
    """Return the path of a data file without importing scikit-learn, which takes a second."""
    spec = find_spec("sklearn")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "datasets" / "data" / name


def _get_labels(rows: np.ndarray) -> np.ndarray:
    return rows[:, -1].astype(np.int64)


def _make_named_table(rows: np.ndarray, target: Any, names: tuple[str, ...], source: str) -> Table:
    table = from_matrix(np.ascontiguousarray(rows[:, :-1]), target, source)
    return replace(table, block_names=names, named=True)
