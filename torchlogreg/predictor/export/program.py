"""Translates a fitted model, from its column encoders to its decision rule, into a `Program`."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.column import parse_missing_numbers
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import (
    BooleanEncoder,
    CategoryEncoder,
    ColumnEncoder,
    DateEncoder,
    NumberEncoder,
)
from torchlogreg.features.encoders.scalar import ScalarEncoder
from torchlogreg.features.parsing.keys import BOOLEAN_WORDS
from torchlogreg.formatting import quote_value
from torchlogreg.model.array_head import ArrayHead
from torchlogreg.predictor.export.expressions import (
    Expression,
    Linear,
    Program,
    call,
    look_up,
    require_finite,
)
from torchlogreg.predictor.export.formulas import FormulaTranslator
from torchlogreg.predictor.export.levels import LevelRules
from torchlogreg.predictor.predictor import Predictor

MAX_TERM_COUNT = 20_000


class CellReader(Protocol):
    """Builds the expressions that read a source column, which depend on the format's types."""

    def read_number(self, encoder: NumberEncoder) -> Expression:
        """Return the cell's value: null if it is missing, and `invalid` if it is unreadable."""

    def read_date(self, encoder: DateEncoder) -> Expression:
        """Return days since 1970, as `read_number` returns a number."""

    def read_level(self, rules: LevelRules) -> Expression:
        """Return the index that `rules` gives the cell."""


def build_program(predictor: Predictor, reader: CellReader) -> Program:
    """Return the whole of `predictor`, or raise InputError for columns that cannot be exported."""
    _check_columns(predictor.encoder)
    encoding, head = _Encoding(predictor.encoder, reader), predictor.array_head
    logits = encoding.build_logits(*predictor.get_weight_and_bias())
    probabilities, labels = _build_probabilities(head, logits), predictor.target.labels
    decisions = _build_decisions(head, logits, probabilities)
    texts = list(map(str, labels))
    if head.multilabel:
        prediction = _join_labels(texts, decisions)
    else:
        prediction = look_up(decisions[0], dict(enumerate(texts)), None)
    probabilities = probabilities if predictor.probabilistic else []
    input_names = list(encoding.input_names)
    return Program(input_names, list(labels), probabilities, prediction, decisions, head.multilabel)


def _check_columns(encoder: Encoder) -> None:
    reasons = {c.name: reason for c in encoder.column_encoders if (reason := _find_obstacle(c))}
    if reasons:
        listed = [f"{quote_value(name)} ({reason})" for name, reason in reasons.items()]
        raise InputError(
            f"These columns cannot be exported exactly: {', '.join(listed[:10])}"
            f"{', ...' * (len(listed) > 10)}. Train with them in data.drop, or score with "
            "torchlogreg predict or load()."
        )
    categories = (c for c in encoder.column_encoders if isinstance(c, CategoryEncoder))
    spans = (encoder.terms.level_columns.get(c.name, slice(0, 0)) for c in categories)
    if (term_count := encoder.width - sum(s.stop - s.start for s in spans)) > MAX_TERM_COUNT:
        raise InputError(
            f"The model has {term_count:,} terms besides its categories' levels, and an export "
            f"takes up to {MAX_TERM_COUNT:,}. Score with torchlogreg predict or load()."
        )


def _find_obstacle(encoder: ColumnEncoder) -> str | None:
    if isinstance(encoder, NumberEncoder) and encoder.bounds:
        return f"censored numbers such as {encoder.bounds[0].label}"
    is_supported = type(encoder) in (NumberEncoder, BooleanEncoder, DateEncoder, CategoryEncoder)
    return None if is_supported else encoder.type_name


