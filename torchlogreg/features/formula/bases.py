"""R's `ns`, `bs`, `poly` and rms's `rcs`, fitted as piecewise polynomials."""

from math import comb
from typing import NamedTuple

import numpy as np

from torchlogreg.features.formula.compiler import BasisCall
from torchlogreg.features.formula.distribution import Distribution

# rms treats a value in this fraction of the rows as a tie that moves the outer knots.
_TIE_FRACTION = 0.05


class BasisError(ValueError):
    """The values or knots do not determine a basis. The message completes "but ..."."""


class Basis(NamedTuple):
    breaks: np.ndarray
    origins: np.ndarray
    # Columns × pieces × powers.
    coefficients: np.ndarray
    # The combination of the columns that is linear in the argument.
    linear_weights: np.ndarray


def fit_basis(call: BasisCall, values: Distribution) -> Basis:
    if call.function == "poly":
        return _fit_orthogonal_polynomials(call.degree, values)
    if call.function == "rcs":
        return _build_restricted_cubic(np.unique(call.knots or _choose_rms_knots(call, values)))
    knots = _choose_knots(call, values)
    basis = _build_b_splines(knots, call.degree)
    return _constrain_to_natural(basis, knots[-1]) if call.function == "ns" else basis


def _fit_orthogonal_polynomials(degree: int, values: Distribution) -> Basis:
    """Run the Stieltjes recurrence. As in R, each column has a sum of squares of 1."""
    if (distinct_count := len(values.list_smallest(degree + 1))) <= degree:
        raise BasisError(f"the degree must be below the {distinct_count} distinct training values.")
    row_count, total = values.reduce_values(lambda x: np.array([len(x), x.sum()]))
    origin, polynomials = total / row_count, np.zeros((degree + 2, degree + 2))
    polynomials[0, 0] = 1

    def sum_squares(x: np.ndarray) -> np.ndarray:
        squares = np.polynomial.polynomial.polyval(x - origin, polynomials[order]) ** 2
        return np.array([squares.sum(), squares @ (x - origin)])

    for order in range(degree + 1):
        with np.errstate(all="ignore"):
            squared_norm, moment = values.reduce_values(sum_squares)
        if not (0 < squared_norm < np.inf and np.isfinite(moment)):
            raise BasisError("its powers overflow. Lower the degree, or use larger units.")
        polynomials[order] /= (norm := np.sqrt(squared_norm))
        current, previous = polynomials[order], polynomials[order - 1] if order else 0
        polynomials[order + 1] = np.roll(current, 1) - moment / squared_norm * current
        polynomials[order + 1] -= norm * previous
    coefficients = polynomials[1:-1, None, :-1]
    return Basis(np.empty(0), np.array([origin]), coefficients, np.eye(degree)[0])


def _choose_knots(call: BasisCall, values: Distribution) -> np.ndarray:
    """Return the boundary and interior knots of `ns` or `bs`, in ascending order."""
    ranks = range(len(values))
    if call.boundary:
        (start, _), (_, stop) = values.find_ranks(call.boundary)
        ranks = range(start, stop)
    if not ranks:
        raise BasisError("no training value lies within its boundary knots.")
    low, high = call.boundary or values.select_ranks([0, len(ranks) - 1])
    if call.knots:
        knots = np.array(call.knots)
    else:
        # The same rounding as R's seq(), since ties with the boundary are tested for equality.
        probabilities = np.arange(1, call.knot_count + 1) * (1 / (call.knot_count + 1))
        knots = values.compute_quantiles(probabilities, ranks)
        if (knots > low).any():
            knots[knots == low] += (knots[knots > low].min() - low) / 8
        if (knots < high).any():
            knots[knots == high] -= (high - knots[knots < high].max()) / 8
    if low == high or not ((low < knots) & (knots < high)).all():
        raise BasisError(
            f"its knots ({', '.join(f'{knot:g}' for knot in knots)}) are not inside the boundary, "
            f"{low:g} to {high:g}. Set them with knots = c(...) and Boundary.knots = c(...)."
        )
    return np.array([low, *np.sort(knots), high])


def _build_b_splines(knots: np.ndarray, degree: int) -> Basis:
    """Run the Cox-de Boor recursion on polynomial coefficients, and omit the first B-spline."""
    origins, padded = np.unique(knots)[:-1], np.pad(knots, degree, "edge")
    splines = np.zeros((len(padded) - 1, len(origins), degree + 1))
    splines[padded.searchsorted(origins, "right") - 1, np.arange(len(origins)), 0] = 1
    for order in range(1, degree + 1):
        starts, widths = padded[:-order], padded[order:] - padded[:-order]
        ramps = np.roll(splines, 1, 2) + (origins - starts[:, None])[..., None] * splines
        ramps /= np.where(widths > 0, widths, 1)[:, None, None]
        splines = ramps[:-1] + splines[1:] - ramps[1:]
    # The Greville abscissae are the B-spline coefficients of the identity.
    abscissae = np.convolve(padded[1:-1] - knots[0], np.ones(degree) / degree, "valid")
    return Basis(origins[1:], origins, splines[1:], abscissae[1:])


