"""The stored name and type of every field of a model file; see docs/model-file.md.

The keywords of each `Record` are stored names, so they stay when an attribute is renamed. Changing
a stored name or its meaning needs a new format version and a migration.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchlogreg.data.options import Layout
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import (
    BooleanEncoder,
    CategoryEncoder,
    DateEncoder,
    DurationEncoder,
    HashedCategoryEncoder,
    NumberEncoder,
    TextEncoder,
)
from torchlogreg.features.encoders.matrix import MatrixEncoder
from torchlogreg.features.encoders.polynomial import Polynomial
from torchlogreg.features.formula.expressions import Call, Constant, Level, Piecewise, Variable
from torchlogreg.features.formula.fitted import (
    ColumnFactor,
    FittedFormula,
    FormulaTerm,
    NumericFactor,
)
from torchlogreg.features.limits import MAX_DEGREE, MAX_HASH_BITS, MAX_NGRAM_LENGTH
from torchlogreg.features.matching import LevelMatcher
from torchlogreg.features.parsing.numbers import OPERATORS, CensoringBound
from torchlogreg.features.table_view import InputSchema
from torchlogreg.features.target import Target
from torchlogreg.features.trials import Trials
from torchlogreg.features.type_inference.column_types import ColumnDecision
from torchlogreg.model.families import FAMILIES, MULTILABEL, Family
from torchlogreg.model.uncertainty import CoefficientCovariance
from torchlogreg.predictor.codec import (
    Array,
    Dictionary,
    Enumeration,
    Nullable,
    Record,
    Scalar,
    TaggedUnion,
    TensorReference,
)


@dataclass(frozen=True)
class SavedModel:
    """The content of a model file, in NumPy arrays and plain objects."""

    link: str
    weight: np.ndarray
    bias: np.ndarray | None
    means: np.ndarray | None
    probabilistic: bool
    threshold: float | None
    target: Target
    encoder: Encoder
    layout: Layout
    covariance: CoefficientCovariance | None = None

    @property
    def family(self) -> Family:
        return MULTILABEL if self.target.multilabel else FAMILIES[self.link]


STRING = Scalar((str,))
BOOLEAN = Scalar((bool,))
INDEX = Scalar((int,), lambda value: 0 <= value < 2**63)
FLOAT = Scalar((float, int), math.isfinite)
RULES_VERSION = Scalar((int,), (1, 2).__contains__)
STRINGS = Array(STRING)
STRING_TUPLE = Array(STRING, tuple)
VECTOR = TensorReference(ndim=1)
DECIMAL_MARK = Nullable(Enumeration({"point": ".", "comma": ","}))
DATE_ORDER = Nullable(Enumeration({"day_first": True, "month_first": False}))

_BOUND = Record(
    CensoringBound, label=STRING, operator=Scalar((str,), OPERATORS.__contains__), value=FLOAT
)
_MATCHING = Record(
    LevelMatcher, ignore_case=BOOLEAN, ignore_punctuation=BOOLEAN, exact_spellings=STRING_TUPLE
)
_COLUMN: dict[str, Any] = {"name": STRING, "missing_values": STRING_TUPLE}
_SCALAR_COLUMN: dict[str, Any] = {
    **_COLUMN,
    "mean": FLOAT,
    "minimum": FLOAT,
    "maximum": FLOAT,
    "binary": ("is_binary", BOOLEAN),
    "missing_count": INDEX,
}
_LENGTH_RANGE = Array(Scalar((int,), lambda length: 1 <= length <= MAX_NGRAM_LENGTH), tuple)
_COLUMN_TYPES = {
    "number": Record(
        NumberEncoder,
        **_SCALAR_COLUMN,
        decimal_mark=("convention", DECIMAL_MARK),
        typo_limit=FLOAT,
        unit=Nullable(STRING),
        bounds=Nullable(Array(_BOUND, tuple)),
    ),
    "boolean": Record(BooleanEncoder, **_SCALAR_COLUMN),
    "date": Record(
        DateEncoder,
        **_SCALAR_COLUMN,
        date_order=("convention", DATE_ORDER),
        first_year=Scalar((int,), lambda year: abs(year) < 10**7),
    ),
    "duration": Record(
        DurationEncoder,
        **_SCALAR_COLUMN,
        leading_field=("convention", Enumeration({"hours": "hours", "minutes": "minutes"})),
        unit=("hours_per_unit", Enumeration({"hours": 1, "days": 24})),
    ),
    "category": Record(
        CategoryEncoder,
        **_COLUMN,
        levels=STRINGS,
        frequencies=VECTOR,
        reference_index=Nullable(INDEX),
        pooled_index=Nullable(INDEX),
        matching=("matcher", _MATCHING),
    ),
    "hashed_category": Record(
        HashedCategoryEncoder,
        **_COLUMN,
        bits=Scalar((int,), lambda bits: 1 <= bits <= MAX_HASH_BITS),
        ignore_case=BOOLEAN,
        buckets=Array(INDEX),
    ),
    "text": Record(
        TextEncoder,
        **_COLUMN,
        vocabulary=STRINGS,
        idf=VECTOR,
        ngrams=_LENGTH_RANGE,
        char_ngrams=_LENGTH_RANGE,
    ),
}
_SCHEMA = Record(
    InputSchema,
    column_names=("columns", STRINGS),
    target_names=("targets", STRINGS),
    input_names=("inputs", STRINGS),
    has_header=BOOLEAN,
    matrix_width=("block_width", INDEX),
    matrix_names=("block_names", Nullable(STRINGS)),
)
_MATRIX = Record(
    MatrixEncoder,
    width=("input_width", INDEX),
    column_names=("input_names", Nullable(STRINGS)),
    selected_indexes=Nullable(Array(INDEX)),
    sparse=BOOLEAN,
    means=Nullable(VECTOR),
)
_POLYNOMIAL = Record(
    Polynomial,
    degree=Scalar((int,), lambda degree: 2 <= degree <= MAX_DEGREE),
    term_indexes=("input_indexes", Array(INDEX)),
    binary=Array(BOOLEAN),
)
_FLOATS = Array(FLOAT, tuple)
_EXPRESSION_TYPES: dict[str, Record] = {}
_EXPRESSION = TaggedUnion(_EXPRESSION_TYPES)
_EXPRESSION_TYPES.update(
    constant=Record(Constant, value=FLOAT),
    variable=Record(Variable, name=STRING),
    level=Record(Level, name=STRING, level=STRING, unseen=FLOAT),
    call=Record(Call, function=STRING, arguments=Array(_EXPRESSION, tuple)),
    piecewise=Record(
        Piecewise,
        argument=_EXPRESSION,
        breaks=_FLOATS,
        origins=_FLOATS,
        coefficients=Array(_FLOATS, tuple),
    ),
)
_NUMERIC_FACTOR = Record(
    NumericFactor,
    name=STRING,
    expressions=Array(_EXPRESSION, tuple),
    column_names=STRING_TUPLE,
    linear_weights=_FLOATS,
)
_COLUMN_FACTOR = Record(ColumnFactor, name=STRING, column=STRING, reference_index=Nullable(INDEX))
_FACTOR = TaggedUnion({"numeric": _NUMERIC_FACTOR, "column": _COLUMN_FACTOR})
_FORMULA = Record(
    FittedFormula,
    text=STRING,
    terms=Array(Record(FormulaTerm, factors=Array(_FACTOR, tuple))),
    offset=Nullable(_NUMERIC_FACTOR),
)
_DECISION = Record(ColumnDecision, name=STRING, role=STRING, description=STRING, config_keys=STRING)
ENCODER = Record(
    Encoder,
    table=("schema", _SCHEMA),
    matrix=("matrix_encoder", Nullable(_MATRIX)),
    columns=("column_encoders", Array(TaggedUnion(_COLUMN_TYPES))),
    polynomial=Nullable(_POLYNOMIAL),
    formula=("fitted_formula", Nullable(_FORMULA)),
    variable_labels=Dictionary(STRING),
    decisions=Array(_DECISION),
    offset_column=Nullable(STRING),
    offset_decimal_mark=("offset_decimal", DECIMAL_MARK),
    decimal_mark=("decimal", DECIMAL_MARK),
    reject_missing=BOOLEAN,
    float32=("is_float32", BOOLEAN),
)
_TRIALS = Record(Trials, column=STRING, target_is_count=BOOLEAN)
TARGET = Record(
    Target,
    table=("schema", _SCHEMA),
    labels=Array(Scalar((str, int, float, bool))),
    class_indexes=Dictionary(INDEX),
    reference_index=("reference", INDEX),
    matching=("matcher", _MATCHING),
    missing_values=STRING_TUPLE,
    one_hot=BOOLEAN,
    trials=Nullable(_TRIALS),
)
_LAYOUT = Record(
    Layout,
    column_names=("columns", STRING_TUPLE),
    has_header=("named", BOOLEAN),
    target_names=("target", STRING_TUPLE),
    libsvm_index_base=("index_base", Nullable(Scalar((int,), (0, 1).__contains__))),
    libsvm_width=("width", Nullable(INDEX)),
    rules_version=RULES_VERSION,
)
_COVARIANCE = Record(
    CoefficientCovariance,
    center=VECTOR,
    matrix=TensorReference(ndim=3),
    null_directions=TensorReference(ndim=3),
    confidence_level=Scalar((float,), lambda level: 0 < level < 1),
    critical_value=Scalar((float,), lambda value: 0 <= value < math.inf),
)
MODEL = Record(
    SavedModel,
    link=Enumeration({link: link for link in FAMILIES}),
    weight=TensorReference(ndim=2),
    bias=Nullable(VECTOR),
    means=Nullable(VECTOR),
    covariance=Nullable(_COVARIANCE),
    probabilistic=BOOLEAN,
    threshold=Nullable(Scalar((float, int), lambda value: 0 <= value <= 1)),
    target=TARGET,
    encoder=ENCODER,
    file_layout=("layout", _LAYOUT),
)
