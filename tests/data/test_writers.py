"""The CSV writer's output, as Python's csv module parses it."""

import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlogreg.data.writers import open_csv_writer, write_csv


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as text:
        return list(csv.reader(text))


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =cmd", "\tx", "-"]
    non_formulas = ["-1", "+1", "-1.5e-3", "a=b", "007", "<=50K", "流失"]
    write_csv(tmp_path / "f.csv", {"=name": formulas, "-1": non_formulas})
    expected = [[f"'{cell}", other] for cell, other in zip(formulas, non_formulas, strict=True)]
    assert read_csv_rows(tmp_path / "f.csv") == [["'=name", "-1"], *expected]


def test_missing_cells_are_empty(tmp_path):
    columns = {"a": [None, -1], "b": np.array([np.nan, 0.5]), "c": [None, None], "d": [1, "x"]}
    write_csv(tmp_path / "f.csv", columns)
    assert (tmp_path / "f.csv").read_text() == "a,b,c,d\n,,,1\n-1,0.5,,x\n"


def test_failure_leaves_the_old_file(tmp_path):
    path = tmp_path / "f.csv"
    write_csv(path, {"a": []})
    with pytest.raises(KeyError), open_csv_writer(path) as write_rows:
        write_rows({"b": [1]})
        raise KeyError
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("f.csv", "a\n")]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.text('a,";\n é'), st.floats(allow_nan=False)), min_size=1))
def test_batches_round_trip_exactly(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "batches.csv"
    with open_csv_writer(path) as write_rows:
        for text, number in rows:
            write_rows({'a,"b': [text], "n": [number]})
    header, *actual = read_csv_rows(path)
    assert (header, [(text, float(number)) for text, number in actual]) == (['a,"b', "n"], rows)
