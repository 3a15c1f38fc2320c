"""The prepare stage for the arguments of `fit`: type and encode them, and drop incomplete rows."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from scipy.sparse import issparse

from torchlogreg.data.frames import (
    as_table,
    from_frame,
    get_column_names,
    is_frame,
    is_string_vector,
)
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.estimator.formula import add_offset
from torchlogreg.estimator.inputs import (
    build_design,
    convert_numeric_frame,
    convert_numeric_table,
    take_rows,
    to_host,
)
from torchlogreg.estimator.schema import EstimatorSchema, InputColumns
from torchlogreg.estimator.targets import FitTargets, reorder_head, subtract_first_class
from torchlogreg.features.complete_cases import (
    find_complete_cases,
    require_unambiguous_na,
    select_literal_na_columns,
)
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.groups import read_groups
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.identifiers import find_identifiers
from torchlogreg.features.weight_type import detect_weight_type
from torchlogreg.formatting import format_count
from torchlogreg.inference import InferenceOptions
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design, Scaling
from torchlogreg.model.heads import Head
from torchlogreg.runtime.partitions import Partitions

if TYPE_CHECKING:
    from torchlogreg.selection.sources import MatrixFoldSource


@dataclass(frozen=True)
class EstimatorData:
    """The pipeline's `TrainingData`. `X`, `design` and `view` have a row per example."""

    X: Any
    targets: FitTargets
    columns: InputColumns
    design: Design
    # The cells and the options that `columns.encoder` was fitted with, if there is one.
    view: TableView | None = None
    options: ColumnOptions | None = None
    # Messages about dropped rows, for `summary`.
    notes: tuple[str, ...] = ()
    scaling: Scaling | None = None
    # The class indexes in the order that `y` declares, if that is not the sorted one.
    class_order: list[int] | None = None
    # None gives scikit-learn's softmax, whose coefficients sum to 0 over the classes.
    reference_class: int | None = None
    validation: None = None
    imputations: None = None
    # Whether `targets.offset` comes from the formula alone.
    has_only_formula_offset: bool = False

    @property
    def has_offset_argument(self) -> bool:
        return self.targets.offset is not None and not self.has_only_formula_offset

    @property
    def total_weight(self) -> float:
        weight = self.targets.weight
        return len(self.targets.target) if weight is None else float(weight.sum())

    @cached_property
    def train(self) -> ArrayDataset:
        classes, target, weight, offset = self.targets[:4]
        return ArrayDataset(self.design, target, len(classes), weight, offset)

    @property
    def source_rows(self) -> SourceRows:
        train, indexes, rows, locations = self.train, self.targets.rows, None, None
        if self.view is not None:
            rows = ArrayDataset(
                self.view, train.target, train.class_count, train.weight, train.offset
            )
        if indexes is not None:
            table = Table(pa.table({}), row_numbers=indexes + 1)
            locations = Partitions.from_value(table, len(indexes))
        has_trials = self.targets.trial_weight is not None
        return SourceRows(self.columns.encoder, rows, locations, has_trials)

    @property
    def schema(self) -> EstimatorSchema:
        offset_column = "offset" if self.has_offset_argument else None
        return EstimatorSchema(self.columns, self.targets.classes, offset_column)

    @cached_property
    def fold_source(self) -> "MatrixFoldSource":
        from torchlogreg.selection.sources import FrameFoldSource, MatrixFoldSource, TableFoldSource

        train, rows, groups = self.train, self.targets.rows, self.targets.groups
        if groups is None and rows is not None and len(np.unique(rows)) < len(rows):
            groups = rows  # The two outcomes of a row of trials must share a fold.
        if self.view is None or self.options is None:
            return MatrixFoldSource(train, self.scaling, groups)
        raw_rows = ArrayDataset(self.view, train.target, train.class_count, train.weight)
        table = TableFoldSource(raw_rows, self.options)
        return FrameFoldSource(train, self.scaling, groups, table=table)

    def index_class_weights(self, weights: Mapping[Any, float]) -> dict[int, float]:
        labels = self.targets.classes.tolist()
        unknown = [label for label in weights if label not in labels]
        # A fold of an outer cross-validation may lack a class; then all its classes need a weight.
        if unknown and not all(label in weights for label in labels):
            raise InputError(f"class_weight names {unknown}, but the classes are {labels}.")
        return {index: weights[label] for index, label in enumerate(labels) if label in weights}

    def get_inference_arguments(self, options: InferenceOptions) -> dict[str, Any]:
        groups, weight = self.targets.groups, self.targets.trial_weight
        if weight is not None:
            # The expanded rows may have fractional weights that are still counts.
            weights = Partitions.from_value(weight, len(weight))
            weight_type = options.weight_type or detect_weight_type(weights, get_cells=None)
            options = replace(options, weight_type=weight_type)
            if groups is None and weight_type == "sampling":
                groups = self.targets.rows  # A row's trials were sampled together.
        return {"options": options, "groups": groups}

    def orient_classes(self, head: Head, is_unpenalised: bool) -> tuple["EstimatorData", Head]:
        data = self
        if order := self.class_order:
            head = reorder_head(head, order)
            data = replace(data, targets=self.targets.reorder_classes(order), class_order=None)
        if is_unpenalised and head.family.is_shift_invariant:
            return replace(data, reference_class=0), subtract_first_class(head)
        return data, head


