"""The number of observations of each class in which each design column is 1."""

from typing import NamedTuple

import numpy as np

from torchlogreg.matrix.dataset import ArrayDataset, Dataset

_CHUNK_CELLS = 2**18


class LevelCounts(NamedTuple):
    """The first row of each array counts all observations, and row k + 1 those of class k."""

    totals: np.ndarray
    # A column per design column.
    ones: np.ndarray
    # A mask of the design columns whose values are all 0 or 1. The others' counts mean nothing.
    is_binary: np.ndarray


def count_levels(data: Dataset, uses_weights: bool) -> LevelCounts:
    """Count each row once or, with `uses_weights`, as often as its weight. Collective."""

    def count_partition(part: ArrayDataset) -> tuple[np.ndarray, ...]:
        dense, sparse = part.inputs.dense, part.inputs.sparse
        weight = part.weight if uses_weights and part.weight is not None else np.ones(len(part))
        target = part.target.T if part.is_multilabel else part.target
        classes = target == (1 if part.is_multilabel else np.arange(part.class_count)[:, None])
        weights = np.vstack([weight, classes * weight])
        ones, others = np.zeros((len(weights), part.inputs.width)), np.zeros(part.inputs.width)
        # A column is dropped after the first chunk in which it is not binary.
        columns, step = np.arange(dense.shape[1]), max(1, _CHUNK_CELLS // max(1, dense.shape[1]))
        for start in range(0, len(part), step):
            values = dense[start : start + step, columns]
            ones[:, columns] += weights[:, start : start + step] @ values
            others[columns] += ((values != 0) & (values != 1)).any(0)
            columns = columns[others[columns] == 0]
        if sparse:
            rows = np.arange(len(part)).repeat(np.diff(sparse.indptr))
            counts = [np.bincount(sparse.indices, row[rows], sparse.width) for row in weights]
            ones[:, dense.shape[1] :] = counts
            if sparse.values is not None:
                others[dense.shape[1] + sparse.indices[sparse.values != 1]] = 1
        return weights.sum(1), ones, others

    totals, ones, others = data.partitions.sum(count_partition)
    return LevelCounts(totals, ones, others == 0)
