"""Detection of separation and collinearity, without false positives."""

import hypothesis
import numpy as np
import pytest
from cases import M, Q, S, T, U, from_counts
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, sparse
from sklearn.datasets import load_iris

from torchlogreg.errors import InputError
from torchlogreg.inference import Firth, InferenceOptions, explain_missing_inference
from torchlogreg.matrix.design import CoefficientConstraints, Scaling
from torchlogreg.model.losses import Focal, Hinge
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Adam, Auto, Batching, Lbfgs, Sgd
from torchlogreg.training.config import FitConfig

SOLVER_SETTINGS = {
    "auto": {},
    "lbfgs": {"optimizer": Lbfgs()},
    "sgd": {"optimizer": Sgd(lr=0.1), "epochs": 5},
    "adam": {"optimizer": Adam(), "batching": Batching(8), "epochs": 20},
    "loose": {"optimizer": Auto(tol=1e-2), "dtype": "float32"},
}


@pytest.fixture
def forbid_linear_program(monkeypatch):
    monkeypatch.setattr(
        optimize, "linprog", lambda *_, **__: pytest.fail("solved a linear program")
    )


@pytest.mark.parametrize("shift, unit", [(0, 1), (1.7e9, 1), (0, 1e-6)])
def test_two_by_two_table_matches_the_closed_form(analyze_fit, shift, unit):
    fit, diagnosis, table = analyze_fit(T[0] * unit + shift, T[1])
    assert fit.status == "converged" and not diagnosis.warnings
    assert table.std_error[0, 1] * unit == approx(0.516398, abs=1e-6)
    assert table.p_value[0, 1] == approx(2.09136e-5, rel=1e-5)
    limits = np.exp([table.ci_low[0, 1] * unit, table.ci_high[0, 1] * unit])
    assert limits == approx([3.271025, 24.762877])


def test_multinomial_table_matches_the_closed_form(analyze_fit):
    expected = np.array([[0.387298, 0.670820], [0.387298, 0.624500]])
    assert analyze_fit(*M).table.std_error[1:] == approx(expected, abs=1e-6)


@pytest.mark.parametrize("solver", SOLVER_SETTINGS)
@pytest.mark.parametrize("rows", [S, Q], ids="SQ")
def test_separation_under_every_optimizer(analyze_fit, rows, solver):
    fit, diagnosis, table = analyze_fit(*rows, **SOLVER_SETTINGS[solver])
    assert fit.status == "separated" and "regularization=firth" in fit.advice
    assert diagnosis.separated == ["x1"] and not diagnosis.collinear
    assert "no finite fit exists" in diagnosis.warnings[0]
    assert np.isnan([table.std_error[0, 1], table.p_value[0, 1], table.ci_low[0, 1]]).all()


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({0: (10, 10), 1: (16, 0)}, "in 16 rows: none of these 16 rows is an event."),
        ({0: (10, 10), 1: (0, 16)}, "in 16 rows: each of these 16 rows is an event."),
        ({0: (5, 0), 1: (10, 10), 2: (0, 7)}, "the outcome in 12 rows."),
        ({0: (10, 0), 1: (0, 16)}, "the outcome of every row."),
    ],
)
def test_the_separation_warning_counts_the_events(analyze_fit, counts, expected):
    warning = analyze_fit(*from_counts(counts, labels=(0, 1))).diagnosis.warnings[0]
    assert warning.startswith("Separation by 'x1'") and expected in warning


def test_finite_coefficients_keep_their_errors_under_separation(analyze_fit):
    table = analyze_fit(*Q, intervals="profile").table
    assert table.estimate[0, 0] == approx(0, abs=1e-8)
    assert table.std_error[0, 0] == approx(np.sqrt(0.4))
    assert table.statistics["aic"] == approx(20 * np.log(2) + 4)
    assert table.ci_low[0, 0] == approx(-table.ci_high[0, 0])
    assert np.isnan(analyze_fit(*S).table.std_error).all()


def test_a_separated_class_does_not_affect_the_other_classes(analyze_fit):
    X, y = load_iris(return_X_y=True)
    table = analyze_fit(X, y, reference=1, intervals="profile").table
    pair = analyze_fit(X[y > 0], y[y > 0], intervals="profile").table
    assert np.isnan(table.std_error[0]).all()
    for name in "std_error", "ci_low", "ci_high":
        assert getattr(table, name)[2] == approx(getattr(pair, name)[0], rel=1e-5)
    assert "data.reference" in analyze_fit(X, y).table.notes[0]


def test_a_separating_reference_level_is_named(analyze_fit):
    terms = ["school[b]", "school[c]"]
    rows = from_counts({(0, 0): (0, 5), (1, 0): (10, 30), (0, 1): (30, 10)})
    assert "data.reference.school=" in analyze_fit(*rows, terms=terms).diagnosis.warnings[1]
    rows = from_counts({(0, 0): (5, 5), (1, 0): (10, 0), (0, 1): (0, 10)})
    assert len(analyze_fit(*rows, terms=terms).diagnosis.warnings) == 1


