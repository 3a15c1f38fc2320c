"""Held-out scores on real files: our defaults against a scikit-learn pipeline built for each file.

We are given the path, the target and the test path. The pipeline is told how to parse the file and
what each column is. Both fit L2 at C = 1 on the same rows.

    python benchmarks/real_files.py DATA_DIRECTORY
"""

import argparse
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_svmlight_files
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from torchlogreg.data.read import read_table
from torchlogreg.errors import InputWarning
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit


@dataclass(frozen=True)
class FileCase:
    path: str
    target: tuple[str, ...] = ()
    test_path: str | None = None
    # The rest is for the pipeline only.
    read: dict = field(default_factory=dict)
    drop: tuple[str, ...] = ()
    text: tuple[str, ...] = ()


HEADERLESS = {"header": None}
CASES = [
    FileCase(
        "messy/adult.data",
        test_path="messy/adult.test",
        read=HEADERLESS | {"skipinitialspace": True, "comment": "|"},
    ),
    FileCase(
        "messy/spam.csv", ("v1",), read={"encoding": "latin-1", "usecols": [0, 1]}, text=("v2",)
    ),
    FileCase(
        "messy/titanic_train.csv", ("Survived",), drop=("PassengerId", "Name", "Ticket", "Cabin")
    ),
    FileCase(
        "messy/Telco-Customer-Churn.csv", ("Churn",), read={"na_values": " "}, drop=("customerID",)
    ),
    FileCase(
        "messy/default of credit card clients.xlsx", ("default payment next month",), drop=("ID",)
    ),
    FileCase("messy/bank-full.csv.gz", ("y",), read={"sep": ";"}),
    FileCase("messy/bank.csv", ("y",), read={"sep": ";"}),
    FileCase(
        "messy/emp_attrition.csv", ("Attrition",), drop=("EmployeeCount", "Over18", "StandardHours")
    ),
    FileCase("messy/german.data", read=HEADERLESS | {"sep": " "}),
    FileCase("messy/penguins.csv", ("species",)),
    FileCase("messy/penguins.csv", ("sex",)),
    FileCase("messy/ex2data1.txt", read=HEADERLESS),
    FileCase("messy/ex2data2.txt", read=HEADERLESS),
    FileCase("libsvm/heart_scale"),
    FileCase("libsvm/a9a", test_path="libsvm/a9a.t"),
    FileCase("libsvm/agaricus.txt.train", test_path="libsvm/agaricus.txt.test"),
    FileCase("libsvm/dna.scale", test_path="libsvm/dna.scale.t"),
    FileCase("multilabel/emotions.csv", tuple(f"V{number}" for number in range(72, 78))),
]


def compute_scores(observed: np.ndarray, probabilities: np.ndarray) -> tuple[float, float]:
    """Return accuracy and log-loss, per cell for multilabel data."""
    if observed.ndim == 2:
        observed, probabilities = observed.ravel(), probabilities.ravel()
        probabilities = np.column_stack([1 - probabilities, probabilities])
    loss = log_loss(observed, probabilities, labels=range(probabilities.shape[1]))
    return np.mean(probabilities.argmax(axis=1) == observed), loss


def score_torchlogreg(case: FileCase, directory: Path, seeds: range) -> np.ndarray:
    table, layout = read_table(directory / case.path)
    test_table = (
        read_table(directory / case.test_path, layout=layout)[0] if case.test_path else None
    )
    results = []
    for seed in seeds:
        options, split = ColumnOptions(target=case.target), SplitOptions(split_seed=seed)
        data = prepare_data(table, options, split, test_table)
        head = fit(FitConfig(device="cpu"), data.train, data.scaling).head
        logits = data.test.inputs.compute_logits(
            head.weight.detach().numpy(), head.bias.detach().numpy()
        )
        results.append(
            compute_scores(
                data.test.target, head.compute_probabilities(torch.tensor(logits)).numpy()
            )
        )
    return np.mean(results, axis=0)


def read_frame(case: FileCase, path: Path) -> tuple[pd.DataFrame, np.ndarray]:
    if path.suffix == ".xlsx":
        import fastexcel

        frame = fastexcel.read_excel(path).load_sheet(0, header_row=1).to_pandas()
    else:
        frame = pd.read_csv(path, **case.read).rename(columns=str)
    target = list(case.target or frame.columns[-1:])
    frame = frame.dropna(subset=target)
    labels = frame[target] if len(target) > 1 else frame[target[0]].astype(str).str.rstrip(".")
    return frame.drop(columns=[*target, *case.drop]), labels.to_numpy()


def build_encoders(case: FileCase, frame: pd.DataFrame) -> object:
    numeric_columns = list(frame.select_dtypes("number"))
    categories = [name for name in frame if name not in (*numeric_columns, *case.text)]
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numeric_columns),
        (OneHotEncoder(handle_unknown="ignore"), categories),
        *((TfidfVectorizer(), name) for name in case.text),
    )


def score_pipeline(case: FileCase, directory: Path, seeds: range) -> np.ndarray:
    paths = [directory / path for path in (case.path, case.test_path) if path]
    model = LogisticRegression(C=1, tol=1e-9, max_iter=10_000)
    if case.path.startswith("libsvm"):
        x, y, *test = load_svmlight_files(paths)
    else:
        x, y, *test = (part for path in paths for part in read_frame(case, path))
        model = make_pipeline(
            build_encoders(case, x), OneVsRestClassifier(model) if y.ndim > 1 else model
        )
    results = []
    for seed in seeds:
        if test:
            x_train, y_train, x_test, y_test = x, y, *test
        else:
            x_train, x_test, y_train, y_test = train_test_split(
                x, y, test_size=0.2, random_state=seed, stratify=y if y.ndim == 1 else None
            )
        model.fit(x_train, y_train)
        observed = y_test if y.ndim > 1 else np.searchsorted(model.classes_, y_test)
        results.append(compute_scores(observed, model.predict_proba(x_test)))
    return np.mean(results, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="holds messy/, libsvm/ and multilabel/")
    parser.add_argument("--splits", type=int, default=10, help="hold-outs to average over")
    parser.add_argument("--only", default="", help="run the files whose path contains this")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", InputWarning)
    print("| File | Target | Scored on | Accuracy | Pipeline's | Log-loss | Pipeline's |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: |")
    for case in CASES:
        if arguments.only not in case.path:
            continue
        seeds = range(1 if case.test_path else arguments.splits)
        our_scores, peer_scores = (
            run(case, arguments.directory, seeds) for run in (score_torchlogreg, score_pipeline)
        )
        target = " to ".join(dict.fromkeys(case.target[:1] + case.target[-1:])) or "default"
        rows = f"`{Path(case.test_path).name}`" if case.test_path else f"{len(seeds)} hold-outs"
        figures = " | ".join(
            f"{x:.4f}" for pair in zip(our_scores, peer_scores, strict=True) for x in pair
        )
        print(f"| `{Path(case.path).name}` | {target} | {rows} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
