"""Scores a file in batches and writes the predictions to a file."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.atomic import write_through
from torchlogreg.data.arrow import from_numpy, from_strings
from torchlogreg.data.batches import concatenate_tables
from torchlogreg.data.column_names import fold_name
from torchlogreg.data.options import ReadOptions
from torchlogreg.data.read import DEFAULT_OPTIONS, read_batches
from torchlogreg.data.table import Table
from torchlogreg.data.writers import open_csv_writer, open_parquet_writer
from torchlogreg.errors import CountedWarning, InputError, InputWarning, merge_warnings
from torchlogreg.features.roles import read_weights
from torchlogreg.features.table_view import TableView
from torchlogreg.features.trials import expand_outcomes
from torchlogreg.metrics.intervals import Sampling
from torchlogreg.metrics.logits import LogitChunk, LogitStream
from torchlogreg.predictor.explanation import Explainer
from torchlogreg.predictor.input_checks import CoverageCheck, check_extra_column
from torchlogreg.predictor.output_checks import check_output
from torchlogreg.predictor.predictor import NO_PROBABILITIES, Predictor, load
from torchlogreg.runtime.disk_cache import DiskStore
from torchlogreg.runtime.partitions import Partitions

# Bounds the memory per batch for a model with many classes.
_MAX_BATCH_LOGITS = 2**22
# Output columns by name.
Columns = dict[str, Any]


@dataclass(frozen=True)
class ScoredRows:
    """The number of `rows` written, and the labelled rows among them for computing metrics.

    The other fields are None if no row has a label. A row of several trials appears twice, as its
    non-events and its events, each with its `weight`. The logits stay on disk until read.
    """

    rows: int
    target: np.ndarray | None = None
    weight: np.ndarray | None = None
    logit_stream: LogitStream | None = None
    sampling: Sampling = Sampling()

    @cached_property
    def logits(self) -> np.ndarray | None:
        stream = self.logit_stream
        return None if stream is None else stream.gather_rows().copy_to_host().logits


class _LabelCollector:
    """Collects label columns and logits, and validates the labels of all batches together."""

    def __init__(self, predictor: Predictor) -> None:
        self.target, self.decimal = predictor.target, predictor.encoder.decimal
        trial_columns = [self.target.trials.column] if self.target.trials else []
        weight_columns = [d.name for d in predictor.encoder.decisions if d.role == "weight"]
        self.weight_columns = [name for name in weight_columns if name not in trial_columns]
        self.group_columns = [d.name for d in predictor.encoder.decisions if d.role == "group"]
        self.column_names = [*self.target.columns, *trial_columns, *self.weight_columns]
        self.column_names += self.group_columns
        self.tables: list[Table] = []
        self.logit_count = predictor.array_head.out_features
        self.logits: Partitions[np.ndarray] = Partitions((), (0,), 0)

    def read(self, batches: Iterable[tuple[Table, np.ndarray]], directory: Path) -> None:
        """Consume `batches`, and write labelled rows' logits to a temporary file in `directory`."""

        def collect_logits() -> Iterator[np.ndarray]:
            for table, logits in batches:
                if len(table) and self.target.is_present(table):
                    self._add_labels(table)
                    yield logits

        store = DiskStore(directory, translates_errors=False)
        values = store.store_values(collect_logits())
        boundaries = list(accumulate(map(len, self.tables), initial=0))
        self.logits = Partitions(values, boundaries, boundaries[-1], store)

    def _add_labels(self, table: Table) -> None:
        view = self.target.schema.align_columns(TableView(table))
        names = filter(view.find_name, self.column_names)
        cells = pa.table({name: view[name].cells.array for name in names})
        numbers = np.arange(len(table)) + 1 if table.row_numbers is None else table.row_numbers
        self.tables.append(Table(cells, source=table.source, row_numbers=numbers))

    def build_result(self, rows: int) -> ScoredRows:
        """Return the result. Invalid labels or weights give a warning and no labelled rows."""
        if not self.tables:
            return ScoredRows(rows)
        try:
            view = TableView(concatenate_tables(self.tables))
            row_indexes, target, weight = self._read_outcomes(view)
        except InputError as error:
            message = f"The predictions are written, but not scored. {error}"
            warnings.warn(message, InputWarning, stacklevel=3)
            return ScoredRows(rows)
        if not len(row_indexes):
            return ScoredRows(rows)

        def build_chunk(pair: tuple[np.ndarray, slice]) -> LogitChunk:
            logits, span = pair
            return LogitChunk(logits, target[span], None if weight is None else weight[span])

        logits = self.logits.take_rows(row_indexes, lambda batch, indexes: batch[indexes])
        chunks = logits.zip(logits.row_slices).map(build_chunk)
        stream = LogitStream.from_chunks(chunks, self.logit_count)
        groups = [
            view[name].codes[row_indexes] for name in self.group_columns if view.find_name(name)
        ]
        sampling = Sampling(
            is_grouped=bool(self.group_columns),
            groups=groups[0] if groups else None,
            weight_type="frequency" if self.target.trials else None,
        )
        return ScoredRows(rows, target, weight, stream, sampling)

    def _read_outcomes(self, view: TableView) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the row index, class index and weight of each labelled outcome."""
        target_column = self.target.columns[0]
        if trials := self.target.trials:
            proportions, counts = trials.read_proportions(view, target_column, self.decimal)
            labelled_rows = np.flatnonzero(~np.isnan(proportions))
            weight = self._read_weights(view.take(labelled_rows))
            counts = counts[labelled_rows] if weight is None else counts[labelled_rows] * weight
            row_indexes, outcome, weight = expand_outcomes(proportions[labelled_rows], counts)
            class_indexes = np.array([self.target.class_indexes[key] for key in "01"])
            return labelled_rows[row_indexes], class_indexes[outcome], weight
        named_target = replace(self.target, schema=replace(self.target.schema, has_header=True))
        target, is_labelled = named_target.encode(view)
        labelled_rows = np.flatnonzero(is_labelled)
        return labelled_rows, target[labelled_rows], self._read_weights(view.take(labelled_rows))

    def _read_weights(self, view: TableView) -> np.ndarray | None:
        names = [name for name in self.weight_columns if view.find_name(name)]
        return read_weights(view[names[0]], self.decimal) if names and len(view) else None


def predict_file(
    predictor: Predictor | str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    keep: Sequence[str] | str = (),
    options: ReadOptions = DEFAULT_OPTIONS,
    explain: int = 0,
    intervals: bool = False,
) -> ScoredRows:
    """Write the `keep` columns, `prediction` and each `p_<label>`, for every row in order.

    `predictor` may be anything that `load` takes. `explain` is the number of source columns to
    list per row, in descending order of their contribution to its log-odds. `intervals` adds
    `p_<label>_low` and `p_<label>_high`.
    """
    predictor = predictor if isinstance(predictor, Predictor) else load(predictor)
    explainer = None if explain == 0 else Explainer(predictor, explain)
    covariance = predictor.require_covariance() if intervals else None
    source, output = Path(input).expanduser(), Path(output).expanduser()
    check_output(output, source, predictor)
    keep = [keep] if isinstance(keep, str) else keep
    if not predictor.probabilistic:
        warnings.warn(
            f"{NO_PROBABILITIES}, so there are no p_ columns.", InputWarning, stacklevel=2
        )
    labels, coverage = _LabelCollector(predictor), CoverageCheck(predictor.encoder)

    def write_batches(write: Callable[[Columns], None]) -> Iterator[tuple[Table, np.ndarray]]:
        reason_count = explainer.reason_count if explainer else 0
        for batch in _read_bounded_batches(predictor, source, options, reason_count):
            view = TableView(batch)
            design, offset = predictor.encoder.transform(view), predictor.encoder.read_offset(view)
            coverage.add(view)
            logits = predictor.compute_design_logits(design, offset)
            predicted = _build_prediction_columns(predictor, logits)
            if covariance:
                limits = covariance.compute_intervals(predictor.array_head.family, design, logits)
                predicted |= _build_interval_columns(predictor.target.labels, limits, predicted)
            if explainer:
                predicted |= explainer.compute_columns(design, offset, logits)
            write(_select_kept_columns(batch, keep, predicted) | predicted)
            yield batch, logits

    writer = open_parquet_writer if output.suffix.lower() == ".parquet" else open_csv_writer
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            write_through(output) as destination,
            writer(destination) as write,
        ):
            warnings.simplefilter("always", InputWarning)
            labels.read(write_batches(write), destination.parent)
            coverage.require_matches()
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror or error}.") from None
    _warn_once_per_column(caught)
    return labels.build_result(coverage.row_count)


def _read_bounded_batches(
    predictor: Predictor, source: Path, options: ReadOptions, reason_count: int
) -> Iterator[Table]:
    """Yield batches of `source` that are small enough for `_MAX_BATCH_LOGITS`."""
    batch_size = max(_MAX_BATCH_LOGITS // (predictor.array_head.out_features + 2 * reason_count), 1)
    checked_source = None
    for batch in read_batches(source, options, predictor.layout):
        if batch.source != checked_source:
            check_extra_column(batch, predictor.target)
            checked_source = batch.source
        if len(batch) <= batch_size:
            yield batch
        else:
            row_chunks = np.array_split(np.arange(len(batch)), len(batch) // batch_size + 1)
            yield from map(batch.take, row_chunks)


def _build_prediction_columns(predictor: Predictor, logits: np.ndarray) -> Columns:
    """Return the `prediction` and probability columns for `logits`."""
    labels = list(map(str, predictor.target.labels))
    texts = from_strings(labels)
    class_indexes = predictor.predict_class_indexes(logits)
    columns: Columns
    if predictor.target.multilabel:
        columns = {"prediction": _join_labels(texts, class_indexes)}
        columns |= {f"prediction_{label}": class_indexes[:, j] for j, label in enumerate(labels)}
    else:
        columns = {"prediction": texts.take(from_numpy(class_indexes))}
    if predictor.probabilistic:
        probabilities = predictor.compute_probabilities(logits)
        columns |= {f"p_{label}": probabilities[:, index] for index, label in enumerate(labels)}
    return columns


def _build_interval_columns(labels: Sequence[Any], limits: np.ndarray, others: Columns) -> Columns:
    columns = {
        f"p_{label}_{side}": values[:, index]
        for index, label in enumerate(labels)
        for side, values in zip(("low", "high"), limits, strict=True)
    }
    if repeated := sorted(columns.keys() & others.keys()):
        raise InputError(
            f"{repeated[0]!r} would name both a probability and a limit. Rename that label, or use "
            "Predictor.predict_intervals."
        )
    return columns


def _join_labels(labels: pa.Array, indicators: np.ndarray) -> pa.Array:
    """Return each row's `labels` for which `indicators` is 1, joined as in `a|c`."""
    starts = np.concatenate([[0], indicators.sum(1).cumsum()]).astype(np.int32)
    chosen = labels.take(from_numpy(indicators.nonzero()[1]))
    label_lists = pa.ListArray.from_arrays(from_numpy(starts), chosen)
    return pc.binary_join(label_lists, from_strings(["|"])[0])


