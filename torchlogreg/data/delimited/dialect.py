"""Detection of the delimiter, and parsing of lines with Python's csv module."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchlogreg.data.column_names import fold_name
from torchlogreg.data.layout.cells import get_nonempty, is_number_like
from torchlogreg.errors import InputError

# In order of preference: commas and spaces also occur inside cells.
_DELIMITERS = "\t;|, "
# Matches a cell that the wrong delimiter produced: `1,5 2,5` split at commas has `5 2`.
_UNSPLIT_CELL = re.compile(r"[\t;|,]|^\d+ +-?\d+$")
_COMMA_NUMBER = re.compile(r"[^,\t]*(,\d+|(,\d{3})+(\.\d+)?)[^,.\t]*")
MAX_CELL_CHARACTERS = 2**28


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    # Whether spaces follow the delimiters, so that a quote may open after them.
    is_padded: bool = False

    def parse_records(
        self, lines: list[str], rest: Iterator[str]
    ) -> Iterator[tuple[range, list[str]]]:
        """Yield each record's index range in `lines`, and its cells.

        If the last record is incomplete, its remaining lines move from `rest` to `lines`.
        """
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))

        def iterate_lines(start: int) -> Iterator[str]:
            yield from (self._normalize_spaces(lines[i]) for i in range(start, len(lines)))
            for line in rest:
                lines.append(line)
                yield self._normalize_spaces(line)

        index = 0
        while index < len(lines):
            start, reader = index, self._make_reader(iterate_lines(index), strict=True)
            try:
                while index < len(lines):
                    cells = next(reader)
                    stop = start + reader.line_num
                    if stop > index + 1 and self._are_separate_rows(lines[index:stop], len(cells)):
                        raise csv.Error
                    yield range(index, stop), cells
                    index = stop
            except csv.Error:
                yield range(index, index + 1), self.parse_line(lines[index])
                index += 1

    def parse_line(self, line: str) -> list[str]:
        """Parse `line` as one record. An unclosed quote is an ordinary character."""
        line = self._normalize_spaces(line).rstrip("\r\n").replace("\r", " ")
        if len(line) >= MAX_CELL_CHARACTERS:
            raise InputError(
                f"The line that starts {line[:30]!r} has over {MAX_CELL_CHARACTERS:,} characters, "
                "the limit for a text file. Save the table as Parquet."
            )
        cells = next(self._make_reader([line + "\n"]))
        if cells and cells[-1].endswith("\n"):
            return next(self._make_reader([line], quoting=csv.QUOTE_NONE))
        return cells

    def _are_separate_rows(self, lines: Sequence[str], width: int) -> bool:
        # Tab files often have no quoting, so two literal quotes would merge the rows between them.
        return self.delimiter == "\t" and all(line.count("\t") == width - 1 for line in lines)

    def _normalize_spaces(self, line: str) -> str:
        return line.replace("\t", " ").strip() + "\n" if self.delimiter == " " else line

    def _make_reader(self, lines: Any, **kwargs: Any) -> Any:
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.is_padded, **kwargs
        )


def detect_dialect(lines: list[str], delimiter: str | None, known_names: Sequence[str]) -> Dialect:
    """Return the dialect of `delimiter`, or else that which splits `lines` most consistently."""
    if delimiter is None and (declaration := re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0])):
        delimiter = declaration[1]
    if delimiter is not None:
        return _detect_padding(delimiter, lines)
    lines = [line for line in lines if not line.startswith("# ")] or lines
    # A delimiter that does not occur scores 0. The space delimiter also splits at tabs.
    text = "".join(lines).replace("\t", "\t ")
    candidates = [candidate for candidate in _DELIMITERS if candidate in text]
    samples = {
        dialect: [row for _, row in dialect.parse_records([*lines], iter(())) if get_nonempty(row)]
        for dialect in (_detect_padding(candidate, lines) for candidate in candidates)
    }
    single_column = Dialect("\x1f")  # No text contains this delimiter.
    names = set(map(fold_name, known_names))
    first_rows = (row for rows in samples.values() for row in rows[:50])
    has_header = (len(names.intersection(map(fold_name, row))) > 1 for row in first_rows)
    if fold_name(lines[0].strip('"\r\n')) in names and not any(has_header):
        return single_column
    scores = {
        dialect: _score_delimiter(dialect.delimiter, rows) for dialect, rows in samples.items()
    }
    has_delimiter = any(score > 0 for score in scores.values())
    return max(scores, key=scores.__getitem__) if has_delimiter else single_column


def _detect_padding(delimiter: str, lines: Sequence[str]) -> Dialect:
    text = "".join(lines)
    is_padded = 4 * text.count(delimiter + " ") > 3 * text.count(delimiter)
    return Dialect(delimiter, is_padded or delimiter == " ")


def _score_delimiter(delimiter: str, rows: Sequence[Sequence[str]]) -> float:
    """Return a score that grows with equally long `rows` and cells without other delimiters."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 0
    width, row_count = widths.most_common(1)[0]
    if 2 * widths.total() < len(rows) and row_count < 3:
        return 0
    cells = [cell for row in rows if len(row) == width for cell in row[:100]]
    unsplit_count = sum(
        not (is_number_like(cell) and _COMMA_NUMBER.fullmatch(cell))
        for cell in filter(_UNSPLIT_CELL.search, cells)
    )
    # Ragged rows count half, because the delimiter does split them.
    score = (row_count + widths.total()) / len(rows) * (1 + (1 - unsplit_count / len(cells)))
    if delimiter != " ":
        return score
    # Prose has spaces too, so they are the delimiter only if no other remains in the cells.
    return score * (0.5 if unsplit_count > row_count / 10 or 2 * row_count < len(rows) else 0.95)
