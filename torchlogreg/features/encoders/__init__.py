"""One encoder class per column type.

A new type is a `ColumnEncoder` subclass that `infer_column_type` returns and
`predictor.model_schema` lists.
"""

from torchlogreg.features.encoders.base import ColumnEncoder
from torchlogreg.features.encoders.category import CategoryEncoder
from torchlogreg.features.encoders.hashing import HashedCategoryEncoder
from torchlogreg.features.encoders.number import BooleanEncoder, NumberEncoder
from torchlogreg.features.encoders.temporal import DateEncoder, DurationEncoder
from torchlogreg.features.encoders.text import TextEncoder

__all__ = [
    "BooleanEncoder",
    "CategoryEncoder",
    "DateEncoder",
    "DurationEncoder",
    "ColumnEncoder",
    "HashedCategoryEncoder",
    "NumberEncoder",
    "TextEncoder",
]
