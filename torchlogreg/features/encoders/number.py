"""Encoders of numeric and boolean columns."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.errors import InputWarning, warn_once
from torchlogreg.features.column import Column
from torchlogreg.features.encoders.base import EncodedColumn
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing import numbers
from torchlogreg.features.parsing.keys import BOOLEAN_WORDS, compute_keys
from torchlogreg.features.parsing.notation import Notation, Readings
from torchlogreg.features.terms import LevelTerms, Terms, Transform
from torchlogreg.formatting import format_list


@dataclass(frozen=True)
class NumberEncoder(ScalarEncoder):
    """Encodes a column of numbers, parsing text such as 1,250, $3, 12% or <5.

    `convention` is the decimal mark: 1,250 is 1250 under "." and 1.25 under ",".
    """

    type_name = "number"
    notation = numbers.NUMBERS
    option_name = "decimal"
    convention_names = {".": "a decimal point", ",": "a decimal comma"}

    # A cell with another currency or a percent sign is unparsable. None accepts any.
    unit: str | None = None
    # The censored values that have an indicator. None makes censored cells unparsable.
    bounds: tuple[numbers.CensoringBound, ...] | None = None
    # In a column with thousands separators, 1,25 is a typo if no training value is that small:
    # a cell that only the other mark can read is unparsable from 1 up to this magnitude.
    typo_limit: float = 0.0

    @classmethod
    def get_native_values(cls, column: Column, convention: Any) -> np.ndarray | None:
        is_plain_text = column.numbers is not None and not column.is_numeric
        if convention == "," and is_plain_text and column.cells.has_period:
            return None
        return column.numbers

    @classmethod
    def infer_convention(cls, column: Column, options: ColumnOptions) -> Any:
        # Under rules_version 1, plain fractions override data.decimal.
        if options.rules_version == 1 and options.decimal and _has_plain_fractions(column):
            return "."
        return super().infer_convention(column, options)

    @classmethod
    def resolve_decimal_mark(cls, column: Column, configured: str | None) -> str | None:
        """Return a decimal mark for all partitions, since one with only 1.250 and 3 needs it."""
        mark = cls.resolve_convention(column, configured)
        return mark or ("." if _has_plain_fractions(column) else None)

    @classmethod
    def read_cells(cls, column: Column, convention: str | None) -> np.ndarray:
        """Parse `column` under `convention`, without fitting and without inference across rows."""
        return cls(column.name, convention).read_values(column)

    def _fit_format(self, column: Column, options: ColumnOptions) -> Self:
        if options.rules_version == 1:
            return self
        encoder = replace(self, bounds=())
        if not self._needs_parsing(column):
            return encoder
        readings = encoder._get_readings(column)
        unit = numbers.infer_unit(column, readings.is_parsed)
        encoder = replace(encoder, unit=unit, typo_limit=self._find_typo_limit(column))
        if self.convention is None and readings.is_ambiguous[column.counts > 0].any():
            # Only censored cells are ambiguous, as <1,000 is.
            encoder = replace(encoder, convention=".")
        if not _has_unparsable_values(column):
            return encoder
        return replace(encoder, bounds=numbers.find_bounds(column, encoder._parse_values(column)))

    def _find_typo_limit(self, column: Column) -> float:
        """Return the least non-zero magnitude, at most 1000; 0 without thousands separators."""
        if self.convention is None:
            return 0.0
        separator = "," if self.convention == "." else "."
        if separator == "." and not column.cells.has_period:
            return 0.0
        readings = self.notation.order_readings(self._get_readings(column), self.convention)
        magnitudes = np.where(column.counts > 0, abs(readings.first), np.nan)
        is_grouped = arrow.to_mask(pc.match_substring(column.values, separator)) & (magnitudes > 0)
        return float(magnitudes[magnitudes > 0].min(initial=1000)) if is_grouped.any() else 0.0

    def _get_readings(self, column: Column) -> Readings:
        readings = super()._get_readings(column)
        if self.bounds is None or not _has_unparsable_values(column):
            return readings
        return Readings(*np.fmin(readings, column.parse_values(numbers.parse_censoring).bounds))

    def _parse_values(self, column: Column) -> np.ndarray:
        values = super()._parse_values(column)
        if self.typo_limit:
            readings = self.notation.order_readings(self._get_readings(column), self.convention)
            is_small = (abs(values) >= 1) & (abs(values) < self.typo_limit)
            values[np.isnan(readings.first) & is_small] = np.nan
        if self.unit:
            values[numbers.find_other_units(column, self.unit)] = np.nan
        return values

    def _resolve_ambiguity(
        self, column: Column, readings: Readings, values: np.ndarray
    ) -> np.ndarray:
        """Read 1.234 as a fraction, and 1,234 as the one reading near the training mean, if any."""
        if not (is_ambiguous := readings.is_ambiguous).any():
            return is_ambiguous
        is_ambiguous &= arrow.to_mask(pc.match_substring(column.values, ","))
        fits_point, fits_comma = np.abs(np.subtract(readings, self.mean)) <= self._max_deviation
        np.copyto(values, readings.second, where=is_ambiguous & fits_comma)
        return is_ambiguous & (fits_point == fits_comma)

    def check_range(self, column: Column) -> None:
        column = column.mask_values(self.missing_values)
        values = self.get_native_values(column, self.convention)
        values = self.read_values(column) if values is None else values
        limit = self._max_deviation
        # Test the first row first, so that the common case needs no pass over the others.
        is_first_outlier = limit and len(values) and limit < abs(values[0] - self.mean) < np.inf
        if is_first_outlier and np.median(np.nan_to_num(abs(values - self.mean))) > limit:
            message = (
                f"{column} lies far outside its training range, {self.minimum:.6g} to "
                f"{self.maximum:.6g}. Check the units."
            )
            warn_once((self.name, "range"), InputWarning(message))

    def encode(self, column: Column) -> EncodedColumn:
        column = column.mask_values(self.missing_values)
        encoded = super().encode(column)
        values = np.asarray(encoded.dense[0])
        if column.numbers is None:
            is_percent = column.parse_values(numbers.find_percentages).take(column.codes)
            if is_percent.any():
                lacks_sign = ~is_percent & (abs(values) > 1) & (values != self.mean)
                prefix = "mixes percentages, read as fractions, with"
                message = "without the sign: {}. Check the units."
                column.warn_about_rows(lacks_sign, prefix, "number", message)
        if not self.bounds:
            return encoded
        return EncodedColumn([*encoded.dense, *numbers.encode_bounds(column, self.bounds, values)])

    @property
    def dense_terms(self) -> Terms:
        terms = super().dense_terms
        if not self.bounds:
            return terms
        labels = [bound.label for bound in self.bounds]
        return Terms(*terms.runs, LevelTerms(self.name, Transform.BOUND, labels))

    @property
    def _content_description(self) -> str:
        return f"numbers in {self.unit}" if self.unit else "numbers"

    def _describe_range(self) -> str:
        description = super()._describe_range()
        if self.convention == ",":
            description += "; decimal comma"
        elif self.typo_limit:
            description += "; commas separate thousands"
        if self.bounds:
            description += f"; bounds {format_list([bound.label for bound in self.bounds], 3)}"
        return description


def _has_unparsable_values(column: Column) -> bool:
    """Return whether some non-null value is not a number, and so may be censored."""
    return not column.parse_values(numbers.NUMBERS.parse).is_parsed[:-1].all()


def _has_plain_fractions(column: Column) -> bool:
    return column.numbers is not None and bool((column.numbers > np.floor(column.numbers)).any())


def _parse_booleans(values: pa.Array) -> Readings:
    flags = np.array([BOOLEAN_WORDS.get(key, np.nan) for key in compute_keys(values)], float)
    return Readings(flags, flags)


class BooleanEncoder(ScalarEncoder):
    type_name = "boolean"
    notation = Notation(_parse_booleans, (None, None))

    @classmethod
    def get_native_values(cls, column: Column, convention: Any) -> np.ndarray | None:
        return column.numbers if column.is_numeric else None

    def _describe_range(self) -> str:
        return "true is 1"
