"""Keys reach the fit, whichever choice of their group is selected."""

import re
import subprocess
import sys
from inspect import signature
from math import log
from pathlib import Path

import pytest
from cases import T, U, Z
from pytest import approx
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

from torchlogreg.cli.config.catalog import get_groups, get_predict_keys, get_train_keys

ROOT = Path(__file__).resolve().parents[2]
CUSTOM_LOSS = """
import torch

class Scaled(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, logits, target):
        return self.factor * (torch.nn.functional.softplus(logits) - target * logits)
"""


def test_the_manual_and_the_help_name_every_key(shell):
    manual = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    choices = [choice for choices in get_groups().values() for choice in choices]
    names = [*get_train_keys(), *get_predict_keys(), *get_groups(), *choices]
    assert [name for name in names if f"`{name}`" not in manual] == []

    sections = "|".join({key.partition(".")[0] for key in get_train_keys()})
    assert set(re.findall(rf"`((?:{sections})\.\w+)`", manual)) - {"model.safetensors"} <= {*names}

    help_names = set(re.findall(r"\w+", shell.run("--help").stdout))
    assert {name.rpartition(".")[2] for name in names} <= help_names


@pytest.mark.slow
def test_help_imports_neither_torch_nor_hydra():
    command = [sys.executable, "-X", "importtime", ROOT / "scripts" / "train.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "model=softmax data=digits" in result.stdout
    assert not {"torch", "numpy", "hydra"} & set(result.stderr.split())


@pytest.mark.parametrize(
    ("arguments", "slope"),
    [
        ("regularization=none", log(9)),
        ("model=softmax", 1.753610),
        ("regularization.C=5 regularization.strength=0.0125", 1.753610),
        ("regularization=l1 regularization.strength=0.05", 1.238078),
        ("regularization.l1_ratio=1 regularization.strength=0.05", 1.238078),
        ("model.fit_intercept=false regularization=none", log(3)),
        ("data.positive=0", -1.753610),
        # One step from zero, where the slope's gradient is -1/8.
        ("optimizer.lr=2 trainer.epochs=1", 0.25),
        ("batch.size=80 optimizer=sgd optimizer.lr=2 trainer.epochs=1", 0.25),
        # RMSprop's first step is lr / sqrt(1 - alpha).
        (
            "optimizer._target_=torch.optim.RMSprop optimizer.lr=0.1 optimizer.alpha=0.75 "
            "+optimizer._partial_=true trainer.epochs=1 regularization=none",
            0.2,
        ),
        ("experiment=boundary_gd optimizer=newton trainer.epochs=20", log(9)),
    ],
)
def test_keys_change_the_fit(shell, arguments, slope):
    assert shell.train(*shell.write_table(T), *arguments.split()).read_coefficients()[
        "x"
    ] == approx(slope, abs=1e-6)


def test_a_custom_loss_in_the_working_directory(shell):
    Path("my_own_loss.py").write_text(CUSTOM_LOSS)
    arguments = "loss._target_=my_own_loss.Scaled", "loss.factor=4", "regularization.C=0.25"
    assert shell.train(*shell.write_table(T), *arguments).read_coefficients()["x"] == approx(
        1.753610, abs=1e-4
    )


@pytest.mark.parametrize("weights", ["balanced", "{yes:3.5,no:.5}"])
def test_class_weights(shell, weights):
    arguments = shell.write_table(U, labels={1: "yes", 0: "no"})
    run = shell.train(*arguments, "regularization=none", f"model.class_weight={weights}")
    assert run.read_coefficients() == approx({"(intercept)": -0.998529, "x": 1.558145}, abs=1e-6)
    assert "Class weights shift the probabilities" in run.stdout


def test_a_list_becomes_the_tensor_that_a_torch_loss_takes(shell):
    arguments = "loss._target_=torch.nn.BCEWithLogitsLoss", "loss.pos_weight=[7]"
    run = shell.train(*shell.write_table(U), "regularization=none", *arguments)
    assert run.read_coefficients() == approx({"(intercept)": -0.998529, "x": 1.558145}, abs=1e-6)


def test_a_reference_level_needs_an_unpenalised_fit(shell):
    arguments = *shell.write_table(T), "data.reference={x:1}"
    run = shell.train(*arguments, "regularization=none")
    assert run.read_coefficients() == approx({"(intercept)": log(3), "x[0]": -log(9)})
    assert run.stderr == "" and "regularization=none" in shell.train(*arguments).stderr


def test_a_split_seed_without_a_split_warns(shell):
    assert (
        "data.split_seed has no effect"
        in shell.train(*shell.write_table(T), "data.split_seed=1").stderr
    )


def test_weights_and_offsets(shell):
    Path("counts.csv").write_text("x,n,shift,y\n0,10,0,1\n0,30,0,0\n1,30,2,1\n1,10,2,0\n")
    arguments = "data.path=counts.csv", "data.test_size=0", "data.weight=n", "data.offset=shift"
    run = shell.train(*arguments, "regularization=none")
    assert run.read_coefficients() == approx({"(intercept)": -log(3), "x": log(9) - 2})


def test_a_list_of_columns_needs_no_brackets(shell):
    run = shell.train(
        *shell.write_table(Z, header="x,z,y"), "data.features=z,x", "regularization=none"
    )
    assert run.read_coefficients() == approx({"(intercept)": -log(3), "x": log(9), "z": log(1.5)})


def test_every_argument_of_make_classification(shell):
    keys = {
        key[5:] for key, choices in get_train_keys().items() if choices == ["make_classification"]
    }
    assert keys == set(signature(make_classification).parameters) - {"return_X_y"}

    parameters = {"n_samples": 90, "n_features": 5, "weights": [0.7, 0.3], "random_state": 3}
    arguments = [f"data.{key}={value}" for key, value in parameters.items()]
    run = shell.train(*arguments, "data.test_size=0", "features.scale=none")
    expected = LogisticRegression(tol=1e-10).fit(*make_classification(**parameters))
    assert list(run.read_coefficients().values()) == approx(
        [*expected.intercept_, *expected.coef_[0]], abs=1e-5
    )


def test_patience_holds_out_rows_other_than_the_test_rows(shell):
    arguments = "data=iris", "batch=mini", "optimizer.lr=1", "regularization=none"
    metrics = shell.train(*arguments, "trainer.patience=2", "trainer.epochs=5000").metrics
    assert [metrics[part]["rows"] for part in ("train", "validation", "test")] == [108, 12, 30]
    assert metrics["fit"]["status"] == "early_stopped"


@pytest.mark.parametrize(
    ("arguments", "explicit_argument"),
    [
        ("experiment=boundary_gd batch.size=16", "batch=mini"),
        ("experiment=boundary_gd regularization.C=1", "regularization=l2"),
        ("experiment=iris_sgd regularization.C=1", "regularization.strength=0.01"),
        ("experiment=iris_sgd batch.drop_last=false", "batch=single"),
    ],
)
def test_any_key_can_be_changed_on_top_of_a_recipe(shell, arguments, explicit_argument):
    arguments = *arguments.split(), "trainer.epochs=3"
    run = shell.train(*arguments)
    assert run.read_coefficients() == approx(
        shell.train(*arguments, explicit_argument).read_coefficients()
    )
    assert not run.stderr


def test_a_custom_recipe(shell):
    recipe = Path("my conf/experiment/mine.yaml")
    recipe.parent.mkdir(parents=True)
    arguments = *shell.write_table(T), "--config-dir", "my conf", "experiment=mine"
    recipe.write_text("# @package _global_\ndefaults: [override /regularization: none]\n")
    assert shell.train(*arguments).read_coefficients()["x"] == approx(log(9))

    recipe.write_text("# @package _global_\ndata: {positive: no}\n")
    assert "put quotes" in shell.expect_error("train", *arguments)
    recipe.write_text("# @package _global_\ntrainer: {epoch: 3}\n")
    assert "Did you mean trainer.epochs?" in shell.expect_error("train", *arguments)
