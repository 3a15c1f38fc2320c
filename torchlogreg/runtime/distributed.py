"""The group of processes that fit one model. Importing this module does not import torch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class LaunchInfo(NamedTuple):
    """This process's rank in a torchrun job, among all processes and among the local ones."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "LaunchInfo | None":
        """Read torchrun's environment variables. Return None for a single process."""
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        rank, size, local_rank, local_size = (os.environ.get(name) for name in names)
        if rank is None or int(size or 1) < 2:
            return None
        return cls(int(rank), int(size or 1), int(local_rank or 0), int(local_size or 1))


class ProcessGroup:
    """Collective operations, which all ranks must call in the same order. This one has one rank."""

    rank, size = 0, 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the sum over the ranks of each number, array or tensor in `values`."""
        return values

    def all_gather[T](self, value: T) -> list[T]:
        return [value]

    def all_reduce_any(self, flag: bool) -> bool:
        return bool(self.all_reduce((int(flag),))[0])

    def run_and_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Return every rank's result. An input, OS or memory error on one rank is raised on all."""
        return [function()]

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and broadcast its result or error."""
        results: list[Any] = self.run_and_gather(lambda: function() if self.is_rank_zero else None)
        return results[0]


SINGLE_PROCESS = _current_group = ProcessGroup()


def get_process_group() -> ProcessGroup:
    return _current_group


@contextmanager
def init_process_group() -> Iterator[ProcessGroup]:
    """Connect to the other processes that torchrun started, if there are any."""
    global _current_group
    if (launch := LaunchInfo.from_environment()) is None:
        yield _current_group
        return
    from torchlogreg.runtime.torch_group import connect_processes

    with connect_processes(launch) as _current_group:
        try:
            yield _current_group
        finally:
            _current_group = SINGLE_PROCESS
