"""Builds the manuscript of a run with p-values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from torchlogreg.report.formatting import format_text
from torchlogreg.report.manuscript.counts import count_levels
from torchlogreg.report.manuscript.document import Manuscript, ManuscriptTable, Row
from torchlogreg.report.manuscript.methods import format_methods
from torchlogreg.report.manuscript.odds_ratios import (
    OddsRatioTable,
    format_p,
    format_ratio_interval,
)
from torchlogreg.report.variables import Curve, ReportVariable, get_variable_label, list_variables

if TYPE_CHECKING:
    from torchlogreg.features.prepare import PreparedData
    from torchlogreg.inference import Inference
    from torchlogreg.inference.results import Contrast
    from torchlogreg.report.content import ReportContent

# By default, crude models are fitted up to this many variables, and rows × variables.
MAX_CRUDE_MODELS, MAX_CRUDE_CELLS = 40, 1_000_000
_QUANTITY_NAMES = {
    "risk": "Adjusted risk, %",
    "risk_difference": "Risk difference, percentage points",
    "risk_ratio": "Risk ratio",
    "odds_ratio": "Odds ratio",
}


def build_manuscript(content: ReportContent, curves: Mapping[str, Curve]) -> Manuscript:
    """Collective."""
    inference, prepared = content.inference, content.prepared
    assert inference
    variables = list_variables(prepared.encoder, content.exposure)
    observed = _select_observed_rows(prepared)
    crude, notes = _fit_crude_models(content, variables, observed)
    notes += ["Counts and crude odds ratios use the observed values only."] * bool(observed)
    weight_type = inference.statistics["weight_type"]
    is_sampled = weight_type in ("sampling", "unknown") and not prepared.target.trials
    notes += ["Counts and percentages are unweighted."] * is_sampled
    counts = dict.fromkeys(
        (v.name for v in variables), count_levels(prepared.train, not is_sampled)
    )
    counts |= {name: count_levels(rows.train, not is_sampled) for name, rows in observed.items()}
    tables = [
        OddsRatioTable(content, inference, variables, counts, curves, crude).build_table(notes)
    ]
    if inference.contrasts:
        tables.append(_build_contrast_table(content, inference))
    return Manuscript(tables, format_methods(content, inference, variables, bool(crude)))


def _select_observed_rows(prepared: PreparedData) -> dict[str, PreparedData]:
    """Return, for each column with multiple imputations, the rows in which it is observed."""
    if not (imputations := prepared.imputations):
        return {}
    subsets, strata = {}, prepared.strata
    for column, variable in zip(
        imputations.cases.columns, imputations.equations.variables, strict=True
    ):
        rows = np.flatnonzero(~variable.is_missing)
        subsets[column.name] = replace(
            prepared,
            train=prepared.train.take(rows),
            groups=None if prepared.groups is None else prepared.groups[rows],
            strata=strata and replace(strata, indexes=strata.indexes[rows]),
        )
    return subsets


def _fit_crude_models(
    content: ReportContent, variables: list[ReportVariable], observed: Mapping[str, PreparedData]
) -> tuple[dict[str, Inference | None], list[str]]:
    """Return the model of each variable alone by name, or else a note that says why not."""
    prepared = content.prepared
    names = {name: columns for name, sources, columns in variables if len(sources) == 1}
    has_intercept = prepared.options.fit_intercept or content.fit.head.family.is_conditional
    if content.fit_crude is None or content.crude is False or not has_intercept:
        return {}, []
    is_large = len(names) > MAX_CRUDE_MODELS or len(names) * len(prepared.train) > MAX_CRUDE_CELLS
    if is_large and content.crude is None:
        return {}, ["Crude odds ratios of a model this large need report.crude=true."]
    return {
        name: content.fit_crude(observed.get(name, prepared), columns)
        for name, columns in names.items()
    }, []


def _build_contrast_table(content: ReportContent, inference: Inference) -> ManuscriptTable:
    labels, sections = content.prepared.target.labels, dict[str, list[Row]]()
    for contrast in inference.contrasts:
        title = _QUANTITY_NAMES[contrast.quantity]
        title += "" if contrast.output is None else f" ({labels[contrast.output]})"
        name = contrast.level + f" at {contrast.modifier}" * bool(contrast.modifiers)
        p_value = "" if contrast.quantity == "risk" else format_p(contrast.p_value)
        row = Row([format_text(name), _format_contrast(contrast), p_value], "level")
        sections.setdefault(format_text(title), []).append(row)
    rows = [row for title, items in sections.items() for row in (Row([title]), *items)]
    exposure = get_variable_label(content.prepared.encoder, inference.statistics["exposure"])
    headings = "Quantity", f"Estimate ({content.confidence_level} CI)", "P"
    note = "Differences and ratios are against the reference level."
    return ManuscriptTable(format_text(f"Adjusted contrasts of {exposure}"), headings, rows, note)


def _format_contrast(contrast: Contrast) -> str:
    values = contrast.estimate, contrast.ci_low, contrast.ci_high
    if contrast.ci_low != contrast.ci_low:
        return "not estimable"
    if contrast.quantity.endswith("ratio"):
        return format_ratio_interval(*values)
    decimals = 1 if contrast.ci_high - contrast.ci_low > 0.005 else 3
    return "{} ({} to {})".format(*(f"{100 * value:z.{decimals}f}" for value in values))
