import csv

import numpy as np
import pytest
from PIL import Image
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import expit
from selection_tables import make_classification_data, name_columns, prepare_table
from sklearn import metrics
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchlogreg.data.writers import write_csv
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.model.losses import Hinge
from torchlogreg.model.penalties import Regularization
from torchlogreg.report.plots.path import plot_search
from torchlogreg.selection.folds import make_splits
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.result import select_penalty
from torchlogreg.selection.search import PenaltyGrid
from torchlogreg.selection.sources import TableFoldSource
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

LASSO = FitConfig(regularization=Regularization(l1_ratio=1.0))
STRENGTHS = [0.3, 0.01]
pytestmark = pytest.mark.filterwarnings("ignore:The weakest strength")


def run_cross_validation(data, fit_config=None, **settings):
    """Return the selection and the splits that it used."""
    cv = CrossValidation(**({"folds": 3, "strengths": STRENGTHS} | settings))
    splits = make_splits(TableFoldSource(data.rows, data.options), cv)
    return select_penalty(
        fit_config or FitConfig(), TableFoldSource(data.rows, data.options), cv
    ), splits


def build_ridge(strength, total_weight, **options):
    C = 1 / (strength * total_weight)
    return LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-11, **options)


@pytest.mark.parametrize(("head", "classes"), [("auto", 2), ("softmax", 3), ("sigmoid", 3)])
@pytest.mark.parametrize(
    ("l1_ratio", "sparse"), [(0.0, False), (0.0, True), (0.5, False), (1.0, True)]
)
def test_each_point_of_a_path_equals_a_cold_fit(l1_ratio, head, classes, sparse):
    X, y = make_classification_data(classes=classes)
    design = Design(np.empty((len(X), 0)), Csr.from_scipy(csr_array(X))) if sparse else Design(X)
    dataset, fit_config = ArrayDataset(design, y, classes), FitConfig(head=head)
    grid = PenaltyGrid(l1_ratio, np.geomspace(1, 1e-3, 5))
    for index, point in enumerate(grid.fit_path(fit_config, dataset, None)):
        cold_fit = fit(grid.apply_penalty(fit_config, index), dataset)
        assert point.objective == pytest.approx(cold_fit.objective, rel=1e-7)
        assert point.weight == pytest.approx(cold_fit.head.weight.detach().numpy(), abs=2e-4)


SCORERS = {
    "log_loss": lambda y, p, w: metrics.log_loss(y, p, sample_weight=w),
    "brier": lambda y, p, w: metrics.brier_score_loss(y, p, sample_weight=w),
    "accuracy": lambda y, p, w: metrics.accuracy_score(y, p.argmax(1), sample_weight=w),
    "balanced_accuracy": lambda y, p, w: metrics.balanced_accuracy_score(
        y, p.argmax(1), sample_weight=w
    ),
    "roc_auc": lambda y, p, w: metrics.roc_auc_score(*get_ranking_arguments(y, p), sample_weight=w),
    "average_precision": lambda y, p, w: metrics.average_precision_score(
        *get_ranking_arguments(y, p), sample_weight=w
    ),
}


def get_ranking_arguments(y, p):
    return (y, p[:, 1]) if p.shape[1] == 2 else (np.eye(p.shape[1])[y], p)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("metric", SCORERS)
def test_weighted_scores_equal_scikit_learns(metric, classes):
    X, y = make_classification_data(classes=classes)
    w = np.random.default_rng(1).uniform(0.2, 3, len(y))
    data = prepare_table(name_columns(X) | {"y": y, "w": w}, weight="w")
    selection, splits = run_cross_validation(data, metric=metric)
    for scores, (train, validation) in zip(selection.curve.scores, splits, strict=True):
        Z = StandardScaler().fit(X[train], sample_weight=w[train]).transform(X)
        for score, strength in zip(scores, STRENGTHS, strict=True):
            model = build_ridge(strength, w[train].sum()).fit(Z[train], y[train], w[train])
            expected = SCORERS[metric](
                y[validation], model.predict_proba(Z[validation]), w[validation]
            )
            assert score == pytest.approx(expected, abs=1e-6)


