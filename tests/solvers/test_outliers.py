"""`converged` means the optimum, whatever outliers or missing-value codes a column holds."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from newton_reference import NewtonReference
from ranks import run_on_ranks

from torchlogreg import LogisticRegression
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.dataset import ArrayDataset, build_dataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.losses import Focal, Hinge
from torchlogreg.model.penalties import Regularization
from torchlogreg.runtime.disk_cache import DiskStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS
from torchlogreg.runtime.partitions import MEMORY_STORE, Partitions
from torchlogreg.solvers.exact.certified import CertifiedSolver
from torchlogreg.solvers.optimizers import Batching
from torchlogreg.training import problem
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit
from torchlogreg.training.path import RegularizationPath


def simulate_data(row_count, width, class_count=2, density=1.0):
    """Column 0 has slope 1 for the last class, and is non-zero in a share `density` of the rows."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, width))
    X[:, 0] *= rng.random(row_count) < density
    weight = rng.normal(size=(width, class_count)) / np.sqrt(width)
    weight[0] = np.arange(class_count) == class_count - 1
    return X, (X @ weight + rng.gumbel(size=(row_count, class_count))).argmax(1)


def get_parameters(model):
    return np.column_stack([model.coef_, model.intercept_])


def assert_outliers_have_no_effect(X, y, rows, code, to_storage=np.asarray, **settings):
    """Events with a huge value in a column of positive slope have no loss at the optimum.

    The optimum is therefore that of the other rows, which contain no outlier.
    """
    X, y, inliers = X.copy(), y.copy(), np.setdiff1d(np.arange(len(y)), rows)
    X[rows, 0], y[rows] = code, 1
    model = LogisticRegression(**settings).fit(to_storage(X), y)
    expected = LogisticRegression(**settings, tol=1e-10).fit(to_storage(X[inliers]), y[inliers])
    reference = NewtonReference(X, y, 1 / (model.C * len(y)), model.l1_ratio)
    value, minimum = (
        reference.compute_value(get_parameters(fitted)) for fitted in (model, expected)
    )
    assert model.status_ == "converged" and expected.coef_[0, 0] > 0.1
    assert value <= minimum * (1 + 1e-6)
    assert model.coef_[0, 0] == pytest.approx(expected.coef_[0, 0], rel=0.01)


@pytest.mark.parametrize(
    "code, step, density, to_storage, settings",
    [
        (9999999999, 50, 1, np.asarray, {}),
        (99999999, 50, 1, np.asarray, {"l1_ratio": 1}),
        (9999999999, 20_000, 0.002, np.asarray, {}),
        (9999999999, 20_000, 0.002, sp.csr_array, {"solver": "lbfgs"}),
        (9.97e36, 2, 1, np.float32, {}),
        (np.linspace(1e10, 1e11, 12_000), 5, 0.002, np.asarray, {"solver": "lbfgs"}),
    ],
)
def test_the_slope_is_exact_with_a_code_in_tall_data(code, step, density, to_storage, settings):
    X, y = simulate_data(60_000, 40 if to_storage is not sp.csr_array else 8, density=density)
    assert_outliers_have_no_effect(X, y, np.arange(1, len(y), step), code, to_storage, **settings)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("to_storage", [np.asarray, sp.csr_array])
def test_the_slope_is_exact_with_a_code_in_wide_data(to_storage, l1_ratio):
    X, y = simulate_data(300, 700)
    X[:, 1:] *= np.random.default_rng(1).random((300, 699)) < 0.02
    assert_outliers_have_no_effect(
        X, y, np.array([7, 8]), 9999999999, to_storage, l1_ratio=l1_ratio
    )


def assert_matches_reference(model, X, y, weight=None):
    total_weight = len(y) if weight is None else weight.sum()
    reference = NewtonReference(X, y, 1 / (model.C * total_weight), model.l1_ratio, weight)
    minimum = reference.compute_value(reference.solve())
    assert model.status_ == "converged"
    assert reference.compute_value(get_parameters(model)) == pytest.approx(minimum, rel=1e-6)


@pytest.mark.parametrize("label", range(3))
def test_softmax_with_outliers_and_almost_no_penalty_converges(label):
    X, y = simulate_data(500, 3, class_count=3)
    X[::50, 0], y[::50] = 99999999, label
    assert_matches_reference(LogisticRegression(C=1e10).fit(X, y), X, y)


@st.composite
def draw_problem_with_outliers(draw):
    def draw_choice(*choices):
        return draw(st.sampled_from(choices))

    rng = np.random.default_rng(draw(st.integers(0, 2**31)))
    (row_count, width), class_count = (
        draw_choice((60, 3), (400, 4), (100, 12)),
        draw_choice(2, 2, 3, 4),
    )
    X = rng.normal(size=(row_count, width))
    X[:, 0] = draw_choice(X[:, 0], X[:, 0] > 0, X[:, 0] * (rng.random(row_count) < 0.05))
    logits = X @ rng.normal(size=(width, class_count))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    X = (X + draw_choice(0, 6)) * 10 ** (draw_choice(0, 2) * rng.uniform(-1, 1, width))
    code, share = draw_choice(9999999999, -99999999, 999999, -9999), draw_choice(0, 0.02, 0.3, 0.7)
    same_rows, labels = draw_choice(True, False), draw_choice("equal", "mixed", "unchanged")
    for column in range(draw_choice(1, 2, 3)):
        if column == 0 or not same_rows:
            rows = rng.choice(row_count, max(1, int(share * row_count)), replace=False)
        X[rows, column] = code
        if labels != "unchanged":
            y[rows] = rng.integers(class_count, size=1 if labels == "equal" else len(rows))
    y[:class_count] = np.arange(class_count)
    model = LogisticRegression(
        C=draw_choice(1.0, 0.01, 100.0),
        l1_ratio=draw_choice(0, 0.5, 1),
        solver=draw_choice("auto", "lbfgs"),
    )
    weight = draw_choice(None, np.exp(rng.normal(size=row_count)))
    return model, X.astype(draw_choice(np.float64, np.float32)), y, weight


