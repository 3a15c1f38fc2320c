import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from selection_tables import make_classification_data, name_columns, prepare_table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.model_selection import cross_val_predict

from torchlogreg.errors import InputError
from torchlogreg.model.losses import Hinge
from torchlogreg.pipeline.config import RunConfig
from torchlogreg.pipeline.pipeline import Pipeline
from torchlogreg.pipeline.table_data import TableData
from torchlogreg.selection.folds import make_splits
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.result import select_penalty
from torchlogreg.selection.sources import TableFoldSource
from torchlogreg.selection.threshold import Threshold, parse_threshold, tune_threshold
from torchlogreg.training.config import FitConfig

CRITERIA = {
    "f1": lambda y, decisions, w: f1_score(y, decisions, sample_weight=w),
    "balanced_accuracy": lambda y, decisions, w: balanced_accuracy_score(
        y, decisions, sample_weight=w
    ),
    "cost:3": lambda y, decisions, w: -w @ np.where(y, 3 * ~decisions, decisions),
}


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(list(CRITERIA)))
def test_the_tuned_threshold_is_optimal(seed, criterion):
    random = np.random.default_rng(seed)
    logits, w = random.integers(-3, 4, 25) / 2, random.uniform(0.1, 2, 25)
    y = np.append([0, 1], random.random(23) < expit(logits[2:]))
    p, threshold = expit(logits), parse_threshold(criterion).find_optimum(logits, y, w)
    best = max(CRITERIA[criterion](y, p > other, w) for other in [0, *np.unique(p)])
    assert 0 < threshold < 1 and CRITERIA[criterion](y, p > threshold, w) == pytest.approx(best)


def test_the_threshold_comes_from_out_of_fold_predictions():
    X, y = make_classification_data(width=30)
    data, cv = prepare_table(name_columns(X) | {"y": y}, scale="none"), CrossValidation()
    threshold = tune_threshold(
        Threshold("f1"), FitConfig(), TableFoldSource(data.rows, data.options), cv
    )
    splits = make_splits(TableFoldSource(data.rows, data.options), cv)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-11)
    logits = cross_val_predict(model, X, y, cv=splits, method="decision_function")
    assert threshold == pytest.approx(Threshold("f1").find_optimum(logits, y, None), abs=1e-5)


def test_a_cost_ratio_finds_the_bayes_threshold_with_or_without_stored_logits():
    X, y = make_classification_data(6000)
    data, cv = prepare_table(name_columns(X) | {"y": y}), CrossValidation(3, strengths=4)
    selection = select_penalty(FitConfig(), TableFoldSource(data.rows, data.options), cv)
    arguments = (
        parse_threshold("cost:4"),
        selection.fit_config,
        TableFoldSource(data.rows, data.options),
        cv,
    )
    threshold = tune_threshold(*arguments, selection.out_of_fold)
    assert threshold == pytest.approx(1 / 5, abs=0.05)
    assert threshold == pytest.approx(tune_threshold(*arguments), abs=1e-3)


@pytest.mark.parametrize(
    ("value", "parsed"),
    [(0.3, ("fixed", 0.3)), ("0.3", ("fixed", 0.3)), ("F1", ("f1",)), ("cost: 2.5", ("cost", 2.5))],
)
def test_valid_thresholds_are_parsed(value, parsed):
    assert parse_threshold(value) == Threshold(*parsed)


@pytest.mark.parametrize("value", [0, 1, 30, True, "nan", "best", "cost", "cost:0", "f1:2", [0.5]])
def test_invalid_thresholds_are_rejected(value):
    with pytest.raises(InputError, match="model.threshold must be"):
        parse_threshold(value)


@pytest.mark.parametrize("value", [0.3, "f1"])
@pytest.mark.parametrize(
    ("classes", "fit_config", "message"),
    [(3, FitConfig(), "3 classes"), (2, FitConfig(loss=Hinge()), "hinge")],
)
def test_a_threshold_requires_two_classes_and_probabilities(classes, fit_config, message, value):
    X, y = make_classification_data(classes=classes)
    data = TableData(prepare_table(name_columns(X) | {"y": y}), layout=None)
    with pytest.raises(InputError, match=message):
        Pipeline(RunConfig(fit_config, threshold=parse_threshold(value))).fit_model(data)
