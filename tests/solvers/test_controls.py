"""Offsets, proportions, penalty factors and bounds, under every exact solver."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from cases import U
from numpy.testing import assert_allclose
from optimum import build_reference
from scipy.optimize import Bounds, minimize
from scipy.special import expit

from torchlogreg import LogisticRegression
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import CoefficientConstraints, Csr, Design, Scaling
from torchlogreg.model.losses import Hinge
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Adam, Auto, Batching, Sgd
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit
from torchlogreg.training.path import RegularizationPath

parametrize_solver = pytest.mark.parametrize("solver", ["auto", "newton", "lbfgs"])
parametrize_storage = pytest.mark.parametrize("to_storage", [np.asarray, sp.csr_matrix])

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(400, 6)) + RNG.normal(size=(400, 1))) * [1, 2, 0.5, 1, 3, 1] + 1
OFFSET, TRIALS = RNG.normal(size=400), RNG.integers(1, 9, 400)
PROBABILITY = expit(X @ [1, -0.5, 0.8, 0, 0.1, -1] + OFFSET)
Y, EVENTS = RNG.random(400) < PROBABILITY, RNG.binomial(TRIALS, PROBABILITY)
FACTORS = np.array([0, 1, 5, 1, 0.2, 2])
LOWER, UPPER = np.array([-np.inf, -0.1, 0, 0.3, -1, 0]), np.array([0.3, 1, np.inf, 2, 1, 0.7])


def fit_binomial_glm(outcomes, **settings):
    model = sm.GLM(outcomes, sm.add_constant(X), sm.families.Binomial(), **settings)
    return model.fit(tol=1e-13)


@parametrize_solver
@parametrize_storage
def test_offsets_match_statsmodels(solver, to_storage):
    model = LogisticRegression(C=np.inf, solver=solver).fit(to_storage(X), Y, offset=OFFSET)
    expected = fit_binomial_glm(Y * 1.0, offset=OFFSET)
    assert_allclose([*model.intercept_, *model.coef_[0]], expected.params, rtol=1e-6)
    assert_allclose(model.predict_proba(X, OFFSET)[:, 1], expected.fittedvalues, atol=1e-7)
    with pytest.raises(InputError, match="offset"):
        model.predict(X)


@parametrize_solver
@pytest.mark.parametrize("events", [EVENTS, EVENTS / TRIALS])
def test_proportions_match_statsmodels(solver, events):
    model = LogisticRegression(C=np.inf, solver=solver).fit(X, events, offset=OFFSET, trials=TRIALS)
    expected = fit_binomial_glm(np.column_stack([EVENTS, TRIALS - EVENTS]), offset=OFFSET)
    assert_allclose([*model.intercept_, *model.coef_[0]], expected.params, rtol=1e-6)


def make_trial_table(events):
    columns = {f"x{j}": X[:, j] for j in range(6)}
    return Table(pa.table(columns | {"n": TRIALS, "events": events}))


@pytest.mark.parametrize(
    "events, key", [(EVENTS, "trials"), (EVENTS / TRIALS, "trials"), (EVENTS / TRIALS, "weight")]
)
def test_proportions_in_a_table(events, key):
    table, options = make_trial_table(events), ColumnOptions(target="events", **{key: "n"})
    prepared = prepare_data(table, options, SplitOptions(), test_table=table)
    result = fit(FitConfig(regularization=Regularization(np.inf)), prepared.train, prepared.scaling)
    expected = fit_binomial_glm(np.column_stack([EVENTS, TRIALS - EVENTS]))
    assert_allclose(result.head.weight.detach()[0], expected.params[1:], rtol=1e-6)
    assert prepared.test.weight.sum() == pytest.approx(TRIALS.sum())
    assert prepared.dropped_row_count == 0
    split = prepare_data(table, options, SplitOptions())
    assert not set(split.train.inputs.dense[:, 0]) & set(split.test.inputs.dense[:, 0])


def test_more_events_than_trials_are_rejected():
    with pytest.raises(InputError, match="row 1"):
        prepare_data(make_trial_table(TRIALS + 1), ColumnOptions(trials="n"), SplitOptions())
    with pytest.raises(InputError, match="trials"):
        LogisticRegression().fit(X, TRIALS + 1, trials=TRIALS)


def fit_with_scipy(X, y, strength, l1_ratio, factors, lower, upper):
    """Return the coefficients from L-BFGS-B, with the L1 term made smooth by `w = w⁺ - w⁻`."""
    width, centered = X.shape[1], X - X.mean(0)
    lower = np.full(width, -np.inf) if lower is None else lower
    upper = np.full(width, np.inf) if upper is None else upper
    l1, l2 = (np.tile(strength * share * factors, 2) for share in (l1_ratio, 1 - l1_ratio))

    def compute_objective(parameters):
        parts = parameters[:-1]
        logits = centered @ (parts[:width] - parts[width:]) + parameters[-1]
        residuals = (expit(logits) - y) / len(y)
        value = np.mean(np.logaddexp(0, logits) - y * logits) + parts @ (l1 + l2 * parts / 2)
        gradient = residuals @ centered
        return value, np.append(np.append(gradient, -gradient) + l1 + l2 * parts, residuals.sum())

    bounds = Bounds(
        [*lower.clip(0), *(-upper).clip(0), -np.inf], [*upper.clip(0), *(-lower).clip(0), np.inf]
    )
    start, options = np.append(bounds.lb[:-1], 0), {"ftol": 0, "gtol": 1e-10}
    parts = minimize(compute_objective, start, jac=True, bounds=bounds, options=options).x
    return parts[:width] - parts[width:-1]


@parametrize_solver
@parametrize_storage
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("bounds", [(None, None), (LOWER, UPPER)])
def test_factors_and_bounds_match_scipy(solver, to_storage, l1_ratio, bounds):
    settings = {"penalty_factors": FACTORS, "bounds": bounds, "solver": solver}
    weight = LogisticRegression(C=0.1, l1_ratio=l1_ratio, **settings).fit(to_storage(X), Y).coef_[0]
    expected = fit_with_scipy(X, Y, 1 / 40, l1_ratio, FACTORS, *bounds)
    assert_allclose(weight, expected, atol=1e-6)
    for boundary in 0, LOWER, UPPER:
        assert ((weight == boundary) == (expected == boundary)).all()


@pytest.mark.parametrize("shape", [(150, 700), (60_000, 12)])
def test_factors_and_bounds_on_wide_and_tall_data(shape):
    X = RNG.normal(size=shape)
    y = X[:, :6].sum(1) - X[:, 6:9].sum(1) + RNG.logistic(size=len(X)) > 0
    factors, lower, upper = np.ones(shape[1]), np.zeros(shape[1]), np.full(shape[1], 0.4)
    factors[1], lower[10] = 0, 0.1
    model = LogisticRegression(
        C=1 / (0.03 * len(X)), l1_ratio=1, penalty_factors=factors, bounds=(lower, upper)
    )
    assert_allclose(
        model.fit(X, y).coef_[0], fit_with_scipy(X, y, 0.03, 1, factors, lower, upper), atol=1e-3
    )


@parametrize_solver
@pytest.mark.parametrize("multi_class", ["auto", "ovr"])
def test_bounds_for_each_class_meet_the_optimality_conditions(solver, multi_class):
    y, upper = EVENTS.clip(0, 2), np.array([[0.1] * 6, [np.inf] * 6, [0.3] * 6])
    model = LogisticRegression(bounds=(-0.2, upper), solver=solver, multi_class=multi_class).fit(
        X, y
    )
    reference, W = build_reference(model, X, y), model.coef_
    _, gradient, _ = reference.compute_smooth_part(W, model.intercept_ + W @ reference.mean)
    assert (W == -0.2).any() and (upper == W).any()
    assert_allclose(np.clip(W - gradient, -0.2, upper), W, atol=1e-7)


@pytest.mark.parametrize("optimizer", [Auto(), Sgd(), Adam()])
def test_mini_batches_satisfy_bounds(optimizer):
    scaling = Scaling(np.zeros(6), np.ones(6), CoefficientConstraints(FACTORS, LOWER, UPPER))
    config = FitConfig(
        regularization=Regularization(0.1), optimizer=optimizer, batching=Batching(32), epochs=200
    )
    weight = fit(config, ArrayDataset(Design(X), Y * 1, 2), scaling).head.weight.detach().numpy()[0]
    expected = fit_with_scipy(X, Y, 1 / 40, 0, FACTORS, LOWER, UPPER)
    assert_allclose(weight, expected, atol=0.01)
    assert ((weight == LOWER) == (expected == LOWER)).all()


def test_constraints_apply_to_a_column_or_term_by_name():
    frame = pd.DataFrame({"a": X[:, 0], "kind": np.where(X[:, 5] > 1, "high", "low")})
    bounds = {"KIND": (0, None), "kind[low]": (None, 0.25)}
    model = LogisticRegression(l1_ratio=1, C=0.1, bounds=bounds, penalty_factors={"a": 1e6})
    weights = dict(zip(model.fit(frame, Y).terms_, model.coef_[0], strict=True))
    assert weights == {"a": 0, "kind[high]": 0, "kind[low]": 0.25}


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"bounds": (1, 0)}, "bounds of column 0"),
        ({"bounds": {"x2": (1, 0)}}, "'x2'.*lowest first"),
        ({"bounds": {"x9": (0, 1)}}, "'x9'"),
        ({"bounds": ([0, 0], None)}, "6 terms"),
        ({"penalty_factors": -FACTORS}, "0 or more"),
        ({"bounds": (0, None), "C": np.inf}, "softmax"),
    ],
)
def test_invalid_constraints_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        LogisticRegression(**settings).fit(X, EVENTS.clip(0, 2))


def test_the_intercept_correction_undoes_class_weights():
    model = LogisticRegression(C=np.inf, class_weight="balanced").fit(*U)
    assert_allclose(model.intercept_correction_, -np.log(7))
    corrected = model.decision_function([[0], [1]]) + model.intercept_correction_
    assert_allclose(expit(corrected), [0.05, 0.2])


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize(
    "row_count, width, class_count, density, head",
    [
        (300, 8, 2, 1, "auto"),
        (300, 8, 3, 1, "auto"),
        (300, 8, 3, 0.5, "sigmoid"),
        (50_000, 10, 2, 1, "auto"),
        (100, 600, 2, 1, "auto"),
        (500, 2000, 3, 0.01, "auto"),
    ],
)
def test_each_point_of_a_path_equals_a_cold_fit(
    row_count, width, class_count, density, head, l1_ratio
):
    rng = np.random.default_rng(1)
    X = (1 + rng.normal(size=(row_count, width))) * (rng.random((row_count, width)) < density)
    y = (X[:, :class_count] + rng.gumbel(size=(row_count, class_count))).argmax(1)
    design = Design(X) if density == 1 else Design(X[:, :0], Csr.from_scipy(sp.csr_array(X)))
    data, constraints = (
        ArrayDataset(design, y, class_count, rng.random(row_count)),
        CoefficientConstraints.create_default(width),
    )
    constraints.penalty_factors[1], constraints.lower[2] = 0, 0.05
    scaling = Scaling(
        np.zeros(width), rng.uniform(0.5, 2, width), constraints if width == 8 else None
    )
    # Rare columns have so little curvature that the default gap leaves their weights uncertain.
    config = FitConfig(head, optimizer=Auto(tol=1e-9 if density < 0.1 else None))
    path = RegularizationPath(
        replace(config, regularization=Regularization(l1_ratio=l1_ratio)), data, scaling
    )
    points = list(path.fit_strengths(path.compute_max_strength() * np.geomspace(1, 0.03, 13)))
    for point in points[::3]:
        regularization = Regularization(strength=point.strength, l1_ratio=l1_ratio)
        cold = fit(replace(config, regularization=regularization), data, scaling)
        assert point.status == "converged"
        assert point.objective == pytest.approx(cold.objective, rel=1e-6)
        assert_allclose(
            point.weight, cold.head.weight.detach(), atol=1e-7 if row_count == 300 else 1e-2
        )
    if l1_ratio:
        limits = scaling.constraints or CoefficientConstraints.create_default(width)
        is_nonzero = [
            (point.weight != limits.lower.clip(0))[:, limits.penalty_factors > 0]
            for point in points
        ]
        assert not is_nonzero[0].any() and is_nonzero[1].any()


def test_a_path_with_the_hinge_loss():
    data = ArrayDataset(Design(X), Y * 1, 2)
    _, point = RegularizationPath(FitConfig(loss=Hinge()), data).fit_strengths([1, 0.1])
    cold = fit(FitConfig(loss=Hinge(), regularization=Regularization(strength=0.1)), data)
    assert point.objective == pytest.approx(cold.objective, rel=2e-6)
