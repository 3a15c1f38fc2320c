import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from scipy.special import expit
from selection_tables import make_classification_data, name_columns
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator

from torchlogreg import LogisticRegression, LogisticRegressionCV
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.selection.threshold import Threshold

CS = [1.0, 0.003, 0.07]


def build_reference_cv(**settings):
    pytest.importorskip("sklearn", "1.10")
    Cs = settings.pop("Cs", CS)
    defaults = {"solver": "newton-cholesky", "tol": 1e-11, "l1_ratios": (0,), "cv": 3}
    defaults |= {
        "scoring": "neg_log_loss",
        "alphas": Cs if isinstance(Cs, int) else 1 / np.array(Cs),
    }
    return linear_model.LogisticRegressionCV(**(defaults | settings))


def build_cv(**settings):
    return LogisticRegressionCV(**({"Cs": CS, "cv": 3} | settings))


def test_check_estimator(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Otherwise one check skips itself.
    results = check_estimator(LogisticRegressionCV(Cs=[0.1, 10], cv=2))
    assert {result["status"] for result in results} == {"passed"}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"Cs": 3},
        {"class_weight": "balanced", "cv": KFold(4)},
        {"class_weight": {1: 3}, "scoring": "neg_brier_score"},
        {"fit_intercept": False, "scoring": "matthews_corrcoef"},
        {"refit": False, "Cs": 10, "alphas": [1, 300, 14]},
        {"cv": [(np.arange(90), np.arange(90, 150))], "scoring": None},
        {"scoring": lambda model, X, y, sample_weight: -abs(model.coef_).sum() / len(X)},
    ],
)
def test_results_equal_scikit_learn(settings, classes):
    X, y = make_classification_data(classes=classes)
    w = np.random.default_rng(0).uniform(0.2, 2, len(y))
    settings = {"scoring": "neg_log_loss"} | settings
    actual, expected = (
        build_cv(**settings).fit(X, y, w),
        build_reference_cv(**settings).fit(X, y, w),
    )
    assert [actual.alpha_, *actual.alphas_] == pytest.approx([expected.alpha_, *expected.alphas_])
    for name in "scores_", "coefs_paths_", "coef_", "intercept_":
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=2e-5), name
    assert actual.score(X, y, w) == pytest.approx(expected.score(X, y, sample_weight=w), abs=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_elastic_nets_and_legacy_attributes():
    X, y = make_classification_data(width=6)
    y = np.array(["no", "yes"])[y]
    # saga stops before its intercept converges if every slope is zero, so each C keeps a slope.
    settings = {"l1_ratios": [1, 0.3], "Cs": [0.15, 0.6], "use_legacy_attributes": True}
    saga = {"solver": "saga", "max_iter": 10**5, "tol": 1e-9, "random_state": 0}
    expected = build_reference_cv(**saga, **settings).fit(X, y)
    assert expected.coefs_paths_["yes"][..., :-1].any(axis=-1).all()
    actual = build_cv(**settings).fit(X, y)
    assert actual.scores_["yes"] == pytest.approx(expected.scores_["yes"], abs=1e-5)
    assert actual.coefs_paths_["yes"] == pytest.approx(expected.coefs_paths_["yes"], abs=1e-4)
    assert (actual.C_, actual.l1_ratio_) == (expected.C_, expected.l1_ratio_)


@pytest.mark.parametrize("convert", [csr_array, torch.tensor, pd.DataFrame, np.ndarray.tolist])
@pytest.mark.parametrize("scoring", ["auto", "matthews_corrcoef"])
def test_every_input_type_gives_the_same_scores(convert, scoring):
    X, y = make_classification_data()
    expected = build_cv(scoring=scoring).fit(X, y).scores_
    assert build_cv(scoring=scoring).fit(convert(X), y).scores_ == pytest.approx(expected, abs=1e-6)


def test_a_frame_is_encoded_inside_each_fold():
    X, y = make_classification_data()
    random = np.random.default_rng(0)
    frame = pd.DataFrame(name_columns(X)).assign(shop=[f"s{k}" for k in random.zipf(1.6, 150)])
    frame.loc[::7, "c0"] = np.nan
    offset = random.normal(size=150)
    constraints = {"penalty_factors": {"shop": 3}, "bounds": {"c1": (-0.1, None)}}
    model = build_cv(**constraints).fit(frame, y, offset=offset)
    for scores, (train, validation) in zip(
        model.scores_, StratifiedKFold(3).split(X, y), strict=True
    ):
        single_fit = LogisticRegression(C=CS[0], **constraints)
        single_fit.fit(frame.iloc[train], y[train], offset=offset[train])
        with pytest.warns(InputWarning, match="not seen"):
            p = single_fit.predict_proba(frame.iloc[validation], offset[validation])
        assert scores[0, 0] == pytest.approx(-log_loss(y[validation], p), abs=1e-6)
    with pytest.raises(InputError, match="refit=False"):
        build_cv(refit=False).fit(frame, y)


def test_trials_equal_their_rows_on_the_same_folds():
    random = np.random.default_rng(0)
    X, trials = random.standard_normal((30, 2)), random.integers(1, 6, 30)
    events = random.binomial(trials, expit(X[:, 0]))
    has_weight = build_cv(cv=KFold(3)).fit(X, events, trials=trials)
    rows = np.arange(30).repeat(trials)
    y = np.concatenate([np.arange(n) < k for n, k in zip(trials, events, strict=True)])
    folds = [(np.flatnonzero(rows // 10 != k), np.flatnonzero(rows // 10 == k)) for k in range(3)]
    expected = build_reference_cv(cv=folds).fit(X[rows], y)
    assert has_weight.scores_ == pytest.approx(expected.scores_, abs=1e-6)


@pytest.mark.parametrize("cv", [3, GroupKFold(3)])
def test_groups_are_not_split_across_folds(cv):
    random, person = np.random.default_rng(0), np.repeat(np.arange(60), 3)
    order = random.permutation(180)
    X, y = random.normal(size=(60, 60))[person][order], random.integers(2, size=60)[person][order]
    model = build_cv(cv=cv, scoring="roc_auc").fit(X, y, groups=person[order])
    assert model.scores_.mean() < 0.7 < build_cv(scoring="roc_auc").fit(X, y).scores_.mean()


def test_the_automatic_grid_and_the_one_standard_error_rule():
    X, y = make_classification_data(width=12)
    best = build_cv(Cs="auto", l1_ratios=[1]).fit(X, y)
    one_se = build_cv(Cs="auto", l1_ratios=[1], rule="one_se").fit(X, y)
    assert best.Cs_[0] == pytest.approx(1 / abs((y - y.mean()) @ X).max(), rel=1e-5)
    assert best.C_ == best.Cs_[best.scores_.mean(0).argmax()] > one_se.C_
    cold_fit = LogisticRegression(C=best.C_, l1_ratio=1).fit(X, y)
    assert best.coef_ == pytest.approx(cold_fit.coef_, abs=1e-5)
    assert build_cv(Cs="auto", l1_ratios=[0, 1]).fit(X, y).Cs_.shape[0] == 2


def test_predict_uses_the_tuned_threshold():
    X, y = make_classification_data()
    model = build_cv(threshold="cost:4").fit(X, y)
    baseline = LogisticRegression(C=model.C_)
    logits = cross_val_predict(baseline, X, y, cv=3, method="decision_function")
    assert model.threshold_ == pytest.approx(Threshold("cost", 4).find_optimum(logits, y, None))
    assert (model.predict(X) == (model.predict_proba(X)[:, 1] > model.threshold_)).all()


@pytest.mark.filterwarnings("ignore:The least populated")
def test_a_singleton_class_barely_changes_the_scores():
    X, y = make_classification_data()
    baseline = build_cv().fit(X, y)
    with pytest.warns(InputWarning, match="not scored"):
        model = build_cv().fit(np.vstack([X, X[:1]]), np.append(y, 2))
    assert model.scores_ == pytest.approx(baseline.scores_, abs=0.06)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"Cs": 0}, "Cs must be"),
        ({"Cs": [1, -1]}, "Cs must be"),
        ({"l1_ratios": [1.5]}, "l1_ratios must be"),
        ({"rule": "min"}, "^rule must be"),
        ({"threshold": 2}, "^threshold must be"),
        ({"cv": []}, "no folds"),
        ({"Cs": [1], "alphas": [1]}, "either alphas or Cs"),
        ({"scoring": "best"}, "scoring"),
        ({"bounds": (1, 0)}, "bounds"),
    ],
)
def test_invalid_parameters_are_rejected(settings, message):
    X, y = make_classification_data()
    with pytest.raises(ValueError, match=message):
        build_cv(**settings).fit(X, np.sort(y))
