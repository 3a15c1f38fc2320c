import numpy as np
import pyarrow as pa
import pytest
from cases import T
from features.feature_tables import build_table, fit_reference, prepare_unsplit, to_matrix
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler

from torchlogreg.data.table import Table
from torchlogreg.errors import InputError
from torchlogreg.matrix.design import Csr

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(3, 2, (50, 3))
Y = np.arange(50) % 2
MIXED = {
    "n": ROWS[:, 0],
    "flag": np.where(ROWS[:, 1] > 5, np.nan, ROWS[:, 1] > 3),
    "c": RANDOM.choice(["a", "b", "c"], 50),
    "w": RANDOM.random(50),
    "y": Y,
}


def apply_scaling(data):
    return (to_matrix(data.train.inputs) - data.scaling.center) / data.scaling.scale


def test_auto_standardises_numbers_but_not_indicators():
    data = prepare_unsplit(build_table(**MIXED), weight="w")
    raw = to_matrix(data.train.inputs)
    expected = StandardScaler().fit_transform(raw, sample_weight=MIXED["w"])
    assert_allclose(apply_scaling(data)[:, 0], expected[:, 0])
    assert_array_equal(apply_scaling(data)[:, 1:], raw[:, 1:])


@pytest.mark.parametrize("scale", ["standard", "minmax", "none"])
def test_explicit_methods_scale_every_column(scale):
    data = prepare_unsplit(build_table(**MIXED), weight="w", scale=scale)
    raw = to_matrix(data.train.inputs)
    expected = {
        "standard": StandardScaler().fit_transform(raw, sample_weight=MIXED["w"]),
        "minmax": MinMaxScaler().fit_transform(raw),
        "none": raw,
    }
    assert_allclose(apply_scaling(data), expected[scale], atol=1e-12)


@pytest.mark.parametrize("sparse", [False, True])
def test_blocks_with_binary_and_constant_columns(sparse):
    rows = np.column_stack([ROWS[:, 0] * (ROWS[:, 0] > 2), Y, np.full(50, 0.1), np.zeros(50)])
    table = Table(pa.table({"y": Y}), Csr.from_scipy(csr_array(rows)) if sparse else rows)
    standard = StandardScaler().fit_transform(rows)
    assert_allclose(apply_scaling(prepare_unsplit(table, scale="standard")), standard, atol=1e-12)
    auto = rows if sparse else np.where([True, False, True, False], standard, rows)
    assert_allclose(apply_scaling(prepare_unsplit(table)), auto, atol=1e-12)


@pytest.mark.parametrize(("shift", "factor"), [(1e4, 1), (1.7e9, 1), (0, 1e-6)])
def test_shifted_and_tiny_columns_keep_their_precision(shift, factor):
    data = prepare_unsplit(build_table(x=T[0][:, 0] * factor + shift, y=T[1]))
    assert_allclose(apply_scaling(data), 2 * T[0] - 1, atol=1e-9)


@pytest.mark.parametrize("scale", ["auto", "standard", "minmax"])
def test_weights_equal_repeated_rows_and_zero_weights_are_ignored(scale):
    repeated = prepare_unsplit(build_table(x=T[0][:, 0], y=T[1]), scale=scale)
    table = build_table(x=[0, 0, 1, 1, 1e6], y=[1, 0, 1, 0, 5], w=[10, 30, 30, 10, 0])
    weighted = prepare_unsplit(table, weight="w", scale=scale)
    assert (weighted.target.labels, weighted.dropped_row_count) == ([0, 1], 1)
    assert_allclose(weighted.scaling.center, repeated.scaling.center)
    assert_allclose(weighted.scaling.scale, repeated.scaling.scale)
    assert_allclose(fit_reference(weighted)[0], [[1.753610]], rtol=1e-6)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([0, 0], "zero in every row"), ([1, -1], r"negative.*row 2"), ([1, None], "needs a number")],
)
def test_invalid_weights_are_rejected(weights, message):
    with pytest.raises(InputError, match=message):
        prepare_unsplit(build_table(x=[0, 1], y=[0, 1], w=weights), weight="w")


@pytest.mark.parametrize("convert", [np.asarray, lambda rows: Csr.from_scipy(csr_array(rows))])
def test_polynomial_terms_are_built_first_and_then_scaled(convert):
    data = prepare_unsplit(Table(pa.table({"y": Y}), convert(ROWS)), degree=3)
    expected = PolynomialFeatures(3, include_bias=False).fit(ROWS)
    names = expected.get_feature_names_out(["x1", "x2", "x3"])
    assert data.encoder.terms.names == [name.replace(" ", "*") for name in names]
    assert_allclose(
        apply_scaling(data), StandardScaler().fit_transform(expected.transform(ROWS)), atol=1e-12
    )


def test_indicators_get_products_but_no_powers():
    data = prepare_unsplit(build_table(**MIXED), drop="w", degree=2)
    assert data.encoder.terms.names[:6] == ["n", "flag", "flag[missing]", "n^2", "n*flag", "c[a]"]
    assert data.encoder.terms.sources[3:5] == ["n", "n*flag"]
    dense = data.train.inputs.dense
    assert_allclose(dense[:, 4], dense[:, 0] * dense[:, 1])


def test_too_many_or_overflowing_polynomial_terms_are_rejected():
    with pytest.raises(InputError, match=r"features\.degree=5 on 100 .* the limits"):
        prepare_unsplit(Table(pa.table({"y": Y}), np.ones((50, 100))), degree=5)
    with pytest.raises(InputError, match="overflows"):
        prepare_unsplit(build_table(x=ROWS[:, 0] * 1e100, y=Y), degree=4)
