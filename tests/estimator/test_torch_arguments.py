"""Datasets, backbones, losses, optimizers, schedulers and soft labels, against plain torch."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchlogreg import LogisticRegression, LogisticRegressionCV, extract_features

X, Y = map(torch.tensor, make_classification(150, 5, n_informative=3, n_classes=3, random_state=0))
DATASET = TensorDataset(X, Y)
SOFT_LABELS = (X[:, :3] + torch.eye(3)[Y]).softmax(1)


class RowStream(IterableDataset):
    def __iter__(self):
        return ({"inputs": x, "label": "abc"[y]} for x, y in DATASET)


def compute_objective(weight, bias, target=Y, alpha=1.0, **arguments):
    loss = cross_entropy(X @ weight.T + bias, target, **arguments)
    return loss + alpha * weight.square().sum() / (2 * len(X))


def assert_stationary(model, **arguments):
    parameters = [torch.tensor(x, requires_grad=True) for x in (model.coef_, model.intercept_)]
    gradients = torch.autograd.grad(compute_objective(*parameters, **arguments), parameters)
    assert max(gradient.abs().max() for gradient in gradients) < 1e-4


@pytest.mark.parametrize("data", [DATASET, DataLoader(DATASET, 32, shuffle=True), RowStream()])
def test_a_dataset_or_loader_gives_the_optimum(data):
    model = LogisticRegression().fit(data)
    assert_stationary(model)
    is_correct = model.predict_proba(DataLoader(RowStream(), 7)).argmax(1) == Y.numpy()
    assert model.score(data) == pytest.approx(is_correct.mean())


@pytest.mark.parametrize("estimator", [LogisticRegression(), LogisticRegressionCV(Cs=2, cv=2)])
def test_a_backbone_is_frozen_and_runs_once_per_row(estimator):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
    features = backbone.eval()(X.float()).detach()
    backbone.train()
    row_counts = []
    backbone.register_forward_hook(lambda _, inputs, output: row_counts.append(len(output)))
    model = clone(estimator).set_params(backbone=backbone).fit(DATASET)
    assert sum(row_counts) == len(X)
    assert backbone[2].training and backbone[1].num_batches_tracked == 0
    expected = clone(estimator).fit(features, Y)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(features), atol=1e-3)
    assert model.score(DATASET) == expected.score(features, Y)
    np.testing.assert_allclose(extract_features(DATASET, backbone)[0], features, atol=1e-6)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("labels", [Y, SOFT_LABELS])
def test_retraining_applies_the_backbone_once(method, labels):
    actual = LogisticRegression(warm_start=True, backbone=torch.tanh)
    expected = LogisticRegression(warm_start=True)
    for rows in slice(0, 75), slice(75, 150):
        getattr(actual, method)(TensorDataset(X[rows], labels[rows]))
        getattr(expected, method)(X[rows].tanh(), labels[rows])
    np.testing.assert_allclose(actual.coef_, expected.coef_)
    assert actual.comparison_ == expected.comparison_


def test_a_shuffled_loader_is_rejected_where_rows_are_matched_by_position():
    loader, model = DataLoader(DATASET, 32, shuffle=True), LogisticRegression().fit(DATASET)
    for call in model.predict, partial(model.fit, y=Y), partial(model.fit, sample_weight=Y + 1):
        with pytest.raises(ValueError, match="reorders or drops rows"):
            call(loader)


def test_a_torch_loss_is_minimized_and_left_unchanged():
    loss = nn.CrossEntropyLoss(label_smoothing=0.2)
    model = pickle.loads(pickle.dumps(LogisticRegression(loss=loss).fit(X, Y)))
    assert_stationary(model, label_smoothing=0.2)
    assert loss.reduction == "mean"


def test_the_hinge_loss_gives_a_linear_svm_without_probabilities():
    model = LogisticRegression(loss="hinge").fit(X, Y == 1)
    expected = SVC(kernel="linear", tol=1e-8).fit(X.numpy(), Y.numpy() == 1)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=5e-3)
    assert not hasattr(model, "predict_proba")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "factory",
    [
        partial(lr_scheduler.StepLR, step_size=3, gamma=0.5),
        partial(lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=12),
        partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.05),
    ],
)
def test_an_optimizer_and_scheduler_follow_a_plain_torch_loop(factory):
    build_optimizer = partial(torch.optim.Adam, lr=0.1)
    weight, bias = (X.new_zeros(shape, requires_grad=True) for shape in ((3, 5), (3,)))
    scheduler = factory(optimizer := build_optimizer([weight, bias]))
    for _ in range(12):
        optimizer.zero_grad()
        compute_objective(weight, bias, Y).backward()
        optimizer.step()
        is_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        scheduler.step(*[compute_objective(weight, bias).item()] * is_plateau)
    model = LogisticRegression(optimizer=build_optimizer, lr_scheduler=factory, max_iter=12)
    expected = (X @ weight.T + bias).softmax(1).detach()
    np.testing.assert_allclose(model.fit(X, Y).predict_proba(X), expected, atol=1e-6)


def test_soft_labels_minimize_the_cross_entropy_of_probabilities():
    model = LogisticRegression().fit(X, SOFT_LABELS)
    assert_stationary(model, target=SOFT_LABELS)
    assert model.score(X, SOFT_LABELS) == model.score(X, SOFT_LABELS.argmax(1))
    unpenalised = LogisticRegression(C=np.inf).fit(X, SOFT_LABELS)
    assert_stationary(unpenalised, target=SOFT_LABELS, alpha=0)
    assert "std" in str(unpenalised.summary())
    for cv in 3, StratifiedKFold(3):
        search = LogisticRegressionCV(Cs=[1.0], cv=cv).fit(TensorDataset(X, SOFT_LABELS))
        assert_stationary(search, target=SOFT_LABELS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"loss": cross_entropy}, "must be a torch.nn.Module"),
        ({"optimizer": partial(torch.optim.AdamW, weight_decay=0.1)}, "Use C or alpha"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "functools.partial"),
        ({"lr_scheduler": lr_scheduler.StepLR}, "step_size"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"loss": "focal", "firth": True}, "firth=True takes no loss"),
        ({"backbone": lambda x: (x, x)}, "must be one tensor"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, expected):
    with pytest.raises(ValueError, match=expected):
        LogisticRegression(**arguments).fit(X, Y == 1)
