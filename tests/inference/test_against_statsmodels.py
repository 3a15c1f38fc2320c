"""Standard errors, fit statistics and marginal effects, compared with statsmodels."""

import json
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from cases import M
from pytest import approx
from scipy import optimize, sparse, special, stats

from torchlogreg.inference import Firth
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.training import problem


def fit_glm(X, y, cov_type="nonrobust", cov_kwds=None, **settings):
    model = sm.GLM(y, sm.add_constant(X, has_constant="add"), sm.families.Binomial(), **settings)
    return model.fit(tol=1e-13, cov_type=cov_type, cov_kwds=cov_kwds)


def fit_mnlogit(X, y, **settings):
    return sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-13, **settings)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("backend", [problem.BACKENDS["cpu"], TorchMatrix])
def test_weights_and_offsets(analyze_fit, simulate_data, storage, backend, monkeypatch):
    monkeypatch.setitem(problem.BACKENDS, "cpu", backend)
    X, y = simulate_data()
    random = np.random.default_rng(1)
    weight, offset = random.integers(0, 4, len(y)), random.normal(size=len(y))
    table = analyze_fit(storage(X), y, weight=weight.astype(float), offset=offset).table
    X, y, offset = (values.repeat(weight, 0) for values in (X, y, offset))
    expected_fit, null = fit_glm(X, y, offset=offset), fit_glm(X[:, :0], y, offset=offset)
    assert table.std_error[0] == approx(expected_fit.bse, rel=1e-6)
    assert table.p_value[0] == approx(expected_fit.pvalues, rel=1e-5)
    assert np.c_[table.ci_low[0], table.ci_high[0]] == approx(expected_fit.conf_int(), rel=1e-6)
    chi2 = 2 * (expected_fit.llf - null.llf)
    expected = {
        "log_likelihood": expected_fit.llf,
        "null_deviance": null.deviance,
        "aic": expected_fit.aic,
        "bic": expected_fit.bic_llf,
        "mcfadden_r2": 1 - expected_fit.llf / null.llf,
        "lr_chi2": chi2,
        "lr_p_value": stats.chi2.sf(chi2, 3),
    }
    assert {key: table.statistics[key] for key in expected} == approx(expected, rel=1e-7, abs=0)
    json.dumps(table.statistics, allow_nan=False)


def test_without_an_intercept(analyze_fit, simulate_data):
    X, y = simulate_data()
    table = analyze_fit(X, y, fit_intercept=False).table
    assert table.std_error[0, 1:] == approx(sm.Logit(y, X).fit(disp=0).bse)
    assert np.isnan(table.std_error[0, 0])
    assert table.statistics["null_deviance"] == approx(2 * len(y) * np.log(2))


def test_robust_errors_count_weights_as_rows(analyze_fit, simulate_data):
    X, y = simulate_data()
    weight = np.random.default_rng(1).integers(0, 4, len(y))
    table = analyze_fit(X, y, weight=weight.astype(float), covariance="robust").table
    expected_fit, rows = fit_glm(X.repeat(weight, 0), y.repeat(weight), "HC0"), weight.sum()
    assert table.std_error[0] == approx(expected_fit.bse * np.sqrt(rows / (rows - 1)))
    wald = expected_fit.wald_test(np.eye(4)[1:], scalar=True).statistic * (rows - 1) / rows
    assert table.statistics["wald_chi2"] == approx(wald)
    assert "lr_chi2" not in table.statistics


def test_class_weights_need_a_sandwich(analyze_fit, simulate_data):
    X, y = simulate_data()
    model_table = analyze_fit(X, y, class_weight={1: 3.0}, covariance="model").table
    assert (
        np.isnan(model_table.p_value).all() and "report.covariance=robust" in model_table.notes[0]
    )
    table = analyze_fit(X, y, class_weight={1: 3.0}).table
    assert table.statistics["covariance"] == "robust"
    expected_fit = fit_glm(X, y, "HC0", var_weights=1 + 2.0 * y)
    assert table.std_error[0] == approx(expected_fit.bse * np.sqrt(300 / 299))
    assert table.marginal_effects is None and "aic" not in table.statistics
    profiled = analyze_fit(X, y, class_weight={1: 3.0}, intervals="profile").table
    assert profiled.ci_low == approx(table.ci_low) and "Wald intervals" in profiled.notes[0]


