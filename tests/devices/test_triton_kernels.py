"""Each Triton kernel against the torch path in float64, on a GPU or in Triton's interpreter."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from device_cases import generate_dataset, get_coefficients
from numpy.testing import assert_allclose

from torchlogreg.matrix.cuda import triton_matrix
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.design import Design
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Lbfgs, Newton
from torchlogreg.training import problem
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

if not torch.cuda.is_available():
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    from torchlogreg.matrix.cuda.kernels import products

    monkeypatch.setattr(triton_matrix, "MIN_CELL_COUNT", 1)
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("the kernels are compiled for the GPU")
        # The interpreter cannot multiply bfloat16.
        monkeypatch.setattr(products, "PART_DTYPE", torch.float16)
        monkeypatch.setattr(triton_matrix, "can_run_kernels", lambda device: True)
        monkeypatch.setattr(triton_matrix, "_GRAM_GROUP_ROWS", 128)
        monkeypatch.setitem(problem.BACKENDS, "cpu", triton_matrix.TritonMatrix)
    return request.param


def generate_float32_dataset(class_count, column_count, row_count=301, mean=1.0, weighted=False):
    data = generate_dataset("dense", class_count, row_count, column_count, weighted, np.float32)
    return replace(data, inputs=Design(data.inputs.dense * 3 + np.float32(mean)))


def build_objectives(data, device, head="auto"):
    """Return the objective on the kernels, the same on the torch path, and random parameters."""
    fit_config = FitConfig(head=head, dtype="float32", device=device)
    actual = problem.build_problem(fit_config, data, None).objective
    assert isinstance(actual.rows.matrix.operand, triton_matrix.TritonOperand)
    expected = actual.without_tensor_cores().to_float64()
    assert type(expected.rows.matrix) is TorchMatrix
    generator = torch.Generator().manual_seed(0)
    theta = torch.randn(actual.create_zero_theta().shape, generator=generator, dtype=torch.float64)
    return actual, expected, theta.to(device) * 2 / theta.shape[1] ** 0.5


def assert_close(actual, expected, tolerance):
    assert_allclose(actual.cpu(), expected.cpu(), atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize(
    "class_count, column_count, head, weighted, mean",
    [
        (2, 100, "auto", False, 1),
        (2, 37, "auto", True, 1e4),
        (3, 1, "auto", False, 1),
        (5, 132, "auto", True, 1e4),
        (130, 33, "auto", False, 1),
        (4, 20, "sigmoid", True, 1),
        (0, 20, "auto", False, 1),
    ],
)
def test_a_pass_equals_the_torch_path(device, class_count, column_count, head, weighted, mean):
    data = generate_float32_dataset(class_count, column_count, mean=mean, weighted=weighted)
    actual, expected, theta = build_objectives(data, device, head)
    actual_point, expected_point = actual(theta), expected(theta)
    assert_allclose(actual_point.value, expected_point.value, rtol=3e-6)
    assert_allclose(actual_point.accuracy, expected_point.accuracy, rtol=1e-6)
    assert_close(actual_point.gradient, expected_point.gradient, 5e-5)


@pytest.mark.parametrize("class_count", [2, 3])
def test_loss_near_zero_is_accurate(device, class_count):
    data = generate_float32_dataset(class_count, 4)
    X = np.eye(4, dtype=np.float32)[data.target]
    actual, expected, theta = build_objectives(replace(data, inputs=Design(X)), device)
    weight = 32 * np.eye(3, 4) if class_count == 3 else np.array([[-32.0, 32, 0, 0]])
    theta = theta.new_tensor(
        actual.rows.matrix.standardization.from_raw_units(weight, np.zeros(len(weight)))
    )
    assert 0 < expected(theta).loss < 1e-12
    assert_allclose(actual(theta).loss, expected(theta).loss, rtol=1e-3)


def test_column_moments_and_gram_matrices_equal_the_torch_path(device):
    actual, expected, theta = build_objectives(generate_float32_dataset(2, 130), device)
    actual, expected = actual.rows.matrix, expected.rows.matrix
    factors = theta.new_tensor(np.random.default_rng(0).normal(size=(len(actual), 2)) * [1, 1e-9])
    for matrices in zip(actual.compute_gram(factors), expected.compute_gram(factors), strict=True):
        assert_close(*matrices, 1e-3)
    sums = (matrix.compute_power_sums(factors[:, :1]) for matrix in (actual, expected))
    for pair in zip(*sums, strict=True):
        assert_close(*pair, 1e-12)


@pytest.mark.parametrize(
    "class_count, optimizer, l1_ratio",
    [(2, Newton(), 0.5), (3, Newton(), 0), (4, Lbfgs(), 0)],
)
def test_a_fit_reaches_the_float64_optimum(device, class_count, optimizer, l1_ratio, monkeypatch):
    monkeypatch.setattr("torchlogreg.solvers.choice._POLISH_HESSIAN_SECONDS", -1)
    data = generate_float32_dataset(class_count, 4, row_count=130)
    fit_config = FitConfig(regularization=Regularization(l1_ratio=l1_ratio), optimizer=optimizer)
    actual = fit(replace(fit_config, device=device), data)
    monkeypatch.undo()
    expected = fit(replace(fit_config, device="cpu"), data)
    assert actual.status == "converged"
    assert_allclose(actual.objective, expected.objective, rtol=3e-7)
    assert_allclose(get_coefficients(actual), get_coefficients(expected), atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "row_count, column_count, class_count",
    [(90_000, 100, 2), (3000, 5000, 2), (700, 17_000, 2), (40_000, 257, 20), (30_000, 300, 300)],
)
def test_a_large_fit_with_sorted_classes_reaches_the_optimum(row_count, column_count, class_count):
    data = generate_float32_dataset(class_count, column_count, row_count, mean=8)
    data = data.take(np.argsort(data.target))
    fit_config = FitConfig(device="cuda", regularization=Regularization(C=0.01))
    actual, expected = fit(fit_config, data), fit(replace(fit_config, dtype="float64"), data)
    assert actual.status == "converged"
    assert_allclose(actual.objective, expected.objective, rtol=1e-6)
