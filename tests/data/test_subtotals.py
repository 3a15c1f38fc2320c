"""Subtotals and merged cells, compared with the same rows without them."""

import csv
import datetime as dt
import warnings

import numpy as np
import openpyxl
import pytest

from torchlogreg.data.batches import concatenate_tables
from torchlogreg.data.delimited import reader
from torchlogreg.data.file_set import FileSet
from torchlogreg.data.options import ReadOptions
from torchlogreg.data.read import read_batches, read_table
from torchlogreg.errors import InputWarning

HEADER = ["region", "customer", "age", "fee", "y"]


def make_groups(size):
    rng = np.random.default_rng(0)
    return [
        [
            [region, f"Firm {region[0]}{n}", int(rng.integers(18, 80)), int(rng.integers(9, 99))]
            + [n % 2]
            for n in range(size)
        ]
        for region in ("East", "North", "South", "West")
    ]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([HEADER, *rows])
    return path


def write_workbook(path, rows, merges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merges:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def get_rows(table):
    return [[str(cell) for cell in row.values()] for row in table.columns.to_pylist()]


def format_rows(rows):
    return [list(map(str, row)) for row in rows]


@pytest.mark.parametrize("label", ["{} Total", "Total for {}", "Subtotal", "{} Ergebnis", "TOTAL:"])
def test_subtotals_are_dropped_for_any_batch_boundaries(tmp_path, monkeypatch, label):
    rows, data_rows = [], []
    for group in make_groups(150):
        data_rows += group
        rows += [*group, [label.format(group[0][0]), "", "", sum(row[3] for row in group), 75]]
    path = write_csv(tmp_path / "t.csv", [*rows, data_rows[0]])
    expected = format_rows([*data_rows, data_rows[0]])
    monkeypatch.setattr(reader, "BLOCK_BYTES", 2**11)
    with pytest.warns(InputWarning, match="Left out 4 rows .* first row 152") as caught:
        assert get_rows(concatenate_tables(read_batches(path))) == expected
    assert len(caught) == 1
    files = FileSet.from_path(path, ReadOptions(), None)
    (file,) = files.files
    spans = [range(file.size * rank // 3, file.size * (rank + 1) // 3) for rank in range(3)]
    surveys = [files.format.survey(file, span) for span in spans]
    with pytest.warns(InputWarning):
        assert get_rows(read_table(path)[0]) == expected
        shares = [batch for span in spans for batch in files.format.share(file, span, surveys)]
    assert get_rows(concatenate_tables(shares)) == expected


@pytest.mark.parametrize("index", [5, 220])
@pytest.mark.parametrize(
    "data_row",
    [
        ["East", "Total", 40, 50, 1],
        ["East", "Total", 40, 90_000, 1],
        ["East", "Total", None, 90_000, 1],
        ["East", "Total", None, None, 1],
        ["Total", "Firm X", None, 90_000, 1],
        ["Total", None, 40, 50, 1],
        ["East Total", None, 40, 50, 1],
        ["East", "Colgate Total", 40, None, 0],
    ],
)
def test_customer_or_level_called_total_is_data(tmp_path, data_row, index):
    rows = [row for group in make_groups(60) for row in group]
    rows.insert(index, data_row)
    with warnings.catch_warnings(action="ignore"):
        assert get_rows(read_table(write_csv(tmp_path / "t.csv", rows))[0]) == format_rows(rows)


def test_uncertain_subtotal_is_kept_and_reported(tmp_path):
    rows = [row for group in make_groups(10) for row in group]
    rows.insert(10, ["East", "Total", 480, 530, 5])
    with pytest.warns(InputWarning, match="Kept 1 row .* row 12"):
        assert len(read_table(write_csv(tmp_path / "t.csv", rows))[0]) == 41


@pytest.mark.filterwarnings("error")
def test_merged_cells_fill_their_range(tmp_path, caplog):
    tiny = 1.234567890123e-11
    data_rows = [row for group in make_groups(4) for row in group]
    for row in data_rows[1:4]:
        row[3] = tiny
    data_rows[6][3] = data_rows[6][2]
    rows = [
        ["Report"],
        [],
        HEADER,
        *data_rows,
        ["Total", None, None, 9000],
        [],
        ["Fees exclude tax"],
    ]
    merges = ["C1:G1", "C4:C7", "C8:C11", "C12:C15", "C16:C19", "F5:F7", "E10:F10"]
    merges += ["C20:E20", "C22:G23"]
    path = write_workbook(tmp_path / "m.xlsx", [[None, None, *row] for row in rows], merges)
    with caplog.at_level("INFO", "torchlogreg"):
        actual = [list(row.values()) for row in read_table(path)[0].columns.to_pylist()]
    assert [[*row[:3], float(row[3]), row[4]] for row in actual] == data_rows
    assert "taken for titles" in caplog.text and "taken for totals" in caplog.text


def test_subtotals_under_a_merged_label(tmp_path):
    east, north = make_groups(8)[:2]
    rows = [HEADER, *east, [None, "Subtotal", None, 900], *north]
    path = write_workbook(tmp_path / "m.xlsx", rows, ["A2:A10", "A11:A18"])
    with pytest.warns(InputWarning, match="Left out 1 row"):
        assert get_rows(read_table(path)[0]) == format_rows(east + north)


def test_dates_among_text_cells_have_no_time_suffix(tmp_path):
    rows = [["day", "y"], [dt.date(2022, 11, 19), 1], ["20 Nov 2022", 0], [dt.date(2023, 1, 2), 0]]
    days = read_table(write_workbook(tmp_path / "d.xlsx", rows))[0].columns["day"]
    assert days.to_pylist() == ["2022-11-19", "20 Nov 2022", "2023-01-02"]
