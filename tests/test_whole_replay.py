"""A replayed call skips the checks and the views of its arrays, yet must refuse and read all that they would."""

import tracemalloc
import weakref

import numpy as np
import pytest

import scatterops as so
from scatterops import _calls, _replaying, _statistics
from scatterops._calls import Call
from scatterops._frameworks.numpy import NUMPY, NumPy
from scatterops._frameworks.stand_ins import Recording
from scatterops._kernels.buffers import HOST, Buffer
from scatterops._kernels.cpu import launching
from scatterops._kernels.cpu.compiler import Compiled
from scatterops._primitives.folding import ANY_ORDER, OFFSETS, SORTED, STABLE

from .paths import calls_to, numbers
from .specialisations import TUNINGS, stop_replaying

INDEX = np.array([0, 0, 1, 1, 3, 3])


@pytest.fixture
def checked(monkeypatch):
    """The calls that are not replayed."""
    return calls_to(monkeypatch, Call, "__init__")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def plan(checked, call):
    call(), call()
    checked.clear()
    result = call()
    assert not checked
    return result


def outcome(call):
    try:
        return np.asarray(call()).tolist()
    except (TypeError, ValueError, IndexError, MemoryError) as error:
        return type(error), str(error)


def read_only(array):
    array.flags.writeable = False
    return array


def overlapping():
    memory = numbers(9, 2)
    return {"src": memory[:6], "out": memory[5:]}


