"""Built-in data sets. Downloads go only to a local server that the tests start."""

import hashlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from cases import SHARED_DATA, needs_shared_data
from sklearn import datasets

from torchlogreg.data import builtin
from torchlogreg.errors import InputError

POINTS = b"0.5\t1.5\t0\n-1\t2\t1\n"
PUBLISHED_SHA256 = builtin.TEST_SET_SHA256


@pytest.fixture(autouse=True)
def responses(monkeypatch, tmp_path):
    """Yield the queue of response bodies. The server responds with 404 when it is empty."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if bodies else 404)
            self.end_headers()
            self.wfile.write(bodies.pop(0) if bodies else b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(builtin, "TEST_SET_URL", f"http://127.0.0.1:{server.server_port}/t")
        monkeypatch.setattr(builtin, "TEST_SET_SHA256", hashlib.sha256(POINTS).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("TORCHLOGREG_DATA", raising=False)
        monkeypatch.chdir(tmp_path)
        yield bodies
        server.shutdown()


def test_iris_and_digits_equal_scikit_learn():
    iris, digits = datasets.load_iris(), datasets.load_digits()
    for table, expected, labels in [
        (builtin.load_iris(), iris, iris.target_names[iris.target]),
        (builtin.load_digits(), digits, digits.target),
    ]:
        np.testing.assert_array_equal(table.block, expected.data, strict=True)
        assert list(table.block_names) == expected.feature_names
        assert table.columns["y"].to_pylist() == labels.tolist()


@pytest.mark.slow
def test_reading_imports_no_heavy_library(tmp_path):
    (tmp_path / "d.csv").write_text("x,y\n" + "1,a\n\n2,b\n" * 9)
    code = f"""
import sys
from torchlogreg.data import builtin
from torchlogreg.data import writers
from torchlogreg.data import read
builtin.load_iris(), builtin.load_digits()
table, _ = read.read_table({str(tmp_path / "d.csv")!r})
writers.write_csv({str(tmp_path / "out.csv")!r}, dict(zip("xy", table.columns.columns)))
print(sorted({{"pandas", "sklearn", "scipy", "torch"}} & set(sys.modules)))
"""
    root = Path(builtin.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"[]"


def test_make_classification_forwards_its_arguments():
    arguments = {"n_samples": 30, "n_classes": 3, "n_informative": 4, "random_state": 1}
    x, y = datasets.make_classification(**arguments)
    table = builtin.make_classification(**arguments)
    np.testing.assert_array_equal(table.block, x)
    assert table.columns["y"].to_pylist() == y.tolist()
    with pytest.raises(InputError, match="informative"):
        builtin.make_classification(n_features=1)


def test_download_is_cached(responses, tmp_path):
    responses.append(POINTS)
    for _ in range(2):
        table = builtin.load_test_set()
        assert table.block.tolist() == [[0.5, 1.5], [-1, 2]]
        assert table.columns["y"].to_pylist() == [0, 1]
    assert (tmp_path / "data" / "testSet.txt").read_bytes() == POINTS


def test_download_with_wrong_hash_is_not_cached(responses, tmp_path):
    responses.append(b"<html>Log in to this network</html>")
    with pytest.raises(InputError, match="SHA-256"):
        builtin.load_test_set()
    assert not list(tmp_path.iterdir())


def test_download_error_names_the_cache_path(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHLOGREG_DATA", str(tmp_path / "cache"))
    with pytest.raises(InputError) as error:
        builtin.load_test_set()
    assert str(tmp_path / "cache" / "testSet.txt") in str(error.value)


@needs_shared_data
def test_published_file_has_the_pinned_hash(monkeypatch):
    monkeypatch.setattr(builtin, "TEST_SET_SHA256", PUBLISHED_SHA256)
    monkeypatch.setenv("TORCHLOGREG_DATA", str(SHARED_DATA))
    assert builtin.load_test_set().block.shape == (100, 2)
