"""Small problems for the tests of devices."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from numpy.testing import assert_allclose

from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.training.fit import fit


def generate_dataset(
    storage="dense", classes=2, rows=150, width=5, weighted=False, dtype=np.float64
):
    """Return a random `ArrayDataset`. `classes=0` gives three labels."""
    random = np.random.default_rng(0)
    dense = random.normal(size=(rows, 0 if storage == "sparse" else width)).astype(dtype)
    X, sparse = dense, None
    if storage != "dense":
        stored = sp.random_array((rows, width), density=0.3, random_state=random, format="csr")
        sparse = Csr.from_scipy(stored)
        sparse = sparse._replace(values=None) if storage == "mixed" else sparse
        X = np.hstack([dense, sparse.to_scipy().toarray()])
    signal = X @ random.normal(size=(X.shape[1], classes or 3))
    signal = 1.5 * signal / signal.std() + random.gumbel(size=signal.shape)
    target = signal.argmax(1) if classes else (signal > 0.5).astype(np.uint8)
    weight = random.integers(0, 4, rows) * 1.0 if weighted else None
    offset = random.normal(size=rows) if weighted and classes == 2 else None
    return ArrayDataset(Design(dense, sparse), target, classes or 3, weight, offset)


def get_coefficients(result):
    return np.column_stack([parameter.detach().numpy() for parameter in result.head.parameters()])


def assert_gpu_matches_cpu(fit_config, data, *args, atol=1e-6, **kwargs):
    """Fit on both devices, which share no product code, and return the GPU result."""
    on_cpu, on_gpu = (
        fit(replace(fit_config, device=d), data, *args, **kwargs) for d in ("cpu", "cuda")
    )
    assert on_gpu.status == on_cpu.status
    assert_allclose(on_gpu.objective, on_cpu.objective, rtol=1e-6)
    assert_allclose(get_coefficients(on_gpu), get_coefficients(on_cpu), atol=atol)
    return on_gpu
