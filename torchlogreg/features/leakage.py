"""Detects target leakage: a column that determines the target by itself."""

import warnings

import numpy as np

from torchlogreg.errors import InputWarning, Option
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import CategoryEncoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.table_dataset import TableDataset, draw_table_sample
from torchlogreg.formatting import quote_value

_SAMPLE_ROWS = 5000
# A column leaks if adjacent rows differ in class less often than this fraction of chance.
_MAX_CHANGE_RATIO = 0.02


def warn_of_target_leakage(encoder: Encoder, rows: TableDataset) -> None:
    """Warn of each column by which adjacent sorted rows almost always have the same class."""
    if rows.is_multilabel or not encoder.column_encoders:
        return
    # A random order also breaks ties fairly in a file that is sorted by class.
    view, target = draw_table_sample(rows, _SAMPLE_ROWS)
    frequencies = np.bincount(target) / len(target)
    change_probability = 1 - frequencies @ frequencies
    for column in encoder.column_encoders:
        if isinstance(column, ScalarEncoder):
            values = column.read_values(view[column.name])
        elif isinstance(column, CategoryEncoder):
            values = view[column.name].codes
        else:
            continue
        order = np.argsort(values, kind="stable")
        changes = np.diff(target[order]) != 0
        if isinstance(column, CategoryEncoder):
            changes, boundary_count = changes[np.diff(values[order]) == 0], 0
        else:
            boundary_count = int(np.count_nonzero(frequencies)) - 1
        expected = change_probability * len(changes)
        is_testable = expected >= 8 and 2 * len(changes) >= len(target)
        if is_testable and changes.sum() <= boundary_count + _MAX_CHANGE_RATIO * expected:
            warnings.warn(
                f"Column {quote_value(column.name)} alone gives the target away. If it is not "
                f"known before the outcome is, leave it out with {Option('data.drop')}.",
                InputWarning,
                stacklevel=2,
            )
