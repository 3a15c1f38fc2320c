"""The parts of the race that decide whether it is fair."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from benchmarks import markdown
from benchmarks.objective import compute_objective
from benchmarks.tolerance_search import (
    LOOSEST_LEVEL,
    TIGHTEST_LEVEL,
    get_tolerance,
    search_tolerance,
)
from benchmarks.trials import Trial
from benchmarks.workloads import WORKLOADS, generate_problem


def build_fake_solver(sharpness, floor=0.0, timeout=np.inf):
    """Return a solver whose gap is `sharpness · tol²`; a tenth of `tol` takes 30% longer."""

    def run_trial(tol):
        seconds = 1.3 ** -np.log10(tol)
        gap = max(sharpness * tol**2, floor)
        return Trial(timeout) if seconds > timeout else Trial(seconds, 1 + gap)

    return run_trial


@pytest.mark.parametrize("sharpness", [3e-9, 2e-3, 0.7, 50, 4e5, 2e12])
def test_the_search_finds_the_loosest_tolerance_that_reaches_the_gap(sharpness):
    loosest = next(
        k for k in range(LOOSEST_LEVEL, TIGHTEST_LEVEL) if sharpness * get_tolerance(k) ** 2 <= 1e-6
    )
    search_result = search_tolerance(build_fake_solver(sharpness), lambda: 1.0, np.inf)
    assert (search_result.outcome, search_result.level) == ("reached", loosest)


def test_search_recovers_from_a_timeout_at_the_initial_tolerance():
    search_result = search_tolerance(
        build_fake_solver(2e-5, timeout=2.0), lambda: 1.0, fastest_peer_seconds=1.0
    )
    assert (search_result.outcome, search_result.level) == ("reached", 3)


def test_search_reports_slow_and_stalled_peers():
    assert search_tolerance(build_fake_solver(1e9, timeout=3.0), lambda: 1.0, 1.5).outcome == "slow"
    assert (
        search_tolerance(build_fake_solver(1, floor=1e-5), lambda: 1.0, np.inf).outcome == "stalled"
    )


@pytest.mark.parametrize("name", ["elastic_net", "text_l2", "digits"])
def test_reference_objective_equals_scikit_learns(name):
    problem = generate_problem(name, size=0.001)
    model = LogisticRegression(alpha=1e3, solver="newton-cg").fit(problem.X, problem.y)
    weight, ratio = model.coef_, problem.l1_ratio
    loss = log_loss(problem.y, model.predict_proba(problem.X), normalize=False)
    total = loss + (ratio * abs(weight).sum() + (1 - ratio) * (weight**2).sum() / 2) / problem.C
    value = compute_objective(problem, weight, model.intercept_)
    assert value == pytest.approx(total / len(problem.y), rel=1e-12)


@pytest.mark.parametrize("name", sorted(set(WORKLOADS) - {"images", "text_l1"}))
def test_workload_is_determined_by_its_seed(name):
    first, repeated, other = (generate_problem(name, seed, size=0.001) for seed in (0, 0, 1))
    assert (first.X != repeated.X).sum() == 0
    assert np.array_equal(first.y, repeated.y)
    assert not np.array_equal(first.y, other.y)


def test_publishing_replaces_only_the_marked_part(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text("before\n<!-- race:start -->\nold\n<!-- race:end -->\nafter\n")
    markdown.publish_section(page, "race", "new")
    assert page.read_text() == "before\n<!-- race:start -->\nnew\n<!-- race:end -->\nafter\n"
