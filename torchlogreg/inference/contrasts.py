"""The contrasts between the levels of `report.exposure`: adjusted risks and odds ratios."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from torchlogreg.inference.counterfactuals import Counterfactuals, Linearization
from torchlogreg.inference.hypotheses import TermGroup
from torchlogreg.inference.results import Contrast, Estimates
from torchlogreg.inference.sampling import SamplingDesign
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.matrix.dataset import ArrayDataset

# The limit on exposure levels × combinations of the modifiers' values.
MAX_ODDS_RATIOS = 2000


@dataclass(frozen=True)
class ExposureContrasts:
    name: str
    # The reference first.
    levels: Sequence[Any]
    # The values of each variable that shares a term with the exposure.
    modifiers: dict[str, list[Any]]
    design_df: int | None
    confidence_level: float

    @classmethod
    def from_source(
        cls,
        exposure: str,
        source: SourceRows,
        groups: Sequence[TermGroup],
        design: SamplingDesign,
        confidence_level: float,
    ) -> "ExposureContrasts":
        """Collective."""
        name, counts_rows = source.resolve_exposure(exposure), design.weight_type == "frequency"
        names = [c for g in groups if name in g.source_columns for c in g.source_columns]
        values = {c: source.list_values(c, counts_rows) for c in dict.fromkeys([name, *names])}
        return cls(name, values.pop(name), values, design.design_df, confidence_level)

    @property
    def odds_ratio_count(self) -> int:
        return len(self.levels) * math.prod(map(len, self.modifiers.values()))

    def compute_risks(self, model: Counterfactuals, outputs: Sequence[Any]) -> Iterator[Contrast]:
        """Yield the risks, differences and ratios. `outputs` has an entry per probability."""
        risks = [model.compute_risks({self.name: level}) for level in self.levels]
        others = list(zip(self.levels[1:], risks[1:], strict=True))
        for level, risk in zip(self.levels, risks, strict=True):
            yield from self._build_rows("risk", level, (), model, risk, outputs)
        for level, risk in others:
            difference = risk.subtract(risks[0])
            yield from self._build_rows("risk_difference", level, (), model, difference, outputs)
        for level, risk in others:
            log_ratio = risk.compute_log().subtract(risks[0].compute_log())
            yield from self._build_rows("risk_ratio", level, (), model, log_ratio, outputs)

    def compute_odds_ratios(
        self, model: Counterfactuals, outputs: Sequence[Any], class_contrast: np.ndarray
    ) -> Iterator[Contrast]:
        """Yield the odds ratios of the outputs, which `class_contrast` makes from the logits."""
        from torchlogreg.features.table_dataset import draw_table_sample

        # With the exposure and its modifiers set, all rows have the same odds ratio.
        assert model.source.rows is not None
        row = ArrayDataset(*draw_table_sample(model.source.rows, 1), model.source.rows.class_count)
        is_compared = class_contrast.any(1)
        outputs = [output for output, flag in zip(outputs, is_compared, strict=True) if flag]
        for values in product(*self.modifiers.values()):
            setting = dict(zip(self.modifiers, values, strict=True))
            base, *logits = (
                model.compute_logits(row, setting | {self.name: level}) for level in self.levels
            )
            modifiers = tuple((name, _format_level(value)) for name, value in setting.items())
            for level, logit in zip(self.levels[1:], logits, strict=True):
                parts = (class_contrast[is_compared] @ part for part in logit.subtract(base))
                log_ratio = Linearization(*parts)
                yield from self._build_rows(
                    "odds_ratio", level, modifiers, model, log_ratio, outputs
                )

    def _build_rows(
        self,
        quantity: str,
        level: Any,
        modifiers: tuple[tuple[str, str], ...],
        model: Counterfactuals,
        estimates: Linearization,
        outputs: Sequence[int | None],
    ) -> Iterator[Contrast]:
        table = Estimates.from_errors(
            *model.compute_errors(estimates), self.design_df, self.confidence_level
        )
        bounded = np.array([table.estimate, table.ci_low, table.ci_high])
        with np.errstate(over="ignore"):
            value, low, high = np.exp(bounded) if quantity.endswith("ratio") else bounded
        p_value = table.p_value
        if quantity == "risk":
            low, high, p_value = low.clip(0, 1), high.clip(0, 1), p_value * np.nan
        rows = np.column_stack([value, table.std_error, low, high, p_value]).tolist()
        for output, row in zip(outputs, rows, strict=True):
            yield Contrast._make([quantity, _format_level(level), modifiers, *row, output])


def _format_level(value: str | float) -> str:
    return value or "(missing)" if isinstance(value, str) else f"{value:.7g}"
