"""Prepares the rows of a conditional model for the solvers."""

from dataclasses import replace

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.matched_sets import MatchedSets, subtract_rows


def find_matched_sets(data: Dataset) -> MatchedSets:
    """Return the groups of `data`, which must be in memory and have one weight per group."""
    assert isinstance(data, ArrayDataset) and data.groups is not None
    sets = MatchedSets.from_groups(data.groups, data.target)
    if not len(sets.order):
        raise InputError(
            "model=conditional compares rows within a group, but no group of data.group has both "
            "an event and a non-event."
        )
    if data.weight is not None and (data.weight != data.weight[sets.first_rows]).any():
        raise InputError(
            "With model=conditional a weight applies to a whole group, but data.weight varies "
            "within a group of data.group. Give each group one weight, or write a row per subject."
        )
    return sets


def difference_within_groups(data: Dataset, sets: MatchedSets) -> ArrayDataset:
    """Subtract from each row the first of its group, which leaves the likelihood unchanged.

    A column that is constant within groups becomes exactly 0, which excludes it from the fit.
    """
    rows = data.sample_rows
    return replace(rows, inputs=subtract_rows(rows.inputs, slice(None), sets.first_rows))


def compute_column_means(data: Dataset) -> np.ndarray:
    design: Design = data.sample_rows.inputs
    weight = np.ones(len(data)) if data.sample_rows.weight is None else data.sample_rows.weight
    sparse_sums = [weight @ design.sparse.to_scipy()] if design.sparse else []
    return np.concatenate([weight @ design.dense, *sparse_sums]) / weight.sum()
