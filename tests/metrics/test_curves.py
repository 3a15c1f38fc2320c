"""The plotted curves, compared with scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve

from torchlogreg.metrics.ranking import CURVE_STEPS, rank_both_classes, rank_scores, sort_by_class
from torchlogreg.metrics.sums import CalibrationCurve, sum_calibration_bins


@settings(derandomize=True, deadline=None, max_examples=12)
@given(seed=st.integers(0, 999), digits=st.integers(0, 3), weighted=st.booleans())
def test_roc_vertices_and_area_match_sklearn(seed, digits, weighted):
    rng = np.random.default_rng(seed)
    y = np.arange(80) % 3 == 0
    scores = (rng.normal(size=80) + y).round(digits)
    weight = rng.random(80) + 0.1 if weighted else None
    for sign, indicators, ranking in zip(
        (-1, 1), (~y, y), rank_both_classes(*sort_by_class(scores, y, weight)), strict=True
    ):
        x, recall = np.r_[0, ranking.false_positive_rate, 1], np.r_[0, ranking.recall, 1]
        area = roc_auc_score(indicators, sign * scores, sample_weight=weight)
        assert np.trapezoid(recall, x) == pytest.approx(area)
        reference_curve = np.array(
            roc_curve(indicators, sign * scores, sample_weight=weight, drop_intermediate=False)[:2]
        )
        assert (
            np.hypot(reference_curve[0] - x[:, None], reference_curve[1] - recall[:, None])
            .min(1)
            .max()
            < 1e-12
        )
        steps = np.diff(ranking.recall)
        assert steps @ ranking.precision[1:] == pytest.approx(ranking.average_precision)


def test_a_downsampled_curve_keeps_its_area():
    y = np.arange(50_000) % 2 == 0
    ranking = rank_scores(np.random.default_rng(0).normal(size=len(y)) + y, y, None)
    assert len(ranking.recall) == 2 * CURVE_STEPS
    area = np.trapezoid(np.r_[0, ranking.recall, 1], np.r_[0, ranking.false_positive_rate, 1])
    assert area == pytest.approx(ranking.roc_auc, abs=1e-3)


def test_calibration_curve_matches_sklearn():
    rng = np.random.default_rng(0)
    predicted = rng.beta(1, 6, 300)
    observed_events = rng.random(300) < predicted
    curve = CalibrationCurve.from_sums(sum_calibration_bins(predicted, observed_events, None))
    expected = calibration_curve(observed_events, predicted, n_bins=10)
    np.testing.assert_allclose([curve.observed, curve.predicted], expected)
