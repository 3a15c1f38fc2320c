"""Detection of the header and the first data row in a text file or worksheet."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from statistics import median

from torchlogreg.data.column_names import deduplicate_names, fold_name, normalize_name
from torchlogreg.data.formats.base import File
from torchlogreg.data.layout.cells import (
    ColumnProfile,
    Row,
    format_row,
    get_nonempty,
    is_number_like,
    is_word,
)
from torchlogreg.data.layout.subtotals import SubtotalDetector
from torchlogreg.data.options import check_column_count
from torchlogreg.errors import InputError, InputWarning

log = logging.getLogger(__name__)

SAMPLE_ROWS = 200
# A header below this many rows requires data.skiprows.
_SEARCH_ROWS = 50
_IDENTIFIER = re.compile(r"[^\W\d]+\d?")
_TEXT_COLUMN_NAME = re.compile(
    r"(?i)(^|_)(text|message|body|content|comment|review|sentence|tweet|title|subject|description"
    r"|sms|email|url|name|id)$"
)


@dataclass(frozen=True)
class Header:
    """The position and the column names of the table within the rows of a file."""

    # The index of the first data row.
    data_start: int
    # The number of cells per row, and the indexes of those that are not empty margins.
    width: int
    column_indexes: range
    names: tuple[str, ...]
    # The header row verbatim, which concatenated files repeat. None without a header row.
    cells: Row | None
    profiles: Sequence[ColumnProfile]
    subtotals: SubtotalDetector
    # For rows to predict: the model's levels, by the index of their column in the file.
    levels: Mapping[int, Collection[str]] | None = None

    def is_trained_level(self, column_index: int, cell: str) -> bool:
        return fold_name(cell) in map(fold_name, (self.levels or {}).get(column_index, ()))


def find_header(rows: Sequence[Row], file: File, allow_row_names: bool = False) -> Header:
    """Locate the table in the first `rows` of `file`, and report the rows skipped above it.

    With `allow_row_names`, the header may lack the first column's name, as R writes it.
    """
    options, layout = file.options, file.layout
    if not any(map(get_nonempty, rows)):
        raise file.make_empty_error()
    check_column_count(max(map(len, rows)), file.name)
    sample = _HeadSample(rows, options.rules_version)
    if options.header is False:
        index = None
    elif options.header and options.skiprows is not None:
        index = sample.first_nonempty
    else:
        index = sample.find_known_header(layout.columns) if layout else None
        if index is None:
            index = sample.detect_header()
            # If the training file had no header, a few rows of words are too little evidence.
            if index is not None and layout and not layout.named and not sample.is_certain(index):
                index = None
        if index is None and options.header:
            index = sample.full_rows[0]

    if index is None:
        header = _build_positional_header(sample, file)
    else:
        header = _build_named_header(sample, index, file.name, allow_row_names)
    if layout and layout.levels is not None:
        header = _apply_levels(header, layout.levels, rows, index)
    if skipped := [i for i in range(header.data_start) if i != index and sample.cell_counts[i]]:
        message = (
            f"{file.name}: {len(skipped)} row(s) above the data, such as "
            f"{format_row(rows[skipped[0]])}, are taken for titles and left out. If that is wrong, "
            "set data.skiprows and data.header."
        )
        if index is not None and all(i < index and sample.is_title(i) for i in skipped):
            log.info("%s", message)
        else:
            warnings.warn(message, InputWarning, stacklevel=2)
    return header


def _apply_levels(
    header: Header, levels: Mapping[str, Collection[str]], rows: Sequence[Row], index: int | None
) -> Header:
    """Attach the model's `levels`. A row below header row `index` with such a level is data."""
    by_name = {fold_name(name): values for name, values in levels.items()}
    columns = zip(header.column_indexes, map(fold_name, header.names), strict=True)
    header = replace(header, levels={i: by_name[name] for i, name in columns if name in by_name})
    for row in range(header.data_start if index is None else index + 1, header.data_start):
        if any(header.is_trained_level(i, cell) for i, cell in enumerate(rows[row]) if cell):
            return replace(header, data_start=row)
    return header


