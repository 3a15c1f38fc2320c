"""`FormulaEncoder`: combines the encoded source columns into the design columns of a formula."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from math import prod
from typing import Any, Self

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.encoders import CategoryEncoder, ColumnEncoder
from torchlogreg.features.encoders.base import EncodedColumn, LevelIndexes
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.formula.expressions import (
    Call,
    Evaluator,
    Expression,
    Level,
    Piecewise,
    Variable,
    iterate_inputs,
)
from torchlogreg.features.formula.fitted import (
    ColumnFactor,
    Factor,
    FittedFormula,
    FormulaTerm,
    NumericFactor,
)
from torchlogreg.features.table_view import TableView
from torchlogreg.features.terms import LevelTerms, ProductTerms, Term, TermRun, Terms, Transform
from torchlogreg.matrix.design import Csr

# In an interaction, an unseen level takes an entry per training level. With more, it takes none.
MAX_MIXED_LEVELS = 100
_UNSEEN = -1


@dataclass(frozen=True)
class FormulaInputs:
    """The `encoded` source columns of the rows `view`."""

    columns: Mapping[str, ColumnEncoder]
    view: TableView
    encoded: Mapping[str, EncodedColumn]
    requires_finite: bool = True

    @classmethod
    def read_unimputed(
        cls, columns: Mapping[str, ColumnEncoder], view: TableView, expression: Expression
    ) -> Self:
        """Read the inputs of `expression`, with NaN for missing numbers."""
        encoded = {}
        for name in {node.name: None for node in iterate_inputs(expression)}:
            if isinstance(column := columns[name], ScalarEncoder):
                encoded[name] = EncodedColumn([column.read_values(view[name])])
            else:
                encoded[name] = column.encode(view[name])
        return cls(columns, view, encoded)

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self._read_input)

    def _read_input(self, node: Variable | Level) -> np.ndarray:
        if isinstance(node, Variable):
            return np.asarray(self.encoded[node.name].dense[0], np.float64)
        levels, codes = _get_category(self.columns, node.name).levels, self.get_codes(node.name)
        index = levels.index(node.level) if node.level in levels else len(levels)
        return np.where(codes == _UNSEEN, node.unseen, codes == index)

    def get_codes(self, name: str) -> np.ndarray:
        """Return each row's index in the levels of the category `name`, or `_UNSEEN`."""
        part = self.encoded[name].sparse
        assert isinstance(part, LevelIndexes)
        if (reference := _get_category(self.columns, name).reference_index) is None:
            return part.indices
        codes = np.where(part.indices < 0, reference, part.indices + (part.indices >= reference))
        if part.unseen_rows is not None:
            codes[part.unseen_rows] = _UNSEEN
        return codes

    def multiply_factors(self, factors: list[NumericFactor]) -> Iterator[np.ndarray]:
        """Yield the product of each combination of the factors' columns, first factor fastest."""
        evaluator = self.evaluator
        blocks = [[evaluator.evaluate(e) for e in factor.expressions] for factor in factors]
        for combination in product(*reversed(blocks)):
            with np.errstate(all="ignore"):
                values = reduce(np.multiply, combination)
            if self.requires_finite and not (is_finite := np.isfinite(values)).all():
                term = FormulaTerm(tuple(factors))
                column = self.view[term.source_columns[0]]
                raise InputError(
                    f"{column} has {column.describe_cells(~is_finite)}, for which {term.name} is "
                    "not a finite number. Correct those rows, or change the formula."
                )
            yield values


