"""The text of a run's report that the terminal and the HTML page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from torchlogreg.formatting import format_count
from torchlogreg.metrics.evaluation import Metrics
from torchlogreg.metrics.intervals import Sampling
from torchlogreg.model.array_head import get_threshold
from torchlogreg.report.formatting import (
    CALIBRATION_NAMES,
    METRIC_NAMES,
    format_confidence_level,
    format_metric,
    format_status,
    format_text,
)

if TYPE_CHECKING:
    from torchlogreg.features.prepare import PreparedData
    from torchlogreg.features.type_inference.column_types import ColumnDecision
    from torchlogreg.inference import Diagnosis, Inference
    from torchlogreg.selection.result import Selection
    from torchlogreg.training.fit import FitResult

SPLITS = ("train", "validation", "test")
MAX_LABELS = 10
DECISION_HEADINGS = ("column", "used as", "detail", "override with")
BASELINE_NOTE = "The baseline uses no features: it predicts the majority class."
# Listed first if the majority class has at least `_IMBALANCED_SHARE` of the rows.
IMBALANCED_METRICS = ("roc_auc", "calibration_error", "average_precision", "log_loss")
_IMBALANCED_SHARE = 0.8

_RESAMPLING_HEADINGS = {"cross_validation": "cross-validated", "bootstrap": "corrected"}
_RESAMPLING_NOTES = {
    "cross_validation": "Cross-validated: the mean of {folds:,} folds of the training rows.",
    "bootstrap": "Corrected: the training score less its optimism in {resamples:,} resamples.",
}

_STATUS_DETAILS = {
    "not converged": ": reached the limit",
    "stopped early": " on the validation rows",
    "separated": ": no finite fit exists; stopped",
}
_STATUS_COLOURS = {"diverged": "red", "separated": "yellow"}


@dataclass(frozen=True)
class ReportContent:
    """A finished fit, with everything that its report is made from."""

    prepared: PreparedData
    fit: FitResult
    # False for the hinge loss, whose coefficients are not log-odds.
    probabilistic: bool = True
    description: str = ""
    diagnosis: Diagnosis | None = None
    inference: Inference | None = None
    selection: Selection | None = None
    # Printed under the coefficients.
    notes: Sequence[str] = ()
    # The section of metrics.json on the model that `trainer.init_from` names.
    previous: Metrics | None = None
    # The contents of metrics.json, which `write_report` computes.
    metrics: Metrics = field(default_factory=dict)
    # Its `cross_validation` and `bootstrap` sections.
    resampling: Metrics = field(default_factory=dict)
    level: float = 0.95
    # Whether the fit is a plain likelihood at C = 1, whose calibration then reflects the penalty.
    has_default_penalty: bool = False
    # `report.unit_increments` and `report.crude`.
    unit_increments: Mapping[str, float] = field(default_factory=dict)
    crude: bool | None = None
    # Fits the given design columns alone. Collective.
    fit_crude: Callable[[PreparedData, Sequence[int]], Inference | None] | None = None

    @property
    def exposure(self) -> str | None:
        return self.inference.statistics.get("exposure") if self.inference else None

    @property
    def status(self) -> tuple[str, str]:
        """The fit's status for display, and its colour."""
        status = format_status(self.metrics["fit"])
        colour = _STATUS_COLOURS.get(status, "yellow" if self.fit.advice else "green")
        return status + _STATUS_DETAILS.get(status, ""), colour

    @property
    def duration(self) -> str:
        fit = self.fit
        return f"after {format_count(fit.iterations, fit.unit)} in {fit.seconds:.3g} s"

    @property
    def confidence_level(self) -> str:
        """`level` for display, such as 95%."""
        return format_confidence_level(self.level)

    @property
    def facts(self) -> dict[str, str]:
        """Labelled lines that describe the model, the data and the solver."""
        facts = {
            "Model": format_text(self.description),
            "Target": self._describe_target(),
            "Data": self._describe_data(),
            "Penalty": self.selection.describe() if self.selection else None,
            "Rule": describe_threshold(get_threshold(self.fit.head), self.prepared.target.labels),
            "Previous": self._describe_previous_model(),
            "Solver": self.fit.solver,
        }
        return {label: text for label, text in facts.items() if text}

    @property
    def warnings(self) -> list[str]:
        messages = self.diagnosis.warnings if self.diagnosis else []
        messages = [*messages, *self._describe_class_weight_bias()]
        return [format_text(text) for text in messages if text != self.fit.advice]

    @cached_property
    def inestimable_terms(self) -> set[str]:
        """The names of the separated and collinear terms."""
        return {*self.diagnosis.separated, *self.diagnosis.collinear} if self.diagnosis else set()

    @property
    def is_explanatory(self) -> bool:
        """Whether the odds ratios are the purpose of the run: they have tests, and no test set."""
        return bool(self.inference and self.inference.has_tests) and self.prepared.test is None

    @property
    def metrics_table(self) -> MetricsTable | None:
        splits = {name: self.metrics[name] for name in SPLITS if name in self.metrics}
        return MetricsTable(splits, self.level, self.resampling) if splits else None

    def _describe_class_weight_bias(self) -> list[str]:
        correction = self.fit.intercept_correction
        has_probabilities = self.metrics.get("train", {}).get("log_loss") is not None
        if correction is None or not has_probabilities or np.allclose(correction, 0, atol=5e-3):
            return []
        advice = "fit.intercept_correction of metrics.json to the intercepts"
        if len(correction) == 1:
            advice = f"{correction[0]:.4f} to the intercept"
        advice = f"add {advice}, or " if np.isfinite(correction).all() else ""
        return [
            "Class weights shift the probabilities: they overstate the classes that were weighted "
            f"up. If you need true rates, {advice}fit without model.class_weight."
        ]

    def _describe_previous_model(self) -> str | None:
        if not (previous := self.metrics.get("previous")):
            return None
        counts = (f"{previous[f'{kind}_terms']:,} {kind}" for kind in ("matched", "new", "removed"))
        terms, split = f"terms: {', '.join(counts)}", previous["split"]
        if not (old := previous["metrics"]):
            return f"{terms}; not scored. {format_text(previous['reason'])}"
        new = self.metrics.get(split, {})
        changes = ", ".join(
            f"{name} {old[name]:.4f} to {new[name]:.4f}"
            for name in ("log_loss", "accuracy", "roc_auc")
            if None not in (old.get(name), new.get(name))
        )
        return f"{terms}; old to new on the {split} rows: {changes}" if changes else terms

    def _describe_target(self) -> str:
        target = self.prepared.target
        names = [format_text(label, 40) for label in target.labels[:MAX_LABELS]]
        separator = " < " if self.fit.head.family.is_ordered else ", "
        labels = separator.join(names + ["..."] * (len(target.labels) > MAX_LABELS))
        if target.multilabel:
            return f"{format_count(len(target.labels), 'independent label')} ({labels})"
        column = format_text(target.name, 60)
        if len(names) == 2:
            return f"{column}; the event is {names[1]} (against {names[0]})"
        return f"{column}, {len(target.labels):,} classes ({labels})"

    def _describe_data(self) -> str:
        train, dropped = self.prepared.train, self.prepared.dropped_row_count
        rows, terms = format_count(len(train), "training row"), format_count(train.width, "term")
        if self.prepared.target.trials and "train" in self.metrics:
            trials = sum(entry["support"] for entry in self.metrics["train"]["per_class"])
            rows = f"{trials:,.10g} training trials"
        return f"{rows}, {terms}" + (f"; {format_count(dropped, 'row')} dropped" if dropped else "")


