"""File formats. Each module here that defines `FORMAT` is discovered automatically."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from torchlogreg.data.formats.base import Format
from torchlogreg.errors import InputError


def detect_format(path: Path) -> Format:
    """Return the format that recognises the file's first 16 bytes; text is the fallback."""
    try:
        with path.open("rb") as stream:
            start = stream.read(16)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return next(format for format in _load_formats() if format.recognises(path, start))


@cache
def _load_formats() -> list[Format]:
    names = sorted((module.name for module in pkgutil.iter_modules(__path__)), key="text".__eq__)
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return [module.FORMAT for module in modules if hasattr(module, "FORMAT")]
