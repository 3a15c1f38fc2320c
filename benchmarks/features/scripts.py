"""What a user of pandas, scikit-learn and statsmodels writes in place of our commands."""

from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import joblib
import matplotlib
import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.calibration import CalibrationDisplay
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import pandas_pipeline
from benchmarks.pandas_pipeline import (
    SPLIT_SEED,
    TARGET,
    build_classifier,
    build_encoder,
    read_and_split,
)

MODEL = "model.joblib"
SOLVER = "newton-cholesky"
CS = 0.001, 0.01, 0.1, 1, 10, 100


def train_from_table(path: Path, tol: float, solver: str = SOLVER) -> tuple[Pipeline, Any, Any]:
    with redirect_stdout(StringIO()):
        return pandas_pipeline.main(path, solver, tol, MODEL)


def split_arrays(path: Path) -> list:
    X, y = np.load(path).values() if path.suffix == ".npz" else load_svmlight_file(str(path))
    y = y.astype(np.int64)
    return train_test_split(X, y, test_size=0.2, stratify=y, random_state=SPLIT_SEED)


def train_from_arrays(path: Path, tol: float) -> None:
    train, test, y_train, y_test = split_arrays(path)
    scaler, solver = (StandardScaler(), SOLVER) if path.suffix == ".npz" else (None, "newton-cg")
    model = Pipeline([("scale", scaler), ("fit", build_classifier(solver, tol))]).fit(
        train, y_train
    )
    p = model.predict_proba(test)[:, 1]
    metrics.accuracy_score(y_test, p > 0.5)
    metrics.log_loss(y_test, p)
    metrics.roc_auc_score(y_test, p)
    joblib.dump(model, MODEL)


def train_with_plots(path: Path, tol: float) -> None:
    matplotlib.use("agg")
    from matplotlib import pyplot

    model, test, y = train_from_table(path, tol)
    p = model.predict_proba(test)[:, 1]
    metrics.ConfusionMatrixDisplay.from_predictions(y, p > 0.5)
    for display in (metrics.RocCurveDisplay, metrics.PrecisionRecallDisplay, CalibrationDisplay):
        display.from_predictions(y, p)
    weights = pd.Series(model[-1].coef_[0], model[0].get_feature_names_out())
    weights.sort_values(key=abs).tail(20).plot.barh(ax=pyplot.figure().gca())
    for number in pyplot.get_fignums():
        pyplot.figure(number).savefig(f"{number}.png")
    pyplot.close("all")


def run_grid_search(path: Path, tol: None) -> None:
    train, test, y_train, y_test = read_and_split(path)
    model = make_pipeline(build_encoder(train), build_classifier(SOLVER, 1e-4))
    once = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)
    search = GridSearchCV(model, {"logisticregression__C": CS}, scoring="neg_log_loss", cv=once)
    search.fit(train, y_train).score(test, y_test)
    joblib.dump(search, MODEL)


def run_cross_validation(path: Path, tol: None) -> None:
    train, test, y_train, y_test = read_and_split(path)
    search = LogisticRegressionCV(Cs=30, solver=SOLVER, scoring="neg_log_loss")
    model = make_pipeline(build_encoder(train), search).fit(train, y_train)
    model.score(test, y_test)
    joblib.dump(model, MODEL)


def write_odds_ratios(path: Path, tol: None) -> float:
    """Write coefficients.csv and return the mean log-loss."""
    from statsmodels.formula.api import logit

    frame = pd.read_csv(path)
    terms = " + ".join(frame.columns.drop(TARGET))
    frame[TARGET] = (frame[TARGET] == "yes").astype(int)
    result = logit(f"{TARGET} ~ {terms}", frame).fit(disp=0)
    result.summary2().tables[1].to_csv("coefficients.csv")
    return -result.llf / result.nobs
