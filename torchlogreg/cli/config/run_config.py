"""Parses a composed config into a `RunConfig`. Most input errors are raised here, before a read."""

import glob
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchlogreg.cli.config import schema
from torchlogreg.cli.config.catalog import (
    SECTIONS,
    make_unknown_choice_error,
    make_unknown_key_error,
)
from torchlogreg.cli.config.quoting import make_path
from torchlogreg.cli.config.saved_config import Config
from torchlogreg.cli.config.schema import get_set_fields, omit_none
from torchlogreg.cli.config.section import CommandContext, Section
from torchlogreg.cli.config.targets import build_loss, build_optimizer, build_penalty
from torchlogreg.cli.messages import warn_about_input
from torchlogreg.data.options import LABEL_PATH_KEYS, ReadOptions
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.features.controls import resolve_controls
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.terms import Terms
from torchlogreg.inference import Firth, InferenceOptions
from torchlogreg.inference.options import has_likelihood
from torchlogreg.model.penalties import Regularization
from torchlogreg.pipeline.config import ReportConfig, RunConfig
from torchlogreg.pipeline.source import BUILTIN_LOADERS, DataSource
from torchlogreg.pipeline.table_data import DataConfig
from torchlogreg.report.tensorboard import require_tensorboard
from torchlogreg.solvers.optimizers import Auto, Batching, Newton, Proximal
from torchlogreg.training.config import FitConfig

if TYPE_CHECKING:
    from torchlogreg.pipeline.retraining import PreviousModel

_EARLY_STOPPING_VALIDATION_SIZE = 0.1
_L1_RATIOS = {"l2": 0.0, "l1": 1.0}
_UNPENALISED = ("none", "firth")


def parse_run_config(
    config: Config, context: CommandContext, choices: dict[str, str], table: Table | None = None
) -> RunConfig:
    """Validate `config`, and remove from it the keys that belong to other `choices`.

    `table`, if given, replaces `data.path`.
    """
    for name in config.keys() - set(SECTIONS):
        raise make_unknown_key_error(name, SECTIONS)
    sections = [Section(name, config[name], choices.get(name), context) for name in SECTIONS]
    data, features, model, loss, regularization, cv, batch, optimizer, trainer, report = sections
    for section in features, cv, trainer, report:
        section.reject_other_keys(section.list_accepted_keys())
    model.reject_other_keys(["head", *model.list_accepted_keys()])
    model_settings = model.convert_settings(schema.ModelSettings)
    trainer_settings = trainer.convert_settings(schema.TrainerSettings)
    penalty = _read_penalty_settings(regularization)
    class_weight = model_settings.class_weight
    fit_config = FitConfig(
        loss=build_loss(loss),
        regularization=_build_regularization(penalty),
        optimizer=build_optimizer(optimizer),
        batching=_parse_batching(batch),
        class_weight="balanced" if class_weight == "balanced" else None,
        **omit_none(head=model_settings.head, fit_intercept=model_settings.fit_intercept),
        **get_set_fields(trainer_settings, checkpoint_every=None, init_from=None),
    )
    if penalty.name == "firth":
        fit_config = _use_firth_solver(fit_config)
    if regularization.target_path:
        fit_config = _use_proximal_solver(fit_config, build_penalty(regularization))
    selection = _parse_selection(cv, model, penalty)
    if not fit_config.regularization.is_zero:
        keys = "intervals", "covariance", "term_tests", "unit_increments", "crude"
        report.reject_ineffective_keys(keys, "on a penalised fit", "Use experiment=inference.")
    report_settings = report.convert_settings(schema.ReportSettings)
    columns, folds = _parse_columns(data, features, fit_config, penalty), selection.get("folds")
    if columns.formula is not None:
        from torchlogreg.features.formula.specification import apply_formula

        columns = apply_formula(columns)
        fit_config = replace(
            fit_config, fit_intercept=fit_config.fit_intercept and columns.fit_intercept
        )
    names = "intervals", "covariance", "confidence_level", "exposure", "term_tests"
    inference = InferenceOptions(**omit_none(**{k: getattr(report_settings, k) for k in names}))
    has_products = columns.degree > 1 or bool(columns.formula)
    moves_variables = bool(inference.exposure) or (has_products and columns.drop_reference)
    return RunConfig(
        fit_config,
        DataConfig(
            _parse_source(data, columns, table),
            columns,
            _parse_split(data, fit_config, folds),
            keep_raw_rows=bool(
                trainer_settings.init_from is not None
                or folds is not None
                or report_settings.bootstrap_resamples
                or moves_variables
                or columns.formula
            ),
            normalize_weights=penalty.name == "firth" and context.rules_version > 1,
        ),
        class_weight if isinstance(class_weight, dict) else {},
        checkpoint_every=trainer_settings.checkpoint_every,
        previous=_load_previous_model(trainer_settings.init_from),
        inference=inference,
        report=_build_report_config(report_settings, regularization.target_path),
        bootstrap_resamples=report_settings.bootstrap_resamples or 0,
        **selection,
    )


