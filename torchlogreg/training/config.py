"""The settings of a fit, validated on construction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral

import torch

from torchlogreg.errors import InputError, Option, validate_choice
from torchlogreg.model.conditional_objective import ConditionalCrossEntropy
from torchlogreg.model.heads import ConditionalHead, Head, OrdinalHead, SigmoidHead, SoftmaxHead
from torchlogreg.model.losses import CrossEntropy, Loss
from torchlogreg.model.ordinal_objective import CumulativeCrossEntropy
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Auto, Batching, Lbfgs, Newton, Optimizer


def validate_count(key: str, value: object, minimum: int) -> None:
    if not (isinstance(value, Integral) and int(value) >= minimum):
        raise InputError(f"{key} must be a whole number, {minimum} or more, not {value!r}.")


@dataclass(frozen=True)
class FitConfig:
    head: str = "auto"
    loss: Loss = field(default_factory=CrossEntropy)
    regularization: Regularization = Regularization()
    optimizer: Optimizer = Auto()
    batching: Batching = Batching()
    # "balanced", or weights by class index, which default to 1.
    class_weight: str | Mapping[int, float] | None = None
    fit_intercept: bool = True
    epochs: int | None = None
    device: str = "auto"
    dtype: str = "auto"
    seed: int = 0
    patience: int | None = None
    # If given, the penalty also applies to the intercept divided by this value, as in liblinear.
    intercept_scaling: float | None = None

    def __post_init__(self) -> None:
        validate_choice(
            "model", self.head, ("auto", "sigmoid", "softmax", "ordinal", "conditional")
        )
        validate_choice("trainer.dtype", self.dtype, ("auto", "float32", "float64"))
        device_type, _, index = str(self.device).partition(":")
        validate_choice("device", device_type, ("auto", "cpu", "cuda"))
        validate_count("trainer.seed", self.seed, 0)
        for key, count, minimum in ("epochs", self.epochs, 0), ("patience", self.patience, 1):
            if count is not None:
                validate_count(str(Option(f"trainer.{key}")), count, minimum)
        self.optimizer.validate_batching(self.batching)
        if self.head == "softmax" and not self.loss.takes_softmax:
            raise InputError(
                f"loss={self.loss.name} scores one output at a time, so it cannot take "
                f"model=softmax. Use {Option('model=ovr')}, or loss=cross_entropy."
            )
        if self.head in ("ordinal", "conditional"):
            self._validate_exact_model()
        if device_type == "cuda" and not torch.cuda.is_available():
            raise InputError(
                f"CUDA was asked for, but torch {torch.__version__} finds no CUDA device. "
                "Set the device to cpu or auto, or install a CUDA build of torch."
            )
        gpu_count = torch.cuda.device_count() if index else 0
        if index and str(self.device) not in ("cpu:0", *(f"cuda:{i}" for i in range(gpu_count))):
            raise InputError(
                f"There is no device {self.device}. Use cpu, auto, cuda, or cuda:N with N below "
                f"the number of GPUs ({gpu_count})."
            )
        if isinstance(self.class_weight, Mapping):
            if not all(0 <= weight < math.inf for weight in self.class_weight.values()):
                raise InputError("Class weights must be finite numbers, 0 or more.")
        elif self.class_weight not in (None, "balanced"):
            raise InputError(
                "class_weight must be 'balanced' or a weight for each class, "
                f"not {self.class_weight!r}."
            )

    def _validate_exact_model(self) -> None:
        """Reject the settings that the ordinal and the conditional objective do not support."""
        model, is_ordinal = f"model={self.head}", self.head == "ordinal"
        if type(self.loss) not in (CrossEntropy, CumulativeCrossEntropy, ConditionalCrossEntropy):
            raise InputError(
                f"{model} does not support the {self.loss.name} loss. Use loss=cross_entropy."
            )
        if self.optimizer.schema_name in ("firth", "proximal"):
            raise InputError(
                f"{model} supports neither {Option('regularization=firth')} nor "
                "regularization._target_. Use regularization=l2, l1, elastic_net or none."
            )
        if type(self.optimizer) not in (Auto, Newton, Lbfgs) or self.batching.size is not None:
            reason = (
                "a line search to keep its cutpoints in order" if is_ordinal else "whole groups"
            )
            raise InputError(
                f"{model} needs {reason}. Use batch=full with optimizer=auto, newton or lbfgs."
            )
        if is_ordinal and not self.fit_intercept:
            raise InputError(
                "model=ordinal needs model.fit_intercept=true: its cutpoints are the intercepts."
            )
        if str(self.device).startswith("cuda"):
            raise InputError(f"{model} runs on the CPU only. Use trainer.device=cpu or auto.")

    @property
    def allows_float32(self) -> bool:
        """Whether the solver can reach its tolerance with float32 products."""
        if self.loss.get_trainable_parameters():
            return False
        is_tight = self.optimizer.tol is not None and self.optimizer.tol < 1e-8
        return self.optimizer.is_exact(self.batching) and self.loss.is_smooth and not is_tight

    def build_head(self, column_count: int, class_count: int, is_multilabel: bool) -> Head:
        if is_multilabel and self.head in ("softmax", "ordinal"):
            raise InputError(
                f"model={self.head} gives each row one class, so it cannot take several target "
                "columns. Use model=sigmoid."
            )
        if self.head == "conditional":
            if is_multilabel or class_count > 2:
                raise InputError(
                    "model=conditional fits one event. Give data.target one column, and choose "
                    "among more than two classes with data.positive."
                )
            return ConditionalHead(column_count, dtype=torch.float64)
        if class_count == 2 and not is_multilabel:
            return SigmoidHead(column_count, dtype=torch.float64)
        if self.head == "ordinal":
            return OrdinalHead(column_count, class_count - 1, dtype=torch.float64)
        if is_multilabel or self.head == "sigmoid" or not self.loss.takes_softmax:
            return SigmoidHead(
                column_count, class_count, multilabel=is_multilabel, dtype=torch.float64
            )
        return SoftmaxHead(column_count, class_count, dtype=torch.float64)
