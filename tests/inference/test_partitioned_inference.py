"""Inference on rows that are partitioned on disk or across ranks equals inference in memory."""

import tracemalloc
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from ranks import run_on_ranks
from scipy import sparse
from term_lists import build_terms

from torchlogreg.inference import (
    Firth,
    InferenceOptions,
    compute_inference,
    covariance,
    diagnose_fit,
)
from torchlogreg.inference.separation import linear_programs
from torchlogreg.matrix.dataset import ArrayDataset, build_dataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.model.penalties import Regularization
from torchlogreg.runtime.disk_cache import DiskStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS
from torchlogreg.runtime.partitions import Partitions
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

ROWS = 600
TERMS = ["age", "dose", "smoker", "late", "town[b]", "town[c]", "town[d]"]


@dataclass
class Study:
    dataset: ArrayDataset
    fit_config: dict = field(default_factory=dict)
    options: InferenceOptions | None = None
    groups: np.ndarray | None = None
    separated: tuple = ()
    collinear: tuple = ()
    terms: list = field(default_factory=TERMS.copy)

    def analyze(self, data):
        fit_config = FitConfig(regularization=Regularization(C=np.inf), **self.fit_config)
        fitted = fit(fit_config, data, reference_class=0)
        fitted, diagnosis = diagnose_fit(fit_config, data, None, fitted, build_terms(self.terms))
        table = compute_inference(
            fit_config,
            data,
            None,
            fitted,
            diagnosis,
            build_terms(self.terms),
            self.options,
            self.groups,
            0,
        )
        return fitted.status, diagnosis, table

    def partition(self, directory, group=SINGLE_PROCESS, partition_count=4):
        """Store the rows on disk. Of three ranks, the middle one gets no rows."""
        edges = np.linspace(0, len(self.dataset), partition_count + 1).astype(int)
        cuts = {1: [0, partition_count], 2: [0, 1, partition_count], 3: [0, 2, 2, partition_count]}[
            group.size
        ]
        local_ranges = list(pairwise(edges))[cuts[group.rank] : cuts[group.rank + 1]]
        partitions = (self.dataset.take(np.arange(*ends)) for ends in local_ranges)
        return build_dataset(Partitions.from_iterable(partitions, DiskStore(directory), group))


def make_patients(classes=2, rows=ROWS):
    """Return rows sorted by class. Town d is only in the middle rows; `late` has one 3."""
    random = np.random.default_rng(classes)
    numbers = random.normal(size=(rows, 2))
    utility = numbers @ random.normal(size=(2, classes)) + random.gumbel(size=(rows, classes))
    order = np.argsort(utility.argmax(1), kind="stable")
    dense = np.c_[numbers[order] * [10, 1] + [50, 0], random.integers(0, 2, (rows, 2))]
    dense[-2, 3] = 3
    target, town = utility.argmax(1)[order], random.integers(0, 3, rows)
    town[310:330], target[310:330] = 3, np.arange(20) % classes
    levels = Csr.from_scipy(sparse.csr_array(np.eye(4)[town][:, 1:]))._replace(values=None)
    return ArrayDataset(Design(dense, levels), target, classes)


