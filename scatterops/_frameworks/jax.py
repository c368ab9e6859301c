"""JAX arrays: through DLPack when they are real, and through a host callback under `jit`, `grad` and `vmap`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._kernels import dlpack
from .._kernels.buffers import Buffer
from .._kernels.formats import COMPLEX_PARTS, FLOATS
from .._primitives.backend import Array, Backend
from .._primitives.derivatives import Calculus, rule_for
from .._primitives.primitive import Primitive, Spec
from .dlpack import DLPack, DLPackArray
from .numpy import NUMPY, dtype_named, name_of
from .registry import FRAMEWORKS, framework_of

IMMUTABLE = "out is a JAX array, which is read-only"


def _is_traced(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


class _JaxTypes(Backend):
    @property
    def wide_position(self) -> str:  # type: ignore[override]
        """int32, unless JAX's 64-bit types are enabled."""
        return name_of(jax.dtypes.canonicalize_dtype(np.int64))

    def untraced(self, array: Array) -> contextlib.AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def can_keep(self, array: Array) -> bool:
        return not _is_traced(array)


class Jax(_JaxTypes, DLPack):
    name = "jax"
    array_type = jax.Array

    def format_of(self, array: Array) -> str:
        return array.dtype.name

    def view(self, array: Array) -> Buffer:
        return dlpack.read(array)

    def view_for_other(self, array: Array, name: str) -> Buffer:
        if _is_traced(array):
            raise TypeError(f"{name} is traced by JAX, so the first argument must be a JAX array too")
        return self.view(array)

    def will_write(self, array: Array) -> None:
        raise ValueError(IMMUTABLE)

    def scalar(self, number: float, format: str, like: Array) -> Array:
        return jnp.asarray(number, format)

    def deliver(self, buffer: Buffer) -> Array:
        return jax.dlpack.from_dlpack(DLPackArray(buffer))

    def backend(self, *arrays: Array) -> Backend:
        return TRACED if any(map(_is_traced, arrays)) else self


class Traced(_JaxTypes, Calculus):
    differentiates = True
    xp = jnp

    def cast(self, array: Array, format: str) -> Array:
        return jnp.asarray(array).astype(dtype_named(format))

    def sigmoid(self, array: Array) -> Array:
        return jax.nn.sigmoid(array)

    def end_of(self, index: Array, last_only: bool = False) -> Any:
        if _is_traced(index):
            raise ValueError("the output size depends on an index that JAX is tracing: pass dim_size, or a Groups")
        return JAX.end_of(index, last_only)

    def needs_gradient(self, array: Array) -> bool:
        return _is_traced(array)

    def call(
        self, primitive: Primitive, arrays: Sequence[Array], options: Sequence[Any], out: Array = None
    ) -> list[Array]:
        if out is not None:
            raise ValueError(IMMUTABLE if isinstance(out, jax.Array) else "out cannot be written while JAX is tracing")
        # Real arrays stay outside the trace, which would cut an int64 index to 32 bits.
        real = [None if array is None or _is_traced(array) else _to_numpy(array) for array in arrays]
        traced = [array if _is_traced(array) else None for array in arrays]
        specs = [None if array is None else Spec(array.shape, framework_of(array).format_of(array)) for array in arrays]
        shapes = [
            jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype_named(format)))
            for shape, format in primitive.outputs(*specs, *options)
        ]

        def merged(values: Sequence[Array]) -> list[Array]:
            return [constant if value is None else value for constant, value in zip(real, values, strict=True)]

        def on_host(values: list[Array]) -> list[Array]:
            results = NUMPY.call(
                primitive, merged([None if value is None else np.asarray(value) for value in values]), options
            )
            return [result.astype(shape.dtype, copy=False) for result, shape in zip(results, shapes, strict=True)]

        def run(values: list[Array]) -> list[Array]:
            return jax.pure_callback(on_host, shapes, values, vmap_method="sequential")

        rule = rule_for(primitive.name, options)
        if rule is None:
            return run(jax.lax.stop_gradient(traced))
        differentiable = jax.custom_vjp(run)
        needs = [value is not None and value.dtype.name in FLOATS | COMPLEX_PARTS.keys() for value in traced]

        def forward(values: list[Array]) -> Any:
            outputs = differentiable(values)
            return outputs, (values, outputs)

        def backward(saved: Any, gradients: Any) -> Any:
            found = rule(self, specs, merged(saved[0]), options, saved[1]).backward(gradients[0], needs)
            return (
                [found[number].astype(arrays[number].dtype) if need else None for number, need in enumerate(needs)],
            )

        differentiable.defvjp(forward, backward)
        return differentiable(traced)


def _to_numpy(array: Array) -> Array:
    owner = framework_of(array)
    return array if owner is NUMPY else owner.to_host(array).view(dtype_named(owner.format_of(array)))


JAX, TRACED = Jax(), Traced()
FRAMEWORKS.append(JAX)
