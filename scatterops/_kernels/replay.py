"""A small call costs mostly Python. So a kind of call that repeats is planned once, for any lengths, and replayed.

Planning runs the ordinary code on `Unknown` lengths and addresses. A plan is the function that this writes down.
`Replaying` plans one primitive. `_replaying` plans a whole call where it can, and falls back on this.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from .buffers import Buffer, Shape
from .device import Allocate, Device, Operation
from .unknowns import NeedsValues, Script

MOST_PLANS = 12  # for one kind of call. Only a plan that depends on an exact length needs more.
PLANS_AT_ONCE, SECONDS_FOR_A_PLAN = 256, 0.03  # Making one takes about a millisecond.
Plan = Callable[..., Any]  # It gives None, before it has any effect, for a call that it does not fit.


class Planner(Device):
    """Writes down what a call would allocate and launch. Each buffer's `owner` is its name in the script."""

    def __init__(self, ordinal: int, allocate: Allocate | None) -> None:
        Device.__init__(self, ordinal, allocate or self._allocate)
        self.script, self.numbers = Script(), itertools.count(1)
        self.constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def new_name(self, expression: str) -> str:
        name = f"m{next(self.numbers)}"
        self.script.add(f"{name} = {expression}")
        return name

    def address_from(self, expression: str) -> Any:
        # As with real ones, no two are equal.
        return self.script.unknown(expression, -next(self.numbers) << 48, is_late=True)

    def _allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        name = self.new_name(f"device.empty({shape!r}, {format!r})")
        return Buffer(self.address_from(f"{name}.address"), shape, None, format, ordinal, name)

    empty = Device.empty  # Its lengths are unknown.

    def scratch(self, size: int) -> int:
        return self.address_from(self.new_name(f"device.scratch({size!r})"))

    def word_at(self, address: int) -> Any:
        return self.script.unknown(f"device.word_at({address!r})", 0, is_late=True)

    def stand_in(self, buffer: Buffer, name: str, lengths: Sequence[str], address: str) -> Buffer:
        """`lengths` and `address` say where a plan finds its first lengths and its address."""
        first: Any = [*map(self.script.unknown, lengths, buffer.shape)]
        start: Any = self.script.unknown(address, buffer.address)
        return Buffer(start, (*first, *buffer.shape[len(first) :]), buffer.steps, buffer.format, self.ordinal, name)

    def plan(
        self, operation: Operation, buffers: Sequence[Buffer | None], options: Sequence[Any], out: Buffer | None
    ) -> Plan:
        def stand_in(buffer: Buffer | None, name: str) -> Buffer | None:
            lengths = [f"{name}.shape[{axis}]" for axis in range(operation.free_axes)]
            return buffer and self.stand_in(buffer, name, lengths, f"{name}.address")

        buffers = [stand_in(buffer, f"buffers[{number}]") for number, buffer in enumerate(buffers)]
        options = list(options)
        for number in operation.lengths:
            options[number] = self.script.unknown(f"options[{number}]", options[number])
        outs = self.perform(operation, buffers, options, stand_in(out, "out"))
        self.script.add(f"return [{', '.join(result.owner for result in outs)}]")
        return self.script.function("device, buffers, options, out", self.constants)


class Plans(list[Plan]):
    """For one kind of call."""

    is_seen = False
    sampled_from = math.inf  # the items in the largest array of a call that could not be planned
    booked_until = 0.0  # by all kinds

    def replay(self, device: Device, arrays: Sequence[Any], *rest: Any) -> Any:
        """What the first plan that fits a whole call gives, or None. It closes the device."""
        try:
            device.held += arrays
            for plan in self:
                if (results := plan(device, arrays, *rest)) is not None:
                    return results
            return None
        finally:
            device.close()

    def note_miss(self, make: Callable[[], Plan], arrays: Sequence[Any]) -> None:
        """Plans a kind that repeats. That is rationed: where rows keep changing shape, many repeat only by chance."""
        now = time.monotonic()
        if self.is_seen and len(self) < MOST_PLANS and Plans.booked_until <= now + PLANS_AT_ONCE * SECONDS_FOR_A_PLAN:
            items = max(math.prod(array.shape) for array in arrays if array is not None)
            if items < self.sampled_from:
                Plans.booked_until = max(Plans.booked_until, now) + SECONDS_FOR_A_PLAN
                try:
                    self.insert(0, make())
                except NeedsValues:
                    self.sampled_from = items
        self.is_seen = True


@functools.lru_cache(maxsize=1024)
def plans_for(*kind: Any) -> Plans:
    return Plans()


class Replaying(Device):
    variant: Any = None  # what its plans depend on, beside the call

    @abc.abstractmethod
    def planner(self, allocate: Allocate | None = None) -> Planner: ...

    def perform(
        self, operation: Operation, buffers: Sequence[Buffer | None], options: Sequence[Any], out: Buffer | None = None
    ) -> list[Buffer]:
        kind = [operation.name, *options, self.variant]
        for number in operation.lengths:
            kind[number + 1] = None
        for buffer in buffers if out is None else (*buffers, out):
            if buffer is None:
                kind.append(None)
            else:
                kind += len(buffer.shape), buffer.shape[operation.free_axes :], buffer.steps, buffer.format
        plans = plans_for(*kind)
        for plan in plans:
            outs = plan(self, buffers, options, out)
            if outs is not None:
                return outs
        plans.note_miss(lambda: self.planner().plan(operation, buffers, options, out), buffers)
        return super().perform(operation, buffers, options, out)
