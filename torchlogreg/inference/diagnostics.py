"""Regression diagnostics: variance inflation, influential rows and events per parameter."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torchlogreg.inference.covariance import compute_logit_gradients
from torchlogreg.inference.hypotheses import TermGroup
from torchlogreg.inference.likelihood import Likelihood, to_host
from torchlogreg.inference.results import InfluentialRow, VarianceInflation
from torchlogreg.inference.separation.detection import Submodel
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.families import Family

# The limit on rows × coefficients², summed over submodels, for finding influential rows.
MAX_INFLUENCE_COST = 1e10
INFLUENTIAL_ROW_COUNT = 10
_CHUNK_ELEMENTS = 1 << 18


def count_events(data: Dataset, family: Family, counts_rows: bool) -> float:
    """Return the size of the rarest outcome; if ordered, of all but the most frequent.

    `counts_rows` means that the weights are frequency weights. Collective.
    """

    def count_classes(part: ArrayDataset) -> tuple[np.ndarray]:
        weight = part.weight
        if weight is not None and not counts_rows:
            weight = (weight > 0).astype(np.float64)
        if not part.is_multilabel:
            return (np.bincount(part.target, weight, part.class_count).astype(np.float64),)
        weight = np.ones(len(part)) if weight is None else weight
        return (np.append(events := weight @ part.target, weight.sum() - events),)

    (counts,) = data.partitions.sum(count_classes)
    return float(counts.sum() - counts.max() if family.is_ordered else counts.min())


def compute_variance_inflation(
    submodel: Submodel, groups: Sequence[TermGroup], output: int | None
) -> Iterator[VarianceInflation]:
    """Yield Fox and Monette's generalised factor: det(V_gg) × det((V⁻¹)_gg) for each group g.

    V is the model-based covariance of the slopes, so V⁻¹ is their information given the intercepts.
    """
    likelihood = submodel.likelihood
    free, information = likelihood.free, likelihood.information
    indexes = np.arange(len(free)).reshape(likelihood.theta.shape)
    intercepts = indexes[:, -likelihood.objective.intercept_count :].ravel()
    cross = information[intercepts := intercepts[free[intercepts]]]
    precision = information - cross.T @ np.linalg.pinv(cross[:, intercepts], hermitian=True) @ cross
    is_undefined = np.zeros(len(free), bool)
    if submodel.null_basis is not None:
        is_undefined = submodel.null_basis.directions.any(1)
    diagonal = likelihood.inverse.diagonal() * precision.diagonal()
    for group in groups:
        members = indexes[:, group.columns].ravel()
        has_null_direction = is_undefined[members].any()
        members = members[free[members] | is_undefined[members]]
        if has_null_direction or not len(members):
            log_factor = math.nan
        elif len(members) == 1:
            log_factor = math.log(max(diagonal[members[0]], 1))
        else:
            blocks = [m[members[:, None], members] for m in (likelihood.inverse, precision)]
            log_factor = float(np.linalg.slogdet(blocks).logabsdet.sum())
        scaled = math.exp(log_factor / (2 * max(len(members), 1)))
        factor = math.inf if log_factor > 700 else math.exp(log_factor)
        yield VarianceInflation(group.name, len(members), factor, scaled, output)


def find_influential_rows(
    likelihood: Likelihood,
    source: SourceRows,
    observations: float,
    row_indexes: np.ndarray | None,
    output: int | None,
) -> list[InfluentialRow]:
    """Return the rows with the largest Cook's distance. Collective.

    `row_indexes` has the index in `source` of each row of `likelihood`, if it lacks some.
    """
    rows, free = likelihood.rows, likelihood.free
    # Sampling and class weights are scaled to a total of `observations`.
    weight_scale = observations / rows.total_weight
    values, vectors = np.linalg.eigh(likelihood.inverse / observations)
    whitening = likelihood.theta.new_tensor((vectors * np.sqrt(values.clip(0))).T.copy())
    numbers = None
    if source.has_trials and source.locations:
        numbers = source.locations.gather_vector(lambda table: table.get_row_numbers())
        numbers = numbers if row_indexes is None else numbers[row_indexes]

    def find_largest(pair: tuple[Block, slice]) -> np.ndarray:
        block, span = pair
        chunks = block.split_rows(max(1, _CHUNK_ELEMENTS // len(free)))
        parts = [_compute_row_terms(likelihood, chunk, whitening) for chunk in chunks]
        norms, residual, curvature = np.concatenate(parts, 1) * [[1], *[[weight_scale]] * 2]
        indexes = np.arange(span.start, span.stop)
        if numbers is not None:
            starts = np.flatnonzero(np.diff(numbers[span], prepend=0))
            residual, curvature = (np.add.reduceat(v, starts) for v in (residual, curvature))
            indexes, norms = indexes[starts], norms[starts]
        leverage = curvature * norms
        with np.errstate(divide="ignore", invalid="ignore"):
            distance = residual**2 * norms / (1 - np.nan_to_num(leverage)) ** 2 / free.sum()
            pearson = residual / np.sqrt(curvature)
        # A row of leverage 1 has a parameter of its own, and no defined distance.
        distance[(leverage > 1 - 1e-9) | np.isnan(distance)] = -1
        return _select_largest(np.array([indexes, distance, leverage, pearson]))

    largest = rows.partitions.zip(rows.partitions.row_slices).map_reduce(
        find_largest, lambda first, second: _select_largest(np.hstack([first, second]))
    )
    indexes = largest[0].astype(np.int64)
    indexes = indexes if row_indexes is None else row_indexes[indexes]
    locations = dict(zip(np.sort(indexes), source.locate_rows(np.sort(indexes)), strict=True))
    return [
        InfluentialRow._make([locations[index][0], *measures, locations[index][1], output])
        for index, measures in zip(indexes, largest[1:].T.tolist(), strict=True)
        if measures[0] >= 0
    ]


def _compute_row_terms(likelihood: Likelihood, block: Block, whitening: Tensor) -> np.ndarray:
    """Return each row's xᵀVx, weighted residual and weighted curvature, for a binary model.

    With several logits, return sᵀVs for the row's unweighted score s, its weight, and NaN.
    """
    objective, theta = likelihood.objective, likelihood.theta
    gradients = compute_logit_gradients(likelihood, block)
    if gradients.shape[1] == 1:
        whitened = block.matrix.matmul(whitening)
        columns = block.apply_weights(-gradients), objective.compute_row_curvatures(block, theta)
    else:
        X = block.matrix.matmul(torch.eye(block.matrix.width).to(theta))
        whitened = objective.compute_row_gradients(X, gradients) @ whitening.T
        weights = block.apply_weights(torch.ones_like(gradients[:, :1]))
        columns = weights, weights * math.nan
    norms = torch.linalg.vector_norm(whitened, dim=1, keepdim=True).square_()
    return to_host(torch.cat([norms, *columns], 1)).T


def _select_largest(table: np.ndarray) -> np.ndarray:
    """Return the columns of `table` with the largest second entry; ties keep their order."""
    if table.shape[1] > INFLUENTIAL_ROW_COUNT:
        threshold = np.partition(table[1], -INFLUENTIAL_ROW_COUNT)[-INFLUENTIAL_ROW_COUNT]
        table = table[:, table[1] >= threshold]
    return table[:, np.argsort(-table[1], kind="stable")[:INFLUENTIAL_ROW_COUNT]]
