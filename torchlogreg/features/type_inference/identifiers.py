"""Detects columns that identify a row or a person, from their names and values."""

import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from torchlogreg.data.arrow import is_text
from torchlogreg.errors import InputError, Option
from torchlogreg.features.column import Column
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.keys import compute_key
from torchlogreg.features.roles import get_column_roles
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.column_names import (
    describes_id,
    is_quantity_name,
    normalize_name,
)
from torchlogreg.features.type_inference.column_types import IDENTIFIER, ColumnDecision
from torchlogreg.features.type_inference.summary_view import (
    build_summary_view,
    gather_rows,
    sample_indexes,
)
from torchlogreg.formatting import format_list
from torchlogreg.runtime.partitions import Partitions

# An id whose median value has fewer rows is a group; one with more is a category.
_MIN_CATEGORY_ROWS = 10
_MIN_ID_COUNT = 10
# With fewer rows, a measurement can be a run of distinct integers by design.
_MIN_UNNAMED_SEQUENCE_ROWS = 50
# Filtering leaves gaps in row numbers: the range may be this multiple of the row count.
_MAX_SEQUENCE_SPREAD = 4
_MIN_PHONE_NUMBER = 10**5
# A count is skewed: its median is below both this limit and this fraction of its maximum.
_MAX_COUNT_MEDIAN, _MAX_COUNT_MEDIAN_FRACTION = 1000, 0.3
_PROBE_ROWS, _MIN_SAMPLE_ROWS = 48, 20_000
_GROUP_CONFIG_KEYS = "data.features, data.drop"

_PEOPLE = (
    "patient|subject|participant|respondent|person|individual|customer|client|user|member|"
    "student|pupil|employee|applicant|donor|animal|mouse"
)
_ENTITIES = (
    f"{_PEOPLE}|pat|pt|subj|usubj|resp|cust|emp|hh|household|family|case|record|study|sample|"
    "specimen|account|acct|policy|claim|loan|order|invoice|transaction|encounter|"
    "admission|chart|passenger|visitor|device|unique"
)
# The patterns match the result of `normalize_name`.
_ID_NAME = re.compile(
    r"(.* )?(id|uuid|guid|identifier|mrn|ssn|seqn)|id .*|.*(编号|序号)"
    r"|[cefhprsu]id|iid|id(no|nr|num|code)|(child|session)id"
    rf"|(.* )?({_ENTITIES}) ?(id|no|nr|nbr|num|number|key)"
)
_PERSON_NAME = re.compile(f"{_PEOPLE}|subj")
_CONTACT_NAME = re.compile(
    r"(.* )?(e ?mail|phone|telephone|mobile|ip)( ?(address|no|number))?"
    rf"|({_PEOPLE}|full|first|last|sur) ?name"
)
_ROW_NUMBER_NAME = re.compile(
    r"|\d|c0|(x|v|var|col|column|field) ?[01]?|unnamed.*|index|idx|key|obs|case|record"
    r"|(row|line|serial|seq|sequence|s|sl|sr)? ?(no|nr|num|number|names?)?"
)
# `claim_num` may number the claims or count them.
_COUNT_NAME = re.compile(r".*(num|number|nbr)")
_VARIABLE_NAME = re.compile(r"(.* )?[a-z]\d*s?( .*)?")
_EMAIL = re.compile(r"[^@\s]{1,64}@[^@\s.]{1,64}\.[^@\s]{1,255}")
_HASH = re.compile(r"(?i)\{?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12,108}\}?")
_CODE = re.compile(r"[^\s\d]*\d\S*")


class _Evidence(Enum):
    EMAIL = auto()
    ID = auto()
    # Dropped like an id, but never used as the group: people may share a name or phone number.
    CONTACT = auto()
    # An identifier only if the values are distinct and nearly consecutive integers.
    SEQUENCE = auto()


