"""scikit-learn's own tests, run on our estimators through `python -m torchlogreg.accel`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow

QUICK_TESTS = (
    "glmnet_L2 or test_sparsify or write_parameters or mock_scorer or classes_missing or "
    "zero_max_iter or test_n_iter or callback or metadata_routing or requested or not_stuck"
)


def run_accelerated(directory, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "torchlogreg.accel", *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )


def test_only_the_documented_tests_fail(tmp_path):
    pytest.importorskip("sklearn", "1.10")
    manual = (ROOT / "docs/estimator.md").read_text()
    exceptions = set(re.findall(r"`(test_\w+)`", manual))
    assert len(exceptions) <= 20
    is_full = "FULL_SKLEARN_SUITE" in os.environ
    selection = [] if is_full else ["-k", QUICK_TESTS]
    module = "sklearn.linear_model.tests.test_logistic"
    output = run_accelerated(
        tmp_path, "-m", "pytest", "-q", "-rfEp", "--tb=short", "--pyargs", module, *selection
    ).stdout
    assert len(re.findall(r"^PASSED ", output, re.MULTILINE)) >= 40, output
    failed = set(re.findall(r"^(?:FAILED|ERROR) \S*::(\w+)", output, re.MULTILINE))
    # This one fails only if the classes were replaced.
    assert "test_logistic_regression_callback_support_warning" in failed
    assert failed == exceptions if is_full else failed <= exceptions, output[-20_000:]


def test_a_script_keeps_its_arguments_imports_and_exit_status(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/sibling.py").write_text("STATUS = 3")
    (tmp_path / "project/script.py").write_text(
        "import sys, sibling\n"
        "from sklearn.linear_model import LogisticRegression\n"
        "model = LogisticRegression(penalty='l1', solver='liblinear', C=9, n_jobs=-1)\n"
        "print(__name__, sys.argv[1:], model.fit([[-1], [1]], [0, 1]).status_)\n"
        "sys.exit(sibling.STATUS)\n"
    )
    process = run_accelerated(tmp_path, "project/script.py", "-h", "a b")
    assert (process.stdout, process.returncode) == ("__main__ ['-h', 'a b'] converged\n", 3)
    assert "There is no script 'absent.py'" in run_accelerated(tmp_path, "absent.py").stderr
