"""Differential fuzzing, gradients included, at the sizes where the CPU changes its path: up to millions of edges.

Values are eighths, so sums are exact and one lost edge shows. Each case draws a tuning too, and must give the same bits
on any number of threads, when it is replayed, and with the paths for inputs beyond the cache.
It runs a tenth of FUZZ_CASES.
"""

import functools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scatterops as so
from scatterops._kernels import replay
from scatterops._kernels.cpu import bundles, device, dots, launching, locality, panels, riding, threads

from . import reference
from .drawing import FLOATS, SEEDS, Source
from .graphs import offsets_of
from .libraries import BFLOAT16, require
from .specialisations import TUNINGS, stop_replaying

torch = pytest.importorskip("torch")

from . import torch_reference  # noqa: E402

CASES = max(settings().max_examples // 10, 10)
KINDS = st.sampled_from(range(8 + CASES // 4))
MOST_NUMBERS = 1 << (24 if "FUZZ_CASES" in os.environ else 21)
WIDTHS = [1, 1, 1, 2, 3, 4, 5, 8, 8, 12, 16, 24, 32, 48, 64, 100, 128, 256, 300]


class Large(Source):
    def __init__(self, kind, seed):
        super().__init__(kind, seed, require("torch"))
        self.tuning = self.kind.pick(list(TUNINGS.values()))
        self.format = self.kind.pick([FLOATS[0], BFLOAT16, *FLOATS[:4]])

    def between(self, low, high):
        """Every power of two is as likely."""
        return max(int(np.exp(self.rng.uniform(np.log(min(low, high)), np.log(high)))), 1)

    def lengths(self, row):
        """Of the edges and of the groups."""
        most = MOST_NUMBERS // row
        edges = self.between(most // self.pick([8, 2048]) + 1, most)
        fewest_groups, most_groups = self.pick([(1, 300), (edges / 40, edges), (edges / 40, edges), (edges, most)])
        return edges, self.between(fewest_groups, min(most_groups, most))

    def index(self, edges, size, ascends=False):
        uniform, runs = self.rng.integers(0, size, edges), np.arange(edges) * size // edges
        keys = self.pick([
            lambda: uniform,
            lambda: self.rng.permutation(size)[(size * self.rng.random(edges) ** 5).astype(int)],
            lambda: np.where(self.rng.random(edges) < 0.5, uniform[0], uniform),
            lambda: self.rng.choice(uniform[: size // 50 + 1], edges),
            lambda: runs,
            lambda: (runs + uniform % 20) % size,
        ])()  # fmt: skip
        if ascends or self.chance(0.3):
            keys = np.sort(keys)
        if not ascends and self.chance(0.3):  # One stray edge, which no sample finds.
            keys[self.rng.integers(edges)] = uniform[-1]
        return keys

    def eighths(self, shape, name="sum"):
        if name == "mul":
            return np.where(self.rng.random(shape) < 1e-4, 0, self.rng.choice([-1, 1], shape)).astype(self.format)
        values = self.rng.integers(-24, 25, shape) / 8
        if name in ("min", "max") and self.chance(0.3):
            values[self.rng.random(shape) < 1e-3] = self.pick([np.nan, np.inf, -np.inf])
        return values.astype(self.format)

    def _outcomes(self, call, arrays, upstream):
        """The result and the gradients, on several teams. The second call of a kind is planned."""
        held = [self.hold(array).requires_grad_(upstream is not None) for array in arrays]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(replay, "plans_for", plans_with(self.tuning))
            for module in (device, launching):
                patch.setattr(module, "tuning", lambda: self.tuning)
            for count, is_shrunk in [(2, False), (1, False), (5, False), (2, False), (2, True)]:
                if is_shrunk:
                    shrink_the_cache(patch, arrays[0].nbytes // 2)
                patch.setattr(threads, "thread_count", lambda count=count: count)
                result = call(*held)
                gradients = () if upstream is None else torch.autograd.grad(result, held, upstream)
                yield [self.library.read(part) for part in (result, *gradients)]

    def compare(self, call, oracle, arrays, is_differentiable=True, magnitude=1):
        wide = [torch.tensor(array.astype(float), requires_grad=True) for array in arrays]
        expected, upstream = [oracle(*wide)], None
        if is_differentiable and self.kind.chance(0.6):
            upstream = self.hold(self.eighths(expected[0].shape))
            expected += torch.autograd.grad(expected[0], wide, upstream.double())
        first, *others = self._outcomes(call, arrays, upstream)
        for number, (actual, wanted) in enumerate(zip(first, expected, strict=True)):
            dtype = self.format if wanted.is_floating_point() else np.dtype(np.int64)
            reference.assert_matches(actual, wanted.detach().numpy(), dtype, magnitude)
            for other in others:
                np.testing.assert_array_equal(other[number].astype(float), actual.astype(float))


def shrink_the_cache(patch, size):
    """Few cases would otherwise be large enough for panels, blocks, braids or slabs."""
    stop_replaying(patch)
    for module, name, value in [
        (locality, "LARGE", 0),
        (locality, "CROWDED", 0),
        (panels, "BEYOND_CACHE", size),
        (dots, "NEAR_CACHE", size // 32),
        (dots, "BLOCK_SIZES", [(size // 2, 1)]),
        (riding, "BEYOND_CACHE", 0),
        (bundles, "BEYOND_CACHE", 0),
        (bundles, "TASKS_FOR_A_THREAD", 0),
    ]:
        patch.setattr(module, name, value)


@functools.cache
def plans_with(tuning):
    """They outlive a case, so that later ones meet plans for other lengths."""
    return functools.cache(lambda *kind: replay.Plans())


class Grouped:
    """Batches x edges x features, by an index of any family."""

    def __init__(self, source, family):
        batches, width = source.kind.pick([1, 1, 1, 2, 9, 32]), source.kind.pick(WIDTHS)
        self.edges, self.size = source.lengths(batches * width)
        self.shape, self.out_shape = (batches, self.edges, width), (batches, self.size, width)
        is_groups = family == "scatter" and source.kind.chance(0.3)
        rows = batches if not is_groups and source.kind.chance(0.3) else 1
        keys = np.stack([source.index(self.edges, self.size, family != "scatter") for _ in range(rows)])
        self.keys = torch.tensor(keys)[..., None].expand(self.shape)
        if family == "csr":
            self.index = source.hold_index(np.stack([offsets_of(row, self.size) for row in keys]), self.edges)
        else:
            self.index = source.hold_index(keys[0] if rows == 1 and family == "scatter" else keys, self.size)
        self.index = so.Groups(self.index, self.size) if is_groups else self.index
        self.options = {"dim": 1} if family == "scatter" else {}
        self.size_options = self.options | ({} if family == "csr" else {"dim_size": self.size})


@settings(max_examples=CASES)
@given(KINDS, SEEDS)
def test_reductions(kind, seed):
    source = Large(kind, seed)
    family = source.kind.pick(["scatter", "scatter", "scatter", "coo", "csr"])
    name = source.kind.pick(["sum", "sum", "mean", "min", "max", "mul"])
    call, (prefix, suffix) = (
        Grouped(source, family),
        ("scatter", "") if family == "scatter" else ("segment", f"_{family}"),
    )
    arrays = [source.eighths(call.shape, name)]
    if name in ("min", "max") and source.kind.chance(0.3):
        extreme = getattr(so, f"{prefix}_{name}{suffix}")
        source.compare(
            lambda src: extreme(src, call.index, **call.size_options)[1],
            lambda src: torch_reference.arg(name, src, call.keys, call.size),
            arrays,
            is_differentiable=False,
        )
        return
    if family != "csr" and source.kind.chance(0.3):
        arrays.append(source.eighths(call.out_shape))

    def ours(src, start=None):
        out = None if start is None else start.clone()
        return getattr(so, prefix + suffix)(src, call.index, out=out, reduce=name, **call.size_options)

    source.compare(ours, lambda src, start=None: torch_reference.reduce(name, src, call.keys, call.size, start), arrays)


@settings(max_examples=CASES)
@given(KINDS, SEEDS)
def test_gathers(kind, seed):
    source = Large(kind, seed)
    family = source.kind.pick(["scatter", "coo", "csr"])
    call, gather = Grouped(source, family), getattr(so, "gather" if family == "scatter" else f"gather_{family}")
    source.compare(
        lambda src: gather(src, call.index, **call.options),
        lambda src: torch_reference.gather(src, call.keys),
        [source.eighths(call.out_shape)],
    )


@settings(max_examples=CASES)
@given(KINDS, SEEDS)
def test_statistics(kind, seed):
    source = Large(kind, seed)
    name = source.kind.pick(["softmax", "log_softmax", "logsumexp", "var", "quantile"])
    call, options = (
        Grouped(source, "scatter"),
        {"q": source.pick([0, 0.5, 1, source.rng.random()])} if name == "quantile" else {},
    )
    # A softmax's gradient is found from its rounded result, and a quantile's goes to the first of equals.
    is_differentiable = name != "quantile" and (source.format.itemsize > 2 or not name.endswith("softmax"))
    source.compare(
        lambda src: getattr(so, f"scatter_{name}")(src, call.index, **call.size_options, **options),
        lambda src: torch_reference.reduce(name, src, call.keys, call.size, **options),
        [source.eighths(call.shape)],
        is_differentiable,
        magnitude=1 if name == "softmax" else 10,
    )


@settings(max_examples=CASES)
@given(KINDS, SEEDS)
def test_message_passing(kind, seed):
    source = Large(kind, seed)
    name = source.kind.pick(["dot", "sum", "sum", "mean", "min", "max"])
    heads, width = source.kind.pick([(1, source.kind.pick(WIDTHS))] * 6 + [(8, 8), (4, 64), (3, 5), (16, 4)])
    edges, targets = source.lengths(heads * width)
    sources = targets if source.chance(0.6) else source.lengths(heads * width)[1]
    ends = np.stack([source.index(edges, sources), source.index(edges, targets)])
    graph = source.hold_index(ends, max(sources, targets))
    graph = so.Graph(graph, (sources, targets)) if source.kind.chance(0.7) else graph
    arrays, ends = [source.eighths((sources, heads, width))], torch.tensor(ends)
    if name == "dot":
        arrays.append(source.eighths((targets, heads, width)))
        source.compare(lambda x, y: so.edge_dot(x, y, graph), lambda x, y: (x[ends[0]] * y[ends[1]]).sum(-1), arrays)
        return
    if source.kind.chance(0.7):
        arrays.append(source.eighths((edges, source.kind.pick([1, heads]), 1)))

    def oracle(x, weight=1):
        at_sources, at_targets = ends.view(2, 1, edges, 1).expand(2, 1, edges, heads * width)
        messages = torch_reference.gather(x.view(1, sources, -1), at_sources).view(edges, heads, width) * weight
        return torch_reference.reduce(name, messages.view(1, edges, -1), at_targets, targets).view(-1, heads, width)

    source.compare(
        lambda x, weight=None: so.propagate(x, graph, weight, name, dim_size=targets),
        oracle,
        arrays,
        magnitude=4 * edges**0.5 if name == "mean" else 1,  # Its gradient adds up rounded quotients.
    )
