"""The interface of a file format, and the functions that several formats share."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from torchlogreg.data.compaction import compact_batches
from torchlogreg.data.options import EmptyFileError, Layout, ReadOptions
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError

ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class File:
    path: Path
    # For messages: the path relative to the directory or glob root.
    name: str
    size: int
    options: ReadOptions
    layout: Layout | None

    def make_empty_error(self) -> EmptyFileError:
        location = " below data.skiprows" if self.options.skiprows else ""
        return EmptyFileError(f"{self.name} is empty{location}.")


class Format(ABC):
    name: ClassVar[str]
    # Whether directory names such as year=2024 become columns.
    supports_hive: ClassVar[bool] = True

    @abstractmethod
    def recognises(self, path: Path, start: bytes) -> bool:
        """Return whether the file, whose first 16 bytes are `start`, has this format."""

    @abstractmethod
    def batches(self, file: File) -> Iterable[Table]:
        """Return all rows in order, in tables with `file.name` as their source."""

    def share(self, file: File, span: range, surveys: Sequence[Any]) -> Iterable[Table]:
        """Return the rows of the rank that owns the bytes `span`: by default, all or none."""
        return self.batches(file) if file.size // 2 in span else ()

    def survey(self, file: File, span: range) -> Any:
        """Return this rank's element of the `surveys` for `share`. It must not raise InputError."""
        return None

    def read_layout(self, file: File) -> Layout | None:
        """Return the layout of the first of several files, if it is needed to read the others."""
        return None

    def estimated_bytes(self, file: File) -> int:
        """Estimate the memory of all rows, without reading them."""
        return file.size


@contextmanager
def report_arrow_errors(file: File, format_name: str) -> Iterator[None]:
    """Convert Arrow and I/O errors, except out-of-memory errors, to an InputError."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        reason = str(error).splitlines()[0]
        message = f"{file.name} is a damaged {format_name} file ({reason}). Copy it again."
        raise InputError(message) from None


def estimate_row_bytes(batches: Iterable[Table]) -> float:
    """Return the mean bytes per row of the first batch after compaction."""
    first = next(compact_batches(batches, ()), None)
    return first.nbytes / len(first) if first else 0


def list_zip_members(path: Path) -> dict[str, int]:
    """Return the uncompressed size of each member of a zip archive, by name."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {member.filename: member.file_size for member in archive.infolist()}
    except zipfile.BadZipFile:
        raise InputError(f"{path.name} is damaged or truncated. Copy it again.") from None
