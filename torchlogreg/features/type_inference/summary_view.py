"""A small in-memory summary of a partitioned table, from which column types are inferred."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchlogreg.data import arrow
from torchlogreg.data.batches import concatenate_tables, copy_table
from torchlogreg.data.table import Table
from torchlogreg.features.column import Column, ColumnCells, get_row_numbers
from torchlogreg.features.encoders import ColumnEncoder, NumberEncoder, TextEncoder
from torchlogreg.features.encoders.temporal import DateEncoder, DurationEncoder
from torchlogreg.features.limits import MAX_LEVELS
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.codes import has_padded_digits
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.column_types import infer_column_type
from torchlogreg.matrix.design import Csr
from torchlogreg.runtime.partitions import Partitions

SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 2_000_000
_CHECK_SAMPLE_ROWS = 2000
# If the distinct texts, numbers or dates of a column exceed this size, the sample is used instead.
_MAX_VALUE_BYTES = 2**25

WeightedView = tuple[TableView, np.ndarray | None]


def build_summary_view(partitions: Partitions[WeightedView], options: ColumnOptions) -> TableView:
    """Return a `SummaryView` of `partitions`, or the view itself if the data is unpartitioned."""
    if partitions.is_unpartitioned:
        return partitions.values[0][0]
    sample = _sample_table(partitions.map(lambda partition: partition[0]), SAMPLE_ROWS)
    return SummaryView(sample, partitions=partitions, options=options)


def _sample_table(views: Partitions[TableView], max_rows: int) -> Table:
    """Return a random sample of rows that does not depend on the partition boundaries."""

    def count_cells(view: TableView) -> tuple[float]:
        table, block = view.table, view.table.block
        size = 0 if block is None else len(block.indices) if isinstance(block, Csr) else block.size
        return (len(view) * (table.columns.num_columns + size / len(table)),)

    (cell_count,) = views.sum(count_cells)
    row_limit = 2 ** int(np.log2(max(_SAMPLE_CELLS * views.row_count / cell_count, 64)))
    return gather_rows(views, sample_indexes(views.row_count, min(max_rows, row_limit)))


def sample_for_checks(views: Partitions[TableView]) -> TableView:
    """Return a row sample for `ColumnEncoder.validate_column` and `check_range`."""
    if views.is_unpartitioned:
        return views.values[0]
    return TableView(_sample_table(views, _CHECK_SAMPLE_ROWS))


def sample_indexes(row_count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` sorted random row indexes, the same on every call."""
    if max_count >= row_count:
        return np.arange(row_count)
    return np.unique(np.random.default_rng(0).integers(row_count, size=max_count))


def gather_rows(views: Partitions[TableView], rows: np.ndarray) -> Table:
    selected = views.take_rows(rows, TableView.take)
    return concatenate_tables(selected.gather(lambda view: copy_table(view.to_table())))


@dataclass(frozen=True, kw_only=True)
class SummaryView(TableView):
    """A row sample in which candidate categorical columns carry value counts over all rows.

    A sample alone could miss a rare level, a rare flag, or the one cell that shows a decimal comma
    or the date order. Reading a column is therefore a collective operation.
    """

    partitions: Partitions[WeightedView]
    options: ColumnOptions
    _columns: dict[str, Column] = field(default_factory=dict, repr=False)

    def __getitem__(self, name: str) -> Column:
        self.prefetch_columns([name])
        return self._columns[name]

    def prefetch_columns(self, names: Iterable[str]) -> None:
        options, max_bytes = self.options, dict[str, float]()
        categorical = {*options.categorical, *options.reference, *options.target}
        for name in names:
            if name not in self._columns:
                sample = self._columns[name] = super().__getitem__(name)
                choice = None if name in categorical else infer_column_type(sample, False, options)
                is_scalar = choice in (NumberEncoder, DateEncoder, DurationEncoder)
                if not is_scalar or name in self._formatted_names:
                    is_limited = is_scalar or choice is TextEncoder
                    max_bytes[name] = _MAX_VALUE_BYTES if is_limited else np.inf
        for name, counts in _count_values(self.partitions, max_bytes).items():
            # A category with too many levels keeps its counts, so that its encoder rejects it.
            if max_bytes[name] == np.inf or not counts.exceeds(max_bytes[name]):
                cells = ColumnCells(name, pa.chunked_array([counts.values.dictionary_encode()]))
                cells.is_numeric_category = self._columns[name].cells.is_numeric_category
                table = Table(
                    pa.table([counts.values], [name]),
                    source=self.table.source,
                    row_numbers=counts.first_rows,
                    declared_levels=self.table.declared_levels,
                    quoted_na_columns=self.table.quoted_na_columns,
                )
                self._columns[name] = _AggregatedColumn(cells, table, None, counts)

    @cached_property
    def _formatted_names(self) -> set[str]:
        """The columns that contain text other than plain numbers in some partition."""

        def find_names(partition: WeightedView) -> set[str]:
            columns = (partition[0][name] for name in self.names)
            texts = (column for column in columns if arrow.is_text(column.type))
            return {c.name for c in texts if c.cells.plain_numbers is None or has_padded_digits(c)}

        return self.partitions.map_reduce(find_names, set.union)

    def reduce_partitions(
        self, compute: Callable[[TableView], np.ndarray], merge: np.ufunc = np.add
    ) -> np.ndarray:
        return self.partitions.map_reduce(lambda partition: compute(partition[0]), merge)

    def refit_encoders(self, encoders: dict[str, ColumnEncoder]) -> dict[str, ColumnEncoder]:
        """Return `encoders` with means and word counts from all rows, computed in one pass."""

        def compute_statistics(partition: WeightedView) -> dict[str, Any]:
            view, weight = partition
            return {name: e.compute_statistics(view[name], weight) for name, e in encoders.items()}

        merged = self.partitions.map_reduce(
            compute_statistics, lambda a, b: {key: a[key] and a[key].merge(b[key]) for key in a}
        )
        return {name: encoder.apply_statistics(merged[name]) for name, encoder in encoders.items()}


