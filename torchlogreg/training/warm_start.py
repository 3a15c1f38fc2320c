"""Initial coefficients from an earlier model, matched by term name and class label."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.model.heads import Head, load_coefficients


class NamedCoefficients(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    # None matches the columns by position.
    terms: Sequence[str] | None
    labels: Sequence[Any]

    def copy_to_head(self, head: Head, terms: Sequence[str] | None, labels: Sequence[Any]) -> bool:
        """Set the parameters of `head`, with 0 for each new term or class.

        Return False, and leave `head` unchanged, if the models have no term or class in common.
        """
        weight, bias = self.weight, self.bias
        if terms is not None and self.terms is not None:
            if (indexes := _find_indexes(self.terms, terms)).max(initial=-1) < 0:
                return False
            weight = np.pad(weight, ((0, 0), (0, 1)))[:, indexes]
        if weight.shape[1] != head.in_features:
            return False
        has_same_shape = (weight.shape, bias.shape) == (head.weight.shape, head.bias.shape)
        if not (has_same_shape and list(self.labels) == list(labels)):
            rows = _find_indexes(self.labels, labels)
            if head.family.is_ordered or len(weight) != len(bias) or rows.max() < 0:
                return False
            # A single output is the second of two classes. The last row is for new classes.
            padding = len(self.labels) - len(weight), 1
            theta = np.pad(np.column_stack([weight, bias]), (padding, (0, 0)))[rows]
            theta = theta if head.out_features == len(labels) else np.diff(theta, axis=0)
            weight, bias = theta[:, :-1], theta[:, -1]
        load_coefficients(head, weight, bias)
        return True


def _find_indexes(known: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
    """Return the index in `known` of each of `items`, or -1."""
    indexes = {item: index for index, item in enumerate(known)}
    return np.array([indexes.get(item, -1) for item in items], np.intp)
