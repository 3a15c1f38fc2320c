"""The coefficient table and the fit statistics as aligned text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from torchlogreg.data.frames import as_column
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.families import MULTILABEL
from torchlogreg.report.formatting import (
    align_columns,
    format_level_headings,
    format_number,
    format_p_value,
    format_text,
)
from torchlogreg.report.study_summary import format_study
from torchlogreg.report.tables import (
    INFERENCE_COLUMNS,
    InferenceTables,
    build_coefficient_table,
    get_weight_and_bias,
)

if TYPE_CHECKING:
    from torchlogreg.inference import Estimates, Inference
    from torchlogreg.model.heads import Head


_COVARIANCE_NAMES = {"model": "model-based", "robust": "robust", "cluster": "cluster-robust"}
_WEIGHT_TYPES = {
    "frequency": "Weights are frequency weights: each counts identical observations.",
    "sampling": "Weights are sampling weights; tests have {design_df:,} degrees of freedom.",
    "unknown": "Weights may be frequency or sampling weights; clustered errors hold for both.",
}
_STATISTIC_NAMES = {
    "log_likelihood": "log-likelihood",
    "penalized_log_likelihood": "penalised",
    "deviance": "deviance",
    "null_deviance": "null deviance",
    "aic": "AIC",
    "bic": "BIC",
}


@dataclass(frozen=True, repr=False)
class Summary:
    """A coefficient table whose `repr` is the printable text, with `notes` below it."""

    head: Head
    terms: Sequence[str]
    labels: Sequence[Any]
    inference: Inference | None
    notes: Sequence[str] = ()
    # False for the hinge loss, whose coefficients are not log-odds.
    probabilistic: bool = True

    @property
    def table(self) -> pa.Table:
        """One row per class and term, as in coefficients.csv. `.to_pandas()` converts it."""
        scaling = Scaling.identity(len(self.terms))
        table = build_coefficient_table(
            self.head, self.terms, self.labels, scaling, self.probabilistic, self.inference
        )
        del table["scaled_coefficient"]
        return _to_arrow(table)

    @property
    def marginal_effects(self) -> pa.Table | None:
        return self._get_table("marginal_effects")

    @property
    def term_tests(self) -> pa.Table | None:
        return self._get_table("term_tests")

    @property
    def covariance(self) -> pa.Table | None:
        return self._get_table("covariance")

    @property
    def contrasts(self) -> pa.Table | None:
        return self._get_table("contrasts")

    @property
    def variance_inflation(self) -> pa.Table | None:
        return self._get_table("variance_inflation")

    @property
    def influential_rows(self) -> pa.Table | None:
        return self._get_table("influential_rows")

    def _get_table(self, name: str) -> pa.Table | None:
        """Return the contents of the file `name`.csv, or None if a run would not write it."""
        if self.inference is None:
            return None
        tables = InferenceTables(self.inference, self.head.family, self.terms, self.labels)
        return _to_arrow(columns) if (columns := tables.build_table(name)) else None

    @property
    def statistics(self) -> dict[str, Any]:
        return self.inference.statistics if self.inference else {}

    def __repr__(self) -> str:

        notes = [*(self.inference.notes if self.inference else ()), *self.notes]
        return "\n".join([*self.format_table(), *map(format_text, filter(None, notes))]).rstrip()

    def _repr_html_(self) -> str:
        from torchlogreg.report.notebook import render_summary

        return render_summary(self)

    def format_table(self, max_rows: int | None = None) -> list[str]:
        """Return the lines of up to `max_rows` coefficients, the fit statistics and the tests."""
        statistics = list(format_statistics(self.statistics, self.labels))
        statistics += self._format_complete_cases(max_rows)
        study = format_study(self.inference, self.labels, max_rows) if self.inference else ()
        return [*self._format_coefficients(max_rows), "", *statistics, *study]

    def _format_coefficients(self, max_rows: int | None) -> Iterator[str]:
        tables, remainder = self.list_coefficient_tables(max_rows)
        for index, (caption, rows) in enumerate(tables):
            yield from [""] * (index > 0) + [caption, *align_columns(rows)]
        if remainder:
            yield remainder

    def list_coefficient_tables(
        self, max_rows: int | None
    ) -> tuple[list[tuple[str, list[list[str]]]], str]:
        """Return each output's caption and cells, and a line on the rows after `max_rows`."""
        weight, bias = get_weight_and_bias(self.head)
        family = self.head.family
        estimates = family.stack_coefficients(weight, bias)
        names = [*family.name_intercepts(self.labels), *self.terms]
        labels, remaining = family.name_outputs(self.labels), max_rows or estimates.size
        zero_outputs = np.flatnonzero(~estimates.any(1))
        has_reference = family.is_shift_invariant and len(zero_outputs) == 1
        reference = zero_outputs[0] if has_reference else None
        outputs = [k for k in range(len(weight)) if k != reference]
        # With `fit_intercept=False`, the bias is fixed at 0 and has no standard error.
        errors = self.inference.std_error if self.inference and self._has_tests else None
        lacks_intercept = errors is not None and not bias.any() and np.isnan(errors[:, 0]).all()
        tables = []
        for k in outputs:
            if remaining <= 0:
                break
            quantity = "Log-odds" if self.probabilistic else "Margin"
            caption = (
                f"{quantity} of {format_text(labels[k], 60)}{self._describe_reference(reference)}"
            )
            columns = range(
                int(lacks_intercept or family.is_conditional), min(len(names), remaining)
            )
            rows = [self._format_row(names[j], estimates[k, j], (k, j)) for j in columns]
            tables.append((caption, [self._headings, *rows]))
            remaining -= len(names)
        if max_rows and len(outputs) * len(names) > max_rows:
            rest = len(outputs) * len(names) - max_rows
            return tables, f"and {rest:,} more rows in odds_ratios.csv and coefficients.csv"
        return tables, ""

    def _format_complete_cases(self, max_rows: int | None) -> Iterator[str]:
        """Yield the pooled odds ratios of multiple imputation beside those of complete cases."""
        if not (self.inference and self.inference.pooling):
            return
        pooled, pooling, family = self.inference, self.inference.pooling, self.head.family
        names = [*family.name_intercepts(self.labels), *self.terms]
        labels = family.name_outputs(self.labels)

        def format_interval(table: Estimates | None, index: tuple[int, int]) -> str:
            if table is None or np.isnan(table.std_error[index]):
                return ""
            values = table.estimate[index], table.ci_low[index], table.ci_high[index]
            return "{} ({} to {})".format(*_format_odds_ratios(*values))

        rows = [["term", "pooled", "complete cases", "missing information"]]
        for k, j in np.argwhere(np.isfinite(pooled.std_error))[:max_rows].tolist():
            name = f"{format_text(labels[k], 30)}: " * (len(labels) > 1) + format_text(names[j], 40)
            ratios = (format_interval(table, (k, j)) for table in (pooled, pooling.complete_cases))
            rows.append([name, *ratios, f"{pooling.missing_information[k, j]:.0%}"])
        count = self.statistics["complete_cases"]
        yield from ("", f"Odds ratios from all rows, and from the {count:,} complete cases")
        yield from align_columns(rows)

    def _describe_reference(self, reference: int | None) -> str:
        family, labels = self.head.family, self.labels
        if family.equation:
            return f"; {family.equation}"
        if family.is_shift_invariant:
            base = "the mean of the classes" if reference is None else labels[reference]
        else:
            base = labels[0] if len(labels) == 2 else "the rest"
        return "" if family is MULTILABEL else f" against {format_text(base, 60)}"

    @property
    def _has_tests(self) -> bool:
        return self.inference is not None and self.inference.has_tests

    @property
    def _headings(self) -> list[str]:
        if not self._has_tests:
            return ["term", "coefficient", *["odds ratio"] * self.probabilistic]
        test = "t" if self.statistics["design_df"] or "imputations" in self.statistics else "z"
        limits = format_level_headings(self.statistics["level"])
        return ["term", "coefficient", "std error", test, "p", "odds ratio", *limits]

    def _format_row(self, name: str, estimate: float, index: tuple[int, int]) -> list[str]:
        cells = [format_text(name, 40), format_number(estimate, 4)]
        if not self._has_tests:
            return cells + _format_odds_ratios(estimate) * self.probabilistic
        error, z, p, *limits = (getattr(self.inference, key)[index] for key in INFERENCE_COLUMNS)
        if np.isnan(error):
            return [*cells, "withheld", *[""] * 5]
        cells += format_number(error, 4), f"{z:.2f}", format_p_value(p)
        return cells + _format_odds_ratios(estimate, *limits)


