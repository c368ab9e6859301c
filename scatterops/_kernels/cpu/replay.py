"""A small call costs mostly Python. So a kind of call that repeats is planned once, for any lengths, and replayed.

Planning runs the ordinary code on `Unknown` lengths and addresses. A plan is the function that this writes down.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..buffers import HOST, Buffer, Shape
from ..device import Operation
from ..faults import raise_fault
from ..unknowns import Script
from .compiler import Compiled
from .device import HostDevice
from .launching import WORTH_THREADS, job_header, job_layout
from .locality import LARGE

MOST_PLANS = 12  # for one kind of call. Only a plan that depends on an exact length needs more.
Plan = Callable[[HostDevice, Sequence[Buffer | None], Sequence[Any], Buffer | None], list[Buffer] | None]


class _Planner(HostDevice):
    def __init__(self) -> None:
        super().__init__(HOST, self._allocate)
        self.script = Script()
        self.constants: dict[str, Any] = {"raise_fault": raise_fault}

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _new_name(self, expression: str) -> str:
        name = f"m{len(self.script.late)}"
        self.script.add(f"{name} = {expression}")
        return name

    def _address(self, expression: str) -> Any:
        # As with real ones, no two are equal.
        return self.script.unknown(expression, -len(self.script.late) << 48, is_late=True)

    def _allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        name = self._new_name(f"device.empty({shape!r}, {format!r})")
        return Buffer(self._address(f"{name}.address"), shape, None, format, HOST, name)

    def scratch(self, size: int) -> int:
        return self._address(self._new_name(f"device.scratch({size!r})"))

    def is_present(self, address: int) -> Any:
        return self.script.unknown(f"device.is_present({address!r})", 0, is_late=True)

    def thread_count(self) -> Any:
        return self.script.unknown("device.thread_count()", super().thread_count())

    def start(self, kernel: Compiled, items: int, words: Sequence[int]) -> None:
        if items >= WORTH_THREADS:
            self.script.add(f"device.start({self._constant(kernel)}, {items!r}, {tuple(words)!r})")
            return
        # What `start` does on one thread, written out: calling it would add 2% to a small call for each kernel.
        job_type, write, call = map(self._constant, (*job_layout(len(words)), kernel.call))
        arguments = ", ".join(map(repr, (*job_header(1), *words)))
        self.script.add(f"job = {job_type}(); {write}(job, {arguments}); {call}(job)")
        self.script.add("if job[0]: raise_fault(job)")

    def stand_in(self, buffer: Buffer, name: str) -> Buffer:
        length: Any = [self.script.unknown(f"{name}.shape[0]", length) for length in buffer.shape[:1]]
        address: Any = self.script.unknown(f"{name}.address", buffer.address)
        return Buffer(address, (*length, *buffer.shape[1:]), buffer.steps, buffer.format, HOST, name)

    def plan(
        self, operation: Operation, buffers: Sequence[Buffer | None], options: Sequence[Any], out: Buffer | None
    ) -> Plan:
        buffers = [buffer and self.stand_in(buffer, f"buffers[{number}]") for number, buffer in enumerate(buffers)]
        options = list(options)
        for number in operation.lengths:
            options[number] = self.script.unknown(f"options[{number}]", options[number])
        outs = self.perform(operation, buffers, options, out and self.stand_in(out, "out"))
        self.script.add(f"return [{', '.join(result.owner for result in outs)}]")
        return self.script.function("device, buffers, options, out", self.constants)


@functools.lru_cache(maxsize=512)
def _plans_for(*kind: Any) -> list[Plan]:
    return []


def _no_plan(*_: Any) -> None:
    """Marks a kind of call that has been seen once. One that never repeats is not worth planning."""


def _has_large_input(buffers: Sequence[Buffer | None], out: Buffer | None) -> bool:
    """An `out` does not count, even where its values join the call."""
    return any(buffer.size >= LARGE and not (out and out.address == buffer.address) for buffer in filter(None, buffers))


class ReplayingDevice(HostDevice):
    def perform(
        self, operation: Operation, buffers: Sequence[Buffer | None], options: Sequence[Any], out: Buffer | None = None
    ) -> list[Buffer]:
        kind = [operation.name, *options]
        for number in operation.lengths:
            kind[number + 1] = None
        for buffer in buffers if out is None else (*buffers, out):
            if buffer is None:
                kind.append(None)
            else:
                kind += len(buffer.shape), buffer.shape[1:], buffer.steps, buffer.format
        plans = _plans_for(*kind)
        for plan in plans:
            outs = plan(self, buffers, options, out)
            if outs is not None:
                return outs
        if len(plans) <= MOST_PLANS and not _has_large_input(buffers, out):
            plans.insert(0, _Planner().plan(operation, buffers, options, out) if plans else _no_plan)
        return super().perform(operation, buffers, options, out)