def encode_training_data(
    X: Any,
    targets: FitTargets,
    options: ColumnOptions,
    needs_groups: bool,
    needs_encoder: bool = False,
) -> EstimatorData:
    """Wrap a numeric `X` without missing values, and encode any other as a file's columns.

    With `needs_groups`, an id column that repeats supplies the groups if `fit` was given none.
    """
    row_count = len(targets.target)
    if len(getattr(X, "shape", ())) == 2:
        _require_row_count(X.shape[0], row_count)
    needs_encoder |= bool(options.categorical or options.reference or options.missing_values)
    needs_encoder |= bool(options.formula)
    if is_frame(X):
        names, table = get_column_names(X), None
        columns = InputColumns(len(names), names, missing=options.missing)
        cells = None if needs_encoder else convert_numeric_frame(X)
        if cells is None:
            table = from_frame(X)
            has_all_columns = table.columns.num_columns == len(names)
            cells = convert_numeric_table(table) if has_all_columns and not needs_encoder else None
        if cells is not None and not (cells.size and np.isnan(cells.max())):
            return EstimatorData(X, targets, columns, build_design(cells))
        table = from_frame(X) if table is None else table
        options = _resolve_column_indexes(options, list(map(str, names)))
    elif is_string_vector(X):
        name = getattr(X, "name", None)
        name = name if name and isinstance(name, str) else "text"
        table, columns = as_table({name: X}), InputColumns(1)
        _require_row_count(len(table), row_count)
        options = replace(options, text=[name])
    elif needs_encoder or _has_missing_cells(X, options.missing):
        table = _convert_array(X)
        _require_row_count(len(table), row_count)
        names = table.columns.column_names
        columns, options = InputColumns(len(names)), _resolve_column_indexes(options, names)
        if np.asarray(to_host(X)).dtype.kind in "biuf":
            # No column of a numeric array is left out as a constant or an identifier.
            categories = {*options.categorical, *options.reference}
            options = replace(options, numeric=[name for name in names if name not in categories])
    else:
        design = build_design(X)
        _require_row_count(len(design), row_count)
        columns = InputColumns(
            design.width, sparse=design.sparse is not None, missing=options.missing
        )
        return EstimatorData(X, targets, columns, design)
    return _encode_table(X, TableView.from_table(table), targets, columns, options, needs_groups)


def encode_batch(X: Any, targets: FitTargets, columns: InputColumns) -> EstimatorData:
    """Encode further training rows as those that `columns` was fitted to."""
    design = columns.transform(X, "LogisticRegression")
    _require_row_count(len(design), len(targets.target))
    is_formula_only = targets.offset is None
    targets = targets._replace(offset=add_offset(columns.encoder, X, targets.offset))
    design = Design(design.dense, design.sparse)
    return EstimatorData(X, targets, columns, design, has_only_formula_offset=is_formula_only)


