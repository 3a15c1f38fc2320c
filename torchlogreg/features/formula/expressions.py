"""Expression trees: the saved and exported form of a formula's design columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

UNARY_FUNCTIONS = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")
}
COMPARISONS = {
    **{"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    **{"==": np.equal, "!=": np.not_equal},
}
# `+` and `*` take any number of arguments.
BINARY_FUNCTIONS = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power},
    **{"pmin": np.minimum, "pmax": np.maximum, **COMPARISONS},
}


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Variable:
    """The value of the scalar column `name`, after imputation."""

    name: str


@dataclass(frozen=True)
class Level:
    """1 if the category `name` is `level`, `unseen` if it is no training level, and else 0."""

    name: str
    level: str
    unseen: float


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Expression", ...]

    def __post_init__(self) -> None:
        count = len(self.arguments)
        expected = (
            1 if self.function in UNARY_FUNCTIONS else 2 * (self.function in BINARY_FUNCTIONS)
        )
        if not count or (count != expected and self.function not in ("+", "*")):
            raise ValueError(f"{self.function!r:.40} is not a function of {count} arguments")


@dataclass(frozen=True)
class Piecewise:
    """`sum(coefficients[i][p] * (x - origins[i]) ** p)`, where i counts the `breaks` <= x."""

    argument: "Expression"
    breaks: tuple[float, ...]
    origins: tuple[float, ...]
    coefficients: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        lengths = set(map(len, self.coefficients))
        has_all_pieces = len(self.breaks) + 1 == len(self.origins) == len(self.coefficients)
        if not has_all_pieces or len(lengths) > 1 or 0 in lengths:
            raise ValueError("a piecewise polynomial needs an origin and coefficients per piece")


type Expression = Constant | Variable | Level | Call | Piecewise


def iterate_inputs(expression: Expression) -> Iterator[Variable | Level]:
    match expression:
        case Variable() | Level():
            yield expression
        case Piecewise(argument):
            yield from iterate_inputs(argument)
        case Call(_, arguments):
            for argument in arguments:
                yield from iterate_inputs(argument)


class Evaluator:
    """Evaluates expressions on one set of rows. Outside a domain, the result is not finite."""

    def __init__(self, read_input: Callable[[Variable | Level], np.ndarray]) -> None:
        self._read_input = read_input
        # The columns of a basis are evaluated in turn, and share their pieces and offsets.
        self._piece_key: object = None
        self._pieces: tuple[np.ndarray, np.ndarray] = np.empty(0), np.empty(0)

    @np.errstate(all="ignore")
    def evaluate(self, expression: Expression) -> np.ndarray:
        match expression:
            case Constant(value):
                return np.asarray(value, np.float64)
            case Piecewise():
                return self._evaluate_piecewise(expression)
            case Call(function, [argument]) if function in UNARY_FUNCTIONS:
                return UNARY_FUNCTIONS[function](self.evaluate(argument))
            case Call(function, [left, right]) if function in COMPARISONS:
                first, second = self.evaluate(left), self.evaluate(right)
                is_undefined = np.isnan(first) | np.isnan(second)
                return np.where(is_undefined, np.nan, COMPARISONS[function](first, second))
            case Call(function, arguments):
                return reduce(BINARY_FUNCTIONS[function], map(self.evaluate, arguments))
        return self._read_input(expression)

    def _evaluate_piecewise(self, spline: Piecewise) -> np.ndarray:
        if (key := (spline.argument, spline.breaks, spline.origins)) != self._piece_key:
            values = self.evaluate(spline.argument)
            indexes = np.searchsorted(spline.breaks, values, "right")
            self._piece_key, self._pieces = (
                key,
                (indexes, values - np.take(spline.origins, indexes)),
            )
        indexes, offsets = self._pieces
        result = np.zeros(np.shape(offsets))
        for coefficients in np.array(spline.coefficients).T[::-1]:
            result *= offsets
            result += coefficients.take(indexes)
        return result
