"""Per-row explanations: each source column's contribution to the log-odds.

Contributions are relative to the training mean, but for a sparse matrix relative to zero, so that
only its stored entries contribute.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchlogreg.data.arrow import from_numpy, from_strings
from torchlogreg.errors import InputError
from torchlogreg.features.encoder import MixedDesign
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.predictor.predictor import Predictor

MAX_REASON_COUNT = 1000
_CHUNK_CELLS = 2**20


class _Contrast(NamedTuple):
    """For each row, the output to explain and the baseline output to subtract, if any."""

    outputs: np.ndarray
    baselines: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "_Contrast":
        return _Contrast(
            self.outputs[rows], None if self.baselines is None else self.baselines[rows]
        )

    def select(self, array: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        """Return `array[outputs, *columns]`, minus the same entries of the baselines."""
        values = array[self.outputs, *columns]
        return values if self.baselines is None else values - array[self.baselines, *columns]


class Explainer:
    """Finds the `count` source columns with the largest contributions in each row."""

    def __init__(self, predictor: Predictor, count: int) -> None:
        if type(count) is not int or not 0 < count <= MAX_REASON_COUNT:
            raise InputError(
                "explain is how many columns to name for each row, from 0 to "
                f"{MAX_REASON_COUNT:,}, not {count!r}."
            )
        encoder, self.predictor = predictor.encoder, predictor
        matrix, sources = encoder.matrix_encoder, encoder.terms.sources
        sparse_names = set(matrix.names if matrix and matrix.sparse else ())
        distinct = dict.fromkeys([*sources, *filter(None, [encoder.offset_name])])
        # Sparse matrix columns come last, and are visited only where they have stored entries.
        names = sorted(distinct, key=sparse_names.__contains__)
        indexes = {name: index for index, name in enumerate(names)}
        self.names, self.reason_count = from_strings(names), min(count, len(names))
        self.summed_count = len(names) - len(sparse_names)
        self.term_sources = np.array([indexes[name] for name in sources], np.intp)
        self.offset_index = indexes.get(encoder.offset_name or "")
        weight, bias = predictor.get_weight_and_bias()
        self.weight = np.broadcast_to(weight, (len(bias), encoder.width))
        means = np.zeros(encoder.width) if predictor.means is None else predictor.means
        sums = (np.bincount(self.term_sources, row * means, len(names)) for row in self.weight)
        self.mean_contributions = np.stack([row[: self.summed_count].copy() for row in sums])
        self.base_log_odds = bias + self.mean_contributions.sum(1)
        self.labels = from_strings(list(map(str, predictor.target.labels[-len(bias) :])))

    def compute_columns(
        self, design: Design, offset: np.ndarray | None, logits: np.ndarray
    ) -> dict[str, Any]:
        """Return the output columns. `base_log_odds` plus all contributions equals the log-odds."""
        contrast = self._choose_contrast(logits)
        stored_count = int(np.diff(design.sparse.indptr).max(initial=0)) if design.sparse else 0
        padded_width = design.dense.shape[1] + self.summed_count + stored_count + 1
        step, largest = max(1, _CHUNK_CELLS // padded_width), []
        for start in range(0, max(len(design), 1), step):
            rows = slice(start, start + step)
            chunk_offset = None if offset is None else offset[rows]
            largest.append(self._find_largest(design.take(rows), chunk_offset, contrast.take(rows)))
        sources, values = map(np.concatenate, zip(*largest, strict=True))
        columns: dict[str, Any] = {}
        if logits.shape[1] > 1:
            columns["explained_class"] = self.labels.take(from_numpy(contrast.outputs))
        if contrast.baselines is not None:
            columns["explained_against"] = self.labels.take(from_numpy(contrast.baselines))
        columns["base_log_odds"] = contrast.select(self.base_log_odds)
        for rank in range(self.reason_count):
            # A zero contribution is written as an empty reason.
            value = np.where(values[:, rank] == 0, np.nan, values[:, rank])
            index = np.where(np.isnan(value), np.nan, sources[:, rank])
            columns[f"reason_{rank + 1}"] = self.names.take(from_numpy(index).cast(pa.int64()))
            columns[f"contribution_{rank + 1}"] = value
        return columns

    def _choose_contrast(self, logits: np.ndarray) -> _Contrast:
        """Return each row's highest output, and under softmax the second highest as baseline.

        Only differences between softmax logits are identified, so those two are compared.
        """
        if self.predictor.array_head.family.is_ordered:
            # The logit of the predicted class or a higher one. The lowest class has no such logit.
            return _Contrast(np.maximum(self.predictor.predict_class_indexes(logits) - 1, 0))
        outputs = logits.argmax(1)
        if not self.predictor.array_head.family.is_shift_invariant:
            return _Contrast(outputs)
        others = logits.copy()
        others[np.arange(len(outputs)), outputs] = -np.inf
        return _Contrast(outputs, others.argmax(1))

    def _find_largest(
        self, design: Design, offset: np.ndarray | None, contrast: _Contrast
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the source indexes and values of the largest contributions in each row."""
        rows, dense_width = np.arange(len(design))[:, None], design.dense.shape[1]
        values = -contrast.select(self.mean_contributions)
        dense = design.dense * contrast.select(self.weight[:, :dense_width])
        _scatter_add(values, rows, self.term_sources[:dense_width], dense)
        if offset is not None:
            values[:, self.offset_index] += offset
        mixtures = design.mixtures if isinstance(design, MixedDesign) else ()
        for unseen_rows, start, frequencies in mixtures:
            logits = contrast.select(self.weight[:, start : start + len(frequencies)] @ frequencies)
            values[unseen_rows, self.term_sources[start]] += logits[unseen_rows]
        sources = np.broadcast_to(np.arange(self.summed_count), values.shape)
        if design.sparse:
            sources, values = self._add_sparse(design.sparse, contrast, sources, values)
        keys = -np.abs(values)
        top = keys.argpartition(self.reason_count - 1)[:, : self.reason_count]
        top = np.take_along_axis(top, np.take_along_axis(keys, top, 1).argsort(kind="stable"), 1)
        return np.take_along_axis(sources, top, 1), np.take_along_axis(values, top, 1)

    def _add_sparse(
        self, sparse: Csr, contrast: _Contrast, sources: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add the contributions of the `sparse` columns to `sources` and `values`.

        Levels and tokens are summed into their source column. The entries of a sparse matrix are
        appended, padded with zeros.
        """
        lengths = np.diff(sparse.indptr).astype(np.intp)
        rows = np.arange(len(values)).repeat(lengths)
        columns = sparse.indices.astype(np.intp) + self.predictor.encoder.dense_width
        cells = contrast.take(rows).select(self.weight, columns)
        if sparse.values is not None:
            cells *= sparse.values
        cell_sources = self.term_sources[columns]
        is_summed = cell_sources < self.summed_count
        _scatter_add(values, rows[is_summed], cell_sources[is_summed], cells[is_summed])
        if self.summed_count == len(self.names):
            return sources, values
        shape = len(values), max(int(lengths.max(initial=0)), self.reason_count)
        indexes = rows, np.arange(len(rows)) - sparse.indptr.astype(np.intp)[rows]
        extra_sources, extra_values = np.zeros(shape, np.intp), np.zeros(shape)
        extra_sources[indexes], extra_values[indexes] = cell_sources, np.where(is_summed, 0, cells)
        return np.hstack([sources, extra_sources]), np.hstack([values, extra_values])


def _scatter_add(out: np.ndarray, rows: np.ndarray, columns: np.ndarray, cells: np.ndarray) -> None:
    """Add `cells` to `out[rows, columns]`, summing those with equal indexes."""
    flat_indexes = (rows * out.shape[1] + columns).ravel()
    out += np.bincount(flat_indexes, cells.ravel(), out.size).reshape(out.shape)
