"""The options for columns and for the hold-out split, which are validated on construction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchlogreg.data.options import RULES_VERSION
from torchlogreg.errors import InputError, Option, validate_choice
from torchlogreg.features.limits import MAX_DEGREE, MAX_HASH_BITS, MAX_IMPUTATIONS, MAX_NGRAM_LENGTH

_NAME_LISTS = ("target", "features", "drop", "categorical", "numeric", "text", "class_order")


@dataclass(frozen=True)
class ColumnOptions:
    """Column roles and encoding: the `features` keys, and `data` keys.

    A list of columns may be given as one name or as None, and is stored as a tuple of strings.
    """

    target: Sequence[str] = ()
    # `apply_formula` derives `target`, `trials`, `categorical` and `fit_intercept` from it.
    formula: str | None = None
    positive: Any = None
    class_order: Sequence[str] = ()
    features: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    text: Sequence[str] = ()
    reference: Mapping[str, Any] = field(default_factory=dict)
    weight: str | None = None
    offset: str | None = None
    group: str | None = None
    trials: str | None = None
    # The `regularization` keys of these names, by column or by term.
    factors: Mapping[str, float] = field(default_factory=dict)
    bounds: Mapping[str, Sequence[float | None]] = field(default_factory=dict)
    weight_type: str | None = None
    strata: str | None = None
    subpopulation: str | None = None
    missing: str = "auto"
    # For `missing="multiple"`. None is 20, or the percentage of incomplete rows if that is larger.
    imputations: int | None = None
    imputation_seed: int = 0
    # None applies the default spellings of a missing cell.
    missing_values: Sequence[str] | None = None
    ignore_case: bool | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    scale: str = "auto"
    degree: int = 1
    # Inclusive ranges of lengths, or empty for none.
    ngrams: Sequence[int] = (1, 1)
    char_ngrams: Sequence[int] = ()
    # None keeps every level, and the tokens that occur in two rows.
    min_count: int | None = None
    hash_bits: int | None = None
    # Without a penalty, a full set of levels would be collinear with the intercept.
    drop_reference: bool = False
    # Without an intercept, the first category keeps its reference level.
    fit_intercept: bool = True
    # Several target columns stay independent labels even if they are one-hot.
    multilabel: bool = False
    # Whether the model needs the classes in order, from lowest to highest.
    ordinal: bool = False
    # Whether the model needs the group of every row, in the test file too.
    conditional: bool = False
    # Whether `Trials.expand` made a row per outcome, both with the source row's number.
    has_expanded_trials: bool = False
    # A resumed run keeps the rules that it was started with; see `RULES_VERSION`.
    rules_version: int = RULES_VERSION

    def __post_init__(self) -> None:
        for key in _NAME_LISTS:
            object.__setattr__(self, key, _normalize_names(getattr(self, key)))
        for key in ("weight", "offset", "group", "trials", "strata", "subpopulation"):
            if len(names := _normalize_names(getattr(self, key))) > 1:
                raise InputError(f"data.{key} takes one column, not {len(names)}.")
            object.__setattr__(self, key, names[0] if names else None)
        if not isinstance(self.reference or {}, Mapping):
            raise InputError(
                f"{Option('data.reference')} maps columns to levels, as in {{race: white}}."
            )
        reference = {str(name): level for name, level in (self.reference or {}).items()}
        object.__setattr__(self, "reference", reference)
        # A bare comma on the command line would start a sweep, so the marks have names too.
        marks = {"comma": ",", "point": ".", ",": ",", ".": ".", None: None}
        validate_choice("data.decimal", self.decimal, tuple(marks), "point or comma")
        object.__setattr__(self, "decimal", marks[self.decimal])
        validate_choice("data.dayfirst", self.dayfirst, (None, True, False), "true or false")
        validate_choice("data.ignore_case", self.ignore_case, (None, True, False), "true or false")
        weight_types = (None, "frequency", "sampling")
        validate_choice(
            str(Option("data.weight_type")), self.weight_type, weight_types, "frequency or sampling"
        )
        for key in "strata", "subpopulation":
            if getattr(self, key) and self.weight_type == "frequency":
                raise InputError(
                    f"data.{key} describes a survey, whose weights are sampling weights. Unset "
                    f"data.{key} or {Option('data.weight_type=frequency')}."
                )
        validate_choice(
            str(Option("data.missing")),
            self.missing,
            ("auto", "impute", "drop", "error", "multiple"),
        )
        if self.imputations is not None and not 2 <= self.imputations <= MAX_IMPUTATIONS:
            raise InputError(
                f"data.imputations must be from 2 to {MAX_IMPUTATIONS:,}, not {self.imputations}."
            )
        if self.missing_values is not None:
            object.__setattr__(self, "missing_values", _normalize_names(self.missing_values))
        validate_choice("features.scale", self.scale, ("auto", "standard", "minmax", "none"))
        degrees = range(1, MAX_DEGREE + 1)
        validate_choice("features.degree", self.degree, degrees, f"from 1 to {MAX_DEGREE}")
        object.__setattr__(self, "degree", int(self.degree))
        self._validate_vocabulary_options()

    def _validate_vocabulary_options(self) -> None:
        for key in ("ngrams", "char_ngrams"):
            object.__setattr__(self, key, _normalize_range(f"features.{key}", getattr(self, key)))
        if not (self.ngrams or self.char_ngrams):
            raise InputError(
                f"{Option('features.ngrams')} is empty, so {Option('features.char_ngrams')} needs "
                "a range, such as [2,4]."
            )
        if self.min_count is not None:
            if not (isinstance(self.min_count, int | np.integer) and self.min_count >= 1):
                raise InputError(
                    f"{Option('features.min_count')} must be a whole number, 1 or more, not "
                    f"{self.min_count!r}."
                )
            object.__setattr__(self, "min_count", int(self.min_count))
        if self.hash_bits is None:
            return
        key, bit_counts = str(Option("features.hash_bits")), range(1, MAX_HASH_BITS + 1)
        validate_choice(key, self.hash_bits, bit_counts, f"from 1 to {MAX_HASH_BITS}")
        object.__setattr__(self, "hash_bits", int(self.hash_bits))
        if self.formula or self.drop_reference:
            setting = Option("data.formula") if self.formula else "a fit without a penalty"
            raise InputError(
                f"{key} does not support {setting}. To pool rare levels instead, use "
                f"{Option('features.min_count')}."
            )

    @property
    def offset_setting(self) -> str | None:
        """The setting that gives the model an offset, for messages, or None."""
        if self.offset or not self.formula:
            return self.offset and "data.offset"
        from torchlogreg.features.formula.specification import parse_formula

        return "offset() in data.formula" if parse_formula(self.formula).has_offset else None


@dataclass(frozen=True)
class SplitOptions:
    """`test_size` is a fraction of all rows, and `validation_size` of the non-test rows."""

    test_size: float = 0.2
    stratify: bool = True
    split_seed: int = 0
    validation_size: float = 0.0
    # Whether the rows are in time order, so that the last ones are held out.
    ordered: bool = False
    # The column to sort by for `ordered`. None uses the file order.
    time: str | None = None

    def __post_init__(self) -> None:
        for key in ("test_size", "validation_size"):
            fraction = getattr(self, key)
            if not isinstance(fraction, int | float) or not 0 <= fraction < 1:
                raise InputError(
                    f"data.{key} is a share of the rows, at least 0 and below 1, not {fraction!r}."
                )
        if not isinstance(self.split_seed, int) or not 0 <= self.split_seed < 2**32:
            raise InputError(
                f"data.split_seed must be a whole number from 0 to {2**32 - 1}, "
                f"not {self.split_seed!r}."
            )
        validate_choice("data.stratify", self.stratify, (True, False), "true or false")


def _normalize_names(names: Any) -> tuple[str, ...]:
    if names is None or (isinstance(names, tuple) and not names):
        return ()
    if isinstance(names, (str, int, float)):
        return (str(names),)
    return tuple(dict.fromkeys(map(str, names)))


def _normalize_range(key: str, lengths: Any) -> tuple[int, ...]:
    match lengths:
        case None | []:
            return ()
        case [int() | np.integer() as shortest, int() | np.integer() as longest] if (
            1 <= int(shortest) <= int(longest) <= MAX_NGRAM_LENGTH
        ):
            return int(shortest), int(longest)
    raise InputError(
        f"{Option(key)} must be [shortest,longest] with lengths from 1 to {MAX_NGRAM_LENGTH}, "
        f"such as [1,2], not {lengths!r}."
    )
