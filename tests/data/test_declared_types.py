"""The types that a frame, a Parquet file or a workbook declares are preserved in the table."""

import datetime as dt
from decimal import Decimal

import narwhals
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from torchlogreg.data.frames import as_table, from_matrix
from torchlogreg.data.options import Layout, ReadOptions
from torchlogreg.data.read import read_table
from torchlogreg.data.table import DeclaredLevels

VERSION_1_OPTIONS = ReadOptions(rules_version=1)


@pytest.fixture(params=["frame", "arrow", "parquet", "feather"])
def convert_pandas(request, tmp_path):
    def convert(frame):
        if request.param in ("frame", "arrow"):
            return as_table(frame if request.param == "frame" else pa.Table.from_pandas(frame))
        getattr(frame, f"to_{request.param}")(tmp_path / "table")
        return read_table(tmp_path / "table")[0]

    return convert


def test_pandas_categories(convert_pandas):
    frame = pd.DataFrame(
        {
            "digits": pd.Categorical(["1", "2", None]),
            "integers": pd.Categorical([1, 2, 3]),
            "arranged": pd.Categorical(["a", "b", "a"], ["b", "a"]),
            "ranked": pd.Categorical(["lo", "hi", "lo"], ["lo", "mid", "hi"], ordered=True),
            "plain": ["1", "2", "3"],
        }
    )
    assert convert_pandas(frame).declared_levels == {
        "digits": DeclaredLevels(),
        "integers": DeclaredLevels(),
        "arranged": DeclaredLevels(("b", "a")),
        "ranked": DeclaredLevels(("lo", "mid", "hi"), ordered=True),
    }


@pytest.mark.parametrize("form", ["frame", "narwhals", "parquet"])
def test_polars_categories_and_decimals(tmp_path, form):
    frame = pl.DataFrame(
        [
            pl.Series("digits", ["2", "1"], pl.Categorical),
            pl.Series("ranked", ["hi", "lo"], pl.Enum(["lo", "mid", "hi"])),
            pl.Series("price", [Decimal("1.250"), Decimal("0.300")], pl.Decimal(10, 3)),
            pl.Series("count", [Decimal(2**53 + 1), None], pl.Decimal(20, 0)),
        ]
    )
    frame.write_parquet(tmp_path / "table")
    wrapped = narwhals.from_native(frame) if form == "narwhals" else frame
    table = read_table(tmp_path / "table")[0] if form == "parquet" else as_table(wrapped)
    assert table.declared_levels == {
        "digits": DeclaredLevels(),
        "ranked": DeclaredLevels(("lo", "mid", "hi"), ordered=True),
    }
    assert table.columns["price"].to_pylist() == [1.25, 0.3]
    assert table.columns["count"].to_pylist() == [2**53 + 1, None]


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas])
@pytest.mark.parametrize("bins", [[2, 5, 10, 20], [2, 5, 10.5, np.inf]])
@pytest.mark.parametrize("right", [True, False])
def test_intervals_are_levels_in_order(convert, bins, right):
    frame = pd.DataFrame({"age": pd.cut([15, 3, 7, 0], bins, right=right)})
    levels = tuple(map(str, frame["age"].cat.categories))
    table = as_table(convert(frame))
    assert table.declared_levels == {"age": DeclaredLevels(levels, ordered=True)}
    assert table.columns["age"].to_pylist() == [levels[2], levels[0], levels[1], None]
    assert as_table(frame[:1]).columns["age"].to_pylist() == [levels[2]]


def test_intervals_read_without_the_pandas_extension_type():
    bounds = pa.array([{"left": 5, "right": 10}, {"left": 0, "right": 5}])
    metadata = {
        b"ARROW:extension:name": b"pandas.interval",
        b"ARROW:extension:metadata": b'{"subtype": "int64", "closed": "left"}',
    }
    schema = pa.schema([pa.field("age", bounds.type, metadata=metadata)])
    table = as_table(pa.table([bounds], schema=schema))
    assert table.declared_levels["age"].levels == ("[0, 5)", "[5, 10)")


def test_masked_cells_are_null():
    x = np.ma.masked_equal([[1, -9999], [3, 4]], -9999)
    table = from_matrix(x, np.ma.masked_equal(["a", "?"], "?"))
    assert table.columns.to_pydict() == {"x1": [1, 3], "x2": [None, 4], "y": ["a", None]}
    assert as_table({"x": x[:, 1]}).columns["x"].to_pylist() == [None, 4]


def test_named_index_of_a_parquet_file_comes_first(tmp_path):
    frame = pd.DataFrame({"region": ["a", "b"], "x": [1, 2], "y": [0, 1]})
    frame.set_index("region").to_parquet(tmp_path / "table")
    table, layout = read_table(tmp_path / "table")
    assert (layout.columns, table.index_columns) == (("region", "x", "y"), {"region"})
    assert read_table(tmp_path / "table", VERSION_1_OPTIONS)[1].columns == ("x", "y", "region")


@pytest.mark.filterwarnings("ignore:.*reading sheet")
@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_when_named(tmp_path, state):
    book = openpyxl.Workbook()
    for sheet, row_count in (book.active, 3), (book.create_sheet("lookup"), 30):
        for row in [["x", "y"], *([index, index % 2] for index in range(row_count))]:
            sheet.append(row)
    book["lookup"].sheet_state = state
    book.save(path := tmp_path / "book.xlsx")
    table, layout = read_table(path)
    assert len(table) == len(read_table(path, layout=layout)[0]) == 3
    assert len(read_table(path, ReadOptions(sheet="lookup"))[0]) == 30
    assert len(read_table(path, VERSION_1_OPTIONS)[0]) == 30


@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
def test_durations_and_times_of_a_sheet(tmp_path, epoch):
    book = openpyxl.Workbook()
    book.epoch = epoch
    book.active.append(["span", "mixed", "time", "born"])
    for hours in 10, 26.5, 24, 1500:
        span = dt.timedelta(hours=hours)
        mixed = "n/a" if hours == 24 else span
        book.active.append([span, mixed, dt.time(int(hours) % 24, 5), dt.date(1904, 6, 1)])
    book.save(path := tmp_path / "book.xlsx")
    assert read_table(path)[0].columns.to_pydict() == {
        "span": ["10:00:00", "26:30:00", "24:00:00", "1500:00:00"],
        "mixed": ["10:00:00", "26:30:00", "n/a", "1500:00:00"],
        "time": ["10:05:00", "2:05:00", "0:05:00", "12:05:00"],
        "born": ["1904-06-01"] * 4,
    }
    # A model of rules version 1 was trained on these cells as dates.
    version_1 = read_table(path, layout=Layout(rules_version=1))[0]
    assert version_1.columns["span"][0].as_py().endswith(" 10:00:00")
