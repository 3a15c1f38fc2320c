"""Benchmarks of command-line-only features: other losses, batches and gradient methods."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import SGDClassifier
from sklearn.svm import LinearSVC
from torch.nn.functional import softplus

from benchmarks.features import command_line
from benchmarks.features.definition import Evaluation, FeatureBenchmark, Implementation, TimedResult
from benchmarks.features.fits import with_fields
from benchmarks.features.inputs import generate_clicks, generate_numeric, save_npz
from benchmarks.features.peers import CHOLESKY, adapt_library, wrap_fit
from benchmarks.features.task import (
    FOCAL_GAMMA,
    Task,
    compute_focal_losses,
    compute_hinge_losses,
    compute_task_objective,
)
from benchmarks.libraries import MAX_ITERATIONS

UNSCALED = "data.test_size=0", "features.scale=none", *command_line.NO_REPORT
LEARNING_RATE, EPOCH_COUNT, BATCH_SIZE = 0.01, 3, 64


def _build_command(*arguments: str) -> Implementation:
    def call(inputs: tuple[Path, float], tol: None) -> TimedResult:
        path, C = inputs
        directory = command_line.train(path, f"regularization.C={C}", *UNSCALED, *arguments)
        return TimedResult(directory, command_line.read_fit_metrics(directory)["seconds"])

    def evaluate(task: Task, directory: Path) -> Evaluation:
        from torchlogreg import load

        head = load(directory).head
        value = compute_task_objective(
            task, head.weight.detach().numpy(), head.bias.detach().numpy()
        )
        return Evaluation(value, command_line.read_fit_metrics(directory)["status"])

    return Implementation("torchlogreg", call, evaluate, lambda task: (save_npz(task), task.C))


class _Network:
    """A linear layer on a task's rows, as a user of torch would set it up."""

    def __init__(self, task: Task, dtype: torch.dtype) -> None:
        self.X, self.signs = (torch.as_tensor(a, dtype=dtype) for a in (task.X, 2 * task.y - 1))
        self.strength = 1 / (task.C * len(task.y))
        self.layer = torch.nn.Linear(task.X.shape[1], 1, dtype=dtype)
        for parameter in self.layer.parameters():
            torch.nn.init.zeros_(parameter)

    def backward(self, rows: Any, gamma: int = 0) -> torch.Tensor:
        self.layer.zero_grad()
        negative_margins = -self.signs[rows] * self.layer(self.X[rows])[:, 0]
        losses = (
            softplus(negative_margins) * negative_margins.sigmoid() ** gamma
            if gamma
            else softplus(negative_margins)
        )
        value = losses.mean() + self.strength / 2 * self.layer.weight.square().sum()
        value.backward()
        return value

    def get_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        return self.layer.weight.detach().numpy(), self.layer.bias.detach().numpy()


def _build_torch_loop(
    optimizer: type, epochs: int = EPOCH_COUNT, batch: int | None = BATCH_SIZE
) -> Implementation:
    def call(task: Task, tol: None) -> _Network:
        network = _Network(task, torch.float32)
        torch_optimizer = optimizer(network.layer.parameters(), lr=LEARNING_RATE)
        torch.manual_seed(0)
        for _ in range(epochs):
            for rows in torch.randperm(len(task.y)).split(batch) if batch else [slice(None)]:
                network.backward(rows)
                torch_optimizer.step()
        return network

    return wrap_fit(
        f"torch.optim.{optimizer.__name__}", call, _Network.get_coefficients, tolerance=None
    )


def _fit_focal_lbfgs(task: Task, tol: float) -> _Network:
    network = _Network(task, torch.float64)
    limits = {"max_iter": MAX_ITERATIONS, "tolerance_grad": tol, "tolerance_change": 1e-15}
    torch_optimizer = torch.optim.LBFGS(
        network.layer.parameters(), line_search_fn="strong_wolfe", **limits
    )
    torch_optimizer.step(lambda: network.backward(slice(None), FOCAL_GAMMA))
    return network


