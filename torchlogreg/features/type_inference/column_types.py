"""Inference of each column's type from its training rows, and fitting of its encoder."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchlogreg.data import arrow
from torchlogreg.errors import InputWarning
from torchlogreg.features.column import Column
from torchlogreg.features.encoders.base import ColumnEncoder
from torchlogreg.features.encoders.category import CategoryEncoder
from torchlogreg.features.encoders.hashing import HashedCategoryEncoder, needs_hashing
from torchlogreg.features.encoders.number import BooleanEncoder, NumberEncoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.encoders.temporal import DateEncoder, DurationEncoder
from torchlogreg.features.encoders.text import TextEncoder
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.codes import is_code_column
from torchlogreg.features.parsing.dates import DATES, DURATIONS, is_time_of_day
from torchlogreg.features.parsing.notation import AmbiguousFormatError, Notation
from torchlogreg.features.parsing.numbers import NUMBERS, infer_unit, parse_censoring
from torchlogreg.features.parsing.tokens import count_words
from torchlogreg.features.roles import get_column_roles
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.column_names import describes_id

_ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid)$|^(?i:id)[\W_]|[a-z0-9](Id|ID)$|编号$|序号$")
_ROW_NAME = re.compile(
    r"(?i)|index|row[._ ]?(names?|number|num|no)?|unnamed(: 0|_1)|__index_level_0__"
)
_DIGIT = re.compile(r"\d")
# The number of distinct values that are parsed as a test before all of them are.
_PROBE_SIZE = 400
# Up to this many times of day (one per 15 minutes) are levels, as their effect is rarely linear.
_MAX_TIME_LEVELS = 96

type EncoderType = type[ColumnEncoder]


class Exclusion(NamedTuple):
    description: str
    config_keys: str


EMPTY = Exclusion("empty", "")
CONSTANT = Exclusion("constant", "data.numeric, data.categorical")
IDENTIFIER = Exclusion("identifier", "data.features, data.categorical")
_NEEDS_PENALTY = Exclusion("too many rare values to fit without a penalty", "data.features")


@dataclass(frozen=True)
class ColumnDecision:
    """A source column's inferred type or role, and the config keys that override it."""

    name: str
    role: str
    description: str
    config_keys: str


def fit_columns(
    view: TableView,
    options: ColumnOptions,
    weight: np.ndarray | None,
    templates: Sequence[ColumnEncoder] = (),
    optional: Collection[str] = (),
) -> tuple[list[ColumnEncoder], list[ColumnDecision]]:
    """Return an encoder per feature and a decision per column, outside the numeric block.

    A column that has an encoder in `templates` keeps that encoder's type and text format. The
    `optional` columns among `options.features` may be left out, as if they were not listed.
    """
    forced: dict[str, EncoderType] = {
        **dict.fromkeys([*options.categorical, *options.reference], CategoryEncoder),
        **dict.fromkeys(options.text, TextEncoder),
    }
    # A formula reads the columns of the numeric block one by one.
    listed = forced | dict.fromkeys(options.features if options.formula else ())
    names = [name for name in listed if name not in view.names] + list(view.names)
    forced.update(dict.fromkeys(options.numeric, NumberEncoder))
    forced.update((template.name, type(template)) for template in templates)
    roles = get_column_roles(options)
    candidates = [name for name in names if name not in roles]
    types, exclusions = _choose_types(view, candidates, forced, options, optional)
    encoders = {
        template.name: template.refit(view[template.name], weight, options)
        for template in templates
        if types.pop(template.name, None)
    }
    encoders = view.refit_encoders(encoders | _fit_encoders(view, types, options, weight))

    def build_decision(name: str) -> ColumnDecision:
        if encoder := encoders.get(name):
            return ColumnDecision(name, encoder.type_name, encoder.description, encoder.config_keys)
        if role := roles.get(name):
            return ColumnDecision(name, "left out" if role == "drop" else role, "", f"data.{role}")
        return ColumnDecision(name, "left out", *exclusions[name])

    return [encoders[name] for name in names if name in encoders], list(map(build_decision, names))


