"""Formatting of names, statuses and numbers for display."""

import math
from collections.abc import Iterator
from typing import Any

METRIC_NAMES = {
    "accuracy": "accuracy",
    "top5_accuracy": "top-5 accuracy",
    "label_accuracy": "accuracy per label",
    "balanced_accuracy": "balanced accuracy",
    "f1": "F1",
    "f1_micro": "F1, micro",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "log_loss": "log-loss",
    "brier": "Brier score",
    "calibration_error": "calibration error",
}
# They are best at 1 and at 0, so no run is ranked by them.
CALIBRATION_NAMES = {
    "calibration_slope": "calibration slope",
    "calibration_intercept": "calibration intercept",
}

_STATUS_NAMES = {"max_iterations": "not converged", "early_stopped": "stopped early"}


def format_status(fit: dict[str, Any]) -> str:
    """Return the status in `fit`, the section of that name in metrics.json, for display."""
    # A fit without a tolerance is meant to run to its limit, and only such a fit has no advice.
    if fit["status"] == "max_iterations" and not fit.get("advice"):
        return "finished as planned"
    return _STATUS_NAMES.get(fit["status"], fit["status"])


def format_metric(value: float | None, default: str = "undefined", digits: int = 4) -> str:
    return default if value is None else f"{value:z.{digits}f}"


def format_number(value: float | None, digits: int = 3) -> str:
    """Return `value` with at least `digits` significant digits; extreme ones get an exponent."""
    if value is None or math.isnan(value):
        return ""
    rounded = float(f"{value:.{digits}g}")
    if not 1e-3 <= abs(rounded) < 1e7:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(rounded))), 0)}f}"


def format_p_value(value: float) -> str:
    return "<0.0001" if value < 1e-4 else "" if math.isnan(value) else f"{value:.4f}"


def align_columns(rows: list[list[str]]) -> Iterator[str]:
    """Yield `rows` as lines, with the first column aligned left and the others right."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        yield "  ".join([name + " " * (widths[0] - cell_len(name)), *padded]).rstrip()


def format_confidence_level(level: float) -> str:
    return f"{100 * level:.10g}%"


def format_level_headings(level: float) -> list[str]:
    return [f"{format_confidence_level(level)} {side}" for side in ("low", "high")]


def format_text(value: Any, width: int | None = None) -> str:
    """Return `value` as one line of at most `width` characters, with control codes escaped."""
    if not (text := str(value)).isprintable():
        text = "".join(
            character
            if character.isprintable()
            else " "
            if character.isspace()
            else ascii(character)[1:-1]
            for character in text
        )
    if width is None or len(text) <= width:
        return text
    # Long names often share a prefix, so the middle is elided.
    tail = (width - 3) // 3
    return f"{text[: width - 3 - tail]}...{text[len(text) - tail :]}"
