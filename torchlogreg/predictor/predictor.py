"""`Predictor`: a fitted model with its encoder, which scores unencoded rows.

Scoring uses NumPy. torch is imported only if `Predictor.head` is read.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchlogreg.data.frames import as_table
from torchlogreg.data.options import Layout
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, suppress_repeated_warnings
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import CategoryEncoder
from torchlogreg.features.target import Target
from torchlogreg.formatting import format_count, format_list
from torchlogreg.matrix.design import Design
from torchlogreg.model.array_head import ArrayHead
from torchlogreg.model.uncertainty import CoefficientCovariance
from torchlogreg.predictor import storage
from torchlogreg.predictor.input_checks import check_extra_column, wrap_single_row
from torchlogreg.predictor.model_schema import SavedModel

if TYPE_CHECKING:
    from torchlogreg.model.heads import Head

NO_PROBABILITIES = "A model trained with the hinge loss gives no probabilities"


class Predictor:
    """A fitted model that predicts from unencoded rows.

    The input `x` is a data frame, a dict, a list of dicts, a matrix, a `Table` or a file path.
    Columns are matched by name, or by position if they have no names.
    """

    def __init__(
        self,
        encoder: Encoder,
        target: Target,
        head: "Head | ArrayHead",
        layout: Layout | None = None,
        probabilistic: bool = True,
        means: np.ndarray | None = None,
        covariance: CoefficientCovariance | None = None,
    ) -> None:
        """`means` holds the training mean of each term, the baseline for explanations."""
        self.encoder, self.target, self._head = encoder, target, head
        levels = {
            column.name: column.levels
            for column in encoder.column_encoders
            if isinstance(column, CategoryEncoder)
        }
        known_labels = levels | dict.fromkeys(target.columns, list(target.class_indexes))
        self.layout = replace(
            layout or Layout(),
            target=tuple(target.columns),
            levels=levels,
            known_labels=known_labels,
        )
        self.probabilistic, self.means, self.covariance = probabilistic, means, covariance
        self.classes_ = np.array(target.labels)
        if self.classes_.dtype.kind == "U" or self.classes_.tolist() != list(target.labels):
            self.classes_ = np.array(target.labels, object)
        # The model file that was last saved or loaded.
        self.path: Path | None = None
        self._warned_topics: set[object] = set()

    def __repr__(self) -> str:
        classes, terms = format_list(self.target.labels), format_count(self.encoder.width, "term")
        origin = f", from {self.path}" if self.path else ""
        return f"<Predictor of {format_list(self.target.columns)} ({classes}), {terms}{origin}>"

    @property
    def head(self) -> "Head":
        """The fitted `nn.Module`, built on first use. Changes to it affect later predictions."""
        if isinstance(self._head, ArrayHead):
            from torchlogreg.runtime.threads import isolate_torch_state

            self._head = isolate_torch_state(self._head.to_module)()
        return self._head

    @head.setter
    def head(self, head: "Head") -> None:
        self._head = head

    @property
    def array_head(self) -> ArrayHead:
        """The current state of `head`, without importing torch."""
        head = self._head
        return head if isinstance(head, ArrayHead) else ArrayHead.from_module(head)

    @property
    def coef_(self) -> np.ndarray:
        """A copy of the coefficients in raw units, of shape outputs × `terms_`."""
        return self.get_weight_and_bias()[0].copy()

    @property
    def intercept_(self) -> np.ndarray:
        return self.get_weight_and_bias()[1].copy()

    @property
    def terms_(self) -> list[str]:
        return list(self.encoder.terms.names)

    def compute_design_logits(self, design: Design, offset: np.ndarray | None) -> np.ndarray:
        """Return the float64 logits of the encoded rows `design`, plus `offset` if given."""
        logits = self._head.family.compute_logits(design, *self.get_weight_and_bias())
        return logits if offset is None else logits + offset.reshape(len(logits), -1)

    def get_weight_and_bias(self) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the head's parameters. The bias is zero if the head has none."""
        head = self.array_head
        return head.weight, np.zeros(len(head.weight)) if head.bias is None else head.bias

    @property
    def threshold(self) -> float | None:
        """The probability above which the event is predicted, if there are two classes."""
        return self.array_head.threshold

    def predict_class_indexes(self, logits: np.ndarray) -> np.ndarray:
        return self.array_head.predict_from_logits(logits)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return self._head.family.compute_probabilities(logits)

    def decision_function(self, x: Any) -> np.ndarray:
        """Return the logits; for two classes, a vector of the log-odds of `classes_[1]`."""
        logits = self._compute_logits(x)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict(self, x: Any) -> np.ndarray:
        """Return each row's label, or for a multilabel model 0 or 1 for each of `classes_`."""
        class_indexes = self.predict_class_indexes(self._compute_logits(x))
        return class_indexes if self.target.multilabel else self.classes_[class_indexes]

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return the probabilities, with a column for each of `classes_`."""
        if not self.probabilistic:
            raise InputError(
                f"{NO_PROBABILITIES}. Use decision_function, or train with loss=cross_entropy."
            )
        return self.compute_probabilities(self._compute_logits(x))

    def predict_intervals(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper confidence limits of `predict_proba(x)`."""
        covariance, (design, offset) = self.require_covariance(), self._encode_rows(x)
        logits = self.compute_design_logits(design, offset)
        low, high = covariance.compute_intervals(self._head.family, design, logits)
        return low, high

    def require_covariance(self) -> CoefficientCovariance:
        """Return `covariance`, or raise InputError if the model's probabilities have none."""
        if self.covariance is None:
            raise InputError(
                "Intervals need the coefficients' covariance, which only a fit with standard "
                "errors saves. Train with experiment=inference."
            )
        if self._head.family.is_conditional:
            raise InputError(
                "A conditional model estimates no risks, so it has no intervals for them."
            )
        if len(self.covariance.matrix) > 1 and not self.target.multilabel:
            raise InputError(
                "A one-vs-rest model has no intervals: its probabilities combine separate fits. "
                "Train with model=softmax."
            )
        return self.covariance

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to the file `path`, or to model.safetensors if it is a directory."""
        path = Path(path).expanduser()
        path = path / storage.MODEL_FILE if path.is_dir() else path
        head = self.array_head
        model = SavedModel(
            link=head.family.link,
            weight=head.weight,
            bias=head.bias,
            means=self.means,
            probabilistic=self.probabilistic,
            threshold=self.threshold,
            target=self.target,
            encoder=self.encoder,
            layout=self.layout,
            covariance=self.covariance,
        )
        storage.write_model(path, model)
        self.path = path.absolute()

    def _compute_logits(self, x: Any) -> np.ndarray:
        return self.compute_design_logits(*self._encode_rows(x))

    def _encode_rows(self, x: Any) -> tuple[Design, np.ndarray | None]:
        if isinstance(x, str | os.PathLike):
            from torchlogreg.data.read import read_table

            table = read_table(x, layout=self.layout, as_text=self.encoder.text_columns)[0]
            return self._encode_table(table)
        with suppress_repeated_warnings(self._warned_topics):
            x = wrap_single_row(self.encoder.wrap_texts(x), self.encoder.schema)
            return self._encode_table(as_table(x))

    def _encode_table(self, table: Table) -> tuple[Design, np.ndarray | None]:
        check_extra_column(table, self.target)
        design = self.encoder.transform(table, reject_unparsable=False)
        return design, self.encoder.read_offset(table)


def load(run: str | os.PathLike[str]) -> Predictor:
    """Load a model from a run directory, a model file, or the best run of a sweep directory."""
    path = storage.find_model_file(Path(run).expanduser())
    model = storage.read_model(path)
    head = ArrayHead(model.family, model.weight, model.bias, model.threshold)
    predictor = Predictor(
        model.encoder,
        model.target,
        head,
        model.layout,
        model.probabilistic,
        model.means,
        model.covariance,
    )
    predictor.path = path.absolute()
    return predictor
