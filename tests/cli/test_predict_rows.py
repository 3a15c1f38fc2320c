"""`predict` writes one row for each input row, or refuses a file that it cannot score."""

from pathlib import Path

import pytest
from pytest import approx

from torchlogreg import load
from torchlogreg.predictor import scoring

PREDICT = "predict", "run=run", "input=new.csv", "output=scored.csv"


def write_lines(path, lines):
    Path(path).write_text("\n".join([*lines, ""]), encoding="utf-8")


@pytest.fixture
def trained_run(shell):
    """P is 0.25 for `Partial` and 0.75 for `Total`, whatever the mass."""
    lines = ["cover,mass,y"]
    for cover, event_count in ("Total", 15), ("Partial", 5):
        lines += [
            f"{cover},{mass},{int(row < event_count)}" for row in range(20) for mass in (1, 2)
        ]
    write_lines("train.csv", lines)
    shell.train("data.path=train.csv", "experiment=inference", "hydra.run.dir=run")


def predict_probabilities(shell, rows):
    write_lines("new.csv", ["cover,mass", *rows])
    scored = shell.run(*PREDICT)
    assert scored.status == 0, scored.stderr
    return [float(row["p_1"]) for row in scored.read_rows("scored.csv")]


def test_an_interior_empty_row_is_scored_and_trailing_ones_are_not(shell, trained_run):
    rows = ["Partial,1", ",", "Total,2", "Partial,2", ",", ","]
    assert predict_probabilities(shell, rows) == approx([0.25, 0.5, 0.75, 0.25])


def test_a_last_row_with_the_trained_level_total_is_scored(shell, trained_run):
    rows = ["Partial,1", "Partial,2", "Partial,1", "Total,4"]
    assert predict_probabilities(shell, rows) == approx([0.25, 0.25, 0.25, 0.75])


def test_a_real_total_is_not_a_row(shell, trained_run):
    rows = ["Partial,1", "Partial,2", "Partial,1", "Grand total,4"]
    assert predict_probabilities(shell, rows) == approx([0.25] * 3)


@pytest.mark.parametrize("row, column", [("Partial,1 kg", "mass"), ("Teilweise,1", "cover")])
def test_twenty_rows_without_a_usable_cell_in_a_column_are_rejected(
    shell, trained_run, row, column
):
    write_lines("new.csv", ["cover,mass", *[row] * 20])
    write_lines("scored.csv", ["earlier"])
    assert f"Column '{column}'" in shell.expect_error(*PREDICT)
    assert Path("scored.csv").read_text() == "earlier\n"
    assert len(predict_probabilities(shell, [row] * 19)) == 19


def test_the_error_counts_all_batches_and_changes_no_probability(shell, trained_run, monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_BATCH_LOGITS", 7)
    rows = ["Teilweise,1"] * 30
    assert predict_probabilities(shell, [*rows, "Partial,1"]) == approx([0.5] * 30 + [0.25])
    write_lines("new.csv", ["cover,mass", *rows])
    assert "Column 'cover'" in shell.expect_error(*PREDICT)
    with pytest.warns(UserWarning, match="not seen in training"):
        assert load("run").predict_proba("new.csv")[:, 1] == approx([0.5] * 30)
