"""The expression form of an exported model: a graph of operations on the cells of one row.

A number may be null (None), which is NULL in SQL and NaN elsewhere. All back ends implement:

- `input`: the cell of the source column `data`.
- `invalid`: infinity, or in Python a ValueError with the message `data`.
- `+`, `*`, `max` and `concat` of any number of arguments; `-`, `/`, `^`; `log`, `exp`, `sqrt`
  and `abs`. Outside its domain, an operation returns a null or an infinity.
- The conditions `<`, `<=`, `>`, `>=`, `==`, `is_null`, `not`, `and` and `or`.
- `case`: pairs of a condition and a value, then a default. `coalesce`: a number, or a default.
- `lookup`: the entry of the dict `data` for the first argument, or else the second argument.
- `linear`: the vector that the `Linear` in `data` defines. `element`: its entry `data`.

`cells` and `onnx` add the operations that read a cell.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operation: str
    arguments: tuple["Expression", ...] = ()
    data: Any = None


type Expression = Node | float | str | None


class Linear(NamedTuple):
    """`weight @ features + sum(table[index])`. The arguments are the features, then the indexes."""

    # Outputs × features.
    weight: np.ndarray
    # For each category: level indexes × outputs.
    tables: list[np.ndarray]


class Program(NamedTuple):
    # The source columns.
    input_names: list[str]
    labels: list[Any]
    # One per label, or none for a model trained with the hinge loss.
    probabilities: list[Expression]
    # The predicted label as text.
    prediction: Expression
    # For a multilabel model, 0 or 1 per label; otherwise the predicted label's index.
    decisions: list[Expression]
    multilabel: bool


def call(operation: str, *arguments: Expression, data: Any = None) -> Node:
    return Node(operation, arguments, data)


def look_up(key: Expression, table: dict[Any, Any], default: Expression) -> Expression:
    return call("lookup", key, default, data=table) if table else default


def require_finite(value: Expression) -> Expression:
    """Return `value`, or null if it is infinite."""
    return call("case", call("<", call("abs", value), math.inf), value, None)


def sort_nodes(roots: Iterable[Expression]) -> list[Node]:
    """Return each node under `roots` once, after its arguments. It does not recurse."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if not isinstance(node, Node) or node in ordered:
            continue
        if is_expanded:
            ordered[node] = None
        else:
            stack += [(node, True), *((argument, False) for argument in reversed(node.arguments))]
    return list(ordered)
