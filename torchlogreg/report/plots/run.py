"""The choice of plots for a run. matplotlib is imported only by the process that draws them."""

from collections.abc import Iterator
from pathlib import Path

from torchlogreg.report.content import ReportContent
from torchlogreg.report.plots.worker import PlotTask, draw_concurrently
from torchlogreg.report.run_files import ReportData


def write_plots(directory: Path, content: ReportContent, data: ReportData, html: bool) -> None:
    """Write the plots. With `html`, the page's templates compile while the worker draws."""
    with draw_concurrently(list(_list_worker_tasks(directory, content, data))):
        if html:
            from torchlogreg.report.page.rendering import compile_templates

            compile_templates("run.html", "base.html", "macros.html", "effects.html")
        # The arguments of these plots need torch.
        if content.selection:
            from torchlogreg.report.plots.path import plot_search

            plot_search(directory, content.selection, content.prepared.target.labels)
        if data.points:
            from torchlogreg.report.plots.boundary import plot_boundary

            plot_boundary(directory / "boundary.png", content, data.points)


def _list_worker_tasks(
    directory: Path, content: ReportContent, data: ReportData
) -> Iterator[PlotTask]:
    target, fit = content.prepared.target, content.fit
    yield PlotTask("loss", "plot_loss", (directory / "loss.png", fit.history, fit.unit))
    if not data.evaluations:
        return
    *_, (split, evaluation) = data.evaluations.items()
    if data.confusion:
        arguments = directory / "confusion.png", data.confusion, target.labels, split
        yield PlotTask("evaluation", "plot_confusion", arguments)
    for name in "roc", "precision_recall", *["calibration"] * content.probabilistic:
        plotter_arguments = evaluation, target.labels, target.multilabel, split
        yield PlotTask("evaluation", "plot_curve", (directory, name, *plotter_arguments))
