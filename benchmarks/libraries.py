"""An adapter for each library in the race. All minimise the objective in objective.py."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import joblib
import numpy as np
from scipy import sparse

from benchmarks.workloads import Problem

CORE_COUNT = joblib.cpu_count()
MAX_ITERATIONS = 100_000  # iterations: only the tolerance may end a fit
HESSIAN_BYTES = 2e9
NO_SOFTMAX = "no softmax"
NO_L1 = "no L1"


@dataclass(frozen=True)
class Library:
    """Adapts one library's interface. Only `fit` is timed."""

    name: str
    module_name = ""
    threads = tuple(sorted({CORE_COUNT, 1}, reverse=True))
    supports_float32 = True

    def find_unsupported_reason(self, problem: Problem) -> str | None:
        """Return why this library cannot fit `problem`, or None if it can."""
        return None

    def import_module(self) -> None:
        __import__(self.module_name)

    def convert_data(self, problem: Problem) -> Any:
        """Return the rows in the library's native format."""
        return problem.X

    def compile_kernels(self, sample: Problem) -> None:
        """Compile on `sample` before forking, so that child processes inherit the code."""

    def fit(self, data: Any, problem: Problem, tol: float | None, threads: int) -> Any:
        raise NotImplementedError

    def get_coefficients(self, model: Any) -> tuple[np.ndarray, np.ndarray]:
        return np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)


class Torchlogreg(Library):
    module_name = "torchlogreg.estimator"

    def fit(self, data, problem, tol, threads):
        from torchlogreg import LogisticRegression

        model = LogisticRegression(C=problem.C, l1_ratio=problem.l1_ratio)
        # The race gives no tolerance; a tight one is for finding the best objective.
        return model.set_params(tol=tol or model.tol).fit(data, problem.y)


@dataclass(frozen=True)
class ScikitLearn(Library):
    solver: str
    module_name = "sklearn.linear_model"

    def find_unsupported_reason(self, problem):
        if problem.l1_ratio and self.solver != "saga":
            return NO_L1
        return _check_hessian_size(problem) if self.solver == "newton-cholesky" else None

    def fit(self, data, problem, tol, threads):
        from sklearn.linear_model import LogisticRegression

        options = {"solver": self.solver, "tol": tol, "max_iter": MAX_ITERATIONS, "random_state": 0}
        model = LogisticRegression(C=problem.C, l1_ratio=problem.l1_ratio, **options)
        return model.fit(data, problem.y)


class Saga(ScikitLearn):
    threads = (1,)


@dataclass(frozen=True)
class Intelex(Library):
    solver: str
    module_name = "sklearnex.linear_model"

    def find_unsupported_reason(self, problem):
        # It delegates these to scikit-learn, which is in the race already.
        return NO_L1 if problem.l1_ratio else "no sparse" if problem.sparse else None

    def fit(self, data, problem, tol, threads):
        from sklearnex.linear_model import LogisticRegression

        if self.solver == "newton-cg":
            os.environ["SKLEARNEX_PREVIEW"] = "1"
        # Its tolerance bounds the gradient of the summed loss, where the others' bound the mean's.
        tol *= len(problem.y)
        options = {"solver": self.solver, "tol": tol, "max_iter": MAX_ITERATIONS, "n_jobs": threads}
        return LogisticRegression(C=problem.C, **options).fit(data, problem.y)


class Liblinear(Library):
    module_name = "liblinear.liblinearutil"
    threads = (1,)
    supports_float32 = False

    def find_unsupported_reason(self, problem):
        if problem.classes > 2:
            return NO_SOFTMAX
        return "no elastic net" if 0 < problem.l1_ratio < 1 else None

    def convert_data(self, problem):
        from liblinear import liblinear

        return liblinear.problem(problem.y, _convert_to_csr(problem.X), bias=1)

    def fit(self, data, problem, tol, threads):
        from liblinear.liblinearutil import train

        # -R leaves the intercept unpenalised; the dual solver, -s 7, cannot.
        solver = 6 if problem.l1_ratio else 0
        return train(data, f"-s {solver} -c {problem.C!r} -e {tol!r} -B 1 -R -q")

    def get_coefficients(self, model):
        weight, bias = model.get_decfun(model.get_labels().index(1))
        return np.array([weight]), np.array([bias])


class Glum(Library):
    module_name = "glum"

    def find_unsupported_reason(self, problem):
        if not find_spec(self.module_name):
            return "not installed"
        if problem.classes > 2:
            return NO_SOFTMAX
        return _check_hessian_size(problem) if problem.l1_ratio else None

    def convert_data(self, problem):
        import tabmat

        if not problem.sparse:
            return tabmat.DenseMatrix(np.asfortranarray(problem.X))
        # This stores well-filled columns densely, as glum does with a data frame.
        return tabmat.from_csc(problem.X.tocsc())

    def fit(self, data, problem, tol, threads):
        from glum import GeneralizedLinearRegressor

        return GeneralizedLinearRegressor(
            family="binomial",
            alpha=_compute_strength(problem),
            l1_ratio=problem.l1_ratio,
            solver="lbfgs" if _check_hessian_size(problem) else "auto",
            gradient_tol=tol,
            max_iter=MAX_ITERATIONS,
        ).fit(data, problem.y)


class Skglm(Library):
    module_name = "skglm"
    supports_float32 = False

    def find_unsupported_reason(self, problem):
        return NO_SOFTMAX if problem.classes > 2 else None

    def convert_data(self, problem):
        X = problem.X.tocsc() if problem.sparse else np.asfortranarray(problem.X)
        return X, 2.0 * problem.y - 1

    def compile_kernels(self, sample):
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1):
            self.fit(self.convert_data(sample), sample, 1e-2, 1)

    def fit(self, data, problem, tol, threads):
        from skglm.datafits import Logistic
        from skglm.penalties import L1_plus_L2
        from skglm.solvers import ProxNewton

        # The parts of its SparseLogisticRegression, without the checks of the input.
        solver = ProxNewton(tol=tol, max_iter=1000, fit_intercept=True)
        return solver.solve(
            *data, Logistic(), L1_plus_L2(_compute_strength(problem), problem.l1_ratio)
        )[0]

    def get_coefficients(self, model):
        return model[None, :-1], model[-1:]


TORCHLOGREG = Torchlogreg("torchlogreg")
PEERS = {
    peer.name: peer
    for peer in (
        *(ScikitLearn(name, name) for name in ("lbfgs", "newton-cg", "newton-cholesky")),
        Saga("saga", "saga"),
        Liblinear("LIBLINEAR"),
        Glum("glum"),
        Skglm("skglm"),
        *(Intelex(f"intelex {name}", name) for name in ("lbfgs", "newton-cg")),
    )
}


def _compute_strength(problem: Problem) -> float:
    return 1 / (problem.C * len(problem.y))


def _check_hessian_size(problem: Problem) -> str | None:
    parameter_count = problem.X.shape[1] * (problem.classes if problem.classes > 2 else 1)
    size = 8 * parameter_count**2
    return f"{size / 1e9:.0f} GB Hessian" if size > HESSIAN_BYTES else None


def _convert_to_csr(X: Any) -> Any:
    if sparse.issparse(X):
        return X
    # Storing every cell takes a fraction of the time that looking for zeros does.
    rows, width = X.shape
    columns = np.tile(np.arange(width, dtype=np.int32), rows)
    return sparse.csr_matrix((X.ravel(), columns, np.arange(rows + 1) * width), X.shape)
