"""Dates as days since 1970-01-01 UTC, and durations (26:30, `1 days 02:00:00`) as hours."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.arrow import cast_to_floats, match_regex
from torchlogreg.data.numeric_text import cast_text, find_blank_cells
from torchlogreg.features.column import Column
from torchlogreg.features.parsing.notation import Notation, Readings

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_MONTH_PREFIXES = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_SEPARATOR = r"(?:st|nd|rd|th)?(?:[-/.年月]|\.?,? ) ?"
_TIME = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:\.\d+)?))? ?(?P<meridiem>[ap]m)?"
    r" ?(?:z|utc|gmt)? ?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_WEEKDAY = "mon|tue|wed|thu|fri|sat|sun"
# A necessary condition for every format below.
_DATE_START = rf"^\d|^(?:{_WEEKDAY}|{'|'.join(_MONTH_PREFIXES)}).*\d"
_DATE = (
    rf"^(?:(?:{_WEEKDAY})[a-z]*\.?,? )?"
    rf"(?P<a>\d{{4}}|\d\d?|{_MONTH})(?P<separator>{_SEPARATOR})(?P<b>\d\d?|{_MONTH}){_SEPARATOR}"
    rf"(?P<c>\d{{4}}|\d\d?)日?(?:(?:t|,? +|_){_TIME})?$"
)
# Abbreviated formats, rewritten as complete dates.
_REWRITES = (
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)$", r"\1-\2-\3"),
    (r"^(\d{4})[-/年](\d\d?)月?$", r"\1-\2-01"),
    (rf"^(\d\d?|{_MONTH})[-/ ](\d{{4}})$", r"\2-\1-01"),
    (r"^(\d\d?:\d\d)", r"1970-01-01 \1"),
    # Arrow accepts this format in an ISO 8601 column, so the regex parser must too.
    (r"^(\d{4}-\d\d-\d\d[t ]\d\d)$", r"\1:00"),
)
_SERIAL_OF_1970 = 25_569
_UNITS_PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}
# The window in which the parser places two-digit years, as POSIX does: 1969 to 2068.
POSIX_FIRST_YEAR = 1969
# How far in the future a column's first and last dates may be.
_MAX_FIRST_LEAD_YEARS, _MAX_LAST_LEAD_YEARS = 10, 50
_DURATION = (
    r"(?i)^(?:(?P<days>-?\d+) days?,? )?(?P<sign>[+-]?)(?P<first>\d+):(?P<second>[0-5]\d(?:\.\d+)?)"
    r"(?::(?P<third>[0-5]\d(?:\.\d+)?))? ?(?P<meridiem>[ap]m)?$"
)


def convert_to_days(array: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert a date or timestamp `array` to days since 1970, with NaN for null."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    ticks = arrow.copy_to_numpy(array.cast(pa.int64()), np.float64, np.nan)
    return ticks / _UNITS_PER_DAY[array.type.unit]


def parse_dates(values: pa.Array) -> Readings:
    """Parse `values` day-first and month-first. Two-digit years are 1969 to 2068."""
    indexes = np.flatnonzero(~find_blank_cells(values))
    day_first = np.full(len(values), np.nan)
    values = arrow.take_rows(values, indexes)
    try:
        # Fast path: Arrow's cast parses a column that is entirely ISO 8601.
        day_first[indexes] = convert_to_days(cast_text(values, pa.timestamp("us")))
    except pa.ArrowInvalid:
        month_first = day_first.copy()
        values = pc.ascii_lower(arrow.normalize_full_width(values))
        day_first[indexes], month_first[indexes] = _parse_with_regex(values)
        return Readings(day_first, month_first)
    return Readings(day_first, day_first)


def find_short_years(values: pa.Array) -> np.ndarray:
    """Of the values that `parse_dates` reads, return the mask of those with a two-digit year."""
    # The year is the only part of four digits before the time, whose zone or fraction may have 4.
    return ~match_regex(arrow.normalize_full_width(values), r"^[^:]*\d{4}|^\d\d?:|^\D*$")


def _parse_with_regex(values: pa.Array) -> Readings:
    # Arrow compiles a pattern on every call, which dominates the time for a column of words.
    if not match_regex(values, _DATE_START).any():
        return Readings(np.full(len(values), np.nan), np.full(len(values), np.nan))
    for pattern, replacement in _REWRITES:
        values = arrow.replace_regex(values, pattern, replacement)
    fields = _extract_fields(values, _DATE)
    (a, a_is_name), (b, b_is_name), (c, _) = (_parse_date_field(fields[name]) for name in "abc")
    digits = {name: _get_lengths(fields[name]) for name in "abc"}
    has_dots = match_regex(fields["separator"], r"^\.")
    # Two-digit years follow the POSIX rule. 1.2.10 is a version, not a date.
    is_short = (digits["c"] == 2) & ~(has_dots & (digits["a"] + digits["b"] < 4))
    short_year = np.where(is_short, c + np.where(c < 69, 2000, 1900), np.nan)
    year = np.where(digits["c"] == 4, c, short_year)
    day_first, month_first = _count_days(year, b, a), _count_days(year, a, b)
    # A format that fixes the field order gives equal readings, so is no evidence for a convention.
    conditions = [a_is_name, digits["a"] == 4, b_is_name | has_dots & ~np.isnan(day_first)]
    choices = [month_first, _count_days(a, b, c), day_first]
    readings = [np.select(conditions, choices, days) for days in (day_first, month_first)]
    time = _parse_time_of_day(fields)
    # A spreadsheet exports an unformatted date as a serial day number.
    serials = cast_to_floats(values, match_regex(values, r"^\d{5}(\.\d+)?$")) - _SERIAL_OF_1970
    return Readings(*(np.fmin(days + time, serials) for days in readings))


def _parse_date_field(field: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return `field` as numbers, and the mask of the values that are month names."""
    prefixes = arrow.make_large_strings(*_MONTH_PREFIXES)
    month_indexes = pc.index_in(pc.utf8_slice_codeunits(field, 0, 3), prefixes)
    months = arrow.copy_to_numpy(month_indexes, float, np.nan) + 1
    numbers = cast_to_floats(field, arrow.to_mask(pc.ascii_is_decimal(field)))
    return np.fmin(months, numbers), ~np.isnan(months)


