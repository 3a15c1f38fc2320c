import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import T, U
from numpy.testing import assert_allclose

from torchlogreg.errors import InputError
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.first_order.gradient_descent import SCHEDULES
from torchlogreg.solvers.optimizers import Adam, Auto, Batching, Sgd, TorchOptimizer
from torchlogreg.training import problem
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

DATA = ArrayDataset(Design(T[0]), T[1], 2)


def get_parameters(result):
    return torch.cat([result.head.weight.ravel(), result.head.bias]).detach().numpy()


def test_the_intercept_is_not_penalised():
    config = FitConfig(
        regularization=Regularization(strength=0.1), optimizer=Sgd(lr=2, tol=0), epochs=500
    )
    assert_allclose(
        get_parameters(fit(config, ArrayDataset(Design(U[0]), U[1], 2))),
        [0.294785, -2.101439],
        atol=1e-6,
    )


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "optimizer, build_torch_optimizer",
    [
        (Sgd(lr=0.1, momentum=0.9, tol=0), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
        (Adam(lr=0.1, tol=0), lambda p: torch.optim.Adam(p, 0.1)),
    ],
)
def test_mini_batches_match_a_plain_torch_loop(
    optimizer, build_torch_optimizer, compiled, monkeypatch
):
    if not compiled:
        monkeypatch.setitem(problem.BACKENDS, "cpu", TorchMatrix)
    config = FitConfig(optimizer=optimizer, batching=Batching(12, shuffle=False), epochs=3)
    weight, bias = (torch.zeros(1, dtype=torch.float64, requires_grad=True) for _ in range(2))
    torch_optimizer, x, y = (
        build_torch_optimizer([weight, bias]),
        torch.tensor(T[0][:, 0]),
        torch.tensor(T[1] * 1.0),
    )
    for rows in torch.arange(80).split(12) * 3:
        torch_optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            weight * x[rows] + bias, y[rows]
        )
        (loss + weight**2 / 160).backward()
        torch_optimizer.step()
    assert_allclose(get_parameters(fit(config, DATA)), [weight.item(), bias.item()], rtol=1e-10)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_set_the_lr_of_each_epoch(schedule):
    second_epoch_factors = {
        "constant": 1, "linear": 0.5, "cosine": 0.5, "exponential": 0.001**0.5, "step": 0.1,
        "inverse_sqrt": 0.5**0.5,
    }  # fmt: skip
    config = FitConfig(optimizer=Sgd(lr=1e-6, schedule=schedule, tol=0), epochs=2)
    # The slope's gradient is -1/8 at zero, and such small steps leave it there.
    assert_allclose(
        get_parameters(fit(config, DATA))[0],
        1e-6 / 8 * (1 + second_epoch_factors[schedule]),
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        Sgd(lr=0.1, momentum=0.9),
        Adam(lr=0.1),
        Auto(tol=0),
        TorchOptimizer(torch.optim.NAdam, lr=0.1),
    ],
)
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_resuming_mini_batches_is_bitwise_identical(optimizer, l1_ratio, tmp_path):
    regularization = Regularization(l1_ratio=l1_ratio)
    config = FitConfig(
        "auto",
        regularization=regularization,
        optimizer=optimizer,
        batching=Batching(16),
        epochs=4,
        dtype="float32",
    )
    fit(replace(config, epochs=2), DATA, checkpoints=Checkpoints(tmp_path))
    resumed, expected = (
        fit(config, DATA, checkpoints=Checkpoints(tmp_path)),
        fit(config, DATA),
    )
    assert np.array_equal(get_parameters(resumed), get_parameters(expected))
    assert resumed.history == expected.history


def test_ctrl_c_saves_the_epoch_that_it_interrupts(tmp_path):
    def raise_sigint(record, max_steps):
        if record["epoch"] == 3:
            signal.raise_signal(signal.SIGINT)

    config = FitConfig(optimizer=Sgd(lr=0.1), batching=Batching(16), epochs=9)
    with pytest.raises(KeyboardInterrupt):
        fit(config, DATA, callbacks=[raise_sigint], checkpoints=Checkpoints(tmp_path, 1))
    assert sorted(path.name[6:15] for path in tmp_path.iterdir()) == ["000000002", "000000003"]
    assert fit(config, DATA, checkpoints=Checkpoints(tmp_path)).history == fit(config, DATA).history


def test_resuming_with_changed_settings_or_data_names_the_change(tmp_path):
    config, checkpoints = FitConfig(epochs=1), Checkpoints(tmp_path)
    fit(config, DATA, checkpoints=checkpoints)
    with pytest.raises(InputError, match="regularization.C changed"):
        fit(replace(config, regularization=Regularization(2)), DATA, checkpoints=checkpoints)
    with pytest.raises(InputError, match="data changed"):
        fit(config, ArrayDataset(Design(U[0]), U[1], 2), checkpoints=checkpoints)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(InputError, match="damaged"):
        fit(config, DATA, checkpoints=checkpoints)


def test_early_stopping_returns_the_best_epoch():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(140, 30))
    y = (X[:, 0] + rng.logistic(size=140) / 2 > 0).astype(int)
    train, validation = (
        ArrayDataset(Design(X[:60]), y[:60], 2),
        ArrayDataset(Design(X[60:]), y[60:], 2),
    )
    config = FitConfig(regularization=Regularization(np.inf), optimizer=Sgd(lr=0.5), patience=5)
    result = fit(config, train, validation=validation)
    losses = [record["validation_loss"] for record in result.history]
    assert (result.status, len(losses)) == ("early_stopped", np.argmin(losses) + 6)
    margins = result.head(torch.tensor(X[60:]))[:, 0].detach().numpy() * (2 * y[60:] - 1)
    assert np.logaddexp(0, -margins).mean() == pytest.approx(min(losses))


def test_divergence_stops_immediately_with_advice():
    result = fit(FitConfig(optimizer=Sgd(lr=1e5)), DATA)
    assert (result.status, result.iterations) == ("diverged", 1)
    assert "Lower optimizer.lr" in result.advice


def test_a_tiny_rate_is_not_mistaken_for_convergence():
    assert fit(FitConfig(optimizer=Sgd(lr=1e-12), epochs=5), DATA).status == "max_iterations"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_a_missing_gpu_is_rejected():
    with pytest.raises(InputError, match="no CUDA device"):
        FitConfig(device="cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", [Auto(), Sgd(lr=0.1, momentum=0.9), Adam(lr=0.1)])
def test_mini_batches_on_cuda_match_the_cpu(optimizer):
    config = FitConfig(
        regularization=Regularization(l1_ratio=0.5),
        optimizer=optimizer,
        batching=Batching(16),
        epochs=4,
    )
    on_gpu = fit(replace(config, device="cuda"), DATA, validation=DATA)
    assert_allclose(get_parameters(on_gpu), get_parameters(fit(config, DATA)), rtol=1e-9)
