"""Vector-valued columns, arrays and tensors give scikit-learn's fit on the plain matrix."""

import datetime as dt
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from pyarrow import feather, parquet
from safetensors.torch import save_file
from scipy import sparse
from sklearn.linear_model import LogisticRegression as Reference

from torchlogreg import LogisticRegression, load
from torchlogreg.data.batches import concatenate_tables
from torchlogreg.data.frames import as_table
from torchlogreg.data.read import read_batches, read_table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.predictor import predict_file

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4)).astype(np.float32)
CLASS_INDEXES = (X[:, :3] + RNG.gumbel(size=(120, 3))).argmax(1)
Y = np.array(["cat", "dog", "fox"])[CLASS_INDEXES]
FRAME = pd.DataFrame({"embedding": list(X), "label": Y})
REFERENCE = Reference(tol=1e-10).fit(X.astype(float), Y)
EXPECTED_PROBABILITIES = REFERENCE.predict_proba(X)


def approximate(expected):
    return pytest.approx(expected, abs=2e-3)


def fit_and_reload(directory, x, y=Y):
    LogisticRegression().fit(x, y).save(directory)
    return load(directory)


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
@pytest.mark.parametrize("list_type", [pa.list_(pa.float32()), pa.list_(pa.float32(), 4)])
def test_stored_vectors_are_a_float32_matrix(tmp_path, write, list_type):
    (directory := tmp_path / "lang=en").mkdir()
    write(pa.table({"e": pa.array(list(X), list_type), "y": Y}), directory / "a", None)
    for table in read_table(tmp_path)[0], concatenate_tables(read_batches(tmp_path)):
        assert table.block.dtype == np.float32 and (table.block == X).all()
        assert table.block_names == ("e[0]", "e[1]", "e[2]", "e[3]")
        assert table.columns.column_names == ["lang", "y"]


def test_lists_of_unequal_length_are_reported(tmp_path):
    parquet.write_table(pa.table({"e": [[1, 2], [3]], "y": [0, 1]}), tmp_path / "a", 1)
    with pytest.warns(InputWarning, match=r"'e'.*unequal length \(1 to 2"):
        assert read_table(tmp_path / "a")[0].block is None
    parquet.write_table(pa.table({"e": [[1, 2]] * 1500 + [[3]]}), tmp_path / "a", 700)
    with pytest.raises(InputError, match="unequal length: 1 numbers in row 1501"):
        read_table(tmp_path / "a")
    with_nulls = as_table(pa.table({"e": [[1, None], None, [3, 4]]})).block
    np.testing.assert_array_equal(with_nulls, [[1, np.nan], [np.nan, np.nan], [3, 4]])


@pytest.mark.parametrize(
    "x",
    [
        FRAME[["embedding"]],
        FRAME.embedding,
        pd.DataFrame({"e": list(torch.tensor(X))}),
        pl.DataFrame({"e": X}),
        pl.Series(X),
        sparse.csr_array(X),
        pd.DataFrame(X, columns=[*"wxyz"]),
    ],
)
def test_estimator_and_saved_model_match_scikit_learn(tmp_path, x):
    fitted = LogisticRegression().fit(x, Y)
    assert fitted.predict_proba(x) == approximate(EXPECTED_PROBABILITIES)
    fitted.save(tmp_path)
    model = load(tmp_path)
    assert model.predict_proba(x) == approximate(EXPECTED_PROBABILITIES)
    assert model.coef_ == approximate(REFERENCE.coef_) and len(model.terms_) == 4
    assert model.intercept_ == approximate(REFERENCE.intercept_)
    assert model.predict(X).tolist() == REFERENCE.predict(X).tolist()
    assert "'cat', 'dog', 'fox'" in repr(model)


@pytest.mark.parametrize(
    "y", [CLASS_INDEXES > 0, CLASS_INDEXES - 1, 1 - np.eye(3, dtype=int)[CLASS_INDEXES]]
)
def test_saved_estimator_scores_a_mixed_frame(tmp_path, y):
    frame = pd.DataFrame({"y": X[:, 0], "town": [*"abc"] * 40})
    fitted = LogisticRegression().fit(frame, y)
    fitted.save(tmp_path)
    assert load(tmp_path).predict_proba(frame) == pytest.approx(fitted.predict_proba(frame))
    assert load(tmp_path).predict(frame).tolist() == fitted.predict(frame).tolist()


def test_one_vector_is_one_row(tmp_path):
    model, vector = fit_and_reload(tmp_path, FRAME[["embedding"]]), X[0]
    np.save(tmp_path / "one.npy", vector)
    forms = [vector, vector.tolist(), torch.tensor(vector)]
    named = [{"embedding": form} for form in forms]
    for row in [*forms, *named, named[:1], FRAME[:1], FRAME.iloc[0], tmp_path / "one.npy"]:
        assert model.predict_proba(row) == approximate(EXPECTED_PROBABILITIES[:1])
    assert model.predict_proba({"embedding": X}) == approximate(EXPECTED_PROBABILITIES)
    with pytest.raises(InputError, match="row 2.*whole vector"):
        model.predict({"embedding": [vector, None]})
    with pytest.raises(InputError):
        model.predict(vector[:3])


def test_an_extra_column_must_be_the_labels(tmp_path):
    model = fit_and_reload(tmp_path, X, CLASS_INDEXES)
    for extra in CLASS_INDEXES, np.full(120, np.nan):
        assert model.predict_proba(np.c_[X, extra]) == approximate(EXPECTED_PROBABILITIES)
    shifted = np.c_[np.arange(120), X]
    np.save(tmp_path / "id.npy", shifted)
    np.savetxt(tmp_path / "id.csv", shifted, delimiter=",")
    for rows in shifted, shifted[:1], pd.DataFrame(shifted, columns=[*"abcde"]):
        with pytest.raises(InputError, match="5 columns, where the model takes 4"):
            model.predict(rows)
    for name in "id.npy", "id.csv":
        with pytest.raises(InputError, match="5 columns"):
            predict_file(model, tmp_path / name, tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_tensor_files_are_read_or_rejected(tmp_path):
    x, y, path = torch.tensor(X), torch.tensor(CLASS_INDEXES), tmp_path / "data"
    for write in (
        lambda: torch.save({"X": x, "y": y, "model": "small"}, path),
        lambda: torch.save((x, y), path),
        lambda: save_file({"vectors": x, "labels": y, "ids": torch.arange(120)}, path),
    ):
        write()
        table, _ = read_table(path)
        assert (table.block == X).all() and table.columns["y"].to_pylist() == CLASS_INDEXES.tolist()
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        read_table(path)
    torch.save({"X": Fraction(1, 2)}, path)
    with pytest.raises(InputError, match="other than tensors"):
        read_table(path)
    torch.save((x, y), path, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="^data is in the format of torch before 1.6"):
        read_table(path)


def test_kept_dates_round_trip_in_csv_and_parquet(tmp_path):
    model, day = fit_and_reload(tmp_path, FRAME[["embedding"]]), dt.datetime(2022, 11, 19)
    FRAME.assign(day=day).to_parquet(tmp_path / "new")
    predict_file(model, tmp_path / "new", tmp_path / "out.csv", "day")
    assert set(pd.read_csv(tmp_path / "out.csv").day) == {"2022-11-19"}
    predict_file(model, tmp_path / "new", tmp_path / "out.parquet", "day", explain=2)
    predictions = pd.read_parquet(tmp_path / "out.parquet")
    assert predictions[["p_cat", "p_dog", "p_fox"]].to_numpy() == approximate(
        EXPECTED_PROBABILITIES
    )
    assert (predictions.day == day).all()
