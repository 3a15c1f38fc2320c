"""The datasets that folds are taken from: a fixed design matrix, or a table encoded per fold."""

import operator
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import CategoryEncoder, NumberEncoder, TextEncoder
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_dataset import (
    TableDataset,
    TablePartition,
    encode_dataset,
    fit_encoding,
)
from torchlogreg.features.time_column import read_times
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.design import CoefficientConstraints, Scaling
from torchlogreg.runtime.partitions import Partitions

# An array of row indexes, or for a very large table a function from a partition to a row mask.
RowSelector = Any


class Fold(NamedTuple):
    train: Dataset
    scaling: Scaling | None
    validation: Dataset


@dataclass(frozen=True)
class MatrixFoldSource:
    """Rows of a design matrix that needs no encoder, so a fold is a subset of them."""

    dataset: ArrayDataset
    scaling: Scaling | None = None
    groups: np.ndarray | None = None

    @property
    def partitions(self) -> Partitions[Any]:
        return self.dataset.partitions

    def get_row_order(self) -> np.ndarray:
        """Return the indexes of the rows whose weight is above 0."""
        weight = self.dataset.weight
        return np.arange(len(self.dataset)) if weight is None else np.flatnonzero(weight)

    def read_times(self, column: str | None) -> np.ndarray:
        if column is not None:
            raise InputError("A matrix has no column of times. Put its rows in order of time.")
        return np.arange(len(self.dataset))

    def build_fold(self, train: np.ndarray, validation: np.ndarray) -> Fold:
        return Fold(self.dataset.take(train), self.scaling, self.dataset.take(validation))


@dataclass(frozen=True)
class TableFoldSource:
    """Raw rows. Each fold learns means, levels, vocabularies and scales from its training rows."""

    rows: TableDataset
    options: ColumnOptions

    @cached_property
    def _full_fit(self) -> tuple[Encoder, Dataset, Scaling]:
        # The prepare stage has already issued these warnings.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            return fit_encoding(self.rows, self.options)

    @property
    def encoder(self) -> Encoder:
        return self._full_fit[0]

    @property
    def dataset(self) -> Dataset:
        """All rows, encoded as in the final fit."""
        return self._full_fit[1]

    @property
    def scaling(self) -> Scaling:
        return self._full_fit[2]

    @property
    def groups(self) -> np.ndarray | None:
        return self.rows.groups

    @property
    def partitions(self) -> Partitions[Any]:
        return self.rows.partitions

    def get_row_order(self) -> np.ndarray:
        """Return the row indexes in file order, which the hold-out shuffles in one partition."""
        indexes = self.rows.inputs.rows if isinstance(self.rows, ArrayDataset) else None
        return np.arange(len(self.rows)) if indexes is None else indexes.argsort(kind="stable")

    def read_times(self, column: str | None) -> np.ndarray:
        """Return a number per row that increases with `column`, or else with the file's order."""
        if column is not None:
            # Use the decimal mark and the date order that were inferred from all rows.
            conventions: dict[str, Any] = {
                scalar.option_name: scalar.convention
                for scalar in self._get_encoders(ScalarEncoder)
                if scalar.option_name and scalar.convention is not None
            }
            return read_times(self.rows, column, replace(self.options, **conventions))
        # The two outcomes of a row of trials share its number, and each file counts from 1.
        numbers = self.partitions.gather_vector(lambda partition: partition.inputs.row_numbers)
        order, times = self.get_row_order(), np.empty(len(numbers), np.intp)
        times[order] = np.cumsum(np.diff(numbers[order], prepend=-1) != 0)
        return times

    def build_fold(self, train: RowSelector, validation: RowSelector) -> Fold:
        return self.encode_fold(train, validation)[1]

    def encode_fold(self, train: RowSelector, validation: RowSelector) -> tuple[Encoder, Fold]:
        """Fit an encoder to the `train` rows, and return it with both sets of rows encoded."""
        _, encoder, dataset, scaling = self.refit_encoding(self.select_rows(train))
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            encoded_validation = encode_dataset(self.select_rows(validation), encoder)
        return encoder, Fold(dataset, scaling, encoded_validation)

    def refit_encoding(self, rows: TableDataset) -> tuple[ColumnOptions, Encoder, Dataset, Scaling]:
        """Return the options for a subset of `rows`, and the result of `fit_encoding` on it."""
        # Unseen levels are expected in a fold, and the other warnings have been issued.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            options = self._pin_types(rows)
            return options, *fit_encoding(rows, options, template=self.encoder)

    def select_rows(self, selector: RowSelector) -> TableDataset:
        return self.rows.filter_rows(selector) if callable(selector) else self.rows.take(selector)

    def _get_encoders[T](self, encoder_type: type[T]) -> list[T]:
        return [item for item in self.encoder.column_encoders if isinstance(item, encoder_type)]

    def _pin_types(self, train: TableDataset) -> ColumnOptions:
        """Return options that give each column of `train` the type it has in the final fit.

        Inferred from fewer rows, a category could be typed as a number or an identifier, and the
        fold would then score a different model from the one being tuned.
        """
        incomplete = [item for item in self._get_encoders(ScalarEncoder) if item.missing_count]

        def find_empty(partition: TablePartition) -> np.ndarray:
            masks = (item.find_missing_rows(partition.inputs[item.name]) for item in incomplete)
            return np.array([mask.all() for mask in masks], bool)

        is_empty = train.partitions.map_reduce(find_empty, operator.and_) if incomplete else ()
        excluded = [item.name for item in self.encoder.decisions if item.role == "left out"]
        excluded += [item.name for item in compress(incomplete, is_empty)]
        options = self.options
        return replace(
            options,
            drop=[*options.drop, *excluded],
            numeric=[item.name for item in self._get_encoders(NumberEncoder)],
            categorical=[item.name for item in self._get_encoders(CategoryEncoder)],
            text=[item.name for item in self._get_encoders(TextEncoder)],
            # A fold may lack the reference level, and its choice matters only under bounds.
            reference=options.reference if options.drop_reference and options.bounds else {},
        )