def _select_kept_columns(table: Table, keep: Sequence[str], predicted: Columns) -> Columns:
    """Return the columns of `table` that `keep` names, to be copied to the output."""
    names = table.columns.column_names
    lookup = {fold_name(name): name for name in names} | {name: name for name in names}
    columns = {}
    for requested in map(str, keep):
        name = lookup.get(requested) or lookup.get(fold_name(requested))
        if name is None:
            raise InputError(
                f"keep names {requested!r}, which {table.source} does not have. Its columns are "
                f"{', '.join(map(repr, names[:20]))}{', ...' if len(names) > 20 else ''}."
            )
        if name in predicted:
            raise InputError(f"keep names {name!r}, as does a predicted column. Rename it first.")
        columns[name] = table.columns[name]
    return columns


def _warn_once_per_column(caught: list[warnings.WarningMessage]) -> None:
    """Reissue the warnings `caught` over all batches once per column, with summed counts."""
    counted = (entry.message for entry in caught if isinstance(entry.message, CountedWarning))
    for message in merge_warnings(counted):
        warnings.warn(message, stacklevel=3)
    groups: dict[tuple[Any, ...], list[warnings.WarningMessage]] = {}
    for warning in caught:
        if isinstance(warning.message, CountedWarning):
            continue
        column = re.findall(r"'[^']*'", str(warning.message))[:1]
        groups.setdefault((warning.filename, warning.lineno, *column), []).append(warning)
    for first, *repeats in groups.values():
        suffix = f" That counts one batch of rows; {len(repeats):,} more gave the same warning."
        warnings.warn(f"{first.message}{suffix if repeats else ''}", first.category, stacklevel=3)
