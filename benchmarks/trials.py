"""Time fits, each in its own process so that a timeout can end it.

Each library has a host process that imports it, holds the converted rows and forks a child per
trial. Libraries therefore share no thread pools, and a trial starts in milliseconds.
"""

import ctypes
import gc
import multiprocessing
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cache import Case
from benchmarks.libraries import CORE_COUNT, Library
from benchmarks.objective import compute_objective
from benchmarks.workloads import Problem

COLD_SECONDS = 0.15  # what a new process's first fit may lose to untouched memory
MIN_TOTAL_SECONDS = 1.0
MAX_REPEATS = 25


@dataclass(frozen=True)
class TrialConfig:
    tol: float | None = None
    threads: int = CORE_COUNT
    float64: bool = False  # convert float32 rows


@dataclass(frozen=True)
class Trial:
    """`objective` is None if the fit timed out or failed with `error`."""

    seconds: float
    objective: float | None = None
    error: str | None = None
    extra_bytes: int | None = None
    details: dict[str, Any] = field(default_factory=dict)


class TrialRunner(ExitStack):
    """Runs trials, and ends the host processes on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._hosts: dict[str, ProcessPoolExecutor] = {}

    def run_trial(self, case: Case, library: Library, config: TrialConfig, timeout: float) -> Trial:
        """Fit once (twice if the fit is short), for at most `timeout` seconds."""
        return (
            self._get_host(library)
            .submit(_run_in_child, case, library, config, timeout, None)
            .result()
        )

    def measure(
        self, case: Case, library: Library, config: TrialConfig, timeout: float, fit_count: int
    ) -> Trial:
        """Return the minimum time of at least `fit_count` fits, and their peak memory."""
        return (
            self._get_host(library)
            .submit(_run_in_child, case, library, config, timeout, fit_count)
            .result()
        )

    def release(self, library: Library) -> None:
        self._get_host(library).submit(_clear_inputs).result()

    def _get_host(self, library: Library) -> ProcessPoolExecutor:
        if library.module_name not in self._hosts:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._hosts[library.module_name] = self.enter_context(pool)
        return self._hosts[library.module_name]


_cached_inputs: dict[tuple[Case, bool], tuple[Problem, Any, Problem, Any]] = {}


def _clear_inputs() -> None:
    _cached_inputs.clear()


def _run_in_child(
    case: Case, library: Library, config: TrialConfig, timeout: float, fit_count: int | None
) -> Trial:
    warnings.simplefilter("ignore")
    library.import_module()
    key = case, config.float64
    if key not in _cached_inputs:
        _clear_inputs()
        problem = case.load_problem()
        if config.float64:
            problem = replace(problem, X=problem.X.astype(np.float64, copy=False))
        sample = _build_warm_up_problem(problem)
        library.compile_kernels(sample)
        _cached_inputs[key] = (
            problem,
            library.convert_data(problem),
            sample,
            library.convert_data(sample),
        )

    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    child = fork.Process(
        target=_send_trial, args=(sender, library, config, timeout, fit_count, *_cached_inputs[key])
    )
    gc.freeze()  # Or the child's collections would copy the host's pages while it is timed.
    child.start()
    gc.unfreeze()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        timed_out = child.exitcode == -signal.SIGALRM
        return Trial(timeout, error=None if timed_out else f"exit code {child.exitcode}")
    finally:
        child.join()


def _build_warm_up_problem(problem: Problem) -> Problem:
    """Return a tiny problem of the same type, for loading code and starting thread pools."""
    rows = np.flatnonzero(problem.y < 3)[:200]
    X = problem.X[rows]
    X = X[:, np.sort(np.argsort(-np.ravel((X != 0).sum(0)), kind="stable")[:20])]
    X = X.sorted_indices() if problem.sparse else np.ascontiguousarray(X)
    return replace(problem, X=X, y=problem.y[rows], C=1.0)


def _send_trial(sender: Connection, *arguments: Any) -> None:
    try:
        sender.send(_time_fits(*arguments))
    except Exception as error:
        sender.send(Trial(np.inf, error=f"{type(error).__name__}: {error}"))


def _time_fits(
    library: Library,
    config: TrialConfig,
    timeout: float,
    fit_count: int | None,
    problem: Problem,
    data: Any,
    sample: Problem,
    sample_data: Any,
) -> Trial:
    if config.threads < CORE_COUNT:
        threadpool_limits(config.threads)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # ends the process even inside compiled code

    def time_fit(
        data: Any, problem: Problem, tol: float | None, timeout: float
    ) -> tuple[Any, float]:
        signal.setitimer(signal.ITIMER_REAL, timeout)
        start = time.perf_counter()
        model = library.fit(data, problem, tol, config.threads)
        seconds = time.perf_counter() - start
        signal.setitimer(signal.ITIMER_REAL, 0)
        return model, seconds

    time_fit(sample_data, sample, 1e-2, timeout + 30)
    times: list[float] = []
    extra_bytes = None
    while _needs_another_fit(times, fit_count):
        # A first fit may load code, so memory is taken on the second where there is one.
        measures_memory = fit_count is not None and len(times) == min(1, fit_count - 1)
        initial_bytes = reset_peak_memory() if measures_memory else 0
        model, seconds = time_fit(
            data, problem, config.tol, timeout if times else timeout + COLD_SECONDS
        )
        times.append(seconds)
        if measures_memory:
            extra_bytes = read_memory_bytes("VmHWM") - initial_bytes

    details = {name: getattr(model, name, None) for name in ("n_passes_", "solver_")}
    with threadpool_limits(1):
        value = compute_objective(problem, *library.get_coefficients(model))
    return Trial(min(times), value, None, extra_bytes, details)


def _needs_another_fit(times: list[float], fit_count: int | None) -> bool:
    if fit_count is None:
        return not times or (len(times) == 1 and times[0] < 4 * COLD_SECONDS)
    is_short = len(times) < MAX_REPEATS and len(times) * min(times, default=0) < MIN_TOTAL_SECONDS
    return len(times) < fit_count or is_short


def reset_peak_memory() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed but kept would hide a fit's needs.
    Path("/proc/self/clear_refs").write_text("5")
    return read_memory_bytes("VmRSS")


def read_memory_bytes(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])
