import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlogreg.matrix.cpu.matrix import CpuMatrix
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.matrix.matrix import Standardization


def generate_design(random, rows, dense_width, sparse_kind):
    dense = random.normal(3, 2, (rows, dense_width))
    if sparse_kind is None:
        return Design(dense), dense
    sparse = sp.random_array((rows, 23), density=0.2, random_state=random, format="csr")
    csr = Csr.from_scipy(sparse)
    if sparse_kind == "levels":
        csr = csr._replace(values=None)
    return Design(dense, csr), np.hstack([dense, csr.to_scipy().toarray()])


@pytest.mark.parametrize("matrix_class", [CpuMatrix, TorchMatrix])
@pytest.mark.parametrize(
    "sparse_kind, dtype",
    [
        (None, torch.float32),
        (None, torch.float64),
        ("values", torch.float64),
        ("levels", torch.float64),
    ],
)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 700),
    dense_width=st.integers(0, 150),
    outputs=st.integers(1, 11),
    intercept=st.sampled_from([0.0, 1.0]),
    subset=st.booleans(),
)
def test_products_match_numpy(
    matrix_class, sparse_kind, dtype, rows, dense_width, outputs, intercept, subset
):
    random = np.random.default_rng(rows)
    design, values = generate_design(random, rows, dense_width, sparse_kind)
    standardization = Standardization(
        random.normal(size=design.width), random.random(design.width), intercept
    )
    matrix = matrix_class(design, standardization, dtype)
    X = np.column_stack(
        [
            (values - standardization.center) * standardization.inverse_scale,
            np.full(rows, intercept),
        ]
    )
    if subset:
        indexes = random.integers(rows, size=rows // 2 + 1)
        columns = np.flatnonzero(random.random(design.width) < 0.7)
        matrix, X = matrix.take(indexes).select_columns(columns), X[indexes][:, [*columns, -1]]
    theta = random.normal(size=(outputs, X.shape[1]))
    R = random.normal(size=(len(X), outputs))

    def assert_close(actual, expected):
        tolerance = 1e-5 if dtype == torch.float32 else 1e-12
        np.testing.assert_allclose(actual, expected, atol=tolerance * (1 + abs(expected).max()))

    assert_close(matrix.matmul(torch.tensor(theta)), X @ theta.T)
    assert_close(matrix.rmatmul(torch.tensor(R)), R.T @ X)
    assert_close(matrix.compute_gram(torch.tensor(R)), np.stack([(X.T * r) @ X for r in R.T]))
    sums, squares = matrix.compute_power_sums(torch.tensor(R))
    assert_close(sums, R.T @ X)
    assert_close(squares, R.T @ X**2)
