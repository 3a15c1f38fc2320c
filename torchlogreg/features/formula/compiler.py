"""Translates the syntax tree of one factor of a formula to expressions and basis settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from torchlogreg.features.encoders import BooleanEncoder, CategoryEncoder, ColumnEncoder
from torchlogreg.features.encoders.category import find_level
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.formula.expressions import (
    COMPARISONS,
    UNARY_FUNCTIONS,
    Call,
    Constant,
    Expression,
    Level,
    Variable,
)
from torchlogreg.features.formula.syntax import (
    MAX_DEPTH,
    Chain,
    FunctionCall,
    Literal,
    Name,
    Node,
    Unary,
    iterate_nodes,
    make_term_error,
)
from torchlogreg.features.limits import MAX_DEGREE, MAX_SPLINE_COLUMNS
from torchlogreg.features.parsing.keys import is_number
from torchlogreg.formatting import format_list, quote_value

CATEGORY_FUNCTIONS = ("factor", "C", "as.factor")
_BASIS_PARAMETERS = {
    "ns": ("x", "df", "knots", "intercept", "Boundary.knots"),
    "bs": ("x", "df", "knots", "degree", "intercept", "Boundary.knots"),
    "rcs": ("x", "parms"),
    "poly": ("x", "degree", "raw"),
}
_TERM_FUNCTIONS = (*_BASIS_PARAMETERS, *CATEGORY_FUNCTIONS, "relevel", "offset")
_FUNCTIONS = ("I", *UNARY_FUNCTIONS, "pmin", "pmax", *_TERM_FUNCTIONS)
_REPLACEMENTS = {
    "strata": "Use model=conditional with data.group.",
    "cluster": "Use data.group.",
    "s": "Use ns(), bs() or rcs().",
}
_MAX_NUMERIC_LEVELS = 200
_ZERO, _ONE = Constant(0.0), Constant(1.0)


@dataclass(frozen=True)
class BasisCall:
    """The arguments of `ns`, `bs`, `rcs` or `poly`."""

    function: str
    argument: Node
    degree: int = 3
    # Interior knots, except that `rcs` counts all its knots. `knots` takes precedence.
    knot_count: int = 0
    knots: list[float] | None = None
    boundary: list[float] | None = None
    is_raw: bool = False


def parse_basis_call(node: Node) -> BasisCall | None:
    if not isinstance(node, FunctionCall) or node.function not in _BASIS_PARAMETERS:
        return None
    function, arguments = node.function, node.bind_arguments(*_BASIS_PARAMETERS[node.function])
    argument = arguments.pop("x")
    settings = {key: _read_numbers(node, key, value) for key, value in arguments.items()}

    def read_integer(key: str, default: int, minimum: int, maximum: int) -> int:
        value, *others = settings.get(key, [default])
        if others or value % 1 or not minimum <= value <= maximum:
            name = "the number of knots" if key == "parms" else key
            raise make_term_error(
                node, f"{name} must be a whole number from {minimum} to {maximum}."
            )
        return int(value)

    if function == "poly":
        degree = read_integer("degree", 1, 1, MAX_DEGREE)
        return BasisCall(function, argument, degree, is_raw=any(settings.get("raw", ())))
    if any(len(values) > MAX_SPLINE_COLUMNS for values in settings.values()):
        raise make_term_error(node, f"the limit is {MAX_SPLINE_COLUMNS} knots.")
    if function == "rcs":
        if len(knots := settings.get("parms", [])) > 1:
            return BasisCall(function, argument, knots=knots)
        return BasisCall(function, argument, 3, read_integer("parms", 5, 3, MAX_SPLINE_COLUMNS))
    if any(settings.get("intercept", ())):
        raise make_term_error(node, "intercept = TRUE is not supported. Remove it.")
    if (boundary := settings.get("Boundary.knots")) and len(boundary) != 2:
        raise make_term_error(node, "Boundary.knots must be two numbers, as in c(0, 100).")
    degree = read_integer("degree", 3, 1, MAX_DEGREE)
    min_df = degree if function == "bs" else 1
    knot_count = read_integer("df", min_df, min_df, MAX_SPLINE_COLUMNS) - min_df
    return BasisCall(function, argument, degree, knot_count, settings.get("knots"), boundary)


def _read_numbers(call: Node, key: str, node: Node) -> list[float]:
    """Return the sorted values of a number, a flag or `c(...)`."""
    numbers = []
    for item in _list_items(node):
        sign, item = (
            (-1, item.operand) if isinstance(item, Unary) and item.operator == "-" else (1, item)
        )
        value = {"T": 1, "True": 1, "F": 0, "False": 0}.get(str(item), getattr(item, "value", ""))
        if isinstance(value, str) or not math.isfinite(value):
            raise make_term_error(call, f"{key} takes numbers, not {item}.")
        numbers.append(sign * float(value))
    return sorted(numbers)


def _list_items(node: Node) -> list[Node]:
    is_vector = isinstance(node, FunctionCall) and node.function == "c"
    return [item for _, item in node.arguments] if is_vector else [node]  # type: ignore[union-attr]


def unwrap_category(node: Node) -> tuple[Node, Any]:
    """Return `node` without `factor()` and `relevel()`, and the reference level or None."""
    if not isinstance(node, FunctionCall):
        return node, None
    if node.function == "relevel":
        arguments = node.bind_arguments("x", "ref")
        if not isinstance(reference := arguments.get("ref"), Literal):
            raise make_term_error(node, 'it needs a level, as in relevel(race, ref = "white").')
        return unwrap_category(arguments["x"])[0], _get_label(reference)
    if node.function not in CATEGORY_FUNCTIONS:
        return node, None
    if len(node.arguments) > 1:
        raise make_term_error(node, "it takes one column. data.reference sets the reference level.")
    return unwrap_category(node.arguments[0][1])


def _get_label(literal: Literal) -> str | bool:
    return str(literal) if isinstance(literal.value, float) else literal.value


def get_argument(factor: Node) -> Node:
    """Return the expression inside the basis, `factor()` or `offset()` call `factor`, if any."""
    if isinstance(factor, FunctionCall) and factor.function == "offset":
        return factor.bind_arguments("x")["x"]
    basis = parse_basis_call(factor)
    return basis.argument if basis else unwrap_category(factor)[0]


def list_variables(factor: Node) -> list[str]:
    return [node.name for node in iterate_nodes(get_argument(factor)) if isinstance(node, Name)]


def check_factor(factor: Node) -> None:
    """Raise InputError for each mistake in `factor` that is evident without data."""
    Compiler(factor, None).compile_node(get_argument(factor))
    if not (variables := list_variables(factor)) or "." in variables:
        raise make_term_error(factor, "it names no column.")
    inner = unwrap_category(factor)[0]
    if inner is not factor and not (isinstance(inner, Name) or is_condition(inner)):
        raise make_term_error(factor, "only a column or a condition can be a category.")


def is_condition(node: Node, columns: Mapping[str, ColumnEncoder] | None = None) -> bool:
    """Return whether R gives `node` a logical value, which it codes as a category."""
    match node:
        case FunctionCall("" | "I", [(_, inner)]):
            return is_condition(inner, columns)
        case Unary(operator) | Chain(_, [(operator, _), *_]):
            return operator in ("!", "&", "|", "%in%", *COMPARISONS)
        case Name(name):
            return isinstance(columns and columns[name], BooleanEncoder)
    return False


@dataclass(frozen=True)
class Compiler:
    # For messages.
    factor: Node
    # By the formula's spelling of each name. None checks only the syntax.
    columns: Mapping[str, ColumnEncoder] | None
    # A fold may lack a level that a condition names.
    allows_absent_levels: bool = False

    def compile_node(self, node: Node) -> Expression:
        match node:
            case Name(name):
                return self._compile_column(self.columns[name]) if self.columns else Variable(name)
            case Literal(value) if not isinstance(value, str) and math.isfinite(value):
                return Constant(float(value))
            case Unary("+", inner) | FunctionCall("" | "I", [("", inner)]):
                return self.compile_node(inner)
            case Unary("-", inner):
                return Call("-", (_ZERO, self.compile_node(inner)))
            case Unary(_, inner):
                return Call("-", (_ONE, self._compile_condition(inner)))
            case Chain():
                return self._compile_chain(node)
            case FunctionCall():
                return self._compile_call(node)
        raise make_term_error(self.factor, f"{node} is not a number.")

    def _compile_condition(self, node: Node) -> Expression:
        expression = self.compile_node(node)
        return expression if is_condition(node, self.columns) else Call("!=", (expression, _ZERO))

    def _compile_chain(self, node: Chain) -> Expression:
        first, (operator, second) = node.first, node.rest[0]
        if len(node.rest) > MAX_DEPTH:
            raise make_term_error(self.factor, f"the limit is {MAX_DEPTH} operators in sequence.")
        if operator == ":" or (operator in ("%in%", *COMPARISONS) and len(node.rest) > 1):
            raise make_term_error(self.factor, f"{node} has no numeric value.")
        if operator in ("&", "|"):
            operands = [self._compile_condition(n) for n in (first, *(n for _, n in node.rest))]
            if operator == "&":
                return Call("*", tuple(operands))
            return Call("-", (_ONE, Call("*", tuple(Call("-", (_ONE, x)) for x in operands))))
        if operator == "%in%":
            tests = (self._compile_equality(first, item) for item in _list_items(second))
            return Call("+", tuple(dict.fromkeys(tests)))
        if operator in ("==", "!="):
            pair = (second, first) if isinstance(first, Literal) else (first, second)
            test = self._compile_equality(*pair)
            return test if operator == "==" else Call("-", (_ONE, test))
        result = self.compile_node(first)
        for operator, operand in node.rest:
            result = Call(operator, (result, self.compile_node(operand)))
        return result

    def _compile_equality(self, left: Node, right: Node) -> Expression:
        if isinstance(left, Name) and isinstance(right, Literal):
            if self.columns is None:
                return _ZERO
            if isinstance(column := self.columns[left.name], CategoryEncoder):
                return self._compile_level(column, _get_label(right))
        return Call("==", (self.compile_node(left), self.compile_node(right)))

    def _compile_level(self, column: CategoryEncoder, label: str | bool) -> Expression:
        keys = column.matcher.compute_level_keys(column.levels)
        index = find_level(label, {key: index for index, key in enumerate(keys)}, column.matcher)
        if index >= 0:
            return Level(column.name, column.levels[index], float(column.frequencies[index]))
        if self.allows_absent_levels:
            return Level(column.name, str(label), 0.0)
        levels = format_list(column.levels, 10)
        raise make_term_error(
            self.factor, f"the levels of {quote_value(column.name)} are {levels}."
        )

    def _compile_call(self, node: FunctionCall) -> Expression:
        function = node.function
        if function in ("pmin", "pmax"):
            if len(node.arguments) != 2:
                raise make_term_error(self.factor, f"{function}() takes two arguments.")
            return Call(function, tuple(self.compile_node(item) for _, item in node.arguments))
        if function in ("I", *UNARY_FUNCTIONS):
            arguments = node.bind_arguments(*["x", "base"][: 1 + (function == "log")])
            result = self.compile_node(arguments["x"])
            if "base" in arguments:
                base = self.compile_node(arguments["base"])
                return Call("/", (Call("log", (result,)), Call("log", (base,))))
            return result if function == "I" else Call(function, (result,))
        if function in _TERM_FUNCTIONS:
            raise make_term_error(self.factor, f"{function}() cannot be inside another function.")
        hint = f"The functions are {', '.join(_FUNCTIONS)}."
        if similar := get_close_matches(function, _FUNCTIONS, n=1, cutoff=0.75):
            hint = f"Did you mean {similar[0]}()?"
        hint = _REPLACEMENTS.get(function, hint)
        raise make_term_error(self.factor, f"there is no function {function:.40}(). {hint}")

    def _compile_column(self, column: ColumnEncoder) -> Expression:
        if isinstance(column, ScalarEncoder):
            return Variable(column.name)
        if not has_numeric_levels(column):
            problem = f"{quote_value(column.name)} is a {column.type_name} column, not a number."
            raise make_term_error(self.factor, f"{problem} data.numeric reads it as one.")
        assert isinstance(column, CategoryEncoder)
        values = {level: float(level) for level in column.levels if level}
        mean = float(np.average([*values.values()], weights=column.frequencies[: len(values)]))
        summands = (
            Call("*", (Constant(values.get(level, mean)), Level(column.name, level, frequency)))
            for level, frequency in zip(column.levels, column.frequencies.tolist(), strict=True)
        )
        return Call("+", tuple(summands))


def has_numeric_levels(column: ColumnEncoder) -> bool:
    """Return whether `column` is a category that a term such as `log(dose)` can use as a number."""
    if not isinstance(column, CategoryEncoder) or len(column.levels) > _MAX_NUMERIC_LEVELS:
        return False
    return any(column.levels) and all(map(is_number, filter(None, column.levels)))
