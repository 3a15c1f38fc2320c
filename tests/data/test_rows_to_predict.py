"""A file of rows to predict gives one output row for each of its rows."""

import csv

import numpy as np
import openpyxl
import pandas as pd
import pytest

from torchlogreg import LogisticRegression, load
from torchlogreg.data.delimited import reader
from torchlogreg.data.options import Layout
from torchlogreg.data.read import read_batches
from torchlogreg.predictor import predict_file

LAYOUT = Layout(("loss", "x", "y"), levels={"loss": ["Partial", "Total", "Partial total"]})


def read_rows(path, layout=LAYOUT):
    batches = read_batches(path, layout=layout)
    return [tuple(row.values()) for batch in batches for row in batch.columns.to_pylist()]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("block_bytes", [20, 2**21])
def test_interior_empty_rows_are_rows(tmp_path, monkeypatch, line_end, delimiter, block_bytes):
    monkeypatch.setattr(reader, "BLOCK_BYTES", block_bytes)
    lines = [
        "loss,x",
        ",",
        "Partial,1",
        "",
        ",",
        "Partial,2",
        *[","] * 30,
        "Partial,3",
        *[","] * 50,
    ]
    path = tmp_path / "new.csv"
    path.write_text(line_end.join([*lines, ""]).replace(",", delimiter), newline="")
    empty = None, None
    expected = [empty, ("Partial", "1"), empty, ("Partial", "2"), *[empty] * 30, ("Partial", "3")]
    assert read_rows(path) == expected
    assert len(read_rows(path, Layout(LAYOUT.columns))) == 3


def test_interior_empty_row_of_a_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in ["loss", "x"], ["Partial", 1], [], ["Total", 2], [], ["Source: claims"]:
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    assert read_rows(tmp_path / "new.xlsx") == [("Partial", 1), (None, None), ("Total", 2)]


@pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
def test_trained_levels_are_not_totals_or_headers(tmp_path):
    path = tmp_path / "new.csv"
    body = "".join(f"Partial,{index % 7},1,1\n" for index in range(20))
    path.write_text(
        f"loss,x,z,w\ntotal,unknown amount,,\n{body}Partial total,900,,\n{body}TOTAL,5,1,1\n"
    )
    assert len(read_rows(path)) == 43
    assert len(read_rows(path, Layout(LAYOUT.columns, levels={"loss": ["Partial"]}))) < 42


def test_predictions_align_with_the_input_rows(tmp_path):
    frame = pd.DataFrame({"loss": ["Partial"] * 40 + ["Total"] * 40, "x": [0, 1] * 40})
    y = np.repeat([1, 0, 1, 0], [10, 30, 30, 10])
    LogisticRegression(C=np.inf).fit(frame, y).save(tmp_path)
    path = tmp_path / "new.csv"
    path.write_text("loss,x\nPartial,0\n,\nPartial,1\nTotal,1\n,\nSum,2\n")
    with pytest.warns(UserWarning):
        predict_file(tmp_path, path, tmp_path / "scored.csv")
    with (tmp_path / "scored.csv").open(encoding="utf-8-sig") as scored:
        probabilities = [float(row["p_1"]) for row in csv.DictReader(scored)]
    assert probabilities == pytest.approx([0.25, 0.5, 0.25, 0.75], abs=1e-4)
    with pytest.warns(UserWarning):
        assert load(tmp_path).predict_proba(path)[:, 1] == pytest.approx(probabilities, abs=1e-5)
