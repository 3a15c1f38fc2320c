"""Frames, dicts and matrices in memory."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import sparse

from torchlogreg.data.frames import as_table, from_frame, from_matrix, is_frame
from torchlogreg.errors import InputError, InputWarning

CELLS = {
    "id": [2**53 + 1, 2, 3],
    "x": [1.5, None, 2.0],
    "city": ["a", None, "b"],
    "ok": [True, False, True],
    "day": [dt.datetime(2024, 1, 31), None, dt.datetime(2024, 2, 1)],
}


@pytest.mark.parametrize(
    "constructor",
    [
        pd.DataFrame,
        lambda cells: pd.DataFrame(cells).convert_dtypes(),
        lambda cells: pd.DataFrame(cells).astype({"city": "category"}),
        pl.DataFrame,
        lambda cells: pl.DataFrame(cells).cast({"city": pl.Categorical}),
        pa.table,
        dict,
        lambda cells: pa.table(cells).to_pylist(),
    ],
)
def test_every_frame_type_gives_the_same_cells(constructor):
    x = constructor(CELLS)
    assert is_frame(x) == (not isinstance(x, dict | list))
    assert as_table(x).columns.to_pydict() == CELLS


def test_pandas_columns_without_an_arrow_type():
    frame = pd.DataFrame(
        {0: [1, "two", np.nan], "rank": pd.Categorical([1, 2, 1]), "big": [2**70, 1, 2]}
    )
    frame["vector"] = [[1], [2], [3, 4]]
    with pytest.warns(InputWarning, match="'vector'"):
        assert from_frame(frame).columns.to_pydict() == {
            "0": ["1", "two", None],
            "rank": [1, 2, 1],
            "big": [str(2**70), "1", "2"],
        }


def test_dict_of_one_row():
    row = {"x": np.float64(1.5), "n": 2, "city": "Paris", "gap": None}
    assert as_table(row).columns.to_pylist() == [row]
    with pytest.raises(InputError, match="equally long"):
        as_table({"a": [1, 2], "b": [1]})


@pytest.mark.parametrize(
    "constructor",
    [
        np.array,
        list,
        sparse.coo_array,
        lambda rows: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True),
        lambda rows: torch.tensor(rows).to_sparse(),
    ],
)
def test_matrices(constructor):
    rows = [[0, 2], [3, 0], [1, 1]]
    table = from_matrix(constructor(rows), ["a", "b", "a"])
    block = table.block if isinstance(table.block, np.ndarray) else table.block.to_scipy().toarray()
    assert (block.tolist(), table.columns["y"].to_pylist()) == (rows, ["a", "b", "a"])


def test_float_matrix_is_not_copied():
    x = np.ones((3, 2), np.float32)
    assert from_matrix(x).block is x


def test_rows_of_numbers_and_strings_become_positional_columns():
    table = from_matrix([[1.5, "a"], [2, "b"]])
    assert (table.named, table.columns.to_pydict()) == (False, {"x1": [1.5, 2], "x2": ["a", "b"]})
    with pytest.raises(InputError, match=r"use \[row\]"):
        from_matrix([1.5, 2])
