"""Cheap approximations of the inverse Hessian, which L-BFGS uses as its initial matrix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchlogreg.model.curvature import (
    add_ridge,
    compute_hessian_diagonal,
    estimate_hessian_blocks,
    estimate_hessian_diagonal,
    estimate_softmax_factors,
)
from torchlogreg.model.objective import Objective, Point
from torchlogreg.solvers.exact.cholesky import Cholesky, solve_factored
from torchlogreg.solvers.solver import Stateful

SAMPLE_ROWS_PER_COLUMN = 12
_ONE_HOT_CHECK_ROWS = 64


@dataclass(frozen=True)
class OneHotGroups:
    """Groups of columns that sum to 1, so that only the penalty resists their common shift.

    That direction has far less curvature than the Hessian's diagonal implies. With a plain
    diagonal preconditioner it converges so slowly that the fit appears to have converged.
    """

    # Per parameter: its group (0 for none), its change in a unit shift, and that of its gradient.
    group_ids: Tensor
    shift: Tensor
    shift_gradient: Tensor
    # Per group: the curvature along its shift.
    curvatures: Tensor

    @classmethod
    def find_groups(cls, objective: Objective) -> Self | None:
        """Find consecutive sparse 0/1 columns whose means sum to 1, and check them on a sample."""
        rows, matrix, l2 = objective.rows, objective.rows.matrix, objective.penalty.l2
        squares, is_sparse = matrix.standardization.mean_squares, matrix.sparse_column_mask
        if squares is None or not matrix.standardization.intercept or not is_sparse.any():
            return None
        mean, scale = matrix.standardization.center, matrix.standardization.inverse_scale
        is_binary = np.isclose(squares, mean * (1 - mean) * scale**2, 1e-5, 0) & is_sparse
        sums = np.cumsum(mean * is_binary)
        sums -= np.maximum.accumulate(np.where(is_binary, 0, sums))
        is_integer = np.abs(sums - sums.round()) < 0.25 * np.minimum(mean, 1e-6)
        if not (is_end := is_binary & (scale != 0) & is_integer).any():
            return None
        runs = np.cumsum(np.append(True, is_end[:-1] | ~is_binary[:-1]))
        is_member = np.isin(runs, runs[is_end]) & (scale != 0)
        ids = np.where(is_member, np.cumsum(is_end) - is_end + 1, 0)
        intercepts, rng = np.zeros(objective.intercept_count), np.random.default_rng(0)
        shift = l2.new_tensor(np.append(np.divide(1, scale, 0 * scale, where=ids > 0), intercepts))
        index = l2.new_tensor(np.append(ids, intercepts), dtype=torch.long)
        random_shift = shift * l2.new_tensor(1 + rng.random(ids.max() + 1))[index]
        sample = rows.gather_rows(rows.draw_row_indexes(_ONE_HOT_CHECK_ROWS, rng))
        if float(sample.matrix.matmul(random_shift[None, : matrix.width]).abs().max()) > 1e-4:
            return None
        curvatures = l2.new_zeros(ids.max() + 1).index_add_(0, index, l2 * shift**2)
        return cls(index, shift, l2 * shift, torch.where(curvatures > 0, curvatures, torch.inf))

    def solve(self, gradient: Tensor, inverse: Tensor) -> Tensor:
        """Return the Newton step along each shift, plus `inverse` times the remaining gradient."""
        lengths = self._compute_shift_lengths(gradient * self.shift)
        remainder = gradient.addcmul(lengths, self.shift_gradient, value=-1).mul_(inverse)
        lengths.sub_(self._compute_shift_lengths(remainder * self.shift_gradient))
        return remainder.addcmul_(lengths, self.shift)

    def _compute_shift_lengths(self, terms: Tensor) -> Tensor:
        sums = terms.new_zeros(len(terms), len(self.curvatures))
        ids = self.group_ids.expand(len(terms), -1)
        return sums.scatter_add_(1, ids, terms).div_(self.curvatures).gather(1, ids)


class Preconditioner(Stateful, ABC):
    name: str
    cholesky: Cholesky | None = None
    one_hot_groups: OneHotGroups | None = None
    # The first iteration at which `fit` may be called again.
    first_refit = 3

    @abstractmethod
    def fit(self, objective: Objective, point: Point, rng: np.random.Generator) -> None: ...

    def update_ridge(self, objective: Objective) -> bool:
        """Adopt the L2 term of `objective` without a pass. Return False if that is unsupported."""
        return False

    @abstractmethod
    def get_tensors(self) -> tuple[Tensor, ...]:
        """Return the `tensors` for `apply`. As arguments, they let a CUDA graph survive a refit."""

    @abstractmethod
    def apply(self, gradient: Tensor, *tensors: Tensor) -> Tensor: ...

    def __call__(self, gradient: Tensor) -> Tensor:
        return self.apply(gradient, *self.get_tensors())


class DiagonalPreconditioner(Preconditioner):
    name = "diagonal"
    kept = {"inverse_diagonal": "inverse"}
    # The exact diagonal costs two passes, which pays only in a slow fit.
    first_refit = 40
    inverse: Tensor

    def fit(self, objective: Objective, point: Point, rng: np.random.Generator) -> None:
        if hasattr(self, "inverse"):
            curvature = compute_hessian_diagonal(objective, point.theta)
        else:
            curvature = estimate_hessian_diagonal(objective, point.theta, rng)
        # A parameter without curvature has no gradient either, and does not move.
        self.inverse = torch.where(curvature > 1e-30, 1 / curvature, 0)
        self.family, is_smooth = objective.family, objective.penalty.is_smooth
        self.one_hot_groups = OneHotGroups.find_groups(objective) if is_smooth else None

    def get_tensors(self) -> tuple[Tensor, ...]:
        return (self.inverse,)

    def apply(self, gradient: Tensor, *tensors: Tensor) -> Tensor:
        groups, (inverse,) = self.one_hot_groups, tensors
        scaled = groups.solve(gradient, inverse) if groups else gradient * inverse
        return _center_classes(scaled) if self.family.is_shift_invariant else scaled


class BlockGramPreconditioner(Preconditioner):
    """Each output's diagonal block of the Hessian, which decorrelates the columns."""

    name = "per-class Gram"
    kept = {"cholesky": "cholesky"}

    def fit(self, objective: Objective, point: Point, rng: np.random.Generator) -> None:
        sample_size = max(2 * SAMPLE_ROWS_PER_COLUMN * point.theta.shape[1], 2000)
        blocks = estimate_hessian_blocks(objective, point.theta, sample_size, rng)
        self.cholesky = Cholesky(blocks.to(objective.rows.matrix.dtype))
        self.family = objective.family

    def get_tensors(self) -> tuple[Tensor, ...]:
        assert self.cholesky
        return self.cholesky.get_tensors(len(self.cholesky.lower))

    def apply(self, gradient: Tensor, *tensors: Tensor) -> Tensor:
        solution = solve_factored(gradient[:, None], *tensors)[:, 0]
        return _center_classes(solution) if self.family.is_shift_invariant else solution


