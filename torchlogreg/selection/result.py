"""Cross-validated selection of a table's penalty, with the curves and the path for the report."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchlogreg.errors import InputWarning
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.metrics.scores import get_metric
from torchlogreg.model.heads import Head
from torchlogreg.selection.folds import make_splits
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.search import (
    PathBatch,
    PathValidator,
    PenaltyGrid,
    ValidationCurve,
    select_point,
)
from torchlogreg.selection.sources import TableFoldSource
from torchlogreg.training.config import FitConfig
from torchlogreg.training.path import PathPoint, RegularizationPath
from torchlogreg.training.trainer import Callback
from torchlogreg.training.weights import Weighting

# A plot cannot distinguish more lines, and the full path of a wide model would exhaust memory.
_MAX_TRACED_WEIGHTS = 60
# Above this many logits (128 MB), threshold tuning fits the folds again instead of storing them.
_MAX_STORED_LOGITS = 16_000_000


class CoefficientTrace:
    """The path of the largest weights of `selected`, then of those that become nonzero first."""

    def __init__(self, selected: PathPoint, scale: np.ndarray, all_terms: Sequence[str]) -> None:
        self.output_count, self.weight_count = len(selected.weight), selected.weight.size
        self._scale, self._all_terms = scale, all_terms
        self._indexes = _find_largest(np.abs(selected.weight * scale).ravel(), _MAX_TRACED_WEIGHTS)
        self._rows: list[np.ndarray] = []

    @property
    def outputs(self) -> np.ndarray:
        return self._indexes // len(self._all_terms)

    @property
    def terms(self) -> list[str]:
        return [self._all_terms[index % len(self._all_terms)] for index in self._indexes]

    @property
    def values(self) -> np.ndarray:
        """Strengths × traced weights, on the scale at which they are penalised."""
        return np.array(self._rows)[:, : len(self._indexes)]

    def add_point(self, point: PathPoint) -> None:
        scaled = (point.weight * self._scale).ravel()
        if capacity := _MAX_TRACED_WEIGHTS - len(self._indexes):
            untraced = np.abs(scaled)
            untraced[self._indexes] = 0
            self._indexes = np.append(self._indexes, _find_largest(untraced, capacity))
        padding = _MAX_TRACED_WEIGHTS - len(self._indexes)
        self._rows.append(np.pad(scaled[self._indexes], (0, padding)))


def _find_largest(magnitudes: np.ndarray, count: int) -> np.ndarray:
    """Return the indexes of up to `count` largest nonzero `magnitudes`, in descending order."""
    indexes = np.flatnonzero(magnitudes)
    if len(indexes) > count:
        indexes = indexes[np.argpartition(-magnitudes[indexes], count)[:count]]
    return indexes[np.argsort(-magnitudes[indexes], kind="stable")]


@dataclass(frozen=True)
class Selection:
    # With the selected penalty, for the fit on all rows that starts from `initial_head`.
    fit_config: FitConfig
    initial_head: Head | None
    metric: str
    rule: str
    # One curve per l1_ratio, and the number of nonzero weights at each of its strengths.
    curves: list[ValidationCurve]
    nonzero_counts: list[np.ndarray]
    # The selected curve, and the index of the selected strength on it.
    curve: ValidationCurve
    strength_index: int
    trace: CoefficientTrace
    total_weight: float
    # For two classes, each row's validation logit at the selected penalty, or NaN if it has none.
    out_of_fold: np.ndarray | None

    @property
    def folds(self) -> int:
        return len(self.curve.scores)

    @property
    def score(self) -> float:
        return float(self.curve.mean[self.strength_index])

    @property
    def table(self) -> dict[str, np.ndarray]:
        """The columns of path.csv, with a row for each l1_ratio and strength."""
        curves = self.curves
        sizes = [len(curve.mean) for curve in curves]
        strengths = np.concatenate([curve.grid.strengths for curve in curves])
        scores = np.hstack([curve.scores for curve in curves])
        is_selected = np.repeat([curve is self.curve for curve in curves], sizes)
        is_selected &= strengths == self.curve.grid.strengths[self.strength_index]
        return {
            "l1_ratio": np.repeat([curve.grid.l1_ratio for curve in curves], sizes),
            "strength": strengths,
            "C": 1 / (strengths * self.total_weight),
            "nonzero": np.concatenate(self.nonzero_counts),
            self.metric: np.concatenate([curve.mean for curve in curves]),
            "std_error": np.concatenate([curve.std_error for curve in curves]),
            "chosen": is_selected.astype(np.int64),
            **{f"fold_{number}": row for number, row in enumerate(scores, 1)},
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the `selection` entry of metrics.json."""
        table = self.table
        row = {name: column[table["chosen"].argmax()].item() for name, column in table.items()}
        penalty = {name: row[name] for name in ("strength", "C", "l1_ratio", "nonzero")}
        settings = {"folds": self.folds, "rule": self.rule, "metric": self.metric}
        return penalty | settings | {"score": self.score, "std_error": row["std_error"]}

    def describe(self) -> str:
        values = self.to_dict()
        ratio = f", l1_ratio {values['l1_ratio']:g}" if len(self.curves) > 1 else ""
        rule = " by the one-standard-error rule" if self.rule == "one_se" else ""
        return (
            f"{self.folds}-fold cross-validation chose strength {values['strength']:.3g} "
            f"(C = {values['C']:.3g}){ratio}{rule}: {self.metric} {self.score:.4f} "
            f"± {values['std_error']:.4f}."
        )


