"""The rules by which one batch's gradient updates the parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from torchlogreg.errors import InputError
from torchlogreg.matrix.cpu.epoch import UpdateSettings
from torchlogreg.solvers.solver import Stateful

# Returns the loss and gradient of a batch at the current parameters.
BatchEvaluator = Callable[[], tuple[Any, Tensor]]


class UpdateRule(Stateful, ABC):
    """Updates the tensor given to `start` in place."""

    name: str

    @abstractmethod
    def start(self, theta: Tensor) -> None: ...

    @abstractmethod
    def take_step(self, evaluate: BatchEvaluator, lr: float) -> None: ...

    @abstractmethod
    def compute_default_lr(self, curvature: float) -> float:
        """Return the initial learning rate for batches whose curvature is at most `curvature`."""


class CompiledRule(UpdateRule):
    """A rule that the CPU's epoch kernel implements too.

    It does not use `torch.optim`, whose first use costs a second of imports.
    """

    kept = {"moments": "moments", "steps": "step_count"}

    def start(self, theta: Tensor) -> None:
        self.theta, self.moments, self.step_count = theta, theta.new_zeros(2, *theta.shape), 0

    @abstractmethod
    def get_kernel_settings(self, lr: float) -> UpdateSettings: ...

    @abstractmethod
    def apply_gradient(self, gradient: Tensor, lr: Tensor | float, step: Tensor | int) -> None:
        """Change only tensors, so that a CUDA graph can replay the call. `step` counts from 1."""

    def take_step(self, evaluate: BatchEvaluator, lr: float) -> None:
        self.step_count += 1
        self.apply_gradient(evaluate()[1], lr, self.step_count)


class SgdRule(CompiledRule):
    def __init__(self, momentum: float) -> None:
        self.momentum = float(momentum)
        self.name = "gradient descent with momentum" if momentum else "gradient descent"

    def get_kernel_settings(self, lr: float) -> UpdateSettings:
        return UpdateSettings(lr, self.momentum)

    def apply_gradient(self, gradient: Tensor, lr: Tensor | float, step: Tensor | int) -> None:
        velocity = self.moments[0].mul_(self.momentum).add_(gradient)
        self.theta.sub_(velocity * lr)

    def compute_default_lr(self, curvature: float) -> float:
        return (1 - self.momentum) ** 0.5 / curvature


class AdamRule(CompiledRule):
    name = "Adam"

    def __init__(self, betas: tuple[float, float], eps: float) -> None:
        self.betas, self.eps = (float(betas[0]), float(betas[1])), float(eps)

    def get_kernel_settings(self, lr: float) -> UpdateSettings:
        return UpdateSettings(lr, *self.betas, self.eps)

    def apply_gradient(self, gradient: Tensor, lr: Tensor | float, step: Tensor | int) -> None:
        beta1, beta2 = self.betas
        mean = self.moments[0].lerp_(gradient, 1 - beta1)
        mean_square = self.moments[1].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        denominator = (mean_square / (1 - beta2**step)).sqrt_().add_(self.eps)
        self.theta.addcdiv_(mean * lr, denominator.mul_(1 - beta1**step), value=-1)

    def compute_default_lr(self, curvature: float) -> float:
        return min(0.3, 0.2 / curvature**0.5)


class TorchRule(UpdateRule):
    """Adapts the `torch.optim` optimizer that `factory` returns."""

    def __init__(self, factory: Callable[[list[Tensor]], torch.optim.Optimizer]) -> None:
        self.factory = factory
        self.name = getattr(getattr(factory, "func", factory), "__name__", "torch.optim")

    def start(self, theta: Tensor) -> None:
        self.theta = theta
        try:
            self.optimizer = self.factory([theta])
        except (TypeError, ValueError) as error:
            raise InputError(f"The optimizer {self.name} cannot be built: {error}") from error
        # A default weight decay would shrink the intercept too, and change the objective.
        self.optimizer.param_groups[0]["weight_decay"] = 0.0
        self.takes_closure = bool(signature(self.optimizer.step).parameters)

    def take_step(self, evaluate: BatchEvaluator, lr: float) -> None:
        if not type(self.optimizer).__module__.startswith("torch.optim."):
            evaluate = self._precompute_gradient(evaluate)

        def closure() -> Any:
            with torch.no_grad():
                value, self.theta.grad = evaluate()
            return value

        self.optimizer.param_groups[0]["lr"] = lr
        try:
            if self.takes_closure:
                self.optimizer.step(closure)
            else:
                self.optimizer.step()
        except RuntimeError as error:
            raise InputError(f"The optimizer {self.name} cannot fit this model: {error}") from error

    def _precompute_gradient(self, evaluate: BatchEvaluator) -> BatchEvaluator:
        """Set `theta.grad` for an optimizer that reads it without calling the closure.

        Return a version of `evaluate` that reuses the result until `theta` changes.
        """
        start, (value, gradient) = self.theta.clone(), evaluate()
        self.theta.grad = gradient.clone()
        return lambda: (value, gradient.clone()) if self.theta.equal(start) else evaluate()

    def compute_default_lr(self, curvature: float) -> float:
        if isinstance(self.optimizer, torch.optim.SGD | torch.optim.ASGD):
            return SgdRule(self.optimizer.defaults.get("momentum", 0)).compute_default_lr(curvature)
        # The defaults of `torch.optim` suit deep networks, and are too small for a linear model.
        scale = 3 if isinstance(self.optimizer, torch.optim.Adagrad) else 0.1
        default_lr = self.optimizer.defaults.get("lr", 0.0)
        return max(default_lr, min(3 * scale, 2 * scale / curvature**0.5))

    def state_dict(self) -> dict[str, Any]:
        return dict(self.optimizer.state[self.theta])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The optimizer's own `load_state_dict` would change the precision of some entries.
        state, group = dict(state), self.optimizer.param_groups[0]
        # torch stores `step` on the CPU, except in these three cases.
        is_asgd = isinstance(self.optimizer, torch.optim.ASGD)
        is_step_on_device = is_asgd or group.get("capturable") or group.get("fused")
        if isinstance(state.get("step"), Tensor) and not is_step_on_device:
            state["step"] = state["step"].cpu()
        self.optimizer.state[self.theta].update(state)
