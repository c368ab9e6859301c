"""What a bug report needs to say about the machine. It imports no optional library, since one may be broken."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

from .. import __version__
from .._kernels import cache
from .._kernels.cpu import compiler

_PACKAGES = re.compile(
    r"numpy|numba|numba-cuda|llvmlite|torch|torch-geometric|torch-scatter|jax|jaxlib|cupy.*|scipy|ml-dtypes"
    r"|cuda-(bindings|core)|nvidia-(cuda-nvrtc|cuda-nvcc|nvvm|nvjitlink)(-cu\d+)?"
)
_VARIABLES = re.compile(r"(NUMBA|SCATTEROPS)_.*|OMP_NUM_THREADS|CUDA_(VISIBLE_DEVICES|HOME|PATH)")


def show(label: str, text: object) -> None:
    """Flushed, so that it is there even if the next step kills the process."""
    print(f"{label:<15} {text}", flush=True)


def cache_summary() -> str:
    sizes = [entry.stat().st_size for entry in cache.folder().glob("*-*")]
    return f"{cache.folder()} ({len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB)"


def _packages() -> list[str]:
    names = {(found.metadata["Name"] or "").lower().replace("_", "-") for found in importlib.metadata.distributions()}
    return [f"{name} {importlib.metadata.version(name)}" for name in sorted(names) if _PACKAGES.fullmatch(name)]


def describe() -> None:
    cpu = compiler.processor()
    show("scatterops", f"{__version__} in {Path(__file__).parents[1]}")
    show("Python", f"{platform.python_version()} at {sys.executable}")
    show("System", platform.platform())
    show("Packages", ", ".join(_packages()))
    show("Environment", " ".join(f"{name}={os.environ[name]}" for name in os.environ if _VARIABLES.fullmatch(name)))
    show("CPU", f"{cpu.name} ({cpu.triple}), {os.cpu_count()} logical cores, {compiler.vector_bytes()}-byte vectors")
    show("CPU features", " ".join(feature[1:] for feature in cpu.features.split(",") if feature.startswith("+")))
    show("Cache", cache_summary())
