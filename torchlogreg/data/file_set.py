"""The files that a path, glob pattern or directory denotes, read as one sequence of rows."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from torchlogreg.data.arrow import from_strings, take_rows
from torchlogreg.data.column_names import fold_name
from torchlogreg.data.formats import detect_format
from torchlogreg.data.formats.base import File, Format
from torchlogreg.data.options import DataPath, EmptyFileError, Layout, ReadOptions
from torchlogreg.data.schema import check_compatible, get_schema
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.matrix.design import Csr

# Takes this rank's value, and returns the values of all ranks in rank order.
type Gather = Callable[[Any], list[Any]]

_SAMPLED_FILE_COUNT = 3


@dataclass(frozen=True)
class FileSet:
    """Files of one format, in the order of their rows."""

    format: Format
    files: Sequence[File]

    @classmethod
    def from_path(cls, path: DataPath, options: ReadOptions, layout: Layout | None) -> "FileSet":
        formats = {match: detect_format(match) for match in find_data_files(path)}
        if layout and layout.rules_version < options.rules_version:
            options = replace(options, rules_version=layout.rules_version)
        files, root = [], _get_root(path)
        for path in formats:
            name = path.name if path == root else path.relative_to(root).as_posix()
            file_layout = _drop_hive_columns(layout, name)
            files.append(File(path, name, path.stat().st_size, options, file_layout))
        files = [file for file in files if file.size] or files[:1]
        format = formats[files[0].path]
        if other := next((file for file in files if formats[file.path] is not format), None):
            raise InputError(
                f"{other.name} is {formats[other.path].name}, but {files[0].name} is "
                f"{format.name}. Select files of one format with a pattern, such as "
                "data.path='parts/*.csv'."
            )
        return cls(format, files)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def read_batches(self) -> Iterator[Table]:
        return self.read_share(0, 1, lambda value: [value])

    def read_share(self, rank: int, rank_count: int, gather: Gather) -> Iterator[Table]:
        """Split all bytes into `rank_count` equal ranges, and return the rows of range `rank`."""
        # An empty file counts as one byte, so that some rank reads and reports it.
        sizes = [max(file.size, 1) for file in self.files]
        start, stop = (sum(sizes) * index // rank_count for index in (rank, rank + 1))
        spans = {
            index: span
            for index, offset in enumerate(accumulate([0, *sizes[:-1]]))
            if (span := range(max(start - offset, 0), min(stop - offset, sizes[index])))
        }
        split = [index for index, span in spans.items() if len(span) < sizes[index]]
        surveys = gather({i: self.format.survey(self.files[i], spans[i]) for i in split})

        def read_file(index: int, file: File) -> Iterable[Table]:
            if index not in split:
                return self.format.batches(file)
            file_surveys = [by_file[index] for by_file in surveys if index in by_file]
            return self.format.share(file, spans[index], file_surveys)

        return self._read_files(spans, read_file)

    def estimate_bytes(self) -> int:
        """Extrapolate the memory of all rows from the largest files."""
        disk_bytes = memory_bytes = 0
        for file in sorted(self.files, key=lambda file: file.size)[-_SAMPLED_FILE_COUNT:]:
            with suppress(InputError):  # Reading the rows will report the error.
                memory_bytes += self.format.estimated_bytes(file)
                disk_bytes += file.size
        return memory_bytes * self.size // disk_bytes if disk_bytes else self.size

    def _read_files(
        self, indexes: Iterable[int], read_file: Callable[[int, File], Iterable[Table]]
    ) -> Iterator[Table]:
        first_index, layout = self._read_first_layout()
        has_several_files, first_schema = len(self.files) > 1, None
        for index in indexes:
            file = self.files[index]
            file = replace(file, layout=layout) if layout and index > first_index else file
            hive_values = _parse_hive_values(file.name) if self.format.supports_hive else {}
            with suppress(*[EmptyFileError] * has_several_files):
                for batch_index, batch in enumerate(filter(len, read_file(index, file))):
                    batch = _add_hive_columns(batch, hive_values)
                    if has_several_files and batch_index == 0:
                        # Fail before the remaining files are read.
                        first_schema = first_schema or get_schema(batch)
                        check_compatible(first_schema, get_schema(batch))
                    yield batch

    def _read_first_layout(self) -> tuple[int, Layout | None]:
        """Return the index and layout of the first non-empty file, by which the rest are read."""
        if len(self.files) > 1 and self.files[0].layout is None:
            for index, file in enumerate(self.files):
                with suppress(EmptyFileError):
                    return index, self.format.read_layout(file)
        return 0, None


def find_data_files(path: DataPath) -> list[Path]:
    """Return the sorted files that `path` denotes. An existing `d[1].csv` is not a pattern."""
    path = Path(path).expanduser()
    if path.is_file():
        return [path]
    root = _get_root(path)
    if path == root and not path.is_dir():
        problem = "is not a file" if os.path.lexists(path) else "does not exist"
        raise InputError(f"{path.absolute()} {problem}. Check the path.")
    matches: set[Path] = set()
    for match in _expand_glob(root, path.relative_to(root)):
        matches.update(_expand_glob(match, Path("**")) if match.is_dir() else [match])
    if files := sorted(match for match in matches if not match.is_dir()):
        return files
    if path == root:
        raise InputError(f"{path.absolute()} is not a file, and contains no data files. Name one.")
    raise InputError(f"{path.absolute()} does not exist and matches no file. Check the path.")


def _get_root(path: DataPath) -> Path:
    """Return the longest prefix of `path` that is not a glob pattern."""
    path = Path(path).expanduser()
    existing = next(part for part in (path, *path.parents) if part == part.parent or part.exists())
    rest = path.relative_to(existing).parts
    return existing.joinpath(*takewhile(lambda part: not glob.has_magic(part), rest))


def _expand_glob(directory: Path, pattern: Path) -> list[Path]:
    """Return the matches, without `_SUCCESS` or Excel's `~$` locks unless `pattern` starts so."""
    initials = {part[0] for part in pattern.parts}
    ignored = tuple(prefix for prefix in ("_", "~$") if prefix[0] not in initials)
    # Unlike Path.glob, this skips hidden files.
    matches = map(Path, glob.iglob(str(pattern), root_dir=directory, recursive=True))  # noqa: PTH207
    return [directory / m for m in matches if not any(part.startswith(ignored) for part in m.parts)]


def _parse_hive_values(file_name: str) -> dict[str, str]:
    """Return the values that Spark and Hive store in directory names, as in `year=2024/part-0`."""
    pairs = (directory.partition("=") for directory in Path(file_name).parts[:-1])
    return {
        unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, separator, value in pairs
        if key and separator
    }


def _drop_hive_columns(layout: Layout | None, file_name: str) -> Layout | None:
    if layout is None or not (values := _parse_hive_values(file_name)):
        return layout
    return replace(layout, columns=tuple(name for name in layout.columns if name not in values))


def _add_hive_columns(batch: Table, values: dict[str, str]) -> Table:
    """Prepend a constant column for each of `values`; the last column is the default target."""
    if not values or isinstance(batch.block, Csr):
        return batch
    columns, zeros = batch.columns, np.zeros(len(batch), np.int8)
    stored_names = set(map(fold_name, columns.column_names))
    for name, value in reversed(values.items()):
        if fold_name(name) not in stored_names:
            columns = columns.add_column(0, name, take_rows(from_strings([value]), zeros))
    return replace(batch, columns=columns)