def _load_previous_model(run: str | None) -> "PreviousModel | None":
    if run is None:
        return None
    from torchlogreg.pipeline.retraining import PreviousModel
    from torchlogreg.predictor import load

    try:
        return PreviousModel(load(make_path(run)))
    except InputError as error:
        raise InputError(f"trainer.init_from: {error}") from None


def _read_penalty_settings(section: Section) -> schema.PenaltySettings:
    """Return the settings that apply. A custom penalty has the `name` l2, for its strength."""
    name = section.convert_value("name", schema.Text) or ""
    if section.target_path:
        name = "l2"
        if any(section.values.get(key) for key in ("factors", "bounds", "l1_ratio")):
            raise InputError(
                "regularization._target_ is the whole penalty, so it takes no "
                "regularization.l1_ratio, factors or bounds. Leave them out."
            )
    elif name in _UNPENALISED:
        keys = ["name"] if name == "firth" else ["name", "bounds"]
        section.reject_other_keys(keys, C=math.inf, strength=0)
    elif name in (*_L1_RATIOS, "elastic_net"):
        keys = ["name", *section.list_accepted_keys(name)]
        section.reject_other_keys(keys, l1_ratio=_L1_RATIOS.get(name))
    else:
        choices = *_L1_RATIOS, "elastic_net", *_UNPENALISED
        raise make_unknown_choice_error("regularization.name", name, choices)
    for key in "strength", "l1_ratio":
        if isinstance(values := section.values.get(key), list):
            raise InputError(
                f"regularization.{key} takes one value. To cross-validate several, write "
                f"regularization.strength=auto cv.{key}s=[{','.join(map(str, values))}]."
            )
    settings = section.convert_settings(schema.PenaltySettings)
    settings.name, settings.l1_ratio = name, _L1_RATIOS.get(name, settings.l1_ratio)
    if name not in _UNPENALISED and settings.strength is not None and section.is_overridden("C"):
        if settings.C is not None and not section.is_overridden("strength"):
            # An overridden `C` takes precedence over a recipe's `strength`.
            settings.strength = None
        else:
            warn_about_input(
                f"regularization.strength={settings.strength} takes precedence over "
                "regularization.C. Give only one."
            )
    return settings


def _build_regularization(penalty: schema.PenaltySettings) -> Regularization:
    if penalty.name in _UNPENALISED:
        return Regularization(C=math.inf)
    strength = {} if penalty.strength == "auto" else {"C": penalty.C, "strength": penalty.strength}
    return Regularization(**omit_none(l1_ratio=penalty.l1_ratio, **strength))


def _parse_range(column: str, limits: Any) -> tuple[float, float]:
    """Parse `limits`, which is a list in a YAML file and a string on the command line."""
    values = limits.strip("[]() ").split(",") if isinstance(limits, str) else limits
    try:
        lower, upper = (
            default if value is None or str(value).strip() in ("", "null") else float(value)
            for value, default in zip(values, (-math.inf, math.inf), strict=True)
        )
    except (TypeError, ValueError):
        raise InputError(
            f"regularization.bounds gives {column!r} the range {limits!r}. Write [low,high], with "
            "null for an open end: [0,null] keeps a coefficient from being negative."
        ) from None
    return lower, upper


def _use_firth_solver(fit_config: FitConfig) -> FitConfig:
    if not has_likelihood(fit_config):
        raise InputError("regularization=firth corrects a likelihood. Use loss=cross_entropy.")
    if not isinstance(fit_config.optimizer, Auto | Newton):
        raise InputError("regularization=firth has a solver of its own. Use optimizer=auto.")
    return replace(fit_config, optimizer=Firth(**omit_none(tol=fit_config.optimizer.tol)))


def _use_proximal_solver(fit_config: FitConfig, penalty: Any) -> FitConfig:
    if not (isinstance(fit_config.optimizer, Auto) and fit_config.loss.is_smooth):
        raise InputError(
            "regularization._target_ has a solver of its own, for smooth losses. "
            "Use optimizer=auto, and a loss other than the hinge."
        )
    optimizer = Proximal(penalty=penalty, **omit_none(tol=fit_config.optimizer.tol))
    return replace(fit_config, optimizer=optimizer)


