"""Every metric against scikit-learn's, and every baseline against its DummyClassifier."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier

from torchlogreg.metrics.evaluation import compute_confusion, evaluate_logits
from torchlogreg.metrics.logits import LogitChunk, LogitStream
from torchlogreg.model.heads import SigmoidHead, SoftmaxHead
from torchlogreg.runtime.partitions import Partitions

deterministic = settings(derandomize=True, deadline=None, max_examples=8)
random_cases = given(seed=st.integers(0, 10**6), weighted=st.booleans(), ties=st.booleans())


def make_stream(logits, target, weight):
    chunks = Partitions.from_value(LogitChunk(logits, target, weight), len(target))
    return LogitStream.from_chunks(chunks, logits.shape[1])


def compute_metrics(head, logits, target, weight=None, probabilistic=True, labels=None):
    return evaluate_logits(head, make_stream(logits, target, weight), probabilistic, labels).metrics


def compute_confusion_counts(head, logits, target, weight):
    stream = make_stream(logits, target, weight)
    class_counts = evaluate_logits(head, stream, True, None).class_counts
    return compute_confusion(head, stream, class_counts, target.ndim == 2).counts


def make_random_logits(seed, outputs, weighted, ties, rows=120):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (rows, outputs)) + rng.normal(size=outputs)
    if ties:
        logits = logits[rng.integers(6, size=rows)]
    return rng, logits, rng.uniform(0.1, 3, rows) if weighted else None


def compute_reference_metrics(y, p, weight):
    """Return scikit-learn's metrics for `p`, which has a column per class."""
    arguments, decisions, classes = {"sample_weight": weight}, p.argmax(1), p.shape[1]
    indicators, predicted = (y, p[:, 1]) if classes == 2 else (np.eye(classes)[y], p)
    return {
        "accuracy": sk.accuracy_score(y, decisions, **arguments),
        "balanced_accuracy": sk.balanced_accuracy_score(y, decisions, **arguments),
        "f1": sk.f1_score(y, decisions, average="binary" if classes == 2 else "macro", **arguments),
        "roc_auc": sk.roc_auc_score(y, predicted, multi_class="ovr", **arguments),
        "average_precision": sk.average_precision_score(indicators, predicted, **arguments),
        "log_loss": sk.log_loss(y, p, **arguments),
        "brier": sk.brier_score_loss(y, predicted, **arguments),
    }


def compute_reference_label_metrics(y, p, weight):
    arguments, decisions = {"sample_weight": weight}, p > 0.5

    def average_over_labels(metric, predictions):
        return np.mean([metric(y[:, k], predictions[:, k], **arguments) for k in range(y.shape[1])])

    return {
        "accuracy": sk.accuracy_score(y, decisions, **arguments),
        "label_accuracy": 1 - sk.hamming_loss(y, decisions, **arguments),
        "balanced_accuracy": average_over_labels(sk.balanced_accuracy_score, decisions),
        "f1": sk.f1_score(y, decisions, average="macro", **arguments),
        "f1_micro": sk.f1_score(y, decisions, average="micro", **arguments),
        "roc_auc": sk.roc_auc_score(y, p, **arguments),
        "average_precision": sk.average_precision_score(y, p, **arguments),
        "log_loss": average_over_labels(sk.log_loss, p),
        "brier": average_over_labels(sk.brier_score_loss, p),
    }


def assert_includes(actual, expected):
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-10)


def assert_per_class(actual, y, decisions, weight):
    expected = sk.precision_recall_fscore_support(
        y, decisions, sample_weight=weight, zero_division=np.nan
    )
    for key, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        actual_values = np.array([entry[key] for entry in actual["per_class"]], float)
        np.testing.assert_allclose(actual_values, values)


@pytest.mark.parametrize("head_name", ["binary", "softmax", "ovr"])
@deterministic
@random_cases
def test_class_metrics_match_sklearn(head_name, seed, weighted, ties):
    outputs = 1 if head_name == "binary" else 4
    rng, logits, weight = make_random_logits(seed, outputs, weighted, ties)
    p = {
        "binary": lambda: expit(np.c_[-logits, logits]),
        "softmax": lambda: softmax(logits, 1),
        "ovr": lambda: expit(logits) / expit(logits).sum(1, keepdims=True),
    }[head_name]()
    y = (np.log(p) + rng.gumbel(0, 2, p.shape)).argmax(1)
    y[: p.shape[1]] = np.arange(p.shape[1])
    head = (SoftmaxHead if head_name == "softmax" else SigmoidHead)(1, outputs)

    actual = compute_metrics(head, logits, y, weight)

    assert_includes(actual, compute_reference_metrics(y, p, weight))
    prior = DummyClassifier().fit(logits, y, weight).predict_proba(logits)
    assert_includes(actual["baseline"], compute_reference_metrics(y, prior, weight))
    assert_per_class(actual, y, p.argmax(1), weight)
    np.testing.assert_allclose(
        compute_confusion_counts(head, logits, y, weight),
        sk.confusion_matrix(y, p.argmax(1), sample_weight=weight),
    )


