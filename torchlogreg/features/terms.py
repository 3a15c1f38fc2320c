"""Model terms: the source, transform, level and name of each column of a design matrix.

Display names are formatted here and never parsed. Levels, tokens and matrix columns are stored as
runs that create a `Term` on request, so a million of them cost no object per column.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate, chain, product
from math import prod


class Transform(Enum):
    """The function that computes a term's design columns from its source columns."""

    IDENTITY = auto()
    # Indicators of a category level, of a missing number, and of a censoring bound such as <5.
    LEVEL = auto()
    MISSING = auto()
    BOUND = auto()
    # The TF-IDF weight of a token.
    TOKEN = auto()
    # The indicator of a hash bucket.
    BUCKET = auto()
    # A product or power of numeric columns.
    PRODUCT = auto()
    # A formula's function, spline or interaction.
    FORMULA = auto()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """Rebuild a member from its value. skops calls this method, and not `__reduce_ex__`."""
        return type(self), (self.value,)


@dataclass(frozen=True)
class Term:
    """One transform of one or more source columns, which fills one or more design columns."""

    name: str
    source_columns: tuple[str, ...]
    transform: Transform = Transform.IDENTITY
    # The category level ("" for missing), bound label or token; None for other transforms.
    level: str | None = None
    # The design columns. `Terms` shifts them to the term's position.
    column_indexes: range = range(1)
    # The label of the formula's term that this belongs to, such as `ns(age, 3)` or `smoke:race`.
    formula_term: str | None = None

    @classmethod
    def from_factors(cls, factors: Sequence[str]) -> "Term":
        """Return the product of the source columns `factors`; a repeated factor is a power."""
        powers = Counter(factors)
        names = (name if power == 1 else f"{name}^{power}" for name, power in powers.items())
        return cls("*".join(names), tuple(powers), Transform.PRODUCT)

    @classmethod
    def for_missing_values(cls, source: str) -> "Term":
        return cls(f"{source}[missing]", (source,), Transform.MISSING, "")

    @property
    def width(self) -> int:
        return len(self.column_indexes)

    @property
    def source(self) -> str:
        """The source column, or `a*b` for a term of several."""
        return "*".join(self.source_columns)

    @property
    def is_missing_indicator(self) -> bool:
        return self.level == ""

    def list_names(self) -> list[str]:
        """Return a name per design column, numbered from 1 if there are several."""
        if self.width == 1:
            return [self.name]
        return [f"{self.name}[{index + 1}]" for index in range(self.width)]


@dataclass(frozen=True)
class LevelTerms:
    """A run of terms named `source[level]`, one design column each."""

    source: str
    transform: Transform
    levels: Sequence[str]
    formula_term: str | None = None

    @property
    def width(self) -> int:
        return len(self.levels)

    def build_term(self, offset: int) -> Term:
        level = self.levels[offset]
        (name,) = replace(self, levels=[level]).list_names()
        return Term(name, (self.source,), self.transform, level, formula_term=self.formula_term)

    def list_names(self) -> list[str]:
        return [f"{self.source}[{level or '(missing)'}]" for level in self.levels]


@dataclass(frozen=True)
class MatrixTerms:
    """A run of identity terms: the columns `indexes` of a numeric matrix."""

    indexes: Sequence[int]
    # The names of all columns of the matrix. Without them, column 0 is named `x{first_number}`.
    column_names: Sequence[str] | None = None
    first_number: int = 1

    @property
    def width(self) -> int:
        return len(self.indexes)

    def build_term(self, offset: int) -> Term:
        (name,) = replace(self, indexes=[self.indexes[offset]]).list_names()
        return Term(name, (name,))

    def list_names(self) -> list[str]:
        if self.column_names:
            return [self.column_names[index] for index in self.indexes]
        return [f"x{index + self.first_number}" for index in self.indexes]


@dataclass(frozen=True)
class ProductTerms:
    """A run of a formula's terms: each product of one column per factor, the first fastest."""

    formula_term: str
    source_columns: tuple[str, ...]
    # The column names of each factor.
    factor_columns: Sequence[Sequence[str]]

    @property
    def width(self) -> int:
        return prod(map(len, self.factor_columns))

    @property
    def source(self) -> str:
        return "*".join(self.source_columns)

    def build_term(self, offset: int) -> Term:
        parts = []
        for names in self.factor_columns:
            offset, index = divmod(offset, len(names))
            parts.append(names[index])
        name = ":".join(parts)
        return Term(name, self.source_columns, Transform.FORMULA, formula_term=self.formula_term)

    def list_names(self) -> list[str]:
        return [":".join(parts[::-1]) for parts in product(*self.factor_columns[::-1])]


TermRun = Term | LevelTerms | MatrixTerms | ProductTerms


class Terms:
    """The terms of a design in column order. Its length and indexes count design columns."""

    def __init__(self, *runs: TermRun) -> None:
        self.runs = runs
        self._starts = list(accumulate((run.width for run in runs), initial=0))

    @classmethod
    def from_names(cls, names: Sequence[str]) -> "Terms":
        """Return an identity term for each of the source columns `names`."""
        return cls(MatrixTerms(range(len(names)), names))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, column_index: int) -> Term:
        """Return the term that fills the design column `column_index`."""
        if not 0 <= column_index < len(self):
            raise IndexError(f"column {column_index} is not in a design of width {len(self)}")
        run_index = bisect_right(self._starts, column_index) - 1
        run, start = self.runs[run_index], self._starts[run_index]
        if isinstance(run, Term):
            return replace(run, column_indexes=range(start, start + run.width))
        term = run.build_term(column_index - start)
        return replace(term, column_indexes=range(column_index, column_index + 1))

    @cached_property
    def names(self) -> list[str]:
        """The display name of each design column."""
        return list(chain.from_iterable(run.list_names() for run in self.runs))

    @cached_property
    def sources(self) -> list[str]:
        """The `Term.source` of each design column."""
        sources: list[str] = []
        for run, columns in self._enumerate_runs():
            if isinstance(run, MatrixTerms):
                sources += self.names[columns]
            else:
                sources += [run.source] * run.width
        return sources

    @property
    def has_products(self) -> bool:
        return any(
            isinstance(run, ProductTerms)
            or (isinstance(run, Term) and run.transform is Transform.PRODUCT)
            for run in self.runs
        )

    @cached_property
    def value_columns(self) -> dict[str, int]:
        """The design column of each source column's identity term, matrix columns excepted."""
        return {
            run.source: columns.start
            for run, columns in self._enumerate_runs()
            if isinstance(run, Term) and run.transform is Transform.IDENTITY
        }

    @cached_property
    def level_columns(self) -> dict[str, slice]:
        """The design columns of each source column's terms that have a `level`."""
        slices: dict[str, slice] = {}
        for run, columns in self._enumerate_runs():
            if isinstance(run, LevelTerms) or (isinstance(run, Term) and run.level is not None):
                slices[run.source] = slice(slices.get(run.source, columns).start, columns.stop)
        return slices

    @cached_property
    def formula_columns(self) -> dict[str, range]:
        """The design columns of each `Term.formula_term`."""
        return {
            name: range(columns.start, columns.stop)
            for run, columns in self._enumerate_runs()
            if (name := getattr(run, "formula_term", None))
        }

    def _enumerate_runs(self) -> Iterator[tuple[TermRun, slice]]:
        return zip(self.runs, map(slice, self._starts, self._starts[1:]), strict=True)
