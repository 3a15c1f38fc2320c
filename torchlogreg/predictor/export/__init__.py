"""Exports a saved model, with its encoding, to ONNX, SQL or a Python file.

`program` states the model once, in the form of `expressions`. `onnx`, `sql` and `python` emit it.
"""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from torchlogreg.atomic import replace_atomically, write_through
from torchlogreg.errors import InputError
from torchlogreg.predictor.export.dialects import DIALECTS
from torchlogreg.predictor.export.python import export_python
from torchlogreg.predictor.export.sql import export_sql
from torchlogreg.predictor.output_checks import check_destination
from torchlogreg.predictor.predictor import Predictor, load

_FORMATS = {".onnx": "onnx", ".sql": "sql", ".py": "python"}


def export_model(
    predictor: Predictor | str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str | None = None,
    dialect: str | None = None,
    table: str | None = None,
    keep: Sequence[str] | str = (),
) -> None:
    """Write `predictor`, which may be anything that `load` takes, to the file `output`.

    `format` is "onnx", "sql" or "python", by default that of the suffix of `output`. The query is
    in `dialect` (default "sqlite"), reads `table` (default "input") and also returns `keep`.
    """
    output, keep = Path(output).expanduser(), [keep] if isinstance(keep, str) else keep
    format = format or _FORMATS.get(output.suffix.lower())
    _check_options(format, dialect, {"dialect": dialect, "table": table, "keep": keep})
    predictor = predictor if isinstance(predictor, Predictor) else load(predictor)
    check_destination(output, predictor)
    has_other_suffix = _FORMATS.get(output.suffix.lower()) != format
    if has_other_suffix and output.suffix and output.is_file():
        raise InputError(
            f"output={output} would overwrite a file of another type. Choose another name."
        )
    if format == "onnx":
        from torchlogreg.predictor.export.onnx import export_onnx

        content = export_onnx(predictor)
    elif format == "sql":
        content = export_sql(predictor, dialect or "sqlite", table or "input", keep).encode()
    else:
        content = export_python(predictor).encode()
    try:
        with write_through(output) as destination, replace_atomically(destination) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror or error}.") from None


def _check_options(format: str | None, dialect: str | None, sql_options: dict[str, object]) -> None:
    if format not in _FORMATS.values():
        raise InputError(f"format must be onnx, sql or python{f', not {format!r}' * bool(format)}.")
    if format != "sql" and (keys := [key for key, value in sql_options.items() if value]):
        raise InputError(f"{keys[0]} applies only to format=sql. Remove it.")
    if dialect is not None and dialect not in DIALECTS:
        raise InputError(f"dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}.")
    if format == "onnx" and not find_spec("onnx"):
        raise InputError('format=onnx needs the onnx extra: pip install "torchlogreg[onnx]".')
