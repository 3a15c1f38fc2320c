"""The term tests, the exposure's contrasts and the diagnostics of a fit, as aligned text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchlogreg.report.formatting import (
    align_columns,
    format_level_headings,
    format_number,
    format_p_value,
    format_text,
)

if TYPE_CHECKING:
    from torchlogreg.inference import Inference
    from torchlogreg.inference.results import Diagnostics


def format_study(inference: Inference, labels: Sequence[Any], max_rows: int | None) -> list[str]:
    """Return a section for each result that `inference` has, each after an empty line."""
    sections = [
        _format_term_tests(inference, labels, max_rows),
        _format_contrasts(inference, labels, max_rows),
        _format_diagnostics(inference.diagnostics) if inference.diagnostics else (),
    ]
    return [line for lines in map(list, sections) if lines for line in ("", *lines)]


def _format_term_tests(
    inference: Inference, labels: Sequence[Any], max_rows: int | None
) -> Iterator[str]:
    if not (tests := inference.term_tests):
        return
    statistics = inference.statistics
    name = "Wald" if statistics["term_tests"] == "wald" else "likelihood-ratio"
    if name != "Wald" and statistics["method"] == "firth":
        name = f"penalised {name}"
    design_df = statistics["design_df"]
    method = f", by F with {design_df:,} df" if design_df else ""
    yield f"Type II {name} tests" + (", pooled by D1" if inference.pooling else method)
    rows = [
        [_prefix_class(t.term, t.output, labels), str(t.df), f"{t.chi2:,.2f}".replace("nan", ""),
         format_p_value(t.p_value)]
        for t in tests[:max_rows]
    ]  # fmt: skip
    yield from align_columns([["term", "df", "chi2", "p"], *rows])
    if len(tests) > len(rows):
        yield f"and {len(tests) - len(rows):,} more rows in term_tests.csv"


def _format_contrasts(
    inference: Inference, labels: Sequence[Any], max_rows: int | None
) -> Iterator[str]:
    if not (contrasts := inference.contrasts):
        return
    yield f"Contrasts of {format_text(inference.statistics['exposure'], 60)}"
    rows = [["quantity", "estimate", *format_level_headings(inference.statistics["level"]), "p"]]
    for item in contrasts[:max_rows]:
        name = f"{item.quantity.replace('_', ' ')}, {format_text(item.level, 30)}"
        name += f" at {format_text(item.modifier, 40)}" * bool(item.modifiers)
        values = (format_number(x, 4) for x in (item.estimate, item.ci_low, item.ci_high))
        name = _prefix_class(name, item.output, labels, None)
        rows.append([name, *values, format_p_value(item.p_value)])
    yield from align_columns(rows)
    if len(contrasts) >= len(rows):
        yield f"and {len(contrasts) - len(rows) + 1:,} more rows in contrasts.csv"


def _format_diagnostics(diagnostics: Diagnostics) -> Iterator[str]:
    parts = []
    if (ratio := diagnostics.events_per_parameter) is not None:
        parts.append(f"{ratio:,.1f} events per parameter")
    if factors := [f for f in diagnostics.variance_inflation if not math.isnan(f.scaled_gvif)]:
        # Two terms always tie, so rounding error must not decide which one is named.
        largest = max(factors, key=lambda factor: round(factor.scaled_gvif, 6))
        value, name = format_number(largest.scaled_gvif**2), format_text(largest.term, 40)
        parts.append(f"largest variance inflation per df {value} ({name})")
    if diagnostics.influential_rows:
        row = max(diagnostics.influential_rows, key=lambda row: row.cooks_distance)
        location = f"row {row.row}" + f" of {format_text(row.file)}" * bool(row.file)
        parts.append(f"largest Cook's distance {format_number(row.cooks_distance)} ({location})")
    if parts:
        yield f"Diagnostics: {'; '.join(parts)}."


def _prefix_class(
    name: str, output: int | None, labels: Sequence[Any], width: int | None = 40
) -> str:
    prefix = "" if output is None else f"{format_text(labels[output], 30)}: "
    return prefix + format_text(name, width)
