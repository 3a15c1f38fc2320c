"""Column roles: resolves the column names in the options, and reads weights and offsets."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from torchlogreg.errors import InputError, Option
from torchlogreg.features.column import Column
from torchlogreg.features.encoders import NumberEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_view import TableView
from torchlogreg.formatting import quote_value

_LIST_KEYS = ("target", "features", "drop", "categorical", "numeric", "text")
_SINGLE_KEYS = ("weight", "offset", "group", "trials", "strata", "subpopulation")
# Pairs of options that must not name the same column.
_EXCLUSIVE_KEYS = (
    *(("target", key) for key in ("features", *_SINGLE_KEYS)),
    ("weight", "trials"),
    ("numeric", "text"),
    *product(("categorical", "reference"), ("numeric", "text")),
)


def resolve_column_names(options: ColumnOptions, view: TableView) -> ColumnOptions:
    """Return `options` with the column names of `view`. Raise InputError for an unknown name."""

    def resolve_names(key: str, names: Sequence[str]) -> tuple[str, ...]:
        return view.resolve_names(names, str(Option(f"data.{key}"))) if names else ()

    resolved = {key: resolve_names(key, getattr(options, key)) for key in _LIST_KEYS}
    for key in _SINGLE_KEYS:
        name = getattr(options, key)
        resolved[key] = resolve_names(key, [] if name is None else [name])
    levels = options.reference.items()
    reference = {resolve_names("reference", [name])[0]: level for name, level in levels}
    resolved["reference"] = tuple(reference)
    for first, second in _EXCLUSIVE_KEYS:
        if shared := set(resolved[first]) & set(resolved[second]):
            name = quote_value(min(shared))
            raise InputError(
                f"Both data.{first} and data.{second} name {name}. Remove it from one."
            )
    return replace(options, **(resolved | {"reference": reference}))  # type: ignore[arg-type]


def get_column_roles(options: ColumnOptions) -> dict[str, str]:
    """Return the role of each non-feature column: the name of the option that lists it."""
    roles = dict.fromkeys(options.drop, "drop")
    roles.update((name, key) for key in _SINGLE_KEYS if (name := getattr(options, key)) is not None)
    if options.strata and options.strata in options.features:
        del roles[options.strata]
    return roles | dict.fromkeys(options.target, "target")


def read_complete(column: Column, decimal: str | None, key: str) -> np.ndarray:
    return require_complete(column, NumberEncoder.read_column(column, decimal), key)


def require_complete(column: Column, values: np.ndarray, key: str) -> np.ndarray:
    """Return `values`, or raise InputError for a NaN, naming the option `key`."""
    if (missing := np.isnan(values)).any():
        raise InputError(
            f"{column} is {key}, so each row needs a number, but it has "
            f"{column.describe_cells(missing)}."
        )
    return values


def read_weights(column: Column, decimal: str | None) -> np.ndarray:
    weight = read_complete(column, decimal, "data.weight")
    if (is_negative := weight < 0).any():
        raise InputError(
            f"{column} has negative weights: {column.describe_cells(is_negative)}. data.weight "
            "must be >= 0."
        )
    return weight
