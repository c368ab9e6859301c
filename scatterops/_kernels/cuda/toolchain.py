"""Which code to build for a GPU, decided by NVIDIA's compatibility rules and not by a list of versions.

- Machine code runs under any driver of the toolkit's major version or a later one. PTX needs a driver
  at least as new as the toolkit, so it is handed over only for a GPU that is newer than the toolkit.
- Machine code for compute capability X.y runs on X.z, for z >= y, unless X.y is an embedded chip. So a GPU
  that the toolkit does not know gets the first of a major version.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

Version = tuple[int, int]


class Plan(NamedTuple):
    capability: Version
    machine_code: bool


def dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def choose_plan(gpu: Version, driver: Version, toolkit: Version, supported: Sequence[Version]) -> Plan:
    if toolkit[0] > driver[0]:
        raise RuntimeError(
            f"The CUDA toolkit is {dotted(toolkit)} but the driver supports CUDA {dotted(driver)}: "
            f"update the driver, or pip install 'numba-cuda[cu{driver[0]}]'."
        )
    usable = [capability for capability in supported if capability <= gpu]
    if not usable:
        raise RuntimeError(
            f"This GPU has compute capability {dotted(gpu)} but CUDA toolkit {dotted(toolkit)} needs "
            f"{dotted(min(supported))} or later: install an older toolkit, such as 'numba-cuda[cu{toolkit[0] - 1}]'."
        )
    if gpu < (7, 0):
        raise RuntimeError(
            f"This GPU has compute capability {dotted(gpu)} but the kernels need the warp instructions of 7.0: "
            "use a newer GPU, or move the arrays to the CPU."
        )
    newest = max(usable)[0]
    base = min(capability for capability in usable if capability[0] == newest)
    return Plan(gpu if gpu in usable else base, machine_code=newest == gpu[0])


def missing_library(name: str, driver: Version) -> RuntimeError:
    return RuntimeError(
        f"The driver supports CUDA {dotted(driver)} but no version of the compiler library {name} was found: "
        f"pip install 'numba-cuda[cu{driver[0]}]'."
    )
