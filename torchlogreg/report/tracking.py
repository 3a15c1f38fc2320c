"""The record of a finished run or sweep that an experiment tracker receives."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torchlogreg.run_outputs import find_files

# Outputs that list individual rows, such as influential_rows.csv, are omitted.
_ARTIFACTS = (
    *("model.safetensors", "metrics.json", "coefficients.csv", "history.csv", "path.csv"),
    *("leaderboard.csv", "report.html", "plots/*.png"),
)


@dataclass(frozen=True)
class TrackedRun:
    name: str
    directory: Path
    # By command-line key.
    config: Mapping[str, Any]
    # The numbers of metrics.json by dotted path, such as `test.log_loss`.
    scores: Mapping[str, float]
    failure: str | None = None
    # The jobs of a sweep.
    children: Sequence["TrackedRun"] = field(default_factory=list)

    @property
    def artifacts(self) -> list[str]:
        """The model, tables, plots and page, as paths relative to `directory`."""
        return find_files(self.directory, _ARTIFACTS)

    @property
    def curves(self) -> dict[str, dict[int, float]]:
        """Each column of history.csv, by epoch."""
        curves: dict[str, dict[int, float]] = {}
        if (path := self.directory / "history.csv").exists():
            for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
                epoch = int(float(row.pop("epoch")))
                for name in filter(row.get, row):
                    curves.setdefault(name, {})[epoch] = float(row[name])
        return curves


@runtime_checkable
class Tracker(Protocol):
    def log_run(self, run: TrackedRun) -> None:
        """Record `run` and its `children`. It is called once, after all files are written."""


def read_scores(directory: Path) -> dict[str, float]:
    path = directory / "metrics.json"
    return _flatten_numbers(json.loads(path.read_bytes())) if path.exists() else {}


def _flatten_numbers(document: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    numbers: dict[str, float] = {}
    for key, value in document.items():
        if isinstance(value, Mapping):
            numbers |= _flatten_numbers(value, f"{prefix}{key}.")
        elif type(value) in (int, float):
            numbers[prefix + key] = float(value)
    return numbers
