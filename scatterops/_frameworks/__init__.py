"""One small class for each array library, found by the type of an argument and imported only then."""

from __future__ import annotations

from .._kernels.formats import ITEM_SIZE
from .._primitives.backend import Array
from . import dlpack, numpy
from .base import Framework
from .registry import find_framework, framework_named, framework_of

__all__ = ["Framework", "accept", "dlpack", "framework_named", "framework_of", "numpy"]


def accept(array: Array, name: str) -> tuple[Array, Framework, str]:
    """The array, wrapped if its library is unknown, with its framework and its format."""
    framework = find_framework(array)
    if framework is None:
        array, framework = dlpack.wrap(array, name), dlpack.DLPACK
    format = framework.format_of(array)
    if format not in ITEM_SIZE:
        raise TypeError(f"{name} has the unsupported type {format}")
    return array, framework, format
