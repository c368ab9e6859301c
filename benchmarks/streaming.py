"""A `segment_csr` sum's bytes a second, as a share of those of a read from memory.

In a race the reads follow another pass over `src`, and find some of it in the cache. Here nobody does.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import scatterops as so

from . import graphs, limit
from .costs import Cost
from .timing import timed

WIDTHS, AIM = (32, 48, 64, 100, 256), 85  # percent
ROUNDS, EVICTING_BYTES = 25, 256 << 20


def _share(name: str, src: torch.Tensor, evicting: torch.Tensor) -> float:
    """Of the faster read. Each round gives a ratio, since the machine's speed drifts between rounds."""
    graph = graphs.make(name, len(src), "cpu")
    calls = [lambda: so.segment_csr(src, graph.indptr), limit.plain_read(src), limit.read_as_streams(src)]

    def from_memory(call: Callable[[], Any]) -> float:
        evicting.sum()
        return timed(call, "cpu")[0]

    rounds = [list(map(from_memory, calls)) for _ in range(ROUNDS)]
    speed = min(statistics.median(times[read] / times[0] for times in rounds) for read in (1, 2))
    moved = src.nbytes + graph.nodes * src[0].nbytes + graph.indptr.nbytes
    return 100 * speed * moved / src.nbytes


def run(edges: int, width: int, dtype: torch.dtype) -> Iterator[Cost]:
    src, evicting = graphs.features(edges, width, dtype, "cpu"), torch.ones(EVICTING_BYTES // 4)
    shares = {name: _share(name, src, evicting) for name in graphs.NAMES}
    each = ", ".join(f"{name} {share:.0f}%" for name, share in shares.items())
    what = f"Share of a read from memory, `segment_csr` width {width} {str(dtype).removeprefix('torch.')} ({each})"
    yield Cost(what, min(shares.values()), AIM, "%", is_floor=True)
