"""What describes a primitive to the array libraries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Spec(NamedTuple):
    """An array that may not exist yet. Its sizes may be symbolic."""

    shape: tuple[Any, ...]
    format: str


@dataclass
class Primitive:
    """Takes arrays, of which all but the first may be None, and then options.

    Only the first output is differentiable.
    """

    name: str
    arrays: tuple[str, ...]
    options: tuple[str, ...]  # as in a torch schema: "int dim"
    outputs: Callable[..., list[tuple[tuple[Any, ...], str]]]  # from specs and options to shapes and formats
    run: Callable[..., None]  # from a device, the output buffers, the input buffers and options
    free_axes: int = 1

    def __post_init__(self) -> None:
        self.lengths = tuple(number for number, option in enumerate(self.options) if option.startswith("SymInt"))


def resized(shape: tuple[Any, ...], dim: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])
