"""The matrix products that solvers need, independent of storage format and device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.design import Csr, Design


@dataclass(frozen=True)
class Standardization:
    """The solver's columns: `(x - center) * inverse_scale`, then the constant `intercept`.

    An `inverse_scale` of 0 excludes a column from the fit, and `intercept=0` the intercept.
    """

    center: np.ndarray
    inverse_scale: np.ndarray
    intercept: float = 1.0
    # The mean square of each standardized column, if it is known.
    mean_squares: np.ndarray | None = None
    # Rows: the variance, magnitude and separation of each standardized column without its outliers.
    # None if no column can have outliers.
    bulk_statistics: np.ndarray | None = None

    def select_columns(self, columns: np.ndarray | slice) -> "Standardization":
        squares = None if self.mean_squares is None else self.mean_squares[columns]
        bulk = None if self.bulk_statistics is None else self.bulk_statistics[:, columns]
        center, scale = self.center[columns], self.inverse_scale[columns]
        return Standardization(center, scale, self.intercept, squares, bulk)

    def to_raw_units(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and biases that give the logits of `theta` on raw columns."""
        weight = theta[..., : len(self.center)] * self.inverse_scale
        intercepts = theta[..., len(self.center) :] * self.intercept
        bias = intercepts - (weight * self.center).sum(-1, keepdims=True)
        return weight, bias.reshape(*theta.shape[:-2], -1)

    def from_raw_units(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        scale = self.inverse_scale
        scaled = np.divide(weight, scale, np.zeros(weight.shape), where=scale != 0)
        intercepts = (bias + (weight * self.center).sum(1)) * self.intercept
        return np.column_stack([scaled, intercepts.reshape(len(weight), -1)])


@dataclass(eq=False, repr=False)
class Matrix(ABC):
    """Rows of a design, standardized inside each product instead of being copied.

    Parameters are outputs × `width`, with the intercept last. All arguments and results are
    float64; `dtype` is the precision of the intermediate arithmetic.
    """

    design: Design
    standardization: Standardization
    dtype: torch.dtype
    # The rows of `design` that form the matrix, or None for all.
    row_indexes: np.ndarray | None = None
    # Defaults to the device of `design.dense`.
    device: torch.device = None  # type: ignore[assignment]
    # Whether Gram matrices, and products with several outputs, have fewer bits than `dtype`.
    uses_tensor_cores = False

    def __post_init__(self) -> None:
        self.device = torch.device(self.device or self.design.dense.device)
        # Sparse columns are centered by subtracting sums, which cancels too much in float32.
        self.dtype = torch.float64 if self.design.sparse else self.dtype
        self.width, self._dense_count = self.design.width + 1, self.design.dense.shape[1]

    def __len__(self) -> int:
        return len(self.design if self.row_indexes is None else self.row_indexes)

    @property
    def dense_width(self) -> int:
        """The number of dense columns, including the intercept."""
        return self._dense_count + 1

    @property
    def nonzeros_per_row(self) -> float:
        """The mean number of stored values per row in the sparse columns."""
        sparse = self.design.sparse
        return len(sparse.indices) / max(len(self.design), 1) if sparse else 0.0

    @property
    def sparse_column_mask(self) -> np.ndarray:
        """True for each column of the design that is stored sparse."""
        return np.arange(self.width - 1) >= self.dense_width - 1

    @property
    def is_static(self) -> bool:
        """Whether a CUDA graph can replay the products."""
        return False

    def with_standardization(self, standardization: Standardization, dtype: torch.dtype) -> Self:
        return replace(self, standardization=standardization, dtype=dtype)

    @cached_property
    def is_resident(self) -> bool:
        """Whether products read all rows in place, instead of preparing one chunk at a time."""
        return True

    def without_tensor_cores(self) -> "Matrix":
        return self

    def with_design(self, design: Design) -> "Matrix":
        """Return a matrix of `design` with the same standardization, dtype and device."""
        return replace(self, design=design, row_indexes=None)

    def copy_to_host(self) -> Design:
        """Return the raw values of this matrix's rows in host memory."""
        design = self.design if self.row_indexes is None else self.design.take(self.row_indexes)
        dense: Any = design.dense
        dense = dense.cpu().double().numpy() if isinstance(dense, Tensor) else dense
        return Design(dense, design.sparse)

    def select_columns(self, columns: np.ndarray) -> Self:
        """Return a copy of the sorted `columns`, plus the intercept."""
        sparse, first = self.design.sparse, self._dense_count
        if sparse:
            sparse = Csr.from_scipy(sparse.to_scipy()[:, columns[columns >= first] - first])
        design = Design(self._gather_columns(columns[columns < first]), sparse)
        standardization = self.standardization.select_columns(columns)
        return replace(self, design=design, standardization=standardization)

    def _to_design_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.row_indexes is None else self.row_indexes[rows]

    @abstractmethod
    def _gather_columns(self, dense_columns: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def take(self, rows: np.ndarray) -> Self:
        """Return a view of the rows at the indexes `rows`, in that order."""

    @abstractmethod
    def matmul(self, theta: Tensor) -> Tensor:
        """Return `X @ theta.T`, rows × outputs."""

    @abstractmethod
    def rmatmul(self, factors: Tensor) -> Tensor:
        """Return `factors.T @ X`, for `factors` of rows × outputs."""

    @abstractmethod
    def compute_gram(self, factors: Tensor) -> Tensor:
        """Return `X.T @ diag(d) @ X` for each column `d` of `factors`."""

    @abstractmethod
    def compute_power_sums(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """Return `factors.T @ X` and `factors.T @ X**2`, the diagonals of `compute_gram`."""


def standardize_power_sums(
    sums: Any, squares: Any, factor_sums: Any, center: Any, inverse_scale: Any
) -> tuple[Any, Any]:
    """Convert weighted sums of raw values and of their squares to standardized units."""
    centered = sums - factor_sums * center
    return centered * inverse_scale, (squares - center * (sums + centered)) * inverse_scale**2
