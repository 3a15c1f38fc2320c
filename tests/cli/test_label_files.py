"""Labels in separate files, a validation file and top-5 accuracy, against scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, top_k_accuracy_score

import torchlogreg

X, Y = make_classification(300, 8, n_informative=6, n_classes=8, flip_y=0.3, random_state=0)
ROWS = {"": slice(0, 180), "validation_": slice(180, 240), "test_": slice(240, 300)}
NAMES = np.array([f"class_{label}" for label in Y])
FRAME = pd.DataFrame(X).add_prefix("f")

WRITERS = {
    "npy": (lambda path, rows: np.save(path, X[rows]), lambda path, rows: np.save(path, Y[rows])),
    "pt": (
        lambda path, rows: torch.save(torch.tensor(X[rows]), path),
        lambda path, rows: torch.save({"labels": torch.tensor(Y[rows])}, path),
    ),
    "csv": (
        lambda path, rows: FRAME[rows].to_csv(path, index=False),
        lambda path, rows: pd.DataFrame({"kind": NAMES[rows]}).to_csv(path, index=False),
    ),
    "txt": (
        lambda path, rows: np.savetxt(path, X[rows]),
        lambda path, rows: np.savetxt(path, NAMES[rows], "%s"),
    ),
}


def write_files(suffix):
    arguments = ["features.scale=none"]
    for prefix, rows in ROWS.items():
        for key, write_file in zip(("path", "labels_path"), WRITERS[suffix], strict=True):
            write_file(path := f"{prefix}{key}.{suffix}", rows)
            arguments.append(f"data.{prefix}{key}={path}")
    return arguments


def predict_reference(rows, C=1.0):
    model = LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-10)
    return model.fit(X[:180], Y[:180]).predict_proba(X[rows])


@pytest.mark.parametrize(
    ("suffix", "stream"), [*((suffix, "false") for suffix in WRITERS), ("csv", "true")]
)
def test_separate_label_files_give_the_reference_scores(shell, monkeypatch, suffix, stream):
    monkeypatch.setattr("torchlogreg.data.read.PARTITION_BYTES", 2**13)
    run = shell.train(*write_files(suffix), f"data.stream={stream}")
    for part, rows in zip(("train", "validation", "test"), ROWS.values(), strict=True):
        scores, expected = run.metrics[part], predict_reference(rows)
        assert scores["rows"] == len(expected)
        assert scores["log_loss"] == pytest.approx(log_loss(Y[rows], expected), rel=1e-3)
        assert scores["top5_accuracy"] == pytest.approx(
            top_k_accuracy_score(Y[rows], expected, k=5)
        )
        top_count = np.sort(np.bincount(Y[rows]))[-5:].sum()
        assert scores["baseline"]["top5_accuracy"] == pytest.approx(top_count / len(expected))
    assert "top-5 accuracy" in run.stdout
    arguments = "predict", f"run={run.directory}", f"input=test_path.{suffix}"
    assert shell.run(*arguments, "output=scored.csv").status == 0
    scored = pd.read_csv("scored.csv").filter(like="p_")
    np.testing.assert_allclose(scored, predict_reference(ROWS["test_"]), atol=1e-3)
    assert shell.run(*arguments, f"output=labels_path.{suffix}").status == 2


@pytest.mark.parametrize("override", ["model=ordinal", "model=ovr"])
def test_top5_accuracy_follows_the_saved_model(shell, override):
    run = shell.train(*write_files("npy"), override)
    probabilities = torchlogreg.load(run.directory).predict_proba(X[240:])
    expected = top_k_accuracy_score(Y[240:], probabilities, k=5)
    assert run.metrics["test"]["top5_accuracy"] == pytest.approx(expected)


def test_a_sweep_is_ranked_on_the_validation_file(shell):
    run = shell.train("-m", *write_files("npy"), "regularization.C=0.01,1", "trainer.patience=50")
    rows = ROWS["validation_"]
    for job, C in enumerate((0.01, 1)):
        expected = log_loss(Y[rows], predict_reference(rows, C))
        assert run.get_job(job).metrics["validation"]["log_loss"] == pytest.approx(expected, 1e-3)


def test_other_label_columns_are_not_features_and_shared_ones_must_match(shell):
    FRAME.assign(id=range(300)).to_parquet("x.parquet")
    labels = pd.DataFrame({"id": range(300), "kind": NAMES, "code": Y})
    labels.to_csv("y.csv", index=False)
    config = {"data.labels_path": "y.csv", "data.drop": ["id"]}
    with pytest.raises(ValueError, match=r"Name the labels among them with data\.target"):
        torchlogreg.train("x.parquet", config=config)
    result = torchlogreg.train("x.parquet", "kind", config=config)
    assert result.predictor.encoder.terms.names == list(FRAME)
    labels[::-1].to_csv("y.csv", index=False)
    with pytest.raises(ValueError, match="Column 'id' differs"):
        torchlogreg.train("x.parquet", "kind", config=config)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.labels_path=test_labels_path.npy", "has 60 rows, but the features have 180"),
        ("data.labels_path=short.csv", "has 179 rows, but the features have 180"),
        ("data.path=both.npz", "both.npz has labels of its own"),
        ("data.validation_labels_path=null", "(data.validation_path) has no labels"),
        ("data.test_path=null", "data.test_labels_path needs the features"),
        ("data.validation_size=0.1", "both give validation rows"),
    ],
)
def test_inconsistent_files_are_rejected(shell, override, expected):
    np.savez("both.npz", X=X[:180], y=Y[:180])
    Path("short.csv").write_text("\n".join(["kind", *NAMES[:179]]))
    assert expected in shell.expect_error("train", *write_files("npy"), override)
