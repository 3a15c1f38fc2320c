"""A matrix on a CUDA device whose large dense float32 products are Triton kernels.

The torch products of its base classes serve every other shape, type and device.
"""

import logging
from collections.abc import Iterator
from dataclasses import fields
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from torchlogreg.matrix.cuda.operand import Operand
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix

log = logging.getLogger(__name__)

# A design with fewer values gains less from the kernels than importing Triton costs.
MIN_CELL_COUNT = 1 << 23
# A Gram matrix is accumulated by tensor cores over this many rows at a time.
_GRAM_GROUP_ROWS = 4096
_GRAM_CHUNK_CELLS = 1 << 27


@cache
def can_run_kernels(device: torch.device) -> bool:
    """Return whether Triton compiles and launches a kernel on `device`; it needs a C compiler."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from torchlogreg.matrix.cuda.kernels.columns import compute_power_sums

        ones = torch.ones(128, dtype=torch.float64, device=device)
        compute_power_sums(torch.ones(128, 128, dtype=torch.float32, device=device), ones, ones)
    except Exception as error:
        log.info("Triton is unusable on %s, so torch computes the products: %s", device, error)
        return False
    return True


class TritonOperand(Operand):
    """An operand of contiguous, dense float32 rows, multiplied by Triton kernels."""

    def matmul(self, theta: Tensor) -> Tensor:
        from torchlogreg.matrix.cuda.kernels.products import multiply

        if len(theta) == 1:
            return super().matmul(theta)
        return multiply(self.dense, *self.convert_parameters(theta))

    def rmatmul(self, factors: Tensor) -> Tensor:
        from torchlogreg.matrix.cuda.kernels.products import split_into_parts, sum_over_rows

        if factors.shape[1] == 1:
            return super().rmatmul(factors)
        sums = sum_over_rows(split_into_parts(factors), self.dense, factors.shape[1])
        return self.convert_sums(sums, factors.sum(0).double())

    def can_fuse(self, loss_name: str | None, output_count: int) -> bool:
        from torchlogreg.matrix.cuda.kernels import losses

        if loss_name == "sigmoid":
            return output_count == 1 and self.dense.shape[1] <= losses.MAX_COLUMN_COUNT
        return loss_name == "softmax" and output_count <= losses.MAX_CLASS_COUNT

    def compute_loss_sums(
        self, theta: Tensor, target: Tensor, weight: Tensor | None, offset: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weighted sums of the cross-entropy, the correct decisions and the gradient."""
        from torchlogreg.matrix.cuda.kernels import losses

        arguments = self.dense, *self.convert_parameters(theta), target, weight
        if len(theta) == 1:
            loss, correct, *sums = losses.compute_sigmoid_sums(*arguments, offset)
        else:
            loss, correct, *sums = losses.compute_softmax_sums(*arguments)
        return loss, correct, self.convert_sums(*sums)


class TritonMatrix(TorchMatrix):
    @cached_property
    def _has_kernels(self) -> bool:
        dense: Any = self.design.dense
        if len(dense) * self._dense_count < MIN_CELL_COUNT or self.design.sparse:
            return False
        is_row_major = not isinstance(dense, Tensor) or dense.stride(1) == 1
        return is_row_major and can_run_kernels(self.device)

    @property
    def uses_tensor_cores(self) -> bool:  # type: ignore[override]
        return self.dtype == torch.float32 and self._has_kernels

    @property
    def operand_class(self) -> type[Operand]:  # type: ignore[override]
        return TritonOperand if self.uses_tensor_cores else Operand

    def without_tensor_cores(self) -> TorchMatrix:
        return self._torch_matrix

    @cached_property
    def _torch_matrix(self) -> TorchMatrix:
        matrix = TorchMatrix(*(getattr(self, field.name) for field in fields(self)))
        matrix._storage, matrix._rows = self._storage, self._rows
        matrix._center_and_scale = self._center_and_scale
        if self.is_resident:
            matrix.operand, matrix.is_resident = Operand(**vars(self.operand)), True
        return matrix

    def _has_power_sum_kernel(self, factors: Tensor) -> bool:
        return factors.shape[1] == 1 and self._has_kernels

    def _get_power_sum_chunks(self, factors: Tensor) -> Iterator[tuple[slice, TorchMatrix]]:
        is_in_place = isinstance(self._rows, slice) and self._storage.resident is not None
        if is_in_place and self._has_power_sum_kernel(factors):
            return iter([(slice(None), self)])
        return self.iterate_chunks()

    def _compute_dense_power_sums(self, factors: Tensor) -> Tensor:
        if not self._has_power_sum_kernel(factors):
            return super()._compute_dense_power_sums(factors)
        from torchlogreg.matrix.cuda.kernels.columns import compute_power_sums

        center, inverse_scale = self._center_and_scale
        sums = compute_power_sums(self._storage.get_dense(self._rows), center, factors[:, 0])
        sums[1] *= inverse_scale
        return sums.mul_(inverse_scale)[:, None]

    def compute_gram(self, factors: Tensor) -> Tensor:
        if not self.uses_tensor_cores:
            return super().compute_gram(factors)
        from torchlogreg.matrix.cuda.kernels.columns import compute_gram

        # Factors of at most 1 keep the scaled rows within the range of float16.
        scales = factors.abs().amax(0).clamp_min_(1e-300)
        unit_factors = (factors / scales).T.contiguous()
        grams = factors.new_zeros(factors.shape[1], self.width, self.width)
        group_count = max(1, _GRAM_CHUNK_CELLS // (self.width * max(self.width, _GRAM_GROUP_ROWS)))
        for rows, chunk in self.split_rows(group_count * _GRAM_GROUP_ROWS):
            operand = chunk.operand
            for gram, diagonal in zip(grams, unit_factors[:, rows], strict=True):
                columns = operand.dense, operand.center, operand.inverse_scale, operand.intercept
                gram += compute_gram(*columns, diagonal, _GRAM_GROUP_ROWS)
        return grams.mul_(scales[:, None, None])
