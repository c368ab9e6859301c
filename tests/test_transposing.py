"""Arrays whose features lie apart in memory."""

import itertools
import sys

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import transposing
from scatterops._kernels.device import Device

from .libraries import BFLOAT16
from .paths import between_guard_pages, calls_to, numbers
from .specialisations import stop_replaying


@pytest.fixture
def turned(monkeypatch):
    stop_replaying(monkeypatch)
    return calls_to(monkeypatch, transposing, "copy")


@pytest.fixture
def copies(monkeypatch):
    stop_replaying(monkeypatch)
    return calls_to(monkeypatch, Device, "contiguous")


def random_bits(shape, dtype):
    return (
        np.random.default_rng(shape).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, BFLOAT16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(2, 301), (301, 3), (7, 5), (16, 16), (257, 259), (1031, 600)])
def test_a_matrix_is_turned_both_ways(turned, shape, dtype, at_end):
    """With ragged squares and blocks, and on several threads."""
    src, out = (between_guard_pages(make(shape, dtype), at_end).T for make in (random_bits, np.zeros))
    so.gather(src, np.arange(len(src))[::-1], 0, out)
    assert out.tobytes() == src[::-1].tobytes()
    assert len(turned) == 2


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4))))
def test_any_order_of_axes(axes):
    src = random_bits((3, 9, 70, 5), np.float32)[::-1, 1:].transpose(axes)
    assert so.gather(src, np.arange(len(src)), 0).tobytes() == src.tobytes()


def test_a_replayed_call_follows_its_own_length():
    base = random_bits((6, 200), np.float32)
    for length in (100, 101, 102, 3, 200, 2, 4, 1, 65):
        assert so.gather(base.T[:length], np.arange(length), 0).tobytes() == base.T[:length].tobytes()


@pytest.mark.parametrize("layout", [np.s_[:, :], np.s_[::-1, ::2]])
def test_a_few_rows_of_a_transposed_matrix_need_no_copy_of_it(device, copies, layout):
    base, index = numbers(12, 400), np.array([399, 0, 7, 7, 250])
    held = device.view(base, view := base.T[layout])
    for keys in (device.make(index), so.Groups(device.make(index), 400)):
        np.testing.assert_array_equal(device.read(so.gather(held, keys, 0)), view[index])
    assert not copies
