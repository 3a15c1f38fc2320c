"""Conversion of in-memory data frames, dicts and matrices to tables."""

import json
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import vectors
from torchlogreg.data.arrow import (
    ArrowColumn,
    combine_chunks,
    from_numpy,
    from_scalars,
    from_strings,
    get_value_type,
    is_text,
)
from torchlogreg.data.column_names import deduplicate_names
from torchlogreg.data.options import ReadOptions, check_column_count
from torchlogreg.data.table import DeclaredLevels, Table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.matrix.design import Csr

_COMMON_TYPES = {pa.float64(), pa.int64(), pa.string(), pa.bool_()}
_INTERVAL_EXTENSION = "pandas.interval"
_INTERVAL_BRACKETS = {"right": "(]", "left": "[)", "both": "[]", "neither": "()"}


def is_frame(x: object) -> bool:
    # The first test avoids importing and calling narwhals for arrays and dicts.
    if not hasattr(type(x), "columns"):
        return False
    from narwhals.dependencies import is_into_dataframe

    return isinstance(x, pa.RecordBatch) or is_into_dataframe(x)


def is_pandas(x: object) -> bool:
    """Return whether `x` is a frame or series of pandas, or of a library with its interface."""
    if not hasattr(type(x), "iloc"):
        return False
    from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

    return is_pandas_like_dataframe(x) or is_pandas_like_series(x)


def _is_tensor(x: object) -> bool:
    # A tensor cannot exist unless torch has been imported.
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def get_column_names(frame: Any) -> list[Any]:
    is_arrow = isinstance(frame, pa.Table | pa.RecordBatch)
    return list(frame.column_names if is_arrow else frame.columns)


def as_table(x: Any) -> Table:
    """Convert a frame, a matrix, a dict of columns, a dict of one row, or a list of row dicts."""
    if isinstance(x, Table):
        return x
    if is_frame(x):
        return from_frame(x)
    if isinstance(x, Mapping):
        return _from_mapping(x)
    if isinstance(x, list | tuple) and x and isinstance(x[0], Mapping):
        keys = dict.fromkeys(key for row in x for key in row)
        return _from_mapping({key: [row.get(key) for row in x] for key in keys})
    return from_matrix(x)


def is_string_vector(x: Any) -> bool:
    """Return whether `x` is a one-dimensional sequence whose first non-missing cell is a string."""
    if isinstance(x, pa.Array | pa.ChunkedArray):
        return is_text(x.type)
    if not (isinstance(x, list | tuple) or len(getattr(x, "shape", ())) == 1) or hasattr(
        x, "tocsr"
    ):
        return False
    return isinstance(
        next((cell for cell in x if np.ndim(cell) or not _is_missing(cell)), None), str
    )


def from_frame(frame: Any, source: str = "the data") -> Table:
    if is_pandas(frame):
        # By column, because a column of mixed objects has no Arrow type.
        labels = [str(label) for label in frame.columns.tolist()]
        check_column_count(len(labels), source)
        if len(frame) == 1:
            # Making a Series of each column would be most of the cost of scoring one row.
            return _build_table(
                labels, [as_column([cell]) for cell in frame.to_numpy(object)[0]], source
            )
        columns = [as_column(series) for _, series in frame.items()]
        return _build_table(labels, columns, source, declares_order=True)
    if not isinstance(frame, pa.Table | pa.RecordBatch):
        import narwhals

        frame = narwhals.from_native(frame, eager_only=True).to_arrow()
    return _from_arrow(frame, source)


def from_batch(
    batch: pa.RecordBatch,
    row_offset: int,
    source: str,
    length_ranges: vectors.LengthRanges,
    options: ReadOptions,
) -> Table:
    """Return the rows of an Arrow or Parquet file that start at `row_offset`."""
    if options.rules_version == 1:
        batch = batch.replace_schema_metadata(None)
    table = _from_arrow(batch, source, length_ranges, row_offset)
    return replace(table, row_numbers=np.arange(row_offset, row_offset + len(batch)) + 1)


