"""What the argument checks and a `Graph` must know of `torch.compile`, without importing torch."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._primitives.backend import Array

# The ends of the graphs that sort lazily, by the address of their nodes. Compiled code is handed only arrays, and
# finds the kept sorts here when it runs. An address is a safe key because a graph owns its nodes and never writes them.
LAZY_ENDS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_compiling() -> bool:
    """Whether the caller is being read by Dynamo, and not run."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For use while compiling. It breaks the graph, and keeps Dynamo out of the function."""
    return sys.modules["torch"].compiler.disable(function)


def traceable(index: Array) -> Array:
    """Dynamo can neither ask a NumPy array for its type nor hand it to an operator."""
    return sys.modules["torch"].from_numpy(index) if isinstance(index, np.ndarray) and is_compiling() else index
