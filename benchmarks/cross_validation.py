"""Cross-validated paths against other libraries, on the same grid and folds.

Each peer gets the loosest tolerance at which every point of the first fold is within a gap of 1e-6,
and the faster of one thread and all.
Our time and scikit-learn's include scoring and the refit; the other peers do not refit.
"""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.features.inputs import generate_numeric
from benchmarks.libraries import CORE_COUNT
from benchmarks.markdown import format_seconds, format_table
from benchmarks.objective import GAP, compute_objective
from benchmarks.path_libraries import (
    FOLD_COUNT,
    L1_PEERS,
    L2_PEERS,
    PathPeer,
    PathResult,
    PathTask,
    run_torchlogreg,
)
from benchmarks.workloads import Problem, generate_problem

# If one fold takes a peer longer than this, its time for all folds is extrapolated.
SLOW_SECONDS = 1.0
LASSO_SHAPES = (600, 30), (200, 5000), (1000, 10_000), (50_000, 100)
STRENGTH_COUNT = 50


def generate_tasks(size: float) -> Iterator[tuple[str, PathTask, list[PathPeer]]]:
    yield (
        "L2, 10 Cs",
        PathTask(*_generate_rows("tall", 0.05 * size), np.logspace(-4, 4, 10), 0.0),
        L2_PEERS,
    )
    for row_count, width in LASSO_SHAPES:
        # `size` scales the longer side, in multiples of the fold count and the group width.
        scaled = max(20, round(size * max(row_count, width) / 5)) * 5
        shape = (row_count, scaled) if width > row_count else (scaled, width)
        yield f"L1, {STRENGTH_COUNT} Cs", _generate_lasso_task(*shape), L1_PEERS


def _generate_rows(name: str, size: float) -> tuple[np.ndarray, np.ndarray]:
    problem = generate_problem(name, size=size)
    rows = len(problem.y) // FOLD_COUNT * FOLD_COUNT
    return np.ascontiguousarray(problem.X[:rows], np.float64), problem.y[:rows]


def _generate_lasso_task(row_count: int, width: int) -> PathTask:
    """Return a task with up to 20 effects, and glmnet's default range of strengths."""
    share = min(0.3, 20 / width)
    task = generate_numeric(
        np.random.default_rng(0),
        row_count,
        width,
        logit_std=3,
        nonzero_share=share,
        scale_decades=0,
    )
    max_strength = np.abs((task.y - task.y.mean()) @ task.X).max() * (FOLD_COUNT - 1) / FOLD_COUNT
    ratios = np.geomspace(1, 1e-2 if width > row_count else 1e-4, STRENGTH_COUNT)
    return PathTask(task.X, task.y, 1 / (max_strength * ratios), 1.0)


def compute_objectives(task: PathTask, paths: np.ndarray) -> np.ndarray:
    """Return the training objective for each fold and C."""
    values = np.empty(paths.shape[:2])
    for fold, (train, _) in enumerate(task.get_splits(len(paths))):
        X, y = task.X[train], task.y[train]
        for index, (C, theta) in enumerate(zip(task.Cs, paths[fold], strict=True)):
            problem = Problem(X, y, C, task.l1_ratio)
            values[fold, index] = compute_objective(problem, theta[None, :-1], theta[-1:])
    return values


def _compute_max_gap(values: np.ndarray, min_objectives: np.ndarray) -> float:
    return max(0.0, float((values / min_objectives[: len(values)] - 1).max()))


@contextmanager
def _enforce_timeout(timeout: float) -> Iterator[None]:
    def raise_timeout(*_) -> None:
        raise TimeoutError

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        yield
    except SystemError as error:  # What an exception inside a call to numba turns into.
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            raise
        raise TimeoutError from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def _time_peer(
    peer: PathPeer, task: PathTask, min_objectives: np.ndarray, repeat_count: int
) -> tuple[float, PathResult] | None:
    """Return the peer's tolerance and fastest run, or None if it timed out."""

    def run(task: PathTask, tol: float, folds: int, threads: int) -> PathResult:
        with threadpool_limits(threads):
            return peer.run(task, tol, folds)

    # Imports and compilation are not timed.
    small = PathTask(task.X[:200, :20].copy(), task.y[:200], np.array([0.1, 1]), task.l1_ratio)
    run(small, 1e-3, 1, 1)

    def time_first_fold(tol: float, thread_counts: list[int]) -> dict[int, PathResult]:
        trials = {}
        for threads in thread_counts:
            timeout = min([peer.timeout_seconds, *(trial[0] for trial in trials.values())])
            with suppress(TimeoutError), _enforce_timeout(timeout):
                trials[threads] = run(task, tol, 1, threads)
        return trials

    thread_counts = sorted({1, CORE_COUNT}) if peer.is_threaded else [CORE_COUNT]
    for tol in peer.tolerances:
        if not (trials := time_first_fold(tol, thread_counts)):
            return None
        threads = min(trials, key=lambda count: trials[count][0])
        if _compute_max_gap(compute_objectives(task, trials[threads][1]), min_objectives) <= GAP:
            break
    if peer.scales_by_fold and trials[threads][0] > SLOW_SECONDS:
        return tol, (FOLD_COUNT * trials[threads][0], trials[threads][1])
    runs = [run(task, tol, FOLD_COUNT, threads)]
    runs += [
        run(task, tol, FOLD_COUNT, threads) for _ in range(repeat_count - 1) if runs[0][0] < 1.5
    ]
    return tol, min(runs, key=lambda run: run[0])


def _compare_libraries(
    task: PathTask, peers: list[PathPeer], repeat_count: int
) -> Iterator[tuple[str, ...]]:
    min_objectives = compute_objectives(task, run_torchlogreg(task, 1e-12, FOLD_COUNT)[1])
    runs = [run_torchlogreg(task, None, FOLD_COUNT) for _ in range(repeat_count + 1)]
    our_result = min(runs[1:], key=lambda run: run[0])
    peer_results = {
        peer.name: _time_peer(peer, task, min_objectives, repeat_count)
        for peer in peers
        if peer.is_installed()
    }
    finished = {"torchlogreg": ("default", our_result)}
    finished |= {name: (f"{race[0]:g}", race[1]) for name, race in peer_results.items() if race}
    values = {name: compute_objectives(task, run[1]) for name, (_, run) in finished.items()}
    for reached in values.values():
        min_objectives[: len(reached)] = np.minimum(min_objectives[: len(reached)], reached)
    timeouts = {peer.name: peer.timeout_seconds for peer in peers}
    for name in "torchlogreg", *timeouts:
        if name in finished:
            tol, (elapsed, paths) = finished[name]
            gap = _compute_max_gap(values[name], min_objectives)
            time = format_seconds(elapsed) + f" ({FOLD_COUNT} × one fold)" * (
                len(paths) < FOLD_COUNT
            )
            yield name, tol, time, f"{gap:.0e}", f"{elapsed / our_result[0]:.1f}x"
        else:
            reason = (
                f"over {timeouts[name]:g} s a fold" if name in peer_results else "not installed"
            )
            yield name, "", reason, "", ""


def run_benchmark(repeat_count: int, size: float) -> str:
    rows = []
    with warnings.catch_warnings(action="ignore"):
        for title, task, peers in generate_tasks(size):
            label = "{}, {:,} × {:,}".format(title, *task.X.shape)
            for index, row in enumerate(_compare_libraries(task, peers, repeat_count)):
                rows.append(("" if index else label, *row))
    headings = f"{FOLD_COUNT} folds", "Library", "Tolerance", "Time", "Worst gap", "Time ÷ ours"
    return format_table(headings, rows)
