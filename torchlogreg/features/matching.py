"""`LevelMatcher`: decides from the training rows which strings of a column are one level."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from torchlogreg.data import arrow
from torchlogreg.features.column import Column
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.codes import find_literal_tokens, is_code_column
from torchlogreg.features.parsing.keys import BOOLEAN_WORDS, compute_key, compute_keys, is_number

_PUNCTUATION = (".", ",", ";")
_WORD = re.compile(r"[^\W\d_]{3}")
_SHORT_WORDS = {*BOOLEAN_WORDS, "m", "f", "ok"}
# An upper-case letter after a lower-case one, or two before one: aBc, abC, ABc.
_IRREGULAR_CASE = "[a-z][A-Z]|[A-Z]{2}[a-z]"
_ALPHANUMERIC_CODE = r"^[A-Za-z]{1,3}-?\d[\w.-]*$"


@dataclass(frozen=True)
class LevelMatcher:
    """Maps each cell to a key. Cells with equal keys are one level, and the key "" is missing.

    The default key is `compute_key`. Each of `exact_spellings` is its own key instead, because
    `compute_key` would merge it with another level or treat it as missing.
    """

    ignore_case: bool = True
    ignore_punctuation: bool = False
    exact_spellings: tuple[str, ...] = ()

    @classmethod
    def fit(cls, column: Column, options: ColumnOptions) -> "LevelMatcher":
        if options.rules_version == 1:
            return cls()
        is_ordered = bool(column.declared_levels and column.declared_levels.ordered)
        matcher = cls(ignore_punctuation=not is_ordered)
        if column.is_numeric:
            return matcher
        groups = matcher._group_spellings(column)
        ignore_case = options.ignore_case
        if ignore_case is None and _is_case_sensitive(column, groups.values()):
            ignore_case = False
        exact = list(find_literal_tokens(column, options).spellings)
        numbers = [group for key, group in groups.items() if is_number(key)]
        if numbers and _has_code_values(column, options):
            exact += [spelling for group in numbers for spelling in group]
        if ignore_case is None:
            exact += matcher._find_distinct_cases(column, groups, merge_words=not is_ordered)
        return replace(
            matcher, ignore_case=ignore_case is not False, exact_spellings=tuple(sorted(exact))
        )

    @classmethod
    def from_labels(cls, labels: Iterable[object]) -> "LevelMatcher":
        """Return a matcher under which `labels` are all distinct and none is missing."""
        groups = defaultdict(list)
        for label in labels:
            groups[compute_key(label)].append(cls()._normalize(label))
        exact = (text for key, group in groups.items() for text in group if group[1:] or not key)
        return cls(exact_spellings=tuple(sorted(filter(None, exact))))

    def get_key(self, value: object) -> str:
        key = self._strip_punctuation(compute_key(value))
        return self._refine_key(key, value) if self.exact_spellings or not self.ignore_case else key

    def is_exact_key(self, key: str) -> bool:
        """Return whether `key` matches only its own spelling, and no other case or notation."""
        coarse_key = self._strip_punctuation(compute_key(key))
        return not coarse_key or self._keeps_spelling(coarse_key)

    def get_keys(self, column: Column) -> list[str]:
        """Return the key of each of `column.values`."""
        return self._refine_keys(self._get_coarse_keys(column), column.values)

    def compute_level_keys(self, levels: Sequence[str]) -> list[str]:
        values = arrow.make_large_strings(*levels)
        return self._refine_keys(self._strip_keys(compute_keys(values)), values)

    def _refine_keys(self, keys: list[str], values: pa.Array) -> list[str]:
        if self.ignore_case and not self.exact_spellings:
            return keys
        return list(map(self._refine_key, keys, values.to_pylist()))

    def _refine_key(self, key: str, value: object) -> str:
        if not key:
            spelling = self._normalize(value)
            return spelling if spelling in self._literal_tokens else ""
        return self._normalize(value) if self._keeps_spelling(key) else key

    def _keeps_spelling(self, key: str) -> bool:
        return key in self._split_keys or not (self.ignore_case or is_number(key))

    @cached_property
    def _literal_tokens(self) -> frozenset[str]:
        return frozenset(text for text in self.exact_spellings if not compute_key(text))

    @cached_property
    def _split_keys(self) -> frozenset[str]:
        return frozenset(map(compute_key, self.exact_spellings))

    def _get_coarse_keys(self, column: Column) -> list[str]:
        return self._strip_keys(column.keys)

    def _strip_keys(self, keys: list[str]) -> list[str]:
        # One search of the joined keys is much faster than a loop.
        joined = "\n".join(keys) + "\n" if self.ignore_punctuation else ""
        if not any(f"{mark}\n" in joined for mark in _PUNCTUATION):
            return keys
        return list(map(self._strip_punctuation, keys))

    def _normalize(self, value: object) -> str:
        return self._strip_punctuation(" ".join(unicodedata.normalize("NFKC", str(value)).split()))

    def _strip_punctuation(self, text: str) -> str:
        if not (self.ignore_punctuation and text.endswith(_PUNCTUATION)):
            return text
        stem = text.rstrip(".,;")
        return stem if stem[-1:].isalpha() and compute_key(stem) else text

    def _group_spellings(self, column: Column) -> dict[str, set[str]]:
        """Return the spellings of each key that has several in the rows of `column`."""
        keys = self._get_coarse_keys(column)
        if len(set(keys)) - 1 == len(keys) - keys.count(""):
            return {}
        used_codes = np.flatnonzero(column.counts).tolist()
        last_codes = {keys[code]: code for code in used_codes}
        repeated = {keys[code] for code in used_codes if last_codes[keys[code]] != code} - {""}
        codes = np.array([code for code in used_codes if keys[code] in repeated], np.int64)
        groups = defaultdict(set)
        for code, text in zip(
            codes, arrow.take_rows(column.values, codes).to_pylist(), strict=True
        ):
            groups[keys[code]].add(self._normalize(text))
        return {key: group for key, group in groups.items() if len(group) > 1}

    def _find_distinct_cases(
        self, column: Column, groups: dict[str, set[str]], merge_words: bool
    ) -> set[str]:
        """Return the spellings whose case carries meaning, such as AA, Aa and aa."""
        variants = {key for key in groups if not is_number(key)}
        if not variants:
            return set()
        keys, used_codes = self._get_coarse_keys(column), np.flatnonzero(column.counts)
        is_only_level = len({keys[code] for code in used_codes} - {""}) == 1
        if not merge_words or (is_only_level and not any(map(_is_response_word, variants))):
            return set().union(*(groups[key] for key in variants))
        if all(_WORD.search(key) or key in _SHORT_WORDS for key in variants):
            return set()
        # If A and a are distinct levels, so are F and f, and an unseen b does not match B.
        texts = arrow.take_rows(column.values, used_codes).to_pylist()
        return {
            self._normalize(text)
            for key, text in zip((keys[code] for code in used_codes), texts, strict=True)
            if key and not (is_number(key) or _WORD.search(key) or _is_response_word(key))
        }


def _has_code_values(column: Column, options: ColumnOptions) -> bool:
    """Return whether numerically equal spellings, such as 250.1 and 250.10, are distinct levels."""
    if column.name in options.categorical or column.declared_levels is not None:
        return True
    return is_code_column(column) or bool(
        column.counts[arrow.match_regex(column.values, _ALPHANUMERIC_CODE)].any()
    )


def _is_response_word(key: str) -> bool:
    return len(key) > 1 and key in _SHORT_WORDS


def _is_case_sensitive(column: Column, groups: Collection[set[str]]) -> bool:
    """Return whether many values have irregular case. A few CamelCase names do not suffice."""
    used_codes = np.flatnonzero(column.counts[:-1])
    if len(used_codes) < 4:
        return False
    is_irregular = arrow.match_regex(arrow.take_rows(column.values, used_codes), _IRREGULAR_CASE)
    counts = column.counts[used_codes]
    if 4 * is_irregular.sum() < len(used_codes) or 5 * counts[is_irregular].sum() < counts.sum():
        return False
    irregular = set(arrow.take_rows(column.values, used_codes[is_irregular]).to_pylist())
    return len(irregular) >= 20 or any(len(group & irregular) > 1 for group in groups)
