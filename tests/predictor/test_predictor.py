"""Predictions against closed forms and scikit-learn, through saving, loading and files."""

import csv
import os
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit, softmax

from torchlogreg.data.delimited import reader as delimited
from torchlogreg.data.read import read_table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.model.heads import SigmoidHead, SoftmaxHead
from torchlogreg.predictor import Predictor, explanation, load, predict_file, scoring

# The fit of table Z, whose four cells have these probabilities.
Z_FIT = ([[np.log(9), np.log(1.5)]], [-np.log(3)])
Z_ROWS, Z_PROBABILITIES = [[0, 0], [1, 0], [0, 1], [1, 1]], [1 / 4, 3 / 4, 1 / 3, 9 / 11]
Z_TEXT = "x,z,y\n" + "0,0,no\n1,0,yes\n0,1,yes\n1,1,no\n" * 3


def build_model(directory, text, fit=None, head_class=SigmoidHead, probabilistic=True, **options):
    """Return a reloaded and an original model for the CSV `text`, with given or random weights."""
    (directory / "train").write_text(text, encoding="utf-8")
    table, layout = read_table(directory / "train")
    with warnings.catch_warnings(action="ignore"):
        prepared = prepare_data(table, ColumnOptions(**options), SplitOptions(test_size=0))
    target, width = prepared.target, prepared.train.inputs.width
    outputs = len(target.labels) if target.multilabel or len(target.labels) > 2 else 1
    rng = np.random.default_rng(0)
    weight, bias = fit or (rng.normal(size=(outputs, width)) / prepared.scaling.scale, None)
    bias = -(weight @ prepared.scaling.center) if bias is None else bias
    head = head_class(
        width, outputs, dtype=torch.float64, **{"multilabel": True} if target.multilabel else {}
    )
    head.load_state_dict(
        {"weight": torch.tensor(np.array(weight)), "bias": torch.tensor(np.array(bias))}
    )
    means = prepared.train.inputs.compute_logits(np.eye(width), np.zeros(width)).mean(0)
    original = Predictor(prepared.encoder, target, head, layout, probabilistic, means)
    original.save(directory)
    return load(directory), original


def score_text(model, directory, text, **options):
    (directory / "new").write_text(text, encoding="utf-8")
    result = predict_file(model, directory / "new", directory / "out.csv", **options)
    with (directory / "out.csv").open(newline="", encoding="utf-8") as output:
        return result, list(csv.DictReader(output))


def build_mixed_csv(seed, rows=60):
    rng = np.random.default_rng(seed)
    words = ["good", "bad", "late", "fast", "kind", "slow", "cheap", "价格"]
    frame = pd.DataFrame(
        {
            "id": [f"{n:05}" for n in range(rows)],
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(40, 9, rows).round(1)),
            "city": rng.choice(["Paris", "Köln", "New York, NY", ""], rows),
            "day": np.datetime64("2024-01-01") + rng.integers(0, 300, rows),
            "note": [" ".join(rng.choice(words, 7)) for _ in range(rows)],
            "ok": rng.random(rows) < 0.5,
            "y": np.resize([10, 20, 50], rows),
        }
    )
    return frame.to_csv(index=False)


@pytest.fixture
def z_model(tmp_path):
    return build_model(tmp_path, Z_TEXT, Z_FIT)[0]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        np.ndarray.tolist,
        torch.tensor,
        sparse.csr_array,
        lambda x: pd.DataFrame({"extra": "a", "z": x[:, 1], "x": x[:, 0]}),
        lambda x: pl.DataFrame({"z": x[:, 1], "x": x[:, 0]}),
        lambda x: {"z": x[:, 1], "x": x[:, 0]},
        lambda x: [{"z": str(b), "x": a} for a, b in x.tolist()],
    ],
)
def test_every_input_type_gives_the_same_predictions(z_model, convert):
    x = convert(np.array(Z_ROWS))
    np.testing.assert_allclose(z_model.predict_proba(x)[:, 1], Z_PROBABILITIES)
    np.testing.assert_allclose(expit(z_model.decision_function(x)), Z_PROBABILITIES)
    assert z_model.predict(x).tolist() == ["no", "yes", "no", "yes"]


