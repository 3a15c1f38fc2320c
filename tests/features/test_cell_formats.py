"""Decimal marks, centuries, durations, units and bounds are inferred once, from training rows."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from features.feature_tables import (
    build_table,
    encode_values,
    fit_encoder,
    reload_encoder,
    to_matrix,
)
from numpy.testing import assert_allclose, assert_array_equal

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing import dates
from torchlogreg.features.table_view import TableView
from torchlogreg.predictor.input_checks import CoverageCheck

pytestmark = pytest.mark.filterwarnings("error::torchlogreg.errors.InputWarning")
AMOUNTS = list(range(700, 4000, 50))


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    class Date(dt.date):
        @classmethod
        def today(cls):
            return cls(2027, 1, 7)

    monkeypatch.setattr(dates, "date", Date)


def parse_new_cells(training, new=None, **options):
    return encode_values(reload_encoder(fit_encoder(training, **options)), new or training)[:, 0]


@pytest.mark.parametrize(("separator", "decimal"), [(",", "point"), (".", "comma")])
@pytest.mark.parametrize("is_configured", [False, True])
def test_a_typo_among_grouped_amounts_is_missing(separator, decimal, is_configured):
    cells = [f"1{separator}25", *(f"{amount:,}".replace(",", separator) for amount in AMOUNTS)]
    with pytest.warns(InputWarning, match=rf"missing: '{cells[0]}' \(row 1\)"):
        values = parse_new_cells(cells, decimal=decimal if is_configured else None)
    assert_allclose(values, [np.mean(AMOUNTS), *AMOUNTS])


def test_one_comma_does_not_turn_fractions_into_thousands():
    fractions = [1.001 + index / 8 for index in range(40)]
    with pytest.warns(InputWarning, match="'2,5'"):
        assert_allclose(parse_new_cells([*(f"{x:.3f}" for x in fractions), "2,5"])[:-1], fractions)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1.250", "0.5", "0.75"], {"decimal": "comma"}, 1250),
        (["1,250", "0,5", "0,75"], {"decimal": "point"}, 1250),
        (["02/01/1970", "01/13/1970", "01/14/1970"], {"dayfirst": True}, 1),
    ],
)
def test_a_configured_convention_overrides_inference(cells, options, expected):
    with pytest.warns(InputWarning, match="2 cells that can only be read the other way"):
        assert parse_new_cells(cells, **options)[0] == expected


def test_a_date_order_inferred_from_one_cell_warns():
    with pytest.warns(InputWarning, match=r"data\.dayfirst"):
        assert parse_new_cells(["02/01/1970"] * 30 + ["13/01/1970"])[0] == 1


def test_integer_columns_inherit_the_decimal_mark_of_other_columns():
    table = build_table(count=["5", "900"], ratio=["0,5", "1,25"], plain=["0.5", "2.25"])
    new = build_table(count=["1.200"], ratio=["1"], plain=["1.200"])
    assert_allclose(to_matrix(Encoder.fit(table, ColumnOptions()).transform(new)), [[1200, 1, 1.2]])


def test_the_offset_keeps_its_decimal_mark():
    table = build_table(x=[1, 2], shift=["0,5", "1,25"])
    encoder = reload_encoder(Encoder.fit(table, ColumnOptions(offset="shift")))
    assert_allclose(encoder.read_offset(build_table(x=[1, 2], shift=["1,250", "0.5"])), [1.25, 0.5])


@pytest.mark.parametrize(
    "years",
    [
        [1955, 1965, 1985],
        [1998, 1999, 2000, 2003],
        [2023, 2024],
        [2030, 2045, 2060],
        [1930, 1950, 1970, 1990, 2005],
        list(range(1928, 2028)),
    ],
    ids=str,
)
def test_two_digit_years_take_the_shortest_span(years):
    expected = [(dt.date(year, 6, 15) - dt.date(1970, 1, 1)).days for year in years]
    assert_array_equal(parse_new_cells([f"15/06/{year % 100:02}" for year in years]), expected)


def test_one_mistyped_year_does_not_shift_the_century():
    cells = [f"15/06/{year}" for year in range(55, 86)]
    assert_array_equal(parse_new_cells([*cells, "15/06/25"], cells), parse_new_cells(cells))


@pytest.mark.parametrize("convert", [str, dt.date.fromisoformat])
def test_full_years_in_training_give_the_century_of_new_rows(convert):
    training = [convert("1955-06-15"), convert("1985-06-15")]
    assert_array_equal(parse_new_cells(training, ["15 Jun 55"]), parse_new_cells(training)[:1])


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        (["10:00", "26:30", "120:15"], [10, 26.5, 120.25]),
        (["23:30", "25:00:00", "-0:15:00"], [23.5, 25, -0.25]),
        (["45:00", "1:30:00"], [0.75, 1.5]),
        (["0 days 06:00:00", "2 days 01:30:00", "-1 days +23:00:00"], [6, 49.5, -1]),
        ([dt.timedelta(hours=10), dt.timedelta(hours=26.5)], [10, 26.5]),
    ],
)
def test_durations_are_hours(cells, hours):
    assert_allclose(parse_new_cells(cells), hours)


def test_a_time_of_day_reads_durations_beyond_a_day():
    times = [f"{minute // 60}:{minute % 60:02}" for minute in range(0, 1440, 7)]
    assert_allclose(parse_new_cells(times, ["36:00", "6:00 PM"]), [1.5, 0.75])


def test_currency_synonyms_are_one_unit():
    assert_allclose(parse_new_cells(["$5", "USD 6", "US$7", "8"]), [5, 6, 7, 8])
    with pytest.raises(InputError, match=r"mixes the units '\$', '%'"):
        fit_encoder(["$5", "10%"])


def test_another_currency_in_new_rows_is_unparsable():
    with pytest.warns(InputWarning, match=r"numbers in \$.*'¥900' \(row 2\)"):
        assert_allclose(parse_new_cells(["$4", "$8"], ["$5", "¥900"]), [5, 6])


def test_a_bound_is_a_value_and_an_indicator():
    encoder = reload_encoder(fit_encoder(["1,5", "7", "<0,5", "< 0,50", "<0,5", "10+", ""]))
    assert encoder.terms.names == ["x", "x[missing]", "x[<0,5]", "x[10+]"]
    expected = [[0.5, 0, 1, 0], [10, 0, 0, 1], [10, 0, 0, 0], [3, 0, 0, 0]]
    assert_allclose(encode_values(encoder, ["<0,5", "≥10", "10", "<3"]), expected)
    assert_allclose(encode_values(encoder, [10]), expected[2:3])


@pytest.mark.parametrize("cells", [["<=20", "20-50", ">50"], ["0", "1+", "2+"]])
def test_ranges_and_grades_stay_levels(cells):
    assert sorted(fit_encoder(cells * 5).terms.names) == sorted(f"x[{cell}]" for cell in cells)


@pytest.mark.parametrize(
    "cells", [[1, -99, 3], ["1", "-99.0", "3"], ["1", "refused", "3"], pa.array([1, -99, 3], "f4")]
)
def test_listed_missing_values_are_missing_among_numbers(cells):
    encoder = reload_encoder(fit_encoder(cells, missing_values=["-99", "refused"]))
    assert_allclose(encode_values(encoder, cells), [[1, 0], [2, 1], [3, 0]])
    assert_allclose(encode_values(encoder, [-99]), [[2, 1]])


def check_coverage(training, batches):
    coverage = CoverageCheck(fit_encoder(training))
    for batch in batches:
        coverage.add(TableView(build_table(x=batch)))
    coverage.require_matches()


@pytest.mark.parametrize(("training", "usable"), [([1, 2], "3"), (["a", "b"], "A")])
def test_a_column_without_a_usable_cell_is_rejected(training, usable):
    with pytest.raises(InputError, match="'x'.*'1 kg'"):
        check_coverage(training, [["1 kg"] * 10] * 2)
    check_coverage(training, [["1 kg"] * 19])
    check_coverage(training, [["1 kg"] * 30, [usable]])
    check_coverage(training, [["1 kg", *[""] * 30]])
