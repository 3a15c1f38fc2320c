"""A matrix on any device, multiplied by torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cuda.device import has_free_memory, upload
from torchlogreg.matrix.cuda.operand import DeviceCsr, Operand, multiply_transposed
from torchlogreg.matrix.design import Design
from torchlogreg.matrix.matrix import Matrix, Standardization, standardize_power_sums

# Data that does not fit on the device is processed in chunks of this many values.
CHUNK_CELLS = {"cpu": 1 << 20, "cuda": 1 << 25}
# A stored value and its index in CSR and in CSC, plus the sort that converts between them.
SPARSE_CELL_BYTES = 60


class _DeviceStorage:
    """A design's raw values: uploaded once if the device has memory for them, else on demand."""

    def __init__(self, design: Design, device: torch.device) -> None:
        self.design, self.device = design, device

    @cached_property
    def row_indexes(self) -> np.ndarray:
        return np.arange(len(self.design))

    @cached_property
    def _scipy(self) -> Any:
        assert self.design.sparse
        csr = self.design.sparse.to_scipy()
        return csr if csr.has_sorted_indices else csr.sorted_indices()

    @cached_property
    def resident(self) -> tuple[Tensor, DeviceCsr | None] | None:
        dense: Any = self.design.dense
        sparse, is_tensor = self.design.sparse, isinstance(dense, Tensor)
        size = SPARSE_CELL_BYTES * len(sparse.indices) if sparse else 0
        if not is_tensor and not has_free_memory(self.device, size + dense.nbytes):
            return None
        dense = dense.to(self.device) if is_tensor else upload(dense, self.device)
        return dense, DeviceCsr.from_scipy(self._scipy, self.device) if sparse else None

    def get_dense(self, rows: np.ndarray | slice) -> Tensor:
        if self.resident is None:
            return upload(self.design.dense[rows], self.device)
        return self.resident[0][rows if isinstance(rows, slice) else upload(rows, self.device)]

    def get_sparse(self, rows: np.ndarray | slice) -> DeviceCsr | None:
        if not self.design.sparse:
            return None
        if self.resident is None:
            return DeviceCsr.from_scipy(self._scipy[rows], self.device)
        csr = self.resident[1]
        assert csr is not None
        is_all_rows = isinstance(rows, slice) and rows == slice(0, len(csr))
        return csr if is_all_rows else csr.take(rows)


