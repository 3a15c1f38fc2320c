"""The bias and coverage of each `data.missing` method, in a seeded simulation."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

import torchlogreg
from benchmarks.markdown import format_table

REPLICATE_COUNT, ROW_COUNT = 500, 600
METHODS = ("impute", "drop", "multiple")
# The exposure has no effect, but it shares the cause `severity` with the outcome.
TRUE_COEFFICIENTS = {"exposed": 0.0, "severity": 1.0, "smoker": 0.7, "site[c]": -0.6}


class Performance(NamedTuple):
    """Each field has an entry per term of `TRUE_COEFFICIENTS`."""

    bias: np.ndarray
    coverage: np.ndarray
    interval_width: np.ndarray


def draw_study(row_count: int, random: np.random.Generator) -> pd.DataFrame:
    """Return rows whose cells are missing at random, given the exposure and the outcome."""
    severity = random.normal(size=row_count)
    exposed = 1.5 * severity + random.logistic(size=row_count) > 0
    smoker = 0.5 * severity + random.logistic(size=row_count) > 0
    site = random.choice(["a", "b", "c"], row_count)
    y = severity + 0.7 * smoker - 0.6 * (site == "c") + random.logistic(size=row_count) > 0.3
    rows = pd.DataFrame({"exposed": exposed * 1, "severity": severity, "smoker": smoker * 1.0})
    rows = rows.assign(site=site, y=y * 1)
    rates = {"severity": np.where(exposed & y, 0.5, 0.2), "smoker": 0.1 + 0.1 * y, "site": 0.1}
    for name, rate in rates.items():
        rows[name] = rows[name].mask(random.random(row_count) < rate)
    return rows


def simulate_method(
    method: str, replicate_count: int, row_count: int, imputations: int | None = None
) -> Performance:
    """All methods get the same replicates."""
    config = {"experiment": "inference", "data.missing": method, "data.imputations": imputations}
    results = []
    for seed in range(replicate_count):
        rows = draw_study(row_count, np.random.default_rng(seed))
        with warnings.catch_warnings(action="ignore"):
            result = torchlogreg.train(rows, "y", config=config | {"trainer.seed": seed})
        table = result.coefficients.to_pandas().set_index("term").loc[list(TRUE_COEFFICIENTS)]
        results.append(table[["coefficient", "ci_low", "ci_high"]].to_numpy().T)
    estimate, low, high = np.stack(results, 1) - list(TRUE_COEFFICIENTS.values())
    return Performance(estimate.mean(0), ((low < 0) & (high > 0)).mean(0), (high - low).mean(0))


def run_benchmark(repeat_count: int, size: float) -> str:
    count, lines = max(2, round(REPLICATE_COUNT * size)), []
    for method in METHODS:
        performance = simulate_method(
            method, count, ROW_COUNT, 10 if method == "multiple" else None
        )
        for term, bias, coverage, width in zip(TRUE_COEFFICIENTS, *performance, strict=True):
            lines.append(
                [f"`{method}`", f"`{term}`", f"{bias:+.3f}", f"{coverage:.1%}", f"{width:.2f}"]
            )
    return format_table(("`data.missing`", "Term", "Bias", "Coverage", "Interval width"), lines)
