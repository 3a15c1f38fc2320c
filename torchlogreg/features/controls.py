"""Maps penalty factors and coefficient bounds from column and term names to design columns."""

import math
from collections import defaultdict
from collections.abc import Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any

from torchlogreg.data.column_names import fold_name
from torchlogreg.errors import InputError, Option
from torchlogreg.features.terms import Terms
from torchlogreg.formatting import format_list, quote_value
from torchlogreg.matrix.design import CoefficientConstraints


def resolve_controls(
    terms: Terms, factors: Mapping[str, Any], bounds: Mapping[str, Any], complete: bool = True
) -> CoefficientConstraints:
    """Return the per-column constraints that `factors` and `bounds` give by name.

    A source column's name applies to all its terms, and a term's own entry overrides it. An unknown
    name is an error if `complete`, and is ignored otherwise, as for a fold that lacks a level.
    """
    indexes_by_name: dict[str, list[int]] = defaultdict(list)
    for index, source in enumerate(terms.sources):
        indexes_by_name[source].append(index)
    indexes_by_name.update((name, [*span]) for name, span in terms.formula_columns.items())
    # A numeric column's name selects its value only: its bounds do not suit its missing indicator.
    indexes_by_name.update((term, [index]) for index, term in enumerate(terms.names))
    folded_names = {fold_name(name): name for name in indexes_by_name}

    def resolve_entries(values: Mapping[str, Any], key: str) -> list[tuple[list[int], str, Any]]:
        entries, option = [], Option(f"regularization.{key}")
        for name, value in values.items():
            name = str(name)
            if spelling := name if name in indexes_by_name else folded_names.get(fold_name(name)):
                entries.append(
                    (indexes_by_name[spelling], f"{option} for {quote_value(name)}", value)
                )
            elif complete:
                matches = get_close_matches(name, list(indexes_by_name)[:5000], n=1)
                hint = f"It has {format_list(list(indexes_by_name), 12)}."
                hint = f"Did you mean {quote_value(matches[0])}?" if matches else hint
                raise InputError(
                    f"{option} names {quote_value(name)}, which is no column or term of "
                    f"the model. {hint}"
                )
        return sorted(entries, key=lambda entry: -len(entry[0]))

    constraints = CoefficientConstraints.create_default(len(terms))
    for columns, setting, factor in resolve_entries(factors, "factors"):
        if not (isinstance(factor, Real) and 0 <= float(factor) < math.inf):
            raise InputError(f"{setting} must be a finite number, 0 or more, not {factor!r}.")
        constraints.penalty_factors[columns] = factor
    for columns, setting, pair in resolve_entries(bounds, "bounds"):
        constraints.lower[columns], constraints.upper[columns] = _parse_bounds(pair, setting)
    return constraints


def _parse_bounds(pair: Any, setting: str) -> tuple[float, float]:
    try:
        low, high = [pair] if isinstance(pair, str) else list(pair)
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
    except (TypeError, ValueError):
        raise InputError(
            f"{setting} must be [lowest, highest], with null for none, not {pair!r}."
        ) from None
    if not low <= high or low == math.inf or high == -math.inf:
        raise InputError(
            f"{setting} is [{low:g}, {high:g}], which no coefficient can meet. Give the lowest "
            "first."
        )
    return low, high
