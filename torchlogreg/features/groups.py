"""Reads the group of each row, and the strata of a survey in which the groups are nested."""

from collections import Counter
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.column import Column
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.keys import sort_keys
from torchlogreg.features.table_view import TableView
from torchlogreg.runtime.partitions import Partitions

# By column name.
Matchers = dict[str, LevelMatcher]


@dataclass(frozen=True)
class Strata:
    # The stratum of each fitted row.
    indexes: np.ndarray
    # The sampling units of each stratum, including those with no fitted row.
    unit_counts: np.ndarray
    # False for the single stratum of a survey without `data.strata`.
    is_declared: bool = True


def read_strata(
    fitted: Partitions[TableView],
    sampled: Partitions[TableView],
    options: ColumnOptions,
    matchers: Matchers,
) -> Strata | None:
    """Return the strata of the rows `fitted`, with unit counts from `sampled`. Collective.

    A survey without `data.strata` has one stratum. Return None if the rows are no survey.
    """
    if (name := options.strata) is None:
        if options.weight_type != "sampling":
            return None
        unit_count = sampled.row_count
        if group := options.group:
            get_keys = matchers[group].get_keys
            keys = sampled.map_reduce(lambda view: set(get_keys(view[group])), set.__ior__)
            unit_count = len(keys - {""})
        return Strata(np.broadcast_to(0, fitted.row_count), np.array([unit_count]), False)
    indexes, key_indexes = _index_levels(fitted.map(itemgetter(name)), matchers[name], "strata")
    counts = _count_units(sampled, name, options.group, matchers)
    return Strata(indexes, np.array([counts[key] for key in key_indexes]))


def nest_groups(
    groups: np.ndarray, strata: Partitions[Column], matcher: LevelMatcher
) -> np.ndarray:
    """Renumber `groups` within `strata`, since a survey may number each stratum's units from 1."""
    indexes = _index_levels(strata, matcher, "strata")[0]
    return np.unique(indexes * (groups.max() + 1) + groups, return_inverse=True)[1]


def _index_levels(
    columns: Partitions[Column], matcher: LevelMatcher, required_option: str | None
) -> tuple[np.ndarray, dict[str, int]]:
    """Return each row's level index, and the index of each key, sorted with the missing key last.

    A missing value is an error if the user set `data.<required_option>`. Collective.
    """
    keys = columns.map_reduce(lambda column: set(matcher.get_keys(column)), set.__ior__)
    key_indexes = {key: index for index, key in enumerate(sort_keys(keys))}

    def read_indexes(column: Column) -> np.ndarray:
        indexes = np.array([key_indexes[key] for key in matcher.get_keys(column)])[column.codes]
        if required_option and (is_missing := indexes == key_indexes[""]).any():
            raise InputError(
                f"{column} is data.{required_option}, so each row needs one, but it has "
                f"{column.describe_cells(is_missing)}."
            )
        return indexes

    return columns.gather_vector(read_indexes), key_indexes


def _count_units(
    views: Partitions[TableView], strata: str, group: str | None, matchers: Matchers
) -> Counter[str]:
    """Count the sampling units per stratum key. Without a `group` column, each row is a unit."""

    def count_rows(view: TableView) -> Counter[str]:
        counts = Counter[str]()
        keys = matchers[strata].get_keys(column := view[strata])
        for key, count in zip(keys, column.counts.tolist(), strict=True):
            counts[key] += count
        return counts

    if group is None:
        return views.map_reduce(count_rows, Counter.__add__)

    def list_units(view: TableView) -> set[tuple[str, str]]:
        outer, inner = view[strata], view[group]
        outer_keys, inner_keys = matchers[strata].get_keys(outer), matchers[group].get_keys(inner)
        pairs = np.unique(outer.codes.astype(np.int64) * len(inner_keys) + inner.codes)
        codes = zip(*np.divmod(pairs, len(inner_keys)), strict=True)
        return {(outer_keys[stratum], inner_keys[unit]) for stratum, unit in codes}

    return Counter(stratum for stratum, unit in views.map_reduce(list_units, set.__ior__) if unit)


def read_groups(
    columns: Partitions[Column], matcher: LevelMatcher, allow_missing: bool = False
) -> np.ndarray:
    """Return each row's group index, in sorted order. Each missing value is a group of its own."""
    groups, key_indexes = _index_levels(columns, matcher, None if allow_missing else "group")
    is_missing = groups == key_indexes[""]
    groups[is_missing] += np.arange(np.count_nonzero(is_missing))
    return groups