def test_imputation_and_scaling_are_refitted_in_each_fold():
    X, y = make_classification_data()
    X[::5, 0], X[7, 1] = np.nan, 12
    selection, splits = run_cross_validation(prepare_table(name_columns(X) | {"y": y}))
    for scores, (train, validation) in zip(selection.curve.scores, splits, strict=True):
        Z = make_pipeline(SimpleImputer(), StandardScaler()).fit(X[train]).transform(X)
        Z = np.column_stack([Z, np.isnan(X[:, 0])])
        model = build_ridge(STRENGTHS[1], len(train)).fit(Z[train], y[train])
        expected = metrics.log_loss(y[validation], model.predict_proba(Z[validation]))
        assert scores[1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("multilabel", [False, True])
def test_independent_outputs_equal_one_vs_rest(multilabel):
    X, y = make_classification_data(classes=3)
    Y = np.eye(3, dtype=int)[y]
    targets = {f"y{k}": Y[:, k] for k in range(3)} if multilabel else {"y": y}
    data = prepare_table(
        name_columns(X) | targets, target=list(targets), scale="none", multilabel=True
    )
    selection, splits = run_cross_validation(data, FitConfig(head="sigmoid"))
    train, validation = splits[0]
    model = OneVsRestClassifier(build_ridge(STRENGTHS[1], len(train)))
    p = model.fit(X[train], (Y if multilabel else y)[train]).predict_proba(X[validation])
    pair = (Y[validation].ravel(), p.ravel()) if multilabel else (y[validation], p)
    assert selection.curve.scores[0, 1] == pytest.approx(metrics.log_loss(*pair), abs=1e-6)


def test_class_weights_offsets_factors_and_bounds_hold_inside_the_folds():
    X, y = make_classification_data()
    offset = np.random.default_rng(2).normal(size=len(y))
    constraints = {"factors": {"c1": 0, "c2": 5}, "bounds": {"c0": (None, 0.4)}}
    columns = name_columns(X) | {"o": offset, "y": y}
    data = prepare_table(columns, offset="o", scale="none", **constraints)
    selection, splits = run_cross_validation(data, FitConfig(class_weight={1: 3.0}))

    def loss(theta, rows):
        margins = (X[rows] @ theta[:4] + theta[4] + offset[rows]) * (1 - 2 * y[rows])
        return np.average(np.logaddexp(0, margins), weights=1 + 2 * y[rows])

    train, validation = splits[1]
    theta = minimize(
        lambda theta: loss(theta, train) + STRENGTHS[1] / 2 * theta**2 @ [1, 0, 5, 1, 0],
        np.zeros(5),
        bounds=[(None, 0.4)] + [(None, None)] * 4,
        tol=1e-14,
    ).x
    assert theta[0] == 0.4
    assert selection.curve.scores[1, 1] == pytest.approx(loss(theta, validation), abs=1e-5)


def test_the_grid_begins_where_every_weight_is_zero():
    X, y = make_classification_data(width=8)
    data = prepare_table(name_columns(X) | {"y": y})
    selection, _ = run_cross_validation(data, LASSO, strengths=20)
    max_strength = abs((y - y.mean()) @ StandardScaler().fit_transform(X)).max() / len(y)
    assert selection.table["strength"][0] == pytest.approx(max_strength, rel=1e-5)
    assert selection.table["nonzero"][0] == 0 < selection.table["nonzero"][1]
    refit = fit(selection.fit_config, data.train, data.scaling)
    assert selection.initial_head.weight.detach() == pytest.approx(
        refit.head.weight.detach(), abs=1e-5
    )
    assert selection.to_dict()["nonzero"] == refit.head.weight.count_nonzero()


def test_the_grid_is_extended_while_the_score_improves():
    X, y = make_classification_data()
    X[:, 2] *= 1e4
    selection, _ = run_cross_validation(
        prepare_table(name_columns(X) | {"y": y}, scale="none"), LASSO, strengths=9
    )
    assert len(selection.table["strength"]) > 9 and selection.score < 0.56
    assert np.ptp(np.diff(np.log(selection.table["strength"]))) < 1e-9


def test_rules_select_among_strengths_and_l1_ratios():
    X, y = make_classification_data(width=20)
    data = prepare_table(name_columns(X) | {"y": y})
    best, _ = run_cross_validation(data, strengths=12, l1_ratios=[0, 1])
    one_se, _ = run_cross_validation(data, strengths=12, l1_ratios=[0, 1], rule="one_se")
    table = best.table
    folds = np.array([table[f"fold_{k}"] for k in (1, 2, 3)])
    assert table["std_error"] == pytest.approx(folds.std(0, ddof=1) / 3**0.5)
    best_index = table["log_loss"].argmin()
    assert table["chosen"].argmax() == best_index and best.fit_config.regularization.l1_ratio == 1
    is_within_one_se = (
        table["log_loss"] <= table["log_loss"][best_index] + table["std_error"][best_index]
    )
    strongest = table["strength"][is_within_one_se & (table["l1_ratio"] == 1)].max()
    assert one_se.fit_config.regularization.strength == strongest >= table["strength"][best_index]


def test_a_pure_noise_target_leaks_nothing():
    random, rows = np.random.default_rng(3), 1000
    words = np.array([f"word{k}" for k in range(1500)])
    columns = name_columns(random.standard_normal((rows, 10))) | {
        "shop": [f"shop {k}" for k in random.integers(400, size=rows)],
        "note": [" ".join(random.choice(words, 8)) for _ in range(rows)],
        "y": random.integers(2, size=rows),
    }
    with pytest.warns(InputWarning, match="not seen in training"):
        data = prepare_table(columns, test_size=0.3)
    assert {"category", "text"} <= {decision.role for decision in data.decisions}
    selection, _ = run_cross_validation(data, strengths=[1, 1e-2, 1e-4], metric="roc_auc")
    assert selection.curve.mean == pytest.approx([0.5] * 3, abs=0.06)
    assert metrics.roc_auc_score(data.train.target, selection.out_of_fold) < 0.56
    head = fit(selection.fit_config, data.train, data.scaling).head
    logits = data.test.inputs.compute_logits(
        head.weight.detach().numpy(), head.bias.detach().numpy()
    )
    assert metrics.roc_auc_score(data.test.target, logits) == pytest.approx(0.5, abs=0.08)


def test_groups_prevent_leakage_from_repeated_rows():
    random = np.random.default_rng(0)
    person = np.repeat(np.arange(60), 4)
    columns = name_columns(random.standard_normal((60, 60))[person])
    columns |= {"person": person, "y": random.integers(2, size=60)[person]}
    assert (
        run_cross_validation(prepare_table(columns, drop="person"), metric="roc_auc")[0].score > 0.9
    )
    assert (
        run_cross_validation(prepare_table(columns, group="person"), metric="roc_auc")[0].score
        < 0.7
    )


@pytest.mark.filterwarnings("error")
def test_folds_keep_the_column_types_of_the_full_table():
    X, y = make_classification_data(60)
    columns = name_columns(X) | {
        "two_values": [1.5, 2.5] + [None] * 58,
        "level": ["rare"] + ["usual"] * 59,
        "amount": ["1,5"] + [f"{k},250" if k % 30 == 0 else str(k) for k in range(1, 60)],
        "y": y,
    }
    data = prepare_table(columns, reference={"level": "rare"}, factors={"level[rare]": 2})
    selection, _ = run_cross_validation(data, folds=2, strengths=[10, 0.03, 1e-4])
    assert selection.score < 0.69


def test_time_folds_skip_a_class_before_it_occurs():
    X, y = make_classification_data(120, classes=3)
    y[:50] %= 2
    selection, splits = run_cross_validation(
        prepare_table(name_columns(X) | {"y": y}), scheme="time"
    )
    assert set(y[splits[0].train]) == {0, 1} and (selection.curve.scores < np.log(3) + 0.5).all()


def test_folds_with_an_undefined_metric_are_skipped_or_rejected():
    X, _ = make_classification_data(40)
    data = prepare_table(name_columns(X) | {"y": (X[:, 0] >= np.sort(X[:, 0])[-2]).astype(int)})
    selection, _ = run_cross_validation(data, folds=5, metric="roc_auc")
    assert np.isnan(selection.curve.scores[:, 0]).sum() == 3
    assert selection.score == np.nanmean(selection.curve.scores[:, selection.strength_index])
    early = prepare_table(name_columns(X) | {"y": [0, 1] * 3 + [0] * 34})
    with pytest.raises(InputError, match="undefined"):
        run_cross_validation(early, scheme="time", metric="roc_auc")


def test_hinge_is_scored_by_its_own_loss():
    X, y = make_classification_data(60)
    selection, splits = run_cross_validation(
        prepare_table(name_columns(X) | {"y": y}), FitConfig(loss=Hinge())
    )
    assert selection.metric == "hinge_loss"
    assert selection.score == pytest.approx(metrics.hinge_loss(y, selection.out_of_fold))


def test_counts_of_trials_score_as_their_rows_would():
    random = np.random.default_rng(0)
    x, trials = random.standard_normal(40), random.integers(2, 9, 40)
    events = random.binomial(trials, expit(x))
    data = prepare_table({"x": x, "n": trials, "y": events}, trials="n")
    selection, splits = run_cross_validation(data)
    assert all(not set(data.rows.groups[a]) & set(data.rows.groups[b]) for a, b in splits)
    p, rows = expit(selection.out_of_fold), data.rows
    assert rows.weight.sum() == trials.sum()
    expected = metrics.log_loss(rows.target, p, sample_weight=rows.weight)
    assert selection.score == pytest.approx(expected)


def test_path_table_and_plots_are_written(tmp_path):
    X, y = make_classification_data(width=30, classes=3)
    selection, _ = run_cross_validation(
        prepare_table(name_columns(X) | {"y": y}), LASSO, strengths=6
    )
    write_csv(tmp_path / "path.csv", selection.table)
    plot_search(tmp_path / "plots", selection, labels=["a", "b", "c"])
    with (tmp_path / "path.csv").open() as file:
        rows = list(csv.DictReader(file))
    (chosen,) = (row for row in rows if row["chosen"] == "1")
    assert float(chosen["strength"]) == selection.fit_config.regularization.strength
    assert float(chosen["log_loss"]) == min(float(row["log_loss"]) for row in rows)
    assert selection.trace.weight_count == 90 and selection.trace.values.shape == (6, 60)
    for name in "path", "validation_curve":
        with Image.open(tmp_path / "plots" / f"{name}.png") as image:
            assert image.width > 600
