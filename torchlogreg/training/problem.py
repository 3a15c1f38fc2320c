"""Builds the objective that a solver minimizes, and converts its parameters to raw units."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.data.frames import from_tensor
from torchlogreg.errors import InputError, Option
from torchlogreg.matrix.cpu.matrix import CpuMatrix
from torchlogreg.matrix.cuda.device import upload
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.cuda.triton_matrix import TritonMatrix
from torchlogreg.matrix.dataset import ArrayDataset, Dataset, build_dataset
from torchlogreg.matrix.design import CoefficientConstraints, Design, Scaling
from torchlogreg.matrix.matrix import Matrix, Standardization
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.model.conditional_objective import ConditionalCrossEntropy, ConditionalObjective
from torchlogreg.model.heads import Head
from torchlogreg.model.objective import Objective
from torchlogreg.model.ordinal_objective import CumulativeCrossEntropy, OrdinalObjective
from torchlogreg.model.penalties import Penalty
from torchlogreg.solvers.choice import should_polish
from torchlogreg.training import conditional
from torchlogreg.training.config import FitConfig
from torchlogreg.training.device_choice import choose_device
from torchlogreg.training.standardization import choose_standardization, shift_sparse_columns
from torchlogreg.training.weights import Weighting

# The matrix class for each device type. `TorchMatrix` runs on any device.
BACKENDS: dict[str, type[Matrix]] = {"cpu": CpuMatrix, "cuda": TritonMatrix}


@dataclass(frozen=True)
class Problem:
    objective: Objective
    # Maps the raw columns to the solver's.
    standardization: Standardization
    strength: float
    weighting: Weighting
    column_means: np.ndarray
    scaling: Scaling

    @property
    def head(self) -> Head:
        """A head with the shapes of `to_raw_units`."""
        return self.objective.head

    @property
    def constraints(self) -> CoefficientConstraints | None:
        return self.scaling.constraints

    def compute_null_theta(self) -> Tensor:
        """Return the parameters of the intercept-only fit, clamped to the bounds."""
        objective, shares = self.objective, self.weighting.class_shares.clip(1e-9, 1 - 1e-9)
        theta = np.zeros((objective.output_count, objective.width))
        bias = objective.family.compute_null_bias(shares) * self.standardization.intercept
        theta[:, -objective.intercept_count :] = bias.reshape(len(theta), -1)
        return objective.penalty.clamp_to_bounds(_to_tensor(theta, objective.rows.matrix.device))

    def theta_from_head(self, head: Head) -> Tensor:
        weight, bias = head.weight.numpy(force=True), head.bias.numpy(force=True)
        theta, penalty = self.standardization.from_raw_units(weight, bias), self.objective.penalty
        return penalty.clamp_to_bounds(penalty.l2.new_tensor(theta))

    def to_raw_units(self, theta: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and bias that give the logits of `theta` on raw columns.

        `theta` may have a leading axis, such as the points of a path.
        """
        standardization, penalty = self.standardization, self.objective.penalty
        weight, bias = standardization.to_raw_units(theta.cpu().numpy())
        if self.constraints and penalty.bounds is not None:
            # A weight at its bound gets the given value, without the rounding of the conversion.
            masks = [(theta == b)[..., : weight.shape[-1]].cpu().numpy() for b in penalty.bounds]
            lower, upper = self.constraints.lower, self.constraints.upper
            exact = np.where(masks[0], lower, np.where(masks[1], upper, weight.clip(lower, upper)))
            weight, bias = exact, bias - ((exact - weight) * standardization.center).sum(-1)
        if self.objective.family.is_shift_invariant:
            # Only differences between classes matter, so unpenalized parameters sum to zero.
            is_free = penalty.free_mask[:-1].cpu().numpy() & (standardization.inverse_scale != 0)
            weight -= is_free * weight.sum(-2, keepdims=True) / bias.shape[-1]
            bias = bias - bias.sum(-1, keepdims=True) / bias.shape[-1]
        return weight + 0.0, bias  # Adding zero turns -0.0 into 0.0.


