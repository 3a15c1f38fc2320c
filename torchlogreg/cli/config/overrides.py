"""Validates the `key=value` arguments of a command line, and converts them to Hydra's grammar."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path

from torchlogreg.cli.config import quoting
from torchlogreg.cli.config.catalog import (
    TARGET_GROUPS,
    get_groups,
    get_predict_keys,
    get_train_keys,
    make_unknown_choice_error,
    make_unknown_key_error,
    read_config_file,
    read_default_choices,
)
from torchlogreg.data.options import PATH_KEYS
from torchlogreg.errors import InputError

# Each key's value, in Hydra's grammar.
Overrides = dict[str, str]

SWEEPER_PARAMS = "hydra.sweeper.params"
# Indexed by whether the command is a sweep.
DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir")

_FILE_KEYS = (*(f"data.{key}" for key in PATH_KEYS), "input")
_NUMERIC_MAPPING_KEYS = (
    "model.class_weight",
    "regularization.factors",
    "regularization.bounds",
    "report.unit_increments",
)
_MAPPING_KEYS = ("data.reference", *_NUMERIC_MAPPING_KEYS)
_TEXT_KEYS = (
    *(
        *PATH_KEYS,
        "trainer.resume",
        "run",
        "input",
        "output",
        "table",
        "encoding",
        "delimiter",
    ),
    *("sheet", "decimal", "strata", "positive", "weight", "trials", "offset", "group", "cv.time"),
    "subpopulation",
    "trainer.init_from",
)
_NAME_LIST_KEYS = (
    *("target", "features", "drop", "keep", "categorical", "numeric", "text"),
    *("missing_values", "class_order"),
)
# For the keys whose values are literal text. A leading `data.` is omitted.
_QUOTERS: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(_TEXT_KEYS, quoting.quote_text),
    **dict.fromkeys(_NAME_LIST_KEYS, quoting.quote_names),
    "formula": quoting.quote_text,
    "reference": quoting.quote_mapping,
    **dict.fromkeys(_NUMERIC_MAPPING_KEYS, partial(quoting.quote_mapping, is_numeric=True)),
    **dict.fromkeys(DIRECTORY_KEYS, quoting.quote_template),
}
# The list key to suggest when one of these keys has several values outside a sweep.
_LIST_KEYS = {
    "regularization.l1_ratio": "cv.l1_ratios",
    "cv.l1_ratios": "cv.l1_ratios",
    "cv.strengths": "cv.strengths",
}
# The key to suggest when a group is set to a number.
_NUMBER_KEYS = {
    "batch": "batch.size",
    "optimizer": "optimizer.lr",
    "regularization": "regularization.C",
}
_SWEEP_FUNCTION = re.compile(
    r"(choice|glob|range|sort|shuffle|interval|tag|(int|float|str|bool)(?=\([^\[{].*[,(]))\(.*\)"
)


class MultipleValuesError(InputError):
    """A key has several values outside a sweep."""


def parse_command_arguments(command: str, arguments: Sequence[str]) -> Overrides:
    """Return the overrides of `predict` or `export`, whose keys are those of their config file."""
    keys, overrides = list(read_config_file(command)), {}
    _reject_positional_arguments(arguments, "input" if "input" in keys else "run")
    for key, value in map(_split_argument, arguments):
        key = key.removeprefix("data.")
        if key not in keys:
            raise make_unknown_key_error(key, keys)
        overrides[key] = _quote_value(key, value, is_sweep=False)
    return overrides


def parse_train_arguments(arguments: Sequence[str], is_sweep: bool) -> Overrides:
    _reject_positional_arguments(arguments, "data.path")
    overrides: Overrides = {}
    pairs = [pair for item in arguments for pair in _expand_sweeper_params(*_split_argument(item))]
    # A custom penalty, which may also come from a user's recipe, has keys of its own.
    allows_penalty_keys = any(
        k in ("regularization._target_", "hydra.searchpath") for k, _ in pairs
    )
    for key, value in pairs:
        if mapping_key := next((k for k in _MAPPING_KEYS if key.startswith(f"{k}.")), None):
            name, is_numeric = key[len(mapping_key) + 1 :], mapping_key in _NUMERIC_MAPPING_KEYS
            if is_numeric:
                name, _, value = f"{name}={value}".rpartition("=")
            overrides[mapping_key] = ",".join(
                _append_entry(mapping, name, entry)
                for mapping in quoting.split_items(overrides.get(mapping_key, ""))
                for entry in (quoting.split_items(value) if is_sweep and is_numeric else [value])
            )
        else:
            if not (allows_penalty_keys and key.startswith("regularization.")):
                _check_train_key(key)
            overrides[key] = _quote_value(key, value, is_sweep)
    if overrides.get("experiment") == "null":
        overrides["experiment"] = "none"
    if "hydra.searchpath" not in overrides:
        _check_choices(overrides)
        _check_swept_keys(overrides)
    return overrides


def _expand_sweeper_params(key: str, value: str) -> list[tuple[str, str]]:
    """Return the entries of a `hydra.sweeper.params` override, or else `[(key, value)]`."""
    if key.startswith(f"{SWEEPER_PARAMS}."):
        entries = [(key.removeprefix(f"{SWEEPER_PARAMS}."), value)]
    elif key == SWEEPER_PARAMS and value.startswith("{"):
        entries = [entry.partition(":")[::2] for entry in quoting.split_items(value[1:-1])]
    else:
        return [(key, value)]
    return [(name.strip(" +"), quoting.strip_quotes(text.strip())) for name, text in entries]


def add_implied_choices(overrides: Overrides) -> Overrides:
    """Select the choice that accepts each key, replacing a recipe's choice but no override."""
    experiment = overrides.get("experiment", "none")
    if experiment not in get_groups()["experiment"]:
        return overrides
    recipe_choices, implied = read_default_choices(f"experiment/{experiment}"), {}
    for key, value in overrides.items():
        group, accepting = key.partition(".")[0], get_train_keys().get(key)
        if not accepting or value == "null" or (key, value) == ("batch.drop_last", "false"):
            continue
        if recipe_choices.get(group) in accepting or f"{group}._target_" in overrides:
            continue
        if len(accepting) == 1:
            implied[group] = accepting[0]
        elif group in recipe_choices and (default := get_groups()[group][0]) in accepting:
            implied.setdefault(group, default)
    if "cv.l1_ratios" in overrides:
        implied["regularization"] = "elastic_net"
    # A penalised fit has no intervals, which are the purpose of this recipe.
    if experiment == "inference":
        implied.pop("regularization", None)
    return implied | overrides


