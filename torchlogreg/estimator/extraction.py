"""Feature extraction: one pass over a torch `Dataset` or `DataLoader`, through a backbone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, SequentialSampler, TensorDataset

from torchlogreg.data.frames import from_tensor
from torchlogreg.errors import InputError

_BATCH_SIZE = 128
_LABEL_KEYS = ("labels", "label", "y", "target", "targets")

type Backbone = Callable[..., Any]


def needs_extraction(X: Any, backbone: Backbone | None) -> bool:
    return backbone is not None or isinstance(X, Dataset | DataLoader)


def extract_features(
    data: Any, backbone: Backbone | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the features (rows × columns) and the labels, or None, from one pass over `data`.

    `data` is a `Dataset`, a `DataLoader`, or an array of inputs. A batch is `inputs`, `(inputs,
    labels)` or a dict with a key such as `labels`. `backbone` runs in evaluation mode, without
    gradients, on its own device. Its output is flattened to one vector per row.
    """
    if backbone is not None and not callable(backbone):
        raise InputError(f"backbone must be a module or a function, not {type(backbone).__name__}.")
    features, labels = [], []
    with torch.no_grad(), _use_evaluation_mode(backbone):
        for batch in _build_loader(data):
            inputs, batch_labels = _split_batch(batch)
            features.append(_compute_features(inputs, backbone))
            if batch_labels is not None:
                labels.append(_copy_to_array(batch_labels))
    if not features:
        raise InputError("The Dataset or DataLoader yields no rows.")
    if len(widths := {batch.shape[1] for batch in features}) > 1:
        raise InputError(
            f"The batches have from {min(widths)} to {max(widths)} features per row. Pool them to "
            "a fixed length in backbone."
        )
    return np.concatenate(features), np.concatenate(labels) if labels else None


def extract_labelled_rows(
    X: Any, y: Any, backbone: Backbone | None, *row_vectors: Any
) -> tuple[Any, Any]:
    """Return the `X` and `y` to fit or score. A given `y` replaces the labels of a `Dataset`."""
    if not needs_extraction(X, backbone):
        return X, y
    if any(vector is not None for vector in (y, *row_vectors)):
        _require_row_order(X, "y, sample_weight, offset, trials and groups")
    features, labels = extract_features(X, backbone)
    return features, labels if y is None else y


def extract_rows_to_predict(X: Any, backbone: Backbone | None) -> Any:
    if not needs_extraction(X, backbone):
        return X
    _require_row_order(X, "predictions")
    return extract_features(X, backbone)[0]


def _require_row_order(X: Any, subject: str) -> None:
    if not isinstance(X, DataLoader):
        return
    sampler = getattr(X.batch_sampler, "sampler", X.sampler)
    is_sequential = isinstance(sampler, SequentialSampler | range | list) or not hasattr(
        sampler,
        "__len__",  # The placeholder sampler of an `IterableDataset`.
    )
    if not is_sequential or getattr(X.batch_sampler, "drop_last", False):
        raise InputError(
            f"The DataLoader reorders or drops rows, but {subject} are matched to rows by "
            "position. Pass its dataset, or use shuffle=False and drop_last=False."
        )


def _build_loader(data: Any) -> DataLoader[Any]:
    if isinstance(data, DataLoader):
        return data
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        data = torch.from_numpy(np.require(data, requirements=["C", "W"]))
    if isinstance(data, Tensor):
        data = TensorDataset(data)
    if not isinstance(data, Dataset | list):
        raise InputError(
            "The input of a backbone must be a Dataset, a DataLoader, a tensor, a numeric array "
            f"or a list, not {type(data).__name__}."
        )
    # Its own generator leaves the caller's random state unchanged.
    return DataLoader(data, _BATCH_SIZE, generator=torch.Generator())  # type: ignore[arg-type]


def _split_batch(batch: Any) -> tuple[Any, Any]:
    """Return the inputs of `batch`, and its labels or None."""
    if isinstance(batch, Mapping):
        label_key = next((key for key in _LABEL_KEYS if key in batch), None)
        inputs = {key: value for key, value in batch.items() if key != label_key}
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs, batch.get(label_key)
    if not isinstance(batch, list | tuple) or isinstance(batch[0], str):
        return batch, None
    if len(batch) > 2:
        raise InputError(f"A batch must be inputs or (inputs, labels), but has {len(batch)} items.")
    return batch[0], batch[1] if len(batch) == 2 else None


@contextmanager
def _use_evaluation_mode(backbone: Backbone | None) -> Iterator[None]:
    """Disable dropout and the updates of batch statistics, then restore each module's mode."""
    modules = list(backbone.modules()) if isinstance(backbone, nn.Module) else []
    modes = [module.training for module in modules]
    try:
        if modules:
            modules[0].eval()
        yield
    finally:
        for module, is_training in zip(modules, modes, strict=True):
            module.training = is_training


def _compute_features(inputs: Any, backbone: Backbone | None) -> np.ndarray:
    if isinstance(backbone, nn.Module):
        weights = chain(backbone.parameters(), backbone.buffers())
        inputs = _match_weight(inputs, next((w for w in weights if w.is_floating_point()), None))
    if backbone is not None:
        inputs = backbone(**inputs) if isinstance(inputs, Mapping) else backbone(inputs)
    if not isinstance(inputs, Tensor | np.ndarray) or not inputs.ndim:
        raise InputError(
            f"The features of a batch must be one tensor, not {type(inputs).__name__}. Pass a "
            "backbone that returns a tensor with one row per input."
        )
    return _copy_to_array(inputs).reshape(len(inputs), -1)


def _match_weight(inputs: Any, weight: Tensor | None) -> Any:
    """Return `inputs` on the device of `weight` and, if they are floats, in its dtype."""
    if isinstance(inputs, Mapping):
        return {key: _match_weight(value, weight) for key, value in inputs.items()}
    if weight is None or not isinstance(inputs, Tensor):
        return inputs
    return inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else None)


def _copy_to_array(values: Any) -> np.ndarray:
    """Copy, since a view would retain a larger activation or a worker's shared memory."""
    return np.array(from_tensor(values.to_dense()) if isinstance(values, Tensor) else values)
