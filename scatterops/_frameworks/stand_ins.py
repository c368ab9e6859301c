"""Arrays that stand in for real ones while a call is planned, so that what is done with them is written down."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._kernels.buffers import Buffer, Shape
from .._kernels.replay import Replaying
from .._primitives.backend import Array, Backend, possible
from .._primitives.derivatives import rule_for
from .._primitives.primitive import Primitive
from .base import Differentiate, Framework
from .registry import FRAMEWORKS
from .running import run


class Named:
    """An array as a plan spells it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def reshape(self, shape: Shape) -> Named:
        return Named(f"{self}.reshape({shape})")


class StandIn(Named):
    """One that the plan makes itself has no `real` array and no `recording`."""

    def __init__(self, name: str, buffer: Buffer, real: Array = None, recording: Any = None) -> None:
        super().__init__(name)
        self.real, self.buffer, self.shape, self.recording = real, buffer, buffer.shape, recording


class StandIns(Framework):
    name = "stand-ins"
    array_type = StandIn

    def format_of(self, array: Array) -> str:
        return array.buffer.format

    def view(self, array: Array) -> Buffer:
        return array.buffer

    def open(self, array: Array, ordinal: int) -> Any:
        return array.recording.planner

    def deliver(self, buffer: Buffer) -> Array:
        return StandIn(buffer.owner, buffer)

    def will_write(self, array: Array) -> None:
        recording = array.recording
        recording.script.add(f"{recording.planner.constant(recording.framework.will_write)}({array})")

    def backend(self, *arrays: Array) -> Backend:
        return arrays[0].recording


STAND_INS = StandIns()
FRAMEWORKS.append(STAND_INS)


class Recording(Backend):
    """Writes one plan, which is given `device`, and the `arrays` and `numbers` of a sketch."""

    runs_at_once = True

    def __init__(self, framework: Framework, device: Replaying, differentiate: Differentiate | None) -> None:
        self.framework, self.planner, self.differentiate = framework, device.planner(self._allocate), differentiate
        self.script, self.differentiates = self.planner.script, self.differentiate is not None
        self.allocated: list[str] = []

    def _allocate(self, shape: Shape, format: str, ordinal: int) -> Buffer:
        planner = self.planner
        function, arguments, address = self.framework.allocator(shape, format, ordinal)
        spelled = (repr(part) if isinstance(part, tuple) else planner.constant(part) for part in arguments)
        name = planner.new_name(f"{planner.constant(function)}({', '.join(spelled)})")
        self.script.add(f"device.held.append({name})")
        self.allocated.append(name)
        return Buffer(planner.address_from(f"{name}.{address}"), shape, None, format, ordinal, name)

    def stand_ins(self, arrays: Sequence[Array], ends_with_edges: bool = False) -> Iterator[StandIn | None]:
        """The second length of an `edge_index` is unknown too."""
        numbers = (f"numbers[{number}]" for number in range(2 * len(arrays)))
        for number, array in enumerate(arrays):
            if array is None:
                yield None
                continue
            name, lengths = f"arrays[{number}]", [next(numbers)]
            if ends_with_edges and number == len(arrays) - 1:
                lengths.append(f"{name}.shape[1]")
            buffer = self.planner.stand_in(self.framework.view(array), name, lengths, next(numbers))
            yield StandIn(name, buffer, array, self)

    def as_size(self, value: Any) -> Any:
        return possible(value)

    def needs_gradient(self, array: Array) -> bool:
        return self.framework.needs_gradient(array.real)

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        """A call reads it once, however many plans it tries."""
        self.script.add(f"device.end = {STAND_INS.end_of(index, last_only)!r}")
        if self.allocated:  # A strided index was copied.
            self.script.add(f"del {', '.join(self.allocated)}; device.release(); device.held += arrays")
        return self.script.hoist("device.end", self.framework.end_of(index.real, last_only))

    def call(
        self, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array = None
    ) -> list[Array]:
        if not (self.differentiates and rule_for(primitive.name, options)):
            return run(STAND_INS, primitive, arrays, options, out)
        with self.script.inner_function("compute(_, alias=None)"):
            results = run(STAND_INS, primitive, arrays, options, out and StandIn("alias", out.buffer, out.real, self))
            self.script.add(f"device.release(); return {results}")
        differentiate, operation = map(self.planner.constant, (self.differentiate, primitive))
        into = f"{out}, " if out else ""
        self.script.add(f"results = {differentiate}({into}{operation}, {arrays}, {options}, compute)")
        return [Named(f"results[{number}]") for number in range(len(results))]
