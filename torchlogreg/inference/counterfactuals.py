"""Predictions for the training rows with some variables set to other values.

Rows are encoded again, so a variable's splines, interactions and offset move together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torchlogreg.features.terms import Terms
from torchlogreg.inference.likelihood import to_host
from torchlogreg.inference.separation.detection import Submodel
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.uncertainty import compute_probability_jacobian

if TYPE_CHECKING:
    from torchlogreg.features.table_dataset import TablePartition

# The limit on the design and Jacobian cells that are held at a time.
_CHUNK_CELLS = 1 << 22
# The step of a central difference, relative to the value.
_RELATIVE_STEP = 1e-5


class Linearization(NamedTuple):
    """A vector of estimates, and the gradient of each with respect to the flat parameters."""

    value: np.ndarray
    gradient: np.ndarray

    def subtract(self, other: Linearization) -> Linearization:
        return Linearization(self.value - other.value, self.gradient - other.gradient)

    def compute_log(self) -> Linearization:
        with np.errstate(divide="ignore", invalid="ignore"):
            return Linearization(np.log(self.value), self.gradient / self.value[:, None])


@dataclass(frozen=True)
class Counterfactuals:
    """Collective. A binary submodel has one probability, the event's; others one per class."""

    source: SourceRows
    submodel: Submodel
    covariance: np.ndarray

    def compute_errors(self, estimates: Linearization) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and their delta-method errors, both NaN where inestimable."""
        value, gradient = estimates
        variance = np.maximum((gradient @ self.covariance * gradient).sum(1), 0)
        is_valid = np.isfinite(value + variance) & ~self.submodel.find_inestimable(gradient)
        return np.where(is_valid, value, np.nan), np.where(is_valid, np.sqrt(variance), np.nan)

    def compute_risks(self, values: Mapping[str, Any]) -> Linearization:
        """Return the mean probabilities with `values` in every row."""
        return self._average_rows(lambda part, weight: self._sum_risks(part, values, weight))

    def compute_effects(self, terms: Terms, indexes: Sequence[int]) -> Iterator[Linearization]:
        """Yield the average marginal effect of each number or level at `indexes` of `terms`."""
        compute_risks = cache(lambda name, value: self.compute_risks({name: value}))
        for term in (terms[index] for index in indexes):
            encoder = self.source.variables[name := term.source]
            if term.level is not None:
                reference = encoder.levels[encoder.reference_index or 0]
                yield compute_risks(name, term.level).subtract(compute_risks(name, reference))
            elif encoder.is_binary:
                yield compute_risks(name, 1.0).subtract(compute_risks(name, 0.0))
            else:
                yield self._compute_slopes(name)

    def _compute_slopes(self, name: str) -> Linearization:
        """Return the mean derivative of the probabilities by the number `name`."""
        encoder = self.source.variables[name]
        extent = encoder.maximum - encoder.minimum or 1.0

        def sum_slopes(part: TablePartition, weight: np.ndarray) -> Linearization:
            values = np.nan_to_num(encoder.read_values(part.inputs[name]), nan=encoder.mean)
            # A step that is relative to the value stays in the domain of a logarithm.
            step = _RELATIVE_STEP * np.clip(np.abs(values), 1e-3 * extent, extent)
            above, below = values + step, values - step
            factors = weight / (above - below)
            upper, lower = (self._sum_risks(part, {name: x}, factors) for x in (above, below))
            return upper.subtract(lower)

        return self._average_rows(sum_slopes)

    def compute_logits(self, part: TablePartition, values: Mapping[str, Any]) -> Linearization:
        """Return one logit per output for the single row `part`, with `values` in it."""
        objective, theta = self.submodel.likelihood.objective, self.submodel.likelihood.theta
        block = self._build_block(part, values)
        logits = objective.compute_logits(block, theta)
        units = torch.eye(logits.shape[1]).to(theta)[: len(theta), None]
        gradients = [objective.backpropagate(block.matrix, unit).ravel() for unit in units]
        return Linearization(to_host(logits)[0, : len(theta)], to_host(torch.stack(gradients)))

    def _average_rows(
        self, compute_sums: Callable[[TablePartition, np.ndarray], Linearization]
    ) -> Linearization:
        objective = self.submodel.likelihood.objective
        row_cells = objective.rows.matrix.dense_width + objective.head.class_count**2
        size = max(1, _CHUNK_CELLS // row_cells)

        def sum_partition(part: TablePartition) -> tuple[Any, ...]:
            weight = np.ones(len(part)) if part.weight is None else part.weight
            chunks = np.array_split(np.arange(len(part)), -(-len(part) // size))
            parts = [part] if len(chunks) == 1 else map(part.take, chunks)
            sums = map(compute_sums, parts, (weight[rows] for rows in chunks))
            return *map(sum, zip(*sums, strict=True)), float(weight.sum())

        assert self.source.rows is not None
        value, gradient, total = self.source.rows.partitions.sum(sum_partition)
        return Linearization(value / total, gradient / total)

    def _sum_risks(
        self, part: TablePartition, values: Mapping[str, Any], weight: np.ndarray
    ) -> Linearization:
        objective, theta = self.submodel.likelihood.objective, self.submodel.likelihood.theta
        block, family = self._build_block(part, values), objective.family
        logits = objective.compute_logits(block, theta)
        if logits.shape[1] == 1:
            p = to_host(logits.sigmoid())
            jacobian = (p * to_host(logits.neg().sigmoid_()))[:, None]
        else:
            with np.errstate(invalid="ignore"):
                p = family.compute_probabilities(to_host(logits))
                jacobian = compute_probability_jacobian(family, to_host(logits))
        factors = (jacobian * weight[:, None, None]).transpose(1, 0, 2).copy()
        gradients = [objective.backpropagate(block.matrix, theta.new_tensor(f)) for f in factors]
        return Linearization(weight @ p, to_host(torch.stack(gradients).flatten(1)))

    def _build_block(self, part: TablePartition, values: Mapping[str, Any]) -> Block:
        likelihood, encoder = self.submodel.likelihood, self.source.encoder
        assert encoder
        design, scaling = (
            encoder.transform_partition(part.inputs, values),
            likelihood.standardization,
        )
        matrix = likelihood.rows.matrix.with_design(design)
        # An estimator's offset is a vector of the rows, and not a column that the encoder reads.
        offsets = [
            x for x in (encoder.read_offset(part.inputs, values), part.offset) if x is not None
        ]
        if len(constant := np.flatnonzero(scaling.inverse_scale == 0)):
            # A column that was constant, such as an empty cell of an interaction, has no estimate.
            cells = design.compute_logits(np.eye(design.width)[constant], np.zeros(len(constant)))
            offsets.append(np.where(np.isclose(cells, scaling.center[constant]).all(1), 0, np.nan))
        offset = likelihood.theta.new_tensor(sum(offsets)) if offsets else None
        target = likelihood.theta.new_empty(len(part), 0)
        return Block(matrix.with_standardization(scaling, torch.float64), target, None, offset)
