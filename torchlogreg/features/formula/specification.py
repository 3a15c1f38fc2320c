"""`Formula`: the target, terms, intercept and offsets that a formula states, without any data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, product

from torchlogreg.data.column_names import fold_name
from torchlogreg.errors import InputError, Option
from torchlogreg.features.formula.compiler import (
    CATEGORY_FUNCTIONS,
    check_factor,
    list_variables,
    unwrap_category,
)
from torchlogreg.features.formula.syntax import (
    Chain,
    FunctionCall,
    Literal,
    Name,
    Node,
    Unary,
    iterate_nodes,
    make_term_error,
    parse_sides,
)
from torchlogreg.features.limits import MAX_FORMULA_TERMS
from torchlogreg.features.options import ColumnOptions
from torchlogreg.formatting import format_list

DOT = Name(".")
# Stands in for the columns of `.` until there is data.
_DOT_PLACEHOLDER = "\0"

# An ordered set of terms. A term is a set of indexes into the formula's factors.
type _TermSet = dict[frozenset[int], None]


@dataclass(frozen=True)
class Expansion:
    # In R's order: by degree, then as written. A term's factors are in order of first appearance.
    terms: list[tuple[Node, ...]]
    offsets: list[FunctionCall]
    has_intercept: bool


@dataclass(frozen=True)
class Formula:
    text: str
    targets: tuple[str, ...]
    # The `n` of `cbind(events, n - events)`.
    trials: str | None
    right_side: Node
    has_intercept: bool
    has_offset: bool
    # The columns that a term or an offset names; not those of `.` or of a subtracted term.
    variables: tuple[str, ...]
    # `variables` and the columns of subtracted terms.
    mentioned_names: tuple[str, ...]
    # The columns in `factor()`, with the reference level of `relevel()` or None.
    categories: dict[str, object]

    @property
    def has_dot(self) -> bool:
        return DOT in iterate_nodes(self.right_side)

    def expand_terms(self, dot_columns: Sequence[str]) -> Expansion:
        return _Expander(dot_columns).expand_formula(self.right_side)


@lru_cache(maxsize=32)
def parse_formula(text: str, spellings: tuple[tuple[str, str], ...] = ()) -> Formula:
    """Parse `text`, and raise InputError for each mistake that is evident without data.

    `spellings` pairs a name in `text` with the column that it matches.
    """
    left, right = parse_sides(text, dict(spellings))
    expander = _Expander([_DOT_PLACEHOLDER])
    expansion = expander.expand_formula(right)
    factors = list(dict.fromkeys(chain(*expansion.terms, expansion.offsets)))
    if not expansion.terms:
        raise InputError(f"{Option('data.formula')} has no term. Add a column to its right side.")
    categories: dict[str, object] = {}
    for factor in factors:
        check_factor(factor)
        inner, reference = unwrap_category(factor)
        if inner is not factor and isinstance(inner, Name):
            categories[inner.name] = categories.get(inner.name) if reference is None else reference
    names = _list_names(factors), _list_names([*expander.factor_indexes, *expansion.offsets])
    targets, trials = _parse_left_side(left) if left else ((), None)
    flags = expansion.has_intercept, bool(expansion.offsets)
    return Formula(text, targets, trials, right, *flags, *names, categories)


def _list_names(factors: Iterable[Node]) -> tuple[str, ...]:
    names = dict.fromkeys(chain.from_iterable(map(list_variables, factors)))
    return tuple(name for name in names if name != _DOT_PLACEHOLDER)


def apply_formula(options: ColumnOptions) -> ColumnOptions:
    """Return `options` with the target, trials, intercept and categories of its formula."""
    assert options.formula is not None
    formula, key = parse_formula(options.formula), Option("data.formula")
    trials = [options.trials] if options.trials else []
    for role, stated, configured in (
        ("target", formula.targets, options.target),
        ("trials", [formula.trials] if formula.trials else [], trials),
    ):
        if stated and configured and [*map(fold_name, stated)] != [*map(fold_name, configured)]:
            raise InputError(
                f"{key} gives the {role} {format_list(stated)}, but data.{role} is "
                f"{format_list(configured)}. Remove one."
            )
    if shared := set(formula.targets) & set(formula.variables):
        raise make_term_error(
            f"{format_list(sorted(shared))} in a term", "that column is the target."
        )
    if options.ordinal and not formula.has_intercept:
        raise make_term_error("no intercept", "the cutpoints of model=ordinal are intercepts.")
    if options.degree > 1:
        raise InputError(f"{key} states every term, so write poly() in it, not features.degree.")
    if options.features and not formula.has_dot:
        raise InputError(f"{key} and data.features both choose the columns. Remove data.features.")
    references = {name: level for name, level in formula.categories.items() if level is not None}
    return replace(
        options,
        target=formula.targets or options.target,
        trials=formula.trials or options.trials,
        categorical=[*options.categorical, *formula.categories],
        reference={**options.reference, **references},
        fit_intercept=options.conditional or (options.fit_intercept and formula.has_intercept),
    )


def _parse_left_side(node: Node) -> tuple[tuple[str, ...], str | None]:
    """Return the target columns and the column of trials."""
    match node:
        case Name(name) if node != DOT:
            return (name,), None
        case FunctionCall(function, [("", Name(name))]) if function in CATEGORY_FUNCTIONS:
            return (name,), None
        case FunctionCall("ordered", [("", Name(name))]):
            return (name,), None
        case FunctionCall("cbind", [(_, Name(events)), (_, Chain(Name(n), [("-", Name(same))]))]):
            if same == events:
                return (events,), n
        case Chain(Name(name), rest) if all(op == "+" and isinstance(n, Name) for op, n in rest):
            return (name, *(n.name for _, n in rest if isinstance(n, Name))), None
    raise make_term_error(
        f"{node} on its left side",
        "that must be a column, y1 + y2 for several labels, or cbind(events, trials - events). "
        "data.positive chooses the event.",
    )


class _Expander:
    """Applies R's algebra of terms."""

    def __init__(self, dot_columns: Sequence[str]) -> None:
        self.dot_columns = dot_columns
        self.factor_indexes: dict[Node, int] = {}
        self.offsets: dict[FunctionCall, None] = {}
        self.has_intercept = True

    def expand_formula(self, node: Node) -> Expansion:
        ordered = sorted(self._expand(node, is_added=True), key=len)
        factors = list(self.factor_indexes)
        terms = [tuple(factors[index] for index in sorted(term)) for term in ordered]
        return Expansion(terms, list(self.offsets), self.has_intercept)

    def _expand(self, node: Node, is_added: bool | None) -> _TermSet:
        """Return the terms of `node`. `is_added` is None inside a product."""
        match node:
            case Literal(value) if value in (0, 1) and is_added is not None:
                self.has_intercept = is_added == bool(value)
                return {}
            case Literal():
                raise make_term_error(node, "a term needs a column. Put arithmetic in I().")
            case Name("."):
                return self._index_factors(map(Name, self.dot_columns))
            case Unary("+", inner) | FunctionCall("", [(_, inner)]):
                return self._expand(inner, is_added)
            case Unary("-", inner):
                self._expand(inner, None if is_added is None else not is_added)
                return {}
            case FunctionCall("offset"):
                if not is_added:
                    raise make_term_error(node, "an offset can only be added, with +.")
                self.offsets[node] = None
                return {}
            case Chain(_, [("+" | "-", _), *_]):
                return self._expand_sum(node, is_added)
            case Chain(base, [("^", exponent)]):
                return self._expand_power(node, self._expand(base, None), exponent)
            case Chain(_, [("*" | "/" | ":" | "%in%", _), *_]):
                return self._expand_product(node)
            case Chain(_, [("|", _), *_]):
                raise make_term_error(
                    node, "random effects are not supported. data.group gives clustered errors."
                )
            case Chain() | Unary():
                raise make_term_error(node, f"a condition must be written I({node}).")
        return self._index_factors([node])

    def _index_factors(self, nodes: Iterable[Node]) -> _TermSet:
        indexes = self.factor_indexes
        return _collect_terms(frozenset([indexes.setdefault(n, len(indexes))]) for n in nodes)

    def _expand_sum(self, node: Chain, is_added: bool | None) -> _TermSet:
        terms = self._expand(node.first, is_added)
        for operator, operand in node.rest:
            if operator == "+":
                terms |= self._expand(operand, is_added)
                _check_term_count(len(terms))
                continue
            for term in self._expand(operand, None if is_added is None else not is_added):
                terms.pop(term, None)
        return terms

    def _expand_product(self, node: Chain) -> _TermSet:
        terms = self._expand(node.first, None)
        for operator, operand in node.rest:
            right = self._expand(operand, None)
            match operator:
                case ":":
                    terms = _cross_terms(terms, right)
                case "*":
                    terms = terms | right | _cross_terms(terms, right)
                case "/":
                    terms |= _cross_terms({frozenset[int]().union(*terms): None}, right)
                case _:
                    terms = _cross_terms(terms, {frozenset[int]().union(*right): None})
        return terms

    @staticmethod
    def _expand_power(node: Node, base: _TermSet, exponent: Node) -> _TermSet:
        power = exponent.value if isinstance(exponent, Literal) else None
        # R silently reads x^2 as x, which is rarely what was meant.
        is_one_factor = len(base) == 1 and DOT not in iterate_nodes(node)
        if is_one_factor or not (isinstance(power, float) and power.is_integer() and power >= 1):
            raise make_term_error(node, f"^ crosses terms. For a power, write I({node}).")
        terms = base
        for _ in range(min(int(power), len(base)) - 1):
            terms = _cross_terms(base, terms)
        return terms


def _cross_terms(left: _TermSet, right: _TermSet) -> _TermSet:
    return _collect_terms(first | second for first, second in product(left, right))


def _collect_terms(terms: Iterable[frozenset[int]]) -> _TermSet:
    collected: _TermSet = {}
    for term in terms:
        collected[term] = None
        _check_term_count(len(collected))
    return collected


def _check_term_count(count: int) -> None:
    if count > MAX_FORMULA_TERMS:
        raise InputError(
            f"{Option('data.formula')} expands to over {MAX_FORMULA_TERMS:,} terms. "
            "Use fewer columns or a lower order of interaction."
        )