@dataclass(frozen=True)
class Identifiers:
    """The identifier columns of a table, which are not used as features."""

    names: list[str] = field(default_factory=list)
    # The `names` whose values repeat over a few rows each; of nested ids, only the outermost.
    group_candidates: list[str] = field(default_factory=list)

    def apply(self, options: ColumnOptions) -> ColumnOptions:
        """Return `options` with these columns dropped, and a repeating id as the default group."""
        if not self.names:
            return options
        if options.group is None and len(self.group_candidates) > 1:
            raise InputError(
                f"The ids in {format_list(self.group_candidates)} each repeat over a few rows, so "
                "the rows are not independent. Name the column that groups them with "
                f"{Option('data.group')}, or list the others in {Option('data.drop')}, or in "
                f"{Option('data.categorical')} to keep them as features."
            )
        group = options.group or next(iter(self.group_candidates), None)
        return replace(options, drop=[*options.drop, *self.names], group=group)

    def annotate(self, decision: ColumnDecision) -> ColumnDecision:
        """Return `decision`, described as an identifier if `apply` assigned its role."""
        if decision.name not in self.names:
            return decision
        if decision.role == "group":
            return replace(
                decision, description="an id that repeats", config_keys=_GROUP_CONFIG_KEYS
            )
        return ColumnDecision(decision.name, "left out", *IDENTIFIER)


def find_identifiers(views: Partitions[TableView], options: ColumnOptions) -> Identifiers:
    """Find identifiers among the columns to which `options` gives no role or type. Collective."""
    probe = _sample_rows(views, _PROBE_ROWS)
    roles = get_column_roles(options)
    declared = {*options.features, *options.categorical, *options.numeric, *options.text}
    declared |= {*options.reference, *options.factors, *options.bounds, *roles}
    if options.formula:
        from torchlogreg.features.formula.fitting import resolve_formula

        declared.update(resolve_formula(options.formula, probe).variables)
    has_other_features = len(probe.names.keys() - roles.keys()) + probe.block_width > 1
    evidence = {
        name: column_evidence
        for name, index in probe.names.items()
        if name not in declared
        and (column_evidence := _get_evidence(probe, name, index == 0, views.row_count))
        and (column_evidence is not _Evidence.SEQUENCE or has_other_features)
    }
    if not evidence:
        return Identifiers()
    # If 2% of the rows repeated an id, this sample would be expected to hold 8 such pairs.
    sample = _sample_rows(views, max(_MIN_SAMPLE_ROWS, int(20 * views.row_count**0.5)), [*evidence])
    names: list[str] = []
    repeated: list[str] = []
    for name, column_evidence in evidence.items():
        column = sample[name]
        if column_evidence is _Evidence.EMAIL:
            names.append(name)
        elif column_evidence is _Evidence.SEQUENCE:
            names += [name] * _is_sequence(column, views.row_count)
        elif len(counts := _count_rows_per_id(column)) >= _MIN_ID_COUNT:
            if counts.max() == 1:
                names.append(name)
            elif not _is_count(column):
                repeated.append(name)
    if not repeated:
        return Identifiers(names)
    options = replace(options, categorical=repeated)
    summary = build_summary_view(views.map(lambda view: (view, None)), options)
    summary.prefetch_columns(repeated)
    medians = {name: np.median(_count_rows_per_id(summary[name])) for name in repeated}
    repeated = [name for name in repeated if medians[name] < _MIN_CATEGORY_ROWS]
    candidates = [name for name in repeated if evidence[name] is _Evidence.ID]
    for outer in candidates:
        if all(_is_nested(sample[inner], sample[outer]) for inner in candidates if inner != outer):
            return Identifiers(names + repeated, [outer])
    return Identifiers(names + repeated, candidates)


