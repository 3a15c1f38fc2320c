"""Terms that cannot change alone: copies, products and powers of other terms.

They are found from the values in a sample of rows, whatever the columns are called. Scale and
origin do not matter, so `(age - 50)² / 100` is a power of `age`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from torchlogreg.features.scaling import find_binary_columns
from torchlogreg.features.terms import Terms
from torchlogreg.features.type_inference.summary_view import sample_indexes
from torchlogreg.inference.likelihood import to_host
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.matrix.design import Design

MAX_TERMS = 256
# The sample has 1/128 of the rows or `_SAMPLE_CELLS` cells, so it costs little beside the fit.
_SAMPLE_CELLS = 2**14
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 512, 8192
_POWER_ROWS = 128
_MAX_SCREENED_PAIRS, _MAX_VERIFIED_PAIRS = 2000, 200
# The share of a term's nonlinear variance that rounding in a file may leave unexplained.
_ROUNDING = 1e-4
# A share of variance below this is floating-point error.
_EPSILON = 1e-10


@dataclass(frozen=True)
class TermSample:
    """A sample of rows of up to `MAX_TERMS` nonconstant terms."""

    terms: Terms
    # The index in `terms` of each column of `values`.
    indexes: np.ndarray
    values: np.ndarray

    @classmethod
    def collect(cls, data: Dataset, terms: Terms) -> "TermSample":
        """Sample the rows of `data`, independently of its partitioning. Collective."""
        row_count = max(len(data) // 128, _SAMPLE_CELLS // max(len(terms), 1), _MIN_SAMPLE_ROWS)
        row_count = min(row_count, _MAX_SAMPLE_ROWS)
        indexes, values = _extract_dense_columns(
            data.gather_rows(sample_indexes(len(data), row_count)).inputs
        )
        # Only terms that repeat a value, such as indicators, need that many rows.
        if not (4 * (values[1:] == values[:-1]).sum(0) > len(values)).any():
            values = values[:: max(1, len(values) // (2 * len(indexes) + _POWER_ROWS // 2))].copy()
        return cls(terms, indexes, values)._drop_rare_terms()

    def select_terms(self, columns: np.ndarray) -> "TermSample":
        """Return the sample of those terms whose index is in `columns`."""
        mask = np.isin(self.indexes, columns)
        return (
            self if mask.all() else TermSample(self.terms, self.indexes[mask], self.values[:, mask])
        )

    def find_copies(self) -> list[dict[int, float]]:
        """Return each set of perfectly correlated terms, with their slopes on the first."""
        correlation, deviation = _compute_correlations(self.values, self.values), self.values.std(0)
        sets = {tuple(np.flatnonzero(row)) for row in correlation**2 > 1 - _EPSILON}
        return [
            {
                int(self.indexes[j]): correlation[js[0], j] * deviation[j] / deviation[js[0]]
                for j in js
            }
            for js in sorted(sets)
            if len(js) > 1
        ]

    def find_products(self) -> list[int]:
        """Return the terms that are products, powers or logarithms of others, and those others.

        If one level of a category is included, all its levels are.
        """
        sample = self._drop_missing_rows()
        # The search needs more rows than columns.
        values = sample.values[:, : max(0, len(sample.values) - 4)]
        indexes, binary = sample.indexes[: values.shape[1]], find_binary_columns(values)
        if values.shape[1] < 2:
            return []
        categories = [
            term.source if is_binary and term.level is not None else ""
            for term, is_binary in zip((self.terms[j] for j in indexes), binary, strict=True)
        ]
        levels = defaultdict(list)
        for column, category in enumerate(categories):
            if category:
                levels[category].append(column)
        # A reference level has no term; the sum of the other levels is its complement.
        sums = {js[0]: values[:, js].sum(1) for js in levels.values() if len(js) > 1}
        sums = {column: total for column, total in sums.items() if np.ptp(total)}
        source_indexes = np.array([*range(len(indexes)), *sums])
        columns = {*np.flatnonzero(~binary)[_find_powers(values[:, ~binary])]}
        for triple in _find_products(np.column_stack([values, *sums.values()])):
            *factors, product = (categories[j] for j in source_indexes[triple])
            # Where one category is nested in another, a level can equal a product by accident.
            if not product or product not in factors:
                columns.update(source_indexes[triple])
        if not columns:
            return []
        involved = {categories[j] for j in columns} - {""}
        all_columns, level_columns = range(len(self.terms)), self.terms.level_columns
        other_levels = (j for source in involved for j in all_columns[level_columns[source]])
        return sorted({*indexes[list(columns)].tolist(), *other_levels})

    def _drop_rare_terms(self) -> "TermSample":
        """Drop the terms that are nearly constant, since they can coincide by chance."""
        values, support = self.values, _get_min_support(len(self.values))
        # If fewer than `support` rows are unusual, the median of twice as many is the usual value.
        head = np.sort(values[: 2 * support + 1], axis=0)
        mask = (values != head[len(head) // 2]).sum(0) >= support
        return TermSample(self.terms, self.indexes[mask], self.values[:, mask])

    def _drop_missing_rows(self) -> "TermSample":
        """Drop rows with imputed values, which hide a power, or with codes such as 9999."""
        indicators = [self.terms[j].is_missing_indicator for j in self.indexes]
        coded = _find_high_codes(self.values) | _find_high_codes(-self.values)
        complete = ~(self.values[:, indicators].any(1) | coded)
        if complete.all() or complete.sum() < 2 * len(self.indexes) + 8:
            return self
        return TermSample(self.terms, self.indexes, self.values[complete])._drop_rare_terms()


def _extract_dense_columns(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Return the indexes and the values of the first dense and the fullest sparse columns."""
    dense = to_host(torch.asarray(design.dense[:, :MAX_TERMS], dtype=torch.float64, device="cpu"))
    indexes = np.arange(dense.shape[1])
    if design.sparse is None:
        return indexes, dense
    stored, counts = np.unique(design.sparse.indices, return_counts=True)
    columns = np.sort(stored[np.argsort(-counts, kind="stable")[: MAX_TERMS - len(indexes)]])
    sparse = design.sparse.to_scipy()[:, columns].toarray()
    return np.append(indexes, design.dense.shape[1] + columns), np.hstack([dense, sparse])


