"""How a kernel addresses a row-major matrix, and how many programs it is launched with."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# Triton's interpreter runs on the CPU; a few programs exercise the partial sums there.
_INTERPRETER_PROCESSOR_COUNT = 2


def _get_layout_arguments(X: Tensor) -> dict[str, Any]:
    """Return the shape and row stride of `X`, the last two in units of `ALIGNMENT` values.

    Triton emits 16-byte loads only where it can prove the alignment. A constant factor proves it
    without one compilation for each column count.
    """
    row_count, column_count = X.shape
    alignment = 4 if column_count % 4 == X.stride(0) % 4 == 0 else 1
    return {
        "row_count": row_count,
        "column_units": column_count // alignment,
        "stride_units": X.stride(0) // alignment,
        "ALIGNMENT": alignment,
    }


# Kernels list these under `do_not_specialize`, so that a new shape needs no compilation.
LAYOUT_ARGUMENTS = ["row_count", "column_units", "stride_units"]


@cache
def get_processor_count(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_PROCESSOR_COUNT
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch_kernel(kernel: Any, grid: tuple[int, ...], X: Tensor, *args: Any, **kwargs: Any) -> None:
    """Launch a kernel on the device of `X`, which is its first argument, with its layout."""
    with torch.cuda.device_of(X):
        kernel[grid](X, *args, **_get_layout_arguments(X), **kwargs)


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def choose_rows_per_program(
    X: Tensor, tile_rows: int, groups_per_processor: float, max_rows: int
) -> int:
    """Return a multiple of `tile_rows`, at most `max_rows`, that occupies every processor."""
    group_count = groups_per_processor * get_processor_count(X.device)
    tile_count = int(len(X) / group_count / tile_rows) + 1
    return tile_rows * max(1, min(tile_count, max_rows // tile_rows))
