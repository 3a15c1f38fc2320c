"""Every call to Hydra and OmegaConf. Imported on demand, since it costs more than a small run."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import lru_cache, partial
from threading import RLock
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import (
    HydraException,
    InstantiationException,
    MissingConfigException,
    OverrideParseException,
)
from hydra.utils import instantiate
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from torchlogreg.cli.config.catalog import CONFIG_DIRECTORY, make_unknown_choice_error
from torchlogreg.errors import InputError

# Hydra's state is in process-wide singletons.
_HYDRA_LOCK = RLock()
# An override of one value, which cannot change the defaults list.
_VALUE_OVERRIDE = re.compile(r"\+\+(?!hydra\.)(\w+(?:\.\w+)+)=(.*)", re.DOTALL)
_PLUGIN_EXTRAS = {
    "hydra/launcher/joblib": "parallel",
    "hydra/launcher/submitit_local": "cluster",
    "hydra/launcher/submitit_slurm": "cluster",
    "hydra/sweeper/optuna": "optuna",
}


@contextmanager
def initialize_hydra() -> Iterator[Any]:
    """Yield Hydra, initialized on conf/. A calling Hydra application keeps its state.

    `hydra.main` is not used, because it reads sys.argv, prints tracebacks and returns no result.
    """
    with _HYDRA_LOCK, _convert_errors():
        saved_state = GlobalHydra.instance().hydra, VersionBase.instance().version_base
        GlobalHydra.instance().clear()
        try:
            with initialize_config_dir(str(CONFIG_DIRECTORY), "train", version_base="1.3"):
                yield GlobalHydra.instance().hydra
        finally:
            GlobalHydra.instance().hydra, VersionBase.instance().version_base = saved_state


def compose_tree(arguments: list[str]) -> dict[str, Any]:
    """Return the unresolved config for the overrides `arguments`, including its `hydra` node."""
    with initialize_hydra():
        return _to_container(compose("config", arguments, return_hydra_config=True))


def run_jobs(task: Callable[[dict[str, Any]], Any], arguments: list[str], is_sweep: bool) -> Any:
    """Have Hydra call `task` with each job's unresolved config. Return a single job's result."""
    with initialize_hydra() as hydra:
        if is_sweep:
            hydra.config_loader = _JobConfigLoader(hydra.config_loader)
            return hydra.multirun("config", partial(_call_task, task), arguments)
        return hydra.run("config", partial(_call_task, task), arguments).return_value


def _call_task(task: Callable[[dict[str, Any]], Any], config: Any) -> Any:
    return task(_to_container(config) | {"hydra": _to_container(HydraConfig.get())})


def parse_value(key: str, text: str) -> Any:
    with _convert_errors():
        override = OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
    if override.is_sweep_override():
        raise InputError(f"{key}={text} needs -m, and an interval needs hydra/sweeper=optuna.")
    return override.value()


# The jobs of a sweep share most overrides. OmegaConf copies the value.
_parse_job_value = lru_cache(parse_value)


class _JobConfigLoader:
    """Wraps `loader`, and composes once per choice of groups where Hydra does so twice per job."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._loader = loader
        self._by_choices: dict[tuple[str, ...], DictConfig] = {}
        # A sweeper loads each job's config to validate it, and the launcher loads it again.
        self._validated: dict[tuple[str, ...], DictConfig] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker does not receive the other jobs' configs.
        return type(self), (self._loader,)

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        config = self._validated.pop(job_key := tuple(sweep_overrides), None)
        # A config with a job number was launched, and so modified, for a job with equal overrides.
        if config is not None and OmegaConf.is_missing(config.hydra.job, "num"):
            return config
        if (choices := _select_choices(sweep_overrides)) not in self._by_choices:
            # The master config lacks only the swept overrides.
            config = master_config
            if choices != _select_choices(_to_container(config.hydra.overrides.task)):
                config = self._loader.load_sweep_config(master_config, list(choices))
            self._by_choices[choices] = config
        config = self._validated[job_key] = deepcopy(self._by_choices[choices])
        with flag_override(config, "readonly", False):
            for match in filter(None, map(_VALUE_OVERRIDE.fullmatch, sweep_overrides)):
                OmegaConf.update(
                    config, match[1], _parse_job_value(*match.groups()), force_add=True
                )
            _record_overrides(config.hydra, sweep_overrides)
        return config


def _select_choices(overrides: list[str]) -> tuple[str, ...]:
    return tuple(override for override in overrides if not _VALUE_OVERRIDE.fullmatch(override))


def _record_overrides(hydra: DictConfig, overrides: list[str]) -> None:
    """Set `overrides.task` and `job.override_dirname` in the `hydra` node, as composing does."""
    hydra.overrides.task = task = [
        override for override in overrides if not re.match(r"[+~]*hydra[./]", override)
    ]
    naming = hydra.job.config.override_dirname
    excluded = _to_container(naming.exclude_keys)
    items = sorted(item for item in task if item.partition("=")[0].lstrip("+~") not in excluded)
    hydra.job.override_dirname = naming.item_sep.join(items).replace("=", naming.kv_sep)


def list_sweep_values(key: str, text: str) -> list[str]:
    """Return the values of the sweep `key=text`, or `[text]` if they cannot be enumerated."""
    # Only `glob` reads the config directories.
    with initialize_hydra() if "glob(" in text else nullcontext() as hydra, _convert_errors():
        parser = OverridesParser.create(hydra and hydra.config_loader)
        override = parser.parse_overrides([f"{key}={text}"])[0]
        return list(override.sweep_string_iterator()) if override.is_discrete_sweep() else [text]


def resolve_entries(tree: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    # Registers `${now:...}` and Hydra's other resolvers.
    setup_globals()
    try:
        config = OmegaConf.create(tree)
        convert = partial(OmegaConf.to_container, resolve=True, throw_on_missing=True)
        entries = {key: config[key] for key in keys}
        return {k: convert(v) if OmegaConf.is_config(v) else v for k, v in entries.items()}
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {_get_first_line(error)}") from error


def instantiate_target(key: str, path: str, arguments: dict[str, Any]) -> Any:
    """Call the class at the import `path`, instantiating any `_target_` nested in `arguments`."""
    try:
        return instantiate({"_target_": path, **arguments}, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(f"{key}={path} cannot be built: {_get_first_line(cause)}") from error


def _to_container(config: Any) -> Any:
    return OmegaConf.to_container(config, enum_to_str=True)


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise Hydra's, OmegaConf's and YAML's errors as an `InputError` of one or two lines."""
    try:
        yield
    except OverrideParseException as error:
        raise InputError(
            f"Cannot read {error.override.lstrip('+')}. A value is a number, a word, true, false, "
            "null or a list like [1,2]."
        ) from error
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        if extra := _PLUGIN_EXTRAS.get(f"{group}/{choice}"):
            raise InputError(
                f'{group}={choice} is not installed. Run pip install ".[{extra}]" in the checkout.'
            ) from error
        if not (group and error.options):
            raise InputError(_get_first_line(error)) from error
        raise make_unknown_choice_error(group, choice, error.options) from error
    except YAMLError as error:
        raise InputError(f"A config is not valid YAML: {' '.join(str(error).split())}") from error
    except (HydraException, OmegaConfBaseException) as error:
        lines = (_get_first_line(cause) for cause in (error, error.__cause__) if cause is not None)
        raise InputError("\n".join(dict.fromkeys(filter(None, lines)))) from error


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