@dataclass(frozen=True, kw_only=True)
class FrameFoldSource(MatrixFoldSource):
    """An estimator's frame: `table` encodes each fold, which keeps the offset of `dataset`."""

    table: TableFoldSource

    def build_fold(self, train: np.ndarray, validation: np.ndarray) -> Fold:
        encoder, fold = self.table.encode_fold(train, validation)

        def attach_offset(encoded: Dataset, rows: np.ndarray) -> ArrayDataset:
            offset = None if self.dataset.offset is None else self.dataset.offset[rows]
            # A frame has one partition, so `sample_rows` holds all its rows.
            return replace(encoded.sample_rows, offset=offset)

        scaling = self._map_scaling(encoder)
        return Fold(
            attach_offset(fold.train, train), scaling, attach_offset(fold.validation, validation)
        )

    def _map_scaling(self, encoder: Encoder) -> Scaling | None:
        """Return `scaling` for the terms of `encoder`. A new term inherits from its column."""
        if self.scaling is None or (constraints := self.scaling.constraints) is None:
            return None
        all_terms = self.table.encoder.terms
        by_term = {term: index for index, term in enumerate(all_terms.names)}
        by_column = {column: index for index, column in enumerate(all_terms.sources)}
        pairs = zip(encoder.terms.names, encoder.terms.sources, strict=True)
        indexes = [by_term.get(term, by_column[column]) for term, column in pairs]
        arrays = constraints.penalty_factors, constraints.lower, constraints.upper
        constraints = CoefficientConstraints(*(array[..., indexes] for array in arrays))
        return replace(Scaling.identity(len(indexes)), constraints=constraints)


FoldSource = MatrixFoldSource | TableFoldSource
