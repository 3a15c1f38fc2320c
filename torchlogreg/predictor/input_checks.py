"""Checks of the rows to score: their shape, extra columns, and columns with no usable cell."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import CategoryEncoder, ColumnEncoder
from torchlogreg.features.encoders.base import CellCounts
from torchlogreg.features.table_view import InputSchema, TableView
from torchlogreg.features.target import Target
from torchlogreg.formatting import format_list
from torchlogreg.matrix.design import Csr

_MIN_ROW_COUNT = 20
# With more training levels than this, a valid file may have only unseen levels.
_MAX_LEVEL_COUNT = 20


def wrap_single_row(x: Any, schema: InputSchema) -> Any:
    """Return `x` with a row axis added if it is a flat vector as wide as the model's input."""
    if isinstance(x, Mapping):
        vectors = _get_vector_names(schema)
        return {key: [v] if key in vectors and _is_flat_vector(v) else v for key, v in x.items()}
    if hasattr(x, "iloc") and x.ndim == 1 and _has_input_names(x.index, schema):
        return wrap_single_row(x.to_dict(), schema)
    if not _is_flat_vector(x):
        return x
    feature_counts = len(schema.columns) - len(schema.targets), len(schema.inputs)
    if len(x) - schema.block_width not in feature_counts:
        return x
    return x[None] if isinstance(x, np.ndarray) or hasattr(x, "detach") else [list(x)]


def _get_vector_names(schema: InputSchema) -> set[str]:
    """Return the names of the vector-valued input columns, whose elements are `name[0]` etc."""
    return {name.removesuffix("[0]") for name in schema.block_names or () if name.endswith("[0]")}


def _has_input_names(index: Any, schema: InputSchema) -> bool:
    """Return whether `index` holds input names, as that of a data frame's row does."""
    return not {*schema.inputs, *(schema.block_names or ()), *_get_vector_names(schema)}.isdisjoint(
        index
    )


def _is_flat_vector(x: Any) -> bool:
    if not (isinstance(x, list | tuple) or len(getattr(x, "shape", ())) == 1) or not len(x):
        return False
    first = next(iter(x))
    return not isinstance(first, Mapping) and np.ndim(first) == 0 and first is not None


def check_extra_column(table: Table, target: Target) -> None:
    """Raise InputError if a column that is matched to the target by position holds no labels.

    Such a column may be an extra one, such as an id, that shifts the feature columns.
    """
    view = TableView(table)
    has_separate_labels = table.block is not None and table.columns.num_columns > 0
    if has_separate_labels or isinstance(table.block, Csr) or target.trials:
        return
    is_matched_by_name = table.named and target.schema.align_columns(view) is view
    if is_matched_by_name or not target.is_present(view):
        return
    try:
        target.validate_labels(view)
    except InputError:
        width = view.block_width + len(view.names)
        labels = ["0", "1"] if len(target.columns) > 1 else target.labels
        raise InputError(
            f"{table.source} has {width:,} columns, where the model takes "
            f"{width - len(target.columns):,}, and the target's position does not hold its labels "
            f"({format_list(labels)}). Without a header on "
            "both sides columns match by position, so remove the extra one, such as an id."
        ) from None


class CoverageCheck:
    """Counts the cells that the encoder cannot use, over all batches. It changes no prediction."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.row_count = 0
        self.counts = {
            column_encoder.name: CellCounts(0, 0) for column_encoder in encoder.column_encoders
        }
        # For each column, its description and its first unmatched cells.
        self._examples: dict[str, tuple[str, str]] = {}

    def add(self, batch: TableView) -> None:
        """Count the cells of `batch`. Pass the view that was encoded, to reuse its parsed cells."""
        view = self.encoder.schema.align_columns(batch)
        self.row_count += len(view)
        for column_encoder in self.encoder.column_encoders:
            column, total = view[column_encoder.name], self.counts[column_encoder.name]
            counts = column_encoder.count_cells(column)
            self.counts[column_encoder.name] = CellCounts(
                *map(sum, zip(total, counts, strict=True))
            )
            if counts.filled == counts.unmatched > 0 and column_encoder.name not in self._examples:
                is_filled = column.codes != len(column.values) - 1
                self._examples[column_encoder.name] = str(column), column.describe_cells(is_filled)

    def require_matches(self) -> None:
        """Raise InputError for a column that has many cells, none of which the model can use."""
        if self.row_count < _MIN_ROW_COUNT:
            return
        for column_encoder in self.encoder.column_encoders:
            filled, unmatched = self.counts[column_encoder.name]
            is_unusable = filled == unmatched >= min(_MIN_ROW_COUNT, self.row_count / 2)
            if is_unusable and (problem := _describe_problem(column_encoder)):
                column, cells = self._examples[column_encoder.name]
                raise InputError(
                    f"{column} has {problem}: {cells}. Write the column as in the training data, "
                    "or empty its cells to score the rows without it."
                )


def _describe_problem(encoder: ColumnEncoder) -> str | None:
    if not isinstance(encoder, CategoryEncoder):
        return f"no cell that can be read as a {encoder.type_name}"
    if len(levels := list(filter(None, encoder.levels))) > _MAX_LEVEL_COUNT:
        return None
    return f"none of the trained levels ({format_list(levels)})"
