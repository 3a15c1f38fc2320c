"""The fold rule: which rows each fold trains on, and which it validates on."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.errors import InputError, InputWarning, Option
from torchlogreg.features.split import (
    MAX_PERMUTATION_ROWS,
    compute_row_hashes,
    rank_within_classes,
)
from torchlogreg.features.table_dataset import TableDataset, TablePartition
from torchlogreg.formatting import format_count
from torchlogreg.runtime.partitions import Partitions
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.sources import FoldSource, RowSelector, TableFoldSource

# The fold index of a row that trains in every fold and is never scored.
_TRAIN_ONLY = -1


class Split(NamedTuple):
    train: RowSelector
    validation: RowSelector


class _FoldAssignment(NamedTuple):
    """One partition's targets, the fold that validates each row, and the first row's index."""

    target: np.ndarray
    folds: np.ndarray
    start: int


def make_splits(source: FoldSource, cv: CrossValidation) -> list[Split]:
    """Return from 2 to `cv.folds` splits of the rows whose weight is above 0. Collective."""
    can_hash = cv.scheme == "stratified" and source.groups is None
    if can_hash and isinstance(source, TableFoldSource) and len(source.rows) > MAX_PERMUTATION_ROWS:
        return _split_by_hash(source.rows, cv)
    rows = source.get_row_order()
    target = source.partitions.gather_vector(lambda partition: partition.target)[rows].astype(
        np.intp
    )
    groups = None if source.groups is None else _rank_values(source.groups[rows])
    if cv.scheme == "time":
        times = _rank_values(source.read_times(cv.time)[rows])
        splits = _split_by_time(target, times, groups, cv.folds)
    else:
        splits = _split_by_permutation(target, groups, cv)
    return [Split(rows[train], rows[validation]) for train, validation in splits]


def validate_splits(
    splits: Sequence[Split], target: np.ndarray, weight: np.ndarray | None
) -> list[Split]:
    """Check an external splitter's `splits`, and return them after `_drop_unseen_classes`."""
    if not splits:
        raise InputError("cv gave no folds. A generator can be used only once; pass a list.")
    if not all(len(rows) for split in splits for rows in split):
        raise InputError("cv gave a fold with no training rows or no held-out rows.")
    if target.ndim == 2:
        return list(splits)
    checked, dropped_count = [], 0
    for train, validation in splits:
        train_classes = target[train] if weight is None else target[train[weight[train] > 0]]
        if not _has_two_classes(train_classes):
            message = (
                "The training rows of a fold have fewer than two classes with a weight above "
                "zero. Each class needs two rows or more, and folds that are stratified."
            )
            if weight is not None:
                raise InputError(message)
            warnings.warn(message, InputWarning, stacklevel=4)
        seen = _drop_unseen_classes(validation, target, train_classes)
        # A fold that holds out nothing but unseen classes is scored as in scikit-learn.
        checked.append(Split(train, seen if len(seen) else validation))
        dropped_count += len(validation) - len(checked[-1].validation)
    if dropped_count:
        message = "Held-out rows whose class their fold does not train on are not scored"
        warnings.warn(f"{message} ({dropped_count:,}).", InputWarning, stacklevel=4)
    return checked


def _drop_unseen_classes(
    validation: np.ndarray, target: np.ndarray, train_target: np.ndarray
) -> np.ndarray:
    """Drop the rows whose class is not in `train_target`, since no strength can predict them."""
    is_seen = np.bincount(train_target, minlength=int(target.max()) + 1) > 0
    return validation if is_seen.all() else validation[is_seen[target[validation]]]


