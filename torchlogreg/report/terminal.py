"""Terminal output: the column table and the summary of a run."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from torchlogreg.metrics.evaluation import Metrics
from torchlogreg.report.content import (
    BASELINE_NOTE,
    DECISION_HEADINGS,
    MetricsTable,
    ReportContent,
    describe_threshold,
    format_decision,
    select_unusual_columns,
)
from torchlogreg.report.formatting import format_text
from torchlogreg.report.summary import Summary
from torchlogreg.runtime.distributed import get_process_group

if TYPE_CHECKING:
    from torchlogreg.features.prepare import PreparedData
    from torchlogreg.features.type_inference.column_types import ColumnDecision

MAX_COLUMNS, MAX_COEFFICIENTS = 40, 60
# A larger group of similar columns is abbreviated to `EXAMPLE_COUNT` of them.
MAX_SIMILAR_COLUMNS, EXAMPLE_COUNT = 12, 3
_MIN_METRICS_WIDTH = 120
_NUMBER = re.compile(r"-?\d[\d.,]*(e[-+]?\d+)?")


def create_console() -> Console:
    # Markup and emoji codes such as [bold] may occur in column names, and are printed as is.
    is_quiet = not get_process_group().is_rank_zero
    return Console(markup=False, emoji=False, highlight=False, quiet=is_quiet)


class _TextTable(Table):
    """A table of strings, laid out by padding them. rich's layout takes 0.1 ms per cell."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = [[str(column.header), *map(str, column.cells)] for column in self.columns]
        gap = " " * (self.padding[1] + 1 + self.padding[3])
        widths = [max(map(cell_len, "\n".join(cells).split("\n"))) for cells in columns]
        available_width = options.max_width - len(gap) * (len(columns) - 1)
        wrappable = [index for index, column in enumerate(self.columns) if not column.no_wrap]
        for _ in range(sum(widths) - available_width if wrappable else 0):
            widest = max(wrappable, key=widths.__getitem__)
            widths[widest] = max(widths[widest] - 1, min(widths[widest], 2))
        row_styles = ["bold", *(row.style for row in self.rows)]
        for index, cells in enumerate(zip(*columns, strict=True)):
            wrapped = [_wrap_cell(console, *pair) for pair in zip(cells, widths, strict=True)]
            height = max(map(len, wrapped))
            # Headings are aligned at the bottom.
            wrapped = [[""] * (0 if index else height - len(lines)) + lines for lines in wrapped]
            for line in zip_longest(*wrapped, fillvalue=""):
                for column, text, width in zip(self.columns, line, widths, strict=True):
                    padding = " " * (width - cell_len(text))
                    text = padding + text if column.justify == "right" else text + padding
                    style = Style.parse(
                        f"{column.style if index else ''} {row_styles[index] or ''}"
                    )
                    yield Segment(text if column is self.columns[0] else gap + text, style)
                yield Segment.line()
            if not index:
                rule = "-" if options.ascii_only else "─"
                yield Segment(rule * (sum(widths) + len(gap) * (len(columns) - 1)) + "\n")


def _wrap_cell(console: Console, text: str, width: int) -> list[str]:
    if "\n" not in text and cell_len(text) <= width:
        return [text]
    return [line.plain.rstrip() for line in Text(text).wrap(console, width, overflow="fold")]


def create_table() -> Table:
    return _TextTable()


def print_line(console: Console, label: str, text: str | Text) -> None:
    # The terminal wraps long lines, so that a path can be copied in one piece.
    console.print(Text.assemble((f"{label:<7} ", "bold"), text), soft_wrap=True)


def print_files(console: Console, directory: Path) -> None:
    """Print `directory` and its entries, except the numbered directories of a sweep's jobs."""
    if not get_process_group().is_rank_zero:  # The directory may not exist on other ranks.
        return
    print_line(console, "Files", Text(format_text(directory), "cyan"))
    paths = (path for path in sorted(directory.iterdir()) if not path.name.isdecimal())
    names = (format_text(path.name) + "/" * path.is_dir() for path in paths if path.name[0] != ".")
    print_line(console, "", Text("  ".join(names), "dim"))