def _encode_table(
    X: Any,
    view: TableView,
    targets: FitTargets,
    columns: InputColumns,
    options: ColumnOptions,
    needs_groups: bool,
) -> EstimatorData:
    identifiers = find_identifiers(Partitions.from_value(view, len(view)), options)
    if needs_groups and targets.groups is None and (group := identifiers.apply(options).group):
        ids = view[group].mask_values(options.missing_values)
        matcher = LevelMatcher.fit(ids, options)
        groups = read_groups(Partitions.from_value(ids, len(view)), matcher, allow_missing=True)
        targets = targets._replace(groups=groups)
    options = replace(options, drop=identifiers.names)
    if options.formula and targets.trial_weight is not None and targets.rows is not None:
        view = TableView(replace(view.table, row_numbers=targets.rows + 1))
        options = replace(options, has_expanded_trials=True)
    encoder, notes = Encoder.fit(view, options, targets.weight), []
    drops_rows = options.missing == "drop" or (options.missing == "auto" and options.drop_reference)
    require_unambiguous_na(encoder, options, lambda: view)
    # Dropping rows may change a column's type, and with it which cells are missing.
    while drops_rows and (complete_rows := _find_complete_rows(view, encoder, options)):
        rows, note = complete_rows
        warnings.warn(note, InputWarning, stacklevel=4)
        notes.append(note)
        X, targets = take_rows(X, rows), targets.take(rows)
        view = TableView.from_table(view.table.take(rows))
        template, bases = select_literal_na_columns(encoder), encoder.fitted_formula
        encoder = Encoder.fit(view, options, targets.weight, template, bases)
    columns, design = replace(columns, encoder=encoder), encoder.transform(view)
    is_formula_only = targets.offset is None
    targets = targets._replace(offset=add_offset(encoder, view, targets.offset))
    data = EstimatorData(X, targets, columns, design, view, options, tuple(notes))
    return replace(data, has_only_formula_offset=is_formula_only)


def _find_complete_rows(
    view: TableView, encoder: Encoder, options: ColumnOptions
) -> tuple[np.ndarray, str] | None:
    """Return the indexes of the rows to keep and a message about the rest, or None for all."""
    if options.missing == "auto":
        cases = find_complete_cases(Partitions.from_value(view, len(view)), encoder)
        return (np.flatnonzero(cases.get_mask(view)), cases.describe()) if cases else None
    if (incomplete := encoder.find_incomplete_rows(view)).any():
        count = format_count(int(incomplete.sum()), "row")
        note = f'Dropped {count} with a missing value (missing="drop").'
        return np.flatnonzero(~incomplete), note
    return None


def _has_missing_cells(X: Any, missing: str) -> bool:
    """Return whether `X` has masked cells, or NaN while `missing` is "impute" or "drop"."""
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        return True
    if missing in ("auto", "error") or issparse(X := to_host(X)):
        return False
    cells = np.asarray(X)
    return cells.dtype.kind == "f" and cells.size > 0 and bool(np.isnan(cells.max()))


def _convert_array(X: Any) -> Table:
    X = to_host(X)
    cells = X if isinstance(X, np.ndarray) else np.array(X, object)
    if cells.ndim != 2:
        raise InputError(
            "With categorical=, reference= or missing cells, X must be a data frame or a dense "
            "array of rows × columns."
        )
    cells = np.asarray(cells) if isinstance(cells, np.matrix) else cells
    return as_table({f"x{index}": column for index, column in enumerate(cells.T)})


def _resolve_column_indexes(options: ColumnOptions, names: Sequence[str]) -> ColumnOptions:
    """Return `options` with column indexes replaced by `names`. A column name takes precedence."""
    by_index = {str(index): name for index, name in enumerate(names)} | {n: n for n in names}
    return replace(
        options,
        categorical=[by_index.get(name, name) for name in options.categorical],
        reference={by_index.get(name, name): level for name, level in options.reference.items()},
    )


def _require_row_count(row_count: int, expected: int) -> None:
    if row_count != expected:
        raise InputError(
            "Found input variables with inconsistent numbers of samples: "
            f"X has {row_count} rows, but y has {expected}."
        )
