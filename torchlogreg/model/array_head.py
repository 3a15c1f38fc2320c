"""`ArrayHead`: a fitted head in NumPy arrays, which scores rows without importing torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogreg.model.families import MULTILABEL, SIGMOID, Family
from torchlogreg.model.families.family import compute_sigmoid

if TYPE_CHECKING:
    from torchlogreg.model.heads import Head


@dataclass(frozen=True)
class ArrayHead:
    """Has the attributes and scoring methods of `Head`, for arrays in place of tensors."""

    family: Family
    weight: np.ndarray
    bias: np.ndarray | None
    # With two classes, the probability above which the event is predicted; otherwise None.
    threshold: float | None = None

    @classmethod
    def from_module(cls, head: Head) -> ArrayHead:
        """Return the current state of `head`. The arrays share memory with CPU parameters."""
        bias = None if head.bias is None else head.bias.numpy(force=True)
        return cls(head.family, head.weight.numpy(force=True), bias, get_threshold(head))

    def to_module(self) -> Head:
        """Return a float64 `nn.Module` on the CPU with a copy of the parameters."""
        import torch

        from torchlogreg.model.heads import HEAD_CLASSES

        options: dict[str, Any] = {"multilabel": True} if self.multilabel else {}
        shape = self.weight.shape[1], self.out_features
        head = HEAD_CLASSES[self.family.link](
            *shape, self.bias is not None, device="cpu", dtype=torch.float64, **options
        )
        arrays = {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})
        head.load_state_dict({name: torch.tensor(a, device="cpu") for name, a in arrays.items()})
        if self.threshold is not None:
            head.threshold = self.threshold  # type: ignore[assignment]
        return head

    @property
    def out_features(self) -> int:
        return len(self.weight if self.bias is None else self.bias)

    @property
    def class_count(self) -> int:
        return self.family.count_classes(self.out_features)

    @property
    def multilabel(self) -> bool:
        return type(self.family) is type(MULTILABEL)

    @property
    def logit_threshold(self) -> float:
        """The logit above which a binary output predicts its event."""
        threshold = np.float64(0.5 if self.threshold is None else self.threshold)
        with np.errstate(divide="ignore"):
            return float(np.log(threshold / (1 - threshold)))

    def compute_log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return self.family.compute_log_probabilities(logits)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return self.family.compute_probabilities(logits)

    def predict_from_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return each row's class index, or 0 and 1 per label for a multilabel head."""
        if self.multilabel:
            return (logits > 0).astype(np.int64)
        if self.family.is_ordered:
            # Differences of the cumulative probabilities suffice to find the largest.
            return np.diff(compute_sigmoid(-logits), prepend=0, append=1).argmax(-1)
        if self.out_features == 1:
            return (logits[..., 0] > self.logit_threshold).astype(np.int64)
        return logits.argmax(-1)


def get_threshold(head: Head) -> float | None:
    """Return the decision threshold of a two-class `head`, or None for any other head."""
    if head.family.link == SIGMOID.link and head.out_features == 1:
        return float(head.threshold)  # type: ignore[arg-type]
    return None
