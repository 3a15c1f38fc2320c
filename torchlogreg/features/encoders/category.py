"""One-hot encoding of categorical columns, and the ordering and lookup of levels."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from torchlogreg.errors import InputError, InputWarning, Option, is_warning_suppressed
from torchlogreg.features.column import Column
from torchlogreg.features.encoders.base import (
    CellCounts,
    ColumnEncoder,
    EncodedColumn,
    LevelIndexes,
    compute_support,
)
from torchlogreg.features.limits import MAX_LEVELS
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.codes import require_unambiguous_tokens
from torchlogreg.features.parsing.keys import (
    BOOLEAN_WORDS,
    find_boolean_synonyms,
    is_number,
    sort_keys,
)
from torchlogreg.features.terms import LevelTerms, Terms, Transform
from torchlogreg.formatting import format_count, format_list, quote_value

_UNSEEN = -2
_POOLED_LEVEL = "(rare)"
# A leading zero, or a trailing zero after other decimals, is part of a code: 02134, 250.10.
_SIGNIFICANT_ZERO = re.compile(r"0\d{2,}|\d*\.\d*[1-9]0+")
# With more levels, near matches occur by chance, and the pair count grows quadratically.
_MAX_SPELL_CHECK_LEVELS = 200
_MIN_LENGTH, _MAX_LENGTH = 5, 100
_MAX_RARE_COUNT, _MIN_COUNT_RATIO = 2, 10


@dataclass(frozen=True)
class CategoryEncoder(ColumnEncoder):
    """Missing values are the level "". The level at `reference_index`, if any, has no term."""

    type_name = "category"
    config_keys = "data.numeric, data.text"

    levels: list[str]
    frequencies: np.ndarray
    reference_index: int | None
    matcher: LevelMatcher = LevelMatcher()
    # The level of every cell that matches no other, if `features.min_count` pooled any levels.
    pooled_index: int | None = None

    @classmethod
    def fit(cls, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self:
        column = column.mask_values(options.missing_values)
        if (level_count := np.count_nonzero(column.counts)) > MAX_LEVELS:
            raise InputError(
                f"{column} has {level_count:,} levels; the limit is {MAX_LEVELS:,}. Hash it with "
                f"{Option('features.hash_bits')}=20, or leave it out with {Option('data.drop')}."
            )
        if options.missing == "error":
            require_unambiguous_tokens(column, options)
        missing_values = tuple(options.missing_values or ())
        matcher = LevelMatcher.fit(column, options)
        unfitted = cls(column.name, [], np.empty(0), None, matcher, missing_values=missing_values)
        return unfitted._fit_levels(column, weight, options)

    def refit(self, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self:
        options = replace(options, drop_reference=self.reference_index is not None)
        return self._fit_levels(column.mask_values(self.missing_values), weight, options)

    def _fit_levels(
        self, column: Column, weight: np.ndarray | None, options: ColumnOptions
    ) -> Self:
        keys = self.matcher.get_keys(column)
        labels, indexes = list_levels(column, keys, self.matcher, options)
        levels, pooled_index = list(labels.values()), None
        level_indexes = np.array([indexes.get(key, 0) for key in keys])
        if options.min_count:
            sums = column.sum_weights(weight), column.counts
            support = compute_support(*(np.bincount(level_indexes, x, len(levels)) for x in sums))
            levels, new_indexes, pooled_index = _pool_levels(levels, support < options.min_count)
            level_indexes = new_indexes[level_indexes]
            pairs = zip(indexes, new_indexes[list(indexes.values())].tolist(), strict=True)
            indexes = {key: index for key, index in pairs if index != pooled_index}
        totals = np.bincount(level_indexes, column.sum_weights(weight), len(levels))
        if column.declared_levels is None:
            _warn_about_misspellings(column, levels, np.bincount(level_indexes, column.counts))
        reference = 0
        if column.name in options.reference:
            label = options.reference[column.name]
            if (reference := find_level(label, indexes, self.matcher)) < 0:
                raise InputError(
                    f"{Option('data.reference')} asks for {quote_value(label)}, but the training "
                    f"rows of {quote_value(column.name)} hold only {format_list(levels, 10)}."
                )
        index = reference if options.drop_reference else None
        frequencies = totals / totals.sum()
        return replace(
            self,
            levels=levels,
            frequencies=frequencies,
            reference_index=index,
            pooled_index=pooled_index,
        )

    @cached_property
    def _term_indexes(self) -> dict[str, int]:
        """The term index of each key; -1 for the reference level."""
        keys = self.matcher.compute_level_keys(self.levels)
        indexes = {} if self.reference_index is None else {keys.pop(self.reference_index): -1}
        indexes.update(zip(keys, range(len(keys)), strict=True))
        boolean_indexes = {BOOLEAN_WORDS.get(key): index for key, index in indexes.items() if key}
        if set(boolean_indexes) == {True, False} and len(indexes) - ("" in indexes) == 2:
            # A yes/no column may be supplied at prediction as True/False or 1/0.
            return {word: boolean_indexes[value] for word, value in BOOLEAN_WORDS.items()} | indexes
        if "yes" in indexes and "no" in indexes:
            return {"y": indexes["yes"], "n": indexes["no"]} | indexes
        return indexes

    def get_level_indexes(self) -> dict[str, int]:
        """Return the index in `levels` of each key that `matcher` can give a trained level."""
        indexes = [i for i in range(len(self.levels)) if i != self.reference_index]
        indexes.append(self.reference_index or 0)
        return {key: indexes[term_index] for key, term_index in self._term_indexes.items()}

    @cached_property
    def _term_frequencies(self) -> np.ndarray:
        index = self.reference_index
        return self.frequencies if index is None else np.delete(self.frequencies, index)

    def _get_term_indexes(self, column: Column) -> np.ndarray:
        """Return the term index of each of `column.values`, or `_UNSEEN`."""
        indexes, keys = self._term_indexes, self.matcher.get_keys(column)
        default = self._default_term_index
        return np.array([indexes.get(key, default) for key in keys], np.int32)

    @cached_property
    def _default_term_index(self) -> int:
        index, reference = self.pooled_index, self.reference_index
        if index is None:
            return _UNSEEN
        return -1 if index == reference else index - (reference is not None and index > reference)

    def count_cells(self, column: Column) -> CellCounts:
        column = column.mask_values(self.missing_values)
        filled = np.where(self._find_missing_values(column), 0, column.counts)
        is_unseen = self._get_term_indexes(column) == _UNSEEN
        return CellCounts(int(filled.sum()), int(filled[is_unseen].sum()))

    def encode(self, column: Column) -> EncodedColumn:
        column = column.mask_values(self.missing_values)
        indices = self._get_term_indexes(column).take(column.codes)
        is_unseen = indices == _UNSEEN
        unseen_rows = None
        if is_unseen.any():
            unseen_rows = np.flatnonzero(is_unseen)
            indices[unseen_rows] = -1
            if self.expects_missing:
                is_unseen &= ~self.find_missing_rows(column)
            message = (
                "with a level not seen in training: {}. "
                "Such a row scores as the training mix of that column."
            )
            column.warn_about_rows(is_unseen, "has", "row", message)
        return EncodedColumn((), LevelIndexes(indices, self._term_frequencies, unseen_rows))

    def encode_cell(self, cell: object) -> EncodedColumn | None:
        has_fast_path = isinstance(cell, str | int) and not self.missing_values
        # Arrow formats a boolean in lower case.
        text = str(cell).lower() if isinstance(cell, bool) else cell
        key = self.matcher.get_key(text) if has_fast_path else ""
        index = self._term_indexes.get(key)
        if index is None and self.pooled_index is not None:
            index = self._default_term_index
        # Only `encode` warns about an unseen level.
        if not key or (index is None and not is_warning_suppressed((self.name, "has", "row"))):
            return None
        indices = np.array([-1 if index is None else index], np.int32)
        unseen_rows = np.zeros(1, np.intp) if index is None else None
        return EncodedColumn((), LevelIndexes(indices, self._term_frequencies, unseen_rows))

    def find_missing_rows(self, column: Column) -> np.ndarray:
        column = column.mask_values(self.missing_values)
        return self._find_missing_values(column).take(column.codes)

    def _find_missing_values(self, column: Column) -> np.ndarray:
        return np.array([not key for key in self.matcher.get_keys(column)])

    @property
    def sparse_terms(self) -> Terms:
        levels = [level for i, level in enumerate(self.levels) if i != self.reference_index]
        return Terms(LevelTerms(self.name, Transform.LEVEL, levels))

    @property
    def description(self) -> str:
        summary = format_count(len(self.levels), "level") + " with missing" * (not self.levels[-1])
        if self.reference_index is None:
            return summary
        return f"{summary}; reference {self.levels[self.reference_index]}"


def _pool_levels(
    levels: list[str], is_rare: np.ndarray
) -> tuple[list[str], np.ndarray, int | None]:
    """Merge the rare `levels` other than "" into one, which precedes "".

    Return the new levels, the new index of each old level, and the pooled level's index.
    """
    has_missing = not levels[-1]
    is_rare[-1] &= not has_missing
    if not is_rare.any():
        return levels, np.arange(len(levels)), None
    is_rare |= [level.casefold().rstrip(".,;") == _POOLED_LEVEL for level in levels]
    kept = [level for level in compress(levels, ~is_rare) if level]
    new_indexes = np.where(is_rare, len(kept), np.cumsum(~is_rare) - 1)
    new_indexes[-1] += has_missing
    return [*kept, _POOLED_LEVEL, *[""] * has_missing], new_indexes, len(kept)


def list_levels(
    column: Column, keys: Sequence[str], matcher: LevelMatcher, options: ColumnOptions
) -> tuple[dict[str, str], dict[str, int]]:
    """Return the ordered levels as {key: label}, and the level index of every key that occurs.

    `keys` has one key for each of `column.values`. The missing level, "", is last.
    """
    spellings = column.get_spellings(keys)
    declared = column.declared_levels if options.rules_version > 1 else None
    aliases = {} if declared and declared.ordered else find_boolean_synonyms(spellings)
    ordered = sort_keys(spellings.keys() - aliases.keys())
    if declared:
        ranks = {matcher.get_key(level): rank for rank, level in enumerate(declared.levels)}
        ordered.sort(key=lambda key: (not key, ranks.get(key, len(declared.levels))))
    numbers = list(filter(is_number, ordered))
    labels = {key: key and spellings[key] for key in ordered}
    has_words = len(numbers) < len(ordered) - ("" in labels)
    has_codes = has_words or any(_SIGNIFICANT_ZERO.fullmatch(spellings[key]) for key in numbers)
    if options.rules_version == 1 or not has_codes:
        labels.update(zip(numbers, numbers, strict=True))
    indexes = {key: index for index, key in enumerate(ordered)}
    return labels, indexes | {key: indexes[canonical] for key, canonical in aliases.items()}


def find_level(label: object, indexes: Mapping[str, int], matcher: LevelMatcher) -> int:
    """Return the index of the level `label`, or -1. It may be a boolean, as YAML parses `no`."""
    key = matcher.get_key(label)
    value = BOOLEAN_WORDS.get(key.casefold())
    if key not in indexes and value is not None and key.isalpha():
        words = (level for level in indexes if isinstance(label, bool) or len(level) > 1)
        key = next((word for word in words if BOOLEAN_WORDS.get(word.casefold()) is value), key)
    return indexes.get(key, -1)


def _warn_about_misspellings(column: Column, levels: Sequence[str], counts: np.ndarray) -> None:
    """Warn of rare `levels` one edit from a frequent one. Never merge: Iceland is not Ireland."""
    if len(levels) > _MAX_SPELL_CHECK_LEVELS or counts.min() > _MAX_RARE_COUNT:
        return
    words = [
        (level, count)
        for level, count in zip(levels, counts.tolist(), strict=True)
        if _MIN_LENGTH <= len(level) <= _MAX_LENGTH and not any(map(str.isdigit, level))
    ]
    pairs = [
        f"{quote_value(rare)} and {quote_value(frequent)}"
        for rare, rare_count in words
        if rare_count <= _MAX_RARE_COUNT
        for frequent, count in words
        if count >= _MIN_COUNT_RATIO * rare_count and _differ_by_one_edit(rare, frequent)
    ]
    if pairs:
        warnings.warn(
            f"{column} has a rare level that is one character from a frequent one: "
            f"{'; '.join(pairs[:5])}. They are separate levels; correct the cells if they are one.",
            InputWarning,
            stacklevel=2,
        )


def _differ_by_one_edit(first: str, second: str) -> bool:
    """Return whether one insertion, deletion, substitution or adjacent swap equates the texts."""
    first, second = first.casefold(), second.casefold()
    while first and first[0] == second[:1]:
        first, second = first[1:], second[1:]
    edits = first[1:], second[:1] + first, second[:1] + first[1:], first[1::-1] + first[2:]
    return first != second and second in edits