class _SearchRecorder:
    """Reports progress to `callbacks`, and stores out-of-fold logits by l1_ratio and strength."""

    def __init__(
        self, row_count: int, fold_count: int, point_count: int, callbacks: Sequence[Callback]
    ) -> None:
        self.row_count, self.callbacks = row_count, callbacks
        self.fit_count, self.expected_count = 0, fold_count * point_count
        self.stores_logits = row_count * point_count <= _MAX_STORED_LOGITS
        self.logits: dict[tuple[float, float], np.ndarray] = {}

    def add_batch(self, batch: PathBatch) -> None:
        self.fit_count += len(batch.points)
        for callback in self.callbacks:
            callback({"epoch": self.fit_count}, max(self.fit_count, self.expected_count))
        is_binary = batch.head.out_features == 1 and not batch.validation.is_multilabel
        if not (self.stores_logits and is_binary) or callable(batch.split.validation):
            return
        for penalty, logits in zip(batch.penalties, batch.gather_logits().numpy(), strict=True):
            if penalty not in self.logits:
                self.logits[penalty] = np.full(self.row_count, np.nan)
            self.logits[penalty][batch.split.validation] = logits[:, 0]


def select_penalty(
    fit_config: FitConfig,
    source: TableFoldSource,
    cv: CrossValidation,
    callbacks: Sequence[Callback] = (),
) -> Selection:
    """Cross-validate the penalty on `source`. `callbacks` receive the count of fits as `epoch`."""
    dataset, splits = source.dataset, make_splits(source, cv)
    head = fit_config.build_head(dataset.width, dataset.class_count, dataset.is_multilabel)
    metric = get_metric(cv.metric, fit_config.loss)
    weighting = Weighting.from_dataset(dataset, fit_config.class_weight)
    metric_weighting = weighting if metric.is_loss else replace(weighting, class_factors=None)
    ratios = cv.l1_ratios or [float(fit_config.regularization.l1_ratio)]
    count = len(cv.strengths) if isinstance(cv.strengths, Sequence) else cv.strengths
    recorder = _SearchRecorder(len(dataset), len(splits), len(ratios) * count, callbacks)

    def score_batch(batch: PathBatch) -> np.ndarray:
        recorder.add_batch(batch)
        return batch.compute_scores(metric, fit_config.loss, metric_weighting.class_factors)

    def sum_weights(partition: ArrayDataset) -> tuple[float]:
        weight = metric_weighting.compute_row_weights(partition)
        return (float(len(partition) if weight is None else weight.sum()),)

    def weigh_fold(validation: Dataset) -> float:
        return validation.partitions.sum(sum_weights)[0]

    validator = PathValidator(fit_config, source, splits, score_batch, metric.is_loss, weigh_fold)
    if isinstance(cv.strengths, Sequence):
        curves = validator.compute_curves([PenaltyGrid(r, np.array(cv.strengths)) for r in ratios])
    else:
        curves = validator.search_curves(ratios, count)
    curve, index = select_point(curves, cv.rule)
    if index == curve.best_index and curve.is_improving:
        warnings.warn(
            f"The weakest strength tried, {curve.grid.strengths[-1]:.3g}, scored best and the "
            "score was still improving. List weaker ones in cv.strengths, unless a column gives "
            "the target away.",
            InputWarning,
            stacklevel=2,
        )
    point, nonzero_counts, trace = _trace_paths(fit_config, source, curves, curve.grid, index)
    head.load_state_dict({"weight": torch.tensor(point.weight), "bias": torch.tensor(point.bias)})
    fit_config = curve.grid.apply_penalty(fit_config, index)
    logits = recorder.logits.get((curve.grid.l1_ratio, curve.grid.strengths[index]))
    search = metric.name, cv.rule, curves, nonzero_counts, curve, index, trace
    return Selection(fit_config, head, *search, weighting.total_weight, logits)


def _trace_paths(
    fit_config: FitConfig,
    source: TableFoldSource,
    curves: list[ValidationCurve],
    selected_grid: PenaltyGrid,
    index: int,
) -> tuple[PathPoint, list[np.ndarray], CoefficientTrace]:
    """Fit every grid on all rows. Return the selected fit, the nonzero counts and the trace."""
    nonzero_counts = []
    for grid in (curve.grid for curve in curves):
        path = RegularizationPath(grid.apply_penalty(fit_config, 0), source.dataset, source.scaling)
        if grid is selected_grid:
            selected = next(path.fit_strengths([float(grid.strengths[index])]))
            trace = CoefficientTrace(selected, source.scaling.scale, source.encoder.terms.names)
        counts = []
        for point in path.fit_strengths(grid.strengths.tolist()):
            counts.append(np.count_nonzero(point.weight))
            if grid is selected_grid:
                trace.add_point(point)
        nonzero_counts.append(np.array(counts))
    return selected, nonzero_counts, trace
