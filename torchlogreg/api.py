"""`torchlogreg.train`: the command line's run as a function."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from threading import Lock
from typing import Any

from torchlogreg.cli.config.catalog import SECTIONS
from torchlogreg.cli.config.composition import compose_config, parse_overrides
from torchlogreg.cli.config.quoting import format_value, make_path
from torchlogreg.cli.job import RunSpec, start_job
from torchlogreg.data.frames import from_frame, is_frame
from torchlogreg.errors import InputError
from torchlogreg.pipeline.result import RunResult
from torchlogreg.pipeline.run_directory import RunDirectory
from torchlogreg.runtime.threads import isolate_torch_state

# A job redirects the process-wide logger and warning handler to its directory.
_JOB_LOCK = Lock()


@isolate_torch_state
def train(
    data: Any,
    target: Any = None,
    output_directory: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
) -> RunResult:
    """Train as `torchlogreg train` does, with the same defaults.

    Parameters
    ----------
    data : path, or a pandas, polars or Arrow frame
    target : column name, or a list of them for multilabel data
        The default is the last column.
    output_directory : path
        The run directory to write. Without it, nothing is written.
    config : dict
        The command line's keys, such as `{"experiment": "inference", "data.drop": ["id"]}`.
    """
    is_path = isinstance(data, str | os.PathLike)
    if not (is_path or is_frame(data)):
        raise InputError(
            f"data must be a path or a data frame, not {type(data).__name__}. For arrays, use "
            "torchlogreg.LogisticRegression."
        )
    values = _flatten_config(config or {}) | {"data": "file"}
    if is_path:
        values["data.path"] = os.fspath(data)
    if target is not None:
        if "data.target" in values:
            raise InputError("target and config['data.target'] are both given. Remove one.")
        values["data.target"] = target
    directory = None
    if output_directory is not None:
        directory = RunDirectory(
            make_path(os.fspath(output_directory)).absolute(), "output_directory"
        )
    resume = values.get("trainer.resume")
    if resume and not (directory and directory.path.resolve() == make_path(resume).resolve()):
        raise InputError("A resumed run continues in its directory: pass it as output_directory.")

    arguments = [f"{key}={format_value(value)}" for key, value in values.items()]
    composition = compose_config(parse_overrides(arguments, is_sweep=False))
    spec = RunSpec.from_composition(composition, directory)
    result = _run_pipeline(spec if is_path else replace(spec, table=from_frame(data)))
    if result.has_diverged:
        raise InputError(f"The fit diverged. {result.fit.advice}")
    if result.fit.advice:
        from sklearn.exceptions import ConvergenceWarning

        message = f"The fit ended as {result.fit.status}. {result.fit.advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return result


def _flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with a nested section such as `{"data": {"drop": ...}}` as dotted keys."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        is_section = key in SECTIONS and isinstance(value, Mapping)
        values |= {f"{key}.{name}": value[name] for name in value} if is_section else {key: value}
    for key in values:
        if key in ("data", "data.path") or (key.startswith("hydra") and key != "hydra.searchpath"):
            raise InputError(
                f"config cannot set {key}. The arguments data and output_directory give the input "
                "and the output of one run."
            )
    return values


def _run_pipeline(spec: RunSpec) -> RunResult:
    if spec.directory is None:
        if spec.config["report"].get("tracker") is not None:
            raise InputError("report.tracker logs the files of a run. Pass output_directory.")
        return spec.build_pipeline().run()
    if spec.config["trainer"]["resume"] is None:
        spec.directory.require_unused()
    spec.directory.ensure_writable()
    captured: list[Warning] = []
    try:
        with _JOB_LOCK, start_job(spec, captured.append) as job:
            # No command line repeats a run on a frame.
            command = job.command if spec.table is None else ""
            track_run = job.build_tracking_callback()
            result = job.pipeline.run(command=command, warnings=job.warnings)
        track_run(result)
        return result
    finally:
        # The job captures warnings for its log and report; here the caller's filters apply.
        for warning in captured:
            warnings.warn(warning, stacklevel=4)