def find_swept_keys(overrides: Overrides) -> tuple[str, ...]:
    return tuple(key for key, value in overrides.items() if _is_sweep(key, value))


def format_hydra_arguments(overrides: Overrides) -> list[str]:
    """Return Hydra's arguments. `++` sets a key whether or not the selected configs define it."""
    return [
        f"{'++' if '.' in key and not _is_in_hydra_schema(key) else ''}{key}={value}"
        for key, value in overrides.items()
    ]


def parse_hydra_arguments(arguments: Iterable[str]) -> Overrides:
    """Invert `format_hydra_arguments`."""
    return dict(map(_split_argument, arguments))


def format_values(overrides: Overrides) -> dict[str, str]:
    """Return one job's `overrides` with each value as it is written on the command line."""
    return {
        key: quoting.format_quoted(value)
        if key.removeprefix("data.") in _QUOTERS
        # Hydra's sweep parser needlessly escapes the colon of `cost:5` or `cuda:0`.
        else value.replace("\\:", ":")
        for key, value in overrides.items()
    }


def _is_in_hydra_schema(key: str) -> bool:
    return key.startswith("hydra") and not key.startswith(("hydra.job.env_set", "hydra.callbacks"))


def _split_argument(argument: str) -> tuple[str, str]:
    key, _, value = argument.partition("=")
    return (key[1:], "null") if key.startswith("~") else (key.lstrip("+"), value)


def _check_train_key(key: str) -> None:
    section, _, name = key.partition(".")
    if (
        key in get_groups()
        or key in get_train_keys()
        or key.startswith(("hydra.", "hydra/", "report.tracker."))
    ):
        return
    if not (section in TARGET_GROUPS and name):
        raise make_unknown_key_error(key, [*get_groups(), *get_train_keys()])


def _check_choices(overrides: Overrides) -> None:
    for group, choices in get_groups().items():
        value = overrides.get(group, choices[0])
        for choice in () if _SWEEP_FUNCTION.fullmatch(value) else quoting.split_items(value):
            if quoting.strip_quotes(choice.strip()) in choices:
                continue
            if group in _NUMBER_KEYS and re.fullmatch(r"[\d.]+(e-?\d+)?", choice):
                suggestion = f"{_NUMBER_KEYS[group]}={value}"
            elif "." in choice and choice[0] != "{" and group in ("data", *TARGET_GROUPS):
                suggestion = f"{group}.{'path' if group == 'data' else '_target_'}={choice}"
            else:
                raise make_unknown_choice_error(group, choice, choices)
            raise InputError(f"There is no {group}={choice}. Did you mean {suggestion}?")


def _check_swept_keys(overrides: Overrides) -> None:
    """Reject an unknown key of a swept group, which each job would ignore as another job's."""
    for key in overrides.keys() - get_train_keys().keys():
        group, _, name = key.partition(".")
        if name and group in find_swept_keys(overrides) and f"{group}._target_" not in overrides:
            raise make_unknown_key_error(key, get_train_keys())