CHANGES = {
    "a shorter index": lambda: {"index": INDEX[:5]},
    "an index of one entry": lambda: {"index": INDEX[:1]},
    "a float index": lambda: {"index": INDEX.astype(float)},
    "no index": lambda: {"index": None},
    "a negative entry": lambda: {"index": INDEX - 1},
    "only negative entries": lambda: {"index": INDEX - 9},
    "a huge entry": lambda: {"index": INDEX << 58},
    "an index of the other byte order": lambda: {"index": INDEX.astype(INDEX.dtype.newbyteorder())},
    "a reversed index": lambda: {"index": INDEX[::-1]},
    "a masked src": lambda: {"src": np.ma.masked_array(numbers(6, 2))},
    "no edges": lambda: {"src": numbers(0, 2), "index": INDEX[:0]},
    "a float dim": lambda: {"dim": 0.0},
    "a dim out of range": lambda: {"dim": 2},
    "a float size": lambda: {"dim_size": 4.0},
    "a negative size": lambda: {"dim_size": -1},
    "a small size": lambda: {"dim_size": 3},
    "a huge size": lambda: {"dim_size": 2**56},
    "a NumPy size": lambda: {"dim_size": np.int32(7)},
    "a Groups of another size": lambda: {"index": so.Groups(INDEX, 9)},
    "a Groups of another length": lambda: {"index": so.Groups(INDEX[:5], 4)},
    "a read-only out": lambda: {"out": read_only(numbers(4, 2))},
    "a short out": lambda: {"out": numbers(3, 2)},
    "an out over src": overlapping,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_gives_way_to_other_arguments(checked, monkeypatch, change):
    def call(usual, changes):
        return so.scatter_sum(**{"src": numbers(6, 2), "index": INDEX, "dim": 0} | usual() | changes)

    groups = so.Groups(INDEX, 4)
    usuals = [dict, lambda: {"dim_size": 4}, lambda: {"out": numbers(4, 2)}, lambda: {"index": groups, "dim_size": 4}]
    for usual in usuals:
        plan(checked, lambda usual=usual: call(usual, {}))
    calls = [lambda usual=usual: call(usual, CHANGES[change]()) for usual in usuals] * 3
    found = list(map(outcome, calls))
    stop_replaying(monkeypatch)
    assert found == list(map(outcome, calls))


def test_tensors_whose_memory_does_not_hold_their_values(checked, torch):
    index, src = torch.tensor(INDEX), torch.from_numpy(numbers(6, 2))
    pairs = torch.view_as_complex(src)
    total, complex_total = (plan(checked, lambda x=x: so.scatter_sum(x, index, 0)) for x in (src, pairs))
    assert so.scatter_sum(src._neg_view(), index, 0).equal(-total)
    assert so.scatter_sum(pairs.conj(), index, 0).equal(complex_total.conj())
    assert not so.scatter_sum(torch._efficientzerotensor(6, 2), index, 0).any()
    assert so.scatter_sum(src.to("meta"), index.to("meta"), 0, dim_size=4).is_meta
    freed = torch.ones(7, 2)[1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        so.scatter_sum(freed, index, 0)
    for odd in (src.to_sparse(), torch.nested.nested_tensor([src, src])):
        with pytest.raises(TypeError, match="sparse or nested"):
            so.scatter_sum(odd, index, 0)


def test_a_plan_gives_way_to_autograd_and_transforms(checked, monkeypatch, torch):
    index, src = torch.tensor(INDEX), torch.from_numpy(numbers(6, 2))

    def total(x):
        return so.scatter_sum(x, index, 0, dim_size=4)

    expected, leaf = plan(checked, lambda: total(src)), src.clone().requires_grad_()
    assert plan(checked, lambda: total(leaf)).requires_grad and not total(src).requires_grad
    with torch.no_grad():
        assert not total(leaf).requires_grad
    with torch.autograd.forward_ad.dual_level():
        dual = total(torch.autograd.forward_ad.make_dual(src, src))
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent.equal(expected)
    assert torch.vmap(total)(torch.stack([src, src]))[1].equal(expected)
    assert "scatterops" in torch.fx.experimental.proxy_tensor.make_fx(total)(src).code
    monkeypatch.undo()  # Dynamo cannot follow the count.
    assert torch.compile(total, backend="eager", fullgraph=True)(src).equal(expected)


def test_autograd_learns_of_a_replayed_write(checked, torch):
    index, src, out = torch.tensor(INDEX), torch.ones(6), torch.zeros(4)
    assert plan(checked, lambda: so.scatter_sum(src, index, out=out)) is out
    product = torch.ones(4, requires_grad=True) * out
    so.scatter_sum(src, index, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("row", [(), (24,)])
def test_gradients_hold_at_every_length(checked, monkeypatch, torch, row):
    def results_at(edges, nodes):
        index = torch.from_numpy(np.random.default_rng(edges).integers(0, nodes, edges))
        src, x = (torch.from_numpy(numbers(length, *row)).requires_grad_() for length in (edges, nodes))
        groups, found = so.Groups(index, nodes), []
        for result, leaf in [
            (so.scatter(src, index, 0, reduce="max"), src),
            (so.scatter_min(src, groups, 0)[0], src),
            (so.scatter_softmax(src, index, 0, nodes), src),
            (so.scatter_std(src, groups, 0), src),
            (so.scatter_median(src, groups, 0), src),
            (so.segment_mean_coo(src, index.sort().values), src),
            (so.gather(x, index, 0), x),
        ]:
            found += result, *torch.autograd.grad(result, leaf, result.detach())
        return [tensor.detach().numpy().tobytes() for tensor in found]

    lengths = [(5, 3), (7, 2), (9, 4), (300, 9), (40_000, 500), (50_000, 700), (45_000, 600)] * 2
    replayed = [results_at(*pair) for pair in lengths]
    checked.clear()
    results_at(*lengths[0]), results_at(*lengths[-1])
    assert not checked
    stop_replaying(monkeypatch)
    assert replayed == [results_at(*pair) for pair in lengths]


OUTS = {
    "a constant": lambda start: start.detach().clone(),
    "a result": lambda start: start * 2,
    "a view of a result": lambda start: (start * 2)[:],
}


@pytest.mark.parametrize("make_out", OUTS.values(), ids=OUTS)
def test_gradients_pass_through_an_out(checked, monkeypatch, torch, make_out):
    def results_at(edges, nodes):
        index = torch.from_numpy(np.random.default_rng(edges).integers(0, nodes, edges))
        src, x = (torch.from_numpy(numbers(length, 3)).requires_grad_() for length in (edges, nodes))
        found = []
        for start, call in [
            (x, lambda out: so.scatter_sum(src, index, 0, out)),
            (x, lambda out: so.scatter_max(src, index, 0, out)[0]),
            (x, lambda out: so.scatter_mul(src, index, 0, out)),
            (src, lambda out: so.gather(x, index, 0, out)),
        ]:
            out = make_out(start)
            assert call(out) is out
            found += out, *torch.autograd.grad(out, (src, x), start.detach(), materialize_grads=True)
        return [tensor.detach().numpy().tobytes() for tensor in found]

    lengths = [(5, 3), (7, 2), (9, 4), (300, 20_000), (200, 30_000)] * 2
    replayed = [results_at(*pair) for pair in lengths]
    checked.clear()
    results_at(*lengths[0]), results_at(*lengths[-1])
    assert not checked
    stop_replaying(monkeypatch)
    assert replayed == [results_at(*pair) for pair in lengths]


def test_an_out_is_refused_as_autograd_would(checked, torch):
    index, src = torch.tensor(INDEX), torch.ones(6, requires_grad=True)
    plan(checked, lambda: so.scatter_sum(src, index, out=torch.zeros(4, requires_grad=True).clone()))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        so.scatter_sum(src, index, out=(leaf := torch.zeros(4, requires_grad=True)))
    saved = (3 * leaf).exp()
    with pytest.raises(IndexError):
        so.scatter_sum(src, index + 1, out=saved)
    assert not checked and not leaf.any() and torch.autograd.grad(saved.sum(), leaf, retain_graph=True)[0].sum() == 12
    total = saved.sum()
    so.scatter_sum(src, index, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_the_copy_of_a_strided_index_is_freed_before_the_reduction(checked):
    src, index = np.ones((50_000, 4), np.float32), (np.arange(200_000) % 10).reshape(4, -1).T

    def peak(dim_size):
        plan(checked, lambda: so.scatter_sum(src, index, 0, dim_size=dim_size))
        tracemalloc.start()
        assert so.scatter_sum(src, index, 0, dim_size=dim_size).sum() == src.size
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(None) < peak(10) + index.nbytes // 10


def test_scratch_is_freed_before_autograd_saves_the_result(checked, monkeypatch, torch):
    from scatterops._frameworks.torch import internals

    made, alive, empty = weakref.WeakValueDictionary(), [], internals.empty_on_cpu
    monkeypatch.setattr(internals, "empty_on_cpu", lambda *call: made.setdefault(object(), empty(*call)))
    src, index = torch.ones(20_000, 8, requires_grad=True), torch.arange(20_000) * 7 % 5000
    with torch.autograd.graph.saved_tensors_hooks(lambda _: alive.append(len(made)), lambda _: None):
        plan(checked, lambda: so.scatter_softmax(src, index, 0, 5000))
    assert alive[0] == alive[-1] == 1


@pytest.mark.parametrize("width", [1, 64, 256])
def test_large_calls_are_replayed_too(checked, width):
    edges = (40 << 20) // (4 * width)
    src, index = np.ones((edges, width), np.float32), np.arange(edges) * 7919 % (edges // 8)
    indptr = np.arange(0, edges + 1, 8)
    total = plan(checked, lambda: so.scatter_sum(src, index, 0))
    assert (total == 8).all() and (plan(checked, lambda: so.segment_csr(src, indptr)) == 8).all()
    assert (plan(checked, lambda: so.gather_csr(total, indptr)) == 8).all()


@pytest.mark.parametrize("tuning", TUNINGS.values(), ids=TUNINGS)
def test_calls_of_any_size_can_be_planned(monkeypatch, tune, tuning):
    """Nothing is compiled or run, so the arrays need no memory."""
    tune(tuning)
    monkeypatch.setattr(launching, "compiled", lambda *_: Compiled(None, 0, None))
    monkeypatch.setattr(NumPy, "view", lambda _, array: array)
    rng = np.random.default_rng(0)
    monkeypatch.setattr(launching.Launcher, "ascends", lambda *_: bool(rng.integers(2)))
    for _ in range(200):
        edges, groups = (int(2 ** rng.uniform(0, 33)) for _ in range(2))
        before = [(), (), (3,), (64,)][rng.integers(4)]
        after = [(), (2,), (8,), (24,), (64,), (256,), (5000,)][rng.integers(7)]
        format = ["float32", "float64", "bfloat16"][rng.integers(3)]
        shapes = (*before, edges, *after), (*before, groups, *after)
        src, result = (Buffer(at << 58, shape, None, format, HOST, None) for at, shape in enumerate(shapes, 1))
        kind, out = [ANY_ORDER, STABLE, SORTED, OFFSETS][rng.integers(4)], result if rng.integers(2) else None
        own = (*before[: rng.integers(2)], groups + 1 if kind == OFFSETS else edges)
        index, reduce = Buffer(3 << 58, own, None, "int64", HOST, None), str(rng.choice(["sum", "mean", "max", "var"]))
        for function, arrays, size, options in [
            (_calls.reduced, (src, out), groups, (kind, reduce)),
            (_calls.extremes, (src, out), groups, (kind, "min")),
            (_calls.gathered, (result, src), None, (kind,)),
            (_statistics._softmax, (src, None), groups, ("softmax",)),
            (_statistics._quantile, (src, None), groups, (0.5,)),
        ]:
            if kind != OFFSETS or kind in options:
                call = (
                    function.__wrapped__,
                    Recording(NUMPY, NUMPY.open(None, HOST), None),
                    (*arrays, index),
                    index,
                    size,
                    len(before),
                    *options,
                )
                assert callable(_replaying._plan(*call))


def test_contiguous_buffers_overlap_where_their_bytes_do():
    spans = [(start, size) for start in range(4) for size in range(4)]
    for start, size in spans:
        for other, length in spans:
            first, second = (Buffer(at, (n,), None, "uint8", HOST, None) for at, n in [(start, size), (other, length)])
            assert first.overlaps(second) == bool({*range(start, start + size)} & {*range(other, other + length)})
