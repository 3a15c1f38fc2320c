"""`model=ordinal` from a file to a run directory, a saved model and predictions."""

import json

import numpy as np
import pandas as pd
import pytest
from cases import SHARED_DATA, needs_shared_data
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, roc_auc_score
from statsmodels.miscmodels.ordinal_model import OrderedModel

import torchlogreg
from torchlogreg.metrics.logits import LogitStream

CLASSES = ["low", "medium", "high"]
CLASS_ORDER = "data.class_order=[low,medium,high]"
RATINGS = "data=file", "data.path=ratings.csv", "data.target=rating", "model=ordinal"
INFERENCE = "experiment=inference"


@pytest.fixture
def ratings(shell):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(300, 2)).round(3), columns=["price", "speed"])
    latent = frame.speed - 0.7 * frame.price + random.logistic(size=len(frame))
    frame["rating"] = pd.cut(latent, [-np.inf, -1, 0.8, np.inf], labels=CLASSES)
    frame.to_csv("ratings.csv", index=False)
    return frame


def fit_reference(frame):
    model = OrderedModel(frame.rating, frame[["price", "speed"]], distr="logit")
    return model.fit(method="newton", disp=False)


@needs_shared_data
def test_housing_study_matches_r(shell):
    reference = json.loads((SHARED_DATA / "studies" / "reference.json").read_text())["ordinal"]
    run = shell.train(
        *("data=file", f"data.path={SHARED_DATA / 'studies' / 'housing.csv'}", "data.target=Sat"),
        *("data.features=[Infl,Type,Cont]", "data.weight=Freq", "model=ordinal", INFERENCE),
        "data.class_order=[Low,Medium,High]",
    )
    for column in "coefficient", "std_error":
        actual = {
            term.removeprefix("(cutpoint)").replace("[", "").replace("]", ""): value
            for term, value in run.read_coefficients(column).items()
        }
        assert actual == pytest.approx(reference[column], abs=1e-5)
    assert run.metrics["inference"]["log_likelihood"] == pytest.approx(reference["log_likelihood"])


def test_report_saved_model_and_predictions_match_statsmodels(shell, ratings):
    run = shell.train(*RATINGS, CLASS_ORDER, INFERENCE, "report.html=true")
    reference = fit_reference(ratings)
    expected, class_indexes = reference.predict(), ratings.rating.cat.codes
    cutpoints = reference.model.transform_threshold_params(reference.params.to_numpy())[1:-1]
    terms = ["(cutpoint)[low|medium]", "(cutpoint)[medium|high]", "price", "speed"]
    assert run.read_coefficients() == pytest.approx(
        dict(zip(terms, [*cutpoints, *reference.params.iloc[:2]], strict=True)), abs=1e-6
    )
    assert [row["term"] for row in run.read_rows("odds_ratios.csv")] == terms
    assert [row["class"] for row in run.read_rows("marginal_effects.csv")][::2] == CLASSES
    assert run.metrics["train"]["log_loss"] == pytest.approx(log_loss(class_indexes, expected))
    expected_auc = roc_auc_score(class_indexes, expected, multi_class="ovr")
    assert run.metrics["train"]["roc_auc"] == pytest.approx(expected_auc)
    page = (run.directory / "report.html").read_text(encoding="utf-8")
    assert "the odds of a higher class of rating" in page and terms[0] in page
    assert f"{np.exp(reference.conf_int().loc['speed', 1]):.3g}" in page

    model = torchlogreg.load(run.directory)
    assert model.classes_.tolist() == CLASSES
    assert_allclose(model.predict_proba(ratings), expected, atol=1e-6)
    arguments = f"run={run.directory}", "input=ratings.csv", "output=scored.csv", "explain=2"
    assert shell.run("predict", *arguments).status == 0
    scored = pd.read_csv("scored.csv")
    assert scored.prediction.tolist() == [CLASSES[index] for index in expected.argmax(1)]
    assert_allclose(scored[[f"p_{label}" for label in CLASSES]], expected, atol=1e-6)
    survival = np.where(scored.explained_class == "high", expected[:, 2], 1 - expected[:, 0])
    log_odds = scored.base_log_odds + scored.contribution_1 + scored.contribution_2
    assert_allclose(log_odds, np.log(survival / (1 - survival)), atol=1e-5)