def _fit_linear_svc(task: Task, tol: float) -> LinearSVC:
    # It penalises the intercept, unless that has a column of large values.
    options = {
        "loss": "hinge",
        "intercept_scaling": 10,
        "max_iter": MAX_ITERATIONS,
        "random_state": 0,
    }
    return LinearSVC(C=task.C, tol=tol, **options).fit(task.X, task.y)


def _fit_sgd_classifier(task: Task, tol: None) -> SGDClassifier:
    steps = {
        "learning_rate": "constant",
        "eta0": LEARNING_RATE,
        "max_iter": EPOCH_COUNT,
        "tol": None,
    }
    model = SGDClassifier("log_loss", alpha=1 / (task.C * len(task.y)), random_state=0, **steps)
    return model.fit(task.X, task.y)


def _define_run(
    name: str, generate_inputs: Callable, usual_count: int, peer: Implementation, *arguments: str
) -> FeatureBenchmark:
    return FeatureBenchmark(
        name,
        "command, fit only",
        generate_inputs,
        usual_count,
        "× 40",
        _build_command(*arguments),
        peer,
    )


def _format_step_overrides(epochs: int = EPOCH_COUNT) -> tuple[str, ...]:
    return f"optimizer.lr={LEARNING_RATE}", f"trainer.epochs={epochs}", "optimizer.tol=0"


# A fixed rate needs columns of one scale.
_generate_unit_scale = partial(generate_numeric, scale_decades=0)
_MINI = "batch=mini", f"batch.size={BATCH_SIZE}", *_format_step_overrides()

ROWS = [
    _define_run("loss logistic", generate_numeric, 50_000, CHOLESKY, "loss=logistic"),
    _define_run(
        "loss hinge",
        with_fields(_generate_unit_scale, loss=compute_hinge_losses, C=0.01),
        10_000,
        wrap_fit("LinearSVC", _fit_linear_svc, tolerance=0.1),
        "loss=hinge",
    ),
    replace(
        _define_run(
            "loss hinge, sparse",
            with_fields(generate_clicks, loss=compute_hinge_losses, C=0.1),
            20_000,
            wrap_fit("LinearSVC", _fit_linear_svc, tolerance=0.1),
            "loss=hinge",
        ),
        shape="× 20,000",
    ),
    _define_run(
        "loss focal",
        with_fields(_generate_unit_scale, loss=compute_focal_losses),
        30_000,
        wrap_fit("torch.optim.LBFGS", _fit_focal_lbfgs, _Network.get_coefficients),
        "loss=focal",
    ),
    _define_run(
        "batch mini, to the optimum",
        _generate_unit_scale,
        15_000,
        adapt_library("saga"),
        "batch=mini",
    ),
    _define_run(
        "batch single, to the optimum",
        _generate_unit_scale,
        10_000,
        adapt_library("saga"),
        "batch=single",
    ),
    _define_run(
        "batch single, sgd, 3 epochs",
        _generate_unit_scale,
        50_000,
        wrap_fit("SGDClassifier", _fit_sgd_classifier, tolerance=None),
        "batch=single",
        *_format_step_overrides(),
    ),
    _define_run(
        "batch mini, sgd, 3 epochs",
        _generate_unit_scale,
        30_000,
        _build_torch_loop(torch.optim.SGD),
        *_MINI,
    ),
    _define_run(
        "batch mini, adam, 3 epochs",
        _generate_unit_scale,
        30_000,
        _build_torch_loop(torch.optim.Adam),
        "optimizer=adam",
        *_MINI,
    ),
    _define_run(
        "batch mini, RMSprop, 3 epochs",
        _generate_unit_scale,
        8000,
        _build_torch_loop(torch.optim.RMSprop),
        "optimizer._target_=torch.optim.RMSprop",
        *_MINI,
    ),
    _define_run(
        "batch full, sgd, 100 epochs",
        _generate_unit_scale,
        20_000,
        _build_torch_loop(torch.optim.SGD, 100, None),
        *_format_step_overrides(100),
    ),
]
