"""Combinations of head, loss, penalty, batch and optimizer, against an optimum from SciPy."""

from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, softmax

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.losses import CrossEntropy, Focal, Hinge, Logistic, wrap_loss
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Adam, Auto, Batching, Lbfgs, Newton, Sgd, TorchOptimizer
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

ROW_COUNT, STRENGTH = 48, 0.04
HEADS = {"binary": "sigmoid", "ovr": "sigmoid", "multilabel": "sigmoid", "softmax": "softmax"}
LOSSES = {"cross_entropy": CrossEntropy, "logistic": Logistic, "hinge": Hinge, "focal": Focal}
PENALTIES = {"none": (0, 0), "l2": (STRENGTH, 0), "l1": (STRENGTH, 1), "net": (STRENGTH, 0.5)}
BATCHES = {"full": None, "mini": 16, "single": 1}
OPTIMIZERS = {"auto": Auto, "newton": Newton, "lbfgs": Lbfgs, "sgd": Sgd, "adam": Adam}


@cache
def make_dataset(head):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(ROW_COUNT, 3))
    scores = X[:, :2] @ [[1.2, -1, 0], [0, 0.8, -1]] + rng.gumbel(size=(ROW_COUNT, 3))
    if head == "multilabel":
        return ArrayDataset(Design(X), (scores[:, :2] > 0.4).astype(np.uint8), 2)
    class_count = 2 if head == "binary" else 3
    return ArrayDataset(Design(X), scores[:, :class_count].argmax(1), class_count)


def get_one_hot_target(head):
    target = make_dataset(head).target
    return {"multilabel": target, "binary": target[:, None]}.get(head, np.eye(3)[target])


def compute_mean_loss(head, loss, Z, Y):
    margin = Z * (2.0 * Y - 1)
    if loss == "hinge":
        return np.maximum(1 - margin, 0).sum() / ROW_COUNT
    p = (softmax(Z, 1) * Y).sum(1) if head == "softmax" else expit(margin)
    return -(np.log(p) * ((1 - p) ** 2 if loss == "focal" else 1)).sum() / ROW_COUNT


@cache
def solve_reference(head, loss, penalty):
    """Return the minimum and its weights. Independent sigmoid outputs are solved separately."""
    Y = get_one_hot_target(head)
    targets = [Y] if head == "softmax" else np.hsplit(Y, Y.shape[1])
    values, weights = zip(*(solve_slsqp(head, loss, penalty, Y) for Y in targets), strict=True)
    return sum(values), np.vstack(weights)


def solve_slsqp(head, loss, penalty, Y):
    """Minimize a smooth form, with weights split by sign and slack variables for the hinge."""
    X, (strength, ratio) = make_dataset(head).inputs.dense, PENALTIES[penalty]
    size, slack_count = Y.shape[1] * 3, Y.size if loss == "hinge" else 0

    def unpack_variables(v):
        W = (v[:size] - v[size : 2 * size]).reshape(-1, 3)
        return W, X @ W.T + v[len(v) - Y.shape[1] :], v[2 * size : 2 * size + slack_count]

    def compute_objective(v):
        W, Z, slack = unpack_variables(v)
        value = slack.sum() / ROW_COUNT if slack_count else compute_mean_loss(head, loss, Z, Y)
        return value + strength * (ratio * v[: 2 * size].sum() + (1 - ratio) / 2 * (W**2).sum())

    def compute_margins(v):
        _, Z, slack = unpack_variables(v)
        return slack - (1 - Z * (2.0 * Y - 1)).ravel()

    bounds = [(0, None)] * (2 * size + slack_count) + [(None, None)] * Y.shape[1]
    start, constraints = np.zeros(len(bounds)), []
    if slack_count:
        # The constraints are linear, so their Jacobian is constant.
        jacobian = np.array(
            [compute_margins(e) - compute_margins(start) for e in np.eye(len(start))]
        )
        constraints = [{"type": "ineq", "fun": compute_margins, "jac": lambda _: jacobian.T}]
    result = minimize(
        compute_objective,
        start,
        method="SLSQP",
        bounds=bounds,
        constraints=constraints,
        options={"ftol": 1e-13, "maxiter": 500},
    )
    return result.fun, unpack_variables(result.x)[0]


