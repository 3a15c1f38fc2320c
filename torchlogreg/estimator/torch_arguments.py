"""Translation of an estimator's `loss`, `optimizer`, `lr_scheduler` and `batch_size`."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchlogreg.errors import InputError, validate_choice
from torchlogreg.model.losses import CrossEntropy, Focal, Hinge, Loss, wrap_loss
from torchlogreg.solvers.optimizers import Adam, Batching, Optimizer, Sgd, TorchOptimizer
from torchlogreg.training.config import FitConfig, validate_count

DEFAULT_MAX_ITER = 10_000
_LOSSES: dict[str, type[Loss]] = {"cross_entropy": CrossEntropy, "focal": Focal, "hinge": Hinge}
_OPTIMIZERS: dict[str, type[Sgd | Adam]] = {"sgd": Sgd, "adam": Adam}


def parse_loss(loss: Any) -> Loss:
    if loss is None or isinstance(loss, str):
        validate_choice("loss", loss or "cross_entropy", tuple(_LOSSES))
        return _LOSSES[loss or "cross_entropy"]()
    # Wrapping changes the module's reduction and dtype, and `fit` must not change a parameter.
    return wrap_loss(deepcopy(loss))


def apply_torch_arguments(config: FitConfig, estimator: Any) -> FitConfig:
    """Return `config` with the estimator's four parameters, if any is set."""
    optimizer, scheduler, size = estimator.optimizer, estimator.lr_scheduler, estimator.batch_size
    has_first_order_setting = not (optimizer is None and scheduler is None and size is None)
    if estimator.loss is None and not has_first_order_setting:
        return config
    if getattr(estimator, "firth", False):
        raise InputError("firth=True takes no loss, optimizer, lr_scheduler or batch_size.")
    config = replace(config, loss=parse_loss(estimator.loss))
    if not has_first_order_setting:
        return config
    if estimator.solver != "auto":
        raise InputError(
            f"solver={estimator.solver!r} takes no optimizer, lr_scheduler or batch_size. "
            'Use solver="auto".'
        )
    if size is not None:
        validate_count("batch_size", size, 1)
    chosen = replace(config.optimizer, tol=estimator.tol)
    if optimizer is not None or scheduler is not None:
        chosen = _parse_optimizer(optimizer or "sgd", scheduler, estimator.tol)
    # A decaying learning rate spans all epochs, so the exact solvers' limit would be too long.
    epochs = None if config.epochs == DEFAULT_MAX_ITER else config.epochs
    return replace(config, optimizer=chosen, batching=Batching(size and int(size)), epochs=epochs)


def _parse_optimizer(optimizer: Any, scheduler: Any, tol: float | None) -> Optimizer:
    if isinstance(optimizer, str):
        validate_choice("optimizer", optimizer, tuple(_OPTIMIZERS))
        return _OPTIMIZERS[optimizer](tol=tol, schedule=scheduler)
    factory = optimizer if isinstance(optimizer, partial) else None
    optimizer_class: Any = factory.func if factory else optimizer
    is_class = isinstance(optimizer_class, type)
    if not (is_class and issubclass(optimizer_class, torch.optim.Optimizer)):
        raise InputError(
            'optimizer must be "sgd", "adam", a torch.optim class, or a partial of one such as '
            f"functools.partial(torch.optim.Adam, lr=0.01), not a {type(optimizer).__name__}."
        )
    keywords = factory.keywords if factory else {}
    if keywords.get("weight_decay"):
        raise InputError("weight_decay would penalise the intercept too. Use C or alpha instead.")
    return TorchOptimizer(optimizer, lr=keywords.get("lr"), tol=tol, schedule=scheduler)
