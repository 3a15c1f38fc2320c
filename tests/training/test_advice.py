"""Advice on the learning rate has the right direction, and the suggested value works."""

import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_iris

from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.solvers.optimizers import Adam, Batching, Sgd
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

X, Y = load_iris(return_X_y=True)
IRIS = ArrayDataset(Design(np.ascontiguousarray((X - X.mean(0)) / X.std(0))), Y, 3)


@pytest.mark.parametrize("tol", [None, 0])
@pytest.mark.parametrize(
    ("optimizer", "size", "direction"),
    [
        (Sgd(lr=10), 16, "Lower"),
        (Sgd(lr=1000), 16, "Lower"),
        (Sgd(lr=30), None, "Lower"),
        (Sgd(lr=10, momentum=0.9), 16, "Lower"),
        (Adam(lr=10), 16, "Lower"),
        (Sgd(lr=1e-5), None, "Raise"),
        (Adam(lr=1e-5), 16, "Raise"),
    ],
)
def test_the_advised_lr_approaches_the_optimum(optimizer, size, direction, tol):
    config = FitConfig(optimizer=replace(optimizer, tol=tol), batching=Batching(size), epochs=200)
    (lr,) = re.findall(rf"{direction} optimizer.lr \(try (.*?)\)", fit(config, IRIS).advice)
    better = fit(replace(config, optimizer=replace(config.optimizer, lr=float(lr))), IRIS)
    assert better.objective < 1.15 * fit(FitConfig(), IRIS).objective
    assert "optimizer.lr" not in (better.advice or "")


def test_a_suitable_lr_gets_advice_on_epochs_and_then_on_the_schedule():
    config = FitConfig(optimizer=Sgd(lr=0.1), batching=Batching(16), epochs=20)
    assert fit(config, IRIS).advice.startswith("Raise trainer.epochs")
    assert "optimizer.schedule" in fit(replace(config, epochs=1000), IRIS).advice
    assert fit(replace(config, optimizer=Sgd(lr=0.1, tol=0)), IRIS).advice is None


def test_gradient_methods_count_epochs():
    assert fit(FitConfig(), IRIS).unit == "iteration"
    assert fit(FitConfig(batching=Batching(16), epochs=2), IRIS).unit == "epoch"
