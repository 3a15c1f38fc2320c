"""Tiny tables of counts whose fits are known in closed form, and the external data directory."""

from pathlib import Path

import numpy as np
import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="no ../shared/data")


def from_counts(cells, labels=(1, 0)):
    """Rows (X, y) from {x: count per label}."""
    rows = [
        (np.atleast_1d(x), label)
        for x, counts in cells.items()
        for label, count in zip(labels, counts, strict=True)
        for _ in range(count)
    ]
    return np.array([x for x, _ in rows], float), np.array([label for _, label in rows])


T = from_counts({0: (10, 30), 1: (30, 10)})
Q = from_counts({0: (5, 5), 1: (10, 0)})
S = from_counts({0: (0, 10), 1: (10, 0)})
U = from_counts({0: (2, 38), 1: (8, 32)})
Z = from_counts({(0, 0): (10, 30), (1, 0): (30, 10), (0, 1): (10, 20), (1, 1): (18, 4)})
M = from_counts({0: (20, 10, 10), 1: (5, 10, 25)}, labels=(10, 20, 50))
