"""Seeded dense problems, generated on the device, and their objective in float64."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from benchmarks.workloads import compute_zipf_probabilities, create_mixing_matrix


@dataclass(frozen=True)
class Workload:
    row_count: int
    column_count: int
    class_count: int
    l1_ratio: float = 0.0

    @property
    def name(self) -> str:
        classes = "binary" if self.class_count == 2 else f"{self.class_count:,} classes"
        penalty = {0: "", 1: ", L1"}.get(self.l1_ratio, ", elastic net")
        return f"{self.row_count:,} × {self.column_count:,}, {classes}{penalty}"

    def generate_data(self, device: str) -> tuple[Tensor, Tensor]:
        """Return float32 rows distributed as `tall` (binary) or `probe` of the CPU's race."""
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=device)
        rows, columns, classes = self.row_count, self.column_count, self.class_count
        mixing = create_mixing_matrix(np.random.default_rng(0), columns)
        mixing = torch.tensor(mixing, dtype=torch.float32, device=device)
        if classes == 2:
            X = normal(rows, columns) @ mixing
            signal = X @ normal(columns)
            probabilities = (2 * signal / signal.std() - 1).sigmoid()
            return X, torch.bernoulli(probabilities, generator=generator).long()
        shares = torch.tensor(compute_zipf_probabilities(classes, 0.5), device=device)
        y = torch.multinomial(shares, rows, replacement=True, generator=generator)
        y[:classes] = torch.arange(classes, device=device)
        families = normal(10, columns)[y[:classes] % 10]
        centers = 0.15 * (families + normal(classes, columns))
        return torch.addmm(normal(columns), normal(rows, columns).add_(centers[y]), mixing), y

    def compute_objective(self, X: Tensor, y: Tensor, weight: Any, bias: Any) -> float:
        """Return the objective at C = 1, computed by torch alone."""
        weight, bias = (torch.as_tensor(v, device=X.device).double() for v in (weight, bias))
        chunk_rows = max(1, 2**26 // X.shape[1])
        chunks = zip(X.split(chunk_rows), y.split(chunk_rows), strict=True)
        loss = sum(compute_losses(x.double() @ weight.T + bias, t).sum() for x, t in chunks)
        l1, l2 = weight.abs().sum(), weight.square().sum() / 2
        return float(loss + self.l1_ratio * l1 + (1 - self.l1_ratio) * l2) / len(X)


def compute_losses(logits: Tensor, y: Tensor) -> Tensor:
    if logits.shape[1] > 1:
        return cross_entropy(logits, y, reduction="none")
    return binary_cross_entropy_with_logits(logits[:, 0], y.to(logits.dtype), reduction="none")
