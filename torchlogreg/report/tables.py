"""The CSV tables of coefficients, odds ratios, marginal effects and tests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from torchlogreg.data.arrow import from_numpy, from_strings
from torchlogreg.data.writers import write_csv
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.families import Family

if TYPE_CHECKING:
    from torchlogreg.inference import Inference
    from torchlogreg.model.heads import Head

INFERENCE_COLUMNS = ("std_error", "z", "p_value", "ci_low", "ci_high")
INFERENCE_TABLES = (
    *("odds_ratios", "likelihood_ratio_tests", "marginal_effects", "covariance", "term_tests"),
    *("contrasts", "variance_inflation", "influential_rows", "imputation"),
)


def get_weight_and_bias(head: Head) -> tuple[np.ndarray, np.ndarray]:
    weight = head.weight.detach().numpy()
    return weight, np.zeros(len(weight)) if head.bias is None else head.bias.detach().numpy()


def build_coefficient_table(
    head: Head,
    terms: Sequence[str],
    labels: Sequence[Any],
    scaling: Scaling,
    probabilistic: bool,
    inference: Inference | None = None,
) -> dict[str, Any]:
    """Return the columns of coefficients.csv, with one row per output and term."""
    weight, bias = get_weight_and_bias(head)
    raw = head.family.stack_coefficients(weight, bias).ravel()
    empty = pa.nulls(len(raw), pa.float64())
    columns = {
        **_name_coefficients(head.family, labels, terms),
        "coefficient": raw,
        "scaled_coefficient": head.family.stack_coefficients(
            *scaling.scale_coefficients(weight, bias)
        ).ravel(),
        "odds_ratio": _to_odds_ratios(raw) if probabilistic else empty,
        "odds_ratio_low": empty if inference is None else _to_odds_ratios(inference.ci_low),
        "odds_ratio_high": empty if inference is None else _to_odds_ratios(inference.ci_high),
        **{
            name: empty if inference is None else getattr(inference, name).ravel()
            for name in INFERENCE_COLUMNS
        },
    }
    return drop_fixed_intercept(head.family, columns)


def drop_fixed_intercept(family: Family, columns: dict[str, Any]) -> dict[str, Any]:
    """Return the table `columns` without the first row if `family` has no intercept."""
    return {name: cells[family.is_conditional :] for name, cells in columns.items()}


@dataclass(frozen=True)
class InferenceTables:
    """Builds the tables named in `INFERENCE_TABLES`, each as a dict of columns."""

    inference: Inference
    family: Family
    terms: Sequence[str]
    labels: Sequence[Any]

    def write_tables(self, directory: Path) -> None:
        for name in INFERENCE_TABLES:
            if columns := self.build_table(name):
                write_csv(directory / f"{name}.csv", columns)

    def build_table(self, name: str) -> dict[str, Any]:
        """Return the columns of `name`.csv, or none if the fit has no such values."""
        return getattr(self, f"_build_{name}")() if self.inference.has_tests else {}

    def _build_odds_ratios(self) -> dict[str, Any]:
        inference = self.inference
        estimate = np.where(np.isnan(inference.std_error), np.nan, inference.estimate)
        columns = _name_coefficients(self.family, self.labels, self.terms) | {
            "odds_ratio": _to_odds_ratios(estimate),
            "odds_ratio_low": _to_odds_ratios(inference.ci_low),
            "odds_ratio_high": _to_odds_ratios(inference.ci_high),
            "p_value": inference.p_value.ravel(),
        }
        return drop_fixed_intercept(self.family, columns)

    def _build_likelihood_ratio_tests(self) -> dict[str, Any]:
        chi2, p_value = self.inference.lr_chi2, self.inference.lr_p_value
        if chi2 is None or p_value is None:
            return {}
        names = _name_coefficients(self.family, self.labels, self.terms)
        tests = {"chi2": chi2.ravel(), "p_value": p_value.ravel()}
        return drop_fixed_intercept(self.family, names | tests)

    def _build_marginal_effects(self) -> dict[str, Any]:
        if not (effects := self.inference.marginal_effects):
            return {}
        return {
            **_build_name_columns(self.labels[-len(effects.estimate) :], effects.terms.names),
            "effect": effects.estimate.ravel(),
            **{name: getattr(effects, name).ravel() for name in INFERENCE_COLUMNS},
        }

    def _build_covariance(self) -> dict[str, Any]:
        """With several outputs, a coefficient's name starts with its class."""
        if (matrix := self.inference.covariance) is None:
            return {}
        columns = _name_coefficients(self.family, self.labels, self.terms)
        names = columns["term"].to_pylist()
        if len(self.inference.estimate) > 1:
            names = [f"{k}: {n}" for k, n in zip(columns["class"].to_pylist(), names, strict=True)]
        # A reference class, or an intercept that is not fitted, is a constant 0.
        is_constant = (matrix.diagonal() == 0) & (self.inference.estimate.ravel() == 0)
        indexes = np.flatnonzero(~is_constant)
        heading, names = "term", [names[j] for j in indexes]
        while heading in names:
            heading += "_"
        return {heading: names} | dict(zip(names, matrix[np.ix_(indexes, indexes)], strict=True))

    def _build_imputation(self) -> dict[str, Any]:
        if not (pooling := self.inference.pooling):
            return {}
        inference, empty = self.inference, np.full(pooling.df.shape, np.nan)
        complete = pooling.complete_cases
        columns = {"coefficient": inference.estimate, "std_error": inference.std_error}
        columns |= {"df": pooling.df, "missing_information": pooling.missing_information}
        for key in "estimate", "std_error", "p_value", "ci_low", "ci_high":
            values = (
                np.where(np.isnan(complete.std_error), np.nan, getattr(complete, key))
                if complete
                else empty
            )
            columns[f"complete_case_{key.replace('estimate', 'coefficient')}"] = values
        names = _name_coefficients(self.family, self.labels, self.terms)
        return names | {name: values.ravel() for name, values in columns.items()}

    def _build_term_tests(self) -> dict[str, Any]:
        return self._tabulate(self.inference.term_tests, "term", "df", "chi2", "p_value")

    def _build_contrasts(self) -> dict[str, Any]:
        contrasts = self.inference.contrasts
        keys = "quantity", "level", "modifier", "estimate", "std_error", "ci_low", "ci_high"
        # The values of several modifiers need their names.
        modifiers = [c.modifiers[0][1] if len(c.modifiers) == 1 else c.modifier for c in contrasts]
        return self._tabulate(contrasts, *keys) | {"modifier": modifiers} if contrasts else {}

    def _build_variance_inflation(self) -> dict[str, Any]:
        diagnostics = self.inference.diagnostics
        factors = diagnostics.variance_inflation if diagnostics else ()
        return self._tabulate(factors, "term", "df", "gvif", "scaled_gvif")

    def _build_influential_rows(self) -> dict[str, Any]:
        rows = self.inference.diagnostics.influential_rows if self.inference.diagnostics else ()
        keys = ["file"] * any(row.file for row in rows)
        return self._tabulate(rows, *keys, "row", "cooks_distance", "leverage", "residual")

    def _tabulate(self, records: Sequence[Any], *keys: str) -> dict[str, Any]:
        """Return the fields `keys` of `records`, after a class column if some have an `output`."""
        columns: dict[str, Any] = {}
        if any(record.output is not None for record in records):
            shared = self.family.name_outputs(self.labels)[0]
            columns["class"] = [
                str(shared if record.output is None else self.labels[record.output])
                for record in records
            ]
        for key in keys if records else ():
            values = [getattr(record, key) for record in records]
            columns[key] = values if isinstance(values[0], str) else np.array(values)
        return columns


def _to_odds_ratios(log_odds: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        odds = np.exp(log_odds.ravel())
    # On underflow or overflow, 0 or infinity would misstate the ratio.
    return np.where((odds > 0) & (odds < np.inf), odds, np.nan)


def _name_coefficients(
    family: Family, labels: Sequence[Any], terms: Sequence[str]
) -> dict[str, pa.Array]:
    return _build_name_columns(
        family.name_outputs(labels), [*family.name_intercepts(labels), *terms]
    )


def _build_name_columns(labels: Sequence[Any], terms: Sequence[str]) -> dict[str, pa.Array]:
    label_indexes, term_indexes = np.indices((len(labels), len(terms))).reshape(2, -1)
    return {
        "class": from_strings([str(label) for label in labels]).take(from_numpy(label_indexes)),
        "term": from_strings(list(terms)).take(from_numpy(term_indexes)),
    }
