"""Logits of new rows, by the fastest matrix product for their size and device."""

import numpy as np
import torch
from torch import Tensor

from torchlogreg.errors import InputError
from torchlogreg.matrix.cpu.matrix import CpuMatrix
from torchlogreg.matrix.cuda.device import upload
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.design import Design
from torchlogreg.matrix.matrix import Standardization

# Below this many multiply-adds, a kernel's set-up takes longer than NumPy's whole product.
_MIN_KERNEL_PRODUCTS = 1_000_000


def _build_identity(design: Design) -> Standardization:
    return Standardization(np.zeros(design.width), np.ones(design.width))


def compute_logits(design: Design, weight: np.ndarray, bias: np.ndarray) -> Tensor:
    """Return float64 logits on the device of `design`. Reject rows that are not finite."""
    if isinstance(design.dense, Tensor):
        matrix = TorchMatrix(design, _build_identity(design), torch.float64)
        theta = upload(np.column_stack([weight, bias]), matrix.device)
        result = theta.new_empty(len(matrix), len(theta))
        for rows, chunk in matrix.iterate_chunks():
            result[rows] = chunk.matmul(theta)
        if result.sum().isfinite():
            return result
        logits = result.numpy(force=True)
    # A subclass overrides `compute_logits`, for example for unseen levels.
    elif type(design) is Design and design.dense.size * len(weight) >= _MIN_KERNEL_PRODUCTS:
        theta = torch.tensor(np.column_stack([weight, bias]))
        logits = CpuMatrix(design, _build_identity(design), torch.float64).matmul(theta).numpy()
    else:
        with np.errstate(invalid="ignore"):
            logits = design.compute_logits(weight, bias)
    if not np.isfinite(logits).all():
        row = np.argmin(np.isfinite(logits).all(1))
        raise InputError(f"The input contains NaN or infinity (first in row {row}).")
    return torch.from_numpy(logits)
