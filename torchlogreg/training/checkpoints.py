"""Checkpoint files: tensors and JSON in safetensors format, without pickle."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from torchlogreg.atomic import write_durably
from torchlogreg.checksum import compute_checksum
from torchlogreg.errors import InputError
from torchlogreg.runtime.distributed import get_process_group
from torchlogreg.training.checkpoint_migrations import migrate_fingerprint, migrate_solver_state
from torchlogreg.training.config import validate_count
from torchlogreg.training.fingerprint import RunFingerprint

# Version 1 stored the state's JSON in the header (of limited size), and no curvature.
# Version 2 had no checksum, and named its fields after Python identifiers.
FORMAT_VERSION = 3
_MAX_FILE_COUNT = 2


class _CheckpointFile(NamedTuple):
    version: int
    fingerprint: dict[str, Any]
    state: str | bytes
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoints:
    """A checkpoint is saved after `interval_epochs` or `interval_seconds`, and at the end.

    Every rank must call `save` and `load_latest`, but only rank 0 accesses `directory`.
    """

    directory: Path
    interval_epochs: int | None = None
    interval_seconds: float = 60

    def __post_init__(self) -> None:
        if self.interval_epochs is not None:
            validate_count("trainer.checkpoint_every", self.interval_epochs, 1)

    def is_due(self, epoch: int, unsaved_seconds: float) -> bool:
        is_multiple = self.interval_epochs is not None and epoch % self.interval_epochs == 0
        return is_multiple or unsaved_seconds >= self.interval_seconds

    def save(self, epoch: int, state: dict[str, Any], fingerprint: RunFingerprint) -> None:
        get_process_group().run_on_rank_zero(lambda: self._write_file(epoch, state, fingerprint))

    def load_latest(
        self, fingerprint: RunFingerprint, device: torch.device
    ) -> dict[str, Any] | None:
        if not (saved := get_process_group().run_on_rank_zero(self._read_latest)):
            return None
        fingerprint.require_match(saved.fingerprint, saved.version)

        def decode_tensor(entry: dict[str, Any]) -> Any:
            if "tensor" not in entry:
                return entry
            tensor = torch.tensor(saved.arrays[entry["tensor"]], device=device)
            return tensor.permute(entry["axes"]) if "axes" in entry else tensor

        state = json.loads(saved.state, object_hook=decode_tensor)
        if saved.version < 3:
            state["solver"] = migrate_solver_state(state["solver"])
        return state

    def _list_files(self) -> list[Path]:
        return sorted(Path(self.directory).glob("epoch-*.safetensors"))

    def _write_file(self, epoch: int, state: dict[str, Any], fingerprint: RunFingerprint) -> None:
        arrays: dict[str, np.ndarray] = {}

        def encode_tensor(tensor: Tensor) -> dict[str, Any]:
            # Keep the strides, since a product with a transposed matrix is rounded differently.
            order = np.argsort(np.negative(tensor.stride()), kind="stable")
            name = str(len(arrays))
            arrays[name] = np.asarray(tensor.numpy(force=True).transpose(order), order="C")
            return {"tensor": name, "axes": np.argsort(order).tolist()}

        text = json.dumps(state, default=encode_tensor).encode()
        arrays["state"] = np.frombuffer(text, np.uint8)
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "identity": json.dumps(fingerprint.entries, default=float),
        }
        content = save(arrays, metadata | {"checksum": compute_checksum(metadata, arrays)})
        Path(self.directory).mkdir(parents=True, exist_ok=True)
        write_durably(Path(self.directory) / f"epoch-{epoch:09d}.safetensors", content)
        for path in self._list_files()[:-_MAX_FILE_COUNT]:
            path.unlink()

    def _read_latest(self) -> _CheckpointFile | None:
        if not (files := self._list_files()):
            return None
        try:
            return _read_file(files[-1])
        except InputError:
            raise
        except (SafetensorError, KeyError, SyntaxError, TypeError, ValueError) as error:
            fallback = "the checkpoint before" if len(files) > 1 else "the beginning"
            raise InputError(
                f"{files[-1]} is cut short or damaged. Delete it to resume from {fallback}."
            ) from error


def _read_file(path: Path) -> _CheckpointFile:
    # safetensors reports a file that it may not read as one that does not exist.
    path.open("rb").close()
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this torchlogreg reads up to "
                f"{FORMAT_VERSION}. Upgrade torchlogreg to resume it."
            )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if version >= 3 and metadata.pop("checksum") != compute_checksum(metadata, arrays):
        raise ValueError("The checksum does not match the contents.")
    state = metadata["state"] if version == 1 else arrays.pop("state").tobytes()
    json.loads(state)  # Detect corruption here, where the path is known.
    fingerprint = json.loads(metadata["identity"])
    fingerprint = migrate_fingerprint(fingerprint) if version < 3 else fingerprint
    return _CheckpointFile(version, fingerprint, state, arrays)
