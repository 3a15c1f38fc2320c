"""What the plots and the page add to a run, as a whole process."""

from benchmarks import process
from benchmarks.markdown import format_seconds, format_table

NO_REPORT = "report.plots=false", "report.html=false"


def _measure_min_seconds(repeat_count: int, *arguments: str) -> float:
    return min(process.measure_training(*arguments)[0].seconds for _ in range(repeat_count))


def run_benchmark(repeat_count: int, size: float) -> str:
    count = max(200, round(50_000 * size))
    binary = "data=make_classification", f"data.n_samples={count}", "data.n_redundant=0"
    runs = {
        "Digits, ten classes": ("data=digits",),
        f"{count:,} x 20, odds ratios": (*binary, "experiment=inference"),
        f"{count:,} x 20, cross-validated": (*binary, "regularization.strength=auto"),
    }
    rows = []
    for name, arguments in runs.items():
        process.measure_training(*arguments)  # Fills the caches of files, fonts and kernels.
        without_report, with_report = (
            _measure_min_seconds(repeat_count, *arguments, *NO_REPORT),
            _measure_min_seconds(repeat_count, *arguments),
        )
        rows.append(
            (
                name,
                format_seconds(without_report),
                format_seconds(with_report),
                f"{with_report - without_report:.2f} s",
            )
        )
    return format_table(("Run", "Without plots and page", "With", "Added"), rows)