def _parse_batching(section: Section) -> Batching:
    name = section.values.get("name")
    if name == "full":
        section.reject_other_keys(["name"], shuffle=False, drop_last=False)
        return Batching()
    if name == "single":
        section.reject_other_keys(["name", "shuffle"], size=1, drop_last=False)
    else:
        section.reject_other_keys(schema.BatchSettings.__struct_fields__)
    settings = section.convert_settings(schema.BatchSettings)
    if (size := 1 if name == "single" else settings.size) is None:
        raise InputError("batch=mini needs batch.size. For every row at once, choose batch=full.")
    return Batching(**get_set_fields(settings, name=None, size=size))


def _parse_selection(
    cv: Section, model: Section, penalty: schema.PenaltySettings
) -> dict[str, Any]:
    """Return `search`, `threshold`, `folds` and `cross_validate` for `RunConfig`, if set."""
    value, selects_strength = model.values.get("threshold"), penalty.strength == "auto"
    # The default applies to every model, but a threshold that is set requires two classes.
    if value == 0.5 and not model.is_overridden("threshold"):
        value = None
    condition = "without regularization.strength=auto"
    if not selects_strength:
        cv.reject_ineffective_keys(["metric", "rule", "strengths", "l1_ratios"], condition)
    elif penalty.name != "elastic_net":
        cv.reject_ineffective_keys(["l1_ratios"], "without regularization=elastic_net")
    evaluates, is_tuned = cv.convert_value("evaluate", schema.Flag), isinstance(value, str)
    has_folds = cv.is_overridden("folds") and cv.values.get("folds") and not cv.context.is_sweep
    if evaluates is None and has_folds and not (selects_strength or is_tuned):
        # With nothing to tune, folds have no other use. The saved config records that.
        evaluates = cv.values["evaluate"] = True
    if not (selects_strength or is_tuned or evaluates):
        keys = "folds", "scheme", "time", "seed"
        cv.reject_ineffective_keys(
            keys, f"{condition}, a tuned model.threshold or cv.evaluate=true"
        )
    if not (selects_strength or evaluates) and value is None:
        return {}

    from torchlogreg.pipeline.search import PathSearch
    from torchlogreg.selection.options import CrossValidation
    from torchlogreg.selection.threshold import parse_threshold

    settings = cv.convert_settings(schema.CrossValidationSettings)
    if penalty.name != "elastic_net":
        settings.l1_ratios = None
    is_ratio_overridden = "regularization.l1_ratio" in cv.context.overridden_keys
    if settings.l1_ratios is not None and selects_strength and is_ratio_overridden:
        raise InputError("regularization.l1_ratio and cv.l1_ratios are both given. Remove one.")
    if settings.time and cv.is_overridden("scheme") and settings.scheme not in (None, "time"):
        raise InputError("cv.time orders the rows for cv.scheme=time. Remove one of the two.")
    threshold = parse_threshold(value)
    needs_folds = selects_strength or threshold.is_tuned or evaluates
    folds = CrossValidation(**get_set_fields(settings, evaluate=None)) if needs_folds else None
    return omit_none(
        search=PathSearch(folds) if folds and selects_strength else None,
        threshold=None if value is None else threshold,
        folds=folds,
        cross_validate=evaluates,
    )


def _parse_columns(
    data: Section, features: Section, fit_config: FitConfig, penalty: schema.PenaltySettings
) -> ColumnOptions:
    settings = data.convert_settings(schema.ColumnSettings)
    if settings.reference and not fit_config.regularization.is_zero:
        warn_about_input(
            "A penalised fit keeps every level, also those in data.reference. "
            "To compare against them, add regularization=none."
        )
    if not (is_multiple := settings.missing == "multiple"):
        data.reject_ineffective_keys(["imputations"], "without data.missing=multiple")
    factors = penalty.factors or {}
    bounds = {name: _parse_range(name, limits) for name, limits in (penalty.bounds or {}).items()}
    # Validates the values; the names can be checked only against the data.
    resolve_controls(Terms.from_names([*factors, *bounds]), factors, bounds)
    return ColumnOptions(
        drop_reference=fit_config.regularization.is_zero,
        # The intercepts of a conditional model's groups absorb a reference level.
        fit_intercept=fit_config.fit_intercept or fit_config.head == "conditional",
        conditional=fit_config.head == "conditional",
        multilabel=fit_config.head == "sigmoid",
        ordinal=fit_config.head == "ordinal",
        imputation_seed=fit_config.seed if is_multiple else 0,
        rules_version=data.context.rules_version,
        **get_set_fields(settings, factors=factors, bounds=bounds),
        **get_set_fields(features.convert_settings(schema.FeatureSettings)),
    )