def _count_days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return each date as days since 1970, or NaN if it does not exist."""
    is_valid = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_valid, (year - 1970) * 12 + month - 1, 0).astype(np.int64)
    start, end = (
        boundary.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
        for boundary in (months, months + 1)
    )
    return np.where(is_valid & (day <= end - start), start + day - 1, np.nan)


def _parse_time_of_day(fields: dict[str, pa.Array]) -> np.ndarray:
    """Return the time in days since midnight UTC; 0 without a time, and NaN for an invalid one."""
    names = "hour", "minute", "second", "zone_hour", "zone_minute"
    hour, minute, second, zone_hour, zone_minute = np.nan_to_num(_cast_fields(fields, *names))
    is_valid = (hour <= 24) & (minute < 60) & (second < 61)
    hour = _convert_to_24_hours(hour, fields["meridiem"])
    zone = (zone_hour * 60 + zone_minute) * np.where(match_regex(fields["sign"], "-"), -1, 1)
    return np.where(is_valid, ((hour * 60 + minute - zone) * 60 + second) / 86_400, np.nan)


def _extract_fields(values: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return the text of each named group of `pattern`."""
    groups = pc.extract_regex(values, pattern)
    return dict(zip(groups.type.names, groups.flatten(), strict=True))


def _cast_fields(fields: dict[str, pa.Array], *names: str) -> list[np.ndarray]:
    """Return the fields `names` as floats, with NaN for empty text."""
    return [cast_to_floats(fields[name], _get_lengths(fields[name]) > 0) for name in names]


def _get_lengths(texts: pa.Array) -> np.ndarray:
    return arrow.copy_to_numpy(pc.binary_length(texts), int, 0)


def _convert_to_24_hours(hour: np.ndarray, meridiem: pa.Array) -> np.ndarray:
    return np.where(_get_lengths(meridiem), hour % 12 + 12 * match_regex(meridiem, "[pP]"), hour)


DATES = Notation(
    parse_dates,
    conventions=(True, False),
    ambiguity_message="where either the day or the month may come first. "
    "Set the order when training, with data.dayfirst=true or data.dayfirst=false.",
)