def _constrain_to_natural(cubic: Basis, high: float) -> Basis:
    """Project out the second derivatives at both boundaries, and extend linearly beyond them."""
    left = cubic.coefficients[:, 0]
    right = cubic.coefficients[:, -1] @ _shift_cubic(high - cubic.origins[-1])
    curvatures = np.column_stack([left[:, 2], right[:, 2]])
    # Exact zeros, because the sign of a rounding error would choose another reflection than R's.
    curvatures[:-3, 1] = 0
    projection = np.linalg.qr(curvatures, "complete").Q[:, 2:].T
    left, right = (piece[:, None] * [1, 1, 0, 0] for piece in (left, right))
    pieces = np.concatenate([left, cubic.coefficients, right], axis=1)
    breaks = np.append(cubic.origins, high)
    coefficients = np.tensordot(projection, pieces, 1)
    origins = np.append(breaks[0], breaks)
    return Basis(breaks, origins, coefficients, projection @ cubic.linear_weights)


def _shift_cubic(distance: float) -> np.ndarray:
    """Return the matrix whose row p holds the coefficients of (x + distance)^p."""
    return np.array([[comb(p, q) * distance ** max(p - q, 0) for q in range(4)] for p in range(4)])


def _choose_rms_knots(call: BasisCall, values: Distribution) -> np.ndarray:
    """Return the default knots of Hmisc's `rcspline.eval`."""
    count, row_count = call.knot_count, len(values)
    if len(distinct := values.list_smallest(count + 3)) <= count + 2:
        return distinct[1:-1]
    # Every value that is frequent enough to be a tie is among these.
    candidates = np.unique(values.select_ranks(np.linspace(0, row_count - 1, 42)))
    below, through = values.find_ranks(candidates)
    is_tie = (through - below) / row_count >= _TIE_FRACTION
    ranks, first, last = range(row_count), np.empty(0), np.empty(0)
    if is_tie[0] and not is_tie[1:-1].any():
        first = values.select_ranks(through[:1])
        ranks = range(values.find_ranks(first)[1, 0], ranks.stop)
    if is_tie[-1] and not is_tie[1:-1].any():
        last = values.select_ranks(below[-1:] - 1)
        ranks = range(ranks.start, values.find_ranks(last)[0, 0])
    tail = 0.1 if count == 3 else 0.05 if count <= 6 else 0.025
    count -= len(first) + len(last)
    knots = values.compute_quantiles(
        np.linspace(tail if count > 2 else 0.5, 1 - tail, count), ranks
    )
    if len(np.unique(knots)) < min(count, 3):
        knots = values.compute_quantiles(np.linspace(tail, 1 - tail, 2 * count), ranks)
    if 5 <= len(ranks) < 100 and count > 1:
        low, high = values.select_ranks([ranks[4], ranks[-5]])
        knots[0] = knots[0] if len(first) else low
        knots[count - 1] = knots[count - 1] if len(last) else high
    return np.concatenate([first, knots, last])


def _build_restricted_cubic(knots: np.ndarray) -> Basis:
    """Return x and Harrell's truncated cubics, which are divided by the squared knot range."""
    if len(knots) < 3:
        raise BasisError("it has fewer than 3 distinct knots. Give them, as in rcs(x, c(1, 2, 5)).")
    origins = np.append(knots[0], knots)
    cubes = np.zeros((len(knots), len(origins), 4))
    for index, piece in zip(*np.triu_indices(len(knots)), strict=True):
        cubes[index, piece + 1] = _shift_cubic(knots[piece] - knots[index])[3]
    fractions = ((knots[-1] - knots[:-2]) / (knots[-1] - knots[-2]))[:, None, None]
    nonlinear = cubes[:-2] - fractions * cubes[-2] + (fractions - 1) * cubes[-1]
    # These cancel up to rounding, which extrapolation would amplify.
    nonlinear[:, -1, 2:] = 0
    linear = np.column_stack([origins, np.tile([1, 0, 0], (len(origins), 1))])
    coefficients = np.concatenate([[linear], nonlinear / (knots[-1] - knots[0]) ** 2])
    return Basis(knots, origins, coefficients, np.eye(len(knots) - 1)[0])
