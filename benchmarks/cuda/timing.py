"""Wall-clock times that include the work queued on the GPU."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch


def read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], Any], repeat_count: int = 3) -> tuple[float, Any]:
    """Return the median time and the result, after a run that loads libraries and kernels."""
    result, durations = function(), []
    for _ in range(repeat_count):
        start = read_clock()
        result = function()
        durations.append(read_clock() - start)
    return median(durations), result