def format_statistics(statistics: dict[str, Any], labels: Sequence[Any]) -> Iterator[str]:
    """Yield lines on the methods and the goodness of fit, from `Inference.statistics`."""
    if "level" not in statistics:
        return
    clusters = f" over {statistics['clusters']:,} clusters" if statistics["clusters"] else ""
    strata = f" in {statistics['strata']:,} strata" if statistics["strata"] else ""
    tests = "Wald" if statistics["p_values"] == "wald" else "penalised likelihood-ratio"
    yield (
        f"{statistics['observations']:,.10g} observations; "
        f"{_COVARIANCE_NAMES[statistics['covariance']]} errors{clusters}{strata}; "
        f"{statistics['intervals'].replace('wald', 'Wald')} intervals; {tests} p-values."
    )
    if weight_type := statistics["weight_type"]:
        yield _WEIGHT_TYPES[weight_type].format(**statistics)
    if "outputs" not in statistics:
        yield from _format_fit_statistics(statistics)
        yield from _format_brant_test(statistics.get("proportional_odds"))
        return
    for label, fit in zip(labels[:10], statistics["outputs"], strict=False):
        yield from (f"{format_text(label, 40)}: {line}" for line in _format_fit_statistics(fit))


def _format_fit_statistics(fit: dict[str, Any]) -> Iterator[str]:
    values = [f"{name} {fit[key]:,.2f}" for key, name in _STATISTIC_NAMES.items() if key in fit]
    if values:
        yield ", ".join(values)
    parts = [] if fit.get("mcfadden_r2") is None else [f"McFadden's R2 {fit['mcfadden_r2']:.4f}"]
    for key, name in ("lr", "likelihood-ratio"), ("wald", "Wald"):
        if f"{key}_chi2" in fit:
            parts.append(
                f"{name} test of all slopes: chi2({fit[f'{key}_df']}) {fit[f'{key}_chi2']:,.2f}, "
                f"p {format_p_value(fit[f'{key}_p_value'])}"
            )
    if parts:
        yield "; ".join(parts)


