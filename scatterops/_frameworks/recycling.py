"""Gives the memory of a large CPU array that has just been freed to the next one of its size.

malloc does so only below 32 MiB. The system must clear a larger block afresh, which can take a third of a call.

A block is its library's own object, so a result is as resizable and shareable as any other. Its release is noticed by
polling: a finaliser would swallow Ctrl-C, and a weak reference would bar a tensor from `swap_tensors`.
"""

from __future__ import annotations

import abc
import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from time import monotonic, sleep
from typing import Any

from .._kernels.cpu import pages

WORTH_RECYCLING = 32 << 20  # bytes
KEPT_SECONDS = 2.0  # after a block was last handed out. A slower loop would gain little.
POLL_SECONDS = 0.02


class Block(abc.ABC):
    """`memory` is the object that every array over these bytes refers to."""

    def __init__(self, memory: Any, address: int, size: int) -> None:
        self.memory, self.address, self.size = memory, address, size
        self.renew()

    @classmethod
    @abc.abstractmethod
    def allocate(cls, size: int) -> Block: ...

    def renew(self) -> None:
        self.deadline, self.is_offered = monotonic() + KEPT_SECONDS, False

    def is_in_use(self) -> bool:
        return sys.getrefcount(self.memory) > 2  # our attribute, and the argument

    @abc.abstractmethod
    def is_unaltered(self) -> bool:
        """Whether its last user left it like new, but for its contents."""

    def is_reusable(self) -> bool:
        """Whoever has a weak reference could take the next array for the last."""
        return not weakref.getweakrefcount(self.memory) and self.is_unaltered()


class Recycler:
    """It has no lock, since any finaliser may run on the watching thread. A block belongs to whoever pops it."""

    def __init__(self) -> None:
        self.is_on = sys.platform == "linux" and os.environ.get("SCATTEROPS_RECYCLE") != "0"
        self.blocks: deque[Block] = deque()
        self.watcher: threading.Thread | None = None
        self.is_watched = False

    def _pop_each(self) -> Iterator[Block]:
        with contextlib.suppress(IndexError):
            for _ in range(len(self.blocks)):
                yield self.blocks.popleft()

    def provide(self, kind: type[Block], size: int) -> Any:
        """The memory of a freed block, or else of a new one."""
        blocks = [*self._pop_each()]
        alike = (block for block in blocks if type(block) is kind and block.size == size)
        chosen = next((block for block in alike if not block.is_in_use() and block.is_reusable()), None)
        if chosen is None:
            blocks[:] = _in_use(blocks)  # as in `make_room`
            blocks.append(chosen := kind.allocate(size))
        chosen.renew()
        memory = chosen.memory  # It must be in use before the watcher sees it.
        self._keep(blocks)
        return memory

    def make_room(self) -> None:
        """Releases every freed block, so that none adds to a large array that is about to be allocated."""
        self._keep(_in_use(self._pop_each()))

    def _keep(self, blocks: list[Block]) -> None:
        if not (blocks and self.is_on) or pages.counts_address_space():
            return
        self.blocks.extend(blocks)
        if not self.is_watched or not (self.watcher and self.watcher.is_alive()):
            try:
                self.is_watched = True
                watcher = threading.Thread(target=self._watch, name="scatterops-recycler", daemon=True)
                watcher.start()
                self.watcher = watcher
            except RuntimeError:  # No thread can start while Python exits.
                self.blocks.clear()

    def stop(self) -> None:
        """A daemon thread must not be inside torch when Python ends."""
        self.is_on = False
        self.blocks.clear()
        if self.watcher:
            self.watcher.join(KEPT_SECONDS)

    def _watch(self) -> None:
        while self.is_on:
            sleep(POLL_SECONDS)
            self.blocks.extend(filter(_is_worth_keeping, self._pop_each()))
            self.is_watched = False  # before looking, so that a block that comes now starts another watcher
            if not self.blocks:
                return
            self.is_watched = True


def _in_use(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if block.is_in_use()]


def _is_worth_keeping(block: Block) -> bool:
    """A freed block is kept only if the system may take it back when memory is short."""
    if monotonic() > block.deadline:
        return False
    if block.is_offered or block.is_in_use():
        return True
    block.is_offered = block.is_reusable() and pages.offer_back(block.address, block.size)
    return block.is_offered


RECYCLER = Recycler()
if RECYCLER.is_on:
    os.register_at_fork(before=RECYCLER.blocks.clear)  # Afterwards a write to either copy costs more than a fresh one.
    atexit.register(RECYCLER.stop)