def test_numbers_and_ordered_categories_need_no_class_order(shell, ratings):
    expected = pytest.approx(fit_reference(ratings).params["speed"])
    ratings.to_parquet("ratings.parquet")
    run = shell.train(*RATINGS, INFERENCE, "data.path=ratings.parquet")
    assert run.read_coefficients()["speed"] == expected
    ratings.assign(rating=np.array([-2, 9, 10])[ratings.rating.cat.codes]).to_csv(
        "ratings.csv", index=False
    )
    coefficients = shell.train(*RATINGS, INFERENCE).read_coefficients()
    assert coefficients["speed"] == expected and "(cutpoint)[9|10]" in coefficients


def test_python_run_matches_statsmodels(ratings):
    config = {"model": "ordinal", "experiment": "inference"}
    result, reference = torchlogreg.train(ratings, "rating", config=config), fit_reference(ratings)
    assert_allclose(result.coefficients["std_error"][2:], reference.bse.iloc[:2], 1e-4)
    assert_allclose(result.predictor.predict_proba(ratings), reference.predict(), atol=1e-6)
    assert "(cutpoint)[low|medium]" in str(result.summary())


def test_ranking_metrics_from_quantile_sketches_cover_every_class(shell, ratings, monkeypatch):
    arguments = *RATINGS, CLASS_ORDER, "regularization.strength=auto", "cv.metric=roc_auc"
    arguments += "cv.folds=2", "cv.strengths=[0.01]"
    expected = shell.train(*arguments).metrics
    monkeypatch.setattr(LogitStream, "is_cached", False)
    actual = shell.train(*arguments).metrics
    assert actual["test"]["roc_auc"] == pytest.approx(expected["test"]["roc_auc"])
    assert actual["selection"]["score"] == pytest.approx(expected["selection"]["score"])


def test_last_of_two_ordered_classes_is_the_event(shell, ratings):
    ratings[ratings.rating != "medium"].to_csv("ratings.csv", index=False)
    for classes in ["low", "high"], ["high", "low"]:
        run = shell.train(*RATINGS, f"data.class_order=[{','.join(classes)}]")
        assert run.metrics["target"]["labels"] == classes
        assert (run.read_coefficients()["speed"] > 0) == (classes[1] == "high")


def test_streamed_cross_validation_equals_the_one_in_memory(shell, ratings):
    arguments = *RATINGS, CLASS_ORDER, "regularization.strength=auto", "cv.strengths=[0.1,1e-9]"
    arguments += "cv.folds=2", "data.test_size=0"
    run, streamed = shell.train(*arguments), shell.train(*arguments, "data.stream=true")
    assert streamed.read_coefficients() == pytest.approx(run.read_coefficients())
    assert streamed.metrics["selection"] == pytest.approx(run.metrics["selection"])
    # With 4 parameters, the held-out loss is close to the training loss.
    assert run.metrics["selection"]["strength"] == 1e-9
    training_loss = -fit_reference(ratings).llf / len(ratings)
    assert training_loss < run.metrics["selection"]["score"] < training_loss + 0.05


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "data.class_order"),
        (["data.class_order=[low,high]"], "each class exactly once"),
        (["data.class_order=[low,mid,high]"], "'mid'"),
        ([CLASS_ORDER, "data.positive=high"], "data.positive"),
        ([CLASS_ORDER, "data.reference={rating:low}", INFERENCE], "no reference class"),
        ([CLASS_ORDER, "loss=hinge"], "loss=cross_entropy"),
        ([CLASS_ORDER, "regularization=firth"], "regularization=firth"),
        ([CLASS_ORDER, "optimizer=adam"], "optimizer=auto"),
        ([CLASS_ORDER, "batch=mini"], "batch=full"),
        ([CLASS_ORDER, "model.fit_intercept=false"], "model.fit_intercept"),
        ([CLASS_ORDER, "model.threshold=0.3"], "model.threshold"),
        (["data.target=[rating,price]"], "one column"),
        ([CLASS_ORDER, "trainer.device=cuda"], "CPU only"),
    ],
)
def test_unsupported_options_are_rejected(shell, ratings, arguments, expected):
    assert expected in shell.expect_error("train", *RATINGS, *arguments)
