"""Linear layers that convert their logits to probabilities and predictions."""

import math
from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid, pad

from torchlogreg.model.families import CONDITIONAL, MULTILABEL, ORDINAL, SIGMOID, SOFTMAX, Family


class Head(nn.Linear):
    """`forward` returns logits, as torch's losses expect. Weights start at zero."""

    family: Family

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # `nn.Linear.__init__` would take a tenth of the time of a small fit.
        nn.Module.__init__(self)
        vars(self).update(in_features=in_features, out_features=out_features)
        weight = torch.zeros(out_features, in_features, device=device, dtype=dtype)
        self._parameters["weight"] = nn.Parameter(weight)
        self._parameters["bias"] = nn.Parameter(weight.new_zeros(out_features)) if bias else None

    @property
    def class_count(self) -> int:
        return self.family.count_classes(self.out_features)

    def reset_parameters(self) -> None:
        # One linear layer has no symmetry to break, and zero makes runs repeatable.
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        """Return one column per class, or per label for a multilabel head."""
        raise NotImplementedError

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return self.compute_log_probabilities(logits).exp()

    def predict_from_logits(self, logits: Tensor) -> Tensor:
        """Return each row's class index, or 0 and 1 per label for a multilabel head."""
        # argmax is several times slower on column-major logits.
        return logits.max(-1).indices

    def forward(self, inputs: Tensor) -> Tensor:
        """Return logits in the dtype of `inputs`, computed in the wider of the two dtypes."""
        if inputs.dtype == self.weight.dtype or torch.is_autocast_enabled(inputs.device.type):
            return super().forward(inputs)
        # A fitted head is float64, but must work in a float32 network.
        dtype = torch.promote_types(inputs.dtype, self.weight.dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        logits = linear(inputs.to(dtype), self.weight.to(dtype), bias)
        return logits.to(inputs.dtype) if inputs.is_floating_point() else logits

    def predict_proba(self, inputs: Tensor) -> Tensor:
        return self.compute_probabilities(self(inputs))

    def predict(self, inputs: Tensor) -> Tensor:
        return self.predict_from_logits(self(inputs))


class SoftmaxHead(Head):
    """One output per class, for mutually exclusive classes."""

    family = SOFTMAX

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        return _apply_over_classes(torch.log_softmax, logits)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return _apply_over_classes(torch.softmax, logits)


def _apply_over_classes(function: Callable[[Tensor, int], Tensor], logits: Tensor) -> Tensor:
    """Apply `function` over the classes. Column-major `logits` let torch vectorize over rows."""
    if logits.ndim == 2 and logits.stride(0) < logits.stride(1):
        return function(logits.T, 0).T.contiguous()
    return function(logits, -1)


class SigmoidHead(Head):
    """One output for two classes, one-vs-rest for more, or independent labels if `multilabel`."""

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        bias: bool = True,
        multilabel: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.multilabel = multilabel
        # With one output, the probability above which the event is predicted.
        self.threshold = 0.5

    @property
    def family(self) -> Family:  # type: ignore[override]
        return MULTILABEL if self.multilabel else SIGMOID

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        if self.multilabel:
            return logsigmoid(logits)
        if self.out_features == 1:
            # Not 1 - p, which rounds a small probability to zero.
            return logsigmoid(torch.cat([-logits, logits], -1))
        return logsigmoid(logits).log_softmax(-1)

    def predict_from_logits(self, logits: Tensor) -> Tensor:
        if self.multilabel:
            return (logits > 0).long()
        if self.out_features == 1:
            cutoff = torch.tensor(self.threshold, dtype=torch.float64, device="cpu").logit()
            return (logits[..., 0] > float(cutoff)).long()
        return super().predict_from_logits(logits)


class ConditionalHead(SigmoidHead):
    """One output with a bias of 0; see `ConditionalFamily`."""

    @property
    def family(self) -> Family:  # type: ignore[override]
        return CONDITIONAL


class OrdinalHead(Head):
    """`out_features` cumulative logits that share one row of `weight`; see `OrdinalFamily`."""

    family = ORDINAL

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not bias:
            raise ValueError("OrdinalHead requires bias=True: its biases are the cutpoints.")
        super().__init__(in_features, 1, False, device, dtype)
        self.out_features = out_features
        self.bias = nn.Parameter(self.weight.new_empty(out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make all classes equally probable. Equal biases would give some a probability of 0."""
        super().reset_parameters()
        if self.bias is not None:
            survival = torch.linspace(1, 0, self.class_count + 1, dtype=torch.float64)[1:-1]
            self.bias.detach().copy_(survival.logit())

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = torch.promote_types(inputs.dtype, self.weight.dtype)
        logits = linear(inputs.to(dtype), self.weight.to(dtype)) + self.bias
        return logits.to(inputs.dtype) if inputs.is_floating_point() else logits

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        lower, upper = pad(logits, (1, 0), value=math.inf), pad(logits, (0, 1), value=-math.inf)
        return logsigmoid(lower) + logsigmoid(-upper) + torch.log(-torch.expm1(upper - lower))

    def predict_from_logits(self, logits: Tensor) -> Tensor:
        """Return the index of each row's most probable class."""
        survival = pad(pad(logits.sigmoid(), (1, 0), value=1.0), (0, 1))
        return survival.diff().min(-1).indices


def load_coefficients(head: Head, weight: ArrayLike, bias: ArrayLike) -> Head:
    """Replace the parameters of `head` by copies of `weight` and `bias`, and return it."""
    head.weight, head.bias = nn.Parameter(torch.tensor(weight)), nn.Parameter(torch.tensor(bias))
    head.in_features = head.weight.shape[1]
    return head


# By `Family.link`.
HEAD_CLASSES: dict[str, type[Head]] = {
    SIGMOID.link: SigmoidHead,
    SOFTMAX.link: SoftmaxHead,
    ORDINAL.link: OrdinalHead,
    CONDITIONAL.link: ConditionalHead,
}
