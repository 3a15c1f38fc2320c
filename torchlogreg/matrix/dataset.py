"""Rows with their targets and weights: the dataset type of every stage before the solvers."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from typing_extensions import TypeVar

from torchlogreg.matrix.design import Design
from torchlogreg.runtime.partitions import Partitions

# A `Design` for encoded rows, or a `TableView` before encoding.
Inputs = TypeVar("Inputs", bound=Any, default=Design)
# Takes a partition and its range of global rows, and returns a mask of the rows to keep.
RowFilter = Callable[["ArrayDataset[Any]", slice], np.ndarray]
_SAMPLE_ROW_COUNT = 64


class Dataset(Generic[Inputs]):
    """Rows in partitions, on disk or on several ranks. Each partition is an `ArrayDataset`."""

    # Rows that are identical on all ranks, for shapes and types but not for statistics. Only
    # encoded datasets have them; see `build_dataset`.
    sample_rows: "ArrayDataset[Inputs]"

    def __init__(
        self,
        partitions: "Partitions[ArrayDataset[Inputs]]",
        class_count: int,
        is_multilabel: bool,
        groups: np.ndarray | None = None,
    ) -> None:
        self.partitions, self.is_multilabel = partitions, is_multilabel
        # `groups` has a group index for each row of all partitions. No split divides a group.
        self.class_count, self.groups = class_count, groups

    def __len__(self) -> int:
        return self.partitions.row_count

    @property
    def width(self) -> int:
        return self.sample_rows.inputs.width

    @property
    def is_weighted(self) -> bool:
        return self.sample_rows.weight is not None

    def take(self, rows: np.ndarray) -> "Dataset[Inputs]":
        """Return the rows at the indexes `rows`. Partitioned rows keep their order."""
        rows = np.sort(rows)
        groups = None if self.groups is None else self.groups[rows]
        return self._build_subset(self.partitions.take_rows(rows, ArrayDataset.take), groups)

    def filter_rows(self, get_mask: RowFilter) -> "Dataset[Inputs]":
        pairs = self.partitions.zip(self.partitions.row_slices)
        if self.groups is not None:
            return self.take(np.flatnonzero(pairs.gather_vector(lambda pair: get_mask(*pair))))
        partitions = pairs.analyze_and_map(
            lambda pair: np.flatnonzero(get_mask(*pair)), lambda pair, rows: pair[0].take(rows)
        )
        return self._build_subset(partitions, None)

    def _build_subset(self, partitions: Any, groups: np.ndarray | None) -> "Dataset[Inputs]":
        subset = copy(self)
        subset.partitions, subset.groups = partitions, groups
        return subset

    def gather_rows(self: "Dataset", rows: np.ndarray) -> "ArrayDataset":
        """Return the rows at the sorted indexes `rows`, in the memory of every rank."""
        return _gather_rows(self.partitions, rows)


@dataclass(frozen=True)
class ArrayDataset(Dataset[Inputs]):
    """A dataset in the memory of one process, which is its own single partition.

    `target` holds class indexes, where class 1 of two is the event. For multilabel data it is a
    0/1 matrix of rows × labels, and `class_count` is the number of labels.
    """

    inputs: Inputs
    target: np.ndarray
    class_count: int
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.target)

    @property
    def partitions(self) -> "Partitions[ArrayDataset[Inputs]]":  # type: ignore[override]
        return Partitions.from_value(self, len(self))

    @property
    def is_multilabel(self) -> bool:  # type: ignore[override]
        return self.target.ndim == 2

    @property
    def sample_rows(self) -> "ArrayDataset[Inputs]":  # type: ignore[override]
        return self

    def take(self, rows: np.ndarray | slice) -> "ArrayDataset[Inputs]":
        vectors = (None if v is None else v[rows] for v in (self.weight, self.offset, self.groups))
        return ArrayDataset(self.inputs.take(rows), self.target[rows], self.class_count, *vectors)

    def filter_rows(self, get_mask: RowFilter) -> "ArrayDataset[Inputs]":
        mask = get_mask(self, slice(0, len(self)))
        return self if mask.all() else self.take(np.flatnonzero(mask))


def build_dataset(partitions: Partitions[ArrayDataset]) -> Dataset:
    """Return the dataset of encoded `partitions`. Every rank must call this."""
    if partitions.is_unpartitioned:
        return partitions.values[0]
    rows = np.linspace(0, partitions.row_count - 1, _SAMPLE_ROW_COUNT).astype(np.int64)
    sample = _gather_rows(partitions, np.unique(rows))
    dataset = Dataset(partitions, sample.class_count, sample.is_multilabel)
    dataset.sample_rows = sample
    return dataset


def concatenate_datasets(datasets: Sequence[ArrayDataset]) -> ArrayDataset:
    first, *others = datasets
    fields: Any = zip(*((data.weight, data.offset) for data in datasets), strict=True)
    weight, offset = (None if arrays[0] is None else np.concatenate(arrays) for arrays in fields)
    target = np.concatenate([data.target for data in datasets])
    design = first.inputs.concatenate([data.inputs for data in others])
    return ArrayDataset(design, target, first.class_count, weight, offset)


def _gather_rows(partitions: Partitions[ArrayDataset], rows: np.ndarray) -> ArrayDataset:
    return concatenate_datasets(partitions.take_rows(rows, ArrayDataset.take).gather(lambda x: x))
