"""One-hot encoding of a category's hash buckets, for columns with too many levels to list."""

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from torchlogreg.features.column import Column
from torchlogreg.features.encoders.base import ColumnEncoder, EncodedColumn, compute_support
from torchlogreg.features.limits import MAX_LEVELS
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.terms import LevelTerms, Terms, Transform
from torchlogreg.formatting import format_count
from torchlogreg.matrix.design import Csr


def needs_hashing(column: Column, options: ColumnOptions) -> bool:
    """Return whether `column` has more distinct values than buckets, or than `MAX_LEVELS`."""
    bits = options.hash_bits
    return bits is not None and bool(np.count_nonzero(column.counts) > min(2**bits, MAX_LEVELS))


class BucketStatistics(NamedTuple):
    """The total weight and the row count of every bucket."""

    weights: np.ndarray
    row_counts: np.ndarray

    def merge(self, other: "BucketStatistics") -> "BucketStatistics":
        return BucketStatistics(self.weights + other.weights, self.row_counts + other.row_counts)


@dataclass(frozen=True)
class HashedCategoryEncoder(ColumnEncoder):
    """A cell's bucket is the low `bits` bits of its key's CRC-32. Only `buckets` have terms."""

    type_name = "hashed category"
    config_keys = "features.hash_bits, data.drop"

    bits: int
    ignore_case: bool
    # In increasing order.
    buckets: list[int]
    # It is not saved.
    min_count: int = field(default=1, kw_only=True, compare=False)

    @classmethod
    def fit(cls, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self:
        assert options.hash_bits
        unfitted = cls(
            column.name,
            options.hash_bits,
            options.ignore_case is not False,
            [],
            missing_values=tuple(options.missing_values or ()),
            min_count=options.min_count or 1,
        )
        return unfitted.apply_statistics(unfitted.compute_statistics(column, weight))

    def compute_statistics(self, column: Column, weight: np.ndarray | None) -> BucketStatistics:
        column = column.mask_values(self.missing_values)
        buckets, totals = self._hash_values(column), (column.sum_weights(weight), column.counts)
        return BucketStatistics(*(np.bincount(buckets, total, 2**self.bits) for total in totals))

    def apply_statistics(self, statistics: BucketStatistics) -> Self:
        buckets = np.flatnonzero(compute_support(*statistics) >= self.min_count)
        return replace(self, buckets=buckets.tolist())

    def encode(self, column: Column) -> EncodedColumn:
        column = column.mask_values(self.missing_values)
        indices = self._term_indexes[self._hash_values(column)].take(column.codes)
        has_term = indices >= 0
        indptr = np.append(0, np.cumsum(has_term)).astype(np.int32)
        return EncodedColumn(sparse=Csr(indptr, indices[has_term], None, len(self.buckets)))

    def find_missing_rows(self, column: Column) -> np.ndarray:
        column = column.mask_values(self.missing_values)
        return np.array([not key for key in column.keys]).take(column.codes)

    def _hash_values(self, column: Column) -> np.ndarray:
        keys = LevelMatcher(self.ignore_case).get_keys(column)
        hashes = np.fromiter(map(zlib.crc32, map(str.encode, keys)), np.int64, len(keys))
        return hashes % 2**self.bits

    @cached_property
    def _term_indexes(self) -> np.ndarray:
        """The term index of every bucket, or -1."""
        indexes = np.full(2**self.bits, -1, np.int32)
        indexes[self.buckets] = np.arange(len(self.buckets))
        return indexes

    @cached_property
    def sparse_terms(self) -> Terms:
        names = [f"#{bucket}" for bucket in self.buckets]
        return Terms(LevelTerms(self.name, Transform.BUCKET, names))

    @property
    def description(self) -> str:
        return f"{len(self.buckets):,} of {format_count(2**self.bits, 'bucket')} in use"
