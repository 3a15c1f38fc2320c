"""Rows on disk and on several ranks get the same folds, scores and selections as rows in memory."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_on_ranks
from selection_tables import make_classification_data, name_columns

from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.features.table_dataset import build_table_dataset
from torchlogreg.features.table_view import TableView
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.metrics import logits, sketch
from torchlogreg.runtime.disk_cache import DiskStore, MemoryStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS
from torchlogreg.runtime.partitions import Partitions
from torchlogreg.selection import folds
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.result import select_penalty
from torchlogreg.selection.sources import TableFoldSource
from torchlogreg.selection.threshold import Threshold, tune_threshold
from torchlogreg.training.config import FitConfig

pytestmark = pytest.mark.filterwarnings("ignore:The weakest strength")
ROW_COUNT = 240
# The partition boundaries of each rank, by rank count. The second of three ranks has no rows.
BOUNDARIES = {1: [[0, 70, 150, ROW_COUNT]], 3: [[0, 50, 110], [], [110, ROW_COUNT]]}


def make_table(classes=2, is_sorted=True):
    X, y = make_classification_data(ROW_COUNT, classes=classes)
    random = np.random.default_rng(1)
    X[::9, 0] = np.nan
    columns = name_columns(X) | {"y": y, "w": random.uniform(0.5, 2, ROW_COUNT)}
    columns |= {
        "shop": random.choice(list("abc"), ROW_COUNT),
        "g": random.integers(40, size=ROW_COUNT),
    }
    table = pa.table(columns)
    return Table(table.sort_by("y") if is_sorted else table, row_numbers=np.arange(ROW_COUNT) + 1)


def store_partitions(table, directory, process_group):
    boundaries = BOUNDARIES[process_group.size][process_group.rank]
    partitions = (
        table.take(np.arange(*ends)) for ends in zip(boundaries, boundaries[1:], strict=False)
    )
    return Partitions.from_iterable(partitions, DiskStore(directory), process_group)


def prepare_training_rows(table, **options):
    options = ColumnOptions(target="y", weight="w", **({"drop": "g"} | options))
    data = prepare_data(table, options, SplitOptions(test_size=0.2), keep_rows=True)
    return data.rows, data.options


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank_count", "classes", "case"),
    [
        (1, 2, "log_loss"),
        (3, 2, "roc_auc"),
        (3, 3, "balanced_accuracy"),
        (1, 3, "average_precision"),
        (3, 2, "many rows"),
        (1, 2, "groups"),
        (3, 2, "time"),
    ],
)
def test_selection_equals_the_in_memory_selection(tmp_path, monkeypatch, rank_count, classes, case):
    table = make_table(classes, is_sorted=case != "time")
    fit_config = FitConfig(class_weight="balanced")
    cv = CrossValidation(2, strengths=[0.3, 0.01])
    options = {"group": "g", "drop": ()} if case == "groups" else {}
    if case == "time":
        cv = replace(cv, scheme="time")
    elif case == "many rows":
        monkeypatch.setattr(folds, "MAX_PERMUTATION_ROWS", 10)
        monkeypatch.setattr("torchlogreg.features.split._MAX_SHUFFLED_ROWS", 10)
    elif case != "groups":
        cv = replace(cv, metric=case)

    def run_selection(table):
        rows = prepare_training_rows(table, **options)
        actual = select_penalty(fit_config, TableFoldSource(*rows), cv)
        values = [*actual.curve.scores.ravel(), *actual.curve.mean, *actual.trace.values.ravel()]
        if classes == 2:
            for out_of_fold in actual.out_of_fold, None:
                values.append(
                    tune_threshold(
                        Threshold("f1"), actual.fit_config, TableFoldSource(*rows), cv, out_of_fold
                    )
                )
        return [actual.fit_config.regularization.strength, actual.total_weight, *values]

    expected = run_selection(table)
    if case in ("many rows", "average_precision"):
        monkeypatch.setattr(logits, "MAX_CACHED_CELLS", 0)
        monkeypatch.setattr(logits, "CHUNK_CELLS", 100)
    for actual in run_on_ranks(
        rank_count,
        lambda process_group: run_selection(store_partitions(table, tmp_path, process_group)),
    ):
        assert actual == pytest.approx(expected, abs=2e-5)


def test_a_fold_cache_is_released_before_the_next_is_built(tmp_path, monkeypatch):
    rows = prepare_training_rows(store_partitions(make_table(), tmp_path, SINGLE_PROCESS))
    cache_references, is_alive, fold = [], [], TableFoldSource.build_fold

    def record_fold(self, train, validation):
        is_alive.extend(cache() is not None for cache in cache_references)
        actual = fold(self, train, validation)
        cache_references.extend(
            weakref.ref(data.partitions.values) for data in (actual.train, actual.validation)
        )
        return actual

    monkeypatch.setattr(TableFoldSource, "build_fold", record_fold)
    gc.disable()
    try:
        cv = CrossValidation(2, strengths=[0.1])
        tune_threshold(
            Threshold("f1"),
            select_penalty(FitConfig(), TableFoldSource(*rows), cv).fit_config,
            TableFoldSource(*rows),
            cv,
        )
    finally:
        gc.enable()
    assert len(cache_references) == 8 and not any(is_alive)


def assign_folds(target, boundaries, fold_count=5, seed=0):
    """Return each fold's validation rows under the hashed assignment of very large tables."""
    table = Table(pa.table({"x": np.arange(len(target))}))
    classes = target.shape[1] if target.ndim == 2 else 4
    dataset = ArrayDataset(TableView(table), target, classes)
    partitions = map(dataset.take, np.split(np.arange(len(target)), boundaries))
    rows = build_table_dataset(
        Partitions.from_iterable(partitions, MemoryStore(), SINGLE_PROCESS),
        classes,
        target.ndim == 2,
        None,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folds, "MAX_PERMUTATION_ROWS", 0)
        patch.setattr(Partitions, "gather_vector", None)
        splits = folds.make_splits(
            TableFoldSource(rows, ColumnOptions()), CrossValidation(fold_count, seed=seed)
        )
    return [
        np.concatenate(
            [partition.inputs.rows for partition in rows.filter_rows(validation).partitions]
        ).tolist()
        for _, validation in splits
    ]


