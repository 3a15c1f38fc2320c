"""Losses on logits. `forward` is sufficient; the built-in losses add closed-form derivatives.

Logits are rows × outputs. The family decides the target's encoding (`Family.has_index_target`):
class indexes as in torch's own losses, or a float 0/1 matrix in the shape of the logits.
"""

import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchlogreg.errors import InputError


def _has_class_indexes(target: Tensor) -> bool:
    return target.ndim == 1


def _to_signs(target: Tensor) -> Tensor:
    return 2 * target - 1


class Loss(nn.Module):
    """`forward(logits, target)` returns the loss of each row, or of each logit."""

    name = "custom"
    probabilistic = True
    takes_softmax = True
    # The name of the kernel that computes this loss, by `Family.link`.
    kernel_names: ClassVar[Mapping[str, str]] = {}

    def get_smoothed(self, width: float) -> "Loss":
        """Return a twice differentiable loss that exceeds this one by at most `width`."""
        return self

    @property
    def is_smooth(self) -> bool:
        return self.get_smoothed(1.0) is self

    @property
    def is_built_in(self) -> bool:
        """Whether the loss is known to work in float32 and never to synchronize a GPU."""
        return type(self) in (CrossEntropy, Logistic, Hinge, Focal)

    def get_trainable_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that require a gradient, by their names in the user's module."""
        if self.is_built_in:
            return {}
        module = self.module if isinstance(self, _WrappedLoss) else self
        return {name: value for name, value in module.named_parameters() if value.requires_grad}

    def compute_value_and_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and its derivative with respect to each logit."""
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            losses = self.compute_row_losses(logits, target)
            return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]

    def compute_curvature(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the second derivative by each logit, or 0 where the loss is not convex."""
        if _has_class_indexes(target):
            columns = [row[:, k] for k, row in enumerate(self.compute_hessian_rows(logits, target))]
            return torch.stack(columns, 1).clamp_min(0)
        return next(self._differentiate_twice(logits, target, [slice(None)])).clamp_min(0)

    def compute_hessian_rows(self, logits: Tensor, target: Tensor) -> Iterator[Tensor]:
        """Yield, for each softmax output, its mixed derivatives with every output."""
        return self._differentiate_twice(logits, target, list(range(logits.shape[1])))

    def _differentiate_twice(
        self, logits: Tensor, target: Tensor, outputs: list[int] | list[slice]
    ) -> Iterator[Tensor]:
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            total = self.compute_row_losses(logits, target).sum()
            gradient = torch.autograd.grad(total, logits, create_graph=True)[0]
            # The zero term keeps a piecewise linear loss connected to its logits.
            sums = [(gradient[:, k] + 0 * logits[:, k]).sum() for k in outputs]
        for partial_sum in sums:
            yield torch.autograd.grad(partial_sum, logits, retain_graph=True)[0].nan_to_num(0)

    def compute_row_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        if copies := self._copy_tensors_to(logits.device):
            losses = torch.func.functional_call(self, copies, (logits, target))
        else:
            losses = self(logits, target)
        if losses.ndim == 0 or len(losses) != len(logits):
            raise InputError(
                f"The loss {self.name} must return one value per row, so that rows can be "
                "weighted. Leave out its final mean() or sum()."
            )
        return losses if losses.ndim == 1 else losses.sum(1)

    def _copy_tensors_to(self, device: torch.device) -> dict[str, Tensor]:
        """Return copies on `device` of the loss's tensors. The user's module is not moved."""
        if self.is_built_in:
            return {}
        attributes = (
            (f"{path}.{name}".lstrip("."), value)
            for path, module in self.named_modules()
            for name, value in vars(module).items()
        )
        return {
            name: value.to(device, non_blocking=device.type == "cuda")
            for name, value in (*self.named_parameters(), *self.named_buffers(), *attributes)
            if isinstance(value, Tensor) and value.device != device
        }


class CrossEntropy(Loss):
    """The negative log-likelihood."""

    name = "cross-entropy"
    kernel_names = {"sigmoid": "sigmoid", "softmax": "softmax"}

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        if _has_class_indexes(target):
            return functional.cross_entropy(logits, target, reduction="none")
        # torch's own formula rounds the loss of a well-fitted row to zero.
        log_sigmoid = functional.logsigmoid
        return -(target * log_sigmoid(logits) + (1 - target) * log_sigmoid(-logits))

    def compute_value_and_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if _has_class_indexes(target):
            log_p, index = logits.log_softmax(1), target[:, None]
            losses = -log_p.gather(1, index)
            if logits.dtype == torch.float64:
                return losses[:, 0], log_p.exp_().scatter_(1, index, torch.expm1(-losses))
            # In float32, a well-fitted row's loss is accurate only from the other probabilities.
            p = log_p.exp_().scatter_(1, index, 0.0)
            others = p.sum(1, keepdim=True)
            losses = torch.where(others < 0.5, -torch.log1p(-others), losses)
            return losses[:, 0], p.scatter_(1, index, -others)
        gradient = (1 - target) * logits.sigmoid() - target * (-logits).sigmoid()
        return self(logits, target).sum(1), gradient

    def compute_curvature(self, logits: Tensor, target: Tensor) -> Tensor:
        if _has_class_indexes(target):
            p = compute_softmax(logits)
            return p * (1 - p)
        smaller = (-logits.abs()).sigmoid_()
        return smaller * (1 - smaller)

    def compute_hessian_rows(self, logits: Tensor, target: Tensor) -> Iterator[Tensor]:
        p = compute_softmax(logits)
        for k in range(p.shape[1]):
            row = p * -p[:, k, None]
            # Not p(1 - p), which rounds to zero for p near 1.
            row[:, k] = 0
            row[:, k] = -row.sum(1)
            yield row


