"""What a user of pandas and scikit-learn writes to get from the benchmark's CSV to a saved model.

Usage: python -m benchmarks.pandas_pipeline FILE SOLVER TOLERANCE MODEL
"""

import sys
from pathlib import Path

import joblib
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

TARGET = "churn"
SPLIT_SEED = 0


def read_frame(path):
    readers = {".xlsx": pd.read_excel, ".parquet": pd.read_parquet}
    return readers.get(Path(path).suffix, pd.read_csv)(path)


def read_and_split(path):
    frame = read_frame(path)
    y = frame.pop(TARGET) == "yes"
    return train_test_split(frame, y, test_size=0.2, stratify=y, random_state=SPLIT_SEED)


def build_encoder(frame):
    numeric_columns = list(frame.select_dtypes("number"))
    boolean_columns = list(frame.select_dtypes("bool"))
    categorical_columns = [name for name in frame if name not in numeric_columns + boolean_columns]
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numeric_columns),
        (MissingIndicator(), numeric_columns),
        ("passthrough", boolean_columns),
        (OneHotEncoder(handle_unknown="ignore"), categorical_columns),
    )


def build_classifier(solver, tol):
    return LogisticRegression(solver=solver, tol=tol, max_iter=10_000)


def main(path, solver, tol, output):
    train, test, y_train, y_test = read_and_split(path)
    model = make_pipeline(build_encoder(train), build_classifier(solver, float(tol))).fit(
        train, y_train
    )
    p = model.predict_proba(test)[:, 1]
    print(accuracy_score(y_test, p > 0.5), log_loss(y_test, p), roc_auc_score(y_test, p))
    joblib.dump(model, output)
    return model, test, y_test


if __name__ == "__main__":
    main(*sys.argv[1:])
