"""Datasets whose inputs are still table columns. Splits and folds are taken from these."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from torchlogreg.features.controls import resolve_controls
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.outliers import fit_robust_scaling
from torchlogreg.features.scaling import fit_scaling, scale_sparse_products
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.summary_view import (
    WeightedView,
    build_summary_view,
    gather_rows,
    sample_for_checks,
    sample_indexes,
)
from torchlogreg.matrix.dataset import ArrayDataset, Dataset, build_dataset
from torchlogreg.matrix.design import Design, Scaling
from torchlogreg.runtime.partitions import Partitions

if TYPE_CHECKING:
    from torchlogreg.features.formula.fitted import FittedFormula

TableDataset = Dataset[TableView]
TablePartition = ArrayDataset[TableView]

# Interaction terms can make a partition much larger than its text, so it is split to this size.
_MAX_ENCODED_CELLS = 2**23


def build_table_dataset(
    partitions: Partitions[TablePartition],
    class_count: int,
    is_multilabel: bool,
    groups: np.ndarray | None,
) -> TableDataset:
    if partitions.is_unpartitioned:
        return replace(partitions.values[0], groups=groups)
    return Dataset(partitions, class_count, is_multilabel, groups)


def fit_encoding(
    rows: TableDataset,
    options: ColumnOptions,
    complete: bool = False,
    template: Encoder | None = None,
    known_bases: "FittedFormula | None" = None,
) -> tuple[Encoder, Dataset, Scaling]:
    """Fit an encoder and a scaling to `rows`, and return them with the encoded rows.

    `complete` means that `rows` is the whole training set, as opposed to a fold.
    """
    summary, weight = summarize_columns(rows, options)
    encoder = Encoder.fit(summary, options, weight, template, known_bases)
    if options.scale == "auto" and options.rules_version > 1:
        views = get_views(rows) if complete else None
        encoder, data, scaling = fit_robust_scaling(encoder, partial(encode_dataset, rows), views)
    else:
        data = encode_dataset(rows, encoder)
        scaling = fit_scaling(data, options.scale, encoder.find_continuous_columns(data))
        scaling = replace(scaling, legacy_basis=options.rules_version == 1)
    if options.scale == "auto" and (formula := encoder.formula):
        mixed = (term for term in formula.interactions if term.numeric_factors)
        scale_sparse_products(scaling, data, [formula.term_columns[term.name] for term in mixed])
    if options.factors or options.bounds:
        constraints = resolve_controls(encoder.terms, options.factors, options.bounds, complete)
        scaling = replace(scaling, constraints=constraints)
    return encoder, data, scaling


def encode_dataset(rows: TableDataset, encoder: Encoder) -> Dataset:
    """Return `rows` with a `Design` as inputs, and with the offset column if there is one."""

    def build_encoded(partition: TablePartition, design: Design) -> ArrayDataset:
        offset = encoder.read_offset(partition.inputs)
        return ArrayDataset(design, partition.target, rows.class_count, partition.weight, offset)

    if isinstance(rows, ArrayDataset):
        return replace(build_encoded(rows, encoder.transform(rows.inputs)), groups=rows.groups)
    encoder.validate_sample(sample_for_checks(get_views(rows)))
    max_rows = max(1, _MAX_ENCODED_CELLS // max(1, encoder.dense_width))

    def encode_chunks() -> Iterator[ArrayDataset]:
        for partition in rows.partitions:
            row_count = len(partition)
            for indexes in np.array_split(np.arange(row_count), -(-row_count // max_rows)):
                chunk = partition if row_count <= max_rows else partition.take(indexes)
                yield build_encoded(chunk, encoder.transform_partition(chunk.inputs))

    store, group = rows.partitions.store, rows.partitions.process_group
    return build_dataset(Partitions.from_iterable(encode_chunks(), store, group))


def summarize_columns(rows: TableDataset, options: ColumnOptions) -> WeightedView:
    """Return the view and the row weights from which column types and statistics are learned."""
    if isinstance(rows, ArrayDataset):
        return rows.inputs, rows.weight
    return build_summary_view(rows.partitions.map(lambda p: (p.inputs, p.weight)), options), None


def draw_table_sample(rows: TableDataset, count: int) -> tuple[TableView, np.ndarray]:
    """Return at most `count` rows in memory, in random order, and their targets."""
    random = np.random.default_rng(0)
    if isinstance(rows, ArrayDataset):
        indexes = random.choice(len(rows), min(len(rows), count), replace=False)
        return rows.inputs.take(indexes), rows.target[indexes]
    indexes = sample_indexes(len(rows), count)
    view = TableView(gather_rows(get_views(rows), indexes))
    target = rows.partitions.take_rows(indexes, lambda p, i: p.target[i]).gather_vector(np.asarray)
    order = random.permutation(len(indexes))
    return view.take(order), target[order]


def get_views(rows: TableDataset) -> Partitions[TableView]:
    return rows.partitions.map(lambda partition: partition.inputs)
