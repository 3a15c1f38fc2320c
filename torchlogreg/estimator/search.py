"""The select stage with scikit-learn's conventions: a grid of C, a splitter and a scorer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from statistics import mean
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import _check_method_params
from torch import Tensor

from torchlogreg.errors import InputError
from torchlogreg.estimator.arguments import invert_strengths
from torchlogreg.estimator.base import LinearClassifier
from torchlogreg.estimator.inputs import to_host
from torchlogreg.estimator.soft_labels import harden_labels
from torchlogreg.estimator.targets import is_event_first, reorder_head
from torchlogreg.estimator.training_data import EstimatorData
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.metrics.scores import METRICS
from torchlogreg.model.heads import Head
from torchlogreg.model.penalties import Regularization
from torchlogreg.pipeline.training_data import TrainingData
from torchlogreg.selection.folds import Split, make_splits, validate_splits
from torchlogreg.selection.options import DEFAULT_STRENGTH_COUNT, CrossValidation
from torchlogreg.selection.search import (
    PathBatch,
    PathValidator,
    PenaltyGrid,
    ValidationCurve,
    select_point,
)
from torchlogreg.training.config import FitConfig
from torchlogreg.training.weights import Weighting

# The `scoring` values that are computed for a whole path at once. Others are called per C.
_PATH_METRICS: dict[str | None, str] = {
    "auto": "log_loss",
    None: "accuracy",
    "neg_log_loss": "log_loss",
    "neg_brier_score": "brier",
    **{name: name for name, metric in METRICS.items() if not metric.is_loss},
}


def make_cv_splits(
    cv: Any, X: Any, y: Any, data: EstimatorData, groups: Any, **params: Any
) -> list[Split]:
    """Interpret `cv` as scikit-learn does, except that a fold count never splits a group."""
    targets, source = data.targets, data.fold_source
    if (cv is None or isinstance(cv, Integral)) and source.groups is not None:
        return make_splits(source, CrossValidation(5 if cv is None else int(cv)))
    labels = targets.target if targets.rows is None else np.asarray(to_host(harden_labels(y)))
    labels = labels.argmax(1) if targets.one_hot and labels.ndim == 2 else labels
    indexes, splitter = np.arange(len(labels)), check_cv(cv, labels, classifier=True)
    # A custom splitter may depend on the labels, not only on their class indexes.
    if targets.rows is None and labels.ndim == 1 and hasattr(cv, "split"):
        labels = targets.classes[labels]

    def find_examples(rows: Any) -> np.ndarray:
        rows = indexes[np.asarray(to_host(rows))] if len(rows) else rows
        return rows if targets.rows is None else np.flatnonzero(np.isin(targets.rows, rows))

    pairs = splitter.split(X, labels, to_host(groups), **params)
    splits = [Split._make(map(find_examples, pair)) for pair in pairs]
    return validate_splits(splits, targets.target, targets.weight)


class PrecomputedClassifier(LinearClassifier):
    """A fitted model for a scorer, with the logits of the rows `X` already computed."""

    @classmethod
    def from_logits(cls, X: Any, logits: Tensor, head: Head, **attributes: Any) -> Self:
        model, classes = cls(), attributes["classes_"]
        if is_event_first(classes):
            logits, head = -logits, reorder_head(head, [1, 0])
            attributes = {name: -attributes[name] for name in ("coef_", "intercept_")}
            attributes["classes_"] = classes[::-1]
        model.__dict__.update(attributes, _X=X, _cached_logits=logits, _head=head)
        return model

    def fit(self, X: Any, y: Any) -> None:
        raise InputError("A scorer cannot refit the model that it is given.")

    def _compute_logits(self, X: Any, offset: Any) -> Tensor:
        if X is not vars(self)["_X"]:
            raise InputError("A scorer must predict on the same X object that it is given.")
        return vars(self)["_cached_logits"]


@dataclass(frozen=True)
class Scoring:
    """The `scoring` parameter, with the metadata that is routed to it."""

    scorer: Any
    params: dict[str, Any]
    # The keyword by which the scorer receives the row weights, if it does.
    weight_name: str | None

    @classmethod
    def from_metadata(cls, scorer: Any, routed: Any, sample_weight: Any) -> Self:
        if routed is None or not callable(scorer):
            return cls(None if scorer == "warn" else scorer, {}, "sample_weight")
        params = dict(routed["scorer"]["score"])
        name = next((name for name, value in params.items() if value is sample_weight), None)
        return cls(scorer, params, name)

    def call_scorer(self, model: LinearClassifier, X: Any, y: Any, weight: Any) -> float:
        weights = {self.weight_name: weight} if self.weight_name and weight is not None else {}
        return get_scorer(self.scorer)(model, X, y, **self.params | weights)


def _make_batch_scorer(
    scoring: Scoring, fit_config: FitConfig, data: EstimatorData, ranks: Mapping[float, int]
) -> Callable[[PathBatch], np.ndarray]:
    """Return `scoring` for a batch. Rows count by sample × class weight, as in scikit-learn.

    A scorer is called for the strengths of a batch in the order of their `ranks`.
    """
    classes, class_weights = data.targets.classes, None
    if isinstance(by_class := fit_config.class_weight, Mapping) and not data.train.is_multilabel:
        class_weights = np.array([by_class.get(k, 1) for k in range(len(classes))], float)
    if not callable(scoring.scorer) and scoring.scorer in list(_PATH_METRICS):
        metric = METRICS[_PATH_METRICS[scoring.scorer]]
        sign = -1 if metric.is_loss else 1
        return lambda batch: sign * batch.compute_scores(metric, fit_config.loss, class_weights)
    get_scorer(scoring.scorer)  # Rejects an unknown name before any fit.
    if data.targets.rows is not None and set(scoring.params) - {scoring.weight_name}:
        raise InputError("Metadata for the scorer supports neither trials nor dropped rows.")
    X = to_host(data.X)
    X = X.tocsr() if issparse(X) else X if hasattr(X, "shape") else np.asarray(X)

    def score_batch(batch: PathBatch) -> np.ndarray:
        validation, rows = batch.validation.sample_rows, _safe_indexing(X, batch.split.validation)
        y = validation.target if validation.is_multilabel else classes[validation.target]
        weight, scores, fold_scoring = validation.weight, np.empty(len(batch.points)), scoring
        if scoring.params:
            params = _check_method_params(X, scoring.params, batch.split.validation)
            fold_scoring = replace(scoring, params=params)
        if class_weights is not None:
            weight = class_weights[validation.target] * (1 if weight is None else weight)
        all_logits = batch.gather_logits()
        for index in np.argsort([ranks.get(s, 0) for _, s in batch.penalties], stable=True):
            point, logits = batch.points[index], all_logits[index]
            fitted = {"classes_": classes, "coef_": point.weight, "intercept_": point.bias}
            model = PrecomputedClassifier.from_logits(rows, logits, batch.head, **fitted)
            scores[index] = fold_scoring.call_scorer(model, rows, y, weight)
        return scores

    return score_batch


@dataclass(frozen=True)
class GridSearchResult:
    fit_config: FitConfig
    # The mean of the folds' coefficients at the selected penalty.
    initial_head: Head | None
    # The estimator's attributes `alpha_`, `Cs_`, `scores_`, `n_iter_` and `coefs_paths_`.
    alpha: float
    Cs: np.ndarray
    scores: np.ndarray
    iterations: np.ndarray
    coefs_paths: np.ndarray | None
    out_of_fold: None = None


@dataclass(frozen=True)
class GridSearch:
    # None extends the grid for as long as the score improves.
    values: np.ndarray | None
    # Whether `values` are alphas instead of Cs.
    uses_alphas: bool
    l1_ratios: list[float]
    splits: list[Split]
    scoring: Scoring
    rule: str
    # Select each fold's own best penalty, and return their mean.
    per_fold: bool

    @property
    def alphas(self) -> np.ndarray | None:
        is_unchanged = self.uses_alphas or self.values is None
        return self.values if is_unchanged else invert_strengths(self.values)

    def select_penalty(self, fit_config: FitConfig, data: TrainingData) -> GridSearchResult:
        assert isinstance(data, EstimatorData)
        train, fold_count = data.train, len(self.splits)
        total_weight = Weighting.from_dataset(train, fit_config.class_weight).total_weight
        fold_config = _fix_balanced_weights(fit_config, train)
        ranks = {} if self.alphas is None else {a: k for k, a in enumerate(self.alphas.tolist())}
        compute_scores = _make_batch_scorer(self.scoring, fold_config, data, ranks)
        iterations: dict[tuple[float, float], list[int]] = {}
        # By l1_ratio and strength: folds × outputs × (columns + intercept).
        paths: dict[tuple[float, float], np.ndarray] = {}

        def score_batch(batch: PathBatch) -> np.ndarray:
            # With an encoder each fold has different terms, so no paths are stored.
            if data.columns.encoder is None:
                _store_coefficients(paths, batch, fold_count)
            for penalty, point in zip(batch.penalties, batch.points, strict=True):
                iterations.setdefault(penalty, [0] * fold_count)[batch.fold] = point.iterations
            return compute_scores(batch)

        validator = PathValidator(fold_config, data.fold_source, self.splits, score_batch)
        ratios = list(dict.fromkeys(self.l1_ratios))
        if self.values is None:
            curves = validator.search_curves(ratios, DEFAULT_STRENGTH_COUNT)
        else:
            if self.uses_alphas:
                Cs = invert_strengths(alphas := np.unique(self.values)[::-1])
            else:
                alphas = invert_strengths(Cs := np.unique(self.values))
            curves = validator.compute_curves([PenaltyGrid(ratio, alphas, Cs) for ratio in ratios])
        choices = dict.fromkeys(range(fold_count), self._select_point(curves))
        if self.per_fold:
            folds = np.flatnonzero(~np.isnan(curves[0].scores).any(1)).tolist()
            choices = {k: self._select_point([c.select_fold(k) for c in curves]) for k in folds}
        points = [(fold, curve.grid, index) for fold, (curve, index) in choices.items()]
        # `statistics.mean` is exact, so a value that all folds share is returned unchanged.
        C = mean(float(grid.compute_Cs(total_weight)[index]) for _, grid, index in points)
        alpha = float(invert_strengths(C))
        if self.uses_alphas:
            alpha = mean(float(grid.strengths[index]) for _, grid, index in points)
            C = float(invert_strengths(alpha))
        penalty = Regularization(C=C, l1_ratio=mean(grid.l1_ratio for _, grid, _ in points))
        head = None
        if paths:
            thetas = [paths[grid.l1_ratio, grid.strengths[index]][k] for k, grid, index in points]
            theta = torch.from_numpy(np.mean(thetas, 0))
            head = fit_config.build_head(train.width, train.class_count, train.is_multilabel)
            head.load_state_dict({"weight": theta[:, :-1], "bias": theta[:, -1]})
        arrays = self._build_arrays(
            curves, paths, iterations, total_weight, train.width + bool(fit_config.fit_intercept)
        )
        return GridSearchResult(replace(fit_config, regularization=penalty), head, alpha, *arrays)

    def _select_point(self, curves: list[ValidationCurve]) -> tuple[ValidationCurve, int]:
        """Ties go to the first of the given alphas, as in scikit-learn, or to the smallest C."""
        if not (self.uses_alphas and self.rule == "best"):
            return select_point(curves, self.rule)
        indexes = _find_indexes(curves[0].grid, self.alphas)
        costs = np.array([curve.cost[indexes] for curve in curves]).T
        index, curve_index = np.argwhere(costs <= costs.min() + 1e-12)[0]
        return curves[curve_index], int(indexes[index])

    def _build_arrays(
        self,
        curves: list[ValidationCurve],
        paths: dict[Any, Any],
        iterations: dict[Any, list[int]],
        total_weight: float,
        width: int,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
        """Return `Cs_`, `scores_`, `n_iter_` and `coefs_paths_`, in the order of the arguments."""
        alphas, ratios, coefs = self.alphas, self.l1_ratios, None
        by_ratio = {curve.grid.l1_ratio: curve for curve in curves}
        count = max(len(curve.mean) for curve in curves) if alphas is None else len(alphas)
        all_Cs = np.full((len(ratios), count), np.nan)
        scores = np.full((len(self.splits), *all_Cs.shape), np.nan)
        step_counts = np.zeros(scores.shape, np.int32)
        if paths:
            coefs = np.empty((*scores.shape, next(iter(paths.values())).shape[1], width))
        for row, ratio in enumerate(ratios):
            curve, grid = by_ratio[ratio], by_ratio[ratio].grid
            indexes = _find_indexes(grid, alphas)
            all_Cs[row, : len(indexes)] = grid.compute_Cs(total_weight)[indexes]
            scores[:, row, : len(indexes)] = curve.scores[:, indexes]
            counts = [iterations[ratio, strength] for strength in grid.strengths[indexes]]
            step_counts[:, row, : len(indexes)] = np.transpose(counts)
            if coefs is not None:
                coefs[:, row, len(indexes) :] = np.nan
                for column, strength in enumerate(grid.strengths[indexes]):
                    coefs[:, row, column] = paths[ratio, strength][..., :width]
        return (
            all_Cs if alphas is None and len(ratios) > 1 else all_Cs[0],
            scores,
            step_counts,
            coefs,
        )


def _find_indexes(grid: PenaltyGrid, alphas: np.ndarray | None) -> np.ndarray:
    """Return the index of each of `alphas` in `grid`, or without them all its indexes."""
    return (
        np.arange(len(grid.strengths))
        if alphas is None
        else (-grid.strengths).searchsorted(-alphas)
    )


def _store_coefficients(paths: dict[Any, np.ndarray], batch: PathBatch, fold_count: int) -> None:
    for penalty, point in zip(batch.penalties, batch.points, strict=True):
        if penalty not in paths:
            paths[penalty] = np.empty((fold_count, len(point.bias), point.weight.shape[1] + 1))
        theta = paths[penalty][batch.fold]
        theta[:, :-1], theta[:, -1] = point.weight, point.bias
        if batch.head.family.is_shift_invariant:
            theta[:, -1] -= point.bias.mean()


def _fix_balanced_weights(fit_config: FitConfig, train: ArrayDataset) -> FitConfig:
    """Replace "balanced" by the class weights of all rows, which scikit-learn gives every fold."""
    if fit_config.class_weight != "balanced":
        return fit_config
    classes = np.unique(train.target)
    with np.errstate(divide="ignore"):
        factors = compute_class_weight(
            "balanced", classes=classes, y=train.target, sample_weight=train.weight
        )
    pairs = zip(classes.tolist(), np.nan_to_num(factors, posinf=0), strict=True)
    return replace(fit_config, class_weight=dict(pairs))
