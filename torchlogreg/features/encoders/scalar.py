"""The base class of encoders that yield one number: numbers, booleans, dates and durations."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.column import Column
from torchlogreg.features.encoders.base import CellCounts, ColumnEncoder, EncodedColumn
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.notation import AmbiguousFormatError, Notation, Readings
from torchlogreg.features.terms import Term, Terms
from torchlogreg.matrix.moments import Moments


class ScalarStatistics(NamedTuple):
    """Statistics of the non-missing values of some rows. The defaults describe no rows."""

    missing_count: int
    moments: Moments = Moments()
    minimum: float = np.inf
    maximum: float = -np.inf
    is_binary: bool = True

    def merge(self, other: "ScalarStatistics") -> "ScalarStatistics":
        return ScalarStatistics(
            self.missing_count + other.missing_count,
            self.moments.merge(other.moments),
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.is_binary and other.is_binary,
        )


@dataclass(frozen=True)
class ScalarEncoder(ColumnEncoder):
    """Imputes the training mean, and adds a missing indicator if training had missing values."""

    notation: ClassVar[Notation]
    # The field of `ColumnOptions` that sets the convention, if any.
    option_name: ClassVar[str | None] = None
    # The name of each convention in messages.
    convention_names: ClassVar[dict[Any, str]] = {}
    config_keys: ClassVar[str] = "data.categorical"

    # One of `notation.conventions`, or None if no training cell depended on it.
    convention: Any = None
    mean: float = 0.0
    minimum: float = -np.inf
    maximum: float = np.inf
    is_binary: bool = False
    missing_count: int = 0

    @classmethod
    def get_native_values(cls, column: Column, convention: Any) -> np.ndarray | None:
        """Return a number per row if `column` needs no parsing by `notation`, else None."""
        return None

    @classmethod
    def infer_convention(cls, column: Column, options: ColumnOptions) -> Any:
        """Return the configured or inferred convention, or raise `AmbiguousFormatError`."""
        configured = getattr(options, cls.option_name) if cls.option_name else None
        if cls.get_native_values(column, None) is not None:
            return configured
        return cls.notation.infer_convention(column, configured, options.rules_version)

    @classmethod
    def resolve_convention(cls, column: Column, configured: Any) -> Any:
        """Return `configured`, else the inferred convention, else a safe fallback, else raise."""
        if cls.get_native_values(column, None) is not None:
            return configured
        try:
            return cls.notation.infer_convention(column, configured)
        except AmbiguousFormatError as error:
            if error.fallback is None:
                raise
            return error.fallback

    @classmethod
    def read_column(cls, column: Column, configured: Any) -> np.ndarray:
        """Parse `column` without fitting, under the `configured` or the inferred convention."""
        return cls(column.name, cls.resolve_convention(column, configured)).read_values(column)

    @classmethod
    def fit(cls, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self:
        column = column.mask_values(missing_values := tuple(options.missing_values or ()))
        convention = cls.infer_convention(column, options)
        encoder = cls(column.name, convention, missing_values=missing_values)
        return encoder._fit_format(column, options).refit(column, weight, options)

    def _fit_format(self, column: Column, options: ColumnOptions) -> Self:
        """Return the encoder with its other parsing parameters inferred from `column`."""
        return self

    def refit(self, column: Column, weight: np.ndarray | None, options: ColumnOptions) -> Self:
        statistics = self.compute_statistics(column, weight)
        if not statistics.moments.total_weight:
            cells = column.describe_cells(np.ones(len(column), bool))
            raise InputError(
                f"{column} has no {self.type_name} in its training rows, only {cells}. "
                "Remove it from data.numeric."
            )
        return self.apply_statistics(statistics)

    def compute_statistics(self, column: Column, weight: np.ndarray | None) -> ScalarStatistics:
        values = self.read_values(column)
        if missing_count := int(np.count_nonzero(is_missing := np.isnan(values))):
            values, weight = values[~is_missing], None if weight is None else weight[~is_missing]
        if not len(values):
            return ScalarStatistics(missing_count)
        minimum, maximum = float(values.min()), float(values.max())
        is_binary = {minimum, maximum} <= {0, 1} and bool(((values == 0) | (values == 1)).all())
        mean = minimum if minimum == maximum else float(np.average(values, weights=weight))
        moments = Moments(float(len(values) if weight is None else weight.sum()), mean)
        return ScalarStatistics(missing_count, moments, minimum, maximum, is_binary)

    def apply_statistics(self, statistics: ScalarStatistics) -> Self:
        fields = statistics._asdict()
        return replace(self, mean=fields.pop("moments").mean, **fields)

    def read_values(self, column: Column) -> np.ndarray:
        """Return a float64 per row, with NaN for missing and unparsable cells."""
        column = column.mask_values(self.missing_values)
        values = self.get_native_values(column, self.convention)
        if values is None:
            values = self._parse_values(column).take(column.codes)
        if (is_infinite := np.isinf(values)).any():
            raise InputError(
                f"{column} has infinite values: {column.describe_cells(is_infinite)}. "
                "Replace them with numbers, or with empty cells if they are missing."
            )
        return values

    def _get_readings(self, column: Column) -> Readings:
        return column.parse_values(self.notation.parse)

    def _parse_values(self, column: Column) -> np.ndarray:
        """Return a number for each of `column.values`."""
        readings = self._get_readings(column)
        values = self.notation.select_reading(readings, self.convention)
        if self.convention is None and readings.first is not readings.second:
            is_ambiguous = self._resolve_ambiguity(column, readings, values)
            if len(indexes := np.flatnonzero(is_ambiguous & (column.counts > 0))):
                raise self.notation.build_error(column, column.values[indexes[0]].as_py())
        return values

    def _resolve_ambiguity(
        self, column: Column, readings: Readings, values: np.ndarray
    ) -> np.ndarray:
        """Choose readings into `values` in place. Return the mask of values that stay ambiguous."""
        return readings.is_ambiguous

    def _needs_parsing(self, column: Column) -> bool:
        return self.get_native_values(column, self.convention) is None

    def _classify_values(self, column: Column) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of `column.values` that parse, and that neither parse nor are blank."""
        is_parsed = ~np.isnan(self._parse_values(column))
        return is_parsed, ~is_parsed & ~column.is_blank

    def count_cells(self, column: Column) -> CellCounts:
        column = column.mask_values(self.missing_values)
        if (values := self.get_native_values(column, self.convention)) is not None:
            return CellCounts(int(np.count_nonzero(~np.isnan(values))), 0)
        parsed, unparsed = (int(column.counts[m].sum()) for m in self._classify_values(column))
        return CellCounts(parsed + unparsed, unparsed)

    def validate_column(self, column: Column) -> None:
        column = column.mask_values(self.missing_values)
        if not self._needs_parsing(column):
            return
        is_parsed, is_unparsed = self._classify_values(column)
        parsed, unparsed = column.counts[is_parsed], column.counts[is_unparsed]
        has_many_unparsed_values = np.count_nonzero(unparsed) > max(
            2, int(np.count_nonzero(parsed))
        )
        if has_many_unparsed_values and unparsed.sum() > parsed.sum():
            raise InputError(
                f"{column} should hold {self._content_description}, but most of its cells do not: "
                f"{column.describe_cells(is_unparsed[column.codes])}. "
                "Check that it is the right column, and how it is written."
            )

    def encode(self, column: Column) -> EncodedColumn:
        column = column.mask_values(self.missing_values)
        values = self.read_values(column)
        is_missing = np.isnan(values)
        self._warn_about_other_convention(column, is_missing)
        if is_missing.any():
            has_warned = self._warn_about_unparsed_cells(column, is_missing)
            if not (has_warned or self.missing_count or self.expects_missing):
                message = "but in no row that was fitted. The training mean stands in."
                column.warn_about_rows(is_missing, "is missing in", "row", message)
            values = np.where(is_missing, self.mean, values)
        return EncodedColumn([values, is_missing] if self.missing_count else [values])

    def encode_cell(self, cell: object) -> EncodedColumn | None:
        value = None if self.missing_values else self._parse_cell(cell)
        if value is None or not abs(value - self.mean) <= self._max_deviation:
            return None
        return EncodedColumn((value, *self._zero_indicators))

    @cached_property
    def _zero_indicators(self) -> tuple[int, ...]:
        return (0,) * (len(self.dense_terms) - 1)

    def _parse_cell(self, cell: object) -> float | None:
        return cell if isinstance(cell, int | float) else None

    @property
    def _max_deviation(self) -> float:
        """The distance from the mean beyond which a value is probably in different units."""
        return 10 * (self.maximum - self.minimum)

    @property
    def _content_description(self) -> str:
        """The expected contents, such as "numbers", for messages."""
        return f"{self.type_name}s"

    def find_missing_rows(self, column: Column) -> np.ndarray:
        column = column.mask_values(self.missing_values)
        is_missing = np.isnan(self.read_values(column))
        self._warn_about_unparsed_cells(column, is_missing)
        return is_missing

    def _warn_about_unparsed_cells(self, column: Column, is_missing: np.ndarray) -> bool:
        """Warn about the `is_missing` cells that are not blank, and return whether any exist."""
        if not self._needs_parsing(column):
            return False
        is_unparsed = is_missing & ~column.is_blank.take(column.codes)
        prefix = f"holds {self._content_description}, so"
        column.warn_about_rows(is_unparsed, prefix, "other value", "counted as missing: {}.", 5)
        return bool(is_unparsed.any())

    def _warn_about_other_convention(self, column: Column, is_missing: np.ndarray) -> None:
        name = self.convention_names.get(self.convention)
        if name is None or not self._needs_parsing(column):
            return
        fitted, other = self.notation.order_readings(self._get_readings(column), self.convention)
        if (needs_other := np.isnan(fitted) & ~np.isnan(other)).any():
            message = (
                "that can only be read the other way: {}. Each is read that way, and changes no "
                f"other cell. data.{self.option_name} sets the convention when training."
            )
            mask = needs_other.take(column.codes) & ~is_missing
            column.warn_about_rows(mask, f"is read with {name}, but has", "cell", message)

    @property
    def dense_terms(self) -> Terms:
        indicators = [Term.for_missing_values(self.name)] if self.missing_count else []
        return Terms(Term(self.name, (self.name,)), *indicators)

    @property
    def description(self) -> str:
        suffix = f"; {self.missing_count:,} missing" if self.missing_count else ""
        return self._describe_range() + suffix

    def _describe_range(self) -> str:
        return "0 or 1" if self.is_binary else f"{self.minimum:.6g} to {self.maximum:.6g}"