class _ValueCounts(NamedTuple):
    """The row count, total weight and first source row number of each distinct value."""

    values: pa.Array
    counts: np.ndarray
    weights: np.ndarray
    first_rows: np.ndarray

    @classmethod
    def from_column(cls, column: Column, weight: np.ndarray | None) -> "_ValueCounts":
        values = pa.concat_arrays([column.values[:-1], pa.nulls(1, pa.large_string())])
        used, first = np.flatnonzero(column.counts), _find_first_indexes(column.codes, len(values))
        first_rows = get_row_numbers(column.table, column.rows)[first[used]]
        weights = column.sum_weights(weight)[used]
        return cls(arrow.take_rows(values, used), column.counts[used], weights, first_rows)

    def exceeds(self, max_bytes: float) -> bool:
        return len(self.values) > MAX_LEVELS or self.values.nbytes > max_bytes

    def merge(self, other: "_ValueCounts") -> "_ValueCounts":
        encoded = pa.concat_arrays([self.values, other.values]).dictionary_encode("encode")
        codes = arrow.copy_to_numpy(encoded.indices, np.intp, 0)
        counts, weights, rows = map(np.append, self[1:], other[1:])
        counts = np.bincount(codes, counts).astype(np.int64)
        first_rows = rows[_find_first_indexes(codes, len(counts))]
        return _ValueCounts(encoded.dictionary, counts, np.bincount(codes, weights), first_rows)


def _find_first_indexes(codes: np.ndarray, code_count: int) -> np.ndarray:
    first_indexes = np.full(code_count, len(codes))
    np.minimum.at(first_indexes, codes, np.arange(len(codes)))
    return first_indexes


def _count_values(
    partitions: Partitions[WeightedView], max_bytes: dict[str, float]
) -> dict[str, _ValueCounts]:
    """Count the values of each column in `max_bytes` in one pass, until it exceeds its limit."""
    active = set(max_bytes)

    def count_partition(partition: WeightedView) -> dict[str, _ValueCounts]:
        view, weight = partition
        return {n: _ValueCounts.from_column(view[n], weight) for n in max_bytes if n in active}

    def merge_counts(first: dict[str, _ValueCounts], second: Any) -> dict[str, _ValueCounts]:
        full = {name for name, counts in first.items() if counts.exceeds(max_bytes[name])}
        active.difference_update(full)
        return first | {name: first[name].merge(second[name]) for name in first.keys() - full}

    return partitions.map_reduce(count_partition, merge_counts) if max_bytes else {}


@dataclass(frozen=True)
class _AggregatedColumn(Column):
    """A column with one row per distinct value, whose counts and weights cover all source rows."""

    value_counts: _ValueCounts

    @property
    def row_count(self) -> int:
        return int(self.value_counts.counts.sum())

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, self.value_counts.counts, len(self.values)).astype(np.int64)

    def sum_weights(self, weight: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.codes, self.value_counts.weights, len(self.values))
