"""Differential fuzzing against the loops of `reference`, over function, shape, strides, type, library and device.

FUZZ_CASES sets the cases for each test and library; `make fuzz` runs over 100,000 in all.
"""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scatterops as so
from scatterops._kernels.cpu import compiler, occupancy, stacking, strips, tabulating, transposing

from . import reference
from .drawing import FLOATS, NUMBERS, REALS, SEEDS, Source
from .libraries import E4M3, E5M2, require

KINDS = st.sampled_from(range(8 + settings().max_examples // 100))


class Grouped:
    """The shapes and the index of a call of one family, as the reference and as scatterops take them."""

    def __init__(self, source, family):
        before, after, self.length = (
            source.axes(2 if source.kind.chance(0.4) else 0),
            source.kind.axes(source.kind.pick([1, 1, 2])),
            source.length(),
        )
        self.size = max(source.length() % 45, int(self.length > 0 and family != "csr"))
        self.dim, self.shape = len(before), (*before, self.length, *after)
        self.out_shape = (*before, self.size, *after)
        self.is_groups = source.kind.chance(0.3) and (family == "scatter" or not before)
        if self.is_groups or (family == "scatter" and source.chance(0.5)):
            own = (self.length,)
        else:
            axes = source.rng.integers(self.dim + 1, len(self.shape) + 1) if family == "scatter" else self.dim + 1
            own = tuple(1 if axis != self.dim and source.chance(0.4) else self.shape[axis] for axis in range(axes))
        if family == "csr":
            indptr = np.sort(source.rng.integers(0, self.length + 1, (*own[:-1], self.size + 1)))
            if source.chance(0.5):
                indptr[..., -1] = self.length
            self.end = indptr[..., -1].max(initial=0)
            self.keys, self.index = (
                reference.index_from_offsets(indptr, self.length),
                source.hold_index(indptr, self.length),
            )
            self.index = so.Groups.from_indptr(self.index) if self.is_groups else self.index
            return
        self.keys = source.keys(own, self.size)
        self.keys = np.sort(self.keys) if family == "coo" and not self.is_groups else self.keys
        self.index = source.hold_index(
            self.keys, self.size, self.shape[: len(own)] if len(own) > 1 and source.chance(0.4) else None
        )
        self.index = so.Groups(self.index, self.size) if self.is_groups else self.index


def check_reduction(library, kind, seed):
    source = Source(kind, seed, library)
    family, name = (
        source.kind.pick(["scatter", "scatter", "coo", "csr"]),
        source.kind.pick(["sum", "mean", "min", "max", "mul"]),
    )
    call, dtype = Grouped(source, family), source.dtype(NUMBERS if name in ("sum", "mean") else REALS)
    src, result_type = source.values(call.shape, dtype, name == "mul"), reference.result_type(dtype)
    start = source.values(call.out_shape, result_type, name == "mul") if source.has_out() else None
    options = {} if start is None else {"out": source.hold(start)}
    options |= {} if family == "csr" else {"dim_size": call.size}
    options |= {"dim": call.dim - len(call.shape) * source.pick([0, 1])} if family == "scatter" else {}
    prefix, suffix = ("scatter", "") if family == "scatter" else ("segment", f"_{family}")
    expected, args = reference.reduce(name, src, call.keys, call.dim, call.size, None if family == "csr" else start)
    if name in ("min", "max") and source.kind.chance(0.6):
        result, arg = getattr(so, f"{prefix}_{name}{suffix}")(source.hold(src), call.index, **options)
        np.testing.assert_array_equal(library.read(arg), args, strict=True)
    else:
        result = getattr(so, prefix + suffix)(source.hold(src), call.index, reduce=name, **options)
    assert result is options.get("out", result)
    reference.assert_matches(library.read(result), expected, result_type, 4 * max(call.length, 1) ** 0.5)


@given(KINDS, SEEDS)
def test_reductions(library, kind, seed):
    check_reduction(library, kind, seed)


@pytest.fixture
def takes_rare_paths(monkeypatch, tune):
    """Any call then counts as large, and as having very many groups and very long rows."""
    tune(compiler.tuning())
    monkeypatch.setattr(tabulating, "ITEMS_FOR_A_THREAD", 1)
    monkeypatch.setattr(occupancy, "FEWEST_GROUPS", 0)
    monkeypatch.setattr(occupancy, "_groups_to_repay_an_edge", lambda *_: 0)
    monkeypatch.setattr(stacking, "FEWEST_STACKS", 1)
    monkeypatch.setattr(strips, "STRIP", 5)
    monkeypatch.setattr(transposing, "SHORTEST_ROW", 1)
    monkeypatch.setattr(transposing, "FEWEST_BYTES", 1)


@given(KINDS, SEEDS)
def test_reductions_on_rare_paths(takes_rare_paths, kind, seed):
    check_reduction(require("numpy"), kind, seed)


def check_gather(library, kind, seed):
    source = Source(kind, seed, library)
    family = source.kind.pick(["scatter", "coo", "csr"])
    call, dtype = Grouped(source, family), source.dtype(NUMBERS)
    src, result_type = source.values(call.out_shape, dtype), reference.result_type(dtype)
    expected = reference.gather(src, call.keys, call.dim, call.length)
    options = {"dim": call.dim} if family == "scatter" else {}
    if source.has_out():
        options["out"] = source.hold(source.values(call.shape, result_type))
    elif family == "csr":
        expected = expected.take(range(call.end), call.dim)
    result = getattr(so, "gather" if family == "scatter" else f"gather_{family}")(
        source.hold(src), call.index, **options
    )
    reference.assert_matches(library.read(result), expected, result_type, magnitude=0)


@given(KINDS, SEEDS)
def test_gathers(library, kind, seed):
    check_gather(library, kind, seed)


def check_statistic(library, kind, seed):
    source = Source(kind, seed, library)
    name = source.kind.pick(["softmax", "log_softmax", "logsumexp", "var", "std", "quantile"])
    call, dtype = Grouped(source, "scatter"), source.dtype(FLOATS)
    src, result_type = source.values(call.shape, dtype), reference.result_type(dtype)
    options = {"q": source.pick([0, 0.5, 1, source.rng.random()])} if name == "quantile" else {}
    options |= {"unbiased": source.kind.chance(0.5)} if name in ("var", "std") else {}
    start = None
    if name in ("logsumexp", "var", "std") and source.has_out():
        start = abs(source.values(call.out_shape, result_type))
    if name.endswith("softmax"):
        expected = reference.log_softmax(src, call.keys, call.dim, call.size)
        expected = np.exp(expected) if name == "softmax" else expected
    else:
        expected, _ = reference.reduce(name, src, call.keys, call.dim, call.size, start, **options)
    options |= {} if start is None else {"out": source.hold(start)}
    result = getattr(so, f"scatter_{name}")(source.hold(src), call.index, dim=call.dim, dim_size=call.size, **options)
    reference.assert_matches(library.read(result), expected, result_type)


@given(KINDS, SEEDS)
def test_statistics(library, kind, seed):
    check_statistic(library, kind, seed)


@pytest.mark.parametrize("name", ["numpy", "torch", "numba", "torch_cuda", "cupy"])
@given(KINDS, SEEDS)
def test_replayed_calls(name, kind, seed):
    """The second call of a kind is planned, and the third replayed."""
    for check in [check_reduction, check_gather, check_statistic] * 3:
        check(require(name), kind, seed)


def promoted(a, b):
    a, b = reference.result_type(a), reference.result_type(b)
    return a if a == b else np.dtype(np.float64 if np.float64 in (a, b) else np.float32)


def check_message_passing(library, kind, seed, calls=1):
    source = Source(kind, seed, library)
    row, edges, dtype = source.kind.axes(source.kind.pick([1, 2, 2])), source.length(), source.dtype(FLOATS)
    sizes = [max(source.length() % 45, int(edges > 0)) for _ in range(2)]
    edge_index = np.stack([source.keys((edges,), size) for size in sizes])
    edge_index = edge_index[:, np.argsort(edge_index[1])] if source.chance(0.2) else edge_index
    graph = source.hold_index(edge_index, 45)
    graph = so.Graph(graph, sizes) if source.chance(0.6) else graph
    x, other_type = source.values((sizes[0], *row), dtype), source.kind.pick([dtype, source.dtype(FLOATS)])
    if source.kind.chance(0.3):
        other = source.values((sizes[1], *row), other_type)
        call = functools.partial(so.edge_dot, source.hold(x), source.hold(other), graph)
        expected = reference.edge_dot(x, other, edge_index)
    else:
        name = source.kind.pick(["sum", "mean", "min", "max"])
        other = (
            source.values((edges, *row[: source.kind.rng.integers(len(row) + 1)]), other_type)
            if source.kind.chance(0.75)
            else None
        )
        operands = source.hold(x), graph, None if other is None else source.hold(other)
        call = functools.partial(so.propagate, *operands, name, dim_size=sizes[1])
        expected = reference.propagate(x, edge_index, sizes[1], other, name)
    result_type = promoted(dtype, dtype if other is None else other_type)
    for _ in range(calls):
        reference.assert_matches(library.read(call()), expected, result_type, 50)


@given(KINDS, SEEDS)
def test_message_passing(library, kind, seed):
    check_message_passing(library, kind, seed)


@pytest.mark.parametrize("name", ["numpy", "torch", "numba", "torch_cuda", "cupy"])
@given(KINDS, SEEDS)
def test_replayed_message_passing(name, kind, seed):
    """The second call is planned."""
    check_message_passing(require(name), kind, seed, calls=4)


@given(KINDS, SEEDS)
def test_quantize(device, kind, seed):
    source = Source(kind, seed, device)
    code_type, per_row = source.kind.pick([E4M3, E5M2]), source.chance(0.5)
    x = source.values((source.length(), *source.kind.axes(2)), source.dtype(FLOATS[:4]))
    codes, scale = map(device.read, so.quantize(source.hold(x), code_type, per_row=per_row))
    wide, largest = x.astype(np.float64 if x.dtype == np.float64 else np.float32), 448 if code_type == E4M3 else 57344
    peak = np.where(np.isfinite(wide), abs(wide), 0).max(axis=tuple(range(per_row, x.ndim)), initial=0)
    np.testing.assert_array_equal(scale, np.where(peak > 0, peak / largest, 1).astype(np.float32), strict=True)
    expected = np.clip(wide / scale.reshape(scale.shape + (1,) * (x.ndim - scale.ndim)), -largest, largest)
    assert codes.dtype == code_type
    np.testing.assert_array_equal(codes.astype(float), expected.astype(np.float32).astype(code_type).astype(float))
