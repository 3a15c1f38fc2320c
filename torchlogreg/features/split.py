"""The hold-out split into training, test and validation rows.

Random splits reproduce scikit-learn's without its import time. Checkpoints depend on the rows that
each draw selects, so the draws must not change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.table_dataset import TableDataset, TablePartition
from torchlogreg.features.target import Target
from torchlogreg.features.time_column import read_times
from torchlogreg.formatting import format_count
from torchlogreg.matrix.dataset import RowFilter
from torchlogreg.runtime.partitions import Partitions

# Above this row count, the split is sampled per partition, which needs no memory for all rows.
MAX_PERMUTATION_ROWS = 1_000_000
# Above this row count, both sides of a split keep the file order, which is faster to gather.
_MAX_SHUFFLED_ROWS = 100_000

# Returns the stratum (class index) of each row of a partition.
StrataGetter = Callable[[TablePartition], np.ndarray]


def hold_out_rows(
    rows: TableDataset, target: Target, split: SplitOptions, options: ColumnOptions
) -> tuple[TableDataset, TableDataset | None, TableDataset | None]:
    """Return the training, test and validation rows, with None for a size of 0. Collective."""

    def get_strata(partition: TablePartition) -> np.ndarray:
        return partition.target if target.multilabel else target.get_strata(partition.target)

    held_out: dict[str, TableDataset] = {}
    # The indexes of the remaining rows, in the order of the last draw.
    indexes = None
    for key in filter(partial(getattr, split), ("test_size", "validation_size")):
        if len(rows) > MAX_PERMUTATION_ROWS and rows.groups is None and not split.ordered:
            fraction, seed = getattr(split, key), split.split_seed
            get_mask = sample_systematically(rows, get_strata, fraction, seed, split.stratify)
            held_out[key] = rows.filter_rows(get_mask)
            rows = rows.filter_rows(lambda *arguments: ~get_mask(*arguments))  # noqa: B023
            continue
        if indexes is None and split.ordered and split.time:
            indexes = np.argsort(read_times(rows, split.time, options), kind="stable")
        indexes = np.arange(len(rows)) if indexes is None else indexes
        strata = rows.partitions.gather_vector(get_strata)[indexes]
        groups = None if rows.groups is None else rows.groups[indexes]
        train, test = _split_indexes(strata, groups, rows.class_count, split, key)
        indexes, held_out[key] = indexes[train], rows.take(indexes[test])
    rows = rows if indexes is None else rows.take(indexes)
    return rows, held_out.get("test_size"), held_out.get("validation_size")


def _split_indexes(
    strata: np.ndarray, groups: np.ndarray | None, class_count: int, split: SplitOptions, key: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and held-out indexes into `strata` for the option `data.<key>`."""
    fraction, row_count = getattr(split, key), len(strata)
    if split.ordered:
        # The boundary moves to an earlier row until it separates no adjacent rows of one group.
        boundary = row_count - ceil(fraction * row_count)
        while groups is not None and boundary > 0 and groups[boundary - 1] == groups[boundary]:
            boundary -= 1
        train, test = np.split(np.arange(row_count), [boundary])
        if strata.ndim == 1 and len(np.unique(strata[train])) < class_count:
            raise InputError(
                "Some class occurs only in the last rows, which are held out because the rows are "
                f"in order of time. Sort the rows by time, not by class, or set data.{key}=0."
            )
    else:
        train, test = split_randomly(strata, fraction, split.split_seed, split.stratify, groups)
    if not len(test):
        raise InputError(
            f"{format_count(len(train), 'row')} cannot be split so that every class is trained "
            f"on. Add rows, or set data.{key}=0."
        )
    return (np.sort(train), np.sort(test)) if row_count > _MAX_SHUFFLED_ROWS else (train, test)


