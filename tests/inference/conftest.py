"""Fixtures that simulate data, and that fit, diagnose and compute inference in one call."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from scipy import sparse
from term_lists import build_terms

from torchlogreg.inference import InferenceOptions, compute_inference, diagnose_fit
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.model.penalties import Regularization
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit


class Analysis(NamedTuple):
    fit: Any
    diagnosis: Any
    table: Any


def _analyze_fit(
    X,
    y,
    *,
    weight=None,
    offset=None,
    groups=None,
    terms=None,
    scaling=None,
    reference=0,
    **settings,
):
    """Fit without a penalty. `settings` are fields of `InferenceOptions` and `FitConfig`."""
    options = InferenceOptions(settings.pop("intervals", None), settings.pop("covariance", None))
    fit_config = FitConfig(**{"regularization": Regularization(C=np.inf), **settings})
    design = Design(np.empty((len(y), 0)), Csr.from_scipy(X)) if sparse.issparse(X) else Design(X)
    target = y if y.ndim == 2 else np.unique(y, return_inverse=True)[1]
    classes = y.shape[1] if y.ndim == 2 else int(target.max()) + 1
    dataset = ArrayDataset(design, target, classes, weight, offset)
    terms = build_terms(terms or [f"x{j + 1}" for j in range(X.shape[1])])
    fitted = fit(fit_config, dataset, scaling, reference_class=reference)
    fitted, diagnosis = diagnose_fit(fit_config, dataset, scaling, fitted, terms)
    table = compute_inference(
        fit_config, dataset, scaling, fitted, diagnosis, terms, options, groups, reference
    )
    return Analysis(fitted, diagnosis, table)


def _simulate_data(rows=300, columns=3, classes=2, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    utility = X @ random.normal(size=(columns, classes)) / np.sqrt(2 * columns)
    y = (utility + random.gumbel(size=utility.shape)).argmax(1)
    return X * np.geomspace(0.1, 30, columns) + np.arange(columns), y


@pytest.fixture(scope="session")
def analyze_fit():
    return _analyze_fit


@pytest.fixture(scope="session")
def simulate_data():
    return _simulate_data
