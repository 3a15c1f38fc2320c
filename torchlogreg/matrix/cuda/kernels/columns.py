"""Kernels that center and scale columns as they read them: moments, and Gram matrix factors."""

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

_TILE_ROWS, _TILE_COLUMNS = 16, 128


@triton.jit(do_not_specialize=[*LAYOUT_ARGUMENTS, "factor_stride", "rows_per_program"])
def _power_sums_kernel(
    X: tl.tensor, centers: tl.tensor, factors: tl.tensor, partial_sums: tl.tensor,
    row_count: tl.tensor, column_units: tl.tensor, stride_units: tl.tensor,
    factor_stride: tl.tensor, rows_per_program: tl.tensor, ALIGNMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column_count, stride = column_units * ALIGNMENT, stride_units * ALIGNMENT
    tiles_per_group = tl.cdiv(column_count, TILE_COLUMNS)
    group = (tl.program_id(0) // tiles_per_group).to(tl.int64)
    first_column = tl.program_id(0) % tiles_per_group * TILE_COLUMNS
    columns = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
    first_row, is_column = group * rows_per_program, columns < column_count
    local_count = tl.minimum(rows_per_program, row_count - first_row).to(tl.int32)
    center = tl.load(centers + columns, is_column, 0.0)
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float64)
    square_sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float64)
    for start in range(0, local_count, TILE_ROWS):
        local_rows = start + tl.arange(0, TILE_ROWS)[:, None]
        rows, is_row = first_row + local_rows, local_rows < local_count
        tile = tl.load(X + rows * stride + columns, is_row & is_column, 0.0)
        centered = tile.to(tl.float64) - center
        weighted = centered * tl.load(factors + rows * factor_stride, is_row, 0.0)
        sums += weighted
        square_sums += weighted * centered
    output = partial_sums + group * 2 * column_count + columns
    tl.store(output, tl.sum(sums, 0, keep_dims=True), is_column)
    tl.store(output + column_count, tl.sum(square_sums, 0, keep_dims=True), is_column)


def compute_power_sums(X: Tensor, centers: Tensor, factors: Tensor) -> Tensor:
    """Return `factors @ (X - centers)` above `factors @ (X - centers)**2`, in float64."""
    row_count, column_count = X.shape
    tile_columns = min(round_up_to_power_of_two(column_count), _TILE_COLUMNS)
    tile_rows = _TILE_ROWS * _TILE_COLUMNS // tile_columns
    tiles_per_group = divide_rounding_up(column_count, tile_columns)
    rows_per_program = choose_rows_per_program(X, tile_rows, 8 / tiles_per_group, 256 * tile_rows)
    group_count = divide_rounding_up(row_count, rows_per_program)
    partial_sums = X.new_empty(group_count, 2, column_count, dtype=torch.float64)
    launch_kernel(
        _power_sums_kernel, (group_count * tiles_per_group,),
        X, centers, factors, partial_sums,
        factor_stride=factors.stride(0), rows_per_program=rows_per_program, TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
    )  # fmt: skip
    return partial_sums.sum(0)


@triton.jit(do_not_specialize=LAYOUT_ARGUMENTS)
def _scale_rows_kernel(
    X: tl.tensor, centers: tl.tensor, scales: tl.tensor, factors: tl.tensor, left: tl.tensor,
    right: tl.tensor, row_count: tl.tensor, column_units: tl.tensor, stride_units: tl.tensor,
    padded_count: tl.tensor, intercept: tl.tensor, ALIGNMENT: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column_count, stride = column_units * ALIGNMENT, stride_units * ALIGNMENT
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    is_row, is_column = rows < row_count, columns < column_count
    tile = tl.load(X + rows * stride + columns, is_row & is_column, 0.0)
    tile -= tl.load(centers + columns, is_column, 0.0).to(tl.float32)
    tile *= tl.load(scales + columns, is_column, 0.0).to(tl.float32)
    factor = tl.load(factors + rows, is_row, 0.0).to(tl.float32)
    tile = tl.where(columns == column_count, intercept, tile) * tl.sqrt(tl.abs(factor))
    offsets = rows * padded_count + columns
    # A value beyond the range of float16 is a gross outlier, which makes the fit use float64.
    tile = tl.clamp(tile, -65504.0, 65504.0)
    tl.store(right + offsets, tile, columns < padded_count)
    tl.store(left + offsets, tl.where(factor < 0, -tile, tile), columns < padded_count)


def scale_rows(
    X: Tensor, centers: Tensor, scales: Tensor, intercept: float, factors: Tensor, multiple: int
) -> Tensor:
    """Return float16 `left` and `right` such that `left.T @ right` is `ZᵀDZ`, padded with zeros.

    Z is `(X - centers) * scales` followed by `intercept`, and D holds `factors`, from -1 to 1.
    The two differ only in signs, so rounding keeps the product symmetric. Their row count is a
    multiple of `multiple`, which is a multiple of 16.
    """
    row_count = divide_rounding_up(len(X), multiple) * multiple
    padded_count = divide_rounding_up(X.shape[1] + 1, 16) * 16
    scaled = X.new_empty(2, row_count, padded_count, dtype=torch.float16)
    grid = row_count // _TILE_ROWS, divide_rounding_up(padded_count, _TILE_COLUMNS)
    launch_kernel(
        _scale_rows_kernel, grid,
        X, centers, scales, factors, *scaled,
        padded_count=padded_count, intercept=intercept, TILE_ROWS=_TILE_ROWS,
        TILE_COLUMNS=_TILE_COLUMNS,
    )  # fmt: skip
    return scaled


def compute_gram(
    X: Tensor, centers: Tensor, scales: Tensor, intercept: float, factors: Tensor, group_rows: int
) -> Tensor:
    """Return `ZᵀDZ` as `scale_rows` defines it, in float32, from groups of rows."""
    scaled = scale_rows(X, centers, scales, intercept, factors, group_rows)
    left, right = scaled.unflatten(1, (-1, group_rows))
    if X.is_cuda:
        grams = torch.bmm(left.mT, right, out_dtype=torch.float32)
    else:  # Triton's interpreter; torch has `out_dtype` on CUDA only.
        grams = left.mT.float() @ right.float()
    width = X.shape[1] + 1
    return grams.sum(0)[:width, :width]
