"""The metrics that cross-validation selects by. Each gives a score per model, NaN if undefined."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from torchlogreg.metrics.logits import LogitChunk, LogitStream, Sums
from torchlogreg.metrics.sketch import RankingAccumulator, ScoreColumns
from torchlogreg.metrics.sums import ChunkScorer, average_defined, compute_balanced_accuracy
from torchlogreg.model.heads import Head
from torchlogreg.model.losses import Loss


@dataclass(frozen=True)
class PathScorer:
    """Scores several models, whose outputs are consecutive columns of `logits`."""

    head: Head
    loss: Loss
    logits: LogitStream
    class_weights: np.ndarray | None

    @property
    def model_count(self) -> int:
        return self.logits.column_count // self.head.out_features

    def compute_mean(self, compute_sum: Callable[[ChunkScorer], Tensor]) -> np.ndarray:
        sums = self._sum_chunks(
            lambda scorer: (compute_sum(scorer).numpy(force=True), float(scorer.weight.sum()))
        )
        return sums[0] / sums[1] if sums else np.full(self.model_count, np.nan)

    def compute_training_loss(self) -> np.ndarray:
        return self.compute_mean(lambda scorer: scorer.sum_training_loss(self.loss))

    def compute_balanced_accuracy(self) -> np.ndarray:
        sums = self._sum_chunks(
            lambda scorer: (scorer.count_true_positives(), scorer.count_support())
        )
        return compute_balanced_accuracy(*sums) if sums else np.full(self.model_count, np.nan)

    def compute_area(self, name: str) -> np.ndarray:
        """Return the field `name` of `Ranking`, averaged over each model's classes or labels."""

        def get_columns(chunk: LogitChunk) -> ScoreColumns:
            scorer = ChunkScorer(self.head, chunk.to_host())
            return scorer.get_score_columns(self.loss.probabilistic)

        def add_chunk(chunk: LogitChunk) -> Sums:
            accumulator.add_chunk(get_columns(chunk))
            return (len(chunk.target),)

        columns_per_model = self.head.class_count if self.head.out_features > 1 else 1
        accumulator = RankingAccumulator(self.logits, self.model_count * columns_per_model)
        if not self.logits.sum_chunks(add_chunk, self.class_weights):
            return np.full(self.model_count, np.nan)
        second_pass = map(get_columns, self.logits.iterate_weighted(self.class_weights))
        areas = [getattr(ranking, name) for ranking in accumulator.compute_rankings(second_pass)]
        return average_defined(np.reshape(areas, (self.model_count, -1)))

    def _sum_chunks(self, compute_sums: Callable[[ChunkScorer], Sums]) -> Sums:
        return self.logits.sum_chunks(
            lambda chunk: compute_sums(ChunkScorer(self.head, chunk)), self.class_weights
        )


@dataclass(frozen=True)
class Metric:
    name: str
    compute_scores: Callable[[PathScorer], np.ndarray]
    # Lower is better, and class weights apply as they do in the fit.
    is_loss: bool = False


METRICS = {
    metric.name: metric
    for metric in (
        Metric("log_loss", lambda path: path.compute_mean(ChunkScorer.sum_log_loss), True),
        Metric("brier", lambda path: path.compute_mean(ChunkScorer.sum_squared_error), True),
        Metric("accuracy", lambda path: path.compute_mean(ChunkScorer.sum_correct)),
        Metric("balanced_accuracy", PathScorer.compute_balanced_accuracy),
        Metric("roc_auc", partial(PathScorer.compute_area, name="roc_auc")),
        Metric("average_precision", partial(PathScorer.compute_area, name="average_precision")),
    )
}


def get_metric(name: str, loss: Loss) -> Metric:
    """Return the metric `name`, or `loss` itself if `name` needs probabilities that it lacks."""
    if METRICS[name].is_loss and not loss.probabilistic:
        return Metric(f"{loss.name}_loss", PathScorer.compute_training_loss, is_loss=True)
    return METRICS[name]
