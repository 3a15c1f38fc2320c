"""The checksum that detects damage in a safetensors file."""

import json
import zlib
from collections.abc import Mapping

import numpy as np


def compute_checksum(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> str:
    """Return a CRC-32, as eight hexadecimal digits, of the metadata and then the arrays.

    The first input is the compact ASCII JSON `[metadata, {name: [dtype, shape]}]` with sorted
    keys. The arrays' bytes follow in row-major order, sorted by name.
    """
    shapes = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    header = json.dumps([dict(metadata), shapes], sort_keys=True, separators=(",", ":"))
    checksum = zlib.crc32(header.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return f"{checksum:08x}"
