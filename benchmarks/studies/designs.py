"""Ordinal outcomes, matched sets, surveys and multiple imputation."""

from typing import Any

import numpy as np
import pandas as pd

import torchlogreg
from benchmarks.studies.study import Study

NUMBERS = [f"x{index}" for index in range(1, 7)]
TERMS = " + ".join([*NUMBERS, "smoke", "region"])


def make_covariates(row_count: int, random: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Return six correlated numbers, a 0/1 column and a category, and each row's latent score."""
    numbers = random.normal(size=(row_count, len(NUMBERS)))
    numbers[:, 1:] += 0.5 * numbers[:, :-1]
    smoke, region = random.integers(2, size=row_count), random.integers(4, size=row_count)
    rows = pd.DataFrame(numbers, columns=NUMBERS)
    rows = rows.assign(smoke=smoke, region=np.array(["east", "north", "south", "west"])[region])
    score = numbers @ np.linspace(-0.5, 0.5, len(NUMBERS)) + 0.6 * smoke + 0.2 * region
    return rows, score + random.logistic(size=row_count)


def make_ordinal_rows(row_count: int, random: np.random.Generator) -> pd.DataFrame:
    rows, score = make_covariates(row_count, random)
    return rows.assign(y=np.digitize(score, [-1, 0.5, 2]))


def make_survey_rows(row_count: int, random: np.random.Generator) -> pd.DataFrame:
    rows, score = make_covariates(row_count, random)
    stratum, unit = (random.integers(count, size=row_count) for count in (15, 4))
    weight = random.lognormal(8, 0.5, row_count)
    return rows.assign(stratum=stratum, unit=unit, weight=weight, y=(score > 1) * 1)


def make_matched_rows(row_count: int, random: np.random.Generator) -> pd.DataFrame:
    """Return sets of five rows, of which one or two are cases."""
    rows, score = make_covariates(row_count // 5 * 5, random)
    ranks = (-score).reshape(-1, 5).argsort(1).argsort(1)
    is_case = ranks < random.integers(1, 3, (len(ranks), 1))
    return rows.assign(set=rows.index // 5, y=is_case.ravel() * 1)


def make_incomplete_rows(row_count: int, random: np.random.Generator) -> pd.DataFrame:
    """Two numbers, the 0/1 column and the category each lack a tenth of their cells."""
    rows, score = make_covariates(row_count, random)
    for name in "x1", "x4", "smoke", "region":
        rows[name] = rows[name].mask(random.random(row_count) < 0.1)
    return rows.assign(y=(score > 1) * 1)


def fit_slopes(rows: pd.DataFrame, config: dict[str, Any]) -> np.ndarray:
    """Return the ten slopes, then their standard errors."""
    # R's calls make no likelihood-ratio tests, which take a refit per variable.
    config = {"experiment": "inference", "report.term_tests": "wald"} | config
    result = torchlogreg.train(rows, "y", config=config)
    assert result.inference
    return np.append(result.inference.estimate[0, -10:], result.inference.std_error[0, -10:])


STUDIES = [
    Study(
        "Ordinal (`MASS::polr`)",
        make_ordinal_rows,
        lambda rows: fit_slopes(rows, {"model": "ordinal"}),
        ("MASS",),
        f"coef(summary(polr(factor(y) ~ {TERMS}, rows, Hess = TRUE)))[1:10, 1:2]",
    ),
    Study(
        "Matched sets (`survival::clogit`)",
        make_matched_rows,
        lambda rows: fit_slopes(rows, {"model": "conditional", "data.group": "set"}),
        ("survival",),
        f'coef(summary(clogit(y ~ {TERMS} + strata(set), rows, method = "exact")))[, c(1, 3)]',
    ),
    Study(
        "Survey (`survey::svyglm`)",
        make_survey_rows,
        lambda rows: fit_slopes(
            rows, {"data.weight": "weight", "data.strata": "stratum", "data.group": "unit"}
        ),
        ("survey",),
        "design <- svydesign(~unit, strata = ~stratum, weights = ~weight, data = rows, nest = TRUE)"
        f"\ncoef(summary(svyglm(y ~ {TERMS}, design, family = quasibinomial)))[-1, 1:2]",
    ),
    # Both sides draw at random, so their estimates agree only within the Monte Carlo error.
    Study(
        "5 imputations (`mice`)",
        make_incomplete_rows,
        lambda rows: fit_slopes(rows, {"data.missing": "multiple", "data.imputations": 5}),
        ("mice",),
        "rows$smoke <- factor(rows$smoke)\n"
        "imputed <- mice(rows, m = 5, maxit = 10, printFlag = FALSE, seed = 0)\n"
        f"unlist(summary(pool(with(imputed, glm(y ~ {TERMS}, binomial))))[-1, 2:3])",
    ),
]
