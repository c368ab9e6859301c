"""What Linux is told and asked about the pages of large arrays. Other systems are left alone."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path

WORTH_HUGE_PAGES = 4 << 20  # bytes
HUGE_PAGE = 2 << 20
LARGEST_IN_HEAP = 31 << 20  # glibc learns nothing from a block of 32 MiB.
_MADV_FREE, _MADV_HUGEPAGE = 8, 14  # A Python that was built on an old system lacks their names.


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _advise(begin: int, end: int, advice: int) -> bool:
    return sys.platform == "linux" and not _libc().madvise(ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), advice)


@functools.cache
def keep_in_heap(size_bits: int) -> None:
    """Lets glibc keep the pages of a few freed blocks of under 2^`size_bits` bytes, or every call would fault on them.

    It keeps twice the largest block that it has seen freed, so it is shown one that is never touched.
    """
    if sys.platform == "linux":
        malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc()))
        _libc().free(ctypes.c_void_p(malloc(min(2 << size_bits, LARGEST_IN_HEAP))))


def ask_for_huge_pages(address: int, size: int) -> None:
    """Page faults dominate a large output. NumPy asks for huge pages itself, but torch does not."""
    _advise(address + -address % mmap.PAGESIZE, address + size, _MADV_HUGEPAGE)


def offer_back(address: int, size: int) -> bool:
    """Lets the system take any of these pages until it is next written. Offering part of a huge one would split it."""
    return _advise(address + -address % HUGE_PAGE, (address + size) & -HUGE_PAGE, _MADV_FREE)


@functools.cache
def _never_overcommits() -> bool:
    setting = Path("/proc/sys/vm/overcommit_memory")
    return os.access(setting, os.R_OK) and setting.read_text().strip() == "2"


def counts_address_space() -> bool:
    """Whether pages that were offered back could still make another allocation fail."""
    import resource  # Windows lacks it.

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits) or _never_overcommits()


def is_present(address: int) -> bool:
    """Whether a write there finds a page. Otherwise the system first clears one, which leaves it in the cache."""
    page, state = ctypes.c_void_p(address & -mmap.PAGESIZE), ctypes.c_ubyte()
    if sys.platform == "linux":
        _libc().mincore(page, ctypes.c_size_t(1), ctypes.byref(state))
    return bool(state.value & 1)