def _format_brant_test(test: dict[str, Any] | None) -> Iterator[str]:
    def format_result(item: dict[str, Any]) -> str:
        return f"chi2({item['df']}) {item['chi2']:,.2f}, p {format_p_value(item['p_value'])}"

    if not test:
        return
    parts = [] if test["chi2"] is None else [format_result(test)]
    terms = [item for item in test["terms"] if item["chi2"] is not None]
    if terms and len(test["terms"]) > 1:
        smallest = min(terms, key=lambda item: item["p_value"])
        parts.append(
            f"smallest p for {format_text(smallest['term'], 40)}: {format_result(smallest)}"
        )
    if parts:
        yield f"Brant test of proportional odds: {'; '.join(parts)}"


def _format_odds_ratios(*log_odds: float) -> list[str]:
    """Format the exponentials of `log_odds`, with extra digits if all are close to 1."""
    size = np.nanmax(np.abs(log_odds))
    if 0 < size < 0.1:
        decimals = min(2 - int(np.floor(np.log10(size))), 12)
        return ["" if np.isnan(value) else f"{np.exp(value):.{decimals}f}" for value in log_odds]
    return [format_number(np.exp(value), 4) if abs(value) < 700 else "" for value in log_odds]


def _to_arrow(columns: dict[str, Any]) -> pa.Table:
    return pa.table({name: as_column(cells) for name, cells in columns.items()})
