"""Categorical and text encoders, and the exclusion of identifiers and constants."""

import numpy as np
import pyarrow as pa
import pytest
from cases import T
from features.feature_tables import (
    build_table,
    encode_values,
    fit_encoder,
    predict_reference,
    prepare_unsplit,
    to_matrix,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions

pytestmark = pytest.mark.filterwarnings("error::torchlogreg.errors.InputWarning")
LETTER_TABLE = build_table(x=np.where(T[0][:, 0], "b", "a"), y=T[1])


def test_spellings_of_a_level_are_one_level_stored_as_an_index():
    values = ["Yes", "yes", "YES ", " no", "Yes", "?", None]
    encoder = fit_encoder(values)
    assert encoder.terms.names == ["x[no]", "x[Yes]", "x[(missing)]"]
    sparse = encoder.transform(build_table(x=values)).sparse
    assert sparse.values is None
    assert sparse.indices.tolist() == [1, 1, 1, 0, 1, 2, 2]
    assert_array_equal(encode_values(encoder, [True, False]), [[0, 1, 0], [1, 0, 0]])


def test_numbered_levels_sort_by_value_and_match_in_any_format():
    encoder = fit_encoder([10, 2, 2**60, 2**60 + 1], categorical="x")
    assert encoder.terms.names == [f"x[{level}]" for level in (2, 10, 2**60, 2**60 + 1)]
    for new in (["2.0", "+10"], [2.0, 10.0], ["02", "1.0e+01"]):
        assert_array_equal(encode_values(encoder, new), np.eye(4)[:2])


@pytest.mark.parametrize("drop_reference", [False, True])
def test_an_unseen_level_scores_as_the_frequency_weighted_mean(drop_reference):
    data = prepare_unsplit(LETTER_TABLE, drop_reference=drop_reference)
    with pytest.warns(InputWarning, match=r"'x'.*1 row.*'c'"):
        actual = predict_reference(
            data, build_table(x=["a", "b", "c"]), np.inf if drop_reference else 1
        )
    assert_allclose(actual, [0.25, 0.75, 0.5] if drop_reference else [0.27432, 0.72568, 0.5], 1e-5)


def test_unseen_level_frequencies_are_weighted_and_survive_row_selection():
    encoder = Encoder.fit(
        build_table(x=["a", "b", "z"]), ColumnOptions(), np.array([1.0, 3.0, 0.0])
    )
    with pytest.warns(InputWarning, match="'z'"):
        design = encoder.transform(build_table(x=["a", "z"]))
    assert_allclose(
        to_matrix(design.take(np.array([1, 0, 1]))), [[0.25, 0.75], [1, 0], [0.25, 0.75]]
    )


def test_unseen_levels_store_no_sparse_entries():
    encoder = fit_encoder([f"a{level}" for level in range(10_000)], categorical="x")
    with pytest.warns(InputWarning, match="50,000 rows"):
        design = encoder.transform(build_table(x=["new"] * 50_000))
    assert len(design.sparse.indices) == 0
    assert_allclose(design.compute_logits(np.full((1, 10_000), 2.0), np.zeros(1)), 2)


def test_only_unpenalised_fits_drop_the_reference_level():
    values = ["low", "high", "mid"]
    assert fit_encoder(values, drop_reference=True).terms.names == ["x[low]", "x[mid]"]
    assert len(fit_encoder(values, reference={"x": "low"}).terms) == 3
    encoder = fit_encoder(values, drop_reference=True, reference={"x": "LOW"})
    assert encoder.terms.names == ["x[high]", "x[mid]"]
    assert_array_equal(encode_values(encoder, values), [[0, 0], [1, 0], [0, 1]])
    assert fit_encoder([1, 2, 3], drop_reference=True, reference={"x": 2}).terms.names == [
        "x[1]",
        "x[3]",
    ]
    with pytest.raises(InputError, match=r"data\.reference.*'lo'.*'high', 'low'"):
        fit_encoder(values, reference={"x": "lo"})


def test_dictionary_encoded_numbers_are_categorical():
    assert fit_encoder(pa.array([3, 1, 3]).dictionary_encode()).terms.names == ["x[1]", "x[3]"]


def test_polynomial_degree_does_not_affect_categories():
    assert_array_equal(
        encode_values(fit_encoder(["a", "b"], degree=2), ["b", "a"]), [[0, 1], [1, 0]]
    )


def test_too_many_levels_are_rejected():
    with pytest.raises(InputError, match="1,000,001 levels; the limit is 1,000,000"):
        fit_encoder(np.arange(1_000_001), categorical="x")


def test_identifiers_and_constants_are_excluded_but_distinct_numbers_are_not():
    rows = np.arange(60)
    table = build_table(
        code=[f"C-{row}" for row in rows],
        PassengerId=rows,
        unnamed_1=rows,
        year=rows + 1950,
        paid=rows * 7,
        store_id=rows % 3,
        same=["Yes", "yes"] * 30,
        eight=[8] * 60,
        nothing=[None] * 60,
        blank=["NA"] * 60,
        ticked=["1", ""] * 30,
    )
    encoder = Encoder.fit(table, ColumnOptions())
    actual = {d.name: d.description if d.role == "left out" else d.role for d in encoder.decisions}
    assert actual == {
        **dict.fromkeys(["code", "PassengerId", "unnamed_1"], "identifier"),
        **dict.fromkeys(["year", "paid"], "number"),
        **dict.fromkeys(["store_id", "ticked"], "category"),
        **dict.fromkeys(["same", "eight"], "constant"),
        **dict.fromkeys(["nothing", "blank"], "empty"),
    }
    requested = ["code", "PassengerId"]
    assert Encoder.fit(table, ColumnOptions(features=requested)).input_columns == requested


@pytest.mark.parametrize(("distinct_count", "role"), [(60_000, "left out"), (50_000, "category")])
def test_a_long_column_is_an_identifier_only_if_it_does_not_repeat(distinct_count, role):
    table = build_table(
        x=[f"u{row % distinct_count}" for row in range(60_000)], z=np.arange(60_000)
    )
    assert Encoder.fit(table, ColumnOptions()).decisions[0].role == role


def test_text_encoding_matches_scikit_learn_tfidf():
    random = np.random.default_rng(0)
    words = [f"w{number}" for number in range(90)]
    texts = [" ".join(random.choice(words, 6)) for _ in range(40)]
    texts += [texts[0], ""]
    new = ["W1 w2 w2 unknown", "", "unknown"]
    reference_vectorizer = TfidfVectorizer(min_df=2, sublinear_tf=True).fit(texts)
    encoder = fit_encoder(texts)
    assert encoder.terms.names == [
        f"x[{word}]" for word in reference_vectorizer.get_feature_names_out()
    ]
    for rows in (texts, new, new[1:2]):
        assert_allclose(
            encode_values(encoder, rows), reference_vectorizer.transform(rows).toarray()
        )


def test_unspaced_text_is_tokenized_into_character_unigrams_and_bigrams():
    texts = [f"{first}很好吃{last}" for first in "菜饭面汤" for last in "啊呀吧"]
    assert {"x[好]", "x[好吃]", "x[饭很]"} <= set(fit_encoder(texts).terms.names)


def test_term_order_matches_the_design_for_mixed_column_types():
    table = build_table(note=["red fox", "red hen"], c=["a", "b"], n=[2.0, None], m=[1, 3])
    encoder = Encoder.fit(table, ColumnOptions(text="note", numeric="n"))
    assert encoder.terms.names == ["n", "n[missing]", "m", "c[a]", "c[b]", "note[red]"]
    assert encoder.terms.sources == ["n", "n", "m", "c", "c", "note"]
    assert_allclose(to_matrix(encoder.transform(table)), [[2, 0, 1, 1, 0, 1], [2, 1, 3, 0, 1, 1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": "xx"}, r"no column 'xx', which data\.drop names. Did you mean 'x'"),
        ({"drop": "x"}, "no column left"),
        ({"numeric": "x"}, r"no number.*'a' \(row 1\)"),
        ({"numeric": "x", "text": "x"}, r"Both data\.numeric and data\.text"),
        ({"missing": "zero"}, r"data\.missing must be one of"),
        ({"degree": 0}, r"features\.degree"),
        ({"scale": "robust"}, r"features\.scale"),
    ],
)
def test_invalid_options_raise_errors_that_name_the_key(options, message):
    with pytest.raises(InputError, match=message):
        fit_encoder(["a", "b"], **options)


def test_a_nested_column_is_rejected_by_name():
    with pytest.raises(InputError, match="'x' holds list"):
        fit_encoder(pa.array([[1], [2]]))


def test_target_leakage_warns_with_the_column_name():
    random = np.random.default_rng(1)
    grams = np.sort(random.normal(3000, 700, 300))
    y = grams < 2500
    non_leaking = {"noisy": grams + random.normal(0, 400, 300), "c": random.choice(["a", "b"], 300)}
    assert len(prepare_unsplit(build_table(**non_leaking, y=y)).encoder.terms) == 3
    for leak in (grams, np.where(y, "left", random.choice(["here", "there"], 300))):
        with pytest.warns(InputWarning, match="'leak' alone gives the target away"):
            prepare_unsplit(build_table(**non_leaking, leak=leak, y=y))
