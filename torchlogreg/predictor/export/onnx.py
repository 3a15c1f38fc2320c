"""Writes a model as an ONNX graph, in which each expression is a tensor of shape [rows, 1]."""

import json
import math
from collections.abc import Sequence
from functools import reduce
from itertools import batched
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from torchlogreg.features.encoders import DateEncoder, NumberEncoder
from torchlogreg.predictor.export.expressions import Expression, Linear, Node, call, sort_nodes
from torchlogreg.predictor.export.level_patterns import build_level_index
from torchlogreg.predictor.export.levels import LevelRules
from torchlogreg.predictor.export.program import build_program
from torchlogreg.predictor.predictor import Predictor

# The first versions with RegexFullMatch and StringConcat, and with doubles in LabelEncoder.
_OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 4)]
_IR_VERSION = 9
_OPERATORS = {
    **{"+": "Sum", "-": "Sub", "/": "Div", "^": "Pow", "max": "Max"},
    **{"log": "Log", "exp": "Exp", "sqrt": "Sqrt", "abs": "Abs", "is_null": "IsNaN", "not": "Not"},
    **{"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual", "==": "Equal"},
}
_BINARY_OPERATORS = {"*": "Mul", "and": "And", "or": "Or", "concat": "StringConcat"}


def export_onnx(predictor: Predictor) -> bytes:
    reader = _TensorReader()
    program = build_program(predictor, reader)
    graph = _GraphBuilder(program.input_names)
    graph.add_expressions([*program.probabilities, program.prediction])
    if program.probabilities:
        columns = map(graph.get_tensor, program.probabilities)
        probabilities = graph.add_operator("Concat", *columns, axis=1)
        graph.add_output("probabilities", probabilities, TensorProto.DOUBLE, len(program.labels))
    graph.add_output("prediction", graph.get_tensor(program.prediction), TensorProto.STRING, 1)
    inputs = [reader.inputs[name] for name in program.input_names]
    body = helper.make_graph(graph.nodes, "torchlogreg", inputs, graph.outputs, graph.initializers)
    model = helper.make_model(
        body, producer_name="torchlogreg", opset_imports=_OPSETS, ir_version=_IR_VERSION
    )
    helper.set_model_props(model, {"classes": json.dumps(program.labels)})
    return model.SerializeToString()


class _TensorReader:
    """A `CellReader` that declares a graph input for each column."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}

    def read_number(self, encoder: NumberEncoder) -> Expression:
        return self._add_input(encoder.name, TensorProto.DOUBLE, "A number; NaN if missing.")

    def read_date(self, encoder: DateEncoder) -> Expression:
        description = "Days since 1970-01-01 UTC; NaN if missing."
        return self._add_input(encoder.name, TensorProto.DOUBLE, description)

    def read_level(self, rules: LevelRules) -> Expression:
        cell = self._add_input(rules.name, TensorProto.STRING, "A level; empty if missing.")
        return build_level_index(cell, rules)

    def _add_input(self, name: str, element_type: int, description: str) -> Node:
        self.inputs[name] = helper.make_tensor_value_info(
            name, element_type, ["rows", 1], description
        )
        return call("input", data=name)


class _GraphBuilder:
    def __init__(self, input_names: Sequence[str]) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.outputs: list[Any] = []
        self._used_names = set(input_names)
        self._tensors: dict[Expression, str] = {}

    def _create_name(self, name: str) -> str:
        """Return `name`, with underscores appended if a source column has that name."""
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def add_operator(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._create_name(f"{operator}_{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def add_array(self, array: np.ndarray) -> str:
        name = self._create_name(f"constant_{len(self.initializers)}")
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def add_output(self, name: str, tensor: str, element_type: int, width: int) -> None:
        name = self._create_name(name)
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, element_type, ["rows", width]))

    def get_tensor(self, expression: Expression) -> str:
        """Return the name of a node that has been added, or of a constant."""
        if expression not in self._tensors:
            self._tensors[expression] = self.add_array(_to_array([expression]))
        return self._tensors[expression]

    def add_expressions(self, roots: Sequence[Expression]) -> None:
        for node in sort_nodes(roots):
            self._tensors[node] = self._add_node(node)

    def _add_node(self, node: Node) -> str:
        if node.operation == "lookup":
            return self._add_lookup(node.arguments[0], node.arguments[1], node.data)
        values = node.arguments
        if node.operation == "case" and getattr(values[-1], "operation", None) == "concat":
            # A string tensor has no null.
            values = tuple("" if value is None else value for value in values)
        inputs = list(map(self.get_tensor, values))
        match node.operation:
            case "input":
                return node.data
            case "invalid":
                return self.get_tensor(math.inf)
            case "case":
                result = inputs[-1]
                for condition, value in reversed(list(batched(inputs[:-1], 2))):
                    result = self.add_operator("Where", condition, value, result)
                return result
            case "coalesce":
                is_null = self.add_operator("IsNaN", inputs[0])
                return self.add_operator("Where", is_null, inputs[1], inputs[0])
            case "regex":
                return self.add_operator("RegexFullMatch", *inputs, pattern=node.data)
            case "linear":
                return self._add_linear(inputs, node.data)
            case "element":
                index = self.add_array(np.array([node.data], np.int64))
                return self.add_operator("Gather", *inputs, index, axis=1)
            case operation if operator := _BINARY_OPERATORS.get(operation):
                return reduce(lambda left, right: self.add_operator(operator, left, right), inputs)
        return self.add_operator(_OPERATORS[node.operation], *inputs)

    def _add_linear(self, inputs: list[str], linear: Linear) -> str:
        feature_count, terms = linear.weight.shape[1], []
        if feature_count:
            features = self.add_operator("Concat", *inputs[:feature_count], axis=1)
            weight = self.add_array(linear.weight.T.astype(np.float64))
            terms.append(self.add_operator("MatMul", features, weight))
        for index, table in zip(inputs[feature_count:], linear.tables, strict=True):
            integers = self.add_operator("Cast", index, to=TensorProto.INT64)
            rows = self.add_operator("Gather", self.add_array(table), integers)
            terms.append(self.add_operator("Flatten", rows))
        return self.add_operator("Sum", *terms)

    def _add_lookup(self, key: Expression, default: Expression, table: dict[Any, Any]) -> str:
        """Find each key's position in `table`, and gather its value."""
        keys, key_tensor = _to_array(list(table)), self.get_tensor(key)
        values = _to_array([*table.values(), None])
        positions = self.add_operator(
            "LabelEncoder",
            key_tensor,
            domain="ai.onnx.ml",
            keys_tensor=numpy_helper.from_array(keys),
            values_tensor=numpy_helper.from_array(np.arange(len(keys), dtype=np.int64)),
            default_tensor=numpy_helper.from_array(np.array([-1], np.int64)),
        )
        found = self.add_operator("Gather", self.add_array(values), positions)
        if default is None:
            return found
        is_absent = self.add_operator("Less", positions, self.add_array(np.zeros(1, np.int64)))
        return self.add_operator("Where", is_absent, self.get_tensor(default), found)


def _to_array(values: list[Any]) -> np.ndarray:
    """Return constants as strings or doubles. A null is "" or NaN."""
    if isinstance(values[0], str):
        return np.array([value or "" for value in values], object)
    return np.array(values, np.float64)