@settings(max_examples=25, derandomize=True, deadline=None)
@given(draw_problem_with_outliers(), st.sampled_from([np.asarray, sp.csr_array]))
def test_random_problems_with_outliers_reach_the_optimum(case, to_storage):
    model, X, y, weight = case
    assert_matches_reference(model.fit(to_storage(X), y, weight), X, y, weight)


@pytest.fixture(scope="module")
def coded_rows():
    X, y = simulate_data(300, 3)
    X[::30, 0], y[::30] = 1e30, 1
    return ArrayDataset(Design(X), y, 2)


def compute_minimum(rows, strength):
    """Return the optimum of the rows without a code, scaled to a mean over all rows."""
    is_inlier = rows.inputs.dense[:, 0] < 1e30
    share = is_inlier.mean()
    reference = NewtonReference(
        rows.inputs.dense[is_inlier], rows.target[is_inlier], strength / share
    )
    return share * reference.compute_value(reference.solve())


@pytest.mark.parametrize("source", ["disk", "torch"])
def test_every_row_source_reaches_the_optimum(coded_rows, source, tmp_path, monkeypatch):
    data = coded_rows
    if source == "disk":
        parts = map(coded_rows.take, np.array_split(np.arange(300), 3))
        data = build_dataset(Partitions.from_iterable(parts, DiskStore(tmp_path), SINGLE_PROCESS))
    else:
        monkeypatch.setitem(problem.BACKENDS, "cpu", TorchMatrix)
    result = fit(FitConfig(), data)
    assert result.status == "converged"
    assert result.objective == pytest.approx(compute_minimum(coded_rows, 1 / 300), rel=1e-7)


@pytest.mark.slow
def test_ranks_reach_the_optimum_even_if_one_has_no_rows(coded_rows):
    def fit_share(group):
        shares = [*np.array_split(np.arange(300), 2), np.arange(0)]
        parts = Partitions.from_iterable([coded_rows.take(shares[group.rank])], MEMORY_STORE, group)
        return fit(FitConfig(), build_dataset(parts))

    minimum = compute_minimum(coded_rows, 1 / 300)
    for result in run_on_ranks(3, fit_share):
        assert (result.status, result.objective) == ("converged", pytest.approx(minimum, rel=1e-7))


def test_every_point_of_a_path_is_optimal(coded_rows):
    for point in RegularizationPath(FitConfig(), coded_rows).fit_strengths([1, 0.1, 0.01]):
        assert point.status == "converged"
        assert point.objective == pytest.approx(compute_minimum(coded_rows, point.strength))


def test_a_fit_resumes_exactly_from_its_last_steps(coded_rows, tmp_path):
    expected = fit(FitConfig(), coded_rows)
    for epochs in range(expected.iterations - 5, expected.iterations + 1):
        resumed = fit(FitConfig(epochs=epochs), coded_rows, checkpoints=Checkpoints(tmp_path))
    assert (resumed.history, resumed.status) == (expected.history, "converged")


def test_mini_batches_do_not_report_convergence(coded_rows):
    result = fit(FitConfig(batching=Batching(32), epochs=30), coded_rows)
    assert result.status == "max_iterations" and "missing value" in result.advice


@pytest.mark.parametrize(
    "loss, shape, density",
    [
        (Focal(), (1000, 3), 1),
        (Hinge(), (1000, 3), 1),
        (Focal(), (40_000, 50), 0.001),
        (Focal(), (1000, 3), None),
        (Hinge(), (1000, 3), None),
    ],
    ids=["focal", "hinge", "focal-rare", "focal-binary", "hinge-binary"],
)
def test_other_losses_keep_the_slope(loss, shape, density):
    X, y = simulate_data(*shape, density=density or 1)
    if density is None:
        X[:, 0] = X[:, 0] > 0
    config, inliers = FitConfig(loss=loss), np.flatnonzero(np.arange(len(y)) % 50)
    expected = fit(config, ArrayDataset(Design(X[inliers]), y[inliers], 2)).head.weight
    X[::50, 0], y[::50] = 9999999999, 1
    result = fit(config, ArrayDataset(Design(X), y, 2))
    assert result.status == "converged"
    np.testing.assert_allclose(result.head.weight.detach(), expected.detach(), atol=1e-2)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_clean_columns_cost_no_extra_pass(l1_ratio, monkeypatch):
    X, y = simulate_data(50_000, 40, density=0.001)
    X[:, 1], X[:, 2], X[:, 3] = X[:, 1] > 3, X[:, 2].round(), np.exp(X[:, 3])
    X[:, 4] = 1.7e9 + 1e6 * X[:, 4]
    rows = ArrayDataset(Design(X), y, 2)
    config = FitConfig(regularization=Regularization(l1_ratio=l1_ratio))
    passes = fit(config, rows).passes
    monkeypatch.setattr(CertifiedSolver, "supports_loss", lambda loss: False)
    assert passes == fit(config, rows).passes
