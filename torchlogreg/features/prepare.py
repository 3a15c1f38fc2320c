"""The prepare stage: converts a table to encoded training, validation and test datasets."""

import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from torchlogreg.data.table import Table
from torchlogreg.errors import CountedWarning, InputError, InputWarning
from torchlogreg.features.column import Column
from torchlogreg.features.complete_cases import (
    CompleteCases,
    count_incomplete_rows,
    expect_missing,
    find_complete_cases,
    require_unambiguous_na,
    select_literal_na_columns,
)
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import NumberEncoder
from torchlogreg.features.groups import Strata, nest_groups, read_groups, read_strata
from torchlogreg.features.imputation import Imputations
from torchlogreg.features.leakage import warn_of_target_leakage
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.roles import read_weights, resolve_column_names
from torchlogreg.features.split import hold_out_rows
from torchlogreg.features.subpopulation import select_subpopulation
from torchlogreg.features.table_dataset import (
    TableDataset,
    TablePartition,
    build_table_dataset,
    encode_dataset,
    fit_encoding,
    get_views,
)
from torchlogreg.features.table_view import TableView
from torchlogreg.features.target import Target, find_default_target
from torchlogreg.features.trials import Trials
from torchlogreg.features.type_inference.column_types import ColumnDecision
from torchlogreg.features.type_inference.identifiers import Identifiers, find_identifiers
from torchlogreg.features.type_inference.summary_view import (
    build_summary_view,
    gather_rows,
    sample_for_checks,
)
from torchlogreg.features.weight_type import detect_weight_type, read_table_cells
from torchlogreg.formatting import format_list
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.design import Scaling
from torchlogreg.runtime.partitions import Partitions

Tables = Table | Partitions[Table]
Views = Partitions[TableView]


@dataclass(frozen=True)
class PreparedData:
    """The encoded datasets of a run, with the encoder, target and scaling fitted to `train`."""

    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    encoder: Encoder
    target: Target
    scaling: Scaling
    decisions: list[ColumnDecision]
    # Rows of the training file with no target, no weight or, unless imputed, a missing feature.
    dropped_row_count: int
    # Each training row's group index, if `data.group` is set or rows hold trials.
    groups: np.ndarray | None = None
    # The resolved options, which `fit_encoding` takes to refit on a fold.
    options: ColumnOptions = field(default_factory=ColumnOptions)
    # The unencoded training rows, only with `keep_rows`, since they reference the whole table.
    rows: TableDataset | None = None
    strata: Strata | None = None
    # Rows of the training file that are test or validation rows.
    held_out_row_count: int = 0
    # Messages about the training rows that were dropped as incomplete.
    missing_notes: tuple[str, ...] = ()
    # Rows of the training file that `data.subpopulation` excludes.
    excluded_row_count: int = 0
    # As `groups`, for the "validation" and "test" rows. A test file has none.
    held_out_groups: dict[str, np.ndarray | None] = field(default_factory=dict, kw_only=True)
    # For unpenalised fits: tables with no columns, which have the training rows' numbers and files.
    row_locations: Partitions[Table] | None = None
    # The same for the test rows, with `keep_rows`.
    test_locations: Partitions[Table] | None = None
    # If set, `train` and `rows` are the first of these imputations.
    imputations: Imputations | None = None
    # The unencoded test rows, or else validation rows, only with `keep_rows`.
    held_out_rows: TableDataset | None = None

    @property
    def clusters(self) -> np.ndarray | None:
        """The cluster of each training row for inference, or None for independent rows."""
        is_sampled = self.options.weight_type == "sampling"
        return self.groups if self.options.group or is_sampled else None


