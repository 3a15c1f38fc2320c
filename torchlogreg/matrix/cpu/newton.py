"""Proximal Newton's method for the cross-entropy, along a whole path of strengths in one call.

Each quadratic model is minimized by coordinate descent, which finds the weights at zero or at a
bound, and by conjugate gradients (CG) on the others. CG is preconditioned by the diagonal, or by a
Cholesky factor per output once the iterations that a factor would save have cost as much as it.
Both methods center each column on its curvature-weighted mean, which decouples the intercept.
"""

import math
from typing import NamedTuple

import numpy as np

from torchlogreg.matrix.cpu.buffers import Array
from torchlogreg.matrix.cpu.columns import (
    LANES,
    MIN_PIVOT,
    Columns,
    combine,
    dot,
    factor_cholesky,
    multiply,
    multiply_transposed,
    sum_powers,
)
from torchlogreg.matrix.cpu.compiler import compile_compact_kernel, compile_function
from torchlogreg.matrix.cpu.coordinate_descent import minimize_coordinate, solve_cholesky
from torchlogreg.matrix.cpu.losses import SIGMOID, differentiate_binary, differentiate_softmax
from torchlogreg.matrix.cpu.simd import fill, load, store, sum_lanes, where

_MAX_ROUNDS, _MAX_SWEEPS, _MAX_ITERATIONS, _MAX_BLOCKED = 40, 10, 300, 8
# The curvature changes by at most a factor of exp(x) along a step that changes no logit by more
# than x, so after such a step the Newton decrement is reliable despite outliers or separation.
_MAX_FINAL_LOGIT_CHANGE = 0.25
# A weight at zero is a candidate if its gradient exceeds this fraction of its L1 strength.
_CANDIDATE_FRACTION = 0.9
# The entries of `Solve.counters`: the Hessian products since the last factorization beyond one per
# solve, the cells read, the largest CG step length, and the smallest relative pivot.
EXCESS_PRODUCTS, CELL_COUNT, _MAX_LENGTH, _SMALLEST_PIVOT = range(4)


class RowVectors(NamedTuple):
    """Outputs × rows. The first three are the loss kernels' workspace."""

    target: Array
    # 1 × rows, with a sum of 1.
    weight: Array
    # The derivatives of the loss after an evaluation.
    logits: Array
    offset: Array
    current: Array
    curvature: Array
    probability: Array
    # The change of the logits from `theta` to `end`, and along the CG direction.
    change: Array
    search: Array
    product: Array


class ParameterVectors(NamedTuple):
    """Outputs × parameters. `lower`, `upper` and `theta` are inputs."""

    theta: Array
    lower: Array
    upper: Array
    # The solution at the previous strength.
    previous: Array
    l1: Array
    l2: Array
    # Of the loss and the L2 term.
    gradient: Array
    is_candidate: Array
    mean: Array
    # Of the centered columns, with the L2 term. `inverse_diagonal` is 0 for a fixed weight.
    diagonal: Array
    inverse_diagonal: Array
    # The minimizer of the quadratic model.
    end: Array
    residual: Array
    preconditioned: Array
    search: Array
    product: Array


class Solve(NamedTuple):
    is_softmax: bool
    has_intercept: bool
    # Whether there is neither an L1 penalty nor a bound.
    is_smooth: bool
    # By output: the indexes of the free weights, and of those in the factor. Each row ends with
    # its count. The last row of `members` lists all columns.
    members: Array
    factor_members: Array
    factors: Array
    factor_vector: Array
    counters: Array


@compile_function
def _multiply_hessian(rows: RowVectors, is_softmax: bool, change: Array) -> None:
    """Write the change of the loss's derivatives for a `change` of logits to `rows.product`."""
    out = rows.product
    for i in range(0, out.shape[1], LANES):
        if is_softmax:
            mean, weight = fill(out, 0), load(rows.weight, 0, i)
            for k in range(len(out)):
                mean += load(rows.probability, k, i) * load(change, k, i)
            for k in range(len(out)):
                store(
                    out, k, i, weight * load(rows.probability, k, i) * (load(change, k, i) - mean)
                )
        else:
            for k in range(len(out)):
                store(out, k, i, load(rows.curvature, k, i) * load(change, k, i))


