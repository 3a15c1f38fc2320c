"""Dense fits of tensors on the device, beside the peers and the memory bandwidth."""

import sys
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from torch import Tensor

from benchmarks.cuda.peers import PEERS
from benchmarks.cuda.timing import measure_seconds
from benchmarks.cuda.workloads import Workload
from benchmarks.markdown import format_seconds, format_table
from torchlogreg import LogisticRegression, LogisticRegressionCV

GAP = 1e-6
PROBE, SMALL_PROBE = Workload(1_000_000, 1024, 100), Workload(50_000, 768, 100)
# The target of each, in seconds on an H100.
TARGETS = {
    PROBE: 0.30,
    SMALL_PROBE: 0.04,
    Workload(20_000_000, 100, 2): 0.06,
    Workload(500_000, 4096, 2): 0.15,
    Workload(2_000_000, 500, 2, l1_ratio=0.5): 0.05,
}
_CROSS_VALIDATION_TARGET, _PREDICTION_TARGET = 0.6, 0.02
_PEER_PASS_LIMITS = 100, 500
_HEADINGS = ["Workload", "One read", "Passes", "Bound", "Ours", "Target", "Gap", *PEERS, "Speed-up"]


def run_race(device: str, size: float) -> str:
    speedups: list[float] = []
    lines = []
    for workload, target in TARGETS.items():
        scaled = replace(workload, row_count=max(int(workload.row_count * size), 1000))
        X, y = scaled.generate_data(device)
        lines.append(_race_workload(scaled, X, y, target, speedups))
        print(*lines[-1], sep="; ", file=sys.stderr)
        lines.extend(_time_other_calls(workload, X, y))
        del X, y
    summary = f"Geometric mean of the speed-ups: {geometric_mean(speedups):.1f}×."
    return f"{format_table(_HEADINGS, lines)}\n\n{summary}"


def _race_workload(
    workload: Workload, X: Tensor, y: Tensor, target: float, speedups: list[float]
) -> list[str]:
    estimator = partial(LogisticRegression, l1_ratio=workload.l1_ratio)
    read_seconds = measure_seconds(X.sum, 9)[0]
    our_seconds, model = measure_seconds(lambda: estimator().fit(X, y), 5)
    models = model, estimator(tol=3e-6).fit(X, y)
    values = [workload.compute_objective(X, y, m.coef_, m.intercept_) for m in models]
    peer_cells, speedup_cell = [""] * len(PEERS), ""
    if not workload.l1_ratio:  # Neither peer has an L1 penalty on a GPU.
        results = [_time_peer(name, workload, X, y, min(values) * (1 + GAP)) for name in PEERS]
        peer_cells = [
            f"{'' if reached else 'over '}{format_seconds(time)}" for time, reached in results
        ]
        speedups.append(min(time for time, _ in results) / our_seconds)
        speedup_cell = f"{speedups[-1]:.1f}×"
    return [
        workload.name,
        format_seconds(read_seconds),
        f"{model.n_passes_:.0f}",
        format_seconds(model.n_passes_ * read_seconds),
        format_seconds(our_seconds),
        format_seconds(target),
        f"{values[0] / min(values) - 1:.0e}",
        *peer_cells,
        speedup_cell,
    ]


def _time_peer(
    name: str, workload: Workload, X: Tensor, y: Tensor, target_objective: float
) -> tuple[float, bool]:
    """Return when the peer first reached `target_objective`, or else when it stopped."""
    run = partial(PEERS[name], X, y, 1 if workload.class_count == 2 else workload.class_count)
    run(2)  # Loads its libraries and kernels.
    for pass_limit in _PEER_PASS_LIMITS:
        iterates = run(pass_limit)
        index = bisect_left(
            iterates,
            True,
            key=lambda point: workload.compute_objective(X, y, *point[1:]) <= target_objective,
        )
        if index < len(iterates):
            return iterates[index].seconds, True
    return iterates[-1].seconds, False


def _time_other_calls(workload: Workload, X: Tensor, y: Tensor) -> Iterator[list[str]]:
    if workload is PROBE:
        name, target = "the same, `predict_proba`", _PREDICTION_TARGET
        call = partial(LogisticRegression().fit(X, y).predict_proba, X)
    elif workload is SMALL_PROBE:
        name, target = "the same, 10 Cs × 5 folds", _CROSS_VALIDATION_TARGET
        call = partial(LogisticRegressionCV(Cs=10, cv=5).fit, X, y)
    else:
        return
    elapsed = format_seconds(measure_seconds(call)[0])
    cells = {"Workload": name, "Ours": elapsed, "Target": format_seconds(target)}
    yield [cells.get(heading, "") for heading in _HEADINGS]
