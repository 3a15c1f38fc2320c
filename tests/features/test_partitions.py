"""Partitions on disk or on several ranks give the same data and fit as rows in memory."""

import warnings
from collections import UserList
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioned_data import generate_customers, prepare_in_memory, prepare_partitioned
from ranks import run_on_ranks
from sklearn.datasets import dump_svmlight_file

from torchlogreg.data import read as files
from torchlogreg.errors import CountedWarning, InputError, InputWarning, merge_warnings
from torchlogreg.features import split
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.table_dataset import (
    build_table_dataset,
)
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference import summary_view
from torchlogreg.matrix import standardized
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.model.penalties import Regularization
from torchlogreg.runtime.distributed import SINGLE_PROCESS
from torchlogreg.runtime.partitions import MEMORY_STORE, Partitions
from torchlogreg.solvers.optimizers import Adam, Batching, Lbfgs, Sgd
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")


@pytest.fixture(autouse=True)
def use_small_partitions(monkeypatch):
    monkeypatch.setattr(files, "PARTITION_BYTES", 12_000)
    monkeypatch.setattr(summary_view, "SAMPLE_ROWS", 60)
    monkeypatch.setattr(standardized, "MAX_BLOCK_BYTES", 30_000)


@pytest.fixture
def table(tmp_path):
    generate_customers().to_csv(path := tmp_path / "customers.csv", index=False)
    return path


def get_sorted_rows(data):
    """Return the design and target of `data`, with the rows sorted."""
    rows = data.gather_rows(np.arange(len(data)))
    design = rows.inputs
    cells = np.column_stack(
        [design.compute_logits(np.eye(design.width), np.zeros(design.width)), rows.target]
    )
    return cells[np.lexsort(cells.round(6).T)]


class Outcome(NamedTuple):
    term_names: list
    decisions: list
    dropped_row_count: int
    test_rows: np.ndarray
    fit: Any


def compute_outcome(prepared, fit_config=None):
    result = fit(fit_config or FitConfig(), prepared.train, prepared.scaling, prepared.validation)
    names, test_rows = prepared.encoder.terms.names, get_sorted_rows(prepared.test)
    return Outcome(names, prepared.decisions, prepared.dropped_row_count, test_rows, result)


def assert_outcomes_equal(actual, expected):
    assert actual[:3] == expected[:3]
    np.testing.assert_allclose(actual.test_rows, expected.test_rows, rtol=1e-12, atol=1e-12)
    assert actual.fit.status == expected.fit.status
    assert actual.fit.objective == pytest.approx(expected.fit.objective, rel=1e-7)


@pytest.mark.parametrize(
    ("columns", "split_options"),
    [
        ({}, {}),
        ({"weight": "w", "scale": "standard"}, {"validation_size": 0.2}),
        ({"missing": "drop", "scale": "minmax", "categorical": "shop"}, {"stratify": False}),
        ({"group": "shop", "degree": 2, "drop": "joined"}, {}),
        ({"drop_reference": True, "reference": {"city": "Quito"}, "offset": "flag"}, {}),
        ({"target": ["label", "flag"]}, {"ordered": True, "time": "joined"}),
        ({"target": "flag", "trials": "shop", "drop": "label"}, {}),
    ],
    ids=str,
)
def test_streamed_table_matches_the_table_in_memory(table, columns, split_options):
    options = ColumnOptions(**columns), SplitOptions(**split_options)
    streamed = prepare_partitioned(table, *options)
    assert len(streamed.train.partitions.values) > 3
    assert_outcomes_equal(
        compute_outcome(streamed), compute_outcome(prepare_in_memory(table, *options))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "fit_config"),
    [
        (4, FitConfig()),
        (2, FitConfig(regularization=Regularization(l1_ratio=1), class_weight={1: 2.0, 2: 0.0})),
        (4, FitConfig(regularization=Regularization(l1_ratio=1), class_weight={1: 2.0, 2: 0.0})),
        (4, FitConfig(optimizer=Lbfgs(), head="sigmoid", class_weight="balanced")),
        (2, FitConfig(optimizer=Adam(lr=0.1), epochs=5)),
    ],
    ids=["l2", "binary l1", "l1", "lbfgs", "binary adam"],
)
def test_three_ranks_match_one_process(tmp_path, classes, fit_config):
    generate_customers(class_count=classes).to_parquet(path := tmp_path / "customers.parquet")
    options = ColumnOptions(drop=["joined", "income"]), SplitOptions()
    expected = compute_outcome(prepare_in_memory(path, *options), fit_config)
    for actual in run_on_ranks(
        3,
        lambda process_group: compute_outcome(
            prepare_partitioned(path, *options, group=process_group, store=MEMORY_STORE), fit_config
        ),
    ):
        assert_outcomes_equal(actual, expected)


@pytest.mark.slow
def test_rank_without_rows_participates(tmp_path):
    # A compressed file cannot be partitioned by offset, so one rank gets all of it.
    generate_customers().to_csv(path := tmp_path / "customers.csv.gz", index=False)
    options = ColumnOptions(), SplitOptions()

    def run_rank(process_group):
        prepared = prepare_partitioned(path, *options, group=process_group)
        return bool(prepared.train.partitions.values), compute_outcome(prepared)

    has_rows, actual = zip(*run_on_ranks(2, run_rank), strict=True)
    assert sorted(has_rows) == [False, True]
    for item in actual:
        assert_outcomes_equal(item, compute_outcome(prepare_in_memory(path, *options)))


