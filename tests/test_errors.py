"""Bad input gets a clear error, on every device, and harms nothing."""

import re

import numpy as np
import pytest

import scatterops as so

from .libraries import Stranger

X, ROWS = np.arange(4.0, dtype=np.float32), np.ones((4, 16), np.float32)
INDEX, EDGES = np.array([0, 1, 1, 2]), np.array([[0, 1], [1, 2]])


def index_with(value, dtype=np.int64):
    return np.array([0, 1, value, 2], dtype)


def for_bad_key(function, *arguments, **options):
    return [
        (function, [*arguments, index_with(value, dtype)], options, IndexError, f"index has {value} at position 2")
        for value, dtype in (
            (-1, np.int32),
            (3, np.int64),
            (2**50, np.int64),
            (-(2**63), np.int64),
            (2**64 - 1, np.uint64),
        )
    ]


ALONG_ROWS = {"dim": 0, "dim_size": 3}
BAD_VALUES = [
    *for_bad_key(so.scatter_sum, X, dim_size=3),
    *for_bad_key(so.scatter_max, X, dim_size=3),
    *for_bad_key(so.scatter_max, ROWS, **ALONG_ROWS),
    *for_bad_key(so.scatter_softmax, ROWS, **ALONG_ROWS),
    *for_bad_key(so.scatter_median, X, dim_size=3),
    *for_bad_key(so.scatter_sum, ROWS[:, :0], **ALONG_ROWS),
    *for_bad_key(so.gather, ROWS[:3], dim=0),
    *for_bad_key(so.Groups, dim_size=3),
    (so.scatter_sum, [X, np.array([-1, -2, -3, -4])], {}, IndexError, "index has -"),
    (so.scatter_sum, [X[:1], INDEX[:1]], {"dim_size": 0}, IndexError, "index has 0 at position 0, outside [0, 0)"),
    (
        so.scatter_sum,
        [X.reshape(2, 2), index_with(9).reshape(2, 2)],
        {"dim_size": 3},
        IndexError,
        "has 9 at position 2",
    ),
    (so.gather, [X[:0], INDEX[:1]], {}, IndexError, "index has 0 at position 0"),
    (so.segment_coo, [ROWS, np.array([-1, 0, 1, 2])], {"dim_size": 3}, IndexError, "index has -1 at position 0"),
    (so.segment_coo, [ROWS, np.array([0, 0, 1, 7])], {"dim_size": 3}, IndexError, "index has 7 at position 3"),
    (
        so.segment_coo,
        [ROWS, np.array([0, 2, 1, 2])],
        {},
        ValueError,
        "has 1 at position 2, after 2; scatter takes any order",
    ),
    (so.segment_coo, [X.reshape(2, 2), np.array([[0, 1], [1, 0]])], {}, ValueError, "has 0 at position 3, after 1"),
    (so.segment_csr, [ROWS, np.array([0, 2, 5])], {}, IndexError, "indptr has 5 at position 2, outside [0, 4]"),
    (so.segment_csr, [ROWS, np.array([0, 2, 2**63 - 1])], {}, IndexError, f"indptr has {2**63 - 1} at position 2"),
    (so.segment_csr, [ROWS, np.array([-1, 2, 4])], {}, IndexError, "indptr has -1 at position 0"),
    (so.segment_csr, [ROWS, np.array([9])], {}, IndexError, "indptr has 9 at position 0"),
    (
        so.segment_csr,
        [ROWS, np.array([0, 3, 2, 4])],
        {},
        ValueError,
        "indptr must not fall, but has 2 at position 2, after 3",
    ),
    (so.segment_csr, [X.reshape(2, 2), np.array([[0, 2], [0, 3]])], {}, IndexError, "indptr has 3 at position 3"),
    (so.gather_csr, [X[:3], np.array([0, 3, 2, 4])], {}, ValueError, "has 2 at position 2"),
    (so.Groups.from_indptr, [np.array([0, 3, 2])], {}, ValueError, "has 2 at position 2"),
    (so.propagate, [ROWS, np.array([[0, 4], [1, 2]])], {}, IndexError, "edge_index has source 4 at position 1"),
    (so.propagate, [ROWS, np.array([[0, 1], [-1, 2]])], {}, IndexError, "edge_index has target -1 at position 0"),
    (so.edge_dot, [ROWS, ROWS[:2], EDGES], {}, IndexError, "edge_index has target 2 at position 1, outside [0, 2)"),
]


