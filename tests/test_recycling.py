"""Large CPU results reuse freed memory, and nobody can tell but by the speed."""

import copy
import io
import threading
import time
import weakref

import numpy as np
import pytest

import scatterops as so
from scatterops._frameworks import recycling
from scatterops._frameworks.recycling import RECYCLER
from scatterops._kernels.cpu import pages

from .libraries import Stranger
from .processes import run_python
from .torchscript import needs_torchscript

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not RECYCLER.is_on or pages.counts_address_space(),
    reason="needs Linux with no limit on address space",
)

ROWS, WIDTH = 1 << 17, 64  # 32 MiB of float32
INDEX = np.zeros(ROWS + 64, np.int64)
LOOK, RESTING = threading.Semaphore(0), threading.Semaphore(0)
MAKERS = {"torch": torch.from_numpy, "numpy": np.asarray, "dlpack": lambda array: Stranger(array, 0)}


@pytest.fixture(autouse=True)
def watched_on_demand(monkeypatch):
    """The watcher looks only during `wait_until`, so that no timing decides a test."""
    monkeypatch.setattr(recycling, "KEPT_SECONDS", 600)
    RECYCLER.stop()
    monkeypatch.setattr(recycling, "sleep", lambda seconds: (RESTING.release(), LOOK.acquire()))
    RECYCLER.is_on = True
    yield
    RECYCLER.blocks.clear()
    wait_until(lambda: not is_watching())
    while RESTING.acquire(blocking=False) or LOOK.acquire(blocking=False):
        pass


def large(value, library="torch", rows=ROWS):
    return so.gather(MAKERS[library](np.full((1, WIDTH), value, np.float32)), INDEX[:rows], 0)


def is_all(array, value):
    return bool((torch.from_dlpack(array) == value).all())


def kept():
    """The blocks themselves, since malloc too would often give the same address again."""
    return list(RECYCLER.blocks)


def is_watching():
    return any(thread.name == "scatterops-recycler" for thread in threading.enumerate())


def comes_to_rest():
    while is_watching():
        if RESTING.acquire(timeout=0.005):
            return True
    return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while comes_to_rest() and not condition():
        assert time.monotonic() < deadline
        LOOK.release()
    if is_watching():
        RESTING.release()
    assert condition()


@pytest.mark.parametrize("library", MAKERS)
def test_a_freed_result_serves_the_next(library):
    large(1, library)
    (block,) = kept()
    wait_until(lambda: block.is_offered)
    result = large(2, library)
    assert kept() == [block] and not block.is_offered
    assert 0 <= torch.from_dlpack(result).data_ptr() - block.address < 64
    assert is_all(result, 2)


def saved_for_backward(result):
    leaf = torch.ones((), requires_grad=True)
    total = (leaf * result).sum()
    return lambda: torch.autograd.grad(total, leaf)[0].reshape(1) / (ROWS * WIDTH)


def held(hold, read=lambda holder: holder):
    def start(result):
        holder = hold(result)
        return lambda: read(holder)

    return start