def prepare_data(
    table: Tables,
    options: ColumnOptions,
    split: SplitOptions,
    test_table: Tables | None = None,
    keep_rows: bool = False,
    validation_table: Tables | None = None,
) -> PreparedData:
    """Filter, split and encode the rows of `table`. Collective.

    A `test_table` with labels replaces the held-out test rows. `keep_rows` retains the unencoded
    training rows, for cross-validation.
    """
    views = _build_views(table)
    options = resolve_column_names(options, _get_first_row(views))
    if not options.target:
        options = replace(options, target=find_default_target(_summarize(views, options), options))
    trials, sampled_rows = None, views
    all_rows = views = select_subpopulation(views, options)
    if options.weight or options.trials:
        trials = Trials.find(_summarize(views, options), options)
    if trials and options.conditional:
        raise InputError("model=conditional needs a row per subject, not counts of trials.")
    if not trials:
        views = _drop_zero_weights(views, options)
    identifiers = find_identifiers(views, options) if options.rules_version > 1 else Identifiers()
    declared_group, options = options.group, identifiers.apply(options)
    if options.drop_reference:
        options = replace(options, weight_type=_resolve_weight_type(all_rows, options, trials))
    user_options = options
    if trials:
        options = trials.adapt_options(user_options)
        views = _drop_zero_weights(_expand_trials(views, trials, user_options), options)
    template = None
    if options.missing == "drop":
        encoder = Encoder.fit(_summarize(views, options), options)
        views, template = _drop_incomplete_rows(views, encoder), select_literal_na_columns(encoder)
    target = replace(Target.fit(_summarize(views, options), options), trials=trials)
    if options.offset_setting and not target.multilabel and len(target.labels) > 2:
        raise InputError(
            f"{options.offset_setting} shifts the log-odds of one event, but the target has "
            f"{len(target.labels)} classes. Choose the event with data.positive, or unset it."
        )
    partitions, groups = _label_rows(views, target, options), None
    dropped_count = all_rows.row_count - partitions.row_count
    if trials:
        # Both outcomes of a row must fall on the same side of every split.
        starts = partitions.gather_vector(lambda p: np.diff(p.inputs.row_numbers, prepend=0) != 0)
        groups = np.cumsum(starts)
        dropped_count = all_rows.row_count - int(groups[-1])
    matchers = _fit_group_matchers(sampled_rows, options)
    if options.group:
        groups = _read_nested_groups(partitions, options, matchers, not declared_group)
    train = build_table_dataset(partitions, len(target.labels), target.multilabel, groups)
    if not options.weight:
        _warn_of_singleton_classes(train, target)

    test_views = None if test_table is None else _build_views(test_table)
    if test_views is not None and _has_labels(test_views, target, split):
        split = replace(split, test_size=0)
    else:
        test_views = None
    labelled_count = _count_source_rows(train, trials)
    train, test, validation = hold_out_rows(train, target, split, options)
    split_count, missing_notes = _count_source_rows(train, trials), []
    encoder, encoded, scaling = fit_encoding(train, options, complete=True, template=template)
    require_unambiguous_na(encoder, options, lambda: _summarize(all_rows, options))
    uses_complete_cases = options.missing == "auto" and options.drop_reference
    uses_complete_cases &= options.rules_version > 1
    incomplete_columns: set[str] = set()
    # This follows the split, so that fits with and without a penalty have the same test rows.
    while uses_complete_cases and (cases := find_complete_cases(get_views(train), encoder)):
        del encoded
        train = _keep_complete_cases(train, cases, target)
        missing_notes.append(cases.describe())
        incomplete_columns.update(cases.missing_counts)
        # As in R, knots are placed before the incomplete rows are dropped.
        template, bases = select_literal_na_columns(encoder), encoder.fitted_formula
        encoder, encoded, scaling = fit_encoding(train, options, True, template, bases)
    strata, imputations = read_strata(get_views(train), sampled_rows, options, matchers), None
    if options.missing == "multiple" and (
        cases := count_incomplete_rows(get_views(train), encoder)
    ):
        imputations = Imputations.from_rows(
            train.sample_rows, encoded.sample_rows, encoder, cases, strata, options
        )
        missing_notes.append(imputations.describe())
        incomplete_columns.update(cases.missing_counts)
        train = imputations.draw_rows(0)
        template, bases = select_literal_na_columns(encoder), encoder.fitted_formula
        encoder, encoded, scaling = fit_encoding(train, options, True, template, bases)
    decisions = [identifiers.annotate(decision) for decision in encoder.decisions]
    if user_options.trials:
        decisions = [_restore_trial_roles(decision, user_options) for decision in decisions]
    encoder = replace(encoder, decisions=decisions)
    warn_of_target_leakage(encoder, train)

    def build_file_rows(views: Views) -> TableDataset:
        views = views.map(encoder.schema.align_columns)
        if options.subpopulation and _get_first_row(views).find_name(options.subpopulation):
            views = select_subpopulation(views, options)
        if trials:
            views = _expand_trials(views, trials, user_options)
        return _build_test_rows(views, encoder, target, options)

    if test_views is not None:
        test = build_file_rows(test_views)
    if validation_table is not None:
        validation = build_file_rows(_require_labels(_build_views(validation_table), target))
    held_out_encoder = expect_missing(encoder, incomplete_columns)
    return PreparedData(
        encoded,
        None if validation is None else encode_dataset(validation, held_out_encoder),
        encode_dataset(test, held_out_encoder) if test else None,
        encoder,
        target,
        scaling,
        [_describe_classes(decision, target) for decision in encoder.decisions],
        dropped_count + split_count - _count_source_rows(train, trials),
        train.groups,
        options,
        train if keep_rows else None,
        strata,
        labelled_count - split_count,
        tuple(missing_notes),
        sampled_rows.row_count - all_rows.row_count,
        held_out_groups={
            "validation": None if validation is None else validation.groups,
            "test": test.groups if test else None,
        },
        row_locations=_locate_rows(train) if options.drop_reference else None,
        test_locations=_locate_rows(test) if test and keep_rows else None,
        imputations=imputations,
        held_out_rows=(test or validation) if keep_rows else None,
    )


