"""`Table`, which every reader returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchlogreg.data.arrow import from_numpy
from torchlogreg.matrix.design import Csr


class DeclaredLevels(NamedTuple):
    """The levels of a categorical column, as pandas, polars, Arrow or Parquet declare them.

    `levels` gives the declared order, each level as Arrow casts it to a string. It may include
    levels that no row has. It is empty if the source declares no order: that of a polars
    `Categorical` or a plain Arrow dictionary depends on the row order, and pandas sorts by default.
    `ordered` is true if the order is a ranking: an ordered pandas category or a polars `Enum`.
    """

    levels: tuple[str, ...] = ()
    ordered: bool = False


@dataclass(frozen=True)
class Table:
    """Named columns as the source stores them, before type inference.

    A column is numeric, boolean, temporal or text (plain or dictionary-encoded). Text is unparsed:
    it may contain numbers, dates or missing-value tokens.

    A source that is one numeric matrix (a built-in set, `.npz`, LIBSVM) has that matrix in `block`,
    and only its target in `columns`. Every column of `block` is a numeric feature. Columns of
    vectors are also expanded into `block`, as `embedding[0]`, `embedding[1]`, ...
    """

    columns: pa.Table
    block: np.ndarray | Csr | None = None
    # None means x1, x2, ..., of which a LIBSVM file may have millions.
    block_names: tuple[str, ...] | None = None
    # False if the names x1, x2, ..., y are generated, so that columns match only by position.
    named: bool = True
    # For messages: the source's name, and each row's number in it (None means 1, 2, ...).
    source: str = "the data"
    row_numbers: np.ndarray | None = None
    # For rows from several files: each file's name, and the offset added to its row numbers.
    file_offsets: tuple[tuple[str, int], ...] = ()
    # Maps the source's name of a vector column or label array to the columns derived from it.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The columns that the source declares categorical. Dictionary encoding alone does not imply
    # that: the readers also use it to save memory.
    declared_levels: Mapping[str, DeclaredLevels] = field(default_factory=dict)
    # The columns of a delimited file that have a quoted "NA", which is a value and not a missing
    # cell. An unquoted NA among quoted strings has become null.
    quoted_na_columns: frozenset[str] = frozenset()
    # The columns that pandas stored for a named index. They are features only when listed.
    index_columns: frozenset[str] = frozenset()
    # The descriptions that a Stata, SPSS or SAS file gives its columns.
    variable_labels: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        if self.block is None:
            return self.columns.num_rows
        return len(self.block.indptr) - 1 if isinstance(self.block, Csr) else len(self.block)

    @property
    def nbytes(self) -> int:
        block = self.block
        arrays = [*(block[:3] if isinstance(block, Csr) else [block]), self.row_numbers]
        return self.columns.nbytes + sum(array.nbytes for array in arrays if array is not None)

    def iterate_columns(self) -> Iterator[tuple[str, pa.ChunkedArray]]:
        return zip(self.columns.column_names, self.columns.columns, strict=True)

    def get_row_numbers(self) -> np.ndarray:
        return np.arange(len(self)) + 1 if self.row_numbers is None else self.row_numbers

    def rename_columns(self, names: Sequence[str]) -> "Table":
        """Return the table with `names` as the names of `columns`."""
        pairs = list(zip(self.columns.column_names, names, strict=True))
        declared, labels = self.declared_levels, self.variable_labels
        return replace(
            self,
            columns=self.columns.rename_columns(list(names)),
            declared_levels={new: declared[old] for old, new in pairs if old in declared},
            variable_labels={new: labels[old] for old, new in pairs if old in labels},
            quoted_na_columns=frozenset(new for old, new in pairs if old in self.quoted_na_columns),
            index_columns=frozenset(new for old, new in pairs if old in self.index_columns),
        )

    def describe_row(self, index: int) -> str:
        """Return the location of a row in its source, such as `row 7` or `row 7 of b.csv`."""
        name, _, (number,) = next(self.slice_rows(index, index + 1).group_rows_by_file())
        return f"row {number} of {name}" if self.file_offsets else f"row {number}"

    def group_rows_by_file(self) -> Iterator[tuple[str, np.ndarray | slice, np.ndarray]]:
        """Yield each file's name, its rows' indexes in this table and their numbers in the file."""
        numbers = self.get_row_numbers()
        if not self.file_offsets:
            yield self.source, slice(None), numbers
            return
        file_indexes = np.searchsorted([offset for _, offset in self.file_offsets], numbers) - 1
        order = np.argsort(file_indexes, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(file_indexes[order])) + 1):
            name, offset = self.file_offsets[file_indexes[rows[0]]]
            yield name, rows, numbers[rows] - offset

    def slice_rows(self, start: int, stop: int) -> "Table":
        """Return the rows from `start` up to `stop`, without copying their cells."""
        columns, block, numbers = self.columns, self.block, self.row_numbers
        if isinstance(block, Csr):
            indptr = block.indptr[start : stop + 1]
            stored = slice(indptr[0], indptr[-1])
            values = None if block.values is None else block.values[stored]
            block = Csr(indptr - indptr[0], block.indices[stored], values, block.width)
        elif block is not None:
            block = block[start:stop]
        columns = columns[start:stop] if columns.num_columns else columns
        numbers = np.arange(start, stop) + 1 if numbers is None else numbers[start:stop]
        return replace(self, columns=columns, block=block, row_numbers=numbers)

    def take(self, rows: np.ndarray) -> "Table":
        columns, block, numbers = self.columns, self.block, self.row_numbers
        if block is not None:
            block = block.take(rows) if isinstance(block, Csr) else block[rows]
        columns = columns.take(from_numpy(rows)) if columns.num_columns else columns
        numbers = rows + 1 if numbers is None else numbers[rows]
        return replace(self, columns=columns, block=block, row_numbers=numbers)
