"""Atomic writers for CSV and Parquet. No CSV cell can run as a spreadsheet formula."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchlogreg.atomic import replace_atomically
from torchlogreg.data.arrow import ArrowColumn, from_strings, get_value_type
from torchlogreg.data.frames import as_column
from torchlogreg.errors import InputError

# Takes columns by name, each a list, array or Arrow column, and appends their rows to a file.
type WriteRows = Callable[[Mapping[str, Any]], None]

_FORMULA_PATTERN = r"^(\s*[-+=@]|[\t\r])"
_SIGNED_NUMBER_PATTERN = r"^ *[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%? *$"


def write_csv(path: Path, columns: Mapping[str, Any]) -> None:
    """Write `columns`, each a list, array or Arrow column. None and NaN become empty cells."""
    with open_csv_writer(path) as write_rows:
        write_rows(columns)


@contextmanager
def open_csv_writer(path: Path) -> Iterator[WriteRows]:
    """Yield a function that appends rows. `path` is replaced when the block ends without error."""
    with replace_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as sink:

        def write_rows(columns: Mapping[str, Any]) -> None:
            if not sink.tell():
                header = io.StringIO()
                csv.writer(header).writerow(_format_cells(from_strings([*columns])).to_pylist())
                sink.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
            arrays = [_format_cells(as_column(values)) for values in columns.values()]
            # Arrow quotes all text or none. Some spreadsheets also split on semicolons.
            texts = (array for array in arrays if array.type == pa.string())
            matches = (pc.match_substring_regex(text, '[",;\t\r\n]') for text in texts)
            style = "needed" if any(pc.any(match).as_py() for match in matches) else "none"
            options = pa.csv.WriteOptions(
                include_header=False, batch_size=8192, quoting_style=style
            )
            pyarrow.csv.write_csv(pa.table(arrays, [""] * len(arrays)), sink, options)

        yield write_rows


@contextmanager
def open_parquet_writer(path: Path) -> Iterator[WriteRows]:
    """Yield a function that appends rows. `path` is replaced when the block ends without error."""
    from pyarrow import parquet

    with ExitStack() as stack:
        sink = stack.enter_context(stack.enter_context(replace_atomically(path)).open("wb"))
        writer = None

        def write_rows(columns: Mapping[str, Any]) -> None:
            nonlocal writer
            # A column may be dictionary-encoded in only some batches.
            arrays = map(as_column, columns.values())
            rows = pa.table(
                [array.cast(get_value_type(array.type)) for array in arrays], [*columns]
            )
            writer = writer or stack.enter_context(parquet.ParquetWriter(sink, rows.schema))
            try:
                rows = rows.cast(writer.schema)
            except pa.ArrowException as error:
                raise InputError(
                    f"A column changes its type between the input's files ({error}), which "
                    f"{path.name} cannot store. End output in .csv."
                ) from None
            writer.write_table(rows)

        yield write_rows


def _format_cells(column: ArrowColumn) -> ArrowColumn:
    """Return numbers with null for NaN, or text with an apostrophe before each formula."""
    if pa.types.is_floating(column.type):
        if pc.any(is_nan := pc.is_nan(column)).as_py():
            return pc.if_else(is_nan, pa.nulls(len(column), column.type), column)
        return column
    if pa.types.is_integer(column.type):
        return column
    if pa.types.is_timestamp(column.type) and column.type.tz is None:
        # pandas stores a date as its midnight.
        dates = column.cast(pa.date32(), safe=False)
        if pc.all(pc.equal(dates.cast(column.type, safe=False), column)).as_py():
            column = dates
    column = column.cast(pa.string())
    is_formula = pc.match_substring_regex(column, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _SIGNED_NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
