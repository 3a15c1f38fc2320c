"""Arrow IPC files (Feather version 2), and IPC streams such as Hugging Face `datasets` saves."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from torchlogreg.data.formats.base import File, Format, report_arrow_errors
from torchlogreg.data.frames import from_batch
from torchlogreg.data.table import Table
from torchlogreg.data.vectors import sample_length_ranges

_FILE_MAGIC, _STREAM_MAGIC = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_BATCH_ROWS = 2**16


class FeatherFormat(Format):
    name = "an Arrow file"

    def recognises(self, path: Path, start: bytes) -> bool:
        return start.startswith((_FILE_MAGIC, _STREAM_MAGIC))

    def batches(self, file: File) -> Iterator[Table]:
        row_offset, lengths = 0, None
        for batch, _ in _read_record_batches(file):
            for start in range(0, len(batch), _BATCH_ROWS):
                lengths = sample_length_ranges(batch) if lengths is None else lengths
                rows = batch[start : start + _BATCH_ROWS]
                yield from_batch(rows, row_offset + start, file.name, lengths, file.options)
            row_offset += len(batch)

    def estimated_bytes(self, file: File) -> int:
        return next((int(batch.nbytes * count) for batch, count in _read_record_batches(file)), 0)


def _read_record_batches(file: File) -> Iterator[tuple[pa.RecordBatch, float]]:
    """Yield each record batch and the batch count, which for a stream is an estimate."""
    with report_arrow_errors(file, "Arrow"), pa.OSFile(str(file.path)) as stream:
        if stream.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
            reader = pa.ipc.open_file(stream)
            count = reader.num_record_batches
            batches = ((reader.get_batch(index), count) for index in range(count))
        else:
            stream.seek(0)
            batches = ((batch, file.size / stream.tell()) for batch in pa.ipc.open_stream(stream))
        for batch, count in batches:
            # Arrow trusts the offsets in a file, and an invalid offset would crash the process.
            batch.validate(full=True)
            yield batch, count


FORMAT = FeatherFormat()
