"""The probability above which the event is predicted: fixed, or tuned on out-of-fold logits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch

from torchlogreg.errors import InputError, Option
from torchlogreg.metrics.logits import LogitChunk, LogitStream
from torchlogreg.metrics.sketch import RankingAccumulator, ScoreColumns
from torchlogreg.model.losses import Loss
from torchlogreg.runtime.partitions import Partitions
from torchlogreg.selection.folds import Split, make_splits
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.search import stream_logits
from torchlogreg.selection.sources import FoldSource
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit


@dataclass(frozen=True)
class Threshold:
    # "fixed", "f1", "balanced_accuracy" or "cost".
    criterion: str = "fixed"
    # The fixed probability, or the cost of a false negative relative to a false positive.
    value: float = 0.5

    @property
    def is_tuned(self) -> bool:
        return self.criterion != "fixed"

    def check_loss(self, loss: Loss) -> None:
        if self != Threshold() and not loss.probabilistic:
            raise InputError(
                f"{Option('model.threshold')} is a probability, and loss={loss.name} gives none. "
                "Use loss=cross_entropy, or shift the decisions with model.class_weight."
            )

    def check_target(self, class_count: int, multilabel: bool) -> None:
        if self != Threshold() and (multilabel or class_count != 2):
            raise InputError(
                f"{Option('model.threshold')} separates one event from its absence, but the target "
                f"has {class_count} {'labels' if multilabel else 'classes'}. Leave it out, or "
                "model one event (data.positive, or a single target column)."
            )

    def find_optimum(
        self, logits: np.ndarray, target: np.ndarray, weight: np.ndarray | None
    ) -> float:
        """Return the probability that optimizes `criterion`; among ties, the nearest to 0.5."""
        # NaN, the logit of a train-only row, sorts last.
        order = np.argsort(-logits)[: np.count_nonzero(~np.isnan(logits))]
        logits, is_positive = logits[order], target[order] == 1
        weight = np.ones(len(order)) if weight is None else weight[order]
        # A threshold can only fall between two distinct logits, or beyond all of them.
        ends = np.flatnonzero(np.append(logits[1:] != logits[:-1], True))
        true_positives = np.append(0, (weight * is_positive).cumsum()[ends])
        false_positives = np.append(0, (weight * ~is_positive).cumsum()[ends])
        positives, negatives = true_positives[-1], false_positives[-1]
        if not (positives and negatives):
            raise InputError(
                f"The held-out rows all have one class, so {Option('model.threshold')} cannot be "
                "tuned. Give it as a number."
            )
        if self.criterion == "f1":
            gain = 2 * true_positives / (true_positives + false_positives + positives)
        elif self.criterion == "balanced_accuracy":
            gain = true_positives / positives - false_positives / negatives
        else:
            total_cost = self.value * positives + negatives
            gain = (self.value * true_positives - false_positives) / total_cost
        probabilities = np.r_[1.0, torch.from_numpy(logits[ends]).sigmoid().numpy(), 0.0]
        optima = ((probabilities[:-1] + probabilities[1:]) / 2)[gain >= gain.max() - 1e-12]
        return float(optima[np.abs(optima - 0.5).argmin()].clip(1e-300, 1 - 1e-16))


def parse_threshold(value: Any) -> Threshold:
    """Parse a probability, "f1", "balanced_accuracy" or "cost:RATIO"."""
    if value is None:
        return Threshold()
    if isinstance(value, Real | str):
        prefix, colon, suffix = (part.strip() for part in str(value).lower().rpartition(":"))
        if not colon and suffix in ("f1", "balanced_accuracy"):
            return Threshold(suffix)
        try:
            number = float(suffix)
        except ValueError:
            number = math.nan
        if prefix == "cost" and 0 < number < math.inf:
            return Threshold("cost", number)
        if not colon and 0 < number < 1:
            return Threshold("fixed", number)
    raise InputError(
        f"{Option('model.threshold')} must be a probability between 0 and 1, f1, "
        "balanced_accuracy, or a cost ratio such as cost:5 (a false negative costs five false "
        f"positives), not {value!r}."
    )


def tune_threshold(
    threshold: Threshold,
    fit_config: FitConfig,
    source: FoldSource,
    folds: CrossValidation | Sequence[Split],
    out_of_fold: np.ndarray | None = None,
) -> float:
    """Optimize `threshold` on the `out_of_fold` logits, or if None on new fits of `folds`."""
    partitions = source.partitions
    if out_of_fold is not None:
        pairs = partitions.zip_vector(out_of_fold[:, None])
        stored = pairs.map(lambda pair: LogitChunk(pair[1], pair[0].target, pair[0].weight))
    else:
        splits = make_splits(source, folds) if isinstance(folds, CrossValidation) else folds
        chunks = chain.from_iterable(_predict_fold(fit_config, source, split) for split in splits)
        store, group = partitions.store, partitions.process_group
        stored = Partitions.from_iterable(chunks, store, group, lambda chunk: len(chunk.target))
    logits = LogitStream.from_chunks(stored, 1)
    if out_of_fold is not None or partitions.is_unpartitioned or logits.is_cached:
        scores, target, weight = logits.gather_rows()
        return threshold.find_optimum(scores[:, 0], target, weight)

    def iterate_columns() -> Iterator[ScoreColumns]:
        return (ScoreColumns(x.T, target[None] == 1, weight) for x, target, weight in logits)

    accumulator = RankingAccumulator(logits, 1, both_classes=True)
    for columns in iterate_columns():
        accumulator.add_chunk(columns)
    (histogram,) = accumulator.build_histograms(iterate_columns())
    return threshold.find_optimum(*histogram.to_weighted_rows())


def _predict_fold(fit_config: FitConfig, source: FoldSource, split: Split) -> Iterator[LogitChunk]:
    fold = source.build_fold(*split)
    result = fit(fit_config, fold.train, fold.scaling)
    if result.status == "diverged":
        raise InputError(f"A fit diverged while the threshold was tuned. {result.advice}")
    weight, bias = result.head.weight.detach().numpy(), result.head.bias.detach().numpy()
    yield from map(LogitChunk.copy_to_host, stream_logits(fold.validation, weight, bias))
