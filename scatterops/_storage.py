"""How a `Groups` or a `Graph` is pickled.

The state holds only what a default `torch.load` accepts. It keeps the index and not its sort: loading
checks and sorts it again, so no file can make a kernel read outside an array.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._frameworks import framework_named, framework_of
from ._primitives.backend import Array

VERSION = 1
_CHECKSUM_BYTES = 4


def _checksum(payload: bytes, *fields: Any) -> bytes:
    return zlib.crc32(payload, zlib.crc32(repr(fields).encode())).to_bytes(_CHECKSUM_BYTES, "little")


def dump(kind: str, rows: Sequence[Array], sizes: Sequence[int]) -> dict[str, Any]:
    """`rows` are 1-D integer arrays of one length."""
    framework = framework_of(rows[0])
    format, sizes = framework.format_of(rows[0]), list(sizes)
    payload = np.stack([framework.to_host(row) for row in rows]).astype(np.dtype(format).newbyteorder("<")).tobytes()
    return {
        "version": VERSION,
        "kind": kind,
        "sizes": sizes,
        "format": format,
        "data": _checksum(payload, kind, sizes, format) + payload,
        "library": framework.name,
        "device": framework.marker(rows[0]),
    }


def load(state: Any, leading: tuple[int, ...] = ()) -> tuple[str, Array, list[int]]:
    """The kind, the rows as one array with these leading axes, and the sizes."""
    try:
        version = state["version"]
        if version != VERSION:
            raise ValueError(f"this pickle has format {version}, but this scatterops reads {VERSION}: upgrade it")
        kind, sizes, format, data = (state[field] for field in ("kind", "sizes", "format", "data"))
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        is_whole = checksum == _checksum(payload, kind, sizes, format)
        library, device = state["library"], state["device"]
    except (KeyError, TypeError) as error:
        raise ValueError(f"this pickle is damaged: {error!r}") from None
    if not is_whole or library not in ("numpy", "torch", "cupy", "jax", "numba", "dlpack"):
        raise ValueError("this pickle is damaged: its checksum or its library is wrong")
    bits = np.frombuffer(payload, np.dtype(format).newbyteorder("<")).astype(format)
    bits = bits.reshape(*leading, bits.size // math.prod(leading))
    return kind, framework_named(library).restore(bits, device), sizes
