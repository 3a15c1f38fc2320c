"""The config and overrides in a run's `.hydra/` directory, by which it is repeated or resumed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchlogreg.cli.config.catalog import find_choices_by_target
from torchlogreg.cli.config.overrides import (
    Overrides,
    format_hydra_arguments,
    parse_hydra_arguments,
)
from torchlogreg.cli.config.quoting import make_path, quote_literal, unquote
from torchlogreg.data.options import PATH_KEYS
from torchlogreg.errors import InputError
from torchlogreg.pipeline.run_directory import RunDirectory

# Each section's values by key.
Config = dict[str, dict[str, Any]]

# Numbered like the checkpoints. Formats 1 and 2 had no version fields and stored import paths.
FORMAT_VERSION = 3

# The import paths that formats 1 and 2 stored. They must not follow a rename in the code.
_FORMAT_2_TARGETS = {
    "torchlogreg.model.losses.CrossEntropy": "cross_entropy",
    "torchlogreg.model.losses.Focal": "focal",
    "torchlogreg.model.losses.Hinge": "hinge",
    "torchlogreg.model.losses.Logistic": "logistic",
    "torchlogreg.solvers.optimizers.Adam": "adam",
    "torchlogreg.solvers.optimizers.Auto": "auto",
    "torchlogreg.solvers.optimizers.Lbfgs": "lbfgs",
    "torchlogreg.solvers.optimizers.Newton": "newton",
    "torchlogreg.solvers.optimizers.Sgd": "sgd",
}
# The value that a stored null stands for.
_NULL_EQUIVALENTS = {
    "cv.folds": 5,
    "cv.scheme": "stratified",
    "cv.seed": 0,
    "cv.metric": "log_loss",
    "cv.rule": "best",
    "cv.strengths": 30,
    "optimizer.momentum": 0,
    "optimizer.betas": [0.9, 0.999],
    "optimizer.eps": 1e-8,
}
# Data files may move, because the checkpoint has a checksum of the training rows.
_CHANGEABLE_ON_RESUME = {
    "trainer.init_from",
    *(f"data.{key}" for key in (*PATH_KEYS, "stream", "cache_dir")),
    *(f"trainer.{key}" for key in ("epochs", "patience", "checkpoint_every", "device", "resume")),
    *(f"report.{key}" for key in ("plots", "html", "intervals", "covariance", "tensorboard")),
    *("model.threshold", "cv.evaluate", "report.bootstrap_resamples", "report.tracker"),
    *("report.unit_increments", "report.crude"),
    *(f"report.{key}" for key in ("confidence_level", "exposure", "term_tests")),
}


def read_saved_config(directory: RunDirectory) -> tuple[Config, int]:
    """Return the run's sections, with `choice` for each built-in class, and its `rules_version`."""
    document = directory.read_record("config.yaml")
    sections = {name: value for name, value in document.items() if isinstance(value, dict)}
    if "format_version" not in document:
        return _replace_targets(sections, _FORMAT_2_TARGETS), 1
    version, rules_version = document["format_version"], document.get("rules_version")
    if version != FORMAT_VERSION or not isinstance(rules_version, int):
        raise InputError(
            f"The run's .hydra/config.yaml has format_version {version} and rules_version "
            f"{rules_version}, and this torchlogreg reads up to format {FORMAT_VERSION}. "
            "Upgrade torchlogreg to resume it."
        )
    return sections, rules_version


def add_saved_overrides(overrides: Overrides) -> Overrides:
    """Return the overrides of the run that `trainer.resume` names, updated with `overrides`."""
    directory = RunDirectory(make_path(unquote(overrides["trainer.resume"])).absolute())
    requested = overrides.get("hydra.run.dir")
    if requested and make_path(unquote(requested)).resolve() != directory.path.resolve():
        raise InputError("A resumed run continues in its own directory. Remove hydra.run.dir.")
    saved_overrides = parse_hydra_arguments(directory.read_record("overrides.yaml"))
    sections, rules_version = read_saved_config(directory)
    # This key had another default under rules version 1.
    if rules_version == 1 and "missing" in (data := sections.get("data", {})):
        saved_overrides = {"data.missing": str(data["missing"] or "null")} | saved_overrides
    # The run may be a job of a recipe that sets hydra.mode.
    location = {"hydra.run.dir": quote_literal(str(directory.path)), "hydra.mode": "RUN"}
    return saved_overrides | overrides | location


def require_same_config(directory: RunDirectory, config: Config, overrides: Overrides) -> None:
    """Raise if `config` differs from the one saved in `directory` in a key that affects the fit."""
    saved = flatten_sections(read_saved_config(directory)[0])
    requested = flatten_sections(_replace_targets(config, find_choices_by_target()))
    for key in sorted((saved.keys() | requested.keys()) - _CHANGEABLE_ON_RESUME):
        default = _NULL_EQUIVALENTS.get(key)
        old, new = (default if c.get(key) is None else c[key] for c in (saved, requested))
        # A key that is newer than the run has the default under which the run was trained.
        if old != new and (key in saved or key in overrides):
            raise InputError(
                f"{directory} was trained with {key}={old}, so it cannot continue with "
                f"{key}={new}. Leave that as it was, or start a new run."
            )


def select_effective_overrides(overrides: Overrides, config: Config) -> Overrides:
    """Omit `trainer.resume`, and the keys that parsing removed from `config` as unused."""
    return {
        key: value
        for key, value in overrides.items()
        for section, _, name in [key.partition(".")]
        if key != "trainer.resume"
        if not name or section not in config or name.partition(".")[0] in config[section]
    }


@contextmanager
def record_config(
    directory: RunDirectory, config: Config, overrides: Overrides, rules_version: int
) -> Iterator[None]:
    """Save the config with absolute paths. A rejected attempt to resume restores the old one."""
    data = config["data"]
    paths = {key: str(make_path(data[key]).absolute()) for key in PATH_KEYS if data.get(key)}
    overrides = select_effective_overrides(overrides, config)
    overrides |= {f"data.{key}": quote_literal(path) for key, path in paths.items()}
    if run := config["trainer"].get("init_from"):
        overrides["trainer.init_from"] = quote_literal(str(make_path(str(run)).absolute()))
    versions = {"format_version": FORMAT_VERSION, "rules_version": rules_version}
    sections = _replace_targets(config | {"data": data | paths}, find_choices_by_target())
    records = {
        "config.yaml": versions | sections,
        "overrides.yaml": format_hydra_arguments(overrides),
    }
    previous_records = {}
    if config["trainer"]["resume"] is not None:
        previous_records = {name: directory.read_record(name) for name in records}
        directory.require_resumable(map(make_path, paths.values()))
    directory.write_records(records)
    try:
        with directory.record_outputs():
            yield
    except InputError:
        directory.write_records(previous_records)
        raise


def flatten_sections(sections: Config) -> dict[str, Any]:
    """Return each value by its command-line key."""
    return {
        section if key in ("choice", "_target_") else f"{section}.{key}": value
        for section, values in sections.items()
        for key, value in values.items()
    }


def _replace_targets(config: Config, choices: dict[str, str]) -> Config:
    """Replace each `_target_` that is in `choices` by a `choice` entry."""
    return {
        section: dict(
            ("choice", choices[value]) if key == "_target_" and value in choices else (key, value)
            for key, value in values.items()
        )
        for section, values in config.items()
    }
