"""Products, powers and copies among the terms, found from their values."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit
from term_lists import build_terms

from torchlogreg import LogisticRegression
from torchlogreg.inference.related_terms import TermSample
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design

ROW_COUNT = 1500
RANDOM = np.random.default_rng(0)
AGE = RANDOM.uniform(20, 80, ROW_COUNT).round(1)
SMOKE, MALE = RANDOM.integers(2, size=(2, ROW_COUNT))
RACE = RANDOM.integers(3, size=ROW_COUNT)
COLUMNS = {
    "age": AGE,
    "smoke": SMOKE,
    "male": MALE,
    "income": RANDOM.lognormal(10, 1, ROW_COUNT),
    "year": RANDOM.integers(2000, 2010, ROW_COUNT),
    "race[black]": RACE == 1,
    "race[other]": RACE == 2,
}


def collect_sample(columns):
    design = Design(np.column_stack(list(columns.values())).astype(float))
    return TermSample.collect(
        ArrayDataset(design, np.zeros(len(design), int), 2), build_terms(columns)
    )


def find_product_names(columns):
    return {list(columns)[index] for index in collect_sample(columns).find_products()}


@pytest.mark.parametrize(
    ("values", "factors"),
    [
        (AGE**2, ["age"]),
        (((AGE - 50) ** 2 / 100).round(2), ["age"]),
        (AGE**3, ["age"]),
        (COLUMNS["year"] ** 2, ["year"]),
        (np.log(COLUMNS["income"]).round(4), ["income"]),
        (AGE * COLUMNS["income"], ["age", "income"]),
        (SMOKE * COLUMNS["year"], ["smoke", "year"]),
        (SMOKE * AGE, ["smoke", "age"]),
        (SMOKE * (1 - MALE), ["smoke", "male"]),
        ((RACE == 1) * AGE, ["age", "race[black]", "race[other]"]),
        ((RACE == 0) * AGE, ["age", "race[black]", "race[other]"]),
    ],
)
def test_a_derived_column_is_found_with_its_factors(values, factors):
    assert find_product_names(COLUMNS | {"derived": values}) == {"derived", *factors}


@pytest.mark.parametrize(
    "values",
    [
        AGE**2 + RANDOM.normal(0, 30, ROW_COUNT),
        AGE * 12,
        SMOKE * RANDOM.integers(1, 40, ROW_COUNT),
        np.where(RANDOM.random(ROW_COUNT) < 0.02, 999999, AGE),
    ],
)
def test_a_column_that_is_only_correlated_is_no_product(values):
    assert find_product_names(COLUMNS | {"other": values}) == set()


def test_columns_that_share_a_missing_value_code_are_unrelated():
    coded = RANDOM.random(ROW_COUNT) < 0.05
    columns = {name: np.where(coded, 99999999, values) for name, values in COLUMNS.items()}
    assert find_product_names(columns) == set()


def test_a_category_that_is_nested_in_another_is_no_product():
    # As with penguins: Gentoos live on Biscoe only, and Chinstraps elsewhere.
    columns = {"species[adelie]": RACE == 0, "species[gentoo]": RACE == 1}
    assert find_product_names(columns | {"biscoe": (RACE == 1) | (RACE == 0) & SMOKE}) == set()


def test_a_product_with_a_rare_exposure_is_found():
    exposed = np.arange(ROW_COUNT) % 150 == 0
    columns = COLUMNS | {"exposed": exposed, "exposed_age": exposed * AGE}
    assert find_product_names(columns) == {"age", "exposed", "exposed_age"}


def test_a_product_is_found_among_many_continuous_columns():
    columns = {f"x{j}": x for j, x in enumerate(RANDOM.lognormal(size=(100, ROW_COUNT)))}
    columns["product"] = columns["x3"] * columns["x70"]
    assert find_product_names(columns) == {"x3", "x70", "product"}


def test_imputed_rows_do_not_hide_a_power():
    missing = np.arange(ROW_COUNT) % 7 == 0
    columns = {"age[missing]": missing, "male": MALE}
    for name, values in ("age", AGE), ("age2", AGE**2):
        columns[name] = np.where(missing, values[~missing].mean(), values)
    assert find_product_names(columns) == {"age", "age2"}


def test_copies_are_found_with_their_slopes():
    copies = collect_sample(COLUMNS | {"months": AGE * 12, "female": 1 - MALE}).find_copies()
    assert copies == [pytest.approx({0: 1, 7: 12}), pytest.approx({2: 1, 8: -1})]


def test_only_terms_that_change_alone_get_a_marginal_effect():
    X = np.column_stack([AGE, AGE**2, SMOKE, SMOKE * AGE, MALE])
    y = np.random.default_rng(1).random(ROW_COUNT) < expit(MALE - ((AGE - 50) / 20) ** 2)
    summary = LogisticRegression(C=np.inf).fit(X, y).summary()
    effects = np.array(summary.marginal_effects["effect"].to_pylist(), float)
    expected = sm.Logit(y, sm.add_constant(X)).fit(disp=0).get_margeff(dummy=True).margeff
    assert np.isnan(effects[:4]).all() and effects[4] == pytest.approx(expected[4], abs=1e-5)
    assert "No marginal effects for 'x0', 'x1', 'x2', 'x3'" in repr(summary)
