"""Messages that name the settings to change when a fit has not converged."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from torchlogreg.errors import Option
from torchlogreg.model.objective import Objective
from torchlogreg.solvers.exact.certified import has_extreme_outliers
from torchlogreg.solvers.first_order.gradient_descent import GradientSolver
from torchlogreg.training.config import FitConfig
from torchlogreg.training.trainer import Trainer

_LR, _AUTO = Option("optimizer.lr"), Option("optimizer=auto")
_EXACT, _COSINE = Option("optimizer=auto batch=full"), Option("optimizer.schedule=cosine")
# Mini-batches at a suitable learning rate raise the objective by less than this fraction.
_MAX_RELATIVE_INCREASE = 0.02


def build_advice(
    config: FitConfig, trainer: Trainer, status: str, objective: Objective
) -> str | None:
    """Return the advice for `status`, if there is any. Every rank must call this."""
    if status == "converged":
        return None
    lr = getattr(config.optimizer, "lr", None)
    if lr and (advice := _build_lr_advice(config, trainer, status, objective, lr)):
        return advice
    is_exact = config.optimizer.is_exact(config.batching)
    if status == "diverged":
        advice = "The loss is not finite. Check the loss function."
        return advice if is_exact else f"Use {_AUTO}, which needs no learning rate."
    if status != "max_iterations" or config.optimizer.tol == 0:
        return None
    if objective.has_outliers or has_extreme_outliers(objective):
        return (
            "A few cells lie extremely far from the rest of their column, as a code such as "
            "99999999 for a missing value would. Leave them empty, "
            + ("or cap them." if is_exact else f"or use {_EXACT} for the exact fit.")
        )
    if trainer.solver.stalled:
        tol = Option("optimizer.tol")
        return f"No step lowers the objective further. Raise {tol}, or add a penalty."
    if is_exact:
        return f"Raise {Option('trainer.epochs')}, or strengthen the penalty."
    if trainer.solver.point.value > trainer.initial_value:
        remedy = f"Use {_AUTO}, which needs no learning rate."
        return f"The objective ended above where it began. {remedy}"
    return f"Raise {Option('trainer.epochs')}, or use {_EXACT} for the exact fit."


def _build_lr_advice(
    config: FitConfig, trainer: Trainer, status: str, objective: Objective, lr: float
) -> str | None:
    """Return advice on the user's `lr`, from the history and the solver's default rate."""

    @cache
    def estimate_lr() -> float:
        optimizer = replace(config.optimizer, lr=None)  # type: ignore[call-arg]
        solver = optimizer.build(objective, config.batching, 1, config.seed)
        solver.start(objective.create_zero_theta())
        return solver.lr if isinstance(solver, GradientSolver) else lr

    def suggest_lower_lr() -> str:
        # The estimate is for the built-in losses. A user's loss may have more curvature.
        lower = estimate_lr() if estimate_lr() < lr / 2 else lr / 10
        alternative = f"or use {_AUTO}, which needs no learning rate."
        return f"Lower {_LR} (try {_round_down(lower):g}), {alternative}"

    if status == "diverged":
        return suggest_lower_lr()
    history, has_tol = trainer.history, config.optimizer.tol != 0
    values = np.array([trainer.initial_value, *(record["objective"] for record in history)])
    if values[-1] > values[0] and lr > estimate_lr() / 10:
        return f"The objective ended above where it began. {suggest_lower_lr()}"
    second_half = values[(len(values) - 1) // 2 :]
    changes = np.diff(second_half) / max(np.abs(second_half).min(), 1e-3 * abs(values[0]), 1e-300)
    if changes.max() > _MAX_RELATIVE_INCREASE and lr > 2 * estimate_lr():
        return f"The objective oscillates. {suggest_lower_lr()}"
    if status != "max_iterations":
        return None
    is_constant = getattr(config.optimizer, "schedule", None) in (None, "constant")
    is_noisy = is_constant and len(values) > 10 and (changes > 0).mean() > 1 / 3
    # With `tol=0`, a fit need not reach the optimum, only halve its gradient.
    is_slow = not is_noisy if has_tol else history[-1]["optimality"] > history[0]["optimality"] / 2
    if is_slow and lr < estimate_lr() / 10:
        return f"The steps are too small. Raise {_LR} (try {_round_down(estimate_lr()):g})."
    if has_tol and is_noisy:
        alternative = f"or use {_EXACT} for the exact fit."
        return f"A constant rate cannot converge. Add {_COSINE}, {alternative}"
    return None


def _round_down(value: float) -> float:
    """Round `value` down to one significant digit."""
    power = 10.0 ** math.floor(math.log10(value) + 1e-9)
    return math.floor(value / power + 1e-6) * power
