"""Streams, contexts and graph capture."""

import concurrent.futures
import gc
import types
import weakref

import numpy as np
import pytest

import scatterops as so

from .graphs import hub
from .libraries import require

INDEX = hub(5000, 100)
SRC = np.random.default_rng(0).integers(-8, 8, (5000, 16)).astype(np.float32)
TOTAL = np.stack([SRC[group == INDEX].sum(0) for group in range(100)])


def side_stream():
    """One that does not wait for the default stream."""
    from cuda.bindings import driver
    from numba import cuda

    cuda.current_context()
    return cuda.external_stream(int(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)[1]))


def arriving_on(stream, array):
    """A device array that is right only for those who wait for the stream."""
    from numba import cuda

    ready, late = cuda.to_device(array), cuda.to_device(np.zeros_like(array))
    cuda.synchronize()
    late = late.bind(stream)
    late.copy_to_device(ready, stream=stream)
    late.source = ready
    return late


def test_a_side_stream(gpu):
    stream = side_stream()
    result = so.scatter_sum(arriving_on(stream, SRC), so.Groups(arriving_on(stream, INDEX), 100), 0)
    assert result.stream is stream
    host = result.copy_to_host(stream=stream)
    stream.synchronize()
    np.testing.assert_array_equal(host, TOTAL)


def test_arguments_on_other_streams_are_waited_for_and_wait_in_turn(gpu):
    src, index, out = (arriving_on(side_stream(), array) for array in (SRC, INDEX, TOTAL))
    so.scatter_sum(src, index, 0, out)
    host = out.copy_to_host(stream=out.stream)
    out.stream.synchronize()
    np.testing.assert_array_equal(host, 2 * TOTAL)


def test_the_stream_of_an_array_interface_and_of_a_dlpack_consumer(gpu):
    from cuda.bindings import driver
    from cuda.core.utils import StridedMemoryView

    src, consumer, host = arriving_on(side_stream(), SRC), side_stream(), np.zeros_like(TOTAL)
    stranger = types.SimpleNamespace(__cuda_array_interface__=src.__cuda_array_interface__, owner=src)
    view = StridedMemoryView.from_dlpack(
        so.scatter_sum(stranger, gpu.make(INDEX), 0, dim_size=100), stream_ptr=int(consumer)
    )
    driver.cuMemcpyDtoHAsync(host.ctypes.data, view.ptr, host.nbytes, int(consumer))
    consumer.synchronize()
    np.testing.assert_array_equal(host, TOTAL)


def test_an_unknown_producers_array_is_kept_until_the_kernels_are_done(gpu):
    class Producer:
        array = gpu.make(SRC)
        __cuda_array_interface__ = array.__cuda_array_interface__

    producer = Producer()
    alive = weakref.ref(producer)
    so.scatter_sum(producer, gpu.make(INDEX), 0, dim_size=100)
    del producer
    gc.collect()
    assert alive() is not None
    so.synchronize()
    gc.collect()
    assert alive() is None


def test_a_thread_with_no_current_context(gpu):
    from cuda.bindings import driver

    src, index = gpu.make(SRC), gpu.make(INDEX)

    def call():
        return so.scatter_sum(src, index, 0), int(driver.cuCtxGetCurrent()[1])

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result, context = pool.submit(call).result()
    np.testing.assert_array_equal(gpu.read(result), TOTAL)
    assert context == 0


def test_calls_of_known_size_never_wait(gpu, monkeypatch):
    from scatterops._kernels.cuda import device, driver

    class Impatient:
        def __getattr__(self, name, real=driver.driver):
            assert not any(word in name for word in ("Synchronize", "Memcpy")), name
            return getattr(real, name)

    src, index, edges = gpu.make(SRC), gpu.make(INDEX), gpu.make(np.stack([INDEX, INDEX]))
    indptr = gpu.make(np.array([0, 10, 5000]))
    for module in (device, driver):
        monkeypatch.setattr(module, "driver", Impatient())
    so.scatter_max(src, index, 0, dim_size=100)
    so.scatter_softmax(src, so.Groups(index, 100), 0)
    so.segment_csr(src, so.Groups.from_indptr(indptr))
    so.propagate(src, edges, scale=0.5)
    with pytest.raises(AssertionError, match="Memcpy"):
        so.scatter_sum(src, index, 0)


def test_a_capture_keeps_its_memory_but_not_a_sort_that_has_not_run(gpu, monkeypatch):
    """Only the driver's answer is made up: the emulated device has no graphs."""
    from scatterops._kernels.cuda import device, driver

    graph, x, captured = so.Graph(gpu.make(np.stack([INDEX, INDEX])), 100), gpu.make(TOTAL), []
    monkeypatch.setattr(driver.gpu_at(0), "captured", captured)
    with monkeypatch.context() as during:
        during.setattr(device, "is_capturing", lambda stream: True)
        result = so.propagate(x, graph)
    assert graph._target.sort.indptr is None
    assert any(buffer and buffer.owner is result for held in captured for buffer in held)
    so.propagate(x, graph)
    assert graph._target.sort.indptr is not None


@pytest.fixture
def torch_cuda():
    library = require("torch_cuda")
    import torch

    return torch, library.make(SRC), library.make(INDEX)


def test_torch_on_a_side_stream(torch_cuda):
    torch, src, index = torch_cuda
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        result = so.scatter_sum(src * 2, so.Groups(index, 100), 0).cpu()
    np.testing.assert_array_equal(result, 2 * TOTAL)


def test_torch_graph_capture(torch_cuda):
    torch, src, index = torch_cuda

    def step():
        return so.scatter_sum(src, index, 0, dim_size=100) + so.scatter_sum(src, so.Groups(index, 100), 0)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    src.mul_(3)
    index.copy_(99 - index)
    graph.replay()
    np.testing.assert_array_equal(result.cpu(), 6 * TOTAL[::-1])


def test_torch_deterministic_algorithms(torch_cuda):
    torch, src, index = torch_cuda
    src = torch.randn_like(src)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(so.scatter_sum(src, index, 0), so.scatter_sum(src, so.Groups(index), 0))
    finally:
        torch.use_deterministic_algorithms(False)


def test_torch_on_a_second_device(torch_cuda):
    torch, src, index = torch_cuda
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    result = so.scatter_sum(src.to("cuda:1"), so.Groups(index).to("cuda:1"), 0)
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    np.testing.assert_array_equal(result.cpu(), TOTAL)


def test_cupy_on_a_side_stream_and_in_a_graph():
    library = require("cupy")
    import cupy

    src, index, out = library.make(SRC), library.make(INDEX), library.make(np.zeros_like(TOTAL))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        groups = so.Groups(index)
        so.scatter_sum(src, groups, 0, out)
        stream.begin_capture()
        so.scatter_sum(src, groups, 0, out)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(size, np.uint8) for size in (512, 4096, 16384)]  # They would get its freed scratch.
        graph.launch(stream)
        assert not any(array.any() for array in bystanders)
        np.testing.assert_array_equal(out.get(), 2 * TOTAL)
