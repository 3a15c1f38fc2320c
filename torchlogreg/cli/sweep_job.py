"""One job of a sweep: the same run as without `-m`, and a validation score to rank it by."""

import json
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from torchlogreg.cli import messages
from torchlogreg.cli.config.composition import Composition
from torchlogreg.cli.config.overrides import format_values
from torchlogreg.cli.config.section import CommandContext
from torchlogreg.cli.job import Job, RunSpec, start_job
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.metrics.evaluation import Metrics
from torchlogreg.pipeline.config import RunConfig
from torchlogreg.pipeline.pipeline import Pipeline
from torchlogreg.pipeline.result import RunResult
from torchlogreg.pipeline.run_directory import RunDirectory
from torchlogreg.pipeline.source import DataSource
from torchlogreg.pipeline.table_data import DataConfig, TableData
from torchlogreg.report.leaderboard import JobResult
from torchlogreg.report.run_files import evaluate_dataset
from torchlogreg.report.terminal import print_columns
from torchlogreg.runtime.threads import get_thread_count, use_torch_threads

# The fraction of the training rows that a trial fit is scored on.
TRIAL_VALIDATION_SIZE = 0.2
_CACHE_SIZE = 4


class LruCache[Key, Value]:
    """Caches `function` by unhashable keys. A cache hit repeats the call's warnings."""

    def __init__(self, function: Callable[[Key], Value]) -> None:
        self._function = function
        self._entries: list[tuple[Key, Value, list[warnings.WarningMessage]]] = []

    def __call__(self, key: Key) -> Value:
        entry = next((entry for entry in self._entries if entry[0] == key), None)
        if entry is None:
            del self._entries[_CACHE_SIZE - 1 :]
            with warnings.catch_warnings(record=True) as caught:
                entry = key, self._function(key), caught
        self._entries = [entry, *(other for other in self._entries if other is not entry)]
        for warning in entry[2]:
            warnings.warn(warning.message, stacklevel=2)
        return entry[1]


def _make_data_cache() -> Callable[[DataConfig], TableData]:
    return LruCache(partial(DataConfig.prepare_data, read_tables=LruCache(DataSource.read_tables)))


