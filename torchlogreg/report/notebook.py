"""The HTML that a notebook shows for a `Summary` or a `RunResult`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchlogreg.report.formatting import format_text
from torchlogreg.report.page.rendering import render_template
from torchlogreg.report.page.study import build_study_tables
from torchlogreg.report.summary import format_statistics
from torchlogreg.report.tables import InferenceTables

if TYPE_CHECKING:
    from torchlogreg.report.content import MetricsTable
    from torchlogreg.report.summary import Summary

MAX_COEFFICIENTS = 100
_CAPTIONS = {"term_tests": "Term tests", "contrasts": "Contrasts"}


def render_summary(summary: Summary, title: str = "", scores: MetricsTable | None = None) -> str:
    """Return plain tables, which take the notebook's own style."""
    inference = summary.inference
    tables, remainder = summary.list_coefficient_tables(MAX_COEFFICIENTS)
    if inference:
        source = InferenceTables(inference, summary.head.family, summary.terms, summary.labels)
        for name, table in build_study_tables(source, list(_CAPTIONS)).items():
            rows = [[cell.text for cell in row] for row in table.rows]
            tables.append((_CAPTIONS[name], [[text for text, _ in table.headings], *rows]))
    if scores:
        rows = [["", *scores.headings], *([name, *row] for name, row in scores.rows.items())]
        # Without p-values, the scores are the main result.
        tables.insert(len(tables) if inference and inference.has_tests else 0, ("Scores", rows))
    notes = [remainder, *format_statistics(summary.statistics, summary.labels)]
    notes += [*(inference.notes if inference else ()), *summary.notes]
    notes += scores.notes if scores else []
    lines = [format_text(note) for note in notes if note]
    return render_template("notebook.html", title=title, tables=tables, notes=lines)
