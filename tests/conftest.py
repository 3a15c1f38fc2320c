import gc
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Parallel workers fill the cores, where the idle threads of torch and OpenBLAS would spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """Keep the imported modules and collected tests out of every later garbage collection."""
    gc.freeze()


def pytest_runtest_setup(item):
    import numpy as np

    # scikit-learn draws from the global generator wherever `random_state` is unset.
    np.random.seed(0)
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture
def general_solvers(monkeypatch):
    """Give small data the solvers of large data."""
    monkeypatch.setattr("torchlogreg.solvers.choice.can_compile", lambda objective, tol: False)