def test_firth_is_finite_under_separation(analyze_fit):
    for rows, expected in (Q, [0, 1]), (S, [-1, 2]):
        fit, diagnosis, table = analyze_fit(*rows, optimizer=Firth())
        assert fit.status == "converged" and not diagnosis.warnings
        assert table.estimate[0] == approx(np.log(21) * np.array(expected), abs=1e-8)
        assert 0 < table.ci_low[0, 1] < table.estimate[0, 1] < table.ci_high[0, 1] < np.inf


def test_a_penalty_needs_no_diagnosis(analyze_fit, forbid_linear_program):
    fit, diagnosis, table = analyze_fit(*S, regularization=Regularization())
    assert fit.status == "converged" and not diagnosis.warnings and table is None


def test_an_unpenalised_column_can_still_separate(analyze_fit):
    X = np.c_[np.arange(20) % 3, Q[0]]
    constraints = CoefficientConstraints(
        np.array([1.0, 0]), np.full(2, -np.inf), np.full(2, np.inf)
    )
    scaling = Scaling(np.zeros(2), np.ones(2), constraints)
    fit, diagnosis, _ = analyze_fit(X, Q[1], scaling=scaling, regularization=Regularization())
    assert fit.status == "separated" and diagnosis.separated == ["x2"]


def test_a_bound_stops_separation_and_p_values(analyze_fit):
    constraints = CoefficientConstraints(np.ones(1), np.array([-np.inf]), np.array([2.0]))
    fit, _, table = analyze_fit(*Q, scaling=Scaling(np.zeros(1), np.ones(1), constraints))
    assert fit.status == "converged"
    assert np.isnan(table.p_value).all() and "regularization.bounds" in table.notes[0]


