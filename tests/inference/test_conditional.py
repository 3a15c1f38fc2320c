"""`model=conditional` against enumeration, closed forms, statsmodels and R's `clogit`."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from cases import SHARED_DATA, needs_shared_data
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import expit, logsumexp
from statsmodels.discrete.conditional_models import ConditionalLogit

import torchlogreg
from torchlogreg.errors import InputError
from torchlogreg.model.matched_sets import MatchedSets

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
CONDITIONAL = {"model": "conditional", "data.group": "set"}
TERMS = ["x", "z", "site[b]", "site[c]"]
STUDIES = SHARED_DATA / "studies"


def make_sets(group_count=60, seed=0):
    """Return shuffled groups of 1 to 7 rows. Some have one outcome only."""
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(range(group_count), random.integers(1, 8, group_count)))
    level = random.normal(size=group_count)[groups]
    x, z = random.normal(size=(2, len(groups))) + level
    site = random.choice(list("abc"), len(groups))
    y = x - 0.5 * z + (site == "b") + level + random.logistic(size=len(groups)) > 0
    return pd.DataFrame({"set": groups, "x": x, "z": z, "site": site, "y": y * 1})


def encode_terms(frame):
    return np.column_stack([frame.x, frame.z, frame.site == "b", frame.site == "c"])


def fit_sets(frame, config=None, **arguments):
    config = CONDITIONAL | {"experiment": "inference"} | (config or {})
    return torchlogreg.train(frame, "y", config=config, **arguments)


def get_table(result):
    return result.coefficients.to_pandas().set_index("term")


def fit_reference(frame):
    model = ConditionalLogit(frame.y.to_numpy(), encode_terms(frame), groups=frame.set.to_numpy())
    return model.fit(method="newton", tol=1e-12)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(-900, 900) | st.floats(-3, 3), st.booleans()), max_size=6))
def test_moments_equal_those_of_all_subsets(rows):
    logits, target = map(np.array, zip((0.3, True), (-0.2, False), *rows, strict=True))
    sets = MatchedSets.from_groups(np.zeros(len(logits), int), target * 1)
    indexes = range(len(logits))
    subsets = np.array([np.isin(indexes, s) for s in combinations(indexes, target.sum())]) * 1.0
    normalizer = logsumexp(subsets @ logits)
    weights = np.exp(subsets @ logits - normalizer)
    losses, gradients = sets.compute_losses(logits)
    assert losses.sum() == pytest.approx(normalizer - logits @ target, abs=1e-9)
    assert gradients == pytest.approx(weights @ subsets - target, abs=1e-9)
    factor = sets.compute_moments(logits, X=np.eye(len(logits))).hessian_factor
    expected = np.cov(subsets[:, sets.order].T, aweights=weights, bias=True)
    assert factor + factor.T == pytest.approx(expected, abs=1e-9)


@pytest.mark.filterwarnings("ignore:Dropped .* groups")
@pytest.mark.parametrize("optimizer", ["auto", "lbfgs"])
def test_table_matches_statsmodels(optimizer):
    frame = make_sets()
    result, expected = fit_sets(frame, {"optimizer": optimizer}), fit_reference(frame)
    table, statistics = get_table(result), result.inference.statistics
    assert list(table.index) == TERMS
    assert table.coefficient.to_numpy() == pytest.approx(expected.params, abs=1e-6)
    assert table.std_error.to_numpy() == pytest.approx(expected.bse, rel=1e-5)
    assert statistics["covariance"] == "model" and result.inference.marginal_effects is None
    assert statistics["log_likelihood"] == pytest.approx(expected.llf)
    assert statistics["null_log_likelihood"] == pytest.approx(expected.model.loglike(np.zeros(4)))
    assert statistics["informative_groups"] == (frame.groupby("set").y.nunique() == 2).sum()
    assert result.metrics["train"]["log_loss"] == pytest.approx(-expected.llf / len(frame))
    scored = frame.assign(score=encode_terms(frame) @ expected.params)
    pairs = scored[scored.y == 1].merge(scored[scored.y == 0], on="set")
    assert result.metrics["train"]["roc_auc"] == pytest.approx(
        (pairs.score_x > pairs.score_y).mean()
    )


def test_pairs_give_the_ratio_of_discordant_counts():
    exposures = [(1, 0)] * 30 + [(0, 1)] * 10 + [(1, 1)] * 7 + [(0, 0)] * 13
    frame = pd.DataFrame({"set": np.arange(120) // 2, "x": np.ravel(exposures), "y": [1, 0] * 60})
    result = fit_sets(frame)
    assert get_table(result).loc["x", "odds_ratio"] == pytest.approx(3)
    assert get_table(result).loc["x", "std_error"] == pytest.approx((1 / 30 + 1 / 10) ** 0.5)
    assert result.metrics["train"]["roc_auc"] == pytest.approx((30 + 20 / 2) / 60)


@needs_shared_data
@pytest.mark.parametrize("name", ["conditional", "conditional_many"])
def test_infert_matches_clogit(name):
    expected = json.loads((STUDIES / "reference.json").read_text())[name]
    config = {"data.group": expected["group"], "data.features": list(expected["coefficient"])}
    config = CONDITIONAL | {"experiment": "inference"} | config
    result = torchlogreg.train(STUDIES / "infert.csv", "case", config=config)
    for key in "coefficient", "std_error":
        assert get_table(result)[key].to_dict() == pytest.approx(expected[key], abs=1e-8)
    assert result.inference.statistics["log_likelihood"] == pytest.approx(
        expected["log_likelihood"]
    )


def test_matching_variables_and_collinear_terms_get_no_estimate():
    frame = make_sets()
    expected = get_table(fit_sets(frame))
    matched = {
        "age": 1.7e9 + 0.1 * (frame.set % 9),
        "sex": np.where(frame.set % 2, "male", "female"),
    }
    result = fit_sets(frame.assign(**matched, shifted=frame.z + frame.set % 5))
    assert set(result.diagnosis.collinear) == {"age", "sex[male]", "z", "shifted"}
    assert "Constant within each group" in result.diagnosis.warnings[-1]
    table = get_table(result).dropna(subset="std_error")
    assert list(table.index) == ["x", "site[b]", "site[c]"]
    assert table.std_error.to_numpy() == pytest.approx(expected.std_error[table.index], rel=1e-6)


@pytest.mark.filterwarnings("ignore:The fit ended as separated")
def test_separation_within_groups_is_detected():
    frame = make_sets()
    # Non-events have the marker too, but only in groups in which every row has it.
    frame["marker"] = ((frame.set < 6) & (frame.y == 1) | (frame.set > 50)) * 1
    result = fit_sets(frame)
    assert (result.fit.status, result.diagnosis.separated) == ("separated", ["marker"])
    assert "firth" not in result.fit.advice
    table, expected = get_table(result), get_table(fit_sets(frame[frame.set >= 6].iloc[:, :-1]))
    assert np.isnan(table.std_error["marker"])
    assert table.std_error[TERMS].to_numpy() == pytest.approx(expected.std_error, rel=1e-5)
    assert fit_sets(frame.assign(marker=frame.y + frame.set % 7)).fit.status == "separated"


def test_a_weight_repeats_its_group():
    frame = make_sets()
    copies = frame[frame.set < 20].assign(set=lambda rows: rows.set + 100)
    weighted = fit_sets(frame.assign(w=1 + (frame.set < 20)), {"data.weight": "w"})
    expected = get_table(fit_sets(pd.concat([frame, copies])))
    for key in "coefficient", "std_error":
        assert get_table(weighted)[key].to_numpy() == pytest.approx(expected[key], rel=1e-7)


@pytest.mark.filterwarnings("ignore:Dropped .* groups")
def test_robust_errors_treat_groups_as_units():
    frame = make_sets()
    reference = fit_reference(frame)
    model, bread = reference.model, reference.cov_params()
    scores = np.array([model.score_grp(g, reference.params) for g in range(model._n_groups)])
    expected = np.sqrt(((scores @ bread) ** 2).sum(0) * 60 / 59)
    table = get_table(fit_sets(frame, {"report.covariance": "robust"}))
    assert table.std_error.to_numpy() == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:Dropped .* groups")
def test_ridge_fit_minimizes_the_penalised_likelihood():
    frame = make_sets().drop(columns="site").assign(shift=lambda rows: np.sin(rows.x))
    model = ConditionalLogit(frame.y, frame[["x", "z"]], groups=frame.set, offset=frame["shift"])
    expected = minimize(lambda b: b @ b / 0.2 - model.loglike(b), np.zeros(2), tol=1e-10).x
    config = {"regularization.C": 0.1, "features.scale": "none", "data.offset": "shift"}
    result = torchlogreg.train(frame, "y", config=CONDITIONAL | config | {"data.test_size": 0})
    assert get_table(result).coefficient.to_numpy() == pytest.approx(expected, abs=1e-5)


def test_cross_validation_scores_the_conditional_likelihood():
    frame = make_sets().groupby("set").filter(lambda rows: len(rows) == 2 * rows.y.sum() == 2)
    frame = pd.concat([frame.assign(set=frame.set + 100 * copy) for copy in range(5)])
    config = {"regularization": "l1", "regularization.strength": "auto", "cv.strengths": [9, 1e-3]}
    result = torchlogreg.train(frame, "y", config=CONDITIONAL | config)
    # With all coefficients at 0, a pair has the probability 1/2.
    assert result.selection.table["log_loss"][0] == pytest.approx(np.log(2) / 2)


def test_a_saved_run_scores_rows_with_an_intercept_of_zero(tmp_path):
    frame, test_path = make_sets(), tmp_path / "test.csv"
    (test := make_sets(20, seed=1)).to_csv(test_path, index=False)
    result = fit_sets(frame, {"data.test_path": str(test_path)}, output_directory=tmp_path / "run")
    assert result.metrics["test"]["groups"] == 20
    assert list(pd.read_csv(tmp_path / "run" / "odds_ratios.csv").term) == TERMS
    assert "(intercept)" not in (tmp_path / "run" / "report.html").read_text()
    probabilities = torchlogreg.load(tmp_path / "run").predict_proba(test[["x", "z", "site"]])
    expected = expit(encode_terms(test) @ get_table(result).coefficient)
    assert probabilities[:, 1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"data.group": None}, "add data.group=COLUMN"),
        ({"data.group": "x"}, "no group of data.group has both"),
        ({"data.weight": "w"}, "data.weight varies within a group"),
        ({"data.stream": True}, "does not support data.stream=true"),
        ({"model.class_weight": "balanced"}, "does not support model.class_weight"),
        ({"model.threshold": "f1"}, "does not support model.threshold"),
        ({"regularization": "firth"}, "supports neither"),
        ({"batch": "single", "optimizer": "sgd"}, "needs whole groups"),
    ],
)
def test_unsupported_settings_are_rejected(config, message):
    with pytest.raises(InputError, match=message):
        fit_sets(make_sets().assign(w=lambda rows: 1 + rows.y), config)