def add_weights(dataset):
    """Add frequency weights that are all zero in the first of four partitions."""
    weight = np.random.default_rng(0).integers(0, 4, ROWS).astype(float)
    weight[: ROWS // 4] = 0
    return replace(dataset, weight=weight)


def add_offset(dataset):
    return replace(dataset, offset=np.sin(np.arange(ROWS)))


def make_separated(dataset):
    """Remove class 0 from town d."""
    target = dataset.target.copy()
    target[310:330] = np.maximum(target[310:330], 1)
    return replace(dataset, target=target)


def replace_values(dataset, rows, column, values):
    dense = dataset.inputs.dense.copy()
    dense[rows, column] = values(dense)
    return replace(dataset, inputs=replace(dataset.inputs, dense=dense))


BINARY, MULTICLASS, ALL_ROWS = make_patients(), make_patients(3), slice(None)
PROFILE, ROBUST = InferenceOptions("profile"), InferenceOptions(covariance="robust")
CLUSTER = InferenceOptions(covariance="cluster")
# Clusters of seven rows, some spanning partitions, and 30 clusters in all partitions.
GROUPS = np.where(np.arange(ROWS) % 3, np.arange(ROWS) // 7, -1 - np.arange(ROWS) % 90)
OVR = {"head": "sigmoid"}
LABELS = np.c_[BINARY.target, np.arange(ROWS) % 3 == 0]
STUDIES = {
    "profiles": Study(add_offset(BINARY), options=PROFILE),
    "weights": Study(add_weights(MULTICLASS)),
    "robust": Study(add_weights(MULTICLASS), options=ROBUST),
    "class weights": Study(add_weights(MULTICLASS), {**OVR, "class_weight": {0: 2.0, 2: 0.3}}),
    "clusters": Study(add_weights(add_offset(BINARY)), options=CLUSTER, groups=GROUPS),
    "softmax clusters": Study(MULTICLASS, options=CLUSTER, groups=GROUPS.astype(str)),
    "labels": Study(replace(BINARY, target=LABELS), options=ROBUST),
    "firth": Study(make_separated(BINARY), {"optimizer": Firth()}, InferenceOptions("wald")),
    "rare level": Study(make_separated(BINARY), separated=("town[d]",)),
    "rare level of softmax": Study(make_separated(MULTICLASS), separated=("town[d]",)),
    "sentinel": Study(
        replace_values(make_separated(BINARY), 0, 1, lambda _: 1e12), separated=("town[d]",)
    ),
    "leak": Study(replace(BINARY, target=(BINARY.inputs.dense[:, 0] > 50) * 1), separated=("age",)),
    "collinear": Study(
        replace_values(
            make_separated(BINARY), ALL_ROWS, 3, lambda dense: dense[:, 0] - dense[:, 1]
        ),
        separated=("town[d]",),
        collinear=("age", "dose", "late"),
    ),
}


def assert_equivalent(actual, expected):
    assert actual[:2] == expected[:2]
    table, expected_table = actual[2], expected[2]
    assert table.notes == expected_table.notes
    for estimates, reference in (
        (table, expected_table),
        (table.marginal_effects, expected_table.marginal_effects),
    ):
        assert (estimates is None) == (reference is None)
        for name in ("std_error", "p_value", "ci_low", "ci_high") if estimates else ():
            approximate = approx(getattr(reference, name), rel=1e-4, abs=1e-6, nan_ok=True)
            assert getattr(estimates, name) == approximate, name
    pairs = zip(*(t.statistics.get("outputs", []) for t in (table, expected_table)), strict=True)
    for statistics, expected_statistics in (table.statistics, expected_table.statistics), *pairs:
        assert statistics.keys() == expected_statistics.keys()
        for key in expected_statistics.keys() - {"outputs"}:
            value = expected_statistics[key]
            assert statistics[key] == (approx(value, 1e-4) if isinstance(value, float) else value)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_partitions_and_ranks_match_memory(name, tmp_path, monkeypatch):
    study = STUDIES[name]
    expected = study.analyze(study.dataset)
    assert (tuple(expected[1].separated), tuple(expected[1].collinear)) == (
        study.separated,
        study.collinear,
    )
    assert name == "leak" or np.isfinite(expected[2].std_error[-1, 3])
    # Small limits, so that these few rows take several chunks, passes and rounds.
    monkeypatch.setattr(covariance, "_CHUNK_ELEMENTS", 200)
    monkeypatch.setattr(covariance, "_PASS_ELEMENTS", 200)
    monkeypatch.setattr(linear_programs, "_CONSTRAINTS_PER_ROUND", 20)
    assert_equivalent(study.analyze(study.partition(tmp_path)), expected)
    count = 2 + list(STUDIES).index(name) % 2
    for actual in run_on_ranks(
        count, lambda group: study.analyze(study.partition(tmp_path, group))
    ):
        assert_equivalent(actual, expected)


@settings(derandomize=True, deadline=None, max_examples=5)
@given(st.integers(0, 10**6), st.integers(2, 3), st.integers(2, 4), st.integers(12, 40))
def test_partitioning_does_not_change_the_separation_status(
    tmp_path_factory, seed, classes, columns, rows
):
    random = np.random.default_rng(seed)
    X = random.integers(0, 3, (rows, columns)).astype(float)
    utility = (X - 1) @ random.normal(size=(columns, classes)) * 2
    y = (utility + random.gumbel(size=utility.shape)).argmax(1)
    y[:classes] = np.arange(classes)
    study = Study(ArrayDataset(Design(X), y, classes), terms=TERMS[:columns])
    status, _, table = study.analyze(study.partition(tmp_path_factory.getbasetemp()))
    expected = study.analyze(study.dataset)
    assert status == expected[0]
    assert table.std_error == approx(expected[2].std_error, rel=1e-4, nan_ok=True)


def test_one_sided_levels_are_detected_above_the_parameter_limit(tmp_path):
    random = np.random.default_rng(0)
    levels = sparse.csr_array((np.ones(6000), (np.arange(6000), random.integers(0, 2100, 6000))))
    design = Design(np.empty((6000, 0)), Csr.from_scipy(levels))
    events = np.arange(6000) // 3000
    study = Study(ArrayDataset(design, events, 2), {"epochs": 1}, terms=[*map(str, range(2100))])
    one_sided = np.flatnonzero((levels.T @ events > 0) != (levels.T @ (1 - events) > 0))
    assert study.analyze(study.partition(tmp_path))[1].separated == [*map(str, one_sided)]


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def measure_peak_memory(partition_count):
        data = Study(make_separated(make_patients(rows=4000 * partition_count))).partition(
            tmp_path, partition_count=partition_count
        )
        fit_config = FitConfig(regularization=Regularization(C=np.inf))
        fitted = fit(fit_config, data)
        tracemalloc.start()
        try:
            fitted, diagnosis = diagnose_fit(fit_config, data, None, fitted, build_terms(TERMS))
            table = compute_inference(
                fit_config, data, None, fitted, diagnosis, build_terms(TERMS), ROBUST
            )
            assert diagnosis.separated == ["town[d]"] and table.marginal_effects
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    baseline = measure_peak_memory(2)
    assert measure_peak_memory(12) < 2 * baseline
