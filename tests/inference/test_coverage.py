"""In repeated samples, 95% intervals cover the true coefficients about 95% of the time."""

import numpy as np
import pytest

REPEAT_COUNT = 150
COEFFICIENTS = np.array([-0.5, 0.8, -0.4, 0.0])


def check_coverage(table):
    return (table.ci_low[0] < COEFFICIENTS) & (table.ci_high[0] > COEFFICIENTS)


@pytest.mark.slow
def test_model_intervals_cover_for_independent_rows(analyze_fit):
    random, covered = np.random.default_rng(0), []
    for _ in range(REPEAT_COUNT):
        X = random.normal(size=(400, 3))
        y = COEFFICIENTS[0] + X @ COEFFICIENTS[1:] + random.logistic(size=400) > 0
        covered.append(check_coverage(analyze_fit(X, y).table))
    assert 0.93 < np.mean(covered) < 0.97


@pytest.mark.slow
def test_only_cluster_intervals_cover_for_clustered_rows(analyze_fit):
    random, by_model, by_cluster = np.random.default_rng(0), [], []
    groups = np.arange(100).repeat(8)
    for repeat in range(REPEAT_COUNT):
        X = random.normal(size=(100, 3))[groups] + 0.3 * random.normal(size=(800, 3))
        # Most rows share their cluster's noise, whose marginal distribution is still logistic.
        shared, individual = random.logistic(size=100)[groups], random.logistic(size=800)
        noise = np.where(random.random(800) < 0.8, shared, individual)
        y = COEFFICIENTS[0] + X @ COEFFICIENTS[1:] + noise > 0
        by_cluster.append(check_coverage(analyze_fit(X, y, groups=groups).table))
        if repeat < 30:
            by_model.append(check_coverage(analyze_fit(X, y).table))
    assert np.mean(by_model) < 0.8
    assert 0.92 < np.mean(by_cluster) < 0.97
