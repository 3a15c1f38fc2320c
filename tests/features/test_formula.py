"""Formulas: the design matrix against R's, and the messages for bad formulas."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlogreg.data.frames import from_frame
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.formula.specification import apply_formula
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_view import TableView
from torchlogreg.features.type_inference.summary_view import build_summary_view
from torchlogreg.runtime.distributed import get_process_group
from torchlogreg.runtime.partitions import MEMORY_STORE, Partitions

INDEX = np.arange(1, 151)
ROWS = pd.DataFrame(
    {
        "x": INDEX * 37 % 101 + INDEX / 8,
        "t": np.maximum(INDEX * 53 % 89 - 20, 0),
        "k": INDEX % 4,
        "a": np.array([*"pqr"])[INDEX % 3],
        "b": np.array([*"uv"])[INDEX % 7 // 4],
        "y": INDEX % 5 // 3,
    }
)
# R 4's predict() of each basis, fitted to ROWS, at -10, 42.5 and 130.
R_BASES = {
    "ns(x, 3)": [
        [0.1038323, -0.297115, 0.1932827],
        [-0.01364504, 0.5533026, -0.3599409],
        [-0.5313437, 0.4910538, 1.04029],
    ],
    "ns(t, 5)": [
        [0, 0, 0.477975, -1.417813, 0.9398384],
        [0.01560376, 0.4442106, 0.4717746, 0.1229154, -0.05450435],
        [0, 0, -3.915717, 1.165721, 3.749995],
    ],
    "ns(x, 2, Boundary.knots = c(20, 80))": [
        [-0.76337, 0.5089134],
        [0.4893729, -0.2559361],
        [-0.3546916, 2.903128],
    ],
    "bs(x, 4)": [
        [-1.115936, 0.1175846, -0.004290884, 0],
        [0.5074731, 0.3829252, 0.08004842, 0],
        [-0.003549193, 0.1016203, -1.003883, 1.905812],
    ],
    "bs(x, knots = c(30, 60), degree = 1)": [
        [-0.5609756, 0, 0],
        [0.5833333, 0.4166667, 0],
        [0, -0.2416851, 1.241685],
    ],
    "poly(x, 3)": [
        [-0.1919791, 0.3975959, -0.7929664],
        [-0.04753565, -0.05731928, 0.08207057],
        [0.1932034, 0.4000992, 0.78309],
    ],
    "rcs(x, 4)": [[-10, 0, 0], [42.5, 2.851067, 0], [130, 130.5335, 36.32568]],
    "rcs(t, 4)": [[-10, 0, 0], [42.5, 17.00235, 11.84486], [130, 150.5287, 118.3328]],
}


def build_options(terms, **options):
    options = {"drop_reference": True, **options}
    return apply_formula(ColumnOptions(formula=f"y ~ {terms}", **options))


def fit_encoder(terms, rows=ROWS, **options):
    return Encoder.fit(from_frame(rows), build_options(terms, **options))


def densify(design):
    """Return the design as it is scored, with unseen levels as their mixtures."""
    return design.compute_logits(np.eye(design.width), np.zeros(design.width))


def encode_rows(encoder, rows=ROWS):
    design = encoder.transform_partition(TableView(from_frame(rows)))
    return pd.DataFrame(densify(design), columns=encoder.terms.names)


@pytest.mark.parametrize("term", R_BASES)
def test_bases_equal_those_of_r_within_and_beyond_the_training_range(term):
    rows = pd.DataFrame(dict.fromkeys("xt", [-10, 42.5, 130]))
    np.testing.assert_allclose(encode_rows(fit_encoder(term), rows), R_BASES[term], 1e-6, 1e-12)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("b * a", "b[v] a[q] a[r] b[v]:a[q] b[v]:a[r]"),
        ("a / b", "a[q] a[r] a[p]:b[v] a[q]:b[v] a[r]:b[v]"),
        ("a + b - 1", "a[p] a[q] a[r] b[v]"),
        ("0 + x:a + b", "b[u] b[v] x:a[p] x:a[q] x:a[r]"),
        ("x + b:x", "x x:b[v]"),
        ("x:t + b:x", "x:t x:b[v]"),
        ("(x + t + b)^2 - x:t", "x t b[v] x:b[v] t:b[v]"),
        (". - t - k - a", "x b[v]"),
        ("C(k) + k:X", "k:x k[1] k[2] k[3]"),
        ('relevel(a, ref = "q")', "a[p] a[r]"),
        ("t:I(x>5)", "t:I(x>5)[false] t:I(x>5)[true]"),
    ],
)
def test_terms_and_contrasts_follow_the_rules_of_r(terms, expected):
    terms = fit_encoder(terms).terms
    assert [name.replace(" ", "") for name in terms.names] == expected.split()
    assert [terms[index].name for index in range(len(terms))] == terms.names


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(-x^2/4 + 2^-k)", -(ROWS.x**2) / 4 + 2.0**-ROWS.k),
        ("I(x - t - k)", ROWS.x - ROWS.t - ROWS.k),
        ("log(t + 1, base = 2):sqrt(x)", np.log2(ROWS.t + 1) * ROWS.x**0.5),
        ('I(a == "q" | x > 50 & !k)', (ROWS.a == "q") | ((ROWS.x > 50) & (ROWS.k == 0))),
        ('I(a %in% c("p", "r"))', ROWS.a != "q"),
        ("pmin(exp(k), 5)", np.minimum(np.exp(ROWS.k), 5)),
    ],
)
def test_expressions_have_the_value_and_the_label_of_r(term, expected):
    np.testing.assert_allclose(encode_rows(fit_encoder(term))[term], expected)


def test_names_may_have_dots_or_backticks():
    rows = ROWS.rename(columns={"x": "birth weight, g", "t": "mother.age"})
    encoder = fit_encoder("`birth weight, g` + log(`birth weight, g`):mother.age", rows)
    assert encoder.terms.names == ["birth weight, g", "log(`birth weight, g`):mother.age"]


def test_a_penalised_interaction_has_every_level_and_one_entry_per_row():
    encoder = fit_encoder("a:factor(k)", drop_reference=False)
    design = encoder.transform(from_frame(ROWS))
    assert (design.dense.shape[1], design.width, len(design.sparse.indices)) == (0, 12, len(ROWS))


@pytest.mark.parametrize("terms", ["a * b", "b:ns(x, 2):a + a", "a:b:t"])
def test_unseen_levels_score_as_the_training_mix(terms):
    encoder, rows = fit_encoder(terms), ROWS[:5]
    shares = (ROWS[name].value_counts(normalize=True).items() for name in "ab")
    expected = sum(
        share_a * share_b * encode_rows(encoder, rows.assign(a=a, b=b))
        for (a, share_a), (b, share_b) in itertools.product(*shares)
    )
    with pytest.warns(InputWarning, match="not seen in training"):
        np.testing.assert_allclose(encode_rows(encoder, rows.assign(a="?a", b="?b")), expected)


def test_fixed_values_equal_edited_rows():
    encoder, view = fit_encoder("ns(x, 3) * a + I(x^2):b"), TableView(from_frame(ROWS))
    for values in {"a": "p"}, {"a": "r", "x": ROWS.x.to_numpy() + 1}:
        design = encoder.transform_partition(view, values)
        np.testing.assert_allclose(densify(design), encode_rows(encoder, ROWS.assign(**values)))


@pytest.mark.parametrize(
    "term", ["ns(x, 4)", "bs(x, 5)", "rcs(x, 4)", "poly(x, 3)", "(x + I(x^2))"]
)
def test_nonlinear_constraints_leave_exactly_the_linear_model(term):
    encoder = fit_encoder(f"{term} * b")
    constraints = encoder.formula.build_nonlinear_constraints("x")
    reduced = encode_rows(encoder).to_numpy() @ np.linalg.svd(constraints).Vh[len(constraints) :].T
    linear = encode_rows(fit_encoder("x * b"))
    assert reduced.shape == linear.shape
    assert np.linalg.matrix_rank(np.c_[np.ones(len(ROWS)), reduced, linear], 1e-8) == 4


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 5), st.integers(0, 4))
def test_knots_are_exact_quantiles_of_all_partitions(seed, partition_count, decimals):
    x = np.random.default_rng(seed).normal(0, 10, 6000).round(decimals)
    view, options = TableView(from_frame(pd.DataFrame({"x": x}))), build_options("ns(x, 4)")
    parts = [view.take(rows) for rows in np.array_split(np.arange(len(x)), partition_count)]
    views = Partitions.from_iterable(parts, MEMORY_STORE, get_process_group())
    options = replace(options, target=())
    summary = build_summary_view(views.map(lambda part: (part, None)), options)
    spline = Encoder.fit(summary, options).formula.list_expressions()[0]
    np.testing.assert_allclose(spline.breaks, np.quantile(x, np.linspace(0, 1, 5)), 1e-14)


def test_imputed_values_have_an_indicator_and_do_not_move_the_knots():
    rows = pd.concat([ROWS, ROWS[:40].assign(x=np.nan)])
    encoded = encode_rows(fit_encoder("ns(x, 3)", rows), rows)
    assert encoded.pop("x[missing]").sum() == 40
    np.testing.assert_allclose(encoded[: len(ROWS)], encode_rows(fit_encoder("ns(x, 3)")))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x +", "needs a column or a term after 'y ~ x [+]', but ends there"),
        ("x t", "but has 't'. Put a name with spaces"),
        ("log(x", r"needs '\)'"),
        ("xx", "no column 'xx', which data.formula names"),
        (". - z", "no column 'z'"),
        ("x + y", "'y' in a term, but that column is the target"),
        ("x + Y", "'y' in a term, but that column is the target"),
        ("1", "has no term"),
        ("x + 2", "has 2, but a term needs a column"),
        ("x^2", r"write I\(x\^2\)"),
        ("x + (1 | a)", "random effects are not supported"),
        ("sqr(x)", r"Did you mean sqrt\(\)"),
        ("system('ls')", r"no function system\(\)"),
        ("log(a)", r"log\(a\), but 'a' is a category column"),
        ("log(t)", r"'0' \(row 2\).* for which log\(t\) is not a finite number"),
        ("ns(x, 0)", "df must be a whole number from 1 to 100"),
        ("ns(x, dff = 3)", r"do not match ns\(x, df, "),
        ("ns(x, knots = 500)", r"its knots \(500\) are not inside the boundary"),
        ("rcs(k, 4)", r"rcs\(k, 4\), but it has fewer than 3 distinct knots"),
        ("poly(k, 4)", "below the 4 distinct training values"),
        ("log(ns(x, 2))", r"ns\(\) cannot be inside"),
        ('I(a == "z")', "the levels of 'a' are 'p', 'q', 'r'"),
        ("a + factor(a)", "repeats a category"),
        ("x:offset(t)", "an offset can only be added"),
        ("(" * 99 + "x" + ")" * 99, "nested over 40 levels"),
        ("*".join(f"v{index}" for index in range(30)), "over 20,000 terms"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_formula_gets_one_line(terms, message):
    with pytest.raises(InputError, match=message) as error:
        encode_rows(fit_encoder(terms))
    assert "\n" not in str(error.value)
