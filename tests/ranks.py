"""Ranks as threads of one process, which start much faster than torchrun's processes."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

from torchlogreg.runtime.partitions import add_tuples
from torchlogreg.runtime.torch_group import DistributedGroup


class _ThreadGroup(DistributedGroup):
    """Runs one rank at a time, since warning filters and torch's settings are process-wide."""

    def __init__(self, rank, size, barrier, payloads, lock):
        self.rank, self.size, self.barrier, self.payloads, self.lock = (
            rank,
            size,
            barrier,
            payloads,
            lock,
        )

    def all_gather(self, value):
        self.payloads[self.rank] = pickle.dumps(value)
        self.lock.release()
        try:
            self.barrier.wait()
            values = list(self.payloads)
            self.barrier.wait()
        finally:
            self.lock.acquire()
        return [pickle.loads(value) for value in values]

    def all_reduce(self, values):
        return reduce(add_tuples, self.all_gather(values))


def run_on_ranks(rank_count, function):
    """Return `function(group)` for each rank. Mismatched collective calls raise an error."""
    shared = threading.Barrier(rank_count, timeout=30), [None] * rank_count, threading.Lock()

    def run_rank(rank):
        try:
            with shared[2]:
                return function(_ThreadGroup(rank, rank_count, *shared))
        except BaseException:
            shared[0].abort()
            raise

    with ThreadPoolExecutor(rank_count) as pool:
        futures = [pool.submit(run_rank, rank) for rank in range(rank_count)]
    for error in filter(None, (future.exception() for future in futures)):
        if not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [future.result() for future in futures]
