"""Plans and replays calls on CUDA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..device import Allocate
from ..replay import Planner, Replaying
from .device import CudaDevice


class CudaPlanner(Planner, CudaDevice):
    """It neither enters the context nor orders streams: the device that replays a plan has done that."""

    def __init__(self, real: CudaDevice, allocate: Allocate | None) -> None:
        super().__init__(real.ordinal, allocate)
        self.gpu, self.reproducible = real.gpu, real.reproducible

    def start(self, function: Any, blocks: int, threads: int, words: Sequence[int]) -> None:
        self.script.add(f"device.start({self.constant(function)}, {blocks!r}, {threads}, {tuple(words)!r})")

    def clear(self, address: int, size: int) -> None:
        self.script.add(f"device.clear({address!r}, {size!r})")

    def is_capturing(self) -> bool:
        return False

    def share(self, stream: int, keep_alive: bool = False) -> None:
        pass

    def close(self) -> None:
        pass


class ReplayingDevice(Replaying, CudaDevice):
    @property
    def variant(self) -> Any:
        return self.ordinal, self.reproducible

    def planner(self, allocate: Allocate | None = None) -> Planner:
        return CudaPlanner(self, allocate)
