"""A loss's own parameters are trained, against a joint minimization in plain torch."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from torch.nn.functional import cross_entropy

from torchlogreg import LogisticRegression, LogisticRegressionCV


class UncertaintyWeightedLoss(torch.nn.Module):
    """A weight per class, with a prior that keeps it finite."""

    def __init__(self):
        super().__init__()
        self.log_weight = torch.nn.Parameter(torch.zeros(3))

    def forward(self, logits, target):
        log_weight = self.log_weight[target]
        losses = cross_entropy(logits, target, reduction="none")
        return log_weight.exp() * losses + (log_weight - 1).square()


def test_the_fit_is_stationary_in_coefficients_and_loss_parameters():
    X, y = map(torch.tensor, load_iris(return_X_y=True))
    loss = UncertaintyWeightedLoss()
    for model in LogisticRegression(loss=loss), LogisticRegressionCV(loss=loss, Cs=[1.0], cv=2):
        model.fit(X, y)
        assert not loss.log_weight.any()
        trained = UncertaintyWeightedLoss().double()
        trained.load_state_dict({k: torch.tensor(v) for k, v in model.loss_parameters_.items()})
        head = model.module_
        objective = trained(head(X), y).mean() + head.weight.square().sum() / (2 * len(X))
        gradients = torch.autograd.grad(objective, [*head.parameters(), trained.log_weight])
        assert max(gradient.abs().max() for gradient in gradients) < 1e-3
        assert model.objective_ == pytest.approx(objective.item())


@pytest.mark.parametrize("settings", [(), ("optimizer=adam", "optimizer.lr=0.05", "batch.size=40")])
def test_resuming_is_exact(shell, settings):
    arguments = "data=iris", f"loss._target_={__name__}.UncertaintyWeightedLoss", *settings
    expected = shell.train(*arguments, "trainer.epochs=3")
    resumed = shell.train(*arguments, "trainer.epochs=1")
    assert resumed.metrics["loss_parameters"] != expected.metrics["loss_parameters"]
    shell.train(f"trainer.resume={resumed.directory}", "trainer.epochs=3")
    assert np.all(expected.metrics["loss_parameters"]["log_weight"])
    assert resumed.metrics["loss_parameters"] == expected.metrics["loss_parameters"]
    assert resumed.read_rows("coefficients.csv") == expected.read_rows("coefficients.csv")
