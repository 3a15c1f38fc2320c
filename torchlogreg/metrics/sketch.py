"""Rankings accumulated over chunks and ranks.

Cached logits are sorted exactly. Otherwise one pass selects quantiles of the scores, and a second
counts the rows at and between them. The result is exact if every positive score is a quantile;
positives and negatives between two quantiles are assumed to be evenly interleaved.
"""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from torchlogreg.metrics.logits import LogitStream, concatenate_chunks
from torchlogreg.metrics.ranking import (
    Ranking,
    SortedScores,
    build_ranking,
    compute_suffix_sums,
    rank_both_classes,
    rank_scores,
    sort_by_class,
)

# Quantile counts for partitioned rows: over all columns, and the bounds for one column.
TOTAL_SKETCH_SIZE, MIN_SKETCH_SIZE, MAX_SKETCH_SIZE = 2**22, 2**10, 2**18
_MAX_BUFFER_COUNT = 32


class ScoreColumns(NamedTuple):
    """One chunk's `scores` and `is_positive`, both columns × rows, with weights above 0."""

    scores: np.ndarray
    is_positive: np.ndarray
    weight: np.ndarray | None

    def make_contiguous(self) -> "ScoreColumns":
        # torch transposes in blocks, several times faster than NumPy, but is slow to import.
        if torch := sys.modules.get("torch"):
            return self._replace(scores=torch.from_numpy(self.scores).contiguous().numpy())
        return self._replace(scores=np.ascontiguousarray(self.scores))


class QuantileSketch:
    """Weighted quantiles of the added scores: about `max_size`, or all scores if it is None."""

    def __init__(self, max_size: int | None) -> None:
        self.max_size, self.size, self.total_weight = max_size, 0, 0.0
        self.buffers: list[np.ndarray] = [np.empty((2, 0))]

    def add_scores(self, scores: np.ndarray, weight: np.ndarray | None) -> None:
        if not len(scores):
            return
        buffer = np.empty((2, len(scores)))
        buffer[0], buffer[1] = scores, 1 if weight is None else weight
        self.buffers.append(buffer)
        self.size += len(scores)
        self.total_weight += buffer[1].sum()
        if self.max_size and self.size > 2 * self.max_size:
            self.compress_to(self.max_size)
        elif len(self.buffers) > _MAX_BUFFER_COUNT:
            self.buffers = [np.hstack(self.buffers)]

    def compress_to(self, size: int | None) -> np.ndarray:
        """Keep at most `size` quantiles. Return them, ascending, above a row of their weights."""
        scores, weight = np.hstack(self.buffers)
        scores, indexes = np.unique(scores, return_inverse=True)
        weight = np.bincount(indexes, weight)
        if size and len(scores) > size:
            fractions = (weight.cumsum() - weight / 2) / weight.sum()
            # The bins are narrowest in the tails, where precision changes fastest.
            bins = (np.arccos((1 - 2 * fractions).clip(-1, 1)) * size / np.pi) // 1
            merged = np.add.reduceat(weight, np.flatnonzero(np.diff(bins, prepend=-1)))
            # Each bin keeps its median, so a score that many rows share is preserved.
            medians = weight.cumsum().searchsorted(merged.cumsum() - merged / 2)
            scores, weight = scores[medians.clip(max=len(scores) - 1)], merged
        self.buffers, self.size = [np.stack([scores, weight])], len(scores)
        return self.buffers[0]


