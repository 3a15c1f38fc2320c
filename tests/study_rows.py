"""A simulated study, and statsmodels' fits of it, for the tests by variable."""

import numpy as np
import pandas as pd
import statsmodels.api as sm

import torchlogreg


def simulate_study(row_count=400, seed=0):
    """Return rows with the binary outcome `y` and the three ordered classes `grade`."""
    random = np.random.default_rng(seed)
    age, dose = random.uniform(20, 80, row_count), random.gamma(2, 1, row_count)
    smoke, site = random.integers(2, size=row_count), random.integers(3, size=row_count)
    score = (age - 50) ** 2 / 600 - 0.4 * dose + smoke * (0.3 + 0.4 * site)
    score += random.logistic(size=row_count)
    columns = {"age": age, "dose": dose, "smoke": smoke, "site": np.array([*"abc"])[site]}
    return pd.DataFrame(columns).assign(y=(score > 0) * 1, grade=np.digitize(score, [-0.7, 0.9]))


def train_study(rows, formula, **config):
    """Fit without a penalty. In a keyword, `__` stands for the dot of a config key."""
    settings = {key.replace("__", "."): value for key, value in config.items()}
    return torchlogreg.train(
        rows, config={"experiment": "inference", "data.formula": formula} | settings
    )


def build_columns(rows):
    """Return the design columns of each term that the tests' formulas use."""
    site = np.column_stack([rows.site == "b", rows.site == "c"]) * 1.0
    numbers = {"age": rows.age, "I(age^2)": rows.age**2, "dose": rows.dose, "smoke": rows.smoke}
    numbers |= {"age:smoke": rows.age * rows.smoke, "log(dose)": np.log(rows.dose)}
    columns = {name: np.asarray(values, float)[:, None] for name, values in numbers.items()}
    return columns | {"site": site, "smoke:site": columns["smoke"] * site}


def build_design(rows, terms):
    columns = build_columns(rows)
    return np.hstack([np.ones((len(rows), 1)), *(columns[term] for term in terms)])


def fit_glm(rows, terms, **options):
    model = sm.GLM(rows.y.to_numpy(), build_design(rows, terms), sm.families.Binomial())
    return model.fit(tol=1e-12, **options)


def index_rows(table, *keys):
    """Return the rows of an Arrow `table` by the value of one column, or a tuple of several."""
    rows = table.to_pylist()
    return {tuple(row[key] for key in keys) if keys[1:] else row[keys[0]]: row for row in rows}
