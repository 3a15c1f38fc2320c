"""Our command line, run in this process."""

import gc
import json
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import mkdtemp

NO_REPORT = "report.plots=false", "report.html=false"


def run_in_process(*arguments: str) -> None:
    from torchlogreg.cli.main import run_command

    gc.set_threshold(200_000)  # as `main` does
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as error_output:
        status = run_command(arguments)
    if status:
        raise RuntimeError(error_output.getvalue().strip())


def create_directory() -> Path:
    return Path(mkdtemp(dir=".")).absolute()


def train(path: Path, *arguments: str) -> Path:
    """Train on the file at `path` and return the run directory."""
    directory = create_directory()
    run_in_process("train", f"data.path={path}", f"hydra.run.dir={directory}", *arguments)
    return directory


def read_fit_metrics(directory: Path) -> dict:
    return json.loads((directory / "metrics.json").read_text("utf-8"))["fit"]
