"""Brant's test against the formulas of Brant (1990), computed from statsmodels' binary fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import torchlogreg

CONFIG = {"experiment": "inference", "model": "ordinal", "data.features": ["x", "site"]}


def make_rows():
    """`x` widens the latent distribution, which violates proportional odds."""
    random = np.random.default_rng(0)
    x, site = random.normal(size=500), random.choice(list("abc"), 500)
    y = np.digitize((site == "b") + np.exp(x / 2) * random.logistic(size=500), [-1, 0, 1])
    return pd.DataFrame({"x": x, "site": site, "unit": np.arange(500) % 40, "y": y})


def compute_expected_chi2(frame, columns, is_clustered):
    X = np.column_stack([np.ones(len(frame)), frame.x, frame.site == "b", frame.site == "c"])
    fits = [sm.Logit(frame.y.to_numpy() > k, X).fit(disp=0, tol=1e-12) for k in range(3)]

    def compute_block(first, second):
        lower, upper = fits[min(first, second)].predict(), fits[max(first, second)].predict()
        meat = X.T * (upper - lower * upper) @ X
        if is_clustered:
            scores = (pd.DataFrame(X.T * fits[k].resid_response).T for k in (first, second))
            left, right = (score.groupby(frame.unit).sum().to_numpy() for score in scores)
            meat = left.T @ right * 40 / 39
        return fits[first].cov_params() @ meat @ fits[second].cov_params()

    covariance = np.block([[compute_block(j, k) for k in range(3)] for j in range(3)])
    contrasts = np.kron([[1, -1, 0], [1, 0, -1]], np.eye(4)[columns])
    differences = contrasts @ np.concatenate([fit.params for fit in fits])
    return differences @ np.linalg.solve(contrasts @ covariance @ contrasts.T, differences)


@pytest.mark.parametrize("config", [{}, {"data.stream": True}, {"data.group": "unit"}])
def test_statistics_match_the_binary_fits(config):
    frame = make_rows()
    result = torchlogreg.train(frame, "y", config=CONFIG | config)
    overall = result.metrics["inference"]["proportional_odds"]
    assert [test["term"] for test in overall["terms"]] == ["x", "site"]
    for test, columns in zip([overall, *overall["terms"]], [[1, 2, 3], [1], [2, 3]], strict=True):
        chi2, df = compute_expected_chi2(frame, columns, "data.group" in config), 2 * len(columns)
        assert (test["chi2"], test["df"]) == (pytest.approx(chi2, rel=1e-6), df)
        assert test["p_value"] == pytest.approx(stats.chi2.sf(chi2, df), rel=1e-4)
    assert "Brant test of proportional odds" in str(result.summary())


def test_a_level_that_is_separated_at_one_cutpoint_is_omitted():
    frame = make_rows().query("not (site == 'c' and y == 3)")
    inference = torchlogreg.train(frame, "y", config=CONFIG).inference
    assert inference.statistics["proportional_odds"]["df"] == 4
    assert any("omits 'site[c]'" in note for note in inference.notes)
