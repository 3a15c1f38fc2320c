"""The results as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import markdown
from benchmarks.features.definition import SIZES, FeatureBenchmark, FeatureResult
from benchmarks.objective import compute_gap

HEADINGS = (
    "Feature",
    "Through",
    "Usual size",
    "Peer",
    "Small",
    "Usual",
    "Tenfold",
    "Growth",
    "Peak memory",
    "Worst gap",
    "Our status",
)


@dataclass(frozen=True)
class ResultPair:
    ours: FeatureResult
    peer: FeatureResult

    @property
    def ratio(self) -> float | None:
        ours, peer = self.ours.seconds, self.peer.seconds
        return peer / ours if ours and peer else None

    @property
    def is_slower(self) -> bool:
        return self.peer.seconds is not None and (self.ratio or 0) < 1

    @property
    def gaps(self) -> tuple[float, float] | None:
        """Our relative gap and the peer's, from the lower of the two objectives."""
        ours, peer = self.ours.objective, self.peer.objective
        if ours is None or peer is None:
            return None
        return compute_gap(ours, min(ours, peer)), compute_gap(peer, min(ours, peer))


def format_results(
    lines: Sequence[tuple[FeatureBenchmark, dict[str, ResultPair]]], factor: float
) -> str:
    slower = [
        f"{row.name} ({', '.join(sizes)})"
        for row, pairs in lines
        if (sizes := [size for size in SIZES if size in pairs and pairs[size].is_slower])
    ]
    cells = [_format_cells(row, pairs, factor) for row, pairs in lines]
    table = markdown.format_table(HEADINGS, cells)
    return f"{table}\n\nBehind the peer: {'; '.join(slower) or 'none'}."


def format_progress(row: FeatureBenchmark, count: int, pair: ResultPair) -> str:
    """Return one line for one size, with details that the table omits."""
    remarks = [
        _format_times(pair),
        _format_memory(pair),
        _format_gaps([pair]),
        pair.ours.status,
        pair.peer.status,
    ]
    if pair.peer.tolerance:
        remarks.append(f"peer's tolerance {pair.peer.tolerance:.0e}")
    return f"{row.name:<32}{count:>10,}  {'; '.join(filter(None, remarks))}"


def _format_cells(row: FeatureBenchmark, pairs: dict[str, ResultPair], factor: float) -> list[str]:
    finished = [pairs[size] for size in SIZES if size in pairs and pairs[size].ours.seconds]
    statuses = dict.fromkeys(pair.ours.status for pair in finished if pair.ours.status)
    usual_count, tenfold = (
        pairs[size].ours.seconds if size in pairs else None for size in SIZES[1:]
    )
    return [
        row.name,
        row.interface,
        f"{row.get_count('usual', factor):,} {row.shape}",
        row.peer.name if row.peer else "none",
        *(_format_times(pairs[size]) if size in pairs else "" for size in SIZES),
        f"{tenfold / usual_count:.1f}x" if usual_count and tenfold else "",
        ", ".join(_format_memory(pairs[size]) for size in SIZES[1:] if size in pairs),
        _format_gaps(list(pairs.values())),
        ", ".join(statuses),
    ]


def _format_times(pair: ResultPair) -> str:
    implementations = [
        implementation
        for implementation in (pair.ours, pair.peer)
        if implementation.failure != "none"
    ]
    text = " / ".join(
        implementation.failure or markdown.format_seconds(implementation.seconds)
        for implementation in implementations
    )
    if pair.ratio:
        text += f" = {pair.ratio:.{1 if pair.ratio >= 1 else 2}f}x"
    return f"**{text}**" if pair.is_slower else text


def _format_memory(pair: ResultPair) -> str:
    peaks = pair.ours.peak_bytes, pair.peer.peak_bytes
    return " / ".join("–" if peak is None else f"{peak / 1e6:,.0f}" for peak in peaks) + " MB"


def _format_gaps(pairs: Sequence[ResultPair]) -> str:
    gaps = [pair.gaps for pair in pairs if pair.gaps]
    worst = [max(implementation) for implementation in zip(*gaps, strict=True)]
    return " / ".join(f"{gap:.0e}" if gap > 1e-12 else "0" for gap in worst)
