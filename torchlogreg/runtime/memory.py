"""The memory available to this process, and out-of-memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Keyed by the controllers in a line of the membership file: cgroup v2, then v1.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_bytes() -> int:
    """Return the least free memory under the limits of the machine, cgroups and `ulimit`."""
    import psutil

    return min(
        psutil.virtual_memory().available, *_read_cgroup_headroom(), *_read_ulimit_headroom(), 2**62
    )


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Raise MemoryError for torch's allocation failures, which are RuntimeErrors."""
    import torch

    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(str(error)) from error
        raise


def _read_cgroup_headroom() -> Iterator[int]:
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _CGROUP_FILES:
                # Any ancestor group may set a limit, and a container sees only its own group.
                for group in (Path(path), *Path(path).parents):
                    with suppress(OSError, ValueError, KeyError):  # "max" is no limit.
                        yield _read_group_headroom(
                            _CGROUP_ROOT / controllers / group.relative_to("/"), controllers
                        )


def _read_group_headroom(directory: Path, controllers: str) -> int:
    limit, used, reclaimable = _CGROUP_FILES[controllers]
    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    free_bytes = int((directory / limit).read_text()) - int((directory / used).read_text())
    return free_bytes + int(statistics[reclaimable])


def _read_ulimit_headroom() -> Iterator[int]:
    import psutil

    if psutil.LINUX:
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - used
