"""Measure this machine's memory bandwidth and matrix-product rate."""

import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.libraries import CORE_COUNT
from benchmarks.workloads import Problem


def estimate_pass_seconds(problem: Problem) -> tuple[float, str]:
    """Return a lower bound on the seconds of one gradient pass, and the limiting resource."""
    read_seconds = problem.nbytes / measure_read_rate(problem.nbytes)
    cells = problem.X.nnz if problem.sparse else problem.X.size
    outputs = problem.classes if problem.classes > 2 else 1
    return max((read_seconds, "memory"), (4 * cells * outputs / measure_product_rate(), "product"))


def measure_read_rate(nbytes: int) -> float:
    """Return the bytes read per second from an array of `nbytes`, which may fit in the cache."""
    import torch

    block = np.ones((max(1, min(nbytes, 2**30) // 4096), 1024), np.float32)
    vector, tensor = block[0].copy(), torch.from_numpy(block)
    return block.nbytes / _measure_min_seconds(tensor.sum, lambda: block @ vector)


@cache
def measure_product_rate() -> float:
    """Return the floating-point operations per second of a large float32 matrix product."""
    import torch

    square = np.ones((1536, 1536), np.float32)
    tensor = torch.from_numpy(square)
    return (
        2
        * len(square) ** 3
        / _measure_min_seconds(lambda: tensor @ tensor, lambda: square @ square)
    )


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    pools = threadpool_info()
    kernels = {pool["architecture"] for pool in pools if pool["internal_api"] == "openblas"}
    libraries = ["torch", "scikit-learn", "liblinear-official", "skglm", "scikit-learn-intelex"]
    libraries += ["glum"] if find_spec("glum") else []
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    return (
        f"{next(names, 'Unknown CPU')}, {CORE_COUNT} cores, OpenBLAS kernel {', '.join(kernels)}; "
        f"memory read at {measure_read_rate(2**30) / 1e9:.0f} GB/s, float32 products at "
        f"{measure_product_rate() / 1e9:.0f} GFLOP/s; {versions}."
    )


def _measure_min_seconds(*functions: Callable[[], object]) -> float:
    times = []
    for function in functions:
        for _ in range(7):
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
        time.sleep(0.15)  # An idle thread pool spins, which would slow the next function.
    return min(times)
