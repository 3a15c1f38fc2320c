"""`Encoder`: converts a table to a design matrix by rules fitted to the training rows."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, batched
from typing import TYPE_CHECKING, Any, NamedTuple, override

import numpy as np
import pyarrow as pa

from torchlogreg.data.frames import is_string_vector
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, Option
from torchlogreg.features.column import Column
from torchlogreg.features.encoders import CategoryEncoder, ColumnEncoder, NumberEncoder, TextEncoder
from torchlogreg.features.encoders.base import EncodedColumn, LevelIndexes, require_no_missing
from torchlogreg.features.encoders.matrix import MatrixEncoder, require_columns
from torchlogreg.features.encoders.polynomial import Polynomial, check_polynomial_size
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.roles import get_column_roles, require_complete, resolve_column_names
from torchlogreg.features.scaling import find_binary_columns
from torchlogreg.features.table_view import InputSchema, TableView
from torchlogreg.features.terms import Term, Terms
from torchlogreg.features.type_inference.column_types import ColumnDecision, fit_columns
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.matrix.design import Csr, Design

if TYPE_CHECKING:
    from torchlogreg.features.formula.encoder import FormulaEncoder
    from torchlogreg.features.formula.fitted import FittedFormula

_TILE_COLUMNS, _TILE_ROWS = 4, 8192

# Replacements for whole columns: a category's level, a number, or a number per row.
type FixedValues = Mapping[str, Any] | None


@dataclass(frozen=True)
class Encoder:
    """The fitted encoders of all feature columns. `terms` gives the order of the design columns.

    To refit on a subset of rows without parsing again, pass `view.take(rows)` of one `TableView`.
    """

    schema: InputSchema
    matrix_encoder: MatrixEncoder | None
    column_encoders: list[ColumnEncoder]
    polynomial: Polynomial | None
    decisions: list[ColumnDecision]
    offset_column: str | None
    decimal: str | None
    reject_missing: bool
    # Whether every dense input was float32, so that float64 would add no digits.
    is_float32: bool
    # The offset column's decimal mark, if its training rows or `data.decimal` gave one.
    offset_decimal: str | None = None
    fitted_formula: FittedFormula | None = None
    # By source column, the target included: the description that the training file gave it.
    variable_labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        table: Table | TableView,
        options: ColumnOptions,
        weight: np.ndarray | None = None,
        template: Encoder | None = None,
        known_bases: FittedFormula | None = None,
    ) -> Encoder:
        """Fit an encoder to each column of `table` to which `options` gives no other role.

        A `template` supplies each column's type and format; only the statistics are refitted.
        A formula keeps the splines and polynomials of `known_bases`.
        """
        view = TableView.from_table(table)
        options = resolve_column_names(options, view)
        if weight is not None:
            view, weight = view.filter_rows(weight > 0), weight[weight > 0]
        if not len(view):
            raise InputError(f"{view.table.source} has no rows to learn from.")
        template_columns = template.column_encoders if template else ()
        formula = None
        if options.formula:
            from torchlogreg.features.formula.fitting import fit_formula

            arguments = view, options, weight, template_columns, known_bases
            columns, decisions, formula = fit_formula(*arguments)
        else:
            columns, decisions = fit_columns(view, options, weight, template_columns)
        names, matrix = [column.name for column in columns], None
        if view.table.block is not None and formula:
            matrix = MatrixEncoder.fit(view, names, names)
        elif view.table.block is not None:
            matrix = MatrixEncoder.fit(view, options.features, [*get_column_roles(options), *names])
            decisions.insert(0, _describe_matrix(matrix, options))
            if options.missing_values and matrix.width:
                matrix.reject_missing_values(view, options.missing_values, has_columns=bool(names))
        offset_decimal = template.offset_decimal if template else None
        if options.offset and not template:
            offset_decimal = NumberEncoder.resolve_convention(view[options.offset], options.decimal)
        used_names = {options.offset, *names}
        input_names = [name for name in view.names if name in used_names]
        labels = view.table.variable_labels
        dense_types = {view[column.name].type for column in columns if column.dense_terms}
        encoder = cls(
            InputSchema.from_view(view, options.target, input_names),
            matrix,
            columns,
            None,
            decisions,
            options.offset,
            options.decimal,
            options.missing == "error",
            dense_types == {pa.float32()} and matrix is None and formula is None,
            offset_decimal,
            formula,
            {name: labels[name] for name in (*options.target, *input_names) if name in labels},
        )
        if not encoder.width:
            reasons = "; ".join(f"{d.name}: {d.description or d.role}" for d in decisions[:6])
            raise InputError(
                f"{view.table.source} has no column left to learn from ({reasons}). Name the "
                f"columns to use with data.features, data.numeric or {Option('data.categorical')}."
            )
        return encoder if options.degree == 1 else encoder._add_polynomial(view, options.degree)

    def _add_polynomial(self, view: TableView, degree: int) -> Encoder:
        numbers = [column for column in self.column_encoders if isinstance(column, NumberEncoder)]
        matrix = self.matrix_encoder and replace(self.matrix_encoder, sparse=False)
        indexes, is_binary = list(range(matrix.width if matrix else 0)), []
        check_polynomial_size(len(view), len(indexes) + len(numbers), degree)
        if matrix:
            is_binary = view.reduce_partitions(
                lambda rows: find_binary_columns(np.asarray(matrix.encode(rows))), np.logical_and
            ).tolist()
        encoder = replace(self, matrix_encoder=matrix, is_float32=False)
        indexes += [encoder.terms.value_columns[number.name] for number in numbers]
        is_binary += [number.is_binary for number in numbers]
        return replace(encoder, polynomial=Polynomial(degree, indexes, is_binary))

    def transform(self, table: Table | TableView, reject_unparsable: bool = True) -> Design:
        """Return the design of `table`. Its `compute_logits` method handles unseen levels.

        `reject_unparsable` raises InputError for a column that is mostly unparsable. Without it,
        the result for a row does not depend on the other rows.
        """
        return self._build_design(table, reject_unparsable, check_range=True)

    def wrap_texts(self, x: Any) -> Any:
        """Return a vector of strings as a named column, if a text column is the only input."""
        match self.column_encoders:
            case [TextEncoder(name)] if self.matrix_encoder is None and is_string_vector(x):
                # A data frame's row is a Series that is indexed by column name.
                return x if hasattr(x, "iloc") and name in x.index else {name: x}
        return x

    def validate_sample(self, sample: TableView) -> None:
        """Run the whole-column checks that `transform_partition` omits on the rows `sample`."""
        view = self._align_columns(sample)
        for column in self.column_encoders:
            column.validate_column(view[column.name])
            column.check_range(view[column.name])

    def transform_partition(self, partition: TableView, values: FixedValues = None) -> Design:
        """Return the design of `partition`, in which `values` replace their columns' cells."""
        return self._build_design(partition, False, check_range=False, values=values)

    def _align_columns(self, table: Table | TableView) -> TableView:
        view = self.schema.align_columns(TableView.from_table(table))
        require_columns(view, [column.name for column in self.column_encoders])
        return view

    def _build_design(
        self,
        table: Table | TableView,
        reject_unparsable: bool,
        check_range: bool,
        values: FixedValues = None,
    ) -> Design:
        def encode_column(encoder: ColumnEncoder, column: Column) -> EncodedColumn:
            if reject_unparsable:
                encoder.validate_column(column)
            if check_range:
                encoder.check_range(column)
            if self.reject_missing:
                require_no_missing(column, encoder.find_missing_rows(column))
            return _fix_value(encoder, encoder.encode(column), values)

        view = self._align_columns(table)
        if formula := self.formula:
            encoded_columns = {e.name: encode_column(e, view[e.name]) for e in self.column_encoders}
            inputs = formula.bind_inputs(view, encoded_columns, requires_finite=not values)
            dense = _stack_columns(
                formula.iterate_dense_columns(inputs), len(view), self.dense_width
            )
            return _assemble_design(dense, formula.encode_sparse_parts(inputs))
        matrix = self.matrix_encoder.encode(view) if self.matrix_encoder else None
        dense = matrix if isinstance(matrix, np.ndarray) else np.empty((len(view), 0))
        next_column = dense.shape[1]
        # A matrix that is the whole dense part is not copied.
        if next_column < self.dense_width:
            dtype = np.float32 if self.is_float32 else np.float64
            leading, dense = dense, np.empty((len(view), self.dense_width), dtype)
            dense[:, :next_column] = leading
        sparse: dict[int, Any] = {id(self.matrix_encoder): matrix}
        row = {} if values else view.get_single_row()
        pending: list[Any] = []
        for encoder in self.column_encoders:
            name = encoder.name
            encoded = encoder.encode_cell(row.get(name)) or encode_column(encoder, view[name])
            pending += encoded.dense
            sparse[id(encoder)] = encoded.sparse
            if len(pending) >= _TILE_COLUMNS:
                next_column = _flush_columns(dense, next_column, pending)
        _flush_columns(dense, next_column, pending)
        if self.polynomial:
            self.polynomial.fill_products(dense)
        return _assemble_design(dense, [sparse[id(encoder)] for encoder in self._sparse_encoders])

    @cached_property
    def formula(self) -> FormulaEncoder | None:
        if self.fitted_formula is None:
            return None
        from torchlogreg.features.formula.encoder import FormulaEncoder

        return FormulaEncoder(self.fitted_formula, {e.name: e for e in self.column_encoders})

    @property
    def offset_name(self) -> str | None:
        """The offset column, or else the formula's `offset()` terms."""
        term = self.fitted_formula.offset if self.fitted_formula else None
        return self.offset_column or (term.name if term else None)

    @property
    def has_offset(self) -> bool:
        return self.offset_name is not None

    def read_offset(
        self, table: Table | TableView, values: FixedValues = None
    ) -> np.ndarray | None:
        """Return each row's offset to the logits, or None if the model has none."""
        if not self.has_offset:
            return None
        view, offset = self.schema.align_columns(TableView.from_table(table)), None
        if self.offset_column:
            require_columns(view, [self.offset_column])
            column = view[self.offset_column]
            offset = NumberEncoder.read_cells(column, self.offset_decimal)
            require_complete(column, offset, str(Option("data.offset")))
        if not (self.formula and (term := self.formula.fitted.offset)):
            return offset
        encoded = {}
        for name in term.source_columns:
            encoder, column = self.formula.columns[name], view[name]
            if isinstance(encoder, ScalarEncoder):
                require_complete(column, encoder.read_values(column), f"in {term.name}")
            encoded[name] = _fix_value(encoder, encoder.encode(column), values)
        (total,) = self.formula.bind_inputs(view, encoded, not values).multiply_factors([term])
        return np.array(total) if offset is None else offset + total

    def find_incomplete_rows(self, table: Table | TableView) -> np.ndarray:
        """Return a mask of the rows of `table` with a missing value in any feature column."""
        view = self._align_columns(table)
        missing = np.zeros(len(view), bool)
        for column in self.column_encoders:
            missing |= column.find_missing_rows(view[column.name])
        return missing

    def find_continuous_columns(self, data: Dataset) -> np.ndarray:
        """Return a mask of the dense columns that are not 0/1 in the training rows `data`."""
        is_continuous = np.zeros(self.dense_width, bool)
        matrix_width = len(self.matrix_encoder.dense_terms) if self.matrix_encoder else 0
        if width := self.dense_width if self.formula else matrix_width:
            is_continuous[:width] = ~data.partitions.map_reduce(
                lambda rows: find_binary_columns(rows.inputs.dense[:, :width]), operator.and_
            )
        for column in self.column_encoders:
            if isinstance(column, ScalarEncoder) and column.name in self.terms.value_columns:
                is_continuous[self.terms.value_columns[column.name]] = not column.is_binary
        if self.polynomial and (factors := self.polynomial.factors):
            is_continuous[-len(factors) :] = [any(is_continuous[j] for j in js) for js in factors]
        return is_continuous

    @cached_property
    def width(self) -> int:
        if self.formula:
            return len(self.terms)
        return self.dense_width + sum(len(e.sparse_terms) for e in self._sparse_encoders)

    @cached_property
    def dense_width(self) -> int:
        if self.formula:
            return len(self.formula.dense_terms)
        product_count = len(self.polynomial.factors) if self.polynomial else 0
        return product_count + sum(len(encoder.dense_terms) for encoder in self._encoders)

    @cached_property
    def terms(self) -> Terms:
        """The terms in design order: dense terms, then their products, then sparse terms."""
        if self.formula:
            return self.formula.design_terms
        runs = [run for encoder in self._encoders for run in encoder.dense_terms.runs]
        if self.polynomial:
            sources = Terms(*runs).sources
            runs += [Term.from_factors([sources[j] for j in js]) for js in self.polynomial.factors]
        return Terms(*runs, *(run for e in self._sparse_encoders for run in e.sparse_terms.runs))

    @property
    def _encoders(self) -> list[ColumnEncoder | MatrixEncoder]:
        return [*filter(None, [self.matrix_encoder]), *self.column_encoders]

    @cached_property
    def _sparse_encoders(self) -> list[ColumnEncoder | MatrixEncoder]:
        """The encoders with sparse output, in design order: categories, the matrix, texts."""
        encoders = (encoder for encoder in self._encoders if encoder.sparse_terms.runs)
        return sorted(encoders, key=lambda encoder: not isinstance(encoder, CategoryEncoder))

    @property
    def input_columns(self) -> list[str]:
        matrix_names = self.matrix_encoder.names if self.matrix_encoder else []
        return matrix_names + [column.name for column in self.column_encoders]

    @property
    def text_columns(self) -> list[str]:
        """The columns that a reader must keep as strings, since their text affects the encoding."""
        offset = [self.offset_column] if self.offset_column and self.offset_decimal == "," else []
        return offset + [
            column.name
            for column in self.column_encoders
            if not isinstance(column, NumberEncoder) or column.convention == ","
        ]

    @property
    def has_only_numeric_inputs(self) -> bool:
        """Whether the terms are numeric columns and at most their polynomial products."""
        are_numbers = all(isinstance(column, NumberEncoder) for column in self.column_encoders)
        return are_numbers and self.formula is None


