"""A user's `torch.optim.Optimizer` trains however its `step` obtains the gradient."""

import numpy as np
import pytest
import torch
from cases import T
from numpy.testing import assert_allclose

from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Batching, TorchOptimizer
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit


class IgnoresClosure(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        (group,) = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.data.sub_(parameter.grad, alpha=group["lr"])


class TakesNoClosure(IgnoresClosure):
    def step(self):
        super().step()


class CallsClosure(IgnoresClosure):
    def step(self, closure):
        self.zero_grad(set_to_none=False)
        closure()
        super().step()


class TakesTwoSteps(IgnoresClosure):
    def step(self, closure=None):
        super().step()
        closure()
        super().step()


def fit_slope(factory, epochs, lr=1.0, batch_size=None):
    config = FitConfig(
        regularization=Regularization(np.inf),
        optimizer=TorchOptimizer(factory, lr=lr, tol=0),
        batching=Batching(batch_size),
        epochs=epochs,
    )
    return fit(config, ArrayDataset(Design(T[0]), T[1], 2)).head.weight.item()


@pytest.mark.parametrize("batch_size", [None, 16])
@pytest.mark.parametrize("factory", [IgnoresClosure, TakesNoClosure, CallsClosure])
def test_a_custom_optimizer_takes_the_steps_of_torch_sgd(factory, batch_size):
    expected = fit_slope(torch.optim.SGD, 20, batch_size=batch_size)
    assert expected > 1
    assert_allclose(fit_slope(factory, 20, batch_size=batch_size), expected, rtol=1e-12)


def test_the_closure_gives_the_gradient_after_the_parameters_moved():
    assert_allclose(fit_slope(TakesTwoSteps, 10), fit_slope(torch.optim.SGD, 20), rtol=1e-12)


def test_a_custom_optimizer_needs_no_learning_rate():
    assert fit_slope(IgnoresClosure, 1000, lr=None) == pytest.approx(np.log(9), rel=1e-3)