@compile_function
def _is_free(v: ParameterVectors, k: int, j: int) -> bool:
    value = v.end[k, j]
    return (v.lower[k, j] < value) & (value < v.upper[k, j]) & ((value != 0) | (v.l1[k, j] == 0))


@compile_function
def _get_limit(v: ParameterVectors, k: int, j: int, direction: float) -> float:
    """Return the first bound, or kink of the L1 term, that a weight reaches in `direction`."""
    limit = v.upper[k, j] if direction > 0 else v.lower[k, j]
    crosses_zero = (v.end[k, j] * direction < 0) & (limit * direction > 0)
    return 0.0 if crosses_zero & (v.l1[k, j] > 0) else limit


@compile_function
def _update_curvature(X: Columns, rows: RowVectors, v: ParameterVectors, solve: Solve) -> bool:
    """Set the curvature of the rows and candidates. Return False if a free weight has none."""
    is_regular = True
    for k in range(len(v.theta)):
        totals = fill(v.theta, 0)
        for i in range(0, rows.logits.shape[1], LANES):
            residual, weight = load(rows.logits, k, i), load(rows.weight, 0, i)
            error = where(weight > 0, residual / weight, 0)
            curvature = residual * where(error > 0, 1 - error, -1 - error)
            store(rows.curvature, k, i, curvature)
            store(rows.probability, k, i, error + (load(rows.target, 0, i) == k))
            totals += curvature
        total = sum_lanes(totals)
        v.diagonal[k, -1], inverse_total = total, solve.has_intercept / total
        for j in range(solve.members[-1, -1]):
            if v.is_candidate[k, j]:
                first, second = sum_powers(X, j, rows.curvature, k)
                v.mean[k, j] = first * inverse_total
                diagonal = second - first * v.mean[k, j] + v.l2[k, j]
                floor = 1e-10 * (second + total)
                is_regular &= (diagonal > floor) | ((v.theta[k, j] == 0) & (v.l1[k, j] > 0))
                v.diagonal[k, j] = max(diagonal, floor)
    return is_regular


@compile_function
def _run_sweep(
    X: Columns, rows: RowVectors, v: ParameterVectors, solve: Solve, fixed_only: bool
) -> tuple[float, int]:
    """Run coordinate descent once. Return the decrease, and how many weights it freed or fixed."""
    decrease, switch_count, product, change = 0.0, 0, rows.product, rows.change
    for k in range(len(v.theta)):
        if solve.is_softmax or k == 0:
            _multiply_hessian(rows, solve.is_softmax, change)
        multiply_transposed(X, solve.members[k, :0], product, k, v.product)
        bias_gradient, total = v.gradient[k, -1] + v.product[k, -1], v.diagonal[k, -1]
        for j in range(solve.members[-1, -1]):
            if not v.is_candidate[k, j]:
                continue
            was_free, old = _is_free(v, k, j), v.end[k, j]
            if was_free and fixed_only:
                continue
            gradient = v.gradient[k, j] + v.l2[k, j] * (old - v.theta[k, j])
            gradient += sum_powers(X, j, product, k)[0] - v.mean[k, j] * bias_gradient
            v.end[k, j] = minimize_coordinate(
                old, gradient, v.diagonal[k, j], v.l1[k, j], v.lower[k, j], v.upper[k, j]
            )
            step = v.end[k, j] - old
            if step == 0:
                continue
            decrease += v.diagonal[k, j] * step * step / 2
            switch_count += was_free != _is_free(v, k, j)
            bias_gradient += step * v.mean[k, j] * total
            for entry in range(X.indptr[j], X.indptr[j + 1]):
                row = X.indices[entry]
                change[k, row] += step * X.values[entry]
                product[k, row] += step * X.values[entry] * rows.curvature[k, row]
            for i in range(0, change.shape[1] * (j < len(X.dense)), LANES):
                delta = step * load(X.dense, j, i)
                store(change, k, i, load(change, k, i) + delta)
                store(product, k, i, load(product, k, i) + delta * load(rows.curvature, k, i))
        step = -bias_gradient / total * solve.has_intercept
        v.end[k, -1] += step
        for i in range(0, change.shape[1], LANES):
            store(change, k, i, load(change, k, i) + step)
    return decrease, switch_count


