"""Sparse columns that are mostly empty, or that are the levels of categories."""

from dataclasses import replace

import numpy as np
import pytest
from optimum import assert_optimal
from scipy import sparse
from sklearn.linear_model import LogisticRegression as SklearnRegression

from torchlogreg import LogisticRegression
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.solvers.exact.preconditioners import OneHotGroups
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit
from torchlogreg.training.path import RegularizationPath
from torchlogreg.training.problem import build_problem


def make_dataset(X, y):
    return ArrayDataset(Design(np.empty((len(y), 0)), Csr.from_scipy(X)), y, int(y.max()) + 1)


def make_hashed_data(class_count=2):
    """Return a matrix of 300 columns, the same cells in 30,000 columns, and the target."""
    rng = np.random.default_rng(0)
    X = sparse.random_array((400, 300), density=0.05, format="csr", random_state=rng)
    y = (X @ rng.normal(size=(300, class_count)) + rng.gumbel(size=(400, class_count))).argmax(1)
    return X, sparse.csr_array((X.data, X.indices * 100, X.indptr), (400, 30_000)), y


@pytest.mark.parametrize(("class_count", "l1_ratio"), [(2, 0), (2, 1), (3, 0.5)])
def test_empty_columns_change_nothing(class_count, l1_ratio):
    X, X_wide, y = make_hashed_data(class_count)
    model = LogisticRegression(l1_ratio=l1_ratio).fit(X_wide, y)
    used = model.coef_[:, ::100]
    assert np.count_nonzero(model.coef_) == np.count_nonzero(used) > 0
    model.coef_ = used
    assert_optimal(model, X, y)


def test_a_path_and_a_resumed_fit_over_empty_columns(tmp_path):
    X, X_wide, y = make_hashed_data()
    wide, narrow = (
        RegularizationPath(FitConfig(), make_dataset(cells, y)).fit_strengths([0.1, 0.01])
        for cells in (X_wide, X)
    )
    assert [p.objective for p in wide] == pytest.approx([p.objective for p in narrow], rel=1e-6)
    rows, checkpoints = make_dataset(X_wide, y), Checkpoints(tmp_path)
    assert fit(FitConfig(epochs=2), rows, checkpoints=checkpoints).status == "max_iterations"
    assert fit(FitConfig(), rows, checkpoints=checkpoints).head.weight.equal(
        fit(FitConfig(), rows).head.weight
    )


def make_one_hot_data(rows=6000, levels=(3, 10, 3000)):
    rng = np.random.default_rng(0)
    codes = [(count * rng.random(rows) ** 2).astype(int) for count in levels]
    blocks = [
        sparse.identity(count, format="csr")[indexes]
        for count, indexes in zip(levels, codes, strict=True)
    ]
    X = sparse.hstack([rng.normal(size=(rows, 2)), *blocks], format="csr")
    return X, (X @ rng.normal(size=X.shape[1]) > rng.logistic(size=rows)).astype(int)


def test_many_levels_reach_the_optimum_where_each_category_sums_to_zero(general_solvers):
    X, y = make_one_hot_data()
    model, reference = (
        LogisticRegression().fit(X, y),
        SklearnRegression(solver="newton-cg", tol=1e-12).fit(X, y),
    )
    assert "diagonal" in model.solver_
    np.testing.assert_allclose(model.coef_[0, 2:15], reference.coef_[0, 2:15], atol=2e-3)
    for levels in np.split(model.coef_[0, 2:], [3, 13]):
        assert abs(levels.sum()) < 1e-8


def test_binary_columns_are_a_one_hot_group_only_if_each_row_sums_to_one():
    flags = np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 20, float)
    rows = make_dataset(sparse.csr_array(flags), np.arange(80) % 2)
    assert OneHotGroups.find_groups(build_problem(FitConfig(), rows, None).objective) is None
    flags[:, 1] = 1 - flags[:, 0]
    rows = replace(rows, inputs=make_dataset(sparse.csr_array(flags), rows.target).inputs)
    groups = OneHotGroups.find_groups(build_problem(FitConfig(), rows, None).objective)
    assert groups.group_ids.tolist() == [1, 1, 0]


def test_a_level_that_the_first_hessian_misses_is_fitted_exactly():
    X, y = make_one_hot_data(rows=70_000, levels=(3, 10))
    rare = sparse.csr_array(([1.0, 1.0], ([11, 12], [0, 0])), (70_000, 1))
    X, y[11:13] = sparse.hstack([X, rare], format="csr"), (0, 1)
    assert_optimal(LogisticRegression(C=1e4).fit(X, y), X, y)
