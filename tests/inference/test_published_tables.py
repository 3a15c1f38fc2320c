"""Every table in published.json, reproduced through the command line."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
from cases import SHARED_DATA, needs_shared_data
from pytest import approx

from torchlogreg.cli.main import run_command

pytestmark = needs_shared_data
SOURCE = SHARED_DATA / "published.json"
RESULTS = json.loads(SOURCE.read_text("utf-8"))["results"] if SOURCE.exists() else []


def build_overrides(result, directory):
    path, overrides = SHARED_DATA / result["file"], ["experiment=inference"]
    if factors := result.get("multiply_before_fit"):
        frame = pd.read_csv(path)
        path = directory / "rescaled.csv"
        frame.assign(**{k: frame[k] * v for k, v in factors.items()}).to_csv(path, index=False)
    if "split" in result:
        frame = pd.read_csv(path)
        path = directory / "train.csv"
        frame[frame.is_train == 1].to_csv(path, index=False)
        frame[frame.is_train == 0].to_csv(directory / "test.csv", index=False)
        overrides.append(f"data.test_path={directory / 'test.csv'}")
    references = dict(result["categorical"])
    if result["positive_level"] is None:
        references[result["target"]] = result["reference_level"]
    overrides += [f"data.reference.{column}={level}" for column, level in references.items()]
    if result["categorical"]:
        overrides.append(f"data.categorical=[{','.join(result['categorical'])}]")
    if result["fit"] == "binary_firth":
        overrides.append("regularization=firth")
    if result["fit"] == "binary_l2":
        overrides = ["data.test_size=0", "features.degree=6", "features.scale=none"]
    if "sandwich" in result.get("covariance", ""):
        overrides.append("report.covariance=robust")
    features = f"data.features=[{','.join(result['features'])}]"
    return [
        *overrides,
        "data=file",
        f"data.path={path}",
        f"data.target={result['target']}",
        features,
    ]


def read_columns(path):
    """Return {column: {(class, term): value}}."""
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {
        column: {(row["class"], row["term"]): float(row[column] or "nan") for row in rows}
        for column in list(rows[0])[2:]
    }


def run_training(overrides, directory):
    assert (
        run_command(["train", *overrides, "report.plots=false", f"hydra.run.dir={directory}"]) == 0
    )
    metrics = json.loads((directory / "metrics.json").read_text("utf-8"))
    return read_columns(directory / "coefficients.csv"), metrics


def convert_term_name(term):
    term = re.sub(r"\*?x\d\^0\*?", "", term).replace("^1", "")
    return term.replace("(Intercept)", "(intercept)")


def compute_results(result, directory):
    """Return the runs' results under the keys of published.json, and the fit status."""
    overrides = build_overrides(result, directory)
    table, metrics = run_training(overrides, directory / "run")
    fitted, scores = metrics.get("inference") or {}, metrics["train"]
    actual = {"n": scores["rows"], "objective": metrics["fit"]["objective"], **fitted}
    if "profile_lower" in result["recomputed"]:
        profiled = table
        if result["fit"] == "binary_firth":
            table, _ = run_training([*overrides, "report.intervals=wald"], directory / "wald")
            tests = read_columns(directory / "run" / "likelihood_ratio_tests.csv")
            actual |= {"lr_chi2": tests["chi2"], "lr_p": profiled["p_value"]}
        else:
            profiled, _ = run_training(
                [*overrides, "report.intervals=profile"], directory / "profile"
            )
        actual |= {"profile_lower": profiled["ci_low"], "profile_upper": profiled["ci_high"]}
    weight, odds, errors = table["coefficient"], table["odds_ratio"], table["std_error"]
    actual |= {
        "coef": weight,
        "se": errors,
        "z": table["z"],
        "p": table["p_value"],
        "wald_lower": table["ci_low"],
        "wald_upper": table["ci_high"],
        "odds_ratio": odds,
        "odds_ratio_se": {key: odds[key] * errors[key] for key in odds},
        "odds_ratio_lower": {key: np.exp(low) for key, low in table["ci_low"].items()},
        "odds_ratio_upper": {key: np.exp(high) for key, high in table["ci_high"].items()},
        "negative_log_likelihood": -fitted.get("log_likelihood", 0),
        "model_lr_chi2": fitted.get("lr_chi2"),
        "model_lr_chi2_all_7_zero": fitted.get("lr_chi2_with_intercept"),
        "pseudo_r2": fitted.get("mcfadden_r2"),
        "mean_log_loss": scores["log_loss"],
        "train_accuracy_percent": 100 * scores["accuracy"],
    }
    for part in {"train", "test"} & set(metrics):
        error, rows = 1 - metrics[part]["accuracy"], metrics[part]["rows"]
        actual |= {f"{part}_error": error, f"{part}_wrong": error * rows, f"n_{part}": rows}
    if result["id"] == "ng_ex2data1":
        logit = np.dot(list(weight.values()), [1, 45, 85])
        actual["probability_at_45_85"] = 1 / (1 + np.exp(-logit))
    return actual, metrics["fit"]["status"]


@pytest.mark.parametrize("result", RESULTS, ids=lambda result: result["id"])
def test_published_table(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actual, status = compute_results(result, tmp_path)
    infinite, event = result.get("infinite_coefficients", {}), result["positive_level"]
    assert status == ("separated" if infinite else "converged")
    for term in infinite:
        assert np.isnan([actual[key][event, term] for key in ("se", "p", "wald_lower")]).all()
    for name, expected in result["recomputed"].items():
        values = actual[name]
        if isinstance(expected, dict):
            by_class = expected if event is None else {event: expected}
            expected = {
                (label, convert_term_name(term)): value
                for label, values in by_class.items()
                for term, value in values.items()
            }
            values = {key: values[key] for key in expected}
        assert values == approx(expected, rel=1e-4 if "profile" in name else 1e-6, abs=0), name
