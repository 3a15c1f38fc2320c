"""Float32 matrix products on tensor cores, with 16 significant bits.

Each factor is split into a high and a low bfloat16 part. Three products of parts, accumulated in
float32, replace one float32 product; the product of the low parts is below their rounding error.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchlogreg.matrix.cuda.kernels.layout import (
    LAYOUT_ARGUMENTS,
    choose_rows_per_program,
    divide_rounding_up,
    launch_kernel,
    round_up_to_power_of_two,
)

PART_DTYPE = torch.bfloat16
MAX_TILE_OUTPUTS = 128
# Tensor cores truncate their accumulator, so its error grows with the number of terms.
_MAX_ROWS_PER_SUM = 4096
# The fastest tile of those tried on an H100. It needs under 100 kB of shared memory, which every
# GPU with bfloat16 tensor cores has.
TILE_LENGTH, TILE_DEPTH = 64, 32
LAUNCH_OPTIONS = {"TILE_DEPTH": TILE_DEPTH, "num_warps": 4, "num_stages": 4}


def choose_tile_outputs(output_count: int) -> int:
    return min(max(round_up_to_power_of_two(output_count), 16), MAX_TILE_OUTPUTS)


def pad_output_count(output_count: int) -> int:
    tile_outputs = choose_tile_outputs(output_count)
    return divide_rounding_up(output_count, tile_outputs) * tile_outputs


def split_into_parts(values: Tensor) -> Tensor:
    """Split `values`, n × outputs, into high and low bfloat16 parts: 2 × n × padded outputs."""
    count, output_count = values.shape
    parts = values.new_zeros(2, count, pad_output_count(output_count), dtype=PART_DTYPE)
    high, low = parts[:, :, :output_count]
    torch.sub(values, high.copy_(values), out=low)
    return parts


@triton.jit
def split_tile(tile: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    high = tile.to(dtype)
    return high, (tile - high.to(tl.float32)).to(dtype)


@triton.jit
def _accumulate_product(
    tile: tl.tensor, right_high: tl.tensor, right_low: tl.tensor, accumulator: tl.tensor
) -> tl.tensor:
    high, low = split_tile(tile, right_high.dtype)
    accumulator = tl.dot(low, right_high, accumulator)
    accumulator = tl.dot(high, right_low, accumulator)
    return tl.dot(high, right_high, accumulator)


@triton.jit
def compute_logit_tile(
    X: tl.tensor, parts: tl.tensor, bias: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    row_count: tl.tensor, column_count: tl.tensor, stride: tl.tensor, output_count: tl.tensor,
    padded_count: tl.tensor, TILE_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the logits for a column vector of `rows` and a row vector of `outputs`."""
    logits = tl.zeros((rows.shape[0], outputs.shape[1]), tl.float32)
    depth = tl.arange(0, TILE_DEPTH)
    X_pointers = X + tl.minimum(rows, row_count - 1) * stride + depth[None, :]
    part_pointers = parts + depth[:, None] * padded_count + outputs
    for start in range(0, column_count, TILE_DEPTH):
        is_column = start + depth < column_count
        tile = tl.load(X_pointers, is_column[None, :], 0.0)
        high = tl.load(part_pointers, is_column[:, None], 0.0)
        low = tl.load(part_pointers + column_count * padded_count, is_column[:, None], 0.0)
        logits = _accumulate_product(tile, high, low, logits)
        X_pointers += TILE_DEPTH
        part_pointers += TILE_DEPTH * padded_count
    return logits + tl.load(bias + outputs, outputs < output_count, 0.0)


