"""Internal validation: cross-validation and the optimism bootstrap of the whole pipeline.

Each fold or resample gets its own encoder, penalty search and fit, from its rows alone.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.encoders import CategoryEncoder, TextEncoder
from torchlogreg.features.table_dataset import TableDataset, build_table_dataset, encode_dataset
from torchlogreg.inference.sampling import normalize_sampling_weights
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.metrics.calibration import EventLogits
from torchlogreg.metrics.evaluation import Evaluation, Metrics, get_event_logits, make_json_safe
from torchlogreg.metrics.sums import average_defined
from torchlogreg.pipeline.table_data import TableData
from torchlogreg.report.content import describe_sampling
from torchlogreg.report.formatting import METRIC_NAMES
from torchlogreg.report.run_files import evaluate_dataset, stream_logits
from torchlogreg.selection.bootstrap import CORRECTED_SCORES, Resampler, score_event_logits
from torchlogreg.selection.folds import make_splits
from torchlogreg.selection.search import ValidationCurve
from torchlogreg.training.reweighting import ReweightedProblem

if TYPE_CHECKING:
    from torchlogreg.features.prepare import PreparedData
    from torchlogreg.model.heads import Head
    from torchlogreg.pipeline.pipeline import Pipeline
    from torchlogreg.selection.options import CrossValidation
    from torchlogreg.selection.sources import TableFoldSource


@dataclass(frozen=True)
class Validator:
    """Refits `pipeline`, which must have no directory, on subsets of `data`. Collective."""

    pipeline: Pipeline
    data: TableData

    def cross_validate(self, cv: CrossValidation) -> Metrics:
        """Return each score's mean over the folds. Calibration is fitted to their pooled rows."""
        evaluations = []
        splits = make_splits(self._source, cv)
        with _silence_refits():
            for train, validation in splits:
                prepared = self._encode_rows(self._source.select_rows(train))
                rows = encode_dataset(self._source.select_rows(validation), prepared.encoder)
                evaluations.append(self._evaluate(self._fit_head(prepared), rows))
        weights = np.array([sum(x["support"] for x in e.metrics["per_class"]) for e in evaluations])
        means: Metrics = {}
        errors: Metrics = {}
        fold_scores = {}
        # The binned calibration error of a small fold is mostly noise.
        names = evaluations[0].metrics.keys() - {"calibration_error"}
        for name in filter(names.__contains__, METRIC_NAMES):
            fold_scores[name] = [evaluation.metrics[name] for evaluation in evaluations]
            scores = np.array(fold_scores[name], float)[:, None]
            means[name] = errors[name] = None
            if np.isfinite(scores).sum() > 1:
                curve = ValidationCurve(None, scores, weights + 1e-300, False)  # type: ignore[arg-type]
                means[name], errors[name] = curve.mean[0], curve.std_error[0]
        if parts := [evaluation.events for evaluation in evaluations if evaluation.events]:
            events = EventLogits.concatenate(parts)
            means["calibration_slope"] = events.fit_slope().value
            means["calibration_intercept"] = events.fit_intercept().value
        details = {"std_error": errors, "fold_scores": fold_scores}
        return make_json_safe({"folds": len(splits), **means, **details})

    def correct_optimism(self, head: Head, resample_count: int) -> Metrics:
        """Return the training scores of `head`, less their mean optimism over the resamples."""
        prepared, order = self.data.prepared, self._source.get_row_order()
        (apparent,) = self._score_rows(head, prepared.train, [self._weight])
        differences, weight, failure = [], np.empty(len(order)), ""
        resamples = self._build_resampler(head, order).draw_weights(
            resample_count, self.pipeline.config.fit_config.seed
        )
        config, reweighted = self.pipeline.config, None
        if self._level_indexes is not None and not config.class_weights:
            reweighted = ReweightedProblem.from_fit(
                config.fit_config, prepared.train, prepared.scaling, head
            )
        with _silence_refits():
            for weight[order] in resamples:
                try:
                    refitted, all_rows = self._fit_resample(weight, reweighted)
                except InputError as error:
                    failure = str(error)
                    continue
                scores = self._score_rows(refitted, all_rows, [weight, self._weight])
                differences.append(np.subtract(*scores))
        if failure:
            warnings.warn(
                f"{resample_count - len(differences):,} of the {resample_count:,} bootstrap "
                f"resamples could not be fitted, and are left out. {failure}",
                InputWarning,
                stacklevel=2,
            )
        optimism = average_defined(np.reshape(differences, (-1, len(apparent))).T)
        sections = {"apparent": apparent, "optimism": optimism}
        return make_json_safe(
            {"resamples": len(differences)}
            | dict(zip(CORRECTED_SCORES, apparent - optimism, strict=True))
            | {key: dict(zip(CORRECTED_SCORES, x, strict=True)) for key, x in sections.items()}
        )

    @cached_property
    def _source(self) -> TableFoldSource:
        return self.data.fold_source

    @cached_property
    def _weight(self) -> np.ndarray:
        return self._source.partitions.gather_vector(
            lambda rows: np.ones(len(rows)) if rows.weight is None else rows.weight * 1.0
        )

    @cached_property
    def _target(self) -> np.ndarray:
        return self._source.partitions.gather_vector(lambda rows: rows.target)

    def _build_resampler(self, head: Head, order: np.ndarray) -> Resampler:
        """Return a resampler of the rows in `order`, so that partitioning does not affect it."""
        prepared, sampling = self.data.prepared, describe_sampling(self.data.prepared, "train")
        is_weighted, logits = prepared.train.is_weighted, stream_logits(head, prepared.train)
        units: np.ndarray | None = np.arange(len(order))
        if sampling.groups is not None:
            units = np.unique(sampling.groups[order], return_inverse=True)[1]
        elif is_weighted and sampling.has_independent_rows(logits, is_weighted):
            units = None
        strata = prepared.strata.indexes[order] if prepared.strata else None
        return Resampler(self._weight[order], units, strata)

    @cached_property
    def _level_indexes(self) -> list[np.ndarray] | None:
        """Each category's level per row, or None unless its levels are all that a fit learns.

        Without a penalty, scales do not affect the fit. Imputed means, knots and vocabularies do.
        """
        prepared, rows = self.data.prepared, self._source.rows
        config, columns = self.pipeline.config, prepared.encoder.column_encoders
        formula = prepared.encoder.formula
        if (
            config.search
            or not (config.fit_config.regularization.is_zero and isinstance(rows, ArrayDataset))
            or not config.fit_config.optimizer.is_exact(config.fit_config.batching)
            or any(isinstance(c, TextEncoder) or getattr(c, "missing_count", 0) for c in columns)
            or (formula and any(term.is_spline for term in formula.terms))
        ):
            return None
        categories = (column for column in columns if isinstance(column, CategoryEncoder))
        encoded: Any = (column.encode(rows.inputs[column.name]).sparse for column in categories)
        return [np.unique(levels.indices, return_inverse=True)[1] for levels in encoded]

    def _fit_resample(
        self, weight: np.ndarray, reweighted: ReweightedProblem | None
    ) -> tuple[Head, Dataset]:
        """Return the fit under `weight`, and all training rows in its encoding."""
        prepared, drawn, levels = self.data.prepared, np.flatnonzero(weight), self._level_indexes
        if self._target.ndim == 1 and np.ptp(self._target[drawn]) == 0:
            raise InputError("All rows of one of them have the same class.")
        if levels is not None and all(np.bincount(rows, weight).all() for rows in levels):
            if (head := reweighted.fit_weights(weight) if reweighted else None) is None:
                train = _replace_weights(prepared.train.take(drawn), weight[drawn])
                head = self._fit_head(replace(prepared, train=train))
            return head, prepared.train
        resample = self._encode_rows(_replace_weights(self._source.rows.take(drawn), weight[drawn]))
        return self._fit_head(resample), encode_dataset(self._source.rows, resample.encoder)

    def _encode_rows(self, rows: TableDataset) -> PreparedData:
        options, encoder, train, scaling = self._source.refit_encoding(rows)
        fitted = {"encoder": encoder, "scaling": scaling, "options": options}
        return replace(self.data.prepared, train=train, rows=rows, **fitted)  # type: ignore[arg-type]

    def _fit_head(self, prepared: PreparedData) -> Head:
        config = self.pipeline.config
        if config.data and config.data.normalize_weights and not prepared.target.trials:
            # A resample's weights are counts, whatever the type of the original weights.
            is_sampled = prepared.options.weight_type == "sampling"
            if is_sampled and prepared.train.is_weighted:
                train = normalize_sampling_weights(prepared.train, "sampling")
                prepared = replace(prepared, train=train)
        result = self.pipeline.fit_model(TableData(replace(prepared, validation=None), None))
        if result.has_diverged:
            raise InputError(f"A fit on a subset of the rows diverged. {result.fit.advice}")
        return result.fit.head

    def _evaluate(self, head: Head, rows: Dataset) -> Evaluation:
        probabilistic = self.pipeline.config.fit_config.loss.probabilistic
        return evaluate_dataset(head, rows, probabilistic, self.data.schema.labels)

    def _score_rows(self, head: Head, rows: Dataset, weights: list[np.ndarray]) -> np.ndarray:
        """Return `CORRECTED_SCORES` of all training `rows`, with a row for each of `weights`."""
        probabilistic = self.pipeline.config.fit_config.loss.probabilistic
        if rows.class_count == 2 and not rows.is_multilabel and probabilistic:
            logits = get_event_logits(stream_logits(head, rows).gather_rows())
            return np.array(score_event_logits(logits, self._target, weights))
        evaluations = (self._evaluate(head, _replace_weights(rows, x)) for x in weights)
        return np.array([[e.metrics[key] for key in CORRECTED_SCORES] for e in evaluations], float)


def _replace_weights(rows: Dataset[Any], weight: np.ndarray) -> Dataset[Any]:
    partitions = rows.partitions.zip_vector(weight).map(lambda x: replace(x[0], weight=x[1]))
    return build_table_dataset(partitions, rows.class_count, rows.is_multilabel, rows.groups)


@contextmanager
def _silence_refits() -> Iterator[None]:
    """Suppress the warnings and log lines that the final fit has already given."""
    logger = logging.getLogger("torchlogreg")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            yield
    finally:
        logger.setLevel(level)
