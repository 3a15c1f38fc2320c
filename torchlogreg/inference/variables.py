"""The results by variable and not by coefficient: tests, effects, contrasts and diagnostics."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchlogreg.features.terms import Terms
from torchlogreg.formatting import format_list
from torchlogreg.inference import diagnostics
from torchlogreg.inference.contrasts import MAX_ODDS_RATIOS, ExposureContrasts
from torchlogreg.inference.counterfactuals import Counterfactuals
from torchlogreg.inference.effect_table import EffectPlan
from torchlogreg.inference.hypotheses import TermGroup, group_terms, list_hypotheses
from torchlogreg.inference.options import InferenceMethod, InferenceOptions, choose_term_tests
from torchlogreg.inference.proportional_odds import compute_brant_test
from torchlogreg.inference.results import (
    Contrast,
    Diagnostics,
    Estimates,
    Inference,
    MarginalEffects,
    TermTest,
)
from torchlogreg.inference.sampling import SamplingDesign
from torchlogreg.inference.separation.detection import Submodel
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.inference.term_tests import TermTester
from torchlogreg.matrix.dataset import Dataset
from torchlogreg.training.problem import Problem


class EstimatedSubmodel(NamedTuple):
    submodel: Submodel
    # Of the solver's parameters, and of the reported coefficients.
    covariance: np.ndarray
    raw_covariance: np.ndarray
    # The matrix from the outputs' logits to the reported log-odds.
    class_contrast: np.ndarray
    # A mask of the design columns whose coefficients are estimable.
    is_estimable: np.ndarray

    @property
    def output(self) -> int | None:
        """The index of the class or label, if each has a binary model of its own."""
        return self.submodel.outputs.start


@dataclass
class VariableAnalysis:
    """All methods are collective."""

    data: Dataset
    problem: Problem
    terms: Terms
    source: SourceRows
    options: InferenceOptions
    design: SamplingDesign
    notes: list[str] = field(default_factory=list)

    def extend_table(
        self, table: Inference, method: InferenceMethod, submodels: list[EstimatedSubmodel]
    ) -> Inference:
        effects = self._compute_effects(submodels)
        test_name, term_tests = self._run_term_tests(method, submodels)
        contrasts, found = self._compute_contrasts(submodels), self._compute_diagnostics(submodels)
        statistics: dict[str, Any] = {
            "term_tests": test_name,
            "events_per_parameter": found.events_per_parameter,
        }
        if self.problem.objective.family.is_ordered:
            arguments = self.design, self.terms, self._groups, self.notes
            likelihood = submodels[0].submodel.likelihood
            statistics["proportional_odds"] = compute_brant_test(likelihood, *arguments)
        notes = [*table.notes, *self.notes]
        if exposure := self.options.exposure:
            statistics["exposure"] = self.source.resolve_exposure(exposure)
        return replace(
            table,
            marginal_effects=effects,
            term_tests=tuple(term_tests),
            contrasts=tuple(contrasts),
            diagnostics=found,
            statistics=table.statistics | statistics | {"notes": notes},
            notes=tuple(notes),
        )

    @cached_property
    def _groups(self) -> list[TermGroup]:
        return group_terms(self.terms, self.source.formula)

    @property
    def _reason_without_risks(self) -> str:
        if self.design.matched_sets:
            return "a conditional model estimates no risks"
        return "class weights shift the probabilities" if self.design.has_class_weights else ""

    def _run_term_tests(
        self, method: InferenceMethod, submodels: list[EstimatedSubmodel]
    ) -> tuple[str, list[TermTest]]:
        hypotheses, tests = list_hypotheses(self._groups, self.source.formula), []
        objective = submodels[0].submodel.likelihood.objective
        refit_count = len(hypotheses) * len(submodels)
        name, notes = choose_term_tests(self.options.term_tests, method, objective, refit_count)
        self.notes += notes
        for item in submodels:
            tester = TermTester(item.submodel, item.covariance if name == "wald" else None)
            tests += tester.run_tests(hypotheses, self.design.design_df, item.output)
        return name, tests

    def _compute_effects(self, submodels: list[EstimatedSubmodel]) -> MarginalEffects | None:
        if reason := self._reason_without_risks:
            return self._omit_effects(reason)
        if not (plan := EffectPlan.from_source(self.data, self.terms, self.source)):
            return self._omit_effects(
                "a column cannot change while its powers and products stay fixed"
            )
        head = self.problem.objective.head
        # The effects, then their standard errors.
        values = np.full(
            (2, head.class_count if head.out_features > 1 else 1, len(plan.terms)), np.nan
        )
        for item in submodels:
            model = Counterfactuals(self.source, item.submodel, item.covariance)
            if (effects := plan.compute_effects(model, item.is_estimable)) is None:
                return self._omit_effects("too many rows, classes and terms at once")
            values[:, item.submodel.outputs] = effects
        self.notes += plan.notes
        level = self.options.confidence_level
        estimates = Estimates.from_errors(values[0], values[1], self.design.design_df, level)
        return MarginalEffects(**vars(estimates), terms=plan.terms)

    def _omit_effects(self, reason: str) -> Any:
        self.notes.append(f"No marginal effects: {reason}.")

    def _compute_contrasts(self, submodels: list[EstimatedSubmodel]) -> list[Contrast]:
        if (name := self.options.exposure) is None:
            return []
        exposure = ExposureContrasts.from_source(
            name, self.source, self._groups, self.design, self.options.confidence_level
        )
        if reason := self._reason_without_risks:
            self.notes.append(f"No adjusted risks: {reason}.")
        if has_too_many := exposure.odds_ratio_count > MAX_ODDS_RATIOS:
            self.notes.append(
                f"No odds ratios for the exposure: with {format_list(list(exposure.modifiers))} it "
                f"has {exposure.odds_ratio_count:,} combinations; the limit is {MAX_ODDS_RATIOS:,}."
            )
        contrasts: list[Contrast] = []
        for item in submodels:
            model = Counterfactuals(self.source, item.submodel, item.covariance)
            head, single = item.submodel.likelihood.objective.head, [item.output]
            classes = range(head.class_count) if head.out_features > 1 else single
            if not reason:
                contrasts += exposure.compute_risks(model, classes)
            if not has_too_many:
                outputs = classes if len(item.class_contrast) > 1 else single
                contrasts += exposure.compute_odds_ratios(model, outputs, item.class_contrast)
        return contrasts

    def _compute_diagnostics(self, submodels: list[EstimatedSubmodel]) -> Diagnostics:
        inflation, influence, slope_count = [], [], 0
        weighting, likelihood = self.problem.weighting, submodels[0].submodel.likelihood
        cost = len(submodels) * len(likelihood.rows) * likelihood.theta.numel() ** 2
        finds_rows = self.options.influence and cost <= diagnostics.MAX_INFLUENCE_COST
        # The rows of a matched set have no likelihood terms of their own.
        finds_rows &= not self.design.matched_sets
        row_indexes = None
        if finds_rows and not weighting.all_positive:
            weights = self.data.partitions.map(weighting.compute_row_weights)
            row_indexes = np.flatnonzero(weights.gather_vector(np.asarray))
        for item in submodels:
            submodel, likelihood = item.submodel, item.submodel.likelihood
            factors = [*diagnostics.compute_variance_inflation(submodel, self._groups, item.output)]
            inflation += factors
            slope_count = max(slope_count, sum(factor.df for factor in factors))
            if finds_rows:
                influence += diagnostics.find_influential_rows(
                    likelihood, self.source, self.design.observations, row_indexes, item.output
                )
        counts_rows = self.design.weight_type == "frequency"
        events = diagnostics.count_events(self.data, self.problem.objective.family, counts_rows)
        if sets := self.design.matched_sets:  # Only the informative groups count.
            weight = self.data.sample_rows.weight if counts_rows else None
            events = (
                np.bincount(sets.is_event, None if weight is None else weight[sets.order])
                .min()
                .item()
            )
        ratio = events / slope_count if slope_count else None
        return Diagnostics(ratio, tuple(inflation), tuple(influence))
