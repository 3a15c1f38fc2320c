"""Adapters that fit a `Task` with other libraries."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.features.definition import Evaluation, Implementation
from benchmarks.features.task import Task, compute_firth_objective, compute_task_objective
from benchmarks.libraries import CORE_COUNT, MAX_ITERATIONS, PEERS

FIRST_TOLERANCE = 1e-2


def _get_coefficients(model: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)


def wrap_fit(
    name: str,
    call: Callable,
    get_coefficients: Callable = _get_coefficients,
    score: Callable = compute_task_objective,
    tolerance: float | None = FIRST_TOLERANCE,
) -> Implementation:
    def evaluate(task: Task, model: Any) -> Evaluation:
        return Evaluation(score(task, *get_coefficients(model)))

    return Implementation(name, call, evaluate, tolerance=tolerance)


def adapt_library(name: str) -> Implementation:
    """Wrap the race's peer `name`. As in the race, its data conversion is not timed."""
    library = PEERS[name]
    implementation = wrap_fit(
        name, lambda inputs, tol: library.fit(*inputs, tol, CORE_COUNT), library.get_coefficients
    )
    return replace(
        implementation,
        prepare=lambda task: (library.convert_data(task), task),
        preload=library.compile_kernels,
    )


def _build_cholesky(task: Task, tol: float) -> LogisticRegression:
    return LogisticRegression(C=task.C, solver="newton-cholesky", tol=tol, max_iter=MAX_ITERATIONS)


def _fit_one_vs_rest(task: Task, tol: float) -> Any:
    from sklearn.multiclass import OneVsRestClassifier

    return OneVsRestClassifier(_build_cholesky(task, tol)).fit(task.X, task.y)


def _stack_coefficients(model: Any) -> tuple[np.ndarray, ...]:
    return tuple(map(np.concatenate, zip(*map(_get_coefficients, model.estimators_), strict=True)))


def build_glum(**options: Any) -> Implementation:
    def call(task: Task, tol: float) -> Any:
        from glum import GeneralizedLinearRegressor

        factors = {} if task.factors is None else {"P1": task.factors, "P2": task.factors}
        penalty = {"alpha": 1 / (task.C * len(task.y)), "l1_ratio": task.l1_ratio, **factors}
        model = GeneralizedLinearRegressor(
            family="binomial", gradient_tol=tol, max_iter=MAX_ITERATIONS, **penalty, **options
        )
        return model.fit(task.X, task.y, offset=task.offset)

    return wrap_fit("glum", call)


def build_statsmodels(covariance: str) -> Implementation:
    """Wrap statsmodels' Logit. Unlike ours, it has no rank check or marginal effects."""

    def call(task: Task, tol: None) -> Any:
        from statsmodels.discrete.discrete_model import Logit

        model = Logit(task.y, np.column_stack([task.X, np.ones(len(task.y))]), check_rank=False)
        clusters = None if task.groups is None else {"groups": task.groups}
        result = model.fit(disp=0, cov_type=covariance, cov_kwds=clusters)
        str(result.summary())
        return result.params

    return wrap_fit("statsmodels", call, lambda w: (w[None, :-1], w[-1:]), tolerance=None)


def _fit_firth(task: Task, weight: float = 0.5) -> Any:
    from firthmodels import FirthLogisticRegression

    return FirthLogisticRegression(penalty_weight=weight, max_iter=100).fit(task.X, task.y)


def build_profiler(weight: float) -> Implementation:
    """Wrap profile intervals and likelihood-ratio tests. `weight` is 0.5 for Firth, else 0."""

    def call(task: Task, tol: None) -> Any:
        model = _fit_firth(task, weight).lrt()
        model.conf_int(method="pl")
        return model

    implementation = wrap_fit(
        "firthmodels", call, score=compute_firth_objective if weight else compute_task_objective
    )
    return _with_precompilation(implementation)


def _with_precompilation(implementation: Implementation) -> Implementation:
    return replace(
        implementation, tolerance=None, preload=lambda task: implementation.call(task, None)
    )


CHOLESKY = wrap_fit(
    "newton-cholesky",
    lambda task, tol: _build_cholesky(task, tol).fit(task.X, task.y, task.sample_weight),
)
ONE_VS_REST = wrap_fit("OneVsRestClassifier", _fit_one_vs_rest, _stack_coefficients)
FIRTH = _with_precompilation(
    wrap_fit("firthmodels", lambda task, tol: _fit_firth(task), score=compute_firth_objective)
)