def _quote_value(key: str, value: str, is_sweep: bool) -> str:
    if not value:
        raise InputError(f"{key}= has no value. Give one, or write {key}=null to unset it.")
    quote = _QUOTERS.get(key.removeprefix("data."))
    if quote is None:
        if _is_sweep(key, value) and not is_sweep:
            list_key = _LIST_KEYS.get(key)
            hint = f", or cross-validate them with {list_key}=[{value}]" if list_key else ""
            raise MultipleValuesError(
                f"{key}={value} is several values. Add -m to run each of them{hint}."
            )
        return value
    if not is_sweep or key.startswith(("hydra.", "data.formula")) or os.path.lexists(value):
        return quote(value)
    choices = quoting.split_items(value[7:-1] if re.fullmatch(r"choice\(.*\)", value) else value)
    # A comma without values, as in `data.delimiter=,`, is not a sweep.
    return ",".join(quote(choice.strip()) for choice in choices) if all(choices) else quote(value)


def _is_sweep(key: str, value: str) -> bool:
    has_several_values = len(quoting.split_items(value)) > 1 or _SWEEP_FUNCTION.fullmatch(value)
    # Hydra rejects a sweep over its own keys, and commas never split a formula.
    return bool(has_several_values) and not key.startswith(("hydra", "data.formula"))


def _append_entry(mapping: str, name: str, value: str) -> str:
    """Add an entry to the quoted `mapping`, for an override such as `data.reference.race=white`."""
    entry = f"[{quoting.quote_text(name)},{quoting.quote_text(value)}]"
    return f"{mapping[:-1]},{entry}]" if mapping.startswith("[[") else f"[{entry}]"


def _reject_positional_arguments(arguments: Sequence[str], file_key: str) -> None:
    """Raise for an argument without a key. For a file name, the message suggests `file_key`."""
    for index, argument in enumerate(arguments):
        if _is_positional(argument):
            positionals = list(takewhile(_is_positional, arguments[index:]))
            hint = _suggest_correction(arguments[index - 1] if index else "", positionals, file_key)
            raise InputError(f"{argument!r} is not of the form key=value. {hint}")
    # The shell expands data.path={a,b}.csv to repeated keys, of which only the last would count.
    for key, repeats in groupby(arguments, lambda argument: argument.partition("=")[0]):
        files = list(dict.fromkeys(argument.partition("=")[2] for argument in repeats))
        if key in _FILE_KEYS and len(files) > 1:
            raise InputError(f"{key} is given {len(files)} times. {_suggest_pattern(key, files)}")


def _is_positional(argument: str) -> bool:
    return not argument.startswith("~") and argument.find("=") < 1


def _suggest_correction(previous: str, positionals: list[str], file_key: str) -> str:
    """Return a hint for `positionals`, which follow the override `previous` (or none, if "")."""
    key, _, value = previous.partition("=")
    first, joined = positionals[0], " ".join([value, *positionals])
    files = [value, *positionals] if key in _FILE_KEYS and value else positionals
    if len(files) > 1 and all(map(os.path.isfile, files)):
        return _suggest_pattern(key if key in _FILE_KEYS else file_key, files)
    if (previous and not value) or any(argument.startswith("=") for argument in positionals):
        return "Leave no space around the =."
    if value.endswith(",") or (previous and first.startswith(",")):
        stripped = ",".join(part.strip() for part in joined.split(","))
        return f"Leave no space beside a comma: {shlex.quote(f'{key}={stripped}')}"
    if first in (*get_groups(), *get_train_keys(), *get_predict_keys()) and len(positionals) > 1:
        return _suggest_override(first, positionals[1])
    if os.path.lexists(first) and not os.path.lexists(joined):
        is_run_directory = file_key == "input" and Path(first).is_dir()
        return _suggest_override("run" if is_run_directory else file_key, first)
    for group, choices in get_groups().items():
        if first in choices:
            return _suggest_override(group, first)
    if previous:
        return f"A value that contains spaces needs quotes: {shlex.quote(f'{key}={joined}')}"
    has_suffix = "." in positionals[-1]
    return _suggest_override(file_key, " ".join(positionals)) if has_suffix else "Try --help."


def _suggest_override(key: str, value: str) -> str:
    return f"Did you mean {shlex.quote(f'{key}={value}')}?"


def _suggest_pattern(key: str, files: list[str]) -> str:
    prefix = _find_common_prefix(files)
    suffix = _find_common_prefix([file[len(prefix) :][::-1] for file in files])[::-1]
    pattern = shlex.quote(f"{key}={prefix}*{suffix}")
    return f"For several files, give one pattern in quotes, such as {pattern}"


def _find_common_prefix(texts: list[str]) -> str:
    columns = takewhile(lambda characters: len(set(characters)) == 1, zip(*texts, strict=False))
    return "".join(characters[0] for characters in columns)
