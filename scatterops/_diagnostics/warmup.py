"""Fills the disk cache by making the calls that a user would, on inputs that reach each choice of kernel."""

from __future__ import annotations

import functools
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import scatterops as so

from .._frameworks.numpy import dtype_named
from .._kernels import cache
from .._kernels.cpu import ascent, banking, panels, slicing
from .._kernels.cpu.device import MOST_BUCKETS, SPLIT_TO_FILL_LANES, SPLIT_WIDTH, WORTH_PARTITIONING
from .._kernels.cpu.tuning import BEYOND_CACHE
from .._kernels.formats import ITEM_SIZE
from . import libraries
from .libraries import Library
from .progress import show_progress
from .report import cache_summary, show

# Nodes and edges. The first needs no sort on the CPU; the second has long groups, many chunks and a sort of two passes.
SIZES = [(4, 8), (600, 20_000)]
REDUCTIONS = ("sum", "mean", "min", "max")


class WarmupError(Exception):
    """The request cannot be met on this machine."""


class _Inputs:
    def __init__(self, library: Library, format: str, index_format: str, width: int, nodes: int, edges: int) -> None:
        self.library, self.format = library, format
        shuffled = np.random.default_rng(0).permutation(np.arange(edges, dtype=index_format) % nodes)
        ascending = np.sort(shuffled)
        self.index, self.ascending = library.make(shuffled), library.make(ascending)
        self.indptr = library.make(np.searchsorted(ascending, np.arange(nodes + 1)).astype(index_format))
        self.groups = so.Groups(self.index, nodes)
        # A sort keeps no order for an end that ascends already, and a kernel then reads none.
        ends = (shuffled[::-1], shuffled), (ascending, shuffled), (shuffled, ascending)
        self.graphs = [so.Graph(library.make(np.stack(pair)), nodes) for pair in ends]
        self.x, self.weight = self._ones(nodes, width), self._ones(edges)
        self.fixed_weight = self._ones(edges, is_learnt=False)

    @functools.cached_property
    def src(self) -> Any:
        return self._ones(self.weight.shape[0], self.x.shape[1])

    def _ones(self, *shape: int, is_learnt: bool = True) -> Any:
        if self.library.name != "torch":
            return self.library.make(np.ones(shape, dtype_named(self.format)))
        import torch

        return torch.ones(shape, dtype=getattr(torch, self.format), device=self.library.device).requires_grad_(
            is_learnt
        )


def _scatter(given: _Inputs) -> Iterator[Any]:
    for index in (given.index, given.ascending, given.groups):
        yield from (so.scatter(given.src, index, 0, reduce=reduce) for reduce in REDUCTIONS)
        yield from (extreme(given.src, index, 0)[0] for extreme in (so.scatter_min, so.scatter_max))
        yield so.gather(given.x, index, 0)


def _segment(given: _Inputs) -> Iterator[Any]:
    for reduce in REDUCTIONS:
        yield so.segment_coo(given.src, given.ascending, reduce=reduce)
        yield so.segment_csr(given.src, given.indptr, reduce=reduce)
    yield from (extreme(given.src, given.ascending)[0] for extreme in (so.segment_min_coo, so.segment_max_coo))
    yield from (extreme(given.src, given.indptr)[0] for extreme in (so.segment_min_csr, so.segment_max_csr))
    yield so.gather_coo(given.x, given.ascending)
    yield so.gather_csr(given.x, given.indptr)


def _propagate(given: _Inputs) -> Iterator[Any]:
    for graph in given.graphs:
        yield from (so.propagate(given.x, graph, reduce=reduce) for reduce in REDUCTIONS)
        yield from (so.propagate(given.x, graph, weight) for weight in (given.weight, given.fixed_weight))
        yield so.edge_dot(given.x, given.x, graph)


def _statistics(given: _Inputs) -> Iterator[Any]:
    functions: list[Callable[..., Any]] = [so.scatter_softmax, so.scatter_log_softmax, so.scatter_logsumexp]
    functions += [so.scatter_var, so.scatter_std, so.scatter_median]
    for index in (given.index, given.ascending, given.groups):
        yield from (function(given.src, index, dim=0) for function in functions)


FAMILIES = {"scatter": _scatter, "segment": _segment, "propagate": _propagate, "statistics": _statistics}


def _exercise(calls: Callable[[_Inputs], Iterator[Any]], given: _Inputs) -> None:
    if given.library.name != "torch":
        list(calls(given))
        return
    import torch

    with torch.no_grad():  # A min or max keeps no arg then.
        list(calls(given))
    for result in calls(given):
        result.backward(torch.ones_like(result), retain_graph=True)
        result.sum().backward()  # Its gradient is an expanded scalar.


