"""Glob patterns and directories, compared with the rows that were written to their files."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from torchlogreg.data.file_set import find_data_files
from torchlogreg.data.read import read_batches, read_table
from torchlogreg.errors import InputError


def write_files(directory, contents):
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif isinstance(content, dict):
            parquet.write_table(pa.table(content), path)
        else:
            np.savez(path, X=content, y=np.ones(len(content)))
    return directory


def test_glob_and_directory_expansion(tmp_path):
    names = "d[1].csv d1.csv .d.crc _SUCCESS ~$d.csv _temporary/t.csv in/e.csv in/deep/f.txt"
    directory = write_files(tmp_path / "runs [2]", dict.fromkeys(names.split(), "x"))

    def find_names(pattern):
        return [
            path.relative_to(directory).as_posix() for path in find_data_files(directory / pattern)
        ]

    assert find_names("d[1].csv") == ["d[1].csv"]
    assert find_names("d[0-9].csv") == ["d1.csv"]
    assert find_names("*.csv") == ["d1.csv", "d[1].csv"]
    assert find_names("**/*.csv") == ["d1.csv", "d[1].csv", "in/e.csv"]
    assert find_names("") == find_names("*") == ["d1.csv", "d[1].csv", "in/deep/f.txt", "in/e.csv"]
    assert find_names("_temp*/*.csv") == ["_temporary/t.csv"]
    with pytest.raises(InputError, match="matches no file"):
        find_names("*.parquet")


def test_columns_match_by_name_and_row_locations_name_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = ["", "Age,y\n", "age,y,\n1,a,\n2,b,\n", "\n", "Y,AGE\n\nc,3\n", "4,d\n5,e\n"]
    write_files(tmp_path, {f"{index}.csv": text for index, text in enumerate(texts)})
    table, layout = read_table("*.csv")
    assert table.columns.to_pydict() == {"age": list("12345"), "y": list("abcde")}
    assert layout.columns == ("age", "y")
    locations = ["row 2 of 2.csv", "row 3 of 2.csv", "row 3 of 4.csv", "row 1 of 5.csv"]
    assert list(map(table.describe_row, range(4))) == locations
    assert len(set(table.row_numbers)) == 5
    batches = [batch.columns.select(["age", "y"]).to_pylist() for batch in read_batches("*.csv")]
    assert sum(batches, []) == table.columns.to_pylist()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1, 2.5, [1, 2.5]),
        (np.int8(1), 2**40, [1, 2**40]),
        (np.float32(0.5), 2**30 + 1, [0.5, 2**30 + 1]),
        (True, 2, [1, 2]),
        (None, 2.5, [None, 2.5]),
        (7, "A7", ["7", "A7"]),
        (1.5, "2.5", [1.5, 2.5]),
        (dt.date(2024, 1, 2), dt.datetime(2024, 1, 3, 4), [dt.datetime(2024, 1, 2), ...]),
    ],
)
def test_types_are_unified(tmp_path, first, second, expected):
    write_files(tmp_path, {"a": {"x": [first] * 2}, "b": {"x": [second] * 2}})
    expected = [second if value is ... else value for value in expected]
    assert read_table(tmp_path)[0].columns["x"].to_pylist()[::2] == expected


def test_hive_directory_names_become_columns(tmp_path):
    frame = pd.DataFrame({"city": ["New York", "New York", "a/b"], "x": [1, 2, 3], "y": [0, 1, 0]})
    frame.to_parquet(tmp_path / "d", partition_cols=["city"])
    for path in (tmp_path / "d", tmp_path / "d/*/*.parquet"):
        table, layout = read_table(path)
        assert (table.columns.to_pydict(), layout.columns[-1]) == (frame.to_dict("list"), "y")


def test_libsvm_index_base_depends_on_all_files(tmp_path):
    table, layout = read_table(
        write_files(tmp_path, {"a": "1 1:5\n", "b": "0\n", "c": "0 0:7 2:9\n"})
    )
    assert (layout.index_base, layout.width) == (0, 3)
    assert table.block.to_scipy().toarray().tolist() == [[0, 5, 0], [0, 0, 0], [7, 0, 9]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a": "x,y\n1,0\n", "b": "z,y\n1,0\n"}, "b has other columns than a: it lacks 'x' and"),
        ({"a": "x,y\n1,0\n", "b": "x,y,z\n1,0,2\n"}, "b has other .* adds 'z'"),
        ({"a": "x,y\n1,0\n", "b": "x,y,\n1,0,2\n"}, "b has other .* adds 'unnamed_3'"),
        ({"a": "x,y\n1,0\n", "b": "1,0,2\n"}, "b has no header and 3 column"),
        ({"a": "x,y\n1,0\n", "b": {"x": [1], "y": [0]}}, "b is Parquet, but a is text"),
        ({"a": "x,y\n1,0\n", "b": "1 1:1\n"}, "b is LIBSVM, but a is a table"),
        ({"a.npz": np.eye(2), "b.npz": np.eye(3)}, "b.npz is a matrix of 3 columns"),
        ({"a": "x,y\n1,0\n", "b": "x,y\n1,0\n1,0\n1,2,3,4\n"}, "Line 4 of b"),
        ({"a": "x,y\n", "b": ""}, "no data rows"),
    ],
)
def test_incompatible_files_are_rejected_by_name(tmp_path, contents, message):
    write_files(tmp_path, contents)
    for read in (read_table, lambda path: list(read_batches(path))):
        with pytest.raises(InputError, match=message):
            read(tmp_path)