def print_columns(prepared: PreparedData) -> None:
    """Print how each input column is used, and the config key that overrides it."""
    if not prepared.decisions:
        return
    decisions, rest = _collapse_similar_columns(prepared.decisions), ""
    if len(decisions) > MAX_COLUMNS:
        decisions, rest = select_unusual_columns(prepared.decisions, MAX_COLUMNS)
    table = create_table()
    for heading in DECISION_HEADINGS:
        table.add_column(heading, overflow="fold", style="dim" if "with" in heading else "")
    for decision in decisions:
        table.add_row(*format_decision(decision))
    console = create_console()
    console.print(table)
    if rest:
        console.print(rest)
    console.print()


def _collapse_similar_columns(decisions: Sequence[ColumnDecision]) -> list[ColumnDecision]:
    """Abbreviate large groups of decisions that differ only in their names and numbers."""
    signatures = [
        (decision.role, decision.config_keys, _NUMBER.sub("", decision.description or ""))
        for decision in decisions
    ]
    total, seen, collapsed = Counter(signatures), Counter[tuple[str, str, str]](), []
    for decision, signature in zip(decisions, signatures, strict=True):
        seen[signature] += 1
        if total[signature] <= MAX_SIMILAR_COLUMNS or seen[signature] <= EXAMPLE_COUNT:
            collapsed.append(decision)
        elif seen[signature] == EXAMPLE_COUNT + 1:
            rest = f"and {total[signature] - EXAMPLE_COUNT:,} more"
            collapsed.append(replace(decision, name=rest, description="listed in train.log"))
    return collapsed


def print_summary(directory: Path, content: ReportContent) -> None:
    """Print the model, the fit's status, its coefficients and metrics, and the output files."""
    console, fit = create_console(), content.fit
    for label, text in content.facts.items():
        print_line(console, label, text)
    status, colour = content.status
    print_line(console, "Fit", Text.assemble((status, f"bold {colour}"), " ", content.duration))
    if fit.advice:
        print_line(console, "Advice", Text(format_text(fit.advice), colour))
    if inference := content.inference:
        console.print()
        if inference.has_tests:
            terms, labels = content.prepared.encoder.terms.names, content.prepared.target.labels
            table = Summary(fit.head, terms, labels, inference).format_table(MAX_COEFFICIENTS)
            console.print("\n".join(table), soft_wrap=True)
        for note in inference.notes:
            print_line(console, "Note", format_text(note))
    if content.metrics_table:
        console.print()
        _print_metrics_table(console, content.metrics_table)
    for note in content.notes:
        print_line(console, "Note", format_text(note))
    for warning in content.warnings:
        print_line(console, "Warning", Text(warning, "yellow"))
    print_files(console, directory)


def print_scores(scores: Metrics, threshold: float | None = None, level: float = 0.95) -> None:
    """Print the metrics `scores` of one data set beside their baseline."""
    console = create_console()
    _print_metrics_table(console, MetricsTable({"model": scores}, level))
    labels = [entry["class"] for entry in scores["per_class"]]
    if labels and (rule := describe_threshold(threshold, labels)):
        print_line(console, "Rule", rule)


def _print_metrics_table(console: Console, metrics: MetricsTable) -> None:
    table = create_table()
    table.add_column("")
    for name in metrics.headings:
        style = (
            "bold" if name == metrics.primary_split else "dim" if name.endswith("baseline") else ""
        )
        table.add_column(name, justify="right", style=style)
    for name, cells in metrics.rows.items():
        table.add_row(name, *cells)
    # A narrow terminal would otherwise wrap or truncate the numbers.
    console.width = max(console.width, _MIN_METRICS_WIDTH)
    console.print(table)
    console.print(BASELINE_NOTE, style="dim")
    console.print()
    for note in metrics.notes:
        print_line(console, "Note", note)
