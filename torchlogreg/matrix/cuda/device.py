"""The calls into CUDA itself: memory, uploads and precision."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlogreg.runtime.threads import run_in_parallel

# Reserved for a block's logits, a chunk's temporaries and the solver.
_RESERVE_BYTES = 2 * 2**30
_STAGED_BYTES = 64 * 2**20

_pending_uploads: deque[Any] = deque()
_lock = threading.Lock()
_active_contexts, _saved_precision = 0, "none"


def has_free_memory(device: torch.device, size: float) -> bool:
    """Return whether `size` more bytes can stay allocated on `device`."""
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size <= 0.8 * (torch.cuda.mem_get_info(device)[0] + cached) - _RESERVE_BYTES


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` asynchronously. On the CPU, the tensor may share its memory."""
    if device.type != "cuda":
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    tensor = torch.empty(array.shape, dtype=dtype, device=device)
    step = max(1, _STAGED_BYTES // max(array[:1].nbytes, 1))
    for start in range(0, len(array) if array.size else 0, step):
        rows = array[start : start + step]
        # torch does not reuse pinned memory until the copy from it has finished.
        staged = torch.empty(rows.shape, dtype=dtype, pin_memory=True)
        _copy_in_parallel(rows, staged.numpy())
        tensor[start : start + step].copy_(staged, non_blocking=True)
        if rows.nbytes > _STAGED_BYTES // 16:
            _throttle_uploads(device)
    return tensor


def _copy_in_parallel(source: np.ndarray, destination: np.ndarray) -> None:
    """Copy with several threads, since one reaches only a fraction of the bus bandwidth."""

    def copy_rows(_: int, start: int, stop: int) -> None:
        destination[start:stop] = source[start:stop]

    run_in_parallel(copy_rows, len(source), 2 * source.nbytes)


def _throttle_uploads(device: torch.device) -> None:
    """Limit the pending uploads, since a host far ahead of the device would pin all the data."""
    with _lock:
        _pending_uploads.append(torch.cuda.current_stream(device).record_event())
        oldest = _pending_uploads.popleft() if len(_pending_uploads) > 8 else None
    if oldest is not None:
        oldest.synchronize()


def stack_scalars(values: list[Any], like: Tensor) -> Tensor:
    """Stack numbers and scalar tensors on the device of `like`, without synchronizing."""
    return torch.stack([v if isinstance(v, Tensor) else like.new_full((), v) for v in values])


def fetch_scalars(*values: Any) -> list[float]:
    """Convert numbers and scalar tensors to floats, with at most one GPU synchronization."""
    cuda_values = [v for v in values if isinstance(v, Tensor) and v.is_cuda]
    if not cuda_values:
        return list(map(float, values))
    fetched = iter(torch.stack([v.double().reshape(()) for v in cuda_values]).tolist())
    return [next(fetched) if isinstance(v, Tensor) and v.is_cuda else float(v) for v in values]


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Run float32 products in float32, whatever the user's TF32 and autocast settings."""
    global _active_contexts, _saved_precision
    matmul, is_autocast = torch.backends.cuda.matmul, torch.is_autocast_enabled(device.type)
    with _lock:
        if not _active_contexts and (_saved_precision := matmul.fp32_precision) == "tf32":
            matmul.fp32_precision = "ieee"
        _active_contexts += 1
    try:
        with torch.autocast(device.type, enabled=False) if is_autocast else nullcontext():
            yield
    finally:
        with _lock:
            _active_contexts -= 1
            if not _active_contexts and _saved_precision == "tf32":
                # A setting that was inherited from `torch.backends` must go on following it.
                matmul.fp32_precision = "none"
                if matmul.fp32_precision != "tf32":
                    matmul.fp32_precision = "tf32"
