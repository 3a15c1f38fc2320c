"""TF-IDF encoding over words, word n-grams and character n-grams."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from torchlogreg.data import arrow
from torchlogreg.features.column import Column
from torchlogreg.features.encoders.base import ColumnEncoder, EncodedColumn, compute_support
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.tokens import CHAR_NGRAM_PREFIX, TokenCounter, sort_tokens
from torchlogreg.features.terms import LevelTerms, Terms, Transform
from torchlogreg.formatting import format_count
from torchlogreg.matrix.design import Csr

# The vocabulary size, and the word count above which merging discards the rarest words.
_MAX_WORDS = 200_000
_MAX_COUNTED_WORDS = 20 * _MAX_WORDS


class WordStatistics(NamedTuple):
    """The total weight and the number of the rows that contain each of `words`."""

    words: pa.Array
    weights: np.ndarray
    row_counts: np.ndarray
    # The weight of all rows, with or without words.
    total_weight: float

    def merge(self, other: "WordStatistics") -> "WordStatistics":
        encoded = pa.concat_arrays([self.words, other.words]).dictionary_encode()
        codes = arrow.copy_to_numpy(encoded.indices, np.intp, 0)
        weights = np.bincount(codes, np.append(self.weights, other.weights))
        row_counts = np.bincount(codes, np.append(self.row_counts, other.row_counts))
        total_weight = self.total_weight + other.total_weight
        merged = WordStatistics(encoded.dictionary, weights, row_counts, total_weight)
        is_too_large = len(weights) > _MAX_COUNTED_WORDS
        return merged.select_most_frequent(_MAX_COUNTED_WORDS // 2) if is_too_large else merged

    def select_most_frequent(self, count: int) -> "WordStatistics":
        """Return the `count` words of greatest weight in sorted order, which also breaks ties."""
        order = sort_tokens(self.words)
        return self.take(order[np.sort(np.argsort(-self.weights[order], kind="stable")[:count])])

    def take(self, indexes: np.ndarray) -> "WordStatistics":
        words, weights = arrow.take_rows(self.words, indexes), self.weights[indexes]
        return WordStatistics(words, weights, self.row_counts[indexes], self.total_weight)


@dataclass(frozen=True)
class TextEncoder(ColumnEncoder):
    """Encodes (1 + log count) times the smoothed inverse document frequency, L2-normalised.

    The character n-grams are normalised separately, as they would otherwise outweigh the words.
    """

    type_name = "text"
    config_keys = "data.categorical, data.drop"

    vocabulary: list[str]
    idf: np.ndarray
    ngrams: tuple[int, ...] = (1, 1)
    char_ngrams: tuple[int, ...] = ()
    # It is not saved.
    min_count: int | None = field(default=None, kw_only=True, compare=False)

    @classmethod
    def fit(cls, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self:
        unfitted = cls(
            column.name,
            [],
            np.empty(0),
            tuple(options.ngrams),
            tuple(options.char_ngrams),
            missing_values=tuple(options.missing_values or ()),
            min_count=options.min_count,
        )
        return unfitted.apply_statistics(unfitted.compute_statistics(column, weight))

    def compute_statistics(self, column: Column, weight: np.ndarray | None) -> WordStatistics:
        column = column.mask_values(self.missing_values)
        counts, words = column.parse_values(TokenCounter(self.ngrams, self.char_ngrams))

        def sum_by_word(totals: np.ndarray) -> np.ndarray:
            entries = np.repeat(totals.astype(np.float64), np.diff(counts.indptr))
            return np.bincount(counts.indices, entries, len(words))

        weights, row_counts = column.sum_weights(weight), sum_by_word(column.counts)
        word_weights = row_counts if weights is column.counts else sum_by_word(weights)
        return WordStatistics(words, word_weights, row_counts, weights.sum())

    def apply_statistics(self, statistics: WordStatistics) -> Self:
        # A word that occurs in one row only overfits it, and lowers its other normalised weights.
        support = compute_support(statistics.weights, statistics.row_counts)
        min_count = self.min_count or (2 if (support >= 2).any() else 1)
        indexes = np.flatnonzero(support >= min_count)
        selected = statistics.take(indexes).select_most_frequent(_MAX_WORDS)
        idf = np.log((1 + selected.total_weight) / (1 + selected.weights)) + 1
        return replace(self, vocabulary=selected.words.to_pylist(), idf=idf)

    @cached_property
    def _word_indexes(self) -> dict[str, int]:
        return dict(zip(self.vocabulary, range(len(self.vocabulary)), strict=True))

    @cached_property
    def _word_count(self) -> int:
        """The number of tokens before the character n-grams."""
        return bisect_left(self.vocabulary, True, key=lambda token: token[:1] == CHAR_NGRAM_PREFIX)

    def encode(self, column: Column) -> EncodedColumn:
        column = column.mask_values(self.missing_values)
        counts, words = column.parse_values(TokenCounter(self.ngrams, self.char_ngrams))
        # Both vocabularies are sorted, so the indices stay in order within each row.
        found = map(self._word_indexes.get, words.to_pylist(), repeat(-1))
        term_indexes = np.fromiter(found, np.int32, len(words))
        counts = counts.take(column.codes)
        assert counts.values is not None
        indices = term_indexes.take(counts.indices)
        known = np.flatnonzero(indices >= 0)
        indptr, indices = known.searchsorted(counts.indptr), indices.take(known)
        values = np.log(counts.values.take(known))
        values += 1
        values *= self.idf.take(indices)
        # The entries that are normalised together share a group.
        groups = np.repeat(2 * np.arange(len(column)), np.diff(indptr))
        if self.char_ngrams:
            groups += indices >= self._word_count
        values /= np.sqrt(np.bincount(groups, values**2)).take(groups)
        dtype = np.int32 if len(indices) < 2**31 else np.int64
        indptr, indices = indptr.astype(dtype), indices.astype(dtype, copy=False)
        return EncodedColumn(sparse=Csr(indptr, indices, values, len(self.vocabulary)))

    @property
    def sparse_terms(self) -> Terms:
        return Terms(LevelTerms(self.name, Transform.TOKEN, self.vocabulary))

    @property
    def description(self) -> str:
        noun = "word" if (self.ngrams, self.char_ngrams) == ((1, 1), ()) else "n-gram"
        return f"TF-IDF over {format_count(len(self.vocabulary), noun)}"
