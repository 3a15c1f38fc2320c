"""Embeddings on the command line, as a column of lists and as arrays."""

import numpy as np
import pandas as pd
import pytest

from torchlogreg import load
from torchlogreg.data import read as files

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)).astype(np.float32)
Y = (X[:, 0] + RNG.logistic(size=200) > 0).astype(int)


def test_a_column_of_lists_fits_as_its_matrix_does(shell, monkeypatch):
    np.savez("e.npz", embeddings=X, labels=Y)
    expected = load(shell.train("data=file", "data.path=e.npz", "data.target=labels").directory)
    pd.DataFrame({"other": list(-X), "label": Y, "e": list(X)}).to_parquet("e.parquet")
    monkeypatch.setattr(files, "PARTITION_BYTES", 2**11)
    for arguments in ["data.drop=other"], ["data.features=e", "data.stream=true"]:
        model = load(shell.train("data=file", "data.path=e.parquet", *arguments).directory)
        assert model.terms_ == ["e[0]", "e[1]", "e[2]"]
        assert model.predict_proba({"e": X}) == pytest.approx(expected.predict_proba(X), abs=1e-3)


@pytest.mark.parametrize("arguments", [[], ["data.target=y.npy"]])
def test_a_matrix_without_labels_suggests_savez(shell, arguments):
    np.save("X.npy", X)
    assert "numpy.savez" in shell.expect_error("train", "data=file", "data.path=X.npy", *arguments)
