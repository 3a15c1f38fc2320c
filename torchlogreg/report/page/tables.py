"""The sortable tables of a run's page. Long tables are truncated to their most relevant rows."""

import numpy as np

from torchlogreg.report.formatting import (
    format_number,
    format_p_value,
    format_text,
)
from torchlogreg.report.page.effects import EffectCalculator, find_largest
from torchlogreg.report.page.forest import format_odds_ratio
from torchlogreg.report.page.rendering import HtmlCell, HtmlTable, make_numeric_cell
from torchlogreg.report.tables import get_weight_and_bias

MAX_COEFFICIENTS = 300


def build_coefficient_rows(effects: EffectCalculator) -> HtmlTable:
    content, inference = effects.content, effects.content.inference
    weight, bias = get_weight_and_bias(content.fit.head)
    outputs, columns = index = _select_coefficients(effects)
    raw = effects.family.stack_coefficients(weight, bias)[index]
    all_names = [*effects.intercept_names, *effects.terms.names]
    names = [all_names[j] for j in columns]
    classes = [HtmlCell(effects.output_labels[k]) for k in outputs]
    table = {"class": classes} if len(weight) > 1 else {}
    table["term"] = [HtmlCell(format_text(name, 80)) for name in names]
    estimable = np.where([name in content.inestimable_terms for name in names], np.nan, raw)
    if content.probabilistic:
        ratios = _make_ratio_cells(estimable)
        table["odds ratio"] = [cell if cell.text else HtmlCell("withheld") for cell in ratios]
    if inference:
        table[f"{content.confidence_level} low"] = _make_ratio_cells(inference.ci_low[index])
        table[f"{content.confidence_level} high"] = _make_ratio_cells(inference.ci_high[index])
        table["p"] = [make_numeric_cell(p, format_p_value(p)) for p in inference.p_value[index]]
    if inference and inference.pooling and (complete := inference.pooling.complete_cases):
        values = np.where(np.isnan(complete.std_error), np.nan, complete.estimate)
        table["complete-case odds ratio"] = _make_ratio_cells(values[index])
    table["coefficient"] = _make_number_cells(raw, 4)
    if inference:
        table["std. error"] = _make_number_cells(inference.std_error[index], 4)
        table["z"] = _make_number_cells(inference.z[index])
    deviations = np.append([np.nan] * len(effects.intercept_names), effects.spread.deviation)
    table["coefficient × SD"] = _make_number_cells(estimable * deviations[columns])
    # An ordinal term has one marginal effect per class, which does not fit in a column.
    if inference and inference.marginal_effects and not effects.family.is_ordered:
        marginal = inference.marginal_effects
        positions = {name: j for j, name in enumerate(marginal.terms.names)}
        # Intercepts and derived terms get the last column, which is NaN.
        values = np.pad(marginal.estimate, ((0, 0), (0, 1)), constant_values=np.nan)
        cells = values[outputs, [positions.get(name, -1) for name in names]]
        table["marginal effect"] = _make_number_cells(cells)
    headings = [(name, name not in ("class", "term")) for name in table]
    return HtmlTable(headings, [list(row) for row in zip(*table.values(), strict=True)])


def _make_number_cells(values: np.ndarray, digits: int = 3) -> list[HtmlCell]:
    return [make_numeric_cell(value, format_number(value, digits)) for value in values]


def _make_ratio_cells(log_odds: np.ndarray) -> list[HtmlCell]:
    sort_keys = np.clip(log_odds, -1e300, 1e300)
    return list(map(make_numeric_cell, sort_keys, map(format_odds_ratio, log_odds)))


def _select_coefficients(effects: EffectCalculator) -> tuple[np.ndarray, np.ndarray]:
    """Return the output and column indexes (intercepts first) of the coefficients to show."""
    outputs, intercept_count = np.array(effects.outputs), len(effects.intercept_names)
    width = intercept_count + effects.weight.shape[1]
    if len(outputs) * width <= MAX_COEFFICIENTS:
        shown = list(range(effects.family.is_conditional, intercept_count))
        shown += [intercept_count + j for variable in effects.variables for j in variable.columns]
        return outputs.repeat(len(shown)), np.tile(shown, len(outputs))
    # One output at a time, to avoid a copy of classes × terms.
    columns, importances = [], []
    for output in outputs:
        importance = np.abs(effects.weight[output]) * effects.spread.deviation
        columns.append(find_largest(importance, MAX_COEFFICIENTS))
        importances.append(importance[columns[-1]])
    top = find_largest(np.concatenate(importances), MAX_COEFFICIENTS)
    outputs = outputs.repeat(list(map(len, columns)))
    return outputs[top], np.concatenate(columns)[top] + intercept_count
