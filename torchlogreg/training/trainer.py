"""The loop that runs every solver. It owns the step limit, status, history and checkpoints."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.standardized import Block
from torchlogreg.runtime import signals
from torchlogreg.runtime.distributed import get_process_group
from torchlogreg.solvers.solver import Solver, Stateful
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fingerprint import RunFingerprint
from torchlogreg.training.problem import Problem
from torchlogreg.training.weights import Weighting

# Called after each step with its history record and the step limit.
Callback = Callable[[dict[str, Any], int], None]

# A fit has diverged when its objective exceeds this multiple of the initial value.
_DIVERGENCE_FACTOR = 100


class EarlyStopping(Stateful):
    """Tracks the lowest loss on the validation rows `data`, and the parameters that gave it."""

    kept = {"best_loss": "best_loss", "best": "best_theta", "waited": "steps_since_best"}

    def __init__(self, problem: Problem, data: Dataset, config: FitConfig) -> None:
        self.problem, self.data, self.patience = problem, data, config.patience
        self.weighting = Weighting.from_dataset(data, config.class_weight)
        self.best_loss, self.steps_since_best = math.inf, 0
        self.best_theta: Tensor | None = None

    def record_loss(self, theta: Tensor) -> float:
        """Return the mean validation loss at `theta`, and update the best one."""
        objective, coefficients = self.problem.objective, self.problem.to_raw_units(theta)

        def sum_losses(rows: ArrayDataset) -> tuple[float]:
            logits = objective.family.compute_logits(rows.inputs, *coefficients)
            if rows.offset is not None:
                logits += rows.offset[:, None]
            target = torch.tensor(rows.target, dtype=torch.float64).view(len(rows), -1)
            target = objective.encode_target(Block(objective.rows.matrix, target))
            values, _ = objective.loss.compute_value_and_gradient(torch.from_numpy(logits), target)
            losses, weight = values.numpy(), self.weighting.compute_row_weights(rows)
            return (float(losses.sum() if weight is None else losses @ weight),)

        loss = self.data.partitions.sum(sum_losses)[0] / self.weighting.total_weight
        self.steps_since_best += 1
        if loss < self.best_loss:
            self.best_loss, self.best_theta, self.steps_since_best = loss, theta, 0
        return loss

    @property
    def should_stop(self) -> bool:
        return self.patience is not None and self.steps_since_best >= self.patience


class Trainer:
    def __init__(
        self,
        solver: Solver,
        max_steps: int,
        callbacks: Sequence[Callback] = (),
        early_stopping: EarlyStopping | None = None,
    ) -> None:
        self.solver, self.max_steps, self.callbacks = solver, max_steps, callbacks
        self.early_stopping = early_stopping
        self.history: list[dict[str, Any]] = []
        self.status: str | None = None
        # Receives the parameters at the start and after each step. True stops the fit.
        self.monitor: Callable[[Tensor], bool] | None = None

    def train(self, theta: Tensor) -> str:
        """Train from `theta`, and return the status."""
        self._start_solver(theta)
        while self._is_running:
            self._take_step()
        return self.status or "max_iterations"

    def train_with_checkpoints(
        self, theta: Tensor, checkpoints: Checkpoints, fingerprint: RunFingerprint
    ) -> str:
        """Train from the latest checkpoint, or else `theta`. A signal waits for the step to end."""
        if state := checkpoints.load_latest(fingerprint, theta.device):
            self._load_state_dict(state)
        else:
            self._start_solver(theta)
        with signals.defer_interrupts() as handler:
            signal_number, save_time = 0, time.monotonic()
            while self._is_running and not signal_number:
                self._take_step()
                is_due = checkpoints.is_due(len(self.history), time.monotonic() - save_time)
                signal_number, is_due = _all_reduce_flags(handler.signal_number, is_due)
                if is_due and self._is_running and not signal_number:
                    checkpoints.save(len(self.history), self._state_dict(), fingerprint)
                    save_time = time.monotonic()
            if self.status != "diverged":
                checkpoints.save(len(self.history), self._state_dict(), fingerprint)
            if signal_number:
                raise signals.Interrupted(signal_number)
        return self.status or "max_iterations"

    @property
    def _is_running(self) -> bool:
        return not self.status and len(self.history) < self.max_steps

    @property
    def _should_stop_early(self) -> bool:
        return self.early_stopping is not None and self.early_stopping.should_stop

    def _start_solver(self, theta: Tensor) -> None:
        self.solver.start(theta)
        self.initial_value = self.solver.point.value
        if self.monitor:
            self.monitor(self.solver.point.theta)

    def _take_step(self) -> None:
        self.solver.step()
        point, max_value = self.solver.point, _DIVERGENCE_FACTOR * abs(self.initial_value)
        record = {
            "epoch": len(self.history) + 1,
            "loss": point.loss,
            "objective": point.value,
            "accuracy": point.accuracy,
            "optimality": point.optimality,
        }
        if self.early_stopping:
            record["validation_loss"] = self.early_stopping.record_loss(point.theta)
        self._append_record(record)
        is_stopped = self.monitor and self.monitor(point.theta)
        if not math.isfinite(point.value) or point.value > max_value > 0:
            self.status = "diverged"
        elif self.solver.converged:
            self.status = "converged"
        elif is_stopped or self._should_stop_early:
            self.status = "early_stopped"
        elif self.solver.stalled:
            self.status = "max_iterations"

    def _append_record(self, record: dict[str, Any]) -> None:
        self.history.append(record)
        for callback in self.callbacks:
            callback(record, self.max_steps)

    def _state_dict(self) -> dict[str, Any]:
        return {
            "solver": self.solver.state_dict(),
            "validation": self.early_stopping and self.early_stopping.state_dict(),
            "history": self.history,
            "first_value": self.initial_value,
            "status": self.status,
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        if (step_count := len(state["history"])) > self.max_steps:
            raise InputError(
                f"trainer.epochs is the total, and this run has already done {step_count}. For "
                f"{self.max_steps} more, give trainer.epochs={step_count + self.max_steps}; to "
                "keep the original total, leave it out."
            )
        self.solver.load_state_dict(state["solver"])
        self.initial_value, self.status = state["first_value"], state["status"]
        if self.early_stopping and state["validation"]:
            self.early_stopping.load_state_dict(state["validation"])
        if self.status == "early_stopped" and not self._should_stop_early:
            self.status = None
        # A killed run's log may end before or after its checkpoint, so callbacks get every record.
        for record in state["history"]:
            self._append_record(record)


def _all_reduce_flags(signal_number: int, is_due: bool) -> tuple[int, bool]:
    """Return the signal that any rank has received, and whether any rank's checkpoint is due."""
    flags = signal_number == signal.SIGINT, signal_number == signal.SIGTERM, is_due
    sigint, sigterm, due_count = get_process_group().all_reduce(tuple(map(int, flags)))
    return signal.SIGINT if sigint else signal.SIGTERM if sigterm else 0, bool(due_count)