class SharedGramPreconditioner(Preconditioner):
    """For softmax: the Kronecker product of one Gram matrix and a classes × classes matrix.

    Each class is centered on its curvature-weighted mean row, which halves the iterations.
    """

    name = "shared Gram"
    kept = {"cholesky": "cholesky", "class_means": "means", "inverse_class_matrix": "class_inverse"}

    def fit(self, objective: Objective, point: Point, rng: np.random.Generator) -> None:
        class_count, width = point.theta.shape
        sample_size = max(min(SAMPLE_ROWS_PER_COLUMN * width, len(objective.rows) // 2), 2000)
        self._gram, self.means, coupling = estimate_softmax_factors(
            objective, point, sample_size, rng
        )
        self.update_ridge(objective)
        coupling = coupling / coupling.diagonal().mean().clamp_min(1e-300) + 1 / class_count
        # A multiple of the identity models the penalty, whose curvature is equal in all classes.
        coupling.diagonal().add_(0.4)
        self.class_inverse = _center_classes(coupling.inverse())

    def update_ridge(self, objective: Objective) -> bool:
        gram = add_ridge(objective, self._gram.clone())
        self.cholesky = Cholesky(gram.to(objective.rows.matrix.dtype))
        return True

    def get_tensors(self) -> tuple[Tensor, ...]:
        assert self.cholesky
        return self.means, self.class_inverse, *self.cholesky.get_tensors(len(self.means))

    def apply(self, gradient: Tensor, *tensors: Tensor) -> Tensor:
        means, class_inverse, *factors = tensors
        centered = gradient.addcmul(gradient[:, -1:], means, value=-1)
        solution = class_inverse @ solve_factored(centered[None], *factors)[0]
        solution[:, -1] -= torch.linalg.vecdot(solution, means)
        return _center_classes(solution)


def _center_classes(by_class: Tensor) -> Tensor:
    """Subtract the mean over classes, since a common shift changes no probability."""
    return by_class - by_class.mean(0)
