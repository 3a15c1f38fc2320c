"""Vector columns, which have a list of numbers in each cell, as embeddings are stored."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data.arrow import ArrowColumn, to_numpy
from torchlogreg.errors import InputError

# A list column of a file is a vector column if its lists are equally long in this many first rows.
LENGTH_SAMPLE_ROWS = 1000

# The minimum and maximum list length, by column name.
type LengthRanges = Mapping[str, tuple[int, int]]


def is_numeric_list(data_type: pa.DataType) -> bool:
    if not isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return False
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean
    return any(check(data_type.value_type) for check in checks)


def get_length_range(column: ArrowColumn) -> tuple[int, int]:
    extremes = pc.min_max(pc.list_value_length(column)).as_py()
    return extremes["min"] or 0, extremes["max"] or 0


def sample_length_ranges(batch: pa.RecordBatch) -> LengthRanges:
    columns = zip(batch.schema.names, batch[:LENGTH_SAMPLE_ROWS].columns, strict=True)
    return {name: get_length_range(cells) for name, cells in columns if is_numeric_list(cells.type)}


def to_matrix(column: ArrowColumn, width: int, subject: str, row_offset: int = 0) -> np.ndarray:
    """Return lists of `width` numbers as a matrix with NaN for nulls, in float32 if lossless.

    `subject` and `row_offset` locate the column and its first row in the error message.
    """
    if get_length_range(column) != (width, width) and column.null_count < len(column):
        lengths = pc.list_value_length(column).to_pylist()
        row = next(index for index, length in enumerate(lengths) if length not in (width, None))
        raise InputError(
            f"{subject} holds lists of unequal length: {lengths[row]:,} numbers in row "
            f"{row_offset + row + 1}, and {width:,} in the first. Make them equally long, or "
            "remove the column."
        )
    value_type = column.type.value_type
    dtype = np.float32 if value_type == pa.float32() or value_type.bit_width < 32 else np.float64
    values = pc.list_flatten(column).cast(pa.from_numpy_dtype(dtype), safe=False)
    if values.null_count:
        values = pc.fill_null(values, np.nan)
    rows = (to_numpy(values) if len(values) else np.empty(0, dtype)).reshape(-1, width)
    if not column.null_count:
        return rows
    matrix = np.full((len(column), width), np.nan, dtype)
    matrix[to_numpy(pc.is_valid(column))] = rows
    return matrix


@lru_cache(64)
def make_element_names(name: str, width: int) -> tuple[str, ...]:
    return tuple(f"{name}[{index}]" for index in range(width))
