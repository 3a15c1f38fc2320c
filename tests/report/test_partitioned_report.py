"""The report of rows that are partitioned on disk or across ranks equals that in memory."""

import json
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from ranks import run_on_ranks
from sklearn import metrics as sk

from torchlogreg.data.table import Table
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.matrix.dataset import ArrayDataset, build_dataset
from torchlogreg.matrix.design import Design
from torchlogreg.metrics import logits, sketch
from torchlogreg.metrics.evaluation import compute_confusion, evaluate_logits
from torchlogreg.metrics.logits import LogitChunk, LogitStream
from torchlogreg.model.heads import SigmoidHead, SoftmaxHead
from torchlogreg.report import run_files, spread
from torchlogreg.report.content import ReportContent
from torchlogreg.report.run_files import ReportData, evaluate_dataset
from torchlogreg.runtime.disk_cache import DiskStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS
from torchlogreg.runtime.partitions import Partitions


def partition_rows(dataset, directory, group=SINGLE_PROCESS, count=5):
    """Store the rows on disk. Of three ranks, the second gets no rows."""
    chunks = np.array_split(np.arange(len(dataset.target)), count)
    layouts = {1: [chunks], 2: [chunks[:2], chunks[2:]], 3: [chunks[:1], [], chunks[1:]]}
    local_indexes = layouts[group.size][group.rank]
    return Partitions.from_iterable(
        map(dataset.take, local_indexes), DiskStore(directory), group, lambda part: len(part.target)
    )


def randomize_weights(head):
    with torch.no_grad():
        head.double().weight.copy_(
            torch.tensor(np.random.default_rng(0).normal(size=head.weight.shape))
        )
    return head


def flatten_values(value):
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return [leaf for item in inner for leaf in flatten_values(item)]
    return [value]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "is_cached"), [(1, False), (2, False), (3, True), (3, False)])
@pytest.mark.parametrize("kind", ["binary", "softmax", "hinge", "multilabel"])
def test_scores_and_curves_equal_those_in_memory(tmp_path, monkeypatch, kind, is_cached, ranks):
    random, outputs = np.random.default_rng(ranks), 1 if kind == "binary" else 4
    head = SigmoidHead(2, outputs, multilabel=kind == "multilabel")
    head = randomize_weights(SoftmaxHead(2, outputs) if kind == "softmax" else head)
    y = np.sort(random.integers(min(outputs + 1, 3), size=200))
    y = random.integers(2, size=(200, 4)) if kind == "multilabel" else y
    # All weights of the first partition are zero.
    weight = None if ranks == 2 else random.uniform(0.1, 3, 200) * (np.arange(200) > 45)
    dataset = ArrayDataset(Design(random.normal(size=(200, 2))), y, max(outputs, 2), weight)

    def evaluate(data):
        actual = evaluate_dataset(head, data, kind != "hinge", range(dataset.class_count))
        curves = [x for item in (*actual.rankings, *actual.calibrations) for x in item]
        return flatten_values(actual.metrics), np.hstack(curves)

    expected = evaluate(dataset)
    if not is_cached:
        monkeypatch.setattr(logits, "MAX_CACHED_CELLS", 0)
        monkeypatch.setattr(logits, "CHUNK_CELLS", 100)
    for actual in run_on_ranks(
        ranks, lambda group: evaluate(build_dataset(partition_rows(dataset, tmp_path, group)))
    ):
        assert actual[0] == pytest.approx(expected[0], abs=1e-12)
        np.testing.assert_allclose(actual[1], expected[1], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "weighted", "sorted", "tied", "rare"])
def test_the_sketch_ranks_within_a_millionth(tmp_path, monkeypatch, case):
    """The sketch has an eighth of its default size for two classes."""
    monkeypatch.setattr(logits, "MAX_CACHED_CELLS", 0)
    monkeypatch.setattr(sketch, "MAX_SKETCH_SIZE", 2**15)
    random = np.random.default_rng(0)
    y = (random.random(250_000) < (0.001 if case == "rare" else 0.4)).astype(int)
    scores = random.normal(size=len(y)) + 2 * y
    weight = random.exponential(size=len(y)) if case == "weighted" else None
    if case == "tied":
        scores[::2] = scores[::2].round()
    chunk = LogitChunk(scores[:, None], y, weight)
    chunk = chunk.take(scores.argsort()) if case == "sorted" else chunk

    def evaluate_partitions(group):
        return evaluate_logits(
            SigmoidHead(1),
            LogitStream.from_chunks(partition_rows(chunk, tmp_path, group), 1),
            False,
            None,
        )

    actual = run_on_ranks(3 if case == "sorted" else 1, evaluate_partitions)[0].metrics
    for key, reference_metric in (
        ("roc_auc", sk.roc_auc_score),
        ("average_precision", sk.average_precision_score),
    ):
        assert actual[key] == pytest.approx(
            reference_metric(y, scores, sample_weight=weight), abs=1e-6
        )


