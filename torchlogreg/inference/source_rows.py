"""The training rows before encoding: their variables, and their positions in the input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogreg.errors import InputError, Option
from torchlogreg.features.terms import Term, Terms, Transform
from torchlogreg.formatting import format_list, quote_value

if TYPE_CHECKING:
    from torchlogreg.data.table import Table
    from torchlogreg.features.encoder import Encoder
    from torchlogreg.features.formula.encoder import FormulaEncoder
    from torchlogreg.features.table_dataset import TableDataset
    from torchlogreg.runtime.partitions import Partitions

_MAX_EXPOSURE_LEVELS = 200
_QUARTILES = np.array([0.25, 0.5, 0.75])


@dataclass(frozen=True)
class SourceRows:
    """Each field is None if the caller has none, as for a numeric array."""

    encoder: Encoder | None = None
    # Needed to move a variable that has products, and for `report.exposure`.
    rows: TableDataset | None = None
    # Tables without columns, which have only the rows' numbers and files.
    locations: Partitions[Table] | None = None
    # Whether adjacent rows with one row number are the events and non-events of one input row.
    has_trials: bool = False

    @property
    def formula(self) -> FormulaEncoder | None:
        return self.encoder.formula if self.encoder else None

    @cached_property
    def variables(self) -> dict[str, Any]:
        """The encoder of each number and category, by name."""
        if self.encoder is None or self.rows is None:
            return {}
        from torchlogreg.features.encoders import CategoryEncoder
        from torchlogreg.features.encoders.scalar import ScalarEncoder

        columns = self.encoder.column_encoders
        return {c.name: c for c in columns if isinstance(c, CategoryEncoder | ScalarEncoder)}

    def find_derived_variables(self, terms: Terms) -> set[str]:
        """Return the variables that reach the logit other than through columns of their own."""
        if not (formula := self.formula):
            products = (run for run in terms.runs if isinstance(run, Term))
            return {
                c for t in products if t.transform is Transform.PRODUCT for c in t.source_columns
            }
        derived: set[str] = set()
        for term in formula.terms:
            columns = formula.term_columns[term.name]
            if columns and terms[columns[0]].transform is Transform.FORMULA:
                derived.update(term.source_columns)
        if offset := formula.fitted.offset:
            derived.update(offset.source_columns)
        # Without an intercept, a category has a column for its reference level too.
        variables = self.variables.items()
        derived.update(n for n, e in variables if getattr(e, "reference_index", 0) is None)
        return derived & self._model_variables

    def find_step_variables(self) -> set[str]:
        """Return the numbers that a formula compares, as in `I(age > 50)`, which have no slope."""
        if not (formula := self.formula):
            return set()
        from torchlogreg.features.formula import expressions

        def iterate_compared(node: expressions.Expression) -> Iterator[str]:
            match node:
                case expressions.Call(function) if function in expressions.COMPARISONS:
                    yield from (item.name for item in expressions.iterate_inputs(node))
                case expressions.Call(_, arguments):
                    yield from chain.from_iterable(map(iterate_compared, arguments))
                case expressions.Piecewise(argument):
                    yield from iterate_compared(argument)

        nodes = (e for t in formula.terms for f in t.numeric_factors for e in f.expressions)
        names = set(chain.from_iterable(map(iterate_compared, nodes)))
        return {n for n in names if not getattr(self.variables[n], "is_binary", True)}

    def list_variable_terms(self) -> Terms:
        """Return the terms that the model's variables would have with no products or formula."""
        assert self.encoder
        columns = [c for c in self.encoder.column_encoders if c.name in self._model_variables]
        # The first level is the reference of a category that has a column for every level.
        columns = [_set_reference(column) for column in columns]
        runs = [run for column in columns for run in column.dense_terms.runs]
        return Terms(*runs, *(run for column in columns for run in column.sparse_terms.runs))

    @cached_property
    def _model_variables(self) -> set[str]:
        """The source columns of the terms, which need not include those of a formula's offset."""
        if formula := self.formula:
            return {name for term in formula.terms for name in term.source_columns}
        return {column.name for column in self.encoder.column_encoders} if self.encoder else set()

    def resolve_exposure(self, name: str) -> str:
        """Return the model's spelling of the variable `name`, or raise InputError."""
        from torchlogreg.data.column_names import fold_name

        key, used = Option("report.exposure"), self._model_variables
        variables = {n: encoder for n, encoder in self.variables.items() if n in used}
        matches = [n for n in variables if fold_name(n) == fold_name(name)]
        if name not in variables and len(matches) != 1:
            known = f" Those are {format_list(list(variables), 12)}." if variables else ""
            raise InputError(
                f"{key} names {quote_value(name)}, which is not a named number or category of the "
                f"model.{known}"
            )
        name = name if name in variables else matches[0]
        if (count := len(getattr(variables[name], "levels", ()))) > _MAX_EXPOSURE_LEVELS:
            raise InputError(
                f"{key} takes up to {_MAX_EXPOSURE_LEVELS} levels, and {quote_value(name)} has "
                f"{count:,}. Merge its levels."
            )
        return name

    def list_values(self, name: str, counts_rows: bool) -> list[Any]:
        """Return a category's levels, reference first, or a number's two values or quartiles.

        `counts_rows` means that the weights are frequency weights. Collective.
        """
        encoder = self.variables[name]
        if levels := list(getattr(encoder, "levels", ())):
            return [levels.pop(encoder.reference_index or 0), *levels]
        ends = sorted({encoder.minimum, encoder.maximum})
        if encoder.is_binary:
            return ends
        assert self.rows is not None
        partitions = self.rows.partitions
        values = partitions.gather_vector(lambda part: encoder.read_values(part.inputs[name]))
        weights = partitions.gather_vector(
            lambda part: np.ones(len(part)) if part.weight is None else part.weight
        )
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        values, totals = values[order], weights[order].cumsum()
        if np.isin(values, ends).all():
            return ends
        # R's default quantile of the rows, each repeated by its weight.
        totals *= 1 if counts_rows else len(totals) / totals[-1]
        positions = (totals[-1] - 1) * _QUARTILES
        low, high = (
            values[np.searchsorted(totals[:-1], np.floor(positions) + step, "right")]
            for step in (0, 1)
        )
        quartiles = sorted(set((low + (high - low) * (positions % 1)).tolist()))
        return quartiles if len(quartiles) > 1 else ends

    def locate_rows(self, indexes: np.ndarray) -> list[tuple[int, str]]:
        """Return the row number and, with several files, the file of the sorted `indexes`."""
        if self.locations is None:
            return [(index + 1, "") for index in indexes.tolist()]

        def locate(table: Table, rows: np.ndarray) -> list[tuple[int, str]]:
            groups = (next(table.slice_rows(row, row + 1).group_rows_by_file()) for row in rows)
            return [(int(row), file * bool(table.file_offsets)) for file, _, (row,) in groups]

        return sum(self.locations.take_rows(indexes, locate).gather(list), [])


def _set_reference(encoder: Any) -> Any:
    has_all_levels = getattr(encoder, "reference_index", 0) is None
    return replace(encoder, reference_index=0) if has_all_levels else encoder
