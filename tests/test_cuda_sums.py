"""Which way an unsorted float sum takes on CUDA."""

import numpy as np
import pytest

import scatterops as so

from .paths import calls_to


@pytest.mark.parametrize(("edges", "width", "is_atomic"), [(300, 32, False), (299, 32, True), (400, 31, True)])
def test_only_many_wide_rows_are_sorted(monkeypatch, gpu, edges, width, is_atomic):
    from scatterops._kernels.cuda import device

    monkeypatch.setattr(device, "NUMBERS_TO_SORT", 300 * 32)
    atomic = calls_to(monkeypatch, device.CudaDevice, "_add_atomically")
    random = np.random.default_rng(0)
    index, src = random.integers(0, 40, edges), random.integers(-9, 9, (edges, width)).astype(np.float32)
    expected = np.zeros((40, width), np.float32)
    np.add.at(expected, index, src)
    for _ in range(3):  # The third is replayed.
        found = so.scatter_sum(gpu.make(src), gpu.make(index), 0, dim_size=40)
        np.testing.assert_array_equal(gpu.read(found), expected)
    assert bool(atomic) == is_atomic