def _find_high_codes(values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows at a column's maximum, where that is far above its other values."""
    low, high = values.min(0), values.max(0)
    is_high = values == high
    second = np.where(is_high, low, values).max(0)
    is_code = (second > low) & (high != 0) & (high - second > 5 * (second - low))
    return is_high[:, is_code].any(1)


def _get_min_support(row_count: int) -> int:
    return min(max(row_count // 40, 2), 6)


def _standardize(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(0)
    return centred / np.sqrt((centred * centred).mean(0))


def _compute_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _standardize(first).T @ _standardize(second) / len(first)


def _find_powers(values: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are a cube, fourth power or logarithm, or its argument."""
    values = values[:: max(1, len(values) // _POWER_ROWS)]
    with np.errstate(all="ignore"):
        squares = values * values
        transforms = np.hstack([values, squares * values, squares * squares, np.log(values)])
        linear, *nonlinear = (1 - _compute_correlations(transforms, values) ** 2).reshape(
            4, *squares.shape[1:] * 2
        )
    related = (linear > _EPSILON) & (np.array(nonlinear) < _ROUNDING * linear).any(0)
    return related.any(0) | related.any(1)


def _find_products(values: np.ndarray) -> Iterator[list[int]]:
    """Yield the indexes of two factors and of a column that is their product."""
    scores = _standardize(values)
    for first, second in _screen_pairs(scores):
        factors = np.column_stack([np.ones(len(scores)), scores[:, first], scores[:, second]])
        product = scores[:, first] * scores[:, second]
        # Without its most extreme rows, since a few rows can agree by chance.
        order = np.argsort(-abs(_compute_residuals(product, factors)))
        rows = order[_get_min_support(len(scores)) - 1 :]
        residuals = _compute_residuals(np.column_stack([scores, product])[rows], factors[rows])
        squares = (residuals * residuals).sum(0)
        nonlinear = squares > _EPSILON * len(rows)
        parallel = (residuals[:, -1] @ residuals) ** 2 > (1 - _ROUNDING) * squares * squares[-1]
        if nonlinear[-1]:
            for derived in np.flatnonzero((nonlinear & parallel)[:-1]).tolist():
                yield [first, second, derived]


def _screen_pairs(scores: np.ndarray) -> np.ndarray:
    """Return the pairs of columns whose product lies in the span of all columns, but not theirs.

    Such a product is orthogonal to every residual r, so the pair has a zero in Xᵀ diag(r) X.
    That tests all pairs in one matrix product.
    """
    row_count, squares = len(scores), scores * scores
    second, third, fourth = (
        left.T @ right / row_count
        for left, right in ((scores, scores), (squares, scores), (squares, squares))
    )
    noise = np.random.default_rng(0).standard_normal((row_count, 3))
    noise -= noise.mean(0)
    ridge = second + _EPSILON * np.eye(len(second))
    noise -= scores @ np.linalg.solve(ridge, scores.T @ noise / row_count)
    outside_span = sum(((scores.T * r) @ scores) ** 2 / (r @ r) for r in noise.T) / 3
    # The variance of each product that its two factors do not explain.
    sine = np.sqrt(np.maximum(1 - second**2, _EPSILON))
    partial = (third.T - second * third) / sine
    nonlinear = fourth - second**2 - third**2 - partial**2
    in_span = (nonlinear > 1e-6 * fourth) & (outside_span < 10 * _ROUNDING * nonlinear)
    left, right = np.argwhere(np.triu(in_span))[:_MAX_SCREENED_PAIRS].T
    # Keep the pairs whose product, given both factors, is collinear with a single column.
    if not len(left):
        return np.empty((0, 2), np.intp)
    pair = left, right, None
    along_right = (second[right] - second[pair] * second[left]) / sine[pair]
    covariance = (scores[:, left] * scores[:, right]).T @ scores / row_count
    covariance -= third[pair] * second[left] + partial[pair] * along_right
    variance = 1 - second[left] ** 2 - along_right**2
    mask = (variance > _EPSILON) & (covariance**2 > 0.99 * variance * nonlinear[pair])
    return np.column_stack([left, right])[mask.any(1)][:_MAX_VERIFIED_PAIRS]


def _compute_residuals(values: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    return values - predictors @ np.linalg.lstsq(predictors, values, rcond=1e-9)[0]
