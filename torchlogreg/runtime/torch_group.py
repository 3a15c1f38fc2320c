"""A `ProcessGroup` of several ranks, on `torch.distributed`."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from torchlogreg.errors import InputError
from torchlogreg.runtime.distributed import LaunchInfo, ProcessGroup
from torchlogreg.runtime.memory import translate_out_of_memory

# torch's default of 30 minutes would abort a healthy job in which one rank reads a large compressed
# file while the others wait. A process exit is detected immediately, whatever the timeout.
_TIMEOUT = timedelta(days=1)
# No data pass takes this long, so an unresponsive machine is detected sooner during a fit.
_ALL_REDUCE_TIMEOUT = timedelta(minutes=30)


class DistributedGroup(ProcessGroup):
    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        with _translate_connection_errors():
            self._reduce_group: Any = distributed.new_group(timeout=_ALL_REDUCE_TIMEOUT)

    def all_reduce(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        device = next((v.device for v in values if isinstance(v, Tensor)), torch.device("cpu"))
        tensors = [torch.as_tensor(v, dtype=torch.float64, device=device) for v in values]
        buffer = torch.cat([tensor.reshape(-1) for tensor in tensors])
        with _translate_connection_errors():
            distributed.all_reduce(buffer, group=self._reduce_group)
        return tuple(map(_cast_like, values, buffer.split([tensor.numel() for tensor in tensors])))

    def all_gather[T](self, value: T) -> list[T]:
        payloads: list[Any] = [None] * self.size
        _DevicePickler(stream := io.BytesIO()).dump(value)
        with _translate_connection_errors():
            distributed.all_gather_object(payloads, stream.getvalue())
        return list(map(pickle.loads, payloads))

    def run_and_gather[T](self, function: Callable[[], T]) -> list[T]:
        try:
            outcome: tuple[Any, Any] = function(), None
        except (InputError, OSError, MemoryError) as error:
            outcome = None, error
        results, errors = zip(*self.all_gather(outcome), strict=True)
        for first_error in filter(None, errors):
            raise first_error
        return list(results)


class _DevicePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Make a CUDA tensor unpickle on the receiver's GPU instead of the sender's."""
        if isinstance(value, Tensor) and value.is_cuda:
            return _move_to_current_gpu, (value.cpu(),)
        return NotImplemented


def _move_to_current_gpu(tensor: Tensor) -> Tensor:
    return tensor.cuda()


def _cast_like(template: Any, total: Tensor) -> Any:
    if isinstance(template, Tensor):
        return total.view(template.shape).to(template.device, template.dtype, copy=True)
    if isinstance(template, np.ndarray):
        return total.cpu().numpy().reshape(template.shape).astype(template.dtype)
    return int(total) if isinstance(template, Integral) else float(total)


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        with translate_out_of_memory():
            yield
    except RuntimeError as error:
        raise ConnectionError(
            "Another process of this job has ended or cannot be reached. Its error message, if it "
            "printed one, gives the cause."
        ) from error


def _select_gpu(local_rank: int) -> int:
    """Make one GPU this rank's current device. Return the GPU count, or 0 if CUDA is unusable."""
    # With an old driver, `device_count` lists GPUs although `is_available` is false.
    if not torch.cuda.is_available():
        return 0
    gpu_count = torch.cuda.device_count()
    try:
        torch.cuda.set_device(local_rank % gpu_count)
    except RuntimeError:
        return 0
    return gpu_count


@contextmanager
def connect_processes(launch: LaunchInfo) -> Iterator[ProcessGroup]:
    # NCCL rejects two ranks on one GPU. gloo also accepts CUDA tensors, via host memory.
    nccl = _select_gpu(launch.local_rank) >= launch.local_size and distributed.is_nccl_available()
    try:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConnectionError(
            f"The WORLD_SIZE={launch.size} processes cannot connect: {cause}\n"
            "Start them with torchrun, or unset RANK and WORLD_SIZE to train in one process."
        ) from error
    try:
        yield DistributedGroup()
    finally:
        distributed.destroy_process_group()
