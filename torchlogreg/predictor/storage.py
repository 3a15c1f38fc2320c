"""Reads, validates and writes model.safetensors: tensors, a JSON document and their checksum."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from torchlogreg.atomic import replace_atomically, write_durably
from torchlogreg.checksum import compute_checksum
from torchlogreg.data.options import MAX_LIBSVM_INDEX
from torchlogreg.errors import InputError
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.encoders import (
    CategoryEncoder,
    ColumnEncoder,
    HashedCategoryEncoder,
    TextEncoder,
)
from torchlogreg.features.encoders.matrix import MatrixEncoder
from torchlogreg.features.encoders.polynomial import check_polynomial_size
from torchlogreg.features.target import Target
from torchlogreg.predictor.codec import Tensors
from torchlogreg.predictor.migration import migrate_model
from torchlogreg.predictor.model_schema import MODEL, SavedModel

MODEL_FILE = "model.safetensors"
# In a sweep directory: the relative run directory of the best job for each data set.
BEST_RUNS_FILE = "best.json"
FORMAT = "torchlogreg"
FORMAT_VERSION = 3
# The document is a tensor of bytes, because safetensors limits its header to 100 MB.
_DOCUMENT = "document"
_DECODING_ERRORS = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


def write_model(path: Path, model: SavedModel) -> None:
    tensors: Tensors = {}
    document = json.dumps(MODEL.encode(model, "", tensors), separators=(",", ":"))
    tensors[_DOCUMENT] = np.frombuffer(document.encode(), np.uint8)
    # safetensors writes an array's buffer in memory order and ignores its strides.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    content = save(tensors, metadata | {"checksum": compute_checksum(metadata, tensors)})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, *_sort_header(content))
    except OSError as error:
        raise InputError(f"The model cannot be saved as {path}: {error.strerror}.") from None


def _sort_header(content: bytes) -> tuple[bytes, bytes, memoryview]:
    """Return `content` in pieces, with sorted header keys so that equal models are equal files."""
    header_end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:header_end])
    header = json.dumps(entries, sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little"), header, memoryview(content)[header_end:]


def find_model_file(location: Path) -> Path:
    """Return the model file of `location`: a model file, a run directory or a sweep directory."""
    path = location / MODEL_FILE if location.is_dir() else location
    if path.is_file():
        return path
    if not location.is_dir():
        raise InputError(
            f"{location.absolute()} does not exist. Name the directory of a finished run."
        )
    if (location / BEST_RUNS_FILE).is_file():
        return find_model_file(_read_best_run(location))
    candidates = sorted(location.glob(f"*/{MODEL_FILE}")) or sorted(
        location.glob(f"*/*/{MODEL_FILE}")
    )
    example = f", such as {candidates[-1].parent}" if candidates else ""
    raise InputError(
        f"{location} holds no {MODEL_FILE}. Name the directory of a finished run{example}."
    )


def write_best_runs(sweep_directory: Path, run_directories: Sequence[Path]) -> None:
    """Record `run_directories`, the best run for each data set, in `sweep_directory`."""
    relative = [
        Path(os.path.relpath(directory, sweep_directory)).as_posix()
        for directory in run_directories
    ]
    with replace_atomically(sweep_directory / BEST_RUNS_FILE) as temporary_path:
        temporary_path.write_text(json.dumps({"best": relative}) + "\n", encoding="utf-8")


def _read_best_run(sweep_directory: Path) -> Path:
    try:
        best = [
            sweep_directory / name
            for name in json.loads((sweep_directory / BEST_RUNS_FILE).read_bytes())["best"]
        ]
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(
            f"{sweep_directory / BEST_RUNS_FILE} is damaged. Name one job's directory."
        ) from None
    if len(best) > 1:
        raise InputError(
            f"The jobs of {sweep_directory} were trained on different data, so they cannot be "
            f"ranked. Name the best for your data: {', '.join(map(str, best[:10]))}."
        )
    if not best or best[0].resolve() == sweep_directory.resolve():
        raise InputError(
            f"No job of {sweep_directory} was scored on validation rows, so none is best. "
            "Name one job's directory; leaderboard.csv lists them."
        )
    return best[0]


def read_model(path: Path) -> SavedModel:
    """Return the validated content of the model file `path`, migrating older formats."""
    metadata, tensors = _read_tensors(path)
    checksum = metadata.pop("checksum", None)
    try:
        if checksum is None and int(metadata["format_version"]) < 3:
            document = migrate_model(metadata, tensors)
        elif checksum == compute_checksum(metadata, tensors):
            document = json.loads(tensors[_DOCUMENT].tobytes())
        else:
            raise ValueError("its checksum does not match its content")
        model: SavedModel = MODEL.decode(document, "", tensors)
        validate_model(model)
    except _DECODING_ERRORS as error:
        cause = f"{error} is absent" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is damaged: {cause}. Copy it again from the run's directory."
        ) from None
    return model


def _read_tensors(path: Path) -> tuple[dict[str, str], Tensors]:
    try:
        # safetensors reports a file that it may not read as one that does not exist.
        path.open("rb").close()
        with safe_open(path, "numpy") as file:
            metadata = dict(file.metadata() or {})
            _check_format(metadata.get("format"), metadata.get("format_version", ""), path)
            return metadata, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a saved model ({error}). Copy it again from the "
            "run's directory."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def _check_format(name: str | None, version: str, path: Path) -> None:
    if name != FORMAT or not version.isdecimal() or len(version) > 9:
        raise InputError(
            f"{path} is not a torchlogreg model. Name a run's directory or {MODEL_FILE}."
        )
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this torchlogreg reads up to "
            f"{FORMAT_VERSION}. Upgrade torchlogreg."
        )


def validate_model(model: SavedModel) -> None:
    """Raise ValueError if the fields of the decoded `model` contradict each other."""
    output_count, term_count = model.weight.shape
    target, class_count = model.target, len(model.target.labels)
    _validate_target(target)
    _validate_encoder(model.encoder, term_count)
    family = model.family
    _require(family.link == model.link, "a multilabel target needs a sigmoid link")
    logit_count = output_count if model.bias is None else len(model.bias)
    _require(family.count_outputs(logit_count) == output_count, "bias does not match weight")
    _require(family.count_classes(logit_count) == class_count, "weight needs one row per class")
    _require(not family.is_conditional or class_count == 2, "a conditional link needs two labels")
    if family.is_ordered:
        is_decreasing = model.bias is not None and bool((np.diff(model.bias) < 0).all())
        _require(is_decreasing, "an ordinal model needs a strictly decreasing bias")
    _require(model.encoder.width == term_count, "weight needs one column per term")
    _require(model.means is None or len(model.means) == term_count, "means does not match weight")
    if covariance := model.covariance:
        block_count = 1 if family.couples_outputs else output_count
        size = (output_count * term_count + logit_count) // block_count
        shapes = (
            covariance.center.shape,
            covariance.matrix.shape,
            covariance.null_directions.shape[:2],
        )
        expected = (term_count,), (block_count, size, size), (block_count, size)
        _require(shapes == expected, "covariance does not match weight")
    matrix_width = model.encoder.schema.block_width
    _require(target.schema.block_width == matrix_width, "target.table.matrix_width is wrong")
    libsvm_width = model.layout.width
    _require(libsvm_width in (None, matrix_width), "libsvm_width is wrong")


def _validate_target(target: Target) -> None:
    class_count = len(target.labels)
    _require(class_count >= 2 and bool(target.columns), "target needs a column and two labels")
    _require(len(target.columns) in (1, class_count), "target needs one column per label")
    indexes = [target.reference, *target.class_indexes.values()]
    _require(max(indexes) < class_count, "a class index is out of range")


def _validate_encoder(encoder: Encoder, term_count: int) -> None:
    matrix = encoder.matrix_encoder
    if matrix:
        _validate_matrix(matrix, term_count)
    schema, matrix_width = encoder.schema, matrix.input_width if matrix else 0
    _require(schema.block_width == matrix_width, "matrix_width does not match matrix.width")
    _require(len(schema.block_names or ()) in (0, matrix_width), "matrix_names is wrong")
    for column_encoder in encoder.column_encoders:
        _validate_column(column_encoder)
    if encoder.formula:
        _require(not (encoder.polynomial or (matrix and matrix.width)), "formula needs all terms")
        encoder.formula.validate_references()
    if polynomial := encoder.polynomial:
        # This bounds the number of products before they are enumerated.
        check_polynomial_size(1, len(polynomial.input_indexes), polynomial.degree)
        input_count = encoder.dense_width - len(polynomial.factors)
        _require(
            max(polynomial.input_indexes, default=-1) < input_count, "term_indexes is out of range"
        )


def _validate_matrix(matrix: MatrixEncoder, term_count: int) -> None:
    _require(matrix.input_width <= max(term_count, MAX_LIBSVM_INDEX + 1), "matrix is too wide")
    _require(
        len(matrix.input_names or ()) in (0, matrix.input_width), "matrix.column_names is wrong"
    )
    _require(
        max(matrix.selected_indexes or [-1]) < matrix.input_width,
        "selected_indexes is out of range",
    )
    _require(matrix.means is None or len(matrix.means) == matrix.width, "matrix.means is wrong")


def _validate_column(encoder: ColumnEncoder) -> None:
    if isinstance(encoder, CategoryEncoder):
        level_count = len(encoder.levels)
        _require(len(encoder.frequencies) == level_count, "frequencies needs one value per level")
        _require(bool(np.isclose(encoder.frequencies.sum(), 1)), "frequencies does not sum to 1")
        _require((encoder.reference_index or 0) < level_count, "reference_index is out of range")
        _require((encoder.pooled_index or 0) < level_count, "pooled_index is out of range")
    elif isinstance(encoder, HashedCategoryEncoder):
        _require(max(encoder.buckets, default=0) < 2**encoder.bits, "buckets is out of range")
    elif isinstance(encoder, TextEncoder):
        ranges = [lengths for lengths in (encoder.ngrams, encoder.char_ngrams) if lengths]
        are_valid = all(len(lengths) == 2 and lengths[0] <= lengths[1] for lengths in ranges)
        _require(bool(ranges) and are_valid, "ngrams or char_ngrams is not a range")
        _require(len(encoder.idf) == len(encoder.vocabulary), "idf needs one value per word")
        _require(bool((encoder.idf > 0).all()), "idf is not positive")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
