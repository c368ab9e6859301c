"""Finds an array's framework by its type, and imports it then."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

import numpy as np

from .._primitives.backend import Array
from .compiling import is_compiling, uncompiled

if TYPE_CHECKING:
    from .base import Framework

# Each library's module adds its framework when it is imported.
FRAMEWORKS: list[Framework] = []
_MODULES = {"torch": "torch", "cupy": "cupy", "jax": "jax", "jaxlib": "jax", "numba": "numba"}


def framework_named(name: str) -> Framework:
    importlib.import_module(f"{__package__}.{name}")
    return next(framework for framework in FRAMEWORKS if framework.name == name)


def find_framework(array: Array) -> Framework | None:
    for framework in FRAMEWORKS:
        if isinstance(array, framework.array_type):
            if framework.array_type is np.ndarray and is_compiling():
                # Dynamo's guards take a tensor for a NumPy array, so it must not keep this answer.
                return uncompiled(find_framework)(array)
            return framework
    for ancestor in type(array).__mro__:
        name = _MODULES.get(ancestor.__module__.partition(".")[0])
        if name and isinstance(array, framework_named(name).array_type):
            return framework_named(name)
    return None


def framework_of(array: Array) -> Framework:
    framework = find_framework(array)
    assert framework is not None, "arrays go through `accept` first"
    return framework