class TorchMatrix(Matrix):
    """`design` holds arrays, or a tensor of dense columns that is used in place.

    Row subsets and other standardizations share one upload.
    """

    operand_class = Operand

    def __post_init__(self) -> None:
        super().__post_init__()
        self._storage = _DeviceStorage(self.design, self.device)
        rows = self.row_indexes
        # `row_indexes`, as a slice if they are consecutive.
        self._rows: Any = slice(0, len(self.design)) if rows is None else rows
        self._splits: dict[int, list[tuple[slice, TorchMatrix]]] = {}

    def _create_view(self, rows: Any, **changes: Any) -> Self:
        view = replace(self, **changes)
        view._storage, view._rows = self._storage, rows
        return view

    def with_standardization(self, standardization: Standardization, dtype: torch.dtype) -> Self:
        return self._create_view(self._rows, standardization=standardization, dtype=dtype)

    def take(self, rows: np.ndarray) -> Self:
        rows = self._to_design_rows(rows)
        view = self._create_view(rows, row_indexes=rows)
        if "_center_and_scale" in vars(self):  # Shared, so that a batch uploads nothing.
            view._center_and_scale = self._center_and_scale
        return view

    def _gather_columns(self, dense_columns: np.ndarray) -> Any:
        if self.design.sparse or self._storage.resident is None:
            return self.design.dense[:, dense_columns]
        return self._storage.resident[0].index_select(1, upload(dense_columns, self.device))

    @cached_property
    def _center_and_scale(self) -> tuple[Tensor, Tensor]:
        center, scale = self.standardization.center, self.standardization.inverse_scale
        return upload(center, self.device), upload(scale, self.device)

    def _get_chunk_size(self, cells_per_row: float | None = None) -> int:
        cells_per_row = cells_per_row or self.dense_width + 8 * self.nonzeros_per_row
        return max(1, int(CHUNK_CELLS[self.device.type] / cells_per_row))

    def iterate_chunks(self, size: int | None = None) -> Iterator[tuple[slice, "TorchMatrix"]]:
        """Yield row ranges that are prepared separately, to avoid a copy of the whole matrix."""
        size = size or self._get_chunk_size()
        indexes = self._storage.row_indexes if self.row_indexes is None else self.row_indexes
        for start in range(0, len(self), size):
            rows = slice(start, min(start + size, len(self)))
            design_rows: Any = indexes[rows]
            if isinstance(self._rows, slice):
                design_rows = slice(self._rows.start + rows.start, self._rows.start + rows.stop)
            chunk = self._create_view(design_rows, row_indexes=indexes[rows])
            chunk._center_and_scale = self._center_and_scale
            yield rows, chunk

    def split_rows(self, size: int) -> Iterator[tuple[slice, "TorchMatrix"]]:
        """Return ranges of at most `size` rows, each prepared once for both of its products."""
        if not self.is_resident:
            size = min(size, self._get_chunk_size())
            return self.iterate_chunks(size)
        if size >= len(self):
            return iter([(slice(None), self)])
        if size not in self._splits:
            self._splits[size] = list(self.iterate_chunks(size))
            for rows, chunk in self._splits[size]:
                chunk.operand, chunk.is_resident = self.operand.take(rows), True
        return iter(self._splits[size])

    @cached_property
    def is_resident(self) -> bool:
        """Whether `operand` can be built for all rows and cached."""
        if len(self) <= self._get_chunk_size():
            return True
        if self._storage.resident is None:
            return False
        is_slice = isinstance(self._rows, slice)
        is_view = is_slice and self._is_usable_in_place
        dense = 0 if is_view else self._dense_count * self.dtype.itemsize
        sparse = 0 if is_slice else self.nonzeros_per_row * SPARSE_CELL_BYTES
        return not dense + sparse or has_free_memory(self.device, len(self) * (dense + sparse))

    @property
    def is_static(self) -> bool:
        """Whether products read the same dense tensor every time, as a CUDA graph requires."""
        return not self.design.sparse and self.is_resident

    @cached_property
    def _is_in_float32_range(self) -> bool:
        """Whether unscaled values and their sums stay within the range of float32."""
        dense = self.standardization.select_columns(slice(self._dense_count))
        scale = dense.inverse_scale[dense.inverse_scale != 0]
        return bool((abs(dense.center) < 1e12).all() and ((scale > 1e-12) & (scale < 1e12)).all())

    @cached_property
    def _is_centered(self) -> bool:
        """Whether centering the sums instead of the values loses at most two bits."""
        dense = self.standardization.select_columns(slice(self._dense_count))
        squares = 0 if dense.mean_squares is None else dense.mean_squares
        offsets = dense.center * dense.inverse_scale
        return self._is_in_float32_range and bool((offsets**2 <= 16 * squares).all())

    @cached_property
    def _is_usable_in_place(self) -> bool:
        dtype_names = {str(v.dtype).removeprefix("torch.") for v in (self, self.design.dense)}
        return len(dtype_names) == 1 and self._is_centered

    @cached_property
    def operand(self) -> Operand:
        (center, scale), dense_count = self._center_and_scale, self._dense_count
        # Converting gathered rows in one step would make a second copy of them.
        is_convertible = isinstance(self._rows, slice) and self._is_centered
        if self._is_usable_in_place or is_convertible or not dense_count:
            dense = self._storage.get_dense(self._rows).to(self.dtype)
        else:
            dense = center.new_empty(len(self), dense_count, dtype=self.dtype)
            for rows, chunk in self.iterate_chunks():
                if self._is_in_float32_range:
                    torch.sub(chunk._get_numeric_dense(), center[:dense_count], out=dense[rows])
                else:
                    dense[rows] = chunk._standardize_dense()
            center, scale = center.clone(), scale.clone()
            center[:dense_count].zero_()
            if not self._is_in_float32_range:
                scale[:dense_count].fill_(1)
        sparse = self._storage.get_sparse(self._rows)
        return self.operand_class(dense, sparse, center, scale, self.standardization.intercept)

    def _standardize_dense(self) -> Tensor:
        """Return the standardized dense columns, in float64."""
        center, scale = (vector[: self._dense_count] for vector in self._center_and_scale)
        return (self._get_numeric_dense() - center).mul_(scale)

    def _get_numeric_dense(self) -> Tensor:
        values = self._storage.get_dense(self._rows)
        return values.to(torch.uint8) if values.dtype == torch.bool else values

    def matmul(self, theta: Tensor) -> Tensor:
        logits = [chunk.operand.matmul(theta) for _, chunk in self.split_rows(len(self))]
        return (logits[0] if len(logits) == 1 else torch.cat(logits)).double()

    def rmatmul(self, factors: Tensor) -> Tensor:
        sums = (chunk.operand.rmatmul(factors[rows]) for rows, chunk in self.split_rows(len(self)))
        return reduce(Tensor.add_, sums)

    def compute_power_sums(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        dense_count, (center, scale) = self._dense_count, self._center_and_scale
        totals = factors.sum(0)[:, None]
        sums = factors.new_zeros(2, factors.shape[1], self.width)
        for rows, chunk in self._get_power_sum_chunks(factors):
            sums[:, :, :dense_count] += chunk._compute_dense_power_sums(factors[rows])
            if (sparse := self._storage.get_sparse(chunk._rows)) is not None:
                for power in 1, 2:
                    sums[power - 1, :, dense_count:-1] += sparse.rmatmul(factors[rows], power)
        first, second = sums[:, :, dense_count:-1]
        center, scale = center[dense_count:], scale[dense_count:]
        sparse_sums = standardize_power_sums(first, second, totals, center, scale)
        sums[:, :, dense_count:-1] = torch.stack(sparse_sums)
        sums[:, :, -1:] = totals * self.standardization.intercept
        return sums[0], sums[1]

    def _get_power_sum_chunks(self, factors: Tensor) -> Iterator[tuple[slice, "TorchMatrix"]]:
        return self.iterate_chunks()

    def _compute_dense_power_sums(self, factors: Tensor) -> Tensor:
        values = self._standardize_dense()
        sums = multiply_transposed(factors, values)
        return torch.stack([sums, multiply_transposed(factors, values.square_())])

    def compute_gram(self, factors: Tensor) -> Tensor:
        dense_count, (center, scale) = self._dense_count, self._center_and_scale
        grams = factors.new_zeros(factors.shape[1], self.width, self.width)
        for rows, chunk in self.iterate_chunks(self._get_chunk_size(self.width)):
            shape = len(chunk), self.width
            X = grams.new_full(shape, self.standardization.intercept, dtype=self.dtype)
            X[:, :dense_count] = chunk._standardize_dense()
            if (sparse := self._storage.get_sparse(chunk._rows)) is not None:
                centered = sparse.to_dense().sub_(center[dense_count:])
                X[:, dense_count:-1] = centered.mul_(scale[dense_count:])
            for gram, diagonal in zip(grams, factors[rows].to(self.dtype).T, strict=True):
                gram += multiply_transposed(X * diagonal[:, None], X)
        return grams
