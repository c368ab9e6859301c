"""Plans and replays calls on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..buffers import HOST
from ..device import Allocate
from ..faults import raise_fault
from ..replay import Planner, Replaying
from ..tables import Table
from ..target import Extent
from . import threads
from .compiler import Compiled
from .device import HostDevice
from .launching import CLAIMS_FOR_A_THREAD, WORTH_THREADS, job_header, job_layout


class HostPlanner(Planner, HostDevice):
    def __init__(self, allocate: Allocate | None) -> None:
        super().__init__(HOST, allocate)
        self.constants |= {"raise_fault": raise_fault, "threads": threads}
        self.originals: dict[str, Table] = {}  # by the name of a copy's address

    def is_present(self, address: int) -> Any:
        return self.script.unknown(f"device.is_present({address!r})", 0, is_late=True)

    def copy_checked(self, ends: list[Table], copies: list[Table], edges: int, sizes: list[int]) -> None:
        self.originals |= {repr(copy.address): end for copy, end in zip(copies, ends, strict=True)}
        super().copy_checked(ends, copies, edges, sizes)

    def finds_ascending(self, keys: Table, extent: Extent, reducer: str) -> bool:
        """A guard runs before the plan has made any copy, so it asks the original."""
        return super().finds_ascending(self.originals.get(repr(keys.address), keys), extent, reducer)

    def ascends(self, *index: Any) -> bool:  # type: ignore[override]
        assert not index[0].is_late
        answer = HostDevice(HOST, self.allocate).ascends(*(getattr(part, "value", part) for part in index))
        return self.script.guard(f"device.ascends{index!r}", answer)

    def thread_count(self) -> Any:
        return self.script.unknown("threads.thread_count()", super().thread_count())

    def start(self, kernel: Compiled, items: int, words: Sequence[int]) -> None:
        """Writes out what the launcher does. With cold caches, each Python function that a call enters costs 5 us."""
        count = self.thread_count() if items >= WORTH_THREADS else 1
        job_type, write, compiled = map(self.constant, (*job_layout(len(words)), kernel))
        arguments = ", ".join(map(repr, (*job_header(count * CLAIMS_FOR_A_THREAD if count > 1 else 1), *words)))
        self.script.add(f"job = {job_type}(); {write}(job, {arguments})")
        if count > 1:
            self.script.add(f"threads.run({compiled}, job, {count!r}, device.held)")
            self.script.add(f"if job[0]: device.start({compiled}, 0, {tuple(words)!r})")
        else:
            self.script.add(f"{self.constant(kernel.call)}(job)")
            self.script.add("if job[0]: raise_fault(job)")


class ReplayingDevice(Replaying, HostDevice):
    def planner(self, allocate: Allocate | None = None) -> Planner:
        return HostPlanner(allocate)
