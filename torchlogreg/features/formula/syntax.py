"""Parses formula text to a syntax tree with R's operator precedence, and formats it as R does."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchlogreg.errors import InputError, Option
from torchlogreg.formatting import quote_value

MAX_DEPTH = 40

_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)L?
    |(?P<name>(?:\w+::)?{_NAME})|`(?P<backticks>(?:\\.|[^`\\])+)`
    |(?P<string>"[^"]*"|'[^']*')
    |(?P<operator>\*\*|[<>=!]=|%in%|[-+*/^:~(),=<>&|!])|(?P<invalid>\S))""",
    re.VERBOSE,
)
_BINARY_PRECEDENCE = {
    **{"|": 1, "&": 2, "+": 5, "-": 5, "*": 6, "/": 6, "%in%": 7, ":": 8, "^": 10},
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), 4),
}
_UNARY_PRECEDENCE = {"!": 3, "+": 9, "-": 9}


@dataclass(frozen=True)
class Name:
    name: str

    def __str__(self) -> str:
        if re.fullmatch(_NAME, self.name):
            return self.name
        return "`" + re.sub(r"[`\\]", r"\\\g<0>", self.name) + "`"


@dataclass(frozen=True)
class Literal:
    value: float | bool | str

    def __str__(self) -> str:
        if isinstance(self.value, str):
            return f'"{self.value}"'
        return str(self.value).upper() if isinstance(self.value, bool) else f"{self.value:.15g}"


@dataclass(frozen=True)
class Unary:
    operator: str
    operand: "Node"

    def __str__(self) -> str:
        return f"{self.operator}{self.operand}"


@dataclass(frozen=True)
class Chain:
    """`first`, then (operator, operand) pairs applied left to right, so a long sum is not deep."""

    first: "Node"
    rest: tuple[tuple[str, "Node"], ...]

    def __str__(self) -> str:
        pieces = (f"{op}{node}" if op in "/^:" else f" {op} {node}" for op, node in self.rest)
        return f"{self.first}{''.join(pieces)}"


@dataclass(frozen=True)
class FunctionCall:
    """A call with (keyword or "", value) `arguments`. Parentheses are the function ""."""

    function: str
    arguments: tuple[tuple[str, "Node"], ...]

    def __str__(self) -> str:
        texts = (f"{key} = {node}" if key else str(node) for key, node in self.arguments)
        return f"{self.function}({', '.join(texts)})"

    def bind_arguments(self, *parameters: str) -> dict[str, "Node"]:
        """Return the arguments by parameter name. The first of `parameters` is required."""
        bound = {key: node for key, node in self.arguments if key}
        positional = [node for key, node in self.arguments if not key]
        bound.update(zip([p for p in parameters if p not in bound], positional, strict=False))
        is_valid = len(bound) == len(self.arguments) and bound.keys() <= set(parameters)
        if not is_valid or parameters[0] not in bound:
            signature = f"{self.function}({', '.join(parameters)})"
            raise make_term_error(self, f"its arguments do not match {signature}.")
        return bound


type Node = Name | Literal | Unary | Chain | FunctionCall


def make_term_error(term: object, problem: str) -> InputError:
    return InputError(f"{Option('data.formula')} has {term!s:.120}, but {problem}")


