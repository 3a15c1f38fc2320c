"""Binomial targets: expands a row of several trials to a weighted non-event and event."""

from dataclasses import dataclass, replace

import numpy as np

from torchlogreg.data.arrow import from_numpy
from torchlogreg.errors import InputError
from torchlogreg.features.encoders import NumberEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.roles import read_complete, read_weights
from torchlogreg.features.table_view import TableView


def compute_event_proportions(
    events: np.ndarray, trials: np.ndarray, are_counts: bool
) -> np.ndarray:
    """Return `events`, divided by `trials` if they `are_counts`, with NaN where invalid."""
    if are_counts:
        with np.errstate(divide="ignore", invalid="ignore"):
            events = np.where((trials == 0) & (events == 0), 0, events / trials)
    is_valid = (events >= 0) & (events <= 1) & (trials >= 0) & np.isfinite(trials)
    return np.where(is_valid, events, np.nan)


def are_whole_numbers(events: np.ndarray) -> bool:
    return not (events % 1 > 0).any()


def expand_outcomes(
    proportions: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the source row, outcome (0 or 1) and weight of each outcome with positive weight."""
    weights = np.column_stack([weight * (1 - proportions), weight * proportions]).ravel()
    indexes = np.flatnonzero(weights > 0)
    return indexes // 2, indexes % 2, weights[indexes]


@dataclass(frozen=True)
class Trials:
    """The `column` of trial counts, and whether the target is an event count or a proportion."""

    column: str
    target_is_count: bool

    @classmethod
    def find(cls, view: TableView, options: ColumnOptions) -> "Trials | None":
        """Return `data.trials` or, as in R, `data.weight` if the target holds proportions."""
        name = options.trials or options.weight
        if name is None:
            return None
        if options.trials and len(options.target) > 1:
            raise InputError("data.trials needs one target column, of counts or proportions.")
        target = view[options.target[0]]
        if options.trials:
            return cls(name, are_whole_numbers(NumberEncoder.read_column(target, options.decimal)))
        proportions = target.numbers
        if proportions is None or len(options.target) > 1 or target.name in options.categorical:
            return None
        out_of_range = (proportions < 0) | (proportions > 1)
        is_proportion = not (are_whole_numbers(proportions) or out_of_range.any())
        return cls(name, target_is_count=False) if is_proportion else None

    def read_proportions(
        self, view: TableView, target: str, decimal: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's event proportion (NaN if its target is missing) and trial count."""
        column = view[target]
        events = NumberEncoder.read_column(column, decimal)
        trials = read_complete(view[self.column], decimal, "data.trials")
        proportions = compute_event_proportions(events, trials, self.target_is_count)
        if (is_invalid := np.isnan(proportions) & ~np.isnan(events)).any():
            raise InputError(
                f"{column} must hold whole counts from 0 to {self.column}, or proportions from 0 "
                f"to 1, but it has {column.describe_cells(is_invalid)}."
            )
        return proportions, trials

    def expand(self, view: TableView, options: ColumnOptions) -> TableView:
        """Return a row per outcome, with a 0/1 target and the weight in the trials column."""
        target = view.resolve_names(options.target, "data.target")[0]
        proportions, weight = self.read_proportions(view, target, options.decimal)
        if options.trials and options.weight and view.find_name(options.weight):
            weight = weight * read_weights(view[options.weight], options.decimal)
        # A row with a missing target is kept once, so that it is counted when it is dropped.
        rows, outcome, weight = expand_outcomes(np.nan_to_num(proportions), weight)
        labels = np.where(np.isnan(proportions[rows]), np.nan, outcome)
        table = view.table.take(rows)
        columns = table.columns
        (trials_name,) = view.resolve_names([self.column], "data.trials")
        for name, values in (target, labels), (trials_name, weight):
            if name not in view.names:
                raise InputError("data.trials needs a table with named columns, not a matrix.")
            columns = columns.set_column(view.names[name], name, from_numpy(values))
        return TableView(replace(table, columns=columns))

    def adapt_options(self, options: ColumnOptions) -> ColumnOptions:
        """Return `options` for the result of `expand`, whose trials column holds the weights."""
        merged_weight = [options.weight] if options.trials and options.weight else []
        return replace(
            options,
            weight=self.column,
            trials=None,
            drop=[*options.drop, *merged_weight],
            has_expanded_trials=True,
        )
