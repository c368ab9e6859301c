"""Replays a whole call: its checks, its views of the arrays and its launches.

The ordinary code runs once on stand-ins for the arrays. Each check that it passes becomes a guard of the plan, and a
call that fails one goes the ordinary way, which raises the error. In short, a plan reads:

    if not numbers[2] == numbers[0]: return None  # The index is as long as src.
    m1 = empty((size, 8), float32)
    job = Job(); write(job, numbers[1], m1.data_ptr(), ...); kernel(job)
    return m1
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

from ._frameworks.registry import find_framework
from ._frameworks.stand_ins import Recording
from ._kernels import replay
from ._primitives.backend import Array
from .graph import Graph
from .groups import Groups

_DIMS, _SIZES = (int, type(Ellipsis)), (int, type(None))  # As a key, 1.0 would pass for 1.


def _groups_of(arrays: Sequence[Array], real: Groups, recording: Recording) -> Groups:
    script = recording.script
    lacks_end = script.guard("index._end is None", real._end is None)
    size: Any = script.unknown("index._size", real._size)
    end: Any = None if lacks_end else script.unknown("index._end", real._length(recording.framework))
    return Groups._of(arrays[0], arrays[1], arrays[2], size, end)


def _graph_of(arrays: Sequence[Array], real: Graph, recording: Recording) -> Graph:
    names = "index._source.size", "index._target.size"
    return Graph._from_arrays(arrays, list(map(recording.script.unknown, names, real.num_nodes)))


def _gains_a_sort(graph: Graph, before: Sequence[Array], by_source: bool) -> bool:
    """Makes the sorts that a call needs. Another thread may have made one too, since its arrays were read."""
    graph._edges(by_target=True, by_source=by_source)
    return not all(map(operator.is_, before, graph._arrays()))


def _plan(
    function: Any, recording: Recording, arrays: Any, index: Any, size: Any, *rest: Any, is_edges: bool = False
) -> replay.Plan:
    src, other, *parts = recording.stand_ins(arrays, ends_with_edges=is_edges)
    rebuild = _KEPT.get(type(index))
    index = rebuild(parts, index, recording) if rebuild else parts[0]
    results = function(src, index, other, None if size is None else recording.script.unknown("size", size), *rest)
    results = results if isinstance(results, tuple) else (results,)
    recording.script.add(f"return {', '.join(result.name for result in results)}")
    return recording.script.function("device, arrays, numbers, index, size", recording.planner.constants)


_KEPT: dict[type, Callable[..., Any]] = {Groups: _groups_of, Graph: _graph_of}


def replayed[Function: Callable[..., Any]](function: Function, kept: Any = Groups) -> Function:
    """For a function of `src`, `index`, `other`, `dim_size`, `dim` and literal options, that only calls primitives.

    `index` is an array, or of the class `kept`. Where that is `Graph`, the array is an `edge_index` and `other` is an
    input. Otherwise it is an `out`.
    """
    is_on_graph = kept is Graph

    @functools.wraps(function)
    def call(src: Array, index: Any, other: Array, size: Any, dim: Any, *options: Any) -> Any:
        is_kept = type(index) is kept
        arrays = (src, other, *index._arrays()) if is_kept else (src, other, index)
        framework = find_framework(src)
        sketch = framework and framework.sketch(arrays, not is_on_graph and other is not None)
        if not (framework and sketch and type(dim) in _DIMS and type(size) in _SIZES):
            return function(src, index, other, size, dim, *options)
        layouts, numbers, differentiate = sketch
        if is_edges := is_on_graph and not is_kept and index is not None:
            layouts[-3] = len(layouts[-3])  # Only the rank of its row counts, so that any E shares a plan.
        plans = replay.plans_for(function, differentiate, size is None, dim, *options, *layouts)
        device = framework.open(src, layouts[0])
        if (results := plans.replay(device, arrays, numbers, index, size)) is not None:
            return results
        if framework.is_capturing(src):  # Then no sort is kept.
            return function(src, index, other, size, dim, *options)
        if is_on_graph and is_kept and _gains_a_sort(index, arrays[2:], by_source=framework.needs_gradient(src)):
            return call(src, index, other, size, dim, *options)  # So even its first call finds a plan.
        results = function(src, index, other, size, dim, *options)
        given = arrays, index, size, dim, *options
        plans.note_miss(
            lambda: _plan(function, Recording(framework, device, differentiate), *given, is_edges=is_edges), arrays
        )
        return results

    return cast(Function, call)
