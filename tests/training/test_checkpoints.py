"""The contents and timing of checkpoints, and the hash of their data."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import T
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_on_ranks
from safetensors.numpy import save_file
from scipy.sparse import csr_array

from torchlogreg.errors import InputError
from torchlogreg.matrix.dataset import ArrayDataset, build_dataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.runtime.distributed import SINGLE_PROCESS
from torchlogreg.runtime.partitions import MEMORY_STORE, Partitions
from torchlogreg.solvers.optimizers import Sgd
from torchlogreg.solvers.solver import Stateful
from torchlogreg.training import checkpoints, trainer
from torchlogreg.training import fingerprint as fingerprint_module
from torchlogreg.training.checkpoints import FORMAT_VERSION, Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fingerprint import RunFingerprint, hash_dataset
from torchlogreg.training.fit import fit

DATA = ArrayDataset(Design(T[0]), T[1], 2)


def make_dataset(cells):
    """Split `cells` into 3 dense columns, 3 sparse ones, the target, weight and offset."""
    design = Design(cells[:, :3], Csr.from_scipy(csr_array(cells[:, 3:6])))
    return ArrayDataset(design, cells[:, 6].astype(int), 4, cells[:, 7], cells[:, 8])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 20), st.integers(0, 8))
def test_the_hash_depends_on_cells_but_not_on_order_partitions_or_dtype(
    seed, partition_count, column
):
    rng = np.random.default_rng(seed)
    cells = rng.integers(4, size=(20, 9)).astype(float)
    cells[:2, column] = 1, 2
    expected = hash_dataset(make_dataset(cells))
    shuffled = np.array_split(rng.permutation(cells).astype(np.float32), partition_count)
    assert (
        hash_dataset(
            build_dataset(
                Partitions.from_iterable(map(make_dataset, shuffled), MEMORY_STORE, SINGLE_PROCESS)
            )
        )
        == expected
    )
    cells[:2, column] = 2, 1
    assert hash_dataset(make_dataset(cells)) != expected


def test_the_hash_ignores_rounding_and_chunk_size(monkeypatch):
    cells = np.random.default_rng(0).integers(4, size=(50, 9)).astype(float)
    expected = hash_dataset(make_dataset(cells))
    cells[:, 0] = cells[:, 0] * (1 + 1e-15) - 3e-17
    monkeypatch.setattr(fingerprint_module, "_CHUNK_CELLS", 40)
    assert hash_dataset(make_dataset(cells)) == expected


def test_changed_validation_rows_are_rejected(tmp_path):
    config, other = (
        FitConfig(optimizer=Sgd(lr=0.1), epochs=2),
        replace(DATA, target=1 - DATA.target),
    )
    fit(config, DATA, validation=DATA, checkpoints=Checkpoints(tmp_path))
    with pytest.raises(InputError, match="validation_data changed"):
        fit(config, DATA, validation=other, checkpoints=Checkpoints(tmp_path))


def test_tensors_keep_their_values_and_strides(tmp_path):
    cube, fingerprint = (
        torch.arange(24.0).view(2, 3, 4),
        RunFingerprint(FitConfig(), DATA, None, None),
    )
    state = {"permuted": cube.permute(1, 2, 0), "scalar": torch.tensor(2), "empty": cube[:, :0]}
    Checkpoints(tmp_path).save(1, state, fingerprint)
    loaded = Checkpoints(tmp_path).load_latest(fingerprint, cube.device)
    assert all(loaded[name].equal(state[name]) for name in state)
    assert loaded["permuted"].stride() == (4, 1, 12)


@pytest.mark.parametrize("seconds, epochs", [(0, [3, 4]), (3600, [4])])
def test_checkpoints_follow_interval_seconds_and_the_last_two_remain(seconds, epochs, tmp_path):
    config = FitConfig(optimizer=Sgd(lr=0.1), epochs=4)
    fit(config, DATA, checkpoints=Checkpoints(tmp_path, interval_seconds=seconds))
    assert sorted(int(path.stem.removeprefix("epoch-")) for path in tmp_path.iterdir()) == epochs


@pytest.mark.slow
def test_ranks_save_collectively_and_one_process_can_resume(tmp_path, monkeypatch):
    config, local = FitConfig(optimizer=Sgd(lr=0.1), epochs=6), threading.local()
    for module in trainer, checkpoints:
        monkeypatch.setattr(
            module, "get_process_group", lambda: getattr(local, "group", SINGLE_PROCESS)
        )

    def fit_shard(group):
        local.group = group
        shard = DATA.take(np.array_split(np.arange(80), 2)[group.rank])
        rows = build_dataset(Partitions.from_iterable([shard], MEMORY_STORE, group))
        # Only the second rank's clock says that a checkpoint is due.
        rank_checkpoints = Checkpoints(
            tmp_path / str(group.rank), interval_seconds=0 if group.rank else 3600
        )
        fit(replace(config, epochs=2), rows, checkpoints=rank_checkpoints)
        return fit(replace(config, epochs=3), rows, checkpoints=rank_checkpoints).history

    first, second = run_on_ranks(2, fit_shard)
    assert first == second and len(list(tmp_path.glob("0/*"))) == 2
    assert not (tmp_path / "1").exists()
    single_process = fit(config, DATA, checkpoints=Checkpoints(tmp_path / "0"))
    assert single_process.history[:3] == first
    assert single_process.objective == pytest.approx(fit(config, DATA).objective, rel=1e-12)


def test_a_newer_format_is_rejected(tmp_path):
    newer = {"format_version": str(FORMAT_VERSION + 1)}
    save_file({"x": np.zeros(1)}, tmp_path / "epoch-000000001.safetensors", newer)
    with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        fit(FitConfig(), DATA, checkpoints=Checkpoints(tmp_path))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content.replace(b'"converged": false', b'"converged":  true'),
        lambda content: content.replace(b'"0":{"dtype":"F64"', b'"0":{"dtype":"I64"'),
        lambda content: content.replace(b'"checksum"', b'"checksun"'),
        lambda content: zero_first_weight(content),
    ],
    ids=["state", "dtype", "no checksum", "weight"],
)
def test_a_corrupt_checkpoint_is_rejected(corrupt, tmp_path):
    config = FitConfig(optimizer=Sgd(lr=0.1), epochs=2)
    fit(config, DATA, checkpoints=Checkpoints(tmp_path))
    (path,) = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        fit(config, DATA, checkpoints=Checkpoints(tmp_path))


def zero_first_weight(content):
    start = 8 + int.from_bytes(content[:8], "little")
    return content[:start] + bytes(8) + content[start + 8 :]


def test_a_renamed_attribute_keeps_its_stored_name():
    class Before(Stateful):
        kept = {"step_size": "rate"}
        rate = 0.25

    class After(Stateful):
        kept = {"step_size": "learning_rate"}

    restored = After()
    restored.load_state_dict(Before().state_dict())
    assert Before().state_dict() == {"step_size": 0.25} and restored.learning_rate == 0.25


def test_every_built_in_solver_declares_stored_names():
    pending, declared = [Stateful], []
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        if cls.__module__.startswith("torchlogreg.") and vars(cls).get("kept"):
            declared.append(cls.kept)
    assert len(declared) > 10 and all(isinstance(kept, dict) for kept in declared)
