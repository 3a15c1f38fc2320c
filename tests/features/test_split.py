"""The hold-out split: agreement with scikit-learn, groups, time order and test files."""

import subprocess
import sys

import numpy as np
import pytest
from features.feature_tables import build_table, prepare_unsplit, serialize_encoder
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.features.split import split_randomly

ROWS = np.arange(150)
DAYS = np.random.default_rng(0).permutation(20) + 1
NUMBERED_TABLE = build_table(x=ROWS, y=ROWS % 3)


def get_row_numbers(dataset):
    return dataset.inputs.dense[:, 0].astype(int)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(12, 40), min_size=2, max_size=6),
    st.sampled_from([0.1, 0.2, 0.25, 1 / 3, 0.5]),
    st.integers(0, 2**32 - 1),
    st.booleans(),
)
def test_random_split_matches_scikit_learn(counts, fraction, seed, stratify):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    expected = train_test_split(
        np.arange(len(y)), test_size=fraction, random_state=seed, stratify=y if stratify else None
    )
    for actual_rows, expected_rows in zip(
        split_randomly(y, fraction, seed, stratify), expected, strict=True
    ):
        assert_array_equal(actual_rows, expected_rows)


def test_unstratified_split_matches_scikit_learn():
    data = prepare_data(
        NUMBERED_TABLE, ColumnOptions(), SplitOptions(1 / 3, stratify=False, split_seed=8)
    )
    train, test = train_test_split(ROWS, test_size=1 / 3, random_state=8)
    assert_array_equal(get_row_numbers(data.train), train)
    assert_array_equal(get_row_numbers(data.test), test)


@pytest.mark.parametrize("positive", ["a", "b"])
def test_choice_of_event_does_not_change_the_split(positive):
    y = np.where(ROWS % 4, "a", "b")
    data = prepare_data(build_table(x=ROWS, y=y), ColumnOptions(positive=positive), SplitOptions())
    expected = train_test_split(ROWS, test_size=0.2, random_state=0, stratify=y)[1]
    assert_array_equal(get_row_numbers(data.test), expected)


def test_without_a_hold_out_rows_keep_their_order():
    data = prepare_unsplit(NUMBERED_TABLE)
    assert data.test is None and data.validation is None
    assert_array_equal(get_row_numbers(data.train), ROWS)


def test_validation_rows_are_taken_from_training_and_not_fitted():
    without_validation = prepare_data(NUMBERED_TABLE, ColumnOptions(), SplitOptions())
    data = prepare_data(NUMBERED_TABLE, ColumnOptions(), SplitOptions(validation_size=0.25))
    assert_array_equal(get_row_numbers(data.test), get_row_numbers(without_validation.test))
    assert len(data.validation.target) == 30
    combined = [*get_row_numbers(data.train), *get_row_numbers(data.validation)]
    assert sorted(combined) == sorted(get_row_numbers(without_validation.train))
    assert data.scaling.center[0] == pytest.approx(get_row_numbers(data.train).mean())


@pytest.mark.parametrize("stratify", [True, False])
def test_every_rare_class_is_trained_on(stratify):
    y = np.array([0] * 20 + [1, 2, 3, 3])
    for seed in range(30):
        train, test = split_randomly(y, 0.6, seed, stratify)
        assert set(y[train]) == {0, 1, 2, 3}
        assert sorted([*train, *test]) == list(range(24))


@pytest.mark.filterwarnings("ignore:Only one row")
def test_too_few_rows_to_split_are_rejected():
    with pytest.raises(InputError, match=r"data\.test_size=0"):
        prepare_data(build_table(x=[0, 1], y=[0, 1]), ColumnOptions(), SplitOptions())


