"""The table of scores by class, which the pages of a run and of `predict` share."""

from torchlogreg.metrics.evaluation import Metrics
from torchlogreg.report.formatting import METRIC_NAMES, format_metric, format_text
from torchlogreg.report.page.rendering import HtmlCell, HtmlTable, make_numeric_cell

MAX_CLASSES = 50


def build_class_rows(metrics: Metrics) -> HtmlTable:
    """Return the metrics of up to `MAX_CLASSES` classes, those with the lowest F1."""
    entries = metrics["per_class"]
    if len(entries) > MAX_CLASSES:
        entries = sorted(entries, key=lambda entry: (not entry["support"], entry["f1"] or 0))
    keys = ("precision", "recall", "f1", "roc_auc")
    headings = [("class", False), ("rows", True), *((METRIC_NAMES.get(k, k), True) for k in keys)]
    rows = [
        [
            HtmlCell(format_text(entry["class"], 60)),
            make_numeric_cell(entry["support"], f"{entry['support']:,.10g}"),
            *(make_numeric_cell(entry[key], format_metric(entry[key], digits=3)) for key in keys),
        ]
        for entry in entries[:MAX_CLASSES]
    ]
    return HtmlTable(headings, rows)