def _choose_types(
    view: TableView,
    names: list[str],
    forced: dict[str, EncoderType],
    options: ColumnOptions,
    optional: Collection[str],
) -> tuple[dict[str, EncoderType], dict[str, Exclusion]]:
    """Return the encoder class of each feature in `names`, and the exclusion of each other name."""
    requested = set(options.features)
    view.prefetch_columns(name for name in names if not requested or name in requested)
    types, exclusions, separating = {}, {}, {}
    for name in names:
        is_requested = name in requested and name not in optional
        is_configured = name in forced or is_requested
        if requested and name not in requested:
            exclusions[name] = Exclusion("not among the features", "data.features")
        elif name in view.table.index_columns and not is_configured:
            exclusions[name] = Exclusion("the pandas index", "data.features")
        else:
            column = view[name]
            choice = forced.get(name) or infer_column_type(column, is_requested, options)
            if isinstance(choice, Exclusion):
                exclusions[name] = choice
                continue
            types[name] = choice
            # Pooling leaves no rare levels.
            is_pooled = choice is CategoryEncoder and (options.min_count or 1) > 1
            may_separate = options.drop_reference and not (is_configured or is_pooled)
            if may_separate and _needs_penalty(column, choice):
                separating[name] = _NEEDS_PENALTY
    if len(separating) < len(types):
        exclusions |= separating
    return {name: types[name] for name in types if name not in exclusions}, exclusions


def _needs_penalty(column: Column, encoder_type: EncoderType) -> bool:
    """Return whether `column` has many single-row words or levels, which cause separation."""
    if encoder_type is not CategoryEncoder:
        return encoder_type is TextEncoder
    return _count_unique_values(column) >= max(20, 0.05 * column.row_count)


