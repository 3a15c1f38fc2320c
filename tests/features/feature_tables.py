"""Helpers that build small tables, fit encoders and convert designs to NumPy matrices."""

import json

import numpy as np
import pyarrow as pa
from sklearn.linear_model import LogisticRegression

from torchlogreg.data.table import Table
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.predictor.model_schema import ENCODER


def build_table(named=True, **columns):
    return Table(pa.table(columns), named=named)


def to_matrix(design):
    """Return `design` as a dense matrix, computed through its logits."""
    return design.compute_logits(np.eye(design.width), np.zeros(design.width))


def fit_encoder(values, **options):
    return Encoder.fit(build_table(x=values), ColumnOptions(**options))


def encode_values(encoder, values):
    return to_matrix(encoder.transform(build_table(x=values)))


def prepare_unsplit(table, test_table=None, **options):
    return prepare_data(table, ColumnOptions(**options), SplitOptions(test_size=0), test_table)


def round_trip(value, codec):
    """Return `value` after it has been encoded as in a model file and decoded."""
    tensors = {}
    document = json.dumps(codec.encode(value, "", tensors), allow_nan=False)
    return codec.decode(json.loads(document), "", tensors)


def reload_encoder(encoder):
    return round_trip(encoder, ENCODER)


def serialize_encoder(encoder):
    tensors = {}
    return ENCODER.encode(encoder, "", tensors), tensors


def fit_reference(data, C=1.0):
    """Return scikit-learn's weights and intercept for the unscaled training design."""
    model = LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-12)
    model.fit(to_matrix(data.train.inputs), data.train.target, data.train.weight)
    return model.coef_, model.intercept_


def predict_reference(data, table, C=1.0):
    logits = data.encoder.transform(table).compute_logits(*fit_reference(data, C))
    return 1 / (1 + np.exp(-logits[:, 0]))
