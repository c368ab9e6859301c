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
import time
import weakref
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

    def renew(self) -> None:
        self.deadline, self.is_offered = time.monotonic() + KEPT_SECONDS, False

    def is_in_use(self) -> bool:
        return sys.getrefcount(self.memory) > 2  # our attribute, and the argument

    @abc.abstractmethod
    def is_unaltered(self) -> bool:
        """Whether its last user left it like new, but for its contents."""

    def is_reusable(self) -> bool:
        """Whoever has a weak reference could take the next array for the last."""
        return not weakref.getweakrefcount(self.memory) and self.is_unaltered()


class Recycler:
    def __init__(self) -> None:
        self.is_on = sys.platform == "linux" and os.environ.get("SCATTEROPS_RECYCLE") != "0"
        self.start_afresh()

    def start_afresh(self) -> None:
        self.blocks: list[Block] = []
        self.lock = threading.RLock()
        self.is_watched = False

    def _remove_all(self) -> list[Block]:
        """A finaliser or signal handler may make a call while they are looked at, and must find none."""
        blocks, self.blocks = self.blocks, []
        return blocks

    def take(self, kind: type[Block], size: int) -> Any:
        """The memory of a freed block. If none fits, all are released, so that they never add to a new one."""
        with self.lock:
            blocks = self._remove_all()
            for block in blocks:
                if type(block) is kind and block.size == size and not block.is_in_use() and block.is_reusable():
                    block.renew()
                    memory, self.blocks = block.memory, blocks
                    return memory
            self.blocks = [block for block in blocks if block.is_in_use()]
            return None

    def keep(self, block: Block) -> None:
        with self.lock, contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            if self.is_on:
                if not self.is_watched:
                    threading.Thread(target=self._watch, name="scatterops-recycler", daemon=True).start()
                    self.is_watched = True
                self.blocks.append(block)

    def forget(self) -> None:
        with self.lock:
            self.blocks = []

    def stop(self) -> None:
        self.is_on = False
        self.forget()

    def _watch(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with self.lock:
                self.blocks = [*filter(_is_worth_keeping, self._remove_all())]
                if not self.blocks:
                    self.is_watched = False
                    return


def _is_worth_keeping(block: Block) -> bool:
    """A freed block is kept only if the system may take it back when memory is short."""
    if time.monotonic() > block.deadline:
        return False
    if block.is_offered or block.is_in_use():
        return True
    block.is_offered = block.is_reusable() and pages.offer_back(block.address, block.size)
    return block.is_offered


RECYCLER = Recycler()
if RECYCLER.is_on:
    # After a fork, a write to either copy of a block would cost more than a fresh one.
    os.register_at_fork(before=RECYCLER.forget, after_in_child=RECYCLER.start_afresh)
    atexit.register(RECYCLER.stop)  # A daemon thread must not be inside torch when Python ends.
