"""The per-row arguments of `fit`: labels, weights, offsets, trials and groups."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, column_or_1d
from torch import Tensor

from torchlogreg.data.frames import (
    as_column,
    as_table,
)
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.estimator.inputs import is_cuda_tensor, take_rows, to_host
from torchlogreg.estimator.soft_labels import find_soft_labels, require_memory_for_examples
from torchlogreg.model.heads import Head, SigmoidHead


class FitTargets(NamedTuple):
    """The arguments of `fit` other than `X`, with one entry per training example."""

    classes: np.ndarray
    target: np.ndarray
    weight: np.ndarray | None
    offset: np.ndarray | None
    groups: np.ndarray | None
    # Each example's row of X, if rows were dropped or if trials gave an example for each outcome.
    rows: np.ndarray | None = None
    # Whether y had a column per class, with exactly one 1 in each row.
    one_hot: bool = False
    # With trials, the weight of each source row before it is multiplied by its number of trials.
    trial_weight: np.ndarray | None = None

    @classmethod
    def from_arguments(
        cls, y: Any, weight: Any, offset: Any, trials: Any, groups: Any, classes: Any = None
    ) -> "FitTargets":
        if isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y):
            return cls._from_masked_labels(y, classes, weight, offset, trials, groups)
        if trials is None and (probabilities := find_soft_labels(y)) is not None:
            return cls._from_soft_labels(probabilities, classes, weight, offset, groups)
        classes, target = (
            encode_labels(y, classes)
            if trials is None
            else (np.arange(2), column_or_1d(to_host(y)))
        )
        weight = convert_row_vector(weight, "sample_weight", len(target))
        offset = convert_row_vector(offset, "offset", len(target))
        if groups is not None:
            if np.ndim(groups) == 1 and as_column(groups).null_count:
                raise InputError("groups has missing values. Give every row its group.")
            groups = np.unique(np.asarray(to_host(groups)), return_inverse=True)[1]
            if groups.shape != (len(target),):
                raise InputError(
                    f"groups has shape {groups.shape}, but there are {len(target)} rows."
                )
        if trials is None:
            return cls(classes, target, weight, offset, groups)
        from torchlogreg.features import trials as binomial

        events, counts = (
            np.asarray(target, float),
            convert_row_vector(trials, "trials", len(target)),
        )
        assert counts is not None
        are_counts = binomial.are_whole_numbers(events)
        proportions = binomial.compute_event_proportions(events, counts, are_counts)
        if np.isnan(proportions).any() or (weight is not None and weight.min() < 0):
            raise InputError(
                "With trials, y must hold whole counts from 0 to trials, or proportions from 0 "
                "to 1, and no weight may be negative."
            )
        trial_weight = np.ones(len(counts)) if weight is None else weight
        rows, target, weight = binomial.expand_outcomes(proportions, counts * trial_weight)
        offset, groups = (None if v is None else v[rows] for v in (offset, groups))
        return cls(classes, target, weight, offset, groups, rows, trial_weight=trial_weight)

    @classmethod
    def _from_soft_labels(
        cls, probabilities: np.ndarray, classes: Any, *vectors: Any
    ) -> "FitTargets":
        """Expand each row as one trial, whose outcomes have the weights `probabilities`."""
        (row_count, class_count), (weight, offset, groups) = probabilities.shape, vectors
        if classes is not None and not np.array_equal(to_host(classes), np.arange(class_count)):
            raise InputError(f"Soft labels of {class_count} columns need classes numbered from 0.")
        if classes is None and len(absent := np.flatnonzero(~probabilities.any(0))):
            raise InputError(f"The soft labels of class {absent[0]} are all 0. Remove its column.")
        # Placeholder labels, with which the other vectors are validated.
        source = cls.from_arguments(np.zeros(row_count, int), weight, offset, None, groups, [0, 1])
        row_weight = np.ones(row_count) if source.weight is None else source.weight
        rows, target = probabilities.nonzero()
        weight = probabilities[rows, target] * row_weight[rows]
        offset, groups = (None if v is None else v[rows] for v in (source.offset, source.groups))
        classes = np.arange(class_count)
        return cls(classes, target, weight, offset, groups, rows, trial_weight=row_weight)

    @classmethod
    def _from_masked_labels(cls, y: np.ma.MaskedArray, classes: Any, *vectors: Any) -> "FitTargets":
        """Drop the rows whose label is masked, as a file's rows with an empty target are."""
        rows = np.flatnonzero(~np.ma.getmaskarray(y).reshape(len(y), -1).any(1))
        check_consistent_length(y, *(vector for vector in vectors if np.ndim(vector)))
        message = f"Dropped {len(y) - len(rows):,} row(s) in which y is masked."
        warnings.warn(message, InputWarning, stacklevel=5)
        weight, offset, trials, groups = (take_rows(v, rows) if np.ndim(v) else v for v in vectors)
        targets = cls.from_arguments(y.data[rows], weight, offset, trials, groups, classes)
        return targets._replace(rows=rows if targets.rows is None else rows[targets.rows])

    def take(self, indexes: np.ndarray) -> "FitTargets":
        """Return the examples at `indexes`, which must include every class."""
        target, weight, offset, groups = (
            None if vector is None else vector[indexes]
            for vector in (self.target, self.weight, self.offset, self.groups)
        )
        assert target is not None
        if target.ndim == 1 and len(lost_classes := np.setdiff1d(self.target, target)):
            raise InputError(
                f"Every row with the label {self.classes[lost_classes].tolist()} has a missing "
                'value. Drop the columns with missing values, or set missing="impute".'
            )
        rows = indexes if self.rows is None else self.rows[indexes]
        return self._replace(target=target, weight=weight, offset=offset, groups=groups, rows=rows)

    def collapse_one_hot(self) -> "FitTargets":
        if self.target.ndim == 1 or not (self.target.sum(1) == 1).all():
            return self
        return self._replace(target=self.target.argmax(1), one_hot=True)

    def set_event(self, positive: Any) -> "FitTargets":
        """Return the targets with `positive` as the second of the two classes."""
        labels = self.classes.tolist()
        if self.target.ndim == 2 or len(labels) != 2:
            kind = "labels" if self.target.ndim == 2 else "classes"
            raise InputError(
                f"positive= names the event of two classes, but y has {len(labels)} {kind}. For "
                f"one against the rest, fit y == {positive!r}."
            )
        if positive not in labels:
            raise InputError(f"positive={positive!r} is not a class of y, which has {labels}.")
        if labels.index(positive) == 1:
            return self
        return self._replace(classes=self.classes[::-1].copy(), target=1 - self.target)

    def reorder_classes(self, order: list[int]) -> "FitTargets":
        """Return equivalent targets with class `order[k]` as class k."""
        is_flipped = len(order) == 2 and order[0] == 1
        offset = -self.offset if is_flipped and self.offset is not None else self.offset
        target = np.argsort(order).astype(self.target.dtype)[self.target]
        return self._replace(classes=self.classes[order], target=target, offset=offset)

    def select_rows(self, X: Any, y: Any) -> Any:
        """Return `X` with one row per example, after checking its length against `y`."""
        if self.rows is None:
            return X
        check_consistent_length(X, y)
        if self.trial_weight is not None and len(self.classes) > 2:
            require_memory_for_examples(X, len(self.trial_weight), len(self.rows))
        return take_rows(X, self.rows)


