"""Composes a run's config from its overrides, as plain containers.

Composing with Hydra takes longer than a small fit. The files in conf/ need only a recursive merge,
so Hydra is called only for a user's config directory or for its own keys, and then once for each
distinct choice of groups.
"""

import re
from collections.abc import Callable
from contextlib import chdir
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import partial, reduce
from itertools import product
from pathlib import Path
from typing import Any

from torchlogreg.cli.config import quoting
from torchlogreg.cli.config.catalog import get_groups, read_config_file, read_default_choices
from torchlogreg.cli.config.overrides import (
    DIRECTORY_KEYS,
    SWEEPER_PARAMS,
    MultipleValuesError,
    Overrides,
    add_implied_choices,
    find_swept_keys,
    format_hydra_arguments,
    parse_hydra_arguments,
    parse_train_arguments,
)
from torchlogreg.cli.config.saved_config import Config, add_saved_overrides
from torchlogreg.errors import InputError

Tree = dict[str, Any]

# In the repr of a file: a float such as 1e-4 or a date, which PyYAML and OmegaConf parse
# differently, or a `hydra` node.
_NEEDS_HYDRA = re.compile(r"'[-+.\d_]+[eE][-+]?\d+'|datetime\.|'hydra':")
_TIMESTAMP = re.compile(r"(?<!\\)\$\{now:(%[-%\w]+)\}")


@dataclass(frozen=True)
class Composition:
    overrides: Overrides
    # The sections and the `hydra` node, with interpolations unresolved.
    tree: Tree

    @property
    def choices(self) -> dict[str, str]:
        return self.tree["hydra"]["runtime"]["choices"]

    @property
    def is_sweep(self) -> bool:
        return self.tree["hydra"].get("mode") == "MULTIRUN"

    @property
    def job_overrides(self) -> Overrides:
        """The overrides that define the job: all but Hydra's own, and the search path."""
        return {
            key: value
            for key, value in self.overrides.items()
            if key == "hydra.searchpath" or not key.startswith(("hydra.", "hydra/"))
        }

    @property
    def refers_to_hydra_node(self) -> bool:
        hydra = self.tree["hydra"]
        tree = self.tree | {"hydra": (hydra["run"]["dir"], hydra["sweep"]["dir"])}
        return "${hydra" in repr(tree)

    @property
    def needs_hydra_runtime(self) -> bool:
        """Whether the config uses a Hydra feature that acts while jobs run, such as a callback."""
        hydra = self.tree["hydra"]
        if "launcher" not in hydra:
            return False
        plugins = hydra["launcher"]["_target_"], hydra["sweeper"]["_target_"]
        return bool(
            self.refers_to_hydra_node
            or any(hydra[key] for key in ("callbacks", "verbose", "output_subdir"))
            or any(hydra[key].get("root") for key in ("hydra_logging", "job_logging"))
            or hydra["job"]["env_set"]
            or hydra["sweep"]["subdir"] != "${hydra.job.num}"
            or not all(target.endswith((".BasicLauncher", ".BasicSweeper")) for target in plugins)
        )

    def resolve_sections(self) -> Config:
        """Return the tree without its `hydra` node, with interpolations resolved."""
        keys = [key for key in self.tree if key != "hydra"]
        return quoting.resolve_interpolations(self.tree, keys)

    def resolve_output_path(self) -> Path:
        """Return the run's or the sweep's directory. A plain timestamp needs no OmegaConf."""
        key, now = DIRECTORY_KEYS[self.is_sweep], datetime.now()
        template = reduce(dict.__getitem__, key.split("."), self.tree)
        tree = self.tree | {key: _TIMESTAMP.sub(lambda m: now.strftime(m[1]), str(template))}
        return quoting.make_path(quoting.resolve_interpolations(tree, [key])[key]).absolute()

    def run_with_hydra(self, task: Callable[["Composition", Path], Any], output_path: Path) -> Any:
        """Have Hydra call `task` with each job's composition and output path."""
        from torchlogreg.cli.config.hydra_runtime import run_jobs

        location = {DIRECTORY_KEYS[self.is_sweep]: quoting.quote_literal(str(output_path))}
        arguments = format_hydra_arguments(self.overrides | location)
        return run_jobs(partial(_run_hydra_job, task), arguments, self.is_sweep)


def _run_hydra_job(task: Callable[[Composition, Path], Any], tree: Tree) -> Any:
    arguments, runtime = tree["hydra"]["overrides"], tree["hydra"]["runtime"]
    overrides = parse_hydra_arguments([*arguments["task"], *arguments["hydra"]])
    # Relative paths are relative to the shell's directory, wherever a launcher starts the job.
    with chdir(runtime["cwd"]):
        return task(Composition(overrides, tree), Path(runtime["output_dir"]))


def parse_overrides(arguments: list[str], is_sweep: bool) -> Overrides:
    """Return the overrides of `arguments`, with the implied choices or a resumed run's own."""
    overrides = parse_train_arguments(arguments, is_sweep)
    # Either key sets the output directory, for a single run and for a sweep.
    if (other_key := DIRECTORY_KEYS[not is_sweep]) in overrides:
        overrides.setdefault(DIRECTORY_KEYS[is_sweep], overrides.pop(other_key))
    if overrides.get("trainer.resume", "null") == "null":
        return add_implied_choices(overrides)
    if is_sweep:
        raise InputError(
            "trainer.resume continues one run. Remove -m, and name one job's directory."
        )
    return add_saved_overrides(overrides)


