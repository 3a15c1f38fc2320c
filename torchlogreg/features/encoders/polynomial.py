"""Powers and products of numeric columns, in the order of scikit-learn's PolynomialFeatures."""

from dataclasses import dataclass
from functools import cached_property
from math import comb

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.limits import MAX_POLYNOMIAL_CELLS, MAX_POLYNOMIAL_TERMS


@dataclass(frozen=True)
class Polynomial:
    """The products of degree 2 to `degree` of the dense design columns `input_indexes`.

    `binary` marks the 0/1 inputs, which equal their squares and are not raised to a power.
    """

    degree: int
    input_indexes: list[int]
    binary: list[bool]

    @cached_property
    def factors(self) -> list[tuple[int, ...]]:
        """For each product, the indexes of the dense columns that it multiplies."""
        terms: list[tuple[int, ...]] = []
        previous_degree: list[tuple[int, ...]] = [
            (index,) for index in range(len(self.input_indexes))
        ]
        for _ in range(1, self.degree):
            previous_degree = [
                (*term, index)
                for term in previous_degree
                for index in range(term[-1] + self.binary[term[-1]], len(self.input_indexes))
            ]
            terms += previous_degree
        return [tuple(self.input_indexes[index] for index in term) for term in terms]

    def fill_products(self, dense: np.ndarray) -> None:
        """Compute the products into the last columns of `dense`, from its preceding columns."""
        start = dense.shape[1] - len(self.factors)
        column_indexes: dict[tuple[int, ...], int] = {
            (column,): column for column in self.input_indexes
        }
        column_indexes.update((term, start + index) for index, term in enumerate(self.factors))
        left = np.array([column_indexes[term[:-1]] for term in self.factors], np.intp)
        right = np.array([term[-1] for term in self.factors], np.intp)
        degree_starts = np.searchsorted(
            [len(term) for term in self.factors], range(2, self.degree + 2)
        )
        tile_rows = max(1, 2**17 // max(1, dense.shape[1]))
        try:
            with np.errstate(over="raise"):
                for row in range(0, len(dense), tile_rows):
                    rows = dense[row : row + tile_rows]
                    for span in map(slice, degree_starts, degree_starts[1:]):
                        rows[:, start:][:, span] = rows[:, left[span]] * rows[:, right[span]]
        except FloatingPointError:
            raise InputError(
                f"features.degree={self.degree} overflows on these columns. "
                "Lower it, or give the columns in larger units."
            ) from None


def check_polynomial_size(row_count: int, column_count: int, degree: int) -> None:
    """Raise InputError if the polynomial expansion would exceed the term or cell limit."""
    term_count = comb(column_count + degree, degree) - 1
    if term_count > MAX_POLYNOMIAL_TERMS or term_count * row_count > MAX_POLYNOMIAL_CELLS:
        raise InputError(
            f"features.degree={degree} on {column_count:,} numeric columns makes {term_count:,} "
            f"terms for {row_count:,} rows; the limits are {MAX_POLYNOMIAL_TERMS:,} terms and "
            f"{MAX_POLYNOMIAL_CELLS:,} cells. Lower it, or choose columns with data.features."
        )
