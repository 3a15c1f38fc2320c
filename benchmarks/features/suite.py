"""Run feature benchmarks, and cache their results in outputs/bench."""

import cProfile
import json
import pkgutil
import pstats
import sys
import time
import warnings
import zlib
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import torchlogreg
from benchmarks import machine
from benchmarks.cache import CACHE_DIRECTORY
from benchmarks.features import commands, fits, predictions, table, training
from benchmarks.features.definition import SIZES, FeatureBenchmark, FeatureResult
from benchmarks.features.runner import Measurement
from benchmarks.features.table import ResultPair
from benchmarks.libraries import Library

ROWS = [*fits.ROWS, *training.ROWS, *commands.ROWS, *predictions.ROWS]
# One first: at times two OpenBLAS threads stall each other for seconds.
THREADS = tuple(sorted(Library.threads))
# Imported once, before any fork.
LIBRARIES = (
    "torch._dynamo",
    "matplotlib.pyplot",
    "sklearn.svm",
    "sklearn.multiclass",
    "statsmodels.formula.api",
    "glum",
    "firthmodels",
)


def select_benchmarks(names: Sequence[str]) -> list[FeatureBenchmark]:
    rows = [row for row in ROWS if any(name.lower() in row.name.lower() for name in names)]
    if not rows:
        sys.exit(f"No row has such a name. There are: {'; '.join(row.name for row in ROWS)}")
    return rows


@dataclass(frozen=True)
class FeatureSuite:
    seed: int
    factor: float

    def measure(self, rows: Sequence[FeatureBenchmark], sizes: Sequence[str]) -> dict[str, str]:
        """Return the page sections, with cached results for other benchmarks and sizes."""
        modules = [
            module.name for module in pkgutil.walk_packages(torchlogreg.__path__, "torchlogreg.")
        ]
        for name in (*modules, *LIBRARIES):
            import_module(name)
        results, start = self._load_results(), time.perf_counter()
        for row in rows:
            with TemporaryDirectory() as temporary_path, chdir(temporary_path):
                pairs = self._measure_pairs(row, [size for size in SIZES if size in sizes], start)
            results[row.name] = results.get(row.name, {}) | pairs
            self._save_results(results)
        lines = [(row, results[row.name]) for row in ROWS if row.name in results]
        return {
            "features": table.format_results(lines, self.factor),
            "machine": machine.describe_machine(),
        }

    def profile(self, rows: Sequence[FeatureBenchmark], size: str) -> None:
        """Print a profile of torchlogreg's second call. Work in other threads shows as waiting."""
        warnings.simplefilter("ignore")
        for row in rows:
            with TemporaryDirectory() as temporary_path, chdir(temporary_path):
                row.ours.call(row.ours.prepare(self._generate_inputs(row, "small")), None)
                prepared = row.ours.prepare(self._generate_inputs(row, size))
                with cProfile.Profile() as profile:
                    row.ours.call(prepared, None)
            print(f"\n{row.name}: {row.get_count(size, self.factor):,} {row.shape}")
            stats = pstats.Stats(profile).strip_dirs()
            stats.sort_stats("cumulative").print_stats(45)
            stats.sort_stats("tottime").print_stats(15)

    def _measure_pairs(
        self, row: FeatureBenchmark, sizes: Sequence[str], start: float
    ) -> dict[str, ResultPair]:
        small, pairs = self._generate_inputs(row, "small"), {}
        if row.peer:
            row.peer.preload(small)
        previous = ResultPair(FeatureResult(), FeatureResult())
        for size in sizes:
            inputs = small if size == "small" else self._generate_inputs(row, size)
            ours = (
                _skip_if_slow(previous.ours, row)
                or Measurement(row.ours, row.limits, inputs, small).run()
            )
            peer = FeatureResult(failure="none")
            if row.peer:
                tolerance, threads = row.peer.tolerance, THREADS
                if (
                    size == "tenfold" and previous.peer.seconds
                ):  # too slow for a search from the start
                    tolerance, threads = previous.peer.tolerance, (previous.peer.threads,)
                search = tolerance, ours.objective, threads
                attempt = Measurement(row.peer, row.limits, inputs, small, *search)
                peer = _skip_if_slow(previous.peer, row) or attempt.run()
            previous = pairs[size] = ResultPair(ours, peer)
            clock = f"[{time.perf_counter() - start:3.0f} s]"
            print(
                clock,
                table.format_progress(row, row.get_count(size, self.factor), previous),
                flush=True,
            )
        return pairs

    def _generate_inputs(self, row: FeatureBenchmark, size: str) -> Any:
        rng = np.random.default_rng([self.seed, zlib.crc32(row.name.encode())])
        return row.generate_inputs(rng, row.get_count(size, self.factor))

    @property
    def _path(self) -> Path:
        return CACHE_DIRECTORY / f"features-seed{self.seed}-x{self.factor:g}.json"

    def _load_results(self) -> dict[str, dict[str, ResultPair]]:
        results = json.loads(self._path.read_text()) if self._path.exists() else {}
        return {
            name: {
                size: ResultPair(**{k: FeatureResult(**v) for k, v in p.items()})
                for size, p in row.items()
            }
            for name, row in results.items()
        }

    def _save_results(self, results: dict[str, dict[str, ResultPair]]) -> None:
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(results, indent=1, default=asdict))


def _skip_if_slow(smaller: FeatureResult, row: FeatureBenchmark) -> FeatureResult | None:
    """Return a skipped result if `smaller` failed or took over half of the timeout."""
    if smaller.failure or (smaller.seconds or 0) > row.limits.timeout / 2:
        return FeatureResult(failure="not tried")
    return None
