"""The result of a pipeline run."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchlogreg.inference import Diagnosis, Inference, explain_missing_inference
from torchlogreg.matrix.design import Scaling
from torchlogreg.runtime.threads import isolate_torch_state

if TYPE_CHECKING:
    from pathlib import Path

    import pyarrow as pa

    from torchlogreg.model.heads import Head
    from torchlogreg.model.uncertainty import CoefficientCovariance
    from torchlogreg.pipeline.training_data import ModelSchema
    from torchlogreg.predictor import Predictor
    from torchlogreg.report.summary import Summary
    from torchlogreg.training.config import FitConfig
    from torchlogreg.training.fit import FitResult


@dataclass(frozen=True, repr=False, eq=False)
class RunResult:
    """The fitted model and its statistics. It holds no rows, so it is cheap to keep."""

    # With the selected penalty, and class weights by index.
    fit_config: FitConfig
    fit: FitResult
    schema: ModelSchema
    scaling: Scaling | None
    # What `RunConfig.search` returned.
    selection: Any = None
    diagnosis: Diagnosis | None = None
    inference: Inference | None = None
    # The model in the coefficient table's class order, if that is not `fit.head`.
    oriented: tuple[ModelSchema, Head] | None = None
    # The contents of metrics.json, after the evaluate stage.
    metrics: dict[str, Any] = field(default_factory=dict)
    output_directory: Path | None = None
    # The `cross_validation` and `bootstrap` sections of `metrics`.
    resampling: dict[str, Any] = field(default_factory=dict)
    # The confidence level of the intervals in `metrics`.
    level: float = 0.95

    def __repr__(self) -> str:
        location = f", in {self.output_directory}" if self.output_directory else ""
        return f"<RunResult: {self.fit.status}, {len(self.schema.terms):,} terms{location}>"

    @isolate_torch_state
    def _repr_html_(self) -> str:
        from torchlogreg.report.content import SPLITS, MetricsTable
        from torchlogreg.report.notebook import render_summary

        splits = {name: self.metrics[name] for name in SPLITS if name in self.metrics}
        scores = MetricsTable(splits, self.level, self.resampling) if splits else None
        return render_summary(self.summary(), repr(self)[1:-1], scores)

    @property
    def has_diverged(self) -> bool:
        return self.fit.status == "diverged"

    @property
    def inference_notes(self) -> list[str]:
        """Why the coefficient table has no p-values, if `fit_config` is the reason."""
        reason = explain_missing_inference(self.fit_config)
        return [reason] if reason and not self.has_diverged else []

    @cached_property
    def predictor(self) -> Predictor:
        probabilistic = self.fit_config.loss.probabilistic
        predictor = self.schema.build_predictor(self.fit.head, probabilistic, self.fit.column_means)
        predictor.covariance = self.centered_covariance
        return predictor

    @property
    def centered_covariance(self) -> CoefficientCovariance | None:
        """The covariance that the saved model holds, in the class order of `fit.head`."""
        covariance = self.inference.centered_covariance if self.inference else None
        if not (covariance and self.oriented and self.fit.head.family.is_shift_invariant):
            return covariance
        labels = list(self.oriented[0].labels)
        return covariance.reorder_classes([labels.index(label) for label in self.schema.labels])

    @property
    def coefficients(self) -> pa.Table:
        """The contents of coefficients.csv."""
        from torchlogreg.data.frames import as_table
        from torchlogreg.report.tables import build_coefficient_table

        schema, head = self.oriented or (self.schema, self.fit.head)
        scaling = self.scaling or Scaling.identity(len(schema.terms))
        columns = build_coefficient_table(
            head,
            schema.terms.names,
            schema.labels,
            scaling,
            self.fit_config.loss.probabilistic,
            self.inference,
        )
        return as_table(columns).columns

    @property
    def term_tests(self) -> pa.Table | None:
        """The contents of term_tests.csv. `summary()` has the other tables of an inference run."""
        return self.summary().term_tests

    @property
    def contrasts(self) -> pa.Table | None:
        """The contents of contrasts.csv."""
        return self.summary().contrasts

    @isolate_torch_state
    def summary(self) -> Summary:
        """Return the printable coefficient table, with standard errors where they are valid."""
        from torchlogreg.report.summary import Summary

        schema, head = self.oriented or (self.schema, self.fit.head)
        notes = [*(self.diagnosis.warnings if self.diagnosis else ()), *self.inference_notes]
        probabilistic = self.fit_config.loss.probabilistic
        return Summary(
            head, schema.terms.names, schema.labels, self.inference, notes, probabilistic
        )
