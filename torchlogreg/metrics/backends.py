"""The array operations of the metrics that NumPy and torch spell differently.

Training uses torch, on the logits' device. A saved model uses NumPy, and so never imports torch.
"""

from typing import Any

import numpy as np

from torchlogreg.model.families.family import compute_log_sigmoid, compute_sigmoid


class NumpyBackend:
    def convert(self, array: np.ndarray, like: Any = None) -> Any:
        """Return `array` in this backend, on the device of `like` if that is given."""
        return array

    def to_numpy(self, array: Any) -> np.ndarray:
        return array

    def to_float64(self, array: Any) -> Any:
        return array.astype(np.float64, copy=False)

    def exp(self, array: Any) -> Any:
        return np.exp(array)

    def sigmoid(self, array: Any) -> Any:
        return compute_sigmoid(array)

    def softplus(self, array: Any) -> Any:
        return -compute_log_sigmoid(-array)

    def gather(self, array: Any, indexes: Any) -> Any:
        """Select `indexes` on the last of three axes. `indexes` may lack the first axis."""
        return np.take_along_axis(array, indexes.reshape(-1, *indexes.shape[-2:]), 2)

    def sum_by_index(self, indexes: Any, weight: Any, size: int) -> np.ndarray:
        """Sum `weight` by `indexes` (models × rows × columns), into models × columns × `size`."""
        model_count, _, column_count = indexes.shape
        starts = size * np.arange(model_count * column_count).reshape(model_count, 1, column_count)
        weight = np.broadcast_to(weight, indexes.shape).ravel()
        sums = np.bincount((indexes + starts).ravel(), weight, starts.size * size)
        return sums.reshape(model_count, column_count, size)


class TorchBackend(NumpyBackend):
    def __init__(self) -> None:
        import torch

        self.torch = torch

    def convert(self, array: Any, like: Any = None) -> Any:
        if like is not None:
            return self.torch.tensor(array, device=like.device)
        return self.torch.from_numpy(array) if isinstance(array, np.ndarray) else array

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.numpy(force=True)

    def to_float64(self, array: Any) -> Any:
        return array.double()

    def exp(self, array: Any) -> Any:
        return array.exp()

    def sigmoid(self, array: Any) -> Any:
        return array.sigmoid()

    def softplus(self, array: Any) -> Any:
        return self.torch.nn.functional.softplus(array, threshold=40)

    def gather(self, array: Any, indexes: Any) -> Any:
        return array.gather(2, indexes.expand(len(array), -1, -1))

    def sum_by_index(self, indexes: Any, weight: Any, size: int) -> np.ndarray:
        sums = weight.new_zeros(len(indexes), size, indexes.shape[2])
        sums.scatter_add_(1, indexes, weight.expand(indexes.shape))
        return sums.numpy(force=True).swapaxes(1, 2).copy()
