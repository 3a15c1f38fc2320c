"""SIGINT and SIGTERM as one exception, which can be deferred until the state is consistent."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int = signal.SIGINT, advice: str = "") -> None:
        super().__init__(signal_number, advice)
        self.signal_number, self.advice = signal_number, advice


class SignalHandler(threading.local):
    """Its state is thread-local, since signals reach only the main thread."""

    # The first signal received, or 0.
    signal_number = 0
    is_deferring = False

    def __call__(self, number: int, frame: Any) -> None:
        # A second SIGINT forces an exit. A second SIGTERM does not: `timeout` always sends two.
        can_defer = not self.signal_number or number == signal.SIGTERM
        self.signal_number = self.signal_number or number
        is_busy = self.is_deferring or isinstance(sys.exception(), KeyboardInterrupt)
        if not (can_defer and is_busy):
            raise Interrupted(self.signal_number)


_handler = SignalHandler()


@contextmanager
def catch_interrupts() -> Iterator[None]:
    """Convert any exception that follows a signal to `Interrupted`. Blocks may nest.

    Libraries convert an interrupt to their own errors, as Python does during an import.
    """
    is_main = threading.current_thread() is threading.main_thread()
    # A signal that the program ignores, or handles itself, keeps its handler.
    numbers = [n for n, h in _DEFAULT_HANDLERS.items() if is_main and signal.getsignal(n) is h]
    try:
        for number in numbers:
            signal.signal(number, _handler)
        yield
    except Interrupted:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if _handler.signal_number or isinstance(error, KeyboardInterrupt):
            raise Interrupted(_handler.signal_number or signal.SIGINT) from None
        raise
    finally:
        for number in numbers:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        if numbers:
            _handler.signal_number = 0


@contextmanager
def defer_interrupts() -> Iterator[SignalHandler]:
    """Record a signal, and raise it at the end of the block. A second SIGINT raises at once."""
    with catch_interrupts():
        _handler.is_deferring = True
        try:
            yield _handler
        finally:
            _handler.is_deferring = False
        if _handler.signal_number:
            raise Interrupted(_handler.signal_number)


@contextmanager
def advise_on_interrupt(advice: str) -> Iterator[None]:
    """Attach `advice` to an `Interrupted` from the block, unless an inner block attached any."""
    try:
        with catch_interrupts():
            yield
    except Interrupted as interrupt:
        raise Interrupted(interrupt.signal_number, interrupt.advice or advice) from None
