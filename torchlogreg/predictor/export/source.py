"""The base of the back ends that write source code: SQL and Python."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchlogreg.predictor.export.expressions import Expression, Node, sort_nodes

# Cheap operations, which are repeated at each use. `to_number` and `to_days` may fail, so they
# must stay inside the `case` that guards them.
_INLINE_OPERATIONS = {"invalid", "coalesce", "to_text", "trim", "rtrim"}
_INLINE_OPERATIONS |= {"to_number", "to_days"}
# The parser stack of SQLite before 3.46 holds about 20 nested calls.
_MAX_DEPTH = 9


class Code(NamedTuple):
    # A string, except for a `linear` node in SQL, which has no vectors.
    text: Any
    # The variables that `text` reads.
    variables: frozenset[str] = frozenset()
    depth: int = 0


class SourceEmitter(ABC):
    """Formats expressions. Those that are shared or deeply nested are assigned to `variables`."""

    def __init__(self) -> None:
        # In order of evaluation.
        self.variables: dict[str, Code] = {}

    @abstractmethod
    def format_constant(self, value: float | str | None) -> str: ...

    @abstractmethod
    def format_node(self, node: Node, arguments: list[Any]) -> Any: ...

    def list_repeated_arguments(self, node: Node) -> Sequence[Expression]:
        """Return the arguments that the code of `node` evaluates more than once."""
        return ()

    def emit(self, roots: Sequence[Expression]) -> list[Code]:
        nodes, use_counts = sort_nodes(roots), Counter(roots)
        for node in nodes:
            use_counts.update([*node.arguments, *self.list_repeated_arguments(node)])
        codes: dict[Node, Code] = {}

        def get_code(expression: Expression) -> Code:
            if isinstance(expression, Node):
                return codes[expression]
            return Code(self.format_constant(expression))

        for node in nodes:
            arguments = list(map(get_code, node.arguments))
            code = Code(
                self.format_node(node, [argument.text for argument in arguments]),
                frozenset().union(*(argument.variables for argument in arguments)),
                1 + max((argument.depth for argument in arguments), default=0),
            )
            needs_variable = use_counts[node] > 1 or code.depth > _MAX_DEPTH
            is_inline = node.operation in _INLINE_OPERATIONS or not isinstance(code.text, str)
            if node.operation == "input" or (needs_variable and not is_inline):
                self.variables[name := f"v{len(self.variables) + 1}"] = code
                code = Code(name, frozenset([name]))
            codes[node] = code
        return list(map(get_code, roots))
