"""Stores for partitions: a list in memory, or a file that is memory-mapped one value at a time."""

import mmap
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torchlogreg.errors import InputError

_ALIGNMENT = 64


class MemoryStore:
    is_in_memory = True

    def store_values[T](self, values: Iterable[T]) -> Sequence[T]:
        return list(values)

    def derive_values[T](self, compute: Callable[[int], T], count: int) -> Sequence[T]:
        """Return `compute(index)` for each index. A `DiskStore` recomputes it on every access."""
        return [compute(index) for index in range(count)]

    def detach_value[T](self, value: T) -> T:
        """Return `value` without any reference to a memory-mapped partition."""
        return value


@dataclass
class _LazySequence[T](Sequence[T]):
    compute: Callable[[int], T]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.compute(range(self.length)[index])

    def __iter__(self) -> Iterator[T]:
        return map(self.compute, range(self.length))


@dataclass(frozen=True)
class DiskStore(MemoryStore):
    """Uses unnamed files in `directory`, which the system frees however the process exits."""

    directory: Path
    # Whether an OSError becomes an InputError that names data.cache_dir.
    translates_errors: bool = True
    is_in_memory = False

    def store_values[T](self, values: Iterable[T]) -> Sequence[T]:
        with self._translate_errors():
            file = tempfile.TemporaryFile(dir=self.directory, buffering=0)  # noqa: SIM115
        records: list[_Record] = []
        stored: _LazySequence[T] = _LazySequence(lambda index: records[index].read(file), 0)
        weakref.finalize(stored, file.close)
        for value in values:
            with self._translate_errors():
                records.append(_Record.write(file, value))
        stored.length = len(records)
        return stored

    def derive_values[T](self, compute: Callable[[int], T], count: int) -> Sequence[T]:
        return _LazySequence(compute, count)

    def detach_value[T](self, value: T) -> T:
        # A view or an Arrow dictionary would keep its whole partition mapped.
        return pickle.loads(pickle.dumps(value, 4))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self.translates_errors:
                raise
            raise InputError(
                f"The rows cannot be cached in {self.directory}: {error.strerror}. "
                "Set data.cache_dir to a directory with more free space."
            ) from error


@dataclass(frozen=True)
class _Record:
    """One value's byte ranges: a pickle that only this process reads, then its raw arrays."""

    offset: int
    byte_ranges: list[slice]

    @classmethod
    def write(cls, file: IO[bytes], value: object) -> "_Record":
        buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(value, 5, buffer_callback=buffers.append)
        offset = file.seek(-file.tell() % mmap.ALLOCATIONGRANULARITY, 1)
        byte_ranges = []
        for data in (memoryview(header), *(buffer.raw() for buffer in buffers)):
            # An empty buffer is not padded, since the padding could lie past the end of the file.
            start = file.seek(-file.tell() % _ALIGNMENT if len(data) else 0, 1) - offset
            byte_ranges.append(slice(start, start + len(data)))
            while len(data):
                data = data[file.write(data) :]
        return cls(offset, byte_ranges)

    def read(self, file: IO[bytes]) -> Any:
        """Memory-map the value. Its pages are unmapped when the value is freed."""
        size = self.byte_ranges[-1].stop
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=self.offset)
        header, *buffers = (memoryview(mapping)[byte_range] for byte_range in self.byte_ranges)
        return pickle.loads(header, buffers=buffers)
