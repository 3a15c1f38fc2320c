import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from torchlogreg import SigmoidHead, SoftmaxHead
from torchlogreg.errors import InputError
from torchlogreg.matrix.cpu.matrix import CpuMatrix
from torchlogreg.matrix.design import Design
from torchlogreg.matrix.matrix import Standardization
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.model.losses import CrossEntropy, Hinge, Logistic, Loss, wrap_loss
from torchlogreg.model.objective import Objective
from torchlogreg.model.penalties import Penalty


def test_large_logits_give_finite_loss_and_gradient():
    loss, gradient = CrossEntropy().compute_value_and_gradient(
        torch.tensor([[1000.0], [-1000]]), torch.zeros(2, 1)
    )
    assert loss.mean() == 500
    assert (gradient / 2).tolist() == [[0.5], [0]]


def test_small_probabilities_are_accurate_in_float32():
    logits = torch.tensor([[20.0]])
    assert CrossEntropy()(logits, torch.zeros(1, 1)) == 20
    assert_allclose(SigmoidHead(1).compute_probabilities(logits)[0, 0], 2.061154e-9, rtol=1e-5)
    assert SigmoidHead(1).compute_log_probabilities(logits)[0, 0] == -20


@pytest.mark.parametrize(
    "loss, has_class_indexes",
    [
        (CrossEntropy(), True),
        (CrossEntropy(), False),
        (Logistic(), False),
        (Hinge().get_smoothed(0.1), False),
    ],
)
def test_closed_forms_equal_autograd(loss, has_class_indexes):
    torch.manual_seed(0)
    logits = 4 * torch.randn(50, 3, dtype=torch.float64)
    target = torch.randint(3, (50,)) if has_class_indexes else torch.randint(2, (50, 3)).double()
    for actual, expected in zip(
        loss.compute_value_and_gradient(logits, target),
        Loss.compute_value_and_gradient(loss, logits, target),
        strict=True,
    ):
        assert_allclose(actual, expected, atol=1e-12)
    assert_allclose(
        loss.compute_curvature(logits, target),
        Loss.compute_curvature(loss, logits, target),
        atol=1e-12,
    )
    if has_class_indexes:
        actual, expected = (
            loss.compute_hessian_rows(logits, target),
            Loss.compute_hessian_rows(loss, logits, target),
        )
        assert_allclose(torch.stack([*actual]), torch.stack([*expected]), atol=1e-12)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("scale", [0.01, 3, 1000])
@pytest.mark.parametrize(
    "loss, head",
    [
        (CrossEntropy, SoftmaxHead(5, 3)),
        *(
            (loss, head)
            for loss in (CrossEntropy, Hinge)
            for head in (SigmoidHead(5), SigmoidHead(5, 3), SigmoidHead(5, 3, multilabel=True))
        ),
    ],
)
def test_kernel_losses_match_torch(loss, head, scale, dtype, tolerance):
    random, outputs = np.random.default_rng(0), head.out_features
    is_binary = outputs == 1 or getattr(head, "multilabel", False)
    target = (
        random.integers(2, size=(301, outputs)) if is_binary else random.integers(3, size=(301, 1))
    )
    matrix = CpuMatrix(
        Design(random.normal(size=(301, 5))), Standardization(np.zeros(5), np.ones(5)), dtype
    )
    columns = target * 1.0, random.random(301), random.normal(size=301)
    rows = StandardizedDataset.from_block(Block(matrix, *map(torch.tensor, columns)))
    penalty = Penalty(*torch.zeros(2, 6, dtype=torch.float64))
    theta = torch.tensor(scale * random.normal(size=(outputs, 6)))
    compiled = Objective(rows, head, loss(), penalty)
    reference = Objective(rows, head, type("Plain", (loss,), {})(), penalty)
    assert compiled.compiled_loss is not None and reference.compiled_loss is None
    assert_allclose(compiled(theta).value, reference(theta).value, rtol=tolerance)
    assert_allclose(compiled(theta).accuracy, reference(theta).accuracy, rtol=1e-6)
    assert_allclose(compiled(theta).gradient, reference(theta).gradient, atol=tolerance)


def test_loss_with_mean_reduction_is_rejected():
    class Averaged(nn.Module):
        def forward(self, logits, target):
            return (logits - target).square().mean()

    with pytest.raises(InputError, match="one value per row"):
        wrap_loss(Averaged()).compute_value_and_gradient(torch.zeros(3, 1), torch.ones(3, 1))


@pytest.mark.parametrize(
    "head, loss",
    [(SoftmaxHead(8, 2), nn.CrossEntropyLoss()), (SigmoidHead(8), nn.BCEWithLogitsLoss())],
)
def test_heads_train_inside_a_network(head, loss):
    torch.manual_seed(0)
    X, xor = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0, 1, 1, 0])
    body = nn.Sequential(nn.Linear(2, 8), nn.Tanh())
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        loss(head(body(X)), xor if head.out_features == 2 else xor[:, None].float()).backward()
        optimizer.step()
    assert head.predict(body(X)).tolist() == xor.tolist()
