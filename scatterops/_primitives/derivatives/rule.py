"""What a derivative rule is, and what it may ask of an array library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..backend import Array, Backend
from ..primitive import Spec

MOST_OPERANDS = 3  # The arrays after these hold indices, and a rule needs no spec of them.


class Calculus(Backend):
    """A backend whose library has elementwise arithmetic."""

    xp: Any  # the library's namespace

    def cast(self, array: Array, format: str) -> Array:
        raise NotImplementedError

    def sigmoid(self, array: Array) -> Array:
        raise NotImplementedError


def add_present(*terms: Array) -> Array:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


class Rule:
    def __init__(
        self,
        ops: Calculus,
        specs: Sequence[Any],
        arrays: Sequence[Array],
        options: Sequence[Any],
        outputs: Sequence[Array],
    ) -> None:
        self.ops, self.specs, self.arrays, self.options, self.outputs = ops, specs, arrays, options, outputs
        self.input: Spec = specs[0]

    @staticmethod
    def forget(arrays: list[Array], outputs: list[Array], options: Sequence[Any]) -> None:
        """Sets to None what the derivatives do not read, so that it can be freed or changed in place."""
        arrays[0] = outputs[0] = None

    @staticmethod
    def forget_for_backward(arrays: list[Array], needs: Sequence[bool]) -> None:
        """Also drops what only the gradients that are not needed would read."""

    @staticmethod
    def only_calls_primitives(arrays: Sequence[Array], options: Sequence[Any], needs: Sequence[bool]) -> bool:
        """Whether `backward` needs none of the library's arithmetic, unless it is differentiated again."""
        return True

    def backward(self, gradient: Array, needs: Sequence[bool]) -> list[Array]:
        """The gradients of the leading arrays."""
        raise NotImplementedError

    def forward(self, tangents: Sequence[Array]) -> Array:
        """The tangent of the first output. An input without one has None."""
        raise NotImplementedError
