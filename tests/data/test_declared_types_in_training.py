"""Declared types of a file decide the target, the terms and the column table of a run."""

import numpy as np
import pandas as pd
import pytest

from torchlogreg.data.frames import from_matrix
from torchlogreg.data.read import read_table
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data

DOSES = ["low", "medium", "high"]
ALL_ROWS = SplitOptions(test_size=0)


def test_parquet_categories_and_index(tmp_path):
    frame = pd.DataFrame(
        {
            "region": np.tile(["north", "south"], 30),
            "grade": pd.Categorical(np.repeat([1, 2, 3], 20)),
            "dose": pd.Categorical(np.tile(np.repeat(DOSES, 2), 10), DOSES, ordered=True),
            "response": pd.Categorical(DOSES * 20, DOSES, ordered=True),
        }
    )
    frame.set_index("region").to_parquet(tmp_path / "table")
    table, _ = read_table(tmp_path / "table")
    prepared = prepare_data(table, ColumnOptions(drop_reference=True), ALL_ROWS)
    assert (prepared.target.columns, prepared.target.labels) == (["response"], DOSES)
    assert prepared.encoder.terms.names == ["grade[2]", "grade[3]", "dose[medium]", "dose[high]"]
    named = prepare_data(table, ColumnOptions(features=["region"]), ALL_ROWS)
    assert named.encoder.terms.names == ["region[north]", "region[south]"]


@pytest.mark.parametrize(("scale", "expected"), [("auto", "standardised"), ("none", "not scaled")])
def test_column_table_reports_whether_a_matrix_is_scaled(scale, expected):
    x = np.random.default_rng(0).normal(5, 3, (40, 2))
    prepared = prepare_data(from_matrix(x, np.arange(40) % 2), ColumnOptions(scale=scale), ALL_ROWS)
    assert expected in prepared.encoder.decisions[0].description
    assert prepared.scaling.center == pytest.approx(x.mean(0) * (scale == "auto"))
