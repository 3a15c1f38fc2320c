"""Matching of spellings to levels, and the choice of the event class."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from features.feature_tables import (
    build_table,
    encode_values,
    fit_encoder,
    prepare_unsplit,
    reload_encoder,
    round_trip,
)
from numpy.testing import assert_array_equal

from torchlogreg.data.table import DeclaredLevels
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_view import InputSchema
from torchlogreg.features.target import Target
from torchlogreg.predictor.model_schema import TARGET

pytestmark = pytest.mark.filterwarnings("error::torchlogreg.errors.InputWarning")


def get_levels(cells, **options):
    (column_encoder,) = fit_encoder(cells, **options).column_encoders
    return column_encoder.levels


def fit_target(table, **options):
    return round_trip(Target.fit(table, ColumnOptions(**options)), TARGET)


@pytest.mark.parametrize(
    "cells",
    [
        list(map("".join, product("abcdABCD", repeat=3))),
        ["AABB", "AaBb", "AAbb", "aaBB", "aabb"],
        ["AA", "Aa", "aa", "unknown"],
        list("aAfFmMyY"),
        ["V45.1", "250.1", "250.10", "E11"],
        ["K", "Cl", "Na", ""],
        ["00001", "00002", "00010"],
    ],
    ids=lambda cells: cells[0],
)
def test_distinct_values_are_distinct_levels(cells):
    encoder = reload_encoder(fit_encoder(cells * 3))
    assert sorted(encoder.column_encoders[0].levels) == sorted(cells)
    design = encode_values(encoder, cells)
    assert_array_equal(design @ design.T, np.eye(len(cells)))


@pytest.mark.parametrize(
    ("clean", "variants"),
    [
        (["Female", "Male"], {"male": "Male", "MALE": "Male", "mALE": "Male", "female": "Female"}),
        (["F", "M"], {"f": "F", "m": "M"}),
        (["N", "Y"], {"n": "N", "y": "Y"}),
        (["CreditCard", "PayPal"], {"creditcard": "CreditCard", "PAYPAL": "PayPal"}),
        (["Paris", "Rome"], {"Paris.": "Paris", "rome,": "Rome"}),
    ],
)
def test_spelling_variants_give_the_clean_design(clean, variants):
    encoder = reload_encoder(fit_encoder(clean * 5 + list(variants)))
    assert encoder.terms.names == fit_encoder(clean * 5).terms.names
    assert_array_equal(
        encode_values(encoder, list(variants)), encode_values(encoder, list(variants.values()))
    )


def test_ignore_case_merges_short_codes():
    assert get_levels(["NY", "NY", "ny", "CA"], ignore_case=True) == ["CA", "NY"]


def test_an_unseen_case_variant_is_unseen_in_a_case_sensitive_column():
    with pytest.warns(InputWarning, match="not seen in training: 'bb'"):
        encode_values(fit_encoder(["AA", "Aa", "BB"]), ["bb"])


def test_an_unseen_spelling_matches_the_one_equal_level():
    encoder = reload_encoder(fit_encoder(["02134", "10001"] * 3))
    for new in ([2134, 10001], ["2134", "10001.0"]):
        assert_array_equal(encode_values(encoder, new), np.eye(2))
    with pytest.warns(InputWarning, match="not seen in training: '250.100'"):
        encode_values(fit_encoder(["250.1", "250.10"], categorical="x"), ["250.100"])


@pytest.mark.parametrize("cells", [["12000", "54000"], ["0930", "1745"], ["05000", "7", "123456"]])
def test_other_digit_strings_are_numbers(cells):
    assert fit_encoder(cells * 3).terms.names == ["x"]


@pytest.mark.parametrize("others", [["Y", "N"], ["YES", "NO"], list("ABC"), ["Paris", "Rome"]])
def test_na_is_missing_except_among_longer_codes(others):
    assert "NA" not in get_levels([*others, "NA", ""] * 3)


def test_a_likely_typo_warns_with_both_levels():
    with pytest.warns(InputWarning, match="'Pairs' and 'Paris'"):
        fit_encoder(["Paris"] * 40 + ["Rome"] * 40 + ["Pairs"])


def test_a_template_keeps_the_matching_of_all_rows():
    template = fit_encoder(["AA", "Aa", "aa", "other"])
    fold = Encoder.fit(build_table(x=["AA", "other"]), ColumnOptions(), template=template)
    with pytest.warns(InputWarning, match="not seen in training: 'aa'"):
        encode_values(fold, ["aa"])


def test_without_an_intercept_one_category_keeps_its_reference():
    table = build_table(a=list("pqpq"), b=list("rrss"))
    options = ColumnOptions(drop_reference=True, fit_intercept=False)
    assert Encoder.fit(table, options).terms.names == ["a[p]", "a[q]", "b[s]"]
    assert Encoder.fit(table, replace(options, reference={"a": "q"})).terms.names == [
        "a[p]",
        "b[r]",
        "b[s]",
    ]


def test_groups_that_differ_by_case_stay_distinct():
    ids = ["aB", "Ab", "AB", "ab"] * 2
    table = build_table(x=range(8), cluster=ids, y=[0, 1, 1, 0, 1, 0, 0, 1])
    assert len(set(prepare_unsplit(table, group="cluster").groups)) == 4


def test_a_pandas_index_is_neither_feature_nor_target():
    table = replace(build_table(x=[1, 2], y=[0, 1], key=[5, 6]), index_columns=frozenset({"key"}))
    assert fit_target(table).columns == ["y"]
    assert Encoder.fit(table, ColumnOptions(target="y")).terms.names == ["x"]


@pytest.mark.parametrize(
    "labels", [["A", "a", "B", "b"], ["EU", "NA", "US"], ["02134", "10001", "20500"]]
)
def test_distinct_labels_are_distinct_classes(labels):
    table = build_table(y=[*labels, ""])
    schema = InputSchema(["y"], ["y"], [], True, 0, None)
    for target in (fit_target(table), Target.from_labels(schema, labels)):
        assert target.labels == labels
        assert target.encode(build_table(y=labels))[0].tolist() == list(range(len(labels)))
        assert target.find_class_index(labels[1], "model.class_weight") == 1


def test_an_ambiguous_na_label_is_rejected():
    with pytest.raises(InputError, match=r"data\.missing_values"):
        fit_target(build_table(y=["EU", "US", "NA"]))


def test_an_ordered_target_keeps_its_order():
    levels = ("none", "mild", "severe")
    table = replace(
        build_table(y=sorted(levels)), declared_levels={"y": DeclaredLevels(levels, True)}
    )
    assert fit_target(table).labels == list(levels)


@pytest.mark.parametrize(
    ("frequent", "rare", "event"),
    [
        ("good", "bad", "bad"),
        ("ham", "spam", "spam"),
        ("M", "F", "F"),
        ("yes", "no", "yes"),
        ("y", "n", "y"),
        ("spam", "not spam", "spam"),
        (2, 1, 2),
    ],
)
def test_the_event_is_the_affirmative_label_or_else_the_rarer_text(frequent, rare, event):
    assert fit_target(build_table(y=[frequent] * 3 + [rare])).labels[1] == event


def test_the_rarer_class_is_rarer_by_weight():
    assert fit_target(build_table(y=["bad", "good"], n=[5, 95]), weight="n").labels[1] == "bad"


def test_rules_version_1_keeps_its_levels_and_event():
    assert get_levels(["AA", "Aa", "NA", "EU", ""], rules_version=1) == ["AA", "EU", ""]
    assert fit_target(build_table(y=["good", "good", "bad"]), rules_version=1).labels[1] == "good"
