"""Cache generated data and earlier results in outputs/bench, which may be deleted."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib

from benchmarks import workloads

ROOT = Path(__file__).resolve().parents[1]
CACHE_DIRECTORY = ROOT / "outputs" / "bench"


def hash_sources(*sources: str | Path) -> str:
    """Return a checksum for a cached file's name, so that editing `sources` invalidates it."""
    return f"{zlib.crc32(b''.join(Path(source).read_bytes() for source in sources)):08x}"


@dataclass(frozen=True)
class Case:
    """One workload at one seed and size."""

    name: str
    seed: int = 0
    size: float = 1.0

    def load_problem(self) -> workloads.Problem:
        path = self._get_path("joblib")
        if not path.exists():
            temporary_path = self._get_path("partial")
            joblib.dump(workloads.generate_problem(self.name, self.seed, self.size), temporary_path)
            temporary_path.replace(path)
        return joblib.load(path)

    def load_results(self) -> dict[str, Any]:
        """Return the best known objective and the peers' results from the last race."""
        path = self._get_path("json")
        return json.loads(path.read_text()) if path.exists() else {}

    def save_results(self, results: dict[str, Any]) -> None:
        self._get_path("json").write_text(json.dumps(results, indent=1))

    def _get_path(self, suffix: str) -> Path:
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        version = hash_sources(workloads.__file__)
        return CACHE_DIRECTORY / f"{self.name}-seed{self.seed}-x{self.size:g}-{version}.{suffix}"
