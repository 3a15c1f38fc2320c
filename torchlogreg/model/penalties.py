"""The user's regularization settings, and the per-column penalty that solvers apply."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from torchlogreg.errors import InputError


@dataclass(frozen=True)
class Regularization:
    """`strength` overrides `C` if it is given. `C=inf` and `strength=0` mean no penalty."""

    C: float = 1.0
    strength: float | None = None
    l1_ratio: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.C, Real) and self.C > 0):
            raise InputError(
                f"C must be a number above 0, not {self.C!r}. A smaller C is a stronger penalty."
            )
        strength = 0 if self.strength is None else self.strength
        if not (isinstance(strength, Real) and 0 <= strength < math.inf):
            raise InputError(f"strength must be a finite number, 0 or more, not {strength!r}.")
        if not (isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1):
            raise InputError(f"l1_ratio must be from 0 (L2) to 1 (L1), not {self.l1_ratio!r}.")

    def compute_strength(self, total_weight: float) -> float:
        return 1 / (self.C * total_weight) if self.strength is None else self.strength

    @property
    def is_zero(self) -> bool:
        return self.compute_strength(1.0) == 0


@dataclass(frozen=True)
class Penalty:
    """An elastic net with strengths `l1` and `l2` per column, which are 0 for the intercept.

    The L2 term is smooth, so it is part of the `gradient` that these methods take. `bounds` holds
    the lower and the upper bound of each parameter.
    """

    l1: Tensor
    l2: Tensor
    bounds: Tensor | None = None

    @cached_property
    def has_l1(self) -> bool:
        return _has_nonzero(self.l1)

    @property
    def is_smooth(self) -> bool:
        return not self.has_l1 and self.bounds is None

    @cached_property
    def is_zero(self) -> bool:
        return not (self.has_l1 or _has_nonzero(self.l2))

    @cached_property
    def free_mask(self) -> Tensor:
        """Whether each column has neither a penalty nor a bound."""
        free = (self.l1 == 0) & (self.l2 == 0)
        return free if self.bounds is None else free & self.bounds.isinf().flatten(0, 1).all(0)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.l1, self.l2) if self.bounds is None else (self.l1, self.l2, self.bounds)

    def with_tensors(self, *tensors: Tensor) -> "Penalty":
        """Rebuild this penalty from `tensors`, which equal `self.tensors`, without a host read."""
        copy = Penalty(*tensors)
        vars(copy)["has_l1"] = self.has_l1
        return copy

    def scale_by(self, factor: float) -> "Penalty":
        return Penalty(self.l1 * factor, self.l2 * factor, self.bounds)

    def select_columns(self, columns: Tensor) -> "Penalty":
        bounds = None if self.bounds is None else self.bounds[:, :, columns]
        return Penalty(self.l1[columns], self.l2[columns], bounds)

    def take(self, indexes: Tensor) -> "Penalty":
        """Return the penalty for the parameter vector `theta.take(indexes)`."""
        columns = indexes % len(self.l1)
        bounds = None if self.bounds is None else self.bounds.flatten(1)[:, indexes]
        return Penalty(self.l1.take(columns), self.l2.take(columns), bounds)

    @cached_property
    def host_copy(self) -> "Penalty":
        bounds = None if self.bounds is None else self.bounds.cpu()
        return Penalty(self.l1.cpu(), self.l2.cpu(), bounds)

    def get_bounds_array(self) -> np.ndarray:
        """Return a single output's bounds for the CPU kernels, with infinities for no bound."""
        if self.bounds is None:
            return np.repeat([[-np.inf], [np.inf]], len(self.l1), 1)
        return self.bounds.reshape(2, -1).contiguous().numpy()

    def compute_l1_term(self, theta: Tensor) -> float:
        return float(self.compute_l1_on_device(theta))

    def compute_l1_on_device(self, theta: Tensor) -> Tensor | float:
        """Return the L1 term without synchronizing the device."""
        return (theta.abs() @ self.l1).sum() if self.has_l1 else 0.0

    def compute_l2_term(self, theta: Tensor) -> float:
        return float((theta.square() @ self.l2).sum()) / 2

    def clamp_to_bounds(self, theta: Tensor) -> Tensor:
        return theta if self.bounds is None else theta.clamp(*self.bounds)

    def prox(self, theta: Tensor, step: Tensor | float) -> Tensor:
        """Soft-threshold `theta` and clamp it to the bounds, which gives exact zeros."""
        return self.clamp_to_bounds(theta - theta.clamp(-step * self.l1, step * self.l1))

    def is_at_bound(self, theta: Tensor) -> Tensor:
        if self.bounds is None:
            return torch.zeros_like(theta, dtype=torch.bool)
        return (theta <= self.bounds[0]) | (theta >= self.bounds[1])

    def project_gradient(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return `gradient` with zeros where a bound blocks the descent direction."""
        if self.bounds is None:
            return gradient
        return gradient.masked_fill(
            torch.where(gradient > 0, theta <= self.bounds[0], theta >= self.bounds[1]), 0
        )

    def compute_subgradient(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return the minimum-norm subgradient, which is zero only at the optimum."""
        if self.has_l1:
            at_zero = gradient - gradient.clamp(-self.l1, self.l1)
            gradient = torch.where(theta == 0, at_zero, gradient.addcmul(theta.sign(), self.l1))
        return self.project_gradient(theta, gradient)

    def compute_orthant(self, theta: Tensor, subgradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the L1 term's gradient, and the bounds within which it is constant.

        A zero weight gets the orthant of its descent direction, `-subgradient`.
        """
        gradient = torch.where(theta == 0, -subgradient, theta).sign_().mul_(self.l1)
        is_unpenalized, zero = self.l1 == 0, torch.zeros_like(theta)
        low = zero.masked_fill((gradient < 0) | is_unpenalized, -math.inf)
        high = zero.masked_fill_((gradient > 0) | is_unpenalized, math.inf)
        return gradient, self.clamp_to_bounds(low), self.clamp_to_bounds(high)


def _has_nonzero(values: Tensor) -> bool:
    """On the CPU, NumPy takes a fraction of the time of a torch call."""
    return bool(np.count_nonzero(values.numpy()) if values.is_cpu else values.any())
