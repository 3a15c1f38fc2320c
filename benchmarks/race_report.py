"""The race's results as tables and a chart."""

from pathlib import Path
from statistics import geometric_mean

from benchmarks.libraries import PEERS
from benchmarks.markdown import format_megabytes, format_seconds, format_table
from benchmarks.objective import compute_gap
from benchmarks.race import INITIAL_TIMEOUT, PeerResult, RaceResult
from benchmarks.tolerance_search import get_tolerance

LEGEND = (
    "A peer's cell gives its time, tolerance and threads. `>` marks a peer that was stopped, "
    "at about twice the fastest peer's time (sooner where that is over 2 s), "
    f"or after {INITIAL_TIMEOUT:g} s, short of the gap. "
    "lbfgs, newton-cg, newton-cholesky and saga are scikit-learn's; intelex's tolerance is per row."
)


def format_speed_table(results: list[RaceResult]) -> str:
    headings = "Workload", "Shape", "torchlogreg", "Gap", "Fastest peer", "Its time", "Speed-up"
    rows = [
        (
            result.case.name,
            result.shape,
            format_seconds(result.ours.seconds) if result.ours.objective else "did not finish",
            _format_gap(result),
            result.fastest_peer or "none in time",
            format_seconds(result.fastest_peer_seconds) if result.fastest_peer else "",
            f"**{_format_bound_prefix(result)}{result.speedup:.1f}x**"
            if result.speedup
            else "none",
        )
        for result in results
    ]
    # A mean over only the workloads that went well would be biased upwards.
    if len(results) > 1 and all(result.speedup for result in results):
        mean = geometric_mean(result.speedup for result in results)
        rows.append(
            (
                "geometric mean",
                *[""] * 5,
                f"**{max(map(_format_bound_prefix, results))}{mean:.1f}x**",
            )
        )
    return format_table(headings, rows)


def format_cost_table(results: list[RaceResult]) -> str:
    headings = "Workload", "Solver", "Passes", "Limit", "Time / limit"
    rows = []
    for result in results:
        ours, (pass_seconds, bound) = result.ours, result.pass_bound
        if ours.objective is None:
            continue
        limit = ours.details["n_passes_"] * pass_seconds
        rows.append(
            (
                result.case.name,
                ours.details["solver_"],
                f"{ours.details['n_passes_']:.1f}",
                f"{format_seconds(limit)} ({bound})",
                f"{ours.seconds / limit:.1f}",
                format_megabytes(ours.extra_bytes)
                + f" ({ours.extra_bytes / result.input_bytes:.2f})",
                format_megabytes(result.peers[result.fastest_peer].extra_bytes)
                if result.fastest_peer
                else "",
            )
        )
    return format_table((*headings, "Extra memory (/ input)", "Fastest peer's"), rows)


def format_peer_table(results: list[RaceResult]) -> str:
    rows = [
        (result.case.name, *(_format_peer_cell(result, result.peers[name]) for name in PEERS))
        for result in results
    ]
    return f"{format_table(('Workload', *PEERS), rows)}\n\n{LEGEND}"


def draw_chart(path: Path, results: list[RaceResult]) -> None:
    from torchlogreg.report.plots.canvas import COLOURS, MUTED_COLOUR, draw_figure

    ranked = sorted(results, key=lambda result: result.speedup or 0)
    with draw_figure(path, (5.6, 0.4 * len(ranked))) as axes:
        ratios = [result.speedup or 0 for result in ranked]
        bars = axes.barh(range(len(ranked)), ratios, 0.66, color=COLOURS[0])
        notes = [
            f"{_format_bound_prefix(result)}{ratio:.1f}x  {result.fastest_peer or ''}"
            if ratio
            else "no result"
            for ratio, result in zip(ratios, ranked, strict=True)
        ]
        axes.bar_label(bars, notes, padding=5)
        axes.axvline(1, c=MUTED_COLOUR, lw=1, ls="--")
        axes.set_yticks(range(len(ranked)), [result.case.name for result in ranked])
        axes.tick_params("y", length=0)
        axes.set_title("Speed-up over the fastest peer, to the same objective")
        axes.set_xlabel("peer's time / torchlogreg's time (dashed: equal)")


def _format_bound_prefix(result: RaceResult) -> str:
    return "" if result.fastest_peer else "> "


def _format_gap(result: RaceResult) -> str:
    if result.ours.objective is None or not result.peers:
        return "unknown"
    value = compute_gap(result.ours.objective, result.best_objective)
    return f"{value:.0e}" + ("" if result.is_within_gap(result.ours.objective) else " (missed)")


def _format_peer_cell(result: RaceResult, peer_result: PeerResult) -> str:
    if peer_result.outcome == "slow":
        return f"> {format_seconds(peer_result.seconds)}"
    if peer_result.objective is None:
        return peer_result.outcome
    if not result.is_within_gap(peer_result.objective):
        return f"stops at gap {compute_gap(peer_result.objective, result.best_objective):.0e}"
    tolerance = get_tolerance(peer_result.level)
    return f"{format_seconds(peer_result.seconds)} ({tolerance:.0e}, {peer_result.threads})"
