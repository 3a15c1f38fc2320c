"""Every kind of fit gives the same result on a GPU as on the CPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from device_cases import assert_gpu_matches_cpu, generate_dataset, get_coefficients
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.special import log_softmax

from torchlogreg.matrix.cuda import torch_matrix
from torchlogreg.matrix.dataset import ArrayDataset, build_dataset
from torchlogreg.matrix.design import CoefficientConstraints, Csr, Design, Scaling
from torchlogreg.model import objective
from torchlogreg.model.losses import Focal, Hinge, Logistic, wrap_loss
from torchlogreg.model.penalties import Regularization
from torchlogreg.runtime.disk_cache import DiskStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS
from torchlogreg.runtime.partitions import Partitions
from torchlogreg.solvers import choice
from torchlogreg.solvers.exact.preconditioners import (
    BlockGramPreconditioner,
    DiagonalPreconditioner,
    SharedGramPreconditioner,
)
from torchlogreg.solvers.optimizers import (
    Adam,
    Auto,
    Batching,
    Lbfgs,
    Newton,
    Proximal,
    Sgd,
    TorchOptimizer,
)
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit
from torchlogreg.training.path import RegularizationPath
from torchlogreg.training.problem import build_problem

pytestmark = pytest.mark.usefixtures("gpu")
ELASTIC_NET = Regularization(C=0.3, l1_ratio=0.5)


def build_bounded_scaling(width):
    constraints = CoefficientConstraints(
        np.linspace(0, 2, width), np.full(width, -0.3), np.full(width, 0.5)
    )
    return replace(Scaling.identity(width), constraints=constraints)


@pytest.mark.parametrize("optimizer", [Newton(), Lbfgs()], ids=["newton", "lbfgs"])
@pytest.mark.parametrize(
    "storage, classes, fit_config",
    [
        ("dense", 2, FitConfig(regularization=Regularization(C=np.inf))),
        ("sparse", 2, FitConfig(loss=Logistic(), regularization=ELASTIC_NET)),
        ("mixed", 3, FitConfig(class_weight="balanced")),
        ("dense", 3, FitConfig(regularization=ELASTIC_NET, fit_intercept=False)),
        ("sparse", 3, FitConfig(head="sigmoid")),
        ("mixed", 0, FitConfig(regularization=ELASTIC_NET)),
        ("dense", 3, FitConfig(loss=Focal())),
    ],
)
def test_heads_penalties_and_storages(storage, classes, fit_config, optimizer):
    data = generate_dataset(storage, classes, weighted=True)
    assert_gpu_matches_cpu(replace(fit_config, optimizer=optimizer), data, atol=1e-4)


def test_hinge():
    assert_gpu_matches_cpu(FitConfig(loss=Hinge()), generate_dataset(rows=40, width=2), atol=1e-3)


@pytest.mark.parametrize("optimizer", [Newton(), Lbfgs()], ids=["newton", "lbfgs"])
def test_bounds(optimizer):
    result = assert_gpu_matches_cpu(
        FitConfig(optimizer=optimizer), generate_dataset("mixed"), build_bounded_scaling(10)
    )
    assert {-0.3, 0.5} & set(get_coefficients(result)[0, :-1])


@pytest.mark.parametrize(
    "preconditioner", [DiagonalPreconditioner, BlockGramPreconditioner, SharedGramPreconditioner]
)
def test_float32_with_each_preconditioner(preconditioner, monkeypatch):
    monkeypatch.setattr(choice, "_choose_preconditioner", lambda objective: preconditioner())
    monkeypatch.setattr(choice, "_CHEAP_HESSIAN_SECONDS", 0)
    monkeypatch.setattr(choice, "_POLISH_HESSIAN_SECONDS", 0)
    data = generate_dataset("dense", 3, rows=9000, dtype=np.float32)
    assert_gpu_matches_cpu(FitConfig(optimizer=Lbfgs()), data, atol=2e-3)


@pytest.mark.parametrize("mean, margin", [(0, 1), (3, 1), (1000, 1), (3, 30)])
def test_float32_loss_is_accurate(mean, margin):
    """Cover in-place data (mean below 4 deviations), a centered copy, and losses near 0."""
    X = generate_dataset(rows=9000, dtype=np.float32).inputs.dense + np.float32(mean)
    weight, bias = margin * np.eye(3, 5), np.full(3, -margin * mean * 1.0)
    logits = X.astype(np.float64) @ weight.T + bias
    has_margin = np.diff(np.sort(logits)[:, -2:])[:, 0] > 0.4 * margin
    data, logits = (
        ArrayDataset(Design(X[has_margin]), logits[has_margin].argmax(1), 3),
        logits[has_margin],
    )
    problem = build_problem(FitConfig(dtype="float32", device="cuda"), data, None)
    point = problem.objective(
        torch.tensor(problem.standardization.from_raw_units(weight, bias), device="cuda")
    )
    assert_allclose(point.loss, -log_softmax(logits, 1).max(1).mean(), rtol=2e-7 * margin)


def test_sampled_newton_and_working_set():
    tall = assert_gpu_matches_cpu(FitConfig(), generate_dataset(rows=41_000, width=3), atol=1e-3)
    lasso = FitConfig(regularization=Regularization(C=0.2, l1_ratio=1))
    wide = assert_gpu_matches_cpu(lasso, generate_dataset(rows=40, width=450), atol=2e-3)
    assert "sampled" in tall.solver and "working set" in wide.solver


def test_large_column_means_and_an_outlier():
    data = generate_dataset("mixed")
    dense = data.inputs.dense + [1e9, 0, 0, 0, 0]
    dense[7, 1] = 99_999_999
    timestamps = Csr.from_scipy(csr_array(1e9 + np.arange(150.0)[:, None] % 7))
    assert_gpu_matches_cpu(FitConfig(), replace(data, inputs=Design(dense, timestamps)), atol=10)


class ShiftedLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([2.0]))
        self.shift = torch.tensor([0.25], dtype=torch.float64)

    def forward(self, logits, target):
        return self.scale * torch.nn.functional.softplus((1 - 2 * target) * logits + self.shift)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("classes", [2, 3])
def test_custom_loss_is_not_moved_between_devices(classes, device):
    module = ShiftedLoss() if classes == 2 else torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    fit_config, data = (
        FitConfig(loss=wrap_loss(module.to(device))),
        generate_dataset(classes=classes),
    )
    assert_gpu_matches_cpu(fit_config, data, validation=data, atol=1e-4)
    assert next(module.buffers()).device.type == device


class WeightedRidge(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factors", torch.arange(1.0, 6.0))

    def forward(self, weight):
        return self.factors * weight.square()


def test_custom_penalty():
    fit_config = FitConfig(optimizer=Proximal(penalty=WeightedRidge()))
    assert assert_gpu_matches_cpu(fit_config, generate_dataset(), atol=1e-5).optimality < 1e-5
    assert_gpu_matches_cpu(replace(fit_config, epochs=20), generate_dataset(classes=3))


@pytest.mark.parametrize(
    "storage, classes, size, optimizer, settings",
    [
        ("dense", 2, 2, Auto(), {"regularization": ELASTIC_NET}),
        ("dense", 3, 1, Adam(lr=0.05), {}),
        ("dense", 0, 2, Sgd(momentum=0.5), {"loss": Focal()}),
        ("dense", 3, 2, Sgd(lr=0.1), {"loss": Hinge()}),
        ("mixed", 3, 32, Auto(), {}),
        ("sparse", 2, 32, Adam(), {"regularization": ELASTIC_NET}),
        ("dense", 2, 32, Sgd(), {"loss": wrap_loss(ShiftedLoss())}),
        ("mixed", 2, None, Adam(), {"regularization": ELASTIC_NET}),
    ],
)
def test_gradient_methods(storage, classes, size, optimizer, settings):
    fit_config = FitConfig(optimizer=optimizer, batching=Batching(size), epochs=2, **settings)
    data = generate_dataset(storage, classes, rows=90 if size == 1 else 191, weighted=True)
    assert_gpu_matches_cpu(fit_config, data, atol=1e-9)


def test_early_stopping():
    fit_config = FitConfig(optimizer=Sgd(lr=3.0), epochs=50, patience=2)
    train, validation = generate_dataset(rows=30), generate_dataset(rows=31)
    assert (
        assert_gpu_matches_cpu(fit_config, train, validation=validation).status == "early_stopped"
    )


@pytest.mark.parametrize("storage, width", [("dense", 5), ("sparse", 5), ("dense", 420)])
def test_paths(storage, width):
    data, scaling = generate_dataset(storage, rows=60, width=width), build_bounded_scaling(width)
    on_cpu, on_gpu = (
        RegularizationPath(FitConfig(regularization=ELASTIC_NET, device=device), data, scaling)
        for device in ("cpu", "cuda")
    )
    assert_allclose(
        on_gpu.compute_max_strength(), max_strength := on_cpu.compute_max_strength(), rtol=1e-4
    )
    strengths = max_strength * np.array([0.5, 0.25])
    for actual, expected in zip(
        on_gpu.fit_strengths(strengths), on_cpu.fit_strengths(strengths), strict=True
    ):
        assert_allclose(actual.objective, expected.objective, rtol=1e-6)


@pytest.mark.parametrize("first, second", [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize(
    "fit_config",
    [
        FitConfig(optimizer=Newton()),
        FitConfig(optimizer=Lbfgs()),
        FitConfig(optimizer=Lbfgs(), regularization=ELASTIC_NET),
        FitConfig(optimizer=Adam(lr=0.1), batching=Batching(50), epochs=4),
        FitConfig(optimizer=TorchOptimizer(partial(torch.optim.NAdam), lr=0.1), epochs=4),
    ],
)
def test_a_checkpoint_resumes_on_the_other_device(fit_config, first, second, tmp_path):
    data, checkpoints = generate_dataset("mixed"), Checkpoints(tmp_path)
    fit(replace(fit_config, device=first, epochs=2), data, checkpoints=checkpoints)
    resumed = fit(replace(fit_config, device=second), data, checkpoints=checkpoints)
    assert_allclose(get_coefficients(resumed), get_coefficients(fit(fit_config, data)), atol=1e-6)


@pytest.mark.parametrize("has_memory", [True, False])
@pytest.mark.parametrize("storage", ["dense", "mixed"])
@pytest.mark.parametrize("fit_config", [FitConfig(), FitConfig(batching=Batching(64), epochs=1)])
def test_rows_in_chunks(fit_config, storage, has_memory, monkeypatch):
    monkeypatch.setitem(torch_matrix.CHUNK_CELLS, "cuda", 500 if storage == "dense" else 1500)
    monkeypatch.setitem(objective._BLOCK_CELLS, "cuda", 270)
    monkeypatch.setattr(torch_matrix, "has_free_memory", lambda device, size: has_memory)
    assert_gpu_matches_cpu(fit_config, generate_dataset(storage, 3, weighted=has_memory))


@pytest.mark.parametrize("fit_config", [FitConfig(), FitConfig(batching=Batching(64), epochs=1)])
def test_partitions_on_disk(fit_config, tmp_path):
    data = generate_dataset("mixed", 3, weighted=True)
    partitions = (data.take(rows) for rows in np.array_split(np.arange(150), 2))
    assert_gpu_matches_cpu(
        fit_config,
        build_dataset(Partitions.from_iterable(partitions, DiskStore(tmp_path), SINGLE_PROCESS)),
    )


def test_empty_columns_and_complete_one_hot_groups():
    random = np.random.default_rng(0)
    levels = np.column_stack([random.integers(3, size=600), 3 + random.integers(400, size=600)])
    sparse = Csr(np.arange(601, dtype=np.int32) * 2, np.int32(levels.ravel()), None, 3000)
    y = (levels[:, 0] + random.logistic(size=600) > 1).astype(int)
    assert_gpu_matches_cpu(
        FitConfig(), ArrayDataset(Design(random.normal(size=(600, 2)), sparse), y, 2), atol=2e-3
    )
