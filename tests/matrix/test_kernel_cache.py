"""A corrupt or unwritable kernel cache costs only a recompilation."""

import numba
import pytest

from torchlogreg.matrix.cpu.compiler import compile_kernel


def compile_double():
    def double(number):
        return 2 * number

    return compile_kernel(double)


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_truncated_file_is_rewritten(tmp_path, suffix):
    assert compile_double()(2) == 4
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:40])
    assert compile_double()(3) == 6
    reloaded = compile_double()
    assert reloaded(4) == 8 and reloaded.stats.cache_hits


def test_a_full_disk_does_not_stop_a_kernel(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", raise_disk_full)
    assert compile_double()(2) == 4


def test_a_stale_file_for_other_argument_types_is_not_loaded(tmp_path, monkeypatch):
    def fail_to_write(*_):
        raise OSError(28, "No space left on device")

    assert compile_double()(2) == 4
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    with monkeypatch.context() as patch:
        patch.setattr("numba.core.caching.IndexDataCacheFile._save_data", fail_to_write)
        assert compile_double()(1.25) == 2.5
    assert compile_double()(1.25) == 2.5
    repaired = compile_double()
    assert repaired(1.25) == 2.5 and repaired.stats.cache_hits
