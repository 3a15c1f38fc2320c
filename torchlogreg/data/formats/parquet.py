"""Parquet files, read a few pages at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchlogreg.data import vectors
from torchlogreg.data.formats.base import File, Format, estimate_row_bytes, report_arrow_errors
from torchlogreg.data.frames import from_batch
from torchlogreg.data.options import check_column_count
from torchlogreg.data.table import Table

BATCH_CELLS = 2**21
_BATCH_BYTES = 2**24
# Without a buffer, Arrow loads each column of a row group whole, and a file may be one group.
_BUFFER_BYTES = 2**16


class ParquetFormat(Format):
    name = "Parquet"

    def recognises(self, path: Path, start: bytes) -> bool:
        # A page header or the footer follows, so a CSV whose first column is PAR1 stays text.
        return start.startswith(b"PAR1") and start[4:5] not in (b",", b";", b"\t", b"|", b" ")

    def batches(self, file: File) -> Iterator[Table]:
        return self.share(file, range(file.size), ())

    def share(self, file: File, span: range, surveys: Sequence[Any]) -> Iterator[Table]:
        with _open_parquet(file) as reader:
            row_count = reader.metadata.num_rows
            start, stop = (row_count * offset // file.size for offset in (span.start, span.stop))
            lengths, group_stop = _sample_length_ranges(reader), 0
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                row, group_stop = group_stop, group_stop + group.num_rows
                if max(row, start) >= min(group_stop, stop):
                    continue
                for batch in reader.iter_batches(_choose_batch_size(group), [index]):
                    if len(rows := batch[max(start - row, 0) : stop - row]):
                        yield from_batch(rows, max(row, start), file.name, lengths, file.options)
                    if (row := row + len(batch)) >= stop:
                        break

    def estimated_bytes(self, file: File) -> int:
        with _open_parquet(file) as reader:
            return int(reader.metadata.num_rows * estimate_row_bytes(self.batches(file)))


FORMAT = ParquetFormat()


def _sample_length_ranges(reader: Any) -> vectors.LengthRanges:
    """Return the list lengths in the file's first rows, so that all batches and ranks agree."""
    names = [field.name for field in reader.schema_arrow if vectors.is_numeric_list(field.type)]
    batches = reader.iter_batches(vectors.LENGTH_SAMPLE_ROWS, columns=names) if names else ()
    return next(map(vectors.sample_length_ranges, batches), {})


def _choose_batch_size(group: Any) -> int:
    """Return the rows per batch: fewer for long cells, as a string array holds at most 2 GB."""
    byte_limit = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
    return max(min(BATCH_CELLS // max(group.num_columns, 1), byte_limit, 2**17), 1)


@contextmanager
def _open_parquet(file: File) -> Iterator[Any]:
    from pyarrow import parquet

    with report_arrow_errors(file, "Parquet"), file.path.open("rb") as stream:
        reader = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        check_column_count(len(reader.schema_arrow), file.name)
        yield reader
