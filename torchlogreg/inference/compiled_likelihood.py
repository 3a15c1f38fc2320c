"""A copy of a binary problem on which a CPU kernel evaluates many parameter vectors at a time."""

import numpy as np

from torchlogreg.inference.likelihood import get_estimable_columns
from torchlogreg.matrix.cpu.buffers import allocate_aligned, round_up
from torchlogreg.matrix.cpu.columns import transpose_dense
from torchlogreg.matrix.cpu.likelihood import (
    OFFSET,
    TARGET,
    TILE_ROWS,
    WEIGHT,
    TileWorkspace,
    evaluate_likelihoods,
)
from torchlogreg.matrix.cpu.losses import CompiledLoss
from torchlogreg.matrix.cpu.matrix import view_read_only
from torchlogreg.matrix.cpu.simd import ROW_STEP
from torchlogreg.model.objective import Objective
from torchlogreg.runtime.threads import run_in_parallel

# The limits on the copy, which is dense and in float64.
_MAX_CELLS, _MAX_WIDTH = 20_000_000, 256


class CompiledLikelihood:
    """Parameter vectors have an entry for each column in the mask `columns`."""

    def __init__(self, objective: Objective, is_firth: bool) -> None:
        block = objective.rows.sample_rows
        design, basis = block.matrix.copy_to_host(), block.matrix.standardization
        self.columns, self.work_counter = get_estimable_columns(basis), objective.work_counter
        self.size, self.row_count = int(self.columns.sum()), len(block)
        self.firth_weight = is_firth / objective.rows.total_weight
        tile_count, self.width = -(-len(block) // TILE_ROWS), round_up(self.size, 8)
        cells, indexes = design.dense, self.columns[:-1].nonzero()[0]
        if design.sparse:
            cells = np.hstack([cells, design.sparse.to_scipy().toarray()])
        cells = view_read_only(np.require(cells, np.float64, ["C", "A"]))
        center, scale = basis.center[indexes], basis.inverse_scale[indexes]
        self.tiles = allocate_aligned((tile_count, self.width, TILE_ROWS), np.float64)
        for start, tile in zip(range(0, len(block), TILE_ROWS), self.tiles, strict=True):
            transpose_dense(cells[start:], indexes, center, scale, tile[: len(indexes)])
        self.tiles[:, len(indexes) : self.size] = 1
        targets, vectors = block.target_buffers, np.zeros((3, tile_count * TILE_ROWS))
        vectors[TARGET, : len(block)] = targets.target[:, 0]
        vectors[WEIGHT, : len(block)] = targets.weight if len(targets.weight) else 1
        vectors[WEIGHT] /= objective.rows.total_weight
        vectors[OFFSET, : len(targets.offset)] = targets.offset
        self.vectors = vectors.reshape(3, tile_count, TILE_ROWS).swapaxes(0, 1).copy()
        self._workspaces: dict[int, TileWorkspace] = {}

    @staticmethod
    def supports(objective: Objective) -> bool:
        return (
            objective.compiled_loss is CompiledLoss.sigmoid
            and objective.output_count == 1
            and objective.rows.is_unpartitioned
            and objective.penalty.is_zero
            and objective.width <= min(_MAX_WIDTH, _MAX_CELLS / len(objective.rows))
        )

    def evaluate(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the objective, loss and accuracy of each row of `thetas`, and its gradient.

        Firth's objective is NaN where the information is nearly singular.
        """
        padded, gradients = np.zeros((2, len(thetas), self.width))
        padded[:, : self.size], summaries = thetas, np.empty((len(thetas), 3))

        def evaluate_shard(shard: int, start: int, stop: int) -> None:
            evaluate_likelihoods(
                self.tiles, self.vectors, self.size, self.firth_weight, padded[start:stop],
                self._get_workspace(shard), summaries[start:stop], gradients[start:stop],
            )  # fmt: skip

        cell_count = len(thetas) * self.row_count * self.size
        self.work_counter.cell_count += cell_count * (3 if self.firth_weight else 1)
        run_in_parallel(
            evaluate_shard, len(thetas), cell_count * (self.size if self.firth_weight else 8)
        )
        return summaries, gradients[:, : self.size]

    def get_information(self) -> np.ndarray:
        """Return the information of all parameters at the last Firth evaluation of one vector."""
        lower = np.tril(self._workspaces[0].information[: self.size, : self.size])
        information = np.zeros((len(self.columns), len(self.columns)))
        information[np.ix_(self.columns, self.columns)] = (
            lower + lower.T - np.diag(lower.diagonal())
        )
        return information

    def _get_workspace(self, shard: int) -> TileWorkspace:
        if shard not in self._workspaces:
            by_tile = (len(self.tiles) if self.firth_weight else 0, TILE_ROWS)
            shapes = [(1, TILE_ROWS)] * 3 + [(ROW_STEP, TILE_ROWS), (ROW_STEP, self.width)]
            shapes += [by_tile] * 2 + [(self.width, self.width)] * 3
            self._workspaces[shard] = TileWorkspace._make(
                allocate_aligned(shape, np.float64) for shape in shapes
            )
        return self._workspaces[shard]
