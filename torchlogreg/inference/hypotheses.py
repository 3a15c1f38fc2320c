"""The hypotheses of the term tests: which coefficients each test sets to zero, and given which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchlogreg.features.terms import Terms, Transform

if TYPE_CHECKING:
    from torchlogreg.features.formula.encoder import FormulaEncoder


class TermGroup(NamedTuple):
    """The design columns of one formula term or, without a formula, of one source column."""

    name: str
    columns: tuple[int, ...]
    source_columns: tuple[str, ...]
    # A group is marginal to every group whose `factors` are a proper superset of its own.
    factors: frozenset[str]


class Hypothesis(NamedTuple):
    """`matrix @ weight[columns] = 0` in raw units, in the model without `excluded_columns`."""

    name: str
    # "term", "all terms" or "nonlinear".
    kind: str
    variable: str | None
    columns: tuple[int, ...]
    excluded_columns: tuple[int, ...] = ()
    # None is the identity matrix.
    matrix: np.ndarray | None = None


def group_terms(terms: Terms, formula: FormulaEncoder | None) -> list[TermGroup]:
    """Return the formula's terms in their order, then the other columns by source."""
    groups = []
    for term in formula.terms if formula else ():
        columns = tuple(formula.term_columns[term.name]) if formula else ()
        factors = frozenset(term.factor_names)
        groups.append(TermGroup(term.name, columns, tuple(term.source_columns), factors))
    grouped = {column for group in groups for column in group.columns}
    by_name, sources = defaultdict(list), {}
    for column, name in enumerate(terms.sources):
        if column in grouped:
            continue
        source_columns: tuple[str, ...] = (name,)
        if formula or (terms.has_products and terms[column].transform is Transform.PRODUCT):
            name, source_columns = terms.names[column], terms[column].source_columns
        by_name[name].append(column)
        sources[name] = source_columns
    for name, indexes in by_name.items():
        factors = frozenset(sources[name] if len(sources[name]) > 1 else [name])
        groups.append(TermGroup(name, tuple(indexes), sources[name], factors))
    return groups


def list_hypotheses(
    groups: Sequence[TermGroup], formula: FormulaEncoder | None
) -> list[Hypothesis]:
    """Return the type II hypothesis of each group, then those of the variables."""
    interactions = [group for group in groups if len(group.factors) > 1]
    hypotheses, by_variable = [], defaultdict(list)
    for group in groups:
        relatives = [other for other in interactions if group.factors < other.factors]
        variable = group.source_columns[0] if len(group.source_columns) == 1 else None
        hypotheses.append(
            Hypothesis(group.name, "term", variable, group.columns, _join_columns(relatives))
        )
        for name in group.source_columns:
            by_variable[name].append(group)
    for name, members in by_variable.items():
        hypotheses += _list_variable_hypotheses(name, members, formula)
    return hypotheses


def _list_variable_hypotheses(
    name: str, groups: Sequence[TermGroup], formula: FormulaEncoder | None
) -> Iterator[Hypothesis]:
    if len(groups) > 1:
        yield Hypothesis(f"{name} (all terms)", "all terms", name, _join_columns(groups))
    if formula and (matrix := formula.build_nonlinear_constraints(name)) is not None:
        columns = tuple(np.flatnonzero(matrix.any(0)).tolist())
        yield Hypothesis(f"{name} (nonlinear)", "nonlinear", name, columns, (), matrix[:, columns])


def _join_columns(groups: Sequence[TermGroup]) -> tuple[int, ...]:
    return tuple(sorted(column for group in groups for column in group.columns))