def _split_by_permutation(
    target: np.ndarray, groups: np.ndarray | None, cv: CrossValidation
) -> list[Split]:
    """Assign shuffled groups to folds round-robin: by rarest class, then by descending size."""
    unit = "row" if groups is None else "group"
    groups = np.arange(len(target)) if groups is None else groups
    sizes = np.bincount(groups)
    if len(sizes) < cv.folds:
        raise InputError(
            f"{format_count(len(sizes), unit)} cannot make {cv.folds} folds. Lower "
            f"{Option('cv.folds')}, or set the strength and the threshold by hand."
        )
    counts = np.bincount(target) if target.ndim == 1 else target.sum(0)
    strata = np.full(len(sizes), np.inf)
    np.minimum.at(strata, groups, _rank_by_frequency(target, counts).astype(np.float64))
    shuffled = np.random.default_rng(cv.seed).permutation(len(sizes))
    order = shuffled[np.lexsort((-sizes[shuffled], strata[shuffled]))]
    folds = np.empty(len(sizes), np.intp)
    folds[order] = np.arange(len(order)) % cv.folds
    folds = folds[groups]

    def mark_train_only(rows: np.ndarray) -> None:
        folds[np.isin(groups, groups[rows])] = _TRAIN_ONLY

    assignment = Partitions.from_value(_FoldAssignment(target, folds, 0), len(target))
    usable = _find_usable_folds(lambda: assignment, mark_train_only, target.max() + 1, cv, unit)
    return [Split(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in usable]


def _split_by_hash(rows: TableDataset, cv: CrossValidation) -> list[Split]:
    """Assign each class's rows round-robin in file order, with a hashed rotation per round.

    Each partition computes its own rows' folds, so no array has an entry for every row.
    """
    partitions, label_counts = rows.partitions, None
    if rows.is_multilabel:
        (label_counts,) = partitions.sum(lambda partition: (partition.target.sum(0),))

    def get_strata(partition: TablePartition) -> np.ndarray:
        if label_counts is None:
            return partition.target
        # Rows with no label join the stratum of the most frequent label.
        return _rank_by_frequency(partition.target, label_counts).clip(max=len(label_counts) - 1)

    ranks, train_only = rank_within_classes(partitions, get_strata), set[int]()

    def assign_folds(partition: TablePartition, span: slice) -> np.ndarray:
        rounds, positions = np.divmod(ranks(partition, span), cv.folds)
        keys = rounds * rows.class_count + get_strata(partition)
        folds = (positions + compute_row_hashes(keys, cv.seed, cv.folds) % cv.folds) % cv.folds
        local_rows = [row - span.start for row in train_only if span.start <= row < span.stop]
        folds[local_rows] = _TRAIN_ONLY
        return folds

    def get_assignment() -> Partitions[_FoldAssignment]:
        return partitions.zip(partitions.row_slices).map(
            lambda pair: _FoldAssignment(pair[0].target, assign_folds(*pair), pair[1].start)
        )

    def make_split(fold: int) -> Split:
        return Split(lambda *at: assign_folds(*at) != fold, lambda *at: assign_folds(*at) == fold)

    class_count = 2 if rows.is_multilabel else rows.class_count
    usable = _find_usable_folds(get_assignment, train_only.update, class_count, cv, "row")
    return list(map(make_split, usable))


def _find_usable_folds(
    get_assignment: Callable[[], Partitions[_FoldAssignment]],
    mark_train_only: Callable[[Any], None],
    class_count: int,
    cv: CrossValidation,
    unit: str,
) -> list[int]:
    """Return the folds with validation rows, after making every class learnable in every fold.

    A fold cannot learn a class that lies wholly in its validation rows, so the first row of each
    such class is passed to `mark_train_only`. `unit` is "row" or "group", for messages.
    """

    def count_rows(assignment: _FoldAssignment) -> tuple[np.ndarray]:
        # Target columns × classes × (train-only rows, then each fold).
        shape, columns = (class_count, cv.folds + 1), _get_target_columns(assignment.target)
        cells = (column.astype(np.intp) * shape[1] + assignment.folds + 1 for column in columns)
        return (np.array([np.bincount(x, None, np.prod(shape)).reshape(shape) for x in cells]),)

    def find_first_rows(assignment: _FoldAssignment) -> list[float]:
        columns = _get_target_columns(assignment.target)
        matches = (np.flatnonzero(columns[column] == value) for column, value in single_fold)
        return [assignment.start + rows[0] if len(rows) else np.inf for rows in matches]

    (counts,) = get_assignment().sum(count_rows)
    if len(single_fold := np.argwhere(np.count_nonzero(counts, 2) == 1)):
        mark_train_only(np.min(get_assignment().gather(find_first_rows), 0).astype(np.intp))
        (counts,) = get_assignment().sum(count_rows)
    train_only_count, counts = int(counts[0, :, 0].sum()), counts[..., 1:]
    usable = np.flatnonzero(counts.any((0, 1))).tolist()
    if len(usable) < 2 or np.count_nonzero(counts.sum(2), 1).max() < 2:
        raise InputError(
            f"Cross-validation needs two classes that each occur in two {unit}s or more. "
            f"Add {unit}s of the rare class, or set the strength and the threshold by hand."
        )
    if train_only_count:
        warnings.warn(
            f"Some classes have too few {unit}s to be both learned and held out, so "
            f"{format_count(train_only_count, 'row')} trained in every fold and went unscored.",
            InputWarning,
            stacklevel=2,
        )
    return usable


def _split_by_time(
    target: np.ndarray, times: np.ndarray, groups: np.ndarray | None, fold_count: int
) -> list[Split]:
    """Split as `TimeSeriesSplit` does, but over distinct `times`, so that ties stay together."""
    if (time_count := int(times.max()) + 1) <= fold_count:
        raise InputError(
            f"{fold_count} folds forward in time need {fold_count + 1} points in time, but there "
            f"are only {time_count}. Lower {Option('cv.folds')}, or use cv.scheme=stratified."
        )
    splits, length = [], time_count // (fold_count + 1)
    for start in range(time_count - fold_count * length, time_count, length):
        train = np.flatnonzero(times < start)
        validation = np.flatnonzero((times >= start) & (times < start + length))
        if groups is not None:
            train = train[~np.isin(groups[train], groups[validation])]
        if target.ndim == 1:
            validation = _drop_unseen_classes(validation, target, target[train])
        if len(validation) and _has_two_classes(target[train]):
            splits.append(Split(train, validation))
    required = "earlier rows" if groups is None else "earlier rows of other groups"
    if len(splits) < 2:
        raise InputError(
            f"Fewer than two of the {fold_count} folds have {required} of two classes to learn "
            "from. Check that the rows are in order of time (cv.time), or use cv.scheme=stratified."
        )
    if len(splits) < fold_count:
        warnings.warn(
            f"Only {len(splits)} of the {fold_count} folds are used: the others have no {required} "
            "of two classes to learn from.",
            InputWarning,
            stacklevel=2,
        )
    return splits


def _rank_values(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _has_two_classes(target: np.ndarray) -> bool:
    return bool((target != target[:1]).any())


def _get_target_columns(target: np.ndarray) -> np.ndarray:
    return target.T if target.ndim == 2 else target[None]


def _rank_by_frequency(target: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the rank in ascending `counts` of each row's class, or of its rarest label."""
    ranks = counts.argsort(kind="stable").argsort()
    return ranks[target] if target.ndim == 1 else np.where(target, ranks, len(ranks)).min(1)