def test_many_classes_are_scored_exactly_in_bounded_memory(monkeypatch):
    random, classes = np.random.default_rng(0), 100
    rows = ArrayDataset(
        Design(random.normal(size=(12_000, 2))), np.arange(12_000) % classes, classes
    )
    head = randomize_weights(SoftmaxHead(2, classes))
    expected = flatten_values(evaluate_dataset(head, rows, True, range(classes)).metrics)
    for name, value in ("MAX_CACHED_CELLS", 0), ("CHUNK_CELLS", 2**17):
        monkeypatch.setattr(logits, name, value)
    monkeypatch.setattr(sketch, "MAX_SKETCH_SIZE", 4)
    tracemalloc.start()
    actual = evaluate_dataset(head, rows, True, range(classes)).metrics
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert flatten_values(actual) == pytest.approx(expected, abs=1e-12)
    assert peak < 8 * len(rows) * classes / 2


def test_the_confusion_of_many_classes_keeps_those_with_most_mistakes(tmp_path):
    random, head = np.random.default_rng(0), SoftmaxHead(1, 20)
    chunk = LogitChunk(
        random.normal(size=(500, 20)), random.integers(20, size=500), random.random(500)
    )
    chunks = LogitStream.from_chunks(partition_rows(chunk, tmp_path), 20)
    indexes, counts, _ = compute_confusion(
        head, chunks, evaluate_logits(head, chunks, True, None).class_counts, False
    )
    full = sk.confusion_matrix(chunk.target, chunk.logits.argmax(1), sample_weight=chunk.weight)
    assert set(indexes) == set((full.sum(1) - full.diagonal()).argsort()[-15:])
    np.testing.assert_allclose(counts[:, :-1], full[np.ix_(indexes, indexes)])
    np.testing.assert_allclose(counts.sum(1), full[indexes].sum(1))


def prepare_with_column(second):
    random = np.random.default_rng(0)
    columns = {"a": random.normal(size=300), "b": second, "w": random.uniform(1, 2, 300)}
    table = Table(pa.table(columns | {"y": np.arange(300) // 100}))
    return prepare_data(table, ColumnOptions(target="y", weight="w"), SplitOptions(test_size=0.3))


def partition_splits(prepared, directory, group):
    train, test = (
        build_dataset(partition_rows(rows, directory, group))
        for rows in (prepared.train, prepared.test)
    )
    return replace(prepared, train=train, test=test)


@pytest.mark.slow
def test_only_rank_zero_writes_and_the_report_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(spread, "_SAMPLE_ELEMENTS", 400)
    prepared = prepare_with_column(np.random.default_rng(1).choice(list("pqr"), 300))
    fields = dict.fromkeys(run_files.FIT_FIELDS, 1) | {
        "advice": None,
        "intercept_correction": None,
    }
    head = randomize_weights(SoftmaxHead(prepared.train.width, 3))
    fit = SimpleNamespace(
        head=head, history=[], loss_parameters={}, **fields | {"status": "converged"}
    )

    def report(name, prepared):
        return run_files.write_report(tmp_path / name, ReportContent(prepared, fit), plots=False)

    expected = report("memory", prepared)
    actual = run_on_ranks(
        3, lambda group: report(str(group.rank), partition_splits(prepared, tmp_path, group))
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "memory"]
    assert (
        actual[0] == actual[1] == actual[2] == json.loads((tmp_path / "0/metrics.json").read_text())
    )
    assert flatten_values(actual[0]) == pytest.approx(flatten_values(expected), abs=1e-12)
    pages = [(tmp_path / name / "report.html").read_text() for name in ("0", "memory")]
    assert pages[0] == pages[1]


@pytest.mark.slow
def test_the_plots_get_the_same_rows(tmp_path):
    prepared, head = (
        prepare_with_column(np.sin(np.arange(300))),
        randomize_weights(SoftmaxHead(2, 3)),
    )

    def collect_plot_data(prepared):
        actual = ReportData.collect(
            ReportContent(prepared, SimpleNamespace(head=head)), True, False
        )
        points = (rows.inputs.dense.ravel() for rows in actual.points.values())
        return np.hstack([actual.confusion.counts.ravel(), *points])

    for actual in run_on_ranks(
        2, lambda group: collect_plot_data(partition_splits(prepared, tmp_path, group))
    ):
        assert len(actual) == 9 + 600 and actual == pytest.approx(collect_plot_data(prepared))
