"""Trains a loss's own parameters, by block coordinate descent with the coefficients."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from torchlogreg.matrix.standardized import Block
from torchlogreg.model.objective import Objective
from torchlogreg.solvers.first_order.gradient_descent import GradientSolver
from torchlogreg.solvers.solver import Solver

# The limit on the iterations for each block in one step.
_MAX_BLOCK_ITERATIONS = 20
_RELATIVE_ROUNDING_ERROR = 1e-13


class LossParameterSolver(Solver):
    """Each step updates `theta`, then minimizes over the parameters of `objective.loss` in place.

    A gradient method runs one epoch and keeps its state. Any other solver is built again in each
    step, since its state describes the previous loss.
    """

    kept = {"previous_decrease": "previous_decrease"}

    def __init__(self, objective: Objective, build: Callable[[], Solver], tol: float) -> None:
        self.objective, self.build, self.tol = objective, build, tol
        self.parameters = objective.loss.get_trainable_parameters()
        solver = build()
        self.gradient_solver = solver if isinstance(solver, GradientSolver) else None
        method = self.gradient_solver.name if self.gradient_solver else "an exact solver"
        self.name = f"{method}, alternating with L-BFGS on the loss's parameters"

    def start(self, theta: Tensor) -> None:
        self.point, self.previous_decrease = self.objective(theta), math.inf
        if self.gradient_solver:
            self.gradient_solver.start(theta)

    def step(self) -> None:
        previous_value, solver = self.point.value, self.gradient_solver or self.build()
        if self.gradient_solver:
            self.gradient_solver.point, self.gradient_solver.minimum = self.point, None
            solver.converged = False
            solver.step()
        else:
            solver.solve_from(self.point.theta, _MAX_BLOCK_ITERATIONS)
        if math.isfinite(solver.point.value):
            self._minimize_parameters(solver.point.theta)
        self.point = self.objective(solver.point.theta)
        # Convergence is linear, so the remaining decreases sum as a geometric series.
        decrease = abs(previous_value - self.point.value)
        rate = decrease / self.previous_decrease if self.previous_decrease else 1.0
        relative_limit = max(self.tol * (1 - rate), min(self.tol, _RELATIVE_ROUNDING_ERROR))
        self.converged = solver.converged and decrease <= relative_limit * abs(self.point.value)
        self.previous_decrease = decrease

    def _minimize_parameters(self, theta: Tensor) -> None:
        objective, rows = self.objective, self.objective.rows
        parameters = list(self.parameters.values())

        def sum_block(block: Block) -> tuple[float, Tensor]:
            logits = objective.compute_logits(block, theta).double()
            with torch.enable_grad():
                losses = objective.loss.compute_row_losses(logits, objective.encode_target(block))
                total = block.apply_weights(losses[:, None]).sum()
                if not total.requires_grad:  # The loss uses none of its parameters.
                    return float(total), theta.new_zeros(sum(p.numel() for p in parameters))
                gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
            return total.item(), parameters_to_vector(gradients).to(theta.device)

        def evaluate() -> float:
            with torch.no_grad():
                total, gradient = rows.sum(sum_block, objective.block_size)
            gradients = (gradient / rows.total_weight).split([p.numel() for p in parameters])
            for parameter, values in zip(parameters, gradients, strict=True):
                parameter.grad = values.view(parameter.shape).to(parameter)
            return float(total) / rows.total_weight

        optimizer: Any = torch.optim.LBFGS(
            parameters,
            max_iter=_MAX_BLOCK_ITERATIONS,
            tolerance_change=_RELATIVE_ROUNDING_ERROR,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(evaluate)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "loss_parameters": {name: value.detach() for name, value in self.parameters.items()},
            "gradient_solver": self.gradient_solver and self.gradient_solver.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "loss_parameters" not in state:  # Earlier versions did not train them.
            state = {"theta": state["theta"], "gradient_solver": state}
        for name, value in state.get("loss_parameters", {}).items():
            self.parameters[name].detach().copy_(value)
        super().load_state_dict(state)
        if self.gradient_solver:
            self.gradient_solver.load_state_dict(state["gradient_solver"])