@pytest.mark.parametrize("text", ["z,x\n0,1\n", "Z ;other;X\n0;a;1\n", "1,0\n", "1 0 no\n"])
def test_file_columns_match_by_name_or_position(z_model, tmp_path, text):
    _, rows = score_text(z_model, tmp_path, text)
    assert [(row["prediction"], float(row["p_yes"])) for row in rows] == [
        ("yes", pytest.approx(0.75))
    ]
    np.testing.assert_allclose(z_model.predict_proba(tmp_path / "new"), [[0.25, 0.75]])


def test_missing_column_is_named_and_nothing_is_written(z_model, tmp_path):
    with pytest.raises(InputError, match="missing 1 column.*'z'"):
        score_text(z_model, tmp_path, "x,w\n1,0\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "new", "train"]


def test_headerless_model_with_its_target_first(tmp_path):
    text = "no,0,0\nyes,1,0\nyes,0,1\nno,1,1\n" * 3
    model, _ = build_model(tmp_path, text, Z_FIT, target=("x1",))
    for new, scored in [("1,0\n", False), ("yes,1,0\n", True)]:
        result, rows = score_text(model, tmp_path, new)
        assert float(rows[0]["p_yes"]) == pytest.approx(0.75)
        assert (result.target is not None) == scored


def test_libsvm_file_narrower_or_wider_than_training(tmp_path):
    model, _ = build_model(tmp_path, "-1\n+1 1:1\n+1 2:1\n-1 1:1 2:1\n" * 3, Z_FIT)
    result, rows = score_text(model, tmp_path, "1 1:1\n")
    assert (rows[0]["prediction"], result.target.tolist()) == ("1", [1])
    with pytest.warns(InputWarning, match="1 value"):
        result, wider = score_text(model, tmp_path, "1:1 3:1\n2:1\n")
    assert [float(row["p_1"]) for row in rows + wider] == pytest.approx([0.75, 0.75, 1 / 3])
    assert (wider[1]["prediction"], result.target) == ("-1", None)


def test_softmax_keeps_its_labels(tmp_path):
    fit = ([[0], [np.log(4)], [np.log(10)]], np.log([1, 0.5, 0.5]))
    model, _ = build_model(tmp_path, "x,y\n" + "0,50\n1,10\n1,20\n0,10\n" * 3, fit, SoftmaxHead)
    assert model.classes_.tolist() == [10, 20, 50]
    assert model.predict({"x": [0, 1]}).tolist() == [10, 50]
    _, rows = score_text(model, tmp_path, "x\n1\n")
    expected = {"prediction": 50, "p_10": 0.125, "p_20": 0.25, "p_50": 0.625}
    assert {name: float(cell) for name, cell in rows[0].items()} == pytest.approx(expected)


def test_multilabel_output_has_columns_per_label(tmp_path):
    text = "x,a,b\n" + "0,0,1\n1,1,0\n2,1,1\n" * 3
    model, _ = build_model(tmp_path, text, ([[2.0], [2.0]], [-1.0, -3.0]), target=("a", "b"))
    result, rows = score_text(model, tmp_path, text)
    assert list(rows[0]) == ["prediction", "prediction_a", "prediction_b", "p_a", "p_b"]
    assert [row["prediction"] for row in rows[:3]] == ["", "a", "a|b"]
    assert [float(row["p_b"]) for row in rows[:3]] == pytest.approx(expit([-3, -1, 1]))
    assert model.predict({"x": 1}).tolist() == [[1, 0]]
    assert result.target[:2].tolist() == [[0, 1], [1, 0]]


def test_hinge_model_warns_that_it_has_no_probabilities(tmp_path):
    model, _ = build_model(tmp_path, Z_TEXT, Z_FIT, probabilistic=False)
    with pytest.warns(InputWarning, match="no probabilities"):
        assert score_text(model, tmp_path, "x,z\n1,0\n")[1] == [{"prediction": "yes"}]
    with pytest.raises(InputError, match="decision_function"):
        model.predict_proba(Z_ROWS)


def test_offset_is_added(tmp_path):
    model, _ = build_model(tmp_path, Z_TEXT, ([[2.0]], [-1.0]), offset="z")
    assert model.decision_function({"x": [0, 1], "z": [0.5, -3]}).tolist() == [-0.5, -2]


def test_kept_columns_preserve_their_text_and_escape_formulas(z_model, tmp_path):
    ids = ["007", "9007199254740993", "1.50", "", "-1", "=1+1"]
    text = "ID,x,z\n" + "".join(f"{cell},1,0\n" for cell in ids)
    _, rows = score_text(z_model, tmp_path, text, keep=["id"])
    assert list(rows[0]) == ["ID", "prediction", "p_no", "p_yes"]
    assert [row["ID"] for row in rows] == [*ids[:-1], "'=1+1"]
    with pytest.raises(InputError, match="keep names 'name'"):
        score_text(z_model, tmp_path, text, keep="name")


def test_only_rows_with_known_labels_are_evaluated(z_model, tmp_path):
    result, rows = score_text(z_model, tmp_path, "x,z,y\n1,0,YES\n0,0,\n0,1,no\n")
    assert (result.rows, len(rows), result.target.tolist()) == (3, 3, [1, 0])
    np.testing.assert_allclose(expit(result.logits[:, 0]), [3 / 4, 1 / 3])
    with pytest.warns(InputWarning, match="written, but not scored.*'cat'"):
        result, rows = score_text(z_model, tmp_path, "x,z,y\n1,0,cat\n0,0,dog\n")
    assert (result.target, len(rows)) == (None, 2)


def test_input_and_model_are_never_overwritten(z_model, tmp_path):
    os.link(tmp_path / "train", tmp_path / "hard.csv")
    (tmp_path / "soft.csv").symlink_to(tmp_path / "train")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("train", "hard.csv", "soft.csv", "absent/../train", "model.safetensors"):
        with pytest.raises(InputError, match="would overwrite"):
            predict_file(z_model, tmp_path / "train", tmp_path / name)
    for name, message in [(".", "directory"), ("a.xlsx", "as CSV"), ("train/a.csv", "cannot be")]:
        with pytest.raises(InputError, match=message):
            predict_file(z_model, tmp_path / "train", tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@settings(derandomize=True, deadline=None, max_examples=5)
@given(seed=st.integers(0, 999), block_bytes=st.integers(300, 3000), degree=st.integers(1, 2))
def test_saving_loading_and_streaming_change_no_prediction(
    tmp_path_factory, seed, block_bytes, degree
):
    directory = tmp_path_factory.mktemp("model")
    model, original = build_model(
        directory, build_mixed_csv(seed), head_class=SoftmaxHead, degree=degree
    )
    text = build_mixed_csv(seed + 1, rows=330).replace("Paris", "Rome")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(InputWarning, match="Rome") as caught:
        patch.setattr(delimited, "BLOCK_BYTES", block_bytes)
        patch.setattr(scoring, "_MAX_BATCH_LOGITS", 300)
        result, rows = score_text(model, directory, text, keep="id")
    assert len(caught) == 1
    with warnings.catch_warnings(action="ignore"):
        logits = original.decision_function(directory / "new")
        np.testing.assert_array_equal(model.decision_function(directory / "new"), logits)
        np.testing.assert_allclose(model.decision_function(pd.read_csv(directory / "new")), logits)
    assert [row["id"] for row in rows] == [f"{n:05}" for n in range(330)]
    output = [[float(row[f"p_{label}"]) for label in (10, 20, 50)] for row in rows]
    np.testing.assert_allclose(output, softmax(logits, axis=1), rtol=1e-9)
    assert result.target.tolist() == [0, 1, 2] * 110


def test_saved_threshold_determines_the_prediction(tmp_path):
    _, original = build_model(tmp_path, Z_TEXT, Z_FIT)
    original.head.threshold = 0.3
    original.save(tmp_path)
    assert load(tmp_path).predict(Z_ROWS).tolist() == ["no", "yes", "yes", "yes"]
    assert score_text(tmp_path, tmp_path, "x,z\n0,1\n")[1][0]["prediction"] == "yes"


def test_scored_rows_carry_weights_and_trials(tmp_path):
    model, _ = build_model(tmp_path, "x,w,y\n" + "0,1,no\n1,2,yes\n1,3,no\n" * 3, weight="w")
    result, _ = score_text(model, tmp_path, "W,x,y\n5,0,no\n,1,\n7,1,yes\n")
    assert (result.target.tolist(), result.weight.tolist()) == ([0, 1], [5, 7])
    assert score_text(model, tmp_path, "x,y\n0,no\n")[0].weight is None

    text = "x,n,w,y\n0,40,1,10\n1,40,2,30\n2,5,1,5\n"
    model, _ = build_model(tmp_path, text, ([[1.0]], [0.0]), trials="n", weight="w")
    result, rows = score_text(model, tmp_path, text)
    outcomes = zip(result.logits[:, 0], result.target, result.weight, strict=True)
    assert list(outcomes) == [(0, 0, 30), (0, 1, 10), (1, 0, 20), (1, 1, 60), (2, 1, 5)]
    assert len(rows) == 3
    with pytest.warns(InputWarning, match="not scored.*'n'"):
        assert score_text(model, tmp_path, "x,y\n0,1\n")[0].target is None


def get_reasons(row):
    ranks = [name.removeprefix("reason_") for name in row if name.startswith("reason_")]
    return {
        row[f"reason_{n}"]: float(row[f"contribution_{n}"]) for n in ranks if row[f"reason_{n}"]
    }


def test_explanations_start_from_the_average_row(z_model, tmp_path):
    _, [row] = score_text(z_model, tmp_path, "x,z\n0,1\n", explain=3)
    assert list(get_reasons(row)) == ["x", "z"]
    assert get_reasons(row) == pytest.approx({"x": -np.log(3), "z": np.log(1.5) / 2})
    assert float(row["base_log_odds"]) == pytest.approx(np.log(1.5) / 2)
    for count in (-1, 2.5, 10**6):
        with pytest.raises(InputError, match="explain"):
            score_text(z_model, tmp_path, "x,z\n0,1\n", explain=count)


def test_sparse_row_is_explained_by_its_stored_entries(tmp_path):
    text = "-1 1:1\n+1 2:1\n+1 3:1\n-1 1:1 2:1\n" * 3
    model, _ = build_model(tmp_path, text, ([[1.0, -2, 3]], [0.5]))
    _, rows = score_text(model, tmp_path, "1 1:5 2:1 3:1\n1\n1 2:2\n", explain=2)
    assert list(map(get_reasons, rows)) == [{"x1": 5, "x3": 3}, {}, {"x2": -4}]
    assert get_reasons(score_text(model, tmp_path, "1\n", explain=2)[1][0]) == {}


def test_the_offset_is_a_reason(tmp_path):
    model, _ = build_model(tmp_path, Z_TEXT, ([[2.0]], [-1.0]), offset="z")
    _, [row] = score_text(model, tmp_path, "x,z\n1,-3\n", explain=2)
    assert get_reasons(row) == {"z": -3, "x": 1}


@settings(derandomize=True, deadline=None, max_examples=4)
@given(seed=st.integers(0, 999), head_class=st.sampled_from([SigmoidHead, SoftmaxHead]))
def test_contributions_add_up_to_the_log_odds(tmp_path_factory, seed, head_class):
    directory = tmp_path_factory.mktemp("explained")
    model, _ = build_model(directory, build_mixed_csv(seed), head_class=head_class)
    text = build_mixed_csv(seed + 1).replace("Paris", "Rome")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(explanation, "_CHUNK_CELLS", 200)
        _, rows = score_text(model, directory, text, explain=20, keep="city")
        _, top_two_rows = score_text(model, directory, text, explain=2)
        logits = model.decision_function(directory / "new")
    for row, top_two, (*_, second, first) in zip(rows, top_two_rows, np.sort(logits), strict=True):
        reasons = get_reasons(row)
        total = float(row["base_log_odds"]) + sum(reasons.values())
        assert total == pytest.approx(first - second if head_class is SoftmaxHead else first)
        assert row["explained_class"] == row["prediction"]
        assert set(reasons) <= set(model.encoder.input_columns)
        assert (
            list(get_reasons(top_two)) == sorted(reasons, key=lambda name: -abs(reasons[name]))[:2]
        )
        if row["city"] == "Rome":
            assert reasons.get("city", 0) == pytest.approx(0)
