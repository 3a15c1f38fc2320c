"""The HTML page of a run: its headline, effects, coefficients, metrics and plots."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from torchlogreg.formatting import format_count, format_list
from torchlogreg.report.content import (
    BASELINE_NOTE,
    DECISION_HEADINGS,
    IMBALANCED_METRICS,
    MetricsTable,
    ReportContent,
    format_decision,
    select_unusual_columns,
)
from torchlogreg.report.formatting import METRIC_NAMES, format_confidence_level, format_text
from torchlogreg.report.page import tables
from torchlogreg.report.page.charts import build_validation_charts
from torchlogreg.report.page.curves import build_curve_charts
from torchlogreg.report.page.effects import EffectCalculator
from torchlogreg.report.page.forest import ForestAxis
from torchlogreg.report.page.pixels import render_weight_images
from torchlogreg.report.page.rendering import PAGE, HtmlCell, HtmlTable, load_plots, write_page
from torchlogreg.report.page.scores import build_class_rows
from torchlogreg.report.page.study import build_study_tables
from torchlogreg.report.run_files import ReportData
from torchlogreg.report.summary import format_statistics
from torchlogreg.report.tables import InferenceTables

MAX_COLUMNS = 200
MAX_PANELS = 12
MAX_CURVES = 24
MAX_TABLE_ROWS = 300
MAX_WARNINGS = 20
_CARD_METRICS = ("accuracy", "balanced_accuracy", "roc_auc", "log_loss", "f1")

SCORE_PLOTS = {
    "confusion": "The predicted classes of each true class.",
    "roc": "How well rows are ranked, at every threshold. The top left corner is perfect.",
    "precision_recall": "The share of predicted positives that are correct, at each recall.",
    "calibration": "On the diagonal, predicted and observed rates agree.",
    "boundary": "Where the prediction changes.",
}
FIT_PLOTS = {
    "validation_curve": "The cross-validated score at each strength of the penalty.",
    "path": "The coefficients at each strength of the penalty.",
    "loss": "The loss after each step.",
}


def write_run_page(
    directory: Path,
    content: ReportContent,
    data: ReportData,
    command: str,
    warnings: Sequence[str],
) -> None:
    scores, spread = content.metrics_table, data.spread
    charts = build_validation_charts(data.primary, format_confidence_level(content.level))
    decisions, other_columns = select_unusual_columns(content.prepared.decisions, MAX_COLUMNS)
    rows = [[HtmlCell(text) for text in format_decision(decision)] for decision in decisions]
    write_page(
        directory / PAGE,
        "run.html",
        title=_format_title(content),
        headline=_format_headline(content),
        content=content,
        warnings=content.warnings + _limit_warnings(warnings),
        scores=scores,
        baseline=BASELINE_NOTE,
        cards=scores and _build_cards(scores),
        classes=scores and build_class_rows(scores.splits[scores.primary_split]),
        score_plots=load_plots(directory, SCORE_PLOTS),
        curves=[c for name, c in charts.items() if not (directory / f"plots/{name}.png").is_file()],
        fit_plots=load_plots(directory, FIT_PLOTS),
        model=spread and _describe_model(EffectCalculator(content, spread), data),
        manuscript=data.manuscript,
        study=_build_study(content),
        columns=HtmlTable([(name, False) for name in DECISION_HEADINGS], rows),
        other_columns=other_columns,
        command=command,
        max_table_rows=MAX_TABLE_ROWS,
    )


def _build_study(content: ReportContent) -> dict[str, HtmlTable]:
    if content.inference is None:
        return {}
    names = content.prepared.encoder.terms.names, content.prepared.target.labels
    source = InferenceTables(content.inference, content.fit.head.family, *names)
    return build_study_tables(source, ("term_tests", "variance_inflation", "influential_rows"))


def _limit_warnings(notes: Sequence[str]) -> list[str]:
    notes = [format_text(note, 600) for note in dict.fromkeys(notes)]
    more = len(notes) - MAX_WARNINGS
    return notes[:MAX_WARNINGS] + [f"And {more:,} more warnings."] * (more > 0)


def _describe_model(effects: EffectCalculator, data: ReportData) -> dict[str, Any]:
    """Return the template variables of the sections on effects and coefficients."""
    content, outputs = effects.content, _select_outputs(effects)
    count = 15 if len(outputs) == 1 else 8 if len(outputs) <= 3 else 4
    panels = {k: panel for k in outputs if (panel := effects.find_strongest(k, count))}
    plotted = [effect for panel in panels.values() for effect in panel]
    highlights = sorted(plotted, key=lambda e: (e.column != content.exposure, -e.importance))[:3]
    words = [
        (column, effects.output_labels[k], sides)
        for k in outputs
        for column, sides in effects.find_top_words(k, count)
        if any(sides)
    ]
    statistics: list[str] = []
    if inference := content.inference:
        statistics += format_statistics(inference.statistics, content.prepared.target.labels)
        statistics += map(format_text, inference.notes)
    return {
        "effects": effects,
        "panels": panels,
        "hidden_outputs": len(effects.outputs) - len(outputs),
        "forest": ForestAxis.from_effects(plotted, content.probabilistic),
        # A power or product cannot change while its factors are fixed.
        "highlights": [] if content.prepared.encoder.polynomial else highlights,
        "products": format_list([effects.terms.names[j] for j in effects.spread.products], 12),
        "words": words,
        "curves": list(islice(build_curve_charts(effects, data.curves), MAX_CURVES)),
        "images": render_weight_images(effects),
        "coefficients": tables.build_coefficient_rows(effects),
        "statistics": [*statistics, *content.notes],
        "total": len(effects.outputs) * (len(effects.terms) + len(effects.intercept_names))
        - effects.family.is_conditional,
    }


def _select_outputs(effects: EffectCalculator) -> list[int]:
    """Return the outputs of the `MAX_PANELS` most frequent classes."""
    if len(effects.outputs) <= MAX_PANELS:
        return effects.outputs
    per_class = effects.content.metrics["train"]["per_class"]
    return sorted(sorted(effects.outputs, key=lambda k: -per_class[k]["support"])[:MAX_PANELS])


def _format_title(content: ReportContent) -> str:
    target = content.prepared.target
    purpose = "Odds ratios for" if content.is_explanatory else "Predicting"
    if target.multilabel:
        return f"{purpose} {format_count(len(target.labels), 'label')}"
    # Quoted, since a column name may be a whole sentence.
    column = f"“{format_text(target.name, 60)}”"
    if target.trials:
        return f"{purpose} the rate of {column}"
    if len(target.labels) > 2:
        noun = "ordered classes" if content.fit.head.family.is_ordered else "classes"
        return f"{purpose} {column}: {len(target.labels):,} {noun}"
    other, event = (format_text(label, 40) for label in target.labels)
    return f"{purpose} {column}: {event} {'against' if content.is_explanatory else 'or'} {other}"


def _format_headline(content: ReportContent) -> str:
    if (scores := content.metrics_table) is None:
        return "The fit diverged, so there is no model to describe."
    metrics = scores.splits[scores.primary_split]
    if content.fit.head.family.is_conditional and metrics["roc_auc"] is not None:
        return (
            f"Within {format_count(metrics['groups'], scores.primary_split + ' group')}, the event "
            f"has the higher score in {metrics['roc_auc']:.1%} of the pairs with a non-event."
        )
    if (accuracy := metrics.get("accuracy")) is None:
        return "There were no rows to score."
    prepared, is_train = content.prepared, scores.primary_split == "train"
    name = "training" if is_train else scores.primary_split
    majority = _format_percentage(metrics["baseline"]["accuracy"])
    rows = format_count(metrics["rows"], f"{name} row") + ", by weight" * prepared.train.is_weighted
    if prepared.target.trials:
        rows = f"{sum(entry['support'] for entry in metrics['per_class']):,.10g} {name} trials"
    verb = "gets every label right for" if prepared.target.multilabel else "correctly classifies"
    caveat = " No rows were held out, so expect less on new ones." * is_train
    if scores.is_imbalanced:
        calibration = ""
        if (error := metrics["calibration_error"]) is not None:
            calibration = f" and a calibration error of {100 * error:.1f} percentage points"
        return (
            f"On {rows}, the model has a ROC AUC of {metrics['roc_auc']:.3f} (chance is 0.5)"
            f"{calibration}. The majority class makes up {majority} of them, so accuracy is "
            f"uninformative.{caveat}"
        )
    return (
        f"The model {verb} {_format_percentage(accuracy)} of {rows}; always predicting the "
        f"majority class gets {majority}.{caveat}"
    )


def _build_cards(scores: MetricsTable) -> list[tuple[str, str, str, bool]]:
    """Return the name, value and baseline text of up to 4 metrics, and whether each is better."""
    metrics, cards = scores.splits[scores.primary_split], []
    for key in IMBALANCED_METRICS if scores.is_imbalanced else _CARD_METRICS:
        value, baseline = metrics.get(key), metrics["baseline"].get(key)
        if value is not None and key == "calibration_error":
            # The baseline is calibrated by construction, so no model can beat it.
            cards.append((METRIC_NAMES[key], f"{value:.3f}", "0 is perfect", True))
        elif value is not None and baseline is not None:
            formatter = _format_percentage if key.endswith("accuracy") else "{:.3f}".format
            is_better = (baseline - value if key == "log_loss" else value - baseline) > 1e-9
            comparison = f"{'' if is_better else 'no better than '}baseline {formatter(baseline)}"
            cards.append((METRIC_NAMES[key], formatter(value), comparison, is_better))
    return cards[:4]


def _format_percentage(value: float) -> str:
    # Rounding must not display an imperfect accuracy as 100%.
    return f"{value:.1%}" if value == 1 or value < 0.9995 else "over 99.9%"
