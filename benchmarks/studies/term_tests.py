"""A logistic regression with the likelihood-ratio test of each term."""

import numpy as np
import pandas as pd

import torchlogreg
from benchmarks.studies.designs import make_covariates
from benchmarks.studies.study import Study

FORMULA = "y ~ ns(x1, 3) + x2 + x3 + x4 + x5 + x6 + smoke * region"


def make_binary_rows(row_count: int, random: np.random.Generator) -> pd.DataFrame:
    rows, score = make_covariates(row_count, random)
    return rows.assign(y=(score > 1) * 1)


def compute_term_tests(rows: pd.DataFrame) -> list[float]:
    """Return each formula term's chi2. The call also gives marginal effects and diagnostics."""
    result = torchlogreg.train(rows, config={"experiment": "inference", "data.formula": FORMULA})
    assert result.inference
    return [test.chi2 for test in result.inference.term_tests if test.kind == "term"]


STUDIES = [
    Study(
        "Term tests (`glm`, `car::Anova`)",
        make_binary_rows,
        compute_term_tests,
        ("splines", "car"),
        f"fit <- glm({FORMULA}, binomial, rows)\nsummary(fit)\nAnova(fit)[, 1]",
    )
]
