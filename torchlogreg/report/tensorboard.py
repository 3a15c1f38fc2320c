"""Logging of the training history as TensorBoard scalars."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchlogreg.errors import InputError
from torchlogreg.report.progress import Callback
from torchlogreg.runtime.distributed import get_process_group


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError(
            "report.tensorboard=true needs TensorBoard, which is not installed. "
            'Run pip install "torchlogreg[tensorboard]", or leave the key out.'
        )


@contextmanager
def tensorboard_log(log_directory: Path) -> Iterator[Callback]:
    """Yield a trainer callback that logs each column of history.csv against the epoch.

    A resumed fit replays its history from the first epoch, replacing the log in `log_directory`.
    """
    require_tensorboard()
    if not get_process_group().is_rank_zero:
        yield lambda record, limit: None
        return

    # Not SummaryWriter, whose background thread prints a traceback when the disk is full.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = log_directory / f"events.out.tfevents.{time.time_ns()}.torchlogreg"

    def append_event(event: Any) -> None:
        try:
            with path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error

    def log_record(record: dict[str, Any], limit: int) -> None:
        if record["epoch"] == 1:
            log_directory.mkdir(parents=True, exist_ok=True)
            for old_path in log_directory.glob("events.out.tfevents.*.torchlogreg"):
                old_path.unlink()
            append_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        event = Event(wall_time=time.time(), step=record["epoch"])
        for name, value in record.items():
            if name != "epoch" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        append_event(event)

    yield log_record
