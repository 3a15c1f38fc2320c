"""Writes a model as a Python module that imports only the standard library."""

import inspect
from itertools import batched
from typing import Any

from torchlogreg.predictor.export import python_runtime
from torchlogreg.predictor.export.cells import DECIMAL_PATTERN, DynamicCellReader, translate_glob
from torchlogreg.predictor.export.expressions import Expression, Node, call
from torchlogreg.predictor.export.levels import LevelRules
from torchlogreg.predictor.export.program import build_program
from torchlogreg.predictor.export.source import SourceEmitter
from torchlogreg.predictor.predictor import NO_PROBABILITIES, Predictor

# Python's compiler recurses once per operand or branch, so longer ones become a call.
_MAX_OPERAND_COUNT = 32
_TEMPLATES = {
    **{op: f"({{0}} {op} {{1}})" for op in ("-", "<", "<=", ">", ">=", "==")},
    **{name: f"_apply(math.{name}, {{0}})" for name in ("log", "exp", "sqrt")},
    "/": "_apply(float.__truediv__, {0}, {1})",
    "^": "_apply(math.pow, {0}, {1})",
    "abs": "abs({0})",
    "input": "_read_cell(row, {data!r})",
    "invalid": "_reject({data!r})",
    "is_null": "math.isnan({0})",
    "not": "(not {0})",
    "coalesce": "_coalesce({0}, {1})",
    "element": "{0}[{data}]",
    "to_text": "_to_text({0})",
    "to_level_text": "_to_text({0})",
    "is_native": "_is_native({0})",
    "native_number": "float({0})",
    "is_decimal": f"re.fullmatch({DECIMAL_PATTERN!r}, {{0}})",
    "to_number": "float({0})",
    "to_days": "_to_days({0})",
    "trim": "{0}.strip({data!r})",
    "rtrim": "{0}.rstrip({data!r})",
    "replace": "{0}.replace({1}, {2})",
    "last_character": "{0}[-1:]",
    "normalize": "_normalize({0})",
    "casefold": "{0}.casefold()",
}
_MODULE = '''"""A logistic regression that torchlogreg exported. It needs only the standard library.

A row is a dict with a cell for each of COLUMNS. None, NaN and "" are missing values.
"""{runtime}

COLUMNS = {columns!r}
CLASSES = {labels!r}
{constants}


def _evaluate(row):
    """Return the probabilities and the decisions."""
{statements}
    return _require_numbers([{probabilities}]), _require_numbers([{decisions}])


def predict_proba(row: dict) -> list[float]:
    """Return the probability of each of CLASSES."""
    return {probability_result}


def predict(row: dict):
    """Return {prediction_description}."""
    return {prediction_result}
'''


def export_python(predictor: Predictor) -> str:
    program, emitter = build_program(predictor, _PythonCellReader()), _PythonEmitter()
    results = [code.text for code in emitter.emit([*program.decisions, *program.probabilities])]
    decision_count, multilabel = len(program.decisions), program.multilabel
    error = f"_reject({NO_PROBABILITIES + '. Use predict.'!r})"
    return _MODULE.format(
        runtime=inspect.getsource(python_runtime).split('"""', 2)[2],
        columns=program.input_names,
        labels=program.labels,
        constants="\n".join(f"{name} = {text}" for text, name in emitter.constants.items()),
        statements="\n".join(f"    {name} = {c.text}" for name, c in emitter.variables.items()),
        probabilities=", ".join(results[decision_count:]),
        decisions=", ".join(results[:decision_count]),
        probability_result="_evaluate(row)[0]" if program.probabilities else error,
        prediction_description="0 or 1 for each of CLASSES" if multilabel else "one of CLASSES",
        prediction_result="_evaluate(row)[1]" if multilabel else "CLASSES[_evaluate(row)[1][0]]",
    )


class _PythonCellReader(DynamicCellReader):
    def normalize_text(self, text: Expression, rules: LevelRules) -> Expression:
        return call("normalize", text)

    def fold_case(self, text: Expression, rules: LevelRules) -> Expression:
        return call("casefold", text)


class _PythonEmitter(SourceEmitter):
    def __init__(self) -> None:
        super().__init__()
        # The name of each module-level constant, by its source text.
        self.constants: dict[str, str] = {}

    def format_constant(self, value: float | str | None) -> str:
        # The module defines `nan` and `inf`.
        return "nan" if value is None else repr(value)

    def _define_constant(self, text: str) -> str:
        return self.constants.setdefault(text, f"_TABLE_{len(self.constants) + 1}")

    def format_node(self, node: Node, arguments: list[Any]) -> str:
        listed, is_long = ", ".join(arguments), len(arguments) > _MAX_OPERAND_COUNT
        match node.operation:
            case "+" | "*" if is_long:
                return f"{'sum' if node.operation == '+' else 'math.prod'}([{listed}])"
            case "+" | "*" | "and" | "or":
                return f"({f' {node.operation} '.join(arguments)})"
            case "max":
                return f"max([{listed}])"
            case "concat":
                return f"''.join([{listed}])"
            case "case" if is_long:
                return f"_choose({listed})"
            case "case":
                pairs = batched(arguments[:-1], 2)
                branches = "".join(f"{value} if {condition} else " for condition, value in pairs)
                return f"({branches}{arguments[-1]})"
            case "lookup":
                entries = (f"{key!r}: {self.format_constant(v)}" for key, v in node.data.items())
                return f"{self._define_constant('{' + ', '.join(entries) + '}')}.get({listed})"
            case "in":
                return f"({listed} in {self._define_constant(f'frozenset({node.data!r})')})"
            case "glob":
                return f"re.search({translate_glob(node.data)!r}, {listed}, re.DOTALL)"
            case "linear":
                arrays = node.data.weight.tolist(), [table.tolist() for table in node.data.tables]
                weight, tables = (self._define_constant(repr(array)) for array in arrays)
                return f"_multiply({weight}, {tables}, [{listed}])"
        return _TEMPLATES[node.operation].format(*arguments, data=node.data)
