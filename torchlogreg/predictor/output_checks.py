"""Rejects an output path that would overwrite a data file or a file of a run."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchlogreg.data.file_set import find_data_files
from torchlogreg.data.options import PATH_KEYS
from torchlogreg.data.read import read_batches
from torchlogreg.errors import InputError
from torchlogreg.predictor.predictor import Predictor
from torchlogreg.run_outputs import (
    CONFIG_FILE,
    OUTPUT_FILES,
    RECORD_FILES,
    SWEEP_CONFIG_FILE,
    SWEEP_OUTPUT_FILES,
    find_files,
    read_own_config,
)

_UNSUPPORTED_SUFFIXES = {".safetensors", ".json", ".xlsx", ".xls", ".ods", ".npz", ".gz", ".zip"}


def check_output(output: Path, input_path: Path, predictor: Predictor) -> None:
    """Raise InputError unless predictions can safely be written to `output`."""
    check_destination(output, predictor, find_data_files(input_path))
    if output.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"Predictions are written as CSV or Parquet, so output={output} would not open. End it "
            "in .csv or .parquet."
        )
    if output.is_file() and _has_training_columns(output.resolve(), predictor):
        raise _build_overwrite_error(output, "a file with the columns of the training data")


def check_destination(output: Path, predictor: Predictor, input_files: Sequence[Path] = ()) -> None:
    """Raise InputError if `output` is read-only, a directory, an input or a file of a run."""
    resolved = output.resolve()
    if resolved.is_file():
        protected = [(path, "the input") for path in input_files]
        protected += [(predictor.path, "the model")] if predictor.path else []
        for directory in _list_run_directories(resolved, predictor):
            protected += _list_run_files(directory)
        for path, description in protected:
            if path.exists() and resolved.samefile(path):
                raise _build_overwrite_error(output, description)
        if not os.access(resolved, os.W_OK):
            raise InputError(f"output={output} is read-only. Choose another name.")
    if output.is_dir():
        raise InputError(f"output={output} is a directory. Name a file in it.")


def _build_overwrite_error(output: Path, description: str) -> InputError:
    return InputError(f"output={output} would overwrite {description}. Choose another name.")


def _list_run_directories(output: Path, predictor: Predictor) -> set[Path]:
    """Return the model's directory, and those whose run could have written `output`."""
    model_directories = [predictor.path.resolve().parent] if predictor.path else []
    return {*model_directories, *output.parents[:2]}


def _list_run_files(directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield (path, description) for each output and data file of a run or sweep in `directory`."""
    if read_own_config(directory / SWEEP_CONFIG_FILE):
        for name in find_files(directory, SWEEP_OUTPUT_FILES):
            yield directory / name, "a file of the sweep"
    if config := read_own_config(directory / CONFIG_FILE):
        patterns = OUTPUT_FILES + RECORD_FILES
        for name in find_files(directory, patterns):
            yield directory / name, "a file of the run"
        for key in PATH_KEYS:
            description = f"the {key.removesuffix('path').replace('_', ' ') or 'training '}file"
            # The data may have been moved or deleted since.
            with suppress(InputError):
                if data_path := config["data"].get(key):
                    yield from ((path, description) for path in find_data_files(data_path))


def _has_training_columns(path: Path, predictor: Predictor) -> bool:
    """Return whether the file `path` has the training columns, as a moved training file does."""
    if not (predictor.layout.named and predictor.layout.columns):
        return False
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        first_batch = next(read_batches(path))
        return tuple(first_batch.columns.column_names) == predictor.layout.columns
    return False
