"""Workbooks, Parquet, LIBSVM and NumPy files, compared with other libraries."""

import datetime as dt
import warnings
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from cases import SHARED_DATA, needs_shared_data
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH
from pyarrow import feather
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from torchlogreg.data.formats import libsvm, parquet
from torchlogreg.data.options import Layout, ReadOptions
from torchlogreg.data.read import estimate_table_bytes, read_batches, read_table
from torchlogreg.errors import InputError, InputWarning


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbook_cells_keep_every_digit(tmp_path):
    rows = [
        [],
        [None, "Report"],
        [None, "id", "tiny", "mixed", "code", "day", "ok", "level"],
        [None, 123456789012345, 1.5e-12, 2.5e-11, "007", dt.date(2024, 1, 31), True, "None"],
        [],
        [None, 2, 1 / 3, "late", 7, dt.date(2024, 2, 1), False, "NA"],
        [None, 3, None, 4, "1.234", None, True, "null"],
        [None, "Total", 0.3],
    ]
    with pytest.warns(InputWarning):
        table, _ = read_table(write_workbook(tmp_path / "misnamed.csv", data=rows))
    assert table.columns.to_pydict() == {
        "id": [123456789012345, 2, 3],
        "tiny": [1.5e-12, 1 / 3, None],
        "mixed": ["2.5e-11", "late", "4"],
        "code": ["007", "7", "1.234"],
        "day": ["2024-01-31", "2024-02-01", None],
        "ok": ["true", "false", "true"],
        "level": ["None", "NA", "null"],
    }
    assert table.row_numbers.tolist() == [4, 6, 7]


@pytest.mark.parametrize(("epoch", "serial"), [(WINDOWS_EPOCH, 45323), (MAC_EPOCH, 43861)])
def test_a_date_that_lost_its_format_is_still_a_date(tmp_path, epoch, serial):
    book = openpyxl.Workbook()
    book.epoch = epoch
    days = [dt.date(2024, 1, 31), serial, None, dt.date(2024, 2, 2)]
    for row in [("day", "pay"), *zip(days, [45000, 46000, 47000, 48000], strict=True)]:
        book.active.append(row)
    book.save(tmp_path / "d.xlsx")
    assert read_table(tmp_path / "d.xlsx")[0].columns.to_pydict() == {
        "day": ["2024-01-31", "2024-02-01", None, "2024-02-02"],
        "pay": [45000, 46000, 47000, 48000],
    }


