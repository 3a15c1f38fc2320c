"""Encoded rows as they are stored: plain arrays, before any centering or scaling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.errors import InputError

_CHUNK_ROWS = 10_000


class Csr(NamedTuple):
    """Compressed sparse rows, with no column repeated within a row.

    `values` is None if every stored value is 1, as for one-hot encoded categories.
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray | None
    width: int

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Csr":
        csr = matrix.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        return cls(csr.indptr, csr.indices, csr.data, csr.shape[1])

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array

        values = np.ones(len(self.indices), np.float32) if self.values is None else self.values
        shape = (len(self.indptr) - 1, self.width)
        return csr_array((values, self.indices, self.indptr), shape=shape)

    def add_product(self, weight: np.ndarray, out: np.ndarray) -> None:
        """Compute `out += X @ weight.T`."""
        if len(weight) > 1 and len(weight) * len(self.indices) > 1_000_000:
            out += self.to_scipy() @ weight.T
            return
        # SciPy is faster for many outputs, but importing it takes longer than this loop.
        for start in range(0, len(out), _CHUNK_ROWS):
            indptr = self.indptr[start : start + _CHUNK_ROWS + 1]
            entries, non_empty = slice(indptr[0], indptr[-1]), np.flatnonzero(np.diff(indptr))
            products = weight.take(self.indices[entries], axis=1)
            if self.values is not None:
                products *= self.values[entries]
            if len(non_empty):
                row_starts = indptr[non_empty] - indptr[0]
                out[start + non_empty] += np.add.reduceat(products, row_starts, 1).T

    @classmethod
    def concatenate(cls, blocks: Sequence["Csr"]) -> "Csr":
        indptr = np.cumsum(np.concatenate([[0], *(np.diff(block.indptr) for block in blocks)]))
        indices = np.concatenate([block.indices for block in blocks])
        values = None
        if any(block.values is not None for block in blocks):
            values = np.concatenate([block.to_scipy().data for block in blocks])
        if indptr[-1] < 2**31:
            indptr, indices = indptr.astype(np.int32), indices.astype(np.int32, copy=False)
        return cls(indptr, indices, values, max(block.width for block in blocks))

    def take(self, rows: np.ndarray | slice) -> "Csr":
        starts = self.indptr[:-1][rows]
        lengths = self.indptr[1:][rows] - starts
        if lengths.sum() > 1_000_000:
            subset = self.to_scipy()[rows]
            values = None if self.values is None else subset.data
            return Csr(subset.indptr, subset.indices, values, self.width)
        # SciPy is faster for many entries, but importing it takes longer than this gather.
        indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(self.indptr.dtype)
        entries = np.repeat(starts - indptr[:-1], lengths) + np.arange(indptr[-1])
        values = None if self.values is None else self.values[entries]
        return Csr(indptr, self.indices[entries], values, self.width)


@dataclass(frozen=True)
class Design:
    """Dense columns, then sparse ones. `dense` has shape (rows, 0) if all are sparse."""

    dense: np.ndarray
    sparse: Csr | None = None

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def width(self) -> int:
        return self.dense.shape[1] + (self.sparse.width if self.sparse else 0)

    def take(self, rows: np.ndarray | slice) -> "Design":
        return Design(self.dense[rows], self.sparse.take(rows) if self.sparse else None)

    def concatenate(self, others: Sequence["Design"]) -> "Design":
        """Return these rows followed by those of `others`."""
        if not others:
            return self
        sparse = [design.sparse for design in (self, *others) if design.sparse]
        dense = np.concatenate([design.dense for design in (self, *others)])
        return Design(dense, Csr.concatenate(sparse) if sparse else None)

    def compute_logits(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Return `X @ weight.T + bias` in float64, as rows × outputs."""
        dense_count = self.dense.shape[1]
        logits = np.empty((len(self), len(weight)))
        # In chunks, since the product makes a float64 copy of any narrower dtype.
        chunk_rows = max(1, 100_000 // max(dense_count, 1))
        for start in range(0, len(self), chunk_rows):
            rows = slice(start, start + chunk_rows)
            np.matmul(self.dense[rows], weight[:, :dense_count].T, out=logits[rows])
        logits += bias
        if self.sparse:
            self.sparse.add_product(weight[:, dense_count:], logits)
        return logits


@dataclass(frozen=True)
class CoefficientConstraints:
    """A penalty factor for each column, and bounds on its coefficients in raw units.

    `lower` and `upper` are vectors that apply to every output, or have a row per output.
    """

    penalty_factors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def __post_init__(self) -> None:
        if not (np.isfinite(self.penalty_factors).all() and (self.penalty_factors >= 0).all()):
            raise InputError("Penalty factors must be finite numbers, 0 or more.")
        is_feasible = (self.lower <= self.upper) & (self.lower < np.inf) & (self.upper > -np.inf)
        if not is_feasible.all():
            column = np.argwhere(~is_feasible)[0, -1]
            raise InputError(
                f"No coefficient can meet the bounds of column {column}. Give the lower one first."
            )

    @classmethod
    def create_default(cls, width: int) -> "CoefficientConstraints":
        return cls(np.ones(width), np.full(width, -np.inf), np.full(width, np.inf))

    @property
    def has_bounds(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())


@dataclass(frozen=True)
class Scaling:
    """The scale `(x - center) / scale` on which the penalty applies. Both arrays are float64."""

    center: np.ndarray
    scale: np.ndarray
    constraints: CoefficientConstraints | None = None
    # Selects the standardization in which checkpoints with `rules_version=1` hold their weights.
    legacy_basis: bool = False

    @classmethod
    def identity(cls, width: int) -> "Scaling":
        return cls(np.zeros(width), np.ones(width))

    def scale_coefficients(
        self, weight: np.ndarray, bias: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convert `weight` and `bias` for raw columns to those for scaled columns."""
        return weight * self.scale, bias + weight @ self.center
