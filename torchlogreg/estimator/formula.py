"""The estimators' `formula` parameter."""

from dataclasses import replace
from typing import Any

import numpy as np

from torchlogreg.data.frames import as_table, from_frame, is_frame
from torchlogreg.errors import InputError
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.formula.specification import apply_formula, parse_formula
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_view import TableView


def has_intercept(text: str | None) -> bool:
    return text is None or parse_formula(text).has_intercept


def add_formula(options: ColumnOptions, text: str) -> ColumnOptions:
    """Return `options` with the right side of `text`. The target and trials are arguments."""
    return replace(apply_formula(replace(options, formula=text)), target=(), trials=None)


def add_offset(encoder: Encoder | None, X: Any, offset: np.ndarray | None) -> np.ndarray | None:
    """Return `offset` plus the `offset()` terms of the rows `X`."""
    if not (encoder and encoder.has_offset):
        return offset
    terms = encoder.read_offset(X if isinstance(X, TableView) else as_table(X))
    return terms if offset is None else terms + offset


def split_left_side(text: Any, X: Any, y: Any, trials: Any) -> tuple[Any, Any, Any]:
    """Return `X` without the columns on the left side of `text`, and `y` and `trials`.

    Those columns supply `y` and `trials` where they are None.
    """
    if not isinstance(text, str):
        raise InputError(f'formula must be a string such as "y ~ age + sex", not {text!r:.60}.')
    formula = parse_formula(text)
    if y is None and not (formula.targets and is_frame(X)):
        raise InputError("Pass y, or a data frame and a formula whose left side is its column.")
    if not is_frame(X):
        return X, y, trials
    import narwhals as nw

    frame = nw.from_native(X, eager_only=True)
    header = TableView(from_frame(frame.head(1).to_native()))
    if y is None:
        targets = frame.select(header.resolve_names(formula.targets, "formula"))
        y = targets.to_native() if formula.targets[1:] else targets[:, 0].to_native()
        if (is_missing := np.column_stack([c.is_null() for c in targets.iter_columns()])).any():
            y = np.ma.masked_array(np.asarray(y), is_missing)
    if formula.trials and trials is None:
        trials = frame[header.resolve_names([formula.trials], "formula")[0]].to_native()
    left_side = filter(None, map(header.find_name, [*formula.targets, formula.trials or ""]))
    return frame.drop(list(left_side)).to_native(), y, trials
