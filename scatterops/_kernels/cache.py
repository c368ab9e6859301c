"""Compiled kernels on disk. An entry that is missing, damaged or unwritable only means compiling again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

CHECKSUM_BYTES = hashlib.sha256().digest_size

# Held while a kernel is compiled or loaded. A fork waits for it, or the child would inherit it locked.
compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


def folder() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR")
    return Path(os.path.expanduser(root), "scatterops") if root else Path(user_cache_dir("scatterops", appauthor=False))


@functools.cache
def _compiler_identity() -> str:
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"{digest.hexdigest()} {numba.__version__} {llvmlite.__version__}"


def cached[Code](kernel: Callable[..., None], signature: Any, processor: Any, build: Callable[[], Code]) -> Code:
    """What `build` returns, which is stored under everything that it depends on."""
    key = repr((_compiler_identity(), kernel.__module__, kernel.__name__, signature, processor)).encode()
    path = folder() / f"{kernel.__name__}-{hashlib.sha256(key).hexdigest()[:32]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, payload = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(key + payload).digest():
            return pickle.loads(payload)
    code = build()
    payload = pickle.dumps(code)
    draft = path.with_name(uuid.uuid4().hex)
    with contextlib.suppress(OSError):
        # A cache in a folder that cannot be expanded, such as "~" with no home, would land in the working directory.
        if not str(path).startswith("~"):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(key + payload).digest() + payload)
            draft.replace(path)
    with contextlib.suppress(OSError):
        draft.unlink()  # A full disk leaves it behind.
    return code
