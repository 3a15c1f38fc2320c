"""A process that imports matplotlib while the command imports torch, and then draws its plots."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_connection: Connection | None = None


class PlotTask(NamedTuple):
    """A call of `function` in `module` of this package, which the caller need not import."""

    module: str
    function: str
    arguments: tuple[Any, ...]

    def draw_plot(self) -> None:
        getattr(import_module(f"{__package__}.{self.module}"), self.function)(*self.arguments)


@contextmanager
def start_plot_worker() -> Iterator[None]:
    """Run a worker for the first `draw_concurrently` in the block, on Linux with several cores."""
    global _connection
    # A fork copies no threads. NumPy, which torch and pyarrow import, starts native ones.
    has_threads = "numpy" in sys.modules or threading.active_count() > 1
    if sys.platform != "linux" or has_threads or len(os.sched_getaffinity(0)) < 2:
        yield
        return
    connection, worker_connection = multiprocessing.Pipe()
    worker = None
    with worker_connection, suppress(OSError):
        worker = _fork_process(_serve_tasks, worker_connection, connection)
        _connection = connection
    try:
        yield
    finally:
        _connection = None
        connection.close()
        if worker:
            worker.join()


@contextmanager
def draw_concurrently(tasks: Sequence[PlotTask]) -> Iterator[None]:
    """Have the worker draw `tasks` during the block, then draw those that it has not completed.

    So every error and warning is raised in this process. The tasks must not need torch.
    """
    global _connection
    connection, _connection, completed = _connection, None, []
    if connection:
        with suppress(OSError):
            connection.send(tasks)
    try:
        yield
    finally:
        if connection:
            with suppress(OSError, EOFError):
                completed = connection.recv()
    for index, task in enumerate(tasks):
        if index not in completed:
            task.draw_plot()


def _fork_process(function: Callable[..., None], *arguments: Any) -> Any:
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def _serve_tasks(connection: Connection, parent_connection: Connection) -> None:
    """Draw one list of tasks, and reply with the indexes of those that succeeded."""
    # The parent handles signals. When it exits, its end of the pipe closes and `recv` raises.
    parent_connection.close()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    for descriptor in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # Drawing needs no BLAS threads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import_module(f"{__package__}.evaluation")
    import_module(f"{__package__}.canvas").load_fonts()
    tasks = connection.recv()
    processes = [_fork_process(_draw_or_exit, task) for task in tasks]
    for process in processes:
        process.join()
    connection.send([index for index, process in enumerate(processes) if process.exitcode == 0])


def _draw_or_exit(task: PlotTask) -> None:
    with warnings.catch_warnings(record=True) as caught:
        task.draw_plot()
    sys.exit(bool(caught))
