"""Saves and loads a fitted model with its preprocessing, and scores new rows with it."""

from typing import TYPE_CHECKING, Any

from torchlogreg.predictor.predictor import Predictor, load
from torchlogreg.predictor.storage import MODEL_FILE

if TYPE_CHECKING:
    from torchlogreg.predictor.scoring import ScoredRows, predict_file

__all__ = ["MODEL_FILE", "Predictor", "ScoredRows", "load", "predict_file"]


def __getattr__(name: str) -> Any:
    # Imported on first use: a process that scores rows in memory needs no reader or writer.
    if name not in ("ScoredRows", "predict_file"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchlogreg.predictor import scoring

    return getattr(scoring, name)
