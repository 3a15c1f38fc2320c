"""Files from `torch.save` and safetensors files, loaded without executing any code."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchlogreg.data.formats.arrays import ArrayFormat
from torchlogreg.data.formats.base import ZIP_MAGIC, File, list_zip_members
from torchlogreg.data.frames import from_tensor
from torchlogreg.errors import InputError

_LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9c"
_SAVE_CALL = "torch.save({'X': X, 'y': y}, path)"


class TensorFormat(ArrayFormat):
    name = "a file of tensors"
    save_call = _SAVE_CALL

    def recognises(self, path: Path, start: bytes) -> bool:
        if start.startswith(ZIP_MAGIC):
            return any(member.endswith("/data.pkl") for member in list_zip_members(path))
        return start.startswith(_LEGACY_TORCH_MAGIC) or _is_safetensors(start)

    def load_arrays(self, file: File) -> dict[str, Any]:
        stored = _load_tensors(file)
        if isinstance(stored, list | tuple):
            stored = {f"arr_{index}": value for index, value in enumerate(stored)}
        named = stored if isinstance(stored, Mapping) else {"x": stored}
        return {str(key): _to_array(value, file) for key, value in named.items()}


FORMAT = TensorFormat()


def _is_safetensors(start: bytes) -> bool:
    """Return whether `start` is an eight-byte header length followed by JSON."""
    return start[4:9] == b"\0\0\0\0{"


def _load_tensors(file: File) -> Any:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        with file.path.open("rb") as stream:
            if _is_safetensors(start := stream.read(9)):
                return load_file(file.path)
            if start.startswith(_LEGACY_TORCH_MAGIC):
                raise InputError(
                    f"{file.name} is in the format of torch before 1.6, which torch cannot load "
                    f"safely. If you trust it, load it and save it again with {_SAVE_CALL}."
                )
            stream.seek(0)
            with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call]
                return torch.load(stream, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{file.name} holds objects other than tensors, which could run code and are not "
            f"loaded. Save tensors alone, with {_SAVE_CALL}."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, ValueError, LookupError) as error:
        reason = str(error).partition("\n")[0][:100]
        raise InputError(f"{file.name} is damaged ({reason}). Save it again.") from None


def _to_array(value: Any, file: File) -> Any:
    try:
        return from_tensor(value) if hasattr(value, "detach") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{file.name} holds a value that is not a numeric array. Save it with {_SAVE_CALL}."
        ) from None
