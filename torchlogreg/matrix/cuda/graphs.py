"""CUDA graphs, which replace the many kernel launches of a solver's step by one."""

import gc
import threading
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

TensorFunction = Callable[..., Sequence[Tensor]]


class _Recorder:
    """The stream and the memory pool of one thread's graphs on one device.

    `torch.cuda.graph` would empty the allocator's caches and give each graph a new pool, which
    costs more than a small fit. Graphs can share a pool because their outputs are copied at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        # torch releases a pool with the last graph that uses it.
        self._pool_owner = self.record(lambda: [torch.zeros(1, device=device)], [])[0]

    def record(self, function: TensorFunction, inputs: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """Return the graph of `function(*inputs)`, which is not run, and its output tensors."""
        graph, was_gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        # Destroying another graph during a capture invalidates the capture.
        gc.disable()
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    return graph, list(function(*inputs))
                finally:
                    graph.capture_end()
        finally:
            if was_gc_enabled:
                gc.enable()


class _Recorders(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, _Recorder] = {}

    def get_recorder(self, device: torch.device) -> _Recorder:
        if device not in self.by_device:
            self.by_device[device] = _Recorder(device)
        return self.by_device[device]


_recorders = _Recorders()


class CudaGraph:
    """Runs a function directly for `direct_call_count` calls, and as a CUDA graph afterwards.

    Every call passes an equivalent function and inputs of the same shapes. The function may read
    its inputs and tensors that outlive this object, but may neither upload nor synchronize.
    Libraries initialize themselves in the first direct call, which cannot be recorded.
    """

    def __init__(self, device: torch.device, direct_call_count: int = 1) -> None:
        self._device, self._remaining_direct_calls = device, direct_call_count
        self._graph: Any = None

    def run(
        self, function: TensorFunction, *inputs: Tensor, constants: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Return `function(*inputs, *constants)`. No constant is ever changed in place."""
        arguments = [*inputs, *constants]
        if self._device.type != "cuda" or self._remaining_direct_calls > 0:
            self._remaining_direct_calls -= 1
            return function(*arguments)
        if self._graph is None:
            self._arguments = [tensor.clone() for tensor in arguments]
            recorder = _recorders.get_recorder(self._device)
            self._graph, self._outputs = recorder.record(function, self._arguments)
        elif count := len(inputs if all(map(is_, constants, self._constants)) else arguments):
            torch._foreach_copy_(self._arguments[:count], arguments[:count])
        self._constants: Sequence[Tensor] = constants
        self._graph.replay()
        return [tensor.clone() for tensor in self._outputs]
