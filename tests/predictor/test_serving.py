"""Scoring without torch: imports, agreement with the torch heads, and warnings in a service."""

import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlogreg
from torchlogreg.data.arrow import from_scalars
from torchlogreg.errors import InputWarning
from torchlogreg.metrics.evaluation import evaluate_logits
from torchlogreg.metrics.logits import LogitChunk, LogitStream
from torchlogreg.model.array_head import ArrayHead
from torchlogreg.model.heads import OrdinalHead, SigmoidHead, SoftmaxHead
from torchlogreg.runtime.partitions import Partitions

ROW = {"age": 41, "city": "Paris", "plan": "basic"}
SERVICE_SCRIPT = f"""
import sys
import torchlogreg
from torchlogreg.cli.main import run_command

model = torchlogreg.load("run")
model.predict_proba({ROW})
model.predict([{ROW}, {{"age": "n/a", "city": "Oslo", "plan": None}}])
assert "scipy" not in sys.modules
assert run_command(["predict", "run=run", "input=train.csv", "explain=2"]) == 0
print("imported:", sorted({{"torch", "numba", "sklearn", "pandas"}} & set(sys.modules)))
"""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("serving")
    frame = pd.DataFrame(
        {
            "age": rng.normal(40, 9, 80).round(1),
            "city": rng.choice(["Paris", "Rome", "Bonn"], 80),
            "plan": rng.choice(["basic", "plus", "family"], 80),
            "y": rng.choice(["no", "yes"], 80),
        }
    )
    frame.to_csv(directory / "train.csv", index=False)
    (directory / "run").mkdir()
    torchlogreg.train(directory / "train.csv", target="y").predictor.save(directory / "run")
    return directory / "run"


@pytest.mark.slow
def test_scoring_imports_no_training_library(run_directory, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(torchlogreg.__file__).parents[1]))
    command = [sys.executable, "-c", SERVICE_SCRIPT]
    process = subprocess.run(command, cwd=run_directory.parent, capture_output=True, text=True)
    assert "ROC AUC" in process.stdout, process.stderr
    assert process.stdout.endswith("imported: []\n")


def test_changes_to_the_head_affect_predictions(run_directory):
    model = torchlogreg.load(run_directory)
    expected = model.predict_proba(ROW)
    assert isinstance(model.head, SigmoidHead)
    np.testing.assert_array_equal(model.predict_proba(ROW), expected)
    model.head.threshold = 0.0
    assert (model.threshold, model.predict(ROW)[0]) == (0, "yes")
    model.head.reset_parameters()
    assert model.predict_proba(ROW).tolist() == [[0.5, 0.5]]


def test_unseen_levels_warn_once_per_column_and_add_no_memory(run_directory):
    model = torchlogreg.load(run_directory)
    rows = [ROW | {"city": f"city {index}", "plan": f"plan {index}"} for index in range(600)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        expected = model.predict_proba(rows[0])
        tracemalloc.start()
        allocated_bytes = []
        for row_batch in rows[:300], rows[300:]:
            for row in row_batch:
                assert (model.predict_proba(row) == expected).all()
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        model.predict(rows)
    assert [str(warning.message).split("'")[1] for warning in caught] == ["city", "plan"]
    assert allocated_bytes[1] - allocated_bytes[0] < 300 * 50


def test_error_filter_rejects_every_unseen_level(run_directory):
    model = torchlogreg.load(run_directory)
    for city in "Oslo", "Lima":
        with warnings.catch_warnings(action="error"), pytest.raises(InputWarning, match=city):
            model.predict(ROW | {"city": city})


@pytest.mark.parametrize("scale", [1, 400])
@pytest.mark.parametrize(
    "head",
    [
        SigmoidHead(1),
        SigmoidHead(1, 3),
        SigmoidHead(1, 3, multilabel=True),
        SoftmaxHead(1, 3),
        OrdinalHead(1, 3),
    ],
    ids=lambda head: head.family.describe_model(head.out_features),
)
def test_array_head_matches_torch_head(head, scale):
    rng, array_head = np.random.default_rng(0), ArrayHead.from_module(head)
    logits = -np.sort(rng.normal(0, scale, (50, head.out_features)))
    for method in "compute_probabilities", "compute_log_probabilities":
        expected = getattr(head, method)(torch.tensor(logits))
        np.testing.assert_allclose(getattr(array_head, method)(logits), expected, 1e-11, 1e-15)
    target = rng.integers(0, head.class_count, 50)
    target = rng.integers(0, 2, (50, 3)) if array_head.multilabel else target
    chunks = Partitions([LogitChunk(logits, target, rng.random(50))], (0, 50), 50)
    stream = LogitStream.from_chunks(chunks, head.out_features)
    actual, expected = (evaluate_logits(h, stream, True, None).metrics for h in (array_head, head))
    for name in "accuracy", "f1", "log_loss", "brier", "calibration_error":
        assert actual[name] == pytest.approx(expected[name], rel=1e-10), name


@given(
    st.one_of(
        st.lists(st.none() | st.just(np.nan) | cells, max_size=12)
        for cells in (st.text(), st.booleans(), st.integers(-(2**52), 2**52) | st.floats(-1e9, 1e9))
    )
)
def test_from_scalars_matches_arrow(cells):
    assert from_scalars(cells).equals(pa.array(cells, from_pandas=True))
