"""Runs a kernel on several threads: torch's OpenMP team where that is safe, and otherwise our own pool.

Numba's `parallel=True` is no option: it kills forked workers, resets torch's thread count, and one of
its layers aborts when two Python threads call in.
"""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

import numba

from .compiler import Compiled

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

_yield = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]
YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value or 0


def thread_count() -> int:
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


@functools.cache
def _openmp_team(library: str, process: int) -> Any:
    """`GOMP_parallel`, unless this process is a fork, where the team hangs. Only Linux can tell afterwards."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        team = ctypes.CDLL(library).GOMP_parallel
    except (OSError, AttributeError):
        return None
    team.argtypes, team.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return team if flags and not flags & _FORKED_WITHOUT_EXEC else None


def openmp_team() -> Any:
    torch = sys.modules.get("torch")
    return torch and _openmp_team(torch._C.__file__, os.getpid())


class _Pool:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.helpers = 0
        self.growing = threading.Lock()

    def offer(self, job: tuple[Any, ...], helpers: int) -> None:
        with self.growing:
            while self.helpers < helpers:
                threading.Thread(target=self._serve, name="scatterops", daemon=True).start()
                self.helpers += 1
        for _ in range(helpers):
            self.jobs.put(job)

    def _serve(self) -> None:
        while True:
            call, job, held = self.jobs.get()
            call(job)
            del call, job, held


@functools.cache
def _pool(process: int) -> _Pool:
    return _Pool()


def run(kernel: Compiled, job: Any, threads: int, held: list[Any]) -> None:
    """Returns when every task is done. A helper that comes later finds none, and touches only the job."""
    team = openmp_team()
    if team:
        team(kernel.address, job, threads, 0)
        return
    # The helpers hold the buffers too, in case Ctrl-C unwinds this thread before it joins them.
    lent = [held]
    _pool(os.getpid()).offer((kernel.call, job, lent), threads - 1)
    kernel.call(job)
    lent.clear()
