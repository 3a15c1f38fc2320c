"""`data.missing=multiple` against Rubin's rules over statsmodels' fits, and in simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import torchlogreg
from benchmarks.imputation_coverage import draw_study, simulate_method
from torchlogreg.data.frames import from_frame
from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
COUNT = 4
MULTIPLE = {"experiment": "inference", "data.missing": "multiple", "data.imputations": COUNT}
FORMULA = "y ~ exposed * severity + smoker + site"


def make_rows(row_count=300):
    return draw_study(row_count, np.random.default_rng(0))


def list_completed_frames(frame, count=COUNT, **options):
    options = ColumnOptions("y", missing="multiple", drop_reference=True, **options)
    imputations = prepare_data(from_frame(frame), options, SplitOptions(test_size=0)).imputations
    views = (imputations.draw_rows(index).inputs for index in range(count))
    return [
        frame.assign(**{name: frame[name].to_numpy()[rows] for name, rows in v.donor_rows.items()})
        for v in views
    ]


def pool_scalars(estimates, variances, complete_df):
    """Return the estimate, error and degrees of freedom of Barnard and Rubin (1999)."""
    count = len(estimates)
    between = (1 + 1 / count) * np.var(estimates, 0, ddof=1)
    total = np.mean(variances, 0) + between
    old_df = (count - 1) * (total / between) ** 2
    observed_df = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - between / total)
    return np.mean(estimates, 0), np.sqrt(total), old_df * observed_df / (old_df + observed_df)


def test_tables_follow_rubins_rules(tmp_path):
    frame = make_rows()
    config = MULTIPLE | {
        "data.formula": FORMULA,
        "report.exposure": "exposed",
        "report.plots": False,
    }
    result = torchlogreg.train(frame, config=config, output_directory=tmp_path)
    frames = list_completed_frames(frame, formula=FORMULA)
    fits = [smf.logit(FORMULA, rows).fit(disp=0, tol=1e-12) for rows in frames]
    names = [
        name.replace("T.", "").replace("Intercept", "(intercept)") for name in fits[0].params.index
    ]
    estimate, error, df = pool_scalars([f.params for f in fits], [f.bse**2 for f in fits], 300 - 7)
    table = pd.read_csv(tmp_path / "coefficients.csv", index_col="term").loc[names]
    assert table.coefficient.to_numpy() == pytest.approx(estimate, abs=1e-7)
    assert table.std_error.to_numpy() == pytest.approx(error, rel=1e-6)
    assert table.ci_low.to_numpy() == pytest.approx(
        stats.t.ppf(0.025, df, estimate, error), abs=1e-6
    )
    assert "aic" not in result.metrics["inference"]

    details = pd.read_csv(tmp_path / "imputation.csv", index_col="term").loc[names]
    complete = smf.logit(FORMULA, frame.dropna()).fit(disp=0, tol=1e-12)
    assert details.df.to_numpy() == pytest.approx(df, rel=1e-5)
    assert details.complete_case_coefficient.to_numpy() == pytest.approx(complete.params, abs=1e-7)
    assert details.complete_case_std_error.to_numpy() == pytest.approx(complete.bse, rel=1e-6)
    assert "complete cases" in str(result.summary())

    # A test of one coefficient is its t test.
    tests = result.term_tests.to_pandas().set_index("term")
    assert tests.p_value["smoker"] == pytest.approx(table.p_value["smoker"])
    assert tests.p_value["exposed:severity"] == pytest.approx(table.p_value["exposed:severity"])
    slopes = np.array([fit.params[1:3] for fit in fits])
    within = np.mean([fit.cov_params().iloc[1:3, 1:3] for fit in fits], 0)
    ratio = (1 + 1 / COUNT) * np.trace(np.cov(slopes.T) @ np.linalg.inv(within)) / 2
    expected = slopes.mean(0) @ np.linalg.solve(within, slopes.mean(0)) / (1 + ratio)
    assert tests.chi2["site"] == pytest.approx(expected, rel=1e-5)

    risks = [
        fit.predict(rows.assign(exposed=1)).mean() for fit, rows in zip(fits, frames, strict=True)
    ]
    assert result.contrasts["estimate"][1].as_py() == pytest.approx(np.mean(risks))

    row = pd.DataFrame({"exposed": [0], "severity": 2.0, "smoker": 0, "site": "a"})
    gradient = np.array([{"(intercept)": 1, "severity": 2}.get(name, 0) for name in names])
    logits = [gradient @ fit.params for fit in fits]
    logit, error, _ = pool_scalars(logits, [gradient @ f.cov_params() @ gradient for f in fits], 1)
    model = torchlogreg.load(tmp_path)
    assert model.predict_proba(row)[0, 1] == pytest.approx(expit(logit))
    limits = expit(stats.t.interval(0.95, df.min(), logit, error))
    assert np.array(model.predict_intervals(row))[:, 0, 1] == pytest.approx(limits, rel=1e-5)


def test_test_rows_affect_no_imputation():
    frame, split = make_rows(), SplitOptions(test_size=0.3, stratify=False)
    options = ColumnOptions("y", missing="multiple", drop_reference=True)
    prepared = prepare_data(from_frame(frame), options, split, keep_rows=True)
    is_test = ~frame.index.isin(prepared.rows.inputs.rows)
    flipped = frame.assign(y=np.where(is_test, 1 - frame.y, frame.y))
    assert (
        prepare_data(from_frame(flipped), options, split).test.inputs.dense
        == prepared.test.inputs.dense
    ).all()
    config = MULTIPLE | {"data.test_size": 0.3, "data.stratify": False}
    changed = flipped.assign(severity=frame.severity + 5 * is_test)
    first, second = (torchlogreg.train(rows, "y", config=config) for rows in (frame, changed))
    assert first.coefficients.equals(second.coefficients)
    other_seed = torchlogreg.train(frame, "y", config=config | {"trainer.seed": 1})
    assert not first.coefficients.equals(other_seed.coefficients)


@pytest.mark.parametrize("level_count", [3, 160])
def test_imputed_cells_follow_their_predictors(level_count):
    """With 160 levels, discriminant analysis replaces the multinomial model."""
    random = np.random.default_rng(0)
    level, y = random.integers(level_count, size=2000), random.integers(2, size=2000)
    x = level + random.normal(0, 0.1, 2000)
    frame = pd.DataFrame({"x": x, "level": [f"L{k}" for k in level], "y": y})
    (completed,) = list_completed_frames(frame.assign(level=frame.level.mask(frame.index < 400)), 1)
    assert (completed.level == frame.level)[:400].mean() > 0.9
    assert completed[400:].equals(frame[400:])


def test_donors_with_equal_predictions_are_all_used():
    frame = pd.DataFrame(
        {"x": np.arange(1000.0) % 97, "z": np.arange(1000) // 2 % 2, "y": [0, 1] * 500}
    )
    (completed,) = list_completed_frames(frame.assign(x=frame.x.mask(frame.index < 400)), 1)
    assert completed.x[:400].nunique() > 80


@pytest.mark.parametrize(
    "config",
    [
        {"model": "ordinal", "data.target": "grade"},
        {"model": "softmax", "data.target": "grade"},
        {"model": "ovr", "data.target": "grade"},
        {"regularization": "firth"},
        {"data.weight": "w", "data.strata": "stratum", "data.group": "unit"},
    ],
)
def test_one_missing_cell_barely_changes_the_table(config):
    frame = make_rows(600).dropna().reset_index(drop=True)
    index = frame.index
    frame = frame.assign(
        grade=frame.y + (index % 3 == 0), w=1.5 + index % 2, stratum=index % 5, unit=index % 7
    )
    config = {
        "data.target": "y",
        "data.features": ["severity", "site"],
        "report.intervals": "wald",
    } | config
    expected = torchlogreg.train(frame, config=config | {"experiment": "inference"}).inference
    frame.loc[0, "site"] = None
    pooled = torchlogreg.train(frame, config=config | MULTIPLE).inference
    assert pooled.estimate == pytest.approx(expected.estimate, abs=0.06)
    assert pooled.std_error == pytest.approx(expected.std_error, rel=0.1, nan_ok=True)
    chi2 = [[test.chi2 for test in table.term_tests] for table in (pooled, expected)]
    assert chi2[0] == pytest.approx(chi2[1], rel=0.4, abs=0.5)
    assert np.nanmax(pooled.pooling.df) < (expected.statistics["design_df"] or len(frame))


@pytest.mark.slow
def test_imputation_removes_the_bias_of_the_mean_and_covers():
    """The bias of `exposed` has a Monte Carlo error of 0.03."""
    mean, multiple = simulate_method("impute", 12, 2000), simulate_method("multiple", 12, 2000, 4)
    assert mean.bias[0] > 0.25 and mean.coverage[0] < 0.4
    assert np.abs(multiple.bias).max() < 0.08 and multiple.coverage.mean() > 0.85


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"regularization": "l2"}, "no penalty"),
        ({"data.stream": True}, "does not support data.stream=true"),
        ({"model.threshold": "f1"}, "does not support a tuned model.threshold"),
        ({"report.bootstrap_resamples": 10}, "does not support report.bootstrap_resamples"),
        ({"data.weight": "w"}, "no frequency weights"),
        ({"data.imputations": 1}, "data.imputations must be from 2"),
    ],
)
def test_unsupported_settings_are_rejected(config, message):
    with pytest.raises(InputError, match=message):
        torchlogreg.train(make_rows().assign(w=2), "y", config=MULTIPLE | config)


def test_estimators_reject_multiple_imputation():
    frame = make_rows()
    with pytest.raises(InputError, match="torchlogreg.train"):
        torchlogreg.LogisticRegression(missing="multiple").fit(frame.iloc[:, :-1], frame.y)
