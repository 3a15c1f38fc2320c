"""Intervals, calibration and net benefit, against their definitions and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from statsmodels.stats.proportion import proportion_confint

from torchlogreg.metrics.evaluation import evaluate_logits
from torchlogreg.metrics.intervals import SCORE_RANGES, Sampling
from torchlogreg.metrics.logits import LogitChunk, LogitStream
from torchlogreg.model.heads import SigmoidHead, SoftmaxHead
from torchlogreg.runtime.partitions import Partitions

Z = 1.959963984540054


def evaluate(logits, target, weight=None, **sampling):
    logits = logits.reshape(len(target), -1)
    head = SigmoidHead(1, 1) if logits.shape[1] == 1 else SoftmaxHead(1, logits.shape[1])
    chunks = Partitions.from_value(LogitChunk(logits, target, weight), len(target))
    stream = LogitStream.from_chunks(chunks, logits.shape[1])
    return evaluate_logits(head, stream, True, None, Sampling(**sampling))


def get_interval(metrics, name):
    return metrics[f"{name}_low"], metrics[f"{name}_high"]


def simulate_rows(row_count, seed=0):
    """Return logits that are too high and too extreme, and their outcomes."""
    random = np.random.default_rng(seed)
    logits = random.normal(-0.5, 2, row_count)
    return logits, (random.random(row_count) < expit(0.6 * logits - 0.4)) * 1


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(1, 3)), max_size=20))
def test_delong_interval_with_ties_and_frequency_weights(rows):
    rows = [(-1, True, 1), (1, True, 1), (0, False, 2), *rows]
    logits, target, counts = np.array(rows).T
    scores, is_event = logits.repeat(counts), target.repeat(counts) == 1
    wins = (np.sign(scores[is_event, None] - scores[~is_event]) + 1) / 2
    variance = sum(wins.mean(k).var(ddof=1) / wins.shape[1 - k] for k in (0, 1))
    expected = np.clip(wins.mean() + Z * np.sqrt(variance) * np.array([-1, 1]), 0, 1)
    metrics = evaluate(logits * 1.0, target, counts * 1.0).metrics
    assert get_interval(metrics, "roc_auc") == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("row_count", "is_grouped"), [(300, False), (300, True), (60_000, False)])
def test_calibration_matches_statsmodels(row_count, is_grouped):
    logits, target = simulate_rows(row_count)
    groups = np.arange(row_count) // 5 if is_grouped else None
    metrics = evaluate(logits, target, is_grouped=is_grouped, groups=groups, level=0.9).metrics
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}} if is_grouped else {}
    models = {
        "calibration_slope": sm.Logit(target, sm.add_constant(logits)),
        "calibration_intercept": sm.Logit(target, np.ones(row_count), offset=logits),
    }
    for name, model in models.items():
        expected = model.fit(disp=False, **options)
        assert metrics[name] == pytest.approx(expected.params[-1], abs=1e-6)
        # statsmodels also multiplies a clustered variance by (n - 1) / (n - k).
        tolerance = 1e-3 if is_grouped else 1e-5
        limits = expected.conf_int(0.1)[-1]
        assert get_interval(metrics, name) == pytest.approx(limits, abs=tolerance)


def test_two_class_softmax_is_calibrated_by_the_difference_of_its_logits():
    logits, target = simulate_rows(200)
    expected = evaluate(logits, target).metrics
    actual = evaluate(np.column_stack([3 - logits / 2, 3 + logits / 2]), target).metrics
    for name in "calibration_slope", "calibration_intercept", "roc_auc_low":
        assert actual[name] == pytest.approx(expected[name])


def test_closed_form_intervals():
    logits, target = simulate_rows(200)
    metrics = evaluate(logits, target).metrics
    expected = proportion_confint(((logits > 0) == target).sum(), 200, method="wilson")
    assert get_interval(metrics, "accuracy") == pytest.approx(expected)
    errors = sm.stats.DescrStatsW((expit(logits) - target) ** 2)
    assert get_interval(metrics, "brier") == pytest.approx(errors.zconfint_mean())


@pytest.mark.slow
@pytest.mark.parametrize("copy_count", [1, 4])
def test_intervals_cover_the_population_scores(copy_count):
    """With copies of each row, intervals that ignored the groups would cover about 67%."""
    population, trial_count = evaluate(*simulate_rows(200_000)).metrics, 150 // copy_count + 3
    groups = np.arange(200).repeat(copy_count)
    sampling = {"is_grouped": True, "groups": groups} if copy_count > 1 else {}
    covered = dict.fromkeys(SCORE_RANGES, 0)
    for seed in range(1, trial_count + 1):
        logits, target = simulate_rows(200, seed)
        metrics = evaluate(logits[groups], target[groups], **sampling).metrics
        for name in covered:
            low, high = get_interval(metrics, name)
            covered[name] += low <= population[name] <= high
    assert min(covered.values()) >= 0.85 * trial_count, covered


def test_cluster_bootstrap_matches_resampled_scikit_learn_scores():
    logits, target = simulate_rows(150)
    groups, random = np.arange(150).repeat(3), np.random.default_rng(1)
    metrics = evaluate(logits[groups], target[groups], is_grouped=True, groups=groups).metrics
    resamples = random.integers(150, size=(100, 150))
    for name, score, values in (
        ("roc_auc", roc_auc_score, logits),
        ("average_precision", average_precision_score, logits),
        ("f1", f1_score, logits > 0),
    ):
        expected = np.std([score(target[rows], values[rows]) for rows in resamples])
        assert np.ptp(get_interval(metrics, name)) / 2 / Z == pytest.approx(expected, rel=0.2)


def test_sampling_weights_give_the_same_intervals_at_any_scale():
    logits, target = simulate_rows(100)
    weight = np.random.default_rng(1).uniform(0.5, 2, 100)
    first, second = (evaluate(logits, target, weight * scale).metrics for scale in (1, 1e4))
    for name in SCORE_RANGES:
        assert get_interval(first, name) == pytest.approx(get_interval(second, name))


@pytest.mark.parametrize("groups", [None, np.arange(100) % 4])
def test_unknown_or_few_groups_give_no_intervals(groups):
    evaluation = evaluate(*simulate_rows(100), is_grouped=True, groups=groups)
    assert {get_interval(evaluation.metrics, name) for name in SCORE_RANGES} == {(None, None)}
    assert np.isnan(evaluation.curves["calibration_curve"]["ci_low"]).all()


@pytest.mark.parametrize("logits", [[-2, -1, 1, 2], [0, 0, 0, 0], [-900, 0, 0, 900]])
def test_separated_or_constant_logits_have_no_slope(logits):
    evaluation = evaluate(np.array(logits, float), np.array([0, 0, 1, 1]))
    assert evaluation.metrics["calibration_slope"] is None
    assert "calibration_curve" not in evaluation.curves


def test_smooth_curve_recovers_a_nonlinear_miscalibration():
    random = np.random.default_rng(0)
    logits = random.normal(0, 1, 40_000)

    def compute_true_rate(logits):
        return expit(logits + 0.15 * logits**2)

    target = (random.random(40_000) < compute_true_rate(logits)) * 1
    curve = evaluate(logits, target).curves["calibration_curve"]
    expected = compute_true_rate(np.log(curve["predicted"] / (1 - curve["predicted"])))
    assert np.abs(curve["observed"] - expected).max() < 0.02
    assert np.mean((curve["ci_low"] < expected) & (expected < curve["ci_high"])) > 0.5
    assert np.abs(curve["predicted"] - expected).max() > 0.07


def test_net_benefit_follows_its_definition():
    logits, target = simulate_rows(300)
    curve = evaluate(logits, target).curves["net_benefit"]
    odds = curve["threshold"] / (1 - curve["threshold"])
    gains = np.where(target[:, None], 1, -odds)
    assert curve["treat_all"] == pytest.approx(gains.mean(0))
    is_treated = expit(logits)[:, None] >= curve["threshold"]
    assert curve["model"] == pytest.approx((gains * is_treated).mean(0))
