"""N-grams against scikit-learn, pooled levels, hashing, and the advice on the default penalty."""

import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
from features.feature_tables import encode_values, fit_encoder, reload_encoder
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression as ReferenceRegression

import torchlogreg
from torchlogreg.errors import InputError

WORDS = ["ab", "Abc", "b", "cab", "éa", "b_2", "ß"]
TEXTS = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from([" ", ", ", "-", "\n", "="])))
RANGES = st.tuples(st.integers(1, 3), st.integers(1, 3)).map(sorted).map(tuple)


def make_reviews(row_count=600, class_count=2):
    generator = np.random.default_rng(0)
    labels = generator.integers(class_count, size=row_count)
    noise = generator.integers(150, size=(row_count, 8))
    topics = 20 * labels[:, None] + generator.integers(20, size=(row_count, 2))
    texts = [
        " ".join([*(f"w{word}" for word in words), *(f"t{word}" for word in topic)])
        for words, topic in zip(noise, topics, strict=True)
    ]
    return pd.DataFrame({"review": texts, "y": labels})


def make_clicks(row_count=900):
    generator = np.random.default_rng(0)
    users = generator.zipf(1.4, row_count) % 200
    clicks = users % 2 + generator.logistic(size=row_count) > 0.5
    return pd.DataFrame({"user": [f"u{user}" for user in users], "y": clicks.astype(int)})


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(TEXTS, max_size=5), TEXTS, RANGES, RANGES)
def test_ngrams_match_scikit_learn(documents, new_document, ngrams, char_ngrams):
    def split_words(text):
        return TfidfVectorizer(token_pattern=r"\w+").build_tokenizer()(text.casefold())

    def list_char_ngrams(text):
        analyze = TfidfVectorizer(analyzer="char", ngram_range=char_ngrams).build_analyzer()
        return [f"~{ngram}" for word in split_words(text) for ngram in analyze(f"<{word}>")]

    *texts, new_text = ("".join(map("".join, pairs)) for pairs in [*documents, new_document])
    texts.append("ab b cab ab")
    options = {"ngrams": ngrams, "char_ngrams": char_ngrams, "min_count": 1}
    encoder = reload_encoder(fit_encoder(texts, text="x", **options))
    actual = dict(
        zip(encoder.terms.names, encode_values(encoder, [*texts, new_text]).T, strict=True)
    )
    expected = {}
    word_options = {"tokenizer": split_words, "token_pattern": None, "ngram_range": ngrams}
    for arguments in word_options, {"analyzer": list_char_ngrams}:
        reference = TfidfVectorizer(sublinear_tf=True, **arguments).fit(texts)
        names = (f"x[{token}]" for token in reference.get_feature_names_out())
        expected.update(
            zip(names, reference.transform([*texts, new_text]).toarray().T, strict=True)
        )
    assert actual.keys() == expected.keys()
    assert_allclose([actual[name] for name in expected], list(expected.values()), atol=1e-12)


def test_a_list_of_strings_fits_as_a_scikit_learn_pipeline_does(tmp_path):
    # The texts fill two of the counter's batches.
    texts, labels = (column.tolist() for _, column in make_reviews(3500).items())
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=5, sublinear_tf=True)
    texts = [text.translate(str.maketrans("0123456789", "abcdefghij")) for text in texts]
    reference = ReferenceRegression(tol=1e-10).fit(vectorizer.fit_transform(texts), labels)
    expected = reference.predict_proba(vectorizer.transform(texts[:3]))
    model = torchlogreg.LogisticRegression(ngrams=(1, 2), min_count=5).fit(texts, labels)
    model.save(tmp_path / "model.safetensors")
    for scorer in model, torchlogreg.load(tmp_path / "model.safetensors"):
        for container in list, np.array, pd.Series:
            assert_allclose(scorer.predict_proba(container(texts[:3])), expected, atol=1e-4)
        assert_allclose(scorer.predict_proba(texts[:1]), expected[:1], atol=1e-4)


