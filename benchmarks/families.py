"""`segment_csr`, `segment_coo` and `scatter` against their peers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import scatterops as so

from . import graphs, limit, peers
from .limit import LIMIT
from .peers import TORCH_SCATTERS
from .timing import Row, all_agree, bandwidth, race, sample

READS, BEYOND_CACHE = {"a plain read": limit.plain_read, "a read as streams": limit.read_as_streams}, 60_000_000
# On wide rows, a peer that took twice as long as the fastest torch scatter on the power-law graph skips the others.
_outrun: set[tuple[Any, ...]] = set()


def _target(call: str, width: int, device: str) -> float:
    if device == "cuda" or 1 < width < 24:
        return 1
    if width == 1:
        return {"segment_csr": 2, "segment_coo": 1.2, "scatter": 1}[call]
    return 2.5 if call == "segment_csr" or (call.startswith("scatter") and width >= 64) else 2


def _float64(
    src: torch.Tensor, index: torch.Tensor, nodes: int, reduce: str, upstream: torch.Tensor
) -> list[torch.Tensor]:
    """The result and the gradient, on the sampled columns."""
    x, keys = sample(src).double(), index[:, None].expand(-1, sample(src).shape[1])
    out = x.new_zeros(nodes, x.shape[1]).scatter_reduce_(
        0, keys, x, "amax" if reduce == "max" else reduce, include_self=False
    )
    gradient = sample(upstream).double()[index]
    if reduce == "mean":
        gradient /= index.bincount()[index, None]
    if reduce == "max":
        edges = torch.arange(len(x), device=x.device)[:, None].expand_as(x)
        first = torch.full_like(out, len(x), dtype=torch.int64).scatter_reduce_(
            0, keys, edges.where(x == out[index], len(x)), "amin"
        )
        gradient *= edges == first[index]
    return [out, gradient]


def run(
    name: str, edges: int, width: int, dtype: torch.dtype, reduce: str, backward: bool, device: str
) -> Iterator[Row]:
    graph = graphs.make(name, edges, device)
    src, upstream = (graphs.features(rows, width, dtype, device) for rows in (edges, graph.nodes))

    def whole(function: Any) -> Any:
        if not backward:
            return lambda: [function(src)]
        leaf = src.detach().requires_grad_()
        return lambda: [result := function(leaf), *torch.autograd.grad(result, leaf, upstream)]

    in_order = {
        "segment_csr": lambda x: so.segment_csr(x, graph.indptr, reduce=reduce),
        "segment_coo": lambda x: so.segment_coo(x, graph.ascending, dim_size=graph.nodes, reduce=reduce),
    }
    any_order = {"scatter": lambda x: so.scatter(x, graph.targets, 0, dim_size=graph.nodes, reduce=reduce)}
    has_few_groups = name == graphs.FEW_GROUPS
    if device == "cuda" or has_few_groups:
        groups = so.Groups(graph.targets, graph.nodes)
        any_order["scatter, Groups"] = lambda x: so.scatter(x, groups, 0, reduce=reduce)

    # CUDA's atomics add a hub's float32 terms one by one.
    drift = 2e-8 * int(graph.indptr.diff().max()) if device == "cuda" and reduce == "sum" else 0

    races = [] if has_few_groups else [(in_order, graph.ascending)]
    for ours, index in [*races, (any_order, graph.targets)]:
        others = peers.for_any_order(graph, index, src, reduce, backward)
        by_offsets = peers.for_offsets(graph, src, reduce, backward) if ours is in_order else {}
        cell = width, dtype, reduce, backward, ours is in_order
        entered = {peer: whole(call) for peer, call in (others | by_offsets).items() if (peer, *cell) not in _outrun}
        expected = _float64(src, index, graph.nodes, reduce, upstream)
        contestants = {call: whole(function) for call, function in ours.items()}
        # A shared machine's bandwidth drifts, so the pacers run in the same race.
        pacers = {}
        if device == "cpu" and width >= 24:
            # An unsorted index of many groups reads `src` in their order. Its gradient reads `upstream` in its own.
            orders = (None, None) if ours is in_order else (None if has_few_groups else graph.order, index)
            reads = list(map(limit.read, [src, upstream][: 1 + backward], orders))
            pacers[LIMIT] = limit.moving(reads, [upstream, src][: 1 + backward])
        if device == "cpu" and src.nbytes >= BEYOND_CACHE and ours is in_order and not backward:
            pacers |= {pacer: read(src) for pacer, read in READS.items()}
        times, wrong = race(contestants, entered, device, all_agree(expected, drift), TORCH_SCATTERS, pacers)
        if name == graphs.NAMES[0]:
            best = min(times[peer] for peer in TORCH_SCATTERS if peer in times)
            _outrun.update((peer, *cell) for peer in entered if times[peer] > 2 * best and width > 8)

        for call in ours:
            # Only `segment_csr` is given offsets, so only it meets the peers that need them.
            met = {peer: times[peer] for peer in entered if call == "segment_csr" or peer in others}
            keys = graph.indptr if call == "segment_csr" else index
            moved = (src.nbytes + upstream.nbytes + keys.nbytes) * (1 + backward)
            speeds = {pacer: src.nbytes / times[pacer] for pacer in READS if pacer in pacers}
            peak = bandwidth(device) if device == "cuda" else max(speeds.values(), default=None)
            note = ", ".join(f"{moved / times[call] / speed:.0%} of {pacer}" for pacer, speed in speeds.items())
            shares = peak and moved / times[call] / peak, times[LIMIT] / times[call] if LIMIT in pacers else None
            facts = call, name, width, str(dtype).removeprefix("torch."), reduce, backward, times[call]
            rivals = (*TORCH_SCATTERS, "segment_reduce")
            yield Row(*facts, met, wrong, rivals, _target(call, width, device), *shares, note)
            if "embedding_bag" in met and reduce == "sum" and width >= 24 and device == "cpu":
                yield Row(
                    "segment_csr vs bag", *facts[1:], {"embedding_bag": met["embedding_bag"]}, wrong, (), 0.9, *shares
                )
