"""Terms carry their source, transform and level, whatever characters a column name contains."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import torchlogreg
from torchlogreg.features.terms import MatrixTerms, Term, Terms, Transform


def test_each_term_records_its_source_transform_and_level():
    frame = pd.DataFrame(
        {"w[kg]": [1.5, 2, None, 4] * 5, "a*b": [3.0, 1, 2, 7] * 5, "c": ["u", "v", "", "u"] * 5}
    )
    config = {"features.degree": 2, "data.test_size": 0}
    result = torchlogreg.train(frame.assign(y=[0, 1] * 9 + [1, 0]), target="y", config=config)
    terms = result.predictor.encoder.terms
    assert [(term.name, term.source_columns, term.transform, term.level) for term in terms] == [
        ("w[kg]", ("w[kg]",), Transform.IDENTITY, None),
        ("w[kg][missing]", ("w[kg]",), Transform.MISSING, ""),
        ("a*b", ("a*b",), Transform.IDENTITY, None),
        ("w[kg]^2", ("w[kg]",), Transform.PRODUCT, None),
        ("w[kg]*a*b", ("w[kg]", "a*b"), Transform.PRODUCT, None),
        ("a*b^2", ("a*b",), Transform.PRODUCT, None),
        ("c[u]", ("c",), Transform.LEVEL, "u"),
        ("c[v]", ("c",), Transform.LEVEL, "v"),
        ("c[(missing)]", ("c",), Transform.LEVEL, ""),
    ]
    assert terms.level_columns == {"w[kg]": slice(1, 2), "c": slice(6, 9)}


def test_a_source_column_named_like_a_product_has_a_marginal_effect():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(80, 3)), columns=["a", "b", "a*b"])
    model = torchlogreg.LogisticRegression(C=np.inf).fit(frame, random.integers(2, size=80))
    assert model.summary().marginal_effects["term"].to_pylist() == ["a", "b", "a*b"]


def test_a_term_may_fill_several_design_columns():
    spline = Term("ns(age, 2)", ("age",), column_indexes=range(2))
    terms = Terms(Term("dose", ("dose",)), spline, MatrixTerms([4]))
    assert terms.names == ["dose", "ns(age, 2)[1]", "ns(age, 2)[2]", "x5"]
    assert terms.sources == ["dose", "age", "age", "x5"]
    assert terms[1] == terms[2] and terms[2].column_indexes == range(1, 3)
    with pytest.raises(IndexError):
        terms[4]


def test_matrix_terms_allocate_no_memory_per_column():
    tracemalloc.start()
    try:
        name = Terms(MatrixTerms(range(10**6)))[10**6 - 1].name
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert name == "x1000000" and peak_bytes < 100_000