class _HeadSample:
    """The first rows of a file. Methods compare the row at `index` with the column profiles."""

    def __init__(self, rows: Sequence[Row], rules_version: int) -> None:
        self.rows, self.rules_version = rows, rules_version
        self.cell_counts = counts = [len(get_nonempty(row)) for row in rows]
        self.first_nonempty = next(index for index, count in enumerate(counts) if count)
        median_count = median([count for count in counts if count > 1] or [1])
        # Titles and notes fill one or two cells, whereas headers and data fill most.
        full_rows = [index for index, count in enumerate(counts) if count > median_count / 2]
        metadata_rows = self._find_metadata_rows(median_count)
        self.full_rows = [index for index in full_rows if index not in metadata_rows] or full_rows
        lengths = Counter(len(rows[index]) for index in self.full_rows)
        self.width = max(lengths, key=lambda length: (lengths[length], length))
        columns = zip_longest(*(rows[index] for index in self.full_rows), fillvalue="")
        self.profiles = list(map(ColumnProfile, columns))

    def _find_metadata_rows(self, median_count: float) -> set[int]:
        """Return the indexes of rows like `Source: shop`, or of narrow rows above a blank row."""
        indexes = set()
        for index in range(self.first_nonempty, min(len(self.rows), _SEARCH_ROWS)):
            if not (cells := get_nonempty(self.rows[index])):
                return set(range(index))
            key = (cells[1:] if cells[0] == "#" else cells)[:1]
            if key and key[0].endswith(":") and not cells[-1].endswith(":"):
                indexes.add(index)
            elif len(cells) >= median_count or not is_word(self.rows[index][0]):
                break
        return indexes

    def find_known_header(self, names: Sequence[str]) -> int | None:
        """Return the index of the first row that consists mostly of `names`, if any."""
        expected = set(map(fold_name, names))
        for index, row in enumerate(self.rows[:_SEARCH_ROWS]):
            found, count = expected.intersection(map(fold_name, row)), self.cell_counts[index]
            # Names such as 0, 1 and 2 could be data, unless they are in the same order.
            are_names = not all(map(is_number_like, found)) or get_nonempty(row) == [*names[:count]]
            if are_names and index in self.full_rows and 2 * len(found) > min(len(expected), count):
                return index
        return None

    def detect_header(self) -> int | None:
        """Return the index of the header row, or None if the table starts with data."""
        first, counts = self.full_rows[0], self.cell_counts
        header = first if self._is_header(first) else None
        for index in self.full_rows[1:_SEARCH_ROWS]:
            # Export metadata has any content, but is narrower or ends with a blank row.
            is_separate = not counts[index - 1] or counts[index] > max(counts[:index])
            if is_separate and self._labels_numbers(index) and self.rows[index] != self.rows[first]:
                header = index
                break
        if header is None:
            return None
        # Of consecutive header rows (groups, names, units), that of names has most distinct cells.
        last = header
        while last + 1 < len(self.rows) - 1 and self._labels_numbers(last + 1):
            last += 1
        return max(range(last, header - 1, -1), key=self._count_distinct_names)

    def is_title(self, index: int) -> bool:
        """Return whether the row has too few cells for a header, and no cell that is like data."""
        _, numbers, _, known = self._count_cell_types(index)
        return index not in self.full_rows and not numbers + known

    def is_certain(self, index: int) -> bool:
        """Return whether the row differs enough from the data to be a header beyond doubt."""
        words, _, unknown, _ = self._count_cell_types(index)
        return words > 0 or (unknown > 0 and len(self.full_rows) >= 20)

    def skip_header_rows(self, index: int) -> int:
        """Return the index of the first data row below the header row `index`."""
        index += 1
        while index < len(self.rows) - 1 and (self._labels_numbers(index) or self._is_units(index)):
            index += 1
        return index

    def find_first_data_row(self) -> int:
        """Return the index of the first row that is full, or whose few cells suit their columns."""
        for index, row in enumerate(self.rows[: self.full_rows[0]]):
            words, numbers, _, known = self._count_cell_types(index)
            if len(row) == self.width and numbers + known and not words:
                return index
        return self.full_rows[0]

    def _pair_with_profiles(self, index: int) -> Iterator[tuple[str, ColumnProfile]]:
        return zip(map(str.strip, self.rows[index]), self.profiles, strict=False)

    def _count_cell_types(self, index: int) -> tuple[int, int, int, int]:
        """Count the cells of row `index` as (words, numbers, unknown, known).

        Words and numbers are counted in numeric columns, and the others in categorical columns.
        A level is known if its column's profile has it more than once.
        """
        words = numbers = unknown = known = 0
        for cell, profile in self._pair_with_profiles(index):
            if profile.is_numeric:
                words += is_word(cell)
                numbers += is_number_like(cell)
            elif profile.is_categorical and cell:
                unknown += profile.counts[cell] <= 1
                known += profile.counts[cell] > 1
        return words, numbers, unknown, known

    def _is_header(self, index: int) -> bool:
        words, numbers, unknown, known = self._count_cell_types(index)
        if words > max(numbers, 1) or not numbers + known:
            return True
        if not words and not numbers:
            return unknown + self._count_text_column_names(index) >= known
        if words and words + unknown >= numbers + known:
            return True
        # The names may be years, wavelengths or a data frame's 0, 1, 2.
        try:
            values = [float(cell) for cell in self.rows[index] if is_number_like(cell)]
        except ValueError:
            return False
        steps = {after - before for before, after in pairwise(values)}
        has_fractions = any("." in cell for profile in self.profiles for cell in profile.counts)
        if words + unknown and not known and steps == {1}:
            return bool(words) or len(values) > 2 or values[0] > 1000 or has_fractions
        if words + unknown and not known:
            return len(values) >= 8 and min(steps) > 0
        is_range = get_nonempty(self.rows[index]) == list(map(str, range(self.width)))
        return is_range and (self.width > 4 or (self.width > 2 and has_fractions))

    def _count_text_column_names(self, index: int) -> int:
        """Count the cells that look like the name of their column of free text or identifiers."""
        count = 0
        for cell, profile in self._pair_with_profiles(index):
            if self.rules_version == 1 or profile.is_numeric or profile.is_categorical:
                continue
            if profile.counts[cell] == 1 and _IDENTIFIER.fullmatch(cell):
                name_count = sum(map(bool, map(_IDENTIFIER.fullmatch, profile.counts)))
                is_only_name = name_count == 1 and len(profile.counts) > 4
                count += is_only_name or bool(_TEXT_COLUMN_NAME.search(cell))
        return count

    def _labels_numbers(self, index: int) -> bool:
        """Return whether the row has words in most numeric columns, and no cell like data."""
        words, numbers, _, known = self._count_cell_types(index)
        numeric_count = sum(profile.is_numeric for profile in self.profiles)
        has_only_words = self.cell_counts[index] == words
        return not numbers + known and words > 0 and (2 * words > numeric_count or has_only_words)

    def _is_units(self, index: int) -> bool:
        """Return whether the row has only symbols like % that its numeric columns lack below."""
        if not (cells := get_nonempty(self.rows[index])):
            return False
        if all(re.fullmatch(":?-{3,}:?", cell) for cell in cells):
            return True  # The rule under a header in Markdown or a SQL console.
        own_count = index in self.full_rows
        return all(
            profile.is_numeric and cell in "-%$€£¥°" and profile.counts[cell] <= own_count
            for cell, profile in self._pair_with_profiles(index)
            if cell
        )

    def _count_distinct_names(self, index: int) -> int:
        return len({cell for cell in get_nonempty(self.rows[index]) if cell[0] not in "([-%"})