def _is_nested(inner: Column, outer: Column) -> bool:
    """Return whether rows that share an `inner` id always share an `outer` id."""
    has_inner, has_outer = (~ids.is_blank.take(ids.codes) for ids in (inner, outer))
    outer_codes = np.where(has_outer, outer.codes, -1 - np.arange(len(outer)))
    pairs = np.unique(np.column_stack([inner.codes, outer_codes])[has_inner], axis=0)
    return len(pairs) == len(np.unique(pairs[:, 0]))


def _is_count(column: Column) -> bool:
    """Return whether a column such as `claim_num` holds counts rather than ids."""
    if column.numbers is None or not _COUNT_NAME.fullmatch(normalize_name(column.name)):
        return False
    limit = min(_MAX_COUNT_MEDIAN, _MAX_COUNT_MEDIAN_FRACTION * np.nanmax(column.numbers))
    return bool(np.nanmedian(column.numbers) < limit)


def _sample_rows(
    views: Partitions[TableView], row_count: int, names: list[str] | None = None
) -> TableView:
    """Return a row sample that is independent of partitioning, with only the columns `names`."""

    def select_columns(view: TableView) -> TableView:
        table = replace(view.table, columns=view.table.columns.select(names), block=None)
        return TableView(table, view.rows)

    selected = views if names is None else views.map(select_columns)
    return TableView(gather_rows(selected, sample_indexes(views.row_count, row_count)))


def _get_evidence(probe: TableView, name: str, is_first: bool, row_count: int) -> _Evidence | None:
    """Return the type of identifier that the column `name` of the sample `probe` may be."""
    words, column = normalize_name(name), probe[name]
    if not (is_text(column.type) or column.is_numeric):
        return None
    cells = [str(cell).strip() for cell in column.cells.array.to_pylist() if cell is not None]

    def matches_most_cells(pattern: re.Pattern[str]) -> bool:
        if not any(map(pattern.fullmatch, cells)):
            return False
        filled = list(filter(compute_key, cells))
        return bool(filled) and sum(map(bool, map(pattern.fullmatch, filled))) >= 0.8 * len(filled)

    if matches_most_cells(_EMAIL):
        return _Evidence.EMAIL
    if (_ID_NAME.fullmatch(words) and not describes_id(name)) or matches_most_cells(_HASH):
        return _Evidence.ID
    if _CONTACT_NAME.fullmatch(words):
        # Small numbers under `email` or `mobile` are counts or amounts.
        numbers = column.numbers
        is_amount = numbers is not None and np.fmax.reduce(numbers) < _MIN_PHONE_NUMBER
        return None if is_amount else _Evidence.CONTACT
    # A `subject` without digits is a school subject or the subject of a message.
    if _PERSON_NAME.fullmatch(words) and matches_most_cells(_CODE):
        return _Evidence.ID
    may_number_rows = _ROW_NUMBER_NAME.fullmatch(words) and not re.fullmatch(r"[a-z]\d*", name)
    if is_first and row_count >= _MIN_UNNAMED_SEQUENCE_ROWS and not may_number_rows:
        is_measurement = is_quantity_name(name) or _VARIABLE_NAME.fullmatch(words)
        may_number_rows = not (probe.table.named and is_measurement)
    return _Evidence.SEQUENCE if may_number_rows and _is_sequence(column, row_count) else None


def _count_rows_per_id(column: Column) -> np.ndarray:
    """Return the row count of each non-missing value; empty for a column with fractions."""
    if column.numbers is not None and (np.floor(column.numbers) < column.numbers).any():
        return np.empty(0, np.int64)
    return column.counts[(column.counts > 0) & ~column.is_blank]


def _is_sequence(sample: Column, row_count: int) -> bool:
    """Return whether `sample` holds distinct integers in a range close to `row_count`."""
    if sample.numbers is None or not np.isfinite(sample.numbers).all():
        return False
    values = np.unique(sample.numbers)
    return bool(
        len(values) == len(sample) >= _MIN_ID_COUNT
        and (values == np.floor(values)).all()
        and values[-1] - values[0] < _MAX_SEQUENCE_SPREAD * row_count
    )
