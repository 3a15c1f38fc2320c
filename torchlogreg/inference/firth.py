"""Firth's bias-reduced fit, which multiplies the likelihood by sqrt(det(information))."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchlogreg.errors import InputError, Option
from torchlogreg.inference.compiled_likelihood import CompiledLikelihood
from torchlogreg.inference.likelihood import (
    MAX_PARAMETERS,
    find_linear_dependencies,
    get_estimable_columns,
    to_host,
)
from torchlogreg.inference.profile import SubspaceBfgs
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.curvature import compute_loss_hessian_blocks
from torchlogreg.model.losses import CrossEntropy, Logistic
from torchlogreg.model.objective import Objective, Point
from torchlogreg.solvers.optimizers import Batching, Optimizer
from torchlogreg.solvers.solver import Solver


@dataclass(frozen=True, kw_only=True)
class FirthObjective(Objective):
    """The mean loss minus log det(mean information) / (2 × total weight)."""

    # A mask of linearly independent columns, over which the determinant is taken.
    columns: np.ndarray
    # The last evaluated parameters and their information matrix, which the solver reuses.
    # The matrix is None if `compiled` holds it.
    last_evaluation: list = field(default_factory=list)

    @classmethod
    def from_objective(cls, objective: Objective) -> "FirthObjective":
        objective = objective.to_float64()
        columns = get_estimable_columns(objective.rows.matrix.standardization)
        columns[find_linear_dependencies(objective.rows, columns).pivots] = False
        arguments = {item.name: getattr(objective, item.name) for item in fields(Objective)}
        return cls(**arguments, columns=columns)

    @cached_property
    def compiled(self) -> CompiledLikelihood | None:
        estimable = get_estimable_columns(self.rows.matrix.standardization)
        is_supported = CompiledLikelihood.supports(self) and (estimable == self.columns).all()
        return CompiledLikelihood(self, is_firth=True) if is_supported else None

    def __call__(self, theta: Tensor) -> Point:
        if compiled := self.compiled:
            gradient = np.zeros(theta.shape)
            summaries, gradient[:, self.columns] = compiled.evaluate(theta.numpy()[:, self.columns])
            value, loss, accuracy = summaries[0].tolist()
            if math.isfinite(value):
                self.last_evaluation[:] = theta, None
                return Point(
                    theta, value, loss, accuracy, 0, torch.from_numpy(gradient), self.penalty
                )
        point, total_weight = super().__call__(theta), self.rows.total_weight
        information, indexes = compute_loss_hessian_blocks(self, theta)[0], self._column_indexes
        self.last_evaluation[:] = theta, information
        if len(indexes) < len(information):
            information = information[indexes][:, indexes]
        lower, failed = torch.linalg.cholesky_ex(information)
        if failed:
            return replace(point, value=math.inf)
        whitening = torch.linalg.solve_triangular(lower, self._column_selector, upper=False)

        def compute_gradient(block: Block) -> tuple[Tensor]:
            centered = block.compute_logits(theta).sigmoid_().sub_(0.5)
            leverage = block.matrix.matmul(whitening).square_().sum(1, keepdim=True)
            # The curvature p (1 - p) equals 1/4 - (p - 1/2)².
            leverage.mul_(0.25 - centered.square()).mul_(centered)
            return (block.matrix.rmatmul(block.apply_weights(leverage)),)

        (gradient,) = self.rows.sum(compute_gradient, max(1, self.block_size // len(lower)))
        value = point.value - float(lower.diagonal().log().sum()) / total_weight
        point.gradient.add_(gradient, alpha=total_weight**-2)
        return replace(point, value=value)

    @cached_property
    def _column_indexes(self) -> Tensor:
        return self.penalty.l2.new_tensor(np.flatnonzero(self.columns), dtype=torch.long)

    @cached_property
    def _column_selector(self) -> Tensor:
        return self.penalty.l2.new_tensor(np.eye(len(self.columns))[self.columns])

    def estimate_null_probability(self) -> float:
        """Return the event probability of the intercept-only fit, if there is no offset."""
        (events,) = self.rows.partitions.sum(lambda b: (float(b.apply_weights(b.target).sum()),))
        count = int(self.columns.sum())
        return (events + count / 2) / (self.rows.total_weight + count)

    def compute_log_likelihood(self, point: Point) -> float:
        """Return the penalised log-likelihood, with the total information in raw units."""
        standardization, total_weight = self.rows.matrix.standardization, self.rows.total_weight
        scales = np.append(standardization.inverse_scale, standardization.intercept)[self.columns]
        return -total_weight * point.value + float(np.log(math.sqrt(total_weight) / scales).sum())


@dataclass(frozen=True, kw_only=True)
class Firth(Optimizer):
    """The optimizer for Firth's fit. It needs two classes, cross-entropy and no other penalty."""

    schema_name = "firth"

    def validate_batching(self, batching: Batching) -> None:
        if batching.size is not None:
            raise InputError(
                f"{Option('regularization=firth')} needs all the rows for each step, so it cannot "
                "take batch=mini or batch=single. Use batch=full."
            )

    def is_exact(self, batching: Batching) -> bool:
        return True

    def build(self, objective: Objective, batching: Batching, epochs: int, seed: int) -> Solver:
        _validate_objective(objective)
        penalised = FirthObjective.from_objective(objective)
        return _FisherScoring(penalised, penalised.columns)


class _FisherScoring(SubspaceBfgs):
    """Fisher scoring while the objective falls quickly, then BFGS.

    Each evaluation of the objective yields the information matrix at no extra cost.
    """

    name = "quasi-Newton on Firth's penalised likelihood"
    objective: FirthObjective

    def _compute_information(self) -> np.ndarray:
        theta, information = self.objective.last_evaluation
        if theta is not self.point.theta:
            return super()._compute_information()
        compiled = self.objective.compiled
        return (
            compiled.get_information() if compiled and information is None else to_host(information)
        )

    def _propose_step(self, previous: Point | None, length: float) -> None:
        if previous and previous.value - self.point.value > 0.1 / self.objective.rows.total_weight:
            self._rebuild_curvature()
            previous = None
        super()._propose_step(previous, length)


def _validate_objective(objective: Objective) -> None:
    firth, ridge = Option("regularization=firth"), Option("regularization=l2")
    if objective.output_count > 1:
        raise InputError(
            f"{firth} fits one event, but the target has {objective.output_count} classes or "
            f"labels. Choose the event with data.positive, or use {ridge}."
        )
    if type(objective.loss) not in (CrossEntropy, Logistic):
        raise InputError(
            f"{firth} corrects a likelihood, which the {objective.loss.name} loss is not. "
            "Use loss=cross_entropy."
        )
    if not objective.penalty.free_mask.all():
        raise InputError(
            f"Firth's fit takes no other penalty and no bounds. Leave them out, or use {ridge}."
        )
    if (width := objective.rows.matrix.width) > MAX_PARAMETERS:
        raise InputError(
            f"{firth} takes up to {MAX_PARAMETERS:,} terms, not {width:,}. Choose fewer with "
            f"data.features, or use {ridge}."
        )
