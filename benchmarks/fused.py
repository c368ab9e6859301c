"""`propagate`, `edge_dot`, softmax, statistics, `out` and FP8 against their peers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch_geometric.nn.aggr import QuantileAggregation, VarAggregation
from torch_geometric.utils import softmax

import scatterops as so

from . import graphs, limit
from .limit import LIMIT
from .peers import for_any_order
from .timing import Row, all_agree, race, sample


def with_gradients(function: Any, inputs: list[torch.Tensor], upstream: torch.Tensor | None) -> Any:
    if upstream is None:
        return lambda: [function(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: [result := function(*leaves), *torch.autograd.grad(result, leaves, upstream)]


def raced(
    facts: tuple[Any, ...], ours: Any, peers: Any, expected: Any, device: str, target: float, moving: Any = None
) -> Row:
    times, wrong = race({"ours": ours}, peers, device, all_agree(expected), pacers=moving and {LIMIT: moving})
    call, graph, width, dtype, *rest = facts
    own = times.pop("ours")
    of_limit = moving and times.pop(LIMIT) / own
    return Row(
        call, graph, width, str(dtype).removeprefix("torch."), *rest, own, times, wrong, (), target, None, of_limit
    )


def _weighted_sum(x: torch.Tensor, weight: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    columns = sample(x).double()
    return torch.zeros_like(columns).index_add_(0, targets, columns[sources] * weight.double()[:, None])


def _dots(x: torch.Tensor, y: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    parts = zip(sources.split(1 << 16), targets.split(1 << 16), strict=True)
    return torch.cat([(x[source].double() * y[target].double()).sum(1, keepdim=True) for source, target in parts])


def _sparse_products(dtype: torch.dtype, device: str) -> dict[str, Any]:
    """The forms of `sparse.mm` that torch has for this type and device."""
    products = {"sparse.mm, sum": lambda matrix, x: torch.sparse.mm(matrix, x, "sum")} if device == "cpu" else {}
    if dtype == torch.float32 or device == "cuda":
        products["sparse.mm"] = torch.sparse.mm
    return products


def propagate(name: str, edges: int, width: int, dtype: torch.dtype, backward: bool, device: str) -> Iterator[Row]:
    """Both sides get the same CSR matrix. The backward pass is to `x`."""
    workload = graphs.make(name, edges, device)
    nodes, sources, targets = workload.nodes, workload.sources, workload.ascending
    x, weight = graphs.features(nodes, width, dtype, device).view(nodes, -1), graphs.features(edges, 1, dtype, device)
    graph = so.Graph(torch.stack([sources, targets]), nodes)
    matrix = torch.sparse_csr_tensor(workload.indptr, sources, weight, (nodes, nodes))
    upstream = x if backward else None
    products = _sparse_products(dtype, device)
    peers = {peer: with_gradients(partial(product, matrix), [x], upstream) for peer, product in products.items()}
    ours = with_gradients(lambda x: so.propagate(x, graph, weight), [x], upstream)
    expected = [_weighted_sum(x, weight, sources, targets), _weighted_sum(x, weight, targets, sources)]
    target = 1.3 if device == "cuda" else 2.5 if width >= 24 else 1
    moving = None
    if device == "cpu" and width >= 24:
        orders = [sources, targets[sources.argsort()]] if backward else [sources]
        moving = limit.moving([limit.read(x, order) for order in orders], [x] * len(orders))
    yield raced(("propagate", name, width, dtype, "sum", backward), ours, peers, expected, device, target, moving)


def unordered(name: str, edges: int, width: int, dtype: torch.dtype, device: str) -> Iterator[Row]:
    """The edges are in random order. The sparse peer gets them sorted, and the weights too, beforehand."""
    workload = graphs.make(name, edges, device)
    nodes, sources, targets, order = workload.nodes, workload.sources, workload.targets, workload.order
    x, weight = graphs.features(nodes, width, dtype, device), graphs.features(edges, 1, dtype, device)
    graph = so.Graph(torch.stack([sources, targets]), nodes)
    matrix = torch.sparse_csr_tensor(workload.indptr, sources[order], weight[order], (nodes, nodes))
    products = _sparse_products(dtype, device)
    peers = {peer: with_gradients(partial(product, matrix), [x], None) for peer, product in products.items()}
    expected = [_weighted_sum(x, weight, sources, targets)]
    facts = "propagate, unordered", name, width, dtype, "sum", False
    yield raced(facts, lambda: [so.propagate(x, graph, weight)], peers, expected, device, 1)


def learnt_weights(name: str, edges: int, width: int, dtype: torch.dtype, device: str) -> Iterator[Row]:
    """As `unordered`, with a backward pass to `x` and the weights. The sparse peer leaves their gradient sorted."""
    workload = graphs.make(name, edges, device)
    nodes, sources, targets, order = workload.nodes, workload.sources, workload.targets, workload.order
    x, weight = graphs.features(nodes, width, dtype, device), graphs.features(edges, 1, dtype, device)
    graph = so.Graph(torch.stack([sources, targets]), nodes)
    matrix = torch.sparse_csr_tensor(workload.indptr, sources[order], weight[order], (nodes, nodes))

    def by_messages(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources) * weight[:, None])

    def sparse(product: Any) -> Any:
        run = with_gradients(lambda x, matrix: product(matrix, x), [x, matrix], x)
        return lambda: run()[:2]

    peers = {"index and add": with_gradients(by_messages, [x, weight], x)}
    if device == "cpu":  # The plain product would make a dense gradient of nodes x nodes.
        peers["sparse.mm, sum"] = sparse(_sparse_products(dtype, device)["sparse.mm, sum"])
    ours = with_gradients(lambda x, weight: so.propagate(x, graph, weight), [x, weight], x)
    expected = [_weighted_sum(x, weight, *ends) for ends in ((sources, targets), (targets, sources))]
    expected.append(_dots(x, x, sources, targets))
    moving = limit.propagating(workload, x, weight, backward=True) if device == "cpu" else None
    facts = "propagate, both gradients", name, width, dtype, "sum", True
    yield raced(facts, ours, peers, expected, device, 1, moving)


def plain_edges(name: str, edges: int, width: int, backward: bool, device: str) -> Iterator[Row]:
    """Nobody has prepared the edges, which are in random order. The backward pass is to `x`."""
    workload = graphs.make(name, edges, device)
    nodes, sources, targets = workload.nodes, workload.sources, workload.targets
    x, weight = graphs.features(nodes, width, torch.float32, device), graphs.features(edges, 1, torch.float32, device)
    edge_index, factors = torch.stack([sources, targets]), weight.view((edges, 1)[: x.dim()])
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), weight, (nodes, nodes))

    def messages(x: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, sources) * factors

    scatters = for_any_order(workload, targets, messages(x), "sum", backward)
    functions = {peer: lambda x, scatter=scatter: scatter(messages(x)) for peer, scatter in scatters.items()}
    functions["sparse.mm, COO"] = lambda x: torch.sparse.mm(matrix, x.view(nodes, -1)).view_as(x)
    upstream = x if backward else None
    peers = {peer: with_gradients(function, [x], upstream) for peer, function in functions.items()}
    ours = with_gradients(lambda x: so.propagate(x, edge_index, weight), [x], upstream)
    expected = [_weighted_sum(x, weight, sources, targets), _weighted_sum(x, weight, targets, sources)]
    yield raced(("propagate, plain index", name, width, x.dtype, "sum", backward), ours, peers, expected, device, 1)


def dots(name: str, edges: int, width: int, dtype: torch.dtype, device: str) -> Iterator[Row]:
    """The edges are in random order. The sparse peer gets them sorted, and its results are put back in order."""
    workload = graphs.make(name, edges, device)
    nodes, sources, targets, order = workload.nodes, workload.sources, workload.targets, workload.order
    x = graphs.features(nodes, width, dtype, device)
    y, graph = x.flip(0), so.Graph(torch.stack([sources, targets]), nodes)
    pattern = torch.sparse_csr_tensor(workload.indptr, sources[order], x.new_zeros(edges), (nodes, nodes))
    places = order.argsort()
    peers = {"index and sum": lambda: [(x.index_select(0, sources) * y.index_select(0, targets)).sum(1)]}
    if dtype == torch.float32:
        peers["sampled_addmm"] = lambda: [torch.sparse.sampled_addmm(pattern, y, x.T).values().index_select(0, places)]
    facts = "edge_dot", name, width, dtype, "sum", False
    yield raced(facts, lambda: [so.edge_dot(x, y, graph)], peers, [_dots(x, y, sources, targets)], device, 1)


def several_heads(edges: int, heads: int, width: int, dtype: torch.dtype, device: str) -> Iterator[Row]:
    """The edges are in target order. The sparse peers take one head at a time, from copies that are made beforehand."""
    workload = graphs.make(graphs.NAMES[0], edges, device)
    nodes, sources, targets = workload.nodes, workload.sources, workload.ascending
    x = graphs.features(nodes, heads * width, dtype, device).view(nodes, heads, width)
    y, weight = x.flip(0), graphs.features(edges, heads, dtype, device)
    graph = so.Graph(torch.stack([sources, targets]), nodes)
    matrices = [torch.sparse_csr_tensor(workload.indptr, sources, row, (nodes, nodes)) for row in weight.T.contiguous()]
    x_apart, y_apart = x.transpose(0, 1).contiguous().unbind(), y.transpose(0, 1).contiguous().unbind()

    def by_head(function: Any, *others: Any) -> Any:
        return lambda: [torch.stack(list(map(function, matrices, x_apart, *others)), 1)]

    peers = {peer: by_head(product) for peer, product in _sparse_products(dtype, device).items()}
    ends = [_weighted_sum(x[:, end], weight[:, end], sources, targets)[:, end] for end in (0, -1)]
    facts = f"propagate, {heads} heads", graphs.NAMES[0], width, dtype, "sum", False
    yield raced(facts, lambda: [so.propagate(x, graph, weight)], peers, [torch.stack(ends, 1)], device, 1)

    peers = {"index and sum": lambda: [(x.index_select(0, sources) * y.index_select(0, targets)).sum(2)]}
    if dtype == torch.float32:
        peers["sampled_addmm"] = by_head(
            lambda a, x, y: torch.sparse.sampled_addmm(a, y, x.T, beta=0).values(), y_apart
        )
    ends = [(x[sources, end].double() * y[targets, end].double()).sum(1) for end in (0, -1)]
    facts = f"edge_dot, {heads} heads", *facts[1:]
    yield raced(facts, lambda: [so.edge_dot(x, y, graph)], peers, [torch.stack(ends, 1)], device, 1)


def attention(name: str, edges: int, heads: int, dtype: torch.dtype, backward: bool, device: str) -> Iterator[Row]:
    graph, scores = graphs.make(name, edges, device), graphs.features(edges, heads, dtype, device).view(edges, heads)
    upstream = scores if backward else None

    def stock(x: torch.Tensor) -> torch.Tensor:
        return softmax(x, graph.targets, num_nodes=graph.nodes)

    wide = sample(scores).double()
    expected = [tensor.detach() for tensor in with_gradients(stock, [wide], wide if backward else None)()]
    ours = with_gradients(lambda x: so.scatter_softmax(x, graph.targets, 0, graph.nodes), [scores], upstream)
    peers = {"PyG softmax": with_gradients(stock, [scores], upstream)}
    facts = "scatter_softmax", name, heads, dtype, "softmax", backward
    yield raced(facts, ours, peers, expected, device, 4 if heads == 8 else 1)


def nonlinear(reduce: str, edges: int, width: int, backward: bool, device: str) -> Iterator[Row]:
    """A variance or a product. The values are near 1, so that a hub's product stays in range."""
    graph, x = graphs.make(graphs.NAMES[0], edges, device), graphs.features(edges, width, torch.float32, device) / 8 + 1
    index, size, upstream = graph.targets, graph.nodes, x[: graph.nodes] if backward else None

    def ours(x: torch.Tensor) -> torch.Tensor:
        if reduce == "var":
            return so.scatter_var(x, index, 0, dim_size=size, unbiased=False)
        return so.scatter_mul(x, index, 0, dim_size=size)

    def stock(x: torch.Tensor) -> torch.Tensor:
        if reduce == "var":
            return VarAggregation()(x, index, dim_size=size, dim=0)
        return x.new_ones(size, x.shape[1]).scatter_reduce_(0, index[:, None].expand_as(x), x, "prod")

    wide = sample(x).double()
    expected = [tensor.detach() for tensor in with_gradients(stock, [wide], wide[:size] if backward else None)()]
    peers = {"PyG variance" if reduce == "var" else "scatter_reduce_": with_gradients(stock, [x], upstream)}
    facts = f"scatter_{reduce}", graphs.NAMES[0], width, x.dtype, reduce, backward
    yield raced(facts, with_gradients(ours, [x], upstream), peers, expected, device, 1)


