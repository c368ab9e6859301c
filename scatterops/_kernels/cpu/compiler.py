"""Turns a kernel into a C function through Numba. Numba's private names are used here alone."""

from __future__ import annotations

import ctypes
import functools
import itertools
import uuid
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .. import cache
from ..arguments import unpack
from ..device import Kernel
from ..target import emit
from ..values import I64, Value
from .target import FIRST_ARGUMENT, HostTarget
from .tuning import DEFAULT, TUNINGS, Tuning


class Processor(NamedTuple):
    """What Numba compiles for: this CPU, unless NUMBA_CPU_NAME says otherwise."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def register_bits(self) -> int | None:
        """Of an x86 with AVX2 or later."""
        return 512 if self.has("avx512bw") else 256 if self.has("avx2") else None


class Compiled(NamedTuple):
    call: Any  # takes the job, and releases the GIL
    address: int
    library: Any  # owns the code


def _codegen() -> Any:
    return cpu_target.target_context.codegen()


@functools.cache
def processor() -> Processor:
    with cache.compiling, global_compiler_lock:
        return Processor(*_codegen().magic_tuple())


@functools.cache
def vector_bytes() -> int:
    """Narrower hardware gets 32 too: LLVM splits each vector, which unrolls the loop."""
    return (processor().register_bits or 256) // 8


@functools.cache
def tuning() -> Tuning:
    return TUNINGS.get(processor().name, DEFAULT)


def emit_kernel(
    builder: ir.IRBuilder, job: ir.Value, kernel: Kernel, signature: Any, tuned: Tuning, cpu: Processor
) -> None:
    # Without the instruction, LLVM would call a float16 routine that the process may not have.
    converts_half = cpu.has("f16c") or cpu.triple.startswith(("aarch64", "arm64"))
    # Or LLVM would call `memset` for a loop of a few stores. llvmlite's own `add` does not know this attribute.
    set.add(builder.function.attributes, '"no-builtins"')
    host = HostTarget(Value(job, I64), tuned, converts_half, cpu.register_bits)
    emit(builder, host, lambda: kernel(*unpack(signature, map(host.word, itertools.count(FIRST_ARGUMENT)))))


def _build(kernel: Kernel, signature: Any, tuned: Tuning) -> tuple[str, Any]:
    @intrinsic
    def body(_: Any, job: Any) -> Any:
        return numba.void(job), lambda _, builder, __, words: emit_kernel(
            builder, words[0], kernel, signature, tuned, processor()
        )

    def entry(job: int) -> None:
        body(job)  # type: ignore[call-arg]

    # Kernels compiled by different processes are loaded side by side, so their symbols must differ.
    entry.__name__ = entry.__qualname__ = f"{kernel.__name__}_{uuid.uuid4().hex}"
    function: Any = numba.cfunc(numba.void(numba.int64), error_model="numpy")(entry)
    return function.native_name, function._library.serialize_using_object_code()


@functools.cache
def compiled(kernel: Kernel, signature: Any, tuned: Tuning) -> Compiled:
    with cache.compiling, global_compiler_lock:
        name, code = cache.cached(kernel, signature, (processor(), tuned), lambda: _build(kernel, signature, tuned))
        library = _codegen().unserialize_library(code)
        address = library.get_pointer_to_function(name)
    # With no argument types, ctypes passes the job's address without a conversion.
    return Compiled(ctypes.CFUNCTYPE(None)(address), address, library)