@dataclass(frozen=True)
class FormulaEncoder:
    """The design order is: numeric terms, categories, interactions with categories, texts."""

    fitted: FittedFormula
    columns: Mapping[str, ColumnEncoder]

    @property
    def text(self) -> str:
        return self.fitted.text

    @property
    def terms(self) -> list[FormulaTerm]:
        return self.fitted.terms

    @property
    def offset(self) -> Expression | None:
        return self.fitted.offset.expressions[0] if self.fitted.offset else None

    def validate_references(self) -> None:
        """Raise ValueError unless each factor of a loaded formula reads columns of its type."""
        offsets = [FormulaTerm((self.fitted.offset,))] if self.fitted.offset else []
        for term in self.terms + offsets:
            expressions = (e for factor in term.numeric_factors for e in factor.expressions)
            checks = [bool(term.source_columns)] + [
                isinstance(
                    self.columns.get(node.name),
                    CategoryEncoder if isinstance(node, Level) else ScalarEncoder,
                )
                for expression in expressions
                for node in iterate_inputs(expression)
            ]
            for factor in term.factors:
                column = self.columns.get(next(iter(factor.source_columns), ""))
                if isinstance(factor, NumericFactor) or column is None:
                    checks.append(column is not None)
                elif isinstance(column, CategoryEncoder):
                    checks.append((factor.reference_index or 0) < len(column.levels))
                else:
                    checks.append(len(term.factors) == 1 and not column.dense_terms)
            if not all(checks):
                raise ValueError(f"formula term {term.name!r:.60} does not match the columns")

    @cached_property
    def interactions(self) -> list[FormulaTerm]:
        """The sparse interactions, beginning with those of categories alone."""
        terms = (t for t in self.terms if 1 < len(t.factors) > len(t.numeric_factors))
        return sorted(terms, key=lambda term: bool(term.numeric_factors))

    @cached_property
    def _dense_blocks(self) -> list[FormulaTerm | ColumnEncoder]:
        """The numeric terms, and each scalar column that has missing or bound indicators."""
        sources = {name for term in self.terms for name in term.source_columns}
        pending = {n: c for n, c in self.columns.items() if n in sources and len(c.dense_terms) > 1}
        blocks: list[FormulaTerm | ColumnEncoder] = []
        for term in self.terms:
            if len(term.numeric_factors) == len(term.factors):
                blocks.append(term)
                if _is_identity(term) and term.name in pending:
                    blocks.append(pending.pop(term.name))
        return [*blocks, *pending.values()]

    @cached_property
    def _sparse_blocks(self) -> list[FormulaTerm]:
        mains = [term for term in self.terms if len(term.factors) == 1 and not term.numeric_factors]
        categories: list[FormulaTerm] = []
        texts: list[FormulaTerm] = []
        for term in mains:
            is_category = isinstance(self.columns[term.source_columns[0]], CategoryEncoder)
            (categories if is_category else texts).append(term)
        return [*categories, *self.interactions, *texts]

    def _list_level_indexes(self, factor: ColumnFactor) -> np.ndarray:
        indexes = np.arange(len(_get_category(self.columns, factor.column).levels))
        return indexes[indexes != factor.reference_index]

    def _count_factor_columns(self, factor: Factor) -> int:
        if isinstance(factor, NumericFactor):
            return len(factor.expressions)
        return len(self._list_level_indexes(factor))

    def count_columns(self, term: FormulaTerm) -> int:
        """Return the width of a numeric term or an interaction."""
        return prod(map(self._count_factor_columns, term.factors))

    def count_row_entries(self) -> int:
        return sum(prod(len(f.expressions) for f in term.numeric_factors) for term in self.terms)

    def _list_column_names(self, factor: Factor) -> list[str]:
        if isinstance(factor, NumericFactor):
            return list(factor.column_names)
        levels = _get_category(self.columns, factor.column).levels
        kept = [levels[index] for index in self._list_level_indexes(factor)]
        return LevelTerms(factor.column, Transform.LEVEL, kept).list_names()

    def _list_runs(self, block: FormulaTerm | ColumnEncoder) -> list[TermRun]:
        if not isinstance(block, FormulaTerm):
            return list(block.dense_terms.runs[1:])
        if _is_identity(block):
            return [Term(block.name, block.source_columns, formula_term=block.name)]
        if len(block.factors) == 1 and not block.numeric_factors:
            runs: Any = self.columns[block.source_columns[0]].sparse_terms.runs
            return [replace(run, formula_term=block.name) for run in runs]
        names = [self._list_column_names(factor) for factor in block.factors]
        return [ProductTerms(block.name, block.source_columns, names)]

    @cached_property
    def dense_terms(self) -> Terms:
        return Terms(*(run for block in self._dense_blocks for run in self._list_runs(block)))

    @cached_property
    def design_terms(self) -> Terms:
        sparse_runs = (run for block in self._sparse_blocks for run in self._list_runs(block))
        return Terms(*self.dense_terms.runs, *sparse_runs)

    @cached_property
    def term_columns(self) -> dict[str, range]:
        """The design columns of each term, by name, in the order of `terms`."""
        return {term.name: self.design_terms.formula_columns[term.name] for term in self.terms}

    def list_coupled_columns(self) -> list[int]:
        """Return the design columns that cannot change alone: of splines or of shared variables."""
        counts = Counter(name for term in self.terms for name in term.source_columns)
        return [
            index
            for term in self.terms
            if term.is_spline or any(counts[name] > 1 for name in term.source_columns)
            for index in self.term_columns[term.name]
        ]

    def bind_inputs(
        self, view: TableView, encoded: Mapping[str, EncodedColumn], requires_finite: bool
    ) -> FormulaInputs:
        return FormulaInputs(self.columns, view, encoded, requires_finite)

    def iterate_dense_columns(self, inputs: FormulaInputs) -> Iterator[np.ndarray | float]:
        for block in self._dense_blocks:
            if isinstance(block, FormulaTerm):
                yield from inputs.multiply_factors(block.numeric_factors)
            else:
                yield from inputs.encoded[block.name].dense[1:]

    def encode_sparse_parts(self, inputs: FormulaInputs) -> list[LevelIndexes | Csr]:
        """Return a part per sparse term. No `LevelIndexes` follows a `Csr`."""
        parts: list[Any] = []
        for term in self._sparse_blocks:
            if len(term.factors) == 1:
                parts.append(inputs.encoded[term.source_columns[0]].sparse)
                continue
            part = self._encode_interaction(term, inputs)
            if part.values is None and not (parts and isinstance(parts[-1], Csr)):
                indices = np.full(len(inputs.view), -1, np.int32)
                indices[np.diff(part.indptr) > 0] = part.indices
                parts.append(LevelIndexes(indices, np.broadcast_to(0.0, part.width), None))
            else:
                parts.append(part)
        return parts

    def _get_unseen_weights(self, factor: ColumnFactor) -> np.ndarray:
        """Return the value of each of the factor's columns in a row with an unseen level."""
        frequencies = _get_category(self.columns, factor.column).frequencies
        return frequencies[self._list_level_indexes(factor)] * (
            len(frequencies) <= MAX_MIXED_LEVELS
        )

    def _encode_interaction(self, term: FormulaTerm, inputs: FormulaInputs) -> Csr:
        row_count = len(inputs.view)
        # The stored entries so far. `offsets` are the columns of one combination of levels.
        rows, indices, offsets = (
            np.arange(row_count),
            np.zeros(row_count, np.int64),
            np.zeros(1, int),
        )
        values, stride = None, 1
        for factor in term.factors:
            width = self._count_factor_columns(factor)
            if isinstance(factor, NumericFactor):
                offsets = np.add.outer(stride * np.arange(width), offsets).ravel()
            else:
                # The factor's column for each level, or -1; the last is for an unseen level.
                lookup = np.full(len(_get_category(self.columns, factor.column).levels) + 1, -1)
                lookup[self._list_level_indexes(factor)] = np.arange(width)
                codes = inputs.get_codes(factor.column)[rows]
                entries = np.flatnonzero(lookup[codes] >= 0)
                columns, weights = lookup[codes[entries]], self._get_unseen_weights(factor)
                if weights.any() and len(unseen := np.flatnonzero(codes == _UNSEEN)):
                    scales = np.append(np.ones(len(entries)), np.tile(weights, len(unseen)))
                    columns = np.append(columns, np.tile(np.arange(width), len(unseen)))
                    entries = np.append(entries, unseen.repeat(width))
                    values = scales if values is None else scales * values[entries]
                elif values is not None:
                    values = values[entries]
                rows, indices = rows[entries], indices[entries] + stride * columns
            stride *= width
        is_sorted = values is None
        if term.numeric_factors:
            cells = np.column_stack(
                [c[rows] for c in inputs.multiply_factors(term.numeric_factors)]
            )
            cells = cells if values is None else cells * values[:, None]
            entries, columns = np.nonzero(cells)
            rows, indices = rows[entries], indices[entries] + offsets[columns]
            values = cells[entries, columns]
        if values is not None and not is_sorted:
            order = np.lexsort((indices, rows))
            rows, indices, values = rows[order], indices[order], values[order]
        dtype = np.int32 if len(rows) < 2**31 else np.int64
        indptr = np.append(0, np.bincount(rows, minlength=row_count).cumsum()).astype(dtype)
        return Csr(indptr, indices.astype(dtype), values, stride)

    def list_expressions(self) -> list[Expression | None]:
        """Return an expression per design column, or None where no formula is needed for it."""

        def list_columns(factor: Factor) -> list[Expression]:
            if isinstance(factor, NumericFactor):
                return list(factor.expressions)
            levels = _get_category(self.columns, factor.column).levels
            pairs = zip(
                self._list_level_indexes(factor), self._get_unseen_weights(factor), strict=True
            )
            return [Level(factor.column, levels[index], float(weight)) for index, weight in pairs]

        expressions: list[Expression | None] = [None] * len(self.design_terms)
        for term in self.terms:
            if len(term.factors) > 1 or (term.numeric_factors and not _is_identity(term)):
                combinations = product(*map(list_columns, reversed(term.factors)))
                for index, items in zip(self.term_columns[term.name], combinations, strict=True):
                    expressions[index] = Call("*", items[::-1]) if items[1:] else items[0]
        return expressions

    def build_nonlinear_constraints(self, variable: str) -> np.ndarray | None:
        """Return R such that `R @ weight = 0` makes the logit linear in `variable`, if testable.

        A basis is reduced to its argument. Another function of `variable`, such as `I(age^2)`,
        is removed if the model also has the variable's linear part.
        """
        terms = [term for term in self.terms if variable in term.source_columns]
        factors = {f for t in terms for f in t.numeric_factors if f.source_columns == (variable,)}
        linear = {f for f in factors if _get_linear_part(f) == Variable(variable)}

        def build_subspace(factor: Factor) -> np.ndarray:
            identity = np.eye(self._count_factor_columns(factor))
            if not (isinstance(factor, NumericFactor) and factor in factors):
                return identity
            if linear and factor not in linear:
                return identity[:, :0]
            return np.array(factor.linear_weights)[:, None] if factor.linear_weights else identity

        blocks = []
        for term in terms:
            if factors.isdisjoint(term.numeric_factors):
                continue
            subspace = reduce(np.kron, map(build_subspace, reversed(term.factors)))
            complement = np.linalg.qr(subspace, "complete").Q[:, subspace.shape[1] :]
            blocks.append(np.zeros((complement.shape[1], len(self.design_terms))))
            blocks[-1][:, self.term_columns[term.name]] = complement.T
        return np.vstack(blocks) if any(map(len, blocks)) else None


def _get_category(columns: Mapping[str, ColumnEncoder], name: str) -> CategoryEncoder:
    column = columns[name]
    assert isinstance(column, CategoryEncoder)
    return column


def _is_identity(term: FormulaTerm) -> bool:
    return [f.expressions for f in term.numeric_factors] == [(Variable(term.name),)]


def _get_linear_part(factor: NumericFactor) -> Expression:
    """Return the argument of a basis, or else the factor's expression."""
    match factor.expressions[0]:
        case Piecewise(argument) | Call("^", [argument, _]) if factor.linear_weights:
            return argument
    return factor.expressions[0]