@dataclass(frozen=True)
class MetricsTable:
    """The metrics of each data split, and the baseline of the last split."""

    splits: dict[str, Metrics]
    level: float = 0.95
    resampling: Metrics = field(default_factory=dict)

    @property
    def primary_split(self) -> str:
        """The last split, which best estimates the performance on new rows."""
        return list(self.splits)[-1]

    @property
    def is_imbalanced(self) -> bool:
        """Whether the majority class is so frequent that accuracy is uninformative."""
        accuracy = self.splits[self.primary_split]["baseline"].get("accuracy")
        has_auc = self.splits[self.primary_split].get("roc_auc") is not None
        return has_auc and accuracy is not None and accuracy >= _IMBALANCED_SHARE

    @property
    def headings(self) -> list[str]:
        baseline = f"{self.primary_split} baseline" if len(self.splits) > 1 else "baseline"
        interval = [f"{format_confidence_level(self.level)} interval"] * self._has_intervals
        return [
            *self.splits,
            *interval,
            *map(_RESAMPLING_HEADINGS.__getitem__, self.resampling),
            baseline,
        ]

    @property
    def _has_intervals(self) -> bool:
        return any(map(self._format_interval, METRIC_NAMES))

    def _format_interval(self, key: str) -> str:
        low, high = (self.splits[self.primary_split].get(f"{key}_{x}") for x in ("low", "high"))
        return "" if low is None or high is None else f"{low:z.3f} to {high:z.3f}"

    @property
    def rows(self) -> dict[str, list[str]]:
        baseline, names = (
            self.splits[self.primary_split]["baseline"],
            METRIC_NAMES | CALIBRATION_NAMES,
        )
        counts = [f"{split['rows']:,}" for split in self.splits.values()]
        rows = {"rows": counts + [""] * (len(self.headings) - len(counts))}
        for key in dict.fromkeys([*(IMBALANCED_METRICS * self.is_imbalanced), *names]):
            values = [split.get(key) for split in self.splits.values()]
            if any(value is not None for value in (*values, baseline.get(key))):
                others = *self.resampling.values(), baseline
                rows[names[key]] = [
                    *map(format_metric, values),
                    *[self._format_interval(key)] * self._has_intervals,
                    *(format_metric(other[key]) if key in other else "" for other in others),
                ]
        return rows

    @property
    def notes(self) -> list[str]:
        notes = []
        for note in dict.fromkeys(chain(*(split["notes"] for split in self.splits.values()))):
            names = [name for name, split in self.splits.items() if note in split["notes"]]
            notes.append(note if len(names) == len(self.splits) else f"{', '.join(names)}: {note}")
        return notes + [_RESAMPLING_NOTES[key].format(**x) for key, x in self.resampling.items()]