def _from_arrow(
    stored: pa.Table | pa.RecordBatch,
    source: str,
    length_ranges: vectors.LengthRanges | None = None,
    row_offset: int = 0,
) -> Table:
    check_column_count(stored.num_columns, source)
    metadata = stored.schema.metadata or {}
    index_names, category_names = _parse_pandas_metadata(metadata.get(b"pandas", b""))
    # pandas stores the index last, where the default target is. An unnamed one is dropped.
    fields = sorted(enumerate(stored.schema), key=lambda pair: pair[1].name not in index_names)
    fields = [pair for pair in fields if not pair[1].name.startswith("__index_level_")]
    columns = [format_intervals(stored.column(index), field.metadata) for index, field in fields]
    labels = [field.name for _, field in fields]
    # The levels of a pandas category and of an R factor have an order even if it is no ranking.
    declares_order = b"pandas" in metadata or b"r" in metadata
    table = _build_table(labels, columns, source, length_ranges, row_offset, declares_order)
    # Parquet restores the dictionary of a text column only.
    categories = (name for name in table.columns.column_names if name in category_names)
    declared = dict.fromkeys(categories, DeclaredLevels()) | dict(table.declared_levels)
    return replace(table, declared_levels=declared, index_columns=index_names.intersection(labels))


@lru_cache(4)
def _parse_pandas_metadata(text: bytes) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names of the index columns and of the categorical columns."""
    try:
        metadata = json.loads(text)
        index = [name for name in metadata["index_columns"] if isinstance(name, str)]
        categories = [
            column.get("field_name", column["name"])
            for column in metadata["columns"]
            if column["pandas_type"] == "categorical"
        ]
        return frozenset(index), frozenset(categories)
    except (ValueError, LookupError, TypeError, AttributeError):
        return frozenset(), frozenset()


def _from_mapping(cells: Mapping[Any, Any]) -> Table:
    columns = [
        as_column([cell] if isinstance(cell, str) or not hasattr(cell, "__len__") else cell)
        for cell in cells.values()
    ]
    if len(set(map(len, columns))) > 1:
        lengths = dict(zip(cells, map(len, columns), strict=True))
        raise InputError(f"The columns must be equally long, but their lengths are {lengths}.")
    return _build_table(list(map(str, cells)), columns, "the data")


def as_column(values: Any) -> ArrowColumn:
    """Convert a sequence to an Arrow column, as text if its cells have no common type."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(type(values), "to_arrow"):
        return values.to_arrow()
    if isinstance(values, np.ma.MaskedArray):
        return _from_masked(values)
    values = from_tensor(values) if _is_tensor(values) else values
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "biuf":
        array = np.asarray(values)
        if array.ndim == 2:
            return pa.FixedSizeListArray.from_arrays(from_numpy(array.ravel()), array.shape[1])
        return from_numpy(array)
    # `pa.array` imports pandas, which would double the start-up time and memory of a service.
    needs_import = isinstance(values, list | tuple) and "pandas" not in sys.modules
    if needs_import and (column := from_scalars(values)) is not None:
        return column
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        if is_pandas(values) and values.dtype == "category":
            # Its levels have several types.
            return as_column(values.cat.rename_categories(str))
        # Tensors, or arrays of several types.
        if any(np.ndim(cell) for cell in values if hasattr(cell, "shape")):
            with suppress(pa.ArrowException, TypeError, ValueError):
                return pa.array(list(map(_as_vector, values)))
        return pa.array([None if _is_missing(cell) else str(cell) for cell in values], pa.string())


def _from_masked(values: np.ma.MaskedArray) -> ArrowColumn:
    mask = np.ma.getmaskarray(values)
    if values.ndim == 2:
        return as_column(np.where(mask, np.nan, values.data))
    cells = as_column(values.data)
    return pc.if_else(from_numpy(mask), pa.nulls(len(cells), cells.type), cells)


def _as_vector(cell: Any) -> np.ndarray | None:
    if not hasattr(cell, "__len__"):
        return None
    return np.asarray(from_tensor(cell) if _is_tensor(cell) else cell, np.float64)


