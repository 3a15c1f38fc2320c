"""Dense and sparse rows on a device, ready for the two products of a pass."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cuda.device import upload, use_full_precision

# Rows are summed in groups of this size, and the group sums are added in float64.
_GROUP_ROWS = 4096


@dataclass(frozen=True)
class DeviceCsr:
    """Sparse rows with sorted indices, as torch requires.

    `indptr` is on the host, so no operation waits for the device.
    """

    indptr: np.ndarray
    indices: Tensor
    values: Tensor
    width: int

    @classmethod
    def from_scipy(cls, csr: Any, device: torch.device) -> "DeviceCsr":
        """Upload a SciPy CSR matrix with sorted indices."""
        index_dtype = np.int32 if max(csr.nnz, *csr.shape) < 2**31 - 1 else np.int64
        indices = upload(csr.indices[: csr.nnz].astype(index_dtype, copy=False), device)
        values = upload(csr.data[: csr.nnz], device).double()
        return cls(csr.indptr.astype(np.int64), indices, values, csr.shape[1])

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def take(self, rows: np.ndarray | slice) -> "DeviceCsr":
        if isinstance(rows, slice):
            indptr = self.indptr[rows.start : rows.stop + 1]
            entries = slice(int(indptr[0]), int(indptr[-1]))
            # Copied, since cuSPARSE may assume aligned arrays.
            arrays = self.indices[entries].clone(), self.values[entries].clone()
            return DeviceCsr(indptr - indptr[0], *arrays, self.width)
        starts, device = self.indptr[rows], self.values.device
        indptr = np.append(0, np.cumsum(self.indptr[rows + 1] - starts))
        positions = _repeat_per_entry(upload(starts - indptr[:-1], device), indptr)
        positions += torch.arange(len(positions), device=device)
        return DeviceCsr(indptr, self.indices[positions], self.values[positions], self.width)

    def _get_entry_rows(self) -> Tensor:
        rows = torch.arange(len(self), dtype=self.indices.dtype, device=self.indices.device)
        return _repeat_per_entry(rows, self.indptr)

    @cached_property
    def _csr_arrays(self) -> tuple[Tensor, Tensor, Tensor]:
        indptr = upload(self.indptr, self.indices.device).to(self.indices.dtype)
        return indptr, self.indices, self.values

    @cached_property
    def _csc_arrays(self) -> tuple[Tensor, Tensor, Tensor]:
        columns, order = self.indices.sort(stable=True)
        all_columns = torch.arange(self.width + 1, dtype=columns.dtype, device=columns.device)
        indptr = torch.searchsorted(columns, all_columns).to(columns.dtype)
        return indptr, self._get_entry_rows()[order], self.values[order]

    def matmul(self, weight: Tensor) -> Tensor:
        """Return `X @ weight.T`."""
        return _multiply_csr(*self._csr_arrays, weight.T)

    def rmatmul(self, factors: Tensor, power: int = 1) -> Tensor:
        """Return `factors.T @ X**power`."""
        indptr, rows, values = self._csc_arrays
        return _multiply_csr(indptr, rows, values if power == 1 else values**power, factors).T

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(len(self), self.width)
        return dense.index_put_((self._get_entry_rows().long(), self.indices.long()), self.values)


def _repeat_per_entry(by_row: Tensor, indptr: np.ndarray) -> Tensor:
    if not indptr[-1]:
        return by_row[:0]
    counts = upload(np.diff(indptr), by_row.device)
    return by_row.repeat_interleave(counts, output_size=int(indptr[-1]))


def _multiply_csr(indptr: Tensor, indices: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    shape = len(indptr) - 1, len(dense)
    if not len(values):
        return values.new_zeros(shape[0], dense.shape[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        sparse = torch.sparse_csr_tensor(
            indptr, indices, values, shape, device=values.device, check_invariants=False
        )
    if dense.shape[1] == 1:
        return sparse.mv(dense[:, 0].contiguous())[:, None]
    return sparse @ dense.contiguous()


@dataclass(frozen=True)
class Operand:
    """Rows on a device. `center` and `inverse_scale` are applied to the parameters instead."""

    dense: Tensor
    sparse: DeviceCsr | None
    center: Tensor
    inverse_scale: Tensor
    intercept: float

    def take(self, rows: slice) -> "Operand":
        sparse = None if self.sparse is None else self.sparse.take(rows)
        return replace(self, dense=self.dense[rows], sparse=sparse)

    def matmul(self, theta: Tensor) -> Tensor:
        """Return the logits of `theta`, in the dtype of `dense`."""
        (weight, bias), dense_count = self.convert_parameters(theta), self.dense.shape[1]
        with use_full_precision(theta.device):
            logits = (
                torch.addmm(bias, self.dense, weight[:, :dense_count].T) if dense_count else bias
            )
        if self.sparse is not None:
            return self.sparse.matmul(weight[:, dense_count:]).add_(logits)
        return logits if dense_count else bias.repeat(len(self.dense), 1)

    def rmatmul(self, factors: Tensor) -> Tensor:
        factors = factors.to(self.dense.dtype)
        sums = multiply_transposed(factors, self.dense)
        if self.sparse is not None:
            sums = torch.cat([sums, self.sparse.rmatmul(factors)], 1)
        return self.convert_sums(sums, factors.sum(0).double())

    def convert_parameters(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and biases for the stored values, in their dtype."""
        weight = (theta[:, :-1] * self.inverse_scale).to(self.dense.dtype)
        bias = theta[:, -1] * self.intercept - weight.double() @ self.center
        return weight, bias.to(self.dense.dtype)

    def convert_sums(self, sums: Tensor, factor_sums: Tensor) -> Tensor:
        """Standardize `sums`, which is `factors.T @ X` for the stored values."""
        totals = factor_sums[:, None]
        sums = sums.addcmul_(totals, self.center, value=-1).mul_(self.inverse_scale)
        return torch.cat([sums, totals * self.intercept], 1)


def multiply_transposed(factors: Tensor, X: Tensor) -> Tensor:
    """Return `factors.T @ X` in float64. Row groups also give a GPU many parallel output tiles."""
    row_count, output_count = factors.shape
    if not X.shape[1]:
        return factors.new_zeros(output_count, 0, dtype=torch.float64)
    size = max(_GROUP_ROWS, 32 * output_count)
    with use_full_precision(X.device):
        if row_count < 2 * size:
            return (factors.T @ X).double()
        grouped_count = row_count // size * size
        left, right = (matrix[:grouped_count].unflatten(0, (-1, size)) for matrix in (factors, X))
        sums = (left.mT @ right).sum(0, dtype=torch.float64)
        return (
            sums.add_(factors[grouped_count:].T @ X[grouped_count:])
            if grouped_count < row_count
            else sums
        )
