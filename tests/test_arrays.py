"""Arrays as users hold them are read in place, and give the same results as clean ones."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels import arguments
from scatterops._kernels.cpu.device import HostDevice

from .graphs import offsets_of, power_law
from .libraries import BFLOAT16, LIBRARIES, Stranger, require
from .paths import between_guard_pages
from .processes import run_python
from .specialisations import stop_replaying

INDEX = power_law(200, 10)
SRC = np.random.default_rng(0).integers(-8, 8, (200, 16)).astype(np.float32)
TOTAL = np.stack([SRC[group == INDEX].sum(0) for group in range(10)])


@pytest.fixture
def launched(monkeypatch):
    """Every word that is passed to a kernel."""
    seen, start = set(), HostDevice.start

    def pack(values, words):
        signature = arguments.pack(values, words)
        seen.update(words)
        return signature

    def watch(library):
        if library.is_cuda:
            monkeypatch.setattr("scatterops._kernels.cuda.device.pack", pack)
        else:
            stop_replaying(monkeypatch)  # A plan starts itself.
            monkeypatch.setattr(HostDevice, "start", lambda *call: (seen.update(call[-1]), start(*call)))
        return seen

    return watch


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16])
def test_kernels_get_the_callers_own_addresses(library, launched, dtype):
    if not library.holds(dtype):
        pytest.skip(f"{library.name} cannot hold {dtype}")
    words = launched(library)
    src, index = library.make(SRC.astype(dtype)), library.make(INDEX.astype(np.int32))
    out = library.make(np.zeros((10, 16), dtype)) if library.is_mutable else None
    for result in (so.scatter(src, index, 0, reduce="max"), so.scatter(src, index, 0, out, reduce="max")):
        assert {library.address(array) for array in (src, index, result)} <= words
    assert out is None or result is out


def test_a_slice_of_columns_and_an_expanded_index_are_read_in_place(device, launched):
    words = launched(device)
    src, index = device.view(SRC, SRC[::-1, 4:12]), device.view(INDEX, np.broadcast_to(INDEX[::-1, None], (200, 8)))
    np.testing.assert_array_equal(device.read(so.scatter_sum(src, index, 0)), TOTAL[:, 4:12])
    assert {device.address(src), device.address(index)} <= words


@pytest.mark.parametrize("other", LIBRARIES)
def test_the_other_arguments_may_come_from_any_library_on_the_device(library, other):
    other = require(other)
    src, index = library.make(SRC), other.make(INDEX)
    if other.is_cuda != library.is_cuda:
        with pytest.raises(ValueError, match="index is on"):
            so.scatter_sum(src, index, 0)
        return
    for groups in (index, so.Groups(index)):
        np.testing.assert_array_equal(library.read(so.scatter_sum(src, groups, 0)), TOTAL)
    if other.is_mutable:
        np.testing.assert_array_equal(other.read(so.scatter_sum(src, index, 0, other.make(TOTAL))), 2 * TOTAL)


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)
    view = memory[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return memory, view


def test_unaligned_arrays(device):
    src, index, out = (device.view(*unaligned(array)) for array in (SRC, INDEX, TOTAL))
    np.testing.assert_array_equal(device.read(so.scatter_sum(src, index, 0, out)), 2 * TOTAL)


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16])
@pytest.mark.parametrize("first", [1, 2, 4])
def test_views_that_do_not_allow_the_widest_loads(device, dtype, first):
    base = SRC.astype(dtype)
    result = so.scatter(device.view(base, base[:, first : first + 8]), so.Groups(device.make(INDEX)), 0)
    np.testing.assert_array_equal(device.read(result), TOTAL[:, first : first + 8].astype(dtype))


def test_the_other_byte_order():
    out = TOTAL.astype(TOTAL.dtype.newbyteorder())
    swapped = [array.astype(array.dtype.newbyteorder()) for array in (SRC, INDEX)]
    np.testing.assert_array_equal(so.scatter_sum(*swapped, 0), TOTAL, strict=True)
    assert so.scatter_sum(*swapped, 0, out) is out
    np.testing.assert_array_equal(out, 2 * TOTAL)


def test_memory_maps(tmp_path):
    for name, array in (("src", SRC), ("index", INDEX), ("out", TOTAL)):
        np.save(tmp_path / f"{name}.npy", array)
    src, index, out = (
        np.load(tmp_path / f"{name}.npy", mode) for name, mode in (("src", "r"), ("index", "r"), ("out", "r+"))
    )
    so.scatter_sum(src, index, 0, out).flush()
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), 2 * TOTAL)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(1, np.float32), (3, np.float32), (24, BFLOAT16), (100, np.float32)])
def test_arrays_that_touch_a_page_boundary(width, dtype, at_end):
    index = power_law(3001, 50)
    arrays = np.ones((3001, width), dtype), index, np.sort(index), offsets_of(index, 50), np.zeros((50, width), dtype)
    src, unsorted, ascending, indptr, out = (between_guard_pages(array, at_end) for array in arrays)
    counts = np.broadcast_to(np.bincount(index)[:, None], out.shape).astype(dtype)
    for result in (so.scatter(src, unsorted, 0), so.segment_coo(src, ascending), so.segment_csr(src, indptr, out)):
        np.testing.assert_array_equal(result, counts)
    np.testing.assert_array_equal(so.gather(out, unsorted, 0, src), counts[index])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(1, np.float32), (3, np.float32), (5, np.float16), (7, np.float32)])
def test_exponentials_of_short_rows_at_a_page_boundary(width, dtype, at_end):
    """They are read as vectors of an odd length, and several rows at a time."""
    arrays = np.zeros((8192, width), dtype), np.arange(8192) % 64, np.full((64, width), -np.inf, dtype)
    src, index, out = (between_guard_pages(array, at_end) for array in arrays)
    np.testing.assert_array_equal(so.scatter_softmax(src, index, 0), 1 / 128)
    np.testing.assert_array_equal(so.scatter_logsumexp(src, index, 0, out), dtype(np.log(128)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("heads", "width", "dtype"), [(3, 2, np.float32), (7, 3, BFLOAT16), (11, 2, np.float32)])
def test_weights_of_several_heads_at_a_page_boundary(heads, width, dtype, at_end):
    """A vector of features takes an odd number of them."""
    arrays = np.ones((8, heads, width), dtype), np.full((64, heads), 2, dtype)
    x, weight = (between_guard_pages(array, at_end) for array in arrays)
    np.testing.assert_array_equal(so.propagate(x, np.tile(np.arange(8), (2, 8)), weight), 16)


def test_lazy_negation_and_conjugation():
    torch = pytest.importorskip("torch")
    src, index = torch.tensor([1 + 2j, 3 - 1j]).conj(), torch.tensor([0, 0])
    assert so.scatter_sum(src, index).tolist() == [4 - 1j]
    assert so.scatter_sum(src.imag, index).tolist() == [-1]
    assert so.scatter_sum(src, index, out=torch.tensor([1j]).conj()).tolist() == [4 - 2j]


@pytest.mark.parametrize("row", [(), (1,), (0,), (3, 0, 2), (2, 1, 5)])
def test_a_torch_result_is_like_one_from_torch(row):
    torch = pytest.importorskip("torch")
    src, index = torch.ones(4, *row), torch.tensor([0, 1, 1, 2])
    with torch.device("meta"), torch.inference_mode():
        result = so.scatter_sum(src, index, 0)
    assert (result.is_cpu, result.is_inference(), result.stride()) == (True, True, torch.empty(3, *row).stride())
    assert so.scatter_sum(src, index, 0).resize_(500).shape == (500,)


def test_a_view_of_freed_storage_is_refused():
    torch = pytest.importorskip("torch")
    whole = torch.ones(8)
    views = whole[:4], whole[4:]
    whole.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(ValueError, match="storage was freed"):
            so.scatter_sum(view, torch.arange(4))


def test_an_old_torch_is_refused_only_when_a_tensor_comes():
    pytest.importorskip("torch")
    program = """
        import numpy as np, pytest, torch
        torch.__version__ = type(torch.__version__)("2.10.0")
        import scatterops as so
        assert so.scatter_sum(np.ones(2), np.zeros(2, int)) == 2
        with pytest.raises(ImportError, match="needs torch 2.11"):
            so.scatter_sum(torch.ones(2), torch.arange(2))
    """
    run_python(program)


def test_a_producer_from_before_dlpack_1():
    class Legacy(Stranger):
        def __dlpack__(self, stream=None):
            return self.exporter.__dlpack__()

    np.testing.assert_array_equal(np.from_dlpack(so.scatter_sum(Legacy(SRC, 0), INDEX, 0)), TOTAL)


def test_dlpack_memory_is_released_and_outlives_its_wrapper():
    src = SRC.copy()
    result, alive = np.from_dlpack(so.scatter_sum(Stranger(src, 0), INDEX, 0)), weakref.ref(src)
    del src
    gc.collect()
    assert alive() is None
    np.testing.assert_array_equal(result, TOTAL)


def peak_of(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_scratch_is_far_smaller_than_edges_times_features():
    index = power_law(100_000, 2000)
    src, edges = np.ones((100_000, 64), BFLOAT16), np.stack([index[::-1], index])
    calls = [
        lambda: so.scatter_mean(src, np.broadcast_to(index[:, None], src.shape), 0),
        lambda: so.scatter_max(src, index, 0),
        lambda: so.scatter_median(src, index, 0),
        lambda: so.propagate(src[:2000], edges, src[:, 0]),
        lambda: so.edge_dot(src[:2000], src[:2000], edges),
    ]
    for call in calls:
        assert peak_of(call) < src.nbytes / 4


def test_a_numpy_user_loads_neither_torch_nor_cuda():
    run_python("""
        import sys, numpy as np, scatterops
        assert scatterops.scatter(np.ones(2), np.zeros(2, int)).tolist() == [2]
        assert not {"torch", "numba.cuda", "cuda.bindings", "jax", "ml_dtypes"} & set(sys.modules)
    """)


def test_a_cuda_array_without_numba_cuda_is_told_what_to_install():
    output = run_python("""
        import sys, types, scatterops
        sys.modules["numba_cuda"] = None
        array = types.SimpleNamespace(__cuda_array_interface__=dict(data=(8, False), shape=(1,), typestr="<i8"))
        try:
            scatterops.scatter(array, array)
        except ImportError as error:
            print(error)
    """)
    assert "pip install 'numba-cuda[cu12]'" in output


def test_a_tensor_subclass():
    torch = pytest.importorskip("torch")

    class Tagged(torch.Tensor):
        pass

    src, index = (torch.tensor(array).as_subclass(Tagged) for array in (SRC, INDEX))
    np.testing.assert_array_equal(so.scatter_sum(src, index, 0), TOTAL)
    np.testing.assert_array_equal(so.scatter_sum(SRC, index, 0), TOTAL)
    assert type(so.Groups(index).__getstate__()["device"]) is torch.Tensor
    with pytest.raises(ValueError, match="out overlaps src"):
        so.scatter_sum(src, index, 0, src[:10])