def stack_vectors(x: Any, source: str = "the data") -> Any:
    """Return a column of vectors as a matrix, and any other `x` unchanged."""
    if not isinstance(x, pa.Array | pa.ChunkedArray):
        is_vector = len(getattr(x, "shape", ())) == 1 and hasattr(x, "dtype")
        if not is_vector or _is_tensor(x) or getattr(x.dtype, "kind", "O") != "O":
            return x
    column = as_column(x)
    if not vectors.is_numeric_list(column.type) or not vectors.get_length_range(column)[1]:
        return x
    return vectors.to_matrix(column, len(column.drop_null()[0]), source)


def _is_missing(cell: object) -> bool:
    return cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "NaT", "<NA>"))


def _build_table(
    labels: Sequence[str],
    columns: Sequence[ArrowColumn],
    source: str,
    length_ranges: vectors.LengthRanges | None = None,
    row_offset: int = 0,
    declares_order: bool = False,
) -> Table:
    """Return `columns` as a table, with vector columns in its block and unsupported types dropped.

    For a batch that starts at `row_offset` of a file, `length_ranges` are those of its first rows.
    With `declares_order`, a dictionary's order is the user's even if it is not marked as ordered.
    """
    scalars, blocks, aliases, declared = {}, [], {}, {}
    for label, name, column in zip(labels, deduplicate_names(labels, source), columns, strict=True):
        subject = f"Column {name!r} of {source}"
        if column.type not in _COMMON_TYPES:
            column = format_intervals(column)
        if vectors.is_numeric_list(column.type):
            shortest, longest = (length_ranges or {}).get(label) or vectors.get_length_range(column)
            if shortest == longest > 0:
                blocks.append(vectors.to_matrix(column, longest, subject, row_offset))
                aliases[name] = vectors.make_element_names(name, longest)
                continue
            content = f"lists of unequal length ({shortest:,} to {longest:,} numbers)"
            content, advice = content if longest else "empty lists", "Make them equally long"
        elif (converted := _cast_to_supported_type(column)) is not None:
            scalars[name] = converted
            if pa.types.is_dictionary(column.type):
                declared[name] = _read_declaration(column, declares_order)
            continue
        else:
            content, advice = str(column.type), "Split it into columns of numbers or text"
        message = f"{subject} holds {content} and is left out. {advice} to use it."
        warnings.warn(message, InputWarning, stacklevel=2)
    cells = pa.Table.from_arrays(list(scalars.values()), list(scalars))
    if not blocks:
        return Table(cells, source=source, declared_levels=declared)
    block, names = blocks[0] if len(blocks) == 1 else np.hstack(blocks), sum(aliases.values(), ())
    return Table(cells, block, names, source=source, aliases=aliases, declared_levels=declared)


def _read_declaration(column: ArrowColumn, declares_order: bool) -> DeclaredLevels:
    ordered = column.type.ordered
    if not (ordered or declares_order):
        return DeclaredLevels()
    levels = combine_chunks(column).dictionary
    if not ordered and levels.equals(levels.sort()):
        return DeclaredLevels()  # The default order of pandas.
    return DeclaredLevels(tuple(levels.cast(pa.string()).to_pylist()), ordered)


def _cast_to_supported_type(column: ArrowColumn) -> ArrowColumn | None:
    """Return `column` as numbers, booleans, times or text, or None if no cast applies."""
    dtype, types = column.type, pa.types
    if dtype in _COMMON_TYPES:
        return column
    if types.is_float16(dtype):
        return column.cast(pa.float32())
    if types.is_integer(dtype) or types.is_floating(dtype) or types.is_temporal(dtype):
        return column
    if types.is_dictionary(dtype) and types.is_integer(dtype.value_type):
        return column  # These integers are declared as categories.
    if types.is_decimal(dtype):
        return _from_decimals(column)
    text = pa.dictionary(pa.int32(), pa.string()) if types.is_dictionary(dtype) else pa.string()
    try:
        return column.cast(text)
    except pa.ArrowException:
        # Plain text holds at most 2 GB in one array.
        is_large = types.is_large_string(dtype) or types.is_string_view(dtype)
        return column.cast(pa.large_string()) if is_large else None


def _from_decimals(column: ArrowColumn) -> ArrowColumn:
    """Return numbers, or text for whole numbers beyond int64, which are identifiers."""
    # Through text, because the direct cast to float64 is not correctly rounded.
    text = column.cast(pa.string())
    if column.type.scale:
        return text.cast(pa.float64())
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        return text


