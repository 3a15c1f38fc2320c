"""The likelihood of a submodel, its information matrix, and that matrix's null space.

A submodel is one binary output, or a whole softmax or ordinal model. Parameter vectors are the
solver's outputs × (columns + intercepts), flattened in row-major order.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.matrix import Standardization
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.model.curvature import estimate_hessian
from torchlogreg.model.heads import SigmoidHead
from torchlogreg.model.objective import Objective, Point
from torchlogreg.model.penalties import Penalty
from torchlogreg.model.uncertainty import find_nonorthogonal_rows
from torchlogreg.solvers.exact.cholesky import Cholesky

# The limit per submodel. Memory is quadratic and time cubic in the number of coefficients.
MAX_PARAMETERS = 2000
# An eigenvalue below this fraction of the largest is rounding error.
_EIGENVALUE_TOLERANCE = 1e-13
# A sum below this fraction of its terms' magnitude is treated as zero.
ZERO_TOLERANCE = 1e-8


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def get_estimable_columns(scaling: Standardization, intercept_count: int = 1) -> np.ndarray:
    """Return a mask of the nonconstant columns, followed by the fitted intercepts."""
    return np.append(scaling.inverse_scale, [scaling.intercept] * intercept_count) != 0


def count_parameters(objective: Objective) -> int:
    family = objective.family
    coupled_outputs = objective.output_count if family.couples_outputs else 1
    return (coupled_outputs - family.is_shift_invariant) * objective.width


def compute_information(objective: Objective, theta: Tensor) -> np.ndarray:
    """Return the Hessian of the mean loss over all rows."""
    # An L1 penalty adds neither a ridge nor the softmax's identifiability term to the Hessian.
    zeros = torch.zeros_like(objective.penalty.l2)
    unpenalised = replace(objective, penalty=Penalty(zeros + 1, zeros))
    hessians = estimate_hessian(unpenalised, theta, len(objective.rows), np.random.default_rng(0))
    return to_host(hessians[0])


def invert_submatrix(matrix: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return a matrix with the inverse of the `free` rows and columns, and zeros elsewhere."""
    inverse, block = np.zeros(matrix.shape), np.ix_(free, free)
    if free.any():
        factors = Cholesky(torch.from_numpy(matrix[block])[None], damping=1e-16)
        scale = factors.scale[0]
        inverse[block] = torch.cholesky_inverse(factors.lower[0]) * scale * scale[:, None]
    return inverse


def split_submodels(objective: Objective) -> Iterator[tuple[slice, Objective]]:
    """Yield the output indexes and the objective of each independent submodel."""
    if objective.family.couples_outputs or objective.output_count == 1:
        yield slice(None), objective
        return

    def binarize_target(k: int, block: Block) -> Block:
        # A multilabel target has one column per label; any other holds class indexes.
        events = block.target[:, [k]] if block.target.shape[1] > 1 else block.target == k
        return replace(block, target=events.double())

    head = SigmoidHead(objective.head.in_features)
    for k in range(objective.output_count):
        rows = objective.rows.map(partial(binarize_target, k))
        yield slice(k, k + 1), replace(objective, rows=rows, head=head)


