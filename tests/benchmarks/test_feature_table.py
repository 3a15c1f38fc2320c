"""The parts of the table of features that decide whether it is fair."""

import signal
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import hinge_loss, log_loss

from benchmarks.features import table
from benchmarks.features.definition import (
    Evaluation,
    FeatureBenchmark,
    FeatureResult,
    Implementation,
    TimingLimits,
)
from benchmarks.features.inputs import generate_multilabel, generate_numeric
from benchmarks.features.runner import Measurement
from benchmarks.features.task import (
    compute_hinge_losses,
    compute_sigmoid_losses,
    compute_task_objective,
)

ONCE = TimingLimits(warm_up_count=0, max_call_count=1)


def test_task_objective_equals_statsmodels_with_weights_and_offsets():
    rng = np.random.default_rng(0)
    task = generate_numeric(rng, 200, width=5)
    task = replace(task, C=np.inf, sample_weight=rng.integers(1, 4, 200), offset=rng.random(200))
    options = {"offset": task.offset, "freq_weights": task.sample_weight}
    fit = sm.GLM(task.y, sm.add_constant(task.X), sm.families.Binomial(), **options).fit()
    value = compute_task_objective(task, fit.params[None, 1:], fit.params[:1])
    assert value == pytest.approx(-fit.llf / task.sample_weight.sum(), rel=1e-10)


def test_task_objective_equals_scikit_learns_losses():
    task = replace(generate_multilabel(np.random.default_rng(0), 200, label_count=2), C=np.inf)
    models = [LogisticRegression(solver="newton-cholesky").fit(task.X, y) for y in task.y.T]
    weight, bias = np.vstack([m.coef_ for m in models]), np.hstack([m.intercept_ for m in models])
    losses = [log_loss(y, m.predict_proba(task.X)) for y, m in zip(task.y.T, models, strict=True)]
    assert compute_task_objective(
        replace(task, loss=compute_sigmoid_losses), weight, bias
    ) == pytest.approx(sum(losses))
    first = replace(task, y=task.y[:, 0], loss=compute_hinge_losses)
    margins = models[0].decision_function(task.X)
    assert compute_task_objective(first, weight[:1], bias[:1]) == pytest.approx(
        hinge_loss(first.y, margins)
    )


def test_a_peer_is_tightened_just_until_it_reaches_our_objective():
    peer = Implementation(
        "peer", lambda inputs, tol: 1 + 50 * tol**2, lambda inputs, value: Evaluation(value)
    )
    result = Measurement(peer, ONCE, None, None, tolerance=1e-2, target_objective=1.0).run()
    assert (result.tolerance, result.objective) == pytest.approx((1e-4, 1 + 5e-7), rel=1e-9)


def test_timeouts_and_exceptions_are_reported():
    endless = Implementation("endless", lambda inputs, tol: signal.pause())
    assert (
        Measurement(endless, replace(ONCE, timeout=0.01), None, None).run().failure == "over 0.01 s"
    )
    broken = Implementation("broken", lambda inputs, tol: 1 / 0)
    assert "ZeroDivisionError" in Measurement(broken, ONCE, None, None).run().status


def test_table_marks_slower_cells_gaps_and_timeouts():
    implementation = Implementation("peer", print)
    pairs = {
        "small": table.ResultPair(
            FeatureResult(0.002, objective=1.0), FeatureResult(0.001, objective=1.01)
        ),
        "usual": table.ResultPair(
            FeatureResult(0.1, objective=1.0), FeatureResult(0.3, objective=1.0)
        ),
        "tenfold": table.ResultPair(
            FeatureResult(2.0, objective=1.0), FeatureResult(failure="over 4 s")
        ),
    }
    text = table.format_results(
        [
            (
                FeatureBenchmark(
                    "L1", "estimator", print, 1000, "× 5", implementation, implementation
                ),
                pairs,
            )
        ],
        1,
    )
    cells = [cell.strip() for cell in text.splitlines()[2].split("|")]
    times = ["**2 ms / 1 ms = 0.50x**", "100 ms / 300 ms = 3.0x", "2 s / over 4 s", "20.0x"]
    assert cells[5:9] == times
    assert "0 / 1e-02" in cells
    assert text.endswith("Behind the peer: L1 (small).")
