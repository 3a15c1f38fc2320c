"""Format Markdown tables and write them into the pages under docs/."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.cache import ROOT

DOCS_DIRECTORY = ROOT / "docs"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, padded so that its columns align in a terminal."""
    lines = [headings, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def format_seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def format_megabytes(value: float | None) -> str:
    return "" if value is None else f"{value / 1e6:,.0f} MB"


def publish_section(path: Path, name: str, text: str) -> None:
    """Write `text` between the markers for `name`, appending the markers if they are absent."""
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    page = path.read_text("utf-8")
    if start not in page:
        page += f"\n{start}\n{end}\n"
    before, rest = page.split(start)
    _, after = rest.split(end)
    path.write_text(f"{before}{start}\n{text}\n{end}{after}", "utf-8")
