"""Runs a primitive on real arrays, which may belong to several libraries."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._kernels.buffers import HOST, Buffer, device_name
from .._kernels.cpu import replay
from .._kernels.device import Device
from .._primitives.backend import Array
from .._primitives.primitive import Primitive
from .registry import framework_of

if TYPE_CHECKING:
    from .base import Framework

PUBLIC_NAMES = {"start": "out", "sources": "graph"}


def run(
    framework: Framework, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array
) -> list[Array]:
    results = _replay(framework, primitive, arrays, options) if out is None else None
    if results is not None:
        return results
    first = framework.view(arrays[0])
    device = framework.open(arrays[0], first.ordinal)
    try:
        buffers: list[Buffer | None] = [first]
        for name, array in zip(primitive.arrays[1:], arrays[1:], strict=True):
            buffers.append(None if array is None else _operand(framework, device, array, name, primitive))
        device.held += buffers
        specs = primitive.outputs(*buffers, *options)
        if out is not None:
            return _call_into(framework, out, device, primitive, buffers, options, specs)
        outs = [device.empty(shape, format) for shape, format in specs]
        primitive.run(device, outs, *buffers, *options)
    finally:
        device.close()
    return [framework.deliver(buffer) for buffer in outs]


def _replay(
    framework: Framework, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any]
) -> list[Array] | None:
    layouts, addresses = [], []
    for array in arrays:
        layout = None
        if array is not None:
            small = framework.small_view(array) if isinstance(array, framework.array_type) else None
            if small is None:
                return None
            layout, address = small
            addresses.append(address)
        layouts.append(layout)
    recent = _recent_call(primitive.name, options, *layouts)
    if not recent:  # Shapes that never repeat are not worth planning.
        recent.append(None)
        return None
    if len(recent) == 1:
        recent.append(replay.plan(primitive.outputs, primitive.run, layouts, options))
    plan = recent[1]
    if plan is None:
        return None
    outs = [framework.allocate(shape, format, HOST) for shape, format in plan.outputs]
    plan.run(addresses + [out.address for out in outs])
    return [framework.deliver(out) for out in outs]


def _call_into(
    framework: Framework, out: Array, device: Device, primitive: Primitive, buffers: Any, options: Any, specs: Any
) -> list[Array]:
    owner = framework_of(out)
    plain = owner.plain(out)
    target = _operand(framework, device, plain, "out", primitive)
    device.held.append(target)
    check_out(target, primitive, buffers)
    owner.will_write(out)
    others = [device.empty(shape, format) for shape, format in specs[1:]]
    primitive.run(device, [target, *others], *buffers, *options)
    if plain is not out:
        out[...] = plain
    return [out, *map(framework.deliver, others)]


def _operand(framework: Framework, device: Device, array: Array, name: str, primitive: Primitive) -> Buffer:
    owner = framework if isinstance(array, framework.array_type) else framework_of(array)
    name = PUBLIC_NAMES.get(name, name)
    buffer = framework.view(array) if owner is framework else owner.view_for_other(array, name)
    if buffer.ordinal != device.ordinal:
        here, there = device_name(device.ordinal), device_name(buffer.ordinal)
        raise ValueError(f"{name} is on {there}, but {primitive.arrays[0]} is on {here}")
    if buffer.ordinal != HOST:
        owner.share(array, device)
    return buffer


@functools.lru_cache(maxsize=512)
def _recent_call(*key: Any) -> list[replay.Plan | None]:
    """Gains None when the call is first seen, and its plan when it is seen again."""
    return []


def check_out(out: Buffer, primitive: Primitive, buffers: Sequence[Buffer | None]) -> None:
    if not out.writable:
        raise ValueError("out is read-only")
    if out.overlaps_itself():
        raise ValueError(f"out overlaps itself: it has shape {tuple(out.shape)} and strides {out.strides} in bytes")
    for name, buffer in zip(primitive.arrays, buffers, strict=True):
        if buffer is not None and name != "start" and out.overlaps(buffer):
            raise ValueError(f"out overlaps {name} in memory")