def from_matrix(x: Any, y: Any = None, source: str = "the data") -> Table:
    """Convert an array, tensor or sparse matrix. `y` becomes column `y`, or `y1`, `y2`, ..."""
    x = stack_vectors(from_tensor(x) if _is_tensor(x) else x, source)
    is_sparse = hasattr(x, "tocsr")
    is_masked = isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x)
    if not (is_sparse or is_masked):
        try:
            # By default, NumPy converts a list of numbers and strings to strings.
            array = np.asarray(x)
            x = np.array(x, object) if array.dtype.kind == "U" and array is not x else array
        except ValueError:
            raise InputError(f"The rows of {source} are not equally long.") from None
    if x.ndim != 2 or x.dtype.kind == "c":
        raise InputError(
            f"Expected rows × columns of real values, but {source} has shape {x.shape} and type "
            f"{x.dtype}. For a single row, use [row]."
        )
    targets = _split_targets(y, x.shape[0], source)
    is_numeric = is_sparse or x.dtype.kind in "biuf"
    if is_masked or not is_numeric:
        inputs = {
            f"x{number}": as_column(cells if is_numeric else cells.tolist())
            for number, cells in enumerate(x.T, 1)
        }
        table = _build_table(list(inputs | targets), list((inputs | targets).values()), source)
        return replace(table, named=False)
    if x.dtype not in (np.float32, np.float64):
        x = x.astype(np.float32 if np.can_cast(x.dtype, np.float32) else np.float64)
    table = _build_table(list(targets), list(targets.values()), source)
    return replace(table, block=Csr.from_scipy(x) if is_sparse else x, named=False)


def _split_targets(y: Any, row_count: int, source: str) -> dict[str, ArrowColumn]:
    if y is None:
        return {}
    y = from_tensor(y) if _is_tensor(y) else y
    shape: Any = (len(y),) if isinstance(y, pa.Array | pa.ChunkedArray) else np.shape(y)
    if len(shape) not in (1, 2) or shape[0] != row_count:
        raise InputError(f"X has {row_count:,} rows in {source}, but y has shape {shape}.")
    if len(shape) == 1:
        return {"y": as_column(y)}
    labels = [f"y{number}" for number in range(1, shape[-1] + 1)] if shape[-1] > 1 else ["y"]
    return dict(zip(labels, map(as_column, np.asanyarray(y).T), strict=True))


def from_tensor(tensor: Any) -> Any:
    """Return a NumPy array for a dense tensor, or a SciPy COO array for a sparse tensor."""
    import torch

    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    from scipy.sparse import coo_array

    cells = tensor.to_sparse_coo().coalesce()
    return coo_array((cells.values().numpy(), tuple(cells.indices().numpy())), tuple(cells.shape))


def format_intervals(
    column: ArrowColumn, metadata: Mapping[bytes, bytes] | None = None
) -> ArrowColumn:
    """Return pandas intervals as an ordered category of strings, and other columns unchanged.

    Unless pandas has registered its extension type, Arrow leaves it in the field's `metadata`.
    """
    value_type = get_value_type(column.type)
    if getattr(value_type, "extension_name", None) == _INTERVAL_EXTENSION:
        closed = value_type.closed
    elif metadata and metadata.get(b"ARROW:extension:name") == _INTERVAL_EXTENSION.encode():
        closed = json.loads(metadata[b"ARROW:extension:metadata"])["closed"]
    else:
        return column
    array = combine_chunks(column)
    is_category = pa.types.is_dictionary(array.type)
    values = array.dictionary if is_category else array
    bounds = [cell and (cell["left"], cell["right"]) for cell in values.to_pylist()]
    distinct = {pair: index for index, pair in enumerate(sorted(set(filter(None, bounds))))}
    indexes = pa.array([distinct.get(pair) for pair in bounds], pa.int32())
    opening, closing = tuple(_INTERVAL_BRACKETS[closed])
    levels = from_strings([f"{opening}{left}, {right}{closing}" for left, right in distinct])
    indexes = indexes.take(array.indices) if is_category else indexes
    return pa.DictionaryArray.from_arrays(indexes, levels, ordered=True)
