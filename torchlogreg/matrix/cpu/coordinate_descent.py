"""Coordinate descent and active-set steps on an explicit Hessian, under an L1 penalty or bounds."""

import math

from torchlogreg.matrix.cpu.buffers import Array
from torchlogreg.matrix.cpu.compiler import compile_inline, compile_kernel


@compile_inline
def minimize_coordinate(
    value: float, gradient: float, curvature: float, l1: float, lower: float, upper: float
) -> float:
    """Return the value of one weight that minimizes the quadratic, with all others fixed."""
    if curvature <= 0:
        return value
    numerator = curvature * value - gradient
    best = (max(numerator - l1, 0.0) + min(numerator + l1, 0.0)) / curvature
    return min(max(best, lower), upper)


@compile_kernel
def run_coordinate_descent(
    hessian: Array,
    gradient: Array,
    l1: Array,
    bounds: Array,
    point: Array,
    max_sweeps: int,
    tol: float,
) -> int:
    """Improve `point` in place, and update `gradient`, the quadratic's gradient there.

    Stop when a sweep's decrease is at most `tol` times the total. Return the number of sweeps.
    """
    total_decrease = 0.0
    for sweep in range(max_sweeps):
        decrease = 0.0
        for j in range(len(point)):
            curvature, old = hessian[j, j], point[j]
            new = minimize_coordinate(
                old, gradient[j], curvature, l1[j], bounds[0, j], bounds[1, j]
            )
            if new != old:
                point[j], change = new, new - old
                decrease += curvature * change * change / 2
                for i in range(len(point)):
                    gradient[i] += change * hessian[j, i]
        total_decrease += decrease
        if decrease <= tol * total_decrease:
            return sweep + 1
    return max_sweeps


@compile_inline
def solve_cholesky(upper: Array, vector: Array) -> None:
    """Solve `UᵀU x = vector` in place."""
    for j in range(len(vector)):
        vector[j] /= upper[j, j]
        row, tail, value = upper[j, j + 1 :], vector[j + 1 :], vector[j]
        for i in range(len(tail)):
            tail[i] -= value * row[i]
    for j in range(len(vector) - 1, -1, -1):
        row, tail, value = upper[j, j + 1 :], vector[j + 1 :], vector[j]
        for i in range(len(tail)):
            value -= row[i] * tail[i]
        vector[j] = value / upper[j, j]


@compile_inline
def _remove_variable(upper: Array, index: int) -> None:
    """Remove variable `index` from a Cholesky factor with Givens rotations."""
    removed_row = upper[index]
    for j in range(index + 1, len(upper)):
        length = math.hypot(upper[j, j], removed_row[j])
        cosine, sine = upper[j, j] / length, removed_row[j] / length
        row, tail = upper[j, j:], removed_row[j:]
        for i in range(len(row)):
            row[i], tail[i] = cosine * row[i] + sine * tail[i], cosine * tail[i] - sine * row[i]
        removed_row[j] = 0
    for i in range(index):
        upper[i, index] = 0
    upper[index, index] = 1


@compile_kernel
def solve_box_quadratic(
    upper: Array, negative_gradient: Array, point: Array, box: Array, step: Array
) -> None:
    """Move `point` to the minimum of the quadratic with the Hessian `upper.T @ upper`.

    A coordinate that reaches a bound in `box` is fixed there, and the others continue.
    """
    while True:
        for j in range(len(point)):
            step[j] = negative_gradient[j]
        solve_cholesky(upper, step)
        length, blocked = 1.0, -1
        for j in range(len(point)):
            distance = box[int(step[j] > 0), j] - point[j]
            if step[j] != 0 and distance / step[j] < length:
                length, blocked = max(distance / step[j], 0.0), j
        for j in range(len(point)):
            point[j] += length * step[j]
            negative_gradient[j] *= 1 - length
        if blocked < 0:
            return
        point[blocked], negative_gradient[blocked] = box[int(step[blocked] > 0), blocked], 0
        _remove_variable(upper, blocked)
