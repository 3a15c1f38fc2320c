"""Fits of arrays in main memory, so that the upload counts, on the GPU and on the CPU kernels."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array

from benchmarks.cuda.race import PROBE
from benchmarks.cuda.timing import measure_seconds
from benchmarks.cuda.workloads import Workload
from benchmarks.markdown import format_seconds, format_table
from torchlogreg import LogisticRegression
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.optimizers import Batching, Sgd
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

# Fits on the device that it is given, and returns the objective.
Case = Callable[[str], float]
_STREAMED = "the same, streamed through 3 GB of free memory"


def run_host_data_fits(device: str, size: float) -> str:
    lines = []
    for name, case in generate_cases(device, size):
        gpu_seconds, gpu_value = measure_seconds(partial(case, device), 1)
        if name != _STREAMED:  # That is the previous fit again, on the CPU.
            cpu_seconds, cpu_value = measure_seconds(partial(case, "cpu"), 1)
        difference = f"{abs(gpu_value / cpu_value - 1):.0e}"
        lines.append([name, format_seconds(gpu_seconds), format_seconds(cpu_seconds), difference])
        print(*lines[-1], sep="; ", file=sys.stderr)
    return format_table(["Fit", "GPU", "CPU kernels", "Objectives differ by"], lines)


def generate_cases(device: str, size: float) -> Iterator[tuple[str, Case]]:
    def generate_examples(workload: Workload) -> tuple[str, ArrayDataset]:
        workload = replace(workload, row_count=max(int(workload.row_count * size), 2000))
        X, y = (tensor.numpy(force=True) for tensor in workload.generate_data(device))
        return workload.name, ArrayDataset(Design(X), y, workload.class_count)

    name, data = generate_examples(PROBE)
    yield name, partial(_fit_plan, FitConfig(), data)
    yield _STREAMED, partial(_fit_streamed, data)
    name, data = generate_examples(Workload(200_000, 512, 20, l1_ratio=1))
    yield name, partial(_fit_plan, FitConfig(regularization=Regularization(l1_ratio=1)), data)
    name, data = generate_examples(Workload(2_000_000, 100, 2))
    yield f"{name}, with standard errors", partial(_fit_and_summarize, data)
    for class_count in 2, 20:
        data = _generate_sparse_examples(size, class_count)
        name = Workload(len(data), data.width, class_count).name
        yield f"{name}, sparse", partial(_fit_plan, FitConfig(), data)
    name, data = generate_examples(Workload(100_000, 256, 10))
    for batch_size in 32, 1024:
        optimizer = Sgd(lr=0.005, momentum=0.9, tol=0)
        fit_config = FitConfig(optimizer=optimizer, batching=Batching(batch_size), epochs=5)
        yield f"{name}, 5 epochs in batches of {batch_size:,}", partial(_fit_plan, fit_config, data)


def _fit_plan(fit_config: FitConfig, data: ArrayDataset, device: str) -> float:
    return fit(replace(fit_config, device=device), data).objective


def _fit_streamed(data: ArrayDataset, device: str) -> float:
    with _limit_free_memory(device, 3 * 10**9):
        return _fit_plan(FitConfig(), data, device)


@contextmanager
def _limit_free_memory(device: str, byte_count: int) -> Iterator[None]:
    allocations = []
    if device == "cuda":
        torch.cuda.empty_cache()
        excess = max(torch.cuda.mem_get_info()[0] - byte_count, 0)
        allocations.append(torch.empty(excess, dtype=torch.uint8, device=device))
    yield


def _fit_and_summarize(data: ArrayDataset, device: str) -> float:
    model = LogisticRegression(C=np.inf, device=device).fit(data.inputs.dense, data.target)
    model.summary()
    return model.objective_


def _generate_sparse_examples(size: float, class_count: int) -> ArrayDataset:
    """50 words a row, the frequent ones first, as a text model has."""
    generator = np.random.default_rng(0)
    row_count, column_count = int(1e6 * size) + 100 * (size < 1), int(1e5 * size) + 100 * (size < 1)
    columns = (column_count * generator.random(50 * row_count) ** 2).astype(np.int32)
    arrays = np.full(len(columns), 50**-0.5), columns, np.arange(row_count + 1) * 50
    documents = csr_array(arrays, (row_count, column_count))
    logits = documents @ generator.normal(size=(column_count, class_count))
    target = (2 * logits / logits.std() + generator.gumbel(size=logits.shape)).argmax(1)
    return ArrayDataset(
        Design(np.empty((row_count, 0)), Csr.from_scipy(documents)), target, class_count
    )
