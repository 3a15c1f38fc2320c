"""Target classes, the choice of event, and invalid targets."""

import numpy as np
import pytest
from cases import M, T
from features.feature_tables import build_table, fit_reference, prepare_unsplit, round_trip
from numpy.testing import assert_allclose, assert_array_equal

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.target import Target
from torchlogreg.predictor.model_schema import TARGET


def fit_target(labels, **options):
    return Target.fit(build_table(y=labels), ColumnOptions(**options))


@pytest.mark.parametrize(
    ("other", "event", "options"),
    [
        (-1, 1, {}),
        (False, True, {}),
        ("no", "yes", {}),
        ("nein", "ja", {}),
        ("否", "是", {}),
        ("N", "Y", {}),
        ("-", "+", {}),
        ("unknown", "positive", {}),
        ("not spam", "spam", {}),
        ("non-fraud", "fraud", {}),
        ("control", "case", {"positive": "case"}),
        ("control", "case", {"reference": {"y": "control"}}),
        (2, 1, {"positive": "1"}),
        ("yes", "no", {"positive": False}),
    ],
)
def test_event_class_is_chosen_from_labels_and_options(other, event, options):
    table = build_table(x=T[0][:, 0], y=[event if label else other for label in T[1]])
    data = prepare_unsplit(table, **options)
    assert data.target.labels == [other, event]
    assert_allclose(fit_reference(data, np.inf)[0], [[np.log(9)]])
    assert f"the event is {event}" in data.decisions[-1].description


@pytest.mark.parametrize(
    ("cells", "labels", "class_indexes"),
    [
        (["1.000000", "0", "1", "+1"], [0, 1], [1, 0, 1, 1]),
        (["1.0e+00", "0.000000000000000000e+00"], [0, 1], [1, 0]),
        ([10.0, 2.0, 0.0], [0, 2, 10], [2, 1, 0]),
        (["Yes", "Yes", "YES ", "no"], ["no", "Yes"], [1, 1, 1, 0]),
        (["TRUE", "false"], [False, True], [1, 0]),
        (["none", "mild", "severe"], ["mild", "none", "severe"], [1, 0, 2]),
        ([str(2**60 + 1), str(2**60)], [2**60, 2**60 + 1], [1, 0]),
    ],
)
def test_labels_keep_their_type_through_saving(cells, labels, class_indexes):
    target = round_trip(fit_target(cells), TARGET)
    assert [(type(x), x) for x in target.labels] == [(type(x), x) for x in labels]
    assert target.encode(build_table(y=cells))[0].tolist() == class_indexes


def test_numeric_labels_need_not_start_at_zero():
    target = fit_target(M[1], reference={"y": "20"})
    assert (target.labels, target.reference) == ([10, 20, 50], 1)
    assert target.find_class_index("50.0", "model.class_weight") == 2


def test_positive_sets_one_class_against_the_rest():
    target = fit_target(["a", "b", "c"], positive="b")
    assert target.labels == ["not b", "b"]
    assert target.encode(build_table(y=["c", "b", "a"]))[0].tolist() == [0, 1, 0]


def test_trailing_period_in_a_label_is_ignored():
    class_indexes, is_labelled = fit_target(["<=50K", ">50K"]).encode(
        build_table(y=[" >50K.", "<=50K.", None])
    )
    assert (class_indexes.tolist(), is_labelled.tolist()) == ([1, 0, 0], [True, True, False])


def test_unknown_labels_raise_or_warn():
    target = fit_target([0, 1])
    with pytest.raises(InputError, match=r"'2' \(row 2\).*training labels are 0, 1"):
        target.encode(build_table(y=[1, 2]))
    with pytest.warns(InputWarning, match=r"1 label not seen.*\(row 100\)"):
        assert target.encode(build_table(y=[1] * 99 + [7]))[1].sum() == 99


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["yes", "YES ", None], {}, "only one class"),
        (["?", "NA"], {}, "no labels"),
        ([0.5, 1.5, 2.25], {}, "continuous"),
        (["0,5", "1,5", "2,25"], {}, "continuous"),
        (np.arange(100) * 37, {}, "continuous"),
        ([f"n{row}" for row in range(50)], {}, "does not look like classes"),
        (np.arange(20_002) // 2, {}, "10,001 classes; the limit is 10,000"),
        ([0, 1, np.inf], {}, "infinite"),
        (["a", "b"], {"positive": "c"}, r"data\.positive.*'c'.*'a', 'b'"),
    ],
)
def test_invalid_target_is_rejected(labels, options, message):
    with pytest.raises(InputError, match=message):
        fit_target(labels, **options)


def test_fractions_are_classes_on_request():
    assert fit_target([0.5, 1, 2.5], categorical="y").labels == [0.5, 1.0, 2.5]


def test_rows_with_no_target_are_dropped_and_counted():
    with pytest.warns(InputWarning, match="Dropped 2 rows"):
        data = prepare_unsplit(
            build_table(x=[1, 2, 99, 3, 4, 99], y=["a", "b", "", "a", "b", "NA"])
        )
    assert data.dropped_row_count == 2
    assert data.scaling.center == [2.5]


def test_several_columns_are_multilabel():
    table = build_table(x=[1, 2, 3, 4], a=[1, 0, 1, None], b=["no", "yes", "yes", "no"])
    with pytest.warns(InputWarning, match="Dropped 1 row"):
        data = prepare_unsplit(table, target=["a", "b"])
    assert (data.target.labels, data.target.multilabel) == (["a", "b"], True)
    assert_array_equal(data.train.target, [[1, 0], [0, 1], [1, 1]])
    with pytest.raises(InputError, match="'x'.*4 classes"):
        prepare_unsplit(table, target=["a", "x"])
