"""Calls on CUDA that are replayed from a plan."""

import numpy as np
import pytest

import scatterops as so
from scatterops._frameworks.registry import framework_of

from .graphs import offsets_of
from .libraries import require
from .paths import bits_of, calls_to
from .specialisations import stop_replaying

LENGTHS = [(5, 3), (7, 2), (9, 4), (0, 4), (1, 1), (300, 9), (17, 400), (9000, 1), (9000, 300), (5000, 70_000), (6, 5)]


def sketch_as_torch_does(framework, arrays, has_out):
    layouts, numbers = [0], []
    for array in arrays:
        if array is None:
            layouts.append(None)
            continue
        layouts += array.dtype, array.shape[1:], array.strides, False
        numbers += array.shape[0], framework.view(array).address
    return None if has_out else (layouts, numbers, None)  # Numba's views always have strides.


def allocator(framework, shape, format, ordinal):
    return (
        lambda shape: framework.allocate(shape, format, ordinal).owner,
        (shape,),
        "__cuda_array_interface__['data'][0]",
    )


@pytest.fixture(params=["numba", "numba, whole calls", "torch_cuda", "cupy"])
def library(request, monkeypatch):
    """Only torch replays whole calls. The emulated device cannot run it, so Numba's arrays stand in."""
    library = require(request.param.partition(",")[0])
    if "whole" in request.param:
        framework = type(framework_of(library.make(np.ones(1))))
        monkeypatch.setattr(framework, "sketch", sketch_as_torch_does)
        monkeypatch.setattr(framework, "allocator", allocator)
    return library


@pytest.fixture
def chosen(monkeypatch):
    """The launches that no plan had written down."""
    from scatterops._kernels.cuda.device import CudaDevice

    return calls_to(monkeypatch, CudaDevice, "_launch")


def whole_numbers(*shape):
    """Their sums do not depend on the order of atomics."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


def calls_on(library, edges, nodes, row):
    ends = np.random.default_rng(edges).integers(0, nodes, (2, edges))
    arrays = whole_numbers(edges, *row), whole_numbers(nodes, *row), ends, ends[1], np.sort(ends[1])
    src, x, ends, index, ascending, indptr = map(library.make, (*arrays, offsets_of(ends[1], nodes)))
    results = [
        so.scatter_sum(src, index, 0),
        *so.scatter_max(src, index, 0, dim_size=nodes),
        so.segment_mean_coo(src, ascending, dim_size=nodes),
        so.segment_csr(src, indptr),
        so.gather_csr(x, indptr),
        so.scatter_softmax(src, so.Groups(index, nodes), 0),
        so.propagate(x, so.Graph(ends, nodes), src),
        so.edge_dot(x, x, ends),
        so.scatter_mean(src, index, 0, out=library.make(arrays[1])),
    ]
    return bits_of(map(library.read, results))


@pytest.mark.parametrize("row", [(), (12,)])
def test_plans_hold_at_every_length(library, monkeypatch, row):
    replayed = [calls_on(library, *lengths, row) for lengths in LENGTHS]
    stop_replaying(monkeypatch)
    assert [calls_on(library, *lengths, row) for lengths in LENGTHS] == replayed


def test_one_plan_serves_batches_of_changing_length(library, chosen):
    for edges in range(1000, 1010):
        chosen.clear()
        src, index = whole_numbers(edges, 8), np.arange(edges) % (edges // 10)
        peaks, _ = so.scatter_max(library.make(src), library.make(index), 0, dim_size=edges // 10)
        assert library.read(peaks)[0].tolist() == src[index == 0].max(0).tolist()
        assert bool(chosen) == (edges < 1002)


def test_a_plan_for_aligned_rows_gives_way_to_others(library):
    memory, indptr = whole_numbers(84), library.make(np.array([0, 3, 10]))
    for start in (0, 4, 0, 1, 2, 1, 1, 4):
        rows = memory[start : start + 80].reshape(10, 8)
        found = library.read(so.segment_csr(library.view(memory, rows), indptr))
        np.testing.assert_array_equal(found, np.add.reduceat(rows, [0, 3]))


def test_a_replayed_call_reports_a_bad_index(library, chosen):
    src = library.make(whole_numbers(3, 8))
    for _ in range(2):
        so.scatter_sum(src, library.make(np.array([0, 1, 1])), 0, dim_size=2)
    chosen.clear()
    so.scatter_sum(src, library.make(np.array([0, 7, 1])), 0, dim_size=2)
    assert not chosen
    with pytest.raises(IndexError, match="index has 7 at position 1"):
        so.synchronize()


def test_a_plan_with_atomics_does_not_serve_deterministic_algorithms():
    require("torch_cuda")
    import torch

    src, index = torch.randn(5000, 4, device="cuda"), torch.randint(3, (5000,), device="cuda")
    for _ in range(3):
        so.scatter_sum(src, index, 0, dim_size=3)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(so.scatter_sum(src, index, 0, dim_size=3), so.scatter_sum(src, so.Groups(index), 0))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_gradients_on_a_side_stream_hold_at_every_length(reduce):
    require("torch_cuda")
    import torch

    def gradients(device, edges, nodes):
        ends = torch.from_numpy(np.random.default_rng(edges).integers(0, nodes, (2, edges))).to(device)
        leaves = [
            torch.tensor(whole_numbers(*shape), device=device, requires_grad=True) for shape in ((nodes, 12), (edges,))
        ]
        passed = so.propagate(leaves[0], so.Graph(ends, nodes), leaves[1], reduce)
        result = so.scatter(so.gather(passed, ends[0], 0), ends[1], 0, dim_size=nodes, reduce="sum")
        return [part.cpu() for part in torch.autograd.grad(result, leaves, leaves[0].detach())]

    with torch.cuda.stream(torch.cuda.Stream()):
        for lengths in LENGTHS:
            torch.testing.assert_close(gradients("cuda", *lengths), gradients("cpu", *lengths), rtol=1e-4, atol=1e-2)