def fit_and_compare(head, loss, penalty, **settings):
    strength, ratio = PENALTIES[penalty]
    regularization = Regularization(strength=strength, l1_ratio=ratio)
    result = fit(
        FitConfig(HEADS[head], LOSSES[loss](), regularization, **settings), make_dataset(head)
    )
    W, b = result.head.weight.detach().numpy(), result.head.bias.detach().numpy()
    value = compute_mean_loss(
        head, loss, make_dataset(head).inputs.dense @ W.T + b, get_one_hot_target(head)
    )
    value += strength * (ratio * abs(W).sum() + (1 - ratio) / 2 * (W**2).sum())
    assert result.objective == pytest.approx(value, rel=1e-9)
    minimum, expected = solve_reference(head, loss.replace("logistic", "cross_entropy"), penalty)
    return result, value / minimum - 1, W, expected


def get_expected_error(head, loss, batch, optimizer):
    if optimizer in ("newton", "lbfgs") and batch != "full":
        return f"optimizer={optimizer}"
    return f"loss={loss}" if head == "softmax" and loss in ("logistic", "hinge") else None


@pytest.mark.parametrize("head, loss, penalty", list(product(HEADS, LOSSES, PENALTIES)))
def test_each_combination_approaches_the_optimum_or_is_rejected(head, loss, penalty):
    for batch, optimizer in product(BATCHES, OPTIMIZERS):
        settings = {"optimizer": OPTIMIZERS[optimizer](), "batching": Batching(BATCHES[batch])}
        if name := get_expected_error(head, loss, batch, optimizer):
            with pytest.raises(InputError, match=name):
                FitConfig(HEADS[head], LOSSES[loss](), **settings)
            continue
        is_exact = batch == "full" and optimizer not in ("sgd", "adam")
        # Focal steps run in Python, through the same loop for every batch size. Single rows
        # therefore get few epochs, a wide margin, and only the penalty that has both terms.
        is_short = loss == "focal" and batch == "single"
        if is_short and penalty != "net":
            continue
        epochs = (
            None
            if is_exact
            else 4
            if is_short
            else 70
            if loss == "hinge" or batch == "full"
            else 25
        )
        result, gap, W, expected = fit_and_compare(head, loss, penalty, epochs=epochs, **settings)
        case = f"{batch} {optimizer}: {result.status}, gap {gap:.1e}"
        assert -1e-7 < gap < (2e-6 if is_exact else 0.06 if is_short else 0.01), case
        assert result.status == "converged" or not is_exact, case
        assert gap < 2e-6 or result.status != "converged", case
        if is_exact and loss != "hinge" and head != "softmax":
            assert ((W == 0) == (abs(expected) < 1e-6)).all(), case


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    "optimizer",
    [Auto(), Sgd(), Sgd(momentum=0.9), Adam(), TorchOptimizer(torch.optim.RMSprop)],
    ids=["auto", "sgd", "momentum", "adam", "rmsprop"],
)
def test_zeros_are_exact_under_every_optimizer(optimizer, batch):
    epochs = 20 if batch == "single" else 80
    settings = {"optimizer": optimizer, "batching": Batching(BATCHES[batch]), "epochs": epochs}
    _, _, W, expected = fit_and_compare("binary", "cross_entropy", "l1", **settings)
    assert (abs(expected) < 1e-7).any()
    assert ((W == 0) == (abs(expected) < 1e-7)).all()


@pytest.mark.parametrize(
    "factory",
    [
        *(
            getattr(torch.optim, name)
            for name in ["SGD", "AdamW", "Adagrad", "Adamax", "NAdam", "Rprop", "LBFGS"]
        ),
        partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    ],
)
def test_torch_optimizers(factory):
    _, gap, _, _ = fit_and_compare(
        "ovr", "cross_entropy", "l2", optimizer=TorchOptimizer(factory), epochs=200
    )
    assert gap < 1e-3


class CustomLoss(torch.nn.Module):
    def forward(self, logits, target):
        if target.ndim == 1:
            return logits.logsumexp(1) - logits.gather(1, target[:, None])[:, 0]
        return torch.nn.functional.softplus(logits) - target * logits


@pytest.mark.parametrize("optimizer", [Newton(), Lbfgs(), Adam()])
@pytest.mark.parametrize(
    "head, module",
    [
        *((head, CustomLoss) for head in HEADS),
        ("softmax", torch.nn.CrossEntropyLoss),
        ("binary", torch.nn.CrossEntropyLoss),
        ("ovr", torch.nn.BCEWithLogitsLoss),
    ],
)
def test_a_loss_needs_only_forward(head, module, optimizer):
    strength, ratio = PENALTIES["net"]
    config = FitConfig(
        HEADS[head], wrap_loss(module()), Regularization(1, strength, ratio), optimizer
    )
    minimum, _ = solve_reference(head, "cross_entropy", "net")
    assert fit(config, make_dataset(head)).objective == pytest.approx(minimum, rel=2e-6)
