"""Stata, SPSS and SAS files, read through pyreadstat with their labels and missing codes."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchlogreg.data.arrow import from_numpy, from_strings
from torchlogreg.data.column_names import fold_name
from torchlogreg.data.formats.base import File, Format
from torchlogreg.data.frames import as_column
from torchlogreg.data.options import Layout, check_column_count
from torchlogreg.data.table import DeclaredLevels, Table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.formatting import format_list, quote_value

# pyreadstat returns a Python object per cell, and rereads a compressed file up to each batch.
BATCH_CELLS = 2**22
# The first bytes of each format, by the suffix of pyreadstat's function.
_SIGNATURES = {
    # Before Stata 13: the release, the byte order and the file type.
    "dta": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00",
    "sav": rb"\$FL[23]@",
    "sas7bdat": rb"\x00{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{3}",
}

# A column's label for each code.
type ValueLabels = Mapping[Any, str]


class ReadStatFormat(Format):
    name = "a Stata, SPSS or SAS file"

    def recognises(self, path: Path, start: bytes) -> bool:
        return _identify_file(path, start) is not None

    def batches(self, file: File) -> Iterator[Table]:
        reader, row_offset = _Reader(file), 0
        labels = reader.choose_value_labels()
        declared = {name: DeclaredLevels((*labels[name].values(),), True) for name in labels}
        variable_labels = {
            name: label.strip()
            for name, label in reader.metadata.column_names_to_labels.items()
            if label and label.strip()
        }
        for cells in reader.iterate_chunks(reader.metadata.column_names):
            columns = {
                name: _apply_labels(values, labels[name]) if name in labels else as_column(values)
                for name, values in cells.items()
            }
            rows = pa.table([*columns.values()], [*columns])
            yield Table(
                rows,
                source=file.name,
                row_numbers=np.arange(row_offset, row_offset := row_offset + len(rows)) + 1,
                declared_levels=declared,
                variable_labels=variable_labels,
            )

    def read_layout(self, file: File) -> Layout:
        reader = _Reader(file)
        known_labels = dict.fromkeys(reader.choose_value_labels(), ())
        return Layout(tuple(reader.metadata.column_names), known_labels=known_labels)

    def estimated_bytes(self, file: File) -> int:
        metadata = _Reader(file).metadata
        return max(file.size, 8 * metadata.number_columns * (metadata.number_rows or 0))


FORMAT = ReadStatFormat()


def _identify_file(path: Path, start: bytes) -> str | None:
    # A portable SPSS file begins with arbitrary text.
    default = "por" if path.suffix.lower() == ".por" else None
    return next((kind for kind, regex in _SIGNATURES.items() if re.match(regex, start)), default)


class _Reader:
    def __init__(self, file: File) -> None:
        with file.path.open("rb") as stream:
            self.file, self.kind = file, _identify_file(file.path, stream.read(16))
        self.metadata = self._read_file(self.kind, file.path, metadataonly=True)[1]
        check_column_count(self.metadata.number_columns, file.name)

    def _read_file(self, kind: str | None, path: Path, **arguments: Any) -> tuple[Any, Any]:
        try:
            import pyreadstat
        except ImportError:
            raise InputError(
                f"{self.file.name} is {FORMAT.name}, which needs pyreadstat. "
                'Run pip install "torchlogreg[readstat]".'
            ) from None
        if self.file.options.encoding and kind != "por":
            arguments["encoding"] = self.file.options.encoding
        try:
            return getattr(pyreadstat, f"read_{kind}")(path, output_format="dict", **arguments)
        except (
            pyreadstat.ReadstatError,
            pyreadstat.PyreadstatError,
            ValueError,
            OverflowError,
        ) as error:
            raise InputError(
                f"{path.name} cannot be read as {FORMAT.name} ({error}). Copy it again, or if its "
                "text has another encoding, set data.encoding."
            ) from None

    def iterate_chunks(self, names: list[str]) -> Iterator[dict[str, list[Any]]]:
        """Yield the cells of the columns `names`, with None for each kind of missing value."""
        size = max(1, BATCH_CELLS // max(1, len(names)))
        for start in count(0, size):
            arguments = {"usecols": names, "row_offset": start, "row_limit": size}
            cells = self._read_file(self.kind, self.file.path, **arguments)[0]
            if row_count := max(map(len, cells.values()), default=0):
                yield cells
            if row_count < size:
                return

    def _read_value_labels(self) -> dict[str, ValueLabels]:
        """Return the labels of each column that has some. SAS keeps them in a catalog file."""
        path, label_sets = self.file.path, self.metadata.value_labels
        catalogs = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
        if self.kind == "sas7bdat" and (catalog := next(filter(Path.is_file, catalogs), None)):
            label_sets = self._read_file("sas7bcat", catalog)[1].value_labels
        pairs = self.metadata.variable_to_label.items()
        return {name: _sort_labels(label_sets[key]) for name, key in pairs if key in label_sets}

    def choose_value_labels(self) -> dict[str, ValueLabels]:
        """Return the labels of the columns that are read as categories.

        These are the columns whose every value has a label, or in a related file, those that the
        training data had as labels.
        """
        layout, numeric = self.file.layout, set(map(fold_name, self.file.options.numeric_columns))
        labels = {n: v for n, v in self._read_value_labels().items() if fold_name(n) not in numeric}
        if layout and layout.known_labels is not None:
            known = {fold_name(name): values for name, values in layout.known_labels.items()}
            return {n: v for n, v in labels.items() if _matches_known(v, known.get(fold_name(n)))}
        has_unlabelled, used = set[str](), {name: set[Any]() for name in labels}
        for cells in self.iterate_chunks(list(labels)) if labels else ():
            for name, values in cells.items():
                codes = set(filter(_is_present, set(values)))
                used[name] |= codes & labels[name].keys()
                has_unlabelled.update([name] * (not codes <= used[name]))
        for name in labels:
            if used[name] and name in has_unlabelled:
                pairs = [f"{_format_code(c)} = {labels[name][c]}" for c in sorted(used[name])]
                warnings.warn(
                    f"Column {quote_value(name)} of {self.file.name} has labels for only some of "
                    f"its values ({format_list(pairs)}), so its codes are used. If one of them "
                    "means a missing value, list it in data.missing_values.",
                    InputWarning,
                    stacklevel=2,
                )
        return {name: labels[name] for name in labels if used[name] and name not in has_unlabelled}


def _matches_known(labels: ValueLabels, known: Any) -> bool:
    if known is None:
        return False
    return not known or not {*map(fold_name, known)}.isdisjoint(map(fold_name, labels.values()))


def _is_present(code: Any) -> bool:
    return code is not None and code != "" and code == code


def _format_code(code: Any) -> str:
    return f"{code:.15g}" if isinstance(code, float) else str(code)


def _sort_labels(labels: ValueLabels) -> ValueLabels:
    """Return the non-empty `labels` in order of code. A label of several codes gains its code."""
    texts = {code: text.strip() for code, text in labels.items() if text.strip()}
    counts = Counter(texts.values())
    # Stata's extended missing values have letters as codes.
    codes = sorted(filter(_is_present, texts), key=lambda code: (isinstance(code, str), code))
    return {
        code: f"{texts[code]} ({_format_code(code)})" if counts[texts[code]] > 1 else texts[code]
        for code in codes
    }


def _apply_labels(codes: list[Any], labels: ValueLabels) -> pa.Array:
    """Return the label of each of `codes`, or the code as text if it has none."""
    distinct = list(filter(_is_present, dict.fromkeys(codes)))
    indexes = {code: index for index, code in enumerate(distinct)}
    rows = from_numpy(np.array([indexes.get(code, np.nan) for code in codes], float))
    texts = from_strings([labels.get(code) or _format_code(code) for code in distinct])
    return pa.DictionaryArray.from_arrays(rows.cast(pa.int32()), texts)
