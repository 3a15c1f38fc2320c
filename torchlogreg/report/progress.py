"""A progress bar for the trainer loop."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchlogreg.runtime.distributed import get_process_group

Callback = Callable[[dict[str, Any], int], None]


@contextmanager
def show_progress_bar() -> Iterator[Callback]:
    """Yield a trainer callback that draws a transient progress bar if stderr is a terminal."""
    if not (get_process_group().is_rank_zero and sys.stderr.isatty()):
        yield lambda record, limit: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = "Fitting", BarColumn(), MofNCompleteColumn(), "{task.description}"
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task("", total=None)

        def update_progress(record: dict[str, Any], limit: int) -> None:
            metrics = "  ".join(
                f"{name} {record[name]:.4f}"
                for name in ("loss", "accuracy", "validation_loss")
                if record.get(name) is not None
            )
            progress.update(task, completed=record["epoch"], total=limit, description=metrics)

        yield update_progress
