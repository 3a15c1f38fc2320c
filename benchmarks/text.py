"""Fitting and applying TF-IDF to 50,000 synthetic texts, against `TfidfVectorizer`."""

import time
from collections.abc import Callable
from functools import partial
from string import ascii_lowercase

import numpy as np

from benchmarks import process
from benchmarks.markdown import format_seconds, format_table

ROW_COUNT, WORD_COUNT = 50_000, 30_000
# The ranges of word and character n-grams.
CASES = {
    "words": ((1, 1), ()),
    "words and pairs": ((1, 2), ()),
    "words, pairs, 2 to 4 characters": ((1, 2), (2, 4)),
}


def make_texts(row_count: int) -> list[str]:
    """Return sentences of 5 to 40 words, whose frequencies follow Zipf's law."""
    generator, letters = np.random.default_rng(0), list(ascii_lowercase)
    words = ["".join(generator.choice(letters, n)) for n in generator.integers(2, 10, WORD_COUNT)]
    frequencies = 1 / np.arange(1, WORD_COUNT + 1)
    lengths = generator.integers(5, 41, row_count)
    tokens = generator.choice(words, lengths.sum(), p=frequencies / frequencies.sum())
    return [" ".join(row).capitalize() + "." for row in np.split(tokens, lengths.cumsum()[:-1])]


def run_torchlogreg(texts: list[str], ngrams: tuple, char_ngrams: tuple) -> int:
    from torchlogreg.data.frames import as_table
    from torchlogreg.features.encoder import Encoder
    from torchlogreg.features.options import ColumnOptions
    from torchlogreg.features.table_view import TableView

    view = TableView.from_table(as_table({"text": texts}))
    options = ColumnOptions(text="text", ngrams=ngrams, char_ngrams=char_ngrams)
    return Encoder.fit(view, options).transform(view).width


def run_scikit_learn(texts: list[str], ngrams: tuple, char_ngrams: tuple) -> int:
    from sklearn.feature_extraction.text import TfidfVectorizer

    make_vectorizer = partial(TfidfVectorizer, min_df=2, sublinear_tf=True)
    vectorizers = [make_vectorizer(ngram_range=ngrams)]
    if char_ngrams:
        vectorizers.append(make_vectorizer(analyzer="char_wb", ngram_range=char_ngrams))
    return sum(vectorizer.fit_transform(texts).shape[1] for vectorizer in vectorizers)


def run_benchmark(repeat_count: int, size: float) -> str:
    texts, lines = make_texts(max(200, round(ROW_COUNT * size))), []

    def time_once(vectorize: Callable, ranges: tuple) -> tuple[float, int]:
        start = time.perf_counter()
        term_count = vectorize(texts, *ranges)
        return time.perf_counter() - start, term_count

    for name, ranges in CASES.items():
        (peer_seconds, peer_count), (seconds, count) = (
            min(process.repeat_after_warm_up(partial(time_once, vectorize, ranges), repeat_count))
            for vectorize in (run_scikit_learn, run_torchlogreg)
        )
        times = format_seconds(peer_seconds), format_seconds(seconds)
        lines.append((name, *times, f"{peer_seconds / seconds:.1f}x", f"{peer_count:,}, {count:,}"))
    headings = f"{len(texts):,} texts", "TfidfVectorizer", "torchlogreg", "Speed-up", "Terms"
    return format_table(headings, lines)