def test_only_the_separating_columns_are_reported(analyze_fit, simulate_data):
    X, y = simulate_data(columns=6)
    assert analyze_fit(X, X[:, 2] > 2).diagnosis.separated == ["x3"]
    assert sorted(analyze_fit(X, X[:, 2] + X[:, 3] > 5).diagnosis.separated) == ["x3", "x4"]


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_one_class_missing_from_a_level(analyze_fit, storage):
    X, y = from_counts({0: (20, 10, 10), 1: (5, 10, 0)}, labels=(0, 1, 2))
    fit, diagnosis, table = analyze_fit(storage(X), y)
    assert fit.status == "separated" and diagnosis.separated == ["x1"]
    expected = np.array([[0.387298, 0.670820], [0.387298, np.nan]])
    assert table.std_error[1:] == approx(expected, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("settings", [{}, {"optimizer": Firth()}], ids=["plain", "firth"])
def test_collinear_columns(analyze_fit, settings):
    X, y = T
    fit, diagnosis, table = analyze_fit(np.c_[X, np.arange(80) % 3, X], y, **settings)
    expected = analyze_fit(np.c_[X, np.arange(80) % 3], y, **settings).table
    assert fit.status == "converged" and diagnosis.collinear == ["x1", "x3"]
    assert table.estimate[0, 1] + table.estimate[0, 3] == approx(expected.estimate[0, 1])
    assert np.isnan(table.std_error[0, [1, 3]]).all()
    assert table.std_error[0, [0, 2]] == approx(expected.std_error[0, [0, 2]])
    assert table.ci_high[0, [0, 2]] == approx(expected.ci_high[0, [0, 2]])
    assert table.statistics["aic"] == approx(expected.statistics["aic"])


def test_collinear_beside_separated_and_constant(analyze_fit, simulate_data):
    X, y = simulate_data()
    rare = (np.arange(300) < 20) & (y == 1)
    X = np.c_[X, X[:, 0] - 3 * X[:, 1], rare, np.full(300, 7)]
    _, diagnosis, table = analyze_fit(X, y)
    assert diagnosis.separated == ["x5"] and diagnosis.collinear == ["x1", "x2", "x4", "x6"]
    assert table.std_error[0, 3] == approx(
        analyze_fit(X[~rare, :3], y[~rare]).table.std_error[0, 3]
    )


def test_nearly_collinear_columns_keep_their_errors(analyze_fit, simulate_data):
    X, y = simulate_data()
    _, diagnosis, table = analyze_fit(np.c_[X[:, 1], X[:, 1] + 1e-4 * X[:, 0]], y)
    expected = analyze_fit(X[:, :2], y).table.std_error[0, 1] * 1e4
    assert not diagnosis.warnings and table.std_error[0, 2] == approx(expected, rel=1e-3)


@pytest.mark.parametrize(("classes", "label"), [(2, 0), (2, 1), (3, 1)])
def test_a_sentinel_is_not_separation(
    analyze_fit, simulate_data, forbid_linear_program, label, classes
):
    X, y = simulate_data(classes=classes)
    X[0, 1], y[0] = 1e12, label
    fit, diagnosis, table = analyze_fit(X, y)
    assert fit.status == "converged" and not diagnosis.warnings
    assert np.isfinite(table.std_error[-1]).all()


def test_extreme_logits_are_not_separation(analyze_fit, forbid_linear_program):
    random = np.random.default_rng(0)
    X = random.normal(size=(20_000, 5))
    fit, diagnosis, _ = analyze_fit(X, 200 * X[:, 0] + random.logistic(size=len(X)) > 0)
    assert fit.status == "converged" and not diagnosis.warnings


def test_minimal_overlap_is_not_separation(analyze_fit):
    x = np.r_[np.linspace(-2, 0, 20), 1, 1 + 1e-6, np.linspace(2, 3, 20)]
    y = np.r_[np.zeros(20), 1, 0, np.ones(20)]
    assert analyze_fit(x[:, None], y).fit.status == "converged"
    x[21] = 1
    assert analyze_fit(x[:, None], y).fit.status == "separated"


@hypothesis.settings(derandomize=True, deadline=None, max_examples=45)
@given(st.integers(0, 10**6), st.integers(2, 3), st.integers(1, 4), st.integers(8, 40))
def test_detection_agrees_with_the_full_linear_program(analyze_fit, seed, classes, columns, rows):
    random = np.random.default_rng(seed)
    X = random.integers(0, random.integers(2, 5, columns), (rows, columns)).astype(float)
    utility = (X - X.mean(0)) @ random.normal(size=(columns, classes))
    y = (utility + random.gumbel(size=utility.shape)).argmax(1)
    y[:classes] = np.arange(classes)
    identity = np.eye(classes)
    margins = np.array(
        [
            np.kron(identity[c] - other, [*x, 1])
            for x, c in zip(X, y, strict=True)
            for other in identity
        ]
    )
    solution = optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    fit, diagnosis, table = analyze_fit(X * 0.3 + 100, y)
    assert (fit.status == "separated") == bool(diagnosis.separated) == (solution.fun < -1e-7)
    assert not (table.std_error[:, 1:] > 1e3).any()


def test_separation_is_detected_above_the_parameter_limit(analyze_fit):
    random = np.random.default_rng(0)
    levels = random.integers(0, 2100, 6000)
    X = sparse.csr_array((np.ones(6000), (np.arange(6000), levels)))
    fit, diagnosis, table = analyze_fit(X, random.integers(0, 2, 6000), epochs=1)
    assert fit.status == "separated" and diagnosis.separated
    assert "the limit is 2,000" in table.notes[0]


def test_invalid_p_values_are_withheld_with_a_reason(analyze_fit):
    no_penalty = Regularization(C=np.inf)
    assert "experiment=inference" in explain_missing_inference(FitConfig())
    for loss in Hinge(), Focal():
        assert loss.name in explain_missing_inference(
            FitConfig(loss=loss, regularization=no_penalty)
        )
        assert analyze_fit(*T, loss=loss).table is None
    table = analyze_fit(*T, **SOLVER_SETTINGS["sgd"]).table
    assert np.isnan(table.p_value).all() and "short of the optimum" in table.notes[0]
    table = analyze_fit(*U, class_weight="balanced", covariance="model").table
    assert table.estimate[0] == approx([-0.998529, 1.558145], abs=1e-6)
    assert np.isnan(table.p_value).all() and "class weights" in table.notes[0]
    table = analyze_fit(*T, covariance="cluster", groups=np.zeros(80)).table
    assert np.isnan(table.p_value).all() and "one cluster" in table.notes[0]


def test_invalid_settings_are_rejected(analyze_fit):
    for settings, message in [
        ({"covariance": "cluster"}, "data.group"),
        ({"optimizer": Firth(), "batching": Batching(8)}, "batch=full"),
        ({"optimizer": Firth(), "loss": Focal()}, "loss=cross_entropy"),
        ({"optimizer": Firth(), "regularization": Regularization()}, "no other penalty"),
    ]:
        with pytest.raises(InputError, match=message):
            analyze_fit(*T, **settings)
    with pytest.raises(InputError, match="data.positive"):
        analyze_fit(*M, optimizer=Firth())
    with pytest.raises(InputError, match="report.intervals=wald"):
        InferenceOptions("profile", "robust")


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "loose"])
def test_two_separated_rows_among_many(analyze_fit, simulate_data, solver):
    X, y = simulate_data(rows=50_000)
    rare = np.isin(np.arange(len(y)), np.flatnonzero(y)[:2])
    fit, diagnosis, _ = analyze_fit(np.c_[X, rare], y, **SOLVER_SETTINGS[solver])
    assert fit.status == "separated" and diagnosis.separated == ["x4"]