def iterate_nodes(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants, in the order of the text."""
    yield node
    match node:
        case Unary(_, operand):
            yield from iterate_nodes(operand)
        case Chain(_, pairs) | FunctionCall(_, pairs):
            if isinstance(node, Chain):
                yield from iterate_nodes(node.first)
            for _, child in pairs:
                yield from iterate_nodes(child)


def parse_sides(text: str, spellings: Mapping[str, str]) -> tuple[Node | None, Node]:
    """Return the left side of `text`, if any, and the right side, with `spellings` for names."""
    parser = _Parser(text, spellings)
    left = None if parser.token.is_operator("~") else parser.parse_expression()
    if left and parser.token.kind == "end":
        return None, left
    parser.require_operator("~")
    right = parser.parse_expression()
    if parser.token.kind != "end":
        raise parser.make_error("an operator such as +")
    return left, right


class _Token(NamedTuple):
    kind: str
    text: str
    start: int

    def is_operator(self, operator: str) -> bool:
        return self.kind == "operator" and self.text == operator


class _Parser:
    """A precedence-climbing parser."""

    def __init__(self, text: str, spellings: Mapping[str, str]) -> None:
        self.text, self.spellings, self.index = text.strip(), spellings, 0
        self.tokens = [
            _Token(kind, "^" if match[0].strip() == "**" else match[kind], match.start())
            for match in _TOKEN.finditer(self.text)
            if (kind := match.lastgroup)
        ] + [_Token("end", "", len(self.text))] * 2

    @property
    def token(self) -> _Token:
        return self.tokens[self.index]

    def accept_operator(self, operator: str) -> bool:
        is_match = self.token.is_operator(operator)
        self.index += is_match
        return is_match

    def require_operator(self, operator: str) -> None:
        if not self.accept_operator(operator):
            raise self.make_error(quote_value(operator))

    def make_error(self, expected: str) -> InputError:
        kind, text, start = self.token
        before = " ".join(self.text[max(0, start - 30) : start].split())
        location = f"after {before!r}" if before else "at its start"
        found = "ends there" if kind == "end" else f"has {quote_value(text)}"
        is_name_part = kind in ("name", "number", "invalid")
        hint = " Put a name with spaces or symbols in `backticks`." * is_name_part
        return InputError(
            f"{Option('data.formula')} needs {expected} {location}, but {found}.{hint}"
        )

    def parse_expression(self, min_precedence: int = 0, depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise InputError(f"{Option('data.formula')} is nested over {MAX_DEPTH} levels deep.")
        node = self._parse_operand(depth + 1)
        while (precedence := self._get_precedence()) > min_precedence:
            pairs = []
            while self._get_precedence() == precedence:
                operator = self.token.text
                self.index += 1
                # Only ^ is right-associative.
                operand = self.parse_expression(precedence - (operator == "^"), depth + 1)
                pairs.append((operator, operand))
            node = Chain(node, tuple(pairs))
        return node

    def _get_precedence(self) -> int:
        return _BINARY_PRECEDENCE.get(self.token.text, 0) if self.token.kind == "operator" else 0

    def _parse_operand(self, depth: int) -> Node:
        kind, text, _ = self.token
        if self.accept_operator("("):
            inner = self.parse_expression(0, depth)
            self.require_operator(")")
            return FunctionCall("", (("", inner),))
        if kind in ("end", "invalid") or (kind == "operator" and text not in _UNARY_PRECEDENCE):
            raise self.make_error("a column or a term")
        self.index += 1
        match kind:
            case "operator":
                return Unary(text, self.parse_expression(_UNARY_PRECEDENCE[text], depth))
            case "number":
                return Literal(float(text))
            case "string":
                return Literal(text[1:-1])
            case "backticks":
                name = re.sub(r"\\([`\\])", r"\1", text)
                return Name(self.spellings.get(name, name))
        if self.accept_operator("("):
            return FunctionCall(text.rpartition("::")[2], self._parse_arguments(depth))
        if text in ("TRUE", "FALSE"):
            return Literal(text == "TRUE")
        return Name(self.spellings.get(text, text))

    def _parse_arguments(self, depth: int) -> tuple[tuple[str, Node], ...]:
        arguments: list[tuple[str, Node]] = []
        while not arguments or self.accept_operator(","):
            keyword = ""
            if self.token.kind == "name" and self.tokens[self.index + 1].is_operator("="):
                keyword = self.token.text
                self.index += 2
            arguments.append((keyword, self.parse_expression(0, depth)))
        self.require_operator(")")
        return tuple(arguments)
