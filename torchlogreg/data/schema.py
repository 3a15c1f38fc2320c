"""The decisions that depend on all batches: the columns, their order, and LIBSVM's index base."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from torchlogreg.data.arrow import is_text, match_regex
from torchlogreg.data.batches import merge_declared_levels
from torchlogreg.data.column_names import UNNAMED_PREFIX, fold_name
from torchlogreg.data.formats import libsvm
from torchlogreg.data.options import DataPath, Layout, ReadOptions
from torchlogreg.data.table import DeclaredLevels, Table
from torchlogreg.errors import InputError
from torchlogreg.matrix.design import Csr

_UNNAMED_PATTERN = re.compile(rf"{UNNAMED_PREFIX}\d+")


@dataclass(frozen=True)
class BatchSchema:
    """The metadata of one batch, which is small enough to send to other ranks."""

    source: str
    columns: tuple[str, ...]
    # The columns without name or content: trailing delimiters, and the margins of a sheet.
    empty_columns: frozenset[str]
    named: bool
    block_names: tuple[str, ...] | None
    # None without a block, and for LIBSVM, which has `index_range` instead.
    block_width: int | None
    index_range: libsvm.IndexRange | None
    vector_lengths: dict[str, int]
    declared_levels: Mapping[str, DeclaredLevels]
    quoted_na_columns: frozenset[str]

    @property
    def description(self) -> str:
        if self.block_width is not None:
            return f"a matrix of {self.block_width:,} columns"
        return "a table" if self.index_range is None else "LIBSVM"


@dataclass(frozen=True)
class ColumnAligner:
    """Selects, orders and renames the columns of a batch to equal `columns`."""

    columns: tuple[str, ...]
    named: bool
    # The values merged over all batches. With None, each batch keeps its own.
    declared_levels: Mapping[str, DeclaredLevels] | None = None
    quoted_na_columns: frozenset[str] | None = None

    def convert_batch(self, batch: Table) -> Table:
        if tuple(batch.columns.column_names) != self.columns:
            matches = _match_names(self.columns, batch.columns.column_names)
            batch = replace(batch, columns=batch.columns.select(list(matches.values())))
            batch = batch.rename_columns(list(matches))
        return replace(
            batch,
            named=self.named,
            declared_levels=self.declared_levels or batch.declared_levels,
            quoted_na_columns=self.quoted_na_columns or batch.quoted_na_columns,
        )

    def convert_batches(self, batches: Iterable[Table]) -> Iterator[Table]:
        return map(self.convert_batch, batches)


def get_schema(table: Table) -> BatchSchema:
    columns, block = tuple(table.columns.column_names), table.block
    unnamed = (index for index, name in enumerate(columns) if name.startswith(UNNAMED_PREFIX))
    block_width = index_range = None
    if isinstance(table, libsvm.LibsvmBatch):
        index_range = libsvm.find_index_range(table)
    elif block is not None:
        block_width = block.width if isinstance(block, Csr) else block.shape[1]
    return BatchSchema(
        table.source,
        columns,
        frozenset(columns[index] for index in unnamed if _is_blank(table.columns.column(index))),
        table.named,
        table.block_names,
        block_width,
        index_range,
        {
            name: len(derived)
            for name, derived in table.aliases.items()
            if derived[0] not in columns
        },
        table.declared_levels,
        table.quoted_na_columns,
    )


def unify_schemas(
    schemas: Sequence[BatchSchema],
    path: DataPath,
    options: ReadOptions,
    layout: Layout | None = None,
) -> tuple[ColumnAligner | libsvm.IndexConverter, Layout]:
    """Return the converter to apply to every batch, and the layout for related files."""
    if not schemas:
        raise make_no_rows_error(path)
    first, file_schemas = schemas[0], {schema.source: schema for schema in schemas}.values()
    for schema in file_schemas:
        check_compatible(first, schema)
    if first.index_range is not None:
        ranges = [schema.index_range for schema in schemas if schema.index_range is not None]
        return libsvm.unify_index_ranges(ranges, options, layout)
    required = {name for s in schemas for name in s.columns if name not in s.empty_columns}
    required.update(layout.columns if layout else ())
    columns = tuple(name for name in first.columns if name in required)
    unnamed = {name for schema in file_schemas for name in schema.columns} & required
    unnamed = set(filter(_UNNAMED_PATTERN.fullmatch, unnamed))
    for schema in file_schemas:
        if missing := unnamed.difference(schema.columns):
            raise InputError(
                f"{schema.source} lacks a column that has cells but no name in other files, "
                f"{min(missing)!r}. Give all the files the same columns."
            )
    declarations, quoted_na = [], set[str]()
    for schema in schemas:
        if (declared := schema.declared_levels) or schema.quoted_na_columns:
            pairs = _match_names(columns, schema.columns).items()
            declarations.append({new: declared[old] for new, old in pairs if old in declared})
            quoted_na.update(new for new, old in pairs if old in schema.quoted_na_columns)
    levels = merge_declared_levels(declarations)
    has_names = first.named or first.block_width is None
    names = (*(first.block_names or ()), *columns) if has_names else ()
    layout = layout or Layout(names, first.named, rules_version=options.rules_version)
    return ColumnAligner(columns, first.named, levels, frozenset(quoted_na)), layout


def make_no_rows_error(path: DataPath) -> InputError:
    return InputError(f"{Path(path).name or path} has no data rows.")


def check_compatible(first: BatchSchema, other: BatchSchema) -> None:
    """Raise InputError unless the batches of two files can be concatenated."""
    if first.vector_lengths != other.vector_lengths:
        raise InputError(
            f"{other.source} has other vector columns than {first.source}: their lengths are "
            f"{other.vector_lengths}, against {first.vector_lengths}. Give all the files the same."
        )
    if first.description != other.description:
        raise InputError(
            f"{other.source} is {other.description}, but {first.source} is {first.description}. "
            "Select files of one kind with a pattern, such as data.path='parts/*.csv'."
        )
    if first.block_names != other.block_names:
        raise InputError(
            f"{other.source} has other feature_names than {first.source}. Save the same names, in "
            "the same order."
        )
    if first.columns == other.columns:
        return
    matches = _match_names(first.columns, other.columns)
    problems = []
    for verb, schema, matched in ("lacks", first, matches), ("adds", other, set(matches.values())):
        if names := [
            n for n in schema.columns if n not in matched and n not in schema.empty_columns
        ]:
            suffix = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            problems.append(f"{verb} {', '.join(map(repr, names[:3]))}{suffix}")
    if problems:
        raise InputError(
            f"{other.source} has other columns than {first.source}: it {' and '.join(problems)}. "
            "Give all the files the same columns, or select fewer with a pattern in data.path."
        )


def _match_names(expected: Sequence[str], actual: Sequence[str]) -> dict[str, str]:
    """Map `expected` names to `actual` names that are equal, or else equal after `fold_name`."""
    exact = set(expected).intersection(actual)
    folded = {fold_name(name): name for name in actual if name not in exact}
    matches = {
        name: name if name in exact else folded.pop(fold_name(name), "") for name in expected
    }
    return {name: match for name, match in matches.items() if match}


def _is_blank(column: pa.ChunkedArray) -> bool:
    if column.null_count == len(column):
        return True
    return is_text(column.type) and not match_regex(column.cast(pa.string()), r"\S").any()
