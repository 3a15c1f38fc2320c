"""A thread pool for serial kernels, and control of torch's thread count and default device.

numba's own `parallel=True` resets torch's thread count and kills forked children.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import cache, partial, wraps
from itertools import takewhile
from typing import Any

import torch

# Waking a thread costs about as much as this many multiply-adds in a kernel.
_WORK_PER_THREAD = 10_000_000

_lock = threading.Lock()
_running_fits = 0
_torch_threads = 1
_is_forked = False


class _ThreadState(threading.local):
    is_in_fit = False


_thread_state = _ThreadState()


def _reset_after_fork() -> None:
    """Reset the state: only the forking thread survives to release `_lock` or finish a fit."""
    global _lock, _running_fits, _is_forked
    _lock, _running_fits, _is_forked = threading.Lock(), int(_thread_state.is_in_fit), True


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(after_in_child=_reset_after_fork)


def is_forked() -> bool:
    """Return whether torch's OpenMP pool may have lost its threads, so that using it would hang."""
    return _is_forked


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per process, since a forked child inherits a pool but not its threads."""
    return ThreadPoolExecutor(os.cpu_count(), "torchlogreg")


def get_thread_count() -> int:
    """Return the user's torch thread count, even while a fit has reduced it to 1."""
    return _torch_threads if _running_fits else torch.get_num_threads()


@contextmanager
def use_torch_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def reserve_kernel_threads() -> Iterator[None]:
    """Limit torch to one thread: its idle workers spin, and would starve the kernels' pool."""
    global _running_fits, _torch_threads
    if _thread_state.is_in_fit:
        yield
        return
    with _lock:
        _thread_state.is_in_fit = True
        _torch_threads = get_thread_count()
        _running_fits += 1
        # A thread copies the process's setting on its first query, so query before setting it.
        torch.get_num_threads()
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_torch_threads)
            _running_fits -= 1
            _thread_state.is_in_fit = False


def run_in_parallel[T](
    task: Callable[[int, int, int], T], count: int, multiply_add_count: float
) -> list[T]:
    """Run `task(shard, start, stop)` on equal shards of `range(count)`, in threads if it is large.

    The shards are fixed and their results are in order, so sums are bitwise reproducible.
    """
    shard_count = max(1, min(get_thread_count(), int(multiply_add_count / _WORK_PER_THREAD), count))
    if shard_count == 1:
        return [task(0, 0, count)]
    boundaries = [count * shard // shard_count for shard in range(shard_count + 1)]
    pool = _get_pool(os.getpid())
    futures = [
        pool.submit(task, s, boundaries[s], boundaries[s + 1]) for s in range(1, shard_count)
    ]
    return [task(0, 0, boundaries[1]), *(future.result() for future in futures)]


def prefetch_in_threads[K, T](
    streams: Iterable[tuple[K, Iterable[T]]], thread_count: int
) -> Generator[tuple[K, Iterable[T]], None, None]:
    """Yield each key with its items, which up to `thread_count` threads compute in advance.

    `streams` itself is iterated in the calling thread. Closing the generator stops the threads.
    """
    if thread_count == 1:
        yield from streams
        return
    pending: deque[tuple[K, Future[list[T]]]] = deque()
    is_closed = False
    # The kernels' own pool must stay free for the shards that these threads submit.
    with ThreadPoolExecutor(thread_count, "torchlogreg-prefetch") as pool:
        try:
            for key, items in streams:
                collect: Any = partial(list, takewhile(lambda _: not is_closed, items))
                pending.append((key, pool.submit(copy_context().run, collect)))
                if len(pending) > thread_count:
                    yield pending[0][0], pending.popleft()[1].result()
            while pending:
                yield pending[0][0], pending.popleft()[1].result()
        finally:
            is_closed = True


def isolate_torch_state[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with the CPU as the default device and, after a fork, on one torch thread."""

    @wraps(function)
    def run_isolated(*args: P.args, **kwargs: P.kwargs) -> T:
        with ExitStack() as stack:
            # A device context slows every torch call, so it is entered only where it is needed.
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            if is_forked():
                stack.enter_context(reserve_kernel_threads())
            return function(*args, **kwargs)

    return run_isolated
