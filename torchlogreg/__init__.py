"""Exact, fast logistic regression on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchlogreg.api import train
    from torchlogreg.estimator.cv import LogisticRegressionCV
    from torchlogreg.estimator.extraction import extract_features
    from torchlogreg.estimator.logistic import LogisticRegression
    from torchlogreg.model.heads import SigmoidHead, SoftmaxHead
    from torchlogreg.predictor import load

__all__ = [
    "LogisticRegression",
    "LogisticRegressionCV",
    "SigmoidHead",
    "SoftmaxHead",
    "extract_features",
    "load",
    "train",
]

# Imported on first use: torch and scikit-learn take a second each, and `--help` needs neither.
_MODULES = {
    "LogisticRegression": "estimator.logistic",
    "LogisticRegressionCV": "estimator.cv",
    "SigmoidHead": "model.heads",
    "SoftmaxHead": "model.heads",
    "extract_features": "estimator.extraction",
    "load": "predictor",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