@pytest.mark.parametrize(("rows", "columns"), [(300, 3), (14_000, 40)])
def test_cluster_robust_errors(analyze_fit, simulate_data, rows, columns):
    X, y = simulate_data(rows, columns)
    groups = np.random.default_rng(2).permutation(rows) % 50 * 7
    table = analyze_fit(X, y, groups=groups, covariance="cluster").table
    expected_fit = fit_glm(X, y, "cluster", {"groups": groups, "use_correction": False})
    assert table.std_error[0] == approx(expected_fit.bse * np.sqrt(50 / 49))


def test_multinomial_errors_and_effects(analyze_fit, simulate_data):
    X, y = simulate_data(classes=4)
    table, expected_fit = analyze_fit(X, y).table, fit_mnlogit(X, y)
    assert np.isnan(table.std_error[0]).all()
    assert table.std_error[1:] == approx(expected_fit.bse.T)
    actual = [table.statistics[key] for key in ("bic", "mcfadden_r2", "lr_df")]
    assert actual == approx([expected_fit.bic, expected_fit.prsquared, 9])
    effects = expected_fit.get_margeff()
    assert table.marginal_effects.estimate == approx(effects.margeff.T)
    assert table.marginal_effects.std_error == approx(effects.margeff_se.T)

    assert analyze_fit(X, y, reference=2).table.std_error[[3, 0, 1]] == approx(
        fit_mnlogit(X, (y + 2) % 4).bse.T
    )
    robust = fit_mnlogit(X, y, cov_type="HC0").bse.T * np.sqrt(300 / 299)
    assert analyze_fit(X, y, covariance="robust").table.std_error[1:] == approx(robust)
    singleton_table = analyze_fit(X, y, covariance="cluster", groups=np.arange(300)).table
    assert singleton_table.std_error[1:] == approx(robust)


def test_each_sigmoid_output_is_its_own_model(analyze_fit, simulate_data):
    X, y = simulate_data(classes=3)
    labels = (y[:, None] == np.arange(3)).astype(np.int64)
    expected_fits = [fit_glm(X, column) for column in labels.T]
    for table in analyze_fit(X, y, head="sigmoid").table, analyze_fit(X, labels).table:
        assert table.std_error == approx(
            np.array([expected_fit.bse for expected_fit in expected_fits])
        )
        assert [fit["aic"] for fit in table.statistics["outputs"]] == approx(
            [t.aic for t in expected_fits]
        )


def test_effects_of_numbers_and_indicators(analyze_fit, simulate_data):
    X, y = simulate_data()
    X[:, 1] = X[:, 1] > 1
    effects = analyze_fit(X, y).table.marginal_effects
    expected_fit = sm.Logit(y, sm.add_constant(X)).fit(disp=0).get_margeff(dummy=True)
    assert effects.estimate[0] == approx(expected_fit.margeff)
    assert effects.std_error[0] == approx(expected_fit.margeff_se)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_level_is_compared_with_the_reference_level(analyze_fit, simulate_data, classes):
    X, y = simulate_data(classes=classes)
    X = np.c_[X[:, 0], np.eye(3)[np.digitize(X[:, 1], [0, 2])][:, 1:], X[:, 2] > 0]
    terms = ["age", "w[kg][b]", "w[kg][c]", "w[g][b]"]
    effects, expected_fit = analyze_fit(X, y, terms=terms).table.marginal_effects, fit_mnlogit(X, y)

    def compute_effect(parameters):
        def compute_mean_probability(levels):
            rows = np.c_[np.ones(len(X)), X[:, 0], np.tile(levels, (len(X), 1)), X[:, 3]]
            return special.softmax(np.c_[0 * y, rows @ parameters.reshape(-1, 5).T], 1).mean(0)[-1]

        return compute_mean_probability([0, 1]) - compute_mean_probability([0, 0])

    parameters = expected_fit.params.T.ravel()
    gradient = optimize.approx_fprime(parameters, compute_effect)
    assert effects.estimate[-1, 2] == approx(compute_effect(parameters))
    error = np.sqrt(gradient @ expected_fit.cov_params() @ gradient)
    assert effects.std_error[-1, 2] == approx(error, rel=1e-5)


