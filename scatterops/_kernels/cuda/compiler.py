"""Turns a kernel into code for a GPU through Numba-CUDA. Its private names are used here alone.

Importing Numba-CUDA takes over a second, so it waits until a kernel is missing from the disk cache.
"""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

import numpy as np
from cuda import pathfinder
from cuda.bindings import nvrtc

from ..arguments import unpack
from ..device import Kernel
from ..target import emit
from ..values import I64, Value
from .target import CudaTarget
from .toolchain import Plan, Version, choose_plan, missing_library


@functools.cache
def plan_for(gpu: Version, driver: Version) -> tuple[Plan, Version]:
    """What to build for this GPU, and the toolkit's version."""
    for library in ("nvrtc", "nvvm", "nvJitLink"):
        try:
            pathfinder.load_nvidia_dynamic_lib(library)
        except pathfinder.DynamicLibNotFoundError as error:
            raise missing_library(library, driver) from error
    _, major, minor = nvrtc.nvrtcVersion()
    supported = [divmod(number, 10) for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    return choose_plan(gpu, driver, (major, minor), supported), (major, minor)


@functools.cache
def numba_cuda() -> Any:
    """Numba-CUDA 0.30 reads `np.row_stack`, which NumPy 2.5 removed, when it first compiles."""
    is_missing = not hasattr(np, "row_stack")
    if is_missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        if is_missing:
            del vars(np)["row_stack"]
    return importlib.import_module("numba.cuda")


def compile_ptx(kernel: Kernel, signature: Any, words: int, capability: Version) -> tuple[str, str]:
    """The entry's name and the PTX. Its parameters are `words` 64-bit words, the fault record's address first."""
    cuda = numba_cuda()
    from numba.cuda.extending import intrinsic

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        values = (Value(builder.extract_value(arguments[0], number), I64) for number in range(words))
        emit(builder, CudaTarget(next(values), capability), lambda: kernel(*unpack(signature, values)))

    @intrinsic
    def body(_: Any, parameters: Any) -> Any:
        return cuda.types.void(parameters), generate

    def entry(parameters: Any) -> None:
        body(parameters)  # type: ignore[call-arg]

    entry.__name__ = entry.__qualname__ = kernel.__name__
    ptx, _ = cuda.compile_ptx(entry, (cuda.types.UniTuple(cuda.types.int64, words),), cc=capability)
    return re.findall(r"\.entry\s+([\w$]+)", ptx)[0], ptx


def assemble(ptx: str, capability: Version) -> bytes:
    """Machine code. torch pins nvJitLink, which may then be older than the compiler and refuse its PTX version."""
    try:
        return _link(ptx, capability)
    except Exception as error:
        known = re.search(r"current version is '([\d.]+)'", str(error))
        if known is None:
            raise
        # The kernels use no instruction that is newer than their target.
        return _link(re.sub(r"(?m)^\.version .*", f".version {known[1]}", ptx), capability)


def _link(ptx: str, capability: Version) -> bytes:
    linker = numba_cuda().cudadrv.driver._Linker(cc=capability, lto=False)
    linker.add_ptx(ptx.encode())
    return bytes(linker.complete().code)


def build(kernel: Kernel, signature: Any, words: int, plan: Plan) -> tuple[str, bytes]:
    name, ptx = compile_ptx(kernel, signature, words, plan.capability)
    return name, assemble(ptx, plan.capability) if plan.machine_code else ptx.encode() + b"\0"