@triton.jit(do_not_specialize=[*LAYOUT_ARGUMENTS, "output_count"])
def _multiply_kernel(
    X: tl.tensor, parts: tl.tensor, bias: tl.tensor, logits: tl.tensor, row_count: tl.tensor,
    column_units: tl.tensor, stride_units: tl.tensor, output_count: tl.tensor,
    padded_count: tl.tensor, ALIGNMENT: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, TILE_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that share rows are adjacent, so that the cache serves all but the first.
    tiles_per_row = padded_count // TILE_OUTPUTS
    row_tile, output_tile = tl.program_id(0) // tiles_per_row, tl.program_id(0) % tiles_per_row
    rows = row_tile.to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    outputs = output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    tile = compute_logit_tile(
        X, parts, bias, rows, outputs, row_count, column_units * ALIGNMENT,
        stride_units * ALIGNMENT, output_count, padded_count, TILE_DEPTH,
    )  # fmt: skip
    tl.store(logits + rows * padded_count + outputs, tile, rows < row_count)


def multiply(X: Tensor, coefficients: Tensor, bias: Tensor) -> Tensor:
    """Return `X @ coefficients.T + bias` in float32."""
    output_count, parts = len(coefficients), split_into_parts(coefficients.T)
    padded_count, tile_outputs = parts.shape[2], choose_tile_outputs(output_count)
    logits = X.new_empty(len(X), padded_count)
    tile_count = divide_rounding_up(len(X), TILE_LENGTH) * (padded_count // tile_outputs)
    launch_kernel(
        _multiply_kernel, (tile_count,),
        X, parts, bias, logits, output_count=output_count,
        padded_count=padded_count, TILE_ROWS=TILE_LENGTH, TILE_OUTPUTS=tile_outputs,
        **LAUNCH_OPTIONS,
    )  # fmt: skip
    return logits[:, :output_count]


@triton.jit(do_not_specialize=[*LAYOUT_ARGUMENTS, "rows_per_program"])
def _sum_over_rows_kernel(
    X: tl.tensor, high_parts: tl.tensor, low_parts: tl.tensor, partial_sums: tl.tensor,
    row_count: tl.tensor, column_units: tl.tensor, stride_units: tl.tensor, padded_count: tl.tensor,
    rows_per_program: tl.tensor, ALIGNMENT: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr, TILE_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    column_count, stride = column_units * ALIGNMENT, stride_units * ALIGNMENT
    column_tile_count = tl.cdiv(column_count, TILE_COLUMNS)
    tiles_per_group = column_tile_count * (padded_count // TILE_OUTPUTS)
    group = (tl.program_id(0) // tiles_per_group).to(tl.int64)
    tile_index = tl.program_id(0) % tiles_per_group
    columns = tile_index % column_tile_count * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
    outputs = tile_index // column_tile_count * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    first_row, depth = group * rows_per_program, tl.arange(0, TILE_DEPTH)
    local_count = tl.minimum(rows_per_program, row_count - first_row).to(tl.int32)
    X_pointers = X + (first_row + depth[None, :]) * stride + columns
    part_offsets = (first_row + depth[:, None]) * padded_count + outputs
    sums = tl.zeros((TILE_COLUMNS, TILE_OUTPUTS), tl.float32)
    for start in range(0, local_count, TILE_DEPTH):
        is_row = start + depth < local_count
        tile = tl.load(X_pointers, is_row[None, :] & (columns < column_count), 0.0)
        high = tl.load(high_parts + part_offsets, is_row[:, None], 0.0)
        low = tl.load(low_parts + part_offsets, is_row[:, None], 0.0)
        sums = _accumulate_product(tile, high, low, sums)
        X_pointers += TILE_DEPTH * stride
        part_offsets += TILE_DEPTH * padded_count
    output = partial_sums + (group * padded_count + outputs) * column_count + columns
    tl.store(output, sums, columns < column_count)


def sum_over_rows(factor_parts: Tensor, X: Tensor, output_count: int) -> Tensor:
    """Return `factors.T @ X` in float64, given the parts of the factors."""
    (row_count, column_count), padded_count = X.shape, factor_parts.shape[2]
    tile_outputs = choose_tile_outputs(output_count)
    tiles_per_group = divide_rounding_up(column_count, TILE_LENGTH) * padded_count // tile_outputs
    # Each group writes a whole gradient, so there are only two programs for each processor.
    rows_per_program = choose_rows_per_program(
        X, TILE_DEPTH, 2 / tiles_per_group, _MAX_ROWS_PER_SUM
    )
    group_count = divide_rounding_up(row_count, rows_per_program)
    partial_sums = X.new_empty(group_count, padded_count, column_count)
    launch_kernel(
        _sum_over_rows_kernel, (group_count * tiles_per_group,),
        X, *factor_parts, partial_sums,
        padded_count=padded_count, rows_per_program=rows_per_program,
        TILE_COLUMNS=TILE_LENGTH, TILE_OUTPUTS=tile_outputs, **LAUNCH_OPTIONS,
    )  # fmt: skip
    return partial_sums[:, :output_count].sum(0).double()
