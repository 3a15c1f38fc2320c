"""The tables of term tests, contrasts and diagnostics, for the page and for notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchlogreg.report.formatting import format_number, format_p_value, format_text
from torchlogreg.report.page.rendering import HtmlCell, HtmlTable, make_numeric_cell

if TYPE_CHECKING:
    from torchlogreg.report.tables import InferenceTables

MAX_ROWS = 200
_HEADINGS = {
    "chi2": "χ²",
    "p_value": "p",
    "std_error": "std. error",
    "gvif": "GVIF",
    "scaled_gvif": "GVIF^(1/2df)",
    "cooks_distance": "Cook's distance",
}


def build_study_tables(tables: InferenceTables, names: Sequence[str]) -> dict[str, HtmlTable]:
    """Return the first `MAX_ROWS` rows of each CSV table in `names` that the fit has."""
    built = ((name, tables.build_table(name)) for name in names)
    return {name: _format_table(columns) for name, columns in built if columns}


def _format_table(columns: dict[str, Any]) -> HtmlTable:
    headings, cells = [], []
    for key, values in columns.items():
        is_numeric = not isinstance(values, list)
        headings.append((_HEADINGS.get(key, key.replace("ci_", "")), is_numeric))
        cells.append([_format_cell(key, value) for value in values[:MAX_ROWS]])
    return HtmlTable(headings, [list(row) for row in zip(*cells, strict=True)])


def _format_cell(key: str, value: Any) -> HtmlCell:
    if isinstance(value, str):
        return HtmlCell(format_text(value, 80))
    if key in ("df", "row"):
        return make_numeric_cell(value, str(value))
    return make_numeric_cell(value, (format_p_value if key == "p_value" else format_number)(value))
