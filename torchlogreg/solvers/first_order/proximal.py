"""Accelerated proximal gradient descent (FISTA), for a user-defined convex penalty."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from torchlogreg.model.objective import Objective, Point
from torchlogreg.solvers.solver import Solver, compute_dot

_MIN_STEP_SIZE = 1e-30


class ProximalGradientSolver(Solver):
    """Minimizes `loss(theta) + strength * penalty(weight)`."""

    name = "accelerated proximal gradient descent"
    kept = {
        "point": "point",
        "extrapolated_theta": "extrapolated",
        "rate": "step_size",
        "steps_since_restart": "step_count",
    }

    def __init__(self, loss: Objective, penalty: nn.Module, strength: float, tol: float) -> None:
        self.loss, self.penalty, self.strength, self.tol = loss, penalty, strength, tol
        self.prox = getattr(penalty, "prox", None)

    def start(self, theta: Tensor) -> None:
        self.extrapolated, self.step_size, self.step_count = theta, 1.0, 0
        self.point = self._add_penalty(self._evaluate_smooth_part(theta))

    def step(self) -> None:
        start = self._evaluate_smooth_part(self.extrapolated)
        self.step_size *= 1.25
        while True:
            theta = start.theta - self.step_size * start.gradient
            if self.prox is not None:
                theta[:, :-1] = self.prox(theta[:, :-1], self.step_size * self.strength)
            end = self._evaluate_smooth_part(theta)
            step, change = end.theta - start.theta, end.gradient - start.gradient
            self.stalled = self.step_size < _MIN_STEP_SIZE
            # Gradients still resolve the curvature where values no longer would.
            curvature = compute_dot(step, change)
            if curvature * self.step_size <= compute_dot(step, step) or self.stalled:
                break
            self.step_size /= 2
        velocity = end.theta - self.point.theta
        # Restart the momentum when it opposes the proximal gradient step.
        self.step_count = 0 if compute_dot(step, velocity) < 0 else self.step_count + 1
        self.extrapolated = end.theta + velocity * (self.step_count / (self.step_count + 3))
        subgradient = change - step / self.step_size
        self.point = replace(self._add_penalty(end), gradient=subgradient)
        gap = math.sqrt(compute_dot(subgradient, subgradient) * (1 + compute_dot(theta, theta)))
        self.converged = gap <= self.tol * abs(self.point.value)

    def _evaluate_smooth_part(self, theta: Tensor) -> Point:
        """Return the loss at `theta`. Its gradient includes a penalty that has no `prox`."""
        point = self.loss(theta)
        if self.prox is None:
            weight = theta[:, :-1].detach().requires_grad_()
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(self.penalty(weight).sum(), weight)
            point.gradient[:, :-1] += self.strength * gradient
        return point

    def _add_penalty(self, point: Point) -> Point:
        penalty = float(self.penalty(point.theta[:, :-1]).sum())
        return replace(point, value=point.loss + self.strength * penalty)
