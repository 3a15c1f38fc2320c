"""Translates the expressions of a fitted formula into exported expressions."""

import math
from collections.abc import Mapping
from itertools import chain

from torchlogreg.features.encoders import CategoryEncoder
from torchlogreg.features.formula import expressions as formula
from torchlogreg.predictor.export.expressions import Expression, call, look_up, require_finite

# For each condition, the one that is its negation unless an operand is null.
_NEGATIONS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class FormulaTranslator:
    """`values` has each scalar column's value, and `categories` each category's level index."""

    def __init__(
        self,
        values: Mapping[str, Expression],
        categories: Mapping[str, tuple[CategoryEncoder, Expression]],
    ) -> None:
        self.values, self.categories = values, categories
        self._cache: dict[formula.Expression, Expression] = {}

    def translate(self, expression: formula.Expression) -> Expression:
        # Indicators are not shared, since SQL would need a column for each level.
        if isinstance(expression, formula.Level):
            encoder, index = self.categories[expression.name]
            table = {len(encoder.levels): float(expression.unseen)}
            if expression.level in encoder.levels:
                table[encoder.levels.index(expression.level)] = 1.0
            return look_up(index, table, 0.0)
        if expression not in self._cache:
            self._cache[expression] = self._translate_number(expression)
        return self._cache[expression]

    def _translate_number(self, expression: formula.Expression) -> Expression:
        match expression:
            case formula.Constant(value):
                return float(value)
            case formula.Variable(name):
                # A comparison or `pmin` would hide an invalid cell's infinity, but not a null.
                return require_finite(self.values[name])
            case formula.Piecewise(argument):
                return _build_piecewise(self.translate(argument), expression)
        assert isinstance(expression, formula.Call)
        return _build_call(expression.function, list(map(self.translate, expression.arguments)))


def _build_call(function: str, arguments: list[Expression]) -> Expression:
    match function:
        case "log2" | "log10":
            return call("/", call("log", *arguments), math.log(int(function[3:])))
        case "log1p":
            return call("log", call("+", 1.0, *arguments))
        case "pmin" | "pmax":
            return _select("<=" if function == "pmin" else ">=", arguments, *arguments)
        case "==" | "!=":
            results = (1.0, 0.0) if function == "==" else (0.0, 1.0)
            return _select("<=", [call("abs", call("-", *arguments)), 0.0], *results)
        case _ if function in _NEGATIONS:
            return _select(function, arguments, 1.0, 0.0)
    return call(function, *arguments)


def _select(comparison: str, operands: list[Expression], *results: Expression) -> Expression:
    """Return the first result if `comparison` holds, else the second; null for a null operand."""
    holds, fails = call(comparison, *operands), call(_NEGATIONS[comparison], *operands)
    return call("case", holds, results[0], fails, results[1], None)


def _build_piecewise(argument: Expression, spline: formula.Piecewise) -> Expression:
    pieces = []
    for origin, coefficients in zip(spline.origins, spline.coefficients, strict=True):
        result: Expression = 0.0
        for coefficient in map(float, reversed(coefficients)):
            offset = call("-", argument, float(origin))
            result = call("+", call("*", result, offset), coefficient) if result else coefficient
        pieces.append(result)
    bounds = [*map(float, spline.breaks), math.inf]
    branches = ((call("<", argument, b), piece) for b, piece in zip(bounds, pieces, strict=True))
    return call("case", *chain.from_iterable(branches), None)
