"""The hash of the data and the settings that must match for a checkpoint to be resumed."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset, Dataset
from torchlogreg.matrix.design import Csr, Scaling
from torchlogreg.model.losses import Focal, Loss
from torchlogreg.training.config import FitConfig

# Cells hashed at a time, so that they stay in the cache.
_CHUNK_CELLS = 1 << 16
_ZERO_OFFSET = np.float32(2**-20)


class RunFingerprint:
    """Maps each config key to its value in `entries`. Every rank must call the constructor."""

    def __init__(
        self, config: FitConfig, train: Dataset, scaling: Scaling | None, validation: Dataset | None
    ) -> None:
        self.train, self.scaling = train, scaling
        self.entries = {"data": hash_dataset(train, scaling), **_collect_settings(config)}
        if config.head == "conditional":
            self.entries["data.group"] = f"{_compute_crc([train.groups]):08x}"
        if validation:
            self.entries["validation_data"] = hash_dataset(validation)

    def require_match(self, saved: dict[str, Any], version: int) -> None:
        entries = self.entries | ({"data": self._hash_data_v1()} if version == 1 else {})
        # JSON turns tuples into lists and integer keys into strings.
        entries, saved = json.loads(json.dumps([entries, saved], default=float))
        for key, value in entries.items():
            if saved.get(key, value) != value:
                raise InputError(
                    f"Cannot resume: {key} changed, from {saved[key]} to {value}. "
                    "Restore it, or start a new run."
                )

    def _hash_data_v1(self) -> str:
        rows = self.train
        if not isinstance(rows, ArrayDataset):
            raise InputError(
                "This checkpoint is from a torchlogreg that held all rows in memory. Resume it in "
                "one process with data.stream=false, or start a new run."
            )
        arrays = [rows.inputs.dense, rows.target, rows.weight, rows.offset]
        arrays += [*(rows.inputs.sparse or ())[:3], *_get_scaling_arrays(self.scaling)]
        return f"{len(rows)} × {rows.width}, {_compute_crc(arrays):08x}"


def _collect_settings(config: FitConfig) -> dict[str, Any]:
    """Return the settings by config key, without `epochs`, `device` and `patience`."""
    return {
        "model": config.head,
        "model.class_weight": config.class_weight,
        "model.fit_intercept": config.fit_intercept,
        "loss": config.loss.name,
        **{f"loss.{key}": value for key, value in _get_loss_parameters(config.loss).items()},
        "regularization.C": config.regularization.C,
        "regularization.strength": config.regularization.strength,
        "regularization.l1_ratio": config.regularization.l1_ratio,
        "optimizer": config.optimizer.schema_name,
        **{f"optimizer.{key}": value for key, value in config.optimizer.get_settings().items()},
        "batch.size": config.batching.size,
        "batch.shuffle": config.batching.shuffle,
        "batch.drop_last": config.batching.drop_last,
        "trainer.dtype": config.dtype,
        "trainer.seed": config.seed,
    }


def _get_loss_parameters(loss: Loss) -> dict[str, float]:
    if loss.is_built_in:
        return {"gamma": loss.gamma} if isinstance(loss, Focal) else {}
    # A user's own loss has no schema, so its numeric attributes keep the user's names.
    return {name: value for name, value in vars(loss).items() if type(value) in (int, float)}


def hash_dataset(dataset: Dataset, scaling: Scaling | None = None) -> str:
    """Return a sum of row hashes, which is independent of row order and partitioning."""
    seeds = np.arange(1, dataset.width + dataset.class_count + 3, dtype=np.uint64)
    keys = _mix_bits(seeds) | np.uint64(1)
    total = dataset.partitions.map_reduce(lambda data: _sum_row_hashes(data, keys), int.__add__)
    total += _compute_crc(_get_scaling_arrays(scaling))
    return f"{len(dataset)} × {dataset.width}, {total % 2**64:016x}"


def _sum_row_hashes(data: ArrayDataset, keys: np.ndarray) -> int:
    dense, sparse, total = data.inputs.dense, data.inputs.sparse, 0
    stored = dense.shape[1] + (len(sparse.indices) // max(len(data), 1) if sparse else 0)
    chunk_size = max(1, _CHUNK_CELLS // (stored + 1))
    for start in range(0, len(data), chunk_size):
        rows = slice(start, start + chunk_size)
        hashes = _hash_dense_rows(dense[rows], keys)
        if sparse:
            hashes += _hash_sparse_rows(sparse, rows, keys[dense.shape[1] :])
        for key_index, cells in enumerate((data.weight, data.offset, data.target), data.width):
            if cells is not None:
                hashes += _hash_dense_rows(cells[rows].reshape(len(hashes), -1), keys[key_index:])
        total += int(_mix_bits(hashes).sum())
    return total


def _hash_dense_rows(cells: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.einsum("ij,j->i", _get_float32_bits(cells), keys[: cells.shape[1]])


def _hash_sparse_rows(sparse: Csr, rows: slice, keys: np.ndarray) -> np.ndarray:
    indptr = sparse.indptr[rows.start : rows.stop + 1]
    stored = slice(indptr[0], indptr[-1])
    bits = _get_float32_bits(np.ones(1) if sparse.values is None else sparse.values[stored])
    cumulative = np.zeros(indptr[-1] - indptr[0] + 1, np.uint64)
    np.cumsum(keys.take(sparse.indices[stored]) * bits, out=cumulative[1:])
    return np.diff(cumulative[indptr - indptr[0]])


def _get_float32_bits(cells: np.ndarray) -> np.ndarray:
    """Return the bits of `cells` as float32, whatever their dtype, and 0 for a zero.

    The last digits of an imputed mean depend on the order of summation. If the mean is zero
    except for rounding, all its digits do, and adding `_ZERO_OFFSET` removes them.
    """
    with np.errstate(over="ignore"):
        bits = np.add(cells, _ZERO_OFFSET, dtype=np.float32).view(np.uint32)
    bits ^= _ZERO_OFFSET.view(np.uint32)
    return bits


def _mix_bits(numbers: np.ndarray) -> np.ndarray:
    """Spread each bit over all 64, so that changes to two rows do not cancel in the sum."""
    for _ in range(3):
        numbers = (numbers ^ (numbers >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return numbers


def _get_scaling_arrays(scaling: Scaling | None) -> list[np.ndarray]:
    if scaling is None:
        return []
    constraints = astuple(scaling.constraints) if scaling.constraints else ()
    return [scaling.scale.astype(np.float32), *constraints]


def _compute_crc(arrays: Iterable[np.ndarray | None]) -> int:
    checksum = 0
    for array in arrays:
        if array is not None:
            # In chunks of rows, so that an array in column order is not copied whole.
            for chunk in np.array_split(array, 1 + array.size // 1_000_000):
                checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
    return checksum