def compose_run(arguments: list[str]) -> Composition:
    """Compose a single run, or a sweep if the recipe sets `hydra.mode: MULTIRUN`."""
    try:
        overrides = parse_overrides(arguments, is_sweep=False)
    except MultipleValuesError:
        keys = "experiment", "hydra.searchpath", "hydra.mode"
        overrides = {k: v for k, v in parse_hydra_arguments(arguments).items() if k in keys}
        if not compose_config(overrides).is_sweep:
            raise
        return compose_sweep(arguments)
    composition = compose_config(overrides)
    return compose_sweep(arguments) if composition.is_sweep else composition


def compose_sweep(arguments: list[str]) -> Composition:
    """Compose what the jobs share. `hydra.sweeper.params` sets the keys without an override."""
    overrides = parse_overrides(arguments, is_sweep=True) | {"hydra.mode": "MULTIRUN"}
    composition = compose_config(overrides)
    if not (params := composition.tree["hydra"].get("sweeper", {}).get("params")):
        return composition
    added = [f"{key}={value}" for key, value in params.items() if key.lstrip("+") not in overrides]
    return compose_sweep([*added, *arguments, f"{SWEEPER_PARAMS}=null"])


def expand_sweep(overrides: Overrides) -> list[Overrides]:
    """Return the overrides of each job: every combination of the swept values."""
    from torchlogreg.cli.config.hydra_runtime import list_sweep_values

    values = {key: list_sweep_values(key, overrides[key]) for key in find_swept_keys(overrides)}
    return [overrides | dict(zip(values, job, strict=True)) for job in product(*values.values())]


def compose_config(overrides: Overrides, cache: dict[str, Tree] | None = None) -> Composition:
    """Compose `overrides` without the swept ones. `cache` holds a tree per choice of groups."""
    cache, swept_keys = {} if cache is None else cache, find_swept_keys(overrides)
    fixed = {key: text for key, text in overrides.items() if key not in swept_keys}
    values = {key: text for key, text in fixed.items() if _is_value_override(key, text)}
    choices = {key: text for key, text in fixed.items() if key not in values}
    if (cache_key := repr(choices)) not in cache:
        cache[cache_key] = _merge_builtin_choices(choices) or _compose_with_hydra(choices)
    composition = Composition(overrides, apply_values(cache[cache_key], values))
    if composition.refers_to_hydra_node:
        # Entries such as hydra.job.override_dirname depend on every override.
        return Composition(overrides, _compose_with_hydra(fixed))
    return composition


def apply_values(tree: Tree, values: Overrides) -> Tree:
    """Return a copy of `tree` in which each dotted key of `values` is set."""
    tree = deepcopy(tree)
    for key, text in values.items():
        update = quoting.parse_value(key, text)
        for name in reversed(key.split(".")):
            update = {name: update}
        tree = _merge_trees(tree, update)
    return tree


def _is_value_override(key: str, text: str) -> bool:
    if key == "hydra.mode":
        return text in ("RUN", "MULTIRUN")
    return key in DIRECTORY_KEYS or ("." in key and not key.startswith("hydra."))


def _merge_builtin_choices(overrides: Overrides) -> Tree | None:
    """Return the tree for the choices in `overrides`, or None if it takes more than a merge."""
    if not all(choice in get_groups().get(group, ()) for group, choice in overrides.items()):
        return None
    choices = read_default_choices("config") | overrides
    recipe_name = f"experiment/{choices['experiment']}"
    recipe_choices = read_default_choices(recipe_name)
    choices |= recipe_choices | overrides
    if not all(choice in get_groups().get(group, ()) for group, choice in choices.items()):
        return None
    files = {group: read_config_file(f"{group}/{choice}") for group, choice in choices.items()}
    recipe = dict(files.pop("experiment"))
    # A file that a user adds to conf/ may include other files.
    has_includes = len(recipe.pop("defaults", ())) != len(recipe_choices)
    if has_includes or "'defaults':" in repr(files) or _NEEDS_HYDRA.search(repr((files, recipe))):
        return None
    primary = {key: value for key, value in read_config_file("config").items() if key != "defaults"}
    runtime = {"hydra": {"runtime": {"choices": choices}}}
    return reduce(_merge_trees, (primary, files, recipe, runtime))


def _merge_trees(tree: Tree, update: Tree) -> Tree:
    """Return `tree` with `update` merged into it recursively. Neither argument is modified."""
    return tree | {
        key: _merge_trees(tree[key], value)
        if isinstance(value, dict) and isinstance(tree.get(key), dict)
        else value
        for key, value in update.items()
    }


def _compose_with_hydra(overrides: Overrides) -> Tree:
    from torchlogreg.cli.config.hydra_runtime import compose_tree

    return compose_tree(format_hydra_arguments(overrides))