def _sizes(library: Library, format: str, width: int, family: str) -> list[tuple[int, int]]:
    """On the CPU, many narrow rows have kernels of their own, as have few groups, and long rows of a large graph."""
    if library.device != "cpu":
        return SIZES
    sizes, row_bytes = [*SIZES], width * ITEM_SIZE[format]
    if family in ("scatter", "statistics") and slicing.NARROW <= width <= slicing.WIDEST:
        sizes += [(4, 20_000), (4, slicing.STREAMED // row_bytes + 1)]
    if width <= slicing.NARROW:
        sizes.append((banking.WORTH_WHEN_SHORT, banking.WORTH_WHEN_SHORT))
    if family in ("scatter", "statistics") and width == 1:
        sizes.append((ascent.UNCACHED_EDGES // 3, ascent.UNCACHED_EDGES))
    if family == "statistics" and width <= SPLIT_WIDTH:
        sizes += [(SPLIT_TO_FILL_LANES // degree, SPLIT_TO_FILL_LANES) for degree in (4, 16, 64)]
    if family == "propagate" and row_bytes >= panels.FEWEST_PANELS * panels.PANEL_BYTES:
        nodes = BEYOND_CACHE // row_bytes + 1
        sizes.append((nodes, panels.FEWEST_READS * nodes))
    return sizes


def _sort_millions(index_formats: Sequence[str]) -> None:
    """The CPU has another kernel for these, with and without the check."""
    for index_format in index_formats:
        index = np.arange(WORTH_PARTITIONING, dtype=index_format) % (2 * MOST_BUCKETS)
        so.Groups(index)
        so.scatter_var(np.ones(len(index), np.float32), index)


def _libraries_for(devices: Sequence[str]) -> list[Library]:
    """One library for each device, since all share the kernels: torch where it can, for the backward ones."""
    gpus = 0 if set(devices) == {"cpu"} else libraries.gpu_count()
    present = {"cpu", *(f"cuda:{ordinal}" for ordinal in range(gpus))}
    wanted: set[str] = set()
    for device in devices:
        matches = {name for name in present if device in ("all", name, name.partition(":")[0])}
        if not matches:
            reason = libraries.why_no_cuda() if device.startswith("cuda") else ""
            raise WarmupError(f"there is no device {device}: {reason or 'choose from ' + ', '.join(sorted(present))}")
        wanted |= matches
    chosen: dict[str, Library] = {}
    for name in ("torch", "numpy", "numba"):
        if name in libraries.installed() and not wanted <= chosen.keys():
            chosen = {library.device: library for library in libraries.on_its_devices(name, gpus)} | chosen
    return [chosen[device] for device in sorted(wanted)]


def _check_cache_is_writable() -> None:
    """Other calls go on without a cache, but here it is the whole point."""
    try:
        cache.folder().expanduser().mkdir(parents=True, exist_ok=True)  # It raises for a "~" with no home.
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except (OSError, RuntimeError) as error:
        raise WarmupError(f"cannot write to {cache.folder()}; set NUMBA_CACHE_DIR to another folder: {error}") from None


def run(
    devices: Sequence[str],
    families: Sequence[str],
    formats: Sequence[str],
    index_formats: Sequence[str],
    widths: Sequence[int],
) -> None:
    _check_cache_is_writable()
    chosen = _libraries_for(devices)
    if "bfloat16" in formats and any(library.name != "torch" for library in chosen):
        try:
            dtype_named("bfloat16")
        except ImportError:
            raise WarmupError("bfloat16 needs torch on that device, or ml_dtypes") from None
    choices = chosen, formats, index_formats, widths, families
    total = math.prod(map(len, choices))
    for done, (library, format, index_format, width, family) in enumerate(itertools.product(*choices)):
        show_progress(done, total, f"{library.device} {format} {index_format} width {width} {family}")
        for nodes, edges in _sizes(library, format, width, family):
            _exercise(FAMILIES[family], _Inputs(library, format, index_format, width, nodes, edges))
    if any(library.device == "cpu" for library in chosen):
        _sort_millions(index_formats)
    so.synchronize()
    show_progress(total, total, "done")
    for library in chosen:
        show(
            library.device, "forward and backward" if library.name == "torch" else "forward only: backward needs torch"
        )
    show("Cache", cache_summary())