@dataclass
class SharedState:
    """The state that the jobs in one process share. A copy sent to a worker starts empty."""

    sweep_id: str = field(default_factory=lambda: uuid4().hex)
    in_worker: bool = False
    prepare_data: Callable[[DataConfig], TableData] = field(default_factory=_make_data_cache)
    printed: set[str] = field(default_factory=set)
    # By job number. Only those of the best jobs are called.
    plot_writers: dict[int, Callable[[], None]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_worker_state, (self.sweep_id,)


@lru_cache(maxsize=1)
def _get_worker_state(sweep_id: str) -> SharedState:
    return SharedState(sweep_id, in_worker=True)


@dataclass(frozen=True)
class SweepJob:
    """Trains one job and prints one line. It never raises, so that the other jobs run too."""

    # The overrides that all jobs share. A sweeper may add others that the command does not name.
    fixed_keys: frozenset[str]
    context: CommandContext
    # Each job's share of the cores, where several run at once.
    thread_count: int | None
    # Sweepers other than the basic one discard the jobs' return values.
    results_directory: Path
    # For a sweeper that optimizes the return value.
    maximize: bool
    shared: SharedState = field(default_factory=SharedState)

    def __call__(self, composition: Composition, path: Path, number: int | None = None) -> float:
        """Train in `path`, save the result, and return the objective for a sweeper."""
        number = composition.tree["hydra"]["job"]["num"] if number is None else number
        swept = {k: v for k, v in composition.job_overrides.items() if k not in self.fixed_keys}
        result = JobResult(number, format_values(swept), path)
        try:
            path.mkdir(exist_ok=True)
            spec = RunSpec.from_composition(composition, RunDirectory(path))
            print_warning = messages.make_warning_printer(self.shared.printed)
            with (
                use_torch_threads(self.thread_count or get_thread_count()),
                start_job(replace(spec, context=self.context), print_warning) as job,
            ):
                result = self._run_job(job, result)
        except Exception as error:
            result = replace(result, failure=messages.describe_error(error).replace("\n", " "))
        print(messages.escape_controls(f"{result.name}  {result.outcome}"), flush=True)
        fields = vars(result) | {"run_directory": str(path)}
        (self.results_directory / f"{number}.json").write_text(json.dumps(fields))
        return -result.validation_loss if self.maximize else result.validation_loss

    def _run_job(self, job: Job, job_result: JobResult) -> JobResult:
        config = job.pipeline.config
        assert config.data and config.report
        data = self.shared.prepare_data(config.data)
        if job_result.number == 0:
            print_columns(data.prepared)
        data.log_columns()
        result = job.pipeline.train_model(data)
        validation, trial_metrics = data.validation, None
        is_size_unset = job.spec.config["data"]["validation_size"] is None
        if is_size_unset and not (config.data.source.validation_path or result.has_diverged):
            validation, trial_metrics = self._run_trial(config)
        # A worker cannot know which job will be the best.
        plots = self.shared.in_worker if config.report.plots is None else config.report.plots
        metrics = self._write_report(job, result, trial_metrics, plots, data)
        job_result = replace(job_result, losses=[record["loss"] for record in result.fit.history])
        if result.has_diverged:
            messages.log.error("The fit diverged. %s", result.fit.advice)
            return replace(job_result, metrics=metrics, failure=result.fit.advice)
        if config.report.plots is None and not plots:
            write_plots = partial(self._write_plots, job, result, trial_metrics)
            self.shared.plot_writers[job_result.number] = write_plots
        ranked = {part: values for part, values in metrics.items() if part != "validation"}
        if validation is not None:
            checksum = {"checksum": _compute_checksum(validation)}
            ranked["validation"] = (trial_metrics or metrics["validation"]) | checksum
        return replace(job_result, metrics=ranked)

    def _run_trial(self, config: RunConfig) -> tuple[Dataset | None, Metrics | None]:
        """Hold out some training rows, fit the others, and return those rows and their metrics.

        The fit is not warm-started, because the saved model was trained on the held-out rows.
        """
        assert config.data
        split = replace(config.data.split, validation_size=TRIAL_VALIDATION_SIZE)
        try:
            with warnings.catch_warnings(action="ignore", category=InputWarning):
                data = self.shared.prepare_data(replace(config.data, split=split))
                result = Pipeline(config).fit_model(data)
            if result.has_diverged:
                raise InputError(f"It diverged. {result.fit.advice}")
        except InputError as error:
            messages.warn_about_input(
                f"A job is not ranked, because its trial fit on fewer rows failed. {error}"
            )
            return None, None
        assert data.validation is not None
        arguments = data.validation, result.fit_config.loss.probabilistic, data.schema.labels
        return data.validation, evaluate_dataset(result.fit.head, *arguments).metrics

    @staticmethod
    def _write_report(
        job: Job, result: RunResult, trial_metrics: Metrics | None, plots: bool, data: TableData
    ) -> Metrics:
        config = job.pipeline.config
        assert config.report
        config = replace(config, report=replace(config.report, plots=plots))
        pipeline = Pipeline(config, job.pipeline.directory)
        return pipeline.write_report(data, result, job.command, job.warnings, trial_metrics).metrics

    def _write_plots(self, job: Job, result: RunResult, trial_metrics: Metrics | None) -> None:
        config, directory = job.pipeline.config, job.pipeline.directory
        assert config.data and directory
        data = self.shared.prepare_data(config.data)
        with directory.record_outputs():
            self._write_report(job, result, trial_metrics, True, data)


def read_job_results(results_directory: Path) -> list[JobResult]:
    """Return the results that `SweepJob` saved, in the order of the job numbers."""
    paths = sorted(results_directory.iterdir(), key=lambda path: int(path.stem))
    results = (JobResult(**json.loads(path.read_bytes())) for path in paths)
    return [replace(result, run_directory=Path(result.run_directory)) for result in results]


def _compute_checksum(rows: Dataset) -> int:
    """Return a checksum of the targets and weights, which identifies rows under any encoding."""
    targets = weights = 0
    for part in rows.partitions:
        # The checksum does not depend on which class is the event.
        targets = zlib.crc32((part.target != rows.sample_rows.target[0]).tobytes(), targets)
        weights = zlib.crc32(b"" if part.weight is None else part.weight.tobytes(), weights)
    return targets ^ weights
