"""Validation curves: regularization paths fitted in each fold and scored on its validation rows."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched, chain, islice, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.design import Design, Scaling
from torchlogreg.metrics.conditional import condition_logits
from torchlogreg.metrics.logits import LogitStream
from torchlogreg.metrics.scores import Metric, PathScorer
from torchlogreg.metrics.sums import split_by_model
from torchlogreg.model.heads import Head
from torchlogreg.model.losses import Loss
from torchlogreg.model.penalties import Regularization
from torchlogreg.runtime.threads import (
    get_thread_count,
    prefetch_in_threads,
    reserve_kernel_threads,
)
from torchlogreg.selection.folds import Split
from torchlogreg.selection.sources import FoldSource
from torchlogreg.training.config import FitConfig
from torchlogreg.training.logits import compute_logits
from torchlogreg.training.path import PathPoint, RegularizationPath
from torchlogreg.training.weights import Weighting

# The maximum number of logits, or of coefficients, in one batch of path points: 16 MB.
_MAX_BATCH_CELLS = 2_000_000
# Folds are fitted in threads from this many cells × strengths, while all fit in 512 MB.
_MIN_THREADED_WORK, _MAX_THREADED_CELLS = 500_000, 64_000_000
_MAX_GRID_EXTENSIONS = 4
# A curve has plateaued if a tenfold weaker penalty improves the score by less than this fraction.
_PLATEAU_TOLERANCE = 1e-3
# Scores that differ by less than this are tied.
_TIE_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class PenaltyGrid:
    """Descending `strengths`. With `Cs` they are 1/C, relative to each fold's summed loss."""

    l1_ratio: float
    strengths: np.ndarray
    Cs: np.ndarray | None = None

    def compute_Cs(self, total_weight: float) -> np.ndarray:
        return 1 / (self.strengths * total_weight) if self.Cs is None else self.Cs

    def apply_penalty(self, fit_config: FitConfig, index: int) -> FitConfig:
        """Return `fit_config` with the penalty at `index` of the grid."""
        if self.Cs is None:
            penalty = Regularization(strength=float(self.strengths[index]), l1_ratio=self.l1_ratio)
        else:
            penalty = Regularization(C=float(self.Cs[index]), l1_ratio=self.l1_ratio)
        return replace(fit_config, regularization=penalty)

    def fit_path(
        self, fit_config: FitConfig, train: Dataset, scaling: Scaling | None
    ) -> Iterator[PathPoint]:
        strengths, class_weight = self.strengths, fit_config.class_weight
        if self.Cs is not None:
            strengths = strengths / Weighting.from_dataset(train, class_weight).total_weight
        path = RegularizationPath(self.apply_penalty(fit_config, 0), train, scaling)
        return path.fit_strengths(strengths.tolist())

    def build_extension(self, count: int) -> "PenaltyGrid":
        """Return the next `count` strengths of the geometric sequence."""
        ratio = self.strengths[-1] / self.strengths[-2]
        return replace(self, strengths=self.strengths[-1] * ratio ** np.arange(1, count + 1))


