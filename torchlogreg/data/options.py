"""The options for reading a file, and the layout that a model stores of its training file."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torchlogreg.errors import InputError

MAX_COLUMNS = 100_000
MAX_SHEET_CELLS = 10**8
MAX_LIBSVM_INDEX = 2**25
# The default rules for reading, typing, level matching, scaling, row selection and the event.
# Version 1 is that of model and checkpoint formats 1 and 2.
RULES_VERSION = 2

# The `data` key of each feature file, with that of its label file.
LABEL_PATH_KEYS = {
    "path": "labels_path",
    "test_path": "test_labels_path",
    "validation_path": "validation_labels_path",
}
PATH_KEYS = (*LABEL_PATH_KEYS, *LABEL_PATH_KEYS.values())

type DataPath = str | os.PathLike[str]

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


class EmptyFileError(InputError):
    """A file has no content. It is ignored if the path denotes several files."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each option that is None is detected from the file."""

    encoding: str | None = None
    # One character or its name; a space means any sequence of spaces and tabs.
    delimiter: str | None = None
    header: bool | None = None
    skiprows: int | None = None
    # A sheet's name, or its number counted from 1.
    sheet: str | int | None = None
    index_base: int | None = None
    # Version 1 chooses sheets, headers and index columns as formats 1 and 2 did.
    rules_version: int = RULES_VERSION
    # `data.decimal=comma`, under which cells with a period stay text.
    decimal_comma: bool = False
    # The columns of a Stata, SPSS or SAS file whose codes are not replaced by their value labels.
    numeric_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, TypeError):
                raise InputError(
                    f"data.encoding={self.encoding} is not an encoding. Try utf-8, cp1252 or gbk."
                ) from None
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter, str(self.delimiter))
            if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
                raise InputError(
                    f"data.delimiter={self.delimiter!r} must be one ASCII character, or one of "
                    "tab, space, comma and semicolon."
                )
            object.__setattr__(self, "delimiter", delimiter)
        if not isinstance(self.header, bool | None):
            raise InputError(
                f"data.header={self.header} must be true or false. To skip lines above the "
                "header, set data.skiprows."
            )
        if self.skiprows is not None and (type(self.skiprows) is not int or self.skiprows < 0):
            raise InputError(f"data.skiprows={self.skiprows} must be a non-negative integer.")
        if self.index_base not in (None, 0, 1):
            raise InputError(f"data.index_base={self.index_base} must be 0 or 1.")


@dataclass(frozen=True)
class Layout:
    """The columns of the training file, by which a test file or rows to predict are read."""

    columns: tuple[str, ...] = ()
    named: bool = True
    # The columns that a headerless file of new rows may lack. Empty means the last column.
    target: tuple[str, ...] = ()
    # Both are set only for LIBSVM.
    index_base: int | None = None
    width: int | None = None
    # The rules by which the training file was read.
    rules_version: int = RULES_VERSION
    # Set for rows to predict, each of which needs an output row: the model's levels by column.
    # It is not saved.
    levels: Mapping[str, Collection[str]] | None = field(default=None, compare=False, repr=False)
    # The columns whose codes are replaced by value labels, each with some of its training values
    # or with none. None leaves the choice to the file. It is not saved.
    known_labels: Mapping[str, Collection[str]] | None = field(
        default=None, compare=False, repr=False
    )

    def get_positional_names(self, count: int) -> tuple[str, ...] | None:
        """Return `columns`, with or without the target, if that makes `count` names."""
        target = self.target or self.columns[-1:]
        inputs = tuple(name for name in self.columns if name not in target)
        return next((names for names in (self.columns, inputs) if len(names) == count), None)


def check_column_count(count: int, source: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{source} has {count:,} columns; the limit for a table is {MAX_COLUMNS:,}. "
            "Save wider data as .npz or LIBSVM."
        )
