"""The output of the prepare stage, as the later stages see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torchlogreg.features.terms import Terms

if TYPE_CHECKING:
    import numpy as np

    from torchlogreg.features.imputation import Imputations
    from torchlogreg.inference import InferenceOptions
    from torchlogreg.inference.source_rows import SourceRows
    from torchlogreg.matrix.dataset import Dataset
    from torchlogreg.matrix.design import Scaling
    from torchlogreg.model.heads import Head
    from torchlogreg.predictor import Predictor
    from torchlogreg.selection.sources import FoldSource


class ModelSchema(Protocol):
    """The names of a model's inputs and outputs. It holds no rows."""

    @property
    def terms(self) -> Terms: ...

    @property
    def labels(self) -> Sequence[Any]: ...

    def build_predictor(self, head: Head, probabilistic: bool, means: np.ndarray) -> Predictor: ...


class TrainingData(Protocol):
    """Encoded rows: `TableData` for a file or frame, `EstimatorData` for the arguments of `fit`."""

    @property
    def train(self) -> Dataset: ...

    @property
    def validation(self) -> Dataset | None: ...

    @property
    def scaling(self) -> Scaling | None: ...

    @property
    def schema(self) -> ModelSchema: ...

    @property
    def reference_class(self) -> int | None:
        """The class whose coefficients are 0 in an unpenalised softmax."""

    @property
    def fold_source(self) -> FoldSource: ...

    @property
    def source_rows(self) -> SourceRows: ...

    @property
    def imputations(self) -> Imputations | None:
        """With `data.missing=multiple`, the imputations of which `train` is the first."""

    def index_class_weights(self, weights: Mapping[Any, float]) -> dict[int, float]:
        """Return `weights` keyed by class index instead of by label."""

    def get_inference_arguments(self, options: InferenceOptions) -> dict[str, Any]:
        """Return the arguments of `compute_inference` that describe how the rows were sampled."""

    def orient_classes(self, head: Head, is_unpenalised: bool) -> tuple[TrainingData, Head]:
        """Return the data and `head` with the coefficient table's class order and reference."""
