"""Integers that write down what is done with them, as the lines of a Python function.

Each has the value of the present call, so code that uses it takes the branches that it would have taken. Every such
choice becomes a guard, at which the function gives None for values that would have chosen otherwise.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any


class NeedsValues(Exception):
    """The code would choose by what an array holds, which is no guard."""


class Script:
    def __init__(self) -> None:
        self.early: list[str] = []  # arithmetic and guards on the inputs, which run before anything has an effect
        self.late: list[str] = []
        self.names: dict[str, str] = {}

    def unknown(self, expression: str, value: int, is_late: bool = False) -> Unknown:
        if expression not in self.names:
            self.names[expression] = f"v{len(self.names)}"
            self.add(f"{self.names[expression]} = {expression}", is_late)
        return Unknown(self, self.names[expression], value, is_late)

    def add(self, line: str, is_late: bool = True) -> None:
        (self.late if is_late else self.early).append(line)

    def guard(self, condition: str, holds: bool, is_late: bool = False) -> bool:
        """A late guard must never fail: it may only tell a new allocation's address from another."""
        line = f"if {'not ' * holds}{condition}: return None"
        if line not in self.early:
            self.add(line, is_late)
        return holds

    def hoist(self, memo: str, value: int) -> Unknown:
        """Makes the lines so far early ones. They set `memo`, and are skipped where it is set already."""
        self.early += [f"if {memo} is None:", *(f"    {line}" for line in self.late)]
        self.late.clear()
        return self.unknown(memo, value)

    @contextlib.contextmanager
    def inner_function(self, header: str) -> Iterator[None]:
        """The late lines that are added meanwhile are its body."""
        first = len(self.late)
        yield
        self.late[first:] = [f"def {header}:", *(f"    {line}" for line in self.late[first:])]

    def function(self, parameters: str, constants: dict[str, Any]) -> Callable[..., Any]:
        exec("\n    ".join([f"def replay({parameters}):", *self.early, *self.late]), constants)
        return constants.pop("replay")


def _operation(symbol: str, apply: Callable[[int, int], Any], neutral: int | None = None, flip: bool = False) -> Any:
    def method(self: Unknown, other: Any) -> Any:
        if not isinstance(other, (int, Unknown)):
            return NotImplemented
        if isinstance(other, int) and other == neutral:
            return self
        left, right = (other, self) if flip else (self, other)
        value = apply(*(side.value if isinstance(side, Unknown) else side for side in (left, right)))
        expression, is_late = f"{left!r} {symbol} {right!r}", self.is_late or getattr(other, "is_late", False)
        if isinstance(value, bool):
            return self.script.guard(expression, value, is_late)
        return self.script.unknown(expression, value, is_late)

    return method


class Unknown:
    """It is no subclass of int, so that nothing can read its value without leaving a guard."""

    def __init__(self, script: Script, name: str, value: int, is_late: bool) -> None:
        self.script, self.name, self.value, self.is_late = script, name, value, is_late

    __add__ = __radd__ = _operation("+", operator.add, neutral=0)
    __mul__ = __rmul__ = _operation("*", operator.mul, neutral=1)
    __sub__ = _operation("-", operator.sub, neutral=0)
    __rsub__ = _operation("-", operator.sub, flip=True)
    __floordiv__ = _operation("//", operator.floordiv, neutral=1)
    __rfloordiv__ = _operation("//", operator.floordiv, flip=True)
    __and__ = _operation("&", operator.and_)
    __lt__ = _operation("<", operator.lt)
    __le__ = _operation("<=", operator.le)
    __gt__ = _operation(">", operator.gt)
    __ge__ = _operation(">=", operator.ge)
    __eq__ = _operation("==", operator.eq)
    __ne__ = _operation("!=", operator.ne)

    def __neg__(self) -> Unknown:
        return 0 - self

    def __abs__(self) -> Unknown:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.script.guard(f"{self.name} == {self.value}", True, self.is_late)
        return self.value

    def __hash__(self) -> int:
        return hash(operator.index(self))

    def __repr__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return str(self.value)