@compile_function
def _shift_classes(v: ParameterVectors, solve: Solve) -> float:
    """Shift each column's softmax weights, if all are free, so as to minimize the penalty.

    The loss is constant along such a shift, so CG would be slow to find it. Return the decrease.
    """
    decrease, class_count = 0.0, len(v.theta)
    for j in range(solve.members[-1, -1]):
        free_count, l1, curvature = 0, v.l1[0, j], class_count * v.l2[0, j]
        for k in range(class_count):
            free_count += _is_free(v, k, j)
        for _ in range(class_count * (free_count == class_count)):
            slope = zero_count = 0.0
            for k in range(class_count):
                weight = v.end[k, j]
                slope += v.l2[k, j] * weight + l1 * (int(weight > 0) - int(weight < 0))
                zero_count += weight == 0
            direction, slope = math.copysign(1.0, -slope), abs(slope) - l1 * zero_count
            if slope <= 1e-12 * l1:
                break
            length = slope / curvature
            for k in range(class_count):
                length = min(length, abs(_get_limit(v, k, j, direction) - v.end[k, j]))
            for k in range(class_count):
                v.end[k, j] = min(
                    max(v.end[k, j] + direction * length, v.lower[k, j]), v.upper[k, j]
                )
            decrease += length * (slope - curvature * length / 2)
            if l1 == 0:
                break
    return decrease


@compile_function
def _select_members(X: Columns, v: ParameterVectors, solve: Solve) -> tuple[float, float]:
    """List the free weights. Return the cells that they read, and their factors' cost in cells."""
    cell_count = cost = 0.0
    for k in range(len(v.theta)):
        count, cells = 0, 0.0
        for j in range(solve.members[-1, -1]):
            v.inverse_diagonal[k, j] = 0
            if v.is_candidate[k, j] and _is_free(v, k, j):
                solve.members[k, count], v.inverse_diagonal[k, j] = j, 1 / v.diagonal[k, j]
                count += 1
                cells += (
                    X.dense.shape[1] if j < len(X.dense) else 4.0 * (X.indptr[j + 1] - X.indptr[j])
                )
        solve.members[k, -1] = count
        cell_count += (
            cells + 4 * X.dense.shape[1] + count * count / 2 * (solve.factor_members[k, -1] > 0)
        )
        cost += count * (cells / 2 + 4 * X.dense.shape[1] + count * count / 3)
        cost += np.inf if count > solve.factors.shape[1] else 0.0
    return cell_count, cost