def _locate_rows(rows: TableDataset) -> Partitions[Table]:
    def drop_cells(view: TableView) -> Table:
        table = view.table
        return replace(table, columns=pa.table({}), block=None, row_numbers=view.row_numbers)

    return get_views(rows).map(drop_cells)


def _resolve_weight_type(views: Views, options: ColumnOptions, trials: Trials | None) -> str | None:
    if options.weight_type or options.strata or options.subpopulation:
        return options.weight_type or "sampling"
    if not options.weight or (trials and not options.trials):
        return "frequency"
    weights = views.map(_build_weight_reader(views, options.weight, options))
    return detect_weight_type(weights, None if trials else lambda: read_table_cells(views, options))


def _count_source_rows(rows: TableDataset, trials: Trials | None) -> int:
    """Return the number of file rows in `rows`; `trials` expands each to up to two."""
    if not trials:
        return len(rows)
    return rows.partitions.sum(lambda p: (len(np.unique(p.inputs.row_numbers)),))[0]


def _fit_group_matchers(views: Views, options: ColumnOptions) -> dict[str, LevelMatcher]:
    """Return the level matchers of the group and strata columns, by column name."""
    if not (names := list(filter(None, (options.group, options.strata)))):
        return {}
    summary = _summarize(views, options)
    columns = {name: summary[name].mask_values(options.missing_values) for name in names}
    return {name: LevelMatcher.fit(column, options) for name, column in columns.items()}


def _read_nested_groups(
    partitions: Partitions[TablePartition],
    options: ColumnOptions,
    matchers: dict[str, LevelMatcher],
    allow_missing: bool,
) -> np.ndarray:
    def get_columns(name: str) -> Partitions[Column]:
        return partitions.map(lambda partition: partition.inputs[name])

    assert options.group
    groups = read_groups(get_columns(options.group), matchers[options.group], allow_missing)
    strata = options.strata
    return nest_groups(groups, get_columns(strata), matchers[strata]) if strata else groups