def convert_row_vector(values: Any, name: str, row_count: int) -> np.ndarray | None:
    """Return the argument `name` as `row_count` finite floats. A scalar is broadcast."""
    if values is None:
        return None
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise InputError(f"{name} has masked values; weights, offsets and trials cannot.")
    vector = np.asarray(to_host(values), np.float64)
    if vector.ndim and vector.shape != (row_count,):
        raise InputError(f"{name} has shape {vector.shape}, but there are {row_count} rows.")
    if not np.isfinite(vector).all():
        raise InputError(f"{name} contains NaN or infinity; weights, offsets and trials cannot.")
    return np.full(row_count, vector) if vector.ndim == 0 else vector


def convert_labels(y: Any) -> Any:
    """Return `y` on the host, with decimals as numbers and pandas intervals as text."""
    y = to_host(y)
    if isinstance(y, np.ndarray) and y.dtype != object:
        return y
    labels = np.asarray(y) if hasattr(y, "dtype") else None
    if labels is None or labels.ndim != 1 or not len(labels):
        return y
    if not (isinstance(labels[0], Decimal) or hasattr(labels[0], "closed")):
        return y
    return np.array(as_table({"y": y}).columns["y"].to_pylist())


def encode_labels(y: Any, known_classes: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes and each row's class index, or a multilabel `y` as 0 and 1."""
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    if known_classes is None and (encoded := encode_device_labels(y)):
        return encoded
    y = np.asarray(y.toarray() if issparse(y) else convert_labels(y))
    if y.ndim == 2 and y.shape[1] > 1:
        if not np.isin(y, (0, 1)).all():
            raise InputError(
                "With several columns, y must hold only 0 and 1, a column per label, or "
                "class probabilities that sum to 1 in each row."
            )
        return np.arange(y.shape[1]), y.astype(np.uint8)
    y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    classes, target = _encode_binary_numbers(y) or _encode_sorted_labels(y)
    if known_classes is not None:
        known = np.unique(to_host(known_classes))
        if unknown := set(classes.tolist()) - set(known.tolist()):
            raise InputError(
                f"y has the labels {sorted(unknown)[:10]}, which are not among the classes "
                f"{known[:10].tolist()}. List all of them as classes= in the first partial_fit."
            )
        classes, target = known, known.searchsorted(classes)[target]
    if len(classes) < 2:
        raise InputError(
            f"y has {len(classes)} class ({classes.tolist()}); a fit needs two or more."
        )
    return classes, target


def _encode_binary_numbers(y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Encode a `y` of two whole numbers without a sort, which can take as long as the fit."""
    if y.dtype.kind not in "biuf" or not len(y):
        return None
    classes = np.array([y.min(), y.max()])
    is_event = y == classes[1]
    has_two_values = np.count_nonzero(is_event) + np.count_nonzero(y == classes[0]) == len(y)
    is_integral = y.dtype.kind != "f" or all(float(label).is_integer() for label in classes)
    return (classes, is_event.view(np.uint8)) if has_two_values and is_integral else None


def _encode_sorted_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if y.dtype.kind not in "biu":
        check_array(y, ensure_2d=False, dtype=None, input_name="y")
    try:
        classes = np.unique(y)
    except TypeError:
        raise InputError("y mixes types of label, or has missing ones.") from None
    if y.dtype.kind not in "biu":
        check_classification_targets(classes[:20] if y.dtype.kind in "OU" else y)
    return classes, np.searchsorted(classes, y)


def encode_device_labels(y: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the sorted classes and each row's class index, in the smallest integer type.

    Return None unless `y` is a CUDA vector of at least two distinct whole numbers; the host's
    validation then reports what is wrong with it.
    """
    if not (is_cuda_tensor(y) and y.ndim == 1 and y.layout == torch.strided and len(y)):
        return None
    if y.is_complex() or y.dtype == torch.bfloat16:
        return None
    y = y.detach()
    classes = torch.stack(torch.aminmax(y))
    is_event = y == classes[1]
    if (is_event | (y == classes[0])).all():
        target = is_event.view(torch.uint8)
    else:
        classes, target = torch.unique(y, return_inverse=True)
        target = target.to(torch.uint8 if len(classes) <= 256 else torch.int32)
    labels = classes.cpu().numpy()
    values = labels.astype(np.float64)
    if values[0] == values[-1] or not (np.isfinite(values) & (values == values.round())).all():
        return None
    return labels, target.cpu().numpy()


def decode_labels(class_indexes: Tensor, classes: np.ndarray, X: Any) -> Any:
    """Return the labels, on the device of a CUDA `X`. Text labels are always a NumPy array."""
    if is_cuda_tensor(X) and classes.dtype.kind in "biuf":
        return torch.tensor(classes, device=X.device)[class_indexes.to(X.device)]
    return classes[class_indexes.numpy(force=True)]


def is_event_first(classes: np.ndarray) -> bool:
    """Return whether `positive` has reversed the sorted order of two classes."""
    return len(classes) == 2 and bool(classes[0] > classes[1])


def find_declared_order(y: Any, classes: np.ndarray) -> list[int] | None:
    """Return the indexes of `classes` in the order that a categorical `y` declares.

    Return None if `y` declares no order, or the sorted one.
    """
    if isinstance(y, np.ndarray | list | torch.Tensor) or len(getattr(y, "shape", [0])) != 1:
        return None
    if not (declared := as_table({"y": y}).declared_levels.get("y")):
        return None
    indexes = {str(label): index for index, label in enumerate(classes.tolist())}
    order = [indexes[level] for level in declared.levels if level in indexes]
    return order if len(order) == len(classes) and order != sorted(order) else None


def reorder_head(head: Head, order: Sequence[int]) -> Head:
    """Return a copy of `head` whose class k is class `order[k]` of the original."""
    reordered = deepcopy(head)
    with torch.no_grad():
        for parameter in reordered.parameters():
            if head.out_features > 1:
                parameter.copy_(parameter[list(order)])
            elif order[0] == 1:
                parameter.neg_()
    if isinstance(reordered, SigmoidHead) and head.out_features == 1 and order[0] == 1:
        reordered.threshold = 1 - reordered.threshold
    return reordered


def subtract_first_class(head: Head) -> Head:
    """Return the same softmax with coefficients of 0 for the first class."""
    shifted = deepcopy(head)
    with torch.no_grad():
        for parameter in shifted.parameters():
            parameter.sub_(parameter[0].clone())
    return shifted
