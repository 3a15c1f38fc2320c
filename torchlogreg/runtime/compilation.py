"""The time that numba spends compiling kernels. Loading one from the disk cache is not counted."""

import logging
import time

from numba.core import event

# Receives one record when the first compilation of the process starts.
log = logging.getLogger(__name__)


class _CompilationTimer(event.Listener):
    """numba holds a global lock while it compiles, so its events nest and never interleave."""

    def __init__(self) -> None:
        self.seconds, self._start_time, self._depth = 0.0, 0.0, 0

    def on_start(self, event: event.Event) -> None:
        if not self._depth:
            if not self.seconds:
                log.info("Compiling kernels for this machine. Later runs load them from a cache.")
            self._start_time = time.perf_counter()
        self._depth += 1

    def on_end(self, event: event.Event) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._start_time


_timer = _CompilationTimer()
event.register("numba:compile", _timer)


def get_time_without_compilation() -> float:
    """Return the seconds of a monotonic clock that stops while a kernel is compiled."""
    return time.perf_counter() - _timer.seconds
