"""A fake CUDA device: it computes on the CPU, but enforces a GPU's restrictions.

Its tensors report `cuda:0`, cannot be mixed with CPU tensors and cannot be converted to arrays. It
counts synchronizations and transferred bytes. A graph replays only the recorded operations.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_HOST_READS = {
    "item",
    "tolist",
    "__float__",
    "__int__",
    "__bool__",
    "__index__",
    "__format__",
    "equal",
}
# These synchronize, because the host needs the result's size or an error status.
_SYNCHRONIZING = _HOST_READS | {
    "nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "masked_select", "allclose",
    "inverse", "linalg_inv", "linalg_solve", "linalg_cholesky", "linalg_eigh", "linalg_eigvalsh",
    "linalg_svd", "linalg_lstsq", "linalg_pinv", "cholesky", "cholesky_inverse", "to_sparse_csr",
}  # fmt: skip
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "linear", "baddbmm", "baddbmm_"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_CROSS_DEVICE = {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


def _is_on_gpu(value):
    return isinstance(value, Tensor) and "on_fake_cuda" in value.__dict__


def _list_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for entry in value for tensor in _list_tensors(entry)]
    return []


def _mark_on_gpu(result):
    for tensor in _list_tensors(result):
        tensor.on_fake_cuda = True
    return result


def _is_gpu(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class FakeCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.free_bytes = 80 * 2**30
        self.sync_count = self.uploaded_bytes = self.unpinned_bytes = self.downloaded_bytes = (
            self.replay_count
        ) = 0
        self.max_allocation_bytes = self.capture_count = 0
        self.recording, self.undo_log = None, []

    def synchronize(self, *_):
        if self.recording is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.sync_count += 1

    def _count_transfer(self, source, to_gpu, non_blocking=False):
        if not to_gpu:
            assert not non_blocking, "the host may read this before the copy has finished"
            self.downloaded_bytes += source.nbytes
        else:
            self.uploaded_bytes += source.nbytes
            self.unpinned_bytes += 0 if "pinned" in source.__dict__ else source.nbytes
        if not non_blocking or self.recording is not None:
            self.synchronize()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            return self._access_attribute(func, args)
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, *args, **kwargs)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        tensors = _list_tensors([args, list(kwargs.values())])
        gpu_tensors = [tensor for tensor in tensors if _is_on_gpu(tensor)]
        if name in ("numpy", "__array__") and gpu_tensors:
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return self._move_tensor("cpu", args[0]).detach().numpy()
        device = kwargs.get("device")
        to_gpu = bool(gpu_tensors) if device is None else _is_gpu(device)
        pinned = kwargs.get("pin_memory")
        kwargs = {k: v for k, v in kwargs.items() if k not in ("device", "pin_memory")}
        if name in _FROM_DATA:
            return self._create_from_data(func, args, kwargs, to_gpu)
        if gpu_tensors:
            self._check_arguments(name, args, kwargs, tensors)
        if name == "sparse_csr_tensor":
            kwargs["check_invariants"] = True
        is_in_place = name in _IN_PLACE or (name[-1] == "_" and name[-2] != "_")
        if self.recording is not None and is_in_place:
            self.undo_log.append((args[0].detach(), args[0].detach().clone()))
        result = func(*args, **kwargs)
        if pinned:
            result.pinned = True
        if self.recording is not None:
            self.recording.append((func, args, kwargs, result, torch.is_grad_enabled()))
        if not to_gpu or is_in_place:
            return result
        if isinstance(result, Tensor) and result.layout == torch.strided:
            is_allocation = not result._is_view() and name != "detach" and result is not args[0]
            self.max_allocation_bytes = max(
                self.max_allocation_bytes, result.nbytes * is_allocation
            )
        return _mark_on_gpu(result)

    def _access_attribute(self, func, args):
        name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if len(args) == 2:
            if name == "data":
                args[0].__dict__.pop("on_fake_cuda", None)
                _mark_on_gpu(args[0] if _is_on_gpu(args[1]) else None)
            return func(*args)
        if not _is_on_gpu(args[0]):
            return func(*args)
        overrides = {"device": GPU, "is_cuda": True, "is_cpu": False}
        result = overrides[name] if name in overrides else _mark_on_gpu(func(*args))
        if self.recording is not None and isinstance(result, Tensor):
            self.recording.append((func, args, {}, result, torch.is_grad_enabled()))
        return result

    def _move_tensor(self, name, tensor, *args, non_blocking=False, copy=False, **kwargs):
        device, dtype = {"cpu": HOST, "cuda": GPU}.get(name), tensor.dtype
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                device, dtype = GPU if _is_on_gpu(value) else HOST, value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                device = value
        to_gpu = _is_on_gpu(tensor) if device is None else _is_gpu(device)
        if changes_device := to_gpu != _is_on_gpu(tensor):
            dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
            self._count_transfer(dense, to_gpu, non_blocking)
        result = tensor.to(dtype, copy=copy or changes_device)
        if to_gpu and result is not tensor:
            self.max_allocation_bytes = max(
                self.max_allocation_bytes, result.numel() * result.itemsize
            )
        if self.recording is not None:
            self.recording.append((Tensor.to, (tensor, dtype), {}, result, torch.is_grad_enabled()))
        return _mark_on_gpu(result) if to_gpu else result

    def _create_from_data(self, func, args, kwargs, to_gpu):
        data, result = args[func.__name__ == "new_tensor"], func(*args, **kwargs)
        if not isinstance(data, Tensor) and any(map(_is_on_gpu, _list_tensors(data))):
            self.synchronize()
        if to_gpu != _is_on_gpu(data):
            result = result.clone()
            self._count_transfer(result, to_gpu)
        return _mark_on_gpu(result) if to_gpu else result

    def _check_arguments(self, name, args, kwargs, tensors):
        if name == "copy_" and _is_on_gpu(args[0]) != _is_on_gpu(args[1]):
            return self._count_transfer(
                args[1], _is_on_gpu(args[0]), kwargs.get("non_blocking", False)
            )
        if name in ("__getitem__", "__setitem__"):
            return self._check_index(*args)
        if name in _SYNCHRONIZING or (name == "repeat_interleave" and "output_size" not in kwargs):
            self.synchronize()
        if name in _PRODUCTS and args[0].dtype == torch.float32:
            assert torch.backends.cuda.matmul.fp32_precision != "tf32", "a product in TF32"
            assert not torch.is_autocast_enabled("cuda"), "a product in half precision"
        if name in _PRODUCTS:
            assert args[0].is_floating_point(), "CUDA multiplies no matrices of integers"
        if any(isinstance(value, np.ndarray) and value.ndim for value in args):
            raise TypeError(f"{name} got an array together with a cuda:0 tensor")
        # A CPU scalar may be an operand, but not the destination.
        accepts_scalars = name not in ("stack", "cat") and (name[-1] != "_" or name[-2] == "_")
        for tensor in tensors:
            allowed = tensor.ndim == 0 and (
                accepts_scalars or tensor is not args[0] and name[-1] == "_"
            )
            if not (_is_on_gpu(tensor) or allowed or name in _CROSS_DEVICE):
                raise RuntimeError(f"{name} found two devices, cuda:0 and cpu")
        return None

    def _check_index(self, tensor, index, value=None):
        is_advanced_index = False
        for entry in index if isinstance(index, tuple) else (index,):
            if isinstance(entry, list | np.ndarray | Tensor):
                is_advanced_index, entry = True, torch.as_tensor(entry)
                if _is_on_gpu(entry) and not _is_on_gpu(tensor):
                    raise RuntimeError("indices should be on the cpu, as the indexed tensor is")
                if not _is_on_gpu(entry) and _is_on_gpu(tensor):
                    self._count_transfer(entry, True)
                elif entry.dtype == torch.bool or entry.ndim == 0:
                    self.synchronize()
        if isinstance(value, Tensor) and _is_on_gpu(value) != _is_on_gpu(tensor):
            if is_advanced_index and value.ndim:
                raise RuntimeError("index_put_ found two devices, cuda:0 and cpu")
            self._count_transfer(value, _is_on_gpu(tensor))


class _FakeGraph:
    def __init__(self, device):
        self.device, self.recording = device, []

    def capture_begin(self, *_, **__):
        self.device.recording = self.recording
        self.device.capture_count += 1

    def capture_end(self):
        self.device.recording = None
        # A real capture executes nothing, so undo the in-place changes.
        with torch._C.DisableTorchFunction():
            while self.device.undo_log:
                tensor, old = self.device.undo_log.pop()
                tensor.copy_(old)

    def replay(self):
        self.device.replay_count += 1
        replayed = {}

        def substitute(value):
            if type(value) in (tuple, list):
                return type(value)(map(substitute, value))
            return replayed.get(id(value), value)

        with torch._C.DisableTorchFunction():
            for func, args, kwargs, recorded, grad in self.recording:
                with torch.set_grad_enabled(grad):
                    result = func(
                        *substitute(args), **{k: substitute(v) for k, v in kwargs.items()}
                    )
                replayed.update(
                    zip(map(id, _list_tensors(recorded)), _list_tensors(result), strict=True)
                )
            # A replay overwrites the tensors that were made while recording.
            for func, _, _, recorded, _ in self.recording:
                if func.__name__ in ("cat", "stack", "mul", "__mul__"):
                    recorded.detach().copy_(replayed[id(recorded)])


@contextmanager
def use_fake_cuda():
    device = FakeCuda()
    event = SimpleNamespace(synchronize=lambda: None)
    stream = SimpleNamespace(
        wait_stream=lambda other: None, synchronize=device.synchronize, record_event=lambda: event
    )
    return_values = {
        "is_available": True, "is_initialized": True, "device_count": 1, "current_device": 0,
        "memory_reserved": 0, "memory_allocated": 0, "current_stream": stream, "Stream": stream,
        "device": nullcontext(), "stream": nullcontext(), "is_current_stream_capturing": False,
        # Too old for the Triton kernels, which cannot run on this fake.
        "get_device_capability": (7, 0), "graph_pool_handle": None,
    }  # fmt: skip
    from torchlogreg.matrix.cuda import graphs, triton_matrix

    with pytest.MonkeyPatch.context() as patch:
        for name, value in return_values.items():
            patch.setattr(torch.cuda, name, lambda *_, value=value: value)
        patch.setattr(torch.cuda, "mem_get_info", lambda *_: (device.free_bytes, device.free_bytes))
        patch.setattr(torch.cuda, "synchronize", device.synchronize)
        patch.setattr(torch.cuda, "CUDAGraph", lambda: _FakeGraph(device))
        patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
        patch.setattr(graphs, "_recorders", graphs._Recorders())
        patch.setattr(triton_matrix, "can_run_kernels", triton_matrix.can_run_kernels.__wrapped__)
        with device:
            yield device
