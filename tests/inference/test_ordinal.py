"""The proportional-odds fit and its inference, against statsmodels' OrderedModel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import CoefficientConstraints, Csr, Design, Scaling
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Auto, Lbfgs, Newton
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit
from torchlogreg.training.path import RegularizationPath

CLASS_COUNT = 4
CUTPOINT_COUNT = CLASS_COUNT - 1


def simulate_ratings(row_count=300, column_count=3):
    """Column 2 is an indicator. Only the first three columns have an effect."""
    random = np.random.default_rng(0)
    X = random.normal(1, 1, (row_count, column_count))
    X[:, 2] = X[:, 2] > 1
    latent = X[:, :3] @ [1.0, -0.6, 0.8] + random.logistic(size=row_count)
    return X, np.digitize(latent, [-0.5, 1.0, 1.8])


class ReferenceModel:
    """OrderedModel as a function of `coefficients`: the cutpoints, then the slopes."""

    def __init__(self, X, y, offset=None):
        self.model = OrderedModel(y, X, offset=offset, distr="logit")

    def convert_coefficients(self, coefficients):
        cutpoints, slopes = np.split(coefficients, [CUTPOINT_COUNT])
        return np.concatenate([slopes, cutpoints[:1], np.log(np.diff(cutpoints))])

    def compute_row_log_likelihoods(self, coefficients):
        return self.model.loglikeobs(self.convert_coefficients(coefficients))

    def compute_log_likelihood(self, coefficients):
        return self.compute_row_log_likelihoods(coefficients).sum()

    def compute_scores(self, coefficients):
        return approx_fprime(coefficients, self.compute_row_log_likelihoods, centered=True)

    def compute_covariance(self, coefficients):
        return np.linalg.inv(-approx_hess3(coefficients, self.compute_log_likelihood))

    def fit_coefficients(self):
        parameters = self.model.fit(method="newton", disp=False).params
        cutpoints = self.model.transform_threshold_params(parameters)[1:-1]
        return np.concatenate([cutpoints, parameters[:-CUTPOINT_COUNT]])


def get_coefficients(result):
    return np.append(-result.head.bias.detach().numpy(), result.head.weight.detach().numpy())


def compute_errors(covariance):
    return np.sqrt(covariance.diagonal())


@pytest.mark.parametrize("variant", ["dense", "sparse", "offset", "lbfgs"])
def test_estimates_errors_and_likelihood_match_statsmodels(analyze_fit, variant):
    X, y = simulate_ratings()
    offset = np.sin(np.arange(len(y))) if variant == "offset" else None
    reference = ReferenceModel(X, y, offset)
    expected = reference.fit_coefficients()
    matrix = sparse.csr_array(X) if variant == "sparse" else X
    optimizer = Lbfgs() if variant == "lbfgs" else Auto()
    table = analyze_fit(matrix, y, head="ordinal", offset=offset, optimizer=optimizer).table
    assert_allclose(table.estimate[0], expected, atol=1e-6)
    assert_allclose(
        table.std_error[0], compute_errors(reference.compute_covariance(expected)), 1e-5
    )
    assert_allclose(table.statistics["log_likelihood"], reference.compute_log_likelihood(expected))
    null = optimize.minimize(
        lambda cutpoints: -reference.model.loglike(np.append(np.zeros(3), cutpoints)), np.zeros(3)
    )
    assert_allclose(table.statistics["null_log_likelihood"], -null.fun)
    assert (table.statistics["parameters"], table.statistics["lr_df"]) == (6, 3)


def test_frequency_weights_equal_repeated_rows(analyze_fit):
    X, y = simulate_ratings()
    counts = np.random.default_rng(1).integers(4, size=len(y))
    reference = ReferenceModel(X.repeat(counts, 0), y.repeat(counts))
    expected = reference.fit_coefficients()
    table = analyze_fit(X, y, head="ordinal", weight=counts * 1.0).table
    assert_allclose(table.estimate[0], expected, atol=1e-6)
    assert_allclose(
        table.std_error[0], compute_errors(reference.compute_covariance(expected)), 1e-5
    )


@pytest.mark.parametrize(("covariance", "cluster_size"), [("robust", 1), ("cluster", 6)])
def test_sandwich_errors_match_the_reference_scores(analyze_fit, covariance, cluster_size):
    X, y = simulate_ratings()
    groups = np.arange(len(y)) // cluster_size
    table = analyze_fit(X, y, head="ordinal", groups=groups, covariance=covariance).table
    reference, coefficients = ReferenceModel(X, y), table.estimate[0]
    scores = reference.compute_scores(coefficients).reshape(-1, cluster_size, 6).sum(1)
    bread = reference.compute_covariance(coefficients)
    expected = bread @ scores.T @ scores @ bread * len(scores) / (len(scores) - 1)
    assert_allclose(table.std_error[0], compute_errors(expected), 1e-5)
    slopes = coefficients[CUTPOINT_COUNT:]
    expected_chi2 = slopes @ np.linalg.solve(expected[3:, 3:], slopes)
    assert_allclose(table.statistics["wald_chi2"], expected_chi2, 1e-5)


def test_profile_limits_lower_the_likelihood_by_the_critical_value(analyze_fit):
    X, y = simulate_ratings()
    table = analyze_fit(X, y, head="ordinal", intervals="profile").table
    assert np.isfinite([table.ci_low, table.ci_high, table.lr_chi2]).all()
    for slope, expected_chi2 in (
        (table.ci_low[0, 3], stats.chi2.ppf(0.95, 1)),
        (0.0, table.lr_chi2[0, 3]),
    ):
        restricted = ReferenceModel(X[:, 1:], y, offset=slope * X[:, 0])
        log_likelihood = restricted.compute_log_likelihood(restricted.fit_coefficients())
        chi2 = 2 * (table.statistics["log_likelihood"] - log_likelihood)
        assert_allclose(chi2, expected_chi2, 1e-4)


def test_marginal_effects_match_finite_differences(analyze_fit):
    X, y = simulate_ratings()
    table, reference = analyze_fit(X, y, head="ordinal").table, ReferenceModel(X, y)

    def compute_effects(coefficients):
        parameters = reference.convert_coefficients(coefficients)

        def compute_difference(index, low, high):
            inputs = [np.where(np.arange(3) == index, np.c_[value], X) for value in (low, high)]
            before, after = (reference.model.predict(parameters, rows).mean(0) for rows in inputs)
            return after - before

        slopes = [compute_difference(j, X[:, j] - 1e-4, X[:, j] + 1e-4) / 2e-4 for j in (0, 1)]
        return np.column_stack([*slopes, compute_difference(2, 0, 1)]).ravel()

    coefficients, effects = table.estimate[0], table.marginal_effects
    jacobian = approx_fprime(coefficients, compute_effects, 1e-4, centered=True)
    expected = jacobian @ reference.compute_covariance(coefficients) @ jacobian.T
    assert_allclose(effects.estimate.ravel(), compute_effects(coefficients), atol=1e-8)
    assert_allclose(effects.std_error.ravel(), compute_errors(expected), 1e-4)


def assert_optimal(X, y, coefficients, strength, l1_ratio):
    """Check the subgradient condition by the closed-form score of the slopes."""
    cutpoints, slopes = np.split(coefficients, [CUTPOINT_COUNT])
    edges = np.concatenate([[-np.inf], cutpoints, [np.inf]])
    lower, upper = expit(edges[y] - X @ slopes), expit(edges[y + 1] - X @ slopes)
    gradient = X.T @ (1 - lower - upper) / len(y) + strength * (1 - l1_ratio) * slopes
    l1 = strength * l1_ratio
    expected = np.where(slopes == 0, gradient.clip(-l1, l1), -l1 * np.sign(slopes))
    assert_allclose(gradient, expected, atol=3e-4)
    scores = ReferenceModel((X @ slopes)[:, None] + 1e-9 * X[:, :1], y)
    assert_allclose(scores.compute_scores(np.append(cutpoints, 1)).mean(0)[:-1], 0, atol=3e-4)


@pytest.mark.parametrize(
    ("column_count", "l1_ratio", "optimizer"),
    [(8, 0, Newton()), (8, 0, Lbfgs()), (8, 1, Newton()), (8, 0.5, Lbfgs()), (450, 1, Auto())],
)
def test_penalized_fits_are_optimal(column_count, l1_ratio, optimizer):
    X, y = simulate_ratings(column_count=column_count)
    penalty = Regularization(strength=0.05, l1_ratio=l1_ratio)
    fit_config = FitConfig("ordinal", regularization=penalty, optimizer=optimizer)
    result = fit(fit_config, ArrayDataset(Design(X), y, CLASS_COUNT))
    assert result.status == "converged"
    assert_optimal(X, y, get_coefficients(result), 0.05, l1_ratio)


def test_wide_sparse_fit_with_empty_columns_is_optimal():
    dense, y = simulate_ratings()
    X = np.hstack([dense, np.eye(100)[np.arange(len(y)) % 100], np.zeros((len(y), 1200))])
    design = Design(np.empty((len(y), 0)), Csr.from_scipy(sparse.csr_array(X)))
    for optimizer in Auto(), Lbfgs():
        fit_config = FitConfig(
            "ordinal", regularization=Regularization(strength=0.01), optimizer=optimizer
        )
        result = fit(fit_config, ArrayDataset(design, y, CLASS_COUNT))
        assert_optimal(X, y, get_coefficients(result), 0.01, 0)


def test_lasso_path_starts_where_the_first_slope_leaves_zero():
    X, y = simulate_ratings()
    fit_config = FitConfig("ordinal", regularization=Regularization(l1_ratio=1))
    path = RegularizationPath(fit_config, ArrayDataset(Design(X), y, CLASS_COUNT))
    points = list(path.fit_strengths(path.compute_max_strength() * np.array([1, 0.98, 0.1])))
    assert [np.count_nonzero(point.weight) for point in points] == [0, 1, 3]
    assert_optimal(X, y, np.append(-points[2].bias, points[2].weight), points[2].strength, 1)


def test_active_bound_equals_omitting_the_column():
    X, y = simulate_ratings()
    scaling = replace(
        Scaling.identity(3),
        constraints=CoefficientConstraints(np.ones(3), np.zeros(3), np.full(3, np.inf)),
    )
    fit_config = FitConfig("ordinal", regularization=Regularization(np.inf))
    result = fit(fit_config, ArrayDataset(Design(X), y, CLASS_COUNT), scaling)
    expected = np.insert(ReferenceModel(X[:, [0, 2]], y).fit_coefficients(), 4, 0)
    assert_allclose(get_coefficients(result), expected, atol=1e-6)


@pytest.mark.parametrize("outlier", [1e4, 1e8, 1e12])
def test_correctly_classified_outlier_has_no_influence(analyze_fit, outlier):
    X, y = simulate_ratings()
    expected = ReferenceModel(X[1:], y[1:]).fit_coefficients()
    X[0, 0], y[0] = outlier, CLASS_COUNT - 1
    result, _, table = analyze_fit(X, y, head="ordinal")
    assert result.status == "converged"
    assert_allclose(table.estimate[0], expected, atol=1e-6)


@pytest.mark.parametrize(("class_index", "is_separated"), [(0, True), (1, False), (3, True)])
def test_indicator_separates_only_in_an_extreme_class(analyze_fit, class_index, is_separated):
    X, y = simulate_ratings()
    indicator = (y == class_index) & (np.arange(len(y)) < 60)
    result, diagnosis, table = analyze_fit(np.column_stack([X, indicator]), y, head="ordinal")
    assert (result.status == "separated") == is_separated
    assert diagnosis.separated == ["x4"] * is_separated
    assert np.isnan(table.std_error[0]).tolist() == [False] * 6 + [is_separated]
    if is_separated:
        reference = ReferenceModel(X[~indicator], y[~indicator])
        expected = compute_errors(reference.compute_covariance(reference.fit_coefficients()))
        assert_allclose(table.std_error[0, :6], expected, 1e-5)
        assert table.statistics["parameters"] == 7


def test_complete_separation_and_collinearity_are_named(analyze_fit):
    X, y = simulate_ratings()
    result, diagnosis, table = analyze_fit(np.column_stack([X, y]), y, head="ordinal")
    assert (result.status, diagnosis.separated) == ("separated", ["x4"])
    assert np.isnan(table.std_error).all()
    _, diagnosis, table = analyze_fit(np.column_stack([X, 2 * X[:, 0]]), y, head="ordinal")
    assert diagnosis.collinear == ["x1", "x4"]
    assert np.flatnonzero(np.isnan(table.std_error[0])).tolist() == [3, 6]


def test_separation_at_one_cutpoint_leaves_the_other_slopes_estimable(analyze_fit):
    X, y = simulate_ratings()
    result, diagnosis, table = analyze_fit(np.column_stack([X, y > 1]), y, head="ordinal")
    assert (result.status, diagnosis.separated) == ("separated", ["x4"])
    assert np.flatnonzero(np.isnan(table.std_error[0])).tolist() == [1, 2, 6]


def test_class_without_weight_is_rejected(analyze_fit):
    X, y = simulate_ratings()
    with pytest.raises(InputError, match="class 2 of 4"):
        analyze_fit(X, y, head="ordinal", weight=(y != 1) * 1.0)


@pytest.mark.parametrize("optimizer", [Newton(), Lbfgs()])
def test_resumed_fit_is_bit_identical(tmp_path, optimizer):
    X, y = simulate_ratings()
    data, fit_config = (
        ArrayDataset(Design(X), y, CLASS_COUNT),
        FitConfig("ordinal", optimizer=optimizer),
    )
    interrupted = fit(replace(fit_config, epochs=2), data, checkpoints=Checkpoints(tmp_path, 1))
    resumed, expected = (
        fit(fit_config, data, checkpoints=Checkpoints(tmp_path, 1)),
        fit(fit_config, data),
    )
    assert interrupted.status == "max_iterations"
    assert get_coefficients(resumed).tolist() == get_coefficients(expected).tolist()


def test_head_predicts_as_statsmodels(analyze_fit):
    X, y = simulate_ratings()
    result, reference = analyze_fit(X, y, head="ordinal").fit, ReferenceModel(X, y)
    expected = reference.model.predict(reference.convert_coefficients(get_coefficients(result)))
    assert_allclose(result.head.predict_proba(torch.from_numpy(X)).detach(), expected, 1e-10)
    assert result.head.predict(torch.from_numpy(X)).tolist() == expected.argmax(1).tolist()
    assert result.history[-1]["accuracy"] == pytest.approx(np.mean(expected.argmax(1) == y))