class _Encoding:
    """The expressions of an encoder's design columns."""

    def __init__(self, encoder: Encoder, reader: CellReader) -> None:
        self.encoder, self.reader = encoder, reader
        self.input_names: dict[str, None] = {}
        # By column name: a scalar that is null if missing, and the same after imputation.
        self.raw_values: dict[str, Expression] = {}
        self.values: dict[str, Expression] = {}
        self.categories: dict[str, tuple[CategoryEncoder, Expression]] = {}
        if matrix := encoder.matrix_encoder:
            means = [None] * matrix.width if matrix.means is None else matrix.means.tolist()
            for name, mean in zip(matrix.names, means, strict=True):
                self.values[name] = self._read_scalar(NumberEncoder(name), mean)
        for column in encoder.column_encoders:
            if isinstance(column, CategoryEncoder):
                self.categories[column.name] = column, self._read_category(column)
            elif isinstance(column, ScalarEncoder):
                mean = None if encoder.reject_missing else column.mean
                self.values[column.name] = self._read_scalar(column, mean)

    def _read_scalar(self, encoder: ScalarEncoder, fill_value: float | None) -> Expression:
        """Return the value, with `fill_value` for a missing cell. With None, that is invalid."""
        self.input_names[name := encoder.name] = None
        if isinstance(encoder, NumberEncoder):
            value = self.reader.read_number(encoder)
            if numbers := parse_missing_numbers(encoder.missing_values):
                value = look_up(value, dict.fromkeys(numbers), value)
        elif isinstance(encoder, DateEncoder):
            value = self.reader.read_date(encoder)
        else:
            indexes = {word: int(flag) for word, flag in BOOLEAN_WORDS.items()} | {"": 2}
            index = self.reader.read_level(LevelRules(name, indexes, 2, encoder.missing_values))
            value = look_up(index, {0: 0.0, 1: 1.0}, None)
        self.raw_values[name] = value
        if fill_value is None:
            return self._reject_missing(name)
        return call("coalesce", value, float(fill_value))

    def _reject_missing(self, name: str) -> Expression:
        error = call("invalid", data=f"Column {name!r} is missing, which this model rejects.")
        return call("case", call("is_null", self.raw_values[name]), error, self.raw_values[name])

    def _read_category(self, encoder: CategoryEncoder) -> Expression:
        """Return a level's index. After the levels come an unseen cell and a rejected one."""
        self.input_names[encoder.name] = None
        level_count = len(encoder.levels)
        unseen_index = level_count if encoder.pooled_index is None else encoder.pooled_index
        indexes = {"": unseen_index} | encoder.get_level_indexes()
        if self.encoder.reject_missing:
            indexes[""] = level_count + 1
        matching = encoder.missing_values, encoder.matcher, encoder.levels
        return self.reader.read_level(LevelRules(encoder.name, indexes, unseen_index, *matching))

    def build_logits(self, weight: np.ndarray, bias: np.ndarray) -> list[Expression]:
        """Return the logits, each null unless it is finite."""
        features = dict(self._iterate_features())
        tables = [self._build_table(column, weight) for column, _ in self.categories.values()]
        indexes = [index for _, index in self.categories.values()]
        data = Linear(weight[:, list(features)], tables)
        linear = call("linear", *features.values(), *indexes, data=data)
        offsets = self._list_offsets()
        products = [call("element", linear, data=k) for k in range(len(weight))]
        scores = [require_finite(call("+", s, *offsets) if offsets else s) for s in products]
        # An ordinal model has one score, and a bias per cutpoint.
        return [call("+", scores[k % len(scores)], b) for k, b in enumerate(bias.tolist())]

    def _iterate_features(self) -> Iterator[tuple[int, Expression]]:
        """Yield the index and the expression of each design column, except a category's levels."""
        encoder, terms = self.encoder, self.encoder.terms
        level_spans = [terms.level_columns.get(name, slice(0, 0)) for name in self.categories]
        is_level = np.zeros(encoder.width, bool)
        for span in level_spans:
            is_level[span] = True
        factors = encoder.polynomial.factors if encoder.polynomial else []
        products = dict(enumerate(factors, encoder.dense_width - len(factors)))
        expressions = encoder.formula.list_expressions() if encoder.formula else []
        translator = FormulaTranslator(self.values, self.categories)
        for index in np.flatnonzero(~is_level).tolist():
            if expressions and (expression := expressions[index]):
                yield index, translator.translate(expression)
            elif index in products:
                yield index, call("*", *(self.values[terms.sources[j]] for j in products[index]))
            elif terms[index].is_missing_indicator:
                is_missing = call("is_null", self.raw_values[terms.sources[index]])
                yield index, call("case", is_missing, 1.0, 0.0)
            else:
                yield index, self.values[terms.sources[index]]

    def _build_table(self, encoder: CategoryEncoder, weight: np.ndarray) -> np.ndarray:
        """Return the addend to each output for each index of `_read_category`."""
        table = np.zeros((len(encoder.levels), len(weight)))
        if span := self.encoder.terms.level_columns.get(encoder.name):
            table[np.arange(len(table)) != encoder.reference_index] = weight[:, span].T
        rejected = np.full((int(self.encoder.reject_missing), len(weight)), math.inf)
        return np.vstack([table, encoder.frequencies @ table, rejected])

    def _list_offsets(self) -> list[Expression]:
        name, decimal = self.encoder.offset_column, self.encoder.offset_decimal
        offsets = [] if name is None else [self._read_scalar(NumberEncoder(name, decimal), None)]
        if self.encoder.formula and (expression := self.encoder.formula.offset):
            values = {name: self._reject_missing(name) for name in self.raw_values}
            offsets.append(FormulaTranslator(values, self.categories).translate(expression))
        return offsets


