"""The division of the rows into the batches of a gradient method."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.matrix.standardized import Block, StandardizedDataset

# Rows that do not fit in memory are loaded in blocks of this many randomly chosen chunks.
_CHUNKS_PER_BLOCK = 4096


@dataclass(frozen=True)
class Batching:
    """`size=None` means full-batch."""

    size: int | None = None
    shuffle: bool = True
    drop_last: bool = False

    def __post_init__(self) -> None:
        if self.size is not None and not (isinstance(self.size, int) and self.size >= 1):
            raise InputError(f"batch.size must be a whole number, 1 or more, not {self.size!r}.")

    def validate_row_count(self, row_count: int) -> None:
        if self.drop_last and (self.size or row_count) > row_count:
            raise InputError(
                f"batch.drop_last would drop all {row_count} training rows. "
                f"Lower batch.size ({self.size})."
            )

    def iter_blocks(
        self, rows: StandardizedDataset, seed: int, epoch: int
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield the blocks of `epoch`, each with the order of its rows. No batch spans two blocks.

        The order depends only on the arguments, so that a resumed run shuffles identically.
        """
        assert self.size
        rng, row_count = np.random.default_rng([seed, epoch]), len(rows)
        if row_count <= rows.max_block_rows:
            yield rows.all_rows, self._draw_order(row_count, rng)
            return
        block_size = max(1, rows.max_block_rows // self.size) * self.size
        # Short chunks of consecutive rows are fast to read, and nearly as good as a full shuffle.
        chunk_size = max(1, block_size // _CHUNKS_PER_BLOCK)
        chunk_count = row_count // chunk_size
        chunks = rng.permutation(chunk_count) if self.shuffle else np.arange(chunk_count)
        chunks = np.append(chunks, chunk_count)
        for start in range(0, row_count, block_size):
            positions = np.arange(start, min(start + block_size, row_count))
            chunk, offset = np.divmod(positions, chunk_size)
            if len(order := self._draw_order(len(positions), rng)):
                yield rows.gather_rows(np.sort(chunks[chunk] * chunk_size + offset)), order

    def _draw_order(self, count: int, rng: np.random.Generator) -> np.ndarray:
        order = rng.permutation(count) if self.shuffle else np.arange(count)
        return order[: count - count % (self.size or count)] if self.drop_last else order
