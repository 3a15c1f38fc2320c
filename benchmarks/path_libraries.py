"""An adapter for each library that cross-validates a path.

Each `run_*` function takes a task, a tolerance and the number of folds to run. It returns the
elapsed seconds and the coefficients: folds × Cs × (columns + intercept).
"""

import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.libraries import CORE_COUNT, MAX_ITERATIONS

FOLD_COUNT = 5
PathResult = tuple[float, np.ndarray]


@dataclass(frozen=True)
class PathTask:
    """The folds are equal in size, so each C is the same strength in all of them."""

    X: np.ndarray
    y: np.ndarray
    Cs: np.ndarray
    l1_ratio: float

    @property
    def fold(self) -> np.ndarray:
        return np.arange(len(self.y)) % FOLD_COUNT

    @property
    def strengths(self) -> np.ndarray:
        return 1 / (self.Cs * np.count_nonzero(self.fold))

    def get_splits(self, fold_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        fold = self.fold
        return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(fold_count)]


def _time_estimator(
    estimator_class: type, task: PathTask, fold_count: int, **options
) -> PathResult:
    common = {"scoring": "neg_log_loss", "use_legacy_attributes": False}
    model = estimator_class(
        Cs=task.Cs, l1_ratios=[task.l1_ratio], cv=task.get_splits(fold_count), **common, **options
    )
    start = time.perf_counter()
    model.fit(task.X, task.y)
    return time.perf_counter() - start, model.coefs_paths_[:, 0, :, 0]


def run_torchlogreg(task: PathTask, tol: float | None, fold_count: int) -> PathResult:
    from torchlogreg import LogisticRegressionCV

    return _time_estimator(LogisticRegressionCV, task, fold_count, **({"tol": tol} if tol else {}))


def run_scikit_learn(solver: str, task: PathTask, tol: float, fold_count: int) -> PathResult:
    from sklearn.linear_model import LogisticRegressionCV

    return _time_estimator(
        LogisticRegressionCV, task, fold_count, solver=solver, tol=tol, max_iter=MAX_ITERATIONS
    )


def _time_each_fold(path: Callable, task: PathTask, tol: float, fold_count: int) -> PathResult:
    start, paths = time.perf_counter(), []
    for train, validation in task.get_splits(fold_count):
        paths.append(path(np.asfortranarray(task.X[train]), task.y[train], task.strengths, tol))
        _ = task.X[validation] @ paths[-1][:, :-1].T
    return time.perf_counter() - start, np.array(paths)


def _fit_glum_path(X, y, strengths, tol):
    from glum import GeneralizedLinearRegressor

    options = {"l1_ratio": 1, "gradient_tol": tol, "max_iter": MAX_ITERATIONS}
    model = GeneralizedLinearRegressor(
        family="binomial", alpha_search=True, alpha=list(strengths), **options
    ).fit(X, y)
    return np.column_stack([model.coef_path_, model.intercept_path_])


def _fit_skglm_path(X, y, strengths, tol):
    from skglm.datafits import Logistic
    from skglm.penalties import L1
    from skglm.solvers import ProxNewton

    solver, signs = ProxNewton(tol=tol, max_iter=1000, fit_intercept=True), 2.0 * y - 1
    path = [np.zeros(X.shape[1] + 1)]
    for strength in strengths:
        theta = path[-1].copy()
        logits = X @ theta[:-1] + theta[-1]
        path.append(solver.solve(X, signs, Logistic(), L1(strength), theta, logits)[0])
    return np.array(path[1:])


run_glum = partial(_time_each_fold, _fit_glum_path)


def run_glmnet(task: PathTask, tol: float, fold_count: int) -> PathResult:
    with TemporaryDirectory() as temporary_path:
        arrays = {"X": task.X.T, "y": task.y, "fold": task.fold, "strengths": task.strengths}
        for name, array in arrays.items():
            np.ascontiguousarray(array, np.float64).tofile(Path(temporary_path, name))
        script = Path(__file__).with_name("glmnet_folds.R")
        command = ["Rscript", script, temporary_path, *map(str, (tol, fold_count, CORE_COUNT))]
        seconds = float(subprocess.check_output(command))
        return seconds, np.fromfile(Path(temporary_path, "paths")).reshape(
            fold_count, len(task.Cs), -1
        )


@cache
def _has_glmnet() -> bool:
    check = ["Rscript", "-e", "quit(status = !nzchar(system.file(package = 'glmnet')))"]
    return bool(shutil.which("Rscript")) and subprocess.run(check).returncode == 0


@dataclass(frozen=True)
class PathPeer:
    name: str
    run: Callable[[PathTask, float, int], PathResult]
    is_installed: Callable[[], object]
    # Loosest first.
    tolerances: tuple[float, ...] = tuple(10.0**-k for k in range(2, 11))
    # Whether it has thread pools to limit, and whether its time is that of its folds in turn.
    is_threaded: bool = True
    scales_by_fold: bool = False
    # For one fold.
    timeout_seconds: float = 2.5


L2_PEERS = [
    PathPeer(f"scikit-learn {solver}", partial(run_scikit_learn, solver), lambda: True)
    for solver in ("newton-cholesky", "lbfgs", "newton-cg")
]
L1_PEERS = [
    PathPeer(
        "glmnet",
        run_glmnet,
        _has_glmnet,
        tuple(10.0**-k for k in range(7, 15)),
        is_threaded=False,
        timeout_seconds=15,
    ),
    PathPeer(
        "skglm",
        partial(_time_each_fold, _fit_skglm_path),
        lambda: find_spec("skglm"),
        scales_by_fold=True,
    ),
    PathPeer("glum", run_glum, lambda: find_spec("glum"), scales_by_fold=True),
]
