"""The read stage: a file, a built-in data set or a frame as tables, in memory or cached on disk."""

import logging
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import comb
from pathlib import Path
from typing import Any

from torchlogreg.data import builtin
from torchlogreg.data.file_set import find_data_files
from torchlogreg.data.layout.subtotals import TrainingHints
from torchlogreg.data.options import Layout, ReadOptions
from torchlogreg.data.read import (
    estimate_table_bytes,
    partition_table,
    read_batches,
    read_partitions,
    read_table,
)
from torchlogreg.data.table import Table
from torchlogreg.runtime.disk_cache import DiskStore, MemoryStore
from torchlogreg.runtime.distributed import LaunchInfo, get_process_group
from torchlogreg.runtime.memory import get_available_bytes
from torchlogreg.runtime.partitions import MEMORY_STORE, Partitions

log = logging.getLogger(__name__)

BUILTIN_LOADERS: dict[str, Callable[..., Table]] = {
    "digits": builtin.load_digits,
    "iris": builtin.load_iris,
    "testSet": builtin.load_test_set,
    "make_classification": builtin.make_classification,
}
# Peak memory over table size: the table, its design matrix, a fold's copy, and per-row vectors.
_COPY_COUNT = 4
# The assumed upper bound of a table's size in memory over its file's size.
_MAX_EXPANSION = 256
_SMALL_FILE_BYTES = 2**21


@dataclass(frozen=True)
class Tables:
    train: Table | Partitions[Table]
    test: Table | Partitions[Table] | None
    layout: Layout | None
    validation: Table | Partitions[Table] | None = None


@dataclass(frozen=True)
class DataSource:
    """The locations of the training, validation and test rows, and the options for reading them."""

    # A path, a key of `BUILTIN_LOADERS`, or a table in memory.
    train: Path | str | Table
    test_path: Path | None = None
    read_options: ReadOptions = ReadOptions()
    loader_arguments: dict[str, Any] = field(default_factory=dict)
    # Columns that are read as text even if they parse as numbers.
    text_columns: tuple[str, ...] = ()
    # None streams only if the rows would not fit in memory at polynomial `degree`.
    stream: bool | None = None
    cache_directory: Path | None = None
    degree: int = 1
    validation_path: Path | None = None
    # The label files by config key, such as `test_labels_path`, and the columns to take from them.
    label_paths: Mapping[str, Path] = field(default_factory=dict)
    label_columns: Sequence[str] = ()

    def read_tables(self) -> Tables:
        """Read the training and test rows, as `Partitions` if streamed or on several ranks."""
        store, group = self._choose_store(), get_process_group()
        is_single_partition = store is MEMORY_STORE and group.size == 1

        def read_file(path: Path, layout: Layout | None, *texts: str) -> tuple[Any, Layout | None]:
            arguments = path, self.read_options, layout, (*self.text_columns, *texts)
            if is_single_partition:
                return read_table(*arguments)
            return read_partitions(*arguments, store, group)

        if isinstance(self.train, Path):
            train, layout = read_file(self.train, None)
        else:
            if isinstance(self.train, str):
                table, layout = BUILTIN_LOADERS[self.train](**self.loader_arguments), None
            else:
                table, layout = self.train, Layout(tuple(self.train.columns.column_names))
            train = table if is_single_partition else partition_table(table, store, group)
        train, layout = self._join_labels("labels_path", train, layout)
        if self.test_path is None and self.validation_path is None:
            return Tables(train, None, layout)
        tables = Partitions.from_value(train, len(train)) if is_single_partition else train
        hints = tables.map_reduce(TrainingHints.from_table, TrainingHints.merge_hints)

        def read_held_out(path: Path | None, labels_key: str) -> Any:
            rows = path and read_file(path, hints.extend_layout(layout), *hints.text_columns)
            return rows and self._join_labels(labels_key, *rows)[0]

        validation = read_held_out(self.validation_path, "validation_labels_path")
        return Tables(train, read_held_out(self.test_path, "test_labels_path"), layout, validation)

    def _join_labels(self, key: str, rows: Any, layout: Layout | None) -> tuple[Any, Layout | None]:
        if (path := self.label_paths.get(key)) is None:
            return rows, layout
        from torchlogreg.data.labels import LabelFile

        row_count = rows.row_count if isinstance(rows, Partitions) else len(rows)
        labels = LabelFile.read_file(f"data.{key}", path, row_count, self.label_columns)
        return labels.join_rows(rows, layout or Layout())

    def _choose_store(self) -> MemoryStore:
        if (stream := self.stream) is None:
            stream = any(get_process_group().run_and_gather(self._exceeds_memory))
        if not stream:
            return MEMORY_STORE
        directory = self.cache_directory or _get_default_cache_directory()
        log.info("The rows are streamed from a cache in %s", directory)
        return DiskStore(directory)

    def _exceeds_memory(self) -> bool:
        sources = self.train, self.test_path, self.validation_path
        paths = [path for path in sources if isinstance(path, Path)]
        file_bytes = sum(file.stat().st_size for path in paths for file in find_data_files(path))
        # This bound needs no read of the files' first rows.
        if not paths or (self.degree == 1 and _fits_at_any_expansion(file_bytes)):
            return False
        options = self.read_options
        required_bytes = _COPY_COUNT * sum(estimate_table_bytes(path, options) for path in paths)
        if self.degree > 1:
            width = max(1, next(read_batches(paths[0], options)).columns.num_columns)
            required_bytes += required_bytes // 2 * (comb(width + self.degree, width) // width)
        # The ranks on one machine share its memory.
        launch = LaunchInfo.from_environment()
        local_fraction = launch.local_size / launch.size if launch else 1
        return required_bytes * local_fraction > get_available_bytes()


def get_column_names(table: Table) -> set[str]:
    return {*table.columns.column_names, *(table.block_names or ()), *table.aliases}


def resolve_column_list(names: Sequence[str], available: set[str]) -> Sequence[str]:
    """Return the columns that `[id]` or `a,b` means. A name in `available` takes precedence."""
    if len(names) != 1 or names[0] in available:
        return names
    if (bracketed := f"[{names[0]}]") in available:
        return (bracketed,)
    items = [item.strip() for item in names[0].split(",")]
    return items if available.issuperset(items) else names


def _fits_at_any_expansion(file_bytes: int) -> bool:
    upper_bound = file_bytes * _MAX_EXPANSION * _COPY_COUNT
    return file_bytes < _SMALL_FILE_BYTES or upper_bound < get_available_bytes()


def _get_default_cache_directory() -> Path:
    """Return /var/tmp unless TMPDIR is set, because /tmp is often a memory file system."""
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return Path("/var/tmp")
    return Path(tempfile.gettempdir())