def infer_column_type(
    column: Column, is_requested: bool, options: ColumnOptions
) -> EncoderType | Exclusion:
    """Return the encoder class for `column`, or the reason to exclude it from the features.

    `is_requested` means that `data.features` lists the column, so it is never an identifier.
    """
    column, is_legacy = column.mask_values(options.missing_values), options.rules_version == 1
    if column.cells.is_numeric_category:
        return CategoryEncoder
    if not is_legacy and column.declared_levels is not None:
        return _classify_categorical(column, options)
    if scalar_type := _get_native_type(column, is_legacy):
        return _classify_scalar(scalar_type, column, is_requested, is_legacy)
    if not is_requested and _is_identifier_by_sample(column, options):
        return IDENTIFIER
    codes = np.flatnonzero(column.counts[:-1])
    if not (value_count := len(codes)):
        return EMPTY
    if value_count > _PROBE_SIZE:
        codes = np.append(codes[:: value_count // _PROBE_SIZE], column.counts.argmax())
    elif not (keys := {column.keys[code] for code in codes.tolist()} - {""}):
        return _classify_categorical(column, options)
    elif keys == {"true", "false"}:
        return BooleanEncoder
    probe = arrow.take_rows(column.values, codes)
    texts = probe.to_pylist()
    if _DIGIT.search("".join(texts)) and (scalar_type := _infer_format(column, probe, is_legacy)):
        return _classify_scalar(scalar_type, column, is_requested, is_legacy)
    # The fraction of rows with a unique value estimates the probability that a new value is unseen.
    unique_count, row_count = _count_unique_values(column), column.row_count
    has_phrases = np.mean([count_words(text) for text in texts]) >= 3
    if has_phrases and value_count >= 10 and unique_count >= 0.05 * (row_count - column.counts[-1]):
        return TextEncoder
    is_unique = not is_requested and unique_count >= 0.9 * row_count
    if is_unique and (unique_count >= 10 or _has_identifier_name(column.name)):
        return IDENTIFIER
    return _classify_categorical(column, options)


def _get_native_type(column: Column, is_legacy: bool) -> type[ScalarEncoder] | None:
    """Return the encoder class for a column that needs no format inference, else None."""
    if pa.types.is_boolean(column.type):
        return BooleanEncoder
    if not is_legacy and column.cells.is_duration:
        return DurationEncoder
    if column.numbers is not None and (is_legacy or not is_code_column(column)):
        return NumberEncoder
    return DateEncoder if column.is_temporal else None


def _infer_format(column: Column, probe: pa.Array, is_legacy: bool) -> type[ScalarEncoder] | None:
    """Return the encoder class whose notation parses most cells, or None."""
    if _matches_notation(NUMBERS, column, probe, skip_censored=not is_legacy):
        if not is_legacy:
            if is_code_column(column):
                return None
            # Raises for $5 beside €5, which would otherwise be excluded as a constant.
            infer_unit(column, column.parse_values(NUMBERS.parse).is_parsed)
        return NumberEncoder
    has_few_values = np.count_nonzero(column.counts[:-1]) <= _MAX_TIME_LEVELS
    if arrow.match_regex(probe, r"\d:\d\d").any():
        if not is_legacy and _are_percent_ratios(probe):
            return None
        if not is_legacy and _matches_notation(DURATIONS, column, probe):
            return None if has_few_values and is_time_of_day(column) else DurationEncoder
        if has_few_values and arrow.match_regex(probe, r"^\d\d?:\d\d").any():
            return None
    return DateEncoder if _matches_notation(DATES, column, probe) else None


def _are_percent_ratios(values: pa.Array) -> bool:
    """Return whether some values have the form 60:40, and each such pair sums to 100."""
    ratios = [re.fullmatch(r"(\d{1,3}):(\d{1,3})", value) for value in values.to_pylist()]
    return {int(ratio[1]) + int(ratio[2]) for ratio in ratios if ratio} == {100}


def _classify_categorical(column: Column, options: ColumnOptions) -> EncoderType | Exclusion:
    """Return `CategoryEncoder`, or an exclusion if `column` has fewer than two levels."""
    used = np.flatnonzero(column.counts).tolist()
    if len(used) > _PROBE_SIZE or len({column.keys[code].rstrip(".,;") for code in used}) > 1:
        return CategoryEncoder
    all_keys = LevelMatcher.fit(column, options).get_keys(column)
    keys = {all_keys[code] for code in used}
    return CategoryEncoder if len(keys) > 1 else CONSTANT if any(keys) else EMPTY


def _is_identifier_by_sample(column: Column, options: ColumnOptions) -> bool:
    """Return whether a sample shows that `column` is an identifier, which avoids hashing it all.

    If a tenth of the rows were duplicates, the sample would contain about 20 duplicate pairs.
    """
    sample_size = int(20 * len(column) ** 0.5)
    if 10 * sample_size > len(column) or pa.types.is_dictionary(column.type):
        return False
    sample = column.sample_rows(sample_size)
    return sample.counts.max() == 1 and infer_column_type(sample, False, options) is IDENTIFIER


def _matches_notation(
    notation: Notation, column: Column, probe: pa.Array, skip_censored: bool = False
) -> bool:
    """Return whether `notation` parses all but a few rows, or all but a few distinct values."""
    if not notation.parse(pa.concat_arrays([probe, arrow.make_large_strings("")])).is_parsed.any():
        return False
    is_parsed = column.parse_values(notation.parse).is_parsed
    is_unparsed = ~is_parsed & ~column.is_blank
    if skip_censored and is_unparsed.any():
        is_unparsed &= column.parse_values(parse_censoring).operators < 0
    parsed, unparsed = column.counts[is_parsed], column.counts[is_unparsed]
    are_few_rows = unparsed.sum() * 19 <= parsed.sum()
    are_few_values = np.count_nonzero(parsed) >= max(8, 4 * int(np.count_nonzero(unparsed)))
    return bool(parsed.any() and (are_few_rows or are_few_values))


def _classify_scalar(
    encoder_type: type[ScalarEncoder], column: Column, is_requested: bool, is_legacy: bool
) -> EncoderType | Exclusion:
    """Return `encoder_type`, unless the values are empty, constant or integer identifiers."""
    # Either convention suffices to distinguish the values.
    values = encoder_type.read_column(column, encoder_type.notation.conventions[0])
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isnan(minimum):
        return EMPTY
    if minimum == maximum:
        # Only missingness varies, as with a checkbox.
        return CategoryEncoder if np.isnan(values).any() else CONSTANT
    if encoder_type is not NumberEncoder or is_requested or not _has_identifier_name(column.name):
        return encoder_type
    if not is_legacy and describes_id(column.name):
        return NumberEncoder
    if (minimum, maximum) == (0, 1) or (values % 1 > 0).any():
        return NumberEncoder
    if _count_unique_values(column) >= 0.9 * column.row_count:
        return IDENTIFIER
    # The magnitude of a store or product ID has no meaning.
    return CategoryEncoder if _ID_NAME.search(column.name) else NumberEncoder


def _count_unique_values(column: Column) -> int:
    """Return the number of non-null values that occur in exactly one row."""
    return int(np.count_nonzero(column.counts[:-1] == 1))


def _has_identifier_name(name: str) -> bool:
    return bool(_ID_NAME.search(name) or _ROW_NAME.fullmatch(name.strip()))


def _fit_encoders(
    view: TableView,
    types: dict[str, EncoderType],
    options: ColumnOptions,
    weight: np.ndarray | None,
) -> dict[str, ColumnEncoder]:
    """Fit each of `types`. An ambiguous column takes the convention that the others share."""
    encoders: dict[str, ColumnEncoder] = {}
    errors: dict[str, AmbiguousFormatError] = {}
    full_category = None
    if not options.fit_intercept and options.rules_version > 1:
        # Without an intercept, one category keeps all its levels, which sum to the constant.
        categories = (name for name in types if types[name] is CategoryEncoder)
        full_category = min(categories, key=options.reference.__contains__, default=None)
    for name, encoder_type in types.items():
        overridden = replace(options, drop_reference=False) if name == full_category else options
        if encoder_type is CategoryEncoder and needs_hashing(view[name], options):
            encoder_type = HashedCategoryEncoder
        try:
            encoders[name] = encoder_type.fit(view[name], weight, overridden)
        except AmbiguousFormatError as error:
            errors[name] = error
    shared = {}
    for base in (NumberEncoder, DateEncoder):
        conventions = {e.convention for e in encoders.values() if isinstance(e, base)} - {None}
        shared[base] = conventions.pop() if len(conventions) == 1 else None
    for name, ambiguity in errors.items():
        encoder_type = types[name]
        assert encoder_type is NumberEncoder or encoder_type is DateEncoder
        convention = _choose_convention(ambiguity, shared[encoder_type])
        overridden = replace(options, **{encoder_type.option_name: convention})
        encoders[name] = encoder_type.fit(view[name], weight, overridden)
    if options.rules_version > 1:
        # New rows may need a convention that this column's training rows did not.
        for name, encoder in encoders.items():
            if isinstance(encoder, NumberEncoder | DateEncoder) and encoder.convention is None:
                convention = shared[type(encoder)]
                if convention != "," or not _may_have_decimal_points(view[name]):
                    encoders[name] = replace(encoder, convention=convention)
    return encoders


def _may_have_decimal_points(column: Column) -> bool:
    if not arrow.is_text(column.type):
        return column.numbers is None or bool((column.numbers % 1 > 0).any())
    return column.cells.has_period


def _choose_convention(error: AmbiguousFormatError, shared: Any) -> Any:
    """Return `shared`, else `error.fallback`, else raise `error`. Warn if the choice is unsure."""
    convention = error.fallback if shared is None else shared
    if convention is None:
        raise error
    if convention != error.fallback or (shared is None and error.is_weak):
        basis = "few cells with only one reading suggest" if shared is None else "other columns are"
        warnings.warn(f"{error} For now it is read as the {basis}.", InputWarning, stacklevel=2)
    return convention
