"""The HTML page of a sweep."""

import os
from pathlib import Path
from urllib.parse import quote

from torchlogreg.formatting import format_count
from torchlogreg.report.formatting import METRIC_NAMES, format_number, format_text
from torchlogreg.report.leaderboard import JobResult, Leaderboard
from torchlogreg.report.page.rendering import (
    PAGE,
    HtmlCell,
    HtmlTable,
    load_plots,
    make_numeric_cell,
    write_page,
)

MAX_JOBS = 500
MAX_FAILURES = 20
PLOTS = {
    "leaderboard": "The jobs in the order of their rank.",
    "loss": "Each job's loss on its training rows.",
}


def write_sweep_page(directory: Path, board: Leaderboard, command: str) -> None:
    jobs = [job for _, job in board.ranked_jobs]
    job_count = sum(len(job.replicates) or 1 for job in jobs)
    write_page(
        directory / PAGE,
        "sweep.html",
        title=f"A sweep of {format_count(job_count, 'job')}",
        board=board,
        measure=METRIC_NAMES[board.metric],
        winners=[(job, _get_link(directory, job)) for job in board.winners[:MAX_FAILURES]],
        failed=[job for job in jobs if job.failure][:MAX_FAILURES],
        table=_build_table(directory, board),
        total=len(jobs),
        plots=load_plots(directory, PLOTS),
        command=command,
    )


def _get_link(directory: Path, job: JobResult) -> str | None:
    page = job.run_directory / PAGE
    return (
        "./" + quote(Path(os.path.relpath(page, directory)).as_posix()) if page.is_file() else None
    )


def _build_table(directory: Path, board: Leaderboard) -> HtmlTable:
    columns = board.select_columns(validation=board.metrics, test=board.metrics[:2])
    headings = [("rank", True), ("job", True)]
    headings += [(format_text(key), False) for key in board.swept_keys]
    headings += [(f"{split} {METRIC_NAMES[metric]}", True) for split, metric in columns]

    def build_row(rank: int | None, job: JobResult) -> list[HtmlCell]:
        seconds = job.get_score("fit", "seconds")
        return [
            make_numeric_cell(rank, str(rank or "")),
            HtmlCell(f"#{job.number}", job.number, _get_link(directory, job)),
            *(_make_choice_cell(job.choices.get(key, "")) for key in board.swept_keys),
            *(make_numeric_cell(job.get_score(*key), job.format_score(*key)) for key in columns),
            make_numeric_cell(seconds, format_number(seconds, 2)),
            HtmlCell(job.outcome.replace(" ", "\N{NO-BREAK SPACE}")),
        ]

    rows = [build_row(*entry) for entry in board.ranked_jobs[:MAX_JOBS]]
    return HtmlTable([*headings, ("seconds", True), ("fit", False)], rows)


def _make_choice_cell(value: object) -> HtmlCell:
    try:
        return make_numeric_cell(float(str(value)), str(value))
    except ValueError:
        return HtmlCell(format_text(value, 80))
