"""Builds the tracker that `report.tracker` names, and sends it finished runs and sweeps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchlogreg.cli.config.saved_config import flatten_sections, read_saved_config
from torchlogreg.cli.config.section import CommandContext, Section
from torchlogreg.cli.config.targets import build_object
from torchlogreg.errors import InputError
from torchlogreg.pipeline.run_directory import RunDirectory
from torchlogreg.report.tracking import TrackedRun, Tracker, read_scores

if TYPE_CHECKING:
    from torchlogreg.report.leaderboard import JobResult


def build_tracker(setting: Any) -> Tracker:
    """Return the tracker for the value of `report.tracker`, connected to its store."""
    if setting == "mlflow":
        from torchlogreg.report.mlflow_tracker import MlflowTracker

        return _call_tracker(MlflowTracker, "report.tracker=mlflow cannot open its store")
    if not (isinstance(setting, dict) and setting.get("_target_")):
        raise InputError(
            f"report.tracker must be mlflow, not {setting!r}. For your own class, write "
            "report.tracker._target_=module.Class."
        )
    tracker = build_object(Section("report.tracker", setting, None, CommandContext()))
    if not isinstance(tracker, Tracker):
        raise InputError(f"report.tracker._target_={setting['_target_']} has no log_run method.")
    return tracker


def track_run(tracker: Tracker, directory: RunDirectory, failure: str | None) -> None:
    _log_run(tracker, replace(_read_run(directory), failure=failure))


def track_sweep(
    tracker: Tracker,
    directory: RunDirectory,
    overrides: dict[str, str],
    jobs: Sequence["JobResult"],
) -> None:
    """Log a parent run with the best job's scores, and a child run for each of `jobs`."""
    from torchlogreg.report.leaderboard import Leaderboard

    children = {}
    for job in jobs:
        run = _read_run(RunDirectory(job.run_directory))
        config = run.config or job.choices
        children[job.number] = replace(run, name=job.name, config=config, failure=job.failure)
    best = Leaderboard.from_jobs(jobs).best
    scores = {"best_job": best.number, **children[best.number].scores} if best else {}
    failure = "Every job failed." if all(job.failure for job in jobs) else None
    path, config = directory.path, _omit_tracker(overrides)
    _log_run(tracker, TrackedRun(path.name, path, config, scores, failure, [*children.values()]))


def _read_run(directory: RunDirectory) -> TrackedRun:
    config = {}
    # A job whose config is invalid does not save it.
    with suppress(InputError, OSError):
        config = _omit_tracker(flatten_sections(read_saved_config(directory)[0]))
    return TrackedRun(directory.path.name, directory.path, config, read_scores(directory.path))


def _omit_tracker(config: dict[str, Any]) -> dict[str, Any]:
    """Omit the unset keys, and the tracker's arguments, which may include an access token."""
    return {k: v for k, v in config.items() if v is not None and not k.startswith("report.tracker")}


def _log_run(tracker: Tracker, run: TrackedRun) -> None:
    message = f"The results are in {RunDirectory(run.directory)}, but report.tracker failed"
    _call_tracker(lambda: tracker.log_run(run), message)


def _call_tracker[Result](function: Callable[[], Result], message: str) -> Result:
    """Raise any error of a tracker's client library as one line that starts with `message`."""
    try:
        return function()
    except InputError:
        raise
    except Exception as error:
        detail = str(error).strip().partition("\n")[0]
        raise InputError(f"{message}: {type(error).__name__}: {detail}") from error
