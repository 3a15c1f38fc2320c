"""A coarse classification of cells, which separates headers and notes from data."""

import re
from collections import Counter
from collections.abc import Sequence

type Row = Sequence[str]

_NUMBER_LIKE = re.compile(r"[-+−(<>~$€£¥₹\s]*[.,]?\d[\d\s.,:/'’+\-eETZ]*[%$€£¥₹)\s]*")
# `_NUMBER_LIKE` takes quadratic time on a long sequence of spaces.
_MAX_NUMBER_LENGTH = 400
_MISSING = re.compile(r"[-+#]?(n[./]?a\.?|nan|null|none|missing|unknown|inf|infinity)|#\S+[!?]")


def is_number_like(cell: str) -> bool:
    """Return whether `cell` looks like a number, date or time, with any punctuation."""
    return len(cell) <= _MAX_NUMBER_LENGTH and _NUMBER_LIKE.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    """Return whether `cell` has letters and is neither number-like nor a missing-value token."""
    has_letters = any(map(str.isalpha, cell))
    return has_letters and not is_number_like(cell) and not _MISSING.fullmatch(cell.strip().lower())


def get_nonempty(row: Row) -> list[str]:
    """Return the non-blank cells of `row`, stripped."""
    return [cell for cell in map(str.strip, row) if cell]


def format_row(row: Row) -> str:
    """Return the first 50 characters of `row` in quotes, for a message."""
    text = ", ".join(get_nonempty(row))
    return repr(text if len(text) <= 50 else text[:47] + "...")


class ColumnProfile:
    """The value counts and the apparent type of one column in the first rows of a file."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.counts = Counter(get_nonempty(cells))
        # The first cells may be headers, so the last cells decide the type.
        tail = get_nonempty(cells[(len(cells) + 1) // 3 or len(cells) - 1 :])[-20:]
        number_count = sum(map(is_number_like, tail))
        self.is_numeric = number_count > 0 and number_count >= sum(map(is_word, tail))
        # Nearly all values repeat, so a value that occurs once is probably not data.
        repeat_count = sum(self.counts[cell] > 1 for cell in tail)
        self.is_categorical = not self.is_numeric and repeat_count > 0.8 * len(tail)

    def match_cell(self, cell: str) -> bool | None:
        """Return whether `cell` resembles the column's values, or None if that is undecidable."""
        if not cell or not (self.is_numeric or self.is_categorical):
            return None
        return not is_word(cell) if self.is_numeric else cell in self.counts
