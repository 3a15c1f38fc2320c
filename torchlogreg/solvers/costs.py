"""The cost model: a problem's shape, storage and device, and estimated times of operations.

The times are formulas, not measurements, so that the same input always selects the same solver.
Only their ratios matter.
"""

import sys
from dataclasses import dataclass

from torchlogreg.model.objective import Objective

# The size limit of an explicit Hessian or a Gram preconditioner: 1.2 GB in float64.
MAX_HESSIAN_CELLS = 150_000_000
_SPARSE_PAIR_SECONDS = 5e-10


@dataclass(frozen=True)
class DeviceCosts:
    """Seconds per call, dense cell read, dense multiply-add and sparse cell."""

    call: float
    dense_read: float
    dense_product: float
    sparse_cell: float
    # Whether operations are queued, so that the host waits whenever it reads a value.
    is_asynchronous: bool = False
    # The host takes longer to draw a larger sample than the device takes for the pass it saves.
    max_sample_rows: int = sys.maxsize
    # Below this, an iteration on a sample takes the host about as long as one on all rows.
    min_subsampled_pass_seconds: float = 0.0
    # With more parameters, copying the L-BFGS memory costs more than launching kernels singly.
    max_graph_parameters: int = 0

    def estimate_pass_seconds(
        self, row_count: int, dense_cells: int, sparse_cells: float, output_count: int
    ) -> float:
        dense = (dense_cells + 16) * (self.dense_read + 2 * output_count * self.dense_product)
        sparse = sparse_cells * self.sparse_cell * (1 + output_count / 4)
        return self.call + row_count * (dense + sparse)


CPU = DeviceCosts(1e-4, 1e-10, 6e-12, 5e-10)
# Measured on an H100, with float32 columns and tensor cores.
GPU = DeviceCosts(1e-3, 1.4e-12, 1.2e-14, 2e-11, True, 1 << 18, 5e-3, 1 << 19)


class ProblemProfile:
    """The properties of `objective` that select a solver. `costs` overrides its device's costs."""

    def __init__(self, objective: Objective, costs: DeviceCosts | None = None) -> None:
        rows, matrix = objective.rows, objective.rows.matrix
        self._objective, self.row_count, self.width = objective, len(rows), matrix.width
        self.dense_cells, self.sparse_cells = matrix.dense_width, matrix.nonzeros_per_row
        self.costs = costs or (GPU if matrix.device.type == "cuda" else CPU)
        self.is_in_memory = rows.partitions.store.is_in_memory
        self.is_unpartitioned = rows.is_unpartitioned

    @property
    def is_resident(self) -> bool:
        return self._objective.rows.is_resident

    @property
    def hessian_cell_count(self) -> int:
        objective = self._objective
        block_count = objective.output_count ** (2 if objective.family.couples_outputs else 1)
        return block_count * objective.width**2

    @property
    def pass_seconds(self) -> float:
        shape = self.row_count, self.dense_cells, self.sparse_cells, self._objective.output_count
        return self.costs.estimate_pass_seconds(*shape)

    def estimate_gram_seconds(self, sample_size: int) -> float:
        """Return the time to build one Gram matrix from `sample_size` rows and factor it."""
        costs, row_count = self.costs, min(sample_size, self.row_count)
        factorization = self._estimate_cholesky_seconds(self.width)
        if costs is GPU:  # The GPU converts sparse rows to dense ones first.
            per_cell = self.width * costs.dense_product + 8 * costs.dense_read
            return costs.call + row_count * self.width * per_cell + factorization
        dense, sparse = self.dense_cells + 16, self.sparse_cells
        sparse_seconds = sparse * (sparse / 2 + dense / 8) * _SPARSE_PAIR_SECONDS
        return row_count * (dense**2 / 2 * costs.dense_product + sparse_seconds) + factorization

    def estimate_hessian_seconds(self, sample_size: int = sys.maxsize) -> float:
        """Return the time to build the Hessian from up to `sample_size` rows and factor it."""
        output_count, gram = self._objective.output_count, self.estimate_gram_seconds(sample_size)
        if not self._objective.family.couples_outputs:
            return self.costs.call + output_count * gram
        factorization = self._estimate_cholesky_seconds(output_count * self.width)
        return self.costs.call + output_count * (output_count + 1) / 2 * gram + factorization

    def _estimate_cholesky_seconds(self, size: int) -> float:
        # Under L1 or bounds, the Hessian is factored on the CPU.
        if self.costs is GPU and self._objective.penalty.is_smooth:
            return size * 1e-6 + size**3 * 1e-13
        return size**2 * (size + 300) * 1e-11
