"""Fits a formula to training rows: its columns' encoders, its bases and its contrast coding."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from torchlogreg.errors import InputError, InputWarning, Option
from torchlogreg.features.encoders import CategoryEncoder, ColumnEncoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.formula import compiler
from torchlogreg.features.formula.bases import BasisError, fit_basis
from torchlogreg.features.formula.distribution import Distribution
from torchlogreg.features.formula.encoder import FormulaEncoder, FormulaInputs
from torchlogreg.features.formula.expressions import Call, Constant, Expression, Piecewise
from torchlogreg.features.formula.fitted import (
    ColumnFactor,
    Factor,
    FittedFormula,
    FormulaTerm,
    NumericFactor,
)
from torchlogreg.features.formula.specification import Formula, parse_formula
from torchlogreg.features.formula.syntax import FunctionCall, Name, Node, make_term_error
from torchlogreg.features.limits import MAX_FORMULA_COLUMNS, MAX_POLYNOMIAL_CELLS
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.roles import get_column_roles
from torchlogreg.features.table_view import TableView
from torchlogreg.features.terms import MatrixTerms
from torchlogreg.features.type_inference.column_types import ColumnDecision, fit_columns
from torchlogreg.formatting import quote_value

# A column with one of these roles may also be a variable of the formula.
_SHARED_ROLES = ("group", "strata", "offset")
_LEFT_OUT = "left out", "not in the formula", "data.formula"


def resolve_formula(text: str, view: TableView) -> Formula:
    """Parse `text` with the spelling that each of its columns has in `view`."""
    spellings = {}
    for name in parse_formula(text).mentioned_names:
        spellings[name], *others = view.resolve_names([name], str(Option("data.formula")))
        if others:
            raise make_term_error(name, f"it is a vector. Name its elements, as `{others[0]}`.")
    return parse_formula(text, tuple(pair for pair in spellings.items() if pair[0] != pair[1]))


def fit_formula(
    view: TableView,
    options: ColumnOptions,
    weight: np.ndarray | None,
    templates: Sequence[ColumnEncoder],
    known_bases: FittedFormula | None,
) -> tuple[list[ColumnEncoder], list[ColumnDecision], FittedFormula]:
    """Fit `options.formula`. The splines and polynomials of `known_bases` are not fitted again."""
    assert options.formula is not None
    formula = resolve_formula(options.formula, view)
    encoders, decisions, dot_columns = _fit_variables(formula, view, options, weight, templates)
    columns = {encoder.name: encoder for encoder in encoders}
    expansion = formula.expand_terms(dot_columns)
    if not expansion.terms:
        raise make_term_error(formula.right_side, "that leaves no column to learn from.")
    known_terms = known_bases.terms if known_bases else ()
    bases = {f.name: f for term in known_terms for f in term.numeric_factors if f.linear_weights}
    is_fold = len(templates) == len(encoders)
    builder = _FactorBuilder(formula, view, options, columns, bases, is_fold)
    factors = {node: builder.build_factor(node) for node in dict.fromkeys(chain(*expansion.terms))}
    categorical = {
        node
        for node, factor in factors.items()
        if isinstance(factor, ColumnFactor)
        or compiler.is_condition(compiler.unwrap_category(node)[0], columns)
    }
    terms = [
        FormulaTerm(tuple(_add_all_levels(factors[n]) if n in full else factors[n] for n in nodes))
        for nodes, full in zip(
            expansion.terms,
            _find_full_codings(expansion.terms, categorical, options.fit_intercept),
            strict=True,
        )
    ]
    fitted = FittedFormula(formula.text, terms, builder.build_offset(expansion.offsets))
    for term in terms:
        # A main effect is encoded by its column's encoder, which so needs the term's coding.
        match term.factors:
            case [ColumnFactor(_, name, None)] if isinstance(c := columns[name], CategoryEncoder):
                columns[name] = replace(c, reference_index=None)
    _check_terms(FormulaEncoder(fitted, columns), len(view))
    decisions = [
        replace(d, description=columns[d.name].description) if d.name in columns else d
        for d in decisions
    ]
    return list(columns.values()), decisions, fitted


def _fit_variables(
    formula: Formula,
    view: TableView,
    options: ColumnOptions,
    weight: np.ndarray | None,
    templates: Sequence[ColumnEncoder],
) -> tuple[list[ColumnEncoder], list[ColumnDecision], list[str]]:
    """Return the encoders and decisions of the columns, and the columns that `.` stands for."""
    roles = get_column_roles(options)
    for name in formula.variables:
        if (role := roles.get(name)) and role not in _SHARED_ROLES:
            use = "the target" if role == "target" else f"in {Option(f'data.{role}')}"
            raise make_term_error(f"{quote_value(name)} in a term", f"that column is {use}.")
    dot_columns: list[str] = []
    if formula.has_dot:
        block = MatrixTerms(range(view.block_width), view.table.block_names).list_names()
        dot_columns = [n for n in options.features or (*block, *view.names) if n not in roles]
    factors = dict.fromkeys(chain(*formula.expand_terms(dot_columns).terms))
    used = dict.fromkeys(chain(*map(compiler.list_variables, factors), formula.variables))
    # Every category gets its reference level here. The terms then decide where it is omitted.
    overridden = replace(
        options,
        features=list(used),
        categorical=[*options.categorical, *formula.categories],
        fit_intercept=True,
        **{role: None for role in _SHARED_ROLES if getattr(options, role) in formula.variables},  # type: ignore[arg-type]
    )
    if options.drop_reference:
        templates = [
            replace(t, reference_index=0) if isinstance(t, CategoryEncoder) else t
            for t in templates
        ]
    optional = used.keys() - {*formula.variables, *options.features}
    encoders, decisions = fit_columns(view, overridden, weight, templates, optional)
    for index, decision in enumerate(decisions):
        if decision.name not in used and decision.name not in roles:
            decisions[index] = ColumnDecision(decision.name, *_LEFT_OUT)
        elif decision.role == "left out" and decision.name in formula.variables:
            problem = f"that column is {decision.description} in the training rows. Remove it."
            raise make_term_error(quote_value(decision.name), problem)
    names = {encoder.name for encoder in encoders}
    return encoders, decisions, [name for name in dot_columns if name in names]


def _find_full_codings(
    terms: list[tuple[Node, ...]], categorical: set[Node], has_intercept: bool
) -> list[set[Node]]:
    """Return for each term the categorical factors that keep their reference level, as in R.

    A factor has contrasts if the rest of its term is empty or contained in an earlier term.
    Without an intercept, the first such factor keeps all its levels too.
    """
    earlier: set[frozenset[Node]] = {frozenset()}
    codings = []
    for nodes in terms:
        term, full = frozenset(nodes), set()
        for node in filter(categorical.__contains__, nodes):
            rest = term - {node}
            if not (has_intercept and (rest in earlier or any(map(rest.issubset, earlier)))):
                full.add(node)
            has_intercept = True
        earlier.add(term)
        codings.append(full)
    return codings


def _add_all_levels(factor: Factor) -> Factor:
    if isinstance(factor, ColumnFactor):
        return replace(factor, reference_index=None)
    (condition,) = factor.expressions
    names = f"{factor.name}[false]", f"{factor.name}[true]"
    return NumericFactor(factor.name, (Call("-", (Constant(1.0), condition)), condition), names)


def _check_terms(encoder: FormulaEncoder, row_count: int) -> None:
    first_terms: dict[frozenset[object], FormulaTerm] = {}
    for term in encoder.terms:
        key = frozenset(f.column if isinstance(f, ColumnFactor) else f.name for f in term.factors)
        if first_terms.setdefault(key, term) is not term or len(key) < len(term.factors):
            raise make_term_error(term.name, "it repeats a category under another name.")
        if len(term.factors) == 1:
            continue
        for factor in term.factors:
            column = encoder.columns[factor.column] if isinstance(factor, ColumnFactor) else None
            if column and not isinstance(column, CategoryEncoder):
                problem = f"{quote_value(column.name)} is text, which cannot be in an interaction."
                raise make_term_error(term.name, f"{problem} data.categorical makes it a category.")
    widest = max(encoder.interactions, key=encoder.count_columns, default=None)
    if (
        widest
        and (width := sum(map(encoder.count_columns, encoder.interactions))) > MAX_FORMULA_COLUMNS
    ):
        problem = f"the interactions have {width:,} columns; the limit is {MAX_FORMULA_COLUMNS:,}."
        raise make_term_error(widest.name, problem)
    if row_count * encoder.count_row_entries() > MAX_POLYNOMIAL_CELLS:
        raise InputError(
            f"{Option('data.formula')} makes {encoder.count_row_entries():,} values for each of "
            f"{row_count:,} rows; the limit is {MAX_POLYNOMIAL_CELLS:,} in all. Remove terms, or "
            "set data.stream=true."
        )


@dataclass(frozen=True)
class _FactorBuilder:
    formula: Formula
    view: TableView
    options: ColumnOptions
    columns: Mapping[str, ColumnEncoder]
    known_bases: Mapping[str, NumericFactor]
    is_fold: bool

    def build_factor(self, node: Node) -> Factor:
        name = node.name if isinstance(node, Name) else str(node)
        if name in self.known_bases:
            return self.known_bases[name]
        inner = compiler.get_argument(node)
        call = compiler.parse_basis_call(node)
        if isinstance(inner, Name) and not call:
            column = self.columns[inner.name]
            # Beside factor(dose), a plain dose is still a number.
            is_number = inner is node and name in self.formula.categories
            is_number = is_number and compiler.has_numeric_levels(column)
            if not (is_number or isinstance(column, ScalarEncoder)):
                return ColumnFactor(name, column.name, getattr(column, "reference_index", None))
        expression = self._compile_argument(node)
        if call is None:
            return NumericFactor(name, (expression,), (name,))
        if call.is_raw:
            powers = (Call("^", (expression, Constant(p + 1.0))) for p in range(call.degree))
            expressions, linear_weights = list[Expression](powers), np.eye(call.degree)[0]
        else:
            try:
                basis = fit_basis(call, self._build_distribution(expression))
            except BasisError as error:
                raise make_term_error(name, str(error)) from None
            pieces = tuple(basis.breaks.tolist()), tuple(basis.origins.tolist())
            expressions = [
                Piecewise(expression, *pieces, tuple(map(tuple, coefficients)))
                for coefficients in basis.coefficients.tolist()
            ]
            linear_weights = basis.linear_weights
        names = [f"{name}[{index + 1}]" for index in range(len(expressions))]
        column_names = tuple(names) if len(names) > 1 else (name,)
        return NumericFactor(name, tuple(expressions), column_names, tuple(linear_weights.tolist()))

    def build_offset(self, nodes: list[FunctionCall]) -> NumericFactor | None:
        if not nodes:
            return None
        name, summands = " + ".join(map(str, nodes)), tuple(map(self._compile_argument, nodes))
        return NumericFactor(name, (Call("+", summands) if nodes[1:] else summands[0],), (name,))

    def _compile_argument(self, node: Node) -> Expression:
        argument = compiler.get_argument(node)
        return compiler.Compiler(node, self.columns, self.is_fold).compile_node(argument)

    def _build_distribution(self, expression: Expression) -> Distribution:
        """Return the values in the training rows. As in R, weights are ignored."""

        def read_values(rows: TableView) -> np.ndarray:
            if self.options.has_expanded_trials:
                rows = rows.take(np.unique(rows.row_numbers, return_index=True)[1])
            # Encoding the rows issues these warnings.
            with warnings.catch_warnings(action="ignore", category=InputWarning):
                inputs = FormulaInputs.read_unimputed(self.columns, rows, expression)
            return inputs.evaluator.evaluate(expression)

        return Distribution(self.view, read_values)
