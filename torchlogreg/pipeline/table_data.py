"""The prepare stage for tables: type the columns, split the rows, and encode them."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import PreparedData, prepare_data
from torchlogreg.features.terms import Terms
from torchlogreg.formatting import format_count, quote_value
from torchlogreg.inference.sampling import normalize_sampling_weights
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.pipeline.source import DataSource, Tables, get_column_names, resolve_column_list
from torchlogreg.predictor import Predictor
from torchlogreg.runtime.partitions import Partitions

if TYPE_CHECKING:
    import numpy as np

    from torchlogreg.data.options import Layout
    from torchlogreg.features.encoder import Encoder
    from torchlogreg.features.target import Target
    from torchlogreg.inference import InferenceOptions
    from torchlogreg.model.heads import Head
    from torchlogreg.selection.sources import TableFoldSource

log = logging.getLogger(__name__)

COLUMN_LIST_KEYS = ("target", "features", "drop", "categorical", "numeric", "text")


@dataclass(frozen=True)
class DataConfig:
    """All settings that the prepared rows depend on. A sweep uses it as their cache key."""

    source: DataSource
    columns: ColumnOptions = ColumnOptions()
    split: SplitOptions = SplitOptions()
    # Cross-validation needs the raw rows, to fit an encoder per fold. Contrasts need them too.
    keep_raw_rows: bool = False
    # Firth's fit needs sampling weights with a mean of 1.
    normalize_weights: bool = False

    def prepare_data(
        self, read_tables: Callable[[DataSource], Tables] = DataSource.read_tables
    ) -> TableData:
        """Read, split and encode the rows. The raw tables are released before the fit."""
        tables = read_tables(self.source)
        if isinstance(tables.train, Partitions):
            names: set[str] = tables.train.map_reduce(get_column_names, operator.or_)
        else:
            names = get_column_names(tables.train)
        lists: dict[str, Any] = {
            key: resolve_column_list(getattr(self.columns, key), names) for key in COLUMN_LIST_KEYS
        }
        columns = replace(self.columns, **lists)
        prepared = prepare_data(
            tables.train, columns, self.split, tables.test, self.keep_raw_rows, tables.validation
        )
        if self.normalize_weights and not prepared.target.trials:
            train = normalize_sampling_weights(prepared.train, prepared.options.weight_type)
            prepared = replace(prepared, train=train)
        return TableData(prepared, tables.layout)


@dataclass(frozen=True)
class TableSchema:
    encoder: Encoder
    target: Target
    layout: Layout | None

    @property
    def terms(self) -> Terms:
        return self.encoder.terms

    @property
    def labels(self) -> Sequence[Any]:
        return self.target.labels

    def build_predictor(self, head: Head, probabilistic: bool, means: np.ndarray) -> Predictor:
        return Predictor(self.encoder, self.target, head, self.layout, probabilistic, means)


class TableData:
    """The `TrainingData` of a table."""

    def __init__(self, prepared: PreparedData, layout: Layout | None) -> None:
        self.prepared, self.scaling = prepared, prepared.scaling
        self.train, self.validation = prepared.train, prepared.validation
        self.schema = TableSchema(prepared.encoder, prepared.target, layout)
        self.reference_class, self.imputations = prepared.target.reference, prepared.imputations

    def log_columns(self) -> None:
        for decision in self.prepared.decisions:
            log.info("Column %s: %s (%s)", decision.name, decision.role, decision.description)

    @property
    def fold_source(self) -> TableFoldSource:
        from torchlogreg.selection.sources import TableFoldSource

        assert self.prepared.rows, "DataConfig.keep_raw_rows is not set"
        return TableFoldSource(self.prepared.rows, self.prepared.options)

    def index_class_weights(self, weights: Mapping[Any, float]) -> dict[int, float]:
        target = self.prepared.target
        if target.multilabel:
            raise InputError("With several targets, model.class_weight can only be balanced.")
        return {
            target.find_class_index(label, "model.class_weight"): weight
            for label, weight in weights.items()
        }

    @property
    def source_rows(self) -> SourceRows:
        prepared, has_trials = self.prepared, self.prepared.target.trials is not None
        return SourceRows(prepared.encoder, prepared.rows, prepared.row_locations, has_trials)

    def get_inference_arguments(self, options: InferenceOptions) -> dict[str, Any]:
        prepared = self.prepared
        notes = list(prepared.missing_notes)
        if prepared.excluded_row_count:
            notes.append(
                f"Subpopulation {quote_value(prepared.options.subpopulation)}: the fit excludes "
                f"{format_count(prepared.excluded_row_count, 'row')}, which the design includes."
            )
        if prepared.held_out_row_count:
            held_out = {"test": prepared.test, "validation": prepared.validation}
            keys = [f"data.{name}_size=0" for name, rows in held_out.items() if rows is not None]
            notes.append(
                "This table is from the training rows only, without the "
                f"{format_count(prepared.held_out_row_count, 'held-out row')}. To use all rows, "
                f"add {' '.join(keys)}, as experiment=inference does."
            )
        return {
            "options": replace(options, weight_type=prepared.options.weight_type),
            "groups": prepared.clusters,
            "strata": prepared.strata,
            "notes": notes,
        }

    def orient_classes(self, head: Head, is_unpenalised: bool) -> tuple[Self, Head]:
        return self, head
