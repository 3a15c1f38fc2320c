"""Which variables get a marginal effect, and by which of two methods.

A variable with design columns of its own changes only those. One that enters splines, products or
the offset is moved by encoding the rows again, which is slower.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from torchlogreg.features.terms import Terms, Transform
from torchlogreg.formatting import format_list
from torchlogreg.inference.counterfactuals import Counterfactuals
from torchlogreg.inference.marginal_effects import MAX_COST, compute_marginal_effects
from torchlogreg.inference.related_terms import TermSample
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.matrix.dataset import Dataset


@dataclass(frozen=True)
class EffectPlan:
    design_terms: Terms
    # One term per number and level.
    terms: Terms
    # The design columns that change alone, and the index in `terms` of each.
    columns: np.ndarray
    targets: np.ndarray
    # The indexes in `terms` of the values and levels that are moved by encoding.
    moved: list[int]
    notes: list[str]

    @classmethod
    def from_source(cls, data: Dataset, terms: Terms, source: SourceRows) -> Self | None:
        """Return None if there are products whose factors cannot be moved. Collective."""
        derived = source.find_derived_variables(terms)
        if not derived <= source.variables.keys():
            return None
        effect_terms, targets, moved, notes = terms, np.arange(len(terms)), set(), []
        if derived:
            effect_terms, transforms = (
                source.list_variable_terms(),
                (Transform.IDENTITY, Transform.LEVEL),
            )
            indexes = {name: index for index, name in enumerate(effect_terms.names)}
            targets = np.array([indexes.get(name, -1) for name in terms.names])
            candidates = (j for j, name in enumerate(effect_terms.sources) if name in derived)
            moved = {j for j in candidates if effect_terms[j].transform in transforms}
        columns = np.flatnonzero(targets >= 0)
        products = TermSample.collect(data, terms).select_terms(columns).find_products()
        if names := format_list([terms.names[j] for j in products], 12):
            reason = "some are products or functions of the others, so none can change alone"
            notes.append(f"No marginal effects for {names}: {reason}.")
        if steps := source.find_step_variables():
            reason = "a comparison in the formula is a step, which has no slope"
            notes.append(f"No marginal effects for {format_list(sorted(steps))}: {reason}.")
        skipped = {*targets[products].tolist()}
        skipped |= {j for j in moved if effect_terms.sources[j] in steps}
        if skipped or moved:
            columns = columns[~np.isin(targets[columns], [*skipped, *moved])]
        return cls(terms, effect_terms, columns, targets[columns], sorted(moved - skipped), notes)

    def compute_effects(self, model: Counterfactuals, mask: np.ndarray) -> np.ndarray | None:
        """Return the effects and errors, 2 × probabilities × `terms`, or None above `MAX_COST`.

        `mask` marks the design columns whose coefficients are estimable. Collective.
        """
        likelihood = model.submodel.likelihood
        objective = likelihood.objective
        row_cells = objective.cells_per_pass + len(objective.rows) * objective.head.class_count**2
        if 2 * len(self.moved) * row_cells > MAX_COST:
            return None
        terms, is_valid = self.design_terms, mask[self.columns]
        direct = compute_marginal_effects(likelihood, terms, model.covariance, self.columns)
        if direct is None:
            return None
        values = np.full((2, len(direct[0]), len(self.terms)), np.nan)
        values[..., self.targets[is_valid]] = np.array(direct)[..., self.columns[is_valid]]
        effects = model.compute_effects(self.terms, self.moved)
        for index, effect in zip(self.moved, effects, strict=True):
            values[..., index] = model.compute_errors(effect)
        return values
