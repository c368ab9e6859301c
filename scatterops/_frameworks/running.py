"""Runs a primitive on real arrays, which may belong to several libraries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._kernels.buffers import HOST, Buffer, device_name
from .._kernels.device import Device
from .._primitives.backend import Array
from .._primitives.primitive import Primitive
from .registry import framework_of

if TYPE_CHECKING:
    from .base import Framework


def public_name(primitive: Primitive, number: int | None) -> str:
    name = "out" if number is None else primitive.arrays[number]
    return {"start": "out", "sources": "graph"}.get(name, name)


def run(
    framework: Framework, /, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array = None
) -> list[Array]:
    first = framework.view(arrays[0])
    device = framework.open(arrays[0], first.ordinal)
    try:
        buffers: list[Buffer | None] = [first, *arrays[1:]]
        for number in range(1, len(buffers)):
            if buffers[number] is not None:
                buffers[number] = _operand(framework, device, arrays[number], primitive, number)
        device.held += buffers
        if out is not None:
            return _call_into(framework, out, device, primitive, buffers, options)
        outs = device.perform(primitive, buffers, options)
    finally:
        device.close()
    return [*map(framework.deliver, outs)]


def _call_into(
    framework: Framework, out: Array, device: Device, primitive: Primitive, buffers: Any, options: Any
) -> list[Array]:
    owner = framework_of(out)
    plain = owner.plain(out)
    target = _operand(framework, device, plain, primitive, None)
    device.held.append(target)
    check_out(target, primitive, buffers)
    owner.will_write(out)
    _, *others = device.perform(primitive, buffers, options, target)
    if plain is not out:
        out[...] = plain
    return [out, *map(framework.deliver, others)]


def _operand(framework: Framework, device: Device, array: Array, primitive: Primitive, number: int | None) -> Buffer:
    """`number` is its place among the primitive's arrays, or None for `out`."""
    if isinstance(array, framework.array_type):
        owner, buffer = framework, framework.view(array)
    else:
        owner = framework_of(array)
        buffer = owner.view_for_other(array, public_name(primitive, number))
    if buffer.ordinal != device.ordinal:
        here, there = device_name(device.ordinal), device_name(buffer.ordinal)
        raise ValueError(f"{public_name(primitive, number)} is on {there}, but {primitive.arrays[0]} is on {here}")
    if buffer.ordinal != HOST:
        owner.share(array, device)
    return buffer


def check_out(out: Buffer, primitive: Primitive, buffers: Sequence[Buffer | None]) -> None:
    if not out.writable:
        raise ValueError("out is read-only")
    if out.overlaps_itself():
        raise ValueError(f"out overlaps itself: it has shape {tuple(out.shape)} and strides {out.strides} in bytes")
    for name, buffer in zip(primitive.arrays, buffers, strict=True):
        if buffer is not None and name != "start" and out.overlaps(buffer):
            raise ValueError(f"out overlaps {name} in memory")
