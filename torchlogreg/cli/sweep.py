"""`torchlogreg train -m`: runs the jobs, then ranks them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torchlogreg.cli import messages
from torchlogreg.cli.config.catalog import get_groups
from torchlogreg.cli.config.composition import Composition, Tree, compose_config, expand_sweep
from torchlogreg.cli.config.overrides import find_swept_keys, format_hydra_arguments, format_values
from torchlogreg.cli.config.quoting import resolve_interpolations
from torchlogreg.cli.config.section import CommandContext
from torchlogreg.cli.sweep_job import SweepJob, read_job_results
from torchlogreg.cli.tracking import build_tracker, track_sweep
from torchlogreg.errors import InputError
from torchlogreg.pipeline.run_directory import RunDirectory, format_yaml
from torchlogreg.report.leaderboard import JobResult, Leaderboard, print_leaderboard, write_sweep
from torchlogreg.report.tracking import Tracker
from torchlogreg.run_outputs import SWEEP_CONFIG_FILE
from torchlogreg.runtime.threads import get_thread_count


def run_sweep(composition: Composition, directory: RunDirectory, command: str) -> int:
    """Run the jobs and write the leaderboard, which cites `command`. Return the exit status."""
    overrides, hydra = composition.overrides, composition.tree["hydra"]
    sweeper, swept_keys = hydra.get("sweeper", {}), find_swept_keys(overrides)
    if isinstance(direction := sweeper.get("direction"), list):
        raise InputError(
            "A job has one objective, its validation loss. Set hydra.sweeper.direction=minimize."
        )
    # A sweeper with `n_trials` samples the jobs itself.
    job_overrides = [] if "n_trials" in sweeper else expand_sweep(overrides)
    batch_size = len(job_overrides) or min(sweeper.get("n_trials", 1), sweeper.get("n_jobs", 1))
    cache: dict[str, Tree] = {}
    uses_hydra = composition.needs_hydra_runtime
    jobs = [] if uses_hydra else [compose_config(job, cache) for job in job_overrides]
    tracker = _build_sweep_tracker(composition, swept_keys)
    # This file marks the directory as a sweep's.
    arguments = {"overrides": {"task": format_hydra_arguments(composition.job_overrides)}}
    document = format_yaml(composition.tree | {"hydra": hydra | arguments})
    (directory.path / SWEEP_CONFIG_FILE).write_text(document, encoding="utf-8")
    swept_groups = frozenset(get_groups()) & {key.removesuffix("._target_") for key in swept_keys}
    with TemporaryDirectory(prefix=".results-", dir=directory.path) as results_path:
        task = SweepJob(
            frozenset(overrides).difference(swept_keys),
            CommandContext(swept_groups=swept_groups, is_sweep=True),
            count_job_threads(hydra.get("launcher", {}), batch_size, get_thread_count()),
            Path(results_path),
            maximize=direction == "maximize",
        )
        try:
            if uses_hydra or any(job.needs_hydra_runtime for job in jobs):
                composition.run_with_hydra(task, directory.path)
            else:
                for number, job in enumerate(jobs):
                    task(job, directory.path / str(number), number)
        except RuntimeError as error:
            # Jobs never raise, so a launcher's error means that a worker was killed or never began.
            if not type(error).__module__.startswith(("joblib.", "submitit.")):
                raise
            messages.print_to_stderr(
                f"Error: The launcher lost a job. Those that finished are in {directory}.\n{error}"
            )
            return messages.EXIT_FAILURE
        results = read_job_results(task.results_directory)

    with messages.capture_warnings(messages.make_warning_printer(task.shared.printed)):
        plots, html = (composition.tree["report"][key] is not False for key in ("plots", "html"))
        write_sweep(directory.path, results, plots=plots, html=html, command=command)
        for winner in Leaderboard.from_jobs(results).winners:
            if write_plots := task.shared.plot_writers.get(winner.number):
                write_plots()
    print_leaderboard(directory.display_path, results)
    status = _report_failures(results)
    if tracker:
        track_sweep(tracker, directory, format_values(composition.job_overrides), results)
    return status


def _build_sweep_tracker(composition: Composition, swept_keys: tuple[str, ...]) -> Tracker | None:
    if any(key.startswith("report.tracker") for key in swept_keys):
        raise InputError("A sweep has one tracker. Give report.tracker one value.")
    if composition.tree["report"].get("tracker") is None:
        return None
    return build_tracker(resolve_interpolations(composition.tree, ["report"])["report"]["tracker"])


def _report_failures(results: list[JobResult]) -> int:
    """Print each distinct failure once, with the jobs that had it. Return the exit status."""
    failed = [result for result in results if result.failure]
    print(f"{len(results) - len(failed)} of {len(results)} jobs finished.")
    for failure in dict.fromkeys(result.failure for result in failed):
        jobs = [result for result in failed if result.failure == failure]
        names = jobs[0].name if len(jobs) == 1 else " ".join(f"#{job.number}" for job in jobs)
        messages.print_to_stderr(f"Error: {names}  {jobs[0].outcome}: {failure}")
    return messages.EXIT_FAILURE if failed else 0


def count_job_threads(launcher: dict[str, Any], job_count: int, core_count: int) -> int | None:
    """Divide the cores among the jobs that `launcher` runs at once. None sets no limit."""
    class_name = launcher.get("_target_", "").rpartition(".")[2]
    if class_name == "JoblibLauncher":
        from joblib import effective_n_jobs

        return max(1, core_count // min(job_count, effective_n_jobs(launcher["n_jobs"])))
    # The rest are submitit's launchers, of which the local one starts every job at once.
    if class_name == "LocalLauncher":
        return launcher["cpus_per_task"] or max(1, core_count // job_count)
    return launcher.get("cpus_per_task")
