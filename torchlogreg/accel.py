"""`python -m torchlogreg.accel script.py` runs a script with scikit-learn's estimators replaced."""

import os
import runpy
import sys
from pathlib import Path

_USAGE = "Usage: python -m torchlogreg.accel (SCRIPT | -m MODULE) [ARGUMENT ...]"


def replace_estimators() -> None:
    """Make later imports from `sklearn.linear_model` return this package's two estimators."""
    from sklearn import linear_model

    from torchlogreg import LogisticRegression, LogisticRegressionCV

    linear_model.LogisticRegression = LogisticRegression
    linear_model.LogisticRegressionCV = LogisticRegressionCV


def run_program(arguments: list[str]) -> None:
    """Run a script or a module with the `sys.argv` and `sys.path` that `python` would give it."""
    if arguments[:1] in (["-h"], ["--help"]):
        return print(_USAGE)
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv:
        sys.exit(_USAGE)
    program = sys.argv[0]
    if not (is_module or Path(program).exists()):
        sys.exit(f"There is no script {program!r}. {_USAGE}")
    replace_estimators()
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return None
    if not sys.flags.safe_path:
        sys.path[0] = os.fspath(Path(program).resolve().parent)
    runpy.run_path(program, run_name="__main__")
    return None


if __name__ == "__main__":
    run_program(sys.argv[1:])
