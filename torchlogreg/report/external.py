"""External validation: the report that `predict` writes beside its output for labelled rows."""

import json
import os
from itertools import count
from pathlib import Path

from torchlogreg.atomic import replace_atomically
from torchlogreg.errors import InputError
from torchlogreg.formatting import format_count
from torchlogreg.metrics.evaluation import Evaluation, make_json_safe
from torchlogreg.predictor import Predictor
from torchlogreg.report.content import BASELINE_NOTE, MetricsTable, describe_threshold
from torchlogreg.report.formatting import format_confidence_level, format_text
from torchlogreg.report.page.charts import build_validation_charts
from torchlogreg.report.page.rendering import write_page
from torchlogreg.report.page.scores import build_class_rows

_GENERATOR = "torchlogreg predict"
# By suffix, the text near the start of a file that this module wrote.
_SIGNATURES = {
    "report.html": f'<meta name="generator" content="{_GENERATOR}">',
    "metrics.json": f'{{\n  "generator": "{_GENERATOR}",',
}


def write_external_report(
    output: Path, source: Path, model: Predictor, evaluation: Evaluation, level: float
) -> list[Path]:
    """Write a page and a JSON file beside `output`, and return their paths."""
    page_path, json_path = paths = _choose_paths(output)
    metrics, labels = evaluation.metrics, model.target.labels
    origins = {"model": str(model.path), "input": str(source.absolute())}
    document = {"generator": _GENERATOR, **origins, "level": level, **metrics}
    text = json.dumps(make_json_safe(document | {"curves": evaluation.curves}), indent=2)
    facts = {
        "Model": format_text(model.path),
        "Data": format_text(source.absolute()),
        "Event": not model.target.multilabel and len(labels) == 2 and format_text(labels[1], 60),
        "Rule": describe_threshold(model.threshold, labels),
    }
    try:
        with replace_atomically(json_path) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8", newline="\n")
        write_page(
            page_path,
            "external.html",
            generator=_GENERATOR,
            title=f"External validation on “{format_text(source.name, 60)}”",
            headline=f"The saved model, with no refit, on {format_count(metrics['rows'], 'row')} "
            "with labels. The scores are optimistic if it was trained on any of them.",
            sources={name: value for name, value in facts.items() if value},
            scores=MetricsTable({"model": metrics}, level),
            baseline=BASELINE_NOTE,
            classes=build_class_rows(metrics),
            curves=build_validation_charts(evaluation, format_confidence_level(level)).values(),
            command="",
        )
    except OSError as error:
        raise InputError(
            f"The predictions are written, but {page_path} cannot be: {error.strerror}. "
            "report=false skips it."
        ) from None
    return paths


def _choose_paths(output: Path) -> list[Path]:
    """Return the first paths, numbered if need be, that are free or hold an earlier report."""
    stems = (output.stem + f"-{number}" * (number > 1) for number in count(1))
    candidates = ([output.with_name(f"{stem}.{x}") for x in _SIGNATURES] for stem in stems)
    return next(x for x in candidates if all(map(_is_replaceable, x, _SIGNATURES.values())))


def _is_replaceable(path: Path, signature: str) -> bool:
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK | os.W_OK):
        return False
    with path.open("rb") as file:
        return signature.encode() in file.read(200)
