"""NumPy files: `.npy` and `.npz`."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchlogreg.data.column_names import deduplicate_names
from torchlogreg.data.formats.base import ZIP_MAGIC, File, Format, list_zip_members
from torchlogreg.data.frames import from_matrix
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, InputWarning

_MATRIX_NAMES = ("x", "features", "data", "embeddings", "arr_0")
_TARGET_NAMES = ("y", "labels", "label", "target", "targets", "arr_1")
# Arrays with these names are never inferred to be the matrix or its labels.
_AUXILIARY_NAME = re.compile(r"(.*[_.])?(ids?|index|idx|indices|indptr|shape|names?|weights?|bias)")


class ArrayFormat(Format):
    name = "a NumPy file"
    supports_hive = False
    save_call = "numpy.savez(path, X=X, y=y)"

    def recognises(self, path: Path, start: bytes) -> bool:
        if start.startswith(ZIP_MAGIC):
            return any(member.endswith(".npy") for member in list_zip_members(path))
        return start.startswith(b"\x93NUMPY")

    def batches(self, file: File) -> list[Table]:
        return [build_table(self.load_arrays(file), file, self.save_call)]

    def load_arrays(self, file: File) -> dict[str, Any]:
        return _load_arrays(file.path, file.name)

    def estimated_bytes(self, file: File) -> int:
        is_archive = zipfile.is_zipfile(file.path)
        return sum(list_zip_members(file.path).values()) if is_archive else file.size


FORMAT = ArrayFormat()


def _load_arrays(path: Path, source: str) -> dict[str, Any]:
    """Return the arrays from `numpy.savez`, `numpy.save` or `scipy.sparse.save_npz`, by name."""
    try:
        with path.open("rb") as stream:
            stored = np.load(stream, allow_pickle=False)
            if isinstance(stored, np.ndarray):
                return {"x": stored}
            if "format" not in stored or "shape" not in stored:
                return dict(stored)
            from scipy.sparse import load_npz

            matrix = load_npz(path).tocsr()
            matrix.check_format()
            return {key: stored[key] for key in stored if key not in ("row", "col")} | {"x": matrix}
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{source} holds pickled objects, which could run code and are not loaded. "
                "Save arrays of numbers or strings, such as y.astype(str)."
            ) from None
        raise InputError(f"{source} is a damaged NumPy file ({error}). Save it again.") from None


def build_table(stored: Mapping[str, Any], file: File, save_call: str) -> Table:
    """Return the matrix and labels among `stored`, identified by name or else by shape."""
    arrays, source = {key.lower(): array for key, array in stored.items()}, file.name
    others = {key: array for key, array in arrays.items() if not _AUXILIARY_NAME.fullmatch(key)}
    x_name = _choose_array(arrays, _MATRIX_NAMES, [key for key in others if others[key].ndim == 2])
    if x_name is None:
        found = sorted(stored)[:10]
        raise InputError(f"{source} holds {found} but no matrix X. Save it with {save_call}.")
    x = arrays[x_name]
    if x.ndim == 1 and file.layout is not None and len(arrays) == 1:
        x = x[None]
    vectors = [
        key for key in others if others[key].shape == x.shape[:1] and key not in _MATRIX_NAMES
    ]
    y_name = _choose_array(arrays, _TARGET_NAMES, vectors)
    table = from_matrix(x, arrays[y_name] if y_name else None, source)
    if y_name:
        targets = tuple(name for name in table.columns.column_names if name.startswith("y"))
        table = replace(table, aliases={y_name: targets})
        if y_name not in _TARGET_NAMES and file.layout is None:
            message = f"{source} has no array y, so {y_name!r} is taken for the labels."
            warnings.warn(message, InputWarning, stacklevel=2)
    if (labels := arrays.get("feature_names")) is None or table.block is None:
        return table
    if labels.shape != x.shape[1:]:
        raise InputError(f"{source} has {labels.size} feature_names for {x.shape[1]} columns.")
    names = deduplicate_names(labels.astype(str).tolist(), source)
    return replace(table, block_names=names, named=True)


def select_label_array(stored: Mapping[str, Any], source: str) -> np.ndarray:
    """Return the labels among `stored`: the array with a target's name, or else the only one."""
    arrays = {key.lower(): array for key, array in stored.items()}
    if (name := _choose_array(arrays, _TARGET_NAMES, list(arrays))) is None:
        raise InputError(f"{source} holds {sorted(stored)[:10]} but no labels. Name them y.")
    labels = arrays[name].toarray() if hasattr(arrays[name], "toarray") else arrays[name]
    if labels.ndim not in (1, 2):
        raise InputError(f"{source} has shape {labels.shape}, but labels have 1 or 2 dimensions.")
    return labels


def _choose_array(
    arrays: Mapping[str, Any], names: tuple[str, ...], others: list[str]
) -> str | None:
    """Return the first of `names` in `arrays`, or else the only name in `others`."""
    return next((key for key in names if key in arrays), others[0] if len(others) == 1 else None)
