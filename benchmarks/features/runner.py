"""Time one implementation of a feature in a forked process, so that a timeout can end it."""

import gc
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from numba.core.event import install_recorder
from threadpoolctl import threadpool_limits

from benchmarks.features.definition import FeatureResult, Implementation, TimedResult, TimingLimits
from benchmarks.objective import GAP, compute_gap
from benchmarks.tolerance_search import LARGE_GAP
from benchmarks.trials import read_memory_bytes, reset_peak_memory

MIN_TOTAL_SECONDS = 0.25
COMPILING_SECONDS = 20
MIN_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Measurement:
    implementation: Implementation
    limits: TimingLimits
    inputs: Any
    small_inputs: Any
    tolerance: float | None = None
    target_objective: float | None = None
    threads: tuple[int | None, ...] = (None,)  # the counts to try; None leaves the pools alone

    def run(self) -> FeatureResult:
        fork = multiprocessing.get_context("fork")
        receiver, sender = fork.Pipe(duplex=False)
        child = fork.Process(target=self._send_results, args=(sender.send,))
        gc.freeze()  # Or the child's collections would copy our pages while it is timed.
        child.start()
        gc.unfreeze()
        sender.close()
        results = []
        try:
            while True:
                results.append(receiver.recv())
        except EOFError:
            child.join()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with any command that it started
        if results:
            return results[-1]
        if child.exitcode == -signal.SIGALRM:
            return FeatureResult(failure=f"over {self.limits.timeout:g} s")
        return FeatureResult(failure="failed", status=f"exit code {child.exitcode}")

    def _send_results(self, send: Callable[[FeatureResult], None]) -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # ends the process even inside compiled code
        warnings.simplefilter("ignore")
        try:
            for result in self._generate_results():
                send(result)
        except Exception as error:
            send(FeatureResult(failure="failed", status=f"{type(error).__name__}: {error}"))

    def _generate_results(self) -> Iterator[FeatureResult]:
        """Yield each improved result at once, since a later repetition may time out."""
        implementation, timeout, tolerance = (
            self.implementation,
            self.limits.timeout,
            self.tolerance,
        )
        threadpool_limits(self.threads[0])
        for _ in range(self.limits.warm_up_count):
            self._time_call(
                implementation.prepare(self.small_inputs),
                implementation.tolerance,
                timeout + COMPILING_SECONDS,
            )
        prepared, search_start = implementation.prepare(self.inputs), time.perf_counter()
        while True:
            initial_bytes = reset_peak_memory()
            with install_recorder("numba:compile") as compiled:
                first, call_seconds = self._time_call(prepared, tolerance, timeout)
            peak = first.peak_bytes or max(0, read_memory_bytes("VmHWM") - initial_bytes)
            evaluation = implementation.evaluate(self.inputs, first.result)
            if tolerance is None or self.target_objective is None or tolerance < MIN_TOLERANCE:
                break
            gap = compute_gap(evaluation.objective, self.target_objective)
            if gap <= GAP or time.perf_counter() - search_start > timeout:
                break
            tolerance /= 100 if gap > LARGE_GAP else 10

        best = FeatureResult(first.seconds, peak, *evaluation, tolerance, self.threads[0])
        yield best
        # A call that had to compile does not count as one of the repeats.
        times = [] if compiled.buffer else [call_seconds]
        for count in self.threads if self.limits.max_call_count > 1 else ():
            threadpool_limits(count)
            while len(times) < self.limits.max_call_count and sum(times) < MIN_TOTAL_SECONDS:
                repeated, call_seconds = self._time_call(prepared, tolerance, timeout)
                times.append(call_seconds)
                if repeated.seconds < best.seconds:
                    best = replace(best, seconds=repeated.seconds, threads=count)
                    yield best
            times = []

    def _time_call(
        self, prepared: Any, tolerance: float | None, timeout: float
    ) -> tuple[TimedResult, float]:
        """Return the timed result, and the seconds of the whole call."""
        signal.setitimer(signal.ITIMER_REAL, timeout)
        start = time.perf_counter()
        result = self.implementation.call(prepared, tolerance)
        call_seconds = time.perf_counter() - start
        signal.setitimer(signal.ITIMER_REAL, 0)
        return result if isinstance(result, TimedResult) else TimedResult(
            result, call_seconds
        ), call_seconds
