"""Counts of the tokens, word n-grams and character n-grams of texts.

Arrow splits the texts at ASCII separators, which no token spans. Regular expressions then run once
per distinct chunk, and only on the chunks that are not plain words.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchlogreg.data import arrow
from torchlogreg.data.numeric_text import MISSING_TOKENS
from torchlogreg.matrix.design import Csr

# The first character of every character n-gram, which no other token contains.
CHAR_NGRAM_PREFIX = "~"

# Thai and Lao, Myanmar, Khmer, kana, Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_RUN = re.compile(f"([{_UNSPACED}]+)")
# \w leaves out combining marks, which would split Arabic, Hebrew and Indic words.
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"[\w{_MARKS}]+|[$£€¥%\u2600-\u27bf\U0001f300-\U0001faff]")
_LONG_NUMBER = re.compile(r"\d{3,}")
_LETTER_OR_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
# Lowers ASCII letters and replaces separators by spaces. NFKC composes <, = and > with U+0338.
_BYTE_TABLE = re.sub(rb"[^\w$%<=>\x80-\xff]", b" ", bytes(range(256)).lower())
_MAX_MISSING_LENGTH = max(map(len, MISSING_TOKENS))
_SPACE = arrow.make_large_strings(" ")[0]
# The bytes of text whose tokens are sorted at once, which keeps the sort in the CPU cache.
_BATCH_BYTES = 2**17


def count_words(text: str) -> int:
    return len(_LETTER_OR_WORD.findall(text))


def sort_tokens(tokens: pa.Array) -> np.ndarray:
    """Return the indexes that order `tokens` by word count, then text; character n-grams last."""
    order = arrow.to_numpy(pc.array_sort_indices(tokens)).astype(np.intp)
    groups = arrow.copy_to_numpy(pc.count_substring(tokens, " "), np.int8, 0)
    groups[arrow.to_mask(pc.starts_with(tokens, CHAR_NGRAM_PREFIX))] = np.iinfo(np.int8).max
    return order[np.argsort(groups[order], kind="stable")]


class _Lists(NamedTuple):
    """List `i` holds the entries of `strings` at `codes[indptr[i]:indptr[i + 1]]`."""

    indptr: np.ndarray
    codes: np.ndarray
    strings: pa.Array

    def expand(self, lists: "_Lists") -> "_Lists":
        """Replace each code by the entries of that list of `lists`."""
        lengths = np.diff(lists.indptr)[self.codes]
        offsets = _accumulate(lengths)
        indexes = np.repeat(lists.indptr[self.codes] - offsets[:-1], lengths)
        indexes += np.arange(len(indexes))
        return _Lists(offsets[self.indptr], lists.codes[indexes], lists.strings)

    def select_range(self, start: int, stop: int) -> "_Lists":
        indptr = self.indptr[start : stop + 1]
        return _Lists(indptr - indptr[0], self.codes[indptr[0] : indptr[-1]], self.strings)


@dataclass(frozen=True)
class TokenCounter:
    """`ngrams` and `char_ngrams` are inclusive ranges of lengths, or empty for none."""

    ngrams: tuple[int, ...]
    char_ngrams: tuple[int, ...]

    def __call__(self, texts: pa.Array) -> tuple[Csr, pa.Array]:
        """Return the count matrix (`texts` × tokens) and the tokens, in `sort_tokens` order."""
        groups, blocks = list(self._list_groups(_split_chunks(texts))), []
        tokens = [(expansion or lists).strings for lists, expansion in groups]
        first_codes = _accumulate(np.array(list(map(len, tokens))))
        batch_numbers = np.cumsum(arrow.to_numpy(pc.binary_length(texts)) + 1) // _BATCH_BYTES
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(batch_numbers)) + 1, len(texts)]):
            keys, row_keys = [], np.arange(stop - start + 1) << 32
            for (lists, expansion), first_code in zip(groups, first_codes, strict=False):
                batch = lists.select_range(start, stop)
                batch = batch.expand(expansion) if expansion else batch
                keys.append(np.repeat(row_keys[:-1] + first_code, np.diff(batch.indptr)))
                keys[-1] += batch.codes
            distinct, counts = np.unique(np.concatenate(keys), return_counts=True)
            # The cast keeps the low 32 bits, which hold the code.
            indptr, indices = distinct.searchsorted(row_keys), distinct.astype(np.int32)
            blocks.append((np.diff(indptr), indices, counts.astype(np.int32)))
        lengths, indices, counts = map(np.concatenate, zip(*blocks, strict=True))
        matrix = Csr(_accumulate(lengths), indices, counts, int(first_codes[-1]))
        return matrix, pa.concat_arrays(tokens)

    def _list_groups(self, chunks: _Lists) -> Iterator[tuple[_Lists, _Lists | None]]:
        """Yield each kind of token: a list per text, and the lists that expand its codes."""
        shortest, longest = self.ngrams or (0, 0)
        if shortest == 1:
            yield chunks, _split_each_chunk(chunks.strings, _tokenize)
        if longest < 2 and not self.char_ngrams:
            return
        words = chunks.expand(_split_each_chunk(chunks.strings, _split_words))
        yield from ((ngrams, None) for ngrams in _list_word_ngrams(words, shortest, longest))
        if self.char_ngrams:
            yield words, _list_char_ngrams(words.strings, *self.char_ngrams)


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _tokenize(text: str) -> list[str]:
    """Return the words, the character 1- and 2-grams of unspaced scripts, and number shapes."""
    runs = () if text.isascii() else _UNSPACED_RUN.findall(text)
    tokens = _WORD.findall(_UNSPACED_RUN.sub(" ", text) if runs else text)
    for run in runs:
        tokens += [*run, *map(str.__add__, run, run[1:])]
    # A price or a telephone number rarely recurs, but its digit count does.
    return tokens + ["#" * len(digits) for digits in _LONG_NUMBER.findall(text)]


def _split_words(text: str) -> list[str]:
    """Return the words in order. A run of an unspaced script is one word."""
    if text.isascii():
        return _WORD.findall(text)
    parts = enumerate(_UNSPACED_RUN.split(text))
    return [
        word for index, part in parts for word in ([part] if index % 2 else _WORD.findall(part))
    ]


def _split_chunks(texts: pa.Array) -> _Lists:
    """Split `texts` at ASCII separators. A missing-value token has no chunks."""
    offsets = _accumulate(arrow.to_numpy(pc.binary_length(texts)))
    data = bytearray(arrow.get_utf8_bytes(texts).tobytes().translate(_BYTE_TABLE))
    short_rows = np.flatnonzero(arrow.to_numpy(pc.utf8_length(texts)) <= _MAX_MISSING_LENGTH)
    for row, text in zip(short_rows, arrow.take_rows(texts, short_rows).to_pylist(), strict=True):
        if _normalize(text) in MISSING_TOKENS:
            data[offsets[row] : offsets[row + 1]] = b" " * len(text.encode())
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    lists = pc.ascii_split_whitespace(pa.Array.from_buffers(pa.large_string(), len(texts), buffers))
    encoded = lists.values.dictionary_encode()
    indptr = arrow.to_numpy(lists.offsets).astype(np.intp)
    return _Lists(indptr, arrow.to_numpy(encoded.indices), encoded.dictionary)


def _split_each_chunk(chunks: pa.Array, split: Callable[[str], list[str]]) -> _Lists:
    """Return `split` of each normalized chunk. It is not called on a plain word."""
    is_plain = arrow.to_mask(pc.ascii_is_alnum(chunks)) & ~arrow.match_regex(chunks, r"\d{3}")
    others = arrow.take_rows(chunks, np.flatnonzero(~is_plain)).to_pylist()
    parts = [split(_normalize(chunk)) for chunk in others]
    lengths = np.ones(len(chunks), np.intp)
    lengths[~is_plain] = list(map(len, parts))
    strings = pa.concat_arrays([chunks, arrow.make_large_strings(*chain.from_iterable(parts))])
    indexes = np.repeat(np.arange(len(chunks)), lengths)
    indexes[~is_plain[indexes]] = np.arange(len(chunks), len(strings))
    return _encode_lists(lengths, arrow.take_rows(strings, indexes))


def _list_word_ngrams(words: _Lists, shortest: int, longest: int) -> Iterator[_Lists]:
    """Yield the n-grams of each length from 2, by appending a word to the shorter ones."""
    starts, codes, strings = np.arange(len(words.codes)), words.codes, words.strings
    stops = np.repeat(words.indptr[1:], np.diff(words.indptr))
    word_count = max(len(words.strings), 1)
    for length in range(2, longest + 1):
        is_complete = starts + length <= stops
        starts, stops = starts[is_complete], stops[is_complete]
        pairs = codes[is_complete] * word_count + words.codes[starts + length - 1]
        distinct, codes = np.unique(pairs, return_inverse=True)
        prefixes, suffixes = np.divmod(distinct, word_count)
        parts = arrow.take_rows(strings, prefixes), arrow.take_rows(words.strings, suffixes)
        strings = pc.binary_join_element_wise(*parts, _SPACE)
        if length >= shortest:
            yield _Lists(starts.searchsorted(words.indptr), codes, strings)


def _list_char_ngrams(words: pa.Array, shortest: int, longest: int) -> _Lists:
    """Return the n-grams of each of `words`, between the boundary markers < and >."""
    lists = [
        [
            CHAR_NGRAM_PREFIX + word[start : start + length]
            for length in range(shortest, longest + 1)
            for start in range(len(word) - length + 1)
        ]
        for word in map("<{}>".format, words.to_pylist())
    ]
    strings = arrow.make_large_strings(*chain.from_iterable(lists))
    return _encode_lists(list(map(len, lists)), strings)


def _encode_lists(lengths: np.ndarray | Sequence[int], entries: pa.Array) -> _Lists:
    """Return consecutive lists of `entries`, with codes into the sorted distinct strings."""
    encoded = entries.dictionary_encode()
    order = arrow.to_numpy(pc.array_sort_indices(encoded.dictionary))
    ranks = np.empty(len(order), np.intp)
    ranks[order] = np.arange(len(order))
    codes = ranks[arrow.to_numpy(encoded.indices)]
    return _Lists(_accumulate(lengths), codes, arrow.take_rows(encoded.dictionary, order))


def _accumulate(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
