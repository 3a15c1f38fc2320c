"""`warm_start`, `partial_fit` and `trainer.init_from`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.special import expit, softmax
from sklearn.metrics import accuracy_score, log_loss

import torchlogreg
from torchlogreg import LogisticRegression
from torchlogreg.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:The fit ended as max_iterations after 0")


def generate_frame(levels, seed, row_count=300):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.normal(size=row_count)})
    frame["shop"] = random.choice(list(levels), row_count)
    probability = expit(frame.x + 2 * (frame.shop == "b") - 3 * (frame.shop == "a"))
    frame["y"] = np.where(random.random(row_count) < probability, "yes", "no")
    frame.loc[::9, "x"] = np.nan
    return frame


def generate_arrays(class_count, row_count=1500):
    random = np.random.default_rng(0)
    X = random.normal(size=(row_count, 5))
    X[:, 1] += X[:, 0]
    probabilities = softmax(X[:, :3] @ random.normal(size=(3, class_count)) / 2, axis=1)
    y = (probabilities.cumsum(1) < random.random((row_count, 1))).sum(1)
    return X * [1, 1, 100, 1, 1] + [0, 0, 1e4, 0, 0], y


def fit_batches(model, X, y, batch_size, classes=None):
    for start in range(0, len(y), batch_size):
        model.partial_fit(X[start : start + batch_size], y[start : start + batch_size], classes)
    return model


OLD, NEW = generate_frame("bcd", 0), generate_frame("abc", 1)


def test_a_warm_start_matches_terms_and_classes_by_name():
    model = LogisticRegression(warm_start=True).fit(OLD[["x", "shop"]], OLD.y)
    assert model.comparison_ is None
    previous = dict(zip(model.terms_, model.coef_[0], strict=True))
    labels = NEW.y.mask(NEW.index < 30, "maybe")
    model.set_params(max_iter=0).fit(NEW[["shop", "x"]], labels)
    expected = [previous.get(term, 0) for term in model.terms_]
    assert "shop[a]" in set(model.terms_) - set(previous)
    assert_allclose(model.coef_ - model.coef_[1], [[0] * 5, [0] * 5, expected], atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*not seen")
@pytest.mark.parametrize("positive", [None, "no"])
def test_a_warm_start_scores_both_models_on_its_rows(positive):
    X, weight = NEW[["x", "shop"]], np.arange(300) % 3
    model = LogisticRegression(warm_start=True, positive=positive).fit(OLD[["x", "shop"]], OLD.y)
    models = {"previous": pickle.loads(pickle.dumps(model)), "current": model.fit(X, NEW.y, weight)}
    for name, fitted in models.items():
        assert model.comparison_[name] == pytest.approx(
            {
                "log_loss": log_loss(NEW.y, fitted.predict_proba(X), sample_weight=weight),
                "accuracy": accuracy_score(NEW.y, fitted.predict(X), sample_weight=weight),
            }
        )


@pytest.mark.parametrize(
    ("class_count", "arguments"),
    [
        (2, {"C": 0.01}),
        (2, {"C": np.inf, "class_weight": {0: 3}, "positive": 0}),
        (2, {"C": 0.03, "l1_ratio": 1, "bounds": (-0.2, None)}),
        (2, {"solver": "liblinear"}),
        (3, {}),
        (3, {"multi_class": "ovr", "l1_ratio": 0.5}),
    ],
)
def test_batches_approximate_one_fit_to_all_rows(class_count, arguments):
    X, y = generate_arrays(class_count)
    expected = LogisticRegression(**arguments).fit(X, y)
    actual = fit_batches(LogisticRegression(**arguments), X, y, 300)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=0.015)
    assert ((actual.coef_ == 0) == (expected.coef_ == 0)).all()


def test_single_rows_continue_a_stream_after_pickling():
    X, y = generate_arrays(2, 120)
    model = fit_batches(LogisticRegression(), X[:20], y[:20], 1, classes=[0, 1])
    model = fit_batches(pickle.loads(pickle.dumps(model)), X[20:], y[20:], 50)
    expected = LogisticRegression().fit(X, y).predict_proba(X)
    assert abs(model.predict_proba(X) - expected).mean() < 0.03


def test_a_batch_after_fit_does_not_replace_the_fitted_rows():
    X, y = generate_arrays(2)
    expected = LogisticRegression().fit(X, y).predict_proba(X)
    model = LogisticRegression().fit(X[:1400], y[:1400]).partial_fit(X[1400:], y[1400:])
    assert_allclose(model.predict_proba(X), expected, atol=0.02)


def test_wide_sparse_batches_are_nearly_as_accurate_as_one_fit():
    random = np.random.default_rng(0)
    columns = random.zipf(1.3, (6000, 5)) % 50_000
    X = csr_array((np.ones(30_000), (np.arange(30_000) // 5, columns.ravel())), (6000, 50_000))
    y = random.random(6000) < expit(X @ random.normal(size=50_000))
    models = LogisticRegression().fit(X[:4000], y[:4000]), LogisticRegression()
    fit_batches(models[1], X[:4000], y[:4000], 500)
    expected, actual = (log_loss(y[4000:], model.predict_proba(X[4000:])) for model in models)
    assert actual == pytest.approx(expected, rel=0.01)


def test_batches_of_a_frame_keep_the_first_encoding(tmp_path):
    X, y = NEW[["x", "shop"]], NEW.y
    model = fit_batches(LogisticRegression(), X, y, 100)
    expected = LogisticRegression().fit(X, y).predict_proba(X)
    assert_allclose(model.predict_proba(X), expected, atol=0.04)
    model.save(tmp_path)
    assert_allclose(torchlogreg.load(tmp_path).predict_proba(X), model.predict_proba(X))
    coefficients = model.coef_
    with pytest.raises(InputError, match="'maybe'.*classes"):
        model.partial_fit(X[:1], ["maybe"])
    assert model.coef_ is coefficients


def test_a_formula_and_its_offset_apply_to_batches_and_comparisons():
    frame, arguments = (
        NEW.dropna().assign(z=lambda f: f.x**2),
        {"formula": "y ~ x + shop + offset(z)"},
    )
    offset = np.linspace(0, 1, len(frame))
    expected = LogisticRegression(**arguments, warm_start=True).fit(frame, offset=offset)
    probabilities = expected.predict_proba(frame, offset)
    scores = expected.fit(frame, offset=offset).comparison_["previous"]
    assert scores["log_loss"] == pytest.approx(log_loss(frame.y, probabilities))
    actual = LogisticRegression(**arguments)
    for rows in np.s_[:150], np.s_[150:]:
        actual.partial_fit(frame[rows], offset=offset[rows])
    assert_allclose(actual.predict_proba(frame, offset), probabilities, atol=0.03)


@pytest.mark.parametrize(
    "arguments", [{"firth": True}, {"threshold": "f1"}, {"class_weight": "balanced"}]
)
def test_partial_fit_rejects_settings_that_need_all_rows(arguments):
    with pytest.raises(InputError, match=f"partial_fit.*{next(iter(arguments))}"):
        LogisticRegression(**arguments).partial_fit(*generate_arrays(2))


def train_run(frame, directory=None, **config):
    config |= {"report.plots": False, "report.html": False}
    return torchlogreg.train(frame, target="y", output_directory=directory, config=config)


@pytest.fixture(scope="module")
def old_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retraining") / "old"
    train_run(OLD, directory)
    return str(directory)


@pytest.mark.filterwarnings("ignore:.*not seen")
@pytest.mark.parametrize("config", [{}, {"data.positive": "no"}, {"data.stream": True}])
def test_init_from_scores_the_previous_model_on_the_test_rows(old_run, tmp_path, config):
    test = generate_frame("abc", 2)
    test.to_csv(tmp_path / "test.csv", index=False)
    NEW.to_csv(path := tmp_path / "train.csv", index=False)
    config = config | {"data.test_path": str(tmp_path / "test.csv")}
    result = train_run(path, **config, **{"trainer.init_from": old_run})
    previous, model = result.metrics["previous"], torchlogreg.load(old_run)
    assert previous["split"] == "test"
    assert [previous[f"{kind}_terms"] for kind in ("matched", "new", "removed")] == [4, 1, 1]
    expected = log_loss(test.y, model.predict_proba(test))
    assert previous["metrics"]["log_loss"] == pytest.approx(expected)
    assert previous["metrics"]["accuracy"] == pytest.approx((model.predict(test) == test.y).mean())
    assert_allclose(result.predictor.coef_, train_run(path, **config).predictor.coef_, atol=1e-6)


def test_init_from_starts_at_the_previous_coefficients(old_run):
    config = {"optimizer": "sgd", "optimizer.lr": 1e-12, "optimizer.tol": 0, "trainer.epochs": 1}
    model = train_run(NEW[["y", "shop", "x"]], **config, **{"trainer.init_from": old_run}).predictor
    old = torchlogreg.load(old_run)
    previous = dict(zip(old.terms_, old.coef_[0], strict=True))
    assert_allclose(model.coef_[0], [previous.get(term, 0) for term in model.terms_], atol=1e-9)


def test_init_from_explains_what_it_cannot_match(old_run):
    config = {"trainer.init_from": old_run}
    previous = train_run(NEW.drop(columns="shop"), **config).metrics["previous"]
    assert previous["metrics"] is None and "shop" in previous["reason"]
    with pytest.raises(InputError, match="trainer.init_from.*in common"):
        train_run(NEW.rename(columns={"x": "z", "shop": "store"}), **config)
    with pytest.raises(InputError, match="trainer.init_from.*absent"):
        train_run(NEW, **{"trainer.init_from": "absent"})
