"""Access to a table's columns by name, and matching of a new table's columns to the model's."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from torchlogreg.data.arrow import from_numpy
from torchlogreg.data.column_names import fold_name
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.features.column import Column, ColumnCells, get_row_numbers
from torchlogreg.formatting import format_count, format_list, quote_value
from torchlogreg.matrix.design import Csr

_GENERATED_NAME = re.compile(r"x([1-9][0-9]*)")


@dataclass(frozen=True)
class TableView:
    """The `rows` (None: all) of `table`. Views derived with `take` share their parse caches."""

    table: Table
    rows: np.ndarray | None = None
    _cells: dict[str, ColumnCells] = field(default_factory=dict, repr=False)

    @classmethod
    def from_table(cls, table: "Table | TableView") -> "TableView":
        return table if isinstance(table, TableView) else cls(table)

    def __len__(self) -> int:
        return len(self.table if self.rows is None else self.rows)

    def take(self, rows: np.ndarray) -> "TableView":
        """Return the view of `rows`, which are indexes into this view."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def filter_rows(self, mask: np.ndarray) -> "TableView":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    @property
    def row_numbers(self) -> np.ndarray:
        return get_row_numbers(self.table, self.rows)

    def to_table(self) -> Table:
        return self.table if self.rows is None else self.table.take(self.rows)

    def prefetch_columns(self, names: Iterable[str]) -> None:
        """Do nothing. A `SummaryView` reads the columns `names` in one pass."""

    def reduce_partitions(
        self, compute: Callable[["TableView"], np.ndarray], merge: np.ufunc = np.add
    ) -> np.ndarray:
        """Return `compute` over all rows. A `SummaryView` merges its partitions' results."""
        return compute(self)

    def refit_encoders(self, encoders: dict[str, Any]) -> dict[str, Any]:
        """Return `encoders`. A `SummaryView` refits them to all rows, not just its sample."""
        return encoders

    @cached_property
    def names(self) -> dict[str, int]:
        """The index of each column outside the table's numeric block, by name."""
        return {name: index for index, name in enumerate(self.table.columns.column_names)}

    @property
    def block_width(self) -> int:
        block = self.table.block
        return 0 if block is None else block.width if isinstance(block, Csr) else block.shape[1]

    @cached_property
    def _block_indexes(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.table.block_names or ())}

    def get_block_index(self, name: str) -> int | None:
        if self.table.block_names is not None:
            return self._block_indexes.get(name)
        match = _GENERATED_NAME.fullmatch(name)
        return int(match[1]) - 1 if match and int(match[1]) <= self.block_width else None

    def find_name(self, name: str) -> str | None:
        """Return the column called `name`, or the only one that matches up to case and spacing."""
        if name in self.names or self.get_block_index(name) is not None:
            return name
        candidates = self._names_by_folded_name.get(fold_name(name), [])
        return candidates[0] if len(candidates) == 1 else None

    @cached_property
    def _names_by_folded_name(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in (*self._block_indexes, *self.names):
            names.setdefault(fold_name(name), []).append(name)
        return names

    def resolve_names(self, names: Sequence[str], key: str) -> tuple[str, ...]:
        """Return the table's spellings of `names`, which come from the config key `key`."""
        resolved: list[str] = []
        aliases = {fold_name(name): columns for name, columns in self.table.aliases.items()}
        for name in names:
            spelling = self.find_name(name)
            spellings = aliases.get(fold_name(name)) if spelling is None else [spelling]
            if spellings is None:
                raise InputError(
                    f"{self.table.source} has no column {quote_value(name)}, which {key} names. "
                    f"{self._suggest_name(name, key)}"
                )
            resolved += spellings
        return tuple(dict.fromkeys(resolved))

    def _suggest_name(self, name: str, key: str) -> str:
        if key == "data.target" and (hint := self.labelling_hint):
            return hint
        known = [*self.table.aliases, *self.names, *self._block_indexes]
        if similar_names := get_close_matches(name, known, n=1):
            return f"Did you mean {quote_value(similar_names[0])}?"
        has_generated_names = self.block_width and not self._block_indexes
        generated = [f"x1 to x{self.block_width}"] if has_generated_names else []
        return f"It has {' and '.join(generated + [format_list(known, 12)] * bool(known))}."

    @property
    def labelling_hint(self) -> str | None:
        """Instructions for supplying a target if the table is an unnamed matrix, else None."""
        if self.names or self._block_indexes or not self.block_width:
            return None
        return (
            "Save the matrix and its labels in one file, with numpy.savez('data.npz', X=X, y=y); "
            f"or if the labels are a column of it, name it, as in data.target=x{self.block_width}."
        )

    def __getitem__(self, name: str) -> Column:
        if name not in self._cells:
            spelling = self.find_name(name)
            if spelling is None:
                raise InputError(f"{self.table.source} has no column {quote_value(name)}. Add it.")
            if spelling in self.names:
                array = self.table.columns.column(self.names[spelling])
            else:
                block, index = self.table.block, self.get_block_index(spelling)
                assert block is not None and index is not None
                if isinstance(block, Csr):
                    block, index = block.to_scipy()[:, [index]].toarray(), 0
                array = pa.chunked_array([from_numpy(block[:, index].ravel())])
            self._cells[name] = ColumnCells(name, array)
        return Column(self._cells[name], self.table, self.rows)

    def get_single_row(self) -> dict[str, object]:
        """Return the cells outside the block by name if the table has one row, else {}."""
        columns = self.table.columns
        if self.rows is not None or columns.num_rows != 1:
            return {}
        return dict(zip(self.names, [cells[0].as_py() for cells in columns.columns], strict=True))


@dataclass(frozen=True)
class InputSchema:
    """The training table's layout: a numeric block of `block_width` columns, then `columns`."""

    columns: list[str]
    targets: list[str]
    inputs: list[str]
    has_header: bool
    block_width: int
    block_names: list[str] | None

    @classmethod
    def from_view(
        cls, view: TableView, targets: Sequence[str], inputs: Sequence[str]
    ) -> "InputSchema":
        table, width = view.table, view.block_width
        names = None if table.block_names is None else list(table.block_names)
        return cls([*view.names], [*targets], [*inputs], _has_column_names(table), width, names)

    def align_columns(self, view: TableView) -> TableView:
        """Return `view`, with the training names assigned by position if a header is missing."""
        table = view.table
        has_names = _has_column_names(table)
        if has_names and self.has_header:
            return view
        features = [name for name in self.columns if name not in self.targets]
        if has_names and any(map(view.find_name, ["x1", *features])):
            return view
        if self.block_width and isinstance(table.block, Csr) and table.block_names is None:
            # A sparse file's width is only its highest index, so the widths are not compared.
            return _rename_columns(view, None, self.columns[: len(view.names)], strict=False)
        block_width, width = view.block_width, view.block_width + len(view.names)
        if self.block_width:
            if block_width == self.block_width:
                return _rename_columns(view, self.block_names, self.columns, strict=False)
            block = self.block_names or [f"x{index + 1}" for index in range(self.block_width)]
            layouts = [block + self.columns, block + features if table.block is None else block]
        elif table.block is not None and view.names:
            layouts = [features + self.targets, self.inputs + self.targets]
        else:
            layouts = [self.columns, features, self.inputs]
        for names in layouts:
            if len(names) == width:
                return _rename_columns(view, names[:block_width] or None, names[block_width:])
        expected = [name for name in layouts[1] if name not in self.targets]
        raise InputError(
            f"{table.source} has {format_count(width, 'column')}, but the model was trained on "
            f"{len(expected):,} besides the target: {format_list(expected)}. "
            "Without a header on both sides they match by position, so give the same ones in order."
        )


def _rename_columns(
    view: TableView, block_names: list[str] | None, columns: list[str], strict: bool = True
) -> TableView:
    """Return `view` with these names. Unless `strict`, `columns` of the wrong length is ignored."""
    if not strict and len(columns) != len(view.names):
        columns = list(view.names)
    names = None if block_names is None else tuple(block_names)
    if names == view.table.block_names and columns == list(view.names):
        return view
    return TableView(replace(view.table.rename_columns(columns), block_names=names), view.rows)


def _has_column_names(table: Table) -> bool:
    return table.named and (table.block is None or table.block_names is not None)
