import pytest

from torchlogreg.runtime.threads import use_torch_threads


@pytest.fixture(autouse=True)
def use_two_threads():
    """Allow two threads, since the kernels split rows only if torch may use several."""
    with use_torch_threads(2):
        yield
