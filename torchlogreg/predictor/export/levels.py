"""`LevelRules`: the matching of cells to levels, as lookup tables and character substitutions."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from torchlogreg.data.numeric_text import MISSING_TOKENS
from torchlogreg.features.matching import LevelMatcher

# The characters at which `str.split` splits.
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_FULL_AND_HALF_WIDTH_FORMS = "".join(map(chr, range(0xFF01, 0xFFEF)))
_NUMBER_CHARACTERS = "0123456789+-.,;e"


@dataclass(frozen=True)
class LevelRules:
    """Maps a cell to `indexes[matcher.get_key(cell)]`, or else to `unseen_index`.

    The key "" is a missing cell. A cell is normalised (NFKC, single spaces) and searched among
    `exact_keys`, then case-folded and searched among `folded_keys`.
    """

    name: str
    indexes: Mapping[str, int]
    unseen_index: int
    missing_values: Sequence[str]
    matcher: LevelMatcher = LevelMatcher()
    # The levels as the training data spells them.
    spellings: Sequence[str] = ()

    @cached_property
    def exact_keys(self) -> dict[str, int]:
        is_exact = self.matcher.is_exact_key
        return {key: index for key, index in self.indexes.items() if key and is_exact(key)}

    @cached_property
    def folded_keys(self) -> dict[str, int]:
        keys = {key: index for key, index in self.indexes.items() if key not in self.exact_keys}
        return keys | dict.fromkeys(sorted(MISSING_TOKENS), self.indexes[""])

    @cached_property
    def case_substitutions(self) -> dict[str, str]:
        """The case folding of each character that a key can match."""
        characters = _list_cased_characters()
        return {c: c.casefold() for c in characters if self._occurs_in_keys(c.casefold())}

    @cached_property
    def width_substitutions(self) -> dict[str, str]:
        """NFKC of the full- and half-width forms, and of the characters of the training levels."""
        characters = sorted({*_FULL_AND_HALF_WIDTH_FORMS, *"".join(self.spellings)} - {*WHITESPACE})
        forms = {c: unicodedata.normalize("NFKC", c) for c in characters}
        marks = set("".join(self.compositions))
        return {
            character: form
            for character, form in forms.items()
            if form != character and (form in marks or self._occurs_in_keys(form.casefold()))
        }

    @cached_property
    def compositions(self) -> dict[str, str]:
        """Each accented letter by its decomposed form, longest first. Hangul has too many."""
        letters = sorted({*self._key_text, *self.case_substitutions})
        forms = {unicodedata.normalize("NFD", letter): letter for letter in letters}
        accented = (form for form in forms if len(form) > 1 and unicodedata.combining(form[-1]))
        return {form: forms[form] for form in sorted(accented, key=len, reverse=True)}

    @cached_property
    def _key_text(self) -> str:
        keys = [*self.exact_keys, *self.folded_keys, *self.missing_values, _NUMBER_CHARACTERS]
        return "\n".join(keys).casefold()

    @cached_property
    def _key_characters(self) -> set[str]:
        return set(self._key_text)

    def _occurs_in_keys(self, text: str) -> bool:
        return self._key_characters.issuperset(text) and text in self._key_text


@cache
def _list_cased_characters() -> list[str]:
    """Return the characters that case folding changes and that NFKC does not."""
    cased = (c for c in map(chr, range(0x1F000)) if c.casefold() != c)
    return [c for c in cased if unicodedata.is_normalized("NFKC", c)]
