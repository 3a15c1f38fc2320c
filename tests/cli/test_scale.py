"""The same command gives the same result in memory, streamed and on two processes."""

import gc
import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from partitioned_data import generate_customers
from sklearn.datasets import dump_svmlight_file

from torchlogreg.cli import main
from torchlogreg.data import read as files
from torchlogreg.pipeline import source
from torchlogreg.pipeline.pipeline import Pipeline
from torchlogreg.runtime import distributed, memory

ROOT = Path(__file__).parents[2]
NUMBERS = "data.features=[age,income,shop]"
CASES = {
    "binary": ["data.path=two.csv", NUMBERS],
    "softmax": ["data=digits"],
    "l1": ["data.path=rows.svm", "regularization=l1", "regularization.C=0.1"],
    "categories": ["data.path=parts/*.parquet", "data.categorical=shop"],
    "cross_validated": [
        "data.path=two.csv",
        NUMBERS,
        "regularization.strength=auto",
        "cv.strengths=5",
    ],
    "standard_errors": ["data.path=two.csv", "data.features=[age,city]", "regularization=none"],
    "ordinal": [
        *("data.path=parts/*.parquet", NUMBERS, "model=ordinal", "data.class_order=[c,rare,a,b]"),
        *("regularization=none", "report.covariance=robust"),
    ],
}

# Each rank runs every command in turn, which saves a process start for each.
DRIVER = """
import json, os, sys
from torchlogreg.cli.main import run_command
from torchlogreg.data import read as files
from torchlogreg.model.objective import Objective

files.PARTITION_BYTES = 12_000
for port, arguments in json.loads(sys.argv[1]):
    os.environ["MASTER_PORT"] = str(port)
    if "hydra.run.dir=killed" in arguments and os.environ["RANK"] == "1":
        Objective.__call__ = lambda *_: os.kill(os.getpid(), 9)
    status = run_command(["train", "report.plots=false", *arguments])
sys.exit(status)
"""


@pytest.fixture
def data_files(shell, monkeypatch):
    monkeypatch.setattr(files, "PARTITION_BYTES", 12_000)
    generate_customers().to_csv("two.csv", index=False)
    Path("parts").mkdir()
    frame = generate_customers(class_count=3)
    # Only the last file, and so the last rank, has one of the classes and one of the cities.
    frame.loc[590:, "label"] = "rare"
    for number, rows in enumerate(np.split(np.arange(600), [50, 420])):
        frame.iloc[rows].to_parquet(f"parts/{number}.parquet")
    random = np.random.default_rng(0)
    X = random.normal(size=(500, 40)) * (random.random((500, 40)) < 0.2)
    dump_svmlight_file(X, X[:, :5].sum(1) + random.logistic(size=500) > 0, "rows.svm")


