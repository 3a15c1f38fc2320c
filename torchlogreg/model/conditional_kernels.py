"""The exact distribution of a group's outcomes, given its number of events.

The outcomes form a Markov chain whose state is the number of events among the remaining rows. With
`e_k` the elementary symmetric polynomial of the later rows' odds, a row in state k is an event with
the logit `x·b - log(e_k / e_(k-1))`. A backward recursion computes these transition logits, and a
forward recursion takes moments over the chain. Both cost events × non-events.

The moments are those of the outcomes minus the observed ones. They keep their relative precision
where the observed outcomes are almost certain, which the detection of separation relies on.
"""

import math

import numpy as np

from torchlogreg.matrix.cpu.compiler import compile_inline, compile_kernel


@compile_inline
def _get_state_range(index: int, size: int, event_count: int) -> tuple[int, int]:
    """Return the lowest and the highest positive state that row `index` of `size` can be in."""
    return max(1, event_count - index), min(event_count, size - index)


@compile_inline
def _count_events(target: np.ndarray) -> int:
    count = 0
    for value in target:
        count += value > 0
    return count


@compile_inline
def _run_backward(
    logits: np.ndarray, target: np.ndarray, ratios: np.ndarray, table: np.ndarray, path: np.ndarray
) -> None:
    """Fill `table` with the odds against an event by row and state, and fill `path`."""
    size, event_count = len(logits), _count_events(target)
    position, observed_state = 0, 0
    for index in range(size - 1, -1, -1):
        lowest, highest = _get_state_range(index, size, event_count)
        observed_state += target[index] > 0
        path[index], previous_softplus = -math.inf, 0.0
        for state in range(lowest, highest + 1):
            if state == size - index:  # Every remaining row is an event.
                logit, odds, softplus, total = math.inf, 0.0, 0.0, logits[index]
            else:
                logit = logits[index] - ratios[state]
                tail = math.exp(-abs(logit))
                odds = tail if logit > 0 else 1 / max(tail, 1e-300)
                log_term = math.log1p(tail)
                softplus = max(logit, 0.0) + log_term
                total = max(logits[index], ratios[state]) + log_term
            ratios[state], previous_softplus = total - previous_softplus, softplus
            table[position + highest - state] = odds
            if state == observed_state:
                path[index] = logit
        position += max(0, highest - lowest + 1)
    # The forward recursion reads the table from its end, which this entry locates.
    ratios[0] = position


@compile_kernel
def compute_moments(
    logits: np.ndarray,
    target: np.ndarray,
    starts: np.ndarray,
    X: np.ndarray,
    states: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    path: np.ndarray,
    residuals: np.ndarray,
    factor: np.ndarray,
) -> None:
    """Fill `path`, `residuals` and `factor`, for the rows' `logits`, `target` and columns `X`.

    The rows are sorted by group, events first, and `starts` holds the groups' boundaries. `path`
    gets each row's logit given the earlier rows' outcomes; their logistic losses add up to the
    conditional loss. `residuals` gets each row's probability of an event minus its target.
    `factor`, initially 0, gets the V for which the Hessian is `XᵀV + VᵀX`; `X` may have no columns.
    `states`, `table` and `sums` are work space.
    """
    width = X.shape[1]
    for group in range(len(starts) - 1):
        start, stop = starts[group], starts[group + 1]
        size, event_count = stop - start, _count_events(target[start:stop])
        _run_backward(logits[start:stop], target[start:stop], states, table, path[start:stop])
        position = int(states[0])
        # From here on, `states` holds each state's probability, and `sums` the expectation of its
        # indicator times the earlier rows' total of (outcome - target) × `X`.
        for state in range(event_count + 1):
            states[state] = state == event_count
            for j in range(width):
                sums[state, j] = 0
        for row in range(start, stop):
            lowest, highest = _get_state_range(row - start, size, event_count)
            residuals[row] = 0
            for state in range(lowest, highest + 1):
                position -= 1
                event = 1 / (1 + table[position])
                other, mass = table[position] * event, states[state]
                gain, loss = (0.0, other) if target[row] else (event, 0.0)
                states[state] = other * mass
                states[state - 1] += event * mass
                residuals[row] += (gain - loss) * mass
                for j in range(width):
                    total = sums[state, j]
                    factor[row, j] += (gain - loss) * total
                    sums[state, j] = other * total - loss * mass * X[row, j]
                    sums[state - 1, j] += event * total + gain * mass * X[row, j]
        for row in range(start, stop):
            for j in range(width):
                residual = residuals[row]
                factor[row, j] += (abs(residual) * X[row, j] - residual * sums[0, j]) / 2
