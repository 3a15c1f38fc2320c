"""`Target`: the classes of the target, the choice of event, and each row's class index."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchlogreg.data.column_names import UNNAMED_PREFIX
from torchlogreg.data.table import Table
from torchlogreg.errors import CountedWarning, InputError
from torchlogreg.features.column import Column
from torchlogreg.features.encoders import NumberEncoder
from torchlogreg.features.encoders.category import find_level, list_levels
from torchlogreg.features.limits import MAX_CLASSES
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.parsing.codes import require_unambiguous_tokens
from torchlogreg.features.parsing.keys import BOOLEAN_WORDS, compute_key, is_number, sort_keys
from torchlogreg.features.parsing.numbers import NUMBERS
from torchlogreg.features.roles import read_weights
from torchlogreg.features.table_view import InputSchema, TableView
from torchlogreg.features.trials import Trials
from torchlogreg.formatting import format_list, quote_value

_MISSING, _UNKNOWN = -1, -2
# A file with a larger fraction of unknown labels uses another coding, and cannot be evaluated.
_MAX_UNKNOWN_FRACTION = 0.05
# The suffix of `tested_positive` and `HIV negative`.
_TEST_RESULT_SUFFIX = re.compile(r"[ _-](posi|nega)tive$")
# The negative counterpart of each affirmative label.
_ANTONYMS = {
    "present": "absent",
    "presence": "absence",
    "case": "control",
    "+": "-",
    "y": "n",
    "t": "f",
}
_NEGATION = re.compile(r"(?:not|non|no)[-_ ]?(.+)")


@dataclass(frozen=True)
class Target:
    """The fitted target coding. `class_indexes` maps each cell key to an index in `labels`.

    With several target columns, `class_indexes` maps each key to 0 or 1 instead.
    """

    schema: InputSchema
    labels: list[Any]
    class_indexes: dict[str, int]
    reference: int = 0
    # Set if a row represents several trials. `encode` then needs the result of `Trials.expand`.
    trials: Trials | None = None
    matcher: LevelMatcher = LevelMatcher()
    missing_values: tuple[str, ...] = ()
    # Whether several target columns are the one-hot encoding of a single class.
    one_hot: bool = False

    @property
    def columns(self) -> list[str]:
        return self.schema.targets

    @property
    def multilabel(self) -> bool:
        return len(self.columns) > 1 and not self.one_hot

    @property
    def name(self) -> str:
        """The name that reports use for a target that is not multilabel."""
        return "class" if self.one_hot else self.columns[0]

    @classmethod
    def from_labels(cls, schema: InputSchema, labels: list[Any]) -> "Target":
        """Return a target with the classes `labels`, or 0/1 columns if `schema` has several."""
        if len(schema.targets) > 1:
            return cls(schema, list(schema.targets), {"0": 0, "1": 1})
        matcher = LevelMatcher.from_labels(labels)
        return cls(schema, labels, _index_labels(labels, matcher), matcher=matcher)

    @classmethod
    def fit(cls, table: Table | TableView, options: ColumnOptions) -> "Target":
        view = TableView.from_table(table)
        columns = view.resolve_names(options.target, "data.target")
        columns = columns or find_default_target(view, options)
        schema = InputSchema.from_view(view, columns, [n for n in view.names if n not in columns])
        view.prefetch_columns(columns)
        missing_values = tuple(options.missing_values or ())
        masked = [view[name].mask_values(missing_values) for name in columns]
        if options.ordinal and (len(columns) > 1 or options.positive is not None):
            raise InputError(
                "model=ordinal fits all classes of one target column. "
                "Give data.target one column, and unset data.positive."
            )
        if len(columns) > 1:
            if options.class_order:
                raise InputError("data.class_order needs data.target to be one column.")
            indicators = _fit_indicator_values(masked, options)
            target = cls(schema, list(columns), indicators, missing_values=missing_values)
            return replace(target, one_hot=target._is_one_hot(view, options))
        (column,) = masked
        require_unambiguous_tokens(column, options)
        matcher = LevelMatcher.fit(column, options)
        labels, indexes = _list_classes(column, matcher, options)
        if options.class_order:
            labels, indexes = _reorder_classes(labels, indexes, matcher, options.class_order)
        elif options.ordinal:
            _require_natural_order(column, labels)
        names = list(labels.values())
        target = cls(schema, names, indexes, matcher=matcher, missing_values=missing_values)
        reference = None
        if column.name in options.reference:
            if options.ordinal:
                raise InputError(
                    f"model=ordinal has no reference class. Remove {quote_value(column.name)} from "
                    "data.reference; data.class_order orders the classes."
                )
            label = options.reference[column.name]
            reference = _find_class(label, indexes, names, matcher, "data.reference")
        if options.positive is not None:
            event = _find_class(options.positive, indexes, names, matcher, "data.positive")
        elif len(names) > 2:
            return replace(target, reference=reference or 0)
        elif reference is None and (options.class_order or options.ordinal):
            event = 1
        elif reference is None:
            event = target._choose_event(list(labels), view, options)
        else:
            event = 1 - reference
        other = names[1 - event] if len(names) == 2 else f"not {names[event]}"
        pair = [other, names[event] if len(names) == 2 else str(names[event])]
        class_indexes = {key: int(index == event) for key, index in indexes.items()}
        return replace(target, labels=pair, class_indexes=class_indexes)

    def _choose_event(self, keys: list[str], view: TableView, options: ColumnOptions) -> int:
        """Return the index of the event among the two class `keys`.

        The event is the affirmative class, else the higher of two numbers or ordered levels, else
        the rarer class.
        """
        declared = view[self.columns[0]].declared_levels
        if options.rules_version > 1 and _find_affirmative(*keys) is None:
            if declared and declared.ordered:
                return 1
            if not all(map(is_number, keys)):
                first, second = self._sum_class_weights(view, options)
                if not np.isclose(first, second, rtol=1e-12, atol=0):
                    return int(second < first)
        return _find_default_event(*keys)

    def _sum_class_weights(self, view: TableView, options: ColumnOptions) -> np.ndarray:
        def sum_weights(partition: TableView, weight: np.ndarray | None) -> np.ndarray:
            column = self._get_column(partition, self.columns[0])
            indexes, totals = self._index_values(column), column.sum_weights(weight)
            return np.array([totals[indexes == index].sum() for index in range(len(self.labels))])

        if (name := options.weight) is None:
            return sum_weights(view, None)
        decimal_mark = NumberEncoder.resolve_decimal_mark(view[name], options.decimal)
        return view.reduce_partitions(
            lambda partition: sum_weights(partition, read_weights(partition[name], decimal_mark))
        )

    def _is_one_hot(self, view: TableView, options: ColumnOptions) -> bool:
        """Return whether each labelled row has exactly one label, and `options` allow one-hot."""
        if options.multilabel or options.rules_version == 1:
            return False

        def count_exceptions(partition: TableView) -> np.ndarray:
            indicators, is_labelled = self.encode_partition(partition)
            return np.array(np.count_nonzero(indicators[is_labelled].sum(axis=1) != 1))

        return not view.reduce_partitions(count_exceptions)

    def _get_column(self, view: TableView, name: str) -> Column:
        return view[name].mask_values(self.missing_values)

    def is_present(self, table: Table | TableView) -> bool:
        try:
            view = self.schema.align_columns(TableView.from_table(table))
        except InputError:
            return False
        return all(view.find_name(name) for name in self.columns)

    def encode(self, table: Table | TableView) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class index (0 if unlabelled) and the mask of the labelled rows."""
        view = TableView.from_table(table)
        self.validate_labels(view)
        return self.encode_partition(view)

    def validate_labels(self, summary: TableView) -> None:
        """Raise InputError if too many labels in `summary`, which covers all rows, are unknown."""
        view = self.schema.align_columns(summary)
        view.prefetch_columns(self.columns)
        for name in self.columns:
            column = self._get_column(view, name)
            indexes, counts = self._index_values(column), column.counts
            unknown = int(counts[indexes == _UNKNOWN].sum())
            if unknown > _MAX_UNKNOWN_FRACTION * counts[indexes != _MISSING].sum():
                remedy = "spell the labels alike in both files"
                raise InputError(str(self._build_unknown_warning(column, unknown, remedy)))

    def encode_partition(self, partition: TableView) -> tuple[np.ndarray, np.ndarray]:
        view = self.schema.align_columns(partition)
        indexes = [self._encode_column(self._get_column(view, name)) for name in self.columns]
        target = np.stack(indexes, axis=1) if len(indexes) > 1 else indexes[0]
        is_labelled = (target >= 0).all(axis=1) if len(indexes) > 1 else target >= 0
        if self.one_hot:
            is_labelled, target = is_labelled & (target.sum(axis=1) == 1), target.argmax(axis=1)
        return np.maximum(target, 0, out=target), np.asarray(is_labelled)

    def _index_values(self, column: Column) -> np.ndarray:
        """Return the class index of each distinct value of `column`, `_UNKNOWN` or `_MISSING`."""
        keys = _get_label_keys(column, self.matcher)
        return np.array([self.class_indexes.get(k, _UNKNOWN) if k else _MISSING for k in keys])

    def _encode_column(self, column: Column) -> np.ndarray:
        indexes = self._index_values(column).take(column.codes)
        if unknown := int(np.count_nonzero(indexes == _UNKNOWN)):
            warning = self._build_unknown_warning(column, unknown, "those rows are not scored")
            warnings.warn(warning, stacklevel=2)
        return indexes

    def _build_unknown_warning(self, column: Column, count: int, suffix: str) -> CountedWarning:
        cells = column.describe_cells((self._index_values(column) == _UNKNOWN).take(column.codes))
        labels = format_list(["0", "1"] if len(self.columns) > 1 else self.labels)
        after = f"not seen in training: {cells}. The training labels are {labels}; {suffix}."
        return CountedWarning(f"{column} has", count, "label", after)

    def find_class_index(self, label: Any, key: str) -> int:
        """Return the index in `labels` of `label`, which the user gave for the option `key`."""
        matcher = LevelMatcher.from_labels(self.labels)
        return _find_class(label, _index_labels(self.labels, matcher), self.labels, matcher, key)

    def get_strata(self, target: np.ndarray) -> np.ndarray:
        """Return `target` with classes in sorted order, so the choice of event changes no split."""
        is_sorted = self.one_hot or next(iter(self.class_indexes.values())) == 0
        return target if is_sorted else 1 - target