def infer_first_year(days: np.ndarray, counts: np.ndarray, has_short_year: np.ndarray) -> int:
    """Return the first year of the 100-year window for two-digit years, centred on `days`.

    `days` are the distinct dates in the POSIX window, and `counts` their row counts.
    """
    is_used = (counts > 0) & ~np.isnan(days)
    years, counts, is_short = _get_years(days[is_used]), counts[is_used], has_short_year[is_used]
    if not len(years):
        return POSIX_FIRST_YEAR
    if counts[is_short].sum() <= counts[~is_short].sum():
        first, last = _get_trimmed_range(years[~is_short], counts[~is_short])
        return max((first + last) // 2 - 49, last - 99, 1)
    current_year = date.today().year
    years = _unwrap_years(years[is_short] % 100, current_year)
    first, last = _get_trimmed_range(years, counts[is_short])
    latest_shift = min(
        current_year + _MAX_FIRST_LEAD_YEARS - first, current_year + _MAX_LAST_LEAD_YEARS - last
    )
    return latest_shift // 100 * 100 + (int(years.min() + years.max()) - 99 + 1) // 2


def move_to_window(days: np.ndarray, has_short_year: np.ndarray, first_year: int) -> np.ndarray:
    """Return `days` with each two-digit year moved to `first_year` or one of the 99 after it."""
    if not has_short_year.any():
        return days
    indexes = np.flatnonzero(has_short_year & ~np.isnan(days))
    years = _get_years(days[indexes])
    year_shifts = first_year + (years - first_year) % 100 - years
    months = _to_datetimes(days[indexes]).astype("datetime64[M]")
    moved = months + (12 * year_shifts).astype("timedelta64[M]")
    result = days.copy()
    result[indexes] += (moved.astype("datetime64[D]") - months).astype(np.int64)
    return result


def _unwrap_years(short_years: np.ndarray, current_year: int) -> np.ndarray:
    """Add 100 to those of `short_years` (0 to 99) that must follow 99 for the shortest span."""
    distinct = np.unique(short_years)
    gaps = np.diff(distinct, prepend=distinct[-1] - 100)
    starts = distinct[gaps == gaps.max()]
    # Of equally short spans, prefer the one that ends closest to the current year.
    start = starts[((starts - current_year - 1) % 100).argmin()]
    return start + (short_years - start) % 100


def _get_trimmed_range(years: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    """Return the first and last year, without the few rows at each end that may be typos."""
    order = years.argsort()
    cumulative = counts[order].cumsum()
    row_count = int(cumulative[-1])
    trimmed = max(row_count // 200, int(row_count >= 20))
    first, last = years[order][np.searchsorted(cumulative, [trimmed + 1, row_count - trimmed])]
    return int(first), int(last)


def _get_years(days: np.ndarray) -> np.ndarray:
    return _to_datetimes(days).astype("datetime64[Y]").astype(np.int64) + 1970


def _to_datetimes(days: np.ndarray) -> np.ndarray:
    return np.floor(days).astype(np.int64).astype("datetime64[D]")


def parse_durations(values: pa.Array) -> Readings:
    """Parse `values` as hours, taking `a:b` as hours:minutes (first) and as minutes:seconds."""
    fields = _extract_fields(values, _DURATION)
    days, first, second, third = _cast_fields(fields, "days", "first", "second", "third")
    first = _convert_to_24_hours(first, fields["meridiem"])
    sign = np.where(match_regex(fields["sign"], "-"), -1, 1)
    hours = 24 * np.nan_to_num(days) + sign * (first + second / 60 + np.nan_to_num(third) / 3600)
    has_two_fields = np.isnan(third) & np.isnan(days) & (_get_lengths(fields["meridiem"]) == 0)
    return Readings(hours, np.where(has_two_fields, hours / 60, hours))


def infer_leading_field(column: Column) -> str:
    """Return "hours" or "minutes": the unit of the first field of a value such as `59:30`.

    It is minutes if the column has fractions of a second (`4:05.3`) or values such as `1:02:15`,
    but not for `25:00:00`, which is how a spreadsheet writes `25:00`.
    """
    as_hours, as_minutes = column.parse_values(parse_durations)
    is_used = (column.counts > 0) & (as_hours > 0)
    is_short = is_used & (as_hours != as_minutes)
    short, long = as_hours[is_short], as_hours[is_used & ~is_short]
    if not len(short):
        return "hours"
    has_fractions = match_regex(column.values, r"\.")[is_short].any()
    rolls_over = len(long) and long.min() < 24 <= short.max() < 60
    return "minutes" if has_fractions or rolls_over else "hours"


def is_time_of_day(column: Column) -> bool:
    """Return whether every duration in `column` is between 0:00 and 24:00."""
    hours = column.parse_values(parse_durations).first[column.counts > 0]
    return not ((hours < 0) | (hours > 24)).any()


DURATIONS = Notation(parse_durations, conventions=("hours", "minutes"))