def build_problem(config: FitConfig, data: Dataset, scaling: Scaling | None) -> Problem:
    """Return the problem in standardized units. `scaling` gives the units of the penalty."""
    scaling = scaling or Scaling.identity(data.width)
    if config.intercept_scaling:
        from torchlogreg.training.penalized_intercept import build_penalized_intercept_problem

        return build_penalized_intercept_problem(config, data, scaling)
    head = config.build_head(data.width, data.class_count, data.is_multilabel)
    if data.sample_rows.offset is not None and head.family.is_shift_invariant:
        raise InputError(
            f"An offset added to every class cancels out of a softmax. Use {Option('model=ovr')}, "
            f"or leave {Option('data.offset')} out."
        )
    if config.loss.get_trainable_parameters():
        # Each fit trains its own copy, so that no fold starts from another's parameters.
        config = replace(config, loss=deepcopy(config.loss).double())
    weighting = Weighting.from_dataset(
        data, config.class_weight, not config.optimizer.is_incremental
    )
    objective_class: Any = Objective
    if head.family.is_ordered:
        _require_all_classes(weighting)
        config = replace(config, loss=CumulativeCrossEntropy(), device="cpu")
        objective_class = OrdinalObjective
    raw_means = None
    if head.family.is_conditional:
        sets, raw_means = (
            conditional.find_matched_sets(data),
            conditional.compute_column_means(data),
        )
        data = conditional.difference_within_groups(data, sets)
        loss, objective_class = ConditionalCrossEntropy(sets), ConditionalObjective
        config = replace(config, loss=loss, fit_intercept=False, device="cpu", dtype="float64")
    rows = _build_blocks(data, weighting, choose_device(config, data, head.out_features))
    strength = config.regularization.compute_strength(rows.total_weight)
    factors = scaling.constraints.penalty_factors if scaling.constraints else 1.0
    l1_strength = strength * config.regularization.l1_ratio
    l1, l2 = l1_strength * factors, (strength - l1_strength) * factors

    rows, shift, moments = shift_sparse_columns(rows, config.fit_intercept)
    standardization, has_outliers = choose_standardization(
        config, rows, moments, replace(scaling, center=scaling.center - shift), l2
    )
    # The penalty applies to each weight in the units that `scaling` gives its column.
    units = standardization.inverse_scale * scaling.scale
    intercepts = np.zeros(head.out_features // head.family.count_outputs(head.out_features))
    l1s, l2s = (
        _to_tensor(np.concatenate([strengths, intercepts]), rows.matrix.device)
        for strengths in (l1 * units, l2 * units**2)
    )
    bounds = None
    if scaling.constraints and scaling.constraints.has_bounds:
        bounds = l1s.new_tensor(_scale_bounds(scaling.constraints, standardization, head, strength))
    objective = objective_class(rows, head, config.loss, Penalty(l1s, l2s, bounds), has_outliers)
    dtype = _choose_dtype(config, objective)
    rows = rows.map_matrix(lambda matrix: matrix.with_standardization(standardization, dtype))
    objective = replace(objective, rows=rows)
    means = moments.mean + shift if raw_means is None else raw_means
    unshifted = replace(standardization, center=standardization.center + shift)
    return Problem(objective, unshifted, strength, weighting, means, scaling)


def _to_tensor(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values) if device.type == "cpu" else torch.tensor(values, device=device)


def _require_all_classes(weighting: Weighting) -> None:
    """Reject a class without weight, whose adjacent cutpoints would be equal or infinite."""
    if not (shares := weighting.class_shares).all():
        raise InputError(
            f"model=ordinal needs training rows with a positive weight in every class, but class "
            f"{np.argmin(shares) + 1} of {len(shares)}, counted from the lowest, has none in the "
            "training set or in a cross-validation fold. Merge it with an adjacent class, or "
            "remove its rows."
        )


def _scale_bounds(
    given: CoefficientConstraints, standardization: Standardization, head: Head, strength: float
) -> np.ndarray:
    """Return the lower and upper bounds of `theta`. Those of the intercepts are infinite."""
    if head.family.is_shift_invariant and strength == 0:
        raise InputError(
            "Without a penalty, softmax fixes only the differences between the classes' "
            "coefficients, so bounds would mean nothing. Add a penalty, or use one-vs-rest."
        )
    scale, output_count = standardization.inverse_scale, len(head.weight)
    bounds = np.full((2, output_count, len(scale) + len(head.bias) // output_count), np.inf)
    bounds[0] = -np.inf
    for scaled, raw in zip(bounds, (given.lower, given.upper), strict=True):
        if raw.ndim == 2 and len(raw) != output_count:
            raise InputError(
                f"The bounds have {len(raw)} rows, but the model has {output_count} outputs."
            )
        np.divide(raw, scale, out=scaled[:, : len(scale)], where=scale != 0)
    return bounds


def _build_blocks(data: Dataset, weighting: Weighting, device: torch.device) -> StandardizedDataset:
    """Return the rows of `data` that have a positive weight, on `device` and in raw units."""
    identity = Standardization(np.zeros(data.width), np.ones(data.width))

    def upload_vector(values: np.ndarray) -> Tensor:
        if device.type == "cpu" and values.dtype != np.float64:
            return torch.from_numpy(values.astype(np.float64, "C"))
        # Class indexes are transferred in their own dtype, which may be an eighth of the size.
        is_narrow = device.type == "cuda" and values.dtype in (np.uint8, np.int32)
        return upload(values if is_narrow else np.asarray(values, np.float64), device).double()

    def build_matrix(design: Design) -> Matrix:
        if issubclass(matrix_class := BACKENDS[device.type], TorchMatrix):
            return matrix_class(design, identity, torch.float64, device=device)
        if isinstance(design.dense, Tensor):
            design = Design(from_tensor(design.dense))
        return matrix_class(design, identity, torch.float64)

    def build_block(rows: ArrayDataset) -> Block:
        target = upload_vector(rows.target.reshape(len(rows), -1))
        vectors = weighting.compute_row_weights(rows), rows.offset
        uploaded = (None if vector is None else upload_vector(vector) for vector in vectors)
        return Block(build_matrix(rows.inputs), target, *uploaded)

    def drop_zero_weights(rows: ArrayDataset) -> ArrayDataset:
        return rows.take(weighting.find_positive_rows(rows))

    # A row with zero weight is dropped, so that it cannot affect the rounding either.
    if isinstance(data, ArrayDataset):
        block = build_block(data)
        block = block if weighting.all_positive else block.take(weighting.find_positive_rows(data))
        return StandardizedDataset.from_block(block)
    if not weighting.all_positive:
        data = build_dataset(data.partitions.map_and_store(drop_zero_weights))
    return StandardizedDataset(data.partitions.map(build_block), build_block(data.sample_rows))


def _choose_dtype(config: FitConfig, objective: Objective) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    is_float32 = config.allows_float32 and not should_polish(objective, config.optimizer.fit_count)
    return torch.float32 if is_float32 else torch.float64