def _fix_value(
    encoder: ColumnEncoder, encoded: EncodedColumn, values: FixedValues
) -> EncodedColumn:
    """Return `encoded` as if its cells held the entry of `values` for its column, if any."""
    if not values or (value := values.get(encoder.name)) is None:
        return encoded
    if not isinstance(encoder, CategoryEncoder):
        numbers = np.broadcast_to(np.asarray(value, np.float64), np.shape(encoded.dense[0]))
        return EncodedColumn([numbers, *encoded.dense[1:]])
    part = encoded.sparse
    assert isinstance(part, LevelIndexes)
    index, reference = encoder.levels.index(value), encoder.reference_index
    if reference is not None:
        index = -1 if index == reference else index - (index > reference)
    return EncodedColumn(
        (), LevelIndexes(np.full_like(part.indices, index), part.frequencies, None)
    )


def _stack_columns(columns: Iterator[Any], row_count: int, width: int) -> np.ndarray:
    dense, next_column = np.empty((row_count, width)), 0
    for batch in batched(columns, _TILE_COLUMNS):
        next_column = _flush_columns(dense, next_column, list(batch))
    return dense


def _flush_columns(dense: np.ndarray, start_column: int, columns: list[Any]) -> int:
    """Move `columns` into `dense` from `start_column` on, and return the next free column.

    Rows are written in tiles that fit the CPU cache.
    """
    for start in range(0, len(dense), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        for column_index, values in enumerate(columns, start_column):
            dense[rows, column_index] = values[rows] if isinstance(values, np.ndarray) else values
    next_column = start_column + len(columns)
    columns.clear()
    return next_column


def _describe_matrix(matrix: MatrixEncoder, options: ColumnOptions) -> ColumnDecision:
    stays_sparse = matrix.sparse and options.degree == 1
    scaling = {
        "auto": "not scaled" if stays_sparse else "standardised unless 0/1",
        "standard": "standardised",
        "minmax": "scaled by their range",
        "none": "not scaled",
    }[options.scale]
    description = f"{matrix.width:,} {'sparse ' * matrix.sparse}columns, {scaling}"
    return ColumnDecision(
        "(matrix)", "number", description, "data.features, data.drop, features.scale"
    )


class LevelMixture(NamedTuple):
    """The training `frequencies` of one category, whose design columns begin at `start`."""

    # The rows with an unseen level.
    rows: np.ndarray
    start: int
    frequencies: np.ndarray


@dataclass(frozen=True)
class MixedDesign(Design):
    """A design in which rows with an unseen level score as the frequency-weighted mean level.

    Such rows have no entry in `sparse`, which would take one per level. Each category's frequencies
    are stored once in `mixtures`, and only `compute_logits` applies them.
    """

    mixtures: tuple[LevelMixture, ...] = ()

    @override
    def take(self, rows: np.ndarray | slice) -> MixedDesign:
        subset, indexes = super().take(rows), np.arange(len(self))[rows]
        mixtures = (
            m._replace(rows=np.flatnonzero(np.isin(indexes, m.rows))) for m in self.mixtures
        )
        return MixedDesign(subset.dense, subset.sparse, tuple(mixtures))

    @override
    def compute_logits(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        logits = super().compute_logits(weight, bias)
        for rows, start, frequencies in self.mixtures:
            logits[rows] += weight[:, start : start + len(frequencies)] @ frequencies
        return logits


def _assemble_design(dense: np.ndarray, parts: Sequence[LevelIndexes | Csr]) -> Design:
    """Join `dense` and the sparse `parts` into a design. `LevelIndexes` come first in `parts`."""
    levels = [part for part in parts if isinstance(part, LevelIndexes)]
    blocks = [part for part in parts if isinstance(part, Csr)]
    starts = list(accumulate((len(part.frequencies) for part in levels), initial=0))
    if levels:
        blocks.insert(0, _join_levels(levels, starts))
    sparse = None
    if len(blocks) > 1:
        from scipy.sparse import hstack

        sparse = Csr.from_scipy(hstack([block.to_scipy() for block in blocks], format="csr"))
    elif blocks:
        sparse = blocks[0]
    mixtures = tuple(
        LevelMixture(part.unseen_rows, dense.shape[1] + start, part.frequencies)
        for part, start in zip(levels, starts, strict=False)
        if part.unseen_rows is not None
    )
    return MixedDesign(dense, sparse, mixtures) if mixtures else Design(dense, sparse)


def _join_levels(parts: Sequence[LevelIndexes], starts: Sequence[int]) -> Csr:
    row_count = len(parts[0].indices)
    dtype = np.int32 if max(row_count * len(parts), starts[-1]) < 2**31 else np.int64
    indices: np.ndarray = np.stack([part.indices for part in parts], axis=1, dtype=dtype)
    has_entry = indices >= 0
    indices += np.array(starts[:-1], dtype)
    indptr = np.arange(row_count + 1, dtype=dtype)
    if has_entry.all():
        return Csr(indptr * len(parts), indices.ravel(), None, starts[-1])
    np.cumsum(sum(part.indices >= 0 for part in parts), out=indptr[1:])
    return Csr(indptr, indices[has_entry], None, starts[-1])