def into_out(edges: int, groups: int, width: int, backward: bool, device: str) -> Iterator[Row]:
    """Each contestant keeps adding to a table of its own. The backward pass is to `src`."""
    index = torch.randint(groups, (edges,), device=device, generator=torch.Generator(device).manual_seed(0))
    src, start = (graphs.features(rows, width, torch.float32, device) for rows in (edges, groups))
    expanded = index.view(-1, *[1] * (src.ndim - 1)).expand_as(src)

    def adding(function: Any) -> Any:
        table = start.clone()
        return with_gradients(lambda src: function(table.detach(), src), [src], start if backward else None)

    peers = {
        "index_add_": adding(lambda out, src: out.index_add_(0, index, src)),
        "scatter_add_": adding(lambda out, src: out.scatter_add_(0, expanded, src)),
    }
    expected = [sample(start).double().index_add(0, index, sample(src).double()), sample(start).double()[index]]
    facts = "scatter into out", f"{edges:,} edges into {groups:,} rows,", width, src.dtype, "sum", backward
    yield raced(facts, adding(lambda out, src: so.scatter_sum(src, index, 0, out)), peers, expected, device, 1)


def median(name: str, edges: int, width: int, device: str) -> Iterator[Row]:
    graph, x = graphs.make(name, edges, device), graphs.features(edges, width, torch.float32, device).view(edges, -1)
    columns = sample(x).double()
    by_value = columns.argsort(0)
    ranked = columns.gather(0, by_value.gather(0, graph.targets[by_value].argsort(dim=0, stable=True)))
    size = int(graph.ascending[-1]) + 1  # PyG fails if the last group is empty.
    counts, starts = graph.indptr.diff()[:size], graph.indptr[:size]
    middles = [ranked[(starts + offset).clamp(0, edges - 1)] for offset in ((counts - 1) // 2, counts // 2)]
    expected = [(middles[0] + middles[1]) / 2 * (counts > 0)[:, None]]
    peers = {"PyG quantile": lambda: [QuantileAggregation(0.5).to(device)(x, graph.targets, dim_size=size, dim=0)]}
    facts = "scatter_median", name, width, x.dtype, "median", False
    yield raced(facts, lambda: [so.scatter_median(x, graph.targets, 0, size)], peers, expected, device, 3)


def fp8(edges: int, width: int, dtype: torch.dtype, device: str) -> Iterator[Row]:
    """As many source nodes as edges, so that the features are far larger than any cache."""
    workload, weight = graphs.make(graphs.NAMES[0], edges, device), graphs.features(edges, 1, torch.float32, device)
    sources = torch.randint(edges, (edges,), device=device, generator=torch.Generator(device).manual_seed(0))
    graph = so.Graph(torch.stack([sources, workload.ascending]), (edges, workload.nodes))
    codes, scale = so.quantize(graphs.features(edges, width, torch.float32, device), dtype)
    halves = codes.bfloat16()  # Every code is exact in bfloat16.
    expected = [_weighted_sum(halves, weight * scale, sources, workload.ascending)[: workload.nodes]]
    peers = {"our bfloat16": lambda: [so.propagate(halves, graph, weight, scale=scale)]}
    facts = "propagate, FP8", graphs.NAMES[0], width, dtype, "sum", False
    yield raced(facts, lambda: [so.propagate(codes, graph, weight, scale=scale)], peers, expected, device, 1)