@compile_function
def _factor_hessian(X: Columns, rows: RowVectors, v: ParameterVectors, solve: Solve) -> None:
    """Factor each output's Hessian block of the centered free columns."""
    for k in range(len(v.theta)):
        members, factor = solve.members[k, : solve.members[k, -1]], solve.factors[k]
        solve.factor_members[k, -1], has_l1 = len(members), False
        for a in range(len(members)):
            j = solve.factor_members[k, a] = members[a]
            v.search[k, j], v.search[k, -1] = 1.0, -v.mean[k, j]
            multiply(X, members[a : a + 1], v.search, k, rows.product)
            for i in range(0, rows.product.shape[1], LANES):
                store(rows.product, k, i, load(rows.product, k, i) * load(rows.curvature, k, i))
            multiply_transposed(X, members[a:], rows.product, k, v.product)
            for b in range(a // LANES * LANES, factor.shape[1]):
                factor[a, b] = v.product[k, members[b]] if a < b < len(members) else 0.0
            factor[a, a] = v.diagonal[k, j]
            has_l1 |= v.l1[k, j] > 0
        pivot = factor_cholesky(factor, len(members))
        # An L1 penalty bounds the weights of collinear columns.
        if not has_l1:
            solve.counters[_SMALLEST_PIVOT] = min(solve.counters[_SMALLEST_PIVOT], pivot)


@compile_function
def _precondition(v: ParameterVectors, solve: Solve) -> float:
    """Set `preconditioned` from `residual`, and return their product."""
    out, vector = v.preconditioned, solve.factor_vector
    for k in range(len(out)):
        bias_residual, size = v.residual[k, -1], solve.factor_members[k, -1]
        for j in range(0, out.shape[1], LANES):
            centered = load(v.residual, k, j) - bias_residual * load(v.mean, k, j)
            store(out, k, j, centered * load(v.inverse_diagonal, k, j))
        for a in range(size):
            j = solve.factor_members[k, a]
            vector[a] = out[k, j] * v.diagonal[k, j]
        solve_cholesky(solve.factors[k], vector[:size])
        for a in range(size):
            j = solve.factor_members[k, a]
            out[k, j] = vector[a] if v.inverse_diagonal[k, j] else 0.0
        shift = dot(v.mean[k : k + 1], out[k : k + 1])
        out[k, -1] = bias_residual / v.diagonal[k, -1] * solve.has_intercept - shift
    # `_shift_classes` has optimized the sum of each column's softmax weights, if all are free.
    for j in range(0, out.shape[1] * solve.is_softmax, LANES):
        total = fill(out, 0)
        for k in range(len(out)):
            total += load(out, k, j)
        for k in range(len(out)):
            total = where(load(v.inverse_diagonal, k, j) > 0, total, 0)
        for k in range(len(out)):
            store(out, k, j, load(out, k, j) - total / len(out))
    if solve.is_softmax:
        total_bias = 0.0
        for k in range(len(out)):
            total_bias += out[k, -1]
        for k in range(len(out)):
            out[k, -1] -= total_bias / len(out)
    return dot(v.residual, out)


@compile_function
def _run_conjugate_gradients(
    X: Columns, rows: RowVectors, v: ParameterVectors, solve: Solve,
    decrease: float, value: float, tolerance: float,
) -> tuple[float, float]:  # fmt: skip
    """Minimize the model over the free weights, within their orthants and bounds.

    Return the model's total `decrease`, and an estimate of the rest, or infinity if unfinished.
    """
    counters, members = solve.counters, solve.members
    decrease += _shift_classes(v, solve) if solve.is_softmax else 0.0
    cell_count, factor_cost = _select_members(X, v, solve)
    combine(v.residual, -1.0, v.gradient, 0.0, v.gradient)
    _multiply_hessian(rows, solve.is_softmax, rows.change)
    for k in range(len(v.theta)):
        if not solve.is_smooth:  # Otherwise `rows.change` is zero.
            multiply_transposed(X, members[k, : members[k, -1]], rows.product, k, v.product)
            v.residual[k, -1] -= v.product[k, -1]
        for j in members[k, : members[k, -1]]:
            ridge = v.l2[k, j] * (v.end[k, j] - v.theta[k, j])
            change = 0.0 if solve.is_smooth else v.product[k, j]
            v.residual[k, j] -= change + ridge + math.copysign(v.l1[k, j], v.end[k, j])
    previous_norm, blocked_count, is_factor_current = np.inf, 0, False
    for iteration in range(_MAX_ITERATIONS):
        if not is_factor_current and 2 * cell_count * counters[EXCESS_PRODUCTS] > factor_cost:
            _factor_hessian(X, rows, v, solve)
            counters[CELL_COUNT] += cell_count
            counters[EXCESS_PRODUCTS], counters[_MAX_LENGTH] = 0.0, 1.0
            previous_norm, is_factor_current = np.inf, True
        norm = _precondition(v, solve)
        # A step length is a lower bound on the inverse of the smallest eigenvalue.
        remainder = norm / 2 * counters[_MAX_LENGTH]
        # Far from the optimum, the model's own error exceeds the remainder.
        if remainder <= max(tolerance, decrease * min(0.03, 3 * decrease / value)):
            return decrease, remainder
        combine(v.search, 1.0, v.preconditioned, norm / previous_norm, v.search)
        for k in range(len(v.theta)):
            multiply(X, members[k, : members[k, -1]], v.search, k, rows.search)
        _multiply_hessian(rows, solve.is_softmax, rows.search)
        for k in range(len(v.theta)):
            multiply_transposed(X, members[k, : members[k, -1]], rows.product, k, v.product)
            for j in range(0, v.product.shape[1], LANES):
                ridge_term = load(v.l2, k, j) * load(v.search, k, j)
                store(v.product, k, j, load(v.product, k, j) + ridge_term)
        counters[CELL_COUNT] += cell_count
        counters[EXCESS_PRODUCTS] += iteration > 0
        curvature = dot(v.search, v.product)
        length, previous_norm = norm / max(curvature, 0.0), norm
        blocked_output, blocked, blocked_limit = 0, -1, 0.0
        for k in range(0 if solve.is_smooth else len(v.theta)):
            for j in members[k, : members[k, -1]]:
                start, direction = v.end[k, j], v.search[k, j]
                limit = _get_limit(v, k, j, direction)
                if abs(limit - start) < length * abs(direction):
                    length = abs((limit - start) / direction)
                    blocked_output, blocked, blocked_limit = k, j, limit
        if not length < np.inf:
            break
        combine(v.end, 1.0, v.end, length, v.search)
        combine(rows.change, 1.0, rows.change, length, rows.search)
        combine(v.residual, 1.0, v.residual, -length, v.product)
        decrease += length * (norm - length * curvature / 2)
        if blocked < 0:
            counters[_MAX_LENGTH] = max(counters[_MAX_LENGTH], length)
            continue
        v.end[blocked_output, blocked], blocked_count = blocked_limit, blocked_count + 1
        if blocked_count == _MAX_BLOCKED:
            break
        cell_count, factor_cost = _select_members(X, v, solve)
        previous_norm, is_factor_current = np.inf, False
    return decrease, np.inf


@compile_function
def _evaluate_objective(
    rows: RowVectors, v: ParameterVectors, is_softmax: bool, length: float
) -> tuple[float, float, float]:
    """Return the objective, loss and accuracy at `length` along the step to `end`."""
    combine(rows.logits, 1.0, rows.current, length, rows.change)
    if is_softmax:
        loss, accuracy = differentiate_softmax(rows, rows.logits.shape[1])
    else:
        has_labels = len(rows.target) < len(rows.logits)
        loss, accuracy = differentiate_binary(SIGMOID, has_labels, rows, rows.logits.shape[1])
    penalty = fill(v.theta, 0)
    for k in range(len(v.theta)):
        for j in range(0, v.theta.shape[1], LANES):
            weight = (1 - length) * load(v.theta, k, j) + length * load(v.end, k, j)
            size = where(weight > 0, weight, 0 - weight)
            penalty += size * (load(v.l1, k, j) + size * load(v.l2, k, j) / 2)
    return loss + sum_lanes(penalty), loss, accuracy


@compile_function
def _update_gradient(
    X: Columns, rows: RowVectors, v: ParameterVectors, solve: Solve, resets_candidates: bool
) -> tuple[float, bool]:
    """Return the largest subgradient, and whether a weight that was no candidate should move."""
    optimality, has_violator, columns = 0.0, False, solve.members[-1, : solve.members[-1, -1]]
    for k in range(len(v.theta)):
        multiply_transposed(X, columns, rows.logits, k, v.gradient)
        optimality = max(optimality, abs(v.gradient[k, -1]) * solve.has_intercept)
        for j in range(len(columns)):
            weight, l1 = v.theta[k, j], v.l1[k, j]
            gradient = v.gradient[k, j] = v.gradient[k, j] + v.l2[k, j] * weight
            up = -gradient - (l1 if weight >= 0 else -l1) if weight < v.upper[k, j] else 0.0
            down = gradient - (l1 if weight <= 0 else -l1) if weight > v.lower[k, j] else 0.0
            optimality = max(optimality, max(up, down))
            has_violator |= (max(up, down) > 0) & (v.is_candidate[k, j] == 0)
            is_candidate = (weight != 0) | (abs(gradient) >= _CANDIDATE_FRACTION * l1)
            is_retained = (v.is_candidate[k, j] != 0) & (not resets_candidates)
            v.is_candidate[k, j] = is_candidate | is_retained
    return optimality, has_violator


@compile_compact_kernel
def solve_path(
    X: Columns, rows: RowVectors, v: ParameterVectors, solve: Solve, penalty: Array,
    strengths: Array, tol: float, max_steps: int, thetas: Array, records: Array, residuals: Array,
) -> int:  # fmt: skip
    """Minimize the loss plus each of `strengths` times the L1 and L2 rows of `penalty`.

    Write the parameters, and the objective, loss, accuracy, optimality and step count, for each
    strength; or for each step, if `thetas` has more entries than `strengths`. `residuals` may be
    empty. Return the number of entries, without those of a fit that did not provably converge.
    """
    counters, records_steps, entry = solve.counters, len(thetas) > len(strengths), 0
    counters[_MAX_LENGTH] = counters[_SMALLEST_PIVOT] = 1.0
    for index in range(len(strengths)):
        # Extrapolate linearly in the logarithm of the strength, if the strengths are close.
        ratio = strengths[index] / strengths[max(index - 1, 0)]
        slope = math.log(ratio) / math.log(
            strengths[max(index - 1, 0)] / strengths[max(index - 2, 0)]
        )
        slope = min(slope, 1.0) if (slope > 0) & (ratio > 0.5) & (ratio < 2) & (index > 1) else 0.0
        for k in range(len(v.theta)):
            for j in range(v.theta.shape[1]):
                l1 = v.l1[k, j] = strengths[index] * penalty[0, j]
                v.l2[k, j], weight = strengths[index] * penalty[1, j], v.theta[k, j]
                guess = weight + slope * (weight - v.previous[k, j])
                guess = 0.0 if (l1 > 0) & (guess * weight <= 0) else guess
                v.previous[k, j] = weight
                v.theta[k, j] = v.end[k, j] = min(max(guess, v.lower[k, j]), v.upper[k, j])
            multiply(X, solve.members[-1, : solve.members[-1, -1]], v.theta, k, rows.current)
        combine(rows.current, 1.0, rows.current, 1.0, rows.offset)
        start_value, decrease, gap, length, step_count = np.inf, np.inf, np.inf, 0.0, 0
        while True:
            value, loss, accuracy = _evaluate_objective(rows, v, solve.is_softmax, length)
            if step_count and not value <= start_value * (1 + 1e-14) - 1e-4 * length * decrease:
                length, gap = length / 3, np.inf
                if length < 1e-6:
                    return 0 if records_steps else entry
                continue
            combine(v.theta, 1 - length, v.theta, length, v.end)
            combine(rows.current, 1.0, rows.current, length, rows.change)
            is_far = decrease > 1e-4 * value
            optimality, has_violator = _update_gradient(X, rows, v, solve, is_far)
            is_converged = gap <= tol * value and not has_violator
            if is_converged or records_steps:
                combine(thetas[entry], 1.0, v.theta, 0.0, v.theta)
                record = records[entry]
                record[0], record[1], record[2] = value, loss, accuracy
                record[3], record[4] = optimality, step_count
                if len(residuals):
                    combine(residuals[entry], 1.0, rows.logits, 0.0, rows.logits)
                entry += 1
            if is_converged:
                break
            is_regular = _update_curvature(X, rows, v, solve) and loss > 1e-7
            if step_count == max_steps or not (
                is_regular and counters[_SMALLEST_PIVOT] > MIN_PIVOT
            ):
                return 0 if records_steps else entry

            combine(v.end, 1.0, v.theta, 0.0, v.theta)
            combine(rows.change, 0.0, rows.current, 0.0, rows.current)
            decrease, remainder, tolerance = 0.0, np.inf, tol * value / 20
            for round_index in range(1 if solve.is_smooth else _MAX_ROUNDS):
                swept, switch_count = 0.0, 0
                for sweep in range(0 if solve.is_smooth else _MAX_SWEEPS):
                    sweep_decrease, switch_count = _run_sweep(X, rows, v, solve, sweep == 0)
                    swept += sweep_decrease
                    is_unfinished = (sweep == 0) & (round_index > 0) & (remainder == np.inf)
                    if switch_count <= 3 and not is_unfinished:
                        break
                decrease += swept
                remainder += swept * counters[_MAX_LENGTH]
                if remainder <= 1.5 * max(tolerance, decrease * min(0.03, 3 * decrease / value)):
                    break
                decrease, remainder = _run_conjugate_gradients(
                    X, rows, v, solve, decrease, value, tolerance
                )
            logit_change = 0.0
            for k in range(len(rows.change)):
                for i in range(rows.change.shape[1]):
                    logit_change = max(
                        logit_change, abs(rows.change[k, i]) * (1 + solve.is_softmax)
                    )
            # The model's error is of third order, so the step leaves at most this gap.
            gap = decrease * logit_change**2 / 2 + 10 * remainder
            gap = gap if logit_change <= _MAX_FINAL_LOGIT_CHANGE else np.inf
            start_value, length, step_count = value, 1.0, step_count + 1
    return entry
