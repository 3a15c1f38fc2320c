"""The table of counts and of crude and adjusted odds ratios, by variable and level."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogreg.features.encoders import BooleanEncoder, CategoryEncoder, DateEncoder
from torchlogreg.features.terms import Transform
from torchlogreg.report.formatting import format_text
from torchlogreg.report.manuscript.counts import LevelCounts
from torchlogreg.report.manuscript.document import ManuscriptTable, Row
from torchlogreg.report.variables import Curve, ReportVariable, get_variable_label, round_value

if TYPE_CHECKING:
    from torchlogreg.features.encoder import Encoder
    from torchlogreg.features.encoders import ColumnEncoder
    from torchlogreg.inference import Estimates, Inference
    from torchlogreg.report.content import ReportContent

_MAX_ORDINAL_COUNT_COLUMNS = 5
_REFERENCE = ("1 (reference)", "")


@dataclass(frozen=True)
class OddsRatioTable:
    content: ReportContent
    inference: Inference
    variables: Sequence[ReportVariable]
    # By variable name.
    counts: Mapping[str, LevelCounts]
    curves: Mapping[str, Curve]
    # By variable name, the model of that variable alone.
    crude: Mapping[str, Inference | None]

    def build_table(self, notes: Sequence[str]) -> ManuscriptTable:
        content, rows = self.content, []
        target, family = content.prepared.target, content.fit.head.family
        labels = [format_text(label) for label in family.name_outputs(target.labels)]
        reference = target.reference if family.is_shift_invariant else None
        for output in (k for k in range(len(labels)) if k != reference):
            if len(labels) > 1:
                base = "the rest" if reference is None else labels[reference]
                against = "" if target.multilabel else f" against {base}"
                rows.append(Row([labels[output] + against], "section"))
            for variable in self.variables:
                rows += _VariableRows(self, variable, output).build_rows()
        ratio = f"OR ({content.confidence_level} CI)"
        estimates = [*[f"Crude {ratio}", "P"] * bool(self.crude), f"Adjusted {ratio}", "P"]
        events = [f"{format_text(target.labels[k])}, n (%)" for k in self.list_classes(0)]
        events = events if family.is_ordered else ["Events, n (%)"]
        outcome = ", ".join(get_variable_label(self._encoder, name) for name in target.columns)
        if family.is_ordered:
            outcome = f"a higher class of {outcome}"
        elif len(labels) == 1 and not target.trials:
            outcome += f": {labels[0]} against {target.labels[0]}"
        headings = ["Variable", "N", *events, *estimates]
        text = " ".join([*self._list_notes(rows), *notes])
        return ManuscriptTable(
            format_text(f"Odds ratios for {outcome}"), headings, rows, format_text(text)
        )

    @property
    def _encoder(self) -> Encoder:
        return self.content.prepared.encoder

    @cached_property
    def column_encoders(self) -> dict[str, Any]:
        return {column.name: column for column in self._encoder.column_encoders}

    @cached_property
    def joint_p_values(self) -> dict[tuple[str, int | None], float]:
        """The p-value of each term's and each variable's test, by name and output."""
        tests = [test for test in self.inference.term_tests if test.kind != "nonlinear"]
        # A variable's test of all its terms follows those of single terms, and replaces them.
        return {(test.variable or test.term, test.output): test.p_value for test in tests}

    def list_classes(self, output: int) -> Sequence[int]:
        """Return the classes that have a column of counts."""
        count, head = len(self.content.prepared.target.labels), self.content.fit.head
        if head.family.is_ordered:
            return range(count if count <= _MAX_ORDINAL_COUNT_COLUMNS else 0)
        return [output + count - len(self.inference.estimate)]

    def _list_notes(self, rows: Sequence[Row]) -> Iterator[str]:
        yield "OR, odds ratio; CI, confidence interval."
        if any(len(variable.columns) > 1 for variable in self.variables):
            yield "The P value beside a variable's name tests all its terms together."
        if any(len(curve.columns) > 1 for curve in self.curves.values()):
            yield "A nonlinear variable is shown at chosen values, against its rounded median."
        if any(len(variable.source_columns) > 1 for variable in self.variables):
            yield (
                "The adjusted OR of a variable in an interaction holds where the other variable is "
                "at its reference level or 0. An interaction's OR multiplies it."
            )
        categories = (c for c in self.column_encoders.values() if isinstance(c, CategoryEncoder))
        if any(category.reference_index is None for category in categories):
            yield "Without an intercept, the rows of a category with no reference level are odds."
        if self._encoder.polynomial:
            yield "A variable and its powers change together, so their rows cannot be read alone."
        if any("NE" in row.cells[1:] for row in rows):
            yield "NE, not estimable because of separation or collinearity."


@dataclass(frozen=True)
class _VariableRows:
    """The rows of one `variable` for one `output`."""

    table: OddsRatioTable
    variable: ReportVariable
    output: int

    def build_rows(self) -> list[Row]:
        (name, sources, columns), counts, terms = self.variable, self._counts, self._encoder.terms
        label, first = get_variable_label(self._encoder, name), terms[columns[0]]
        if len(columns) == 1 and first.level is None:
            label = label if first.transform is Transform.IDENTITY else first.name
            if not (len(sources) == 1 and self._is_indicator(columns[0])):
                step, unit = self._describe_unit(columns[0])
                is_product = self._is_indicator(columns[0])
                observed = counts.ones[:, columns[0]] if is_product else counts.totals
                cells = self._format_column(columns[0], step)
                return [self._build_row(label + unit, observed, cells, "variable")]
        curve = self.table.curves.get(name)
        curve = curve if curve and len(curve.columns) > 1 else None
        totals = counts.totals if curve else None
        rows = [self._build_row(label, totals, self._format_joint_tests(), "variable")]
        if curve:
            rows += self._build_curve_rows(curve)
            columns = [j for j in columns if j - len(terms) not in curve.columns]
        return rows + self._build_level_rows(columns)

    @property
    def _encoder(self) -> Encoder:
        return self.table.content.prepared.encoder

    @property
    def _column_encoder(self) -> ColumnEncoder | None:
        return self.table.column_encoders.get(self.variable.name)

    @property
    def _counts(self) -> LevelCounts:
        return self.table.counts[self.variable.name]

    @property
    def _models(self) -> list[Inference | None]:
        """The crude model, if the table has crude columns, and then the adjusted one."""
        crude = self.table.crude
        return [crude.get(self.variable.name)] * bool(crude) + [self.table.inference]

    def _list_offsets(self, column: int) -> Sequence[int]:
        """Return the index of the design `column` in each of `_models`, counted from the end."""
        columns = self.variable.columns
        offsets = bisect_left(columns, column) - len(columns), column - len(self._encoder.terms)
        return offsets[-len(self._models) :]

    def _is_indicator(self, column: int) -> bool:
        has_increment = self._encoder.terms.names[column] in self.table.content.unit_increments
        return bool(self._counts.is_binary[column]) and not has_increment

    def _build_row(
        self, text: str, observed: Any, estimates: Sequence[str] | None, kind: str = "level"
    ) -> Row:
        """`observed` is a column of `LevelCounts`, or None. A reference has no `estimates`."""
        classes = self.table.list_classes(self.output)
        counts = [""] * (1 + len(classes))
        if observed is not None:
            total, events = observed[0], observed[1:][list(classes)]
            shares = (f"{n:z,.0f} ({100 * n / (total or 1):z.1f})" for n in events)
            counts = [f"{total:,.0f}", *shares]
        estimates = _REFERENCE * len(self._models) if estimates is None else estimates
        return Row([format_text(text), *counts, *estimates], kind)

    def _format_column(self, column: int, step: float) -> list[str]:
        pairs = zip(self._models, self._list_offsets(column), strict=True)
        return [
            cell for model, j in pairs for cell in _format_estimate(model, (self.output, j), step)
        ]

    def _build_curve_rows(self, curve: Curve) -> Iterator[Row]:
        width, increments = len(self._encoder.terms), self.table.content.unit_increments
        offsets = np.transpose([self._list_offsets(j + width) for j in curve.columns])
        for value in _list_curve_values(curve, increments.get(self.variable.name)):
            cells: list[str] = []
            for model, columns in zip(self._models, offsets.tolist(), strict=True):
                arguments: Any = np.array([value]), model, self.output
                estimates = model and replace(curve, columns=columns).estimate_log_odds(*arguments)
                cells += _format_estimate(estimates, 0)
            text = _format_value(value, self._column_encoder)
            yield self._build_row(text, None, None if value == curve.reference else cells)

    def _build_level_rows(self, columns: Sequence[int]) -> list[Row]:
        """Return a row for each of `columns`, and one for their reference if they have one."""
        terms, counts, column_encoder = self._encoder.terms, self._counts, self._column_encoder
        rows, level_columns = [], []
        for column in columns:
            term, (step, unit) = terms[column], self._describe_unit(column)
            observed = counts.ones[:, column] if self._is_indicator(column) else None
            text = term.name + unit if term.level is None else term.level or "Missing"
            is_number = term.transform is Transform.IDENTITY
            is_alone = term.level is None and len(self.variable.columns) == 1
            if observed is not None and (is_number or is_alone):
                is_boolean = isinstance(column_encoder, BooleanEncoder) or not is_number
                reference, text = ("false", "true") if is_boolean else ("0", "1")
                rows.append(self._build_row(reference, counts.totals - observed, None))
            rows.append(self._build_row(text, observed, self._format_column(column, step)))
            level_columns += [column] * (term.transform is Transform.LEVEL)
        category = column_encoder if isinstance(column_encoder, CategoryEncoder) else None
        if category and len(level_columns) == len(category.levels) - 1:
            index = category.reference_index or 0
            observed = counts.totals - counts.ones[:, level_columns].sum(1)
            rows.insert(index, self._build_row(category.levels[index] or "Missing", observed, None))
        return rows

    def _describe_unit(self, column: int) -> tuple[float, str]:
        """Return the change in the design `column` that its odds ratio is for, and its text."""
        term, increments = self._encoder.terms[column], self.table.content.unit_increments
        factors: Sequence[str] = [term.name]
        if increments and (formula := self._encoder.formula):
            matches = (t.factor_names for t in formula.terms if t.name == term.formula_term)
            factors = next(matches, ())
        if steps := [increments[name] for name in factors if name in increments]:
            return math.prod(steps), f", per {math.prod(steps):,.10g}"
        is_number = term.transform is Transform.IDENTITY and not self._is_indicator(column)
        unit = "day" if isinstance(self._column_encoder, DateEncoder) else "unit"
        return 1, f", per {unit}" * is_number

    def _format_joint_tests(self) -> list[str]:
        """Return the estimate cells of the heading: tests, if the variable has several columns."""
        if len(self.variable.columns) == 1:
            return []
        table, name = self.table, self.variable.name
        statistics = crude.statistics if (crude := table.crude.get(name)) else {}
        statistics = statistics["outputs"][self.output] if "outputs" in statistics else statistics
        is_wald = table.inference.statistics.get("term_tests") == "wald"
        keys = ["wald_p_value", "lr_p_value"][:: 1 if is_wald else -1]
        crude_p = next((statistics[key] for key in keys if key in statistics), None)
        p_values = table.joint_p_values
        adjusted_p = p_values.get((name, self.output), p_values.get((name, None)))
        return [*["", format_p(crude_p)] * bool(table.crude), "", format_p(adjusted_p)]


def _list_curve_values(curve: Curve, increment: float | None) -> list[float]:
    """Return the reference, and the values `increment` away from it or else the quartiles."""
    center, percentiles = curve.reference, curve.percentiles
    if increment:
        values = {center - increment, center + increment}
        values = {x for x in values if percentiles[0] <= x <= percentiles[-1]}
    else:
        values = {round_value(x, percentiles) for x in percentiles[[1, 3]]}
    values = values - {center} or {round_value(x, percentiles) for x in percentiles[[0, -1]]}
    return sorted(values | {center})


def _format_value(value: float, column_encoder: Any) -> str:
    if isinstance(column_encoder, DateEncoder):
        return str(np.datetime64(round(value), "D"))
    return f"{value:.10g}"


def _format_estimate(table: Estimates | None, index: Any, step: float = 1) -> tuple[str, str]:
    if table is None:
        return "", ""
    if np.isnan(table.std_error[index]):
        return "NE", ""
    with np.errstate(over="ignore"):
        ratios = np.exp([step * x[index] for x in (table.estimate, table.ci_low, table.ci_high)])
    return format_ratio_interval(*ratios), format_p(table.p_value[index])


def format_ratio_interval(ratio: float, low: float, high: float) -> str:
    """Return two decimals, or more where the interval is so narrow that they would hide it."""
    width = high - low if math.isfinite(low) else math.nan
    decimals = min(-math.floor(math.log10(width / 2)), 9) if 0 < width < 0.02 else 2

    def format_ratio(value: float) -> str:
        if 0 < value < 0.01 or value >= 1e4:
            return f"{value:.2g}".replace("inf", "∞")
        return f"{value:.{0 if value >= 100 else decimals}f}".replace("nan", "NE")

    return f"{format_ratio(ratio)} ({format_ratio(low)} to {format_ratio(high)})"


def format_p(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    return "<0.001" if value < 0.001 else f"{value:.3f}"
