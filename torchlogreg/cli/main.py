"""The `torchlogreg` command. It imports little, so that help and usage errors appear at once."""

import gc
import os
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import NoReturn

from torchlogreg.cli import help, messages
from torchlogreg.errors import InputError
from torchlogreg.runtime.distributed import LaunchInfo
from torchlogreg.runtime.signals import Interrupted, advise_on_interrupt


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Importing torch creates many objects that live until exit, which the garbage collector would
    # traverse repeatedly, and once more at exit.
    gc.set_threshold(200_000)
    _select_arrow_allocator()
    for stream in (sys.stdout, sys.stderr):
        # A column name that the terminal cannot encode must not end the run.
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    messages.announce_compilation()
    status = run_command(sys.argv[1:] if arguments is None else arguments)
    gc.freeze()
    sys.exit(status)


def _select_arrow_allocator() -> None:
    """Use the system allocator under `ulimit`, which counts the gigabyte that Arrow's reserves."""
    if sys.platform != "win32":
        from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, getrlimit

        if any(getrlimit(limit)[0] != RLIM_INFINITY for limit in (RLIMIT_AS, RLIMIT_DATA)):
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def run_command(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    advice = f"Start again with: {messages.get_train_command()} {shlex.join(arguments[1:])}"
    try:
        with advise_on_interrupt(advice if "train" in arguments[:1] else ""):
            return _dispatch_command(*arguments)
    except messages.EXPECTED_ERRORS as error:
        launch = LaunchInfo.from_environment()
        # Rank 0 reports the same error. If another rank failed first, torchrun would kill rank 0.
        if isinstance(error, InputError) and launch and launch.rank:
            return 0
        return messages.report_error(error)
    except Interrupted as interrupt:
        messages.print_to_stderr(f"\nInterrupted. {interrupt.advice}".rstrip())
        return 128 + interrupt.signal_number


def _dispatch_command(command: str = "--help", *arguments: str) -> int:
    pages = {"predict": help.PREDICT, "export": help.EXPORT, "compare": help.COMPARE}
    if command in ("-h", "--help", "help"):
        print(help.OVERVIEW, help.format_train_help(), *pages.values(), sep="\n", end="")
    elif command == "--version":
        from importlib.metadata import version

        print(f"torchlogreg {version('torchlogreg')}")
    elif command not in ("train", *pages):
        raise InputError(
            f"The command must be train, predict, export or compare, not {command!r}. Try --help."
        )
    elif "-h" in arguments or "--help" in arguments:
        print(pages.get(command) or help.format_train_help(), end="")
    elif command == "train":
        from torchlogreg.cli.train import run_train_command

        return run_train_command(_CommandParser(command).parse_intermixed_args(arguments))
    elif command == "compare":
        from torchlogreg.cli.compare import run_compare_command

        run_compare_command(arguments)
    elif command == "export":
        from torchlogreg.cli.export import run_export_command

        run_export_command(_CommandParser(command).parse_intermixed_args(arguments).overrides)
    else:
        from torchlogreg.cli.predict import run_predict_command

        run_predict_command(_CommandParser(command).parse_intermixed_args(arguments).overrides)
    return 0


class _CommandParser(ArgumentParser):
    def __init__(self, command: str) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("overrides", nargs="*")
        if command == "train":
            # Hydra's options, under the same names.
            self.add_argument("--multirun", "-m", action="store_true")
            self.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
            self.add_argument("--package", "-p")
            self.add_argument("--resolve", action="store_true")
            self.add_argument("--config-dir", "-cd")
            topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
            self.add_argument("--info", "-i", nargs="?", const="all", choices=topics)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written key=value, without dashes. Try --help.")
