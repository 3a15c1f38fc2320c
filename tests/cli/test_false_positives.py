"""Ordinary files that the rules for identifiers, codes, totals and missing values must not harm."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from features.feature_tables import build_table, fit_encoder, prepare_unsplit

from torchlogreg.data import read as files
from torchlogreg.data.delimited import reader as delimited
from torchlogreg.errors import InputWarning
from torchlogreg.features.column import Column, ColumnCells
from torchlogreg.features.parsing.keys import compute_key

ROW_COUNT = 300
RANDOM = np.random.default_rng(0)
ROW_NUMBERS = np.arange(ROW_COUNT)
OTHER_COLUMNS = {"z": RANDOM.normal(size=ROW_COUNT), "y": RANDOM.integers(2, size=ROW_COUNT)}


def write_lines(path, lines):
    Path(path).write_text("\n".join([*lines, ""]), encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mobile", RANDOM.integers(400, size=ROW_COUNT)),
        ("claim_num", RANDOM.lognormal(3, 1, ROW_COUNT).astype(int)),
        ("id_score", RANDOM.integers(300, 850, ROW_COUNT)),
        ("temperature", ROW_NUMBERS),
        ("income", [f"{value:06}" for value in RANDOM.integers(9000, 200_000, ROW_COUNT)]),
    ],
)
def test_a_quantity_stays_one_numeric_term(name, values):
    prepared = prepare_unsplit(build_table(**{name: values}, **OTHER_COLUMNS))
    assert prepared.encoder.terms.names == [name, "z"] and prepared.groups is None


def test_a_padded_area_code_is_a_category():
    prepared = prepare_unsplit(build_table(area_code=["02134", "10001"] * 150, **OTHER_COLUMNS))
    assert prepared.encoder.terms.names == ["z", "area_code[02134]", "area_code[10001]"]


@pytest.mark.parametrize(
    ("inner", "outer"),
    [(ROW_NUMBERS // 2, ROW_NUMBERS // 4), (ROW_NUMBERS.clip(1), ROW_NUMBERS.clip(1) + 7000)],
    ids=["nested", "one duplicated row"],
)
def test_the_outermost_of_nested_ids_is_the_group(inner, outer):
    prepared = prepare_unsplit(build_table(patient_id=inner, household_id=outer, **OTHER_COLUMNS))
    assert prepared.encoder.terms.names == ["z"]
    assert ((prepared.groups[:, None] == prepared.groups) == (outer[:, None] == outer)).all()


@pytest.mark.parametrize("levels", [["I", "II", "III", "IV"], ["A", "B", "AB", "O"]])
@pytest.mark.filterwarnings("ignore:Complete cases")
def test_na_in_a_scale_with_one_letter_levels_is_missing(levels):
    prepared = prepare_unsplit(
        build_table(x=[*levels, "NA"] * 60, **OTHER_COLUMNS), drop_reference=True
    )
    assert prepared.dropped_row_count == 60


def test_percentage_splits_are_levels_and_not_durations():
    assert fit_encoder(["50:50", "70:30"] * 5).terms.names == ["x[50:50]", "x[70:30]"]


@pytest.mark.parametrize(
    ("event", "other"),
    [("Present", "Absent"), ("case", "control"), ("tested_positive", "tested_negative")],
)
def test_an_affirmative_label_is_the_event_even_as_the_majority(event, other):
    table = build_table(z=OTHER_COLUMNS["z"], y=[event, event, other] * 100)
    assert prepare_unsplit(table).target.labels == [other, event]


def test_vectorized_keys_equal_the_key_of_each_value():
    values = ["Ab c", "a  b", "a\tb", "N/A", "NaN", "e5", "1.50", "Straße", "ＡB", "x.", ""]
    table = build_table(x=values)
    column = Column(ColumnCells("x", pa.chunked_array([values])), table, None)
    assert column.keys[:-1] == list(map(compute_key, values))


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("is_configured", [True, False])
def test_the_size_of_a_file_does_not_change_a_value(shell, monkeypatch, stream, is_configured):
    commas = [] if is_configured else [f"{index},5,{index % 2}" for index in range(3000)]
    points = [f"{1 + index}.{'5' if index % 3 == 0 else '250'},{index % 2}" for index in range(150)]
    Path("parts").mkdir()
    for name, lines in ("a", commas), ("b", points):
        if lines:
            write_lines(f"parts/{name}.csv", ["x;y", *(";".join(x.rsplit(",", 1)) for x in lines)])
    arguments = "data=file", "data.path=parts", "data.test_size=0", f"data.stream={stream}"
    monkeypatch.setattr(files, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2**12)
    run = shell.train(*arguments, *["data.decimal=comma"] * is_configured)
    assert "to 150250; decimal comma" in run.stdout


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_last_test_row_with_the_trained_level_total_is_scored(shell, stream):
    rows = [f"{('Total', 'Shell', 'BP')[index % 3]},{index % 7},{index % 2}" for index in range(60)]
    write_lines("train.csv", ["brand,x,y", *rows])
    write_lines("test.csv", ["brand,x,y", *rows[1:3] * 5, "Total,3,1"])
    arguments = "data.path=train.csv", "data.test_path=test.csv", f"data.stream={stream}"
    run = shell.train("data=file", *arguments)
    assert run.metrics["test"]["rows"] == 11


def test_missing_values_is_rejected_for_a_matrix(shell):
    np.savez(
        "matrix.npz",
        X=np.where(ROW_NUMBERS % 9, OTHER_COLUMNS["z"], -99)[:, None],
        y=OTHER_COLUMNS["y"],
    )
    message = shell.expect_error(
        "train", "data=file", "data.path=matrix.npz", "data.missing_values=[-99]"
    )
    assert "data.missing_values lists '-99'" in message


def test_blank_held_out_cells_give_no_warning_after_a_complete_case_fit(shell):
    rows = [
        f"{index % 11 if index % 10 else ''},{'abc'[index % 3] if index % 7 else ''},{label}"
        for index, label in enumerate(OTHER_COLUMNS["y"])
    ]
    write_lines("table.csv", ["x,level,y", *rows])
    run = shell.train("data=file", "data.path=table.csv", "regularization=none")
    output = run.stdout + run.stderr
    assert "Complete cases" in output
    assert "mean stands in" not in output and "not seen in training" not in output


def test_a_fit_without_an_intercept_prints_no_intercept_row(shell):
    write_lines(
        "table.csv", ["x,y", *(f"{x},{y}" for x, y in zip(*OTHER_COLUMNS.values(), strict=True))]
    )
    arguments = "data.path=table.csv", "experiment=inference", "model.fit_intercept=false"
    output = shell.train("data=file", *arguments).stdout
    assert "std error" in output and "(intercept)" not in output


def test_a_dos_end_of_file_marker_is_no_truncated_row(tmp_path):
    (path := tmp_path / "table.csv").write_text("x,y\n1,0\n2,1\n3,0\n\x1a")
    assert files.read_table(path)[0].columns["x"].to_pylist() == ["1", "2", "3"]


def test_a_short_last_line_is_complete_where_earlier_lines_are_as_short(tmp_path):
    (path := tmp_path / "table.csv").write_text("y,x,note\n0,1,late\n1,2\n0,3,late\n1,4")
    with pytest.warns(InputWarning, match="2 line.s. end early"):
        assert files.read_table(path)[0].columns["x"].to_pylist() == ["1", "2", "3", "4"]


def test_an_id_with_a_penalty_factor_is_a_feature():
    table = build_table(store_id=ROW_NUMBERS % 60, **OTHER_COLUMNS)
    assert (
        prepare_unsplit(table, factors={"store_id": 2.0}).encoder.terms.sources.count("store_id")
        == 60
    )