def test_sparse_rows_get_the_width_and_base_of_the_whole_file(tmp_path):
    random = np.random.default_rng(0)
    X = random.normal(size=(900, 30)) * (random.random((900, 30)) < 0.3)
    X[:-5, [0, -1]], X[:, 7] = 0, 1.7e9 + random.random(900)
    X[-1, [0, -1]], X[:, 1] = 1, np.arange(900) / 900
    dump_svmlight_file(X, X[:, 2] + random.normal(size=900) > 0, str(path := tmp_path / "x.svm"))
    options, fit_config = (
        (ColumnOptions(), SplitOptions()),
        FitConfig(regularization=Regularization(l1_ratio=1)),
    )
    expected = compute_outcome(prepare_in_memory(path, *options), fit_config)
    assert len(expected.term_names) == 30
    assert_outcomes_equal(
        compute_outcome(prepare_partitioned(path, *options), fit_config), expected
    )


def test_small_batches_are_shuffled_across_a_file_sorted_by_class(table):
    options = ColumnOptions(features=["age", "city"]), SplitOptions(test_size=0)
    prepared = prepare_partitioned(table, *options)
    optimum = fit(FitConfig(), prepared.train, prepared.scaling).objective

    def compute_gap(shuffle):
        fit_config = FitConfig(optimizer=Sgd(lr=0.2), batching=Batching(8, shuffle), epochs=4)
        return fit(fit_config, prepared.train, prepared.scaling).objective / optimum - 1

    assert 0 < compute_gap(True) < 0.03 and compute_gap(False) > 0.3
    converged = fit(FitConfig(batching=Batching(16)), prepared.train, prepared.scaling)
    assert converged.status == "converged" and converged.objective == pytest.approx(
        optimum, rel=1e-6
    )


class RowIndexes(UserList):
    """A stand-in for a dataset, whose blocks are the indexes of their rows."""

    max_block_rows = 0
    all_rows = property(lambda self: np.array(self.data))
    gather_rows = staticmethod(np.asarray)


@given(st.integers(1, 30_000), st.integers(1, 20_000), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=25)
def test_an_epoch_loads_every_row_once(row_count, block_rows, shuffle):
    rows = RowIndexes(range(row_count))
    rows.max_block_rows = max(block_rows, row_count // 50)
    blocks = [block[order] for block, order in Batching(1, shuffle).iter_blocks(rows, 0, 0)]
    assert np.sort(np.concatenate(blocks)).tolist() == rows.data


def test_warning_counts_the_rows_of_all_partitions(table):
    with pytest.warns(InputWarning) as caught:
        prepare_partitioned(table, ColumnOptions(), SplitOptions())
    dropped = [str(item.message) for item in caught if "no target" in str(item.message)]
    assert len(dropped) == 1 and dropped[0].startswith("Dropped 3 rows of customers.csv")


@pytest.mark.slow
def test_input_error_on_one_rank_is_raised_on_every_rank(tmp_path):
    frame = generate_customers()
    frame.loc[550, "w"] = -1
    frame.to_csv(path := tmp_path / "customers.csv", index=False)

    def run_rank(process_group):
        with warnings.catch_warnings(), pytest.raises(InputError) as error:
            prepare_partitioned(
                path, ColumnOptions(weight="w"), SplitOptions(), group=process_group
            )
        return str(error.value)

    assert all("'-1' (row 552)" in message for message in run_on_ranks(2, run_rank))


@given(st.integers(0, 10**6), st.floats(0.01, 0.95), st.integers(1, 9), st.booleans())
@settings(derandomize=True, deadline=None, max_examples=30)
def test_systematic_sample_is_stratified_and_independent_of_partitioning(
    seed, fraction, boundary_count, stratify
):
    random = np.random.default_rng(seed)
    target = np.append(random.choice(3, 500, p=[0.8, 0.15, 0.05]), 3)

    def compute_test_mask(targets):
        partitions = Partitions.from_iterable(
            (ArrayDataset(TableView(None), partition_target, 4) for partition_target in targets),
            MEMORY_STORE,
            SINGLE_PROCESS,
        )
        rows = build_table_dataset(partitions, 4, False, None)
        get_mask = split.sample_systematically(
            rows, lambda partition: partition.target, fraction, seed, stratify
        )
        return partitions.zip(partitions.row_slices).gather_vector(lambda pair: get_mask(*pair))

    mask = compute_test_mask([target])
    assert (
        compute_test_mask(np.split(target, np.sort(random.integers(500, size=boundary_count))))
        == mask
    ).all()
    assert set(target[~mask]) == {0, 1, 2, 3}
    assert 0 <= np.ceil(fraction * 501) - mask.sum() <= 4
    if stratify:
        assert (abs(np.bincount(target[mask], None, 4) - fraction * np.bincount(target)) < 2).all()


def test_large_table_has_the_same_split_in_memory_and_in_partitions(table, monkeypatch):
    monkeypatch.setattr(split, "MAX_PERMUTATION_ROWS", 100)
    options = ColumnOptions(), SplitOptions(split_seed=3, validation_size=0.1)
    expected = compute_outcome(prepare_in_memory(table, *options))
    assert_outcomes_equal(compute_outcome(prepare_partitioned(table, *options)), expected)
    other = compute_outcome(
        prepare_in_memory(table, options[0], SplitOptions(split_seed=4))
    ).test_rows
    assert len(np.intersect1d(other[:, 2], expected.test_rows[:, 2])) < len(other) / 2


def test_merged_warnings_count_the_rows_that_they_do_not_cite():
    first = CountedWarning("The file has", 5, "row", "with errors: 'a' (row 2) and 4 more.")
    (merged,) = merge_warnings(
        [first, CountedWarning("The file has", 1000, "row", "with errors: 'b' (row 9).")]
    )
    assert str(merged) == "The file has 1,005 rows with errors: 'a' (row 2) and 1,004 more."
