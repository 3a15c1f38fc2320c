"""Transfers and synchronizations between host and device, as the fake device counts them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from device_cases import generate_dataset, get_coefficients
from numpy.testing import assert_allclose

from torchlogreg import LogisticRegression
from torchlogreg.matrix.cuda import torch_matrix
from torchlogreg.matrix.cuda.graphs import CudaGraph
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers import choice
from torchlogreg.solvers.optimizers import Adam, Auto, Batching, Lbfgs, Newton
from torchlogreg.training.config import FitConfig
from torchlogreg.training.device_choice import choose_device
from torchlogreg.training.fit import fit
from torchlogreg.training.problem import build_problem

LASSO = Regularization(l1_ratio=1)


def count_per_iteration(fake_cuda, counter_name, fit_config, data):
    totals = []
    callbacks = [lambda *_: totals.append(getattr(fake_cuda, counter_name))]
    fit(replace(fit_config, device="cuda"), data, callbacks=callbacks)
    return np.diff(totals)


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.ones(3).add_(x),
        lambda x: x[:2].T.numpy(),
        lambda x: np.ones(3)[x.long()],
        lambda x: CudaGraph(x.device, 0).run(lambda: [float(x[0])]),
        lambda x: CudaGraph(x.device, 0).run(lambda: [x.new_tensor([1.0])]),
    ],
)
@pytest.mark.filterwarnings("ignore:The use of `x.T`")
def test_fake_device_rejects_what_cuda_rejects(fake_cuda, invalid_operation):
    with pytest.raises((RuntimeError, TypeError), match="cuda:0|cpu|capturing"):
        invalid_operation(torch.ones(3, device="cuda"))


def test_graph_replays_only_tensor_operations(fake_cuda):
    total, calls = torch.zeros(1, device="cuda"), []
    graph = CudaGraph(total.device, 3)
    for _ in range(100):
        graph.run(lambda: calls.append(total.add_(len(calls))) or [])
    assert (total.item(), fake_cuda.replay_count) == (0 + 1 + 2 + 3 * 97, 97)


@pytest.mark.parametrize(
    "fit_config, storage, max_median, max_count",
    [
        (FitConfig(optimizer=Lbfgs()), "dense", 1, 4),
        (FitConfig(optimizer=Lbfgs(), regularization=LASSO), "sparse", 5, 8),
        (FitConfig(optimizer=Newton()), "mixed", 5, 6),
        # A new Hessian means a second solve.
        (FitConfig(optimizer=Newton(), regularization=LASSO), "mixed", 7, 9),
        (FitConfig(optimizer=Adam(), epochs=4), "mixed", 2, 2),
        (FitConfig(optimizer=Auto(tol=0), batching=Batching(2), epochs=3), "dense", 3, 3),
        (FitConfig(optimizer=Auto(tol=0), batching=Batching(16), epochs=3), "mixed", 1, 1),
    ],
)
def test_synchronizations_per_iteration_are_bounded(
    fake_cuda, fit_config, storage, max_median, max_count
):
    sync_count = count_per_iteration(
        fake_cuda, "sync_count", fit_config, generate_dataset(storage, 3)
    )
    assert np.median(sync_count) <= max_median and sync_count.max() <= max_count


def test_small_batches_replay_one_graph_in_every_epoch(fake_cuda):
    fit_config = FitConfig(optimizer=Adam(tol=0), batching=Batching(2), epochs=2, device="cuda")
    fit(fit_config, generate_dataset(rows=151))
    # The other two captures are the pass after each epoch, and the owner of the memory pool.
    assert (fake_cuda.replay_count, fake_cuda.capture_count) == (2 * 75 - 1 + 2, 3)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_design_is_uploaded_once(fake_cuda, storage):
    data = generate_dataset(storage, 3, rows=3000, width=60)
    sparse = data.inputs.sparse
    size = data.inputs.dense.nbytes + (12 * len(sparse.values) if sparse else 0)
    fit(FitConfig(optimizer=Lbfgs(), device="cuda"), data)
    # Besides the design, a few numbers per row are transferred: targets and sampled row indexes.
    assert size < fake_cuda.uploaded_bytes < 2 * size and fake_cuda.downloaded_bytes < size / 4


def test_oversized_design_streams_once_per_pass_from_pinned_memory(fake_cuda, monkeypatch):
    monkeypatch.setitem(torch_matrix.CHUNK_CELLS, "cuda", 10_000)
    data, fake_cuda.free_bytes = generate_dataset(rows=1000, width=40), 0
    objective = build_problem(FitConfig(device="cuda"), data, None).objective
    fake_cuda.uploaded_bytes = fake_cuda.unpinned_bytes = fake_cuda.sync_count = (
        fake_cuda.max_allocation_bytes
    ) = 0
    objective(objective.create_zero_theta())
    size = data.inputs.dense.nbytes
    assert (
        size <= fake_cuda.uploaded_bytes < 1.05 * size and fake_cuda.max_allocation_bytes < size / 3
    )
    assert fake_cuda.unpinned_bytes == 0 and fake_cuda.sync_count <= 2


def test_cuda_tensor_is_fitted_without_a_copy(fake_cuda, monkeypatch):
    monkeypatch.setitem(torch_matrix.CHUNK_CELLS, "cuda", 50_000)
    monkeypatch.setattr(choice, "_POLISH_HESSIAN_SECONDS", 0)
    data = generate_dataset(rows=10_000, width=60, dtype=np.float32)
    X = torch.tensor(data.inputs.dense + 1, device="cuda")
    fake_cuda.uploaded_bytes = fake_cuda.max_allocation_bytes = 0
    LogisticRegression().fit(X, data.target).predict(X)
    assert fake_cuda.uploaded_bytes + fake_cuda.downloaded_bytes < X.nbytes / 3
    assert fake_cuda.max_allocation_bytes < X.nbytes / 3
    matrix = build_problem(FitConfig(), replace(data, inputs=Design(X)), None).objective.rows.matrix
    assert matrix.operand.dense.data_ptr() == X.data_ptr()


@pytest.mark.parametrize("setting", ["legacy", "matmul", "global", "autocast"])
def test_precision_settings_are_overridden_and_restored(gpu, setting):
    fit_config, data = FitConfig(dtype="float32", device="cuda"), generate_dataset(classes=3)
    backends, matmul = torch.backends, torch.backends.cuda.matmul
    expected = get_coefficients(fit(fit_config, data))
    owner, name, value = {
        "legacy": (matmul, "allow_tf32", True),
        "matmul": (matmul, "fp32_precision", "tf32"),
    }.get(setting, (backends, "fp32_precision", "tf32"))
    try:
        setattr(owner, name, value)
        with torch.autocast("cuda", enabled=setting == "autocast"):
            actual = get_coefficients(fit(fit_config, data))
        assert getattr(owner, name) == value and matmul.fp32_precision == "tf32"
        backends.fp32_precision = "none"
        assert (matmul.fp32_precision == "tf32") == (owner is matmul)
    finally:
        matmul.allow_tf32 = False
        backends.fp32_precision = matmul.fp32_precision = "none"
    assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    "rows, width, classes, free_bytes, size, expected",
    [
        (10**6, 1024, 100, 80e9, None, "cuda"),
        (10**6, 256, 10, 80e9, 32, "cpu"),
        (10**6, 1024, 100, 80e9, 1024, "cuda"),
        # The device lacks the working memory of a fit.
        (10**6, 1024, 100, 1e9, None, "cpu"),
        (10**4, 64, 10, 80e9, None, "cpu"),
        # A few passes take less time than the upload.
        (10**7, 100, 2, 80e9, None, "cpu"),
        (10**7, 1024, 10, 80e9, None, "cuda"),
        (10**7, 1024, 10, 8e9, None, "cpu"),
    ],
)
def test_auto_chooses_the_faster_device(
    fake_cuda, rows, width, classes, free_bytes, size, expected, monkeypatch
):
    monkeypatch.setattr("torchlogreg.training.device_choice.get_thread_count", lambda: 4)
    X = np.broadcast_to(np.float32(0), (rows, width))
    data, fake_cuda.free_bytes = ArrayDataset(Design(X), X[:, 0], classes), free_bytes
    outputs = 1 if classes == 2 else classes
    assert choose_device(FitConfig(batching=Batching(size)), data, outputs).type == expected


def build_large_dataset():
    X = np.broadcast_to(np.float32(0), (10**6, 1024))
    return ArrayDataset(Design(X), X[:, 0], 100)


def test_auto_uses_the_cpu_if_the_gpu_fails(fake_cuda, monkeypatch):
    def raise_cuda_error():
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    assert choose_device(FitConfig(), build_large_dataset(), 100).type == "cuda"
    monkeypatch.setattr(fake_cuda, "synchronize", raise_cuda_error)
    assert choose_device(FitConfig(), build_large_dataset(), 100).type == "cpu"


@pytest.mark.parametrize(
    "capability, C, expected",
    [((9, 0), np.inf, "cuda"), ((8, 9), np.inf, "cpu"), ((8, 9), 1, "cuda")],
)
def test_auto_counts_the_float64_rate_of_the_gpu(fake_cuda, monkeypatch, capability, C, expected):
    monkeypatch.setattr("torchlogreg.training.device_choice.get_thread_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    fit_config = FitConfig(regularization=Regularization(C=C))
    assert choose_device(fit_config, build_large_dataset(), 100).type == expected
