"""A run's output directory. No file that the run did not write is replaced or deleted."""

import json
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from torchlogreg.atomic import remove_temporary_files, replace_atomically, write_durably
from torchlogreg.errors import InputError
from torchlogreg.run_outputs import (
    CONFIG_FILE,
    LOG_FILE,
    OUTPUT_FILES,
    SWEEP_CONFIG_FILE,
    SWEEP_OUTPUT_FILES,
    find_files,
    read_own_config,
)

_RECORD_DIRECTORY = ".hydra"
# Lists the outputs at the end of the last attempt. A killed attempt leaves none.
_MANIFEST_FILE = ".hydra/outputs.json"


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    # The option that sets `path`, as messages name it.
    option: str = "hydra.run.dir"

    def __str__(self) -> str:
        return str(self.display_path)

    @property
    def display_path(self) -> Path:
        is_inside = self.path.is_relative_to(Path.cwd())
        return self.path.relative_to(Path.cwd()) if is_inside else self.path

    @property
    def resume_override(self) -> str:
        return shlex.quote(f"trainer.resume={self}")

    @property
    def model_path(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoints"

    @property
    def _record_path(self) -> Path:
        return self.path / _RECORD_DIRECTORY

    def has_results(self) -> bool:
        has_outputs = bool(find_files(self.path, OUTPUT_FILES))
        return has_outputs and read_own_config(self.path / CONFIG_FILE) is not None

    def has_only_records(self) -> bool:
        return {entry.name for entry in self.path.iterdir()} <= {_RECORD_DIRECTORY, LOG_FILE}

    def require_unused(self) -> None:
        """Reject a directory with results or foreign files. A failed attempt's files may stay."""
        if self.has_results():
            raise InputError(
                f"{self} already holds results. Give another {self.option}, or continue that run "
                f"with {self.resume_override}."
            )
        conflicts = find_files(self.path, OUTPUT_FILES)
        if (self.path / CONFIG_FILE).exists() and not read_own_config(self.path / CONFIG_FILE):
            conflicts.append(CONFIG_FILE)
        if not self._record_path.is_dir():
            conflicts += find_files(self.path, [LOG_FILE])
        self._reject_conflicts(conflicts, f"Give another {self.option}.")

    def require_unused_for_sweep(self) -> None:
        """Reject a directory with results or foreign files. A wholly failed sweep may be rerun."""
        jobs = (RunDirectory(path.parent) for path in self.path.glob(f"*/{_RECORD_DIRECTORY}"))
        if any(directory.has_results() for directory in (self, *jobs)):
            raise InputError(f"{self} already holds results. Give another hydra.sweep.dir.")
        if not read_own_config(self.path / SWEEP_CONFIG_FILE):
            conflicts = find_files(self.path, SWEEP_OUTPUT_FILES)
            self._reject_conflicts(conflicts, "Give another hydra.sweep.dir.")

    def require_resumable(self, data_paths: Iterable[Path]) -> None:
        """Reject files with an output's name that are data, or were added since the run ended."""
        names = find_files(self.path, OUTPUT_FILES)
        try:
            written = json.loads((self.path / _MANIFEST_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            written = names
        resolved_data = {path.resolve() for path in data_paths}
        conflicts = [
            name
            for name in names
            # Older checkpoints may be restored from a backup.
            if (name not in written and not name.startswith("checkpoints/"))
            or (self.path / name).resolve() in resolved_data
        ]
        self._reject_conflicts(conflicts, "Move that out of the run's directory.")

    def _reject_conflicts(self, names: list[str], remedy: str) -> None:
        if names:
            raise InputError(
                f"{self} holds {', '.join(names)}, which this run did not write and would replace "
                f"or delete. {remedy}"
            )

    def remove_if_unused(self) -> None:
        if self.has_only_records():
            shutil.rmtree(self.path, ignore_errors=True)

    def ensure_writable(self) -> None:
        """Create the directory and test writing to it, so that errors come before the fit."""
        path = self.path
        try:
            path.mkdir(parents=True, exist_ok=True)
            for path in self._list_directories():
                # Permission bits would not show a read-only mount, a quota or a full disk.
                with tempfile.TemporaryFile(dir=path, buffering=0) as probe:
                    probe.write(b"0")
        except OSError as error:
            raise self.make_write_error(path, error) from error

    def _list_directories(self) -> list[Path]:
        """Return the existing directories that a run writes to."""
        names = _RECORD_DIRECTORY, "checkpoints", "plots", "tensorboard"
        return [self.path, *filter(Path.is_dir, (self.path / name for name in names))]

    def make_write_error(self, path: Path, error: OSError) -> InputError:
        remedy = f"Give another directory with {self.option}=DIRECTORY."
        if self.has_results():
            remedy = f"Copy {self} to where you can write, and resume the copy."
        return InputError(f"Cannot write to {RunDirectory(path)}: {error.strerror}. {remedy}")

    @contextmanager
    def acquire_lock(self, is_resuming: bool) -> Iterator[None]:
        from filelock import FileLock, Timeout

        # Checked before .hydra/ is created, because it marks an existing log as a run's own.
        if not (is_resuming or self._record_path.exists()):
            self.require_unused()
        try:
            self._record_path.mkdir(exist_ok=True)
            lock = FileLock(self._record_path / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is using {self}. Give another {self.option}.") from None
        except OSError as error:
            raise self.make_write_error(self._record_path, error) from error
        with lock:
            if not is_resuming:
                self.require_unused()
            for path in self._list_directories():
                remove_temporary_files(path)
            yield

    @contextmanager
    def record_outputs(self) -> Iterator[None]:
        """Save the names of the outputs that exist when the block ends, even after an error."""
        manifest = self.path / _MANIFEST_FILE
        manifest.unlink(missing_ok=True)
        try:
            yield
        finally:
            with suppress(OSError), replace_atomically(manifest) as temporary_path:
                temporary_path.write_text(json.dumps(find_files(self.path, OUTPUT_FILES)))

    def record_once(self, name: str, values: dict[str, Any]) -> dict[str, Any]:
        """Save and return `values`, or return the earlier record if the run has results."""
        if self.has_results() and (self._record_path / name).exists():
            return self.read_record(name)
        self.write_records({name: values})
        return values

    def write_records(self, documents: dict[str, Any]) -> None:
        for name, document in documents.items():
            write_durably(self._record_path / name, format_yaml(document).encode())

    def read_record(self, name: str) -> Any:
        try:
            document = yaml.safe_load((self._record_path / name).read_bytes())
        except FileNotFoundError:
            if self.path.is_dir() and self.has_only_records():
                raise InputError(
                    f"{self} holds no settings: its run ended before it had saved them, or done "
                    "any work. Repeat the command that started it."
                ) from None
            document = None
        except (OSError, yaml.YAMLError):
            document = None
        if not isinstance(document, list if name == "overrides.yaml" else dict):
            raise InputError(
                f"trainer.resume={self} is not a run directory: .hydra/{name} cannot be read "
                "there. Give the directory that the run printed."
            )
        return document


def format_yaml(document: Any) -> str:
    dump = partial(yaml.dump, document, sort_keys=False, allow_unicode=True)
    try:
        # libyaml is several times faster than the Python emitter.
        return dump(Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper))
    except UnicodeEncodeError:  # A path with undecodable bytes.
        return dump(Dumper=yaml.SafeDumper)
