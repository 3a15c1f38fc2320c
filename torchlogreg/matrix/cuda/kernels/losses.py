"""Fused logits, cross-entropy and gradient: one read of the rows for a sigmoid, two for softmax.

The gradient of 100 classes exceeds a processor's registers, so softmax uses a second kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchlogreg.matrix.cuda.kernels import products
from torchlogreg.matrix.cuda.kernels.layout import (
    LAYOUT_ARGUMENTS,
    choose_rows_per_program,
    divide_rounding_up,
    launch_kernel,
    round_up_to_power_of_two,
)
from torchlogreg.matrix.cuda.kernels.products import compute_logit_tile, split_tile

# A whole row stays in registers between its logit and its gradient.
MAX_COLUMN_COUNT = 16_384
# Each float32 accumulator takes at most this many terms; the rest of the sum is float64.
_MAX_TERM_COUNT = 128
# Values per tile, warps and pipeline stages by tile width: the fastest of those tried on an H100.
_NARROW_TILES = {128: (1024, 1, 3)}
# All logits of a row are in the registers of one program.
MAX_CLASS_COUNT = 8192


def _choose_tile(tile_columns: int) -> tuple[int, int, int]:
    return _NARROW_TILES.get(tile_columns) or (max(tile_columns, 1024), -(-tile_columns // 1024), 1)


@triton.jit
def compute_log1p(value: tl.tensor) -> tl.tensor:
    """Return `log(1 + value)`, corrected for the rounding of the sum."""
    total = 1.0 + value
    rounded = total - 1.0
    return tl.where(rounded == 0.0, value, tl.log(total) * (value / tl.maximum(rounded, 1e-30)))


@triton.jit(do_not_specialize=[*LAYOUT_ARGUMENTS, "rows_per_program"])
def _sigmoid_kernel(
    X: tl.tensor, coefficients: tl.tensor, bias: tl.tensor, targets: tl.tensor,
    row_weights: tl.tensor, offsets: tl.tensor, partial_sums: tl.tensor, row_count: tl.tensor,
    column_units: tl.tensor, stride_units: tl.tensor, rows_per_program: tl.tensor,
    ALIGNMENT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    column_count, stride = column_units * ALIGNMENT, stride_units * ALIGNMENT
    program = tl.program_id(0).to(tl.int64)
    first_row = program * rows_per_program
    local_count = tl.minimum(rows_per_program, row_count - first_row).to(tl.int32)
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    coefficient = tl.load(coefficients + columns, columns < column_count, 0.0)
    intercept = tl.load(bias)
    gradient = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    residual_sum = tl.zeros((TILE_ROWS, 1), tl.float32)
    loss_sum = tl.zeros((TILE_ROWS, 1), tl.float32)
    correct_sum = tl.zeros((TILE_ROWS, 1), tl.float32)
    for start in tl.range(0, local_count, TILE_ROWS, num_stages=STAGES):
        local_rows = start + tl.arange(0, TILE_ROWS)[:, None]
        rows, is_row = first_row + local_rows, local_rows < local_count
        tile = tl.load(X + rows * stride + columns, is_row & (columns < column_count), 0.0)
        target = tl.load(targets + rows, is_row, 0.0).to(tl.float32)
        row_weight = is_row.to(tl.float32)
        if row_weights is not None:
            row_weight = tl.load(row_weights + rows, is_row, 0.0).to(tl.float32)
        logit = tl.sum(tile * coefficient, 1, keep_dims=True) + intercept
        if offsets is not None:
            logit += tl.load(offsets + rows, is_row, 0.0).to(tl.float32)
        odds = tl.exp(-tl.abs(logit))
        # The target of the less probable outcome, whose probability is `odds / (1 + odds)`.
        error = tl.where(logit > 0, 1.0 - target, target)
        residual = (error - (1.0 - error) * odds) / (1.0 + odds)
        residual = tl.where(logit > 0, residual, -residual) * row_weight
        gradient += tile * residual
        residual_sum += residual
        loss_sum += (error * tl.abs(logit) + compute_log1p(odds)) * row_weight
        correct_sum += tl.where(error == 0, row_weight, 0.0)
    output = partial_sums + program * (column_count + 3)
    tl.store(output + columns, tl.sum(gradient, 0, keep_dims=True), columns < column_count)
    tl.store(output + column_count, tl.sum(residual_sum.to(tl.float64)))
    tl.store(output + column_count + 1, tl.sum(loss_sum.to(tl.float64)))
    tl.store(output + column_count + 2, tl.sum(correct_sum.to(tl.float64)))


def compute_sigmoid_sums(
    X: Tensor,
    coefficients: Tensor,
    bias: Tensor,
    targets: Tensor,
    row_weights: Tensor | None,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the weighted float64 sums of loss, correct rows, `residual * X` and residuals."""
    row_count, column_count = X.shape
    tile_columns = round_up_to_power_of_two(column_count)
    tile_cells, warp_count, stage_count = _choose_tile(tile_columns)
    tile_rows = tile_cells // tile_columns
    rows_per_program = choose_rows_per_program(
        X, tile_rows, 32 / warp_count, _MAX_TERM_COUNT * tile_rows
    )
    program_count = divide_rounding_up(row_count, rows_per_program)
    partial_sums = X.new_empty(program_count, column_count + 3, dtype=torch.float64)
    launch_kernel(
        _sigmoid_kernel, (program_count,),
        X, coefficients, bias, targets, row_weights, offsets, partial_sums,
        rows_per_program=rows_per_program,
        TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns, STAGES=stage_count, num_warps=warp_count,
    )  # fmt: skip
    sums = partial_sums.sum(0)
    return sums[-2], sums[-1], sums[None, :-3], sums[-3:-2]


