"""The command line reproduces published results."""

import json
from statistics import median

import pytest
from cases import SHARED_DATA, needs_shared_data
from pytest import approx


def read_published_result(name):
    results = json.loads((SHARED_DATA / "published.json").read_text(encoding="utf-8"))["results"]
    result = next(result for result in results if result["id"] == name)
    return f"data.path={SHARED_DATA / result['file']}", result["recomputed"]


@pytest.mark.slow
@needs_shared_data
def test_testset_sgd(shell):
    run = shell.train("experiment=testset_sgd", "report.plots=true")
    expected = {"(intercept)": 5.3132836, "x1": 0.5754196, "x2": -0.7733515}
    assert run.read_coefficients() == approx(expected, abs=1e-7)
    assert run.metrics["train"]["accuracy"] == approx(0.97)
    assert (run.directory / "plots" / "boundary.png").is_file() and "Advice" not in run.stdout


@pytest.mark.slow
def test_digits_softmax(shell):
    run = shell.train("experiment=digits_softmax")
    history = run.read_rows("history.csv")
    correct_counts = {int(row["epoch"]): round(float(row["accuracy"]) * 1797) for row in history}
    assert [correct_counts[1], correct_counts[1001], correct_counts[2001]] == [1561, 1785, 1794]
    assert len(history) == 2001 and "Advice" not in run.stdout


@pytest.mark.slow
def test_boundary_gd(shell):
    partial_run = shell.train("experiment=boundary_gd", "trainer.epochs=5001")
    expected = {"(intercept)": -1.10550, "x1": 3.44469, "x2": 3.61734}
    assert partial_run.read_coefficients("scaled_coefficient") == approx(expected, abs=1e-4)

    # Resuming is bitwise identical to a new run, and skips the first 5,001 epochs.
    assert "epochs: 15501" in shell.run("train", "--cfg", "job", "experiment=boundary_gd").stdout
    run = shell.train(
        f"trainer.resume={partial_run.directory}", "trainer.epochs=15501", "report.plots=true"
    )
    expected = {"(intercept)": -1.98797, "x1": 3.45412, "x2": 4.42197}
    assert partial_run.read_coefficients("scaled_coefficient") == approx(expected, abs=1e-4)
    assert (
        partial_run.directory / "plots" / "boundary.png"
    ).is_file() and "Advice" not in run.stdout


def test_iris_ovr(shell):
    metrics = shell.train("experiment=iris_ovr").metrics
    assert (metrics["test"]["rows"], metrics["fit"]["status"]) == (50, "converged")
    assert metrics["test"]["accuracy"] == approx(0.94)


@pytest.mark.slow
def test_iris_sgd(shell):
    sweep = shell.train(
        "-m", "experiment=iris_sgd", "trainer.seed=range(0,11)", "data.validation_size=0"
    )
    assert median(sweep.get_job(n).metrics["test"]["accuracy"] for n in range(11)) >= 0.92


@needs_shared_data
def test_testset_maximum_likelihood(shell):
    run = shell.train("data=testSet", "regularization=none", "data.test_size=0")
    expected = {"(intercept)": 14.75214744, "x1": 1.25358296, "x2": -2.00267269}
    assert run.read_coefficients() == approx(expected, rel=1e-7)
    assert run.metrics["train"]["accuracy"] == approx(0.95)


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ng_ex2data1", ["regularization=none"]),
        ("ng_ex2data2_ridge", ["features.degree=6", "features.scale=none"]),
    ],
)
def test_andrew_ngs_exercises(shell, name, arguments):
    path, expected = read_published_result(name)
    run = shell.train("data=file", path, "data.test_size=0", *arguments)
    # Both list the terms in the order of scikit-learn's PolynomialFeatures.
    assert list(run.read_coefficients().values()) == approx(
        list(expected["coef"].values()), rel=1e-6
    )
    assert 100 * run.metrics["train"]["accuracy"] == approx(expected["train_accuracy_percent"])
