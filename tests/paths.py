"""For tests that hold one of the CPU's paths against another."""

import ctypes
import mmap

import numpy as np


def numbers(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def bits_of(arrays):
    return [array.tobytes() for array in arrays]


def calls_to(monkeypatch, module, name):
    """A list that gains the positional arguments of each call. The function still runs."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *call, **named: calls.append(call) or function(*call, **named))
    return calls


def between_guard_pages(array, at_end):
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
            == 0
        )
    first = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    view = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view