def assert_same_run(actual, expected):
    actual_metrics, expected_metrics = actual.metrics, expected.metrics
    assert actual_metrics["fit"]["status"] == expected_metrics["fit"]["status"]
    assert actual_metrics["fit"]["objective"] == pytest.approx(
        expected_metrics["fit"]["objective"], rel=1e-6
    )
    assert actual_metrics["fit"]["strength"] == pytest.approx(
        expected_metrics["fit"]["strength"], rel=1e-6
    )
    for key in ("rows", "accuracy", "log_loss", "roc_auc"):
        # Other held-out rows would move the log-loss by far more.
        assert actual_metrics["test"][key] == pytest.approx(expected_metrics["test"][key], rel=2e-4)
    for row, expected_row in zip(
        *(run.read_rows("coefficients.csv") for run in (actual, expected)), strict=True
    ):
        assert (row["class"], row["term"]) == (expected_row["class"], expected_row["term"])
        error, expected_error = (float(cells["std_error"] or 0) for cells in (row, expected_row))
        assert error == pytest.approx(expected_error, rel=1e-6)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_memory_disk_and_two_processes_agree_and_a_killed_rank_ends_the_job(shell, data_files):
    # These come first, so that the ranks find the kernels compiled.
    expected = {name: shell.train(*arguments) for name, arguments in CASES.items()}
    for name, arguments in CASES.items():
        assert_same_run(shell.train(*arguments, "data.stream=true"), expected[name])
    commands = [[*arguments, f"hydra.run.dir={name}"] for name, arguments in CASES.items()]
    commands += [["data=iris", "hydra.run.dir=killed"]]
    commands_json = json.dumps([(find_free_port(), arguments) for arguments in commands])
    environment = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", DRIVER, commands_json],
            env=os.environ | environment | {"RANK": str(rank), "PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        (_, stderr), (worker_stdout, _) = (rank.communicate(timeout=120) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert (ranks[0].returncode, worker_stdout) == (2, "")
    assert "Error: Another process of this job has ended" in stderr
    assert "Traceback" not in stderr
    for name, run in expected.items():
        assert_same_run(type(run)(Path(name), 0, "", ""), run)


@pytest.mark.slow
def test_torchrun_writes_one_directory(shell):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = ["data=iris", "report.plots=false", "data.stream=true"]
    process = subprocess.run(
        [*launcher, ROOT / "scripts/train.py", *arguments],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("converged") == 1
    (directory,) = Path("outputs").iterdir()
    single_run = shell.train("data=iris")
    assert_same_run(type(single_run)(directory, 0, "", ""), single_run)


def test_a_sweep_under_torchrun_is_rejected(shell, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "hydra/launcher" in shell.expect_error("train", "-m", "regularization.C=1,2")


def test_a_missing_master_address_is_reported(shell, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert "MASTER_ADDR" in shell.expect_error("train", "data=iris")


def test_torch_running_out_of_memory_is_reported(shell, monkeypatch):
    monkeypatch.setattr(Pipeline, "train_model", lambda *_: torch.empty(2**58))
    assert "Out of memory" in shell.expect_error("train", "data=iris")


@pytest.mark.parametrize(("available_bytes", "streamed"), [(10**9, False), (10**4, True)])
def test_rows_are_streamed_when_memory_is_short(
    shell, data_files, monkeypatch, available_bytes, streamed
):
    monkeypatch.setattr(source, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(source, "get_available_bytes", lambda: available_bytes)
    log = (shell.train("data.path=two.csv").directory / "train.log").read_text()
    assert ("streamed" in log) == streamed


def test_a_streamed_sweep_ranks_as_one_in_memory(shell, data_files):
    arguments = "-m", "data.path=two.csv", NUMBERS, "regularization.C=0.001,1"
    leaderboards = [
        shell.train(*arguments, f"data.stream={stream}").read_rows("leaderboard.csv")
        for stream in ("true", "false")
    ]
    streamed, in_memory = (
        [float(row["validation_log_loss"]) for row in leaderboard] for leaderboard in leaderboards
    )
    assert streamed == pytest.approx(in_memory, rel=1e-6)


@pytest.mark.skipif(not psutil.LINUX, reason="looks at /proc")
@pytest.mark.parametrize("target", ["label", "income"])
def test_the_disk_cache_is_removed_also_after_an_error(shell, data_files, target):
    Path("cache").mkdir()
    arguments = (
        "data.path=two.csv",
        "data.stream=true",
        "data.cache_dir=cache",
        "report.plots=false",
    )
    assert shell.run("train", *arguments, f"data.target={target}").status == 2 * (
        target == "income"
    )
    gc.collect()
    open_paths = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    assert not [name for name in open_paths if name.startswith(str(Path("cache").absolute()))]
    assert not list(Path("cache").iterdir())


def test_a_full_cache_directory_is_named(shell, data_files, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("torchlogreg.runtime.disk_cache._Record.write", raise_disk_full)
    message = shell.expect_error("train", "data=iris", "data.stream=true", "data.cache_dir=parts")
    assert "cached in parts: No space left" in message and "data.cache_dir" in message


@pytest.mark.parametrize(
    ("line", "directory", "names"),
    [
        ("0::/jobs/7", "jobs", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/7",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_cgroup_limit_bounds_the_available_memory(tmp_path, monkeypatch, line, directory, names):
    (group := tmp_path / directory).mkdir()
    (group / names[0]).write_text("9000\n")
    (group / names[1]).write_text("5000\n")
    (group / "memory.stat").write_text(f"anon 4000\n{names[2]} 700\n")
    (tmp_path / "membership").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert memory.get_available_bytes() == 4700


@pytest.mark.skipif(not psutil.LINUX, reason="ulimit")
@pytest.mark.parametrize(("limit", "pool"), [(resource.RLIM_INFINITY, None), (2**31, "system")])
def test_under_a_ulimit_arrow_reserves_no_memory(monkeypatch, limit, pool):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("resource.getrlimit", lambda kind: (limit, limit))
    main._select_arrow_allocator()
    assert os.environ.get("ARROW_DEFAULT_MEMORY_POOL") == pool


@pytest.mark.parametrize("is_available", [False, True], ids=["old driver", "busy device"])
def test_ranks_train_on_the_cpu_where_cuda_is_listed_but_unusable(shell, monkeypatch, is_available):
    def raise_driver_error(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    backends = []
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "set_device", raise_driver_error)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda b, **_: backends.append(b))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    monkeypatch.setattr(
        "torchlogreg.runtime.torch_group.DistributedGroup", distributed.ProcessGroup
    )
    run = shell.train("data=iris", "trainer.device=cpu")
    assert backends == ["gloo"] and run.metrics["fit"]["status"] == "converged"
