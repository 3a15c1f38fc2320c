"""A custom penalty from a user's module, compared with scikit-learn's fit."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

PENALTIES = """
import torch

class Lasso(torch.nn.Module):
    def forward(self, weight):
        return weight.abs().sum()

    def prox(self, weight, step):
        return torch.nn.functional.softshrink(weight, step)

class Ridge(torch.nn.Module):
    def __init__(self, half: float = 1.0):
        super().__init__()
        self.half = half

    def forward(self, weight):
        return self.half * weight.square().sum()
"""


@pytest.fixture
def make_arguments(shell):
    Path("custom_penalties.py").write_text(PENALTIES)
    return lambda name, *arguments: (
        "data=iris",
        f"regularization._target_=custom_penalties.{name}",
        *arguments,
    )


@pytest.mark.parametrize(
    ("arguments", "l1_ratio"), [(["Lasso"], 1), (["Ridge", "regularization.half=0.5"], 0)]
)
def test_a_custom_penalty_matches_scikit_learn(shell, make_arguments, arguments, l1_ratio):
    run = shell.train(*make_arguments(*arguments, "regularization.C=0.2", "data.test_size=0"))
    X, y = load_iris(return_X_y=True)
    reference = LogisticRegression(
        alpha=5, l1_ratio=l1_ratio, solver="saga", tol=1e-10, max_iter=10**5, random_state=0
    )
    expected = reference.fit(scale(X), y).coef_.ravel()
    rows = [row for row in run.read_rows("coefficients.csv") if row["term"] != "(intercept)"]
    actual = np.array([float(row["scaled_coefficient"]) for row in rows])
    assert run.metrics["fit"]["status"] == "converged"
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert ((actual == 0) == (expected == 0)).all()


def test_a_custom_penalty_strength_can_be_cross_validated(shell, make_arguments):
    search = "regularization.strength=auto", "cv.strengths=[1,0.1,0.02]", "cv.folds=2"
    custom, built_in = (
        shell.train(*make_arguments("Lasso", *search)),
        shell.train("data=iris", "regularization=l1", *search),
    )
    for key in ("strength", "score"):
        assert custom.metrics["selection"][key] == pytest.approx(
            built_in.metrics["selection"][key], rel=1e-4
        )


@pytest.mark.parametrize(
    ("argument", "remedy"),
    [
        ("batch=mini", "batch=full"),
        ("optimizer=adam", "optimizer=auto"),
        ("regularization.factors={a:0}", "Leave them out"),
        ("regularization.halv=1", "regularization.half"),
    ],
)
def test_unsupported_options_are_rejected(shell, make_arguments, argument, remedy):
    assert remedy in shell.expect_error("train", *make_arguments("Ridge", argument))
