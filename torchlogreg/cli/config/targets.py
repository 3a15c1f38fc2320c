"""Builds the loss, penalty or optimizer that `_target_` names: built-in, torch's or a user's."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchlogreg.cli.config.catalog import (
    find_choices_by_target,
    get_groups,
    get_train_keys,
    make_unknown_key_error,
    read_config_file,
)
from torchlogreg.cli.config.schema import Flag, Number, Numbers, PenaltySettings, Text, omit_none
from torchlogreg.cli.config.section import Section
from torchlogreg.errors import InputError
from torchlogreg.model.losses import Loss, wrap_loss
from torchlogreg.solvers.optimizers import Auto, Optimizer, Sgd, TorchOptimizer

# The types of the keys that `TorchOptimizer` takes itself, as the built-in optimizers do.
_OPTIMIZER_KEY_TYPES = {"lr": Number, "tol": Number, "schedule": Text}


def build_loss(section: Section) -> Loss:
    target = _import_target(section)
    if not inspect.isfunction(target):
        _require_subclass(section, target, torch.nn.Module, "torch.nn.Module")
    return wrap_loss(_instantiate(section, target, _read_arguments(section, target)))


def build_penalty(section: Section) -> torch.nn.Module:
    target = _import_target(section)
    _require_subclass(section, target, torch.nn.Module, "torch.nn.Module")
    arguments = _read_arguments(section, target, PenaltySettings.__struct_fields__)
    return _instantiate(section, target, arguments)


def build_optimizer(section: Section) -> Optimizer:
    target, values = _import_target(section), section.values
    _require_subclass(section, target, (Optimizer, torch.optim.Optimizer), "torch.optim.Optimizer")
    if section.choice in get_groups()["optimizer"]:
        defaults = read_config_file(f"optimizer/{section.choice}")
        # The defaults of a built-in class do not apply to a class that replaces it.
        for key in defaults if defaults["_target_"] != section.target_path else ():
            if values.get(key) == defaults[key] and not section.is_overridden(key):
                values[key] = None
    if issubclass(target, torch.optim.Optimizer):
        return _build_torch_optimizer(section, target)
    if target is Auto and any(
        values.get(key) is not None and not section.belongs_to_other_choice(key)
        for key in ("lr", "momentum", "schedule")
    ):
        target = Sgd
    redundant_keys = ["momentum"] if values.get("momentum") == 0 else []
    return _instantiate(section, target, _read_arguments(section, target, redundant_keys))


def build_object(section: Section) -> Any:
    """Return an instance of any class, with all other keys of `section` as its arguments."""
    arguments = {key: value for key, value in section.values.items() if key != "_target_"}
    return _instantiate(section, _import_target(section), arguments)


def _build_torch_optimizer(section: Section, target: Callable[..., Any]) -> TorchOptimizer:
    settings = {key: _convert_argument(section, key, None) for key in _OPTIMIZER_KEY_TYPES}
    arguments = _read_arguments(section, target, settings) | {"_partial_": True}
    factory = _instantiate(section, target, arguments)
    # torch validates the arguments only when it is given parameters. Do that before reading data.
    try:
        factory([torch.zeros(2, 2, requires_grad=True)], **omit_none(lr=settings["lr"]))
    except (TypeError, ValueError, RuntimeError) as error:
        message = f"optimizer._target_={section.target_path} rejects its arguments: {error}"
        raise InputError(message) from error
    return TorchOptimizer(factory, **omit_none(**settings))


def _build_scheduler_factory(optimizer: Section) -> Callable[..., Any]:
    """Return a function that builds the scheduler in `optimizer.schedule._target_`."""
    from torchlogreg.solvers.first_order.scheduling import build_scheduler

    section = Section("optimizer.schedule", optimizer.values["schedule"], None, optimizer.context)
    if not (section.target_path and callable(target := _import_target(section))):
        raise InputError("optimizer.schedule._target_ must name a scheduler class or function.")
    arguments = {k: v for k, v in section.values.items() if k not in ("_target_", "_partial_")}
    factory = partial(target, **arguments)
    # Validates the arguments before data is read.
    build_scheduler(factory, torch.optim.SGD([torch.zeros(1)], lr=1.0))
    return factory


def _import_target(section: Section) -> Any:
    # Appended last, so that a user's `random.py` cannot shadow the standard library's.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(section.target_path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{section.name}._target_={section.target_path} cannot be imported: {error}.\n"
            "Write module.Class, for a module that is installed or in the working directory."
        ) from error


def _require_subclass(section: Section, target: Any, base: Any, base_name: str) -> None:
    if not (isinstance(target, type) and issubclass(target, base)):
        raise InputError(
            f"{section.name}._target_={section.target_path} is no subclass of {base_name}."
        )


def _read_arguments(
    section: Section, target: Callable[..., Any], reserved_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the keys outside `reserved_keys` that `target` accepts, and reject the others."""
    # Hydra users add `_partial_` to an optimizer, which always gets its parameters later.
    reserved_keys = {*reserved_keys, "_target_", "_partial_"}
    parameters = inspect.signature(target).parameters
    accepts_any = target.__init__ is not torch.nn.Module.__init__ and any(  # type: ignore[misc]
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    arguments = {}
    for key in omit_none(**section.values).keys() - reserved_keys:
        full_key = f"{section.name}.{key}"
        if key in parameters or accepts_any:
            arguments[key] = _convert_argument(section, key, parameters.get(key))
        elif full_key not in get_train_keys() and section.name not in section.context.swept_groups:
            target_keys = [f"{section.name}.{name}" for name in parameters]
            raise make_unknown_key_error(full_key, {*target_keys, *get_train_keys()})
    section.reject_other_keys([*reserved_keys, *arguments])
    return {key: arguments[key] for key in section.values if key in arguments}


def _convert_argument(section: Section, key: str, parameter: inspect.Parameter | None) -> Any:
    """Return the value of `key`, validated against the type of the `parameter`'s default."""
    default = parameter.default if parameter else None
    if (section.name, key) == ("optimizer", "schedule") and isinstance(
        section.values.get(key), dict
    ):
        return _build_scheduler_factory(section)
    if isinstance(default, tuple) and all(type(item) is float for item in default):
        if len(numbers := section.convert_value(key, Numbers)) != len(default):
            raise InputError(
                f"{section.name}.{key} must be a list like {list(default)}, "
                f"not {section.values[key]!r}."
            )
        return tuple(numbers)
    types: dict[type, Any] = {float: Number, bool: Flag}
    if value_type := _OPTIMIZER_KEY_TYPES.get(key) or types.get(type(default)):
        return section.convert_value(key, value_type)
    if section.name == "loss" and parameter and "Tensor" in str(parameter.annotation):
        return torch.tensor(section.convert_value(key, Numbers), dtype=torch.float64)
    return section.values[key]


def _instantiate(section: Section, target: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if section.target_path in find_choices_by_target():
        return target(**arguments)
    from torchlogreg.cli.config.hydra_runtime import instantiate_target

    return instantiate_target(f"{section.name}._target_", section.target_path, arguments)