def _build_named_header(
    sample: _HeadSample, index: int, source: str, allow_row_names: bool
) -> Header:
    start, cells = sample.skip_header_rows(index), list(sample.rows[index])
    body = [row for row in sample.rows[start:] if len(row) == sample.width]
    if len(cells) == sample.width + 1 and cells[0] == "#":
        del cells[0]
    # Row names are unique. An extra cell that is always empty is a trailing delimiter instead.
    has_row_names = any(row[-1].strip() for row in body) and len({r[0] for r in body}) == len(body)
    if allow_row_names and len(cells) == sample.width - 1 and has_row_names:
        cells.insert(0, "")
    width = max(sample.width, max(number for number, cell in enumerate(cells, 1) if cell.strip()))
    if any(get_nonempty(row[len(cells) :]) for row in body):
        # This makes the reader reject rows with more cells than names, as cells may have shifted.
        width = len(cells)
    cells = (cells + [""] * width)[:width]
    labels = list(map(normalize_name, cells))
    if index - 1 in sample.full_rows:
        # A name merged over two header rows is stored in the upper row.
        above = list(map(normalize_name, sample.rows[index - 1])) + [""] * width
        labels = [label or upper for label, upper in zip(labels, above, strict=False)]
    labels[0] = labels[0].removeprefix("# ")  # numpy.savetxt writes this prefix.
    names, subtotals = (
        deduplicate_names(labels, source),
        SubtotalDetector(sample.rows[start:], width),
    )
    return Header(start, width, range(width), names, cells, sample.profiles, subtotals)


def _build_positional_header(sample: _HeadSample, file: File) -> Header:
    """Name the columns of a file without a header row: as in training, or x1, x2, ..., y."""
    layout, width = file.layout, sample.width
    start = sample.find_first_data_row() if file.options.skiprows is None else 0
    used = [index for index, profile in enumerate(sample.profiles[:width]) if profile.counts]
    subtotals = SubtotalDetector(sample.rows[start:], width)
    # Empty outer columns are margins, unless the training file had that many columns.
    trimmed = range(used[0], used[-1] + 1)
    if layout is None or not layout.columns:
        generated = (*(f"x{number}" for number in range(1, len(trimmed))), "y")
        return Header(start, width, trimmed, generated, None, sample.profiles, subtotals)
    for indexes in range(width), range(trimmed.stop), trimmed:
        if names := layout.get_positional_names(len(indexes)):
            return Header(start, width, indexes, names, None, sample.profiles, subtotals)
    raise InputError(
        f"{file.name} has no header and {len(trimmed)} column(s), where the training file had "
        f"{len(layout.columns)} with its target. Give it the same columns, or a header."
    )