def _keep_complete_cases(rows: TableDataset, cases: CompleteCases, target: Target) -> TableDataset:
    rows = rows.filter_rows(lambda partition, _: cases.get_mask(partition.inputs))
    if not rows.is_multilabel and (absent := _find_labels(rows, target, row_count=0)):
        raise InputError(
            f"Every training row with the label {format_list(absent)} has a missing value "
            f"({cases.format_counts()}), so complete cases lack that class. Leave those columns "
            "out with data.drop, or set data.missing=impute."
        )
    warnings.warn(cases.describe(), InputWarning, stacklevel=3)
    return rows


def _find_labels(rows: TableDataset, target: Target, row_count: int) -> list[object]:
    """Return the labels of the classes that have exactly `row_count` rows."""
    (counts,) = rows.partitions.sum(lambda p: (np.bincount(p.target, None, rows.class_count),))
    return [target.labels[index] for index in np.flatnonzero(counts == row_count)]


def _build_views(table: Tables) -> Views:
    if isinstance(table, Partitions):
        return table.map(TableView)
    if not len(table):
        raise InputError(f"{table.source} has no rows.")
    return Partitions.from_value(TableView(table), len(table))


def _get_first_row(views: Views) -> TableView:
    """Return a view with at least the first row, for its column names and source."""
    if views.is_unpartitioned:
        return views.values[0]
    return TableView(gather_rows(views, np.zeros(1, np.int64)))


def _summarize(views: Views, options: ColumnOptions) -> TableView:
    """Return a view that summarizes the columns of all partitions of `views`."""
    return build_summary_view(views.map(lambda view: (view, None)), options)


def _expand_trials(views: Views, trials: Trials, options: ColumnOptions) -> Views:
    tables = views.map_and_store(lambda view: trials.expand(view, options).table)
    if not tables.row_count:
        raise InputError(
            f"No row of {_get_first_row(views).table.source} has both trials and weight above "
            "zero. Check data.trials and data.weight."
        )
    return tables.map(TableView)


def _filter_views(views: Views, get_mask: Callable[[TableView], np.ndarray]) -> Views:
    return views.analyze_and_map(get_mask, TableView.filter_rows, np.count_nonzero)


def _build_weight_reader(
    views: Views, name: str, options: ColumnOptions
) -> Callable[[TableView], np.ndarray]:
    decimal_mark = NumberEncoder.resolve_decimal_mark(
        _summarize(views, options)[name], options.decimal
    )
    return lambda view: read_weights(view[name], decimal_mark)


def _drop_zero_weights(views: Views, options: ColumnOptions) -> Views:
    """Drop the rows of weight 0, so that they affect no statistic."""
    if (name := options.weight) is None:
        return views
    weights = _build_weight_reader(views, name, options)
    remaining = _filter_views(views, lambda view: weights(view) > 0)
    if not remaining.row_count:
        raise InputError(
            f"{_get_first_row(views)[name]} is zero in every row. "
            "data.weight needs some positive weights."
        )
    return remaining


def _drop_incomplete_rows(views: Views, encoder: Encoder) -> Views:
    """Drop the rows with a missing feature, for `data.missing=drop`."""
    # The warnings are issued later, when the remaining rows are encoded.
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        encoder.validate_sample(sample_for_checks(views))
    remaining = _filter_views(views, lambda view: ~encoder.find_incomplete_rows(view))
    if remaining.row_count < views.row_count:
        source = _get_first_row(views).table.source
        if not remaining.row_count:
            raise InputError(
                f"Every row of {source} has a missing value, so data.missing=drop leaves none. "
                "Use data.missing=impute, or leave the emptiest columns out with data.drop."
            )
        dropped_count = views.row_count - remaining.row_count
        _warn_of_dropped(source, dropped_count, "a missing value (data.missing=drop)")
    return remaining


