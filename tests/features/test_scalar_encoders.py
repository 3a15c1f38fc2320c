"""Encoders of numbers, booleans and dates."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from features.feature_tables import build_table, encode_values, fit_encoder, to_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions

pytestmark = pytest.mark.filterwarnings("error::torchlogreg.errors.InputWarning")


def fit_and_encode(values, **options):
    return encode_values(fit_encoder(values, **options), values)[:, 0]


@pytest.mark.parametrize("convert", [pa.array, lambda texts: pa.array(texts).dictionary_encode()])
@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["1", " 2.5 ", "-3e2", "+.5"], [1, 2.5, -300, 0.5]),
        (["2,6", "13", "-0,7578", "1,234"], [2.6, 13, -0.7578, 1.234]),
        (["1,234.5", "12", "1,000", "1,234,567"], [1234.5, 12, 1000, 1234567]),
        (["1.234,5", "2.500", "7"], [1234.5, 2500, 7]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1 234,5", "1\u202f000", "2\u00a0000 000"], [1234.5, 1000, 2e6]),
        (["1'234.5", "12,34,567"], [1234.5, 1234567]),
        (["$1,234", "-$5", "$-6", "($1,000)"], [1234, -5, -6, -1000]),
        (["12,50 €", "1.200,00 €", "EUR 3"], [12.5, 1200, 3]),
        (["12%", "0.5 %", "-3%"], [0.12, 0.005, -0.03]),
        (["２４．５", "￥3"], [24.5, 3]),
        (["−4", "5-", "(6)"], [-4, -5, -6]),
    ],
)
def test_formatted_numbers_are_parsed(texts, numbers, convert):
    assert_allclose(fit_and_encode(convert(texts)), numbers)


def test_an_ambiguous_comma_requires_data_decimal():
    texts = ["1,234", "45,000", "950"]
    with pytest.raises(InputError, match=r"'x'.*'1,234'.*data\.decimal"):
        fit_encoder(texts)
    assert_allclose(fit_and_encode(texts, decimal="point"), [1234, 45000, 950])
    assert_allclose(fit_and_encode(texts, decimal="comma"), [1.234, 45, 950])


def test_points_that_look_like_thousands_marks_are_not_assumed_to_be_decimal():
    with pytest.raises(InputError, match=r"data\.decimal"):
        fit_encoder(["950", "1.234", "12.500"])
    assert_allclose(fit_and_encode(["950", "1.234", "12.500"], decimal="comma"), [950, 1234, 12500])


def test_an_ambiguous_column_uses_the_convention_of_other_columns():
    table = build_table(a=["1.234", "2.500"], b=["0,5", "12,25"])
    with pytest.warns(InputWarning, match=r"'a'.*data\.decimal"):
        encoder = Encoder.fit(table, ColumnOptions())
    assert_allclose(to_matrix(encoder.transform(table)), [[1234, 0.5], [2500, 12.25]])


def test_new_rows_may_use_the_other_convention():
    encoder = fit_encoder(["1,5", "2000,25"])
    assert_allclose(encode_values(encoder, ["1,234"]), [[1.234]])
    with pytest.warns(InputWarning, match=r"decimal comma.*'0.5' \(row 2\)"):
        assert_allclose(encode_values(encoder, ["1,234", "0.5"]), [[1.234], [0.5]])
    assert_allclose(encode_values(encoder, [7]), [[7]])


def test_without_a_fitted_decimal_mark_the_training_range_resolves_a_comma():
    assert_allclose(encode_values(fit_encoder([1.5, 2.5]), ["1,234"]), [[1.234]])
    assert_allclose(encode_values(fit_encoder([1200, 1250]), ["1,234"]), [[1234]])
    with pytest.raises(InputError, match=r"data\.decimal"):
        encode_values(fit_encoder([1, 2000]), ["1,234", "2,5"])


@pytest.mark.parametrize("token", ["", " ", "?", "NA", "n/a", "NaN", "null", "-", "#DIV/0!", None])
@pytest.mark.parametrize("three", ["3", "$3"])
def test_missing_numbers_get_the_mean_and_an_indicator(token, three):
    texts = ["1", token, three, "8"]
    encoder = fit_encoder(texts)
    assert encoder.terms.names == ["x", "x[missing]"]
    assert_allclose(encode_values(encoder, texts), [[1, 0], [4, 1], [3, 0], [8, 0]])


def test_a_number_missing_only_in_new_rows_is_counted():
    with pytest.warns(InputWarning, match="missing in 1 row"):
        assert_allclose(encode_values(fit_encoder([1, 3]), [None, 5]), [[2], [5]])


def test_missing_error_rejects_missing_values():
    with pytest.raises(InputError, match=r"'x'.*'\?' \(row 2\).*data\.missing"):
        fit_and_encode(["1", "?", "3"], missing="error")


def test_unparsable_cells_warn_and_the_column_stays_numeric():
    texts = [str(number) for number in range(1000)]
    texts[6], texts[40] = "see notes", "1O5"
    encoder = fit_encoder(texts)
    assert encoder.terms.names == ["x", "x[missing]"]
    with pytest.warns(InputWarning, match=r"'see notes' \(row 7\), '1O5' \(row 41\)"):
        assert encode_values(encoder, texts)[:, 1].sum() == 2


def test_a_short_column_with_unparsable_cells_is_not_an_identifier():
    assert fit_encoder([*map(str, range(17)), "ten", "tbc", "x"]).terms.names == ["x", "x[missing]"]


def test_a_change_of_units_warns():
    with pytest.warns(InputWarning, match=r"percentages.*'30' \(row 3\)"):
        fit_and_encode(["10%", "20%", "30", "0"])
    with pytest.warns(InputWarning, match=r"far outside.*0.1 to 0.2"):
        encode_values(fit_encoder(["10%", "20%"]), [15, 12])


def test_new_rows_of_another_type_are_rejected():
    with pytest.raises(InputError, match="should hold numbers.*'2024-01-01'"):
        encode_values(fit_encoder([1, 2]), ["2024-01-01", "2024-01-02", "2024-01-03"])


def test_one_word_in_most_rows_leaves_the_column_numeric():
    assert fit_encoder(["not measured"] * 900 + list(map(str, range(100)))).terms.names[0] == "x"


@pytest.mark.parametrize("values", [[1.0, np.inf, 2.0], ["1", "-inf", "2"], ["$1", "1e999", "2"]])
def test_infinity_is_rejected_with_its_row_number(values):
    with pytest.raises(InputError, match=r"'x'.*infinite.*row 2"):
        fit_encoder(values)


def test_booleans_in_any_representation_are_one_indicator():
    for values in ([True, False], ["TRUE", "false "]):
        encoder = fit_encoder(values)
        assert encoder.terms.names == ["x"]
        for new in ([True, False], ["True", "False"], [1, 0], ["yes", "no"]):
            assert_allclose(encode_values(encoder, new), [[1], [0]])


TIMESTAMPS = [dt.datetime(2024, 1, 31, 18, 5), dt.datetime(1999, 2, 3, 0, 30)]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y.%m.%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d-%m-%y",
        "%m/%d/%y",
        "%d %b %Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%a, %d %B %Y",
        "%Y年%m月%d日",
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M:%SZ",
        "%m/%d/%Y %I:%M %p",
        "%Y-%m-%d %H:%M:%S.%f",
        "%d.%m.%Y %H.%M.%S",
        "%Y-%m",
        "%b %Y",
        "%m/%Y",
        "%Y-%m-%dT%H:%M:%S+02:00",
    ],
)
def test_common_date_formats_are_parsed(date_format):
    texts = [timestamp.strftime(date_format) for timestamp in TIMESTAMPS]
    days = [
        (dt.datetime.strptime(text, date_format) - dt.datetime(1970, 1, 1)) / dt.timedelta(days=1)
        for text in texts
    ]
    assert_allclose(fit_and_encode(texts), np.array(days) - ("+02" in date_format) / 12, rtol=1e-13)


def test_typed_and_text_dates_agree():
    days = [timestamp.date() for timestamp in TIMESTAMPS]
    encoder = fit_encoder(days)
    for new in (days, [day.isoformat() for day in days], [20240131, 19990203], [45322, 36194.0]):
        assert_allclose(encode_values(encoder, new)[:, 0], [19753, 10625])


def test_ambiguous_dates_require_data_dayfirst():
    texts = ["01/02/2024", "03/04/2024"]
    with pytest.raises(InputError, match=r"'01/02/2024'.*data\.dayfirst"):
        fit_encoder(texts)
    assert_allclose(
        fit_and_encode(texts, dayfirst=True), fit_and_encode(["2024-02-01", "2024-04-03"])
    )
    assert_allclose(
        fit_and_encode(texts, dayfirst=False), fit_and_encode(["2024-01-02", "2024-03-04"])
    )


def test_the_fitted_date_order_applies_to_new_rows():
    encoder = fit_encoder(["13/01/1970", "01/02/1970"])
    assert_allclose(encode_values(encoder, ["02/01/1970"]), [[1]])


def test_an_invalid_date_warns_with_its_row_number():
    texts = [f"2023-02-{day:02}" for day in range(1, 30)]
    with pytest.warns(InputWarning, match=r"'2023-02-29' \(row 29\)"):
        fit_and_encode(texts)


def test_versions_and_a_few_times_of_day_are_levels():
    assert fit_encoder(["1.2.10", "1.3.11"] * 3).terms.names == ["x[1.2.10]", "x[1.3.11]"]
    assert fit_encoder(["08:00", "17:30"] * 3).terms.names == ["x[08:00]", "x[17:30]"]
    minutes = np.arange(0, 1440, 7)
    assert_allclose(fit_and_encode([f"{m // 60}:{m % 60:02}" for m in minutes]), minutes / 1440)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=2, unique=True), st.booleans())
def test_grouped_amounts_round_trip(cents, has_decimal_comma):
    texts = [f"{cent / 100:,.2f}" for cent in cents]
    if has_decimal_comma:
        texts = [text.translate(str.maketrans(",.", ".,")) for text in texts]
    assert_allclose(fit_and_encode(texts), np.array(cents) / 100)


def test_sliced_and_chunked_columns_equal_contiguous_ones():
    for array in (pa.array([True, None, False] * 9), pa.array([1, None, 5] * 9, pa.int16())):
        chunked = pa.chunked_array([array[1:11], array[11:11], array[11:]])
        assert_allclose(fit_and_encode(chunked), fit_and_encode(array[1:].to_pylist()))