class ScoreHistogram:
    """Weights of class 0 and class 1 by score. Odd bins are `quantiles`, even bins the gaps."""

    def __init__(self, quantiles: np.ndarray) -> None:
        self.quantiles = quantiles
        self.edges = np.column_stack([quantiles, np.nextafter(quantiles, np.inf)]).ravel()
        self.weight = np.zeros((2, len(self.edges) + 1))
        self.squared_weight = np.zeros(2)

    def add_scores(self, class_index: int, sorted_scores: SortedScores) -> None:
        (scores, weight), bin_weights = sorted_scores, self.weight[class_index]
        self.squared_weight[class_index] += len(scores) if weight is None else weight @ weight
        # The shorter array is searched in the longer one.
        if len(scores) > len(self.edges) > 0 and weight is None:
            bin_weights += np.diff(scores.searchsorted(self.edges), prepend=0, append=len(scores))
        else:
            bins = self.edges.searchsorted(scores, "right")
            np.add.at(bin_weights, bins, 1.0 if weight is None else weight)

    def compute_ranking(self, class_index: int) -> Ranking:
        """Return the ranking of class 1 by the scores, or of class 0 by their negation."""
        negatives, positives = self.weight if class_index else self.weight[::-1, ::-1]
        if not (positives.any() and negatives.any()):
            return Ranking()
        bins = np.flatnonzero(positives)
        positive_sums, negative_sums = map(compute_suffix_sums, (positives, negatives))
        true_positives, false_positives = positive_sums[bins], negative_sums[bins]
        # In a gap, half of the bin's other rows are expected to score below a given row.
        fraction_below = (bins % 2 == 0) / 2
        row_weight = self.squared_weight[class_index] / positive_sums[0]
        expected = true_positives - fraction_below * (positives[bins] - row_weight).clip(0)
        precision = expected / (expected + false_positives - fraction_below * negatives[bins])
        above = negative_sums[bins + 1]
        return build_ranking(true_positives, false_positives, above, precision, negative_sums[0])

    def to_weighted_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a score, a class index and a weight for each nonempty bin of each class."""
        bounds = np.r_[self.quantiles[0] - 1, self.quantiles, self.quantiles[-1] + 1]
        scores = np.empty(self.weight.shape[1])
        scores[::2], scores[1::2] = bounds[:-1] / 2 + bounds[1:] / 2, self.quantiles
        classes, bins = self.weight.nonzero()
        return scores[bins], classes, self.weight[classes, bins]


class RankingAccumulator:
    """Ranks `column_count` columns of scores, or with `both_classes` both classes of one column."""

    def __init__(self, logits: LogitStream, column_count: int, both_classes: bool = False) -> None:
        self.both_classes, self.is_exact = both_classes, logits.is_cached
        self.group = logits.partitions.process_group
        size = min(max(TOTAL_SKETCH_SIZE // column_count, MIN_SKETCH_SIZE), MAX_SKETCH_SIZE)
        self.sketch_size = None if logits.partitions.is_unpartitioned else size
        self.chunks: list[ScoreColumns] = []
        # With `both_classes`, `compute_rankings` stores the negative and the positive rows here.
        self.sorted_classes: tuple[SortedScores, ...] = ()
        sketch_count = 0 if self.is_exact else 2 if both_classes else column_count
        self.sketches = [QuantileSketch(self.sketch_size) for _ in range(sketch_count)]

    def add_chunk(self, chunk: ScoreColumns) -> None:
        if self.is_exact:
            self.chunks.append(chunk.make_contiguous())
            return
        scores, masks, weight = chunk
        if self.both_classes:
            scores, masks = np.broadcast_arrays(scores, np.vstack([~masks, masks]))
        for sketch, column, mask in zip(self.sketches, scores, masks, strict=True):
            rows = mask.nonzero()[0]
            sketch.add_scores(column[rows], None if weight is None else weight[rows])

    def compute_rankings(self, second_pass: Iterable[ScoreColumns]) -> list[Ranking]:
        """Merge all ranks. `second_pass` repeats the added chunks; it is unread if `is_exact`."""
        if not self.is_exact:
            classes = (0, 1) if self.both_classes else (1,)
            histograms = self.build_histograms(second_pass)
            if self.both_classes:
                scores, targets, weight = histograms[0].to_weighted_rows()
                self.sorted_classes = sort_by_class(scores, targets == 1, weight)
            return [histogram.compute_ranking(k) for histogram in histograms for k in classes]
        chunk_scores, masks, weights = zip(*chain(*self.group.all_gather(self.chunks)), strict=True)
        weight = concatenate_chunks(weights)
        columns = (
            map(concatenate_chunks, zip(*arrays, strict=True)) for arrays in (chunk_scores, masks)
        )
        pairs = zip(*columns, strict=True)
        if self.both_classes:
            self.sorted_classes = sort_by_class(*next(pairs), weight)  # type: ignore[call-arg]
            return rank_both_classes(*self.sorted_classes)
        return [rank_scores(column, mask, weight) for column, mask in pairs]

    def build_histograms(self, second_pass: Iterable[ScoreColumns]) -> list[ScoreHistogram]:
        """Return each column's histogram of all ranks' rows, binned by the sketches' quantiles."""
        quantiles = self._merge_sketches()
        quantiles = [np.union1d(*quantiles)] if self.both_classes else quantiles
        histograms = list(map(ScoreHistogram, quantiles))
        for scores, masks, weight in map(ScoreColumns.make_contiguous, second_pass):
            for histogram, column, mask in zip(histograms, scores, masks, strict=True):
                for class_index, sorted_scores in enumerate(sort_by_class(column, mask, weight)):
                    histogram.add_scores(class_index, sorted_scores)
        local_sums = ((histogram.weight, histogram.squared_weight) for histogram in histograms)
        totals = iter(self.group.all_reduce(tuple(chain(*local_sums))))
        for histogram in histograms:
            histogram.weight, histogram.squared_weight = next(totals), next(totals)
        return histograms

    def _merge_sketches(self) -> list[np.ndarray]:
        """Return each sketch's quantiles over all ranks, and release the sketches."""
        size, sketches, self.sketches = self.sketch_size, self.sketches, []
        if size is None or self.group.size == 1:
            return [sketch.compress_to(size)[0] for sketch in sketches]
        # A rank sends quantiles in proportion to its weight, so more ranks take no more memory.
        weights = np.array([sketch.total_weight for sketch in sketches])
        fractions = weights / self.group.all_reduce((weights,))[0].clip(1e-300)
        local_sizes = (np.minimum(4 * fractions, 1) * size).astype(int) + 1
        by_rank = self.group.all_gather(
            list(map(QuantileSketch.compress_to, sketches, local_sizes))
        )
        quantiles = []
        for buffers in zip(*by_rank, strict=True):
            merged = QuantileSketch(None)
            merged.buffers = list(buffers)
            quantiles.append(merged.compress_to(size)[0])
        return quantiles
