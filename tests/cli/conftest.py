"""Runs the command line in this process, from an empty working directory."""

import csv
import gc
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from cases import SHARED_DATA

from torchlogreg.cli.main import run_command


@dataclass(frozen=True)
class OutputDirectory:
    directory: Path

    @property
    def metrics(self):
        return json.loads((self.directory / "metrics.json").read_text(encoding="utf-8"))

    def read_rows(self, name):
        with (self.directory / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def read_coefficients(self, column="coefficient"):
        return {row["term"]: float(row[column]) for row in self.read_rows("coefficients.csv")}

    def get_job(self, number):
        return OutputDirectory(self.directory / str(number))


@dataclass(frozen=True)
class CommandResult(OutputDirectory):
    status: int
    stdout: str
    stderr: str


class Shell:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        """Run a command. Its `directory` is the new one in outputs/, or else the working one."""
        before = set(Path("outputs").glob("*"))
        status = run_command(arguments)
        new = set(Path("outputs").glob("*")) - before
        return CommandResult((new or {Path()}).pop().absolute(), status, *self.capsys.readouterr())

    def train(self, *arguments):
        result = self.run("train", "report.plots=false", "report.html=false", *arguments)
        assert result.status == 0, result.stderr
        return result

    def expect_error(self, *arguments):
        """Return the error, after checking that it has at most two lines and leaves no output."""
        result = self.run(*arguments)
        assert result.status == 2, result.stdout
        assert result.stderr.startswith("Error: ") and len(result.stderr.splitlines()) <= 2
        assert result.directory == Path.cwd()
        return result.stderr

    def write_table(self, table, path="table.csv", header="x,y", labels=None):
        """Write a table of `cases`, and return the arguments that fit all its rows unscaled."""
        lines = [
            ",".join([*(f"{cell:g}" for cell in row), str(labels[label] if labels else label)])
            for row, label in zip(*table, strict=True)
        ]
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text("\n".join([header, *lines, ""]), encoding="utf-8")
        return "data=file", f"data.path={path}", "data.test_size=0", "features.scale=none"


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TORCHLOGREG_DATA", str(SHARED_DATA))
    monkeypatch.setenv("COLUMNS", "200")
    # As `main` does. Otherwise garbage collection takes much of each run.
    original = gc.get_threshold()
    gc.set_threshold(200_000)
    yield Shell(capsys)
    gc.set_threshold(*original)
