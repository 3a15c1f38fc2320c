"""Run one benchmark. At the default seed and size, also write its results into docs/."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from benchmarks import markdown
from benchmarks.features.definition import SIZES
from benchmarks.workloads import WORKLOADS

BENCHMARKS = {
    "race": "every peer on the nine workloads, or on those named (the default)",
    "quick": "only torchlogreg, compared with the last race of the same seed and size",
    "features": "every feature at three sizes, beside its nearest peer",
    "start-up": "--help, and the first runs after an install",
    "scale": "a 5 GB file streamed, and two processes against one",
    "kills": "fifty SIGKILLs at random moments, each resumed and compared bitwise",
    "main-command": "the README's first command as a whole process",
    "small-batches": "the digits_softmax recipe against plain NumPy",
    "big-file": "a 1,000,000-row CSV to a saved model, against pandas and scikit-learn",
    "cross-validation": "cross-validated L2 and L1 paths against their peers",
    "sweep": "a 20-job sweep on digits against one run",
    "inference-table": "the coefficient table on 1,000,000 × 50 against statsmodels",
    "text": "TF-IDF of words and n-grams against TfidfVectorizer",
    "report-cost": "what the plots and the page add to a run",
    "serving": "a process that loads a model and scores a row, against a joblib pipeline",
    "imputation-coverage": "the bias and coverage of each data.missing method, by simulation",
    "studies": "regression tables, designs, imputation and validation against R",
}
# The others go to performance.md.
PAGES = {
    "features": "timings.md",
    "start-up": "timings.md",
    "scale": "scale.md",
    "kills": "resuming.md",
    "imputation-coverage": "designs.md",
}


def main() -> None:
    options = parse_arguments()
    is_default_run = (options.seed, options.size, options.workloads) == (0, 1, [])
    should_publish = is_default_run and options.docs and options.benchmark != "quick"
    if options.benchmark in ("race", "quick"):
        sections = _run_race(options, should_publish)
    elif options.benchmark == "features":
        sections = _run_features(options)
    else:
        sections = {options.benchmark: _run_module(options)}
    page = markdown.DOCS_DIRECTORY / PAGES.get(options.benchmark, "performance.md")
    for name, text in sections.items():
        print(f"\n{text}")
        if should_publish:
            markdown.publish_section(page, name, text)


def _run_race(options: argparse.Namespace, should_publish: bool) -> dict[str, str]:
    from benchmarks import machine, race, race_report
    from benchmarks.cache import Case
    from benchmarks.trials import TrialRunner

    run = race.run_race if options.benchmark == "race" else race.time_torchlogreg
    with TrialRunner() as runner:
        names = options.workloads or WORKLOADS
        results = [run(runner, Case(name, options.seed, options.size)) for name in names]
    sections = {
        "race": race_report.format_speed_table(results),
        "race-costs": race_report.format_cost_table(results),
    }
    if options.benchmark == "race":
        sections |= {
            "race-peers": race_report.format_peer_table(results),
            "machine": machine.describe_machine(),
        }
    if should_publish:
        chart = markdown.DOCS_DIRECTORY / "images" / "race.png"
        chart.parent.mkdir(parents=True, exist_ok=True)
        race_report.draw_chart(chart, results)
        sections["race-chart"] = "![Speed-up on each workload](images/race.png)"
    return sections


def _run_features(options: argparse.Namespace) -> dict[str, str]:
    from benchmarks.features.suite import FeatureSuite, select_benchmarks

    suite, rows = FeatureSuite(options.seed, options.size), select_benchmarks(options.only)
    if options.profile:
        suite.profile(rows, options.profile)
        return {}
    return suite.measure(rows, options.sizes)


def _run_module(options: argparse.Namespace) -> str:
    module = import_module(f"benchmarks.{options.benchmark.replace('-', '_')}")
    return module.run_benchmark(options.repeat_count, options.size)


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    listing = "\n".join(f"  {name:<18}{description}" for name, description in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "benchmarks/run",
        description=f"{__doc__}\n\n{listing}",
        epilog="example: benchmarks/run quick tall probe --size 0.1",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("benchmark", nargs="?", default="race", choices=BENCHMARKS)
    parser.add_argument("workloads", nargs="*", default=[], help=", ".join(WORKLOADS))
    parser.add_argument("--seed", type=int, default=0, help="of the data in race and features")
    parser.add_argument("--size", type=float, default=1.0, help="a factor, such as 0.1 or 10")
    parser.add_argument(
        "--repeats", dest="repeat_count", type=int, default=3, help="of each whole process"
    )
    parser.add_argument("--no-docs", dest="docs", action="store_false", help="only print")
    features = parser.add_argument_group("features")
    features.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="part of a name")
    features.add_argument("--sizes", nargs="+", default=SIZES, choices=SIZES)
    features.add_argument("--profile", choices=SIZES, help="profile torchlogreg at this size")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    if options.size <= 0 or options.repeat_count < 1:
        parser.error("--size and --repeats must be above zero")
    return options


if __name__ == "__main__":
    main()
