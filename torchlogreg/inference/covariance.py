"""Estimators of the parameters' covariance: model-based, robust, clustered and stratified."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchlogreg.features.groups import Strata
from torchlogreg.inference.likelihood import Likelihood, to_host
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.training.problem import Problem

# Per-row scores are computed in chunks of this many elements.
_CHUNK_ELEMENTS = 1 << 19
# Clusters that span partitions take one pass per this many elements of their scores.
_PASS_ELEMENTS = 1 << 22


def compute_model_covariance(likelihood: Likelihood) -> np.ndarray:
    return likelihood.inverse / likelihood.rows.total_weight


@dataclass(frozen=True)
class RobustCovariance:
    """The sandwich estimator for independent rows.

    A row's weight counts independent observations, each with the class weight. With
    `sampling_weights`, a row is one observation, and its total weight scales its score.
    """

    # Has the class indexes, which a one-vs-rest submodel replaces with 0 and 1.
    problem: Problem
    observations: float
    sampling_weights: bool

    def __call__(self, likelihood: Likelihood) -> np.ndarray:
        def compute_meat(pair: tuple[Block, Block]) -> tuple[Tensor]:
            block, class_block = pair
            gradients = compute_logit_gradients(likelihood, block)
            weighted = block.apply_weights(gradients)
            if self.sampling_weights:
                weighted = block.apply_weights(weighted)
            elif (factors := self.problem.weighting.class_factors) is not None:
                weighted = weighted * gradients.new_tensor(factors)[class_block.target.long()]
            products = (weighted * column[:, None] for column in gradients.T)
            return (likelihood.objective.compute_joint_gram(block.matrix, products),)

        pairs = likelihood.rows.partitions.zip(self.problem.objective.rows.partitions)
        return _compute_sandwich(likelihood, pairs.sum(compute_meat)[0], self.observations)


@dataclass(frozen=True)
class ClusterCovariance:
    """The sandwich estimator for independent clusters of rows."""

    # Each row's cluster index. Those below `spanning_count` span several partitions.
    clusters: np.ndarray
    spanning_count: int
    count: int
    # A factor for each cluster's score.
    scales: np.ndarray | None = None

    @classmethod
    def from_groups(
        cls, rows: StandardizedDataset, groups: np.ndarray, row_scales: np.ndarray | None = None
    ) -> "ClusterCovariance":
        """Index the clusters in `groups`. `row_scales` must be constant within each group."""
        names, clusters = np.unique(groups, return_inverse=True)
        sizes = rows.partitions.gather(len)
        row_partitions = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        cluster_partitions, is_spanning = np.empty(len(names), np.int32), np.zeros(len(names), bool)
        cluster_partitions[clusters] = row_partitions
        is_spanning[clusters[cluster_partitions[clusters] != row_partitions]] = True
        spanning_count = int(is_spanning.sum())
        local_ranks = spanning_count + (~is_spanning).cumsum()
        clusters = (np.where(is_spanning, is_spanning.cumsum(), local_ranks) - 1)[clusters]
        scales = None
        if row_scales is not None:
            scales = np.empty(len(names))
            scales[clusters] = row_scales
        return cls(clusters, spanning_count, len(names), scales)

    def __call__(self, likelihood: Likelihood) -> np.ndarray:
        return _compute_sandwich(likelihood, self.compute_meat(likelihood), self.count)

    def compute_meat(self, likelihood: Likelihood) -> Tensor:
        """Return the sum over clusters of the outer product of each cluster's score."""
        pairs = likelihood.rows.partitions.zip_vector(self.clusters)
        (meat,) = pairs.sum(lambda pair: (self._sum_local_meat(likelihood, *pair),))
        step = max(1, _PASS_ELEMENTS // len(meat))
        for first in range(0, self.spanning_count, step):
            scores = self.sum_scores(likelihood, first, min(first + step, self.spanning_count))
            meat.addmm_(scores.T, scores)
        return meat

    def _iterate_scores(
        self, likelihood: Likelihood, block: Block, clusters: np.ndarray, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield the cluster indexes and the weighted gradients of `rows`, in chunks."""
        gradients = block.apply_weights(compute_logit_gradients(likelihood, block))
        if self.scales is not None:
            gradients = gradients * gradients.new_tensor(self.scales[clusters])[:, None]
        identity = torch.eye(block.matrix.width, dtype=gradients.dtype, device=gradients.device)
        objective, size = likelihood.objective, max(1, _CHUNK_ELEMENTS // likelihood.theta.numel())
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            dense = block.matrix.take(chunk).matmul(identity)
            yield clusters[chunk], objective.compute_row_gradients(dense, gradients[chunk])

    def _sum_local_meat(self, likelihood: Likelihood, block: Block, clusters: np.ndarray) -> Tensor:
        """Return the meat of the clusters that lie entirely within `block`."""
        size, rows = likelihood.theta.numel(), np.flatnonzero(clusters >= self.spanning_count)
        meat, carry = likelihood.theta.new_zeros(size, size), likelihood.theta.new_zeros(size)
        current, order = -1, rows[np.argsort(clusters[rows], kind="stable")]
        for chunk_clusters, scores in self._iterate_scores(likelihood, block, clusters, order):
            indexes = np.cumsum(np.diff(chunk_clusters, prepend=current) != 0)
            sums = scores.new_zeros(indexes[-1] + 1, size)
            sums[0] = carry
            sums.index_add_(0, torch.from_numpy(indexes).to(sums.device), scores)
            meat.addmm_(sums[:-1].T, sums[:-1])
            carry, current = sums[-1], chunk_clusters[-1]
        return meat.addr_(carry, carry)

    def sum_scores(self, likelihood: Likelihood, first: int, stop: int) -> Tensor:
        """Return the scores of clusters `first` to `stop`, summed over partitions and ranks."""

        def sum_partition(pair: tuple[Block, np.ndarray]) -> tuple[Tensor]:
            block, clusters = pair
            sums = likelihood.theta.new_zeros(stop - first, likelihood.theta.numel())
            rows = np.flatnonzero((first <= clusters) & (clusters < stop))
            for indexes, scores in self._iterate_scores(likelihood, block, clusters, rows):
                sums.index_add_(0, torch.from_numpy(indexes - first).to(sums.device), scores)
            return (sums,)

        return likelihood.rows.partitions.zip_vector(self.clusters).sum(sum_partition)[0]


@dataclass(frozen=True)
class StratifiedCovariance:
    """The linearisation estimator: the units' scores are centred within each stratum.

    A stratum of n units adds n / (n - 1) × (the sum of s sᵀ - S Sᵀ / n), for unit scores s with
    the total S. A stratum of one unit adds s sᵀ, which centres it at the grand mean of 0.
    """

    units: ClusterCovariance
    strata: ClusterCovariance

    @classmethod
    def from_strata(
        cls, rows: StandardizedDataset, units: np.ndarray, strata: Strata
    ) -> "StratifiedCovariance":
        counts = strata.unit_counts[strata.indexes]
        total_factors = (counts > 1) / np.maximum(counts - 1, 1)
        return cls(
            ClusterCovariance.from_groups(rows, units, np.sqrt(1 + total_factors)),
            ClusterCovariance.from_groups(rows, strata.indexes, np.sqrt(total_factors)),
        )

    def __call__(self, likelihood: Likelihood) -> np.ndarray:
        units, strata = self.units, self.strata
        if units.count * likelihood.theta.numel() > _CHUNK_ELEMENTS:
            meat = units.compute_meat(likelihood) - strata.compute_meat(likelihood)
            return _compute_sandwich(likelihood, meat)
        # The scores of all units fit in memory, so one pass gives the strata's totals too.
        assert units.scales is not None and strata.scales is not None
        scores, unit_strata = (
            units.sum_scores(likelihood, 0, units.count),
            np.empty(units.count, int),
        )
        unit_strata[units.clusters] = strata.clusters
        ratios = scores.new_tensor(strata.scales[unit_strata] / units.scales)[:, None]
        totals = scores.new_zeros(strata.count, scores.shape[1])
        totals.index_add_(0, torch.from_numpy(unit_strata).to(scores.device), scores * ratios)
        return _compute_sandwich(likelihood, scores.T @ scores - totals.T @ totals)


def compute_logit_gradients(likelihood: Likelihood, block: Block) -> Tensor:
    objective = likelihood.objective
    logits = objective.compute_logits(block, likelihood.theta)
    return objective.loss.compute_value_and_gradient(logits, objective.encode_target(block))[1]


def _compute_sandwich(likelihood: Likelihood, meat: Tensor, n: float | None = None) -> np.ndarray:
    """Return the sandwich covariance, times n / (n - 1) if given the number of units `n`."""
    bread = compute_model_covariance(likelihood)
    return bread @ to_host(meat) @ bread * (1 if n is None else n / (n - 1))
