"""The choice of the device for a fit."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from torchlogreg.matrix.cuda.device import has_free_memory
from torchlogreg.matrix.cuda.torch_matrix import SPARSE_CELL_BYTES
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.runtime.threads import get_thread_count
from torchlogreg.solvers.costs import CPU, GPU, DeviceCosts
from torchlogreg.training.config import FitConfig

log = logging.getLogger(__name__)

# Estimates for an H100 and its host, like those in `costs`.
_CUDA_START_SECONDS = 1.0
_UPLOAD_BYTES_PER_SECOND = 6e9
# One mini-batch as a graph replay, and launched from Python; the CPU's time per cell and output.
_GRAPH_STEP_SECONDS, _DIRECT_STEP_SECONDS, _EPOCH_PRODUCT_SECONDS = 7e-5, 5e-4, 2e-10
# Compute capabilities whose float64 rate is half their float32 rate; that of the others is 1/32
# or 1/64 of it (CUDA C++ Programming Guide, "Arithmetic Instructions").
_FAST_FLOAT64_CAPABILITIES = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
_FLOAT64_PRODUCT_SECONDS, _SLOW_FLOAT64_FACTOR = 4.5e-14, 64
# The target, weight and offset of a row stay on the device, in float64.
_ROW_BYTES = 24


def choose_device(config: FitConfig, data: Dataset, output_count: int) -> torch.device:
    """Return the device on every rank. `cuda` means the GPU of `data`, or else the current one."""
    dense = data.sample_rows.inputs.dense
    if config.device in ("auto", "cuda") and isinstance(dense, Tensor) and dense.is_cuda:
        return dense.device
    if config.device == "auto":
        # Every rank must pick the same solver, and that depends on the device.
        is_gpu_slower = not _is_gpu_faster(config, data, output_count)
        if data.partitions.process_group.all_reduce_any(is_gpu_slower):
            return torch.device("cpu")
    elif config.device != "cuda":
        return torch.device(config.device)
    return torch.device("cuda", torch.cuda.current_device())


def _is_gpu_faster(config: FitConfig, data: Dataset, output_count: int) -> bool:
    """Return whether a usable GPU is estimated to halve the time of the fit."""
    design, row_count = data.sample_rows.inputs, len(data) // data.partitions.process_group.size
    dense, itemsize = design.dense.shape[1], design.dense.dtype.itemsize
    sparse = len(design.sparse.indices) / len(design) if design.sparse else 0
    passes = (10 if output_count == 1 else 30) * config.optimizer.fit_count**0.5
    upload = row_count * (dense * itemsize + sparse * 12) / _UPLOAD_BYTES_PER_SECOND
    # The CPU's costs are for two threads, and memory bandwidth saturates at about sixteen.
    shape = row_count, dense, sparse, output_count
    cpu, launches = CPU.estimate_pass_seconds(*shape) / (min(get_thread_count(), 16) / 2), 0.0
    if (batch_size := config.batching.size) is not None:
        passes = min(config.epochs or passes, passes)
        cpu += row_count * (dense + sparse) * output_count * _EPOCH_PRODUCT_SECONDS
        is_recorded = not sparse and config.loss.is_built_in
        step_seconds = _GRAPH_STEP_SECONDS if is_recorded else _DIRECT_STEP_SECONDS
        launches = row_count / batch_size * step_seconds

    def compute_budget(costs: DeviceCosts) -> float:
        return passes * (cpu / 2 - launches - costs.estimate_pass_seconds(*shape))

    # Any CUDA query takes longer than a small fit.
    if upload > compute_budget(GPU) or not torch.cuda.is_available():
        return False
    start = 0 if torch.cuda.is_initialized() else _CUDA_START_SECONDS
    if upload + start > compute_budget(GPU) or not _is_gpu_usable(row_count * _ROW_BYTES):
        return False
    size = row_count * (dense * itemsize + sparse * SPARSE_CELL_BYTES)
    is_resident = data.partitions.store.is_in_memory and has_free_memory(torch.device("cuda"), size)
    return start + (1 if is_resident else passes) * upload < compute_budget(_get_gpu_costs(config))


def _is_gpu_usable(byte_count: int) -> bool:
    """Test the GPU, since `is_available` is true for a full or unsupported one, or after a fork."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
        return has_free_memory(torch.device("cuda"), byte_count)
    except RuntimeError as error:
        log.info("The GPU is unusable, so the fit runs on the CPU: %s", error)
        return False


def _get_gpu_costs(config: FitConfig) -> DeviceCosts:
    is_auto_float32 = config.allows_float32 and not config.regularization.is_zero
    if config.dtype == "float32" or (config.dtype == "auto" and is_auto_float32):
        return GPU
    is_fast = torch.cuda.get_device_capability() in _FAST_FLOAT64_CAPABILITIES
    factor = 1 if is_fast else _SLOW_FLOAT64_FACTOR
    return replace(GPU, dense_product=_FLOAT64_PRODUCT_SECONDS * factor)