@deterministic
@random_cases
def test_multilabel_metrics_match_sklearn(seed, weighted, ties):
    rng, logits, weight = make_random_logits(seed, 3, weighted, ties)
    y = (rng.random(logits.shape) < expit(logits / 2)).astype(np.int8)

    actual = compute_metrics(SigmoidHead(1, 3, multilabel=True), logits, y, weight)

    assert_includes(actual, compute_reference_label_metrics(y, expit(logits), weight))
    prior = np.tile(np.average(y, 0, weight), (len(y), 1))
    assert_includes(actual["baseline"], compute_reference_label_metrics(y, prior, weight))
    assert_per_class(actual, y, logits > 0, weight)
    np.testing.assert_allclose(
        compute_confusion_counts(SigmoidHead(1, 3, multilabel=True), logits, y, weight),
        sk.multilabel_confusion_matrix(y, logits > 0, sample_weight=weight),
        atol=1e-10,
    )


def compute_calibration_error(observed_events, predicted):
    observed, mean = calibration_curve(observed_events, predicted, n_bins=10)
    counts = np.histogram(predicted, 10, (0, 1))[0]
    return np.average(np.abs(observed - mean), weights=counts[counts > 0])


def test_calibration_error_follows_the_calibration_curve():
    rng, logits, _ = make_random_logits(0, 3, False, False, rows=500)
    y, label_matrix = rng.integers(3, size=500), rng.integers(2, size=(500, 3))
    p = softmax(logits, 1)
    per_label = [
        compute_calibration_error(label_matrix[:, k], expit(logits[:, k])) for k in range(3)
    ]
    for head, outputs, target, expected in [
        (SigmoidHead(1), logits[:, :1], label_matrix[:, 0], per_label[0]),
        (SoftmaxHead(1, 3), logits, y, compute_calibration_error(p.argmax(1) == y, p.max(1))),
        (SigmoidHead(1, 3, multilabel=True), logits, label_matrix, np.mean(per_label)),
    ]:
        assert compute_metrics(head, outputs, target)["calibration_error"] == pytest.approx(
            expected
        )


@pytest.mark.parametrize("outputs", [1, 3])
def test_weights_equal_repeated_rows_and_zero_weights_are_ignored(outputs):
    rng, logits, _ = make_random_logits(1, outputs, False, False)
    y, repeat_counts = rng.integers(max(2, outputs), size=120), rng.integers(4, size=120)
    head = SigmoidHead(1, outputs)
    repeated = compute_metrics(head, logits.repeat(repeat_counts, 0), y.repeat(repeat_counts))
    logits[repeat_counts == 0] = np.inf
    weighted = compute_metrics(head, logits, y, repeat_counts)
    assert_includes(weighted, {key: repeated[key] for key in repeated["baseline"]})
    assert_includes(weighted["baseline"], repeated["baseline"])


def test_huge_logits_keep_their_loss_and_their_order():
    logits = np.array([[1000.0], [-1000.0]])
    assert compute_metrics(SigmoidHead(1), logits, np.array([0, 0]))["log_loss"] == 500
    assert (
        compute_metrics(SigmoidHead(1, multilabel=True), logits, np.zeros((2, 1)))["log_loss"]
        == 500
    )
    assert (
        compute_metrics(SigmoidHead(1), np.array([[800.0], [900.0]]), np.array([0, 1]))["roc_auc"]
        == 1
    )


def test_undefined_metrics_are_null_and_explained():
    scores = compute_metrics(
        SigmoidHead(1), np.array([[-1.0], [-2.0]]), np.array([0, 0]), labels="ab"
    )
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    assert scores["accuracy"] == 1
    assert scores["roc_auc"] is scores["average_precision"] is scores["f1"] is None
    assert scores["baseline"]["roc_auc"] is None
    assert scores["per_class"][1]["class"] == "b"
    assert scores["per_class"][1]["precision"] is scores["per_class"][1]["recall"] is None
    assert "same outcome" in scores["notes"][0]


def test_an_absent_class_is_left_out_of_the_averages():
    rng, logits, _ = make_random_logits(2, 3, False, False)
    y, p = rng.integers(2, size=120), softmax(logits, 1)
    scores = compute_metrics(SoftmaxHead(1, 3), logits, y)
    expected = np.mean([sk.roc_auc_score(y == k, p[:, k]) for k in range(2)])
    assert scores["roc_auc"] == pytest.approx(expected)
    assert "1 of the 3 classes" in scores["notes"][0]


def test_hinge_is_ranked_by_its_margins_and_has_no_probability_metrics():
    rng, logits, _ = make_random_logits(3, 3, False, False)
    y = rng.integers(3, size=120)
    scores = compute_metrics(SigmoidHead(1, 3), logits, y, probabilistic=False)
    assert scores["roc_auc"] == pytest.approx(sk.roc_auc_score(np.eye(3)[y], logits))
    for key in ("log_loss", "brier", "calibration_error"):
        assert scores[key] is scores["baseline"][key] is None
    assert "no probabilities" in scores["notes"][0]


def test_empty_input_reports_zero_rows():
    assert compute_metrics(SigmoidHead(1), np.zeros((0, 1)), np.zeros(0, int))["rows"] == 0