def find_default_target(view: TableView, options: ColumnOptions) -> tuple[str]:
    """Return the last column that has a name, a value and no other role."""
    assigned = {options.weight, options.offset, options.group, options.trials, options.strata}
    assigned |= {*options.drop, *options.features, *view.table.index_columns}
    for name in reversed(view.names):
        if (
            name not in assigned
            and not name.startswith(UNNAMED_PREFIX)
            and (cells := view[name].cells.array).null_count < len(cells)
        ):
            return (name,)
    remedy = view.labelling_hint or "Name one with data.target."
    raise InputError(f"{view.table.source} has no column to predict. {remedy}")


def _get_label_key(label: Any, matcher: LevelMatcher) -> str:
    """Return the key of `label`, ignoring a trailing period, as UCI test files have."""
    return matcher.get_key(str(label).rstrip("."))


def _index_labels(labels: list[Any], matcher: LevelMatcher) -> dict[str, int]:
    return {_get_label_key(label, matcher): index for index, label in enumerate(labels)}


def _get_label_keys(column: Column, matcher: LevelMatcher) -> list[str]:
    keys = matcher.get_keys(column)
    return [_get_label_key(key, matcher) if key.endswith(".") else key for key in keys]


def _list_classes(
    column: Column, matcher: LevelMatcher, options: ColumnOptions
) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the label of each class by its key, in order, and the class index of every key."""
    is_declared = column.declared_levels is not None and options.rules_version > 1
    is_declared |= bool(options.class_order)
    _require_classes(column, is_declared or column.name in options.categorical)
    labels, key_indexes = list_levels(column, _get_label_keys(column, matcher), matcher, options)
    labels.pop("", None)
    key_indexes.pop("", None)
    if len(labels) < 2:
        found = f"only one class, {quote_value(*labels.values())}" if labels else "no labels"
        raise InputError(
            f"{column} has {found}; a classifier needs two or more. "
            "Add rows of another class, or name another column with data.target."
        )
    return _convert_labels(labels), key_indexes


def _reorder_classes(
    labels: dict[str, Any],
    indexes: dict[str, int],
    matcher: LevelMatcher,
    class_order: Sequence[str],
) -> tuple[dict[str, Any], dict[str, int]]:
    """Return `labels` and `indexes` with the classes numbered as in `class_order`."""
    keys, names = list(labels), list(labels.values())
    order = [_find_class(name, indexes, names, matcher, "data.class_order") for name in class_order]
    if sorted(order) != list(range(len(names))):
        raise InputError(
            f"data.class_order must list each class exactly once. It has "
            f"{format_list(class_order, 10)}, and the classes are {format_list(names, 10)}."
        )
    ranks = np.argsort(order).tolist()
    # `Target.get_strata` expects the first key to be that of class 0.
    ranked_keys = sorted(indexes, key=lambda key: ranks[indexes[key]])
    reordered = {keys[index]: names[index] for index in order}
    return reordered, {key: ranks[indexes[key]] for key in ranked_keys}


def _require_natural_order(column: Column, labels: dict[str, Any]) -> None:
    """Raise InputError unless `labels` are increasing numbers, booleans or an ordered category."""
    keys, declared = list(labels), column.declared_levels
    is_increasing = all(map(is_number, keys)) and keys == sort_keys(keys)
    if not (is_increasing or keys == ["false", "true"] or (declared and declared.ordered)):
        raise InputError(
            f"{column} has classes without a known order. For model=ordinal, list them "
            f"({format_list(list(labels.values()), 10)}) from lowest to highest in "
            "data.class_order."
        )


def _convert_labels(labels: dict[str, str]) -> dict[str, Any]:
    """Convert `labels` to numbers or booleans. Codes such as 02134 and 250.10 stay strings."""
    if all(is_number(label) and label == compute_key(label) for label in labels.values()):
        are_integers = not any("." in key for key in labels)
        return {key: int(key) if are_integers else float(key) for key in labels}
    if labels.keys() == {"false", "true"}:
        return {key: key == "true" for key in labels}
    return labels


def _require_classes(column: Column, is_declared: bool) -> None:
    """Raise InputError if `column` is unsuitable as a class label, such as a continuous one."""
    used = np.flatnonzero(column.counts[:-1])
    counts = column.counts[used]
    singleton_fraction = np.count_nonzero(counts == 1) / max(1, counts.sum())
    if not is_declared and len(used) > 2:
        if column.numbers is not None:
            numbers = column.numbers[~np.isnan(column.numbers)]
        else:
            numbers = np.fmin(*column.parse_values(NUMBERS.parse))[used]
        numeric = np.isnan(numbers).mean() < 0.5 if len(numbers) else False
        with np.errstate(invalid="ignore"):
            fractional = bool((numbers % 1 > 0).any())
        if numeric and (fractional or (len(used) > 20 and singleton_fraction > 0.1)):
            raise InputError(
                f"{column} looks continuous ({len(used):,} different numbers), and logistic "
                "regression predicts classes. Cut it into classes, or name another column with "
                "data.target; if these are classes, list it in data.categorical, and if they are "
                "events out of several trials, give data.trials."
            )
        if len(used) > 20 and singleton_fraction > 0.5:
            raise InputError(
                f"{column} has {len(used):,} different values in {counts.sum():,} rows, so it does "
                "not look like classes. Name the target with data.target; if these are classes, "
                "list it in data.categorical."
            )
    if len(used) > MAX_CLASSES:
        raise InputError(
            f"{column} has {len(used):,} classes; the limit is {MAX_CLASSES:,}. "
            "Merge the rare ones, or name another column with data.target."
        )
    if column.numbers is not None and (infinite := np.isinf(column.numbers)).any():
        raise InputError(
            f"{column} has infinite labels: {column.describe_cells(infinite)}. Replace them."
        )


def _find_affirmative(first: str, second: str) -> int | None:
    """Return the index of the affirmative key, as in yes/no or spam/not spam, or None."""
    keys = [first.casefold(), second.casefold()]
    stems = [_TEST_RESULT_SUFFIX.sub("", key) for key in keys]
    if stems[0] == stems[1] and all(map(_TEST_RESULT_SUFFIX.search, keys)):
        keys = [key.removeprefix(stems[0]).lstrip(" _-") for key in keys]
    for index, (key, other) in enumerate((keys, keys[::-1])):
        negation = _NEGATION.fullmatch(other)
        if _ANTONYMS.get(key) == other or (negation and negation[1] == key):
            return index
    # A single letter or digit is ambiguous: F means female as often as false.
    truth_values = [BOOLEAN_WORDS.get(key, 0.5) if len(key.encode()) > 1 else 0.5 for key in keys]
    return None if truth_values[0] == truth_values[1] else int(truth_values[1] > truth_values[0])


def _find_default_event(first: str, second: str) -> int:
    """Return the index of the event among two keys: the affirmative one, else the last sorted."""
    affirmative = _find_affirmative(first, second)
    return int(sort_keys([first, second])[1] == second) if affirmative is None else affirmative


def _find_class(
    label: Any, key_indexes: dict[str, int], labels: list[Any], matcher: LevelMatcher, key: str
) -> int:
    index = find_level(label.rstrip(".") if isinstance(label, str) else label, key_indexes, matcher)
    if index < 0:
        raise InputError(
            f"{key} asks for {quote_value(label)}, but the classes are {format_list(labels, 10)}."
        )
    return index


def _fit_indicator_values(columns: list[Column], options: ColumnOptions) -> dict[str, int]:
    """Return the indicator value, 0 or 1, of each key in the multilabel target `columns`."""
    if len(columns) > MAX_CLASSES:
        raise InputError(f"data.target has {len(columns):,} columns; the limit is {MAX_CLASSES:,}.")
    matcher = LevelMatcher()
    indicators: dict[str, int] = {}
    for column in columns:
        labels, key_indexes = _list_classes(column, matcher, options)
        keys, names = list(labels), list(labels.values())
        if len(keys) > 2:
            raise InputError(
                f"{column} has {len(keys)} classes ({format_list(names)}), but "
                "with several columns in data.target each must have two. Train on it separately."
            )
        event = _find_default_event(*keys)
        if options.positive is not None:
            event = _find_class(options.positive, key_indexes, names, matcher, "data.positive")
        for key, index in key_indexes.items():
            if indicators.setdefault(key, int(index == event)) != int(index == event):
                raise InputError(
                    f"{quote_value(names[index])} means yes in one column of data.target "
                    "and no in another. Write them all as 0 and 1."
                )
    return indicators
