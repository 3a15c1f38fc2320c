"""The comparison of two finished runs on the rows that they share."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.inference import Estimates, Inference
from torchlogreg.inference.comparison import (
    NestedTest,
    compute_row_losses,
    estimate_mean,
    find_nesting_map,
    run_nested_test,
)
from torchlogreg.matrix.dataset import Dataset, build_dataset
from torchlogreg.model.array_head import ArrayHead
from torchlogreg.pipeline.config import RunConfig
from torchlogreg.pipeline.pipeline import Pipeline
from torchlogreg.pipeline.table_data import TableData
from torchlogreg.predictor import Predictor
from torchlogreg.report.run_files import evaluate_dataset


@dataclass(frozen=True)
class SavedRun:
    name: str
    config: RunConfig
    predictor: Predictor
    # The contents of metrics.json.
    metrics: dict[str, Any]

    @property
    def has_inference(self) -> bool:
        return "parameters" in self.metrics.get("inference", {})

    @cached_property
    def data(self) -> TableData:
        """The run's rows, read again. Raise InputError if they no longer give its scores."""
        assert self.config.data
        data, predictor = (
            replace(self.config.data, keep_raw_rows=True).prepare_data(),
            self.predictor,
        )
        is_same = data.prepared.encoder.terms.names == predictor.terms_
        is_same &= list(data.prepared.target.labels) == list(predictor.target.labels)
        for split in {"train", "test"} & self.metrics.keys() if is_same else ():
            rows, saved = getattr(data.prepared, split), self.metrics[split]["log_loss"]
            loss = (
                math.nan
                if rows is None
                else _evaluate(predictor.array_head, rows, data)["log_loss"]
            )
            is_same &= math.isclose(loss, saved, rel_tol=1e-6, abs_tol=1e-9)
        if not is_same:
            raise InputError(f"The data of {self.name} has changed since that run. Train it again.")
        return data


