"""Encoders of date and duration columns."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Self

import numpy as np

from torchlogreg.features.column import Column
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing import dates

_MILLISECONDS_PER_HOUR = 3_600_000


@dataclass(frozen=True)
class DateEncoder(ScalarEncoder):
    type_name = "date"
    notation = dates.DATES
    option_name = "dayfirst"
    convention_names = {True: "the day first", False: "the month first"}

    # A two-digit year is this year or one of the 99 after it.
    first_year: int = dates.POSIX_FIRST_YEAR

    @classmethod
    def get_native_values(cls, column: Column, convention: Any) -> np.ndarray | None:
        if column.is_temporal:
            return column.select_rows(dates.convert_to_days(column.cells.array))
        return None

    def _fit_format(self, column: Column, options: ColumnOptions) -> Self:
        if options.rules_version == 1:
            return self
        days = self.get_native_values(column, self.convention)
        if days is None and (has_short_year := self._find_short_years(column)).any():
            days, counts = self._parse_values(column), column.counts
        else:
            days = self.read_values(column) if days is None else days
            days = np.array([np.fmin.reduce(days), np.fmax.reduce(days)])
            counts, has_short_year = np.ones(2, int), np.zeros(2, bool)
        return replace(self, first_year=dates.infer_first_year(days, counts, has_short_year))

    def _parse_values(self, column: Column) -> np.ndarray:
        days = super()._parse_values(column)
        if self.first_year == dates.POSIX_FIRST_YEAR:
            return days
        return dates.move_to_window(days, self._find_short_years(column), self.first_year)

    def _find_short_years(self, column: Column) -> np.ndarray:
        day_first, month_first = self._get_readings(column)
        # The parser returns one array twice for a column of ISO 8601 dates.
        if day_first is month_first:
            return np.zeros(len(day_first), bool)
        return column.parse_values(dates.find_short_years)

    def _parse_cell(self, cell: object) -> float | None:
        # Python also reads week dates, such as 2024-W01-1, which `parse_dates` does not.
        if "W" in (text := str(cell)):
            return None
        try:
            return (date.fromisoformat(text) - date(1970, 1, 1)).days
        except ValueError:
            return None

    def _describe_range(self) -> str:
        if self.minimum >= 0 and self.maximum <= 1:
            return "time of day, in days"
        first, last = (np.datetime64(int(day // 1), "D") for day in (self.minimum, self.maximum))
        order = {True: "; day first", False: "; month first", None: ""}[self.convention]
        return f"{first} to {last}, in days since 1970{order}"


@dataclass(frozen=True)
class DurationEncoder(ScalarEncoder):
    """`convention` is the unit of the first field in `a:b`: "hours" or "minutes"."""

    type_name = "duration"
    notation = dates.DURATIONS

    # 24 for times of day, which are fractions of a day.
    hours_per_unit: int = 1

    @classmethod
    def get_native_values(cls, column: Column, convention: Any) -> np.ndarray | None:
        if column.cells.is_duration and column.numbers is not None:
            return column.numbers / _MILLISECONDS_PER_HOUR
        return None

    @classmethod
    def infer_convention(cls, column: Column, options: ColumnOptions) -> str:
        return "hours" if column.cells.is_duration else dates.infer_leading_field(column)

    def _fit_format(self, column: Column, options: ColumnOptions) -> Self:
        is_text = not column.cells.is_duration
        if is_text and self.convention == "hours" and dates.is_time_of_day(column):
            return replace(self, hours_per_unit=24)
        return self

    def read_values(self, column: Column) -> np.ndarray:
        return super().read_values(column) / self.hours_per_unit

    def _parse_cell(self, cell: object) -> None:
        return None

    def _describe_range(self) -> str:
        if self.hours_per_unit == 24:
            return "time of day, in days"
        return f"{self.minimum:.6g} to {self.maximum:.6g} hours"