@pytest.mark.slow
def test_scoring_text_imports_no_large_library(tmp_path):
    model = torchlogreg.LogisticRegression(ngrams=(1, 2), char_ngrams=(2, 4))
    model.fit(["good day", "good one", "bad day", "bad one"], [1, 1, 0, 0]).save(tmp_path)
    script = (
        "import sys, torchlogreg; print(torchlogreg.load(sys.argv[1]).predict(['goood']), "
        "{'torch', 'numba', 'sklearn', 'scipy', 'pandas'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == "[1] set()\n"


@pytest.mark.parametrize("drop_reference", [False, True])
def test_rare_and_unseen_levels_share_a_term(drop_reference):
    cells = ["a", "b", "b", "c", "d", "d", None]
    encoder = reload_encoder(fit_encoder(cells, min_count=2, drop_reference=drop_reference))
    terms = slice(int(drop_reference), None)
    assert encoder.terms.names == ["x[b]", "x[d]", "x[(rare)]", "x[(missing)]"][terms]
    expected = np.eye(4)[[2, 0, 2, 1, 3], terms]
    assert_array_equal(encode_values(encoder, ["a", "b", "new", "d", None]), expected)
    assert_array_equal(encode_values(encoder, ["new"]), expected[:1])


def test_a_category_with_more_levels_than_buckets_is_hashed():
    cells = [f"u{number}" for number in range(40)]
    assert fit_encoder(cells, categorical="x", hash_bits=6).terms.names[0] == "x[u0]"
    encoder = reload_encoder(fit_encoder(cells, categorical="x", hash_bits=5))
    matrix = encode_values(encoder, [cell.upper() for cell in cells])
    assert_array_equal(matrix.sum(1), 1)
    expected = [f"x[#{zlib.crc32(cell.encode()) % 32}]" for cell in cells]
    assert [encoder.terms.names[index] for index in matrix.argmax(1)] == expected


@pytest.mark.parametrize("hash_bits", [None, 5])
def test_streaming_and_folds_support_the_vocabulary_options(tmp_path, hash_bits):
    frame = make_clicks(600).assign(review=make_reviews()["review"])
    frame.to_csv(path := tmp_path / "clicks.csv", index=False)
    features = {"hash_bits": hash_bits, "min_count": 4, "ngrams": [1, 2], "char_ngrams": [3, 3]}
    config = {"features": features, "regularization.strength": "auto", "cv.strengths": [0.01, 0.1]}
    config |= {"cv.folds": 2, "data.test_size": 0, "data.categorical": "user"}
    in_memory, streamed = (
        torchlogreg.train(path, "y", config=config | {"data.stream": stream}).predictor
        for stream in (False, True)
    )
    prefix = "user[#" if hash_bits else "user[(rare)]"
    assert any(name.startswith(prefix) for name in streamed.encoder.terms.names)
    assert_allclose(streamed.predict_proba(frame), in_memory.predict_proba(frame), atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"features.ngrams": [2, 1]}, r"features.ngrams must be \[shortest,longest\]"),
        ({"features.char_ngrams": 3}, r"features.char_ngrams must be \[shortest,longest\]"),
        ({"features.ngrams": []}, "features.char_ngrams needs a range"),
        ({"features.hash_bits": 40}, "features.hash_bits must be from 1 to 24"),
        ({"features.hash_bits": 8, "regularization": "none"}, "without a penalty"),
    ],
)
def test_invalid_options_are_rejected(config, message):
    with pytest.raises(InputError, match=message):
        torchlogreg.train(make_clicks(), config=config)


def list_penalty_notes(frame, **config):
    notes = torchlogreg.train(frame, "y", config=config).metrics["test"]["notes"]
    return [note.partition(":")[0] for note in notes if "regularization.strength=auto" in note]


@pytest.mark.parametrize("class_count", [2, 6])
def test_the_default_penalty_is_reported_if_it_fits_badly(class_count):
    reviews = make_reviews(class_count=class_count)
    assert list_penalty_notes(reviews) == ["The default C = 1 underfits"]
    assert list_penalty_notes(reviews, **{"regularization.C": 0.5}) == []
    generator = np.random.default_rng(0)
    embeddings = pd.DataFrame(generator.normal(size=(400, 100))).add_prefix("x")
    logits = embeddings.to_numpy()[:, :class_count]
    embeddings["y"] = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    assert list_penalty_notes(embeddings) == ["The default C = 1 overfits"]
    assert list_penalty_notes(embeddings.iloc[:, [*range(class_count), -1]]) == []
