"""Weighted means and variances that merge across partitions."""

from typing import Any, NamedTuple

import numpy as np


class Moments(NamedTuple):
    """The mean and variance of one column (floats) or several (arrays). NaN means not computed."""

    total_weight: Any = 0.0
    mean: Any = np.nan
    variance: Any = np.nan

    @classmethod
    def from_shifted_sums(
        cls, origin: Any, total_weight: Any, sums: Any, squares: Any
    ) -> "Moments":
        """Return the moments from the weighted sums of `x - origin` and of `(x - origin)**2`.

        With a value of the column as `origin`, a timestamp keeps its precision and a constant
        column has a variance of exactly 0.
        """
        shift = sums / total_weight
        return cls(total_weight, origin + shift, np.maximum(squares / total_weight - shift**2, 0))

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of the union of two disjoint sets of rows, which may be empty."""
        if not (self.total_weight and other.total_weight):
            return self if self.total_weight else other
        total_weight = self.total_weight + other.total_weight
        fraction, delta = other.total_weight / total_weight, other.mean - self.mean
        increment = fraction * (other.variance - self.variance + (1 - fraction) * delta**2)
        return Moments(total_weight, self.mean + fraction * delta, self.variance + increment)
