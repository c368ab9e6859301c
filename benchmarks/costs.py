"""Fixed costs, memory and growth."""

from __future__ import annotations

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import scatterops as so

from . import graphs, limit
from .memory import peak_bytes
from .timing import best_in_turn


class Cost(NamedTuple):
    what: str
    value: float
    limit: float | None
    unit: str
    is_floor: bool = False  # whether the value must reach the limit, and not stay within it

    @property
    def misses(self) -> bool:
        return self.limit is not None and (self.value < self.limit if self.is_floor else self.value > self.limit)


def small_calls(device: str) -> Iterator[Cost]:
    src, index = torch.randn(64, 8, device=device), torch.arange(64, device=device) // 4
    indptr, expanded = torch.arange(0, 65, 4, device=device), index[:, None].expand(64, 8)
    calls = {
        "index_add_": lambda: src.new_zeros(16, 8).index_add_(0, index, src),
        "scatter_add_": lambda: src.new_zeros(16, 8).scatter_add_(0, expanded, src),
        "scatter": lambda: so.scatter(src, index, 0, dim_size=16),
        "segment_coo": lambda: so.segment_coo(src, index, dim_size=16),
        "segment_csr": lambda: so.segment_csr(src, indptr),
    }
    rounds = [{name: timeit.timeit(call, number=50) / 50e-6 for name, call in calls.items()} for _ in range(101)]
    for name in ("scatter", "segment_coo", "segment_csr"):
        own = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / min(times["index_add_"], times["scatter_add_"]) for times in rounds)
        yield Cost(f"`{name}` on 64 x 8, {own:.1f} us, over the native call", ratio, 5, "x")


def _seconds_in_new_process(setup: str, statement: str, cache: str) -> float:
    program = f"import time; {setup}; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return float(
        subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout
    )


def start_up(device: str) -> Iterator[Cost]:
    setup = f"import torch, scatterops; x = torch.ones(100000, 64, device='{device}'); i = x[:, 0].long()"
    compileall.compile_dir(so.__path__[0], quiet=1)  # As pip does, when it installs the package.
    with tempfile.TemporaryDirectory() as cache:
        imports = [_seconds_in_new_process("import numba", "import scatterops", cache) for _ in range(3)]
        yield Cost("`import scatterops` after `import numba`", statistics.median(imports), 0.1, "s")
        for what, most in (("First call, compiling", 3), ("First call, from the disk cache", 0.5)):
            yield Cost(
                what, _seconds_in_new_process(setup, "scatterops.segment_coo(x, i, dim_size=2)", cache), most, "s"
            )


def _features(workload: graphs.Workload, width: int, device: str) -> list[torch.Tensor]:
    """A row for each edge, a row for each node, and a weight for each edge."""
    sizes = (workload.edges, width), (workload.nodes, width), (workload.edges, 1)
    return [graphs.features(*size, torch.float32, device) for size in sizes]


def _calls(edges: int, width: int, device: str) -> dict[str, Any]:
    workload = graphs.make(graphs.NAMES[0], edges, device)
    nodes, graph = workload.nodes, so.Graph(torch.stack([workload.sources, workload.targets]), workload.nodes)
    src, x, weight = _features(workload, width, device)
    leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
    return {
        "`segment_csr`": lambda: so.segment_csr(src, workload.indptr),
        "`segment_coo`": lambda: so.segment_coo(src, workload.ascending, dim_size=nodes),
        "`scatter`": lambda: so.scatter(src, workload.targets, 0, dim_size=nodes),
        "`propagate`": lambda: so.propagate(x, graph, weight),
        "`propagate` and both gradients": lambda: torch.autograd.grad(
            so.propagate(leaves[0], graph, leaves[1]), leaves, x
        ),
    }


def memory(edges: int, device: str) -> Iterator[Cost]:
    """The limit is four index words for each edge and three arrays of the output's shape."""
    allowed = (4 * 8 * edges + 3 * 4 * 64 * edges // 10) / 1e6
    for name, call in _calls(edges, 64, device).items():
        call()
        yield Cost(
            f"Peak memory of {name} at width 64, where the messages are {edges * 256e-6:.0f} MB",
            peak_bytes(call, device) / 1e6,
            allowed,
            "MB",
        )


def _limits(edges: int, width: int) -> dict[str, Any]:
    workload = graphs.make(graphs.NAMES[0], edges, "cpu")
    src, x, weight = _features(workload, width, "cpu")
    return {
        "`segment_csr`": limit.moving([limit.read(src)], [x]),
        "`scatter`": limit.moving([limit.read(src, workload.order)], [x]),
        "`propagate`": limit.propagating(workload, x, weight, backward=False),
        "`propagate` and both gradients": limit.propagating(workload, x, weight, backward=True),
    }


def growth(edges: int, device: str) -> Iterator[Cost]:
    """The rows, or their page tables, may fit in a cache at one size and not at the other. So the limit grows too."""

    def measure(edges: int) -> dict[str, tuple[int, dict[str, float]]]:
        limits, found = _limits(edges, 64) if device == "cpu" else {}, {}
        for name, call in _calls(edges, 64, device).items():
            contestants = {"ours": call} | ({limit.LIMIT: limits[name]} if name in limits else {})
            times = best_in_turn(contestants, device)
            found[name] = peak_bytes(call, device), times
        return found

    small, large = measure(edges), measure(10 * edges)
    for name, (peak, times) in large.items():
        peak_before, before = small[name]
        yield Cost(f"Time of {name} at ten times the size", times["ours"] / before["ours"], 15, "x")
        yield Cost(f"Memory of {name} at ten times the size", peak / peak_before, 15, "x")
        if (least := times.get(limit.LIMIT)) is not None:
            yield Cost(f"Time of its memory limit, for {name}", least / before[limit.LIMIT], None, "x")
            yield Cost(f"Speed of {name} at that size, over its memory limit's", least / times["ours"], None, "x")
