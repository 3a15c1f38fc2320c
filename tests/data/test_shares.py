"""Each rank's share of the rows, compared with the whole file read at once."""

import csv
import gzip
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from torchlogreg.data import read
from torchlogreg.data.batches import concatenate_tables
from torchlogreg.data.delimited import boundaries, reader
from torchlogreg.data.options import ReadOptions
from torchlogreg.data.read import estimate_table_bytes, read_share, read_table
from torchlogreg.data.schema import get_schema, unify_schemas
from torchlogreg.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
NAMES = ["n", "x", "note", "y"]


def open_shares(path, rank_count):
    """Return each rank's lazy iterator of partitions, with a thread per rank."""
    payloads, barrier = [None] * rank_count, threading.Barrier(rank_count, timeout=20)

    def open_share(rank):
        def gather(value):
            payloads[rank] = pickle.dumps(value)
            barrier.wait()
            return list(map(pickle.loads, payloads))

        return read_share(path, ReadOptions(), None, rank, rank_count, gather, [*NAMES, "x1", "x2"])

    with ThreadPoolExecutor(rank_count) as pool:
        return list(pool.map(open_share, range(rank_count)))


def get_contents(table):
    block = table.block.to_scipy().toarray() if isinstance(table.block, tuple) else table.block
    columns = list(table.columns.to_pydict().items())
    locations = (
        table.source,
        table.file_offsets,
        np.diff(next(table.group_rows_by_file())[2]).tolist(),
    )
    return (
        columns,
        None if block is None else block.tolist(),
        table.named,
        locations,
        table.describe_row(0),
    )


def check_shares(path, rank_count):
    """Assert that the shares concatenate to the whole table, and return their row counts."""
    shares = [
        [pickle.loads(pickle.dumps(partition, 5)) for partition in share]
        for share in open_shares(path, rank_count)
    ]
    partitions = [partition for share in shares for partition in share]
    converter, layout = unify_schemas(
        [get_schema(partition) for partition in partitions], path, ReadOptions(), None
    )
    whole, expected = read_table(path)
    assert layout == expected
    assert get_contents(concatenate_tables(converter.convert_batches(partitions))) == get_contents(
        whole
    )
    return [sum(map(len, share)) for share in shares]


def format_csv(notes, line_end="\n", delimiter=","):
    text = io.StringIO()
    rows = ([n, n / 4, note, "ab"[n % 2]] for n, note in enumerate(notes))
    csv.writer(text, lineterminator=line_end, delimiter=delimiter).writerows([NAMES, *rows])
    return text.getvalue()


PLAIN = format_csv(["red", "green", "blue"] * 50)
QUOTED = format_csv(["plain", 'two\n1,2,"rows",a\n', "\n", "a, b", '"'] * 30)
SPARSE = "".join(f"{n % 3} {n % 7 + 1}:{n} 9:0.5\n" for n in range(149))
SPLITTABLE = {
    "plain": PLAIN.encode(),
    "quoted line ends": QUOTED.encode(),
    "crlf": QUOTED.replace("\n", "\r\n").encode(),
    "bom": QUOTED.encode("utf-8-sig"),
    "inch mark before quoted line ends": QUOTED.replace("plain", '5" disk', 1).encode(),
    "ditto mark": format_csv(["a"] * 9 + ["DITTO"] + [" \n, "] * 140)
    .replace("DITTO", '"')
    .encode(),
    "title and footer": f"Report\n\n{PLAIN}Total,5,,\n\nSource: us,,,\n".encode(),
    "no header": PLAIN.split("\n", 1)[1].encode(),
    "margin": PLAIN.replace("\n", ",\n").encode(),
    "late accent": (PLAIN + "150,1,Crème brûlée à Köln,a\n").encode("cp1252"),
    "libsvm": (SPARSE + "1 0:1 20:2").encode(),
}
UNSPLITTABLE = {
    "gzip": gzip.compress(QUOTED.encode()),
    "utf-16": QUOTED.encode("utf-16"),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "more ranks than rows": b"n,y\n1,a\n2,b\n",
    "long footer": (format_csv(["a"] * 9) + "Total,5,,\n" + ",,,\n" * 300 + "By us,,,\n").encode(),
}