def test_bad_indices_and_offsets(device):
    for function, arguments, options, error, message in BAD_VALUES:
        with pytest.raises(error, match=re.escape(message)):
            function(*map(device.make, arguments), **options)
            so.synchronize()
        assert device.read(so.scatter_sum(device.make(X), device.make(INDEX))).tolist() == [0, 3, 3]


@pytest.mark.parametrize("seed", range(3))
def test_wild_indices_and_offsets_of_many_chunks_touch_nothing_else(device, seed):
    """The emulator checks every access; on the CPU the error comes before any."""
    rng = np.random.default_rng(seed)
    wild = rng.integers(*[(-50, 3050), (0, 3000), (-(2**63), 2**63)][seed], 3000)
    src, keys = device.make(np.ones((3000, 16), np.float32)), device.make(wild)
    calls = [
        lambda: so.segment_max_csr(src, keys),
        lambda: so.segment_max_coo(src, keys, dim_size=2000),
        lambda: so.scatter_max(src, keys, 0, dim_size=2000),
        lambda: so.scatter_median(src, so.Groups.from_indptr(keys), 0),
        lambda: so.gather_csr(src[:2999], keys, device.make(np.ones((3000, 16), np.float32))),
    ]
    for call in calls:
        with pytest.raises((IndexError, ValueError), match="at position"):
            call()
            so.synchronize()


@pytest.mark.parametrize("bad", [-1, -(2**63), 0, 100, 2**63 - 1])
def test_one_bad_entry_is_found_at_every_position(bad):
    """Vectors screen an index, and the ends of their runs are read apart."""
    for length in (9, 16, 17, 26):
        src = np.ones(length, np.float32)
        for position in range(1 if bad == 0 else 0, length):
            entries = np.arange(1, length + 1)
            entries[position] = bad
            with pytest.raises((IndexError, ValueError), match=f"has {bad} at position {position},"):
                so.segment_coo(src, entries, dim_size=30)
            with pytest.raises((IndexError, ValueError), match=f"has {bad} at position {position},"):
                so.segment_csr(src, entries)
            if bad:
                with pytest.raises(IndexError, match=f"has {bad} at position {position},"):
                    so.gather(np.ones(30), entries)


def test_a_bad_entry_in_a_later_row_of_an_index_is_named():
    index, out = np.zeros((3, 1, 20_000), int), np.full((3, 2, 5), 7.0)
    index[2, 0, 11] = 5
    for call in (lambda: so.scatter(np.ones((3, 2, 20_000)), index, out=out), lambda: so.gather(out, index, 2)):
        with pytest.raises(IndexError, match=r"has 5 at position 40011, outside \[0, 5\)"):
            call()
    assert (out == 7).all()


def test_cuda_skips_a_bad_edge_and_a_later_call_raises(gpu):
    x, index = gpu.make(X), gpu.make(index_with(7))
    assert gpu.read(so.scatter_sum(x, index, dim_size=3)).tolist() == [0, 1, 3]
    with pytest.raises(IndexError, match="has 7 at position 2"):
        so.gather(x, gpu.make(INDEX))
    so.synchronize()


@pytest.mark.parametrize("width", [1, 16, 64])
def test_a_refused_call_leaves_out_as_it_was_and_names_the_first_fault(width):
    src, index = np.ones((200_000, width), np.float32), np.arange(200_000) // 200
    index[[90_000, 199_999]] = 1000
    indptr = np.arange(1001) * 200 + (np.arange(1001) == 1000)
    calls = [
        (lambda out: so.scatter(src, index, 0, out), 1000, 90_000),
        (lambda out: so.segment_coo(src, index, out), 1000, 90_000),
        (lambda out: so.segment_csr(src, indptr, out), 1000, 1000),
        (lambda out: so.gather(src[:1000], index, 0, out), 200_000, 90_000),
    ]
    for call, length, position in calls:
        out = np.full((length, width), 7, np.float32)
        with pytest.raises(IndexError, match=f"at position {position},"):
            call(out)
        assert (out == 7).all()


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_gather_by_rows_of_keys_names_the_first_fault_with_and_without_out(repeats):
    src, index = np.ones((8, repeats, 1000), np.float32), np.arange(8 * 20_000).reshape(8, 1, -1) % 1000
    index[5, 0, 19_999], index[6, 0, 0] = -1, 2**40
    out = np.full((8, repeats, 20_000), 7, np.float32)
    for given in (None, out):
        with pytest.raises(IndexError, match="has -1 at position 119999,"):
            so.gather(src, index, 2, given)
    assert (out == 7).all()


