"""The config groups, their choices and their keys, read from the files in conf/."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from torchlogreg.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel has the configs inside the package; a checkout has them beside it.
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

SECTIONS = (
    *("data", "features", "model", "loss", "regularization", "cv"),
    *("batch", "optimizer", "trainer", "report"),
)
# These groups also take the arguments of the class that `_target_` names.
TARGET_GROUPS = ("loss", "optimizer")
# The names of the same settings in other libraries.
_SYNONYMS = {
    "optimizer.lr": ("learning_rate", "learningrate", "rate", "eta", "eta0", "step_size"),
    "batch.size": ("batch_size", "batchsize", "bs"),
    "trainer.epochs": ("max_iter", "n_iter", "iterations", "max_epochs", "n_epochs", "num_epochs"),
    "optimizer.schedule": ("scheduler", "lr_scheduler"),
    "optimizer.tol": ("tolerance",),
    "optimizer": ("solver",),
    "regularization": ("penalty",),
    "regularization.strength": ("alpha", "lambda", "weight_decay"),
    "data.target": ("label", "y"),
}


@cache
def read_config_file(name: str) -> dict[str, Any]:
    """Return the contents of conf/`name`.yaml. The result is shared, so do not modify it."""
    # libyaml is several times faster than the Python loader.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load((CONFIG_DIRECTORY / f"{name}.yaml").read_bytes(), loader) or {}


def read_default_choices(name: str) -> dict[str, str]:
    """Return the choice of each group in the defaults list of conf/`name`.yaml."""
    return {
        group.removeprefix("override /"): choice
        for entry in read_config_file(name).get("defaults", ())
        if isinstance(entry, dict)
        for group, choice in entry.items()
        if not group.startswith("override hydra/")
    }


@cache
def get_groups() -> dict[str, list[str]]:
    """Return the choices of each group, with the default first."""
    groups = {}
    for group, default in read_default_choices("config").items():
        choices = {path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml")}
        groups[group] = [default, *sorted(choices - {default})]
    return groups


@cache
def get_train_keys() -> dict[str, list[str]]:
    """Return each dotted key with the choices that accept it, or with [] if all of them do."""
    shared = read_config_file("config")
    sections = [section for section in shared if section in SECTIONS]
    keys: dict[str, list[str]] = {f"{name}.{key}": [] for name in sections for key in shared[name]}
    for group, choices in get_groups().items():
        for choice in choices if group != "experiment" else ():
            for key in read_config_file(f"{group}/{choice}"):
                # These two keys only identify the choice.
                if key not in ("name", "head"):
                    keys.setdefault(f"{group}.{key}", []).append(choice)
    return keys


def get_predict_keys() -> list[str]:
    return list(read_config_file("predict"))


@cache
def find_choices_by_target() -> dict[str, str]:
    """Return the name of the choice for each built-in class's import path."""
    return {
        read_config_file(f"{group}/{choice}")["_target_"]: choice
        for group in TARGET_GROUPS
        for choice in get_groups()[group]
    }


def make_unknown_key_error(key: str, known_keys: Iterable[str]) -> InputError:
    """Return an error that suggests the entries of `known_keys` most similar to `key`."""
    known_keys = sorted(known_keys)
    name = key.rpartition(".")[2].lower()
    # A wrong or missing section is as common as a typo.
    matches = (
        [other for other in known_keys if other.rpartition(".")[2].lower() == name]
        or [other for other in known_keys if name in _SYNONYMS.get(other, ())]
        or get_close_matches(key, known_keys, n=1, cutoff=0.75)
    )
    hint = f"Did you mean {' or '.join(matches)}?" if matches else "--help lists the keys."
    return InputError(f"There is no key {key}. {hint}")


def make_unknown_choice_error(key: str, value: object, choices: Iterable[str]) -> InputError:
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(value).lower(), by_lowercase, n=1)
    hint = f" Did you mean {key}={by_lowercase[matches[0]]}?" if matches else ""
    listing = ", ".join(by_lowercase.values())
    return InputError(f"There is no {key}={value}.{hint} The choices are {listing}.")
