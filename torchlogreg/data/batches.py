"""Splitting, copying and concatenating tables, whose column types may differ."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from torchlogreg.data.arrow import get_value_type, is_text
from torchlogreg.data.compaction import convert_to_numbers, unify_dictionaries
from torchlogreg.data.table import DeclaredLevels, Table
from torchlogreg.errors import InputError
from torchlogreg.matrix.design import Csr


def split_batches(batches: Iterable[Table], max_bytes: int) -> Iterator[Table]:
    """Yield each batch in equal slices of at most about `max_bytes`, or of one row."""
    for batch in batches:
        count = min(-(-batch.nbytes // max_bytes), len(batch))
        bounds = [len(batch) * index // count for index in range(count + 1)]
        yield from (batch.slice_rows(start, stop) for start, stop in pairwise(bounds))


def merge_batches(batches: Iterable[Table], target_bytes: int) -> Iterator[Table]:
    """Yield tables of about `target_bytes`, each from one file so that messages can name it."""
    for _, file_batches in groupby(batches, lambda batch: batch.source):
        pending: list[Table] = []
        pending_bytes = 0
        for batch in file_batches:
            batch_bytes = batch.nbytes
            if pending and pending_bytes + batch_bytes / 2 > target_bytes:
                pending_bytes = 0
                yield copy_table(concatenate_tables(drain_list(pending)))
            pending.append(batch)
            pending_bytes += batch_bytes
        yield copy_table(concatenate_tables(drain_list(pending)))


def drain_list(tables: list[Table]) -> Iterator[Table]:
    """Yield and remove the `tables` in order, so that the consumer can free each."""
    tables.reverse()
    while tables:
        yield tables.pop()


def copy_table(table: Table) -> Table:
    """Return a table that owns its buffers. A pickled Arrow slice includes its whole parent."""
    arrays = []
    for column in table.columns.columns:
        if pa.types.is_dictionary(column.type) and len(column.chunk(0).dictionary) > len(column):
            column = unify_dictionaries(column.cast(column.type.value_type).dictionary_encode())
        arrays.append(pa.concat_arrays(column.chunks))
    copy_view: Any = partial(np.require, requirements=["C", "O", "E"])
    block, numbers = table.block, table.row_numbers
    if isinstance(block, Csr):
        values = None if block.values is None else copy_view(block.values)
        block = Csr(copy_view(block.indptr), copy_view(block.indices), values, block.width)
    elif block is not None:
        block = copy_view(block)
    numbers = None if numbers is None else copy_view(numbers)
    columns = pa.table(arrays, table.columns.column_names)
    return replace(table, columns=columns, block=block, row_numbers=numbers)


def concatenate_tables(tables: Iterable[Table]) -> Table:
    """Return the rows of all `tables`, which must have the same columns in the same order."""
    batches = list(tables)
    batches = [batch for batch in batches if len(batch)] or batches[:1]
    if len(batches) == 1:
        return batches[0]
    metadata = replace(
        batches[0],
        columns=pa.table({}),
        block=None,
        declared_levels=merge_declared_levels(batch.declared_levels for batch in batches),
        quoted_na_columns=frozenset().union(*(batch.quoted_na_columns for batch in batches)),
        **_merge_row_numbers(batches),
    )
    names = batches[0].columns.column_names
    slices = list(zip(*(batch.columns.columns for batch in batches), strict=True))[::-1]
    blocks = [batch.block for batch in batches]
    batches.clear()
    # Each column's slices are freed before the next column is built.
    columns = [_concatenate_column(slices.pop()) for _ in names]
    return replace(metadata, columns=pa.table(columns, names), block=_stack_blocks(blocks))


def merge_declared_levels(
    declarations: Iterable[Mapping[str, DeclaredLevels]],
) -> dict[str, DeclaredLevels]:
    """Return the declared levels of each column that any of several tables declares."""
    by_column: dict[str, dict[DeclaredLevels, None]] = {}
    for declaration in declarations:
        for name, declared in declaration.items():
            by_column.setdefault(name, {})[declared] = None
    return {name: _merge_level_orders(name, [*distinct]) for name, distinct in by_column.items()}


def _merge_level_orders(name: str, declarations: list[DeclaredLevels]) -> DeclaredLevels:
    rankings = [declared for declared in declarations if declared.ordered]
    if len(declarations := rankings or declarations) == 1:
        return declarations[0]
    sorter = TopologicalSorter({level: () for other in declarations for level in other.levels})
    for declared in declarations:
        for lower, higher in pairwise(declared.levels):
            sorter.add(higher, lower)
    try:
        return DeclaredLevels(tuple(sorter.static_order()), bool(rankings))
    except CycleError as error:
        if not rankings:
            return DeclaredLevels()
        raise InputError(
            f"Column {name!r} is an ordered category, but the files order its levels "
            f"{sorted(set(error.args[1]))} differently. Save them with the same categories."
        ) from None


def _merge_row_numbers(batches: Sequence[Table]) -> dict[str, Any]:
    """Return the `Table` fields that locate rows, with an offset per file to make them unique."""
    maxima: dict[str, int] = {}
    for batch in batches:
        for name, _, file_numbers in batch.group_rows_by_file():
            maxima[name] = max(maxima.get(name, 0), int(file_numbers.max()))
    if all(batch.row_numbers is None for batch in batches) and len(maxima) == 1:
        return {}
    offsets = dict(zip(maxima, np.cumsum([0, *maxima.values()]).tolist(), strict=False))
    numbers, start = np.empty(sum(map(len, batches)), np.int64), 0
    for batch in batches:
        for name, rows, file_numbers in batch.group_rows_by_file():
            numbers[start : start + len(batch)][rows] = file_numbers + offsets[name]
        start += len(batch)
    first, *others = offsets
    if not others:
        return {"row_numbers": numbers, "source": first, "file_offsets": ()}
    source = f"{first} and {others[0] if len(others) == 1 else f'{len(others):,} more files'}"
    return {"row_numbers": numbers, "source": source, "file_offsets": tuple(offsets.items())}


def _concatenate_column(slices: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    types = {cells.type for cells in slices if cells.null_count < len(cells)} or {slices[0].type}
    if pa.float64() in types and any(map(is_text, types)):
        numbers = [convert_to_numbers(cells) if is_text(cells.type) else cells for cells in slices]
        if all(cells is not None for cells in numbers):
            return _concatenate_column([pa.chunked_array(cells) for cells in numbers])
    common_type = _find_common_type(types)
    chunks = [chunk for cells in slices for chunk in _cast_column(cells, common_type).chunks]
    column = pa.chunked_array(chunks, common_type)
    return unify_dictionaries(column) if pa.types.is_dictionary(common_type) else column


def _find_common_type(types: set[pa.DataType]) -> pa.DataType:
    is_encoded, types = all(map(pa.types.is_dictionary, types)), set(map(get_value_type, types))
    if is_encoded:
        return pa.dictionary(pa.int32(), _find_common_type(types))
    if len(types) == 1:
        return types.pop()
    if all(pa.types.is_date(dtype) or pa.types.is_timestamp(dtype) for dtype in types):
        zones = {dtype.tz for dtype in types if pa.types.is_timestamp(dtype)}
        return pa.timestamp("us", zones.pop() if len(zones) == 1 else None)
    try:
        schemas = [pa.schema({"": pa.int8() if dtype == pa.bool_() else dtype}) for dtype in types]
        common_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()
    if pa.uint64() in types and pa.types.is_integer(common_type):
        return pa.string()  # No integer type spans both uint64 and negative values.
    return pa.float64() if pa.types.is_floating(common_type) else common_type


def _cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
    if column.type == data_type:
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), data_type)])
    if is_text(data_type) and pa.types.is_floating(column.type):
        # Arrow would format a whole float of 11 digits with an exponent.
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    return column.cast(data_type, safe=False)


def _stack_blocks(blocks: list[Any]) -> np.ndarray | Csr | None:
    """Stack `blocks` vertically and empty the list, so that no row is in memory twice."""
    if blocks[0] is None:
        return None
    if not any(isinstance(block, Csr) for block in blocks):
        return _concatenate_and_free(blocks)
    if not all(isinstance(block, Csr) for block in blocks):
        from scipy.sparse import csr_array

        blocks[:] = (b if isinstance(b, Csr) else Csr.from_scipy(csr_array(b)) for b in blocks)
    indptr = np.cumsum(np.concatenate([[0], *(np.diff(block.indptr) for block in blocks)]))
    width, indices = max(block.width for block in blocks), [block.indices for block in blocks]
    values = [np.ones(len(b.indices)) if b.values is None else b.values for b in blocks]
    blocks.clear()
    indptr = indptr.astype(np.int32) if indptr[-1] < 2**31 else indptr
    return Csr(indptr, _concatenate_and_free(indices), _concatenate_and_free(values), width)


def _concatenate_and_free(arrays: list[np.ndarray]) -> np.ndarray:
    stop = sum(map(len, arrays))
    result = np.empty((stop, *arrays[0].shape[1:]), np.result_type(*{a.dtype for a in arrays}))
    while arrays:
        start = stop - len(arrays[-1])
        result[start:stop], stop = arrays.pop(), start
        if len(arrays) % 16 == 15:
            pa.default_memory_pool().release_unused()
    return result
