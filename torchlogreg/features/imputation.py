"""`data.missing=multiple`: completed copies of the training rows, before they are encoded."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import override

import numpy as np

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.chained_equations import ChainedEquations, IncompleteVariable
from torchlogreg.features.column import Column
from torchlogreg.features.complete_cases import CompleteCases
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import CategoryEncoder, ColumnEncoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.groups import Strata
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_dataset import TablePartition
from torchlogreg.features.table_view import TableView
from torchlogreg.features.terms import Transform
from torchlogreg.formatting import format_count, quote_value
from torchlogreg.matrix.dataset import ArrayDataset

_MIN_DEFAULT_COUNT = 20
# The limits on the dense matrix of predictors.
_MAX_PREDICTORS, _MAX_PREDICTOR_CELLS = 1000, 200_000_000


@dataclass(frozen=True)
class ImputedView(TableView):
    """A view in which a missing cell reads as its donor's cell, whatever the column's type."""

    # For each imputed column, the row of `table` that supplies each cell.
    donor_rows: Mapping[str, np.ndarray] = field(default_factory=dict)

    @override
    def take(self, rows: np.ndarray) -> TableView:
        donor_rows = {name: donors[rows] for name, donors in self.donor_rows.items()}
        return replace(super().take(rows), donor_rows=donor_rows)  # type: ignore[call-arg]

    @override
    def __getitem__(self, name: str) -> Column:
        column = super().__getitem__(name)
        donors = self.donor_rows.get(self.find_name(name) or name)
        return column if donors is None else replace(column, rows=donors)


@dataclass(frozen=True)
class Imputations:
    """Imputes the training `rows` from each other and their outcome. No other row is involved."""

    rows: TablePartition
    cases: CompleteCases
    equations: ChainedEquations
    count: int
    seed: int

    @classmethod
    def from_rows(
        cls,
        rows: TablePartition,
        encoded: ArrayDataset,
        encoder: Encoder,
        cases: CompleteCases,
        strata: Strata | None,
        options: ColumnOptions,
    ) -> "Imputations":
        """`encoder` was fitted to `rows` with their missing values, and gave `encoded`."""
        if rows.weight is not None and options.weight_type != "sampling":
            raise InputError(
                "data.missing=multiple imputes each subject separately, so it takes no frequency "
                "weights or trials. Write a row per subject, or set data.weight_type=sampling."
            )
        # The first encoding has already reported the unreadable cells.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            equations = _build_equations(rows, encoded, encoder, cases, strata)
        percentage = ceil(100 * cases.incomplete_row_count / cases.row_count)
        count = options.imputations or max(_MIN_DEFAULT_COUNT, percentage)
        return cls(rows, cases, equations, count, options.imputation_seed)

    def draw_rows(self, index: int) -> TablePartition:
        """Return imputation `index`, which depends only on the rows, `seed` and `index`."""
        view, donor_rows = self.rows.inputs, {}
        table_rows = np.arange(len(view)) if view.rows is None else view.rows
        donors = self.equations.draw_donors(np.random.default_rng([self.seed, index]))
        variables = self.equations.variables
        for column, variable, rows in zip(self.cases.columns, variables, donors, strict=True):
            donor_rows[column.name] = table_rows.copy()
            donor_rows[column.name][variable.missing_rows] = table_rows[rows]
        return replace(
            self.rows, inputs=ImputedView(view.table, view.rows, view._cells, donor_rows)
        )

    def find_complete_rows(self) -> np.ndarray:
        return np.flatnonzero(~np.any([v.is_missing for v in self.equations.variables], 0))

    def describe(self) -> str:
        cases = self.cases
        return (
            f"Multiple imputation: {cases.incomplete_row_count:,} of "
            f"{format_count(cases.row_count, 'training row')} have a missing value "
            f"({cases.format_counts()}). The table pools {self.count:,} imputations by Rubin's "
            "rules; training scores and diagnostics are those of the first."
        )


def _build_equations(
    rows: TablePartition,
    encoded: ArrayDataset,
    encoder: Encoder,
    cases: CompleteCases,
    strata: Strata | None,
) -> ChainedEquations:
    """The predictors are the model's variables, outcome, offset and survey design."""
    view, masks = (
        rows.inputs,
        {c.name: c.find_missing_rows(rows.inputs[c.name]) for c in cases.columns},
    )
    variables = [
        c for c in encoder.column_encoders if isinstance(c, CategoryEncoder | ScalarEncoder)
    ]
    _check_size(len(rows), variables, rows.class_count, strata)
    outcome = rows.target if rows.is_multilabel else _encode_levels(rows.target)
    blocks, columns, levels = [np.ones((len(rows), 1)), outcome], {}, {}
    start = 1 + outcome.shape[1]
    for variable in variables:
        is_observed = ~masks.get(variable.name, np.zeros(len(rows), bool))
        encoding = variable.encode(view[variable.name])
        if isinstance(variable, ScalarEncoder) and not (
            variable.is_binary and 0 < variable.mean < 1
        ):
            block = _standardize(np.asarray(encoding.dense[0])[is_observed, None])
        else:
            codes = encoding.dense[0] if encoding.dense else encoding.sparse.indices  # type: ignore[union-attr]
            levels[variable.name] = np.unique(np.asarray(codes)[is_observed], return_inverse=True)[
                1
            ]
            block = _encode_levels(levels[variable.name])
        blocks.append(np.zeros((len(rows), block.shape[1])))
        blocks[-1][is_observed] = block
        columns[variable.name] = range(start, start := start + block.shape[1])
    terms = encoder.terms
    derived = [
        index
        for index in range(encoder.dense_width)
        if terms[index].transform in (Transform.FORMULA, Transform.PRODUCT)
        and not masks.keys() & terms[index].source_columns
    ]
    numbers = [encoded.offset, None if rows.weight is None else np.log(rows.weight)]
    numbers = [encoded.inputs.dense[:, derived], *(v for v in numbers if v is not None)]
    blocks.append(_standardize(np.column_stack(numbers)))  # type: ignore[arg-type]
    if strata:
        blocks.append(_encode_levels(strata.indexes))

    def describe_variable(name: str) -> IncompleteVariable:
        formula_terms = encoder.formula.terms if encoder.formula else ()
        names = {n for t in formula_terms if name in t.source_columns for n in t.source_columns}
        modifiers = sorted(j for other in names - {name} for j in columns.get(other, ()))
        own = slice(columns[name].start, columns[name].stop)
        return IncompleteVariable(own, masks[name], levels.get(name), modifiers)

    incomplete = [describe_variable(name) for name in masks]
    return ChainedEquations(np.hstack(blocks), slice(1, 1 + outcome.shape[1]), incomplete)


def _check_size(
    row_count: int, variables: Sequence[ColumnEncoder], class_count: int, strata: Strata | None
) -> None:
    widths = {variable.name: len(getattr(variable, "levels", [0])) for variable in variables}
    width = sum(widths.values()) + class_count + (len(strata.unit_counts) if strata else 0)
    if width > (limit := min(_MAX_PREDICTORS, _MAX_PREDICTOR_CELLS // row_count)):
        raise InputError(
            f"data.missing=multiple takes up to {limit:,} numbers, levels and strata with "
            f"{row_count:,} rows, and the model has {width:,}. Leave out columns, such as "
            f"{quote_value(max(widths, key=widths.__getitem__))}, or use data.missing=drop."
        )


def _encode_levels(indexes: np.ndarray) -> np.ndarray:
    """Return an indicator of each level except the first."""
    return indexes[:, None] == np.arange(1, indexes.max() + 1)


def _standardize(values: np.ndarray) -> np.ndarray:
    values = values - values.mean(0, dtype=np.float64)
    deviations = values.std(0)
    return values / np.where(deviations > 0, deviations, 1)