@dataclass(frozen=True)
class ValidationCurve:
    grid: PenaltyGrid
    # Folds × strengths; NaN in a fold where the metric is undefined.
    scores: np.ndarray
    fold_weights: np.ndarray
    lower_is_better: bool

    @cached_property
    def _defined_folds(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the folds without NaN, and a column of their normalized weights."""
        is_defined = ~np.isnan(self.scores).any(1)
        if is_defined.sum() < min(2, len(is_defined)):
            raise InputError(
                "The metric is undefined in nearly every fold, as the held-out rows lack a class. "
                "Use fewer folds, or choose by log-loss."
            )
        weights = self.fold_weights[is_defined, None]
        return self.scores[is_defined], weights / weights.sum()

    @cached_property
    def mean(self) -> np.ndarray:
        scores, weights = self._defined_folds
        return (weights * scores).sum(0)

    @cached_property
    def std_error(self) -> np.ndarray:
        scores, weights = self._defined_folds
        return np.sqrt((weights * (scores - self.mean) ** 2).sum(0) / max(len(scores) - 1, 1))

    @property
    def cost(self) -> np.ndarray:
        return self.mean if self.lower_is_better else -self.mean

    @property
    def best_index(self) -> int:
        return self._find_strongest_within(0.0)

    @property
    def one_se_index(self) -> int:
        return self._find_strongest_within(self.std_error[self.best_index])

    @property
    def is_improving(self) -> bool:
        """Whether the weakest strength is the best, and the curve has not plateaued there."""
        cost, strengths = self.cost, self.grid.strengths
        if len(cost) < 2 or self.best_index < len(cost) - 1:
            return False
        gain_per_decade = (cost[-2] - cost[-1]) / np.log10(strengths[-2] / strengths[-1])
        return bool(gain_per_decade > _PLATEAU_TOLERANCE * np.abs(cost).max())

    def select_fold(self, fold: int) -> "ValidationCurve":
        return replace(self, scores=self.scores[[fold]], fold_weights=self.fold_weights[[fold]])

    def _find_strongest_within(self, margin: float) -> int:
        return int(np.argmax(self.cost <= self.cost.min() + margin + _TIE_TOLERANCE))


def select_point(curves: Sequence[ValidationCurve], rule: str) -> tuple[ValidationCurve, int]:
    """Return the curve with the best score, and the index on it that `rule` selects."""
    min_cost = min(curve.cost.min() for curve in curves)
    tied = [curve for curve in curves if curve.cost.min() <= min_cost + _TIE_TOLERANCE]
    best = max(tied, key=lambda curve: curve.grid.strengths[curve.best_index])
    return best, best.one_se_index if rule == "one_se" else best.best_index


@dataclass(frozen=True)
class PathBatch:
    """Consecutive points of one fold's path, with their logits on its validation rows."""

    fold: int
    split: Split
    validation: Dataset
    # It supplies the link function and the decision rule; its coefficients are unused.
    head: Head
    # The l1_ratio and the strength of each point.
    penalties: list[tuple[float, float]]
    points: Sequence[PathPoint]
    logits: LogitStream

    def gather_logits(self) -> Tensor:
        """Return points × validation rows × outputs, on every rank."""
        logits = torch.from_numpy(self.logits.gather_rows().logits)
        return split_by_model(logits, self.head.out_features)

    def compute_scores(
        self, metric: Metric, loss: Loss, class_weights: np.ndarray | None
    ) -> np.ndarray:
        return metric.compute_scores(PathScorer(self.head, loss, self.logits, class_weights))


@dataclass(frozen=True)
class PathValidator:
    """Fits penalty grids in every fold, and scores each batch of points with `score_batch`."""

    fit_config: FitConfig
    source: FoldSource
    splits: Sequence[Split]
    score_batch: Callable[[PathBatch], np.ndarray]
    lower_is_better: bool = False
    # A fold's weight in the mean score, given its validation rows.
    compute_fold_weight: Callable[[Dataset], float] = lambda validation: 1.0

    def compute_curves(self, grids: Sequence[PenaltyGrid]) -> list[ValidationCurve]:
        paths = (self._prepare_fold(fold, grids) for fold in range(len(self.splits)))
        prefetched = prefetch_in_threads(paths, self._choose_thread_count(grids))
        with torch.no_grad(), reserve_kernel_threads(), closing(prefetched):
            results = list(starmap(partial(self._score_fold, grids), prefetched))
        fold_scores, fold_weights, unconverged_counts = zip(*results, strict=True)
        if unconverged_count := sum(unconverged_counts):
            fit_count = len(self.splits) * sum(len(grid.strengths) for grid in grids)
            warnings.warn(
                f"{unconverged_count:,} of the {fit_count:,} fits in the folds did not converge, "
                "so their scores are approximate. Allow more iterations, or leave out the weakest "
                "penalties.",
                InputWarning,
                stacklevel=2,
            )
        return [
            ValidationCurve(grid, np.array(scores), np.array(fold_weights), self.lower_is_better)
            for grid, *scores in zip(grids, *fold_scores, strict=True)
        ]

    def search_curves(self, l1_ratios: Sequence[float], count: int) -> list[ValidationCurve]:
        """Score `count` strengths per l1_ratio, and extend each curve while it is improving."""
        curves = self.compute_curves([self._build_grid(ratio, count) for ratio in l1_ratios])
        for _ in range(_MAX_GRID_EXTENSIONS):
            indexes = [index for index, curve in enumerate(curves) if curve.is_improving]
            if not indexes:
                break
            grids = [curves[index].grid.build_extension((count + 1) // 2) for index in indexes]
            for index, extension in zip(indexes, self.compute_curves(grids), strict=True):
                curve = curves[index]
                strengths = np.append(curve.grid.strengths, extension.grid.strengths)
                grid = replace(curve.grid, strengths=strengths)
                scores = np.hstack([curve.scores, extension.scores])
                curves[index] = replace(curve, grid=grid, scores=scores)
        return curves

    def _build_grid(self, l1_ratio: float, count: int) -> PenaltyGrid:
        """Return `count` strengths that descend from the weakest that zeroes every coefficient."""
        fit_config = replace(self.fit_config, regularization=Regularization(l1_ratio=l1_ratio))
        dataset = self.source.dataset
        start = RegularizationPath(fit_config, dataset, self.source.scaling).compute_max_strength()
        # With more columns than rows, a weak L1 penalty is slow to fit and seldom the best.
        decades = 6 if l1_ratio == 0 else 2 if dataset.width > len(dataset) else 4
        # If every column is constant or unpenalised, the strength has no effect.
        start = start if 0 < start < np.inf else 1.0
        return PenaltyGrid(l1_ratio, start * np.logspace(0, -decades, count))

    def _choose_thread_count(self, grids: Sequence[PenaltyGrid]) -> int:
        """Return how many folds to fit at a time. Each holds a copy of its rows and its paths."""
        dataset, config = self.source.dataset, self.fit_config
        may_use_gpu = config.device != "cpu" and torch.cuda.is_available()
        is_built_in = config.loss.is_built_in and config.optimizer.schema_name in (
            "auto",
            "newton",
            "lbfgs",
        )
        if may_use_gpu or not (isinstance(dataset, ArrayDataset) and is_built_in):
            return 1
        design, point_count = dataset.inputs, sum(len(grid.strengths) for grid in grids)
        cell_count = len(design) * design.dense.shape[1] + (
            2 * len(design.sparse.indices) if design.sparse else 0
        )
        if cell_count * point_count < _MIN_THREADED_WORK:
            return 1
        cell_count += (point_count * design.width + 10 * len(design)) * dataset.class_count
        return max(1, min(get_thread_count(), _MAX_THREADED_CELLS // cell_count - 1))

    def _prepare_fold(
        self, fold: int, grids: Sequence[PenaltyGrid]
    ) -> tuple[tuple[int, Dataset], Iterator[PathPoint]]:
        """Return the fold with its validation rows, and the lazy points of all its paths."""
        train, scaling, validation = self.source.build_fold(*self.splits[fold])
        paths = (grid.fit_path(self.fit_config, train, scaling) for grid in grids)
        # The first path is built in this thread, since a small one takes mostly the GIL's time.
        return (fold, validation), chain(next(paths), chain.from_iterable(paths))

    def _score_fold(
        self, grids: Sequence[PenaltyGrid], key: tuple[int, Dataset], path: Iterable[PathPoint]
    ) -> tuple[list[Any], float, int]:
        """Return each grid's scores, the fold's weight, and the number of unconverged fits."""
        (fold, validation), all_points = key, iter(path)
        split = self.splits[fold]
        head = self.fit_config.build_head(1, validation.class_count, validation.is_multilabel)
        cells_per_point = head.out_features * max(len(validation), validation.width)
        batch_size = max(1, _MAX_BATCH_CELLS // cells_per_point)
        grid_scores, unconverged_count = [], 0
        for grid in grids:
            scores: list[float] = []
            for points in batched(islice(all_points, len(grid.strengths)), batch_size):
                strengths = grid.strengths[len(scores) :][: len(points)].tolist()
                penalties = [(grid.l1_ratio, strength) for strength in strengths]
                # An ordinal model's single row of weights is repeated for each logit.
                weight = np.concatenate([point.weight for point in points])
                if (repeat_count := head.out_features // len(points[0].weight)) > 1:
                    weight = weight.repeat(repeat_count, 0)
                bias = np.concatenate([point.bias for point in points])
                logits = stream_logits(validation, weight, bias)
                if head.family.is_conditional:
                    logits = condition_logits(validation, logits)
                batch = PathBatch(fold, split, validation, head, penalties, points, logits)
                scores.extend(self.score_batch(batch))
                unconverged_count += sum(point.status != "converged" for point in points)
            grid_scores.append(np.array(scores, float))
        next(all_points, None)  # Ends the path, which releases the fold's training rows.
        return grid_scores, self.compute_fold_weight(validation), unconverged_count


def stream_logits(dataset: Dataset, weight: np.ndarray, bias: np.ndarray) -> LogitStream:
    """Return the logits of `dataset`, including its offset, with a column per row of `weight`."""
    active = np.flatnonzero(weight.any(0))
    # Along the lasso path of a wide matrix, most columns never get a nonzero coefficient.
    use_subset = dataset.sample_rows.inputs.sparse is None and 0 < 2 * len(active) < dataset.width
    weight = weight[:, active] if use_subset else weight

    def compute_chunk(rows: ArrayDataset) -> Any:
        design = Design(rows.inputs.dense[:, active]) if use_subset else rows.inputs
        logits = compute_logits(design, weight, bias)
        if rows.offset is not None:
            logits += logits.new_tensor(rows.offset)[:, None]
        return logits if logits.is_cuda else logits.numpy()

    return LogitStream.from_dataset(dataset, len(weight), compute_chunk)