def read_only(array):
    return np.broadcast_to(array, array.shape)


GROUPS, GRAPH = so.Groups(INDEX), so.Graph(EDGES, 4)
# An older NumPy refuses to export a read-only array at all.
READ_ONLY_EXPORT = (
    (ValueError, "out is read-only") if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else (BufferError, "readonly")
)
BAD_ARGUMENTS = [
    (lambda: so.scatter(X, INDEX, reduce="median"), ValueError, "reduce must be one of"),
    (lambda: so.scatter(X, INDEX[:3]), ValueError, "index of shape (3,) does not broadcast to src of shape (4,)"),
    (lambda: so.scatter(X, INDEX[None]), ValueError, "does not broadcast"),
    (lambda: so.scatter(X, np.array(0)), ValueError, "does not broadcast"),
    (lambda: so.segment_csr(ROWS, np.zeros((3, 2), int)), ValueError, "indptr of shape (3, 2)"),
    (lambda: so.scatter(X, INDEX, dim=1), IndexError, "dim 1 is out of range"),
    (lambda: so.scatter(X, INDEX, dim=0.0), TypeError, "dim must be an integer"),
    (lambda: so.scatter(X, INDEX, dim=None), TypeError, "dim must be an integer"),
    (lambda: so.scatter(X, INDEX, dim_size=-1), ValueError, "dim_size must not be negative"),
    (lambda: so.scatter(X, INDEX, dim_size=3.0), TypeError, "dim_size must be an integer"),
    (lambda: so.scatter(X, X), TypeError, "index must hold integers, not float32"),
    (lambda: so.scatter(X, INDEX > 0), TypeError, "index must hold integers, not bool"),
    (lambda: so.scatter(X, [0, 1, 1, 2]), TypeError, "index must be an array"),
    (lambda: so.scatter(np.ma.masked_less(X, 1), INDEX), TypeError, "masked array"),
    (lambda: so.scatter(X.astype(str), INDEX), TypeError, "src has the unsupported type"),
    (lambda: so.scatter_max(X * 1j, INDEX), TypeError, "sums and means"),
    (lambda: so.scatter_softmax(INDEX, INDEX), TypeError, "must hold floats"),
    (lambda: so.scatter_var(INDEX, INDEX), TypeError, "must hold floats"),
    (lambda: so.scatter_median(INDEX, INDEX), TypeError, "must hold floats"),
    (lambda: so.scatter_quantile(X, INDEX, 1.5), ValueError, "q must be in [0, 1]"),
    (lambda: so.scatter_quantile(X, INDEX, np.nan), ValueError, "q must be in [0, 1]"),
    (lambda: so.scatter_quantile(X, INDEX, [0.1, 0.2]), TypeError, "q must be a scalar"),
    (lambda: so.scatter(X, INDEX, out=np.zeros(3)), TypeError, "out has type float64"),
    (lambda: so.scatter(ROWS, INDEX, 0, ROWS[:, :3].copy()), ValueError, "out of shape (4, 3)"),
    (lambda: so.scatter(X, INDEX, out=read_only(X.copy())), ValueError, "out is read-only"),
    (lambda: so.scatter(X, INDEX, out=Stranger(read_only(X.copy()), 0)), *READ_ONLY_EXPORT),
    (lambda: so.scatter(X, INDEX, out=X[1:]), ValueError, "out overlaps src"),
    (lambda: so.scatter(INDEX.copy(), INDEX, out=INDEX), ValueError, "out overlaps index"),
    (
        lambda: so.scatter(X, INDEX, out=np.lib.stride_tricks.as_strided(X.copy(), (3,), (0,))),
        ValueError,
        "overlaps itself",
    ),
    (lambda: so.segment_csr(X, INDEX, X.copy()), ValueError, "the length of out is 4, but indptr has 3"),
    (lambda: so.gather_csr(X, INDEX), ValueError, "the length of src is 4, but indptr has 3"),
    (lambda: so.gather(X, INDEX, out=X[:2].copy()), ValueError, "the length of out is 2"),
    (lambda: so.scatter(X, GROUPS, dim_size=5), ValueError, "dim_size is 5, but the Groups has 3"),
    (lambda: so.scatter(X, GROUPS, out=X.copy()), ValueError, "the length of out is 4, but the Groups has 3"),
    (lambda: so.scatter(X[:3], GROUPS), ValueError, "the length of src is 3"),
    (lambda: so.scatter(X, so.Groups.from_indptr(np.array([0, 5]))), IndexError, "indptr has 5"),
    (lambda: so.Groups(EDGES), ValueError, "must have one axis"),
    (lambda: GROUPS.to("tpu"), ValueError, "device must be"),
    (lambda: so.Graph(INDEX, 3), ValueError, "must have shape (2, E)"),
    (lambda: so.Graph(EDGES, (3, 3, 3)), ValueError, "num_nodes must be"),
    (lambda: so.propagate(X[:3], GRAPH), ValueError, "the length of x is 3"),
    (lambda: so.propagate(X, GRAPH, dim_size=5), ValueError, "dim_size is 5"),
    (lambda: so.propagate(X, GRAPH, reduce="mul"), ValueError, "reduce must be one of"),
    (lambda: so.propagate(ROWS, GRAPH, X), ValueError, "weight of shape (4,)"),
    (lambda: so.propagate(ROWS, GRAPH, ROWS[:2, :3]), ValueError, "weight of shape (2, 3)"),
    (lambda: so.propagate(ROWS, GRAPH, scale=X[:2]), ValueError, "scale must be a scalar or have shape (4,)"),
    (lambda: so.edge_dot(ROWS, ROWS[:, :3], GRAPH), ValueError, "unlike rows"),
    (lambda: so.quantize(X, np.float16), TypeError, "dtype must be float8"),
    (lambda: so.from_sparse(ROWS), TypeError, "must be a sparse matrix"),
    (lambda: so.scatter(X, index_with(2**50)), MemoryError, "allocate"),
    (lambda: so.scatter(X, index_with(2**63 - 1)), MemoryError, "allocate"),
    (lambda: so.scatter_softmax(X, INDEX, dim_size=2**70), MemoryError, "allocate"),
    (lambda: so.Groups(index_with(2**63 - 1)), MemoryError, "allocate"),
    (lambda: so.Graph(EDGES, 2**63), MemoryError, "allocate"),
    (lambda: so.propagate(X, EDGES, dim_size=-1), ValueError, "dim_size must not be negative"),
    (lambda: so.Groups(index_with(2**50)), MemoryError, "allocate"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_ARGUMENTS, ids=[message for *_, message in BAD_ARGUMENTS])
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_devices_that_disagree(gpu):
    with pytest.raises(ValueError, match="index is on cpu, but src is on cuda:0"):
        so.scatter(gpu.make(X), INDEX)
    with pytest.raises(ValueError, match="out is on cuda:0, but src is on cpu"):
        so.scatter(X, INDEX, out=gpu.make(X))
    with pytest.raises(ValueError, match="graph is on cpu, but x is on cuda:0"):
        so.propagate(gpu.make(X), GRAPH)
    with pytest.raises(ValueError, match="there is no device cuda:99"):
        GROUPS.to("cuda:99")


def test_to_takes_a_device_and_never_a_type():
    torch = pytest.importorskip("torch")
    for prepared in (so.Groups(torch.tensor(INDEX)), so.Graph(torch.tensor(EDGES), 4)):
        for wrong in (torch.int8, torch.zeros(1)):
            with pytest.raises(TypeError):
                prepared.to(wrong)


def test_interleaved_views_do_not_count_as_overlapping():
    both = np.ones((4, 2), np.float32)
    so.scatter_sum(both[:, 0], INDEX, out=both[:, 1])
    assert both[:, 1].tolist() == [2, 3, 2, 1]


def test_adjacent_views_overlap_only_if_they_share_an_item():
    both = np.ones(8, np.float32)
    for src, out in ((both[:4], both[3:]), (both[4:], both[:5])):
        with pytest.raises(ValueError, match="out overlaps src"):
            so.scatter_sum(src, INDEX, out=out)
    so.scatter_sum(both[:0], INDEX[:0], out=both), so.scatter_sum(both[2:][:0], INDEX[:0], out=both)
    assert so.scatter_sum(both[:4], INDEX, out=both[4:]).tolist() == [2, 3, 2, 1]
    assert so.scatter_sum(both[4:], INDEX, out=both[:4]).sum() == 12
