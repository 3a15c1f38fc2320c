"""Coefficients as effects that are comparable across units.

A numeric term changes by about one standard deviation, and a level is compared with another level.
Terms are ranked by the standard deviation of their contribution to the logit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchlogreg.features.encoders import (
    BooleanEncoder,
    CategoryEncoder,
    ColumnEncoder,
    DateEncoder,
    TextEncoder,
)
from torchlogreg.formatting import format_list
from torchlogreg.report.content import ReportContent
from torchlogreg.report.formatting import format_text
from torchlogreg.report.spread import TermSpread
from torchlogreg.report.tables import get_weight_and_bias
from torchlogreg.report.variables import ReportVariable, list_variables

# Terms below this fraction of the most important word's importance are not shown.
_MIN_RELATIVE_IMPORTANCE = 0.1
_MAX_TEXT_COLUMNS = 4


@dataclass(frozen=True)
class Effect:
    """The change in one output's logit for `change` in `column`. Limits are NaN if unknown."""

    output: int
    column: str
    change: str
    value: float
    low: float
    high: float
    # The standard deviation of the term's contribution to the logit, over the training rows.
    importance: float


class EffectCalculator:
    """Ranks the terms of a fit, and states their effects in comparable units."""

    def __init__(self, content: ReportContent, spread: TermSpread) -> None:
        self.content, self.terms, self.spread = content, content.prepared.encoder.terms, spread
        self.weight = get_weight_and_bias(content.fit.head)[0]
        self._encoders = {item.name: item for item in content.prepared.encoder.column_encoders}
        self._texts = self._select_encoders(TextEncoder)
        self._categories = self._select_encoders(CategoryEncoder)
        self.family = content.fit.head.family
        reference = content.prepared.target.reference
        has_reference = self.family.is_shift_invariant and content.fit.strength == 0
        is_fixed = has_reference and not self.weight[reference].any()
        # The index of the reference class, if the fit has one.
        self.reference = reference if is_fixed else None
        self.labels = [format_text(label, 40) for label in content.prepared.target.labels]
        self.output_labels = self.family.name_outputs(self.labels)
        self.intercept_names = self.family.name_intercepts(content.prepared.target.labels)
        self.outputs = [k for k in range(len(self.weight)) if k != self.reference]
        is_centered = self.family.is_shift_invariant and self.reference is None
        self._origin = self.weight.mean(0) if is_centered else 0.0
        inestimable = content.inestimable_terms
        self._is_estimable = not inestimable or [n not in inestimable for n in self.terms.names]

    @cached_property
    def variables(self) -> list[ReportVariable]:
        return list_variables(self.content.prepared.encoder, self.content.exposure)

    def describe_outcome(self, output: int) -> str:
        """Return the outcome whose log-odds `output` models, as text."""
        label, target = self.output_labels[output], self.content.prepared.target
        if self.family.is_ordered:
            return f"{label} of {format_text(target.name, 40)}"
        if not target.multilabel:
            label = f"{format_text(target.name, 40)} = {label}"
        if self.reference is not None:
            return f"{label} against {self.labels[self.reference]}"
        return f"{label} against the average class" if self.family.is_shift_invariant else label

    def get_slopes(self, output: int) -> np.ndarray:
        return self.weight[output] - self._origin

    def find_strongest(self, output: int, count: int) -> list[Effect]:
        """Return up to `count` effects by importance, excluding words and negligible terms."""
        slopes = self.get_slopes(output)
        for encoder, terms in self._categories:
            if encoder.reference_index is None:
                slopes[terms] -= slopes[terms][encoder.frequencies.argmax()]
        for term, copies in self._copies.items():
            total = sum(slopes[j] * factor for j, factor in copies.items())
            slopes[list(copies)] = 0
            slopes[term] = total / copies[term]
        slopes[list(self.spread.products)] = 0
        importance = np.where(self._is_estimable, np.abs(slopes) * self.spread.deviation, 0)
        cutoff = _MIN_RELATIVE_IMPORTANCE * self._compute_text_importance(output).max(initial=0)
        importance[importance < cutoff] = 0
        for _, terms in self._texts:
            importance[terms] = 0
        sources, exposure = self.terms.sources, self.content.exposure
        if exposure:
            importance[(importance > 0) & [source == exposure for source in sources]] = np.inf
        # A column comes where its strongest term does, with its levels in order.
        by_source = defaultdict(list)
        for j in find_largest(importance, count):
            by_source[sources[j]].append(j)
        indexes = (j for group in by_source.values() for j in sorted(group))
        return [self._build_effect(output, j, slopes[j]) for j in indexes]

    def find_top_words(self, output: int, count: int) -> Iterator[tuple[str, list[dict]]]:
        """Yield each important text column's `count` most positive and most negative words."""
        importance = self._compute_text_importance(output)
        importance[importance < _MIN_RELATIVE_IMPORTANCE * importance.max(initial=0)] = 0
        for index in find_largest(importance, _MAX_TEXT_COLUMNS):
            encoder, columns = self._texts[index]
            slopes, words = self.get_slopes(output)[columns], encoder.vocabulary
            sides = find_largest(slopes, count), find_largest(-slopes, count)
            yield encoder.name, [{_format_token(words[j]): slopes[j] for j in top} for top in sides]

    @cached_property
    def _copies(self) -> dict[int, dict[int, float]]:
        """The sets of perfectly correlated terms, keyed by the term that shows their sum."""
        if self.content.inference:  # A sum has no interval, and true copies are collinear.
            return {}
        # The baseline level of a category has no effect of its own.
        baselines = {
            terms.start + int(encoder.frequencies.argmax())
            for encoder, terms in self._categories
            if encoder.reference_index is None
        }
        return {
            min(copies, key=lambda term: (term in baselines, term)): copies
            for copies in self.spread.copies
            if not baselines >= copies.keys()
        }

    def _compute_text_importance(self, output: int) -> np.ndarray:
        """Return the importance of each text column's most important word."""
        importance = np.abs(self.get_slopes(output) * self.spread.deviation)
        return np.array([importance[columns].max(initial=0) for _, columns in self._texts])

    def _select_encoders[E: ColumnEncoder](self, encoder_type: type[E]) -> list[tuple[E, slice]]:
        """Return the column encoders of `encoder_type`, each with its design columns."""
        return [
            (encoder, self.terms.level_columns[name])
            for name, encoder in self._encoders.items()
            if isinstance(encoder, encoder_type) and name in self.terms.level_columns
        ]

    def _build_effect(self, output: int, term: int, slope: float) -> Effect:
        step, column, change = self._describe_step(term)
        others = dict.fromkeys(self.terms.sources[j] for j in self._copies.get(term, ()))
        others.pop(self.terms.sources[term], None)
        if others:
            names = format_list([format_text(name, 30) for name in others], 2)
            change += f" (with the matching change in {names})"
        low = high = math.nan
        if inference := self.content.inference:
            index = output, len(self.intercept_names) + term
            low, high = inference.ci_low[index], inference.ci_high[index]
        values = step * slope, step * low, step * high, abs(slope) * self.spread.deviation[term]
        return Effect(output, format_text(column, 60), change, *map(float, values))

    def _describe_step(self, term: int) -> tuple[float, str, str]:
        """Return the size of the change in `term`, its column's name, and its description."""
        name, source = self.terms.names[term], self.terms.sources[term]
        for category, terms in self._categories:
            if terms.start <= term < terms.stop:
                return 1, source, _describe_level_change(category, term - terms.start)
        encoder = self._encoders.get(source)
        if self.terms[term].is_missing_indicator:
            return 1, source, "missing rather than average"
        if self.spread.binary[term]:
            is_boolean = isinstance(encoder, BooleanEncoder)
            return 1, name, "true rather than false" if is_boolean else "1 rather than 0"
        step = self.content.unit_increments.get(name) or float(f"{self.spread.deviation[term]:.2g}")
        amount = f"{step:,.0f}" if 100 <= step < 1e12 else f"{step:g}"
        direction = "days later" if isinstance(encoder, DateEncoder) else "higher"
        return step, name, f"{amount} {direction}"


def find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indexes of up to `count` positive `values`, largest first."""
    top = np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))
    top = np.sort(top[values[top] > 0])
    return top[np.argsort(-values[top], kind="stable")]


def _format_token(token: str) -> str:
    return f"any {len(token)}-digit number" if set(token) == {"#"} else format_text(token, 30)


def _describe_level_change(encoder: CategoryEncoder, offset: int) -> str:
    if (baseline := encoder.reference_index) is None:
        indexes = offset, int(encoder.frequencies.argmax())
    else:
        indexes = offset + (offset >= baseline), baseline
    return " rather than ".join(format_text(encoder.levels[k] or "missing", 40) for k in indexes)
