"""Parallel processing of batches. Arrow and NumPy release the GIL while they compute."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import pyarrow as pa

# The one thread that reads the file cannot supply more workers than this.
_MAX_THREADS = 8


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order, prefetching one item per thread to bound the memory."""
    thread_count, items = min(pa.cpu_count(), _MAX_THREADS), iter(items)
    yield from map(function, islice(items, 1 if thread_count > 1 else None))
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
