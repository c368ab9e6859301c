"""What torch must know of scatterops before its first call: to load, script or export something that uses it."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from . import _passing, _quantize, _scatter, _segment, _statistics
from ._frameworks import framework_named
from .graph import Graph
from .groups import Groups

framework_named("torch")
torch.serialization.add_safe_globals([Groups, Graph])


def _typed_twin(name: str) -> Any:
    twin = getattr(importlib.import_module("scatterops._scriptable"), name, None)
    if twin is None:
        raise TypeError(f"torch.jit.script takes only torch_scatter's functions: for {name}, use torch.jit.trace")
    return twin


for _module in (_scatter, _segment, _statistics, _passing, _quantize):
    for _name, _function in vars(_module).items():
        if not _name.startswith("_") and getattr(_function, "__module__", None) == _module.__name__:
            _function.__prepare_scriptable__ = functools.partial(_typed_twin, _name)
