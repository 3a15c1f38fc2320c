"""Benchmarks of the estimators: heads, penalties, bounds, paths, inference and hard inputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_sample_weight

from benchmarks import path_libraries
from benchmarks.features import peers
from benchmarks.features.definition import Evaluation, FeatureBenchmark, Implementation, TimedResult
from benchmarks.features.inputs import (
    Generator,
    generate_clicks,
    generate_multilabel,
    generate_numeric,
)
from benchmarks.features.peers import CHOLESKY, adapt_library
from benchmarks.features.task import (
    Task,
    compute_firth_objective,
    compute_sigmoid_losses,
    compute_task_objective,
)

TaskGenerator = Callable[[Generator, int], Task]


def build_estimator(
    score: Callable = compute_task_objective, after_fit: Callable = bool, **options: Any
) -> Implementation:
    """Wrap our estimator. The time includes `after_fit(model)`."""

    def call(task: Task, tol: None) -> Any:
        from torchlogreg import LogisticRegression

        model = LogisticRegression(
            C=task.C, l1_ratio=task.l1_ratio, penalty_factors=task.factors, **options
        )
        # A task lists class weights row by row, for the reference objective.
        weights = None if model.class_weight else task.sample_weight
        after_fit(model.fit(task.X, task.y, weights, offset=task.offset, groups=task.groups))
        return model

    def evaluate(task: Task, model: Any) -> Evaluation:
        return Evaluation(score(task, model.coef_, model.intercept_), str(model.status_))

    return Implementation("torchlogreg", call, evaluate)


def _build_with_summary(**options: Any) -> Implementation:
    return build_estimator(after_fit=lambda model: str(model.summary()), **options)


def with_fields(generate_inputs: TaskGenerator, **fields: Any) -> TaskGenerator:
    return lambda rng, rows: replace(generate_inputs(rng, rows), **fields)


def _with_l1_penalty(
    generate_inputs: TaskGenerator, l1_ratio: float, strength: float = 0.005
) -> TaskGenerator:
    """Set C so that the penalty's share of the objective is the same at every size."""
    return lambda rng, rows: replace(
        generate_inputs(rng, rows), l1_ratio=l1_ratio, C=1 / (strength * rows)
    )


def _generate_wide(rng: Generator, width: int) -> Task:
    task = generate_numeric(
        rng, 300, width // 5 * 5, logit_std=4, nonzero_share=30 / width, scale_decades=0.3
    )
    return replace(task, l1_ratio=1.0, C=0.1)


def _generate_hashed(rng: Generator, rows: int) -> Task:
    task = generate_clicks(rng, rows)
    X = task.X
    return replace(task, X=type(X)((X.data, X.indices * 52, X.indptr), (rows, 2**20)))


def _generate_weighted(rng: Generator, rows: int) -> Task:
    return replace(generate_numeric(rng, rows), sample_weight=rng.lognormal(0, 1, rows))


def _generate_balanced(rng: Generator, rows: int) -> Task:
    task = generate_numeric(rng, rows, center=-4)
    return replace(task, sample_weight=compute_sample_weight("balanced", task.y))


def _generate_offset(rng: Generator, rows: int) -> Task:
    task = generate_numeric(rng, rows)
    return replace(task, offset=rng.normal(task.y / 2, 0.7))


