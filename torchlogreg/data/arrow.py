"""Conversions between Arrow and NumPy, and Arrow string operations that return NumPy arrays.

They work on buffers, because `pa.array` and `Array.to_numpy` import pandas if it is installed.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type ArrowColumn = pa.Array | pa.ChunkedArray


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the values of a dictionary type, and any other type unchanged."""
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def is_text(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a string type, plain or dictionary-encoded."""
    value_type = get_value_type(data_type)
    return pa.types.is_string(value_type) or pa.types.is_large_string(value_type)


def combine_chunks(column: ArrowColumn) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def get_value_chunks(column: pa.ChunkedArray) -> list[pa.Array]:
    """Return the chunks of `column`, or their dictionaries if it is dictionary-encoded."""
    return [getattr(chunk, "dictionary", chunk) for chunk in column.chunks]


def to_numpy(column: ArrowColumn) -> np.ndarray:
    """Return a read-only view of numbers, or a copy of booleans. `column` must have no nulls."""
    array = combine_chunks(column)
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def to_filled_numpy(array: pa.Array, dtype: type, fill_value: float) -> np.ndarray:
    """Return numbers or booleans with `fill_value` for nulls, possibly as a read-only view."""
    if array.null_count == len(array):
        return np.full(len(array), fill_value, dtype)
    if not array.null_count:
        return to_numpy(array).astype(dtype, copy=False)
    buffers = [None, array.buffers()[1]]  # Omit the validity bitmap.
    unmasked = pa.Array.from_buffers(array.type, len(array), buffers, 0, array.offset)
    values: np.ndarray = to_numpy(unmasked).astype(dtype)
    values[to_numpy(array.is_null())] = fill_value
    return values


def copy_to_numpy(column: ArrowColumn, dtype: type, fill_value: float) -> np.ndarray:
    """Return a writable copy of a numeric or boolean column, with `fill_value` for nulls."""
    result: np.ndarray = np.empty(len(column), dtype)
    start = 0
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        result[start : start + len(chunk)] = to_filled_numpy(chunk, dtype, fill_value)
        start += len(chunk)
    return result


def to_mask(column: ArrowColumn) -> np.ndarray:
    """Return a writable copy of a boolean column, with False for nulls."""
    return copy_to_numpy(column, bool, False)


def from_numpy(values: np.ndarray) -> pa.Array:
    """Return a vector as an Arrow array, with null for NaN."""
    if values.dtype.kind == "b":
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    if values.dtype.kind not in "iuf":
        return pa.array(values, from_pandas=True)
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    validity = None
    if values.dtype.kind == "f" and (is_missing := np.isnan(values)).any():
        validity = pa.py_buffer(np.packbits(~is_missing, bitorder="little"))
    data_type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(data_type, len(values), [validity, pa.py_buffer(values)])


def copy_to_pool(values: np.ndarray, dtype: type) -> np.ndarray:
    """Copy `values` to Arrow's pool, which can release the memory of many small arrays."""
    buffer = pa.allocate_buffer(len(values) * np.dtype(dtype).itemsize)
    copy: np.ndarray = np.frombuffer(buffer, dtype)
    copy[:] = values
    return copy


def from_strings(strings: Sequence[str]) -> pa.Array:
    """Return a `string` array, with null for each empty string."""
    encoded = list(map(str.encode, strings))
    lengths = np.fromiter(map(len, encoded), np.int32, len(encoded))
    offsets = np.zeros(len(encoded) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    validity = np.packbits(lengths > 0, bitorder="little")
    buffers = list(map(pa.py_buffer, (validity, offsets, b"".join(encoded))))
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def from_scalars(cells: Sequence[Any]) -> pa.Array | None:
    """Return built-in numbers, booleans or strings as an array, and None for other `cells`.

    None and NaN are null. Any string makes all cells strings.
    """
    is_valid = [cell is not None and (type(cell) is not float or cell == cell) for cell in cells]
    types = set(map(type, compress(cells, is_valid)))
    if not types:
        return pa.nulls(len(cells))
    validity = None
    if not all(is_valid):
        validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        fill_value = next(compress(cells, is_valid))
        cells = [cell if valid else fill_value for cell, valid in zip(cells, is_valid, strict=True)]
    try:
        if str in types and types <= {str, int, float, bool}:
            encoded = [str(cell).encode() for cell in cells]
            offsets = struct.pack(f"{len(cells) + 1}i", 0, *accumulate(map(len, encoded)))
            data_type, buffers = pa.string(), [offsets, b"".join(encoded)]
        elif types == {bool}:
            data_type, buffers = pa.bool_(), [np.packbits(cells, bitorder="little").tobytes()]
        elif types == {int}:
            data_type, buffers = pa.int64(), [struct.pack(f"{len(cells)}q", *cells)]
        elif types == {float} or (types == {int, float} and max(map(abs, cells)) < 2**53):
            data_type, buffers = pa.float64(), [struct.pack(f"{len(cells)}d", *cells)]
        else:
            return None
    except struct.error:
        return None
    return pa.Array.from_buffers(data_type, len(cells), [validity, *map(pa.py_buffer, buffers)])


def make_large_strings(*strings: str) -> pa.Array:
    """Return a `large_string` array without nulls."""
    encoded = list(map(str.encode, strings))
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(strings), buffers)


def from_rows(rows: Sequence[Sequence[str]], column_count: int) -> pa.Table:
    """Return equally long rows of strings as columns named "0", "1", ..., with null for ""."""
    columns = zip(*rows, strict=True) if rows else [()] * column_count
    return pa.table(list(map(from_strings, columns)), list(map(str, range(column_count))))


def to_rows(table: pa.Table) -> list[list[str]]:
    """Return the rows of a table of strings, with "" for null."""
    columns = [column.to_pylist() for column in table.columns]
    return [[cell or "" for cell in row] for row in zip(*columns, strict=True)]


def take_rows(column: ArrowColumn, indexes: np.ndarray) -> ArrowColumn:
    return pc.take(column, from_numpy(indexes))


def get_utf8_bytes(strings: pa.Array) -> np.ndarray:
    """Return the concatenated bytes of all `strings`, without a copy."""
    _, offset_buffer, data = strings.buffers()
    if not len(strings) or data is None:
        return np.zeros(0, np.uint8)
    dtype = np.int64 if pa.types.is_large_string(strings.type) else np.int32
    offsets = np.frombuffer(offset_buffer, dtype, strings.offset + len(strings) + 1)
    return np.frombuffer(data, np.uint8)[offsets[strings.offset] : offsets[-1]]


def cast_to_floats(strings: pa.Array, is_number: np.ndarray) -> np.ndarray:
    """Return `strings` parsed as float64 where `is_number` is true, and NaN elsewhere."""
    result = np.full(len(strings), np.nan)
    indexes = np.flatnonzero(is_number)
    result[indexes] = copy_to_numpy(take_rows(strings, indexes).cast(pa.float64()), float, np.nan)
    return result


def match_regex(strings: ArrowColumn, pattern: str) -> np.ndarray:
    """Return a mask of the `strings` that contain `pattern`, with False for nulls."""
    return to_mask(pc.match_substring_regex(strings, pattern))


def has_only_characters(strings: pa.Array, characters: bytes) -> bool:
    """Return whether `strings` consist of these ASCII `characters`, faster than a regex."""
    return not get_utf8_bytes(strings).tobytes().translate(None, characters)


def replace_regex(strings: pa.Array, pattern: str, replacement: str) -> pa.Array:
    # Matching costs a fraction of replacing, and most columns have no match.
    if not match_regex(strings, pattern).any():
        return strings
    return pc.replace_substring_regex(strings, pattern, replacement)


def normalize_full_width(strings: pa.Array) -> pa.Array:
    """Apply NFKC only to the `strings` with full-width characters, as it turns 10² into 102."""
    is_wide = pc.match_substring_regex(strings, "[\uff01-\uff5e\uffe0-\uffe6]")
    if not to_mask(is_wide).any():
        return strings
    return pc.if_else(is_wide, pc.utf8_normalize(strings, "NFKC"), strings)
