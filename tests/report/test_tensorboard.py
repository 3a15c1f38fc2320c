"""The training history, read back with TensorBoard's reader."""

import sys

import pytest
from cases import T

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.report.tensorboard import require_tensorboard, tensorboard_log
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit


def test_the_log_contains_the_history(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with tensorboard_log(tmp_path) as log:
        history = fit(FitConfig(), ArrayDataset(Design(T[0]), T[1], 2), callbacks=[log]).history
    events = reader.EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in events] == [record["epoch"] for record in history]
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in history])


def test_missing_tensorboard_raises_an_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match="pip install"):
        require_tensorboard()
