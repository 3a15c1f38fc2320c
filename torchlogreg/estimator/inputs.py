"""Conversion of an estimator's `X` to a design matrix. The caller's data is never modified.

NaN is not checked for here, which would take an extra pass; the fit's first pass detects it.
"""

from typing import Any

import narwhals
import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import issparse
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_array
from torch import Tensor

from torchlogreg.data.arrow import to_filled_numpy
from torchlogreg.data.frames import (
    from_tensor,
    is_frame,
    is_pandas,
    stack_vectors,
)
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.matrix.cpu.matrix import convert_to_csr
from torchlogreg.matrix.design import Design

# The kernels read these dtypes without a copy. Any other is converted to float64.
_KERNEL_DTYPES = (np.float64, np.float32, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_)


def is_cuda_tensor(values: Any) -> bool:
    return isinstance(values, Tensor) and values.is_cuda


def to_host(values: Any) -> Any:
    return from_tensor(values) if isinstance(values, Tensor) else values


def require_aligned_indexes(X: Any, **vectors: Any) -> None:
    """Reject a pandas argument whose index has the labels of `X.index` in another order."""
    if not is_pandas(X):
        return
    index = X.index
    # A default index has no labels of its own, as after `reset_index` or `DataFrame(array)`.
    if (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1):
        return
    for name, vector in vectors.items():
        if not is_pandas(vector) or len(other := vector.index) != len(index) or index.equals(other):
            continue
        if index.nlevels == other.nlevels and index.isin(other).all() and other.isin(index).all():
            raise InputError(
                f"X and {name} have the same index labels in a different order. Pass "
                f"{name}.loc[X.index] to pair the rows by label, or {name}.to_numpy() to pair them "
                "by position."
            )


def take_rows(X: Any, rows: np.ndarray) -> Any:
    if isinstance(X, Tensor) and X.layout == torch.strided:
        return X[rows]
    X = to_host(X)
    return _safe_indexing(X.tocsr() if issparse(X) else X, rows)


def is_float32(X: Any) -> bool:
    """Return whether scikit-learn would convert `X` to float32 instead of float64."""
    if (dtype := getattr(X, "dtype", None)) is not None:
        return dtype is torch.float32 or dtype == np.float32
    if not is_pandas(X):
        return is_frame(X) and set(narwhals.from_native(X).schema.dtypes()) == {narwhals.Float32()}
    dtypes = set(X.dtypes)
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
    return is_numeric and np.result_type(bool, *dtypes) == np.float32


def convert_output(values: Tensor, X: Any) -> Any:
    """Return `values` as a tensor on the device of a CUDA `X`, and otherwise as a NumPy array."""
    return values.to(X.device) if is_cuda_tensor(X) else values.numpy(force=True)


def build_design(X: Any) -> Design:
    """Wrap an array, a sparse matrix or a CUDA tensor, without a copy if its dtype allows."""
    is_dense_cuda = is_cuda_tensor(X) and X.layout == torch.strided
    if is_dense_cuda and X.ndim == 2 and X.numel() and not X.is_complex():
        return Design(X.detach())
    X = stack_vectors(to_host(X), "X")
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in _KERNEL_DTYPES):
        dtype = np.float32 if getattr(X, "dtype", None) == np.float16 else _KERNEL_DTYPES
        X = check_array(X, accept_sparse="csr", dtype=dtype, ensure_all_finite=False)
    return Design(np.empty((X.shape[0], 0)), convert_to_csr(X)) if issparse(X) else Design(X)


def convert_numeric_frame(frame: Any) -> np.ndarray | None:
    """Return the cells, with NaN for null, if the frame's own library can convert them all."""
    if is_pandas(frame):
        # A narwhals schema would cost several times as much as scoring a row.
        dtypes = set(frame.dtypes)
        if not all(dtype.kind in "biuf" for dtype in dtypes):
            return None
        if not all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return frame.to_numpy(np.float64, na_value=np.nan)
        return frame.to_numpy(np.float64) if len(dtypes) > 1 else frame.to_numpy()
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return None
    frame = narwhals.from_native(frame, eager_only=True)
    if not all(dtype.is_integer() or dtype.is_float() for dtype in set(frame.schema.dtypes())):
        return None
    return frame.to_numpy()


def convert_numeric_table(table: Table) -> np.ndarray | None:
    """Return the cells, with NaN for null, if every column holds numbers or booleans."""
    columns, types = table.columns.columns, pa.types
    predicates = types.is_integer, types.is_floating, types.is_boolean
    is_numeric = all(any(matches(column.type) for matches in predicates) for column in columns)
    if not is_numeric or not columns or table.block is not None or table.declared_levels:
        return None
    return np.column_stack(
        [to_filled_numpy(column.combine_chunks(), np.float64, np.nan) for column in columns]
    )
