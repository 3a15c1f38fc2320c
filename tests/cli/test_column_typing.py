"""Typing and level matching from a file to the saved model. A level's P is its observed rate."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.api import Logit, add_constant

from torchlogreg import load
from torchlogreg.errors import InputWarning

UNPENALIZED = ("regularization=none", "data.test_size=0", "data.missing=impute")
LOW, HALF, HIGH = (10, 30), (20, 20), (30, 10)


def build_frame(counts, labels=(1, 0)):
    """`counts` maps each value of column x to its row count for each of `labels`."""
    rows = [
        (value, label)
        for value, per_label in counts.items()
        for label, count in zip(labels, per_label, strict=True)
        for _ in range(count)
    ]
    return pd.DataFrame(rows, columns=["x", "y"])


def train(shell, frame, *overrides, path="train.csv"):
    frame.to_csv(path, index=False) if path.endswith(".csv") else frame.to_parquet(path)
    return shell.train(f"data.path={path}", *UNPENALIZED, *overrides)


def predict_event(run, values):
    return load(run.directory).predict_proba({"x": list(values)})[:, 1]


@pytest.mark.parametrize(
    ("counts", "overrides", "terms"),
    [
        ({"AA": LOW, "Aa": HALF, "aa": HIGH}, [], ["Aa", "aa"]),
        ({"APAC": HALF, "EU": HALF, "NA": HIGH, "": LOW}, [], ["EU", "NA", "(missing)"]),
        (
            {"02134": HIGH, "07030": LOW, "10001": HIGH, "94110": LOW},
            [],
            ["07030", "10001", "94110"],
        ),
        ({"250.1": LOW, "250.10": HIGH}, ["data.categorical=x"], ["250.10"]),
        ({"Male": LOW, "male": HIGH, "f": HALF}, ["data.ignore_case=false"], ["Male", "male"]),
        ({"EU": LOW, "NA": HIGH, "-99": HALF}, ["data.missing_values=[-99]"], ["NA", "(missing)"]),
    ],
    ids=["genotypes", "region", "postal codes", "diagnosis codes", "ignore_case", "missing_values"],
)
@pytest.mark.parametrize("stream", ["false", "true"])
def test_distinct_values_get_their_own_rates(shell, counts, overrides, terms, stream):
    run = train(shell, build_frame(counts), f"data.stream={stream}", *overrides)
    assert load(run.directory).terms_ == [f"x[{level}]" for level in terms]
    assert_allclose(
        predict_event(run, counts), [events / 40 for events, _ in counts.values()], 1e-6
    )


@pytest.mark.parametrize("overrides", [[], ["data.decimal=point"]])
def test_one_typo_does_not_change_the_decimal_mark(shell, overrides):
    random = np.random.default_rng(0)
    amounts = random.integers(1000, 10_000, 2000)
    y = (random.random(2000) < expit((amounts - 5000) / 2000)).astype(int)
    frame = pd.DataFrame({"x": ["1,25", *(f"{amount:,}" for amount in amounts[1:])], "y": y})
    run = train(shell, frame, *overrides, "data.missing=drop")
    expected = Logit(y[1:], add_constant(amounts[1:])).fit(disp=0).params[1]
    assert run.read_coefficients()["x"] == pytest.approx(expected, rel=1e-6)
    assert "'1,25' (row 2)" in " ".join(run.stderr.split())


def test_another_row_does_not_change_the_order_of_day_and_month(shell):
    run = train(shell, build_frame({"13/01/2024": LOW, "01/12/2024": HIGH}))
    assert_allclose(predict_event(run, ["01/12/2024"]), 0.75, 1e-6)
    with pytest.warns(InputWarning, match=r"day first.*'12/25/2024' \(row 2\)"):
        assert_allclose(predict_event(run, ["01/12/2024", "12/25/2024"])[0], 0.75, 1e-6)


def test_two_digit_birth_years_are_in_one_century(shell):
    counts = {"15/06/55": HIGH, "15/06/65": (24, 16), "15/06/75": (16, 24), "15/06/85": LOW}
    run = train(shell, build_frame(counts))
    expected = [0.752761, 0.591716, 0.408284, 0.247239]
    assert_allclose([predict_event(run, [born])[0] for born in counts], expected, atol=1e-6)
    assert_allclose(predict_event(run, ["1955-06-15", "1985-06-15"]), expected[::3], atol=1e-6)


def test_durations_beyond_a_day_are_one_number(shell):
    run = train(shell, build_frame({"10:00": LOW, "26:30": HIGH}))
    assert run.read_coefficients()["x"] == pytest.approx(np.log(9) / 16.5)
    assert_allclose(predict_event(run, ["18:15:00", "1 days 02:30:00"]), [0.5, 0.75], 1e-6)


def test_mixed_currencies_are_rejected(shell):
    build_frame({"$5": LOW, "¥5": HALF, "€5": HIGH}).to_csv("train.csv", index=False)
    message = shell.expect_error("train", "data.path=train.csv")
    assert all(text in message for text in ("'x'", "'$'", "'¥'", "'€'"))


def test_each_bound_has_an_indicator(shell):
    counts = {"6": LOW, "8": HIGH, "<5": HALF, ">12": LOW, "10+": HIGH}
    run = train(shell, build_frame(counts))
    assert load(run.directory).terms_ == ["x", "x[<5]", "x[10+]", "x[>12]"]
    assert_allclose(predict_event(run, counts), [0.25, 0.75, 0.5, 0.25, 0.75], 1e-6)


@pytest.mark.parametrize("missing", ["drop", "error", "auto"])
def test_ambiguous_na_drops_no_rows(shell, missing):
    build_frame({"APAC": HALF, "EU": LOW, "NA": HIGH}).to_csv("train.csv", index=False)
    arguments = "data.path=train.csv", "regularization=none", f"data.missing={missing}"
    assert "data.missing_values" in shell.expect_error("train", *arguments)
    run = shell.train(*arguments, "data.missing_values=[]", "data.test_size=0")
    assert_allclose(predict_event(run, ["NA"]), 0.75, 1e-6)


@pytest.mark.parametrize("codes", [("APAC", "EU"), ("AMERICAS", "PACIFIC")])
def test_complete_cases_keep_na_beside_empty_cells(shell, codes):
    frame = build_frame({**dict.fromkeys(codes, HALF), "NA": HIGH, "": LOW})
    run = train(shell, frame, "data.missing=auto")
    assert_allclose(predict_event(run, ["NA"]), 0.75, 1e-6)


def test_quoted_na_is_a_level_and_unquoted_na_is_missing(shell):
    frame = build_frame({'"Peru"': HALF, '"NA"': HIGH, "NA": LOW})
    Path("train.csv").write_text('"x","y"\n' + "".join(f"{x},{y}\n" for x, y in frame.to_numpy()))
    run = shell.train("data.path=train.csv", *UNPENALIZED)
    assert_allclose(predict_event(run, ["NA", None]), [0.75, 0.25], 1e-6)


@pytest.mark.parametrize("stream", ["false", "true"])
def test_declared_categories_keep_their_levels_and_order(shell, stream):
    frame = build_frame({"low": LOW, "medium": HALF, "high": HIGH}, labels=("worse", "better"))
    frame["x"] = pd.Categorical(frame["x"], ["low", "medium", "high", "unused"], ordered=True)
    frame["y"] = pd.Categorical(frame["y"], ["better", "worse"], ordered=True)
    run = train(shell, frame, f"data.stream={stream}", path="train.parquet")
    odds_ratios = run.read_coefficients("odds_ratio")
    assert list(odds_ratios)[1:] == ["x[medium]", "x[high]"]
    assert_allclose(list(odds_ratios.values())[1:], [3, 9], 1e-6)


def test_declared_category_of_digits_has_levels(shell):
    frame = build_frame({"1": LOW, "2": HIGH, "3": LOW}).astype({"x": "category"})
    run = train(shell, frame, path="train.parquet")
    assert_allclose(predict_event(run, [1, 2, 3]), [0.25, 0.75, 0.25], 1e-6)


def test_without_an_intercept_every_level_has_a_term(shell):
    run = train(shell, build_frame({"a": LOW, "b": HIGH}), "model.fit_intercept=false")
    assert_allclose(predict_event(run, "ab"), [0.25, 0.75], 1e-6)


def test_one_hot_labels_are_one_softmax(shell):
    frame = build_frame({0: (20, 10, 10), 2: (5, 10, 25), 3: (10, 20, 10)}, labels="abc")
    one_hot = pd.get_dummies(frame, columns=["y"], prefix="", prefix_sep="", dtype=int)
    expected = load(train(shell, frame).directory).predict_proba({"x": [0, 2, 3]})
    model = load(train(shell, one_hot, "data.target=[a,b,c]").directory)
    assert_allclose(model.predict_proba({"x": [0, 2, 3]}), expected, 1e-6)
    assert model.predict({"x": [0]}).tolist() == ["a"]
    multilabel = load(train(shell, one_hot, "data.target=[a,b,c]", "model=sigmoid").directory)
    assert multilabel.predict({"x": [0]}).shape == (1, 3)


def test_the_rarer_text_label_is_the_event(shell):
    run = train(shell, build_frame({0: (2, 38), 1: (8, 32)}, labels=("bad", "good")))
    assert load(run.directory).classes_.tolist() == ["good", "bad"]
    assert_allclose(predict_event(run, [0, 1]), [0.05, 0.2], 1e-6)
