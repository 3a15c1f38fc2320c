"""An input error prints one or two lines that name the cause, and leaves no output directory."""

from pathlib import Path

import pytest
import torch
from cases import T


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("regularization.c=1", "Did you mean regularization.C?"),
        ("+trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimizer.learning_rate=0.1", "Did you mean optimizer.lr?"),
        ("batch_size=16", "Did you mean batch.size?"),
        ("trainer.max_iter=5", "Did you mean trainer.epochs?"),
        ("modle=softmax", "Did you mean model?"),
        ("optimizer=sgd optimizer.momentm=0.9", "Did you mean optimizer.momentum?"),
        ("optimizer._target_=torch.optim.RMSprop optimizer.alfa=1", "optimizer.alpha?"),
        ("-m optimizer=sgd,adam optimizer.lrr=0.1", "Did you mean optimizer.lr?"),
        ("model=sofmax", "Did you mean model=softmax?"),
        ("data=churn.csv", "Did you mean data.path=churn.csv?"),
        ("churn.csv", "Did you mean data.path=churn.csv?"),
        ("iris", "Did you mean data=iris?"),
        ("trainer.epochs 3", "Did you mean trainer.epochs=3?"),
        ("trainer.epochs = 3", "no space around the ="),
        ("trainer.epochs= 3", "no space around the ="),
        ("-m optimizer.lr=0.1, 1", "beside a comma: optimizer.lr=0.1,1"),
        ("data.target=full name", "needs quotes: 'data.target=full name'"),
        ("data.path=p1.csv data.path=p2.csv", "'data.path=p*.csv'"),
        ("batch=16", "Did you mean batch.size=16?"),
        ("optimizer=0.1", "Did you mean optimizer.lr=0.1?"),
        ("--epochs 3", "without dashes"),
        ("data.target=", "has no value"),
        ("regularization.C=0.1,1", "Add -m"),
        ("regularization.C=(", "Cannot read regularization.C=("),
        ("regularization.C=-1", "C must be a number above 0"),
        ("regularization.C=big", "regularization.C must be a number"),
        ("regularization.C=nan", "regularization.C must be a number"),
        ("regularization.C=${nothing}", "regularization.C"),
        ("trainer.epochs=1.5", "trainer.epochs must be a whole number"),
        ("report.plots=maybe", "report.plots must be true or false"),
        ("features.scale=unit", "features.scale"),
        ("optimizer=sgd optimizer.lr=fast", "optimizer.lr must be a number"),
        ("optimizer=sgd optimizer.lr=-1", "optimizer.lr"),
        ("optimizer=adam optimizer.betas=0.9", "optimizer.betas must be a list"),
        ("optimizer._target_=torch.optim.RMSprop optimizer.alpha=-1", "alpha"),
        ("optimizer._target_=torch.nn.Linear", "no subclass of torch.optim.Optimizer"),
        ("loss._target_=nowhere.Loss", "cannot be imported"),
        ("model.class_weight=heavy", "model.class_weight must be written like"),
        ("data=iris model.class_weight={rose:2}", "rose"),
        ("data=file", "data.path"),
        ("data.path=absent.csv", "there is no file absent.csv"),
        ("data=iris data.path=x.csv", "no effect with data=iris. Remove it, or choose data=file."),
        ("batch=full batch.size=16", "choose batch=mini"),
        ("optimizer=newton optimizer.lr=0.1", "no effect with optimizer=newton"),
        ("optimizer=adam optimizer.momentum=0.9", "choose optimizer=sgd"),
        ("regularization=none regularization.C=2", "no effect with regularization=none"),
        ("regularization=l2 regularization.l1_ratio=0.5", "regularization=elastic_net"),
        ("trainer.patience=3 data.validation_size=0", "needs validation rows"),
        ("trainer.resume=nowhere", "is not a run directory"),
        ("data=make_classification data.n_features=1", "make_classification"),
    ],
)
def test_errors_in_the_command(shell, command, expected):
    assert expected in shell.expect_error("train", *command.split())


