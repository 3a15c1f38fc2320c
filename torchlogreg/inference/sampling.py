"""The sampling design of the training rows: weight type, clusters and strata."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchlogreg.errors import Option
from torchlogreg.features.groups import Strata
from torchlogreg.features.weight_type import MAX_FREQUENCY_MEDIAN, detect_weight_type
from torchlogreg.formatting import format_count
from torchlogreg.inference.covariance import (
    ClusterCovariance,
    RobustCovariance,
    StratifiedCovariance,
    compute_model_covariance,
)
from torchlogreg.inference.likelihood import Likelihood, to_host
from torchlogreg.inference.options import InferenceOptions
from torchlogreg.matrix.dataset import ArrayDataset, Dataset, build_dataset
from torchlogreg.model.conditional_objective import ConditionalObjective
from torchlogreg.model.matched_sets import MatchedSets
from torchlogreg.training.problem import Problem

_MIN_RELIABLE_CLUSTERS = 30
# The type of weights that could be either frequency or sampling weights.
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class SamplingDesign:
    """The design of the rows with positive weight, and its covariance estimator."""

    # A value of `report.covariance`.
    kind: str
    # None if the rows have neither weights nor strata.
    weight_type: str | None
    has_class_weights: bool
    observations: float
    covariance: Callable[[Likelihood], np.ndarray] = compute_model_covariance
    clusters: int | None = None
    strata: int | None = None
    single_unit_strata: int = 0
    # The sampling units of the design, including those with no fitted row.
    unit_count: int = 0
    # The groups of a conditional model.
    matched_sets: MatchedSets | None = None

    @classmethod
    def from_data(
        cls,
        problem: Problem,
        data: Dataset,
        options: InferenceOptions,
        groups: np.ndarray | None,
        strata: Strata | None,
    ) -> "SamplingDesign":
        weighting, rows = problem.weighting, problem.objective.rows
        weight_type = "sampling" if strata else _resolve_weight_type(data, options.weight_type)
        is_sampled = weight_type == "sampling"
        has_class_weights = weighting.class_factors is not None
        # Sampling and class weights are not row counts, so model-based errors would be wrong.
        default_kind = "robust" if is_sampled or has_class_weights else "model"
        kind = options.covariance or (default_kind if groups is None else "cluster")
        sets = None
        if isinstance(objective := problem.objective, ConditionalObjective):
            sets = objective.loss.sets
            # The groups are the likelihood's independent units.
            is_model = (options.covariance or default_kind) == "model"
            kind = "model" if is_model else "cluster"

        def sum_weights(part: ArrayDataset) -> tuple[float]:
            assert part.weight is not None
            return (float(part.weight[weighting.find_positive_rows(part)].sum()),)

        def has_weight(part: ArrayDataset) -> np.ndarray:
            return np.asarray(weighting.compute_row_weights(part), bool)

        count = data.partitions.sum(sum_weights)[0] if weight_type == "frequency" else len(rows)
        sampling = cls(kind, weight_type, has_class_weights, count, matched_sets=sets)
        if kind == "model":
            return sampling
        if kind == "robust" and strata and groups is not None:  # Each fitted row is a unit.
            strata = replace(strata, unit_counts=np.bincount(strata.indexes))
        is_stratified = bool(strata and strata.is_declared)
        unit_count = int(strata.unit_counts.sum()) if strata else 0
        if kind == "robust" and not is_stratified:
            robust = RobustCovariance(problem, max(count, unit_count), is_sampled)
            return replace(sampling, covariance=robust, unit_count=int(robust.observations))
        mask = slice(None) if weighting.all_positive else data.partitions.gather_vector(has_weight)
        units = np.asarray(groups)[mask] if kind == "cluster" else np.arange(len(rows))
        if not (strata and is_stratified):
            clustered = ClusterCovariance.from_groups(rows, units)
            if clustered.count > 1:
                clustered = replace(clustered, count=max(clustered.count, unit_count))
            count = clustered.count
            return replace(sampling, covariance=clustered, clusters=count, unit_count=count)
        strata = replace(strata, indexes=strata.indexes[mask])
        # A stratum with no fitted row adds neither variance nor degrees of freedom.
        unit_counts = strata.unit_counts[np.bincount(strata.indexes).nonzero()]
        return replace(
            sampling,
            covariance=StratifiedCovariance.from_strata(rows, units, strata),
            clusters=int(unit_counts.sum()) if kind == "cluster" else None,
            strata=len(unit_counts),
            single_unit_strata=int((unit_counts == 1).sum()),
            unit_count=int(unit_counts.sum()),
        )

    @property
    def counts_observations(self) -> bool:
        """Whether the weighted loss is a log-likelihood."""
        return self.weight_type in (None, "frequency") and not self.has_class_weights

    @property
    def design_df(self) -> int | None:
        """A survey's degrees of freedom: the number of sampling units minus that of strata."""
        if self.weight_type != "sampling":
            return None
        return (self.unit_count or int(self.observations)) - (self.strata or 1)

    @property
    def statistics(self) -> dict[str, Any]:
        keys = "observations", "clusters", "strata", "weight_type", "design_df"
        statistics = {key: getattr(self, key) for key in keys}
        if sets := self.matched_sets:
            statistics |= {"groups": sets.group_count, "informative_groups": len(sets.sizes)}
        return statistics

    @property
    def omission_reason(self) -> str:
        """Why the design gives no valid standard errors, or an empty string."""
        group = Option("data.group")
        if self.clusters == 1:
            return f"{group} puts all rows in one cluster. Name a column with many groups."
        # Clustered errors are the same for either type.
        if self.weight_type == _UNKNOWN and self.kind != "cluster":
            return (
                f"the weights are whole numbers with a median over {MAX_FREQUENCY_MEDIAN}, which "
                "may count rows or be sampling weights. For them, set "
                f"{Option('data.weight_type')} to frequency or sampling."
            )
        if self.kind == "model" and self.has_class_weights:
            return (
                "class weights are not counts of rows, so model-based errors are wrong. For "
                f"them, use {Option('report.covariance=robust')}, or unset model.class_weight."
            )
        if self.kind == "model" and self.weight_type == "sampling":
            return (
                "sampling weights are not counts of rows, so model-based errors are wrong. "
                f"For them, unset {Option('report.covariance')}; if the weights count rows, set "
                f"{Option('data.weight_type')} to frequency."
            )
        if self.design_df == 0:
            return f"each stratum has one sampling unit. Check data.strata and {group}."
        if self.observations < 1 + 1e-9:
            return "weights count observations, and these add up to 1 or less. Scale them up."
        return ""

    @property
    def notes(self) -> list[str]:
        notes = []
        if sets := self.matched_sets:
            notes.append(f"The likelihood conditions on {format_count(sets.group_count, 'group')}.")
            if row_count := sets.row_count - len(sets.order):
                notes[0] += (
                    f" In {sets.group_count - len(sets.sizes):,} of them "
                    f"({format_count(row_count, 'row')}) the outcome is constant, so they carry no "
                    "information."
                )
        if self.clusters and self.clusters < _MIN_RELIABLE_CLUSTERS and self.design_df is None:
            notes.append(
                f"With only {self.clusters} clusters, cluster-robust intervals are too narrow."
            )
        if self.single_unit_strata:
            notes.append(
                f"In {self.single_unit_strata:,} of the strata there is one sampling unit; its "
                "score is centred at the grand mean, which overstates the errors."
            )
        return notes