def test_groups_stay_together_and_roles_are_not_features():
    table = build_table(x=ROWS, y=ROWS % 2, g=ROWS // 10, o=ROWS / 2, w=ROWS + 1)
    data = prepare_data(table, ColumnOptions(group="g", offset="o", weight="w"), SplitOptions())
    train, test = next(
        GroupShuffleSplit(test_size=0.2, random_state=0).split(ROWS, None, ROWS // 10)
    )
    assert (data.encoder.terms.names, data.target.columns) == (["x"], ["y"])
    assert_array_equal(get_row_numbers(data.train), train)
    assert_array_equal(data.groups, train // 10)
    assert_array_equal(data.test.offset, test / 2)
    assert_array_equal(data.test.weight, test + 1)
    with pytest.raises(InputError, match="'o'"):
        data.encoder.read_offset(build_table(x=[1]))


@pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
def test_nothing_is_learned_from_test_rows():
    is_test = np.isin(
        ROWS, get_row_numbers(prepare_data(NUMBERED_TABLE, ColumnOptions(), SplitOptions()).test)
    )
    clean = {
        "n": ROWS.astype(str),
        "c": np.where(ROWS % 2, "a", "b"),
        "same": np.full(150, "k"),
        "t": np.array([f"row {row} says word{row % 5}" for row in ROWS]),
    }
    changed = {name: np.where(is_test, "new word0 here", cells) for name, cells in clean.items()}
    first, second = (
        prepare_data(build_table(**columns, y=ROWS % 3), ColumnOptions(), SplitOptions())
        for columns in (clean, changed)
    )
    np.testing.assert_equal(serialize_encoder(first.encoder), serialize_encoder(second.encoder))
    assert_array_equal(first.scaling.scale, second.scaling.scale)


def test_labelled_test_table_replaces_the_hold_out():
    data = prepare_data(
        NUMBERED_TABLE, ColumnOptions(), SplitOptions(), build_table(y=["2.0"], x=["7"])
    )
    assert_array_equal(get_row_numbers(data.train), ROWS)
    assert (get_row_numbers(data.test).tolist(), data.test.target.tolist()) == ([7], [2])


@pytest.mark.parametrize("unlabelled", [build_table(x=[7]), build_table(x=[7], y=["?"])])
def test_unlabelled_test_table_keeps_the_hold_out(unlabelled):
    with pytest.warns(InputWarning, match="has no labels in 'y'"):
        data = prepare_data(NUMBERED_TABLE, ColumnOptions(), SplitOptions(), unlabelled)
    assert len(data.test.target) == 30


def test_incomplete_rows_can_be_dropped():
    table = build_table(
        x=[1, None, 3, 4, 5, 6],
        c=["a", "b", "?", "b", "a", "b"],
        y=[0, 2, 1, 1, 1, 0],
        u=[None] * 6,
    )
    with pytest.warns(InputWarning, match="Dropped 2 rows"):
        data = prepare_unsplit(table, missing="drop")
    assert (data.encoder.terms.names, data.target.labels) == (["x", "c[a]", "c[b]"], [0, 1])
    assert (get_row_numbers(data.train).tolist(), data.dropped_row_count) == ([1, 4, 5, 6], 2)


@pytest.mark.parametrize(
    "options", [{"test_size": 1}, {"validation_size": -0.1}, {"split_seed": -1}]
)
def test_invalid_split_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SplitOptions(**options)


def get_test_days(y, **split):
    table = build_table(when=[f"2026-03-{day:02}" for day in DAYS], day=DAYS, y=y)
    data = prepare_data(table, ColumnOptions(features="day"), SplitOptions(ordered=True, **split))
    return get_row_numbers(data.test).tolist()


def test_ordered_split_holds_out_the_last_rows():
    assert get_test_days(DAYS % 2) == DAYS[-4:].tolist()
    assert get_test_days(DAYS % 2, time="when") == [17, 18, 19, 20]


def test_ordered_split_rejects_a_class_that_is_only_in_the_last_rows():
    with pytest.raises(InputError, match="only in the last rows"):
        get_test_days(DAYS > 17, time="when")


@pytest.mark.slow
def test_preparing_a_table_and_importing_the_predictor_need_only_numpy_and_arrow(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("n,c,d,y\n" + '"1,5",a,31/01/2024,no\n?,b,1 Feb 2024,yes\n2,c,,no\n' * 9)
    script = f"""
import sys
import torchlogreg.predictor
from torchlogreg.data.read import read_table
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
prepare_data(read_table({str(path)!r})[0], ColumnOptions(), SplitOptions())
print([name for name in ("torch", "numba", "pandas", "sklearn", "scipy") if name in sys.modules])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "[]"
