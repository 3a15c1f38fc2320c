import warnings

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from selection_tables import make_classification_data, name_columns, prepare_table
from sklearn.model_selection import TimeSeriesSplit

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.selection.folds import make_splits
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.sources import MatrixFoldSource, TableFoldSource


def make_matrix_splits(y, groups=None, weight=None, **settings):
    y = np.asarray(y)
    dataset = ArrayDataset(Design(np.zeros((len(y), 1))), y, y.max() + 1, weight)
    groups = None if groups is None else np.asarray(groups)
    return make_splits(MatrixFoldSource(dataset, None, groups), CrossValidation(**settings))


def test_folds_are_stratified():
    y = np.repeat([0, 1, 2], [53, 21, 7])
    splits = make_matrix_splits(y)
    assert sorted(np.concatenate([validation for _, validation in splits])) == list(range(81))
    counts = np.array([np.bincount(y[validation]) for _, validation in splits])
    assert np.ptp(counts, axis=0).max() == 1 and np.ptp(counts.sum(1)) == 1
    assert not np.array_equal(splits[0].validation, make_matrix_splits(y, seed=1)[0].validation)


def is_clearly_splittable(y, groups, has_weight, folds, scheme):
    """Return a sufficient condition for two usable folds, under which an error is a bug."""
    y, groups = y[has_weight], groups[has_weight]
    if scheme == "time":
        # The last two folds train on at least the first third, and test on rows of their own.
        head = y[: len(y) // 3]
        is_ungrouped = len(set(groups)) == len(groups)
        return is_ungrouped and len(y) > folds and len(set(head)) > 1 and set(head) == set(y)
    # Each class is in more groups than one fold receives.
    group_count = len(set(groups))
    per_class = [len(set(groups[y == label])) for label in set(y)]
    return group_count >= folds and len(per_class) > 1 and min(per_class) > -(-group_count // folds)


def draw_random_rows(seed):
    random = np.random.default_rng(seed)
    rows = random.integers(2, 60)
    y = random.choice(4, rows, p=[0.6, 0.3, 0.07, 0.03] if seed % 3 else [0.5, 0.5, 0, 0])
    groups = random.integers(rows, size=rows) if seed % 2 else np.arange(rows)
    return y, groups, (np.arange(rows) % 7 != 3).astype(float)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.integers(0, 10**6), st.integers(2, 6), st.sampled_from(["stratified", "time"]))
@example(0, 5, "stratified")
@example(3, 5, "stratified")
@example(0, 5, "time")
def test_folds_are_valid_or_rejected(seed, folds, scheme):
    y, groups, weight = draw_random_rows(seed)
    try:
        with warnings.catch_warnings(action="ignore"):
            splits = make_matrix_splits(y, groups, weight, folds=folds, scheme=scheme)
    except InputError as error:
        assert "cv." in str(error) or "two classes" in str(error)
        assert not is_clearly_splittable(y, groups, weight > 0, folds, scheme)
        return
    assert 2 <= len(splits) <= folds
    for train, validation in splits:
        assert len(validation) and weight[train].all() and weight[validation].all()
        assert not set(groups[train]) & set(groups[validation])
        assert set(y[validation]) <= set(y[train]) and len(set(y[train])) > 1
        assert scheme != "time" or train.max() < validation.min()


def test_a_singleton_class_is_train_only():
    with pytest.warns(InputWarning, match="1 row trained in every fold"):
        splits = make_matrix_splits([0] * 10 + [1] * 10 + [2])
    assert len(splits) == 5 and all(20 in train for train, _ in splits)


def test_time_folds_equal_time_series_split():
    y = np.arange(47) % 2
    for actual, expected in zip(
        make_matrix_splits(y, scheme="time"), TimeSeriesSplit(5).split(y), strict=True
    ):
        assert [part.tolist() for part in actual] == [part.tolist() for part in expected]


@pytest.mark.parametrize("time", [None, "day"])
def test_time_order_is_restored_after_the_shuffled_hold_out(time):
    X, y = make_classification_data(120)
    days = np.arange(120) if time is None else np.random.default_rng(0).integers(40, size=120)
    dates = (np.datetime64("2024-01-01") + days).astype(str)
    data = prepare_table(name_columns(X) | {"day": dates, "y": y}, test_size=0.2, drop="day")
    cv = CrossValidation(scheme="time", time=time)
    days = days[data.rows.inputs.rows]
    splits = make_splits(TableFoldSource(data.rows, data.options), cv)
    assert len(splits) == 5
    assert all(days[train].max() < days[validation].min() for train, validation in splits)


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        ([0, 1, 0, 1], {}, "4 rows cannot make 5 folds"),
        ([0, 1] * 6, {"groups": [0, 1, 2] * 4}, "3 groups cannot make 5 folds"),
        ([0] * 20 + [1], {}, "two classes that each occur in two rows"),
        ([0] * 10 + [1] * 3, {"groups": [*range(10), 10, 10, 10]}, "in two groups"),
        ([0] * 20 + [1] * 3, {"scheme": "time"}, "order of time"),
        ([0, 1] * 12, {"scheme": "time", "groups": [0, 1] * 12}, "of other groups"),
        ([0, 1, 0, 1, 0], {"scheme": "time"}, "need 6 points in time"),
        ([0, 1] * 9, {"folds": 1}, "cv.folds"),
        ([0, 1] * 9, {"folds": 2.5}, "cv.folds"),
        ([0, 1] * 9, {"scheme": "random"}, "cv.scheme"),
        ([0, 1] * 9, {"rule": "min"}, "cv.rule"),
        ([0, 1] * 9, {"metric": "mse"}, "cv.metric"),
        ([0, 1] * 9, {"strengths": 10**6}, "cv.strengths"),
        ([0, 1] * 9, {"strengths": [0.1, -1]}, "cv.strengths"),
        ([0, 1] * 9, {"strengths": "many"}, "cv.strengths"),
        ([0, 1] * 9, {"l1_ratios": [2]}, "cv.l1_ratios"),
        ([0, 1] * 9, {"l1_ratios": []}, "cv.l1_ratios"),
    ],
)
def test_invalid_settings_are_rejected(y, settings, message):
    with pytest.raises(InputError, match=message):
        make_matrix_splits(y, **settings)
