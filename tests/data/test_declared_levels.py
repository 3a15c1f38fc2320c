"""Declared categories are stored in the table, and preserved by every operation on it."""

import numpy as np
import pandas as pd
import pytest

from torchlogreg.data.batches import concatenate_tables
from torchlogreg.data.frames import from_frame
from torchlogreg.data.options import ReadOptions
from torchlogreg.data.read import read_batches, read_share, read_table
from torchlogreg.data.schema import get_schema, unify_schemas
from torchlogreg.data.table import DeclaredLevels
from torchlogreg.errors import InputError

DOSES = ("low", "medium", "high")
DECLARED = {"dose": DeclaredLevels(DOSES, ordered=True)}


def make_frame(levels=DOSES, name="dose"):
    return pd.DataFrame({name: pd.Categorical(levels[::-1], levels, ordered=True), "y": 1})


def test_table_operations_preserve_declarations():
    table = from_frame(make_frame())
    for derived in (
        table,
        table.take(np.array([1])),
        table.slice_rows(0, 1),
        concatenate_tables([table] * 2),
    ):
        assert derived.declared_levels == DECLARED
    assert table.rename_columns(["y", "x"]).declared_levels == {"y": DECLARED["dose"]}


def test_files_with_subsets_of_the_levels_share_one_order(tmp_path):
    make_frame(("medium", "high")).to_parquet(tmp_path / "1.parquet")
    make_frame(("low", "medium"), name="Dose").to_parquet(tmp_path / "2.parquet")
    assert read_table(tmp_path)[0].declared_levels == DECLARED
    partitions = list(read_share(tmp_path))
    converter, _ = unify_schemas(list(map(get_schema, partitions)), tmp_path, ReadOptions())
    assert [converter.convert_batch(partition).declared_levels for partition in partitions] == [
        DECLARED
    ] * 2
    assert [list(batch.declared_levels) for batch in read_batches(tmp_path)] == [["dose"]] * 2


def test_contradictory_orders_are_rejected():
    with pytest.raises(InputError, match="'dose'.*order its levels"):
        concatenate_tables([from_frame(make_frame()), from_frame(make_frame(DOSES[::-1]))])


def test_dictionary_encoded_text_of_a_csv_file_is_not_declared(tmp_path):
    (tmp_path / "a.csv").write_text("dose,y\n" + "low,1\n" * 10)
    assert read_table(tmp_path / "a.csv")[0].declared_levels == {}
