"""The entry points that read files: as one table, in batches, or as one rank's partitions.

`FileSet` finds the files, and their `Format` parses them into batches. `compact_batches` reduces
the memory of text columns, and `unify_schemas` gives all batches the same columns.
"""

import warnings
from collections.abc import Collection, Iterator
from itertools import chain

import pyarrow as pa

from torchlogreg.data.batches import concatenate_tables, drain_list, merge_batches, split_batches
from torchlogreg.data.compaction import compact_batches
from torchlogreg.data.file_set import FileSet, Gather
from torchlogreg.data.formats.libsvm import IndexConverter, LibsvmBatch
from torchlogreg.data.options import DataPath, Layout, ReadOptions
from torchlogreg.data.schema import ColumnAligner, get_schema, make_no_rows_error, unify_schemas
from torchlogreg.data.table import Table
from torchlogreg.runtime.disk_cache import MemoryStore
from torchlogreg.runtime.distributed import ProcessGroup
from torchlogreg.runtime.partitions import Partitions

DEFAULT_OPTIONS = ReadOptions()
PARTITION_BYTES = 2**25
# In smaller files numbers stay text, which costs little and lets messages quote them.
LARGE_FILE_BYTES = 2**23


def read_table(
    path: DataPath,
    options: ReadOptions = DEFAULT_OPTIONS,
    layout: Layout | None = None,
    as_text: Collection[str] = (),
) -> tuple[Table, Layout]:
    """Return all rows of a file, glob pattern or directory, and the layout for related files.

    `layout` is that of the training data. The columns in `as_text` are never converted to numbers.
    """
    files = FileSet.from_path(path, options, layout)
    text_columns = as_text if files.size >= LARGE_FILE_BYTES else None
    batches = list(compact_batches(files.read_batches(), text_columns, options.decimal_comma))
    converter, layout = unify_schemas(list(map(get_schema, batches)), path, options, layout)
    table = concatenate_tables(converter.convert_batches(drain_list(batches)))
    # Otherwise Arrow retains the parsers' memory, which NumPy cannot use.
    pa.default_memory_pool().release_unused()
    return table, layout


def read_batches(
    path: DataPath, options: ReadOptions = DEFAULT_OPTIONS, layout: Layout | None = None
) -> Iterator[Table]:
    """Yield the rows of `read_table` a few megabytes at a time, with all text unconverted."""
    batches = compact_batches(FileSet.from_path(path, options, layout).read_batches(), None)
    if (first := next(batches, None)) is None:
        raise make_no_rows_error(path)
    converter = (
        IndexConverter.from_options(options, layout)
        if isinstance(first, LibsvmBatch)
        else ColumnAligner(tuple(first.columns.column_names), first.named)
    )
    batches = converter.convert_batches(chain(drain_list([first]), batches))
    del first
    yield from batches


def read_share(
    path: DataPath,
    options: ReadOptions = DEFAULT_OPTIONS,
    layout: Layout | None = None,
    rank: int = 0,
    rank_count: int = 1,
    gather: Gather = lambda value: [value],
    as_text: Collection[str] = (),
) -> Iterator[Table]:
    """Return the rows of `rank` in tables of about `PARTITION_BYTES`, before `unify_schemas`.

    `gather` is called once, before this returns. An earlier InputError is raised on every rank.
    """
    batches = FileSet.from_path(path, options, layout).read_share(rank, rank_count, gather)
    batches = split_batches(batches, PARTITION_BYTES)
    return merge_batches(compact_batches(batches, as_text, options.decimal_comma), PARTITION_BYTES)


def read_partitions(
    path: DataPath,
    options: ReadOptions,
    layout: Layout | None,
    as_text: Collection[str],
    store: MemoryStore,
    group: ProcessGroup,
) -> tuple[Partitions[Table], Layout]:
    """Return the result of `read_table`, with this rank's rows as partitions in `store`."""
    share = read_share(path, options, layout, group.rank, group.size, group.all_gather, as_text)
    partitions = Partitions.from_iterable(share, store, group)
    schemas = partitions.gather(get_schema) if partitions.row_count else []
    converter, layout = unify_schemas(schemas, path, options, layout)
    return partitions.map(converter.convert_batch), layout


def partition_table(table: Table, store: MemoryStore, group: ProcessGroup) -> Partitions[Table]:
    """Return this rank's rows of `table`, which every rank has, as partitions in `store`."""
    start, stop = (len(table) * rank // group.size for rank in (group.rank, group.rank + 1))
    batches = split_batches(
        [table.slice_rows(start, stop)] if stop > start else [], PARTITION_BYTES
    )
    return Partitions.from_iterable(merge_batches(batches, PARTITION_BYTES), store, group)


def estimate_table_bytes(path: DataPath, options: ReadOptions = DEFAULT_OPTIONS) -> int:
    """Estimate the memory of the result of `read_table` from the first rows of a few files."""
    # Reading the rows will issue the same warnings.
    with warnings.catch_warnings(action="ignore"):
        return FileSet.from_path(path, options, None).estimate_bytes()
