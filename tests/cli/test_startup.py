"""The shortcuts in a command's fixed cost give the same output as the libraries they replace."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from cases import T
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from scipy.sparse import random_array

from torchlogreg.cli.config.hydra_runtime import compose_tree, run_jobs
from torchlogreg.matrix.design import Csr
from torchlogreg.report.terminal import create_table
from torchlogreg.runtime import compilation

TRAIN_SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "train.py"


@pytest.mark.parametrize(
    "swept", ["++trainer.seed=1,2", "regularization=l1,l2", "++data.reference={a:x},{b:y}"]
)
def test_a_sweep_job_gets_the_config_that_hydra_composes(tmp_path, swept):
    hydra_overrides = [
        f"hydra.sweep.dir={tmp_path}",
        "hydra.job.config.override_dirname.exclude_keys=[data.drop]",
        "hydra.job.config.override_dirname.kv_sep=_",
    ]
    overrides = [swept, "++regularization.C=1e-3", "++data.drop=[a,'b c']", *hydra_overrides]
    trees = []
    run_jobs(trees.append, overrides, is_sweep=True)
    assert len(trees) == 2 and trees[0] | {"hydra": 0} != trees[1] | {"hydra": 0}
    for tree in trees:
        expected = compose_tree([*tree["hydra"]["overrides"]["task"], *hydra_overrides])
        assert tree | {"hydra": 0} == expected | {"hydra": 0}
        for section, key in ("job", "override_dirname"), ("runtime", "choices"):
            assert tree["hydra"][section][key] == expected["hydra"][section][key]


def test_jobs_with_equal_overrides_get_separate_configs(tmp_path):
    trees = []
    run_jobs(trees.append, ["++trainer.seed=1,1", f"hydra.sweep.dir={tmp_path}"], is_sweep=True)
    assert [tree["hydra"]["job"]["num"] for tree in trees] == [0, 1]


def render_table(table, width):
    table.add_column("name", overflow="fold")
    table.add_column("test\nloss", justify="right", no_wrap=True)
    table.add_row("年齢 [bold] and_a_very_long_suffix", "0.25")
    table.add_row("x", "10.125")
    console = Console(file=io.StringIO(), width=width, markup=False)
    console.print(table)
    return console.file.getvalue().splitlines()


def test_a_table_is_laid_out_as_by_rich_and_loses_no_text_in_a_narrow_terminal():
    reference = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    assert render_table(create_table(), 80) == render_table(reference, 80)
    lines = render_table(create_table(), 20)
    assert max(map(cell_len, lines)) == 20
    text = "".join(lines[3:-1]).replace("0.25", "").replace(" ", "")
    assert text == "年齢[bold]and_a_very_long_suffix"


def test_the_fit_clock_stops_during_compilation(monkeypatch):
    class Clock:
        """Advances by one second per reading."""

        perf_counter = iter(range(1000)).__next__

    monkeypatch.setattr(compilation, "time", Clock)
    start_time = compilation.get_time_without_compilation()
    assert numba.njit(lambda value: value + 1)(1) == 2
    # Three seconds have passed, one of them between the start and the end of the compilation.
    assert compilation.get_time_without_compilation() - start_time == pytest.approx(2)


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="No plot worker runs."
)
def test_the_plot_worker_draws_the_same_files_as_the_main_process(shell):
    arguments = shell.write_table(T)
    expected = shell.train(*arguments, "report.plots=true").directory / "plots"
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print('matplotlib' in sys.modules)); "
        f"runpy.run_path({str(TRAIN_SCRIPT)!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", script, *arguments, "hydra.run.dir=forked"]
    process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert process.stdout.endswith("False\n")
    plots = {path.name: path.read_bytes() for path in Path("forked/plots").iterdir()}
    assert len(plots) == 5
    assert plots == {path.name: path.read_bytes() for path in expected.iterdir()}


@pytest.mark.parametrize("rows", [[5, 0, 5, -1], [], slice(2, 30, 3), [True, False] * 20])
def test_sparse_row_selection_equals_dense_indexing(rows):
    matrix = random_array((40, 6), density=0.2, rng=0)
    rows = rows if isinstance(rows, slice) else np.array(rows, None if rows else int)
    selected = Csr.from_scipy(matrix).take(rows).to_scipy().toarray()
    assert np.array_equal(selected, matrix.toarray()[rows])
