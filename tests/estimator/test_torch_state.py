"""Fits and predictions under torch's process-wide settings, and in forked children."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

from torchlogreg import LogisticRegression, LogisticRegressionCV, load

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 4))
Y = (X[:, :3] + RANDOM.gumbel(size=(120, 3))).argmax(1)
WIDE = np.hstack([X, RANDOM.normal(size=(120, 500))])


@contextmanager
def use_default_device():
    """No computation is possible on `meta`, so any tensor created there fails the test."""
    torch.set_default_device("meta")
    try:
        yield
    finally:
        torch.set_default_device(None)


@contextmanager
def use_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "setting", [use_default_device, use_deterministic_algorithms, torch.inference_mode]
)
@pytest.mark.parametrize(
    "model, rows",
    [
        (LogisticRegression(C=np.inf), X),
        (LogisticRegression(l1_ratio=1), WIDE),
        (LogisticRegression(l1_ratio=1, solver="lbfgs"), sp.csr_array(X)),
        (LogisticRegression(bounds=(0, 0.5), solver="lbfgs"), X),
        (LogisticRegression(bounds=(0, 0.5)), np.where(X > 2, 9999999999, X)),
        (LogisticRegressionCV(Cs=3, cv=2), X),
    ],
    ids=["unpenalised", "wide", "sparse", "bounds", "outliers", "cross-validated"],
)
def test_a_global_setting_changes_no_result(setting, model, rows, tmp_path):
    def compute_results():
        model.fit(rows, Y).save(tmp_path)
        summary = str(model.summary()) if isinstance(model, LogisticRegression) else ""
        probabilities = model.predict_proba(rows), load(tmp_path).predict_proba(rows)
        return *probabilities, model.module_.weight.detach(), model.score(rows, Y), summary

    expected = compute_results()
    with setting():
        results = compute_results()
    for result, expected_result in zip(results, expected, strict=True):
        assert_array_equal(result, expected_result)


FORKING_SCRIPT = """
import multiprocessing, sys
import numpy as np, torch
from torchlogreg import LogisticRegression, LogisticRegressionCV
from torchlogreg.solvers.exact import cholesky

torch.set_num_threads(2)
cholesky._THREADED_SIZE = 200
random = np.random.default_rng(0)
X = random.normal(size=(20_000, 3))
y = (X + random.gumbel(size=X.shape)).argmax(1)
wide = random.normal(size=(2000, 300))


def compute_results():
    search = LogisticRegressionCV(Cs=2, cv=2).fit(X, y)
    unpenalised = LogisticRegression(C=np.inf).fit(wide, y[:2000] > 0)
    str(unpenalised.summary())
    predictions = search.predict_proba(X), search.predict_log_proba(X), search.predict(X)
    return *predictions, unpenalised.coef_


expected = compute_results()
assert not {"hydra", "omegaconf"} & set(sys.modules)
torch.ones(1_000_000).exp()
with multiprocessing.get_context("fork").Pool(1) as pool:
    results = pool.apply_async(compute_results).get(timeout=120)
for result, expected_result in zip(results, expected, strict=True):
    np.testing.assert_allclose(result, expected_result, atol=1e-9)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="fork is only safe on Linux")
def test_a_forked_child_repeats_its_parents_fit_and_hydra_is_not_imported():
    process = subprocess.run([sys.executable, "-c", FORKING_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
