"""Labels in a file of their own, which are joined to the feature rows by position."""

import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from torchlogreg.data.file_set import FileSet
from torchlogreg.data.formats.arrays import ArrayFormat, select_label_array
from torchlogreg.data.frames import from_matrix
from torchlogreg.data.options import Layout, ReadOptions
from torchlogreg.data.read import DEFAULT_OPTIONS, read_table
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.formatting import format_count, format_list
from torchlogreg.runtime.partitions import Partitions


@dataclass(frozen=True)
class LabelFile:
    """The rows of the file that the config key `key` names."""

    key: str
    table: Table
    # The names in `data.target`.
    target: Collection[str]

    @classmethod
    def read_file(cls, key: str, path: Path, row_count: int, target: Collection[str]) -> Self:
        """Read `path` whole, and require `row_count` rows."""
        files = FileSet.from_path(path, DEFAULT_OPTIONS, None)
        if isinstance(format := files.format, ArrayFormat):
            arrays = [select_label_array(format.load_arrays(f), f.name) for f in files.files]
            if len({array.shape[1:] for array in arrays}) > 1:
                raise InputError(f"The arrays in {key}={path} differ in their column count.")
            labels = np.concatenate(arrays)
            table = replace(from_matrix(np.empty((len(labels), 0)), labels, path.name), block=None)
        else:
            table = _read_label_table(path, row_count)
        if len(table) != row_count:
            raise InputError(
                f"{table.source} ({key}) has {format_count(len(table), 'row')}, but the features "
                f"have {row_count:,}. Give one label per row, in the same order."
            )
        return cls(key, table, target)

    def join_rows(self, rows: Table | Partitions[Table], layout: Layout) -> tuple[Any, Layout]:
        """Return `rows` and `layout` with the label columns appended. Collective."""
        if isinstance(rows, Table):
            joined: Any = self._join_table(rows, 0)
            names = joined.columns.column_names
        else:
            pairs = rows.zip(rows.row_slices)
            joined = pairs.map(lambda pair: self._join_table(pair[0], pair[1].start))
            names = joined.gather(lambda table: table.columns.column_names)[0]
        if not layout.columns or set(names) <= set(layout.columns):
            return joined, layout
        known = layout.columns if layout.named else ()
        return joined, replace(layout, columns=tuple(dict.fromkeys((*known, *names))))

    def _join_table(self, features: Table, start: int) -> Table:
        labels = self.table.slice_rows(start, start + len(features))
        if not features.named:
            if features.block is not None and features.columns.num_columns:
                raise self._make_duplicate_error(features)
            # A headerless file's last column was named as its target.
            count = features.columns.num_columns
            features = features.rename_columns([f"x{number + 1}" for number in range(count)])
        columns = dict(features.iterate_columns())
        names = [name for name in labels.columns.column_names if name not in columns]
        if not names or columns.keys() & set(self.target):
            raise self._make_duplicate_error(features)
        for name, column in labels.iterate_columns():
            if name in columns and not _are_equal(column, columns[name]):
                raise InputError(
                    f"Column {name!r} differs between {features.source} and {labels.source} "
                    f"({self.key}). Rows are paired by position, so sort both files alike."
                )
        # Any other column of the label file would become a feature.
        if len(names) > 1 and not (selected := [name for name in names if name in self.target]):
            raise InputError(
                f"{labels.source} ({self.key}) has the columns {format_list(names)}. Name the "
                "labels among them with data.target."
            )
        columns |= {name: labels.columns[name] for name in (selected if names[1:] else names)}
        levels = {**labels.declared_levels, **features.declared_levels}
        quoted_na = labels.quoted_na_columns | features.quoted_na_columns
        return replace(
            features, columns=pa.table(columns), declared_levels=levels, quoted_na_columns=quoted_na
        )

    def _make_duplicate_error(self, features: Table) -> InputError:
        return InputError(f"{features.source} has labels of its own. Remove {self.key}.")


def _are_equal(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    with suppress(pa.ArrowException):
        if first.cast(pa.float64()).equals(second.cast(pa.float64())):
            return True
    return bool(first.cast(pa.large_string()).equals(second.cast(pa.large_string())))


def _read_label_table(path: Path, row_count: int) -> Table:
    """Read a table. One column of text has a header if the row count and its values imply one."""

    def read_rows(header: bool | None) -> Table:
        # Without a layout, the reader rejects a single column.
        return read_table(path, ReadOptions(header=header), Layout())[0]

    with warnings.catch_warnings(action="ignore"):
        table = read_rows(None)
        if table.columns.num_columns > 1 or abs(len(table) - row_count) != 1:
            return table
        headerless = read_rows(False)
        cells = headerless.columns.column(0).to_pylist()
        # A first cell that occurs again is a label, and any other is a header.
        return headerless if cells.count(cells[0]) > 1 else read_rows(True)
