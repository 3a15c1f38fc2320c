"""Gradient methods whose learning rate follows a `torch.optim.lr_scheduler`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torchlogreg.errors import InputError
from torchlogreg.solvers.first_order.gradient_descent import GradientSolver
from torchlogreg.solvers.first_order.update_rules import TorchRule

type SchedulerFactory = Callable[[torch.optim.Optimizer], Any]


def build_scheduler(factory: SchedulerFactory, optimizer: torch.optim.Optimizer) -> Any:
    try:
        scheduler = factory(optimizer)
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"The learning rate scheduler cannot be built: {error}") from error
    if not hasattr(scheduler, "step"):
        raise InputError(f"The scheduler's factory returned a {type(scheduler).__name__}.")
    return scheduler


class ScheduledSolver(GradientSolver):
    """Steps the scheduler between epochs. `ReduceLROnPlateau` observes the training objective.

    A scheduler's state may hold functions, which a checkpoint cannot. Resuming replays its steps.
    """

    kept = {"epoch_objectives": "epoch_objectives"}
    rule: TorchRule

    def __init__(self, factory: SchedulerFactory, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.factory = factory

    def start(self, theta: Tensor) -> None:
        super().start(theta)
        self.rule.optimizer.param_groups[0]["lr"] = self.lr
        self.scheduler = build_scheduler(self.factory, self.rule.optimizer)
        self.epoch_objectives: list[float] = []
        self._scheduler_step_count = 0

    def step(self) -> None:
        for value in self.epoch_objectives[self._scheduler_step_count :]:
            self._step_scheduler(value)
        previous_value = self.point.value
        self._run_epoch(float(self.rule.optimizer.param_groups[0]["lr"]))
        self.epoch_objectives.append(self.point.value)
        self._check_convergence(previous_value)

    def _step_scheduler(self, value: float) -> None:
        self._scheduler_step_count += 1
        try:
            with warnings.catch_warnings():
                # A replay steps the scheduler before the optimizer.
                warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
                self.scheduler.step(*[value] * isinstance(self.scheduler, ReduceLROnPlateau))
        except ValueError as error:
            raise InputError(
                f"{type(self.scheduler).__name__}, which is stepped once per epoch, failed after "
                f"epoch {self._scheduler_step_count}: {error}"
            ) from error