class ModelScores(NamedTuple):
    # The run's own rows of the split, which include the shared ones.
    row_count: int
    metrics: dict[str, Any]
    # `Inference.statistics`, for training rows.
    statistics: dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Two models on their shared rows of one `split`, "train" or "test"."""

    split: str
    scores: tuple[ModelScores, ...]
    # False for conditional models, whose probabilities are not risks.
    has_risks: bool
    # The first model's mean log-loss minus the second's. On training rows its z is Vuong's test.
    loss_difference: Estimates | None = None
    # The index of the model that is nested in the other, and their test.
    nested_index: int | None = None
    nested_test: NestedTest | None = None


def compare_runs(first: SavedRun, second: SavedRun) -> list[Comparison]:
    """Compare on the training rows if both runs have a likelihood, and on any test rows."""
    runs = first, second
    for run in runs:
        if run.predictor.target.multilabel or not run.predictor.probabilistic:
            raise InputError(f"compare needs one probability per class, which {run.name} lacks.")
    targets = [(run.predictor.target.columns, run.predictor.target.labels) for run in runs]
    if targets[0] != targets[1]:
        described = (
            f"{run.name} has {c[0]!r} with {labels}"
            for run, (c, labels) in zip(runs, targets, strict=True)
        )
        raise InputError(f"The runs have different targets: {', and '.join(described)}.")
    conditional = [run.predictor.array_head.family.is_conditional for run in runs]
    groups = {run.config.data and run.config.data.columns.group for run in runs}
    if any(conditional) and not (all(conditional) and len(groups) == 1):
        raise InputError("A conditional model is comparable only with one of the same data.group.")
    splits = ["train"] * (first.has_inference and second.has_inference)
    if any("imputations" in run.metrics.get("inference", {}) for run in runs):
        if not all("test" in run.metrics for run in runs):
            raise InputError(
                "A run with data.missing=multiple has no likelihood, so compare needs test rows. "
                "For nested models, see term_tests.csv of the larger one."
            )
        splits = []
    splits += ["test"] * (all("test" in run.metrics for run in runs) and not any(conditional))
    shared = (_SharedRows.from_runs(runs, split) for split in splits)
    if not (comparisons := [rows.compare_models() for rows in shared if len(rows.keys)]):
        raise InputError(
            "The runs share no test rows, and are not both fits with p-values of shared training "
            "rows. Train both with experiment=inference, or with the same data.test_size and "
            "data.split_seed."
        )
    return comparisons


@dataclass(frozen=True)
class _SharedRows:
    runs: tuple[SavedRun, ...]
    split: str
    # Each shared row's number in the input, and its index in each run's split.
    keys: np.ndarray
    indexes: tuple[np.ndarray, ...]

    @classmethod
    def from_runs(cls, runs: tuple[SavedRun, ...], split: str) -> "_SharedRows":
        keys = []
        for prepared in (run.data.prepared for run in runs):
            locations = prepared.row_locations if split == "train" else prepared.test_locations
            assert locations
            numbers = locations.gather_vector(lambda table: table.get_row_numbers())
            # A row of trials is a row of events and a row of non-events.
            outcomes = _gather(getattr(prepared, split), "target") if prepared.target.trials else 0
            keys.append(2 * numbers + outcomes)
        shared, *indexes = np.intersect1d(keys[0], keys[1], return_indices=True)
        order = np.argsort(indexes[0])
        return cls(runs, split, shared[order] // 2, tuple(rows[order] for rows in indexes))

    @cached_property
    def datasets(self) -> list[Dataset]:
        pairs = zip(self.runs, self.indexes, strict=True)
        subsets = (getattr(run.data.prepared, self.split).take(rows) for run, rows in pairs)
        datasets = [build_dataset(subset.partitions) for subset in subsets]
        for field in "target", "weight":
            first, second = (_gather(rows, field) for rows in datasets)
            if not np.allclose(first / (first.mean() or 1), second / (second.mean() or 1), 1e-9):
                raise InputError(
                    f"{self.runs[0].name} and {self.runs[1].name} have a different {field} in "
                    "rows of the same number. Train both on one file, with the same data.weight."
                )
        return datasets

    def compare_models(self) -> Comparison:
        heads, inferences, scores = [], [], []
        for run, rows, indexes in zip(self.runs, self.datasets, self.indexes, strict=True):
            head, statistics = run.predictor.array_head, {}
            if self.split == "train":
                head, inference = _refit_model(run, rows, indexes)
                inferences.append(inference)
                statistics = inference.statistics
            heads.append(head)
            row_count = run.metrics[self.split]["rows"]
            scores.append(ModelScores(row_count, _evaluate(head, rows, run.data), statistics))
        comparison = Comparison(self.split, tuple(scores), not heads[0].family.is_conditional)
        if inferences and heads[0].family is heads[1].family:
            counts = [inference.statistics["parameters"] for inference in inferences]
            small, large = (0, 1) if counts[0] <= counts[1] else (1, 0)
            # A constant has no effect on a conditional likelihood.
            intercepts = [
                r.config.fit_config.fit_intercept or heads[0].family.is_conditional
                for r in self.runs
            ]
            designs = self.datasets[small], self.datasets[large]
            mapping = find_nesting_map(*designs, intercepts[large])
            if mapping is not None and intercepts[small] <= intercepts[large]:
                test = run_nested_test(inferences[small], inferences[large], mapping)
                return replace(comparison, nested_index=small, nested_test=test)
        if not comparison.has_risks:  # A conditional likelihood is not a sum over rows.
            return comparison
        return replace(comparison, loss_difference=self._estimate_difference(heads))

    def _estimate_difference(self, heads: list[ArrayHead]) -> Estimates:
        run, rows, units = self.runs[0], self.datasets[0], None
        first, second = map(compute_row_losses, heads, self.datasets)
        prepared = run.data.prepared
        groups = prepared.clusters if self.split == "train" else prepared.held_out_groups["test"]
        if groups is not None and prepared.options.group:
            units = groups[self.indexes[0]]
        elif prepared.options.weight and prepared.options.weight_type != "frequency":
            units = self.keys
        level = run.config.inference.confidence_level
        return estimate_mean(first - second, _gather(rows, "weight"), units, level)


def _refit_model(run: SavedRun, rows: Dataset, indexes: np.ndarray) -> tuple[ArrayHead, Inference]:
    """Fit the run's terms to `rows`, which are its training rows at `indexes`."""
    prepared = run.data.prepared
    groups = None if prepared.groups is None else prepared.groups[indexes]
    strata = prepared.strata and replace(prepared.strata, indexes=prepared.strata.indexes[indexes])
    subset = replace(prepared, train=rows, groups=groups, strata=strata, rows=None)
    options = replace(run.config.inference, exposure=None, term_tests="wald", influence=False)
    config = replace(
        run.config, inference=replace(options, intervals="wald"), threshold=None, report=None
    )
    result = Pipeline(config).train_model(TableData(subset, None))
    if not (result.inference and "parameters" in result.inference.statistics):
        reason = " ".join(result.inference.notes) if result.inference else ""
        raise InputError(f"{run.name} has no valid fit on the shared rows. {reason}".rstrip())
    return result.predictor.array_head, result.inference


def _evaluate(head: ArrayHead, rows: Dataset, data: TableData) -> dict[str, Any]:
    return evaluate_dataset(head.to_module(), rows, True, data.prepared.target.labels).metrics


def _gather(rows: Dataset, field: str) -> np.ndarray:
    """Return the `target` or the `weight` of every row. The default weight is 1."""

    def get_values(part: Any) -> np.ndarray:
        values = getattr(part, field)
        return np.ones(len(part)) if values is None else values

    return rows.partitions.gather_vector(get_values)
