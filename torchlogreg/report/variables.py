"""The design columns by variable, in the order of a report, and the curves of nonlinear ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.formula.expressions import Evaluator
from torchlogreg.features.table_dataset import draw_table_sample
from torchlogreg.features.terms import Transform
from torchlogreg.formatting import format_list, quote_value

if TYPE_CHECKING:
    from torchlogreg.features.encoder import Encoder
    from torchlogreg.features.prepare import PreparedData
    from torchlogreg.inference import Estimates, Inference

_SAMPLE_ROW_COUNT = 20_000


class ReportVariable(NamedTuple):
    """The design columns that depend on one source column alone, or those of one interaction."""

    name: str
    source_columns: tuple[str, ...]
    columns: list[int]


def list_variables(encoder: Encoder, exposure: str | None) -> list[ReportVariable]:
    """Return `exposure` first, then the others in the formula's or the file's order."""
    terms, columns = encoder.terms, defaultdict(list)
    sources: dict[str, tuple[str, ...]] = {}
    for index, name in enumerate(terms.sources):
        names: tuple[str, ...] = (name,)
        if terms.has_products and len(names := (term := terms[index]).source_columns) > 1:
            name = term.formula_term or term.name
        columns[name].append(index)
        sources[name] = names
    order = encoder.input_columns
    if formula := encoder.formula:
        order = [t.name if t.source_columns[1:] else t.source_columns[0] for t in formula.terms]
    ordered = dict.fromkeys([exposure or "", *order, *columns])
    return [
        ReportVariable(name, sources[name], columns[name]) for name in ordered if name in columns
    ]


def get_variable_label(encoder: Encoder, name: str) -> str:
    """Return the label of the column `name` in a Stata, SPSS or SAS file, or else `name`."""

    return encoder.variable_labels.get(name) or name


@dataclass(frozen=True)
class Curve:
    """A number's nonlinear contribution to the logit, without its interactions."""

    variable: str
    columns: list[int]
    expressions: list[Any]
    # The 1st, 25th, 50th, 75th and 99th percentiles of the rows.
    percentiles: np.ndarray

    @property
    def reference(self) -> float:
        return round_value(self.percentiles[2], self.percentiles)

    def build_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the design `columns` at each of `values`, less those at `reference`."""
        points = np.append(values, self.reference)
        evaluator = Evaluator(lambda node: points)
        with np.errstate(all="ignore"):
            basis = np.transpose([evaluator.evaluate(e) if e else points for e in self.expressions])
            return basis[:-1] - basis[-1]

    def estimate_log_odds(self, values: np.ndarray, inference: Inference, output: int) -> Estimates:
        """Return the log odds ratios of `values` against `reference`, with Wald intervals."""
        from torchlogreg.inference import Estimates

        width, statistics = inference.estimate.shape[1], inference.statistics
        indexes = (output + 1) * width + np.array(self.columns)
        differences, variance = self.build_differences(values), np.full(len(values), np.nan)
        if inference.covariance is not None:
            covariance = inference.covariance[np.ix_(indexes, indexes)]
            variance = (differences @ covariance * differences).sum(1).clip(0)
        estimate = differences @ inference.estimate.ravel()[indexes]
        arguments = statistics.get("design_df"), statistics.get("level", 0.95)
        return Estimates.from_errors(estimate, np.sqrt(variance), *arguments)


def find_curves(prepared: PreparedData) -> dict[str, Curve]:
    """Return a curve for each number that the formula transforms. Collective."""
    encoder, curves = prepared.encoder, {}
    if encoder.formula is None or prepared.rows is None:
        return {}
    numbers = {c.name: c for c in encoder.column_encoders if isinstance(c, ScalarEncoder)}
    terms, expressions, sample = encoder.terms, encoder.formula.list_expressions(), None
    for name, _, columns in list_variables(encoder, None):
        if name not in numbers or not any(expressions[j] for j in columns):
            continue
        columns = [j for j in columns if expressions[j] or terms[j].transform is Transform.IDENTITY]
        sample = sample or draw_table_sample(prepared.rows, _SAMPLE_ROW_COUNT)[0]
        values = numbers[name].read_values(sample[name])
        values = values[~np.isnan(values)]
        if len(values) and np.ptp(percentiles := np.percentile(values, [1, 25, 50, 75, 99])):
            # Negative indexes count from the last term, whatever the number of intercepts.
            offsets = [j - len(terms) for j in columns]
            curves[name] = Curve(name, offsets, [expressions[j] for j in columns], percentiles)
    return curves


def round_value(value: float, percentiles: np.ndarray) -> float:
    """Round `value` to a power of ten that is at most a twentieth of the range of `percentiles`."""
    return round(float(value), -int(np.floor(np.log10(np.ptp(percentiles) / 20))))


def check_unit_increments(encoder: Encoder, increments: Mapping[str, float]) -> None:
    """Raise InputError unless each key is a numeric term, or a number with a curve in the table."""
    terms = encoder.terms
    known = [terms.names[j] for j in range(encoder.dense_width) if terms[j].level is None]
    numbers = {c.name for c in encoder.column_encoders if isinstance(c, ScalarEncoder)}
    for name, _, columns in list_variables(encoder, None):
        if name in numbers and sum(terms[j].level is None for j in columns) > 1:
            known = [
                name,
                *(term for term in known if term not in map(terms.names.__getitem__, columns)),
            ]
    for name in increments:
        if name not in known:
            raise InputError(
                f"report.unit_increments names {quote_value(name)}, which is not a numeric term of "
                f"the model. Those are: {format_list(known, 12) or 'none'}."
            )
