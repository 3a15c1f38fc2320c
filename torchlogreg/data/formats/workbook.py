"""Workbooks (.xlsx, .xls, .xlsb, .ods), read by calamine: validation and the choice of a sheet."""

import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from torchlogreg.data.arrow import to_rows
from torchlogreg.data.column_names import fold_name
from torchlogreg.data.formats.base import ZIP_MAGIC, File, Format, list_zip_members
from torchlogreg.data.formats.worksheet import Worksheet, load_sheet, parse_column_letters
from torchlogreg.data.layout.cells import get_nonempty
from torchlogreg.data.options import MAX_SHEET_CELLS
from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, InputWarning

log = logging.getLogger(__name__)


class WorkbookFormat(Format):
    name = "a workbook"

    def recognises(self, path: Path, start: bytes) -> bool:
        if not start.startswith(ZIP_MAGIC):
            return start.startswith(b"\xd0\xcf\x11\xe0")
        members = list_zip_members(path)
        if {"[Content_Types].xml", "content.xml"}.intersection(members):
            return True
        if not any(member.endswith(".npy") for member in members):
            raise InputError(f"{path.name} is a zip archive. Unpack it and name the table inside.")
        return False

    def batches(self, file: File) -> list[Table]:
        import fastexcel

        _check_sheet_sizes(file.path)
        try:
            # Given bytes, calamine detects the format from the content instead of the file name.
            book = fastexcel.read_excel(file.path.read_bytes())
            return Worksheet(file, book, *_choose_sheet(book, file)).read_tables()
        except fastexcel.FastExcelError as error:
            raise InputError(
                f"{file.name} cannot be read as a workbook ({str(error).splitlines()[0]}). If it "
                "is damaged or has a password, save it again without one."
            ) from None

    def estimated_bytes(self, file: File) -> int:
        if not zipfile.is_zipfile(file.path):
            return file.size
        # A cell takes about four times as many bytes in XML as in a table.
        return sum(list_zip_members(file.path).values()) // 4


FORMAT = WorkbookFormat()


def _check_sheet_sizes(path: Path) -> None:
    """Reject a huge sheet: calamine allocates all its cells, and aborts the process on failure."""
    with suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as archive:
        for member in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(member) as xml:
                start = xml.read(4096)
                declared = re.findall(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', start)
                if _compute_bounding_area(declared) <= MAX_SHEET_CELLS:
                    continue
                # Formatting alone can enlarge the declared size, so find the cells with content.
                cells = re.finditer(rb'<c r="([A-Z]+)(\d+)"[^>/]*>(?!</c>)', start + xml.read())
            if (area := _compute_bounding_area(cell.groups() for cell in cells)) > MAX_SHEET_CELLS:
                raise InputError(
                    f"A sheet of {path.name} spans {area:,} cells; the limit is "
                    f"{MAX_SHEET_CELLS:,}. Delete the cells far from the table (Ctrl+End shows "
                    "the last), or save it as CSV."
                )


def _compute_bounding_area(cells: Iterable[tuple[bytes, ...]]) -> int:
    """Return the cell count of the rectangle from A1 that contains all (letters, row) `cells`."""
    row_count, last_column = 0, (0, b"")
    for letters, row in cells:
        row_count, last_column = max(row_count, int(row)), max(last_column, (len(letters), letters))
    return row_count * parse_column_letters(last_column[1])


def _load_visible_sheets(book: Any) -> dict[str, pa.Table]:
    """Return the cells of each visible, non-empty sheet as text."""
    options = {"header_row": None, "skip_rows": 0, "dtypes": "string"}
    sheets = (book.load_sheet(name, **options) for name in book.sheet_names)
    visible = (sheet for sheet in sheets if sheet.visible == "visible" and sheet.width)
    return {sheet.name: pa.Table.from_batches([sheet.to_arrow()]) for sheet in visible}


def _choose_sheet(book: Any, file: File) -> tuple[str, pa.Table]:
    """Return the name and cells of `data.sheet`, else of the best match, else of the largest."""
    names, options, layout = book.sheet_names, file.options, file.layout
    if (requested := options.sheet) is not None:
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        name = str(requested) if str(requested) in names else by_number.get(str(requested))
        if name is None:
            advice = f"Set data.sheet to one of {names}."
            raise InputError(f"{file.name} has no sheet {requested!r}. {advice}")
        return name, load_sheet(book, name, dtypes="string")

    sheets = _load_visible_sheets(book) if len(names) > 1 and options.rules_version > 1 else {}
    sheets = sheets or {name: load_sheet(book, name, dtypes="string") for name in names}
    sizes = {name: sum(len(c) - c.null_count for c in sheets[name].columns) for name in sheets}
    heads = {
        name: {frozenset(map(fold_name, get_nonempty(row))) for row in to_rows(cells[:50])}
        for name, cells in sheets.items()
    }
    expected = set(map(fold_name, layout.columns if layout and layout.named else ()))
    matching = [n for n in sheets if any(2 * len(expected & r) > len(expected) for r in heads[n])]
    if len(matching) > 1:
        problem = f"Sheets {matching} of {file.name} all have the model's columns."
        raise InputError(f"{problem} Choose with data.sheet.")
    name = matching[0] if matching else max(sizes, key=sizes.__getitem__)
    if others := [other for other in sheets if other != name and sizes[other]]:
        message = f"{file.name}: reading sheet {name!r} and not {others}. Choose with data.sheet."
        # Another sheet may contain more of the data if it is large, or has the same header.
        headers = {row for row in heads[name] if len(row) > 1}
        if not matching and any(10 * sizes[n] > sizes[name] or heads[n] & headers for n in others):
            warnings.warn(message, InputWarning, stacklevel=2)
        else:
            log.info("%s", message)
    return name, sheets[name]