def describe_sampling(prepared: PreparedData, split: str, level: float = 0.95) -> Sampling:
    """Return how the rows of `split` were sampled."""
    options, has_trials = prepared.options, prepared.target.trials is not None
    groups = prepared.groups if split == "train" else prepared.held_out_groups.get(split)
    # The events and non-events of a row of trials are one sampling unit.
    is_grouped = bool(options.group) or (has_trials and options.weight_type == "sampling")
    weight_type = options.weight_type or ("frequency" if has_trials else None)
    return Sampling(level, is_grouped, groups if is_grouped else None, weight_type)


def describe_threshold(threshold: float | None, labels: Sequence[object]) -> str | None:
    """Return the decision rule as text, or None for the default threshold of 0.5."""
    if threshold is None or threshold == 0.5:
        return None
    return f"predicts {format_text(labels[1], 40)} where its probability is above {threshold:.4g}"


def select_unusual_columns(
    decisions: Sequence[ColumnDecision], limit: int
) -> tuple[list[ColumnDecision], str]:
    """Return the `limit` decisions with the rarest roles, and a count of the others as text."""
    role_counts = Counter(decision.role for decision in decisions)
    by_rarity = sorted(range(len(decisions)), key=lambda index: role_counts[decisions[index].role])
    rest = Counter(decisions[index].role for index in by_rarity[limit:])
    role_summary = ", ".join(f"{count:,} {role}" for role, count in rest.most_common())
    others = f"and {format_count(rest.total(), 'more column')}: {role_summary}" if rest else ""
    return [decisions[index] for index in sorted(by_rarity[:limit])], others


def format_decision(decision: ColumnDecision) -> list[str]:
    """Return the cells of `decision` under `DECISION_HEADINGS`."""
    cells = decision.name, decision.role, decision.description, decision.config_keys
    return [format_text(cell or "", 200) for cell in cells]
