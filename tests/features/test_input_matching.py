"""New rows are matched to the training columns by name or position, in any input format."""

import numpy as np
import pyarrow as pa
import pytest
from cases import Z
from features.feature_tables import build_table, predict_reference, prepare_unsplit, to_matrix
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from torchlogreg.data.table import Table
from torchlogreg.errors import InputError, InputWarning
from torchlogreg.matrix.design import Csr


def build_matrix_table(rows, y=None, names=None, sparse=False):
    block = Csr.from_scipy(csr_array(np.array(rows, float))) if sparse else np.asarray(rows)
    return Table(pa.table({} if y is None else {"y": y}), block, names, named=names is not None)


TRAINING_TABLES = {
    "named": build_table(x=Z[0][:, 0], z=Z[0][:, 1], y=Z[1]),
    "target first": build_table(y=Z[1], x=Z[0][:, 0], z=Z[0][:, 1]),
    "headerless": build_table(named=False, x1=Z[0][:, 0], x2=Z[0][:, 1], y=Z[1]),
    "block": build_matrix_table(*Z),
    "named block": build_matrix_table(*Z, names=("x", "z")),
    "sparse": build_matrix_table(*Z, sparse=True),
}
NEW_TABLES = {
    "named": build_table(x=["1"], z=["0"]),
    "headerless": build_table(named=False, x1=[1], y=[0]),
    "matrix": build_matrix_table([[1.0, 0.0]]),
    "matrix and target": build_matrix_table([[1, 0]], y=[1]),
    "sparse": build_matrix_table([[1, 0]], sparse=True),
}


@pytest.mark.parametrize("new", NEW_TABLES)
@pytest.mark.parametrize("training", TRAINING_TABLES)
def test_any_format_scores_against_any_other(training, new):
    data = prepare_unsplit(TRAINING_TABLES[training], target="y")
    assert_allclose(predict_reference(data, NEW_TABLES[new], np.inf), [0.75])
    assert data.target.is_present(NEW_TABLES[new]) == (new == "matrix and target")


@pytest.mark.parametrize("training", ["named", "named block"])
def test_columns_match_by_name(training):
    data = prepare_unsplit(TRAINING_TABLES[training])
    for new in (
        build_table(z=[0], extra=["?"], x=[1]),
        build_table(**{"Z": [0], " x": [1]}),
        build_matrix_table([[0.0, 1.0]], names=("z", "x")),
    ):
        assert_allclose(predict_reference(data, new, np.inf), [0.75])
    with pytest.raises(InputError, match="missing 1 column.*'z'"):
        data.encoder.transform(build_table(x=[1], w=[0]))


def test_headerless_file_may_have_the_target_at_its_training_position():
    data = prepare_unsplit(TRAINING_TABLES["target first"], target="y")
    new = build_table(named=False, x1=[0], x2=[1], y=[0])
    assert_array_equal(to_matrix(data.encoder.transform(new)), [[1, 0]])
    assert data.target.is_present(new)


@pytest.mark.parametrize("training", ["named", "block"])
def test_matrix_of_the_wrong_width_is_rejected(training):
    with pytest.raises(InputError, match="has 4 columns.*trained on 2"):
        prepare_unsplit(TRAINING_TABLES[training]).encoder.transform(
            build_matrix_table(np.ones((1, 4)))
        )


def test_sparse_files_may_be_narrower_or_wider():
    data = prepare_unsplit(TRAINING_TABLES["sparse"])
    assert_allclose(predict_reference(data, build_matrix_table([[1]], sparse=True), np.inf), [0.75])
    with pytest.warns(InputWarning, match="1 value in 1 column.*'x3'"):
        wide = predict_reference(data, build_matrix_table([[1, 0, 1]], sparse=True), np.inf)
    assert_allclose(wide, [0.75])


def test_float32_matrix_is_not_copied():
    rows = np.random.default_rng(0).random((20, 3), np.float32)
    rows[:, 1] = 5
    assert prepare_unsplit(build_matrix_table(rows, [0, 1] * 10)).train.inputs.dense is rows


@pytest.mark.parametrize("sparse", [False, True])
def test_options_may_name_matrix_columns(sparse):
    table = build_matrix_table([[1.0, 2, 3, 4], [5, 6, 7, 8]] * 2, [0, 1] * 2, sparse=sparse)
    data = prepare_unsplit(table, drop="x1", weight="x2", categorical="x4")
    actual = dict(zip(data.encoder.terms.names, to_matrix(data.train.inputs)[1], strict=True))
    assert actual == {"x3": 7, "x4[4]": 0, "x4[8]": 1}
    assert data.train.weight.tolist() == [2, 6, 2, 6]
    assert prepare_unsplit(table, features=["x3", "x1"]).encoder.terms.names == ["x1", "x3"]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_matrix_must_be_finite(value, description, sparse):
    rows = np.ones((4, 3))
    rows[2, 1] = value
    with pytest.raises(InputError, match=f"{description} in row 3, column 'x2'"):
        prepare_unsplit(build_matrix_table(rows, [0, 1] * 2, sparse=sparse))
