"""Stata, SPSS and SAS files: labels and missing codes, in training and in prediction."""

import datetime
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import torchlogreg
from torchlogreg.data.formats import readstat
from torchlogreg.data.read import read_table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.predictor import predict_file

pyreadstat = pytest.importorskip("pyreadstat")

VALUE_LABELS = {"race": {1: "white", 2: "black", 3: "None"}, "y": {0: "died early", 1: "alive"}}
WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav}


@pytest.fixture
def study():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.integers(20, 80, 200), "race": random.integers(1, 4, 200)})
    return frame.assign(y=(frame.age / 20 + random.logistic(size=200) > 2).astype(int))


def write_file(frame, path, labels=VALUE_LABELS, **arguments):
    WRITERS[path.suffix[1:]](frame, path, variable_value_labels=labels, **arguments)
    return path


def train_model(path, **settings):
    config = {f"data.{key}": value for key, value in settings.items()}
    return torchlogreg.train(path, config={"experiment": "inference", **config})


def score_file(model, path):
    predict_file(model, path, output := path.with_suffix(".csv"))
    return pd.read_csv(output).iloc[:, -1]


@pytest.mark.parametrize(("suffix", "stream"), [("dta", False), ("sav", True)])
def test_labels_give_the_levels_the_reference_and_the_event(study, tmp_path, suffix, stream):
    path = write_file(study, tmp_path / f"a.{suffix}", column_labels={"age": "Age in years"})
    train_model(path, stream=stream).predictor.save(tmp_path)
    model, expected = torchlogreg.load(tmp_path), smf.logit("y ~ age + C(race)", study).fit(disp=0)
    assert model.terms_ == ["age", "race[black]", "race[None]"]
    assert model.classes_.tolist() == ["died early", "alive"]
    assert model.encoder.variable_labels == {"age": "Age in years"}
    np.testing.assert_allclose(score_file(model, path), expected.predict(), 1e-6)


def test_new_rows_are_read_as_the_training_rows_were(study, tmp_path):
    labels = VALUE_LABELS | {"age": {79: "79 or older"}}
    with pytest.warns(InputWarning, match="'age'.*79 = 79 or older"):
        model = train_model(write_file(study, tmp_path / "a.dta", labels)).predictor
    # Here every age has a label, and one race has none.
    rows = pd.DataFrame({"age": [79, 79], "race": [2, 7], "y": [0, 1]})
    with pytest.warns(InputWarning, match="not seen in training: '7'"):
        scores = score_file(model, write_file(rows, tmp_path / "b.dta", labels))
    assert scores[0] == pytest.approx(model.predict_proba({"age": 79, "race": "black"})[0, 1])


@pytest.mark.parametrize("from_csv", [False, True])
def test_numeric_columns_keep_their_codes(study, tmp_path, from_csv):
    path = write_file(study, tmp_path / "a.sav")
    study.to_csv(tmp_path / "codes.csv", index=False)
    result = train_model(
        tmp_path / "codes.csv" if from_csv else path, numeric="race", test_path=path
    )
    expected = smf.logit("y ~ age + race", study).fit(disp=0).predict()
    np.testing.assert_allclose(score_file(result.predictor, path), expected, 1e-6)
    assert result.metrics["test"]["log_loss"] == pytest.approx(result.metrics["train"]["log_loss"])


def test_missing_codes_are_missing_cells(tmp_path):
    spss = pd.DataFrame({"x": [1.0, -9.0, 98.0, 2.0]})
    ranges = {"x": [-9, {"lo": 97, "hi": 99}]}
    write_file(spss, tmp_path / "a.sav", {"x": {-9: "refused"}}, missing_ranges=ranges)
    stata = pd.DataFrame({"x": [1.0, "a", None, 2.0]})
    write_file(stata, tmp_path / "a.dta", {"x": {"a": "refused"}}, missing_user_values={"x": ["a"]})
    for name in "a.sav", "a.dta":
        assert read_table(tmp_path / name)[0].columns["x"].to_pylist() == [1, None, None, 2]


def test_all_batches_and_files_agree_on_the_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(readstat, "BATCH_CELLS", 4)
    labels = dict.fromkeys("ab", {1: "other", 2: "other"})
    write_file(pd.DataFrame({"a": [1, 2, 1, 1], "b": [1, 2, 1, 5]}), tmp_path / "1.dta", labels)
    write_file(pd.DataFrame({"a": [3], "b": [1]}), tmp_path / "2.dta", labels)
    with pytest.warns(InputWarning, match="'b' of 1.dta"):
        columns = read_table(tmp_path)[0].columns.to_pydict()
    assert columns["a"] == ["other (1)", "other (2)", "other (1)", "other (1)", "3"]
    assert columns["b"] == [1, 2, 1, 5, 1]


@pytest.mark.parametrize("kind", ["dta", "sav", "xport", "por"])
def test_each_format_keeps_numbers_text_and_dates(kind, tmp_path):
    cells = {"N": [1.5, None], "S": ["a", "007"], "D": [datetime.date(2020, 2, 29), None]}
    getattr(pyreadstat, f"write_{kind}")(pd.DataFrame(cells), path := tmp_path / f"a.{kind}")
    assert read_table(path)[0].columns.to_pydict() == cells


def test_a_truncated_file_or_an_absent_library_is_one_line(study, tmp_path, monkeypatch):
    path = write_file(study, tmp_path / "a.dta")
    path.write_bytes(path.read_bytes()[:2500])
    with pytest.raises(InputError, match="a.dta cannot be read as a Stata"):
        read_table(path)
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match=r"torchlogreg\[readstat\]"):
        read_table(path)
