"""Replays a whole call on the CPU: its checks, its views of the arrays and its launches.

The ordinary code runs once on stand-ins for the arrays. Each check that it passes becomes a guard of the plan, and a
call that fails one goes the ordinary way, which raises the error. In short, a plan reads:

    if not numbers[2] == numbers[0]: return None  # The index is as long as src.
    m1 = empty((size, 8), float32)
    job = Job(); write(job, numbers[1], m1.data_ptr(), ...); kernel(job)
    return m1
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from ._frameworks.registry import find_framework
from ._frameworks.stand_ins import Recording
from ._kernels.buffers import HOST
from ._kernels.cpu import replay
from ._kernels.cpu.device import HostDevice
from ._primitives.backend import Array
from .groups import Groups

Function = TypeVar("Function", bound=Callable[..., Any])
_DIMS, _SIZES = (int, type(Ellipsis)), (int, type(None))  # As a key, 1.0 would pass for 1.


def _groups_of(arrays: Sequence[Array], real: Groups, recording: Recording) -> Groups:
    script = recording.script
    lacks_end = script.guard("index._end is None", real._end is None)
    size: Any = script.unknown("index._size", real._size)
    end: Any = None if lacks_end else script.unknown("index._end", real._length(recording.framework))
    return Groups._of(arrays[0], arrays[1], arrays[2], size, end)


def _plan(function: Function, recording: Recording, arrays: Sequence[Array], index: Any, size: Any, *rest: Any) -> Any:
    src, out, *parts = recording.stand_ins(arrays)
    index = _groups_of(parts, index, recording) if isinstance(index, Groups) else parts[0]
    results = function(src, index, out, None if size is None else recording.script.unknown("size", size), *rest)
    results = results if isinstance(results, tuple) else (results,)
    recording.script.add(f"return {', '.join(result.name for result in results)}")
    return recording.script.function("device, arrays, numbers, index, size", recording.planner.constants)


def replayed(function: Function) -> Function:
    """For a function of `src`, `index`, `out`, `dim_size`, `dim` and literal options, that calls one primitive."""

    @functools.wraps(function)
    def call(src: Array, index: Any, out: Array, size: Any, dim: Any, *options: Any) -> Any:
        arrays = (src, out, *index._arrays()) if type(index) is Groups else (src, out, index)
        framework = find_framework(src)
        sketch = framework and framework.sketch(arrays, out is not None)
        if not (framework and sketch and type(dim) in _DIMS and type(size) in _SIZES):
            return function(src, index, out, size, dim, *options)
        layouts, numbers, differentiate = sketch
        plans = replay.plans_for(function, differentiate, size is None, dim, *options, *layouts)
        device = HostDevice(HOST, framework.allocate)
        device.held += arrays
        for plan in plans:
            if (results := plan(device, arrays, numbers, index, size)) is not None:
                return results
        results = function(src, index, out, size, dim, *options)
        plans.note_miss(
            lambda: _plan(function, Recording(framework, differentiate), arrays, index, size, dim, *options)
        )
        return results

    return cast(Function, call)
