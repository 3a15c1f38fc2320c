"""The type of each config key, validated by msgspec. An unset or null key is None."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from torchlogreg.errors import InputError

Flag = bool | None
AutoFlag = bool | Literal["auto"] | None
Number = int | float | None
Numbers = list[int | float] | None
Index = Annotated[int, Meta(ge=0)] | None
Count = Annotated[int, Meta(ge=1)] | None
FoldCount = Annotated[int, Meta(ge=2)] | None
ResampleCount = Annotated[int, Meta(ge=0, le=100_000)] | None
Strength = int | float | Literal["auto"] | None
Strengths = FoldCount | list[int | float]
Text = str | None
Names = tuple[str, ...] | None
Levels = dict[str, str] | None
Factors = dict[str, float] | None
ClassWeights = Factors | Literal["balanced"]
Bounds = dict[str, Any] | None

_DESCRIPTIONS: dict[Any, str] = {
    Flag: "true or false",
    AutoFlag: "true or false, or auto",
    Number: "a number",
    Numbers: "a list of numbers",
    Index: "a whole number, 0 or more",
    Count: "a whole number, 1 or more",
    FoldCount: "a whole number, 2 or more",
    ResampleCount: "a whole number from 0 to 100,000",
    Strength: "a number or auto",
    Strengths: "a whole number, 2 or more, or a list of numbers",
    Text: "text",
    Names: "a name or a list of names",
    Levels: "written like {race:white}",
    Factors: "written like {age:0}, with a number for each name",
    ClassWeights: "written like balanced or {yes:5}, with a number for each label",
    Bounds: "written like {age:[0,inf]}",
}


class ReadSettings(Struct):
    encoding: Text = None
    delimiter: Text = None
    header: Flag = None
    skiprows: Index = None
    sheet: Text = None
    index_base: Index = None


class ColumnSettings(Struct):
    target: Names = None
    formula: Text = None
    positive: Text = None
    class_order: Names = None
    features: Names = None
    drop: Names = None
    categorical: Names = None
    numeric: Names = None
    text: Names = None
    reference: Levels = None
    weight: Text = None
    weight_type: Text = None
    trials: Text = None
    offset: Text = None
    group: Text = None
    strata: Text = None
    subpopulation: Text = None
    missing: Text = None
    imputations: Index = None
    missing_values: Names = None
    ignore_case: Flag = None
    decimal: Text = None
    dayfirst: Flag = None


class SplitSettings(Struct):
    test_size: Number = None
    validation_size: Number = None
    stratify: Flag = None
    split_seed: Index = None


class SourceSettings(Struct):
    name: Text = None
    path: Text = None
    test_path: Text = None
    validation_path: Text = None
    labels_path: Text = None
    test_labels_path: Text = None
    validation_labels_path: Text = None
    stream: AutoFlag = None
    cache_dir: Text = None


class FeatureSettings(Struct):
    scale: Text = None
    degree: Count = None
    ngrams: Numbers = None
    char_ngrams: Numbers = None
    min_count: Count = None
    hash_bits: Count = None


class ModelSettings(Struct):
    head: Text = None
    class_weight: ClassWeights = None
    fit_intercept: Flag = None
    threshold: Any = None


class PenaltySettings(Struct):
    name: Text = None
    C: Number = None
    strength: Strength = None
    l1_ratio: Number = None
    factors: Factors = None
    bounds: Bounds = None


class CrossValidationSettings(Struct):
    folds: FoldCount = None
    scheme: Text = None
    time: Text = None
    seed: Index = None
    metric: Text = None
    rule: Text = None
    strengths: Strengths = None
    l1_ratios: Numbers = None
    evaluate: Flag = None


class BatchSettings(Struct):
    name: Text = None
    size: Count = None
    shuffle: Flag = None
    drop_last: Flag = None


class TrainerSettings(Struct):
    epochs: Count = None
    device: Text = None
    dtype: Text = None
    seed: Index = None
    patience: Count = None
    checkpoint_every: Count = None
    init_from: Text = None


class ReportSettings(Struct):
    plots: AutoFlag = None
    html: Flag = None
    intervals: Text = None
    covariance: Text = None
    unit_increments: Factors = None
    crude: AutoFlag = None
    bootstrap_resamples: ResampleCount = None
    confidence_level: Number = None
    exposure: Text = None
    term_tests: Text = None
    tensorboard: Flag = None


class PredictSettings(Struct):
    run: Text = None
    input: Text = None
    output: Text = None
    keep: Names = None
    explain: Index = None
    report: Flag = None
    intervals: Flag = None


class ExportSettings(Struct):
    run: Text = None
    output: Text = None
    format: Text = None
    dialect: Text = None
    table: Text = None
    keep: Names = None


def convert_settings[T: Struct](values: dict[str, Any], schema: type[T], prefix: str = "") -> T:
    """Return the entries of `values` that `schema` declares. Errors name `prefix` + the key."""
    types = schema.__annotations__
    return schema(**{k: convert_value(prefix + k, values.get(k), types[k]) for k in types})


def convert_value(key: str, value: Any, value_type: Any) -> Any:
    """Return `value` as `value_type`, or raise an error that names `key` and the expected type."""
    if value is None or value_type is Any:
        return value
    if not (isinstance(value, float) and math.isnan(value)):
        with suppress(TypeError, ValueError, msgspec.ValidationError):
            return msgspec.convert(_normalize(value, value_type), value_type)
    message = f"{key} must be {_DESCRIPTIONS[value_type]}, not {value!r}."
    is_textual = value_type in (Text, Names, Levels, Factors, ClassWeights, Bounds)
    if is_textual and any(word in repr(value) for word in ("True", "False")):
        message += " In a YAML file, put quotes around words such as yes, no, on and true."
    raise InputError(message)


def get_set_fields(settings: Struct, **replacements: Any) -> dict[str, Any]:
    """Return the fields of `settings`, updated with `replacements`, that are not None."""
    return omit_none(**msgspec.structs.asdict(settings) | replacements)


def omit_none(**arguments: Any) -> dict[str, Any]:
    """Return the keyword arguments that are not None, so that the others keep their defaults."""
    return {name: value for name, value in arguments.items() if value is not None}


def _normalize(value: Any, value_type: Any) -> Any:
    """Accept a number as text, 1e3 as an integer, one item as a list, and pairs as a mapping."""
    if value_type in (Index, Count, FoldCount, Strengths):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    # The command line quotes the numbers in a mapping.
    if value_type is float and isinstance(value, str):
        return float(value)
    if value_type == Text:
        return str(value) if type(value) in (int, float) else value
    if value_type in (Names, Numbers):
        items = value if isinstance(value, list) else [value]
        return [_normalize(item, Text) for item in items] if value_type == Names else items
    if value_type in (Levels, Factors, ClassWeights, Bounds) and not isinstance(value, str):
        entry_type = {Levels: Text, Bounds: Any}.get(value_type, float)
        return {_normalize(k, Text): _normalize(v, entry_type) for k, v in dict(value).items()}
    return value
