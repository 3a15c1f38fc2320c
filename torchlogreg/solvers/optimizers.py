"""The optimizers that a user can choose. Each holds settings and builds a solver."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from torchlogreg.errors import InputError, Option
from torchlogreg.model.objective import Objective
from torchlogreg.solvers import choice
from torchlogreg.solvers.choice import SolverChoice
from torchlogreg.solvers.costs import MAX_HESSIAN_CELLS, ProblemProfile
from torchlogreg.solvers.exact.certified import CertifiedSolver
from torchlogreg.solvers.exact.compiled import MAX_STEPS, POLISHED_TOL
from torchlogreg.solvers.exact.compiled_path import PathSegment
from torchlogreg.solvers.exact.dual_ascent import DualAscentSolver
from torchlogreg.solvers.exact.wrappers import ConstantColumnFilter, ContinuationSolver
from torchlogreg.solvers.first_order.batching import Batching
from torchlogreg.solvers.first_order.gradient_descent import SCHEDULES, GradientSolver, SvrgSolver
from torchlogreg.solvers.first_order.proximal import ProximalGradientSolver
from torchlogreg.solvers.first_order.update_rules import AdamRule, SgdRule, TorchRule, UpdateRule
from torchlogreg.solvers.solver import Solver

__all__ = ["Adam", "Auto", "Batching", "Lbfgs", "Newton", "Optimizer", "Sgd", "TorchOptimizer"]

EXACT_TOL = 1e-7
# A positive `tol` up to this gap is near the rounding error of the objective, and needs polishing.
FINEST_TOL = 1e-14
MAX_EXACT_STEPS = 10_000
_FIRST_ORDER_TOL = 1e-6
# The gap to which a small path is polished. Its coefficients are then within about 1e-7.
_PATH_TOL = 1e-15


def _validate_setting(is_valid: bool, key: str, requirement: str, value: object) -> None:
    if not is_valid:
        raise InputError(f"{Option(f'optimizer.{key}')} must be {requirement}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """A fit has converged when the objective is within a fraction `tol` of its minimum."""

    # The name of a built-in optimizer in checkpoints.
    schema_name: ClassVar[str] = "custom"
    # Whether the rows are one batch of a stream, which may have a single class.
    is_incremental: ClassVar[bool] = False

    tol: float | None = None
    # The approximate length of a sequence of warm-started fits, such as a regularization path.
    # Above 1, there is no first fit on a sample, and polishing is rarer.
    fit_count: int = field(default=1, repr=False)

    def __post_init__(self) -> None:
        _validate_setting(0 <= self._get_tol(0) < math.inf, "tol", "0 or more", self.tol)

    def _get_tol(self, default: float = _FIRST_ORDER_TOL) -> float:
        return default if self.tol is None else self.tol

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that a resumed run must keep, as JSON values by config key."""
        return {"tol": self.tol}

    def validate_batching(self, batching: Batching) -> None:  # noqa: B027  Most accept any.
        """Raise `InputError` if this optimizer does not support `batching`."""

    def is_exact(self, batching: Batching) -> bool:
        return False

    @property
    def standardizes_columns(self) -> bool:
        """Whether the solver works on standardized columns, whatever `features.scale` is."""
        return True

    def get_default_epochs(self, batching: Batching, row_count: int) -> int:
        if self.is_exact(batching):
            return MAX_EXACT_STEPS
        return 1000 if batching.size is None else int(np.clip(20_000_000 // row_count, 20, 1000))

    @abstractmethod
    def build(self, objective: Objective, batching: Batching, epochs: int, seed: int) -> Solver: ...

    def build_solver(
        self, objective: Objective, batching: Batching, epochs: int, seed: int
    ) -> Solver:
        """Return the result of `build`, extended to the loss's own parameters if it has any."""
        if not objective.loss.get_trainable_parameters():
            return self.build(objective, batching, epochs, seed)
        from torchlogreg.solvers.loss_parameters import LossParameterSolver

        build = partial(self.build, objective, batching, epochs, seed)
        return LossParameterSolver(objective, build, self._get_tol())

    def solve_path(
        self, objective: Objective, theta: Tensor, strengths: np.ndarray, max_steps: int
    ) -> Iterable[PathSegment]:
        """Return the optima at leading `strengths` times the penalty, if that beats single fits."""
        return ()


@dataclass(frozen=True, kw_only=True)
class _ExactOptimizer(Optimizer):
    def validate_batching(self, batching: Batching) -> None:
        if batching.size is not None:
            raise InputError(
                f"optimizer={type(self).__name__.lower()} needs all the rows for each step, so it "
                "cannot take batch=mini or batch=single. Use batch=full, or optimizer=auto."
            )

    def is_exact(self, batching: Batching) -> bool:
        return batching.size is None

    @abstractmethod
    def _build_smooth(self, builder: SolverChoice, objective: Objective, tol: float) -> Solver:
        """Return the solver for an `objective` whose loss is differentiable."""

    def build(self, objective: Objective, batching: Batching, epochs: int, seed: int) -> Solver:
        polish = not objective.loss.is_smooth or choice.should_polish(objective, self.fit_count)
        polish = polish or 0 < self._get_tol() <= FINEST_TOL
        builder = SolverChoice(seed, polish, self.fit_count > 1)
        if not objective.loss.is_smooth:
            build_stage = partial(self._build_smooth, builder)
            return ContinuationSolver(objective, self._get_tol(), build_stage)
        tol = self._get_tol(EXACT_TOL)
        solver = self._build_smooth(builder, objective, tol)
        has_outlier_statistics = objective.rows.matrix.standardization.bulk_statistics is not None
        if has_outlier_statistics and CertifiedSolver.supports_loss(objective.loss):
            return CertifiedSolver(solver, objective, tol)
        return solver


@dataclass(frozen=True, kw_only=True)
class Newton(_ExactOptimizer):
    schema_name = "newton"

    def _build_smooth(self, builder: SolverChoice, objective: Objective, tol: float) -> Solver:
        if (cell_count := ProblemProfile(objective).hessian_cell_count) > MAX_HESSIAN_CELLS:
            raise InputError(
                f"optimizer=newton would need a Hessian of {cell_count:,} cells; the limit is "
                f"{MAX_HESSIAN_CELLS:,}. Use optimizer=auto."
            )
        return builder.build_compiled(objective, tol, builder.build_newton)


@dataclass(frozen=True, kw_only=True)
class Lbfgs(_ExactOptimizer):
    schema_name = "lbfgs"

    def _build_smooth(self, builder: SolverChoice, objective: Objective, tol: float) -> Solver:
        return builder.build_lbfgs(objective, tol)


@dataclass(frozen=True, kw_only=True)
class Auto(_ExactOptimizer):
    """An exact solver for full batches, and a tuned first-order one for mini-batches."""

    schema_name = "auto"

    def validate_batching(self, batching: Batching) -> None:
        pass

    def _build_smooth(self, builder: SolverChoice, objective: Objective, tol: float) -> Solver:
        return builder.build_auto(objective, tol)

    def solve_path(
        self, objective: Objective, theta: Tensor, strengths: np.ndarray, max_steps: int
    ) -> Iterable[PathSegment]:
        tol = self._get_tol(EXACT_TOL)
        if (solve := choice.choose_path_solver(objective, tol)) is None or not strengths.all():
            return ()
        tol = min(tol, _PATH_TOL) if choice.should_polish(objective, self.fit_count) else tol
        tol, max_steps = max(tol, POLISHED_TOL), min(max_steps, MAX_STEPS)
        return solve(objective, theta.numpy(), strengths, tol, max_steps)

    def build(self, objective: Objective, batching: Batching, epochs: int, seed: int) -> Solver:
        if not self.is_exact(batching):
            # Variance reduction needs a continuous gradient.
            solver_class = SvrgSolver if objective.loss.is_smooth else GradientSolver
            return Sgd(tol=self.tol).build(objective, batching, epochs, seed, solver_class)
        if choice.should_drop_constant_columns(objective):
            build_inner = partial(self.build, batching=batching, epochs=epochs, seed=seed)
            return ConstantColumnFilter(objective, build_inner)
        if choice.should_solve_dual(objective):
            return DualAscentSolver(objective, self._get_tol(), np.random.default_rng(seed))
        return super().build(objective, batching, epochs, seed)


@dataclass(frozen=True, kw_only=True)
class Proximal(Optimizer):
    """Replaces the L2 penalty by `penalty(weight)`, at the same strength.

    A non-smooth `penalty` also has `prox(weight, step)`. Autograd differentiates any other.
    """

    schema_name = "proximal"

    penalty: nn.Module

    def validate_batching(self, batching: Batching) -> None:
        if batching.size is not None:
            raise InputError(
                "regularization._target_ needs all the rows for each step. Use batch=full."
            )

    def is_exact(self, batching: Batching) -> bool:
        return True

    @property
    def standardizes_columns(self) -> bool:
        return False

    def build(self, objective: Objective, batching: Batching, epochs: int, seed: int) -> Solver:
        if not (strength := float(objective.penalty.l2.max())):
            return Auto(tol=self.tol).build(objective, batching, epochs, seed)
        mean_loss = replace(objective, penalty=objective.penalty.scale_by(0)).to_float64()
        penalty = self.penalty.to(objective.penalty.l2.device)
        return ProximalGradientSolver(mean_loss, penalty, strength, self._get_tol())


@dataclass(frozen=True, kw_only=True)
class _GradientOptimizer(Optimizer):
    """By default a given `lr` is constant. Without `lr`, the rate is estimated and decays."""

    lr: float | None = None
    # A key of `SCHEDULES`, or a function from a torch optimizer to its scheduler.
    schedule: str | Callable[[torch.optim.Optimizer], Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_setting(self.lr is None or 0 < self.lr < math.inf, "lr", "above 0", self.lr)
        is_known = callable(self.schedule) or self.schedule in (None, *SCHEDULES)
        requirement = f"one of {', '.join(SCHEDULES)}, or a scheduler class with its arguments"
        _validate_setting(is_known, "schedule", requirement, self.schedule)

    def get_settings(self) -> dict[str, Any]:
        schedule = "custom" if callable(self.schedule) else self.schedule
        return super().get_settings() | {"lr": self.lr, "schedule": schedule}

    @property
    def standardizes_columns(self) -> bool:
        return self.lr is None

    @abstractmethod
    def _build_rule(self) -> UpdateRule: ...

    @abstractmethod
    def build_torch_rule(self) -> TorchRule:
        """Return the rule as a `torch.optim` optimizer, which a scheduler needs."""

    def build(
        self,
        objective: Objective,
        batching: Batching,
        epochs: int,
        seed: int,
        solver_class: type[GradientSolver] = GradientSolver,
    ) -> Solver:
        def compute_minimum(theta: Tensor) -> float:
            solver = Auto().build(objective, Batching(), MAX_EXACT_STEPS, seed)
            value = solver.solve_from(theta, 500).value
            return value if solver.converged else -math.inf

        rule, lr, tol = self._build_rule(), self.lr and float(self.lr), self._get_tol()
        if callable(factory := self.schedule):
            from torchlogreg.solvers.first_order.scheduling import ScheduledSolver

            settings = batching, lr, None, seed, tol, compute_minimum
            return ScheduledSolver(factory, objective, self.build_torch_rule(), *settings)
        # Full-batch gradient descent on a smooth loss converges at a constant learning rate.
        is_sgd = isinstance(rule, SgdRule)
        is_noiseless = is_sgd and batching.size is None and objective.loss.is_smooth
        name = factory or ("constant" if lr or is_noiseless else "cosine")
        schedule = partial(SCHEDULES[name], epochs)
        return solver_class(objective, rule, batching, lr, schedule, seed, tol, compute_minimum)


@dataclass(frozen=True, kw_only=True)
class Sgd(_GradientOptimizer):
    schema_name = "sgd"

    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = 0 <= self.momentum < 1
        _validate_setting(is_valid, "momentum", "at least 0 and below 1", self.momentum)

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"momentum": self.momentum}

    def _build_rule(self) -> UpdateRule:
        return SgdRule(self.momentum)

    def build_torch_rule(self) -> TorchRule:
        return TorchRule(partial(torch.optim.SGD, momentum=self.momentum))


@dataclass(frozen=True, kw_only=True)
class Adam(_GradientOptimizer):
    schema_name = "adam"

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        is_valid = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        _validate_setting(is_valid, "betas", "two numbers, at least 0 and below 1", self.betas)
        _validate_setting(self.eps > 0, "eps", "above 0", self.eps)

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"betas": self.betas, "eps": self.eps}

    def _build_rule(self) -> UpdateRule:
        return AdamRule(self.betas, self.eps)

    def build_torch_rule(self) -> TorchRule:
        return TorchRule(partial(torch.optim.Adam, betas=self.betas, eps=self.eps))


@dataclass(frozen=True)
class TorchOptimizer(_GradientOptimizer):
    """`factory(parameters)` returns any `torch.optim` optimizer."""

    schema_name = "torch"

    factory: Callable[[list[Tensor]], torch.optim.Optimizer]

    def __post_init__(self) -> None:
        super().__post_init__()
        if getattr(self.factory, "keywords", {}).get("weight_decay"):
            raise InputError(
                "optimizer.weight_decay would penalise the intercept too. "
                "Use regularization=l2 regularization.strength=... instead."
            )

    def get_settings(self) -> dict[str, Any]:
        keywords = getattr(self.factory, "keywords", {})
        numbers = {key: value for key, value in keywords.items() if isinstance(value, int | float)}
        return numbers | super().get_settings() | {"class": self._build_rule().name}

    def _build_rule(self) -> UpdateRule:
        return self.build_torch_rule()

    def build_torch_rule(self) -> TorchRule:
        return TorchRule(self.factory)