def normalize_sampling_weights(data: Dataset, weight_type: str | None) -> Dataset:
    """Scale sampling weights to a mean of 1; other weights are unchanged. Collective.

    Firth's penalty has a fixed size, so the total weight must be the sample size, not the
    population size.
    """
    if _resolve_weight_type(data, weight_type) != "sampling":
        return data
    weights = data.partitions.map(lambda part: np.asarray(part.weight))
    total, row_count = weights.sum(lambda weight: (float(weight.sum()), np.count_nonzero(weight)))
    if not total > 0:  # The fit rejects such weights.
        return data
    factor = row_count / total
    return build_dataset(
        data.partitions.map(lambda part: replace(part, weight=np.asarray(part.weight) * factor))
    )


def _resolve_weight_type(data: Dataset, declared: str | None) -> str | None:
    if not data.is_weighted:
        return None

    def get_covariates_and_target() -> tuple[np.ndarray, np.ndarray]:
        rows = data.gather_rows(np.arange(len(data)))
        dense, sparse = rows.inputs.dense, rows.inputs.sparse
        covariates = [to_host(torch.as_tensor(dense)), np.zeros(len(rows))]
        if sparse:
            # A random projection distinguishes sparse rows, whatever their width.
            covariates[1] = sparse.to_scipy() @ np.random.default_rng(0).random(sparse.width)
        return np.column_stack(covariates), rows.target

    weights = data.partitions.map(lambda part: np.asarray(part.weight))
    return declared or detect_weight_type(weights, get_covariates_and_target) or _UNKNOWN