def test_products_get_no_effects(analyze_fit, simulate_data):
    table = analyze_fit(*simulate_data(), terms=["a", "b", "a*b"]).table
    assert table.marginal_effects is None and "powers and products" in table.notes[0]


def test_profile_limits_raise_the_deviance_by_the_critical_value(analyze_fit, simulate_data):
    X, y = simulate_data(rows=40)
    table, min_deviance = analyze_fit(X, y, intervals="profile").table, fit_glm(X, y).deviance
    columns = sm.add_constant(X)

    def compute_deviance_increase(j, value):
        rest, family = np.delete(columns, j, 1), sm.families.Binomial()
        return sm.GLM(y, rest, family, offset=value * columns[:, j]).fit().deviance - min_deviance

    for j in range(4):
        limits = [
            compute_deviance_increase(j, table.ci_low[0, j]),
            compute_deviance_increase(j, table.ci_high[0, j]),
        ]
        assert limits == approx([stats.chi2.ppf(0.95, 1)] * 2)
        assert table.lr_chi2[0, j] == approx(compute_deviance_increase(j, 0))


def test_multinomial_profiles_of_a_saturated_model_are_binary_ones(analyze_fit):
    X, y = M
    table = analyze_fit(X, y, intervals="profile").table
    pair = analyze_fit(X[y != 20], y[y != 20], intervals="profile").table
    assert table.ci_low[2] == approx(pair.ci_low[0]) and table.ci_high[2] == approx(pair.ci_high[0])


def test_firth_with_weights_and_an_offset(analyze_fit, simulate_data):
    X, y = simulate_data(rows=30, columns=2)
    random = np.random.default_rng(1)
    weight, offset = random.integers(0, 3, 30).astype(float), random.normal(size=30)
    columns = sm.add_constant(X)

    def compute_objective(beta):
        p = special.expit(columns @ beta + offset)
        determinant = np.linalg.slogdet(columns.T * (weight * p * (1 - p)) @ columns)[1]
        return -weight @ np.log(np.where(y, p, 1 - p)) - determinant / 2

    expected_fit = optimize.minimize(compute_objective, np.zeros(3), method="Nelder-Mead", tol=1e-9)
    table = analyze_fit(X, y, weight=weight, offset=offset, optimizer=Firth()).table
    assert table.estimate[0] == approx(expected_fit.x, rel=1e-4)
    assert table.statistics["penalized_log_likelihood"] == approx(-expected_fit.fun)


def test_pickled_results_do_not_contain_the_rows(analyze_fit, simulate_data):
    X, y = simulate_data(rows=5000)
    assert len(pickle.dumps(analyze_fit(X, y)[1:])) < 10_000


def test_a_sparse_column_of_two_years_is_a_number(analyze_fit, simulate_data):
    X, y = simulate_data()
    X[:, 0] = 2020 + np.arange(300) % 2
    effects = analyze_fit(sparse.csr_array(X), y).table.marginal_effects
    expected_fit = sm.Logit(y, sm.add_constant(X)).fit(disp=0).get_margeff()
    assert effects.estimate[0] == approx(expected_fit.margeff, rel=1e-5)