HOLDERS = {
    "tensor": ("torch", held(lambda result: result)),
    "slice": ("torch", held(lambda result: result[5:7])),
    "detached": ("torch", held(torch.detach)),
    "parameter": ("torch", held(torch.nn.Parameter, torch.detach)),
    "storage": ("torch", held(torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage))),
    "numpy of a tensor": ("torch", held(torch.Tensor.numpy)),
    "capsule of a tensor": ("torch", held(torch.to_dlpack, torch.from_dlpack)),
    "lazy clone": ("torch", held(torch._lazy_clone, torch.clone)),
    "autograd": ("torch", saved_for_backward),
    "array": ("numpy", held(lambda result: result)),
    "view of a view": ("numpy", held(lambda result: result.T[1:].T)),
    "memoryview": ("numpy", held(memoryview, np.asarray)),
    "tensor of an array": ("numpy", held(torch.from_numpy)),
    "capsule of an array": ("numpy", held(np.ndarray.__dlpack__, torch.from_dlpack)),
    "minimal array": ("dlpack", held(lambda result: result)),
    "import of a minimal array": ("dlpack", held(torch.from_dlpack)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_that_is_still_held_keeps_its_values(holder):
    library, hold = HOLDERS[holder]
    read = hold(large(1, library))
    assert is_all(large(2, library), 2)
    assert is_all(read(), 1)


def test_a_result_in_use_is_never_offered_to_the_system():
    result = large(1)
    large(2)
    first, second = kept()
    wait_until(lambda: second.is_offered)
    assert not first.is_offered and is_all(result, 1)


def regrow(result):
    result.untyped_storage().resize_(0)
    result.untyped_storage().resize_(8)


def lock_base(result):
    result.base.flags.writeable = False


ALTERATIONS = {
    "resized": ("torch", lambda result: result.resize_(2 * ROWS, WIDTH).shape),
    "storage resized": ("torch", regrow),
    "shared": ("torch", lambda result: result.share_memory_().shape),
    "no longer resizable": ("torch", lambda result: result.numpy().shape),
    "storage tracked": ("torch", lambda result: weakref.ref(result.untyped_storage())),
    "storage tagged": ("torch", lambda result: setattr(result.untyped_storage(), "tag", 1)),
    "read-only": ("numpy", lock_base),
    "base tracked": ("numpy", lambda result: weakref.ref(result.base)),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
@pytest.mark.parametrize("waits", [False, True])
def test_altered_memory_is_released(alteration, waits):
    library, alter = ALTERATIONS[alteration]
    result = large(1, library)
    (block,), _trace = kept(), alter(result)
    del result
    if waits:
        wait_until(lambda: not kept())
    assert is_all(large(2, library), 2)
    assert block not in kept()


def test_a_recycled_tensor_is_an_ordinary_one():
    with torch.inference_mode():
        so.gather(torch.ones(1, WIDTH, dtype=torch.int32), INDEX[:ROWS], 0)
    blocks, result = kept(), large(2)
    assert kept() == blocks
    assert (result.dtype, result.shape, result.stride()) == (torch.float32, (ROWS, WIDTH), (WIDTH, 1))
    assert (result._version, result._base, result.is_inference()) == (0, None, False)
    assert result.untyped_storage().nbytes() == result.nbytes  # A larger one would put old values in a saved file.
    torch.save(result, file := io.BytesIO())
    assert is_all(torch.load(io.BytesIO(file.getvalue())), 2) and is_all(copy.deepcopy(result), 2)
    torch.utils.swap_tensors(result, other := torch.zeros(1))
    assert is_all(other.resize_(ROWS + 1, WIDTH)[:ROWS], 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("mode", ["compile", pytest.param("trace", marks=needs_torchscript), "vmap", "default device"])
def test_recycling_under_torchs_modes(mode):
    index = torch.from_numpy(INDEX[:ROWS])

    def gather(x):
        return so.gather(x, index, 0)

    def with_default_device(x):
        with torch.device("meta"):
            return gather(x)

    gather(torch.zeros(1, WIDTH))
    function = {
        "compile": lambda: torch.compile(gather, backend="aot_eager", fullgraph=True),
        "trace": lambda: torch.jit.trace(gather, torch.zeros(1, WIDTH), check_trace=False),
        "vmap": lambda: lambda x: torch.vmap(gather)(x[None])[0],
        "default device": lambda: with_default_device,
    }[mode]()
    first, second = (function(torch.full((1, WIDTH), value)) for value in (1.0, 2.0))
    assert is_all(first, 1) and is_all(second, 2)


def test_large_gradients_are_still_added_in_place():
    leaf, indptr = torch.ones(ROWS, WIDTH, requires_grad=True), torch.tensor([0, ROWS])
    parts, addresses = [so.segment_csr(leaf, indptr) for _ in range(2)], []
    for part in parts:
        part.grad_fn.register_hook(lambda inputs, _: addresses.extend(g.data_ptr() for g in inputs if g is not None))
    (gradient,) = torch.autograd.grad(sum(parts).sum(), leaf)
    assert gradient.data_ptr() in addresses and is_all(gradient, 2)


def test_the_profiler_sees_each_allocation():
    large(1)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        large(2)
    assert 4 * ROWS * WIDTH in [event.nbytes() for event in profile.kineto_results.events()]


def test_another_size_releases_what_was_freed():
    result = large(1)
    for extra in range(1, 5):
        large(2, rows=ROWS + extra)
        assert [block.size for block in kept()] == [result.nbytes, 4 * WIDTH * (ROWS + extra)]


def test_a_large_gradient_releases_what_was_freed():
    leaf = torch.ones(ROWS, WIDTH, requires_grad=True)
    large(1)
    assert kept()
    so.segment_csr(leaf, torch.tensor([0, ROWS])).sum().backward()
    assert not kept()


def test_memory_is_released_in_time_and_no_thread_stays(monkeypatch):
    monkeypatch.setattr(recycling, "KEPT_SECONDS", 0.05)
    storage = weakref.ref((result := large(1)).untyped_storage())
    wait_until(lambda: not is_watching())
    assert is_all(result, 1)
    del result
    assert storage() is None


def test_the_system_may_take_a_freed_block():
    def lazily_free():
        with open("/proc/self/smaps_rollup") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith("LazyFree"))

    result, before = large(1), lazily_free()
    del result
    wait_until(lambda: lazily_free() - before >= 24 << 20)


def test_a_block_that_the_system_refuses_is_released(monkeypatch):
    monkeypatch.setattr(pages, "offer_back", lambda address, size: False)
    large(1)
    wait_until(lambda: not kept())


def test_a_call_from_a_finaliser_gets_another_block(monkeypatch):
    large(1)
    (block,), inner = kept(), []
    wait_until(lambda: block.is_offered)
    monkeypatch.setattr(block, "is_reusable", lambda: inner.append(large(3)) or True)
    outer = large(2)
    assert is_all(outer, 2) and is_all(*inner, 3)


PROGRAM = """
import atexit, os, time, numpy as np
def large(value):
    import scatterops
    return scatterops.gather(np.full((1, 64), value, np.float32), np.zeros(1 << 17, int), 0)
"""


def test_a_fork_keeps_no_block_and_recycles_by_itself():
    run_python(
        PROGRAM
        + """
from scatterops._frameworks.recycling import RECYCLER
result = large(1)
large(2)
child = os.fork()
assert child or not RECYCLER.blocks
assert (large(3) == 3).all() and (result == 1).all()
deadline = time.monotonic() + 60
while RECYCLER.watcher.is_alive():
    assert time.monotonic() < deadline
    time.sleep(0.01)
assert not RECYCLER.blocks
assert not child or os.waitpid(child, 0)[1] == 0
"""
    )


def test_a_call_works_while_python_exits():
    late = "atexit.register(lambda: os._exit(0 if (large(2) == 2).all() and not RECYCLER.blocks else 1))\n"
    fails_otherwise = "atexit.register(os._exit, 1)\n"
    imports = "from scatterops._frameworks.recycling import RECYCLER\n"
    run_python(PROGRAM + fails_otherwise + late + imports + "large(1)")


def test_a_call_works_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    recycler = recycling.Recycler()
    monkeypatch.setattr("scatterops._frameworks.torch.allocation.RECYCLER", recycler)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert is_all(large(1), 1) and not recycler.blocks


def test_it_can_be_turned_off():
    check = "large(1); from scatterops._frameworks.recycling import RECYCLER; assert not RECYCLER.watcher"
    run_python("import os; os.environ['SCATTEROPS_RECYCLE'] = '0'" + PROGRAM + check)


def test_threads_never_share_a_block():
    run_python("""
        from concurrent.futures import ThreadPoolExecutor
        from tests.test_recycling import is_all, large, recycling
        recycling.POLL_SECONDS = 0
        def work(value):
            return all(is_all(large(value, library), value) for library in ("torch", "numpy") for _ in range(10))
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
    """)


def test_a_finaliser_on_the_watcher_holds_up_no_call():
    program = """
import threading, weakref
lock, is_waiting = threading.Lock(), threading.Event()
with lock:
    weakref.finalize(large(1).base, lambda: (is_waiting.set(), lock.acquire()))
    assert is_waiting.wait(60) and (large(2) == 2).all()
"""
    run_python(PROGRAM + program)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_watcher_that_dies_is_replaced(monkeypatch):
    large(1)
    monkeypatch.setattr(kept()[0], "is_in_use", lambda: 1 / 0)
    wait_until(lambda: not is_watching())
    large(2)
    wait_until(lambda: kept()[0].is_offered)


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_nothing_is_kept_under_a_limit_on_address_space(limit):
    check = "large(1); from scatterops._frameworks.recycling import RECYCLER; assert not RECYCLER.watcher"
    run_python(f"import resource; resource.setrlimit(resource.{limit}, (2**40, 2**40))" + PROGRAM + check)
