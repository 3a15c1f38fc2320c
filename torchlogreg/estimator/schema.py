"""The names of an estimator's inputs and outputs, and its conversion to a `Predictor`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from sklearn.utils.validation import check_array

from torchlogreg.data.frames import as_table, from_frame, get_column_names, is_frame, is_pandas
from torchlogreg.data.options import Layout
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.estimator.inputs import (
    build_design,
    convert_numeric_frame,
    convert_numeric_table,
    to_host,
)
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.target import Target
from torchlogreg.features.terms import MatrixTerms, Terms
from torchlogreg.features.type_inference.column_types import ColumnDecision
from torchlogreg.matrix.design import Csr, Design, Scaling
from torchlogreg.model.heads import Head

if TYPE_CHECKING:
    from torchlogreg.predictor import Predictor


@dataclass(frozen=True)
class InputColumns:
    """The columns of the training `X`, and the conversion of new rows to a design matrix.

    A numeric frame without missing values keeps every column at its index, as in scikit-learn. Any
    other frame has an `encoder`, fitted as for a file.
    """

    width: int
    names: list[Any] | None = None
    encoder: Encoder | None = None
    # The training means, which replace missing cells at predict time if there is no encoder.
    means: np.ndarray | None = None
    sparse: bool = False
    # The estimator's `missing` parameter.
    missing: str = "auto"

    @property
    def terms(self) -> Terms:
        if self.encoder:
            return self.encoder.terms
        return Terms(MatrixTerms(range(self.width), [*map(str, self.names or ())], first_number=0))

    def build_scaling(self, factors: Any, bounds: Any) -> Scaling | None:
        """Return an identity scaling with `factors` and `bounds`: dicts by name, or arrays."""
        if factors is None and bounds is None:
            return None
        from torchlogreg.features.controls import resolve_controls

        terms = self.terms
        by_name = (value if isinstance(value, Mapping) else {} for value in (factors, bounds))
        constraints = resolve_controls(terms, next(by_name), next(by_name), True)

        def broadcast_to_terms(values: Any, default: float, name: str) -> np.ndarray:
            array = np.array(default if values is None else to_host(values), float)
            if array.ndim > 2 or array.shape[-1:] not in ((), (len(terms),)):
                raise InputError(
                    f"{name} has shape {array.shape}, but there are {len(terms)} terms."
                )
            return array + np.zeros(len(terms))

        if not (factors is None or isinstance(factors, Mapping)):
            factors = broadcast_to_terms(factors, 1, "penalty_factors")
            constraints = replace(constraints, penalty_factors=factors)
        if not (bounds is None or isinstance(bounds, Mapping)):
            if len(bounds) != 2:
                raise InputError("bounds must be (lower, upper), or a dict of such pairs by name.")
            lower = broadcast_to_terms(bounds[0], -np.inf, "bounds")
            upper = broadcast_to_terms(bounds[1], np.inf, "bounds")
            constraints = replace(constraints, lower=lower, upper=upper)
        return replace(Scaling.identity(len(terms)), constraints=constraints)

    def transform(self, X: Any, estimator_name: str) -> Design:
        """Return the design matrix of `X`. A frame's columns match by name, others by index."""
        if self.encoder:
            table = as_table(self.encoder.wrap_texts(X))
            return self.encoder.transform(table, reject_unparsable=False)
        is_masked = isinstance(X, np.ma.MaskedArray)
        may_have_missing = is_masked or self.missing in ("impute", "drop")
        if self.names and is_frame(X):
            X, may_have_missing = self._convert_frame(X), True
        design = build_design(X.astype(np.float64).filled(np.nan) if is_masked else X)
        if design.width != self.width:
            raise InputError(
                f"X has {design.width} features, but {estimator_name} is expecting "
                f"{self.width} features as input."
            )
        return self._impute_means(design) if may_have_missing else design

    def _impute_means(self, design: Design) -> Design:
        cells = design.dense
        is_dense = not self.sparse and design.sparse is None
        if self.means is None or self.missing == "error" or not is_dense:
            return design
        if not isinstance(cells, np.ndarray) or cells.dtype.kind != "f":
            return design
        return Design(np.where(np.isnan(cells), self.means, cells))

    def _convert_frame(self, frame: Any) -> Any:
        assert self.names
        if (present := get_column_names(frame)) != self.names:
            present_names = set(present)
            if missing := [name for name in self.names if name not in present_names]:
                raise InputError(f"The model needs columns that are missing: {missing[:10]}.")
            frame = frame[self.names] if is_pandas(frame) else frame.select(self.names)
        if (cells := convert_numeric_frame(frame)) is None:
            cells = convert_numeric_table(replace(from_frame(frame), declared_levels={}))
        return check_array(frame, ensure_all_finite=False) if cells is None else cells


@dataclass(frozen=True)
class EstimatorSchema:
    columns: InputColumns
    # In the order of the head's outputs.
    classes: np.ndarray
    # The column from which a `Predictor` reads the offset, if the fit had one.
    offset_column: str | None = None

    @property
    def terms(self) -> Terms:
        return self.columns.terms

    @property
    def labels(self) -> list[Any]:
        classes = self.classes
        labels = (classes if classes.dtype.kind in "biufUO" else classes.astype(str)).tolist()
        return [label.item() if isinstance(label, np.generic) else label for label in labels]

    def build_predictor(self, head: Head, probabilistic: bool, means: np.ndarray) -> "Predictor":
        from torchlogreg.predictor import Predictor

        encoder = self._build_encoder(means)
        schema, multilabel = encoder.schema, getattr(head, "multilabel", False)
        inputs = [*(schema.block_names or ()), *schema.columns]
        targets = [f"y{index + 1}" for index in range(len(self.classes))] if multilabel else ["y"]
        while set(targets) & set(map(str.casefold, inputs)):
            targets = [f"{name}_" for name in targets]
        schema = replace(schema, columns=[*schema.columns, *targets], targets=targets)
        target = Target.from_labels(schema, self.labels)
        layout = Layout((*inputs, *targets) if schema.has_header else (), schema.has_header)
        encoder = replace(encoder, schema=schema)
        return Predictor(encoder, target, head, layout, probabilistic, means)

    def _build_encoder(self, means: np.ndarray) -> Encoder:
        """Return an encoder for the saved model, with any offset column after the features."""
        columns, encoder, offset = self.columns, self.columns.encoder, self.offset_column
        names = [*map(str, columns.names or ())]
        if offset in names:
            raise InputError(
                f"X has a column named {offset!r}. Name the offset's column with offset_column=."
            )
        if encoder and offset:
            schema = encoder.schema
            inputs, all_columns = [*schema.inputs, offset], [*schema.columns, offset]
            return replace(
                encoder,
                schema=replace(schema, columns=all_columns, inputs=inputs),
                decisions=[*encoder.decisions, ColumnDecision(offset, "offset", "", "data.offset")],
                offset_column=offset,
            )
        if encoder:
            return encoder
        shape = 1, columns.width + bool(offset)
        if offset:
            names, offset = ([*names, offset], offset) if names else ([], f"x{shape[1]}")
        row = Csr.from_scipy(csr_array(shape)) if columns.sparse else np.zeros(shape)
        table = Table(pa.table({}), row, tuple(names) or None, named=bool(names))
        encoder = Encoder.fit(table, ColumnOptions(scale="none", offset=offset))
        if encoder.matrix_encoder is None or columns.sparse or columns.missing == "error":
            return encoder
        return replace(encoder, matrix_encoder=replace(encoder.matrix_encoder, means=means))