@pytest.mark.parametrize(
    ("combination", "expected"),
    [
        ("optimizer=newton batch=mini", "newton"),
        ("model=softmax loss=hinge", "softmax"),
        ("regularization=firth batch=mini", "firth"),
        ("regularization=firth optimizer=sgd", "firth"),
        ("regularization=firth loss=hinge", "firth"),
        ("regularization=firth data.target=[a,b]", "firth"),
        ("regularization=firth regularization.bounds.x=[0,1]", "no effect"),
        ("experiment=inference regularization.strength=auto", "regularization=l2"),
        ("regularization=none regularization.factors.x=0", "no effect"),
        ("regularization.factors.x=-1", "regularization.factors"),
        ("regularization.factors.x=none", "a number for each name"),
        ("regularization.bounds.x=[1,0]", "regularization.bounds"),
        ("regularization.bounds.x=0", "[low,high]"),
        ("regularization.strength=best", "a number or auto"),
        ("regularization.strength=[1,2]", "cv.strengths=[1,2]"),
        ("regularization.strength=auto regularization.l1_ratio=0.2,0.8", "cv.l1_ratios=[0.2,0.8]"),
        ("regularization.strength=auto regularization=l1 cv.l1_ratios=[0.5]", "elastic_net"),
        ("regularization.strength=auto cv.folds=1", "cv.folds"),
        ("regularization.strength=auto cv.metric=auc", "roc_auc"),
        ("regularization.strength=auto regularization.l1_ratio=1 cv.l1_ratios=[0.5]", "remove one"),
        ("cv.seed=10", "regularization.strength=auto"),
        ("model.threshold=1.5", "model.threshold"),
        ("model.threshold=f1 loss=hinge", "hinge"),
        ("report.intervals=profile", "experiment=inference"),
        ("experiment=inference report.intervals=exact", "wald"),
        ("experiment=inference report.covariance=cluster", "data.group"),
    ],
)
def test_an_invalid_combination_is_rejected_before_the_data_is_read(shell, combination, expected):
    Path("empty.csv").touch()
    message = shell.expect_error("train", "data.path=empty.csv", *combination.split())
    assert expected in message.lower() and "empty" not in message


@pytest.mark.parametrize(
    ("rows", "expected"),
    [("1,a\n2,a\n3,a\n4,a\n", "one class"), ("1,a\ninf,b\n3,a\n4,b\n", "inf")],
)
def test_errors_in_the_data(shell, rows, expected):
    Path("bad.csv").write_text("x,y\n" + rows)
    assert expected in shell.expect_error("train", "data.path=bad.csv", "data.test_size=0").lower()


@pytest.mark.parametrize("start", [["p1.csv"], ["data.path=p1.csv"], ["data.path=", "p1.csv"]])
def test_a_list_of_files_from_the_shell_suggests_a_pattern(shell, start):
    for name in "p1.csv", "p2.csv":
        Path(name).touch()
    assert "'data.path=p*.csv'" in shell.expect_error("train", *start, "p2.csv")
    assert "Did you mean input=p1.csv?" in shell.expect_error("predict", "p1.csv")


@pytest.mark.parametrize("arguments", [["-m", "regularization.C=1,2"], ["--epochs", "3"]])
def test_only_the_first_rank_rejects_a_command(shell, monkeypatch, arguments):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    other = shell.run("train", *arguments)
    assert (other.status, other.stderr) == (0, "")
    monkeypatch.setenv("RANK", "0")
    assert shell.expect_error("train", *arguments)


def test_missing_cells_can_be_rejected(shell):
    Path("gaps.csv").write_text("x,y\n1,a\nNaN,b\n3,a\n4,b\n")
    arguments = "data.path=gaps.csv", "data.test_size=0", "data.missing=error"
    assert "missing" in shell.expect_error("train", *arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_cuda_without_a_device(shell):
    assert "no CUDA device" in shell.expect_error("train", "trainer.device=cuda")


def test_an_output_directory_that_cannot_be_made(shell):
    Path("taken").touch()
    assert "Cannot write to taken" in shell.expect_error("train", "hydra.run.dir=taken/run")


def test_errors_in_predict(shell):
    run = shell.train(*shell.write_table(T))
    assert "run=RUN_DIR" in shell.expect_error("predict", "input=table.csv")
    assert "Did you mean output?" in shell.expect_error("predict", "ouput=a.csv")
    assert "nowhere" in shell.expect_error("predict", "run=nowhere", "input=table.csv")
    Path("predictions.csv").write_text("mine")
    assert "output=FILE" in shell.expect_error("predict", f"run={run.directory}", "input=table.csv")
    assert Path("predictions.csv").read_text() == "mine"


def test_divergence_fails_with_advice_and_saves_no_model(shell):
    run = shell.run("train", *shell.write_table(T), "optimizer.lr=1e6", "report.plots=false")
    assert (run.status, run.metrics["fit"]["status"]) == (1, "diverged")
    assert "optimizer.lr" in run.stdout + run.stderr
    assert not (run.directory / "model.safetensors").exists()
