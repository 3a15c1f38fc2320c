"""Prints warnings and expected errors as plain lines, without a traceback."""

import errno
import logging
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.report.formatting import format_text
from torchlogreg.runtime.distributed import LaunchInfo

log = logging.getLogger("torchlogreg")
# Without a handler, logging would print each warning a second time.
log.addHandler(logging.NullHandler())

EXIT_FAILURE, EXIT_INPUT_ERROR = 1, 2
# Errors of the input or the machine. Any other exception is a bug, and keeps its traceback.
EXPECTED_ERRORS = (InputError, OSError, MemoryError)


def describe_error(error: BaseException) -> str:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "Out of memory. Try data.stream=true, fewer columns, or a lower features.degree."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, EXPECTED_ERRORS) else f"{type(error).__name__}: {error}"


def report_error(error: BaseException) -> int:
    """Print one of the `EXPECTED_ERRORS`, and return the exit status."""
    print_to_stderr(f"Error: {describe_error(error)}")
    return EXIT_INPUT_ERROR


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_to_stderr(record.getMessage())


def announce_compilation() -> None:
    """Print a line on standard error when this process starts to compile a kernel."""
    compilation_log = log.getChild("runtime.compilation")
    compilation_log.setLevel(logging.INFO)
    compilation_log.addHandler(_StderrHandler())


def print_to_stderr(message: str) -> None:
    sys.stdout.flush()
    print(escape_controls(message), file=sys.stderr)


def escape_controls(message: str) -> str:
    """Escape each control character except the line feed, so that no terminal interprets it."""
    return "\n".join(map(format_text, message.split("\n")))


def warn_about_input(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)


def get_train_command() -> str:
    """Return the train command as it was invoked. A checkout may have no `torchlogreg` script."""
    script = shlex.quote(sys.argv[0]) if Path(sys.argv[0]).name == "train.py" else None
    if launch := LaunchInfo.from_environment():
        is_single_node = launch.size == launch.local_size
        options = f"--nproc-per-node={launch.size}" if is_single_node else "[its options as before]"
        return f"torchrun {options} {script or '-m torchlogreg train'}"
    return f"python {script}" if script else "torchlogreg train"


def make_warning_printer(printed: set[str] | None = None) -> Callable[[Warning], None]:
    """Return a function that prints a warning as one line, unless it is in `printed`."""
    printed = set() if printed is None else printed

    def print_warning(warning: Warning) -> None:
        if str(warning) not in printed:
            printed.add(str(warning))
            print_to_stderr(f"Warning: {warning}")

    return print_warning


@contextmanager
def capture_warnings(emit_warning: Callable[[Warning], None]) -> Iterator[list[str]]:
    """Log each distinct warning, and pass each distinct InputWarning to `emit_warning`.

    Yields the messages of the InputWarnings so far.
    """
    seen: set[str] = set()
    captured: list[str] = []
    with warnings.catch_warnings():
        default_handler = warnings.showwarning

        def handle_warning(
            message: Any, category: type[Warning], *args: Any, **kwargs: Any
        ) -> None:
            if str(message) in seen:
                return
            seen.add(str(message))
            log.warning("%s", message)
            if issubclass(category, InputWarning):
                captured.append(str(message))
                emit_warning(message)
            else:
                default_handler(message, category, *args, **kwargs)

        warnings.simplefilter("always", InputWarning)
        warnings.showwarning = handle_warning
        yield captured
