"""Advice on the default penalty, from the calibration of the held-out probabilities.

A penalty that is too strong shrinks the logits, so the probabilities are underconfident. One that
is too weak makes them overconfident, and the training loss much lower than the held-out loss.
"""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from torchlogreg.errors import Option
from torchlogreg.metrics.evaluation import Evaluation

# The calibration slope, and the ratio of the predicted to the observed error rate, that are bad.
_MIN_RATIO = 1.4
_MIN_ERROR_RATE_DIFFERENCE = 0.02
_MAX_OVERFIT_LOSS_RATIO = 0.8
_CRITICAL_VALUE = NormalDist().inv_cdf(0.999)


def advise_on_penalty(evaluations: Mapping[str, Evaluation]) -> str | None:
    """Return a note if the last of `evaluations` shows that C = 1 is far from the best penalty."""
    *_, split = evaluations
    held_out = evaluations[split]
    if split == "train" or len(held_out.calibrations) != 1:
        return None
    ratio, evidence = _test_slope(held_out) if held_out.events else _test_error_rate(held_out)
    train_loss, loss = evaluations["train"].metrics["log_loss"], held_out.metrics["log_loss"]
    if ratio >= _MIN_RATIO:
        problem = "underfits"
    elif ratio <= 1 / _MIN_RATIO and loss and train_loss < _MAX_OVERFIT_LOSS_RATIO * loss:
        problem = "overfits"
    else:
        return None
    return (
        f"The default C = 1 {problem}: {evidence}. Choose the penalty by cross-validation with "
        f"{Option('regularization.strength=auto')}."
    )


def _test_slope(evaluation: Evaluation) -> tuple[float, str]:
    """Return the calibration slope, or 1 if it does not differ significantly, and its text."""
    assert evaluation.events
    slope, std_error = evaluation.events.fit_slope()
    # The error is rescaled, because the weights need not count rows.
    std_error *= np.sqrt(
        max(evaluation.calibrations[0].weight.sum() / evaluation.metrics["rows"], 1)
    )
    if abs(slope - 1) > _CRITICAL_VALUE * std_error:
        return slope, f"the held-out calibration slope is {slope:.2f}, not 1"
    # The slope is infinite or imprecise if the classes barely overlap.
    return _test_error_rate(evaluation)


def _test_error_rate(evaluation: Evaluation) -> tuple[float, str]:
    """Return the predicted over the observed error rate, or 1 if they are close, and its text."""
    weight, predicted, observed = evaluation.calibrations[0]
    if evaluation.events:
        predicted, observed = np.where(
            predicted > 0.5, [predicted, observed], [1 - predicted, 1 - observed]
        )
    expected, actual = (1 - np.average(x, weights=weight) for x in (predicted, observed))
    row_count, larger = evaluation.metrics["rows"], max(expected, actual)
    margin = _CRITICAL_VALUE * np.sqrt(larger * (1 - larger) / row_count)
    if not abs(expected - actual) > max(margin, _MIN_ERROR_RATE_DIFFERENCE):
        return 1.0, ""
    evidence = f"its probabilities imply {expected:.1%} held-out errors, but it makes {actual:.1%}"
    return expected / actual if actual > 0 else np.inf, evidence
