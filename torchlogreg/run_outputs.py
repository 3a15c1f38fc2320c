"""The names of the files that a run or a sweep writes, relative to its output directory."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

CONFIG_FILE = ".hydra/config.yaml"
SWEEP_CONFIG_FILE = "multirun.yaml"
LOG_FILE = "train.log"

_PLOTS = (
    *("boundary", "calibration", "confusion", "loss", "path"),
    *("precision_recall", "roc", "validation_curve"),
)
MANUSCRIPT_FILES = ("manuscript_table.docx", "manuscript_table.md", "manuscript_table.tex")
# A run replaces or deletes each of these.
OUTPUT_FILES = (
    "model.safetensors",
    "metrics.json",
    "coefficients.csv",
    "calibration_curve.csv",
    "net_benefit.csv",
    "contrasts.csv",
    "covariance.csv",
    "history.csv",
    "imputation.csv",
    "influential_rows.csv",
    "likelihood_ratio_tests.csv",
    "marginal_effects.csv",
    "odds_ratios.csv",
    "path.csv",
    "report.html",
    *MANUSCRIPT_FILES,
    "term_tests.csv",
    "variance_inflation.csv",
    *(f"plots/{name}.png" for name in _PLOTS),
    "checkpoints/epoch-*.safetensors",
)
SWEEP_OUTPUT_FILES = (
    SWEEP_CONFIG_FILE,
    "best.json",
    "leaderboard.csv",
    "optimization_results.yaml",
    "report.html",
    "plots/leaderboard.png",
    "plots/loss.png",
)
# What a run writes besides its results.
RECORD_FILES = (LOG_FILE, ".hydra/*", "tensorboard/events.out.tfevents.*.torchlogreg")


def find_files(directory: Path, patterns: Iterable[str]) -> list[str]:
    """Return the relative paths that match `patterns`, dangling symbolic links included."""
    names = []
    for pattern in patterns:
        if "*" in pattern:
            paths = sorted(directory.glob(pattern))
            names += [path.relative_to(directory).as_posix() for path in paths]
        elif os.path.lexists(f"{directory}/{pattern}"):
            names.append(pattern)
    return names


def read_own_config(path: Path) -> dict[str, Any] | None:
    """Return the config saved at `path`, or None if torchlogreg did not write one there."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    sections = "data", "regularization", "cv", "report"
    is_own = isinstance(config, dict) and all(isinstance(config.get(s), dict) for s in sections)
    return config if is_own else None
