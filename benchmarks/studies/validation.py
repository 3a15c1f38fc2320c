"""The optimism bootstrap. The two sides draw different resamples, so their scores differ."""

import numpy as np
import pandas as pd

import torchlogreg
from benchmarks.studies.designs import TERMS, make_covariates
from benchmarks.studies.study import Study

# Fewer resamples on many rows keep R within its time limit.
RESAMPLE_COUNTS, MAX_SMALL_ROWS = (200, 10), 10_000


def make_binary_rows(row_count: int, random: np.random.Generator) -> pd.DataFrame:
    rows, score = make_covariates(row_count, random)
    return rows.assign(y=(score > 1) * 1)


def correct_scores(rows: pd.DataFrame) -> list[float]:
    count = RESAMPLE_COUNTS[len(rows) > MAX_SMALL_ROWS]
    config = {"experiment": "inference", "report.bootstrap_resamples": count}
    corrected = torchlogreg.train(rows, "y", config=config).metrics["bootstrap"]
    return [corrected[name] for name in ("roc_auc", "calibration_slope", "brier")]


STUDIES = [
    Study(
        "Optimism bootstrap (`rms::validate`)",
        make_binary_rows,
        correct_scores,
        ("rms",),
        f"count <- c{RESAMPLE_COUNTS}[1 + (nrow(rows) > {MAX_SMALL_ROWS})]\n"
        f"scores <- validate(lrm(y ~ {TERMS}, rows, x = TRUE, y = TRUE), B = count)\n"
        'corrected <- scores[c("Dxy", "Slope", "B"), "index.corrected"]\n'
        "c((1 + corrected[1]) / 2, corrected[2:3])",
    ),
]
