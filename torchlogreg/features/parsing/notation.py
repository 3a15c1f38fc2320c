"""Text formats that have two conflicting conventions, as 1,234 and 01/02/2024 do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchlogreg.data import arrow
from torchlogreg.data.numeric_text import MAX_TYPO_FRACTION
from torchlogreg.errors import InputError
from torchlogreg.features.column import Column
from torchlogreg.features.options import RULES_VERSION
from torchlogreg.formatting import quote_value

# A convention is inferred if the rows that only it parses outnumber the other's by this ratio.
_MIN_EVIDENCE_RATIO = 10
# From this many ambiguous rows, their common pattern outweighs a single unambiguous cell.
MIN_PATTERN_ROWS = 20


class Readings(NamedTuple):
    """Each distinct value parsed under both conventions; NaN where a convention cannot parse it."""

    first: np.ndarray
    second: np.ndarray

    @property
    def is_parsed(self) -> np.ndarray:
        return ~(np.isnan(self.first) & np.isnan(self.second))

    @property
    def is_ambiguous(self) -> np.ndarray:
        return (self.first < self.second) | (self.first > self.second)


class AmbiguousFormatError(InputError):
    """A column fits both conventions. `fallback` is the one that is safe to assume, if any."""

    fallback: Any = None
    # Whether `fallback` is based on so few cells that they could be typos.
    is_weak: bool = False


@dataclass(frozen=True)
class Notation:
    """A parser with the two `conventions` that correspond to the fields of its `Readings`."""

    parse: Callable[[pa.Array], Readings]
    conventions: tuple[Any, Any]
    # The end of the sentence "... has values such as X, ".
    ambiguity_message: str = ""
    # (ambiguous texts, their row count, unambiguous numbers) -> a near-certain convention or None.
    infer_fallback: Callable[[list[str], int, np.ndarray], Any] = lambda *_: None

    def infer_convention(
        self, column: Column, configured: Any = None, rules_version: int = RULES_VERSION
    ) -> Any:
        """Return `configured`, else the convention that the rows require, else None.

        Raise `AmbiguousFormatError` if the rows need a convention but do not determine it. Under
        `rules_version` 1 the rows override `configured`, and a single cell suffices.
        """
        if configured is not None and rules_version > 1:
            return configured
        first, second = readings = column.parse_values(self.parse)
        if first is second:
            return configured
        counts = column.counts
        first_count = counts[~np.isnan(first) & np.isnan(second)].sum()
        second_count = counts[np.isnan(first) & ~np.isnan(second)].sum()
        inferred = None
        if max(first_count, second_count) > _MIN_EVIDENCE_RATIO * min(first_count, second_count):
            inferred = self.conventions[int(second_count > first_count)]
        indexes = np.flatnonzero(readings.is_ambiguous & (counts > 0))
        row_count = int(counts[indexes].sum())
        may_be_typos = max(first_count, second_count) <= max(1, MAX_TYPO_FRACTION * row_count)
        is_weak = rules_version > 1 and row_count >= MIN_PATTERN_ROWS and may_be_typos
        if inferred is not None and not is_weak:
            return inferred
        if configured is not None or not row_count:
            return configured
        values = arrow.take_rows(column.values, indexes).to_pylist()
        error = self.build_error(column, min(values))
        if is_weak or not second_count:
            unambiguous = first[(first == second) & (counts > 0)]
            error.fallback = self.infer_fallback(values, row_count, unambiguous)
        if error.fallback is None:
            error.fallback, error.is_weak = inferred, True
        raise error

    def build_error(self, column: Column, value: str) -> AmbiguousFormatError:
        message = f"{column} has values such as {quote_value(value)}, {self.ambiguity_message}"
        return AmbiguousFormatError(message)

    def order_readings(self, readings: Readings, convention: Any) -> Readings:
        """Return `readings` with that of `convention` first."""
        return Readings(*readings[::-1]) if convention == self.conventions[1] else readings

    def select_reading(self, readings: Readings, convention: Any) -> np.ndarray:
        """Return each value's reading under `convention`, or under the other if that is NaN."""
        preferred, other = self.order_readings(readings, convention)
        return preferred if preferred is other else np.where(np.isnan(preferred), other, preferred)