@dataclass(frozen=True)
class Likelihood:
    """An unpenalised objective at the parameters `theta`."""

    objective: Objective
    # The map from raw columns to the objective's columns.
    standardization: Standardization
    theta: Tensor
    # A mask of the estimated parameters; the others are fixed.
    free: np.ndarray

    @classmethod
    def from_mask(
        cls, mask: np.ndarray, objective: Objective, standardization: Standardization, theta: Tensor
    ) -> "Likelihood":
        """Estimate the intercepts and the weights in `mask`, which is outputs × columns."""
        free = np.column_stack([mask, np.ones((len(mask), objective.intercept_count), bool)])
        free &= get_estimable_columns(standardization, objective.intercept_count)
        if objective.family.is_shift_invariant:
            # Only differences between classes are identifiable, so the first class is fixed.
            common = free.all(0)
            theta, free[0] = theta - theta[:1] * theta.new_tensor(common), free[0] & ~common
        return cls(objective, standardization, theta.contiguous(), free.ravel())

    @cached_property
    def point(self) -> Point:
        return self.objective(self.theta)

    @cached_property
    def information(self) -> np.ndarray:
        return compute_information(self.objective, self.theta)

    @cached_property
    def inverse(self) -> np.ndarray:
        return invert_submatrix(self.information, self.free)

    @property
    def rows(self) -> StandardizedDataset:
        return self.objective.rows

    @property
    def decrement(self) -> float:
        """The squared Newton decrement: twice the predicted decrease of the mean loss."""
        gradient = to_host(self.point.gradient).ravel()
        return float(gradient @ self.inverse @ gradient)

    @property
    def raw_coefficient_map(self) -> np.ndarray:
        """The matrix from one output's parameters to its raw coefficients, intercepts first."""
        weight, bias = self.standardization.to_raw_units(np.eye(self.objective.width))
        return self.objective.family.stack_coefficients(weight, bias).T

    def to_tensor(self, values: Any) -> Tensor:
        """Return flat parameter `values` with the shape and device of `theta`."""
        return self.theta.new_tensor(values).view(self.theta.shape)

    def restandardize(self, center: np.ndarray, inverse_scale: np.ndarray) -> "Likelihood":
        """Return the same model with the matrix's stored columns standardised anew."""
        old = self.rows.matrix.standardization
        new = Standardization(center, inverse_scale, old.intercept)
        rows = self.rows.map_matrix(lambda matrix: matrix.with_standardization(new, torch.float64))
        shifted = replace(new, center=center - old.center)
        centred = replace(old, center=np.zeros(len(center))).to_raw_units(to_host(self.theta))
        raw = replace(new, center=self.standardization.center + shifted.center)
        theta = self.to_tensor(shifted.from_raw_units(*centred))
        return Likelihood(replace(self.objective, rows=rows), raw, theta, self.free)


class NullBasis(NamedTuple):
    """A basis in echelon form: each column of `directions` is 1 at its pivot, 0 at the others."""

    directions: np.ndarray
    pivots: np.ndarray

    def find_inestimable(self, functionals: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `functionals` that are not orthogonal to the basis."""
        return find_nonorthogonal_rows(functionals, self.directions)


def _equilibrate(matrix: np.ndarray, free: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Return the `free` submatrix, scaled to a diagonal of at most 1, and the scale factors.

    Columns are standardised, so only a column that a sentinel value inflates is affected.
    """
    scale = np.maximum(matrix.diagonal()[free], 1) ** -0.5
    return torch.from_numpy(matrix[np.ix_(free, free)] * scale * scale[:, None]), scale


def is_positive_definite(matrix: np.ndarray, free: np.ndarray, min_eigenvalue: float) -> bool:
    scaled, _ = _equilibrate(matrix, free)
    scaled.diagonal().sub_(min_eigenvalue)
    return not torch.linalg.cholesky_ex(scaled).info


def compute_null_basis(matrix: np.ndarray, free: np.ndarray) -> NullBasis:
    scaled, scale = _equilibrate(matrix, free)
    values, vectors = (part.numpy() for part in torch.linalg.eigh(scaled))
    null = vectors[:, values <= _EIGENVALUE_TOLERANCE * values.max(initial=0)]
    directions, pivots = np.zeros((len(free), null.shape[1])), np.zeros(0, np.int64)
    if null.size:
        from scipy.linalg import qr

        # Eigenvectors mix unrelated dependencies; the echelon form separates them.
        pivots = qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]
        echelon = np.linalg.solve(null[pivots].T, null.T).T
        echelon[np.abs(echelon) < ZERO_TOLERANCE] = 0
        directions[free] = echelon * scale[:, None] / scale[pivots]
    return NullBasis(directions, np.flatnonzero(free)[pivots])


def find_linear_dependencies(rows: StandardizedDataset, free: np.ndarray) -> NullBasis:
    """Return the combinations of the `free` columns that are zero in every row."""

    def compute_gram(block: Block) -> tuple[Tensor]:
        weights = block.target.new_full((len(block), 1), 1 / len(rows))
        return (block.matrix.compute_gram(weights)[0],)

    return compute_null_basis(to_host(rows.partitions.sum(compute_gram)[0]), free)
