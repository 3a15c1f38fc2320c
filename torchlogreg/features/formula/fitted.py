"""A formula's terms with their learned bases and contrast coding, as a model file stores them."""

from dataclasses import dataclass
from functools import cached_property

from torchlogreg.features.formula.expressions import Expression, iterate_inputs


@dataclass(frozen=True)
class NumericFactor:
    """A number, a condition or a basis, with one expression per column."""

    name: str
    expressions: tuple[Expression, ...]
    column_names: tuple[str, ...]
    # For a basis, the combination of its columns that is linear in its argument; else empty.
    linear_weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        width = len(self.expressions)
        if not 0 < width == len(self.column_names) or len(self.linear_weights) not in (0, width):
            raise ValueError(f"factor {self.name!r:.60} needs a name and a weight per expression")

    @cached_property
    def source_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in iterate_inputs(self.expressions[0])))


@dataclass(frozen=True)
class ColumnFactor:
    """A category or a text. In an interaction, the level at `reference_index` has no column."""

    name: str
    column: str
    reference_index: int | None = None

    @property
    def source_columns(self) -> tuple[str, ...]:
        return (self.column,)


type Factor = NumericFactor | ColumnFactor


@dataclass(frozen=True)
class FormulaTerm:
    """All products of one column from each of `factors`. The first factor varies fastest."""

    factors: tuple[Factor, ...]

    @property
    def factor_names(self) -> tuple[str, ...]:
        return tuple(factor.name for factor in self.factors)

    @cached_property
    def name(self) -> str:
        return ":".join(self.factor_names)

    @cached_property
    def source_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for f in self.factors for name in f.source_columns))

    @property
    def numeric_factors(self) -> list[NumericFactor]:
        return [factor for factor in self.factors if isinstance(factor, NumericFactor)]

    @property
    def is_spline(self) -> bool:
        return any(factor.linear_weights for factor in self.numeric_factors)


@dataclass(frozen=True)
class FittedFormula:
    text: str
    terms: list[FormulaTerm]
    # The sum of the `offset()` terms.
    offset: NumericFactor | None