def compute_softmax(logits: Tensor) -> Tensor:
    if logits.is_cuda:
        return logits.softmax(1)
    # Along the first axis torch vectorizes over rows, which is the kernels' logit layout.
    return logits.T.softmax(0).T


class Logistic(CrossEntropy):
    """`log(1 + exp(-y·z))` with labels ±1, which equals the cross-entropy of a sigmoid."""

    name = "logistic"
    kernel_names = {"sigmoid": "sigmoid"}
    takes_softmax = False

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return -functional.logsigmoid(_to_signs(target) * logits)


class Hinge(Loss):
    """`max(0, 1 - y·z)` with labels ±1. Its scores are margins, not log-odds."""

    name = "hinge"
    probabilistic = False
    takes_softmax = False
    kernel_names = {"sigmoid": "hinge"}

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return functional.relu(1 - _to_signs(target) * logits)

    def get_smoothed(self, width: float) -> Loss:
        return _SmoothedHinge(width)


class _SmoothedHinge(Loss):
    """A hyperbola above the hinge. Newton's method needs its nonzero curvature."""

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def _compute_hyperbola(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        violation = 1 - _to_signs(target) * logits
        return violation, (violation.square() + 4 * self.width**2).sqrt()

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        violation, radius = self._compute_hyperbola(logits, target)
        return violation.clamp_min(0) + 2 * self.width**2 / (radius + violation.abs())

    def compute_value_and_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        losses, radius = self(logits, target), self._compute_hyperbola(logits, target)[1]
        return losses.sum(1), -_to_signs(target) * losses / radius

    def compute_curvature(self, logits: Tensor, target: Tensor) -> Tensor:
        return 2 * self.width**2 / self._compute_hyperbola(logits, target)[1] ** 3


class Focal(Loss):
    """The cross-entropy times `(1 - p)^gamma`, which down-weights well-classified rows."""

    name = "focal"

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        if not 0 <= gamma < math.inf:
            raise InputError(f"loss.gamma must be 0 or more, not {gamma}.")
        self.gamma = gamma
        self.cross_entropy = CrossEntropy()

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        nll = self.cross_entropy(logits, target)
        # A power below 2 has no finite second derivative at zero.
        q = (-torch.expm1(-nll)).clamp_min(1e-30)
        return q**self.gamma * nll

    def compute_value_and_gradient(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if _has_class_indexes(target) or not self.is_built_in:
            return super().compute_value_and_gradient(logits, target)
        sign, log_p, p, q, modulation = self._compute_terms(logits, target)
        return -(modulation * log_p).sum(1), sign * modulation * (self.gamma * p * log_p - q)

    def compute_curvature(self, logits: Tensor, target: Tensor) -> Tensor:
        if _has_class_indexes(target) or not self.is_built_in:
            return super().compute_curvature(logits, target)
        (_, log_p, p, q, modulation), gamma = self._compute_terms(logits, target), self.gamma
        factor = gamma * log_p * (q - gamma * p) + (2 * gamma + 1) * q
        return (modulation * p * factor).clamp_min_(0)

    def _compute_terms(self, logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        sign = _to_signs(target)
        margin = sign * logits
        q = (-margin).sigmoid_()
        return sign, functional.logsigmoid(margin), margin.sigmoid(), q, q**self.gamma


class _WrappedLoss(Loss):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if hasattr(module, "reduction"):
            module.reduction = "none"  # type: ignore[assignment]
        self.module, self.name = module, type(module).__name__
        self.probabilistic = getattr(module, "probabilistic", True)
        self.takes_softmax = getattr(
            module, "takes_softmax", not isinstance(module, nn.BCEWithLogitsLoss)
        )

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        if isinstance(self.module, nn.CrossEntropyLoss) and logits.shape[1] == 1:
            # A softmax over one logit is always 1; two classes are that logit against zero.
            logits, target = functional.pad(logits, (1, 0)), target[:, 0].long()
        try:
            return self.module(logits, target)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            encoding = (
                "class numbers" if _has_class_indexes(target) else "a 0/1 matrix like the logits"
            )
            raise InputError(
                f"The loss {self.name} failed on logits of shape {tuple(logits.shape)} with "
                f"{encoding} as the target: {error}\nCheck its forward(), or try another model."
            ) from error


def wrap_loss(module: nn.Module) -> Loss:
    """Adapt any module with `forward(logits, target)`, such as torch's own losses, to `Loss`."""
    if not isinstance(module, nn.Module):
        raise InputError(f"A loss must be a torch.nn.Module, not a {type(module).__name__}.")
    return module if isinstance(module, Loss) else _WrappedLoss(module).double()
