"""One run of a composed config: its directory lock, log, saved config and `Pipeline`."""

import io
import logging
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from torchlogreg.atomic import NO_SPACE_ERRNOS
from torchlogreg.cli import messages
from torchlogreg.cli.config import saved_config
from torchlogreg.cli.config.composition import Composition
from torchlogreg.cli.config.overrides import Overrides, format_values
from torchlogreg.cli.config.run_config import parse_run_config
from torchlogreg.cli.config.section import CommandContext
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.pipeline.pipeline import Pipeline
from torchlogreg.pipeline.result import RunResult
from torchlogreg.pipeline.run_directory import RunDirectory
from torchlogreg.report.terminal import print_columns
from torchlogreg.run_outputs import LOG_FILE
from torchlogreg.runtime import signals
from torchlogreg.runtime.distributed import get_process_group, init_process_group
from torchlogreg.runtime.memory import translate_out_of_memory


@dataclass(frozen=True)
class RunSpec:
    """A resolved config. Rank 0 sends it to the other ranks, which need not see its directory."""

    config: saved_config.Config
    overrides: Overrides
    choices: dict[str, str]
    directory: RunDirectory | None
    context: CommandContext = CommandContext()
    # Replaces `data.path`.
    table: Table | None = None

    @classmethod
    def from_composition(
        cls, composition: Composition, directory: RunDirectory | None
    ) -> "RunSpec":
        config = composition.resolve_sections()
        return cls(config, composition.job_overrides, composition.choices, directory)

    def build_pipeline(self) -> Pipeline:
        context = replace(self.context, overridden_keys=frozenset(self.overrides))
        config = parse_run_config(self.config, context, self.choices, self.table)
        return Pipeline(config, self.directory)


@dataclass(frozen=True)
class Job:
    spec: RunSpec
    pipeline: Pipeline
    # The messages of the InputWarnings so far.
    warnings: list[str]

    def build_tracking_callback(self) -> Callable[[RunResult], None]:
        """Connect to `report.tracker`, if it is set, and return a function that logs the run."""
        if (setting := self.spec.config["report"].get("tracker")) is None:
            return lambda result: None
        from torchlogreg.cli.tracking import build_tracker, track_run

        tracker, directory = build_tracker(setting), cast(RunDirectory, self.spec.directory)
        return lambda result: track_run(
            tracker, directory, result.fit.advice if result.has_diverged else None
        )

    @property
    def command(self) -> str:
        """The command line that repeats the job in a new directory."""
        overrides = saved_config.select_effective_overrides(self.spec.overrides, self.spec.config)
        arguments = (f"{key}={value}" for key, value in format_values(overrides).items())
        return f"{messages.get_train_command()} {shlex.join(arguments)}".rstrip()


@contextmanager
def start_job(spec: RunSpec, emit_warning: Callable[[Warning], None]) -> Iterator[Job]:
    """Lock the directory, then validate and save the config. Any failure is logged."""
    directory, is_resuming = spec.directory, spec.config["trainer"]["resume"] is not None
    assert directory
    with (
        directory.acquire_lock(is_resuming),
        _record_log(directory),
        messages.capture_warnings(emit_warning) as captured,
    ):
        if is_resuming:
            _, rules_version = saved_config.read_saved_config(directory)
            spec = replace(spec, context=replace(spec.context, rules_version=rules_version))
        pipeline = spec.build_pipeline()
        record = directory, spec.config, spec.overrides
        if is_resuming:
            saved_config.require_same_config(*record)
        with (
            saved_config.record_config(*record, spec.context.rules_version),
            _add_resume_advice(directory, spec.context.is_sweep),
            translate_out_of_memory(),
        ):
            yield Job(spec, pipeline, captured)


def run_single_job(composition: Composition, output_path: Path) -> int:
    """Train as rank 0 and return the exit status. Hydra would add a line to a raised error."""
    try:
        with signals.catch_interrupts(), init_process_group():
            spec = RunSpec.from_composition(composition, RunDirectory(output_path))
            with start_job(spec, messages.make_warning_printer()) as job:
                track_run = job.build_tracking_callback()
                get_process_group().all_gather(job.spec)
                # The other ranks build their pipelines here, and may lack a data file.
                get_process_group().run_and_gather(lambda: None)
                data = job.pipeline.prepare_data()
                print_columns(data.prepared)
                result = job.pipeline.run(data, job.command, job.warnings)
                job.pipeline.print_summary(data, result)
            track_run(result)
    except messages.EXPECTED_ERRORS as error:
        return messages.report_error(error)
    return messages.EXIT_FAILURE if result.has_diverged else 0


def run_worker() -> int:
    """Train as a torchrun rank other than 0, which writes nothing and reports no input error."""
    with init_process_group(), redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True):
        warnings.simplefilter("always", InputWarning)
        try:
            with signals.catch_interrupts(), translate_out_of_memory():
                spec = cast(RunSpec, get_process_group().all_gather(None)[0])
                pipelines: list[Pipeline] = []
                get_process_group().run_and_gather(lambda: pipelines.append(spec.build_pipeline()))
                pipelines[0].run()
        except (InputError, signals.Interrupted):
            return 0
        except messages.EXPECTED_ERRORS as error:
            return messages.report_error(error)
    return 0


@contextmanager
def _add_resume_advice(directory: RunDirectory, is_sweep: bool) -> Iterator[None]:
    """Add the command that resumes the run to an interrupt or a full-disk error."""
    command = f"{messages.get_train_command()} {directory.resume_override}"
    advice = f"{'this job ' if is_sweep else ''}with: {command}"
    try:
        with signals.advise_on_interrupt(f"Continue {advice}"):
            yield
    except (InputError, OSError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if getattr(cause, "errno", None) not in NO_SPACE_ERRNOS or directory.has_only_records():
            raise
        message = f"{messages.describe_error(error)}\nFree some disk space, then continue {advice}"
        raise OSError(message) from error


class _LogHandler(logging.FileHandler):
    """Reports a full disk once, where `FileHandler` prints a traceback for every record."""

    def format(self, record: logging.LogRecord) -> str:
        return messages.escape_controls(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
            return
        self.setLevel(logging.CRITICAL + 1)
        messages.print_to_stderr(f"Warning: {self.baseFilename} is incomplete: {error.strerror}.")

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _record_log(directory: RunDirectory) -> Iterator[None]:
    """Write the package's log records, and any exception of the block, to the run's log file."""
    path, log = directory.path / LOG_FILE, messages.log
    try:
        handler = _LogHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise directory.make_write_error(path, error) from error
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    previous_level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    except Exception as error:
        is_bug = not isinstance(error, messages.EXPECTED_ERRORS)
        log.error("%s", messages.describe_error(error), exc_info=is_bug)
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        handler.close()
