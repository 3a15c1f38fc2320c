"""Type inference gets cells verbatim: `NA` as distinct from `"NA"`, and zero-padded codes."""

import pytest

from torchlogreg.data import read
from torchlogreg.data.delimited import reader
from torchlogreg.data.read import read_batches, read_share, read_table
from torchlogreg.data.schema import get_schema, unify_schemas


def write_file(tmp_path, text):
    path = tmp_path / "table.csv"
    path.write_text(text)
    return path


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", ", " "])
@pytest.mark.parametrize("block_bytes", [16, 2**21])
def test_r_file_has_null_for_unquoted_na(tmp_path, monkeypatch, delimiter, block_bytes):
    monkeypatch.setattr(reader, "BLOCK_BYTES", block_bytes)
    rows = [['"note"', '"region"', '"x"']]
    rows += [['"a ""NA"" b"', cell, "1.5"] for cell in ['"EU"', "NA", '"NA"', '"EU"'] * 10]
    rows += [["NA", "NA", "NA"]]
    path = write_file(tmp_path, "".join(delimiter.join(row) + "\n" for row in rows))
    table, _ = read_table(path)
    assert table.columns.to_pydict() == {
        "note": ['a "NA" b'] * 40 + [None],
        "region": ["EU", None, "NA", "EU"] * 10 + [None],
        "x": ["1.5"] * 40 + ["NA"],
    }
    assert table.quoted_na_columns == {"region"}


def test_unquoted_na_stays_distinct_from_empty(tmp_path):
    table, _ = read_table(write_file(tmp_path, 'region,y\nEU,0\nNA,1\n,0\n"A,B",1\n'))
    assert table.columns["region"].to_pylist() == ["EU", "NA", None, "A,B"]
    assert not table.quoted_na_columns


def test_single_row_follows_the_quoting_of_the_header(tmp_path):
    for header, expected in ('"region","x"', None), ("region,x", "NA"):
        (batch,) = read_batches(write_file(tmp_path, f"{header}\nNA,1\n"))
        assert batch.columns["region"].to_pylist() == [expected]


def read_all_partitions(path, rank_count):
    """Return the partitions of all ranks, after `unify_schemas`."""
    surveys = []
    for rank in range(rank_count):
        read_share(path, rank=rank, rank_count=rank_count, gather=surveys.append)
    partitions = [
        partition
        for rank in range(rank_count)
        for partition in read_share(
            path, rank=rank, rank_count=rank_count, gather=lambda _: surveys
        )
    ]
    converter, _ = unify_schemas(list(map(get_schema, partitions)), path, read.DEFAULT_OPTIONS)
    return list(map(converter.convert_batch, partitions))


def test_quoted_na_is_known_to_every_rank(tmp_path):
    path = write_file(tmp_path, "region,y\n" + "EU,0\nAPAC,1\n" * 200 + '"NA",1\n')
    assert [partition.quoted_na_columns for partition in read_all_partitions(path, 2)] == [
        {"region"}
    ] * 2


@pytest.mark.parametrize("width", [5, 12])
def test_codes_keep_leading_zeros_in_large_files(tmp_path, monkeypatch, width):
    monkeypatch.setattr(read, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 2**13)
    codes = [f"{number * 10**width // 3001:0{width}}" for number in range(3000)]
    lines = (f"{code},{index},{index % 2}\n" for index, code in enumerate(codes))
    path = write_file(tmp_path, "code,count,y\n" + "".join(lines))
    table, _ = read_table(path)
    assert table.columns["code"].to_pylist() == codes
    assert table.columns["count"].to_pylist() == list(range(3000))
    assert [
        code
        for partition in read_all_partitions(path, 2)
        for code in partition.columns["code"].to_pylist()
    ] == codes