@triton.jit(do_not_specialize=[*LAYOUT_ARGUMENTS, "class_count"])
def _softmax_kernel(
    X: tl.tensor, coefficient_parts: tl.tensor, bias: tl.tensor, stored_logits: tl.tensor,
    targets: tl.tensor, row_weights: tl.tensor, high_parts: tl.tensor, low_parts: tl.tensor,
    partial_sums: tl.tensor, row_count: tl.tensor, column_units: tl.tensor, stride_units: tl.tensor,
    class_count: tl.tensor, padded_count: tl.tensor, ALIGNMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_CLASSES: tl.constexpr, TILE_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    rows = program * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    classes = tl.arange(0, TILE_CLASSES)[None, :]
    is_row, offsets = rows < row_count, rows * padded_count + classes
    is_stored = is_row & (classes < padded_count)
    if stored_logits is None:
        logits = compute_logit_tile(
            X, coefficient_parts, bias, rows, classes, row_count, column_units * ALIGNMENT,
            stride_units * ALIGNMENT, class_count, padded_count, TILE_DEPTH,
        )  # fmt: skip
    else:
        logits = tl.load(stored_logits + offsets, is_stored, 0.0)
    target = tl.load(targets + rows, is_row, 0.0).to(tl.int32)
    row_weight = is_row.to(tl.float32)
    if row_weights is not None:
        row_weight = tl.load(row_weights + rows, is_row, 0.0).to(tl.float32)

    logits = tl.where(classes < class_count, logits, -float("inf"))
    logits -= tl.max(logits, 1, keep_dims=True)
    is_target = classes == target
    target_logit = tl.sum(tl.where(is_target, logits, 0.0), 1, keep_dims=True)
    # In float32, the loss and residual of a well-fitted row are exact only from the other classes.
    others = tl.where(is_target, 0.0, tl.exp(logits))
    other_sum = tl.sum(others, 1, keep_dims=True)
    total = other_sum + tl.exp(target_logit)
    loss = tl.where(target_logit == 0, compute_log1p(other_sum), tl.log(total) - target_logit)
    residuals = tl.where(is_target, -other_sum, others) * (row_weight / total)
    # A tie goes to the first class, as in `Head.predict_from_logits`.
    decision = tl.min(tl.where(logits == 0, classes, TILE_CLASSES), 1, keep_dims=True)

    high, low = split_tile(residuals, high_parts.dtype.element_ty)
    tl.store(high_parts + offsets, high, is_stored)
    tl.store(low_parts + offsets, low, is_stored)
    output = partial_sums + program * (class_count + 2)
    tl.store(output + classes, tl.sum(residuals, 0, keep_dims=True), classes < class_count)
    tl.store(output + class_count, tl.sum((loss * row_weight).to(tl.float64)))
    correct = tl.where(decision == target, row_weight, 0.0)
    tl.store(output + class_count + 1, tl.sum(correct.to(tl.float64)))


def compute_softmax_sums(
    X: Tensor, coefficients: Tensor, bias: Tensor, targets: Tensor, row_weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the weighted float64 sums of loss, correct rows, `residuals ⊗ X` and residuals."""
    row_count, class_count = len(X), len(coefficients)
    padded_count = products.pad_output_count(class_count)
    tile_classes = round_up_to_power_of_two(padded_count)
    if class_count <= products.MAX_TILE_OUTPUTS:
        parts, logits = products.split_into_parts(coefficients.T), None
        tile_rows = products.TILE_LENGTH
    else:
        parts, logits = None, products.multiply(X, coefficients, bias)
        tile_rows = MAX_CLASS_COUNT // tile_classes
    program_count = divide_rounding_up(row_count, tile_rows)
    residual_parts = X.new_empty(2, row_count, padded_count, dtype=products.PART_DTYPE)
    partial_sums = X.new_empty(program_count, class_count + 2, dtype=torch.float64)
    launch_kernel(
        _softmax_kernel, (program_count,),
        X, parts, bias, logits, targets, row_weights, *residual_parts, partial_sums,
        class_count=class_count, padded_count=padded_count,
        TILE_ROWS=tile_rows, TILE_CLASSES=tile_classes, **products.LAUNCH_OPTIONS,
    )  # fmt: skip
    sums = partial_sums.sum(0)
    return sums[-2], sums[-1], products.sum_over_rows(residual_parts, X, class_count), sums[:-2]
