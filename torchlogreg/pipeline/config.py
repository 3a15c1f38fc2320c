"""The typed settings of a run. An inconsistent `RunConfig` cannot be constructed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Any, Protocol

from torchlogreg.errors import InputError, Option
from torchlogreg.inference import Firth, InferenceOptions, explain_missing_inference
from torchlogreg.runtime.distributed import LaunchInfo

if TYPE_CHECKING:
    import numpy as np

    from torchlogreg.model.heads import Head
    from torchlogreg.pipeline.retraining import PreviousModel
    from torchlogreg.pipeline.table_data import DataConfig
    from torchlogreg.pipeline.training_data import TrainingData
    from torchlogreg.selection.folds import Split
    from torchlogreg.selection.options import CrossValidation
    from torchlogreg.selection.threshold import Threshold
    from torchlogreg.training.config import FitConfig
    from torchlogreg.training.fit import Monitor


class PenaltyChoice(Protocol):
    @property
    def fit_config(self) -> FitConfig:
        """A config whose `regularization` is the selected penalty."""

    @property
    def initial_head(self) -> Head | None:
        """Initial coefficients for the final fit."""

    @property
    def out_of_fold(self) -> np.ndarray | None:
        """Each row's validation logit, if threshold tuning may reuse it."""


class PenaltySearch(Protocol):
    def select_penalty(self, fit_config: FitConfig, data: TrainingData) -> PenaltyChoice: ...


@dataclass(frozen=True)
class ReportConfig:
    # None means True, except that a sweep draws plots for its best job only.
    plots: bool | None = None
    html: bool = True
    tensorboard: bool = False
    # The class name of a `regularization._target_`.
    penalty_name: str | None = None
    # By term, the change that its odds ratio in the manuscript table is for.
    unit_increments: Mapping[str, float] = field(default_factory=dict)
    # Whether that table has crude odds ratios. None omits them if they would take long.
    crude: bool | None = None

    def __post_init__(self) -> None:
        for name, increment in self.unit_increments.items():
            if not 0 < increment < inf:
                raise InputError(
                    f"report.unit_increments must be above 0, not {increment:g} for {name!r}."
                )


@dataclass(frozen=True)
class RunConfig:
    fit_config: FitConfig
    # None if the caller prepares the data, as the estimators do.
    data: DataConfig | None = None
    # By label. They replace `fit_config.class_weight`, which is by class index.
    class_weights: Mapping[Any, float] = field(default_factory=dict)
    search: PenaltySearch | None = None
    # If False, the search's `initial_head` is the final model.
    refit: bool = True
    threshold: Threshold | None = None
    # For tuning `threshold`. None is five stratified folds, seeded by `fit_config.seed`.
    folds: CrossValidation | Sequence[Split] | None = None
    # Initial coefficients, unless there is a search.
    initial_head: Head | None = None
    # The saved model that supplies `initial_head`, and that the report compares with.
    previous: PreviousModel | None = None
    # Receives the coefficients of the final fit after each step, and may stop it.
    monitor: Monitor | None = None
    checkpoint_every: int | None = None
    inference: InferenceOptions = InferenceOptions()
    # None skips the progress bar and the evaluate and report stages.
    report: ReportConfig | None = None
    # Internal validation, which refits the pipeline on `folds` or on bootstrap resamples.
    cross_validate: bool = False
    bootstrap_resamples: int = 0

    def __post_init__(self) -> None:
        if self.threshold:
            self.threshold.check_loss(self.fit_config.loss)
        if not (self.refit or self.search):
            raise InputError("refit=False requires a penalty search.")
        if self.inference.exposure and (reason := explain_missing_inference(self.fit_config)):
            raise InputError(f"{Option('report.exposure')} needs standard errors. {reason}")
        if self.data is None:
            return
        if self.fit_config.epochs == 0:
            raise InputError("trainer.epochs must be a whole number, 1 or more, not 0.")
        columns = self.data.columns
        if isinstance(self.fit_config.optimizer, Firth) and len(columns.target) > 1:
            raise InputError("regularization=firth fits one event. Give data.target one column.")
        if self.inference.covariance == "cluster" and columns.group is None:
            raise InputError("report.covariance=cluster needs the clusters: add data.group=COLUMN.")
        if self.cross_validate or self.bootstrap_resamples:
            _reject_unsupported(
                "cv.evaluate" if self.cross_validate else "report.bootstrap_resamples",
                {
                    "trainer.patience": self.fit_config.patience,
                    "model=conditional": columns.conditional,
                },
            )
        if columns.missing == "multiple":
            self._validate_imputation(self.data)
        if columns.conditional:
            self._validate_conditional(self.data)
        has_validation = self.data.split.validation_size or self.data.source.validation_path
        if self.fit_config.patience is not None and not has_validation:
            raise InputError("trainer.patience needs validation rows: raise data.validation_size.")

    def _validate_imputation(self, data: DataConfig) -> None:
        if explain_missing_inference(self.fit_config):
            raise InputError(
                "data.missing=multiple pools standard errors, which need the cross-entropy loss "
                "and no penalty. Add experiment=inference, or use data.missing=impute."
            )
        unsupported = {
            # The imputation model would ignore the matching.
            "model=conditional": data.columns.conditional,
            # The imputed cells of a fold's validation rows would carry their outcomes.
            "cv.evaluate": self.cross_validate,
            "report.bootstrap_resamples": self.bootstrap_resamples,
            "a tuned model.threshold": self.threshold and self.threshold.is_tuned,
            "trainer.patience": self.fit_config.patience,
            "data.trials": data.columns.trials,
            "report.intervals=profile": self.inference.intervals == "profile",
            "report.term_tests=likelihood_ratio": self.inference.term_tests == "likelihood_ratio",
        }
        _reject_unsupported("data.missing=multiple", unsupported | _list_partitioning(data))

    def _validate_conditional(self, data: DataConfig) -> None:
        if data.columns.group is None:
            raise InputError("model=conditional needs the matched sets: add data.group=COLUMN.")
        unsupported = {
            "model.class_weight": self.class_weights or self.fit_config.class_weight,
            "model.threshold": self.threshold,
            "trainer.patience": self.fit_config.patience,
            "data.trials": data.columns.trials,
            "cv.scheme=time": data.split.ordered,
            "a cv.metric other than log_loss": getattr(self.folds, "metric", "log_loss")
            != "log_loss",
        }
        _reject_unsupported("model=conditional", unsupported | _list_partitioning(data))


def _list_partitioning(data: DataConfig) -> dict[str, Any]:
    """Return the settings that would keep some rows out of this process's memory."""
    launch = LaunchInfo.from_environment()
    return {"data.stream=true": data.source.stream, "several processes": launch and launch.size > 1}


def _reject_unsupported(feature: str, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if value:
            raise InputError(f"{feature} does not support {name}. Remove one of the two.")
