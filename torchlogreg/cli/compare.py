"""`torchlogreg compare`: tests two runs against each other on the rows that they share."""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchlogreg.cli.config import saved_config
from torchlogreg.cli.config.composition import compose_config, compose_run
from torchlogreg.cli.config.quoting import make_path, quote_literal
from torchlogreg.cli.job import RunSpec
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.pipeline.comparison import Comparison, SavedRun, compare_runs
from torchlogreg.pipeline.run_directory import RunDirectory
from torchlogreg.predictor import load
from torchlogreg.report.formatting import (
    METRIC_NAMES,
    align_columns,
    format_confidence_level,
    format_metric,
    format_p_value,
    format_text,
)

_NAMES = "A", "B"
_STATISTICS = {"log_likelihood": "log-likelihood", "aic": "AIC", "bic": "BIC"}


def run_compare_command(arguments: Sequence[str]) -> None:
    if len(arguments) != 2:
        raise InputError("compare needs two run directories: torchlogreg compare RUN_A RUN_B.")
    # The runs have reported their warnings about the data already.
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        runs = [_load_run(argument) for argument in arguments]
        comparisons = compare_runs(*runs)
    for name, run in zip(_NAMES, runs, strict=True):
        formula = run.predictor.encoder.formula
        print(format_text(f"{name}: {run.name}" + (f", {formula.text}" if formula else "")))
    level = runs[0].config.inference.confidence_level
    for comparison in comparisons:
        print("", *_format_scores(comparison), *_format_test(comparison, level), sep="\n")


def _load_run(argument: str) -> SavedRun:
    predictor = load(make_path(argument))
    assert predictor.path
    directory = RunDirectory(predictor.path.parent)
    try:
        metrics = json.loads((directory.path / "metrics.json").read_bytes())
        sections, rules_version = saved_config.read_saved_config(directory)
    except (OSError, ValueError):
        raise InputError(
            f"{argument} is not the directory of a finished run, with metrics.json and .hydra."
        ) from None
    composition = compose_run([f"trainer.resume={quote_literal(str(directory.path))}"])
    spec, defaults = RunSpec.from_composition(composition, None), compose_config({})
    if "path" in sections["data"] and not sections["data"]["path"]:
        raise InputError(
            f"{argument} was trained on a data frame, which compare cannot read again."
        )
    # Refits use the default solver, so no class that the run's config names is imported.
    names = [
        "loss",
        "optimizer",
        "batch",
        *["regularization"] * ("_target_" in sections["regularization"]),
    ]
    config = spec.config | {name: defaults.resolve_sections()[name] for name in names}
    config["trainer"] |= {"epochs": None, "device": "cpu"}
    overrides = {
        key: value for key, value in spec.overrides.items() if key.split(".")[0] not in names
    }
    choices = spec.choices | {name: defaults.choices[name] for name in names}
    context = replace(spec.context, rules_version=rules_version)
    pipeline = RunSpec(config, overrides, choices, None, context).build_pipeline()
    return SavedRun(argument, pipeline.config, predictor, metrics)


def _format_scores(comparison: Comparison) -> Iterator[str]:
    scores, is_training = comparison.scores, comparison.split == "train"
    count = scores[0].metrics["rows"]
    heading = f"On the {count:,} {'training' if is_training else 'test'} rows that both have"
    if any(item.row_count != count for item in scores):
        heading += f" (A has {scores[0].row_count:,}, B {scores[1].row_count:,})"
        heading += ", with both models fitted again" * is_training
    yield heading
    rows = [["", *_NAMES]]
    if is_training:
        rows.append(["parameters", *(f"{item.statistics['parameters']:,}" for item in scores)])
    for key, name in _STATISTICS.items():
        if all(key in item.statistics for item in scores):
            rows.append([name, *(f"{item.statistics[key]:,.2f}" for item in scores)])
    for key in ("log_loss", "brier", "roc_auc") * comparison.has_risks:
        rows.append([METRIC_NAMES[key], *(format_metric(item.metrics.get(key)) for item in scores)])
    yield from align_columns(rows)


def _format_test(comparison: Comparison, level: float) -> Iterator[str]:
    if (test := comparison.nested_test) and (index := comparison.nested_index) is not None:
        if not test.df:
            yield "A and B are the same model, so there is no test."
            return
        name = "Wald" if test.method == "wald" else "Likelihood-ratio"
        result = f"chi2({test.df}) {test.chi2:,.4f}, p {format_p_value(test.p_value)}"
        if design_df := comparison.scores[1 - index].statistics["design_df"]:
            result += f", by F with {design_df:,} df"
        result = result if test.chi2 >= 0 else "not valid, since the covariance is singular"
        yield f"{_NAMES[index]} is nested in {_NAMES[1 - index]}. {name} test: {result}"
    elif difference := comparison.loss_difference:
        mean, z, p_value, low, high = (
            float(getattr(difference, key)[0])
            for key in ("estimate", "z", "p_value", "ci_low", "ci_high")
        )
        result = f"z {z:.4f}, p {format_p_value(p_value)}" if low < high else "undefined"
        if comparison.split == "train":
            yield f"Neither is nested in the other. Vuong's test (positive favours B): {result}"
        else:
            interval = f", {format_confidence_level(level)} interval {low:.4f} to {high:.4f}"
            yield f"Log-loss of A minus B: {mean:.4f}{interval * (low < high)}"
            yield f"Paired test (positive favours B): {result}"
    else:
        yield "Neither is nested in the other."