def _parse_split(data: Section, fit_config: FitConfig, folds: Any) -> SplitOptions:
    settings = data.convert_settings(schema.SplitSettings)
    if data.values.get("test_path") and settings.test_size and data.is_overridden("test_size"):
        raise InputError("data.test_path and data.test_size both give test rows. Remove one.")
    if data.values.get("validation_path"):
        if settings.validation_size and data.is_overridden("validation_size"):
            raise InputError(
                "data.validation_path and data.validation_size both give validation rows. "
                "Remove one."
            )
        settings.validation_size = 0
    if fit_config.patience is not None and settings.validation_size is None:
        settings.validation_size = _EARLY_STOPPING_VALIDATION_SIZE
    if settings.test_size == 0 and not settings.validation_size and not data.context.is_sweep:
        for key in filter(data.is_overridden, ("stratify", "split_seed")):
            warn_about_input(
                f"data.{key} has no effect, because data.test_size=0 holds no rows out."
            )
    return SplitOptions(
        ordered=folds is not None and folds.scheme == "time",
        time=folds.time if folds else None,
        **get_set_fields(settings),
    )


def _parse_source(data: Section, columns: ColumnOptions, table: Table | None) -> DataSource:
    name = data.convert_value("name", schema.Text) or "file"
    accepted_keys = data.list_accepted_keys(name if name in BUILTIN_LOADERS else "file")
    data.reject_other_keys(["name", *accepted_keys])
    settings = data.convert_settings(schema.SourceSettings)
    cache_directory = make_path(settings.cache_dir) if settings.cache_dir else None
    if cache_directory is not None and not cache_directory.is_dir():
        raise InputError(f"data.cache_dir: there is no directory {cache_directory}.")
    text_columns = *columns.target, *columns.categorical, *columns.text, *columns.reference
    default_stream = False if columns.conditional or columns.missing == "multiple" else None
    source = DataSource(
        name,
        _parse_existing_path("data.test_path", settings.test_path),
        text_columns=(*text_columns, columns.group) if columns.group else text_columns,
        stream=settings.stream if isinstance(settings.stream, bool) else default_stream,
        cache_directory=cache_directory,
        degree=columns.degree,
        validation_path=_parse_existing_path("data.validation_path", settings.validation_path),
    )
    if label_paths := _parse_label_paths(settings):
        source = replace(source, label_paths=label_paths, label_columns=columns.target)
    if name in BUILTIN_LOADERS:
        keys = set(accepted_keys).difference(data.list_accepted_keys())
        return replace(source, loader_arguments=omit_none(**{k: data.values.get(k) for k in keys}))
    train = _parse_existing_path("data.path", settings.path) if table is None else table
    if train is None:
        raise InputError("data=file needs the file: add data.path=FILE.")
    numeric_roles = columns.weight, columns.trials, columns.offset, columns.subpopulation
    options = ReadOptions(
        rules_version=columns.rules_version,
        decimal_comma=columns.decimal == ",",
        numeric_columns=(*columns.numeric, *filter(None, numeric_roles)),
        **get_set_fields(data.convert_settings(schema.ReadSettings)),
    )
    return replace(source, train=train, read_options=options)


def _parse_label_paths(settings: schema.SourceSettings) -> dict[str, Path]:
    paths = {}
    for features_key, key in LABEL_PATH_KEYS.items():
        if path := _parse_existing_path(f"data.{key}", getattr(settings, key)):
            if features_key != "path" and getattr(settings, features_key) is None:
                raise InputError(f"data.{key} needs the features too: add data.{features_key}.")
            paths[key] = path
    return paths


def _parse_existing_path(key: str, text: str | None) -> Path | None:
    path = None if text is None else make_path(text)
    if path is not None and not (os.path.lexists(path) or glob.has_magic(str(path))):
        raise InputError(f"{key}: there is no file {path} (working directory: {Path.cwd()}).")
    return path


def _build_report_config(settings: schema.ReportSettings, penalty_path: str) -> ReportConfig:
    if settings.tensorboard:
        require_tensorboard()
    plots = settings.plots if isinstance(settings.plots, bool) else None
    penalty_name = penalty_path.rpartition(".")[2] or None
    return ReportConfig(
        plots,
        settings.html is not False,
        bool(settings.tensorboard),
        penalty_name,
        settings.unit_increments or {},
        settings.crude if isinstance(settings.crude, bool) else None,
    )
