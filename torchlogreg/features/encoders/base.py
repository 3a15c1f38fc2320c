"""The interface of column encoders, and the types that they return."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from torchlogreg.errors import InputError, Option
from torchlogreg.features.column import Column
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.terms import Terms
from torchlogreg.matrix.design import Csr


class LevelIndexes(NamedTuple):
    """One-hot rows as term `indices` (-1: all zeros). `unseen_rows` score as `frequencies`."""

    indices: np.ndarray
    frequencies: np.ndarray
    unseen_rows: np.ndarray | None


class EncodedColumn(NamedTuple):
    dense: Sequence[np.ndarray | float] = ()
    sparse: LevelIndexes | Csr | None = None


class CellCounts(NamedTuple):
    """The number of non-missing cells, and how many of them are unparsable or an unseen level."""

    filled: int
    unmatched: int


@dataclass(frozen=True)
class ColumnEncoder(ABC):
    """A fitted encoder of one column. A cell's encoding never depends on the other rows."""

    type_name: ClassVar[str]
    # The config keys that override the inferred type.
    config_keys: ClassVar[str]

    name: str
    # The spellings that `data.missing_values` lists.
    missing_values: tuple[str, ...] = field(default=(), kw_only=True)
    # Suppresses the warning for a missing value that has no term. It is not saved.
    expects_missing: bool = field(default=False, kw_only=True, compare=False)

    @classmethod
    @abstractmethod
    def fit(cls, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self: ...

    def refit(self, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self:
        """Fit to other rows, such as a fold's, without inferring the text format again."""
        return self.fit(column, weight, options)

    def count_cells(self, column: Column) -> CellCounts:
        """Count the cells of `column`. An encoder that accepts any cell returns zeros."""
        return CellCounts(0, 0)

    @abstractmethod
    def encode(self, column: Column) -> EncodedColumn: ...

    def validate_column(self, column: Column) -> None:  # noqa: B027
        """Raise InputError if most cells do not fit the type. Do not pass a single partition."""

    def check_range(self, column: Column) -> None:  # noqa: B027
        """Warn if most of `column` lies far outside the training range."""

    def compute_statistics(self, column: Column, weight: np.ndarray | None) -> Any:
        """Return one partition's statistics, which have a `merge` method, or None if unneeded."""
        return None

    def apply_statistics(self, statistics: Any) -> Self:
        """Return the encoder fitted to `statistics`, which are merged over all partitions."""
        return self

    def encode_cell(self, cell: object) -> EncodedColumn | None:
        """Encode a single `cell` by a fast path, or return None if it needs `encode`."""
        return None

    @property
    @abstractmethod
    def description(self) -> str:
        """A short summary of the fit, for the table of column decisions."""

    @property
    def dense_terms(self) -> Terms:
        return Terms()

    @property
    def sparse_terms(self) -> Terms:
        return Terms()

    def find_missing_rows(self, column: Column) -> np.ndarray:
        """Return the mask of the rows that `data.missing` applies to."""
        return np.zeros(len(column), bool)


def compute_support(weights: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return the counts that `features.min_count` applies to. A weight may stand for rows."""
    return np.maximum(weights, row_counts)


def require_no_missing(column: Column, missing: np.ndarray) -> None:
    if missing.any():
        raise InputError(
            f"{column} has missing values: {column.describe_cells(missing)}. Fill them in, or "
            f"train with {Option('data.missing=impute')} or {Option('data.missing=drop')}."
        )