def _label_rows(views: Views, target: Target, options: ColumnOptions) -> Partitions[TablePartition]:
    """Attach class indexes and weights to `views`, and drop the rows without a target."""
    get_weights = _build_weight_reader(views, options.weight, options) if options.weight else None

    def read_labels(view: TableView) -> tuple[Any, ...]:
        indexes, is_labelled = target.encode_partition(view)
        if (mask := ~is_labelled).any():
            cells = "" if target.columns[1:] else f": {view[target.name].describe_cells(mask)}"
            _warn_of_dropped(view.table.source, int(mask.sum()), f"no target{cells}")
        return is_labelled, indexes, get_weights(view) if get_weights else None

    def build_partition(view: TableView, labels: tuple[Any, ...]) -> TablePartition:
        mask, indexes, weight = labels
        return ArrayDataset(view, indexes, len(target.labels), weight).filter_rows(lambda *_: mask)

    return views.analyze_and_map(read_labels, build_partition, lambda x: np.count_nonzero(x[0]))


def _are_targets_filled(views: Views, target: Target) -> bool:
    def find_filled_columns(view: TableView) -> np.ndarray:
        view = target.schema.align_columns(view)
        return np.array([target.is_present(view) and any(view[n].keys) for n in target.columns])

    return bool(views.map_reduce(find_filled_columns, operator.or_).all())


def _require_labels(views: Views, target: Target) -> Views:
    if not _are_targets_filled(views, target):
        raise InputError(
            f"{_get_first_row(views).table.source} (data.validation_path) has no labels in "
            f"{format_list(target.columns)}. Add them, or set data.validation_labels_path."
        )
    return views


def _has_labels(views: Views, target: Target, split: SplitOptions) -> bool:
    """Return whether the test file `views` has labels, and warn if it has none."""
    if _are_targets_filled(views, target):
        return True
    fallback = "rows held out of the training file are" if split.test_size else "no test rows are"
    warnings.warn(
        f"{_get_first_row(views).table.source} (data.test_path) has no labels in "
        f"{format_list(target.columns)}, so {fallback} scored. Use predict to label it.",
        InputWarning,
        stacklevel=3,
    )
    return False


def _build_test_rows(
    views: Views, encoder: Encoder, target: Target, options: ColumnOptions
) -> TableDataset:
    if options.weight and _get_first_row(views).find_name(options.weight) is None:
        options = replace(options, weight=None)
    views = _drop_zero_weights(views, options)
    if options.missing == "drop":
        views = _drop_incomplete_rows(views, encoder)
    target.validate_labels(_summarize(views, options))
    partitions, groups = _label_rows(views, target, options), None
    if options.conditional:
        matchers = _fit_group_matchers(views, options)
        groups = _read_nested_groups(partitions, options, matchers, allow_missing=False)
    return build_table_dataset(partitions, len(target.labels), target.multilabel, groups)


def _warn_of_dropped(source: str, row_count: int, reason: str) -> None:
    warnings.warn(
        CountedWarning("Dropped", row_count, "row", f"of {source} with {reason}."), stacklevel=2
    )


def _warn_of_singleton_classes(rows: TableDataset, target: Target) -> None:
    """Warn of classes with one row, which are usually a typo or a repeated header."""
    if not target.multilabel and (labels := _find_labels(rows, target, row_count=1)):
        warnings.warn(
            f"Only one row each has the label {format_list(labels)}. Check the spelling; such a "
            "class is trained on but cannot be tested.",
            InputWarning,
            stacklevel=2,
        )


def _restore_trial_roles(decision: ColumnDecision, options: ColumnOptions) -> ColumnDecision:
    """Restore the roles of the trials and weight columns, which `Trials.expand` merged."""
    key = {options.weight: "weight", options.trials: "trials"}.get(decision.name)
    return decision if key is None else ColumnDecision(decision.name, key, "", f"data.{key}")


def _describe_classes(decision: ColumnDecision, target: Target) -> ColumnDecision:
    """Return `decision`, with a description of the classes if it is the target's."""
    if decision.role != "target":
        return decision
    if target.multilabel:
        return replace(decision, description=f"one of {len(target.labels):,} labels")
    if len(target.labels) > 2:
        return replace(decision, description=f"{len(target.labels):,} classes")
    description = "the event is {1}, against {0}".format(*target.labels)
    return replace(decision, description=description, config_keys="data.target, data.positive")
