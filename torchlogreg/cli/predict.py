"""`torchlogreg predict`: scores a file with a saved model."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchlogreg.cli import messages
from torchlogreg.cli.config.catalog import read_config_file
from torchlogreg.cli.config.composition import apply_values
from torchlogreg.cli.config.overrides import parse_command_arguments
from torchlogreg.cli.config.quoting import make_path, resolve_interpolations
from torchlogreg.cli.config.schema import (
    PredictSettings,
    ReadSettings,
    convert_settings,
    get_set_fields,
)
from torchlogreg.data.options import ReadOptions
from torchlogreg.errors import InputError
from torchlogreg.report.formatting import format_text

if TYPE_CHECKING:
    from torchlogreg.predictor import Predictor
    from torchlogreg.predictor.scoring import ScoredRows

_DEFAULT_OUTPUT = Path("predictions.csv")


def run_predict_command(arguments: Sequence[str]) -> None:
    values = read_command_values("predict", arguments)
    settings = convert_settings(values, PredictSettings)
    options = ReadOptions(**get_set_fields(convert_settings(values, ReadSettings)))
    if settings.run is None or settings.input is None:
        raise InputError("predict needs run=RUN_DIR and input=FILE, and takes output=FILE.")
    if settings.output is None and _DEFAULT_OUTPUT.exists():
        raise InputError(f"{_DEFAULT_OUTPUT} exists already. Name another file with output=FILE.")
    output = make_path(settings.output or _DEFAULT_OUTPUT)
    with redirect_messages(output):
        _score_file(settings, output, options)


def read_command_values(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Return the config file of `command`, with the overrides `arguments` applied."""
    values = apply_values(read_config_file(command), parse_command_arguments(command, arguments))
    return resolve_interpolations(values, values)


def load_run(run: Path) -> Predictor:
    from torchlogreg.predictor import load

    model = load(run)
    if model.path and run.absolute() not in (model.path, model.path.parent):
        print(f"Using the sweep's best run, {format_text(model.path.parent)}")
    if model.array_head.family.is_conditional:
        messages.warn_about_input(
            "A conditional model estimates no risks: each probability is that of being the event "
            "in a pair with a row whose terms are all 0. Compare them only within a group."
        )
    return model


@contextmanager
def redirect_messages(output: Path) -> Iterator[None]:
    """Print warnings as single lines, and keep messages out of `output` if that is stdout."""
    with (
        messages.capture_warnings(messages.make_warning_printer()),
        redirect_stdout(sys.stderr if _is_stdout(output) else sys.stdout),
    ):
        yield


def _is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def _score_file(settings: PredictSettings, output: Path, options: ReadOptions) -> None:
    from torchlogreg.data.read import read_batches
    from torchlogreg.formatting import format_count
    from torchlogreg.pipeline.source import get_column_names, resolve_column_list
    from torchlogreg.predictor import predict_file

    model, source = load_run(make_path(settings.run)), make_path(settings.input)
    keep: Sequence[str] = settings.keep or ()
    if len(keep) == 1 and "," in keep[0]:
        batch = next(read_batches(source, options, model.layout))
        keep = resolve_column_list(keep, get_column_names(batch))
    scored = predict_file(
        model, source, output, keep, options, settings.explain or 0, bool(settings.intervals)
    )
    if scored.logit_stream is not None and not model.array_head.family.is_conditional:
        _report_scores(model, scored, source, output, settings.report is not False)
    print(f"Wrote {format_count(scored.rows, 'prediction')} to {format_text(output)}")


def _report_scores(
    model: Predictor, scored: ScoredRows, source: Path, output: Path, writes_report: bool
) -> None:
    from torchlogreg.metrics.evaluation import evaluate_logits
    from torchlogreg.report.terminal import print_scores

    assert scored.logit_stream
    arguments = model.probabilistic, model.target.labels, scored.sampling
    evaluation = evaluate_logits(model.array_head, scored.logit_stream, *arguments)
    print_scores(evaluation.metrics, model.threshold, scored.sampling.level)
    # A pipe or a device has no directory for the report.
    is_file = output.is_file() and output.absolute().parent not in (Path("/dev"), Path("/dev/fd"))
    if writes_report and is_file and evaluation.class_counts:
        from torchlogreg.report.external import write_external_report

        paths = write_external_report(output, source, model, evaluation, scored.sampling.level)
        print(f"Wrote the scores to {' and '.join(map(format_text, paths))}")
