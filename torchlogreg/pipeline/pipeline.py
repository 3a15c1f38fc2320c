"""The sequence of stages that the command line, `train` and both estimators run."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from torchlogreg.inference import Diagnosis, Firth, compute_inference, diagnose_fit
from torchlogreg.inference.options import has_likelihood
from torchlogreg.model.heads import Head, SigmoidHead
from torchlogreg.model.penalties import Regularization
from torchlogreg.pipeline.config import PenaltyChoice, ReportConfig, RunConfig
from torchlogreg.pipeline.result import RunResult
from torchlogreg.report.progress import show_progress_bar
from torchlogreg.runtime.distributed import get_process_group
from torchlogreg.runtime.threads import reserve_kernel_threads
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import FitResult, fit
from torchlogreg.training.problem import build_problem

if TYPE_CHECKING:
    from pathlib import Path

    from torchlogreg.features.prepare import PreparedData
    from torchlogreg.inference import Inference
    from torchlogreg.pipeline.run_directory import RunDirectory
    from torchlogreg.pipeline.table_data import TableData
    from torchlogreg.pipeline.training_data import TrainingData
    from torchlogreg.report.content import ReportContent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pipeline:
    """Runs the stages of `config`, and writes to `directory` if there is one.

    Under torchrun, every rank must run each stage.
    """

    config: RunConfig
    directory: RunDirectory | None = None

    def run(
        self, data: TableData | None = None, command: str = "", warnings: Sequence[str] = ()
    ) -> RunResult:
        """Run all stages, or with `data` those after prepare."""
        data = data or self.prepare_data()
        data.log_columns()
        return self.write_report(data, self.train_model(data), command, warnings)

    def prepare_data(self) -> TableData:
        """Run the read and prepare stages."""
        assert self.config.data
        return self.config.data.prepare_data()

    def train_model(self, data: TrainingData) -> RunResult:
        """Run the select, threshold, fit, save, diagnose and validate stages."""
        if exposure := self.config.inference.exposure:
            data.source_rows.resolve_exposure(exposure)
        if self.config.report and (increments := self.config.report.unit_increments):
            from torchlogreg.report.variables import check_unit_increments

            check_unit_increments(cast("TableData", data).prepared.encoder, increments)
        result = self.fit_model(data)
        if data.imputations and not result.has_diverged:
            result = self._pool_imputations(data, result)
            self._save_model(result)
            return result
        # Saved first, so that a failure in a later stage does not lose the fit.
        self._save_model(result)
        if result.has_diverged:
            return result
        result = self._diagnose_fit(data, result)
        if self.directory and result.centered_covariance:
            self._save_model(result)
        return self._validate_fit(data, result)

    def fit_model(self, data: TrainingData) -> RunResult:
        """Run the select, threshold and fit stages."""
        config, choice = self.config, None
        fit_config = self._resolve_class_weights(config.fit_config, data)
        if config.threshold:
            config.threshold.check_target(data.train.class_count, data.train.is_multilabel)
        start = config.initial_head
        if config.previous:
            start = config.previous.build_initial_head(fit_config, data)
        if config.search:
            choice = config.search.select_penalty(fit_config, data)
            penalty = self._record_penalty(choice.fit_config.regularization)
            fit_config = replace(fit_config, regularization=penalty)
        threshold = self._choose_threshold(fit_config, data, choice)
        start = (choice.initial_head if choice else None) or start
        fitted = (self._run_solver if config.refit else _wrap_head)(fit_config, data, start)
        if threshold is not None and isinstance(fitted.head, SigmoidHead):
            fitted.head.threshold = threshold
        path = self.directory.path if self.directory else None
        return RunResult(
            fit_config, fitted, data.schema, data.scaling, choice, output_directory=path
        )

    def write_report(
        self,
        data: TableData,
        result: RunResult,
        command: str = "",
        warnings: Sequence[str] = (),
        validation_metrics: dict[str, Any] | None = None,
    ) -> RunResult:
        """Run the evaluate and report stages, and return `result` with its metrics.

        `command` and `warnings` go on the HTML page. `validation_metrics` are a trial fit's.
        """
        from torchlogreg.report.run_files import write_report

        if (report := self.config.report) is None:
            return result
        model, family = self.config.previous, result.fit.head.family
        previous = model.compute_metrics(data, family) if model else None
        metrics = write_report(
            result.output_directory,
            replace(self._build_report_content(data, result), previous=previous),
            plots=bool(self.directory) and report.plots is not False,
            html=bool(self.directory) and report.html,
            command=command,
            warnings=warnings,
            validation=validation_metrics,
        )
        return replace(result, metrics=metrics, level=self.config.inference.confidence_level)

    def print_summary(self, data: TableData, result: RunResult) -> None:
        from torchlogreg.report.terminal import print_summary

        assert self.directory
        print_summary(self.directory.display_path, self._build_report_content(data, result))

    def _resolve_class_weights(self, fit_config: FitConfig, data: TrainingData) -> FitConfig:
        if weights := self.config.class_weights:
            return replace(fit_config, class_weight=data.index_class_weights(weights))
        return fit_config

    def _record_penalty(self, penalty: Regularization) -> Regularization:
        """Save and return `penalty`, or on resuming the saved one, which may differ by rounding."""
        if self.directory is None:
            return penalty
        values = {key: getattr(penalty, key) for key in ("C", "strength", "l1_ratio")}
        record = partial(self.directory.record_once, "penalty.yaml", values)
        values = get_process_group().run_on_rank_zero(record)
        return Regularization(values["C"], values["strength"], values["l1_ratio"])

    def _choose_threshold(
        self, fit_config: FitConfig, data: TrainingData, choice: PenaltyChoice | None
    ) -> float | None:
        if (threshold := self.config.threshold) is None or not threshold.is_tuned:
            return threshold.value if threshold else None
        from torchlogreg.selection.options import CrossValidation
        from torchlogreg.selection.threshold import tune_threshold

        folds = self.config.folds or CrossValidation(seed=fit_config.seed)
        # Only the final fit has validation rows for early stopping.
        fit_config = replace(fit_config, patience=None)
        logits = choice.out_of_fold if choice else None
        return tune_threshold(threshold, fit_config, data.fold_source, folds, logits)

    def _run_solver(
        self, fit_config: FitConfig, data: TrainingData, start: Head | None
    ) -> FitResult:
        config, directory, callbacks, checkpoints = self.config, self.directory, [], None
        with ExitStack() as stack:
            if config.report:
                callbacks.append(stack.enter_context(show_progress_bar()))
            if directory:
                checkpoints = Checkpoints(directory.checkpoint_path, config.checkpoint_every)
            if directory and config.report and config.report.tensorboard:
                from torchlogreg.report.tensorboard import tensorboard_log

                writer = tensorboard_log(directory.path / "tensorboard")
                callbacks.append(stack.enter_context(writer))
            arguments = data.train, data.scaling, data.validation, callbacks, checkpoints
            reference_class = _get_reference_class(fit_config, data)
            fitted = fit(fit_config, *arguments, reference_class, start, config.monitor)
        log.info("%s: %s at %s %d", fitted.solver, fitted.status, fitted.unit, fitted.iterations)
        return fitted

    def _save_model(self, result: RunResult) -> None:
        def write_file(path: Path) -> None:
            if result.has_diverged:
                path.unlink(missing_ok=True)
            else:
                result.predictor.save(path)

        if self.directory:
            get_process_group().run_on_rank_zero(partial(write_file, self.directory.model_path))

    def _pool_imputations(self, data: Any, first: RunResult) -> RunResult:
        from torchlogreg.pipeline.imputation import pool_imputations

        options = replace(
            self.config.inference, intervals="wald", term_tests="wald", influence=False
        )
        config = replace(self.config, inference=options, initial_head=first.fit.head, report=None)
        return pool_imputations(
            data, first, Pipeline(config).fit_model, Pipeline(config)._diagnose_fit
        )

    def _diagnose_fit(self, data: TrainingData, result: RunResult) -> RunResult:
        """Test for separation and collinearity, and compute the standard errors."""
        fit_config, original = result.fit_config, result.fit
        data, head = data.orient_classes(original.head, fit_config.regularization.is_zero)
        if head is not original.head:
            result = replace(result, oriented=(data.schema, head))
        has_constraints = (
            data.scaling and data.scaling.constraints and not fit_config.intercept_scaling
        )
        if not (self.config.refit and (fit_config.regularization.is_zero or has_constraints)):
            return result
        fit_config, terms = self._resolve_class_weights(fit_config, data), data.schema.terms
        problem = fit_config, data.train, data.scaling
        fitted, diagnosis = diagnose_fit(*problem, replace(original, head=head), terms)
        arguments = data.get_inference_arguments(self.config.inference)
        arguments["reference_class"] = _get_reference_class(fit_config, data)
        arguments["source"] = data.source_rows
        inference = compute_inference(*problem, fitted, diagnosis, terms, **arguments)
        if fit_config.optimizer.tol == 0 and original.status == "max_iterations":
            # A fixed number of epochs does not ask for an optimum, so it needs no advice on one.
            fitted = replace(fitted, advice=original.advice)
        fitted = replace(fitted, head=original.head)
        return replace(result, fit=fitted, diagnosis=diagnosis, inference=inference)

    def _validate_fit(self, data: Any, result: RunResult) -> RunResult:
        """Estimate the scores on new rows by refitting. `data` is then a `TableData`."""
        config, sections = self.config, {}
        if not (config.report and (config.cross_validate or config.bootstrap_resamples)):
            return result
        from torchlogreg.pipeline.validation import Validator

        config = replace(config, report=None, initial_head=None, previous=None)
        if config.cross_validate:
            folds: Any = config.folds
            sections["cross_validation"] = Validator(Pipeline(config), data).cross_validate(folds)
        if count := config.bootstrap_resamples:
            # No corrected score depends on the threshold.
            validator = Validator(Pipeline(replace(config, threshold=None)), data)
            sections["bootstrap"] = validator.correct_optimism(result.fit.head, count)
        return replace(result, resampling=sections)

    def _build_report_content(self, data: TableData, result: RunResult) -> ReportContent:
        from torchlogreg.report.content import ReportContent

        fit_config, head, loss = result.fit_config, result.fit.head, result.fit_config.loss
        report = self.config.report or ReportConfig()
        penalty = _describe_penalty(fit_config, report.penalty_name)
        model = head.family.describe_model(head.out_features)
        if not loss.probabilistic:
            model = model.replace("logistic regression", "linear classifier")
        return ReportContent(
            data.prepared,
            result.fit,
            loss.probabilistic,
            description=f"{model}, {loss.name} loss, {penalty}",
            diagnosis=None if result.has_diverged else result.diagnosis or Diagnosis(),
            inference=result.inference,
            selection=result.selection,
            notes=result.inference_notes,
            metrics=result.metrics,
            resampling=result.resampling,
            level=self.config.inference.confidence_level,
            unit_increments=report.unit_increments,
            crude=report.crude,
            fit_crude=partial(self._fit_crude_model, fit_config),
            has_default_penalty=not (result.selection or self.config.class_weights)
            and _has_default_objective(fit_config),
        )

    def _fit_crude_model(
        self, fit_config: FitConfig, prepared: PreparedData, columns: Sequence[int]
    ) -> Inference | None:
        from torchlogreg.inference.crude import fit_crude_model
        from torchlogreg.pipeline.table_data import TableData

        data = TableData(prepared, None)
        arguments = data.get_inference_arguments(self.config.inference)
        arguments["reference_class"] = data.reference_class
        return fit_crude_model(fit_config, data.train, columns, arguments)


def _get_reference_class(fit_config: FitConfig, data: TrainingData) -> int | None:
    return data.reference_class if fit_config.regularization.is_zero else None


def _wrap_head(fit_config: FitConfig, data: TrainingData, head: Head | None) -> FitResult:
    """Return the `FitResult` of a mean of the folds' coefficients, which minimizes no objective."""
    assert head is not None
    with reserve_kernel_threads():
        problem = build_problem(fit_config, data.train, data.scaling)
    fit = FitResult(
        head, "converged", 0, np.nan, np.nan, problem.strength, 0, "mean of folds", None, []
    )
    return replace(fit, column_means=problem.column_means)


def _has_default_objective(fit_config: FitConfig) -> bool:
    penalty = fit_config.regularization
    is_default = penalty.strength is None and penalty.C == 1
    return is_default and has_likelihood(fit_config) and not fit_config.class_weight


def _describe_penalty(fit_config: FitConfig, custom_name: str | None) -> str:
    penalty, ratio = fit_config.regularization, fit_config.regularization.l1_ratio
    if isinstance(fit_config.optimizer, Firth):
        return "Firth's bias reduction"
    if penalty.is_zero:
        return "no penalty"
    name = custom_name or {0.0: "L2", 1.0: "L1"}.get(ratio, f"elastic-net (l1_ratio {ratio:g})")
    size = f"C = {penalty.C:g}" if penalty.strength is None else f"strength {penalty.strength:g}"
    return f"{name} penalty at {size}"