def _generate_clustered(rng: Generator, rows: int) -> Task:
    return replace(_generate_unpenalised(rng, rows), groups=rng.integers(rows // 10, size=rows))


def _generate_sorted(rng: Generator, rows: int) -> Task:
    task = _generate_five_classes(rng, rows)
    order = task.y.argsort()
    return Task(task.X[order], task.y[order])


def _generate_float32(rng: Generator, rows: int) -> Task:
    task = generate_numeric(rng, rows)
    return Task(task.X.astype(np.float32), task.y)


def _build_path_generator(
    l1_ratio: float, Cs: np.ndarray
) -> Callable[[Generator, int], path_libraries.PathTask]:
    def generate_inputs(rng: Generator, rows: int) -> path_libraries.PathTask:
        task = _generate_few_effects(rng, rows - rows % path_libraries.FOLD_COUNT)
        return path_libraries.PathTask(task.X, task.y, Cs / rows, l1_ratio)

    return generate_inputs


def _build_path_runner(name: str, run: Callable, tolerance: float | None = 1e-3) -> Implementation:
    def evaluate(task: path_libraries.PathTask, paths: np.ndarray) -> Evaluation:
        """Return the sum of the objectives along the first fold's path."""
        X, y = task.X[task.fold > 0], task.y[task.fold > 0]
        fits = zip(task.Cs, paths[0], strict=True)
        return Evaluation(
            sum(
                compute_task_objective(Task(X, y, C, task.l1_ratio), w[None, :-1], w[-1:])
                for C, w in fits
            )
        )

    def call(task: path_libraries.PathTask, tol: float | None) -> TimedResult:
        seconds, paths = run(task, tol, path_libraries.FOLD_COUNT)
        return TimedResult(paths, seconds)

    return Implementation(name, call, evaluate, tolerance=tolerance)


def _define_fit(
    name: str,
    generate_inputs: Any,
    usual_count: int,
    shape: str,
    peer: Implementation | None,
    **options: Any,
) -> FeatureBenchmark:
    return FeatureBenchmark(
        name,
        "estimator",
        generate_inputs,
        usual_count,
        shape,
        options.pop("implementation", build_estimator()),
        peer,
        **options,
    )


_generate_five_classes = partial(generate_numeric, outputs=5)
_generate_few_effects = partial(generate_numeric, nonzero_share=0.3)
_generate_unpenalised = with_fields(partial(generate_numeric, width=20), C=np.inf)
_our_path = _build_path_runner("torchlogreg", path_libraries.run_torchlogreg, None)
_GLUM, _LIBLINEAR, _SAGA = adapt_library("glum"), adapt_library("LIBLINEAR"), adapt_library("saga")

ROWS = [
    _define_fit("sigmoid, L2", generate_numeric, 100_000, "× 40", CHOLESKY),
    _define_fit("float32", _generate_float32, 100_000, "× 40", CHOLESKY),
    _define_fit("softmax", _generate_five_classes, 20_000, "× 40, 5 classes", CHOLESKY),
    _define_fit(
        "one-vs-rest",
        with_fields(_generate_five_classes, loss=compute_sigmoid_losses),
        20_000,
        "× 40, 5 classes",
        peers.ONE_VS_REST,
        implementation=build_estimator(multi_class="ovr"),
    ),
    _define_fit(
        "multilabel",
        with_fields(generate_multilabel, loss=compute_sigmoid_losses),
        15_000,
        "× 40, 8 labels",
        peers.ONE_VS_REST,
    ),
    _define_fit("L1", _with_l1_penalty(_generate_few_effects, 1.0), 100_000, "× 40", _GLUM),
    _define_fit(
        "L1, wide", _generate_wide, 4000, "columns, 300 rows", adapt_library("skglm"), min_count=200
    ),
    _define_fit(
        "L2, wide",
        with_fields(_generate_wide, l1_ratio=0.0),
        4000,
        "columns, 300 rows",
        adapt_library("newton-cg"),
        min_count=200,
    ),
    _define_fit(
        "elastic net", _with_l1_penalty(_generate_few_effects, 0.5), 100_000, "× 40", _GLUM
    ),
    _define_fit("no penalty", _generate_unpenalised, 100_000, "× 20", CHOLESKY),
    _define_fit(
        "Firth",
        _generate_unpenalised,
        20_000,
        "× 20",
        peers.FIRTH,
        implementation=build_estimator(compute_firth_objective, firth=True, intervals="wald"),
    ),
    _define_fit("sparse, L2", generate_clicks, 30_000, "× 20,000", _LIBLINEAR),
    _define_fit("hashed features", _generate_hashed, 10_000, "× 1,048,576", _LIBLINEAR),
    _define_fit(
        "sparse, L1", with_fields(generate_clicks, l1_ratio=1.0), 30_000, "× 20,000", _LIBLINEAR
    ),
    _define_fit(
        "optimizer newton",
        generate_numeric,
        100_000,
        "× 40",
        CHOLESKY,
        implementation=build_estimator(solver="newton"),
    ),
    _define_fit(
        "optimizer lbfgs",
        partial(generate_numeric, scale_decades=0.3),
        100_000,
        "× 40",
        adapt_library("lbfgs"),
        implementation=build_estimator(solver="lbfgs"),
    ),
    _define_fit("row weights", _generate_weighted, 100_000, "× 40", CHOLESKY),
    _define_fit(
        "class weights",
        _generate_balanced,
        100_000,
        "× 40",
        CHOLESKY,
        implementation=build_estimator(class_weight="balanced"),
    ),
    _define_fit("offset", _generate_offset, 100_000, "× 40", peers.build_glum()),
    _define_fit(
        "bounds",
        generate_numeric,
        100_000,
        "× 40",
        peers.build_glum(lower_bounds=np.zeros(40)),
        implementation=build_estimator(bounds=(0, np.inf)),
    ),
    _define_fit(
        "penalty factors",
        with_fields(_with_l1_penalty(_generate_few_effects, 0.5), factors=np.arange(40.0) % 4),
        100_000,
        "× 40",
        peers.build_glum(),
    ),
    _define_fit(
        "cross-validated L2 path",
        _build_path_generator(0.0, np.geomspace(1, 1e5, 10)),
        10_000,
        "× 40, 5 folds, 10 Cs",
        implementation=_our_path,
        peer=_build_path_runner(
            "newton-cholesky", partial(path_libraries.run_scikit_learn, "newton-cholesky")
        ),
    ),
    _define_fit(
        "cross-validated L1 path",
        _build_path_generator(1.0, np.geomspace(2, 1e4, 30)),
        5000,
        "× 40, 5 folds, 30 Cs",
        _build_path_runner("glum", path_libraries.run_glum),
        implementation=_our_path,
    ),
    _define_fit(
        "Wald table",
        _generate_unpenalised,
        50_000,
        "× 20",
        peers.build_statsmodels("nonrobust"),
        implementation=_build_with_summary(),
    ),
    _define_fit(
        "robust table",
        _generate_unpenalised,
        50_000,
        "× 20",
        peers.build_statsmodels("HC0"),
        implementation=_build_with_summary(covariance="robust"),
    ),
    _define_fit(
        "cluster table",
        _generate_clustered,
        50_000,
        "× 20",
        peers.build_statsmodels("cluster"),
        implementation=_build_with_summary(covariance="cluster"),
    ),
    _define_fit(
        "profile table",
        _generate_unpenalised,
        3000,
        "× 20",
        peers.build_profiler(0.0),
        implementation=_build_with_summary(intervals="profile"),
    ),
    _define_fit(
        "Firth profile table",
        _generate_unpenalised,
        1000,
        "× 20",
        peers.build_profiler(0.5),
        min_count=200,
        implementation=_build_with_summary(
            score=compute_firth_objective, firth=True, intervals="profile"
        ),
    ),
    _define_fit("20 rows", partial(generate_numeric, width=5), 20, "× 5", CHOLESKY, min_count=10),
    _define_fit(
        "1,000 classes",
        partial(generate_numeric, width=20, outputs=1000, logit_std=4, scale_decades=0.3),
        4000,
        "× 20",
        adapt_library("newton-cg"),
        min_count=2000,
    ),
    _define_fit(
        "0.1% positives", partial(generate_numeric, center=-8.9), 100_000, "× 40", CHOLESKY
    ),
    _define_fit(
        "nearly separable", partial(generate_numeric, logit_std=200), 50_000, "× 40", CHOLESKY
    ),
    _define_fit(
        "C = 1e6",
        with_fields(partial(_generate_five_classes, logit_std=8), C=1e6),
        10_000,
        "× 40, 5 classes",
        CHOLESKY,
    ),
    _define_fit(
        "sparse softmax",
        partial(generate_clicks, width=5000, outputs=10),
        8000,
        "× 5,000, 10 classes",
        adapt_library("newton-cg"),
    ),
    _define_fit(
        "L1 softmax",
        _with_l1_penalty(partial(_generate_few_effects, outputs=5, scale_decades=0.3), 1.0),
        10_000,
        "× 40, 5 classes",
        _SAGA,
    ),
    _define_fit(
        "sparse L1 softmax",
        with_fields(partial(generate_clicks, width=5000, outputs=5), l1_ratio=1.0),
        5000,
        "× 5,000, 5 classes",
        _SAGA,
    ),
    _define_fit("sorted by class", _generate_sorted, 20_000, "× 40, 5 classes", CHOLESKY),
]