@pytest.mark.parametrize("variant", SPLITTABLE | UNSPLITTABLE)
def test_text_shares_concatenate_to_the_whole_table(tmp_path, monkeypatch, variant):
    monkeypatch.setattr(read, "PARTITION_BYTES", 1500)
    (tmp_path / "d").write_bytes((SPLITTABLE | UNSPLITTABLE)[variant])
    for rank_count in (1, 2, 5):
        rows = check_shares(tmp_path / "d", rank_count)
        assert (
            min(rows) > 0.8 * 150 / rank_count
            if variant in SPLITTABLE
            else np.count_nonzero(rows) == 1
        )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    notes=st.lists(st.text('ab ,;"\n\té', max_size=8), min_size=1, max_size=12),
    delimiter=st.sampled_from(",;|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    block_bytes=st.integers(100, 900),
    rank_count=st.integers(1, 5),
)
def test_shares_contain_the_written_cells(
    tmp_path_factory, notes, delimiter, line_end, block_bytes, rank_count
):
    notes = ["a"] * 8 + notes * (60 // len(notes))
    path = tmp_path_factory.getbasetemp() / "shares.csv"
    path.write_bytes(format_csv(notes, line_end, delimiter).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", block_bytes)
        patch.setattr(boundaries, "BLOCK_BYTES", block_bytes // 10)
        whole = concatenate_tables(
            partition for share in open_shares(path, rank_count) for partition in share
        )
    assert [note or "" for note in whole.columns["note"].to_pylist()] == notes
    lines = np.cumsum([2] + [1 + note.count("\n") for note in notes[:-1]])
    assert whole.row_numbers.tolist() == lines.tolist()


@pytest.mark.parametrize(
    "write_table",
    [
        lambda rows, path: parquet.write_table(rows, path, row_group_size=17),
        parquet.write_table,
    ],
)
def test_shares_of_parquet_are_even(tmp_path, monkeypatch, write_table):
    monkeypatch.setattr(read, "PARTITION_BYTES", 300)
    write_table(pa.table({"n": range(100), "y": list("ab") * 50}), tmp_path / "d")
    for rank_count in (1, 3, 4):
        assert min(check_shares(tmp_path / "d", rank_count)) >= 100 // rank_count - 1


@pytest.mark.parametrize("rank_count", [1, 2, 3, 4, 5])
def test_shares_of_many_files(tmp_path, rank_count):
    for name, text in {"a": QUOTED, "b": "", "c": "n,x,note,y\n", "d": PLAIN}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    (tmp_path / "e.csv").write_bytes(gzip.compress(b"Y,note,x,n\na,last,0.5,7\nb,last,1,8\n"))
    (tmp_path / "a.svm").write_text(SPARSE)
    (tmp_path / "b.svm").write_text("1 0:1 20:2\n")
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", X=np.eye(9), y=np.arange(9))
    assert sum(check_shares(tmp_path / "*.csv", rank_count)) == 302
    assert sum(check_shares(tmp_path / "*.svm", rank_count)) == 150
    assert sum(check_shares(tmp_path / "*.npz", rank_count)) == 18


def test_error_in_one_share_is_raised_on_reading_and_names_its_line(tmp_path):
    (tmp_path / "d").write_text(QUOTED + "1,2,3,4,5,6\n")
    first, last = open_shares(tmp_path / "d", 2)
    assert list(first)
    with pytest.raises(InputError, match=f"Line {QUOTED.count(chr(10)) + 1} of d"):
        list(last)


def test_no_rows_on_any_rank(tmp_path):
    (tmp_path / "d").write_text("a,b\n")
    assert [list(share) for share in open_shares(tmp_path / "d", 3)] == [[], [], []]
    with pytest.raises(InputError, match="d has no data rows"):
        unify_schemas([], tmp_path / "d", ReadOptions(), None)


@pytest.mark.parametrize("name", ["d.csv", "d.svm", "d.parquet", "d.npz"])
def test_pickled_partitions_are_small_and_match_the_estimate(tmp_path, monkeypatch, name):
    monkeypatch.setattr(read, "PARTITION_BYTES", 20_000)
    path, x = tmp_path / name, np.random.default_rng(0).normal(size=(4000, 2))
    if name == "d.npz":
        np.savez_compressed(path, X=x, y=x[:, 0] > 0)
    elif name == "d.parquet":
        parquet.write_table(pa.table({"x": x[:, 0], "id": [f"u{a}" for a in x[:, 1]]}), path)
    else:
        path.write_text("".join(f"a,{a},{b}\n" if "csv" in name else f"1 1:{a}\n" for a, b in x))
    partitions = list(read_share(path))
    assert len(partitions) >= 3
    assert all(
        cells.num_chunks == 1 for partition in partitions for cells in partition.columns.columns
    )
    assert max(len(pickle.dumps(partition, 5)) for partition in partitions) < 32_000
    assert (
        0.6 < estimate_table_bytes(path) / sum(partition.nbytes for partition in partitions) < 1.5
    )


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", "-2", "", "1e-3", "+4"], [1.5, -2, None, 0.001, 4]),
        (["1", "NA", " 3", "?", "nan"], [1, None, 3, None, None]),
        (["1.234", "2.5", "0.75", "3"], [1.234, 2.5, 0.75, 3]),
        (["1.234", "12", "5.678"], None),
        (["9007199254740993", "9007199254740992", "1"], None),
        (["12E3", "12000", "7"], None),
        (["1", "none", "2"], None),
        (["1", "inf", "2"], None),
    ],
)
def test_numbers_are_converted_only_where_no_meaning_is_lost(tmp_path, cells, numbers):
    path = tmp_path / "d"
    path.write_text("x,Code,y\n" + "".join(f"{cell},{cell},a\n" for cell in cells))
    (partition,) = read_share(path, ReadOptions(header=True, skiprows=0), as_text=["code"])
    verbatim = [cell or None for cell in cells]
    assert partition.columns["x"].to_pylist() == (numbers or verbatim)
    assert partition.columns["Code"].to_pylist() == verbatim


def test_large_file_gives_numbers_unless_a_later_cell_is_text(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 400)
    path = tmp_path / "d"
    rows = [f"{n}.5,{n},{n % 2}\n" for n in range(300)]
    path.write_text("".join(["x,code,y\n", *rows, "0.5,A7,1\n"]))
    assert read_table(path)[0].columns.to_pydict() == {
        "x": [n + 0.5 for n in range(300)] + [0.5],
        "code": [*map(str, range(300)), "A7"],
        "y": ["0", "1"] * 150 + ["1"],
    }
    assert next(read.read_batches(path)).columns["x"][0].as_py() == "0.5"