def test_xls_and_ods(tmp_path):
    """two_rows.xls holds these rows too, and was written with xlwt."""
    rows = [["x", "day", "y"], [1 / 3, dt.date(2024, 1, 31), "007"], [2, dt.date(2024, 2, 1), "b"]]

    def format_cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string" office:string-value="{value}"/>'
        kind, key = ("date", "date-value") if isinstance(value, dt.date) else ("float", "value")
        return f'<table:table-cell office:value-type="{kind}" office:{key}="{value}"/>'

    body = "".join(
        f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows
    )
    with zipfile.ZipFile(tmp_path / "d.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="s">{body}</table:table>')
    for path in (tmp_path / "d.ods", Path(__file__).with_name("two_rows.xls")):
        assert read_table(path)[0].columns.to_pydict() == {
            "x": [1 / 3, 2],
            "day": ["2024-01-31", "2024-02-01"],
            "y": ["007", "b"],
        }


def test_arrow_files_and_streams(tmp_path):
    frame = pd.DataFrame({"x": [0.5, None, 2], "y": pd.Categorical(list("bab"))}, index=[7, 3, 5])
    rows = pa.Table.from_pandas(frame)
    feather.write_feather(rows, tmp_path / "file", chunksize=2)
    with pa.ipc.new_stream(tmp_path / "stream", rows.schema) as stream:
        stream.write_table(rows, max_chunksize=2)
    for path in (tmp_path / "file", tmp_path / "stream"):
        table, _ = read_table(path)
        assert table.columns.to_pydict() == {"x": [0.5, None, 2], "y": list("bab")}
        assert table.row_numbers.tolist() == [1, 2, 3]
        assert estimate_table_bytes(path) > 0
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(InputError, match="damaged Arrow file"):
            read_table(path)


def test_sheet_is_chosen_by_size_columns_or_option(tmp_path):
    big, small = [["a", "y"], [1, 0], [2, 1], [3, 0]], [["b", "z"], [5, 1]]
    path = write_workbook(tmp_path / "b.xlsx", notes=[["Read me"]], empty=[], big=big, small=small)
    with pytest.warns(InputWarning, match="'big'.*data.sheet"):
        assert len(read_table(path)[0]) == 3
    with warnings.catch_warnings(action="error"):
        assert len(read_table(path, layout=Layout(("b", "z")))[0]) == 1
    for sheet in ("small", 4):
        assert read_table(path, ReadOptions(sheet=sheet))[1].columns == ("b", "z")
    with pytest.raises(InputError, match="no sheet 'x'"):
        read_table(path, ReadOptions(sheet="x"))
    with pytest.raises(InputError, match="is empty"):
        read_table(path, ReadOptions(sheet="empty"))


def test_distant_cell_is_rejected_but_distant_formatting_is_not(tmp_path):
    path = write_workbook(tmp_path / "b.xlsx", data=[["x", "y"], [1, 0], [2, 1]])
    book = openpyxl.load_workbook(path)
    book.active["XFD100000"].number_format = "0.0"
    book.save(path)
    assert len(read_table(path)[0]) == 2
    book.active["XFD100000"] = "outlier"
    book.save(path)
    with pytest.raises(InputError, match="spans 1,638,400,000 cells"):
        read_table(path)


def test_parquet(tmp_path, monkeypatch):
    frame = pd.DataFrame(
        {
            "id": [2**53 + 1, 2, 3],
            "price": [Decimal("1.10"), None, Decimal("2.00")],
            "kind": pd.Categorical(["b", "a", "c"]),
            "y": [True, False, True],
        },
        index=[7, 3, 5],
    )
    frame.to_parquet(tmp_path / "f")
    monkeypatch.setattr(parquet, "BATCH_CELLS", 10)
    table, _ = read_table(tmp_path / "f")
    assert table.columns.to_pydict() == frame.to_dict("list") | {"price": [1.1, None, 2.0]}
    assert [batch.row_numbers.tolist() for batch in read_batches(tmp_path / "f")] == [[1, 2], [3]]


def test_numpy_files(tmp_path):
    x, path = np.arange(6, dtype=np.float32).reshape(3, 2), tmp_path / "d.npz"
    np.savez(path, X=x, y=["a", "b", "a"], feature_names=["u", "v"])
    table, _ = read_table(path)
    np.testing.assert_array_equal(table.block, x, strict=True)
    assert (table.block_names, table.columns.to_pydict()) == (("u", "v"), {"y": ["a", "b", "a"]})
    np.savez(path, x, np.eye(3, 2, dtype=int))
    assert read_table(path)[0].columns.to_pydict() == {"y1": [1, 0, 0], "y2": [0, 1, 0]}
    sparse.save_npz(path, sparse.csc_array(x))
    np.testing.assert_array_equal(read_table(path)[0].block.to_scipy().toarray(), x)
    np.save(tmp_path / "x.npy", x)
    np.testing.assert_array_equal(read_table(tmp_path / "x.npy")[0].block, x)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.eye(2), "y": np.array(["a", None])}, "pickled"),
        ({"one": np.eye(2), "other": np.eye(2)}, "no matrix X"),
        ({"X": np.eye(2), "y": np.ones(3)}, "2 rows"),
        ({"X": np.ones((2, 2, 2))}, "rows × columns"),
    ],
)
def test_invalid_numpy_files_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "d.npz")


@pytest.mark.parametrize("name", ["d.xlsx", "d.parquet", "d.npz"])
def test_truncated_binary_file_is_rejected(tmp_path, name):
    write_workbook(tmp_path / "d.xlsx", data=[["x", "y"], [1, 0]])
    pd.DataFrame({"x": range(50)}).to_parquet(tmp_path / "d.parquet")
    np.savez(tmp_path / "d.npz", X=np.eye(9))
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        read_table(path)


def test_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.writestr("d.csv", "x,y\n1,0\n")
    with pytest.raises(InputError, match="Unpack it"):
        read_table(tmp_path / "d.zip")


@pytest.mark.parametrize("zero_based", [True, False])
@pytest.mark.parametrize("block_bytes", [7, 2**22])
def test_libsvm_matches_scikit_learn(tmp_path, monkeypatch, zero_based, block_bytes):
    monkeypatch.setattr(libsvm, "BLOCK_BYTES", block_bytes)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(260, 6)) * (rng.random((260, 6)) < 0.4)
    x[:-1, 0] = 0
    x[-1, 0] = 1e-7
    y, path = rng.integers(-1, 2, 260), tmp_path / "named like.csv"
    dump_svmlight_file(x, y, str(path), zero_based=zero_based, comment="hi", query_id=y + 1)
    table, layout = read_table(path)
    expected = load_svmlight_file(str(path), zero_based=zero_based)[0].toarray()
    assert (layout.index_base, layout.width) == (int(not zero_based), 6)
    assert table.columns["y"].to_pylist() == list(map(str, y))
    np.testing.assert_array_equal(table.block.to_scipy().toarray(), expected)
    batches = [batch.block.to_scipy() for batch in read_batches(path, layout=layout)]
    np.testing.assert_array_equal(sparse.vstack(batches).toarray(), expected)