def split_randomly(
    target: np.ndarray, fraction: float, seed: int, stratify: bool, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and test indexes of `train_test_split` or `GroupShuffleSplit`.

    For a class with no training row, one row (with `groups`, one group) is moved to training.
    """
    random = np.random.RandomState(seed)
    row_count = len(target)
    if groups is not None:
        _, groups = np.unique(groups, return_inverse=True)
        if groups.max() == 0:
            raise InputError(
                "data.group has only one group, so none can be held out. Set data.test_size=0."
            )
        order = random.permutation(groups.max() + 1)
        is_test = np.isin(groups, order[: ceil(fraction * len(order))])
        train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    elif stratify and target.ndim == 1:
        train, test = _split_stratified(target, ceil(fraction * row_count), random)
    else:
        test, train = np.split(random.permutation(row_count), [ceil(fraction * row_count)])
    for labels in target.T if target.ndim == 2 else [target]:
        absent = test[np.bincount(labels[train], minlength=labels.max() + 1)[labels[test]] == 0]
        if len(absent):
            first_rows = absent[np.unique(labels[absent], return_index=True)[1]]
            units = np.arange(row_count) if groups is None else groups
            is_moved = np.isin(units[test], units[first_rows])
            train, test = np.append(train, test[is_moved]), test[~is_moved]
    return train, test


@dataclass(frozen=True)
class ClassRanks:
    """Ranks the rows of each class from 0, in file order, across partitions."""

    get_strata: StrataGetter
    totals: np.ndarray
    # The number of earlier rows in each class, by the first row index of each partition.
    preceding_counts: dict[int, np.ndarray]

    def iterate_classes(
        self, partition: TablePartition, row_slice: slice
    ) -> Iterator[tuple[int, np.ndarray, int]]:
        """Yield each class in `partition`, its row indexes there, and the first row's rank."""
        for stratum, rows in enumerate(_group_by_stratum(self.get_strata(partition))):
            if len(rows):
                yield stratum, rows, int(self.preceding_counts[row_slice.start][stratum])

    def __call__(self, partition: TablePartition, row_slice: slice) -> np.ndarray:
        ranks = np.empty(len(partition), np.int64)
        for _, rows, first_rank in self.iterate_classes(partition, row_slice):
            ranks[rows] = np.arange(first_rank, first_rank + len(rows))
        return ranks


def rank_within_classes(
    partitions: Partitions[TablePartition], get_strata: StrataGetter
) -> ClassRanks:
    """Return the ranks of the rows of `partitions` within their classes. Collective."""
    counts = np.array(partitions.gather(lambda p: np.bincount(get_strata(p), None, p.class_count)))
    preceding_counts = counts.cumsum(0) - counts
    starts = preceding_counts.sum(1).tolist()
    return ClassRanks(get_strata, counts.sum(0), dict(zip(starts, preceding_counts, strict=True)))


def compute_row_hashes(numbers: np.ndarray, *seeds: int) -> np.ndarray:
    """Return the non-negative SplitMix64 hash of each of `numbers`, keyed by `seeds`."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.random.SeedSequence(seeds).generate_state(1, np.uint64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return ((mixed ^ mixed >> np.uint64(31)) >> np.uint64(1)).astype(np.int64)


def sample_systematically(
    rows: TableDataset, get_strata: StrataGetter, fraction: float, seed: int, stratify: bool
) -> RowFilter:
    """Return a filter that selects `fraction` of `rows`, independently of their partitioning.

    A class that contributes n rows is divided into n equal intervals, and a hash selects one row
    from each.
    """
    stratify = stratify and not rows.is_multilabel
    get_strata = get_strata if stratify else lambda partition: np.zeros(len(partition), np.intp)
    ranks = rank_within_classes(rows.partitions, get_strata)
    totals = ranks.totals
    sample_counts = _allocate_counts(
        totals, ceil(fraction * len(rows)), np.random.RandomState(seed)
    )
    sample_counts = np.minimum(sample_counts, totals - 1)
    # Without stratification, these rows stay in training so that every class has one.
    train_only = np.empty(0, np.int64) if stratify else _find_first_rows_of_classes(rows)

    def get_mask(partition: TablePartition, row_slice: slice) -> np.ndarray:
        mask = np.zeros(len(partition), bool)
        for stratum, row_indexes, start in ranks.iterate_classes(partition, row_slice):
            total, stop = int(totals[stratum]), start + len(row_indexes)
            if count := int(sample_counts[stratum]):
                first, last = start * count // total - 1, stop * count // total + 2
                intervals = np.arange(max(first, 0), min(last, count) + 1)
                boundaries = (intervals * (total / count)).round().astype(np.int64)
                hashes = compute_row_hashes(intervals[:-1], seed, stratum)
                sampled = boundaries[:-1] + hashes % np.diff(boundaries)
                mask[row_indexes[sampled[(sampled >= start) & (sampled < stop)] - start]] = True
        local_rows = train_only - row_slice.start
        mask[local_rows[(local_rows >= 0) & (local_rows < len(mask))]] = False
        return mask

    return get_mask


def _find_first_rows_of_classes(rows: TableDataset) -> np.ndarray:
    """Return the first row index of each class, or of each value of each multilabel column."""

    def find_first_rows(pair: tuple[TablePartition, slice]) -> np.ndarray:
        partition, row_slice = pair
        columns = partition.target.T if partition.is_multilabel else [partition.target]
        first_rows = np.full((len(columns), max(partition.class_count, 2)), len(rows))
        for column_first_rows, labels in zip(first_rows, columns, strict=True):
            np.minimum.at(column_first_rows, labels, np.arange(row_slice.start, row_slice.stop))
        return first_rows.ravel()

    return rows.partitions.zip(rows.partitions.row_slices).map_reduce(find_first_rows, np.minimum)


def _group_by_stratum(strata: np.ndarray) -> list[np.ndarray]:
    """Return the row indexes of each stratum."""
    # NumPy sorts 16-bit integers in linear time.
    order = np.argsort(strata.astype(np.int16), kind="stable")
    return np.split(order, np.bincount(strata).cumsum()[:-1])


def _split_stratified(
    target: np.ndarray, test_count: int, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    counts = np.bincount(target)
    train_counts = _allocate_counts(counts, len(target) - test_count, random)
    # The result is unused, but scikit-learn makes this call, which advances `random`.
    _allocate_counts(counts - train_counts, test_count, random)
    train, test = [], []
    for rows, count in zip(_group_by_stratum(target), train_counts, strict=True):
        random.shuffle(rows)
        train.append(rows[:count])
        test.append(rows[count:])
    return random.permutation(np.concatenate(train)), random.permutation(np.concatenate(test))


def _allocate_counts(counts: np.ndarray, total: int, random: np.random.RandomState) -> np.ndarray:
    """Divide `total` in proportion to `counts` by largest remainder, breaking ties at random."""
    exact = counts / counts.sum() * total
    allocation = np.floor(exact)
    remainders = exact - allocation
    for remainder in np.unique(remainders)[::-1]:
        if (shortfall := int(total - allocation.sum())) <= 0:
            break
        tied = np.flatnonzero(remainders == remainder)
        allocation[random.choice(tied, size=min(len(tied), shortfall), replace=False)] += 1
    return allocation.astype(int)