def _build_probabilities(head: ArrayHead, logits: list[Expression]) -> list[Expression]:
    """Return `Family.compute_probabilities` as expressions."""
    if head.family.is_shift_invariant:
        return _apply_softmax(logits)
    events = [_apply_complement(call("-", 0.0, logit)) for logit in logits]
    if head.multilabel:
        return events
    complements = [_apply_complement(logit) for logit in logits]
    if head.family.is_ordered:
        assert head.bias is not None
        factors = (-np.expm1(np.diff(head.bias))).tolist()
        inner = (call("*", *f) for f in zip(events, complements[1:], factors, strict=False))
        return [complements[0], *inner, events[-1]]
    if len(logits) == 1:
        return [complements[0], events[0]]
    return _apply_softmax([_apply_log_sigmoid(logit) for logit in logits])


def _apply_complement(logit: Expression) -> Expression:
    """Return `1 - sigmoid(logit)`, without cancellation."""
    return call("/", 1.0, call("+", 1.0, call("exp", logit)))


def _apply_log_sigmoid(logit: Expression) -> Expression:
    magnitude = call("abs", logit)
    correction = call("log", call("+", 1.0, call("exp", call("-", 0.0, magnitude))))
    return call("-", call("/", call("-", logit, magnitude), 2.0), correction)


def _apply_softmax(logits: list[Expression]) -> list[Expression]:
    maximum = call("max", *logits)
    powers = [call("exp", call("-", logit, maximum)) for logit in logits]
    total = call("+", *powers)
    return [call("/", power, total) for power in powers]


def _build_decisions(
    head: ArrayHead, logits: list[Expression], probabilities: list[Expression]
) -> list[Expression]:
    """Return `ArrayHead.predict_from_logits` as expressions."""
    if not head.family.is_ordered and (head.multilabel or len(logits) == 1):
        cutoff = head.logit_threshold
        return [
            call("case", call(">", logit, cutoff), 1, call("<=", logit, cutoff), 0, None)
            for logit in logits
        ]
    # Probabilities near 1 can tie by rounding, where the logits differ.
    scores = probabilities if head.family.is_ordered else logits
    maximum = call("max", *scores)
    return [_find_first([call("==", score, maximum) for score in scores])]


def _find_first(conditions: list[Expression]) -> Expression:
    """Return the index of the first of `conditions` that holds, or null."""
    return call(
        "case", *chain.from_iterable((c, index) for index, c in enumerate(conditions)), None
    )


def _join_labels(labels: list[str], decisions: list[Expression]) -> Expression:
    """Return the labels whose decision is 1, joined as in `a|c`."""
    first_index = _find_first([call("==", decision, 1) for decision in decisions])
    pieces = (
        call(
            "case", call("==", first_index, index), label, call("==", decision, 1), f"|{label}", ""
        )
        for index, (label, decision) in enumerate(zip(labels, decisions, strict=True))
    )
    return call("case", call("is_null", decisions[0]), None, call("concat", *pieces))
