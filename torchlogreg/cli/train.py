"""`torchlogreg train`: composes the config, then runs one job or a sweep."""

import shlex
from argparse import Namespace
from contextlib import nullcontext, suppress
from pathlib import Path

from torchlogreg.cli.config.composition import (
    Composition,
    compose_run,
    compose_sweep,
    parse_overrides,
)
from torchlogreg.cli.config.overrides import DIRECTORY_KEYS, format_hydra_arguments
from torchlogreg.cli.config.quoting import quote_literal
from torchlogreg.cli.messages import get_train_command
from torchlogreg.errors import InputError
from torchlogreg.pipeline.run_directory import RunDirectory
from torchlogreg.report.plots.worker import start_plot_worker
from torchlogreg.runtime import signals
from torchlogreg.runtime.distributed import LaunchInfo


def run_train_command(options: Namespace) -> int:
    """Run the parsed command line, and return the exit status.

    The config and the directory are checked before torch is imported, which takes a second.
    """
    is_sweep = options.multirun or "hydra.mode=MULTIRUN" in options.overrides
    launch = LaunchInfo.from_environment()
    if launch and launch.rank and not is_sweep:
        # torch can abort the process if its import is interrupted.
        with signals.defer_interrupts():
            from torchlogreg.cli.job import run_worker
        return run_worker()
    arguments = _add_search_path(options.overrides, options.config_dir)
    if options.cfg or options.info:
        _print_config(options, format_hydra_arguments(parse_overrides(arguments, is_sweep)))
        return 0
    composition = compose_sweep(arguments) if is_sweep else compose_run(arguments)
    if launch and composition.is_sweep:
        raise InputError(
            "A sweep cannot run under torchrun. Start it without, and distribute its jobs with "
            "hydra/launcher=joblib or submitit_slurm."
        )
    directory = RunDirectory(composition.resolve_output_path())
    if composition.is_sweep:
        return _start_sweep(composition, directory, options)
    if composition.tree["trainer"]["resume"] is None:
        directory.require_unused()
    directory.ensure_writable()
    keeps_directory = "hydra.run.dir" in composition.overrides
    try:
        return _start_single_job(composition, directory)
    except signals.Interrupted as interrupt:
        keeps_directory = keeps_directory or bool(interrupt.advice)
        raise
    finally:
        # An input error leaves no directory in outputs/.
        if not keeps_directory:
            directory.remove_if_unused()


def _add_search_path(arguments: list[str], config_directory: str | None) -> list[str]:
    if not config_directory:
        return arguments
    if not Path(config_directory).is_dir():
        raise InputError(f"--config-dir: there is no directory {config_directory}.")
    url = quote_literal(f"file://{Path(config_directory).absolute()}")
    return [*arguments, f"hydra.searchpath=[{url}]"]


def _print_config(options: Namespace, arguments: list[str]) -> None:
    from torchlogreg.cli.config.hydra_runtime import initialize_hydra

    with initialize_hydra() as hydra:
        if options.cfg:
            hydra.show_cfg("config", arguments, options.cfg, options.package, options.resolve)
        else:
            hydra.show_info(options.info, "config", arguments)


def _start_single_job(composition: Composition, directory: RunDirectory) -> int:
    has_plots = composition.tree["report"]["plots"] is not False
    with start_plot_worker() if has_plots else nullcontext():
        with signals.defer_interrupts():
            from torchlogreg.cli.job import run_single_job
        if composition.needs_hydra_runtime:
            return composition.run_with_hydra(run_single_job, directory.path)
        return run_single_job(composition, directory.path)


def _start_sweep(composition: Composition, directory: RunDirectory, options: Namespace) -> int:
    directory.require_unused_for_sweep()
    directory.ensure_writable()
    # The command that repeats the sweep omits its directory, which cannot be reused.
    overrides = [
        item for item in options.overrides if not item.lstrip("+").startswith(DIRECTORY_KEYS)
    ]
    search_path = ["--config-dir", options.config_dir] if options.config_dir else []
    command = f"{get_train_command()} {shlex.join(['-m', *search_path, *overrides])}"
    with signals.advise_on_interrupt(f"Start again with: {command}"):
        with signals.defer_interrupts():
            from torchlogreg.cli.sweep import run_sweep
        try:
            return run_sweep(composition, directory, command)
        except InputError:
            with suppress(OSError):  # Only an empty directory is removed.
                directory.path.rmdir()
            raise
