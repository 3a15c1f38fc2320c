"""One complete fit: build the problem, run the trainer, and return the model in raw units."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchlogreg.matrix.dataset import Dataset
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.heads import Head
from torchlogreg.runtime.compilation import get_time_without_compilation
from torchlogreg.runtime.threads import reserve_kernel_threads
from torchlogreg.solvers.first_order.gradient_descent import GradientSolver
from torchlogreg.training.advice import build_advice
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fingerprint import RunFingerprint
from torchlogreg.training.problem import build_problem
from torchlogreg.training.trainer import Callback, EarlyStopping, Trainer

log = logging.getLogger(__name__)

# Receives the weight and bias in raw units, at the start and after each step. True stops the fit.
Monitor = Callable[[np.ndarray, np.ndarray], bool]


@dataclass(frozen=True)
class FitResult:
    """The fitted `head`, with the solver's status and history."""

    # On the CPU, in float64, for raw columns.
    head: Head
    status: str
    iterations: int
    objective: float
    # The largest entry of the minimum-norm subgradient, in the solver's units.
    optimality: float
    strength: float
    seconds: float
    solver: str
    # The settings to change, if the fit did not converge.
    advice: str | None
    history: list[dict[str, Any]]
    # The number of passes over the data. A sample or a subset of columns counts as a fraction.
    passes: float = 0.0
    column_means: np.ndarray = field(default_factory=lambda: np.empty(0))
    # Added to the intercepts, this undoes the shift of the probabilities by class weights.
    intercept_correction: np.ndarray | None = None
    # The unit of `iterations`: "epoch" for a gradient method.
    unit: str = "iteration"
    # The trained values of the loss's own parameters, by name.
    loss_parameters: dict[str, np.ndarray] = field(default_factory=dict)


def fit(
    config: FitConfig,
    train: Dataset,
    scaling: Scaling | None = None,
    validation: Dataset | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoints: Checkpoints | None = None,
    reference_class: int | None = None,
    start: Head | None = None,
    monitor: Monitor | None = None,
) -> FitResult:
    """Fit `train`. `scaling` gives the units of the penalty, and `start` the initial weights."""
    start_time = get_time_without_compilation()
    optimizer, batching = config.optimizer, config.batching
    with torch.no_grad(), reserve_kernel_threads():
        problem = build_problem(config, train, scaling)
        objective, head = problem.objective, problem.head
        if (max_steps := config.epochs) is None:
            max_steps = optimizer.get_default_epochs(batching, len(objective.rows))
        solver = optimizer.build_solver(objective, batching, max_steps, config.seed)
        early_stopping = EarlyStopping(problem, validation, config) if validation else None
        trainer = Trainer(solver, max_steps, callbacks, early_stopping)
        if monitor:
            trainer.monitor = lambda theta: monitor(*problem.to_raw_units(theta))
        if start is not None:
            theta = problem.theta_from_head(start)
        elif optimizer.is_exact(batching) and max_steps:
            theta = problem.compute_null_theta()
        else:
            theta = objective.penalty.clamp_to_bounds(objective.create_zero_theta())
        if checkpoints:
            fingerprint = RunFingerprint(config, train, scaling, validation)
            status = trainer.train_with_checkpoints(theta, checkpoints, fingerprint)
        else:
            status = trainer.train(theta)
        log.info("Solver: %s, on %s", solver.name, objective.rows.matrix.device)
        point = solver.point if max_steps else objective(theta)
        if status == "early_stopped" and early_stopping and early_stopping.best_theta is not None:
            point = objective(early_stopping.best_theta)
        weight, bias = problem.to_raw_units(point.theta)
        if head.family.is_shift_invariant and problem.strength == 0 and reference_class is not None:
            weight, bias = weight - weight[reference_class], bias - bias[reference_class]
        head.weight.copy_(torch.from_numpy(weight))
        head.bias.copy_(torch.from_numpy(bias))
        passes = 1 + objective.work_counter.cell_count / objective.cells_per_pass
        advice = build_advice(config, trainer, status, objective)
    return FitResult(
        head,
        status,
        iterations=len(trainer.history),
        objective=point.value,
        optimality=point.optimality,
        strength=problem.strength,
        seconds=get_time_without_compilation() - start_time,
        solver=solver.name,
        advice=advice,
        history=trainer.history,
        passes=passes,
        column_means=problem.column_means,
        intercept_correction=problem.weighting.compute_bias_correction(head, reference_class),
        unit="epoch"
        if isinstance(getattr(solver, "gradient_solver", solver), GradientSolver)
        else "iteration",
        loss_parameters={
            name: value.numpy(force=True)
            for name, value in objective.loss.get_trainable_parameters().items()
        },
    )