def test_libsvm_test_file_follows_the_training_file(tmp_path):
    def read_rows(text, base=1, **options):
        (tmp_path / "t").write_text(text)
        layout = Layout(("y",), named=False, index_base=base, width=2)
        table, _ = read_table(tmp_path / "t", ReadOptions(**options), layout)
        return table.block.to_scipy().toarray().tolist()

    assert read_rows("1 1:1") == [[1, 0]]
    assert read_rows("1 1:1", base=0) == [[0, 1]]
    assert read_rows("2:+5 1:.5\r\n1:1\r\n") == [[0.5, 5], [1, 0]]
    assert read_rows("1\n") == [[0, 0]]
    assert read_rows("1 0:1", index_base=0) == [[1, 0]]
    with pytest.warns(InputWarning, match="2 value"):
        assert read_rows("1 1:1 3:1\n0 2:1 9:1") == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="Line 2 .* data.index_base=0"):
        read_rows("1 1:1\n1 0:1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2:x", "index:number"),
        ("1 0x2:1", "index:number"),
        ("1 2", "index:number"),
        ("1 2:nan", "index:number"),
        ("1 2:1e999", "too large"),
        ("1 2:1 2:3", "already"),
        ("1 4000000000:1", "limit for an index is 33,554,432"),
        ("1,2 1:1", "several labels"),
    ],
)
def test_libsvm_errors_name_the_line(tmp_path, line, message):
    (tmp_path / "t").write_text(f"1 1:1\n0 2:1\n{line}\n")
    with pytest.raises(InputError, match=f"Line 3 .*{message}"):
        read_table(tmp_path / "t")


@needs_shared_data
@pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("testSet.txt", {"sep": "\t", "header": None}),
        ("horseColicTraining.txt", {"sep": "\t", "header": None}),
        ("published/SAheart.csv", {}),
        ("published/hsbdemo.csv", {}),
        ("multilabel/emotions.csv", {}),
        ("messy/titanic_train.csv", {}),
        ("messy/Telco-Customer-Churn.csv", {}),
        ("messy/emp_attrition.csv", {}),
        ("messy/penguins.csv", {}),
        ("messy/bank-full.csv.gz", {"sep": ";"}),
        ("messy/german.data", {"sep": " ", "header": None}),
        ("messy/adult.test", {"skiprows": 1, "header": None, "skipinitialspace": True}),
        ("messy/AirQualityUCI.csv", {"sep": ";", "usecols": range(15), "nrows": 9357}),
        ("messy/spam.csv", {"encoding": "cp1252"}),
    ],
)
def test_real_text_files_match_pandas_with_explicit_options(name, options):
    expected = pd.read_csv(SHARED_DATA / name, dtype=str, keep_default_na=False, **options)
    table, _ = read_table(SHARED_DATA / name)
    assert table.named == ("header" not in options)
    actual = [[cell or "" for cell in column.to_pylist()] for column in table.columns.columns]
    assert actual == expected.to_numpy().T.tolist()


@needs_shared_data
def test_real_workbook_with_two_header_rows():
    with pytest.warns(InputWarning, match="X1, X2"):
        table, layout = read_table(SHARED_DATA / "messy/default of credit card clients.xlsx")
    assert (len(table), len(layout.columns), layout.columns[0]) == (30_000, 25, "ID")
    assert sum(table.columns["default payment next month"].to_pylist()) == 6636


@needs_shared_data
@pytest.mark.parametrize(("train", "test"), [("a9a", "a9a.t"), ("dna.scale.t", "dna.scale")])
def test_real_libsvm_files(train, test):
    _, layout = read_table(SHARED_DATA / "libsvm" / train)
    table, _ = read_table(SHARED_DATA / "libsvm" / test, layout=layout)
    x, y = load_svmlight_file(SHARED_DATA / "libsvm" / test, n_features=layout.width)
    assert (table.block.to_scipy() != x).nnz == 0
    assert list(map(float, table.columns["y"].to_pylist())) == y.tolist()
