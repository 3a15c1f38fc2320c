"""Cholesky factorization of Hessians that may be singular, indefinite or badly scaled."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchlogreg.matrix.cuda.device import fetch_scalars
from torchlogreg.runtime.threads import get_thread_count, is_forked, use_torch_threads
from torchlogreg.solvers.solver import Stateful

_MIN_THREADED_SIZE = 1200


class Cholesky(Stateful):
    """The factors of a batch of symmetric matrices, each scaled to a unit diagonal.

    `damping` is added to the diagonal, and increased until the factorization succeeds.
    """

    kept = {"scale": "scale", "lower": "lower", "smallest_pivot": "smallest_pivot"}

    def __init__(self, matrices: Tensor, damping: float = 1e-14) -> None:
        diagonal = matrices.diagonal(dim1=1, dim2=2).abs()
        # A parameter without curvature has no gradient either, so its scale is arbitrary.
        is_zero = diagonal <= torch.finfo(matrices.dtype).tiny ** 0.6
        self.scale = diagonal.masked_fill_(is_zero, 1.0).rsqrt_()
        scaled = (matrices * self.scale[:, None]).mul_(self.scale[:, :, None])
        scaled.diagonal(dim1=1, dim2=2).masked_fill_(is_zero, 1.0)
        is_threaded = scaled.shape[1] >= _MIN_THREADED_SIZE and not is_forked()
        with use_torch_threads(get_thread_count() if is_threaded else torch.get_num_threads()):
            while True:
                scaled.diagonal(dim1=1, dim2=2).add_(damping)
                # The transpose is the same matrix, in LAPACK's column-major order.
                self.lower, errors = torch.linalg.cholesky_ex(scaled.mT)
                pivots = self.lower.diagonal(dim1=1, dim2=2)
                failed, minimum = fetch_scalars(errors.any(), pivots.min())
                if not failed or damping > 1e3:
                    break
                damping *= 100
        # The smallest fraction of a column's curvature that the preceding columns do not explain.
        self.smallest_pivot = 0.0 if damping > 1e-10 else minimum**2

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        vars(self).pop("_inverse", None)

    @cached_property
    def _inverse(self) -> Tensor:
        """On a GPU, one product takes a fraction of the time of two triangular solves."""
        scale = torch.diag_embed(self.scale.double())
        inverse_factor = torch.linalg.solve_triangular(self.lower.double(), scale, upper=False)
        return inverse_factor.mT @ inverse_factor

    def get_tensors(self, vector_count: int) -> tuple[Tensor, ...]:
        """Return the `tensors` argument of `solve_factored` for `vector_count` right-hand sides."""
        is_inverted = self.lower.is_cuda and vector_count > 1
        return (self._inverse,) if is_inverted else (self.scale, self.lower)

    def solve(self, vectors: Tensor) -> Tensor:
        """Return the solutions for `vectors` of shape matrices × right-hand sides × size."""
        return solve_factored(vectors, *self.get_tensors(vectors.shape[1]))


def solve_factored(vectors: Tensor, *tensors: Tensor) -> Tensor:
    if len(tensors) == 1:
        return vectors @ tensors[0]
    scale, lower = tensors[0][:, None], tensors[1]
    y = torch.linalg.solve_triangular(lower, (vectors * scale).to(scale.dtype).mT, upper=False)
    return torch.linalg.solve_triangular(lower.mT, y, upper=True).mT * scale.double()