@settings(derandomize=True, deadline=None, max_examples=5)
@given(st.integers(0, 999), st.integers(2, 6))
def test_hashed_folds_are_stratified_and_independent_of_partitioning(seed, fold_count):
    random = np.random.default_rng(seed)
    y = np.sort(random.choice(4, 300, p=[0.5, 0.3, 0.1, 0.1]))
    validation = assign_folds(y, [], fold_count)
    assert validation == assign_folds(y, np.sort(random.integers(300, size=4)), fold_count)
    assert validation != assign_folds(y, [], fold_count, seed=1)
    assert sorted(np.concatenate(validation)) == list(range(300))
    assert np.ptp([np.bincount(y[rows], minlength=4) for rows in validation], axis=0).max() <= 1


@pytest.mark.parametrize("multilabel", [False, True])
def test_hashed_folds_mark_a_singleton_class_train_only(multilabel):
    y = np.array([0] * 20 + [2] + [1] * 20)
    with pytest.warns(InputWarning, match="1 row trained in every fold"):
        validation = assign_folds(np.eye(3, dtype=int)[y] if multilabel else y, [7, 30])
    assert sorted(np.concatenate(validation)) == [*range(20), *range(21, 41)]
    with pytest.raises(InputError, match="two classes that each occur in two rows"):
        assign_folds(np.array([0] * 20 + [1]), [7])


@pytest.mark.parametrize("criterion", ["f1", "balanced_accuracy"])
def test_a_threshold_from_a_sketch_is_nearly_optimal(tmp_path, monkeypatch, criterion):
    monkeypatch.setattr(sketch, "MAX_SKETCH_SIZE", 2000)
    random = np.random.default_rng(0)
    y = random.random(50_000) < 0.3
    scores = random.normal(size=len(y)) + y
    monkeypatch.setattr(logits, "MAX_CACHED_CELLS", 0)
    stored = Partitions.from_iterable([y], DiskStore(tmp_path), SINGLE_PROCESS)
    accumulator = sketch.RankingAccumulator(logits.LogitStream.from_chunks(stored, 1), 1, True)
    accumulator.add_chunk(columns := sketch.ScoreColumns(scores[None], y[None], None))
    (histogram,) = accumulator.build_histograms([columns])

    def compute_gain(threshold):
        decisions = scores > np.log(threshold / (1 - threshold))
        if criterion == "f1":
            return 2 * (decisions & y).sum() / (decisions.sum() + y.sum())
        return (decisions[y].mean() + 1 - decisions[~y].mean()) / 2

    approximate = Threshold(criterion).find_optimum(*histogram.to_weighted_rows())
    assert compute_gain(approximate) == pytest.approx(
        compute_gain(Threshold(criterion).find_optimum(scores, y, None)), abs=2e-4
    )
